"""Refitting a learner's threshold from bag labels alone, which turns a good ranking into a good labelling."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from milgpu.core.bags import Bags, BagsLike, as_bags
from milgpu.core.labels import as_labels
from milgpu.core.rules import FRACTION, one_of
from milgpu.core.splits import CV, make_splits
from milgpu.learners.base import BagClassifier, Split
from milgpu.learners.wrapper import Wrapper, check_classifier, fit_copy
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError


class Thresholded(Wrapper):
    """Lowers all of a learner's scores by one threshold, found from cross-validated scores. No ranking changes.

    Parameters
    ----------
    estimator : a learner, or a search. A search runs once, and its best learner is the one cross-validated.
    method : "bags" takes the threshold with the best bag accuracy. "one_sided" takes the highest score of an instance
        in a negative bag: minimum one-sided disagreement (Simon 2012) over the thresholds of one scorer.
    quantile : for "one_sided", the share of those instances that must come out negative.
    cv, random_state : the folds, as in `BagSearchCV`.

    Attributes
    ----------
    estimator_ : the learner, fitted on all bags.
    threshold_ : on its scores.
    """

    def __init__(
        self,
        estimator: BagClassifier,
        method: str = "bags",
        *,
        quantile: float = 1.0,
        cv: CV = 5,
        random_state: int | None = 0,
    ) -> None:
        self.estimator, self.method, self.quantile = estimator, method, quantile
        self.cv, self.random_state = cv, random_state

    def fit(self, bags: BagsLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        self._forget()
        one_of("bags", "one_sided").check("method", self.method)
        FRACTION.check("quantile", self.quantile)
        bags = as_bags(bags)
        labels = as_labels(y, bags.ids)
        if len(classes := self.classes_of(bags, labels)) > 2:
            raise InputError(f"the labels have {len(classes)} classes, but a threshold separates two")
        positive = labels == classes[1]
        splits = make_splits(self.cv, labels, groups, random_state=self.random_state)
        fitted = fit_copy(check_classifier(self.estimator), bags, labels, groups=groups)
        learner = fitted.best_estimator_ if hasattr(fitted, "best_estimator_") else fitted
        if self.method == "bags":
            (scores,) = learner.held_out_scores(bags, labels, [{}], splits)
            held_out = np.concatenate([test for _, test in splits])
            self.threshold_ = most_accurate_threshold(np.concatenate(scores), positive[held_out])
        else:
            negatives = _negative_instance_scores(learner, bags, labels, positive, splits)
            self.threshold_ = float(np.quantile(negatives, self.quantile, method="inverted_cdf"))
        if hasattr(fitted, "best_params_"):
            self.best_params_ = fitted.best_params_
        self.estimator_, self.classes_ = learner, fitted.classes_
        return self

    @property
    def _inner(self) -> Any:
        return self.estimator_

    def decision_function(self, bags: BagsLike) -> np.ndarray:
        return super().decision_function(bags) - self.threshold_

    def instance_scores(self, bags: BagsLike) -> np.ndarray:
        return super().instance_scores(bags) - self.threshold_

    def bag_and_instance_scores(self, bags: BagsLike) -> tuple[np.ndarray, np.ndarray]:
        whole, instances = super().bag_and_instance_scores(bags)
        return whole - self.threshold_, instances - self.threshold_

    def all_scores(self, bags: BagsLike) -> dict[str, np.ndarray]:
        scores = super().all_scores(bags)
        return scores | {level: scores[level] - self.threshold_ for level in ("bag", "instance")}


def most_accurate_threshold(scores: np.ndarray, positive: np.ndarray, weights: np.ndarray | float = 1.0) -> float:
    """Midway between two neighbouring scores. Of equally good thresholds, the middle one."""
    values, place = np.unique(scores, return_inverse=True)
    gained = np.append(
        0, np.cumsum(np.bincount(place, np.where(positive, -weights, weights)))
    )  # by raising it past each value
    margin = max(np.ptp(values), 1e-6) / len(values)
    thresholds = np.concatenate([values[:1] - margin, (values[1:] + values[:-1]) / 2, values[-1:] + margin])
    best = np.flatnonzero(np.isclose(gained, gained.max(), 1e-12, 0))
    return float(thresholds[best[len(best) // 2]])


def _negative_instance_scores(
    learner: BagClassifier, bags: Bags, labels: np.ndarray, positive: np.ndarray, splits: list[Split]
) -> np.ndarray:
    scores = []
    for fold, (train, test) in enumerate(splits):
        if len(negative := test[~positive[test]]):
            with monitor.section(f"threshold_{fold}"):
                scores.append(fit_copy(learner, bags[train], labels[train]).instance_scores(bags[negative]))
    if not scores:
        raise InputError("no test fold holds a negative bag, so there is no one-sided threshold")
    return np.concatenate(scores)
