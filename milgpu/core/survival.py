"""Statistics of right-censored times. Each function takes some of

    event     (rows,) of bool: whether the event was seen at `time`; otherwise the row was censored then
    time      (rows,)
    risk      (rows,), where a higher one predicts an earlier event
    weights   (rows,), or None to count every row once

A row is at risk up to its time, that included.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, chdtri, fdtrc

TINY = 1e-12


def c_index(event: np.ndarray, time: np.ndarray, risk: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Harrell's concordance: of the pairs in which one row surely has its event first, the share that risk orders.

    An event comes before a censoring at the same time, two events at one time are no pair, and equal risks count half.
    A pair weighs the product of its rows' weights. NaN if there is no pair.
    """
    weights = np.ones(len(time)) if weights is None else weights
    turn = 2 * np.unique(time, return_inverse=True)[1] + ~event
    rank = np.unique(risk, return_inverse=True)[1]
    concordant = 0.0
    pairs = 0.0
    # As in a merge sort, each pair meets at the highest bit in which its turns differ.
    for bit in range(int(turn.max()).bit_length()):
        is_later = (turn >> bit) & 1 == 1
        first_key = (turn >> (bit + 1)) * len(rank)  # of the row's block
        order = np.argsort((first_key + rank)[is_later])
        keys = (first_key + rank)[is_later][order]
        weight_below = np.append(0.0, np.cumsum(weights[is_later][order]))
        earlier = event & ~is_later
        bounds = first_key[earlier] + np.stack(np.broadcast_arrays(0, rank[earlier], rank[earlier] + 1, len(rank)))
        start, lower, no_higher, end = weight_below[np.searchsorted(keys, bounds)]
        concordant += weights[earlier] @ ((lower + no_higher) / 2 - start)
        pairs += weights[earlier] @ (end - start)
    return float(concordant / pairs) if pairs else math.nan


def breslow(
    event: np.ndarray, time: np.ndarray, risk: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Breslow's baseline hazard, for a model in which a row's hazard is the baseline's times `exp(risk)`.

    Returns
    -------
    log_cumulative : ndarray of shape (rows,)
        The logarithm of the baseline's sum up to each row's time; -inf before the first event.
    log_step : ndarray of shape (rows,)
        The logarithm of its step at that time; -inf if there is no event then.
    """
    _, step_of_row = np.unique(time, return_inverse=True)
    peak = risk.max()
    at_risk = _from_then_on(np.bincount(step_of_row, weights * np.exp(risk - peak)))
    steps = np.bincount(step_of_row, weights * event) / np.maximum(at_risk, 1e-300)
    with np.errstate(divide="ignore"):
        return np.log(np.cumsum(steps))[step_of_row] - peak, np.log(steps)[step_of_row] - peak


def kaplan_meier(event: np.ndarray, time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct times in order, and the estimated share that survives beyond each."""
    times, step_of_row = np.unique(time, return_inverse=True)
    at_risk = _from_then_on(np.bincount(step_of_row))
    return times, np.cumprod(1 - np.bincount(step_of_row, event) / at_risk)


class LogRank(NamedTuple):
    """The chi-squared statistic, which has one degree of freedom, and its p-value. NaN if nothing can be compared."""

    statistic: float
    p_value: float


def log_rank(
    event: np.ndarray, time: np.ndarray, in_group: np.ndarray, cluster: np.ndarray | None = None, inflation: float = 1.0
) -> LogRank:
    """The log-rank test of whether the rows of the mask `in_group` have the same hazard as the others.

    Rows with the same number in `cluster`, such as the patients of a hospital, may be alike. The variance is then at
    least that between the clusters' sums of residuals, with their degrees of freedom. `inflation` multiplies it.
    """
    _, at_risk, share, events = _risk_sets(event, time, in_group)
    excess = (event & in_group).sum() - events @ share
    variance = inflation * (events * share * (1 - share) * (at_risk - events) / np.maximum(at_risk - 1, 1)).sum()
    statistic = float(excess**2 / variance) if variance else math.nan
    test = LogRank(statistic, float(chdtrc(1, statistic)))
    if cluster is None or not variance:
        return test
    _, cluster = np.unique(cluster, return_inverse=True)
    n_clusters = cluster.max() + 1
    if n_clusters in (1, len(event)):
        return test
    statistic = excess**2 / (inflation * _variance_between(event, time, in_group, cluster))
    p_value = float(fdtrc(1, n_clusters - 1, statistic))
    return LogRank(float(chdtri(1, p_value)), p_value) if p_value > test.p_value else test


def _variance_between(event: np.ndarray, time: np.ndarray, in_group: np.ndarray, cluster: np.ndarray) -> float:
    """The variance of the group's excess of events, from each cluster's sum of score residuals.

    A cluster that holds a part h of the information draws the estimate toward itself, so its residual is too small by
    the factor 1 - h.
    """
    step_of_row, at_risk, share, events = _risk_sets(event, time, in_group)
    hazard, of_share, of_square = (np.cumsum(share**power * events / at_risk)[step_of_row] for power in range(3))
    residuals = np.bincount(cluster, event * (in_group - share[step_of_row]) - (in_group * hazard - of_share))
    information = np.bincount(cluster, in_group * (hazard - 2 * of_share) + of_square)
    part = information / information.sum()
    corrected = (residuals - part * residuals.sum()) / np.maximum(1 - part, TINY)
    return max(float(corrected @ corrected) * len(part) / (len(part) - 1), TINY)


def hazard_ratio(event: np.ndarray, time: np.ndarray, in_group: np.ndarray) -> float:
    """The events of the rows `in_group` over those that the log-rank test expects, over the same for the other rows."""
    _, _, share, events = _risk_sets(event, time, in_group)
    observed = (event & in_group).sum()
    expected = events @ share
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(observed * (events.sum() - expected) / (expected * (events.sum() - observed)))


def _risk_sets(event: np.ndarray, time: np.ndarray, in_group: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each row's place among the distinct times; and at each, the rows at risk, the group's share, and the events."""
    _, step_of_row = np.unique(time, return_inverse=True)
    at_risk = _from_then_on(np.bincount(step_of_row))
    share = _from_then_on(np.bincount(step_of_row, in_group)) / at_risk
    return step_of_row, at_risk, share, np.bincount(step_of_row, event)


def _from_then_on(values: np.ndarray) -> np.ndarray:
    return np.cumsum(values[::-1])[::-1]
