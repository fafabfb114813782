"""How far two measures agree on the order of learners (Vanwinckelen et al., sections 4.2 and 4.3).

A learner that lacks either figure (NaN) is left out. What is then undefined is NaN.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import rankdata

from milgpu.runtime.errors import InputError


def spearman(first: ArrayLike, second: ArrayLike) -> float:
    """The correlation of the ranks."""
    a, b = (rankdata(values) - (len(values) + 1) / 2 for values in _both(first, second))
    return float(a @ b / math.sqrt(spread)) if (spread := (a @ a) * (b @ b)) else math.nan


def higher_given(measure: ArrayLike, given: ArrayLike) -> float:
    """Of the pairs of learners in which one is higher by `given`, the share in which it is higher by `measure` too."""
    also, higher = (values[:, None] > values for values in _both(measure, given))
    return float((also & higher).sum() / higher.sum()) if higher.any() else math.nan


def global_ranking(scores: ArrayLike) -> np.ndarray:
    """Each learner's place, from 1 for the best, by the sum of its ranks over `(data sets, learners)` scores.

    A data set's ranks are first spread over [0, 1], which changes no place and allows for missing scores.
    """
    table = np.asarray(scores, dtype=np.float64)
    if table.ndim != 2:
        raise InputError(f"scores must be (data sets, learners); got shape {table.shape}")
    known = ~np.isnan(table)
    shares = (rankdata(-table.round(12), axis=1, nan_policy="omit") - 1) / np.maximum(known.sum(1) - 1, 1)[:, None]
    means = np.nansum(shares, 0) / np.where(known.any(0), known.sum(0), np.nan)
    return rankdata(means.round(12), nan_policy="omit")


def _both(first: ArrayLike, second: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    a, b = np.asarray(first, dtype=np.float64), np.asarray(second, dtype=np.float64)
    if a.ndim != 1 or a.shape != b.shape:
        raise InputError(f"expected two figures for each learner; got shapes {a.shape} and {b.shape}")
    known = ~np.isnan(a + b)
    return a[known].round(12), b[known].round(12)
