"""Figure 2 of Doran and Ray (AAAI 2014): SIL against the MI SVMs, by instance accuracy and by instance AUC."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone

from milgpu.core.dataset import Dataset
from milgpu.core.spaces import random_candidates
from milgpu.data.public.catalogue import SIVAL_CLASSES, SPECIES, fetch
from milgpu.evaluation.ranking import compare_ranks
from milgpu.evaluation.validation import cross_validate
from milgpu.learners import BagClassifier, Thresholded
from milgpu.learners.meta.search import BagSearchCV
from milgpu.report.plots import save_figure
from milgpu.report.rank_plots import critical_difference_diagram
from milgpu.runtime.errors import InputError
from milgpu.studies.cells import Cell, CellOutcome, grid, paper_form, run_cells, table, write_up

# The metrics by which the learners are ranked, with their titles in the report.
FIGURES = {"instance_accuracy": "Instance accuracy", "instance_auc": "Instance AUC, pooled"}
# The figure that stands for each. The paper measures the predictions of all the folds together.
PAPERS_FIGURES = {"instance_accuracy": "instance_accuracy", "instance_auc": "instance_auc_pooled"}


def run(
    folder: Path,
    learners: Mapping[str, BagClassifier],
    space: Mapping[str, Any],
    datasets: Mapping[str, Dataset],
    sival_pairs: int,
    bird_bags: int,
    candidates: int,
    folds: int,
    inner_folds: int,
    metric: str,
    alpha: float,
    seed: int = 0,
    n_jobs: int = -1,
) -> dict[str, Any]:
    """Rank learners by their instance metrics under nested cross-validation.

    Every learner searches the same candidates, on the same folds.

    Parameters
    ----------
    folder : Path
        Receives the cells, the report and the critical difference diagrams.
    learners : mapping of str to BagClassifier
        Two or more, by name. Each runs in its `paper_form`.
    space : mapping
        The search space, as `random_candidates` takes it. A learner ignores the parameters that it lacks.
    datasets : mapping of str to Dataset
        Tasks of your own, by name. They need instance labels.
    sival_pairs : int
        The number of tasks that are random, disjoint pairs of SIVAL's classes.
    bird_bags : int
        Each bird species with this many bags of each class gives a task with that many. 0 gives none.
    candidates : int
        The number of random candidates.
    folds, inner_folds : int
        The numbers of outer folds, and of folds in the search.
    metric : str
        The bag metric that chooses a candidate.
    alpha : float
        The significance level of the Friedman and Nemenyi tests.
    seed : int, default=0
    n_jobs : int, default=-1
        The number of processes; -1 is one for each core.

    Returns
    -------
    dict
        The content of `summary.json`. For each key of `FIGURES`, it has the learners' means and ranks, and the tests.
    """
    tasks = _sival_tasks(sival_pairs, seed) | _bird_tasks(bird_bags, seed) | dict(datasets)
    if not tasks or len(learners) < 2:
        raise InputError("the study needs a task and two learners")
    for task, data in tasks.items():
        if data.instance_labels is None:
            raise InputError(f"{task} has no instance labels, and this study measures instances")
    drawn = random_candidates(space, candidates, seed)

    cells = []
    for task, data in tasks.items():
        for name, learner in learners.items():
            search = _with_search(paper_form(learner), drawn, inner_folds, metric, seed)
            cells.append(Cell(task, name, _cross_validated_metrics, (search, data, folds, seed)))
    outcomes = run_cells(folder, cells, n_jobs)

    summary = {}
    parts = [
        "# SIL against the MI SVMs",
        f"{len(tasks)} tasks, {folds} outer and {inner_folds} inner folds, {len(drawn)} candidates chosen by {metric}. "
        "Instance labels serve for scoring alone. Predictions are pooled over the outer folds.",
    ]
    for instance_metric in FIGURES:
        section, findings = _compare_by(instance_metric, outcomes, alpha, folder)
        parts += section
        if findings:
            summary[instance_metric] = findings
    return write_up(folder, ("task", "learner"), outcomes, summary, parts)


def _with_search(
    learner: Any, candidates: Sequence[Mapping[str, Any]], inner_folds: int, metric: str, seed: int
) -> BagClassifier:
    """Wrap a learner in a search over those of the candidates' parameters that it has."""
    if isinstance(learner, Thresholded):  # the threshold is chosen after the search
        search = _with_search(learner.estimator, candidates, inner_folds, metric, seed)
        return clone(learner).set_params(estimator=search)
    parameters = learner.get_params()
    applicable = [{name: value for name, value in candidate.items() if name in parameters} for candidate in candidates]
    return BagSearchCV(learner, applicable if any(applicable) else [{}], inner_folds, metric, random_state=seed)


