"""Metrics of scores against the truth. A metric that the labels leave undefined is NaN.

A search computes thousands of these on a few dozen bags each, where scikit-learn's input checks would take longer
than the fits; the tests hold each to scikit-learn's value.

The plain functions are for two classes. Each takes

    y         (rows,) of 0 and 1
    scores    (rows,), where a score above zero predicts 1
    weights   (rows,), or None to count every row once
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

Weights: TypeAlias = np.ndarray | None
MetricFunction: TypeAlias = Callable[[np.ndarray, np.ndarray, Weights], float]
LEAST_PROBABILITY = float(np.finfo(np.float64).eps)  # so that one sure mistake has a finite log loss


@dataclass(frozen=True)
class Metric:
    """A measure of scores against the truth, which knows its direction. Call it as `metric(y, scores, weights=None)`.

    Attributes
    ----------
    function : callable
        Of the coded labels, the scores, and the rows' weights or None.
    higher_is_better : bool
    of_probabilities : bool
        Whether it takes probabilities, in the shape of the scores, in their place.
    """

    function: MetricFunction
    higher_is_better: bool = True
    of_probabilities: bool = False

    def __call__(self, y: np.ndarray, scores: np.ndarray, weights: Weights = None) -> float:
        return self.function(y, scores, weights)

    def oriented(self, values: Any) -> Any:
        """Values of this metric, negated if need be, so that the highest is the best."""
        return values if self.higher_is_better else -values


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.nan


def _total(mask: np.ndarray, weights: Weights) -> float:
    return float(np.count_nonzero(mask) if weights is None else weights[mask].sum())


def _share(mask: np.ndarray, weights: Weights) -> float:
    return _ratio(_total(mask, weights), len(mask) if weights is None else weights.sum())


def accuracy(y: np.ndarray, scores: np.ndarray, weights: Weights = None) -> float:
    """The share of rows that are predicted rightly."""
    return _share((scores > 0) == y, weights)


def tpr(y: np.ndarray, scores: np.ndarray, weights: Weights = None) -> float:
    """The true positive rate, also called recall or sensitivity."""
    return _ratio(_total((y == 1) & (scores > 0), weights), _total(y == 1, weights))


def tnr(y: np.ndarray, scores: np.ndarray, weights: Weights = None) -> float:
    """The true negative rate, also called specificity."""
    return _ratio(_total((y == 0) & ~(scores > 0), weights), _total(y == 0, weights))


def balanced_accuracy(y: np.ndarray, scores: np.ndarray, weights: Weights = None) -> float:
    """The mean of the true positive and the true negative rate."""
    return (tpr(y, scores, weights) + tnr(y, scores, weights)) / 2


def f1(y: np.ndarray, scores: np.ndarray, weights: Weights = None) -> float:
    """The harmonic mean of precision and recall."""
    true_positives = _total((y == 1) & (scores > 0), weights)
    return _ratio(2 * true_positives, _total(y == 1, weights) + _total(scores > 0, weights))


def counts_by_score(y: np.ndarray, scores: np.ndarray, weights: Weights = None) -> tuple[np.ndarray, np.ndarray]:
    """The weight of the positive rows and of the negative rows at each distinct score, from the highest down."""
    rank = np.unique(-scores, return_inverse=True)[1]
    if weights is None:
        return np.bincount(rank, y), np.bincount(rank, 1 - y)
    return np.bincount(rank, y * weights), np.bincount(rank, (1 - y) * weights)


def auc(y: np.ndarray, scores: np.ndarray, weights: Weights = None) -> float:
    """The area under the ROC curve: how often a positive row outscores a negative one. A tie counts half."""
    positives, negatives = counts_by_score(y, scores, weights)
    positives_above = np.cumsum(positives) - positives / 2
    return _ratio(negatives @ positives_above, positives.sum() * negatives.sum())


def average_precision(y: np.ndarray, scores: np.ndarray, weights: Weights = None) -> float:
    """The mean, over the positive rows, of the precision among the rows that score at least as high."""
    positives, negatives = counts_by_score(y, scores, weights)
    retrieved = np.cumsum(positives + negatives)
    precision = np.cumsum(positives) / np.where(retrieved > 0, retrieved, 1)
    return _ratio(positives @ precision, positives.sum())


def log_loss(y: np.ndarray, probabilities: np.ndarray, weights: Weights = None) -> float:
    """The mean of minus the natural logarithm of the true class's probability. With more classes, each has a column."""
    if probabilities.ndim == 1:
        of_truth = np.where(y == 1, probabilities, 1 - probabilities)
    else:
        of_truth = probabilities[np.arange(len(y)), y]
    return _mean(-np.log(np.maximum(of_truth, LEAST_PROBABILITY)), weights)


def brier(y: np.ndarray, probabilities: np.ndarray, weights: Weights = None) -> float:
    """The mean squared error of the probabilities. With more classes, it is summed over their columns."""
    if probabilities.ndim == 1:
        return _mean((probabilities - y) ** 2, weights)
    is_true = y[:, None] == np.arange(probabilities.shape[1])
    return _mean(((probabilities - is_true) ** 2).sum(1), weights)


def _mean(values: np.ndarray, weights: Weights) -> float:
    return _ratio(values.sum(), len(values)) if weights is None else _ratio(values @ weights, weights.sum())


# With more classes, y counts from 0 and scores have a column for each class. The highest score predicts.
def _top_class_accuracy(y: np.ndarray, scores: np.ndarray, weights: Weights) -> float:
    return _share(scores.argmax(1) == y, weights)


