"""Turning a learner's scores into log odds, from its scores on bags that it was not trained on."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field
from itertools import tee
from typing import Any

import numpy as np
from sklearn.base import clone

from milgpu.core.bags import Bags, BagsLike
from milgpu.core.parameters import parameter, with_parameters
from milgpu.core.rules import SEED, one_of
from milgpu.core.splits import CV, splits_for
from milgpu.core.targets import Target
from milgpu.fitting.held_out import LEVELS, Scores, scores_at
from milgpu.learners.base import BagClassifier, Fit, Job, LogOddsClassifier, fit_jobs
from milgpu.learners.base.cutting import CutClassifier
from milgpu.learners.meta.search import BagSearchCV
from milgpu.learners.meta.wrapper import CV_HELP, DEFAULT_FOLDS, Wrapper, final_job, without_splitter
from milgpu.runtime.errors import InputError
from milgpu.solvers.logistic import fit_sigmoid


@with_parameters
class Calibrated(CutClassifier, Wrapper, LogOddsClassifier):
    """Gives any learner `predict_proba`, by a sigmoid that is fitted to its cross-validated bag scores.

    Its log odds are `slope_ * score + intercept_`, and its scores are those less `cuts_`. So with `threshold=None` a
    bag is predicted positive from a probability of one half. Beyond `limit_` the log odds grow only as a logarithm,
    since n bags cannot vouch for odds of more than n to 1. No ranking changes. Instances' scores go through the same
    curve, but nothing has checked them as probabilities.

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

    _revision = 2

    @classmethod
    def _fit_and_cut(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
        """The folds of the calibration serve for the cuts too."""
        return cls._fit_jobs(bags, jobs)

    @classmethod
    def _fit_jobs(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
        to_start, to_finish = tee(_Calibration(bags, job) for job in jobs)
        finals = fit_jobs(bags, (final_job(plan.job, plan.model.estimator.without_cuts()) for plan in to_start))
        for plan, final in zip(to_finish, finals, strict=True):
            yield Fit.of(bags, plan.fitted_model(final.model))

    @property
    def _inner(self) -> Any:
        return self.estimator_

    def _stored_as(self) -> BagClassifier:
        return without_splitter(self)

    def _adjusted(self, scores: np.ndarray) -> np.ndarray:
        return tempered(self.slope_ * scores + self.intercept_, self.limit_)

    def all_scores(self, bags: BagsLike) -> dict[str, np.ndarray]:
        return self._scores(bags, LEVELS)

    def _uncut_scores(self, bags: Bags, levels: Sequence[str] = LEVELS) -> Scores:
        scores = scores_at(self.estimator_, bags, levels)
        return scores | {level: self._adjusted(scores[level]) for level in levels}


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

    def fitted_model(self, final: Any) -> Calibrated:
        """Do the job, given the learner or the search that was fitted to all its bags."""
        model = copy.copy(self.model)
        model.estimator_ = getattr(final, "best_estimator_", final)
        if hasattr(final, "best_params_"):
            model.best_params_ = final.best_params_
        model._take_target(final.target_)
        fits = list(fit_jobs(self.bags, self.job.inner_jobs([clone(model.estimator_)], self.splits, "calibration")))
        model.slope_, model.intercept_ = self._line(fits)
        model.limit_ = sure_limit(self.job)
        if model._wants_cuts():
            models = [model, *(model._with(estimator_=fit.model) for fit in fits)]
            model._fit_cuts(self.bags, self.job, [Fit.of(self.bags, own) for own in models], self.splits)
        return model

    def _line(self, fits: list[Fit]) -> tuple[Any, Any]:
        job = self.job
        tests = [test[job.counts[test] > 0] for _, test in self.splits]
        by_fold = [fit.bag_scores(job.train[test]) for fit, test in zip(fits, tests, strict=True) if len(test)]
        held_out = np.concatenate(tests)
        fold = np.repeat(np.arange(len(tests)), [len(test) for test in tests])
        codes = self.target.encode(job.labels)[held_out]
        scores = without_fold_offsets(np.concatenate(by_fold), self.target.signal(codes), fold, job.counts[held_out])
        return calibration_line(self.target, codes, scores, job.counts[held_out])


def without_fold_offsets(scores: np.ndarray, signal: np.ndarray, fold: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Held-out scores that say of the labels only what comparisons within the folds say.

    A model that was trained without a group of many positives has a low intercept, so its offset runs against its own
    test bags. A fold's offset is how far its mean score lies from the line that the scores follow within the folds.
    A fold whose labels are all alike shows nothing of that line, and is left as it is.

    Parameters
    ----------
    scores : ndarray of shape (bags, ...)
    signal : ndarray of the same shape
        `Target.signal`: what the scores should rise with, or NaN.
    fold : int ndarray of shape (bags,)
    counts : ndarray of shape (bags,)

    Returns
    -------
    ndarray of the shape of `scores`
    """
    if scores.ndim > 1:
        columns = zip(scores.T, signal.T, strict=True)
        return np.column_stack([without_fold_offsets(own, rising, fold, counts) for own, rising in columns])
    weights = np.where(np.isnan(signal), 0.0, counts)
    signal = np.nan_to_num(signal - np.nanmin(signal, initial=np.inf))
    totals = np.bincount(fold, weights)

    def fold_means(values: np.ndarray) -> np.ndarray:
        return np.bincount(fold, weights * values) / np.where(totals > 0, totals, 1.0)

    within = signal - fold_means(signal)[fold]
    varies = fold_means(within**2) > 1e-24 * fold_means(signal**2)
    if not varies.any():
        return scores
    slope = (weights * within) @ (scores - fold_means(scores)[fold]) / ((weights * within) @ within)
    offsets = fold_means(scores) - slope * fold_means(signal)
    offsets -= np.average(offsets, weights=totals * varies)
    return scores - (offsets * varies)[fold]


def sure_limit(job: Job) -> float:
    """The greatest log odds that a job's bags can vouch for, by Laplace's rule of succession."""
    return float(np.log(np.count_nonzero(job.counts) + 1))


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
