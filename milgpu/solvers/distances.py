"""Squared distances by matrix products, a block of rows at a time, so that memory does not grow quadratically."""

from collections.abc import Iterator

import torch
from torch import Tensor

from milgpu.runtime.device import memory_budget
from milgpu.solvers.kernels import SMALLEST_SIDE

TIE = 1e-9  # distances within this relative difference are equal: a matrix product rounds each in its own way
HOST_BLOCK = 2**21  # entries of a block on the CPU; more would not fit the cache


def row_blocks(rows: int, columns: int, device: torch.device) -> Iterator[slice]:
    """Slices of rows that cut a `(rows, columns)` matrix into blocks of a size that suits `device`."""
    entries = HOST_BLOCK if device.type == "cpu" else max(SMALLEST_SIDE**2, memory_budget(device) // 64)
    step = max(16, entries // columns)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def at_most(values: Tensor, limit: Tensor) -> Tensor:
    """Elementwise `values <= limit`, where values within `TIE` of the limit count as equal to it."""
    return values <= limit + TIE * (1 + limit.abs())


def nearest_in_sets(x: Tensor, points: Tensor, owner: Tensor, sets: int) -> Iterator[tuple[slice, Tensor]]:
    """Squared distances from each row of `x` to the nearest point of each set, a block of rows at a time.

    Parameters
    ----------
    x : tensor of shape (rows, features)
    points : tensor of shape (points, features)
    owner : int tensor of shape (points,)
        The set of each point.
    sets : int
        The number of sets.

    Yields
    ------
    rows : slice
        The rows of `x` in this block.
    distances : tensor of shape (rows in the block, sets)
    """
    centre = points.mean(0)
    x = x - centre
    points = points - centre
    norms = points.square().sum(1, keepdim=True)
    for rows in row_blocks(len(x), len(points), x.device):
        partial = torch.addmm(norms, points, x[rows].T, alpha=-2)  # |p|^2 - 2 p.x; |x|^2 is added after the minimum
        nearest = partial.new_full((sets, partial.shape[1]), torch.inf)
        nearest.scatter_reduce_(0, owner[:, None].expand_as(partial), partial, "amin")
        nearest.add_(x[rows].square().sum(1))
        yield rows, nearest.clamp_min_(0).T.contiguous()


def powers(x: Tensor) -> Tensor:
    """`[x^2, x, 1]` of shape `(rows, 2 * features + 1)`, for `x` of shape `(rows, features)`. See `metric`."""
    return torch.cat([x.square(), x, torch.ones_like(x[:, :1])], 1)


def metric(centres: Tensor, weights: Tensor) -> Tensor:
    """Coefficients that turn weighted squared distances into one matrix product.

    `powers(x) @ metric(c, u).T` is `sum_f u_f (x_f - c_f)^2` for each row x and each pair (c, u).

    Parameters
    ----------
    centres, weights : tensor of shape (centres, features)

    Returns
    -------
    tensor of shape (centres, 2 * features + 1)
    """
    weighted = weights * centres
    constant = (weighted * centres).sum(1, keepdim=True)
    return torch.cat([weights, -2 * weighted, constant], 1)
