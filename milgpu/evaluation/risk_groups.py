"""Held-out bags of high and of low risk, and whether their survival differs."""

from typing import NamedTuple

import numpy as np

from milgpu.core.survival import LogRank, log_rank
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

    Where a patient has several bags, the patients are parted, so that none counts twice.

    Parameters
    ----------
    result : Result
        Of a survival model, on bags with labels.

    Returns
    -------
    RiskGroups
    """
    all_codes = []
    is_high = []
    for fold in result.folds[: len(result.folds) // result.repeats]:
        codes, risks = fold.at("bag" if fold.groups is None else "group")
        if len(risks):
            all_codes.append(codes)
            is_high.append(risks > np.median(risks))
    event, time = np.concatenate(all_codes).T
    return RiskGroups(event == 1, time, np.concatenate(is_high))
