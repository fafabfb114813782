"""Equal points with one sign, merged into one row whose cost is the sum of theirs.

The dual depends only on the sum of such rows' coefficients, so the merged problem has the same decision function. It is
smaller, and it spares the active-set method a singular basis.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from milgpu.solvers.distances import row_blocks
from milgpu.solvers.kernels import Gram, Points
from milgpu.solvers.svm.batch import Batch


@dataclass(frozen=True)
class Merging:
    """How the n rows of a batch map to fewer merged rows.

    Attributes
    ----------
    points : Points
        One for each merged row.
    first : int ndarray of shape (n,)
        The first merged row of each row's point.
    split : bool ndarray of shape (n,)
        Whether the row's point has two merged rows: one for the sign -1, and the next for +1.
    """

    points: Points
    first: np.ndarray
    split: np.ndarray

    def merge(self, batch: Batch, beta: np.ndarray) -> tuple[Batch, np.ndarray]:
        """The merged batch, and its `(problems, merged rows)` coefficients for `beta` of shape `(problems, n)`."""
        rows = self._merged_rows(batch)
        shape = (len(beta), len(self.points.x))

        def summed(values: np.ndarray) -> np.ndarray:
            return np.bincount(rows.ravel(), values.ravel(), shape[0] * shape[1]).reshape(shape)

        lo = summed(batch.lo)
        hi = summed(batch.hi)
        grams = [Gram(self.points, gram.base.kernel) for gram in batch.grams]
        return Batch(grams, np.where(hi > 0, 1.0, -1.0), lo, hi), summed(beta)

    def unmerge(
        self, batch: Batch, merged: Batch, beta: np.ndarray, products: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Turn the coefficients and products of `merged` into those of `batch`, each of shape `(problems, n)`.

        Equal rows share their coefficient in proportion to their costs, so their order does not matter.
        """
        bounds = merged.lo + merged.hi  # one of the two is zero
        fractions = np.divide(beta, bounds, out=np.zeros_like(beta), where=bounds != 0)
        return fractions.take(self._merged_rows(batch)) * (batch.lo + batch.hi), products[:, self.first]

    def _merged_rows(self, batch: Batch) -> np.ndarray:
        """Each row's index into a flattened array of shape `(problems, merged rows)`."""
        offsets = len(self.points.x) * np.arange(len(batch.y))
        return offsets[:, None] + self.first + (self.split & (batch.y > 0))


def find_merging(batch: Batch, cache: dict[Any, Any] | None) -> Merging | None:
    """The `Merging` of a batch, or None if it would save no row.

    Parameters
    ----------
    batch : Batch
    cache : dict or None
        That of `solve_svm`. With one, the merging must suit any signs, so that the cached matrices stay of use.
    """
    points = batch.grams[0].base.points
    for gram in batch.grams:
        if not isinstance(gram, Gram) or gram.points is not points or gram.kernel.name == "precomputed":
            return None
    if cache is not None and points in cache:
        return cache[points]
    originals, group, counts = np.unique(_first_equal_rows(points), return_inverse=True, return_counts=True)
    split = counts > 1
    if cache is None and split.any():
        split = _has_both_signs(batch, group, counts)
    sizes = 1 + split
    merging = None
    if sizes.sum() < len(group):
        starts = np.cumsum(sizes) - sizes
        merging = Merging(points.take(np.repeat(originals, sizes)), starts[group], split[group])
    if cache is not None:
        cache[points] = merging
    return merging


def _first_equal_rows(points: Points) -> np.ndarray:
    """For each of n points, the index of the first point that equals it."""
    x = points.x
    # One number tells nearly all rows apart, and is much cheaper to sort. Rows that it confuses stay unmerged.
    _, firsts, group = np.unique(_hashes(x), return_index=True, return_inverse=True)
    first = firsts[group]
    copies = np.flatnonzero(first != np.arange(len(x)))
    if len(copies):
        own, originals = torch.from_numpy(np.stack([copies, first[copies]])).to(x.device)
        confused = copies[(x[own] != x[originals]).any(1).cpu().numpy()]
        first[confused] = confused
    return first


def _hashes(x: Tensor) -> np.ndarray:
    """A number for each row, the same for equal rows. The features stay on their device."""
    if x.device.type == "cpu":
        return np.einsum("ij,j->i", x.numpy(), np.sqrt(2.0 + np.arange(x.shape[1])))
    # A GPU may sum each row in an order of its own, to which only integers are blind. They are free to overflow.
    weights = torch.from_numpy(np.random.default_rng(0).integers(2**62, size=2 * x.shape[1])).to(x.device)
    blocks = (x[rows].contiguous() + 0.0 for rows in row_blocks(len(x), len(weights), x.device))  # -0.0 becomes 0.0
    return torch.cat([(block.view(torch.int32) * weights).sum(1) for block in blocks]).cpu().numpy()


def _has_both_signs(batch: Batch, group: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each group of equal points, whether some problem trains on both a positive and a negative row of it."""
    order = np.argsort(group)
    starts = np.cumsum(counts) - counts
    has_positive = np.logical_or.reduceat((batch.hi > 0)[:, order], starts, axis=1)
    has_negative = np.logical_or.reduceat((batch.lo < 0)[:, order], starts, axis=1)
    return np.any(has_positive & has_negative, axis=0)
