"""Two-level SMO on a float32 matrix, compiled: a round picks a working set, solves it, and updates the residual.

Fan, Chen and Lin, "Working set selection using second order information for training SVM" (JMLR 6, 2005).
The notation is that of `batch.py`.
"""

import numpy as np

from milgpu.runtime.compiling import compiled
from milgpu.solvers.svm.batch import REDUCTION, STEPS_PER_ROW, WIDTH

BLOCKED = np.float32(1e30)  # subtracted from the score of a row that cannot move, to mask it without a branch
INDEX_BITS = 1023  # the low bits of a float32 that carry an index; so a working set holds at most 1024 rows
ROUNDS_PER_EXTRAPOLATION = 8


@compiled()
def extremes(f: np.ndarray, beta: np.ndarray, lo: np.ndarray, hi: np.ndarray) -> tuple[float, float]:
    """The largest f of a row that can rise, and the smallest of a row that can fall. Arrays have shape `(n,)`."""
    top = -1e300
    bottom = 1e300
    for k in range(len(f)):
        top = max(top, f[k] if beta[k] < hi[k] else -1e300)
        bottom = min(bottom, f[k] if beta[k] > lo[k] else 1e300)
    return top, bottom


@compiled()
def _kth_largest(values: np.ndarray, k: int) -> float:
    """Quickselect, with k counted from 0. It reorders `values`."""
    left = 0
    right = len(values) - 1
    while left < right:
        pivot = values[k]
        i = left
        j = right
        while i <= j:
            while values[i] > pivot:
                i += 1
            while values[j] < pivot:
                j -= 1
            if i <= j:
                values[i], values[j] = values[j], values[i]
                i += 1
                j -= 1
        if j < k:
            left = i
        if k < i:
            right = j
    return values[k]


