"""Turning a learner's scores into log odds, from its scores on bags that it was not trained on."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import field
from itertools import tee
from typing import Any

import numpy as np
from sklearn.base import clone

from milgpu.core.bags import Bags
from milgpu.core.parameters import parameter, with_parameters
from milgpu.core.rules import SEED, one_of
from milgpu.core.splits import CV, splits_for
from milgpu.core.targets import Target
from milgpu.learners.base import BagClassifier, Fit, Job, LogOddsClassifier, fit_jobs
from milgpu.learners.meta.search import BagSearchCV
from milgpu.learners.meta.wrapper import CV_HELP, DEFAULT_FOLDS, Wrapper, final_job, without_splitter
from milgpu.runtime.errors import InputError
from milgpu.solvers.platt import fit_sigmoid


@with_parameters
class Calibrated(Wrapper, LogOddsClassifier):
    """Gives any learner `predict_proba`, by a sigmoid that is fitted to its cross-validated bag scores.

    Its scores are the log odds `slope_ * score + intercept_`, so a bag is predicted positive from a probability of one
    half. Beyond `limit_` they grow only as a logarithm, since n bags cannot vouch for odds of more than n to 1. No
    ranking changes. Instances' scores go through the same curve, but nothing has checked them as probabilities.

    Attributes
    ----------
    estimator_ : BagClassifier
        The learner, fitted to all the bags.
    slope_, intercept_ : float
        For more than two classes, or several labels, arrays with one for each.
    limit_ : float

    References
    ----------
    Platt, "Probabilistic outputs for support vector machines", Advances in Large Margin Classifiers, 1999.

    Examples
    --------
    >>> import milgpu
    >>> data = milgpu.fetch("digits")
    >>> Calibrated(milgpu.learners.SIL()).fit(data.bags, data.labels).predict_proba(data.bags[:3]).shape
    (3, 2)
    """

    estimator: BagClassifier = parameter(
        kw_only=False, help="A learner, or a search. A search runs once, and its best learner is cross-validated."
    )
    method: str = parameter(default="sigmoid", kw_only=False, allowed=one_of("sigmoid"), help="Platt's scaling.")
    cv: CV = parameter(default=DEFAULT_FOLDS, help=CV_HELP)
    random_state: int | None = parameter(default=0, allowed=SEED, help="Draws the folds.")
    estimator_: BagClassifier = field(init=False)
    slope_: Any = field(init=False)
    intercept_: Any = field(init=False)
    limit_: float = field(init=False)

    @classmethod
    def _fit_jobs(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
        to_start, to_finish = tee(_Calibration(bags, job) for job in jobs)
        finals = fit_jobs(bags, (final_job(plan.job, clone(plan.model.estimator)) for plan in to_start))
        for plan, final in zip(to_finish, finals, strict=True):
            model = copy.copy(plan.model)
            model.estimator_ = getattr(final.model, "best_estimator_", final.model)
            model.slope_, model.intercept_ = plan.line(clone(model.estimator_))
            model.limit_ = sure_limit(plan.job)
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
        return tempered(self.slope_ * scores + self.intercept_, self.limit_)


class _Calibration:
    """One job of a `Calibrated`: its folds, and the line that they give a learner."""

    def __init__(self, bags: Bags, job: Job) -> None:
        self.bags = bags
        self.job = job
        self.model: Any = job.learner._copy_for(job)
        self.target = self.model.target_of(bags, job.labels)
        if not self.target.has_probabilities:
            raise InputError(f"target={self.target.name} has no probabilities to calibrate; leave calibration out")
        seed = self.model.random_state
        if seed is not None and isinstance(self.model.estimator, BagSearchCV):
            seed += 1  # its winner would shine on the very folds that chose it
        try:
            self.splits = splits_for(self.target, self.model.cv, job.labels, job.groups, 1, seed)
        except InputError as error:
            raise InputError(f"in calibration.cv, within one fit's training bags: {error}") from error

    def line(self, learner: BagClassifier) -> tuple[Any, Any]:
        fits = fit_jobs(self.bags, self.job.inner_jobs([learner], self.splits, "calibration"))
        weights = np.ones(len(self.job.train)) if self.job.weights is None else self.job.weights
        tests = [test[weights[test] > 0] for _, test in self.splits]
        scores = [fit.bag_scores(self.job.train[test]) for fit, test in zip(fits, tests, strict=True) if len(test)]
        held_out = np.concatenate(tests)
        codes = self.target.encode(self.job.labels)
        return calibration_line(self.target, codes[held_out], np.concatenate(scores), weights[held_out])


def sure_limit(job: Job) -> float:
    """The greatest log odds that a job's bags can vouch for, by Laplace's rule of succession."""
    n_bags = len(job.train) if job.weights is None else np.count_nonzero(job.weights)
    return float(np.log(n_bags + 1))


def tempered(log_odds: np.ndarray, limit: float) -> np.ndarray:
    """Log odds that grow as a logarithm beyond `limit`, so that a bag unlike any in training is not taken as sure."""
    within = np.clip(log_odds, -limit, limit)
    return within + np.sign(log_odds) * np.log1p(np.abs(log_odds - within))


def calibration_line(target: Target, codes: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> tuple[Any, Any]:
    """The slope and the intercept from held-out scores to log odds: numbers, or arrays with one for each column."""
    if scores.ndim == 1:
        return fit_sigmoid(scores, codes == 1, weights)
    lines = []
    for labels, column in zip(target.binary_problems(codes).values(), scores.T, strict=True):
        known = labels >= 0
        lines.append(fit_sigmoid(column[known], labels[known] == 1, weights[known]) if known.any() else (1.0, 0.0))
    slopes, intercepts = np.array(lines).T
    return slopes, intercepts
