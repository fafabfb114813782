"""The losses of `losses.py` and their slopes as one Triton kernel, in float64. The notation is that file's."""

import triton
import triton.language as tl

from milgpu.solvers.logistic import losses

LINEAR_BELOW = tl.constexpr(losses.LINEAR_BELOW)
LARGEST_EXPONENT = tl.constexpr(losses.LARGEST_EXPONENT)
INFINITY = tl.constexpr(float("inf"))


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