@compiled()
def choose_working_set(
    f: np.ndarray, beta: np.ndarray, lo: np.ndarray, hi: np.ndarray, last: np.ndarray, keep: int, width: int, turn: int
) -> np.ndarray:
    """Choose a working set: some free rows of the last one, and then the worst KKT violators on either side.

    Carrying free rows over is what stops the rounds from zigzagging.

    Parameters
    ----------
    f, beta, lo, hi : ndarray of shape (n,)
    last : int ndarray of shape (rows,)
        The last working set.
    keep : int
        The most rows to carry over from it.
    width : int
        The most rows to choose.
    turn : int
        A seed that varies which rows are carried over.

    Returns
    -------
    int ndarray of shape (at most width,)
        Sorted.
    """
    n = len(f)
    chosen = np.zeros(n, np.bool_)
    count = 0
    for k in range(len(last)):
        row = last[(k * 7919 + turn * 104729) % len(last)]  # a prime stride visits them in a scattered order
        if count < keep and lo[row] < beta[row] < hi[row]:
            chosen[row] = True
            count += 1

    rows = np.empty(n, np.int64)
    violation = np.empty(n)
    scratch = np.empty(n)
    for side in range(2):  # rows that can rise get half of the slots left, and then rows that can fall get the rest
        rising = side == 0
        found = 0
        for k in range(n):  # without a branch: each row is written, and is overwritten unless it is a candidate
            rows[found] = k
            violation[found] = scratch[found] = f[k] if rising else -f[k]
            can_move = beta[k] < hi[k] if rising else beta[k] > lo[k]
            found += can_move & (not chosen[k])
        quota = min((width - count) // (2 - side), found)
        if quota == 0:
            continue
        cutoff = _kth_largest(scratch[:found], quota - 1)
        full = count + quota
        for ties in range(2):  # first the rows above the cutoff, and then those at it
            for k in range(found):
                if count < full and (violation[k] == cutoff if ties else violation[k] > cutoff):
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
    """An argmax does not vectorise and an integer max does, so the index is packed into the low bits of the value.

    Non-negative floats order as their bits do, and negative ones fall below them all.
    """
    return np.int32((np.float32(value).view(np.int32) & ~INDEX_BITS) | k)


@compiled()
def solve_working_set(
    block: np.ndarray, residual: np.ndarray, beta: np.ndarray, lo: np.ndarray, hi: np.ndarray, tol: float
) -> int:
    """Run SMO with second-order pair selection, until the KKT gap of the set has fallen tenfold or below `tol`.

    Parameters
    ----------
    block : float32 ndarray of shape (size, size)
        The Gram matrix of the working set.
    residual : float64 ndarray of shape (size,)
        Its part of f. It is not changed.
    beta : float64 ndarray of shape (size,)
        Improved in place.
    lo, hi : float64 ndarray of shape (size,)
    tol : float

    Returns
    -------
    int
        The number of steps taken.
    """
    size = len(beta)
    top, bottom = extremes(residual, beta, lo, hi)
    if top - bottom < tol:
        return 0
    target = max(tol, REDUCTION * (top - bottom))
    f = np.empty(size, np.float32)
    diagonal = np.empty(size, np.float32)
    no_rise = np.empty(size, np.float32)
    no_fall = np.empty(size, np.float32)
    for k in range(size):
        f[k] = residual[k] - (top + bottom) / 2  # centred, to keep its digits in float32
        diagonal[k] = block[k, k]
        no_rise[k] = 0 if beta[k] < hi[k] else BLOCKED
        no_fall[k] = 0 if beta[k] > lo[k] else BLOCKED
    i = j = 0
    move = 0.0
    floor = np.float32(bottom - top)  # below the largest f that can rise, so that its tag is positive
    for step in range(STEPS_PER_ROW * size):
        # Apply the last step to f, and in the same pass find i: the largest f that can rise.
        row_i = block[i]
        row_j = block[j]
        last_move = np.float32(move)
        best = np.int32(-1)
        for k in range(size):
            f[k] -= last_move * (row_i[k] - row_j[k])
            best = max(best, _tagged(f[k] - no_rise[k] - floor, k))
        if best < 0:
            return step
        i = int(best & INDEX_BITS)

        # Find j: the row that can fall and, paired with i, lowers the objective most.
        f_i = f[i]
        diagonal_i = diagonal[i]
        row_i = block[i]
        best = np.int32(0)
        for k in range(size):
            slope = max(f_i - f[k] - no_fall[k], np.float32(0))
            curvature = max(diagonal_i + diagonal[k] - np.float32(2) * row_i[k], np.float32(1e-12))
            best = max(best, _tagged(slope * slope / curvature, k))
        j = int(best & INDEX_BITS)
        if no_fall[j] > 0 or f_i <= f[j]:
            return step

        # The KKT gap costs one more pass, so look only now and then, and only if this pair is within the target.
        if f_i - f[j] < target and step % 4 == 0:
            best = np.int32(0)
            for k in range(size):
                best = max(best, _tagged(f_i - f[k] - no_fall[k], k))
            if f_i - f[best & INDEX_BITS] < target:
                return step

        # The Newton step, clipped to both boxes. A row that meets its bound is set to it exactly.
        room_i = hi[i] - beta[i]
        room_j = beta[j] - lo[j]
        pair_curvature = max(np.float64(diagonal_i) + diagonal[j] - 2.0 * row_i[j], 1e-12)
        move = min((f_i - f[j]) / pair_curvature, room_i, room_j)
        beta[i] = hi[i] if move == room_i else beta[i] + move
        beta[j] = lo[j] if move == room_j else beta[j] - move
        for k in (i, j):
            no_rise[k] = 0 if beta[k] < hi[k] else BLOCKED
            no_fall[k] = 0 if beta[k] > lo[k] else BLOCKED
    return STEPS_PER_ROW * size


@compiled()
def gather(matrix: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """`matrix[rows][:, columns]`, of shape `(len(rows), len(columns))`, with no intermediate copy."""
    block = np.empty((len(rows), len(columns)), matrix.dtype)
    for a in range(len(rows)):
        source = matrix[rows[a]]
        target = block[a]
        for k in range(len(columns)):
            target[k] = source[np.uint64(columns[k])]  # unsigned, to skip the test for a negative index
    return block


@compiled()
def subtract_rows(f: np.ndarray, matrix: np.ndarray, rows: np.ndarray, change: np.ndarray) -> None:
    """`f -= change @ matrix[rows]` for `f` of shape `(n,)`, summed in float64, four rows to a pass over f."""
    unrolled = len(rows) - len(rows) % 4
    for a in range(0, unrolled, 4):
        r0 = matrix[rows[a]]
        r1 = matrix[rows[a + 1]]
        r2 = matrix[rows[a + 2]]
        r3 = matrix[rows[a + 3]]
        c0 = change[a]
        c1 = change[a + 1]
        c2 = change[a + 2]
        c3 = change[a + 3]
        for k in range(len(f)):
            f[k] -= c0 * r0[k] + c1 * r1[k] + c2 * r2[k] + c3 * r3[k]
    for a in range(unrolled, len(rows)):
        r0 = matrix[rows[a]]
        c0 = change[a]
        for k in range(len(f)):
            f[k] -= c0 * r0[k]


@compiled()
def _extrapolate(
    matrix: np.ndarray,
    f: np.ndarray,
    beta: np.ndarray,
    lo: np.ndarray,
    hi: np.ndarray,
    old_beta: np.ndarray,
    old_f: np.ndarray,
) -> None:
    """Search along the line from `old_beta` through `beta`, projected into the box (parallel tangents)."""
    n = len(f)
    direction = np.empty(n)
    correction = np.zeros(n)  # how far `direction` is from `beta - old_beta`
    excess = 0.0  # the sum of `direction`
    for k in range(n):
        straight = beta[k] - old_beta[k]
        direction[k] = min(max(straight, lo[k] - beta[k]), hi[k] - beta[k])
        correction[k] = direction[k] - straight
        excess += direction[k]

    max_fix = abs(excess) / 32  # a few rows with room to spare bring the sum back to zero
    for k in range(n):
        if excess != 0 and correction[k] == 0 and direction[k] != 0:
            fix = min(max(-excess, -max_fix), max_fix)
            if lo[k] < beta[k] + direction[k] + fix < hi[k]:
                direction[k] += fix
                correction[k] = fix
                excess += fix
    if excess != 0:
        return

    rows = np.flatnonzero(correction)
    f_change = f - old_f  # what a whole step adds to f; only the corrected rows cost a row of the matrix
    subtract_rows(f_change, matrix, rows, correction[rows])
    slope = curvature = 0.0
    for k in range(n):
        slope += f[k] * direction[k]
        curvature -= f_change[k] * direction[k]
    if slope > 0:
        length = 1.0 if curvature <= slope else slope / curvature
        for k in range(n):
            beta[k] = min(max(beta[k] + length * direction[k], lo[k]), hi[k])
            f[k] += length * f_change[k]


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
    """Run rounds of SMO, each on a new working set.

    Parameters
    ----------
    matrix : float32 ndarray of shape (n, n)
    f, beta : ndarray of shape (n,)
        The residual and the coefficients. Both are updated in place.
    lo, hi : ndarray of shape (n,)
    tol : float
        Stop once the KKT gap is below this.
    rounds : int
        The most rounds to run.
    turn : int
        The seed for `choose_working_set`.

    Returns
    -------
    steps : int
    moved : int
        The number of rows that changed, summed over the rounds.
    """
    rows = np.flatnonzero((lo < beta) & (beta < hi))
    steps = moved = 0
    older = (beta.copy(), f.copy())  # the state two extrapolations ago
    old = (beta.copy(), f.copy())
    for k in range(rounds):
        if k > 0 and k % ROUNDS_PER_EXTRAPOLATION == 0:
            _extrapolate(matrix, f, beta, lo, hi, older[0], older[1])
            older = old
            old = (beta.copy(), f.copy())
        top, bottom = extremes(f, beta, lo, hi)
        if top - bottom < tol:
            break
        rows = choose_working_set(f, beta, lo, hi, rows, WIDTH // 2, WIDTH, turn + k)
        new_beta = beta[rows]
        steps += solve_working_set(gather(matrix, rows, rows), f[rows], new_beta, lo[rows], hi[rows], tol / 2)
        changed = np.flatnonzero(new_beta != beta[rows])
        subtract_rows(f, matrix, rows[changed], new_beta[changed] - beta[rows[changed]])
        for a in changed:
            beta[rows[a]] = new_beta[a]
        moved += len(changed)
    return steps, moved
