"""Figure 1 of Doran and Ray (AAAI 2014): how many bag-labelled instances a linear SVM needs to rank instances."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.stats import linregress

from milgpu.core.bags import Bags
from milgpu.core.metrics import accuracy, auc
from milgpu.core.rules import FRACTION, POSITIVE, at_least
from milgpu.data.synthetic import GaussianMixture
from milgpu.learners import BlumKalai
from milgpu.report.plots import save_figure
from milgpu.runtime.device import resolve_device
from milgpu.runtime.errors import InputError
from milgpu.solvers.half_spaces import best_half_space
from milgpu.solvers.linear_svm import solve_squared_hinge
from milgpu.studies.cells import Cell, CellOutcome, grid, paper_form, run_cells, table, write_up

MOST_ROWS = 2**25  # over all the training sets of a batch
_DRAW_BLOCK = 256  # instances that are drawn at a time for each training set
# A cell's results, with their titles in the report.
COLUMNS = {
    "examples": "examples",
    "auc": "SVM: AUC",
    "accuracy": "SVM: accuracy",
    "one_sided_auc": "one_sided: AUC",
    "one_sided_accuracy": "one_sided: accuracy",
    "blum_kalai_auc": "blum_kalai: AUC",
    "blum_kalai_accuracy": "blum_kalai: accuracy",
}


def run(
    folder: Path,
    gammas: Sequence[float],
    noises: Sequence[str],
    trials: int,
    test_size: int,
    target: float,
    C: float,
    seed: int = 0,
    n_jobs: int = -1,
    device: str | torch.device = "auto",
) -> dict[str, Any]:
    """For each gamma and noise, find the smallest training set with which half of the SVMs reach a target AUC.

    Parameters
    ----------
    folder : Path
        Receives the cells, the report and the plot.
    gammas : sequence of float
        Values for `GaussianMixture`'s `gamma`.
    noises : sequence of {"constant", "varying"}
        Values for its `noise`.
    trials : int
        The number of training sets of each size, and so of SVMs.
    test_size : int
        The number of test instances.
    target : float
        The instance AUC to reach.
    C : float
        The weight of the SVMs' squared hinge loss.
    seed : int, default=0
    n_jobs : int, default=-1
        The number of processes; -1 is one for each core.
    device : str or torch.device, default="auto"
        Where the SVMs are solved.

    Returns
    -------
    dict
        The content of `summary.json`. For each noise it has the "slope" and "pearson_r" of the line through the
        sample sizes against 1 / gamma, on log-log axes.
    """
    at_least(1).check("trials", trials)
    at_least(10).check("test_size", test_size)
    FRACTION.check("target", target)
    POSITIVE.check("C", C)
    gammas = sorted(set(gammas), reverse=True)
    settings = (trials, test_size, target, C, seed, resolve_device(device))
    cells = []
    for gamma in gammas:
        for noise in dict.fromkeys(noises):
            process = GaussianMixture(gamma, noise)  # checks both before any cell runs
            cells.append(Cell(f"{process.gamma:g}", noise, _smallest_sample, (process.gamma, noise, *settings)))
    outcomes = run_cells(folder, cells, n_jobs)

    summary = _plot_and_fit_lines(folder / "sample_complexity.png", outcomes, gammas, target)
    parts = [
        "# Sample complexity",
        f"The smallest training set with which half of {trials} linear SVMs (squared hinge, C = {C:g}) reach AUC "
        f"{target:g} on {test_size:,} test points. The other figures are medians over the same training sets.",
        "![Examples against 1 / gamma](sample_complexity.png)",
    ]
    for noise in dict.fromkeys(outcome.column for outcome in outcomes):
        parts += _noise_section(noise, outcomes, summary.get(noise))
    return write_up(folder, ("gamma", "noise"), outcomes, summary, parts)


def _plot_and_fit_lines(
    path: Path, outcomes: Sequence[CellOutcome], gammas: Sequence[float], target: float
) -> dict[str, dict[str, float]]:
    """Plot the sample sizes against 1 / gamma. Return the fitted line of each noise that has two points or more."""
    _, noises, sizes = grid(outcomes, "examples")  # (gammas, noises)
    figure = Figure((6, 4.2), layout="constrained")
    axes = figure.subplots()
    lines = {}
    for noise, noise_sizes in zip(noises, sizes.T, strict=True):
        finished = ~np.isnan(noise_sizes)
        x = 1 / np.array(gammas)[finished]
        y = noise_sizes[finished]
        (points,) = axes.loglog(x, y, "o", label=f"{noise} noise")
        if len(x) > 1:
            line = linregress(np.log(x), np.log(y))
            lines[noise] = {"slope": float(line.slope), "pearson_r": float(line.rvalue)}
            axes.plot(x, np.exp(line.intercept) * x**line.slope, color=points.get_color(), linewidth=1)
            points.set_label(f"{noise} noise: slope {line.slope:.2f}, r = {line.rvalue:.3f}")
    axes.set(xlabel="1 / gamma", ylabel=f"examples for AUC {target:g}")
    axes.legend()
    save_figure(figure, path)
    return lines


def _noise_section(noise: str, outcomes: Sequence[CellOutcome], line: dict[str, float] | None) -> list[str]:
    """The report's paragraphs on one kind of noise."""
    own = [outcome for outcome in outcomes if outcome.column == noise]
    rows = [[outcome.row, *(outcome.figures.get(name, math.nan) for name in COLUMNS)] for outcome in own]
    parts = [f"## {noise.capitalize()} noise", table(["gamma", *COLUMNS.values()], rows)]
    if line is not None:
        parts.append(f"On log-log axes the slope is {line['slope']:.2f}, with Pearson's r = {line['pearson_r']:.3f}.")
    return parts


