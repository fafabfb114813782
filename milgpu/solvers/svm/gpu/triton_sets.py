"""Triton functions that choose a working set and solve it. The tensors are those of `State`, for one problem.

The rows are divided into *stripes*, and each stripe gives the set four rows: its worst violator on either side, and two
free rows of its last four, or else its next worst. So the set needs no sort, and holds the worst pair of all.
"""

import triton
import triton.language as tl

from milgpu.solvers.svm import batch
from milgpu.solvers.svm.gpu import state

PICKS = tl.constexpr(state.PICKS)
LEAST_RANGE = tl.constexpr(batch.LEAST_RANGE)
REDUCTION = tl.constexpr(batch.REDUCTION)
STEPS_PER_ROW = tl.constexpr(batch.STEPS_PER_ROW)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _stripe_rows(stripe: tl.tensor, layer: tl.tensor, stripes: tl.constexpr) -> tl.tensor:
    """The (layers, stripes) rows. Each layer is rotated, or the first rows of equal bags would share a stripe."""
    rotation = layer * (layer + 1) // 2
    return layer[:, None] * stripes + ((stripe[None, :] + rotation[:, None]) & (stripes - 1))


@triton.jit
def _worst(
    f_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    bound_ptr: tl.tensor,
    n: tl.tensor,
    stripe: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    sign: tl.constexpr,
    stripes: tl.constexpr,
    layers: tl.constexpr,
) -> tl.tensor:
    """Each stripe's row of the largest `sign * f` that can move that way, less three that are taken; or -1."""
    best = tl.full([layers, stripe.shape[0]], -INFINITY, tl.float64)
    best_row = tl.full([layers, stripe.shape[0]], -1, tl.int32)
    start = 0
    while start * stripes < n:
        row = _stripe_rows(stripe, start + tl.arange(0, layers), stripes)
        exists = row < n
        violation = sign * tl.load(f_ptr + row, mask=exists, other=0.0)
        room = sign * (
            tl.load(bound_ptr + row, mask=exists, other=0.0) - tl.load(beta_ptr + row, mask=exists, other=0.0)
        )
        is_taken = (row == first[None, :]) | (row == second[None, :]) | (row == third[None, :])
        is_better = (room > 0) & (violation > best) & ~is_taken
        best = tl.where(is_better, violation, best)
        best_row = tl.where(is_better, row, best_row)
        start += layers
    return tl.max(tl.where(best == tl.max(best, 0)[None, :], best_row, -1), 0)


