"""Held-out bags of high and of low risk, and whether their survival differs."""

from typing import NamedTuple

import numpy as np

from milgpu.core.survival import LogRank, log_rank
from milgpu.evaluation.frames import join_folds
from milgpu.evaluation.results import Result


class RiskGroups(NamedTuple):
    """For each bag, or each group of bags: its event, its time, and whether its risk is high."""

    event: np.ndarray
    time: np.ndarray
    is_high: np.ndarray

    def test(self) -> LogRank:
        """The log-rank test of the two."""
        return log_rank(self.event, self.time, self.is_high)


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
    held_out = join_folds(result, level, repeat=0)
    risks = held_out.scores[level]
    is_high = np.zeros(len(risks), bool)
    for fold in np.unique(held_out.folds):
        own = held_out.folds == fold
        is_high[own] = risks[own] > np.median(risks[own])
    first = np.sort(np.unique(held_out.indices, return_index=True)[1])
    event, time = held_out.codes[first].T
    return RiskGroups(event == 1, time, is_high[first])
