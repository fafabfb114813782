"""Comparing learners over data sets by their ranks (Demšar, JMLR 7, 2006)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from milgpu.runtime.errors import InputError


@dataclass(frozen=True)
class Ranks:
    """
    Attributes
    ----------
    average : `(learners,)`; 1 is the best.
    statistic, p_value : of the Friedman test.
    critical_difference : of the Nemenyi test at `alpha`.
    """

    average: np.ndarray
    statistic: float
    p_value: float
    critical_difference: float
    alpha: float

    def groups(self) -> list[np.ndarray]:
        """The largest sets of learners that cannot be told apart: all of them, unless the Friedman test rejects."""
        order = np.argsort(self.average, kind="stable")
        if self.p_value >= self.alpha:
            return [order]
        ends = np.searchsorted(self.average[order], self.average[order] + self.critical_difference)
        return [order[k:end] for k, end in enumerate(ends) if end - k > 1 and (k == 0 or end > ends[k - 1])]


def compare_ranks(scores: ArrayLike, alpha: float = 0.1) -> Ranks:
    """`scores` is `(data sets, learners)`, and higher is better."""
    count, learners = _ranked(scores).shape
    return Ranks(average_ranks(scores), *friedman(scores), critical_difference(learners, count, alpha), alpha)


def average_ranks(scores: ArrayLike) -> np.ndarray:
    """Tied learners share the mean of their places."""
    return _ranked(scores).mean(0)


def friedman(scores: ArrayLike) -> tuple[float, float]:
    """The chi-squared statistic, corrected for ties, and its p-value. Unlike SciPy's, it takes two learners."""
    centred = (ranks := _ranked(scores)) - (ranks.shape[1] + 1) / 2
    if not centred.any():
        return 0.0, 1.0
    statistic = (ranks.shape[1] - 1) * np.sum(centred.sum(0) ** 2) / np.sum(centred**2)
    return float(statistic), float(stats.chi2.sf(statistic, ranks.shape[1] - 1))


def critical_difference(learners: int, datasets: int, alpha: float = 0.1) -> float:
    """Nemenyi's: two learners differ if their average ranks are this far apart."""
    if not 0 < alpha < 1 or learners < 2 or datasets < 1:
        raise InputError(f"needs two learners, a data set and 0 < alpha < 1; got {learners}, {datasets} and {alpha}")
    q = stats.studentized_range.ppf(1 - alpha, learners, np.inf) / np.sqrt(2)
    return float(q * np.sqrt(learners * (learners + 1) / (6 * datasets)))


def _ranked(scores: ArrayLike) -> np.ndarray:
    table = np.asarray(scores, dtype=np.float64)
    if table.ndim != 2 or table.shape[0] < 1 or table.shape[1] < 2:
        raise InputError(f"scores must be (data sets, learners), with two learners or more; got shape {table.shape}")
    if len(gaps := np.argwhere(np.isnan(table))):
        raise InputError(f"data set {gaps[0, 0]} has no score for learner {gaps[0, 1]}; leave one of them out")
    return stats.rankdata(-table.round(12), axis=1)
