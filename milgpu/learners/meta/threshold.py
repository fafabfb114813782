"""Refitting a learner's threshold from bag labels alone, which turns a good ranking into a good labelling."""

import warnings
from dataclasses import field
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils.metaestimators import available_if

from milgpu.core.bags import Bags, BagsLike
from milgpu.core.cuts import TIES, Scored, find_cuts
from milgpu.core.metrics import most_accurate_threshold
from milgpu.core.rules import FRACTION, one_of
from milgpu.core.splits import Split, splits_for
from milgpu.core.targets import Target
from milgpu.fitting.cuts import ScoredBags, Scores, binary_labels
from milgpu.learners.base import BagClassifier, Fit, Job, parameter, with_parameters
from milgpu.learners.meta.auto import Auto
from milgpu.learners.meta.calibration import Calibrated
from milgpu.learners.meta.wrapper import Adjusted
from milgpu.runtime.errors import DataWarning, InputError

OPERATING_POINTS = ("recall", "precision", "budget")


@with_parameters
class Thresholded(Adjusted):
    """Lowers a learner's scores by a threshold that is found from cross-validated scores. No ranking changes.

    It takes the place of the learner's own cuts, for when you want a certain recall or precision among the bags, or can
    review only so many of them. These *operating points* move the cut of the bags alone. The other two rules move both
    levels by one threshold.

    Attributes
    ----------
    threshold_ : float
        On its scores. For several labels, an array with one for each.
    cuts_ : dict
        Only for an operating point. Under "instance" is how much further the instances' scores are lowered, so that
        they have the cut that `threshold="auto"` would give them.

    References
    ----------
    Doran and Ray, "Learning instance concepts from multiple-instance data with bags as distributions", AAAI 2014.
    Simon, "PAC-learning in the presence of one-sided classification noise", ISAIM 2012.

    Examples
    --------
    >>> import milgpu
    >>> data = milgpu.fetch("digits")
    >>> model = Thresholded(milgpu.learners.MILR(), "budget", level=0.1).fit(data.bags, data.labels)
    >>> bool(0.05 < model.predict(data.bags).mean() < 0.15)
    True
    """

    method: str = parameter(
        default="bags",
        kw_only=False,
        allowed=one_of("bags", "one_sided", *OPERATING_POINTS),
        help='"recall" finds the share `level` of the positive bags. "precision" flags as many bags as it can while '
        'that share of them is positive. "budget" flags that share of all the bags. "bags" takes the threshold with '
        'the best bag accuracy. "one_sided" takes the highest score of an instance in a negative bag: minimum '
        "one-sided disagreement over the thresholds of one scorer.",
    )
    level: float | None = parameter(
        default=None, help='For "recall", "precision" and "budget", the share that is wanted: above 0, and at most 1.'
    )
    quantile: float = parameter(
        default=1.0, allowed=FRACTION, help='For "one_sided", the share of those instances that must come out negative.'
    )
    threshold_: Any = field(init=False)

    _folds_name = "threshold"

    def _check_params(self) -> None:
        super()._check_params()
        if self.method not in OPERATING_POINTS:
            if self.level is not None:
                raise InputError(f"method={self.method!r} has no level; leave that out, or choose an operating point")
        elif not FRACTION.holds(self.level):
            example = "0.05 for 50 bags in 1,000" if self.method == "budget" else "0.9"
            raise InputError(
                f"a {self.method} needs level, as a share above 0 and at most 1, such as {example}; got {self.level!r}"
            )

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
        columns = range(held_out.labels.shape[1])
        thresholds = np.array([self._threshold(held_out.column(column)) for column in columns])
        self.threshold_ = thresholds if job.labels.ndim > 1 else thresholds.item()
        if self.method in OPERATING_POINTS:
            cuts = [find_cuts(held_out.column(column), training.column(column))[1] for column in columns]
            further = cuts - thresholds
            self.cuts_ = {"bag": 0.0, "instance": further if job.labels.ndim > 1 else further.item()}

    def _threshold(self, held_out: Scored) -> float:
        if not len(held_out.sizes):
            return 0.0
        scores, is_positive, weights = held_out.bag_scores, held_out.is_positive, held_out.weights
        if self.method == "bags":
            return most_accurate_threshold(scores, is_positive, weights)
        if self.method == "one_sided":
            return _quantile_of_negatives(self.quantile, held_out)
        assert self.level is not None
        margin = TIES * max(np.abs(scores).max(), 1.0)  # bags that tie count for a recall, and against a budget
        if self.method == "budget":
            return _exceeded_by(self.level, scores, weights) + margin if self.level < 1 else scores.min() - margin
        if not is_positive.any():
            return scores.max() + margin
        if self.method == "recall":
            return _exceeded_by(self.level, scores[is_positive], weights[is_positive]) - margin
        return _lowest_with_precision(self.level, held_out) - margin

    def _curve(self, scores: np.ndarray) -> np.ndarray:
        return scores - self.threshold_

    def _log_odds(self, bag_scores: np.ndarray) -> np.ndarray | None:
        is_calibrated = isinstance(self.estimator_, Calibrated | Auto)
        return self.estimator_._log_odds(bag_scores + self.threshold_) if is_calibrated else None

    @available_if(lambda self: isinstance(self.estimator, Calibrated | Auto))
    def predict_proba(self, bags: BagsLike) -> np.ndarray:
        """Around `Calibrated` or `Auto`, their probabilities, which the threshold does not change."""
        return self._fitted().predict_proba(bags)


def _exceeded_by(share: float, scores: np.ndarray, weights: np.ndarray) -> float:
    """The score that this share of new bags exceeds, on average. The k-th highest of n is exceeded by k / (n + 1)."""
    order = np.argsort(-scores)
    return float(np.interp(share, np.cumsum(weights[order]) / (weights.sum() + weights.mean()), scores[order]))


def _lowest_with_precision(level: float, held_out: Scored) -> float:
    """The lowest score from which at least this share of the bags is positive; or else where that share is best."""
    scores, place = np.unique(-held_out.bag_scores, return_inverse=True)
    weights = held_out.weights / held_out.weights.mean()
    flagged = np.cumsum(np.bincount(place, weights))
    found = np.cumsum(np.bincount(place, weights * held_out.is_positive))
    # Going further down must find more, and not only use up the room that the level leaves.
    is_enough = (found >= level * flagged * (1 - TIES)) & (np.diff(found, prepend=0) > 0)
    if is_enough.any():
        return float(-scores[is_enough][-1])
    best = np.argmax((found + 1) / (flagged + 2))  # by Laplace's rule, so that one lucky bag does not win
    message = f"no cut reaches a precision of {level:g} on the held-out bags, so the most precise one is taken"
    warnings.warn(f"{message}; ask for a lower level, or train a better model", DataWarning, stacklevel=2)
    return float(-scores[best])


def _quantile_of_negatives(quantile: float, held_out: Scored) -> float:
    negative = np.flatnonzero(~held_out.is_positive.repeat(held_out.sizes))
    if not len(negative):
        return 0.0
    order = negative[np.argsort(held_out.instance_scores[negative])]
    weight_below = np.cumsum(held_out.weights.repeat(held_out.sizes)[order])
    return float(held_out.instance_scores[order[np.searchsorted(weight_below, quantile * weight_below[-1])]])