def least_sufficient(suffices: Callable[[int], bool], most: int) -> int:
    """Find the smallest sample size that suffices, by doubling and then by bisection.

    Parameters
    ----------
    suffices : callable
        Takes a size of 2 or more.
    most : int
        The largest size to try. If it does not suffice, `InputError` is raised.

    Returns
    -------
    int
        A size n that suffices, where n - 1 does not. It is the smallest if `suffices` is monotonic.
    """
    low = 1
    high = 2
    while not suffices(high):
        if high >= most:
            raise InputError(f"{most:,} examples are not enough; raise gamma, or lower target or trials")
        low = high
        high = min(2 * high, most)
    while high - low > 1:
        middle = (low + high) // 2
        if suffices(middle):
            high = middle
        else:
            low = middle
    return high


def training_sets(process: GaussianMixture, trials: int, size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw training sets of bag-labelled instances. For one seed, a larger set begins with the smaller one.

    Parameters
    ----------
    process : GaussianMixture
    trials : int
        The number of sets.
    size : int
        The number of instances in each.
    seed : int

    Returns
    -------
    x : ndarray of shape (trials, size, 2)
    y : bool ndarray of shape (trials, size)
        The label of each instance's bag.
    """
    instance_rng = np.random.default_rng([seed, 1])
    label_rng = np.random.default_rng([seed, 2])
    # Blocks of a fixed length make the first instances the same whatever `size` is.
    n_blocks = math.ceil(size / _DRAW_BLOCK)
    blocks = [process.draw_marginal(_DRAW_BLOCK * trials, instance_rng) for _ in range(n_blocks)]
    x = np.concatenate(blocks).reshape(-1, trials, 2)[:size]  # (size, trials, 2)
    y = label_rng.random((size, trials)) < process.concept(x)
    return x.swapaxes(0, 1), y.T


def _smallest_sample(
    gamma: float, noise: str, trials: int, test_size: int, target: float, C: float, seed: int, device: torch.device
) -> dict[str, float]:
    """One cell: the sample size, and the median test metrics of each learner at that size."""
    process = GaussianMixture(gamma, noise)
    x_test = process.draw_marginal(test_size, np.random.default_rng([seed, 0]))
    y_test = process.instance_labels(x_test).astype(int)

    @cache
    def svm_metrics(size: int) -> np.ndarray:
        x, y = training_sets(process, trials, size, seed)
        return _aucs_and_accuracies(y_test, _svm_scores(x, y, x_test, C, device))

    def suffices(size: int) -> bool:
        aucs, _ = svm_metrics(size)
        return bool(np.mean(aucs >= target) >= 0.5)

    size = least_sufficient(suffices, MOST_ROWS // trials)
    sets = list(zip(*training_sets(process, trials, size, seed), strict=True))
    by_prefix = {
        "": svm_metrics(size),
        "one_sided_": _aucs_and_accuracies(y_test, (_one_sided_scores(x, y, x_test, seed) for x, y in sets)),
        "blum_kalai_": _aucs_and_accuracies(y_test, (_blum_kalai_scores(x, y, x_test) for x, y in sets)),
    }
    figures: dict[str, float] = {"examples": size}
    for prefix, (aucs, accuracies) in by_prefix.items():
        figures[f"{prefix}auc"] = float(np.median(aucs))
        figures[f"{prefix}accuracy"] = float(np.median(accuracies))
    return figures


def _svm_scores(x: np.ndarray, y: np.ndarray, x_test: np.ndarray, C: float, device: torch.device) -> np.ndarray:
    """Fit an SVM to each of the `training_sets`, in one batch. The scores have the shape (trials, test instances)."""
    signs = 2.0 * y - 1
    weights, biases = solve_squared_hinge(torch.tensor(x).to(device), torch.tensor(signs).to(device), C)
    w = weights.cpu().numpy()
    b = biases.cpu().numpy()
    one_class = y.all(1) | ~y.any(1)
    w[one_class] = 0  # the optimum; what the solver leaves of w is rounding error
    return w @ x_test.T + b[:, None]


def _one_sided_scores(x: np.ndarray, y: np.ndarray, x_test: np.ndarray, seed: int) -> np.ndarray:
    """Fit a half-space to one training set by one-sided disagreement, and score the test instances."""
    if y.all() or not y.any():  # every instance gets the only label
        return np.full(len(x_test), y.mean() - 0.5)
    w, threshold = best_half_space(x[y], x[~y], 0, np.random.default_rng(seed))
    return x_test @ w - threshold


def _blum_kalai_scores(x: np.ndarray, y: np.ndarray, x_test: np.ndarray) -> np.ndarray:
    """Fit `BlumKalai` to one training set, and score the test instances. It is not told gamma."""
    if y.all() or not y.any():
        return np.full(len(x_test), y.mean() - 0.5)
    model = paper_form(BlumKalai(device="cpu")).fit(Bags(x, np.ones(len(x), np.int64)), y)
    return model.instance_scores([x_test])


def _aucs_and_accuracies(y_test: np.ndarray, scores_by_trial: Iterable[np.ndarray]) -> np.ndarray:
    """Of shape (2, trials)."""
    return np.transpose([(auc(y_test, scores), accuracy(y_test, scores)) for scores in scores_by_trial])
