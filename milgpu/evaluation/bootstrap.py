"""How much a metric would vary with another sample of test bags. The models are taken as fixed."""

import math

import numpy as np

from milgpu.core.metrics import Metric

MOST_DRAWN_ROWS = 2 * 10**8  # over all the resamples; a larger test set gets fewer resamples
FEWEST = 100  # resamples, however large the test set


def bootstrap_interval(
    metric: Metric,
    y: np.ndarray,
    scores: np.ndarray,
    bag: np.ndarray,
    repeat: np.ndarray,
    resamples: int = 1000,
    confidence: float = 0.95,
    seed: int = 0,
) -> tuple[float, float]:
    """A percentile bootstrap interval for a metric's mean over the repeats of a cross-validation.

    Bags are resampled whole, with all their rows in every repeat.

    Parameters
    ----------
    metric : callable
        `metric(y, scores)` returns a float, or NaN where it is undefined.
    y, scores : ndarray of shape (rows, ...)
        The label and the score of each row. A row is a bag or an instance, in one repeat.
    bag : ndarray of shape (rows,)
        The index of each row's bag, from 0.
    repeat : ndarray of shape (rows,)
        The repeat of each row.
    resamples : int, default=1000
        Fewer are drawn from a very large test set.
    confidence : float, default=0.95
    seed : int, default=0

    Returns
    -------
    low, high : float
        Over the resamples for which the metric is defined. NaN if there is none.
    """
    return percentiles(resampled(metric, y, scores, bag, repeat, resamples, seed), confidence)


def resampled(
    metric: Metric,
    y: np.ndarray,
    scores: np.ndarray,
    unit: np.ndarray,
    repeat: np.ndarray,
    resamples: int,
    seed: int | None,
) -> np.ndarray:
    """A metric on each resample, or NaN. `unit` is each row's bag or group; see `bootstrap_interval` for the rest.

    The draws depend only on the seed and the number of units, so two models' values on the same units are paired.
    """
    rng = np.random.default_rng(seed)
    n_units = int(unit.max()) + 1
    rows_by_repeat = [np.flatnonzero(repeat == number) for number in np.unique(repeat)]
    affordable = max(FEWEST, MOST_DRAWN_ROWS // len(y))
    estimates = np.full(min(resamples, affordable), np.nan)
    if n_units == 1:  # which shows no variation
        return estimates
    for number in range(len(estimates)):
        times_drawn = np.bincount(rng.integers(n_units, size=n_units), minlength=n_units)
        drawn = [np.repeat(rows, times_drawn[unit[rows]]) for rows in rows_by_repeat]
        values = [metric(y[rows], scores[rows]) for rows in drawn if len(rows)]
        defined = [value for value in values if not math.isnan(value)]
        if defined:
            estimates[number] = sum(defined) / len(defined)
    return estimates


def percentiles(estimates: np.ndarray, confidence: float = 0.95) -> tuple[float, float]:
    """The ends of the middle share of those estimates that are not NaN; NaN if there is none."""
    if np.isnan(estimates).all():
        return np.nan, np.nan
    low, high = np.nanquantile(estimates, [(1 - confidence) / 2, (1 + confidence) / 2])
    return float(low), float(high)