def _cross_validated_metrics(learner: BagClassifier, data: Dataset, folds: int, seed: int) -> dict[str, float]:
    return cross_validate(learner, data, folds, random_state=seed).metrics


def _compare_by(
    metric: str, outcomes: Sequence[CellOutcome], alpha: float, folder: Path
) -> tuple[list[str], dict[str, Any]]:
    """Rank the learners by one metric, and save the diagram. Return the report's paragraphs and the summary's entry."""
    title = FIGURES[metric]
    tasks, learners, values = grid(outcomes, PAPERS_FIGURES[metric])  # (tasks, learners)
    task_rows = [[task, *row] for task, row in zip(tasks, values.tolist(), strict=True)]
    parts = [f"## {title}", table(["task", *learners], task_rows)]
    complete = np.isfinite(values).all(1)
    if complete.sum() < 2:
        return [*parts, "Ranks need two tasks on which every learner finished."], {}

    ranks = compare_ranks(values[complete], alpha)
    save_figure(critical_difference_diagram(learners, ranks, title), folder / f"{metric}.png")
    _, _, fold_means = grid(outcomes, f"{metric}_mean")
    averages = {
        "mean": values[complete].mean(0).tolist(),
        "mean of folds": fold_means[complete].mean(0).tolist(),
        "rank": ranks.average.tolist(),
    }
    parts += [
        table([f"over {complete.sum()} tasks", *learners], [[name, *row] for name, row in averages.items()]),
        f"Friedman's test gives p = {ranks.p_value:.2g}. At alpha = {alpha:g}, average ranks differ if they are "
        f"{ranks.critical_difference:.2f} apart.",
        f"![{title}]({metric}.png)",
    ]
    findings: dict[str, Any] = {name: dict(zip(learners, row, strict=True)) for name, row in averages.items()}
    findings["figure"] = PAPERS_FIGURES[metric]
    findings["friedman_p"] = ranks.p_value
    findings["critical_difference"] = ranks.critical_difference
    return parts, findings


def _sival_tasks(n_pairs: int, seed: int) -> dict[str, Dataset]:
    max_pairs = len(SIVAL_CLASSES) // 2
    if not 0 <= n_pairs <= max_pairs:
        raise InputError(f"SIVAL's {len(SIVAL_CLASSES)} classes make up to {max_pairs} pairs, not {n_pairs}")
    shuffled = np.random.default_rng(seed).permutation(SIVAL_CLASSES)
    pairs = shuffled[: 2 * n_pairs].reshape(-1, 2).tolist()
    return {f"{first}/{second}": fetch("sival", positive=first, negative=second) for first, second in pairs}


def _bird_tasks(bags_per_class: int, seed: int) -> dict[str, Dataset]:
    if not bags_per_class:
        return {}
    tasks = {}
    for index, species in enumerate(SPECIES):
        data = fetch("birds", species=species)
        classes = [np.flatnonzero(data.labels == label) for label in (0, 1)]
        if min(map(len, classes)) < bags_per_class:
            continue
        rng = np.random.default_rng([seed, index])
        chosen = [rng.choice(class_bags, bags_per_class, replace=False) for class_bags in classes]
        tasks[species] = data[np.sort(np.concatenate(chosen))]
    return tasks
