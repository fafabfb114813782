"""How far two measures agree on the order of learners (Vanwinckelen et al., sections 4.2 and 4.3).

A learner that lacks either value (NaN) is left out, and a result that is then undefined is NaN. Values are rounded to
12 decimals, so that rounding errors do not break ties.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import rankdata

from milgpu.core import metrics
from milgpu.core.arrays import as_array
from milgpu.runtime.errors import InputError


def spearman(first: ArrayLike, second: ArrayLike) -> float:
    """Spearman's rho: the correlation of the learners' ranks under two measures.

    Parameters
    ----------
    first, second : array of shape (learners,)

    Returns
    -------
    float
        NaN if either measure ties all the learners.
    """
    first_values, second_values = _known_pairs(first, second)
    if len(set(first_values)) < 2 or len(set(second_values)) < 2:
        return math.nan
    return metrics.spearman(first_values, second_values)


def higher_given(measure: ArrayLike, given: ArrayLike) -> float:
    """The probability that one learner beats another by `measure`, given that it does by `given`.

    Parameters
    ----------
    measure, given : array of shape (learners,)

    Returns
    -------
    float
        A share of the pairs of learners that `given` does not tie. NaN if there is none.
    """
    measure_values, given_values = _known_pairs(measure, given)
    higher_by_measure = measure_values[:, None] > measure_values  # (learners, learners)
    higher_by_given = given_values[:, None] > given_values
    if not higher_by_given.any():
        return math.nan
    return float((higher_by_measure & higher_by_given).sum() / higher_by_given.sum())


def global_ranking(scores: ArrayLike) -> np.ndarray:
    """Rank the learners by the sum of their ranks over the data sets.

    Each data set's ranks are first scaled to [0, 1], and then averaged. That changes nothing in a full table, and
    allows for missing scores.

    Parameters
    ----------
    scores : array of shape (data sets, learners)
        Higher is better. NaN is a missing score.

    Returns
    -------
    ndarray of shape (learners,)
        1 is the best. Tied learners share the mean of their ranks, and a learner without scores has NaN.
    """
    table = as_array(scores, np.float64)
    if table.ndim != 2:
        raise InputError(f"scores must be (data sets, learners); got shape {table.shape}")
    known = ~np.isnan(table)
    ranks = rankdata(-table.round(12), axis=1, nan_policy="omit")
    rank_ranges = np.maximum(known.sum(1) - 1, 1)
    scaled_ranks = (ranks - 1) / rank_ranges[:, None]
    n_scores = np.where(known.any(0), known.sum(0), np.nan)
    mean_ranks = np.nansum(scaled_ranks, 0) / n_scores
    return rankdata(mean_ranks.round(12), nan_policy="omit")


def _known_pairs(first: ArrayLike, second: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Both measures, rounded, for the learners that have both."""
    a = as_array(first, np.float64)
    b = as_array(second, np.float64)
    if a.ndim != 1 or a.shape != b.shape:
        raise InputError(f"expected two figures for each learner; got shapes {a.shape} and {b.shape}")
    known = ~np.isnan(a + b)
    return a[known].round(12), b[known].round(12)
