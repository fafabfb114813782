"""The reductions under every aggregator. Each takes `(instances, ...)` values; none waits for a GPU."""

import torch
from torch import Tensor

from milgpu.core.bags import Bags


def bag_sum(values: Tensor, bags: Bags) -> Tensor:
    if values.ndim > 1 and values.device.type == "cpu":  # several times as fast there, but not repeatable on CUDA
        return values.new_zeros((len(bags), *values.shape[1:])).index_add(0, bags.index, values)
    return torch.segment_reduce(values, "sum", offsets=bags.offsets, unsafe=True)


def bag_mean(values: Tensor, bags: Bags) -> Tensor:
    return bag_sum(values, bags) / _along_rows(bags.offsets.diff(), values)


def bag_max(values: Tensor, bags: Bags) -> Tensor:
    """Tied maxima share the gradient evenly.

    That rules out `segment_reduce`, which does not share a negative gradient, and a scatter into zeros, which halves
    the gradient of a maximum that is exactly zero.
    """
    lowest = values.new_full((len(bags), *values.shape[1:]), -torch.inf)
    index = _along_rows(bags.index, values).expand_as(values)
    return lowest.scatter_reduce(0, index, values, "amax", include_self=False)


def bag_argmax(values: Tensor, bags: Bags) -> Tensor:
    """The row of each bag's highest value; the first, on a tie."""
    values, rows = values.detach(), torch.arange(len(values), device=values.device, dtype=torch.float64)
    highest = values == bag_max(values, bags).index_select(0, bags.index)
    return -bag_max(torch.where(highest, -_along_rows(rows, values), 1 - len(values)), bags).long()


def bag_exp(values: Tensor, bags: Bags) -> tuple[Tensor, Tensor]:
    """`exp(values - peak)`, which cannot overflow, and each bag's detached `peak`."""
    peak = bag_max(values.detach(), bags)
    return (values - peak.index_select(0, bags.index)).exp(), peak


def bag_logsumexp(values: Tensor, bags: Bags) -> Tensor:
    weights, peak = bag_exp(values, bags)
    return bag_sum(weights, bags).log() + peak


def bag_softmax(values: Tensor, bags: Bags) -> Tensor:
    """`(instances, ...)` weights that sum to 1 within each bag."""
    if len(bags) == 1:
        return values.softmax(0)
    weights, _ = bag_exp(values, bags)
    return weights / bag_sum(weights, bags).index_select(0, bags.index)


def bag_rank(values: Tensor, bags: Bags) -> Tensor:
    """`(instances, ...)`: each value's place within its bag, from 0 for the highest. Ties go by row order."""
    order = values.detach().argsort(dim=0, descending=True, stable=True)
    order = order.gather(0, bags.index[order].argsort(dim=0, stable=True))
    places = torch.arange(len(values), device=values.device) - bags.offsets.index_select(0, bags.index)
    return torch.empty_like(order).scatter_(0, order, _along_rows(places, values).expand_as(order))


def _along_rows(vector: Tensor, like: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (like.ndim - 1))
