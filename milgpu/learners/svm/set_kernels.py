"""The set kernel `K(A, B) = sum of w_a w_b k(a, b)`, over the instances of two bags. By default each w is 1."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.segments import bag_sum
from milgpu.runtime.device import memory_budget
from milgpu.solvers.kernels import Gram, Kernel, Points, tile_side


def root(squares: Tensor) -> Tensor:
    """Square roots; 1 for a bag that is the origin of feature space, which then stays there."""
    return squares.masked_fill(squares <= 1e-24, 1.0).sqrt()


def bag_matrices_that_fit(bags: Bags) -> int:
    """How many matrices of shape (bags, bags) may be held at once."""
    return max(1, memory_budget(bags.device) // 2 // (8 * len(bags) ** 2))


def set_kernels(kernels: list[Kernel], bags: Bags, weights: Tensor | None = None) -> dict[Kernel, Tensor]:
    """The (bags, bags) matrices of kernels of one name, in tiles whose distances or inner products they share."""
    x = Gram(Points(bags.x), kernels[0]).x
    side = tile_side(bags.device)
    bag_of_row = np.repeat(np.arange(len(bags)), bags.sizes)
    shares = bags.x.new_ones(len(x)) if weights is None else weights
    sizes = bag_sum(shares, bags)
    matrices = {kernel: kernel.lowered * torch.outer(sizes, sizes) for kernel in kernels}

    def tile(start: int) -> tuple[slice, slice, Tensor]:
        """Some rows, their bags, and the matrix that sums the rows into the bags."""
        rows = slice(start, start + side)
        own_bags = slice(int(bag_of_row[rows][0]), int(bag_of_row[rows][-1]) + 1)
        summing = torch.arange(own_bags.start, own_bags.stop, device=x.device)[:, None] == bags.index[rows]
        return rows, own_bags, summing * shares[rows]

    for rows, row_bags, left in map(tile, range(0, len(x), side)):
        for columns, column_bags, right in map(tile, range(0, rows.stop, side)):
            pairs = kernels[0].pairs(x[rows], x[columns])
            for kernel, matrix in matrices.items():
                summed = left @ kernel.apply_(pairs.clone()) @ right.T
                matrix[row_bags, column_bags] += summed
                if rows != columns:
                    matrix[column_bags, row_bags] += summed.T
    return matrices


def own_set_kernels(kernel: Kernel, bags: Bags, weights: Tensor | None = None) -> Tensor:
    """`K(A, A)` for each bag, of shape (bags,)."""
    shares = bags.x.new_ones(len(bags.x)) if weights is None else weights
    sums = bags.x.new_empty(len(bags))
    for chosen, rows in stacked_by_size(bags):
        x = bags.x[rows]
        w = shares[rows]
        if kernel.name == "rbf":  # distances keep more digits near the origin
            x = x - x[:, :1]
        if len(x) == 1:  # it may be too large for one tile
            sums[chosen] = kernel.product(x[0], x[0], w[0]) @ w[0]
        else:
            pairs = squared_distances(x, x) if kernel.name == "rbf" else x @ x.mT
            sums[chosen] = (w[:, None] @ kernel.apply_(pairs) @ w[:, :, None]).flatten()
    return sums + kernel.lowered * bag_sum(shares, bags).square()


def stacked_by_size(bags: Bags) -> Iterator[tuple[Tensor, Tensor]]:
    """Bags of one size, as many as fill a tile: their indices, and their rows, of shape (those bags, size)."""
    side = tile_side(bags.device)
    for size in np.unique(bags.sizes).tolist():
        alike = np.flatnonzero(bags.sizes == size)
        at_once = max(1, side**2 // (size * max(size, bags.n_features)))
        for first in range(0, len(alike), at_once):
            chosen = alike[first : first + at_once]
            rows = bags.rows_of(chosen).reshape(len(chosen), size)
            yield torch.from_numpy(chosen).to(bags.device), torch.from_numpy(rows).to(bags.device)


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Of shape (bags, m, n), for `a` of shape (bags, m, features) and `b` of shape (bags, n, features)."""
    return (a.square().sum(2)[:, :, None] + b.square().sum(2)[:, None] - 2 * a @ b.mT).clamp_min_(0)
