"""Metrics of scores against labels of 0 and 1. A score above zero predicts 1. An undefined metric is NaN.

With more classes, labels count from 0 and scores have a column for each. The highest predicts, and every metric but
accuracy is the mean over the classes, each against the rest.

A search computes thousands of these on a few dozen bags each, where scikit-learn's input checks would take longer
than the fits; the tests hold each to scikit-learn's value.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from milgpu.core.bags import BagsLike, as_bags
from milgpu.core.labels import as_labels, encode
from milgpu.runtime.errors import InputError


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.nan


def accuracy(y: np.ndarray, scores: np.ndarray) -> float:
    return _ratio(np.sum((scores > 0) == y), len(y))


def tpr(y: np.ndarray, scores: np.ndarray) -> float:
    return accuracy(y[y == 1], scores[y == 1])


def tnr(y: np.ndarray, scores: np.ndarray) -> float:
    return accuracy(y[y == 0], scores[y == 0])


def balanced_accuracy(y: np.ndarray, scores: np.ndarray) -> float:
    return (tpr(y, scores) + tnr(y, scores)) / 2


def f1(y: np.ndarray, scores: np.ndarray) -> float:
    return _ratio(2 * np.sum(y[scores > 0]), np.sum(y) + np.sum(scores > 0))


def counts_by_score(y: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of positives and of negatives at each distinct score, from the highest down."""
    place = np.unique(-scores, return_inverse=True)[1]
    return np.bincount(place, y), np.bincount(place, 1 - y)


def auc(y: np.ndarray, scores: np.ndarray) -> float:
    positives, negatives = counts_by_score(y, scores)
    return _ratio(negatives @ (np.cumsum(positives) - positives / 2), positives.sum() * negatives.sum())


def average_precision(y: np.ndarray, scores: np.ndarray) -> float:
    positives, negatives = counts_by_score(y, scores)
    return _ratio(positives @ (np.cumsum(positives) / np.cumsum(positives + negatives)), positives.sum())


Metric = Callable[[np.ndarray, np.ndarray], float]


def _for_any_classes(metric: Metric, y: np.ndarray, scores: np.ndarray) -> float:
    if scores.ndim == 1:
        return metric(y, scores)
    if metric is accuracy:
        return _ratio(np.sum(scores.argmax(1) == y), len(y))
    if metric not in (auc, average_precision):
        scores = scores.argmax(1)[:, None] == np.arange(scores.shape[1])
    metric = tpr if metric is balanced_accuracy else metric
    values = np.array([metric((y == code).astype(np.int64), column) for code, column in enumerate(scores.T)])
    return _ratio(np.nansum(values), np.sum(~np.isnan(values)))


METRICS: dict[str, Metric] = {
    metric.__name__: partial(_for_any_classes, metric)
    for metric in (accuracy, balanced_accuracy, auc, average_precision, f1, tpr, tnr)
}
LEVELS = ("bag", "instance")


def measure(level: str, y: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """Every metric of one level, leaving out unknown labels (-1). Empty if no label is known."""
    known = y >= 0
    return {f"{level}_{name}": metric(y[known], scores[known]) for name, metric in METRICS.items() if known.any()}


def bag_metric(name: str) -> Metric:
    """The metric by which models may be chosen."""
    level, _, rest = str(name).partition("_")
    if level == "instance" and rest in METRICS:
        raise InputError(f"a search cannot select by {name}, since instance labels serve for scoring alone")
    if level != "bag" or rest not in METRICS:
        raise InputError(f"metric must be one of {', '.join('bag_' + metric for metric in METRICS)}; got {name!r}")
    return METRICS[rest]


def scorer(name: str = "bag_auc") -> Callable[[Any, BagsLike, ArrayLike], float]:
    """A bag metric for scikit-learn's `scoring=`.

    scikit-learn's own "roc_auc" takes the label that sorts last for positive, so it turns "active" against
    "inactive" upside down. This one asks the learner.
    """
    return partial(_score, bag_metric(name))


def _score(metric: Metric, learner: Any, bags: BagsLike, y: ArrayLike) -> float:
    bags = as_bags(bags)
    return metric(encode(as_labels(y, bags.ids), learner.classes_), learner.decision_function(bags))
