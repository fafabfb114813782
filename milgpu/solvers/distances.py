"""Squared distances by matrix products, a block of rows at a time, so that memory does not grow with their square."""

from collections.abc import Iterator

import torch
from torch import Tensor

from milgpu.runtime.device import memory_budget

TIE = 1e-9  # distances that differ by less than this share are equal: a product rounds each in its own way
HOST_BLOCK = 2**21  # values; more would leave the cache


def row_blocks(rows: int, columns: int, device: torch.device) -> Iterator[slice]:
    values = HOST_BLOCK if device.type == "cpu" else max(HOST_BLOCK, memory_budget(device) // 64)
    step = max(16, values // columns)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def at_most(values: Tensor, limit: Tensor) -> Tensor:
    """`values <= limit`, with ties."""
    return values <= limit + TIE * (1 + limit.abs())


def nearest_in_sets(x: Tensor, points: Tensor, owner: Tensor, sets: int) -> Iterator[tuple[slice, Tensor]]:
    """Blocks of the `(rows of x, sets)` squared distances to each set's nearest point. `owner` is each point's set."""
    centre = points.mean(0)
    x, points = x - centre, points - centre
    norms = points.square().sum(1, keepdim=True)
    for rows in row_blocks(len(x), len(points), x.device):
        partial = torch.addmm(norms, points, x[rows].T, alpha=-2)
        least = partial.new_full((sets, partial.shape[1]), torch.inf)
        least.scatter_reduce_(0, owner[:, None].expand_as(partial), partial, "amin")
        yield rows, least.add_(x[rows].square().sum(1)).clamp_min_(0).T.contiguous()


def powers(x: Tensor) -> Tensor:
    """`[x^2, x, 1]`, so that `powers(x) @ metric(c, u).T` is `sum_f u_f (x_f - c_f)^2` for each x and each (c, u)."""
    return torch.cat([x.square(), x, torch.ones_like(x[:, :1])], 1)


def metric(centres: Tensor, weights: Tensor) -> Tensor:
    weighted = weights * centres
    return torch.cat([weights, -2 * weighted, (weighted * centres).sum(1, keepdim=True)], 1)
