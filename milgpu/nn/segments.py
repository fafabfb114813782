"""The reductions under every aggregator. Each takes `(instances, ...)` values and gives `(bags, ...)`."""

import torch
from torch import Tensor

from milgpu.bags import Bags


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


def bag_exp(values: Tensor, bags: Bags) -> tuple[Tensor, Tensor]:
    """`exp(values - peak)`, which cannot overflow, and each bag's detached `peak`."""
    peak = bag_max(values.detach(), bags)
    return (values - peak.index_select(0, bags.index)).exp(), peak


def bag_logsumexp(values: Tensor, bags: Bags) -> Tensor:
    weights, peak = bag_exp(values, bags)
    return bag_sum(weights, bags).log() + peak


def _along_rows(vector: Tensor, like: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (like.ndim - 1))
