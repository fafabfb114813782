"""Compiled passes over the vectors of one problem, each of shape `(n,)`. The notation is that of `batch.py`.

They take microseconds, so they keep the GIL: NumPy would give it up in each operation, and wait to get it back.
"""

import numpy as np

from milgpu.runtime.compiling import compiled
from milgpu.solvers.svm.batch import LEAST_RANGE


@compiled(brief=True)
def status(
    y: np.ndarray, f: np.ndarray, beta: np.ndarray, lo: np.ndarray, hi: np.ndarray, tol: float
) -> tuple[float, float, np.ndarray]:
    """The KKT gap, the gap to get below (see `LEAST_RANGE`), and the indices of the free rows."""
    top = highest_score = -1e300
    bottom = lowest_score = 1e300
    for k in range(len(f)):
        top = max(top, f[k] if beta[k] < hi[k] else -1e300)
        bottom = min(bottom, f[k] if beta[k] > lo[k] else 1e300)
        highest_score = max(highest_score, y[k] - f[k] if lo[k] < hi[k] else -1e300)
        lowest_score = min(lowest_score, y[k] - f[k] if lo[k] < hi[k] else 1e300)
    free = np.empty(len(f), np.int64)
    count = 0
    for k in range(len(f)):  # without a branch: each row is written, and is overwritten unless it is free
        free[count] = k
        count += (lo[k] < beta[k]) & (beta[k] < hi[k])
    target = tol * min(max(highest_score - lowest_score, LEAST_RANGE), 1.0)
    return top - bottom, target, free[:count]


@compiled(brief=True)
def restore_zero_sum(beta: np.ndarray, lo: np.ndarray, hi: np.ndarray) -> None:
    """Take what rounding has added to `sum(beta)` from the row that is farthest from its bounds."""
    room = np.minimum(hi - beta, beta - lo)
    row = room.argmax()
    excess = beta.sum()
    if room[row] > abs(excess):
        beta[row] -= excess


@compiled(brief=True)
def carried_over(
    beta: np.ndarray, old_lo: np.ndarray, old_hi: np.ndarray, lo: np.ndarray, hi: np.ndarray
) -> np.ndarray:
    """A start within `lo` and `hi`, from the solution `beta` of a problem whose bounds were `old_lo` and `old_hi`.

    A row that was at its cost takes its new cost. The sum is then brought to zero as in `batch.feasible`.
    """
    start = np.empty(len(beta))
    for k in range(len(beta)):
        if beta[k] == old_hi[k] > 0:
            start[k] = hi[k]
        elif beta[k] == old_lo[k] < 0:
            start[k] = lo[k]
        else:
            start[k] = min(max(beta[k], lo[k]), hi[k])
    sign = np.sign(start.sum())
    excess = abs(start.sum())
    heavier = np.flatnonzero(sign * start > 0)
    for k in heavier[np.argsort(-sign * start[heavier], kind="mergesort")]:
        removed = min(excess, sign * start[k])
        start[k] -= sign * removed
        excess -= removed
    return start


@compiled(brief=True)
def nonzero(rows: np.ndarray, change: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those of `rows` whose `change` is not zero, and their changes."""
    moved = np.flatnonzero(change)
    return rows[moved], change[moved]


@compiled(brief=True)
def worst_violators(
    f: np.ndarray, beta: np.ndarray, lo: np.ndarray, hi: np.ndarray, basic_rows: np.ndarray, most: int
) -> np.ndarray:
    """The non-basic rows that most violate the KKT conditions, and some that nearly do; no more than `most`."""
    bias = f[basic_rows].mean()
    violation = np.empty(len(f))
    for k in range(len(f)):
        violation[k] = max(f[k] - bias if beta[k] < hi[k] else -1e300, bias - f[k] if beta[k] > lo[k] else -1e300)
    violation[basic_rows] = -1e300
    n_movable = (violation > -1e300).sum()
    n_violators = (violation > 0).sum()
    count = min(most, n_movable, 16 + 2 * n_violators)
    worst = np.empty(count + 1, np.int64)  # kept sorted, by insertion
    found = 0
    for k in range(len(f)):
        slot = found
        while slot > 0 and violation[k] > violation[worst[slot - 1]]:
            worst[slot] = worst[slot - 1]
            slot -= 1
        worst[slot] = k
        found = min(found + 1, count)
    return worst[:count]


@compiled(brief=True)
def descends(f: np.ndarray, new_f: np.ndarray, rows: np.ndarray, change: np.ndarray, new_beta: np.ndarray) -> bool:
    """Whether a `change` in `beta[rows]`, with the residual `new_f` after it, is sound and lowers the objective."""
    # A quadratic falls by the step times the residual at its midpoint. The median takes out f's constant.
    midpoint_f = (f[rows] + new_f[rows]) / 2
    decrease = (change * (midpoint_f - np.median(midpoint_f))).sum()
    keeps_sum = abs(change.sum()) <= 1e-6 * np.abs(new_beta).sum()
    return decrease > 0 and keeps_sum
