"""Metrics of scores against the truth. A metric that the labels leave undefined is NaN.

A search computes thousands of these on a few dozen bags each, where scikit-learn's input checks would take longer
than the fits; the tests hold each to scikit-learn's value.

The plain functions are for two classes. Each takes

    y         (rows,) of 0 and 1
    scores    (rows,), where a score above zero predicts 1
    weights   (rows,), or None to count every row once

AUC, average precision and Spearman's rho compare one row's score with another's. After cross-validation, rows of
different folds were scored by different models, whose offsets and scales differ. Worse, a model's offset runs against
its own test rows: the more positives a fold holds out, the fewer its model has seen. So each of these metrics has a
second form, `within_folds`, which no fold's offset can move.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from milgpu.core.arrays import on_host

Weights: TypeAlias = np.ndarray | None
MetricFunction: TypeAlias = Callable[[np.ndarray, np.ndarray, Weights], float]
OfWeights: TypeAlias = Callable[[Weights], float]  # a metric of fixed rows, which a bootstrap calls many times
FoldFunction: TypeAlias = Callable[[np.ndarray, np.ndarray, np.ndarray], OfWeights]
LEAST_PROBABILITY = float(np.finfo(np.float64).eps)  # so that one sure mistake has a finite log loss


def _count_rows(y: np.ndarray, counts: np.ndarray) -> float:
    return float(counts.sum())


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
    within_folds : callable or None
        For a metric that compares rows, its form for the scores of several models. It takes the coded labels, the
        scores and each row's fold, from 0, and returns a function of the weights.
    bounds : (float, float)
        The lowest and the highest value that it can have.
    trials : callable
        Of the coded labels and how much each row counts: the number of rows on which the metric rests, as a true
        positive rate rests on the positives. It tells how far to trust a figure that is near one of two finite bounds.
    """

    function: MetricFunction
    higher_is_better: bool = True
    of_probabilities: bool = False
    within_folds: FoldFunction | None = None
    bounds: tuple[float, float] = (0.0, 1.0)
    trials: Callable[[np.ndarray, np.ndarray], float] = _count_rows

    def __call__(self, y: np.ndarray, scores: np.ndarray, weights: Weights = None) -> float:
        return self.function(on_host(y), on_host(scores), on_host(weights))

    def oriented(self, values: Any) -> Any:
        """Values of this metric, negated if need be, so that the highest is the best."""
        return values if self.higher_is_better else -values


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.nan


def _total(mask: np.ndarray, weights: Weights) -> float:
    return float(np.count_nonzero(mask) if weights is None else (weights * mask).sum())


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
    return _counts_by_rank(y, _rank_from_top(scores), weights)


def _rank_from_top(scores: np.ndarray) -> np.ndarray:
    return np.unique(-scores, return_inverse=True)[1]


