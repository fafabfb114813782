"""Reductions over the instances of each bag, from which every aggregator is built.

Each takes `values` of shape (instances, ...) and the `Bags` whose rows they belong to, and treats each column by
itself. None waits for a GPU, and none adds by atomic operations there, whose order would vary from run to run.
"""

from typing import Any

import torch
from torch import Tensor

from milgpu.core.bags import CHUNK, Bags


def bag_sum(values: Tensor, bags: Bags) -> Tensor:
    """Each bag's sum: from (instances, ...) to (bags, ...)."""
    if values.device.type != "cpu":
        return _DeviceSum.apply(values, bags)
    if values.ndim > 1:
        # `index_add` is several times as fast here, but not repeatable on CUDA.
        zeros = values.new_zeros((len(bags), *values.shape[1:]))
        return zeros.index_add(0, bags.index, values)
    return torch.segment_reduce(values, "sum", offsets=bags.offsets, unsafe=True)


def per_instance(values: Tensor, bags: Bags) -> Tensor:
    """Each bag's value for all its instances: from (bags, ...) to (instances, ...). Its gradient is a `bag_sum`."""
    if values.device.type != "cpu" and values.requires_grad:
        return _DeviceRepeat.apply(values, bags)
    return values.index_select(0, bags.index)


def bag_mean(values: Tensor, bags: Bags) -> Tensor:
    """Each bag's mean: from (instances, ...) to (bags, ...)."""
    sizes = bags.offsets.diff()
    return bag_sum(values, bags) / _along_rows(sizes, values)


def bag_max(values: Tensor, bags: Bags) -> Tensor:
    """Each bag's maximum: from (instances, ...) to (bags, ...). Tied maxima share the gradient evenly."""
    # That rules out `segment_reduce`, which does not share a negative gradient, and a scatter into zeros, which halves
    # the gradient of a maximum that is exactly zero.
    lowest = values.new_full((len(bags), *values.shape[1:]), -torch.inf)
    index = _along_rows(bags.index, values).expand_as(values)
    return lowest.scatter_reduce(0, index, values, "amax", include_self=False)


def bag_argmax(values: Tensor, bags: Bags) -> Tensor:
    """The row of `values` that holds each bag's maximum, the first on a tie: from (instances, ...) to (bags, ...)."""
    values = values.detach()
    is_highest = values == per_instance(bag_max(values, bags), bags)
    rows = torch.arange(len(values), device=values.device, dtype=torch.float64)
    # The first such row is the maximum of the negated rows. The rest stand in as the last row, which is a valid index
    # even for a bag whose maximum is NaN.
    last_row = len(values) - 1
    negated_rows = torch.where(is_highest, -_along_rows(rows, values), -last_row)
    return -bag_max(negated_rows, bags).long()


def bag_exp(values: Tensor, bags: Bags) -> tuple[Tensor, Tensor]:
    """Exponentials that cannot overflow, since each bag's maximum is subtracted first.

    Parameters
    ----------
    values : tensor of shape (instances, ...)
    bags : Bags

    Returns
    -------
    weights : tensor of shape (instances, ...)
        `exp(values - peak)`.
    peak : tensor of shape (bags, ...)
        Each bag's maximum, detached.
    """
    # On a GPU the atomic operations of `bag_max` queue up on a large bag.
    peak = bag_max(values.detach(), bags) if values.device.type == "cpu" else _reduced(values.detach(), bags, "max")
    weights = (values - per_instance(peak, bags)).exp()
    return weights, peak


def bag_logsumexp(values: Tensor, bags: Bags) -> Tensor:
    """Each bag's `log(sum(exp(values)))`, without overflow: from (instances, ...) to (bags, ...)."""
    weights, peak = bag_exp(values, bags)
    return bag_sum(weights, bags).log() + peak


def bag_softmax(values: Tensor, bags: Bags) -> Tensor:
    """The softmax within each bag: weights of shape (instances, ...) that sum to 1 over a bag."""
    if len(bags) == 1:
        return values.softmax(0)
    weights, _ = bag_exp(values, bags)
    return weights / per_instance(bag_sum(weights, bags), bags)


def bag_rank(values: Tensor, bags: Bags) -> Tensor:
    """Each value's rank within its bag, of shape (instances, ...), from 0 for the highest. Ties go by row order."""
    by_value = values.detach().argsort(dim=0, descending=True, stable=True)
    by_bag_then_value = by_value.gather(0, bags.index[by_value].argsort(dim=0, stable=True))
    index_in_bag = torch.arange(len(values), device=values.device) - bags.offsets.index_select(0, bags.index)
    sorted_ranks = _along_rows(index_in_bag, values).expand_as(values)
    return torch.empty_like(by_bag_then_value).scatter_(0, by_bag_then_value, sorted_ranks)


def _reduced(values: Tensor, bags: Bags, how: str) -> Tensor:
    """Each bag's "sum" or "max" off the CPU, without a gradient.

    Torch spreads a vector's segment over many threads, but one thread walks each column of a matrix's. So there, long
    bags are reduced in two levels.
    """
    results = values.float() if values.dtype in (torch.float16, torch.bfloat16) else values
    has_long_columns = values.ndim > 1 and bags.sizes.max() > 2 * CHUNK
    for offsets in bags.chunks if has_long_columns else [bags.offsets]:
        results = torch.segment_reduce(results, how, offsets=offsets, unsafe=True)
    return results.to(values.dtype)


class _DeviceSum(torch.autograd.Function):
    """`bag_sum` off the CPU."""

    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor, bags: Bags) -> Tensor:
        return _reduced(values, bags, "sum")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Bags], output: Tensor) -> None:
        _, ctx.bags = inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return per_instance(gradient, ctx.bags), None


class _DeviceRepeat(_DeviceSum):
    """`per_instance` off the CPU, which is the transpose of the sum."""

    @staticmethod
    def forward(values: Tensor, bags: Bags) -> Tensor:
        return values.index_select(0, bags.index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return bag_sum(gradient, ctx.bags), None


def _along_rows(vector: Tensor, like: Tensor) -> Tensor:
    """`vector` in the shape (rows, 1, ...), so that it broadcasts against `like`."""
    trailing_axes = [1] * (like.ndim - 1)
    return vector.reshape(-1, *trailing_axes)
