"""Two-level SMO on a float32 matrix, compiled: a round picks a working set, solves it, and updates the residual.

Fan, Chen and Lin, "Working set selection using second order information for training SVM" (JMLR 6, 2005).
The notation is that of `batch.py`.
"""

import numpy as np

from milgpu.runtime.compiling import compiled
from milgpu.solvers.svm.tuning import REDUCTION, STEPS_PER_ROW, WIDTH

BLOCKED = np.float32(1e30)
INDEX_BITS = 1023  # a working set holds at most 1024 rows
ROUNDS_PER_EXTRAPOLATION = 8


@compiled()
def extremes(f: np.ndarray, beta: np.ndarray, lo: np.ndarray, hi: np.ndarray) -> tuple[float, float]:
    """The largest residual of a row that can rise, and the smallest of a row that can fall."""
    top, bottom = -1e300, 1e300
    for k in range(len(f)):
        top = max(top, f[k] if beta[k] < hi[k] else -1e300)
        bottom = min(bottom, f[k] if beta[k] > lo[k] else 1e300)
    return top, bottom


@compiled()
def _kth_largest(values: np.ndarray, k: int) -> float:
    """Hoare's selection, counting from 0; it reorders `values`."""
    left, right = 0, len(values) - 1
    while left < right:
        pivot, i, j = values[k], left, right
        while i <= j:
            while values[i] > pivot:
                i += 1
            while values[j] < pivot:
                j -= 1
            if i <= j:
                values[i], values[j] = values[j], values[i]
                i, j = i + 1, j - 1
        if j < k:
            left = i
        if k < i:
            right = j
    return values[k]


