"""An active-set method for the ill-conditioned problems on which SMO takes millions of steps.

It holds the matrix `M = [[0, 1'], [1, K]]` of a working set (index 0 is the bias), swept on the *basic* indices B,
those whose gradient `g = bias - f` is kept at zero (Goodnight, "A tutorial on the SWEEP operator", 1979):

    T[B, B] = -inv(M[B, B])     T[B, N] = inv(M[B, B]) M[B, N]     T[N, N] = the Schur complement

Column j of T is then the whole effect of moving a non-basic `beta[j]`: `beta[B]` falls by `T[B, j]` and `g[N]`
rises by `T[N, j]`. A move ends at the minimum along that line (j becomes basic), at j's bound, or where a basic row
meets a bound (it leaves, and the move goes on). The number of moves does not depend on the condition number.

A sweep is a rank-one update. Sweeps are queued and applied together, as matrix products on T's lower triangle.
"""

from typing import NamedTuple

import numpy as np

from milgpu.runtime.compiling import compiled

QUEUE = 48
PANEL = 96


class Tableau(NamedTuple):
    lower: np.ndarray  # (m, m): T before the queued sweeps; only the lower triangle is read
    diagonal: np.ndarray  # (m,): of T, up to date
    least: np.ndarray  # (m,): the least pivot on which a row may become basic
    basic: np.ndarray  # (m,) bool
    queue: np.ndarray  # (QUEUE, m): the vector u of each queued update T -= u u' / pivot
    pivots: np.ndarray  # (QUEUE,)
    swept: np.ndarray  # (QUEUE,): the index of each queued sweep; its row and column of `lower` count as zero
    queued: np.ndarray  # (1,)


def tableau(lower: np.ndarray, least: np.ndarray, basic: int) -> Tableau:
    """Wrap a matrix that is swept on its first `basic` indices."""
    m = len(lower)
    queue = np.empty((QUEUE, m)), np.empty(QUEUE), np.empty(QUEUE, np.int64), np.zeros(1, np.int64)
    return Tableau(lower, lower.diagonal().copy(), least + 1e-300, np.arange(m) < basic, *queue)


@compiled()
def _column(t: Tableau, k: int) -> np.ndarray:
    m, queued = len(t.basic), t.queued[0]
    column, stale = np.zeros(m), False
    for q in range(queued):
        stale |= t.swept[q] == k
    if not stale:
        for i in range(k):
            column[i] = t.lower[k, i]
        for i in range(k, m):
            column[i] = t.lower[i, k]
        for q in range(queued):
            column[t.swept[q]] = 0
    for q in range(queued):
        u = t.queue[q]
        factor = u[k] / t.pivots[q]
        for i in range(m):
            column[i] -= factor * u[i]
    return column


@compiled()
def _flush(t: Tableau) -> None:
    m, queued = len(t.basic), t.queued[0]
    if queued == 0:
        return
    left, right = np.empty((m, queued)), np.empty((m, queued))
    for i in range(m):
        for q in range(queued):
            left[i, q], right[i, q] = t.queue[q, i] / t.pivots[q], t.queue[q, i]
            t.lower[max(i, t.swept[q]), min(i, t.swept[q])] = 0
    for start in range(0, m, PANEL):
        stop = min(start + PANEL, m)
        update = np.dot(left[start:stop], right[:stop].T)
        for i in range(start, stop):
            row, source = t.lower[i], update[i - start]
            for k in range(stop):
                row[k] -= source[k]
    t.queued[0] = 0


@compiled()
def _sweep(t: Tableau, k: int, column: np.ndarray) -> None:
    """Move k into the basis or out of it. `column` is column k of T."""
    q, pivot = t.queued[0], column[k]
    u = t.queue[q]
    for i in range(len(u)):
        u[i] = column[i]
        t.diagonal[i] -= column[i] * column[i] / pivot
    for earlier in range(q):
        t.queue[earlier, k] = 0
    u[k] = 1 if t.basic[k] else -1
    t.diagonal[k], t.basic[k] = -1 / pivot, not t.basic[k]
    t.pivots[q], t.swept[q], t.queued[0] = pivot, k, q + 1
    if q + 1 == QUEUE:
        _flush(t)


