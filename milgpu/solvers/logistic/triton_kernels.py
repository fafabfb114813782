"""The launches of `TritonBFGS`, in float64.

`expand` gives the losses of `losses.py` and their slopes, in that file's notation. `try_step` and `take_step` are
`BFGS.step`, with a program for each row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from milgpu.solvers.logistic import bfgs, losses
from milgpu.solvers.logistic.bfgs import BFGS
from milgpu.solvers.logistic.losses import LINKS, Loss, SoftmaxLoss

LINEAR_BELOW = tl.constexpr(losses.LINEAR_BELOW)
LARGEST_EXPONENT = tl.constexpr(losses.LARGEST_EXPONENT)
INFINITY = tl.constexpr(float("inf"))

EPS = tl.constexpr(bfgs.EPS)
SUFFICIENT_DECREASE = tl.constexpr(bfgs.SUFFICIENT_DECREASE)
BACKTRACK = tl.constexpr(bfgs.BACKTRACK)
LONGEST_STEP = tl.constexpr(bfgs.LONGEST_STEP)
LEAST_CURVATURE = tl.constexpr(bfgs.LEAST_CURVATURE)
LEAST_FACTOR, MOST_FACTOR = map(tl.constexpr, bfgs.SCALING)
STRIP = tl.constexpr(8)  # rows of an inverse Hessian that are read at a time
SMALL_BAGS = 32  # up to this mean size, a program of the loss takes many bags and few instances of each
OPTIONS = {"num_warps": 8, "maxnreg": 255}  # left to itself, ptxas takes fewer registers and spills


@triton.jit
def _sigmoid(s: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-s, LARGEST_EXPONENT)))


@triton.jit
def _softplus(s: tl.tensor) -> tl.tensor:
    """Triton's interpreter has no `log1p`. Dividing by what `1 + small` really added makes up for its rounding."""
    small = tl.exp(-tl.abs(s))
    added = (1 + small) - 1
    return tl.maximum(s, 0.0) + small * tl.where(added > 0, tl.log(1 + small) / tl.where(added > 0, added, 1.0), 1.0)


@triton.jit
def _one_minus_exp_of_minus(t: tl.tensor) -> tl.tensor:
    """`1 - exp(-t)` for t >= 0, by the same trick."""
    u = tl.exp(-tl.minimum(t, LARGEST_EXPONENT))
    ratio = tl.where(u < 1, (u - 1) / tl.log(tl.where(u < 1, u, 0.5)), 1.0)
    return tl.where(t > 1, 1 - u, t * ratio)


