"""Refitting a learner's threshold from bag labels alone, which turns a good ranking into a good labelling."""

from dataclasses import field
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils.metaestimators import available_if

from milgpu.core.bags import Bags, BagsLike
from milgpu.core.cuts import Scored
from milgpu.core.metrics import most_accurate_threshold
from milgpu.core.rules import FRACTION, one_of
from milgpu.core.splits import Split, splits_for
from milgpu.core.targets import Target
from milgpu.fitting.cuts import ScoredBags, Scores, binary_labels
from milgpu.learners.base import BagClassifier, Fit, Job, parameter, with_parameters
from milgpu.learners.meta.auto import Auto
from milgpu.learners.meta.calibration import Calibrated
from milgpu.learners.meta.wrapper import Adjusted
from milgpu.runtime.errors import InputError


@with_parameters
class Thresholded(Adjusted):
    """Lowers all of a learner's scores by one threshold, found from cross-validated scores. No ranking changes.

    It takes the place of the learner's own cuts, for when one of these two rules is wanted.

    Attributes
    ----------
    threshold_ : float
        On its scores. For several labels, an array with one for each.

    References
    ----------
    Doran and Ray, "Learning instance concepts from multiple-instance data with bags as distributions", AAAI 2014.
    Simon, "PAC-learning in the presence of one-sided classification noise", ISAIM 2012.
    """

    method: str = parameter(
        default="bags",
        kw_only=False,
        allowed=one_of("bags", "one_sided"),
        help='"bags" takes the threshold with the best bag accuracy. "one_sided" takes the highest score of an '
        "instance in a negative bag: minimum one-sided disagreement over the thresholds of one scorer.",
    )
    quantile: float = parameter(
        default=1.0, allowed=FRACTION, help='For "one_sided", the share of those instances that must come out negative.'
    )
    threshold_: Any = field(init=False)

    _folds_name = "threshold"

    def _splits(self, target: Target, job: Job) -> list[Split]:
        if not target.predicts_by_sign:
            raise InputError(
                f"the labels have {target.in_words()}, but a threshold separates two classes; leave it out"
            )
        splits = splits_for(target, self.cv, job.labels, job.groups, 1, self.random_state)
        held_out = np.concatenate([test for _, test in splits])
        counted = held_out[job.counts[held_out] > 0]
        if not (binary_labels(target, job.labels)[counted] == 0).any():
            raise InputError("no test fold holds a negative bag, so there is no threshold")
        return splits

    def _fit_curve(self, bags: Bags, job: Job, folds: list[Fit], splits: list[Split]) -> None:
        def scores_of(model: BagClassifier, indices: np.ndarray) -> Scores:
            return model.all_scores(bags.take(indices))

        training = ScoredBags.in_training(bags, job, self.target_, partial(scores_of, self.estimator_))
        held_out = training.held_out(job, [partial(scores_of, fit.model) for fit in folds], splits)
        rule = _most_accurate if self.method == "bags" else partial(_quantile_of_negatives, self.quantile)
        thresholds = np.array([rule(held_out.column(column)) for column in range(held_out.labels.shape[1])])
        self.threshold_ = thresholds if job.labels.ndim > 1 else thresholds.item()

    def _curve(self, scores: np.ndarray) -> np.ndarray:
        return scores - self.threshold_

    def _log_odds(self, bag_scores: np.ndarray) -> np.ndarray | None:
        is_calibrated = isinstance(self.estimator_, Calibrated | Auto)
        return self.estimator_._log_odds(bag_scores + self.threshold_) if is_calibrated else None

    @available_if(lambda self: isinstance(self.estimator, Calibrated | Auto))
    def predict_proba(self, bags: BagsLike) -> np.ndarray:
        """Around `Calibrated` or `Auto`, their probabilities, which the threshold does not change."""
        return self._fitted().predict_proba(bags)


def _most_accurate(held_out: Scored) -> float:
    if not len(held_out.sizes):
        return 0.0
    return most_accurate_threshold(held_out.bag_scores, held_out.is_positive, held_out.weights)


def _quantile_of_negatives(quantile: float, held_out: Scored) -> float:
    negative = np.flatnonzero(~held_out.is_positive.repeat(held_out.sizes))
    if not len(negative):
        return 0.0
    order = negative[np.argsort(held_out.instance_scores[negative])]
    weight_below = np.cumsum(held_out.weights.repeat(held_out.sizes)[order])
    return float(held_out.instance_scores[order[np.searchsorted(weight_below, quantile * weight_below[-1])]])
