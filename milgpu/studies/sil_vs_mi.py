"""Figure 2 of Doran and Ray (AAAI 2014): SIL against the MI SVMs, by instance accuracy and by instance AUC."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone

from milgpu.core.dataset import Dataset
from milgpu.core.spaces import random_candidates
from milgpu.data.public.catalogue import SPECIES, fetch
from milgpu.data.public.sival import CLASSES
from milgpu.evaluation.ranking import compare_ranks
from milgpu.evaluation.validation import cross_validate
from milgpu.learners import BagClassifier, Thresholded
from milgpu.learners.meta.search import BagSearchCV
from milgpu.report.figures import save_figure
from milgpu.report.rank_plots import critical_difference_diagram
from milgpu.runtime.errors import InputError
from milgpu.studies.cells import Cell, run_cells
from milgpu.studies.write_up import grid, table, write_up

FIGURES = {"instance_accuracy": "Instance accuracy", "instance_auc": "Instance AUC"}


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
    """Every learner searches the same candidates by the bag `metric`, on the same folds.

    The tasks are `sival_pairs` random pairs of SIVAL's classes; each bird species that has `bird_bags` positive bags,
    with that many of each class; and `datasets`.
    """
    tasks = _sival_tasks(sival_pairs, seed) | _bird_tasks(bird_bags, seed) | dict(datasets)
    if not tasks or len(learners) < 2:
        raise InputError("the study needs a task and two learners")
    if lacking := [name for name, data in tasks.items() if data.instance_labels is None]:
        raise InputError(f"{lacking[0]} has no instance labels, and this study measures instances")
    drawn = random_candidates(space, candidates, seed)

    def searching(learner: Any) -> BagClassifier:
        if isinstance(learner, Thresholded):
            return clone(learner).set_params(estimator=searching(learner.estimator))
        own = [{k: v for k, v in candidate.items() if k in learner.get_params()} for candidate in drawn]
        return BagSearchCV(learner, own if any(own) else [{}], inner_folds, metric, random_state=seed)

    cells = [
        Cell(task, name, _held_out, (searching(learner), data, folds, seed))
        for task, data in tasks.items()
        for name, learner in learners.items()
    ]
    outcomes, summary = run_cells(folder, cells, n_jobs), dict[str, Any]()
    parts = [
        "# SIL against the MI SVMs",
        f"{len(tasks)} tasks, {folds} outer and {inner_folds} inner folds, {len(drawn)} candidates chosen by {metric}. "
        "Instance labels serve for scoring alone. Predictions are pooled over the outer folds.",
    ]
    for figure, title in FIGURES.items():
        rows, columns, values = grid(outcomes, figure)
        parts += [
            f"## {title}",
            table(["task", *columns], [[r, *v] for r, v in zip(rows, values.tolist(), strict=True)]),
        ]
        whole = np.isfinite(values).all(1)
        if whole.sum() < 2:
            parts.append("Ranks need two tasks on which every learner finished.")
            continue
        ranks = compare_ranks(values[whole], alpha)
        save_figure(critical_difference_diagram(columns, ranks, title), folder / f"{figure}.png")
        over_folds = grid(outcomes, f"{figure}_mean")[2][whole].mean(0).tolist()
        found = {"mean": values[whole].mean(0).tolist(), "mean of folds": over_folds, "rank": ranks.average.tolist()}
        summary[figure] = {name: dict(zip(columns, row, strict=True)) for name, row in found.items()}
        summary[figure] |= {"friedman_p": ranks.p_value, "critical_difference": ranks.critical_difference}
        parts += [
            table([f"over {whole.sum()} tasks", *columns], [[name, *row] for name, row in found.items()]),
            f"Friedman's test gives p = {ranks.p_value:.2g}. At alpha = {alpha:g}, average ranks differ if they are "
            f"{ranks.critical_difference:.2f} apart.",
            f"![{title}]({figure}.png)",
        ]
    return write_up(folder, ("task", "learner"), outcomes, summary, parts)


def _held_out(learner: BagClassifier, data: Dataset, folds: int, seed: int) -> dict[str, float]:
    return cross_validate(learner, data, folds, random_state=seed).metrics


def _sival_tasks(count: int, seed: int) -> dict[str, Dataset]:
    if not 0 <= count <= len(CLASSES) // 2:
        raise InputError(f"SIVAL's {len(CLASSES)} classes make up to {len(CLASSES) // 2} pairs, not {count}")
    pairs = np.random.default_rng(seed).permutation(CLASSES)[: 2 * count].reshape(-1, 2).tolist()
    return {f"{first}/{second}": fetch("sival", positive=first, negative=second) for first, second in pairs}


def _bird_tasks(count: int, seed: int) -> dict[str, Dataset]:
    tasks = {}
    for number, species in enumerate(SPECIES if count else ()):
        data, rng = fetch("birds", species=species), np.random.default_rng([seed, number])
        classes = [np.flatnonzero(data.labels == label) for label in (0, 1)]
        if min(map(len, classes)) >= count:
            tasks[species] = data[np.sort(np.concatenate([rng.choice(bags, count, replace=False) for bags in classes]))]
    return tasks
