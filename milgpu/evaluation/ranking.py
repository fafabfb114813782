"""Comparing learners over data sets by their ranks (Demšar, JMLR 7, 2006)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from milgpu.core.arrays import as_array
from milgpu.runtime.errors import InputError


@dataclass(frozen=True)
class Ranks:
    """The learners' average ranks, and the tests of their differences.

    Attributes
    ----------
    average : ndarray of shape (learners,)
        Each learner's mean rank over the data sets. 1 is the best.
    statistic, p_value : float
        Those of the Friedman test.
    critical_difference : float
        That of the Nemenyi test: two learners differ if their average ranks are this far apart.
    alpha : float
        The significance level of both tests.
    """

    average: np.ndarray
    statistic: float
    p_value: float
    critical_difference: float
    alpha: float

    def groups(self) -> list[np.ndarray]:
        """The maximal groups of learners that cannot be told apart: the bars of a critical difference diagram.

        Returns
        -------
        list of ndarray
            The indices of each group's two or more learners, the best first. Groups may overlap. Unless the Friedman
            test rejects, there is one group of all the learners.
        """
        order = np.argsort(self.average, kind="stable")
        if self.p_value >= self.alpha:
            return [order]
        sorted_ranks = self.average[order]
        ends = np.searchsorted(sorted_ranks, sorted_ranks + self.critical_difference)
        groups = []
        previous_end = 0
        for start, end in enumerate(ends):
            inside_previous = end <= previous_end
            if end - start > 1 and not inside_previous:
                groups.append(order[start:end])
            previous_end = end
        return groups


def compare_ranks(scores: ArrayLike, alpha: float = 0.1) -> Ranks:
    """Rank the learners on each data set, and apply the Friedman and Nemenyi tests.

    Parameters
    ----------
    scores : array of shape (data sets, learners)
        Higher is better. None may be NaN.
    alpha : float, default=0.1
        The significance level.

    Returns
    -------
    Ranks
    """
    n_datasets, n_learners = _ranks(scores).shape
    statistic, p_value = friedman(scores)
    difference = critical_difference(n_learners, n_datasets, alpha)
    return Ranks(average_ranks(scores), statistic, p_value, difference, alpha)


def average_ranks(scores: ArrayLike) -> np.ndarray:
    """Each learner's mean rank over the data sets.

    Parameters
    ----------
    scores : array of shape (data sets, learners)
        Higher is better.

    Returns
    -------
    ndarray of shape (learners,)
        1 is the best. Learners that tie on a data set share the mean of their ranks there.
    """
    return _ranks(scores).mean(0)


def friedman(scores: ArrayLike) -> tuple[float, float]:
    """The Friedman test of whether the learners differ. Unlike SciPy's, it takes as few as two learners.

    Parameters
    ----------
    scores : array of shape (data sets, learners)

    Returns
    -------
    statistic : float
        The chi-squared statistic, corrected for ties.
    p_value : float
    """
    ranks = _ranks(scores)
    n_learners = ranks.shape[1]
    centred = ranks - (n_learners + 1) / 2
    if not centred.any():  # the learners tie on every data set
        return 0.0, 1.0
    degrees_of_freedom = n_learners - 1
    statistic = degrees_of_freedom * np.sum(centred.sum(0) ** 2) / np.sum(centred**2)
    return float(statistic), float(stats.chi2.sf(statistic, degrees_of_freedom))


def critical_difference(learners: int, datasets: int, alpha: float = 0.1) -> float:
    """The critical difference of the Nemenyi test: two learners differ if their average ranks are this far apart.

    Parameters
    ----------
    learners, datasets : int
        How many there are of each.
    alpha : float, default=0.1
        The significance level.

    Returns
    -------
    float
    """
    if not 0 < alpha < 1 or learners < 2 or datasets < 1:
        raise InputError(f"needs two learners, a data set and 0 < alpha < 1; got {learners}, {datasets} and {alpha}")
    q = stats.studentized_range.ppf(1 - alpha, learners, np.inf) / np.sqrt(2)
    return float(q * np.sqrt(learners * (learners + 1) / (6 * datasets)))


def _ranks(scores: ArrayLike) -> np.ndarray:
    """The learners' ranks on each data set. Scores are rounded, so that rounding errors do not break ties."""
    table = as_array(scores, np.float64)
    if table.ndim != 2 or table.shape[0] < 1 or table.shape[1] < 2:
        raise InputError(f"scores must be (data sets, learners), with two learners or more; got shape {table.shape}")
    missing = np.argwhere(np.isnan(table))
    if len(missing):
        dataset, learner = missing[0]
        raise InputError(f"data set {dataset} has no score for learner {learner}; leave one of them out")
    return stats.rankdata(-table.round(12), axis=1)