def _mean_over_classes(function: MetricFunction, y: np.ndarray, scores: np.ndarray, weights: Weights) -> float:
    """Each class against the rest, leaving out the classes for which `function` is undefined."""
    values = np.array([function((y == code).astype(np.int64), column, weights) for code, column in enumerate(scores.T)])
    return _ratio(np.nansum(values), np.sum(~np.isnan(values)))


def _mean_over_predictions(function: MetricFunction, y: np.ndarray, scores: np.ndarray, weights: Weights) -> float:
    is_predicted = scores.argmax(1)[:, None] == np.arange(scores.shape[1])
    return _mean_over_classes(function, y, is_predicted, weights)


def _mean_over_labels(function: MetricFunction, y: np.ndarray, scores: np.ndarray, weights: Weights) -> float:
    """With several labels, y has a column of 0, 1 and NaN for each. A label with an undefined value is left out."""
    values = []
    for labels, column in zip(y.T, scores.T, strict=True):
        known = ~np.isnan(labels)
        if known.any():
            values.append(function(labels[known].astype(np.int64), column[known], _some(weights, known)))
    return _ratio(np.nansum(values), np.sum(~np.isnan(values)))


def _some(weights: Weights, mask: np.ndarray) -> Weights:
    return None if weights is None else weights[mask]


# In regression, y and the scores are numbers in the same units.
def r2(y: np.ndarray, scores: np.ndarray, weights: Weights = None) -> float:
    """The share of the variance of y that the scores explain. It is below zero if they do worse than its mean."""
    variance = np.average((y - np.average(y, weights=weights)) ** 2, weights=weights) if np.ptp(y) else 0.0
    return 1 - _ratio(rmse(y, scores, weights) ** 2, variance)


def rmse(y: np.ndarray, scores: np.ndarray, weights: Weights = None) -> float:
    """The root of the mean squared error."""
    return math.sqrt(np.average((y - scores) ** 2, weights=weights))


def mae(y: np.ndarray, scores: np.ndarray, weights: Weights = None) -> float:
    """The mean absolute error."""
    return float(np.average(np.abs(y - scores), weights=weights))


def spearman(y: np.ndarray, scores: np.ndarray, weights: Weights = None) -> float:
    """The correlation of the ranks. Constant scores rank nothing, and have 0."""
    if not np.ptp(y):
        return math.nan
    if not np.ptp(scores):
        return 0.0
    covariance = np.cov(_ranks(y, weights), _ranks(scores, weights), aweights=weights, ddof=0)
    return _ratio(covariance[0, 1], math.sqrt(covariance[0, 0] * covariance[1, 1]))


def _ranks(values: np.ndarray, weights: Weights) -> np.ndarray:
    """The weight of the rows below each value, and half that of the rows that equal it."""
    level = np.unique(values, return_inverse=True)[1]
    totals = np.bincount(level, weights)
    return (np.cumsum(totals) - totals / 2)[level]


BINARY_METRICS = {
    "accuracy": Metric(accuracy),
    "balanced_accuracy": Metric(balanced_accuracy),
    "auc": Metric(auc),
    "average_precision": Metric(average_precision),
    "f1": Metric(f1),
    "tpr": Metric(tpr),
    "tnr": Metric(tnr),
}
MULTI_CLASS_METRICS = {
    "accuracy": Metric(_top_class_accuracy),
    "balanced_accuracy": Metric(partial(_mean_over_predictions, tpr)),
    "auc": Metric(partial(_mean_over_classes, auc)),
    "average_precision": Metric(partial(_mean_over_classes, average_precision)),
    "f1": Metric(partial(_mean_over_predictions, f1)),
    "tpr": Metric(partial(_mean_over_predictions, tpr)),
    "tnr": Metric(partial(_mean_over_predictions, tnr)),
}
MULTI_LABEL_METRICS = {name: Metric(partial(_mean_over_labels, metric)) for name, metric in BINARY_METRICS.items()}
PROBABILITY_METRICS = {
    "log_loss": Metric(log_loss, higher_is_better=False, of_probabilities=True),
    "brier": Metric(brier, higher_is_better=False, of_probabilities=True),
}
MULTI_LABEL_PROBABILITY_METRICS = {
    name: replace(metric, function=partial(_mean_over_labels, metric)) for name, metric in PROBABILITY_METRICS.items()
}
REGRESSION_METRICS = {
    "r2": Metric(r2),
    "rmse": Metric(rmse, higher_is_better=False),
    "mae": Metric(mae, higher_is_better=False),
    "spearman": Metric(spearman),
}


def most_accurate_threshold(scores: np.ndarray, positive: np.ndarray, weights: np.ndarray | float = 1.0) -> float:
    """The threshold with the best accuracy, midway between two neighbouring scores. Of equally good ones, the middle.

    Parameters
    ----------
    scores : ndarray of shape (rows,)
    positive : bool ndarray of shape (rows,)
    weights : ndarray of shape (rows,), or a number

    Returns
    -------
    float
    """
    values, rank = np.unique(scores, return_inverse=True)
    gain_of_passing = np.bincount(rank, np.where(positive, -weights, weights))
    gains = np.append(0, np.cumsum(gain_of_passing))
    margin = max(np.ptp(values), 1e-6) / len(values)
    thresholds = np.concatenate([values[:1] - margin, (values[1:] + values[:-1]) / 2, values[-1:] + margin])
    best = np.flatnonzero(np.isclose(gains, gains.max(), rtol=1e-12, atol=0))
    return float(thresholds[best[len(best) // 2]])
