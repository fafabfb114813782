"""Thresholds on log odds that move from 0 only so far that no class is neglected."""

from typing import Any

import numpy as np

from milgpu.core.targets import MultiClass, Target

LEAST_PREDICTED = 0.5  # a class is predicted at least this share of the times that it occurs
ROUNDS = 10  # over the classes, since one takes its bags from the others


def thresholds(target: Target, log_odds: np.ndarray, codes: np.ndarray, counts: np.ndarray) -> Any:
    """What to subtract from the log odds before a prediction is made.

    Parameters
    ----------
    target : Target
    log_odds : ndarray of shape (bags,) or (bags, columns)
        Held out.
    codes : ndarray of shape (bags,), or (bags, labels)
    counts : ndarray of shape (bags,)
        The bags' weights.

    Returns
    -------
    float, or ndarray of shape (columns,)
    """
    if not target.has_probabilities:
        return 0.0
    if isinstance(target, MultiClass):
        return _of_classes(log_odds, codes, counts)
    if log_odds.ndim == 1:
        return _of_two(log_odds, codes, counts)
    return np.array([_of_two(own, labels, counts) for own, labels in zip(log_odds.T, codes.T, strict=True)])


def _of_two(log_odds: np.ndarray, codes: np.ndarray, counts: np.ndarray) -> float:
    known = ~np.isnan(codes)
    if len(np.unique(codes[known])) < 2:
        return 0.0
    positive = np.average(codes[known], weights=counts[known])
    lowest = _quantile(log_odds[known], LEAST_PREDICTED * (1 - positive), counts[known])
    highest = _quantile(log_odds[known], 1 - LEAST_PREDICTED * positive, counts[known])
    return float(np.clip(0.0, lowest, highest))


def _of_classes(log_odds: np.ndarray, codes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The highest score predicts, so each neglected class in turn has its threshold lowered until it wins enough."""
    lowered = np.zeros(log_odds.shape[1])
    for _ in range(ROUNDS):
        for code in range(len(lowered)):
            scores = log_odds - lowered
            lead = scores[:, code] - np.delete(scores, code, 1).max(1)
            share = np.average(codes == code, weights=counts)
            lowered[code] += min(0.0, _quantile(lead, 1 - LEAST_PREDICTED * share, counts))
    return lowered


def _quantile(values: np.ndarray, below: float, counts: np.ndarray) -> float:
    order = np.argsort(values)
    shares = counts[order] / counts.sum()
    return float(np.interp(below, np.cumsum(shares) - shares / 2, values[order]))