@compiled()
def fill_basis(t: Tableau) -> None:
    """Sweep on the bias and on as many rows as are linearly independent, the most independent first."""
    while True:
        k, largest = 0, 0.0
        for i in range(1, len(t.basic)):
            if not t.basic[i] and t.diagonal[i] > max(largest, 100 * t.least[i]):
                k, largest = i, t.diagonal[i]
        if k == 0:
            break
        _sweep(t, k, _column(t, k))
        if not t.basic[0]:
            _sweep(t, 0, _column(t, 0))
    _flush(t)


@compiled()
def copy_symmetric(lower: np.ndarray, kept: np.ndarray, out: np.ndarray) -> None:
    """Fill the top left of `out` with the full symmetric submatrix on the sorted indices `kept`."""
    for start in range(0, len(kept), 16):
        stop = min(start + 16, len(kept))
        for a in range(start, stop):
            source, target = lower[kept[a]], out[a]
            for b in range(a + 1):
                target[b] = source[np.uint64(kept[b])]
        for b in range(stop):
            for a in range(max(start, b), stop):
                out[b, a] = out[a, b]


@compiled()
def _move(
    t: Tableau, j: int, sign: float, column: np.ndarray, g: np.ndarray, beta: np.ndarray, lo: np.ndarray, hi: np.ndarray
) -> bool:
    """Move row j up or down as far as pays; j = 0 takes one whole step along `column`. False if the basis ran out."""
    room = 1.0 if j == 0 else hi[j] - beta[j] if sign > 0 else beta[j] - lo[j]
    while True:
        best = max(-sign * g[j], 0.0) / column[j] if j > 0 and column[j] > 0 else 1e300
        length, blocker, basic, norm = min(room, best), 0, 0, 1.0
        for i in range(1, len(g)):
            if t.basic[i]:
                basic += 1
                rate = -sign * column[i]
                norm += rate * rate
                space = hi[i] - beta[i] if rate > 0 else beta[i] - lo[i]
                if abs(rate) * length > space and abs(rate) > 1e-11:
                    length, blocker = max(space, 0.0) / abs(rate), i
        for i in range(1, len(g)):
            change = sign * length * column[i]
            beta[i] -= change if t.basic[i] else 0.0
            g[i] += 0.0 if t.basic[i] else change
        beta[j] += sign * length
        if blocker == 0:
            if j > 0 and room <= best:
                beta[j] = hi[j] if sign > 0 else lo[j]
            elif j > 0 and column[j] > norm * t.least[j]:  # else the basis would be singular
                g[j] = 0
                _sweep(t, j, column)
            return True
        room -= length
        beta[blocker] = hi[blocker] if sign * column[blocker] < 0 else lo[blocker]
        leaving = _column(t, blocker)
        if basic == 1 or leaving[blocker] >= 0:
            return False
        factor = column[blocker] / leaving[blocker]
        for i in range(len(g)):
            column[i] -= factor * leaving[i]
        column[blocker] = -factor
        _sweep(t, blocker, leaving)


@compiled()
def pivot(
    t: Tableau, newton: np.ndarray, g: np.ndarray, beta: np.ndarray, lo: np.ndarray, hi: np.ndarray, tol: float
) -> bool:
    """Improve `beta` in place until no gradient of the set violates by `tol`. False if the basis ran out.

    `newton` is the column that takes the basic rows' gradients to zero; `g` has them at zero already.
    """
    if not _move(t, 0, 1.0, newton, g, beta, lo, hi):
        return False
    for _ in range(4 * len(g)):
        j, most = 0, 0.0
        for i in range(1, len(g)):
            slope, room = abs(g[i]), hi[i] - beta[i] if g[i] < 0 else beta[i] - lo[i]
            if slope > tol and room > 0:
                curvature = max(t.diagonal[i], t.least[i])
                length = min(room, slope / curvature)
                gain = length * (slope - curvature * length / 2)
                if gain > most:
                    j, most = i, gain
        if j == 0:
            break
        if not _move(t, j, 1.0 if g[j] < 0 else -1.0, _column(t, j), g, beta, lo, hi):
            return False
    _flush(t)
    return True