@triton.jit
def _margins(
    s_ptr: tl.tensor, first: tl.tensor, size: tl.tensor, start: tl.tensor, sign: tl.tensor, chunk: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The next (bags, chunk) logits times `sign`, their pointers, and which of them exist."""
    within_bag = start + tl.arange(0, chunk)[None, :]
    pointers = s_ptr + first + within_bag
    exists = within_bag < size
    return sign * tl.load(pointers, mask=exists, other=0.0), pointers, exists


@triton.jit(do_not_specialize=["n_bags", "n_instances"])
def loss_kernel(
    s_ptr: tl.tensor,  # (rows, instances): the logits, which become the slopes
    weights_ptr: tl.tensor,  # (rows, bags)
    offsets_ptr: tl.tensor,
    positive_ptr: tl.tensor,
    alpha_ptr: tl.tensor,
    losses_ptr: tl.tensor,  # (rows, programs), written
    n_bags: tl.int32,
    n_instances: tl.int32,
    link: tl.constexpr,
    bags: tl.constexpr,
    chunk: tl.constexpr,
) -> None:
    """A program takes a few bags of one row, and reads their logits three times: for the lift, the sums, the slopes."""
    programs_per_row = tl.cdiv(n_bags, bags)
    row = (tl.program_id(0) // programs_per_row).to(tl.int64)
    bag = (tl.program_id(0) % programs_per_row * bags + tl.arange(0, bags))[:, None]
    is_bag = bag < n_bags
    s_ptr += row * n_instances
    first = tl.load(offsets_ptr + bag, mask=is_bag, other=0)
    size = (tl.load(offsets_ptr + bag + 1, mask=is_bag, other=0) - first).to(tl.int32)
    longest = tl.max(tl.max(size, 1), 0)
    weight = tl.load(weights_ptr + row * n_bags + bag, mask=is_bag, other=0.0)
    positive = tl.load(positive_ptr + bag, mask=is_bag, other=0) != 0
    sign = tl.where(positive | (link == "noisy_or"), 1, -1).to(tl.float64)

    lift = tl.zeros([bags, 1], tl.float64)
    gain = tl.zeros([bags, 1], tl.float64)  # with no gain, softmax is the mean
    highest_exponent = tl.zeros([bags, 1], tl.float64)
    if link != "none":
        highest = tl.full([bags, 1], -INFINITY, tl.float64)
        lowest = -highest
        start = 0
        while start < longest:
            margin, _, exists = _margins(s_ptr, first, size, start, sign, chunk)
            highest = tl.maximum(highest, tl.max(tl.where(exists, margin, -INFINITY), 1)[:, None])
            lowest = tl.minimum(lowest, tl.min(tl.where(exists, margin, INFINITY), 1)[:, None])
            start += chunk
        is_liftable = is_bag & (positive | (link != "noisy_or"))
        lift = tl.where(is_liftable, tl.maximum(-highest + LINEAR_BELOW, 0.0), 0.0)
        if link == "softmax":
            gain = sign * tl.load(alpha_ptr)
            highest_exponent = gain * _sigmoid(tl.where(positive, highest, lowest) + lift)

    total = tl.zeros([bags, 1], tl.float64)  # the loss, L, or `hit_votes`
    all_votes = tl.zeros([bags, 1], tl.float64)
    start = 0
    while start < longest:
        margin, _, exists = _margins(s_ptr, first, size, start, sign, chunk)
        if link == "none":
            terms = _softplus(-margin)
        elif link == "noisy_or":
            terms = _softplus(margin + lift)
        else:
            hit = _sigmoid(margin + lift)
            votes = tl.exp(tl.minimum(gain * hit - highest_exponent, 0.0))
            terms = votes * hit
            all_votes += tl.sum(tl.where(exists, votes, 0.0), 1)[:, None]
        total += tl.sum(tl.where(exists, terms, 0.0), 1)[:, None]
        start += chunk
    total = tl.where(is_bag, total, 1.0)
    all_votes = tl.where(is_bag, all_votes, 1.0)

    if link == "none":
        loss = total
    elif link == "noisy_or":
        p = tl.where(positive, _one_minus_exp_of_minus(total), 1.0)
        loss = tl.where(positive, lift - tl.log(p), total)
        slope_in_L = tl.where(positive, -tl.exp(-total) / p, 1.0)
    else:
        loss = lift - tl.log(total / all_votes)
    tl.store(losses_ptr + tl.program_id(0), tl.sum(tl.sum(weight * loss, 1), 0))

    tl.debug_barrier()  # every thread has read the logits
    start = 0
    while start < longest:
        margin, pointers, exists = _margins(s_ptr, first, size, start, sign, chunk)
        if link == "none":
            slope = -_sigmoid(-margin)
        elif link == "noisy_or":
            slope = slope_in_L * _sigmoid(margin + lift)
        else:
            hit = _sigmoid(margin + lift)
            votes = tl.exp(tl.minimum(gain * hit - highest_exponent, 0.0))
            slope = votes * hit * (1 - hit) * (gain / all_votes - (1 + gain * hit) / total)
        tl.store(pointers, weight * sign * slope, mask=exists)
        start += chunk


def expand(loss: Loss, logits: Tensor, weights: Tensor) -> Tensor:
    """Overwrite contiguous logits with `loss.expand(logits, weights).slope`. Returns rows that sum to its `value`."""
    rows, n_bags = weights.shape
    n_instances = logits.shape[1]
    bags, chunk = (32, 8) if n_instances <= SMALL_BAGS * n_bags else (1, 256)
    sums = logits.new_empty((rows, triton.cdiv(n_bags, bags)))
    alpha = loss.alpha_on_device if isinstance(loss, SoftmaxLoss) else weights  # which is not read
    loss_kernel[(sums.numel(),)](
        logits,
        weights,
        loss.offsets,
        loss.positive,
        alpha,
        sums,
        n_bags,
        n_instances,
        LINKS[type(loss)],
        bags,
        chunk,
        **OPTIONS,
    )
    return sums


@triton.jit
def _float64(constant: tl.constexpr) -> tl.tensor:
    """Some functions of Triton would round a bare constant to float32."""
    return tl.full([], constant, tl.float64)


@triton.jit
def _step_length(value: tl.tensor, decrement: tl.tensor, share: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.sqrt(value / decrement) * _float64(LONGEST_STEP), 1.0) * share


@triton.jit(do_not_specialize=["size"])
def trial_kernel(
    goals_ptr: tl.tensor,
    theta_ptr: tl.tensor,
    direction_ptr: tl.tensor,
    value_ptr: tl.tensor,
    decrement_ptr: tl.tensor,
    share_ptr: tl.tensor,
    trial_ptr: tl.tensor,
    size: tl.int32,
    width: tl.constexpr,
) -> None:
    """A row that has stopped tries the point where it is."""
    row = tl.program_id(0)
    k = row * size + tl.arange(0, width)
    exists = tl.arange(0, width) < size
    trial = tl.load(theta_ptr + k, mask=exists)
    if tl.load(goals_ptr + 4 * row + 2) > 0:
        length = _step_length(tl.load(value_ptr + row), tl.load(decrement_ptr + row), tl.load(share_ptr + row))
        trial += length * tl.load(direction_ptr + k, mask=exists)
    tl.store(trial_ptr + k, trial, mask=exists)


def try_step(state: BFGS, goals: Tensor) -> Tensor:
    """Each row's trial point, of shape (rows, size)."""
    rows, size = state.theta.shape
    trial = torch.empty_like(state.theta)
    trial_kernel[(rows,)](
        goals, state.theta, state.direction, state.value, state.decrement, state.share, trial, size, _width(size)
    )
    return trial


@triton.jit
def _times_matrix(vector_ptr: tl.tensor, matrix_ptr: tl.tensor, size: tl.tensor, width: tl.constexpr) -> tl.tensor:
    k = tl.arange(0, width)
    total = tl.zeros([width], tl.float64)
    start = 0
    while start < size:
        some = start + tl.arange(0, STRIP)
        exists = (some < size)[:, None] & (k < size)[None, :]
        strip = tl.load(matrix_ptr + some[:, None] * size + k[None, :], mask=exists, other=0.0)
        total += tl.sum(tl.load(vector_ptr + some, mask=some < size, other=0.0)[:, None] * strip, 0)
        start += STRIP
    return total


@triton.jit
def _add_rank_two(
    matrix_ptr: tl.tensor, a_ptr: tl.tensor, b_ptr: tl.tensor, c: tl.tensor, d: tl.tensor, size: tl.tensor
) -> None:
    """`matrix += a c' + b d'`."""
    k = tl.arange(0, c.shape[0])
    start = 0
    while start < size:
        some = start + tl.arange(0, STRIP)
        exists = (some < size)[:, None] & (k < size)[None, :]
        pointers = matrix_ptr + some[:, None] * size + k[None, :]
        a = tl.load(a_ptr + some, mask=some < size, other=0.0)[:, None]
        b = tl.load(b_ptr + some, mask=some < size, other=0.0)[:, None]
        tl.store(pointers, tl.load(pointers, mask=exists, other=0.0) + a * c[None, :] + b * d[None, :], mask=exists)
        start += STRIP


@triton.jit(do_not_specialize=["size"])
def step_kernel(
    goals_ptr: tl.tensor,
    theta_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    direction_ptr: tl.tensor,
    penalty_ptr: tl.tensor,
    value_ptr: tl.tensor,
    decrement_ptr: tl.tensor,
    share_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    store_ptr: tl.tensor,
    trial_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    slope_ptr: tl.tensor,  # the loss's gradient at the trial point
    scratch_ptr: tl.tensor,  # (rows, 3, size), through which the threads share vectors
    size: tl.int32,
    width: tl.constexpr,
) -> None:
    """Learn the curvature along a row's step, take the step if it goes downhill, and stop the row at its goal."""
    row = tl.program_id(0).to(tl.int64)
    goal_ptr = goals_ptr + 4 * row
    steps_left = tl.load(goal_ptr + 2)
    if steps_left > 0:
        k = tl.arange(0, width)
        exists = k < size
        own = row * size + k
        scratch_ptr += 3 * row * size
        store_ptr += row * size * size
        steps_taken = tl.load(goal_ptr + 3)
        old_value = tl.load(value_ptr + row)
        old_decrement = tl.load(decrement_ptr + row)
        old_gradient = tl.load(gradient_ptr + own, mask=exists, other=0.0)
        direction = tl.load(direction_ptr + own, mask=exists, other=0.0)
        share = tl.load(share_ptr + row)
        scale = tl.load(scale_ptr + row)
        trial = tl.load(trial_ptr + own, mask=exists, other=0.0)

        pull = tl.load(penalty_ptr + own, mask=exists, other=0.0) * trial
        value = tl.load(loss_ptr + row) + tl.sum(pull * trial, 0) / 2
        gradient = tl.load(slope_ptr + own, mask=exists, other=0.0) + pull
        length = _step_length(old_value, old_decrement, share)
        rounding = (1 + old_value) * 16 * _float64(EPS)
        moved = value <= old_value + rounding - length * old_decrement * _float64(SUFFICIENT_DECREASE)

        tl.store(scratch_ptr + k, gradient, mask=exists)
        tl.debug_barrier()
        solved = _times_matrix(scratch_ptr, store_ptr, size, width) * scale
        s = length * direction
        y = gradient - old_gradient
        predicted_y = -length * old_gradient
        curvature = tl.minimum(tl.sum(s * y, 0) / tl.sum(s * predicted_y, 0), _float64(LEAST_CURVATURE))
        trust = (1 - _float64(LEAST_CURVATURE)) / (1 - curvature)
        y = (1 - trust) * predicted_y + trust * y
        solved_y = (1 - trust) * s + trust * (solved + direction)

        sy = tl.sum(s * y, 0)
        ratio = tl.sum(y * solved_y, 0) / sy
        factor = tl.minimum(tl.maximum(1 / ratio, _float64(LEAST_FACTOR)), _float64(MOST_FACTOR))
        u = ((1 + factor * ratio) / 2 * s - factor * solved_y) / sy
        scale *= factor
        tl.store(scratch_ptr + size + k, s, mask=exists)
        tl.store(scratch_ptr + 2 * size + k, u, mask=exists)
        tl.debug_barrier()  # and every thread has read the old state
        _add_rank_two(store_ptr, scratch_ptr + size, scratch_ptr + 2 * size, u / scale, s / scale, size)

        value = tl.where(moved, value, old_value)
        gradient = tl.where(moved, gradient, old_gradient)
        solved = (
            factor * tl.where(moved, solved, -direction) + tl.sum(gradient * s, 0) * u + tl.sum(gradient * u, 0) * s
        )
        decrement = tl.sum(gradient * solved, 0)
        if moved:
            tl.store(theta_ptr + own, trial, mask=exists)
        tl.store(gradient_ptr + own, gradient, mask=exists)
        tl.store(direction_ptr + own, -solved, mask=exists)
        tl.store(value_ptr + row, value)
        tl.store(decrement_ptr + row, decrement)
        tl.store(share_ptr + row, tl.where(moved, 1.0, share * _float64(BACKTRACK)))
        tl.store(scale_ptr + row, scale)

        is_stationary = tl.max(tl.abs(gradient), 0) <= tl.load(goal_ptr)
        is_flat = (decrement <= tl.load(goal_ptr + 1) * value) | (value <= _float64(EPS))
        tl.store(goal_ptr + 2, tl.where(is_stationary | is_flat, 0.0, steps_left - 1))
        tl.store(goal_ptr + 3, steps_taken + 1)


def take_step(state: BFGS, goals: Tensor, trial: Tensor, loss: Tensor, slope: Tensor) -> None:
    """Update the state and the goals in place, given the loss and its gradient at the trial points."""
    rows, size = state.theta.shape
    step_kernel[(rows,)](
        goals,
        state.theta,
        state.gradient,
        state.direction,
        state.penalty,
        state.value,
        state.decrement,
        state.share,
        state.scale,
        state.store,
        trial,
        loss,
        slope,
        trial.new_empty((rows, 3, size)),
        size,
        _width(size),
        **OPTIONS,
    )


def _width(size: int) -> int:
    """Few widths, since each is compiled."""
    return max(256, triton.next_power_of_2(size))
