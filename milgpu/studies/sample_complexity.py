"""Figure 1 of Doran and Ray (AAAI 2014): how many bag-labelled instances a linear SVM needs to rank instances."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.stats import linregress

from milgpu.core.metrics import accuracy, auc
from milgpu.core.rules import FRACTION, POSITIVE, at_least
from milgpu.data.synthetic.gaussian import GaussianMixture
from milgpu.report.figures import save_figure
from milgpu.runtime.device import resolve_device
from milgpu.runtime.errors import InputError
from milgpu.solvers.half_spaces import best_half_space
from milgpu.solvers.linear_svm import solve_squared_hinge
from milgpu.studies.cells import Cell, run_cells
from milgpu.studies.write_up import grid, table, write_up

MOST_ROWS = 2**25  # over all the training sets of a batch
COLUMNS = {
    "examples": "examples",
    "auc": "SVM: AUC",
    "accuracy": "SVM: accuracy",
    "one_sided_auc": "one_sided: AUC",
    "one_sided_accuracy": "one_sided: accuracy",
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
    """For each gamma and noise, the least training set with which half of `trials` SVMs reach the `target` AUC."""
    at_least(1).check("trials", trials)
    at_least(10).check("test_size", test_size)
    FRACTION.check("target", target)
    POSITIVE.check("C", C)
    gammas, settings = sorted(set(gammas), reverse=True), (trials, test_size, target, C, seed, resolve_device(device))
    processes = [GaussianMixture(gamma, noise) for gamma in gammas for noise in dict.fromkeys(noises)]
    cells = [Cell(f"{p.gamma:g}", p.noise, _smallest_sample, (p.gamma, p.noise, *settings)) for p in processes]
    outcomes = run_cells(folder, cells, n_jobs)
    _, kinds, sizes = grid(outcomes, "examples")
    figure, summary = Figure((6, 4.2), layout="constrained"), dict[str, Any]()
    axes = figure.subplots()
    parts = [
        "# Sample complexity",
        f"The smallest training set with which half of {trials} linear SVMs (squared hinge, C = {C:g}) reach AUC "
        f"{target:g} on {test_size:,} test points. The other figures are medians over the same training sets.",
        "![Examples against 1 / gamma](sample_complexity.png)",
    ]
    for kind, needed in zip(kinds, sizes.T, strict=True):
        x, y = 1 / np.array(gammas)[~np.isnan(needed)], needed[~np.isnan(needed)]
        (points,) = axes.loglog(x, y, "o", label=f"{kind} noise")
        rows = [[o.row, *(o.figures.get(name, math.nan) for name in COLUMNS)] for o in outcomes if o.column == kind]
        parts += [f"## {kind.capitalize()} noise", table(["gamma", *COLUMNS.values()], rows)]
        if len(x) > 1:
            line = linregress(np.log(x), np.log(y))
            summary[kind] = {"slope": float(line.slope), "pearson_r": float(line.rvalue)}
            axes.plot(x, np.exp(line.intercept) * x**line.slope, color=points.get_color(), linewidth=1)
            points.set_label(f"{kind} noise: slope {line.slope:.2f}, r = {line.rvalue:.3f}")
            parts.append(f"On log-log axes the slope is {line.slope:.2f}, with Pearson's r = {line.rvalue:.3f}.")
    axes.set(xlabel="1 / gamma", ylabel=f"examples for AUC {target:g}")
    axes.legend()
    save_figure(figure, folder / "sample_complexity.png")
    return write_up(folder, ("gamma", "noise"), outcomes, summary, parts)


def least_sufficient(suffices: Callable[[int], bool], most: int) -> int:
    """By doubling, then by halving the interval: an n that suffices, where n - 1 does not."""
    low, high = 1, 2
    while not suffices(high):
        if high >= most:
            raise InputError(f"{most:,} examples are not enough; raise gamma, or lower target or trials")
        low, high = high, min(2 * high, most)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


def training_sets(process: GaussianMixture, trials: int, size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """`(trials, size, 2)` instances and their bag labels. A larger set begins with the smaller one."""
    places, chances = (np.random.default_rng([seed, stream]) for stream in (1, 2))
    x = np.concatenate([process.draw_marginal(256 * trials, places) for _ in range(math.ceil(size / 256))])
    x = x.reshape(-1, trials, 2)[:size]
    return x.swapaxes(0, 1), (chances.random((size, trials)) < process.concept(x)).T


def _smallest_sample(
    gamma: float, noise: str, trials: int, test_size: int, target: float, C: float, seed: int, device: torch.device
) -> dict[str, float]:
    process = GaussianMixture(gamma, noise)
    test = process.draw_marginal(test_size, np.random.default_rng([seed, 0]))
    truth = process.instance_labels(test) * 1

    @cache
    def svms(size: int) -> tuple[np.ndarray, np.ndarray]:
        x, y = training_sets(process, trials, size, seed)
        solved = solve_squared_hinge(torch.tensor(x).to(device), torch.tensor(2.0 * y - 1).to(device), C)
        w, b = (part.cpu().numpy() for part in solved)
        w[y.all(1) | ~y.any(1)] = 0  # with one class, the optimum; what the solver leaves of w is rounding
        scores = w @ test.T + b[:, None]
        return np.array([auc(truth, row) for row in scores]), np.array([accuracy(truth, row) for row in scores])

    size = least_sufficient(lambda n: bool(np.mean(svms(n)[0] >= target) >= 0.5), MOST_ROWS // trials)
    figures = []
    for x, y in zip(*training_sets(process, trials, size, seed), strict=True):
        w, b = np.zeros(2), 0.5 - y.mean()
        if 0 < y.mean() < 1:
            w, b = best_half_space(x[y], x[~y], 0, np.random.default_rng(seed))
        figures.append((auc(truth, test @ w - b), accuracy(truth, test @ w - b)))
    medians = np.median([*svms(size), *np.transpose(figures)], axis=1).tolist()
    return dict(zip(COLUMNS, [size, *medians], strict=True))