@compiled()
def choose_working_set(
    f: np.ndarray, beta: np.ndarray, lo: np.ndarray, hi: np.ndarray, last: np.ndarray, keep: int, width: int, turn: int
) -> np.ndarray:
    """Up to `width` rows, sorted: `keep` free rows of the `last` set, then the worst violators on either side.

    Carrying free rows over is what stops the rounds from zigzagging. `turn` varies which of them stay.
    """
    n = len(f)
    chosen = np.zeros(n, np.bool_)
    count = 0
    for k in range(len(last)):
        row = last[(k * 7919 + turn * 104729) % len(last)]
        if count < keep and lo[row] < beta[row] < hi[row]:
            chosen[row] = True
            count += 1
    rows, urgency, scratch = np.empty(n, np.int64), np.empty(n), np.empty(n)
    for side in range(2):
        found = 0
        for k in range(n):
            rows[found] = k
            urgency[found] = scratch[found] = f[k] if side == 0 else -f[k]
            found += (beta[k] < hi[k] if side == 0 else beta[k] > lo[k]) & (not chosen[k])
        quota = min((width - count) // (2 - side), found)
        if quota == 0:
            continue
        cut, full = _kth_largest(scratch[:found], quota - 1), count + quota
        for ties in range(2):
            for k in range(found):
                if count < full and (urgency[k] == cut if ties else urgency[k] > cut):
                    chosen[rows[k]] = True
                    count += 1
    count = 0
    for k in range(n):
        if chosen[k]:
            rows[count] = k
            count += 1
    return rows[:count]


@compiled()
def _tagged(value: np.float32, k: int) -> np.int32:
    """An argmax does not vectorise and an integer max does, so the index rides in the low bits of the value.

    Non-negative floats order as their bits do, and negative ones fall below them all.
    """
    return np.int32((np.float32(value).view(np.int32) & ~INDEX_BITS) | k)


@compiled()
def solve_working_set(
    block: np.ndarray, residual: np.ndarray, beta: np.ndarray, lo: np.ndarray, hi: np.ndarray, tol: float
) -> int:
    """Improve `beta` in place until the gap has fallen tenfold or below `tol`. Returns the number of steps.

    `block` is the float32 Gram matrix of the set, and `residual` its float64 part of f.
    """
    size = len(beta)
    top, bottom = extremes(residual, beta, lo, hi)
    if top - bottom < tol:
        return 0
    target = max(tol, REDUCTION * (top - bottom))
    f, diagonal = np.empty(size, np.float32), np.empty(size, np.float32)
    no_rise, no_fall = np.empty(size, np.float32), np.empty(size, np.float32)
    for k in range(size):
        f[k] = residual[k] - (top + bottom) / 2
        diagonal[k] = block[k, k]
        no_rise[k] = 0 if beta[k] < hi[k] else BLOCKED
        no_fall[k] = 0 if beta[k] > lo[k] else BLOCKED
    i = j = 0
    move = 0.0
    floor = np.float32(bottom - top)  # below the largest f that can rise, so that its tag is positive
    for step in range(STEPS_PER_ROW * size):
        row_i, row_j, last_move, best = block[i], block[j], np.float32(move), np.int32(-1)
        for k in range(size):
            f[k] -= last_move * (row_i[k] - row_j[k])
            best = max(best, _tagged(f[k] - no_rise[k] - floor, k))
        if best < 0:
            return step
        i = int(best & INDEX_BITS)
        f_i, diagonal_i, row_i, best = f[i], diagonal[i], block[i], np.int32(0)
        for k in range(size):
            slope = max(f_i - f[k] - no_fall[k], np.float32(0))
            curvature = max(diagonal_i + diagonal[k] - np.float32(2) * row_i[k], np.float32(1e-12))
            best = max(best, _tagged(slope * slope / curvature, k))
        j = int(best & INDEX_BITS)
        if no_fall[j] > 0 or f_i <= f[j]:
            return step
        if f_i - f[j] < target and step % 4 == 0:
            best = np.int32(0)
            for k in range(size):
                best = max(best, _tagged(f_i - f[k] - no_fall[k], k))
            if f_i - f[best & INDEX_BITS] < target:
                return step
        room_i, room_j = hi[i] - beta[i], beta[j] - lo[j]
        bend = max(np.float64(diagonal_i) + diagonal[j] - 2.0 * row_i[j], 1e-12)
        move = min((f_i - f[j]) / bend, room_i, room_j)
        beta[i] = hi[i] if move == room_i else beta[i] + move
        beta[j] = lo[j] if move == room_j else beta[j] - move
        for k in (i, j):
            no_rise[k] = 0 if beta[k] < hi[k] else BLOCKED
            no_fall[k] = 0 if beta[k] > lo[k] else BLOCKED
    return STEPS_PER_ROW * size


@compiled()
def gather(matrix: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """`matrix[rows][:, columns]`."""
    block = np.empty((len(rows), len(columns)), matrix.dtype)
    for a in range(len(rows)):
        source, target = matrix[rows[a]], block[a]
        for k in range(len(columns)):
            target[k] = source[np.uint64(columns[k])]  # unsigned, to skip the test for a negative index
    return block


@compiled()
def subtract_rows(f: np.ndarray, matrix: np.ndarray, rows: np.ndarray, change: np.ndarray) -> None:
    """`f -= change @ matrix[rows]`, summed in float64, four rows to a pass over f."""
    whole = len(rows) - len(rows) % 4
    for a in range(0, whole, 4):
        r0, r1, r2, r3 = matrix[rows[a]], matrix[rows[a + 1]], matrix[rows[a + 2]], matrix[rows[a + 3]]
        c0, c1, c2, c3 = change[a], change[a + 1], change[a + 2], change[a + 3]
        for k in range(len(f)):
            f[k] -= c0 * r0[k] + c1 * r1[k] + c2 * r2[k] + c3 * r3[k]
    for a in range(whole, len(rows)):
        r0, c0 = matrix[rows[a]], change[a]
        for k in range(len(f)):
            f[k] -= c0 * r0[k]


@compiled()
def _extrapolate(
    matrix: np.ndarray,
    f: np.ndarray,
    beta: np.ndarray,
    lo: np.ndarray,
    hi: np.ndarray,
    old: np.ndarray,
    old_f: np.ndarray,
) -> None:
    """Go on in the direction from `old` to `beta`, bent back into the box, as far as pays (parallel tangents)."""
    n = len(f)
    direction, bend, excess = np.empty(n), np.zeros(n), 0.0
    for k in range(n):
        straight = beta[k] - old[k]
        direction[k] = min(max(straight, lo[k] - beta[k]), hi[k] - beta[k])
        bend[k] = direction[k] - straight
        excess += direction[k]
    share = abs(excess) / 32  # a few rows with room to spare bring the sum back to zero
    for k in range(n):
        if excess != 0 and bend[k] == 0 and direction[k] != 0:
            fix = min(max(-excess, -share), share)
            if lo[k] < beta[k] + direction[k] + fix < hi[k]:
                direction[k] += fix
                bend[k] = fix
                excess += fix
    if excess != 0:
        return
    rows = np.flatnonzero(bend)
    gained = f - old_f  # what a whole step adds to f; only the bent rows cost a row of the matrix
    subtract_rows(gained, matrix, rows, bend[rows])
    slope = curvature = 0.0
    for k in range(n):
        slope += f[k] * direction[k]
        curvature -= gained[k] * direction[k]
    if slope > 0:
        length = 1.0 if curvature <= slope else slope / curvature
        for k in range(n):
            beta[k] = min(max(beta[k] + length * direction[k], lo[k]), hi[k])
            f[k] += length * gained[k]


@compiled()
def run_rounds(
    matrix: np.ndarray,
    f: np.ndarray,
    beta: np.ndarray,
    lo: np.ndarray,
    hi: np.ndarray,
    tol: float,
    rounds: int,
    turn: int,
) -> tuple[int, int]:
    """Improve `beta` and `f` in place for some rounds. Returns the number of steps, and of rows that moved."""
    rows = np.flatnonzero((lo < beta) & (beta < hi))
    steps = moved = 0
    older, old = (beta.copy(), f.copy()), (beta.copy(), f.copy())
    for k in range(rounds):
        if k > 0 and k % ROUNDS_PER_EXTRAPOLATION == 0:
            _extrapolate(matrix, f, beta, lo, hi, older[0], older[1])
            older, old = old, (beta.copy(), f.copy())
        top, bottom = extremes(f, beta, lo, hi)
        if top - bottom < tol:
            break
        rows = choose_working_set(f, beta, lo, hi, rows, WIDTH // 2, WIDTH, turn + k)
        local = beta[rows]
        steps += solve_working_set(gather(matrix, rows, rows), f[rows], local, lo[rows], hi[rows], tol / 2)
        changed = np.flatnonzero(local != beta[rows])
        subtract_rows(f, matrix, rows[changed], local[changed] - beta[rows[changed]])
        for a in changed:
            beta[rows[a]] = local[a]
        moved += len(changed)
    return steps, moved
