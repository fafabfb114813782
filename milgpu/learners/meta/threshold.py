"""Refitting a learner's threshold from bag labels alone, which turns a good ranking into a good labelling."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import field
from functools import partial
from itertools import tee
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils.metaestimators import available_if

from milgpu.core.bags import Bags, BagsLike
from milgpu.core.cuts import Scored
from milgpu.core.metrics import most_accurate_threshold
from milgpu.core.parameters import parameter, with_parameters
from milgpu.core.rules import FRACTION, SEED, one_of
from milgpu.core.splits import CV, splits_for
from milgpu.core.targets import Binary, Classes, MultiLabel
from milgpu.fitting.held_out import ScoredBags, Scores, binary_labels
from milgpu.learners.base import BagClassifier, Fit, Job, fit_jobs
from milgpu.learners.meta.auto import Auto
from milgpu.learners.meta.calibration import Calibrated
from milgpu.learners.meta.wrapper import CV_HELP, DEFAULT_FOLDS, Wrapper, final_job, without_splitter
from milgpu.runtime.errors import InputError


@with_parameters
class Thresholded(Wrapper):
    """Lowers all of a learner's scores by one threshold, found from cross-validated scores. No ranking changes.

    It takes the place of the learner's own cuts, for when one of these two rules is wanted.

    Attributes
    ----------
    estimator_ : BagClassifier
        The learner, fitted to all the bags.
    threshold_ : float
        On its scores. For several labels, an array with one for each.

    References
    ----------
    Doran and Ray, "Learning instance concepts from multiple-instance data with bags as distributions", AAAI 2014.
    Simon, "PAC-learning in the presence of one-sided classification noise", ISAIM 2012.
    """

    estimator: BagClassifier = parameter(
        kw_only=False, help="A learner, or a search. A search runs once, and its best learner is cross-validated."
    )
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
    cv: CV = parameter(default=DEFAULT_FOLDS, help=CV_HELP)
    random_state: int | None = parameter(default=0, allowed=SEED, help="Draws the folds.")
    estimator_: BagClassifier = field(init=False)
    threshold_: Any = field(init=False)

    _revision = 2

    @classmethod
    def _fit_jobs(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
        to_start, to_finish = tee(_Thresholding(bags, job) for job in jobs)
        finals = fit_jobs(bags, (final_job(plan.job, plan.model.estimator.without_cuts()) for plan in to_start))
        for plan, final in zip(to_finish, finals, strict=True):
            model = copy.copy(plan.model)
            model.estimator_ = getattr(final.model, "best_estimator_", final.model)
            model.threshold_ = plan.threshold(model.estimator_)
            model._take_target(final.model.target_)
            if hasattr(final.model, "best_params_"):
                model.best_params_ = final.model.best_params_
            yield Fit.of(bags, model)

    @property
    def _inner(self) -> Any:
        return self.estimator_

    def _stored_as(self) -> BagClassifier:
        return without_splitter(self)

    def _adjusted(self, scores: np.ndarray) -> np.ndarray:
        return scores - self.threshold_

    def _log_odds(self, bag_scores: np.ndarray) -> np.ndarray | None:
        is_calibrated = isinstance(self.estimator_, Calibrated | Auto)
        return self.estimator_._log_odds(bag_scores + self.threshold_) if is_calibrated else None

    @available_if(lambda self: isinstance(self.estimator, Calibrated | Auto))
    def predict_proba(self, bags: BagsLike) -> np.ndarray:
        """Around `Calibrated` or `Auto`, their probabilities, which the threshold does not change."""
        return self._fitted().predict_proba(bags)


class _Thresholding:
    """One job of a `Thresholded`: its folds, and the threshold that they give a learner."""

    def __init__(self, bags: Bags, job: Job) -> None:
        self.bags = bags
        self.job = job
        self.model: Any = job.learner._copy_for(job)
        target = self.model.target_of(bags, job.labels)
        if not isinstance(target, Binary | MultiLabel):
            have = f"{target.n_outputs} classes" if isinstance(target, Classes) else f"target={target.name}"
            raise InputError(f"the labels have {have}, but a threshold separates two classes; leave it out")
        self.splits = splits_for(target, self.model.cv, job.labels, job.groups, 1, self.model.random_state)
        held_out = np.concatenate([test for _, test in self.splits])
        counted = held_out[job.counts[held_out] > 0]
        is_negative = binary_labels(target, job.labels)[counted] == 0
        if not is_negative.any():
            raise InputError("no test fold holds a negative bag, so there is no threshold")

    def threshold(self, final: BagClassifier) -> Any:
        """For the learner that was fitted to all the bags: a number, or for several labels an array."""
        fits = fit_jobs(self.bags, self.job.inner_jobs([clone(final)], self.splits, "threshold"))
        scorers = [partial(self._scores, fit.model) for fit in fits]
        training = ScoredBags.in_training(self.bags, self.job, final.target_, partial(self._scores, final))
        held_out = training.held_out(self.job, scorers, self.splits)
        rule = _most_accurate if self.model.method == "bags" else partial(_quantile_of_negatives, self.model.quantile)
        thresholds = np.array([rule(held_out.column(column)) for column in range(held_out.labels.shape[1])])
        return thresholds if self.job.labels.ndim > 1 else thresholds.item()

    def _scores(self, model: BagClassifier, indices: np.ndarray) -> Scores:
        return model.all_scores(self.bags.take(indices))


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
