"""Held-out bags of high and of low risk, and whether their survival differs."""

from typing import NamedTuple

import numpy as np

from milgpu.core.survival import LogRank, hazard_ratio, log_rank
from milgpu.evaluation.results import Result, join_folds


class RiskGroups(NamedTuple):
    """Held-out bags, or groups of bags, in two halves by their predicted risk.

    Attributes
    ----------
    event, time, is_high : ndarray of shape (rows,)
    unit : ndarray of shape (rows,)
        A number for each row's group, such as its hospital.
    inflation : float
        How many times the usual variance the test's statistic has, since the folds share their training bags.
    """

    event: np.ndarray
    time: np.ndarray
    is_high: np.ndarray
    unit: np.ndarray
    inflation: float

    def test(self) -> LogRank:
        """The two-sided log-rank test of the two halves. `hazard_ratio` gives its direction."""
        return log_rank(self.event, self.time, self.is_high, self.unit, self.inflation)

    def hazard_ratio(self) -> float:
        """Of high risk to low. It is above 1 if the model ranks the right way round."""
        return hazard_ratio(self.event, self.time, self.is_high)

    def summary(self) -> str:
        """The test and its direction, in a few words."""
        p_value = self.test().p_value
        if np.isnan(p_value):
            return "no log-rank test is possible"
        ratio = self.hazard_ratio()
        direction = ", the wrong way round" if ratio < 1 else ""
        return f"hazard ratio {ratio:.2f}{direction}, log-rank p = {p_value:.2g}"


def risk_groups(result: Result) -> RiskGroups:
    """Part each fold of the first repeat at the median of its own held-out risks, since those of two models differ.

    Where a patient has several bags, the patients are parted, so that none counts twice. For the same reason, one
    that several test sets hold counts only in the first.

    Parameters
    ----------
    result : Result
        Of a survival model, on bags with labels.

    Returns
    -------
    RiskGroups
    """
    level = "group" if "group" in result.levels else "bag"
    held_out = result.held_out()
    repeat = held_out.repeat(level, 0)
    is_high = np.zeros(len(repeat.rows), bool)
    for stratum in np.unique(repeat.stratum):
        own = repeat.stratum == stratum
        is_high[own] = repeat.comparable[own] > np.median(repeat.comparable[own])
    ids = join_folds(result, level, repeat=0).indices[repeat.rows]
    first = np.sort(np.unique(ids, return_index=True)[1])
    event, time = repeat.codes[first].T
    return RiskGroups(event == 1, time, is_high[first], held_out.units(level)[repeat.rows[first]], held_out.inflation)
