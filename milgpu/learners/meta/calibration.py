"""Turning a learner's scores into log odds, from its scores on bags that it was not trained on."""

from dataclasses import field
from typing import Any

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.rules import one_of
from milgpu.core.splits import Split, splits_for
from milgpu.core.targets import Target
from milgpu.fitting.cuts import fit_cuts
from milgpu.learners.base import Fit, Job, parameter, with_parameters
from milgpu.learners.base.classifier import Part, threshold_parameter
from milgpu.learners.meta.search import BagSearchCV
from milgpu.learners.meta.wrapper import Adjusted
from milgpu.runtime.errors import InputError
from milgpu.solvers.logistic import fit_sigmoid


@with_parameters
class Calibrated(Adjusted):
    """Gives any learner `predict_proba`, by a sigmoid that is fitted to its cross-validated bag scores.

    Its log odds are `slope_ * score + intercept_`, and its scores are those less `cuts_`. So with `threshold=None` a
    bag is predicted positive from a probability of one half. Beyond `limit_` the log odds grow only as a logarithm,
    since n bags cannot vouch for odds of more than n to 1. No ranking changes. Instances' scores go through the same
    curve, but nothing has checked them as probabilities.

    Attributes
    ----------
    slope_, intercept_ : float
        For more than two classes, or several labels, arrays with one for each.
    limit_ : float
    cuts_ : dict
        What is subtracted from the log odds, under "bag" and "instance". Only with `threshold="auto"`.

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

    method: str = parameter(default="sigmoid", kw_only=False, allowed=one_of("sigmoid"), help="Platt's scaling.")
    threshold: str | None = threshold_parameter()
    slope_: Any = field(init=False)
    intercept_: Any = field(init=False)
    limit_: float = field(init=False)

    capabilities = Adjusted.capabilities.extended(log_odds=True)
    _folds_name = "calibration"

    def _splits(self, target: Target, job: Job) -> list[Split]:
        if not target.has_probabilities:
            raise InputError(f"target={target.name} has no probabilities to calibrate; leave calibration out")
        seed = self.random_state
        if seed is not None and isinstance(self.estimator, BagSearchCV):
            seed += 1  # its winner would shine on the very folds that chose it
        try:
            return splits_for(target, self.cv, job.labels, job.groups, 1, seed)
        except InputError as error:
            raise InputError(f"in calibration.cv, within one fit's training bags: {error}") from error

    def _fit_curve(self, bags: Bags, job: Job, folds: list[Fit], splits: list[Split]) -> None:
        """The folds of the calibration serve for the cuts too."""
        tests = [test[job.counts[test] > 0] for _, test in splits]
        by_fold = [fit.bag_scores(job.train[test]) for fit, test in zip(folds, tests, strict=True) if len(test)]
        held_out = np.concatenate(tests)
        fold = np.repeat(np.arange(len(tests)), [len(test) for test in tests])
        codes = self.target_.encode(job.labels)[held_out]
        scores = without_fold_offsets(np.concatenate(by_fold), self.target_.signal(codes), fold, job.counts[held_out])
        self.slope_, self.intercept_ = calibration_line(self.target_, codes, scores, job.counts[held_out])
        self.limit_ = max_log_odds(job)
        if self._wants_cuts():
            models = [self, *(self._with(estimator_=fit.model) for fit in folds)]
            self.cuts_ = fit_cuts(bags, job, [Fit.of(bags, model) for model in models], splits)

    def _curve(self, scores: np.ndarray) -> np.ndarray:
        return tempered(self.slope_ * scores + self.intercept_, self.limit_)

    def _parts(self, column: int) -> list[Part]:
        return [Part(np.atleast_1d(self.slope_)[column], self.estimator_, column)]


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


def max_log_odds(job: Job) -> float:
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