@triton.jit
def _carried(free_rows: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    """Each stripe's newest row among the (PICKS, stripes) `free_rows`, less three that are taken; or -1."""
    is_taken = (free_rows == first[None, :]) | (free_rows == second[None, :]) | (free_rows == third[None, :])
    age = tl.where((free_rows >= 0) & ~is_taken, tl.arange(0, PICKS)[:, None], PICKS)
    return tl.max(tl.where((age == tl.min(age, 0)[None, :]) & (age < PICKS), free_rows, -1), 0)


@triton.jit
def _store_ranges(
    f_ptr: tl.tensor,
    lo_ptr: tl.tensor,
    hi_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    n: tl.tensor,
    stripe: tl.tensor,
    stripes: tl.constexpr,
    layers: tl.constexpr,
) -> None:
    """Each stripe's lowest and highest score `y - f`, over the rows that are not held out."""
    lowest = tl.full([layers, stripe.shape[0]], INFINITY, tl.float64)
    highest = -lowest
    start = 0
    while start * stripes < n:
        row = _stripe_rows(stripe, start + tl.arange(0, layers), stripes)
        exists = row < n
        bound = tl.load(lo_ptr + row, mask=exists, other=0.0) + tl.load(hi_ptr + row, mask=exists, other=0.0)
        score = tl.where(bound > 0, 1.0, -1.0) - tl.load(f_ptr + row, mask=exists, other=0.0)
        lowest = tl.where((bound != 0) & (score < lowest), score, lowest)
        highest = tl.where((bound != 0) & (score > highest), score, highest)
        start += layers
    tl.store(ranges_ptr + stripe, tl.min(lowest, 0))
    tl.store(ranges_ptr + stripes + stripe, tl.max(highest, 0))


@triton.jit
def choose_set(
    vectors_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    stride: tl.tensor,
    n: tl.tensor,
    stripe: tl.tensor,
    stripes: tl.constexpr,
    layers: tl.constexpr,
) -> None:
    """Replace the rows that the stripes `stripe`, out of `stripes`, have in `chosen`. It reads `layers` at a time."""
    f_ptr = vectors_ptr
    beta_ptr = vectors_ptr + stride
    lo_ptr = vectors_ptr + 2 * stride
    hi_ptr = vectors_ptr + 3 * stride
    _store_ranges(f_ptr, lo_ptr, hi_ptr, ranges_ptr, n, stripe, stripes, layers)

    # Carrying free rows over is what stops the rounds from zigzagging.
    last = tl.load(chosen_ptr + tl.arange(0, PICKS)[:, None] * stripes + stripe[None, :])
    beta = tl.load(beta_ptr + last, mask=last >= 0, other=0.0)
    can_rise = beta < tl.load(hi_ptr + last, mask=last >= 0, other=0.0)
    can_fall = beta > tl.load(lo_ptr + last, mask=last >= 0, other=0.0)
    free_rows = tl.where(can_rise & can_fall, last, -1)

    none = tl.full([stripe.shape[0]], -1, tl.int32)
    first = _worst(f_ptr, beta_ptr, hi_ptr, n, stripe, none, none, none, 1, stripes, layers)
    second = _worst(f_ptr, beta_ptr, lo_ptr, n, stripe, first, none, none, -1, stripes, layers)
    next_to_rise = _worst(f_ptr, beta_ptr, hi_ptr, n, stripe, first, second, none, 1, stripes, layers)
    third = _carried(free_rows, first, second, none)
    third = tl.where(third >= 0, third, next_to_rise)
    next_to_fall = _worst(f_ptr, beta_ptr, lo_ptr, n, stripe, first, second, third, -1, stripes, layers)
    fourth = _carried(free_rows, first, second, third)
    fourth = tl.where(fourth >= 0, fourth, next_to_fall)

    tl.debug_barrier()  # every thread has read the last set
    tl.store(chosen_ptr + stripe, first)
    tl.store(chosen_ptr + stripes + stripe, second)
    tl.store(chosen_ptr + 2 * stripes + stripe, third)
    tl.store(chosen_ptr + 3 * stripes + stripe, fourth)


@triton.jit
def _take_steps(
    block_ptr: tl.tensor,  # (width, width) float32
    f: tl.tensor,  # (width,) float32
    beta: tl.tensor,  # (width,) float64, as are lo and hi
    lo: tl.tensor,
    hi: tl.tensor,
    tol: tl.tensor,
    width: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Run SMO until the KKT gap is below `tol`, or is `REDUCTION` times what it was. Returns beta and the steps."""
    k = tl.arange(0, width)
    diagonal = tl.load(block_ptr + k * width + k)

    # Row i, the worst violator that can rise, will be paired with the row j that gains most by falling.
    top, i = tl.max(tl.where(beta < hi, f, -1e30), 0, return_indices=True)
    slope = tl.where(beta > lo, top - f, 0.0)
    gap = tl.max(slope, 0)
    target = tl.maximum(tol, gap * REDUCTION)
    step = tl.zeros([], tl.int32)
    while (gap >= target) & (step < STEPS_PER_ROW * width):
        row_i = tl.load(block_ptr + i * width + k)
        curvature = tl.maximum(tl.load(block_ptr + i * width + i) + diagonal - 2.0 * row_i, 1e-12)
        j = tl.argmax(tl.where(slope > 0, slope * slope / curvature, -1.0), 0)
        row_j = tl.load(block_ptr + j * width + k)

        # The Newton step, clipped to both boxes. A masked sum reads the value of one lane.
        room_i = tl.sum(tl.where(k == i, hi - beta, 0.0), 0)
        wanted = tl.minimum((slope / curvature).to(tl.float64), beta - lo)
        move = tl.minimum(tl.sum(tl.where(k == j, wanted, 0.0), 0), room_i)
        risen = tl.where(move >= hi - beta, hi, beta + move)
        fallen = tl.where(move >= beta - lo, lo, beta - move)
        beta = tl.where(k == i, risen, tl.where(k == j, fallen, beta))
        f -= move.to(tl.float32) * (row_i - row_j)

        top, i = tl.max(tl.where(beta < hi, f, -1e30), 0, return_indices=True)
        slope = tl.where(beta > lo, top - f, 0.0)
        gap = tl.max(slope, 0)
        step += 1
    return beta, step


@triton.jit
def solve_set(
    vectors_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    block_ptr: tl.tensor,
    moved_ptr: tl.tensor,
    change_ptr: tl.tensor,
    stride: tl.tensor,
    tol: tl.tensor,
    width: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Run SMO on the working set, and list the rows that moved. Returns the number of steps, and of those rows.

    The set's KKT gap is the problem's. If that is below its target, nothing moves.
    """
    rows = tl.load(chosen_ptr + tl.arange(0, width))
    in_set = rows >= 0  # an empty slot has lo = hi = 0, so it never moves
    f = tl.load(vectors_ptr + rows, mask=in_set, other=0.0)
    beta = tl.load(vectors_ptr + stride + rows, mask=in_set, other=0.0)
    lo = tl.load(vectors_ptr + 2 * stride + rows, mask=in_set, other=0.0)
    hi = tl.load(vectors_ptr + 3 * stride + rows, mask=in_set, other=0.0)
    top = tl.max(tl.where(beta < hi, f, -INFINITY), 0)
    bottom = tl.min(tl.where(beta > lo, f, INFINITY), 0)

    stripe = tl.arange(0, width // PICKS)
    score_range = tl.max(tl.load(ranges_ptr + width // PICKS + stripe), 0) - tl.min(tl.load(ranges_ptr + stripe), 0)
    target = tol * tl.minimum(tl.maximum(score_range, LEAST_RANGE), 1.0)
    set_tol = tl.where(top - bottom < target, INFINITY, target / 2).to(tl.float32)

    centred_f = (f - (top + bottom) / 2).to(tl.float32)  # to keep its digits
    new_beta, steps = _take_steps(block_ptr, centred_f, beta, lo, hi, set_tol, width)

    # Loaded again, since the registers cannot hold them through the steps.
    rows = tl.load(chosen_ptr + tl.arange(0, width), volatile=True)
    change = new_beta - tl.load(vectors_ptr + stride + rows, mask=rows >= 0, other=0.0, volatile=True)
    has_moved = change != 0
    position = tl.cumsum(has_moved.to(tl.int32), 0) - 1
    tl.debug_barrier()  # every thread has read the old coefficients
    tl.store(vectors_ptr + stride + rows, new_beta, mask=has_moved)
    tl.store(moved_ptr + position, rows, mask=has_moved)
    tl.store(change_ptr + position, change, mask=has_moved)
    return steps, tl.sum(has_moved.to(tl.int32), 0)
