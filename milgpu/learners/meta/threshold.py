"""Refitting a learner's threshold from bag labels alone, which turns a good ranking into a good labelling."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import field
from itertools import tee
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import clone

from milgpu.core.bags import Bags, BagsLike
from milgpu.core.metrics import most_accurate_threshold
from milgpu.core.parameters import parameter, with_parameters
from milgpu.core.rules import FRACTION, SEED, one_of
from milgpu.core.splits import CV, make_splits
from milgpu.learners.base import BagClassifier, Fit, Job, fit_jobs
from milgpu.learners.meta.wrapper import CV_HELP, Wrapper, final_job
from milgpu.runtime.errors import InputError

DEFAULT_FOLDS = 5


@with_parameters
class Thresholded(Wrapper):
    """Lowers all of a learner's scores by one threshold, found from cross-validated scores. No ranking changes.

    Attributes
    ----------
    estimator_ : BagClassifier
        The learner, fitted to all the bags.
    threshold_ : float
        On its scores.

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
    threshold_: float = field(init=False)

    @classmethod
    def _fit_jobs(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
        to_start, to_finish = tee(_Thresholding(bags, job) for job in jobs)
        finals = fit_jobs(bags, (final_job(plan.job, clone(plan.model.estimator)) for plan in to_start))
        for plan, final in zip(to_finish, finals, strict=True):
            model = copy.copy(plan.model)
            model.estimator_ = getattr(final.model, "best_estimator_", final.model)
            model.threshold_ = plan.threshold(clone(model.estimator_))
            model.classes_ = final.model.classes_
            if hasattr(final.model, "best_params_"):
                model.best_params_ = final.model.best_params_
            yield Fit.of(bags, model)

    @property
    def _inner(self) -> Any:
        return self.estimator_

    def _stored_as(self) -> BagClassifier:
        """A model file holds no splitter, which prediction does not need, but only its number of folds."""
        if isinstance(self.cv, Integral | list | tuple):
            return self
        stored = copy.copy(self)
        stored.cv = int(getattr(self.cv, "n_splits", DEFAULT_FOLDS))
        return stored

    def decision_function(self, bags: BagsLike) -> np.ndarray:
        return super().decision_function(bags) - self.threshold_

    def instance_scores(self, bags: BagsLike) -> np.ndarray:
        return super().instance_scores(bags) - self.threshold_

    def bag_and_instance_scores(self, bags: BagsLike) -> tuple[np.ndarray, np.ndarray]:
        bag_scores, instance_scores = super().bag_and_instance_scores(bags)
        return bag_scores - self.threshold_, instance_scores - self.threshold_

    def all_scores(self, bags: BagsLike) -> dict[str, np.ndarray]:
        scores = super().all_scores(bags)
        return scores | {level: scores[level] - self.threshold_ for level in ("bag", "instance")}


class _Thresholding:
    """One job of a `Thresholded`: its folds, and the threshold that they give a learner."""

    def __init__(self, bags: Bags, job: Job) -> None:
        self.bags = bags
        self.job = job
        self.model: Any = job.learner._copy_for(job)
        target = self.model.target_of(bags, job.labels)
        if target.n_outputs > 1:
            raise InputError(f"the labels have {target.n_outputs} classes, but a threshold separates two")
        self.positive = target.encode(job.labels) == 1
        self.weights = np.ones(len(job.train)) if job.weights is None else job.weights
        splits = make_splits(self.model.cv, target.strata(job.labels), job.groups, 1, self.model.random_state)
        counted = self.weights > 0
        if self.model.method == "one_sided":
            counted &= ~self.positive
        self.splits = [(train, test[counted[test]]) for train, test in splits if counted[test].any()]
        if not self.splits:
            raise InputError("no test fold holds a negative bag, so there is no threshold")
        self.held_out = np.concatenate([test for _, test in self.splits])

    def threshold(self, learner: BagClassifier) -> float:
        return self._most_accurate(learner) if self.model.method == "bags" else self._one_sided(learner)

    def _most_accurate(self, learner: BagClassifier) -> float:
        fits = fit_jobs(self.bags, self.job.inner_jobs([learner], self.splits, "threshold"))
        scores = [fit.bag_scores(self.job.train[test]) for fit, (_, test) in zip(fits, self.splits, strict=True)]
        return most_accurate_threshold(
            np.concatenate(scores), self.positive[self.held_out], self.weights[self.held_out]
        )

    def _one_sided(self, learner: BagClassifier) -> float:
        fits = fit_jobs(self.bags, self.job.inner_jobs([learner], self.splits, "threshold", pooled=False))
        by_fold = [
            fit.model.instance_scores(self.bags[self.job.train[test]])
            for fit, (_, test) in zip(fits, self.splits, strict=True)
        ]
        scores = np.concatenate(by_fold)
        weights = np.repeat(self.weights[self.held_out], self.bags.sizes[self.job.train[self.held_out]])
        order = np.argsort(scores)
        weight_below = np.cumsum(weights[order])
        return float(scores[order[np.searchsorted(weight_below, self.model.quantile * weight_below[-1])]])
