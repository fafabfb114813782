"""Held-out predictions, and their metrics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.targets import Target, target_of_classes
from milgpu.evaluation.frames import as_frame
from milgpu.evaluation.groups import GroupAnswers
from milgpu.evaluation.intervals import intervals_of
from milgpu.evaluation.metrics import LEVELS, measure

if TYPE_CHECKING:
    import pandas as pd

    from milgpu.learners.base import BagClassifier


@dataclass(frozen=True)
class Fold:
    """One model's answers on bags that it was not trained on.

    Attributes
    ----------
    test : ndarray of shape (test bags,)
        Their indices.
    scores : dict from str to ndarray
        Under "bag" of shape (test bags, ...), and under "instance" of shape (their instances, ...). Under "attention"
        too, if the model has that, and under "probability" the bags' probabilities, if it gives them.
    truth : dict from str to ndarray
        The labels' codes under "bag" and "instance": for classes, indices into them, and -1 where unknown.
    best_params : dict or None
        What a search chose.
    target : Target
    groups : GroupAnswers or None
        Where groups hold several bags with one label.
    model : BagClassifier or None
        From `evaluate`, or from `cross_validate` with `keep_models`.
    """

    test: np.ndarray
    scores: dict[str, np.ndarray]
    truth: dict[str, np.ndarray]
    best_params: dict[str, Any] | None = None
    target: Target | None = field(default=None, repr=False)
    groups: GroupAnswers | None = field(default=None, repr=False)
    model: "BagClassifier | None" = field(default=None, repr=False)

    def at(self, level: str) -> tuple[np.ndarray, np.ndarray]:
        """The truth and the scores at the level "bag", "instance" or "group"."""
        if level == "group" and self.groups is not None:
            return self.groups.truth, self.groups.scores
        return self.truth[level], self.scores[level]

    @property
    def metrics(self) -> dict[str, float]:
        """`bag_auc` and the like, for each level that has labels; NaN where undefined."""
        return _pooled_metrics([self])


@dataclass
class Result:
    """What `cross_validate` and `evaluate` give.

    Attributes
    ----------
    metrics : dict from str to float
        `bag_auc` and the like, of the predictions pooled over the folds, and averaged over the repeats. Pooling mixes
        models whose scores differ in scale, so with several folds `bag_auc_mean` and `bag_auc_std` give the mean and
        the standard deviation over them. A metric that is undefined throughout is left out. The risks of survival
        models cannot be pooled, so `bag_c_index` is that mean. Where groups hold several bags with one label,
        `group_auc` and the like measure each group by the mean of its bags' scores. Where the models give
        probabilities, there are `bag_log_loss` and `bag_brier`.
    fold_metrics : list of dict
        The same names for each fold; NaN where undefined.
    folds : list of Fold
        The predictions, one repeat after another.
    data : Dataset
    classes : ndarray of shape (classes,)
        Empty for a target other than classes.
    repeats : int
    """

    data: Dataset = field(repr=False)
    classes: np.ndarray
    folds: list[Fold] = field(repr=False)
    repeats: int = 1
    metrics: dict[str, float] = field(init=False)
    fold_metrics: list[dict[str, float]] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.fold_metrics = [fold.metrics for fold in self.folds]
        size = len(self.folds) // self.repeats
        by_repeat = [_pooled_metrics(self.folds[start : start + size]) for start in range(0, len(self.folds), size)]
        self.metrics = {name: float(np.mean(values)) for name, values in _defined(by_repeat).items()}
        if len(self.folds) > 1:
            for name, values in _defined(self.fold_metrics).items():
                self.metrics[f"{name}_mean"] = float(np.mean(values))
                self.metrics[f"{name}_std"] = float(np.std(values))

    @property
    def target(self) -> Target:
        """The `Target`, which reads the scores and the truth."""
        return target_of_classes(self.classes) if len(self.classes) else cast(Target, self.folds[0].target)

    @property
    def levels(self) -> tuple[str, ...]:
        """The levels "bag" and "instance", and "group" where groups are measured."""
        return _levels(self.folds)

    def pooled(self, level: str) -> tuple[np.ndarray, np.ndarray]:
        """The truth and the scores of all folds at the level "bag" or "instance", one fold after another."""
        return _pool(self.folds, level)

    @property
    def has_probabilities(self) -> bool:
        """Whether every fold has its bags' probabilities."""
        return _have_probabilities(self.folds)

    def intervals(
        self, metrics: Sequence[str] | None = None, resamples: int = 1000, seed: int | None = 0
    ) -> dict[str, tuple[float, float]]:
        """95% bootstrap intervals of the pooled metrics. Groups are drawn whole, or bags where there are none.

        They leave out how a model varies with its training data.

        Parameters
        ----------
        metrics : sequence of str, optional
            Such as "bag_auc". By default, all those of bags and of groups, and the instances' AUC or its like.
        resamples : int
            Fewer are drawn from a very large test set.
        seed : int or None

        Returns
        -------
        dict from str to (float, float)
            Without those that are undefined.
        """
        return intervals_of(self, metrics, resamples, seed)

    def to_frame(self, level: str = "bag") -> "pd.DataFrame":
        """The predictions as a pandas data frame, with the columns of a run's `bags.csv` or `instances.csv`.

        Parameters
        ----------
        level : {"bag", "instance", "group"}, default="bag"
            Instances come in the order of the table that they were read from, and with its index. So
            `table["score"] = result.to_frame("instance")["score"]` puts each score on its row.

        Returns
        -------
        DataFrame
            One repeat after another. It has no `fold` if there is only one, and no `label` if none is known.
        """
        return as_frame(self, level)


def _pool(folds: list[Fold], level: str) -> tuple[np.ndarray, np.ndarray]:
    truth, scores = zip(*(fold.at(level) for fold in folds), strict=True)
    return np.concatenate(truth), np.concatenate(scores)


def _levels(folds: list[Fold]) -> tuple[str, ...]:
    return LEVELS if folds[0].groups is None else (*LEVELS, "group")


def _pooled_metrics(folds: list[Fold]) -> dict[str, float]:
    target = folds[0].target
    if len(folds) > 1 and target is not None and not target.pools_folds:
        return {name: float(np.mean(values)) for name, values in _defined([fold.metrics for fold in folds]).items()}
    metrics: dict[str, float] = {}
    for level in _levels(folds):
        truth, scores = _pool(folds, level)
        metrics |= measure(level, truth, scores, target)
    if target is not None and _have_probabilities(folds):
        probabilities = np.concatenate([fold.scores["probability"] for fold in folds])
        measured = target.measure(_pool(folds, "bag")[0], probabilities, of_probabilities=True)
        metrics |= {f"bag_{name}": value for name, value in measured.items()}
    return metrics


def _have_probabilities(folds: list[Fold]) -> bool:
    return all("probability" in fold.scores for fold in folds)


def _defined(rows: list[dict[str, float]]) -> dict[str, list[float]]:
    """For each metric, its values that are not NaN."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            if not math.isnan(value):
                columns.setdefault(name, []).append(value)
    return columns