def _counts_by_rank(y: np.ndarray, rank: np.ndarray, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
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
    return _precision_of_counts(*counts_by_score(y, scores, weights))


def _precision_of_counts(positives: np.ndarray, negatives: np.ndarray) -> float:
    retrieved = np.cumsum(positives + negatives)
    precision = np.cumsum(positives) / np.where(retrieved > 0, retrieved, 1)
    return _ratio(positives @ precision, positives.sum())


def auc_within_folds(y: np.ndarray, scores: np.ndarray, fold: np.ndarray) -> OfWeights:
    """The mean of the folds' AUCs, where a fold of P positives and N negatives weighs `P N / (P + N)`.

    With those weights, as in van Elteren's test, a fold counts by its size, and one with a single class not at all.
    """
    keys, rank = np.unique(fold * len(y) + _rank_from_top(scores), return_inverse=True)
    starts = np.unique(keys // len(y), return_index=True)[1]  # of each fold, among the keys

    def of_weights(weights: Weights) -> float:
        positives, negatives = _counts_by_rank(y, rank, weights)
        n_positives = np.add.reduceat(positives, starts)
        n_negatives = np.add.reduceat(negatives, starts)
        positives_above = np.cumsum(positives) - positives / 2
        in_earlier_folds = np.cumsum(n_positives) - n_positives
        ordered_pairs = np.add.reduceat(negatives * positives_above, starts) - n_negatives * in_earlier_folds
        sizes = np.maximum(n_positives + n_negatives, np.finfo(np.float64).tiny)
        return _ratio((ordered_pairs / sizes).sum(), (n_positives * n_negatives / sizes).sum())

    return of_weights


def average_precision_within_folds(y: np.ndarray, scores: np.ndarray, fold: np.ndarray) -> OfWeights:
    """The average precision of the `aligned_scores`. The folds' own are far too high where the folds are small."""
    if not _varies_within(y, fold).any():
        return lambda weights: math.nan
    rank = _rank_from_top(aligned_scores(y, scores, fold))
    return lambda weights: _precision_of_counts(*_counts_by_rank(y, rank, weights))


def aligned_scores(y: np.ndarray, scores: np.ndarray, fold: np.ndarray) -> np.ndarray:
    """The scores of several folds on one scale, on which neither a model's offset nor its scale is left.

    Each fold's scores are standardised. A fold with more positives should then lie higher, and one with both classes
    should spread more than one with a single class. So each gets the mean and the variance that its share of positives
    implies, given the gap between the classes and the variance within a class, both measured within the folds.

    A small fold also spreads more or less by chance, as when its one positive scores high. That part is put back, since
    otherwise the best bag of every fold would rank near the top.
    """
    share = _fold_means(y, fold)
    label_variance = share * (1 - share)
    has_both = label_variance > 0
    if not has_both.any() or not fold.any():
        return scores
    centred = _centred(scores, fold)
    deviation = np.sqrt(_fold_means(centred**2, fold))
    standardised = centred / np.where(deviation > 0, deviation, 1)
    covariance = _fold_means(standardised * (y - share), fold)
    gap = covariance.sum() / label_variance.sum()
    own_gap = covariance[has_both] / label_variance[has_both]
    class_variance = np.mean((standardised[has_both] - own_gap * (y - share)[has_both]) ** 2)
    centre = gap * np.where(deviation > 0, share, y.mean())  # constant scores are not put in order by the labels
    spread = np.sqrt(class_variance + gap**2 * label_variance)
    varies = (deviation > 0) & (spread > 0)
    if varies.any():
        spread[varies] *= _chance_factors(deviation[varies] / spread[varies], standardised[varies], fold[varies])
    return centre + spread * standardised


def _chance_factors(scale: np.ndarray, standardised: np.ndarray, fold: np.ndarray) -> np.ndarray:
    """For each row, the factor by which its fold's scale departs from the others' by chance, by empirical Bayes.

    Over samples of n rows, the logarithm of a standard deviation has a variance of about `kurtosis / (4 n)`.
    """
    departure = np.log(scale) - np.log(scale).mean()
    chance_variance = np.mean(standardised**4 / (4 * np.bincount(fold)[fold]))
    return np.exp(departure * chance_variance / max(departure.var(), chance_variance))


def _fold_means(values: np.ndarray, fold: np.ndarray) -> np.ndarray:
    """For each row, the mean of its fold."""
    return np.bincount(fold, values)[fold] / np.bincount(fold)[fold]


def _varies_within(values: np.ndarray, fold: np.ndarray) -> np.ndarray:
    """For each row, whether its fold has two different values."""
    example = np.zeros(fold.max() + 1, values.dtype)
    example[fold] = values
    return np.bincount(fold, values != example[fold])[fold] > 0


def _centred(values: np.ndarray, fold: np.ndarray) -> np.ndarray:
    """The values less their fold's mean. A constant fold has zeros, and no rounding errors that could be ranked."""
    return np.where(_varies_within(values, fold), values - _fold_means(values, fold), 0.0)


def _count_positives(y: np.ndarray, counts: np.ndarray) -> float:
    return float(counts[y == 1].sum())


def _count_negatives(y: np.ndarray, counts: np.ndarray) -> float:
    return float(counts[y == 0].sum())


def _count_rarer(y: np.ndarray, counts: np.ndarray) -> float:
    """Twice the rarer class, since a mistake on one of its rows costs half of that row's share."""
    return 2 * min(_count_positives(y, counts), _count_negatives(y, counts))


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


def _mean_over_predictions(function: MetricFunction, y: np.ndarray, scores: np.ndarray, weights: Weights) -> float:
    is_predicted = scores.argmax(1)[:, None] == np.arange(scores.shape[1])
    return _mean_over_columns(function, y, is_predicted, weights)


def binary_columns(y: np.ndarray, n_columns: int) -> Iterator[tuple[int, np.ndarray | slice, np.ndarray]]:
    """For each class or label that is known somewhere: its column of the scores, those rows, and their 0s and 1s.

    With several labels, y has a column of 0, 1 and NaN for each.
    """
    if y.ndim == 1:
        for code in range(n_columns):
            yield code, slice(None), (y == code).astype(np.int64)
        return
    for column, labels in enumerate(y.T):
        known = ~np.isnan(labels)
        if known.any():
            yield column, known, labels[known].astype(np.int64)


def _mean_over_columns(function: MetricFunction, y: np.ndarray, scores: np.ndarray, weights: Weights) -> float:
    """Each class against the rest, or each label, leaving out those for which `function` is undefined."""
    columns = binary_columns(y, scores.shape[1])
    return defined_mean([function(own, scores[rows, column], _some(weights, rows)) for column, rows, own in columns])


def _columns_within_folds(function: FoldFunction, y: np.ndarray, scores: np.ndarray, fold: np.ndarray) -> OfWeights:
    columns = binary_columns(y, scores.shape[1])
    return mean_of_parts([(function(own, scores[rows, column], fold[rows]), rows) for column, rows, own in columns])


def mean_of_parts(parts: list[tuple[OfWeights, Any]]) -> OfWeights:
    """The `defined_mean` of some metrics, each of which comes with the rows that it measures."""
    return lambda weights: defined_mean([part(_some(weights, rows)) for part, rows in parts])


def _trials_of_columns(metric: Metric, y: np.ndarray, counts: np.ndarray) -> float:
    """One mistake moves a mean over k columns most in the column with the fewest trials, by 1 / (k trials)."""
    n_columns = y.max() + 1 if y.ndim == 1 else y.shape[1]
    trials = [metric.trials(own, counts[rows]) for _, rows, own in binary_columns(y, n_columns)]
    measured = [count for count in trials if count]
    return len(measured) * min(measured, default=0.0)


def _over_columns(metric: Metric, mean: Callable[..., float] = _mean_over_columns) -> Metric:
    """A metric of two classes, as its mean over more classes or over several labels."""
    within_folds = partial(_columns_within_folds, metric.within_folds) if metric.within_folds else None
    trials = partial(_trials_of_columns, metric)
    return replace(metric, function=partial(mean, metric.function), within_folds=within_folds, trials=trials)


def defined_mean(values: Iterable[float]) -> float:
    """The mean of the values that are not NaN; NaN if there is none."""
    defined = [value for value in values if not math.isnan(value)]
    return _ratio(sum(defined), len(defined))


def _some(weights: Weights, rows: np.ndarray | slice) -> Weights:
    return None if weights is None else weights[rows]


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


def spearman_within_folds(y: np.ndarray, scores: np.ndarray, fold: np.ndarray) -> OfWeights:
    """The correlation of the ranks, once the labels and the scores have each lost their fold's mean."""
    return partial(spearman, _centred(y, fold), _centred(scores, fold))


def _ranks(values: np.ndarray, weights: Weights) -> np.ndarray:
    """The weight of the rows below each value, and half that of the rows that equal it."""
    level = np.unique(values, return_inverse=True)[1]
    totals = np.bincount(level, weights)
    return (np.cumsum(totals) - totals / 2)[level]


BINARY_METRICS = {
    "accuracy": Metric(accuracy),
    "balanced_accuracy": Metric(balanced_accuracy, trials=_count_rarer),
    "auc": Metric(auc, within_folds=auc_within_folds, trials=_count_rarer),
    "average_precision": Metric(
        average_precision, within_folds=average_precision_within_folds, trials=_count_positives
    ),
    "f1": Metric(f1, trials=_count_positives),
    "tpr": Metric(tpr, trials=_count_positives),
    "tnr": Metric(tnr, trials=_count_negatives),
}
MULTI_CLASS_METRICS = {
    "accuracy": Metric(_top_class_accuracy),
    "balanced_accuracy": _over_columns(BINARY_METRICS["tpr"], _mean_over_predictions),
    **{name: _over_columns(BINARY_METRICS[name]) for name in ("auc", "average_precision")},
    **{name: _over_columns(BINARY_METRICS[name], _mean_over_predictions) for name in ("f1", "tpr", "tnr")},
}
MULTI_LABEL_METRICS = {name: _over_columns(metric) for name, metric in BINARY_METRICS.items()}
PROBABILITY_METRICS = {
    "log_loss": Metric(log_loss, higher_is_better=False, of_probabilities=True, bounds=(0.0, math.inf)),
    "brier": Metric(brier, higher_is_better=False, of_probabilities=True, bounds=(0.0, math.inf)),
}
MULTI_LABEL_PROBABILITY_METRICS = {name: _over_columns(metric) for name, metric in PROBABILITY_METRICS.items()}
REGRESSION_METRICS = {
    "r2": Metric(r2, bounds=(-math.inf, 1.0)),
    "rmse": Metric(rmse, higher_is_better=False, bounds=(0.0, math.inf)),
    "mae": Metric(mae, higher_is_better=False, bounds=(0.0, math.inf)),
    "spearman": Metric(spearman, within_folds=spearman_within_folds, bounds=(-1.0, 1.0)),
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
