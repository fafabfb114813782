"""The matrix of the features of a problem's examples, as an operator: its two products, and some of its rows."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from milgpu.solvers.kernels import tile_side
from milgpu.solvers.landmarks.nystroem import FeatureMap, LandmarkGram, add_by_owner
from milgpu.solvers.mixtures import MixedGram

PANEL = 128  # columns of a triangular or symmetric product that are computed at once


def block_rows(device: torch.device, width: int) -> int:
    """How many rows of features to work on at once: few enough for a CPU's cache, or enough to keep a GPU busy."""
    return max(256, (2**20 if device.type == "cpu" else tile_side(device) ** 2) // width)


class Features(Protocol):
    """A matrix F of shape (n, rank + 1). Vectors are float64, whatever the precision of F."""

    dtype: torch.dtype

    def scores(self, weights: Tensor) -> Tensor:
        """`weights @ F'`: from (problems, rank + 1) to (problems, n)."""

    def combine(self, beta: Tensor) -> Tensor:
        """`beta @ F`: from (problems, n) to (problems, rank + 1)."""

    def rows(self, index: np.ndarray) -> Tensor:
        """`F[index]`, for ascending indices."""


class StoredFeatures:
    """Features that are held whole, in a tensor of shape (n, rank + 1)."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix
        self.dtype = matrix.dtype
        self._step = 4 * block_rows(matrix.device, matrix.shape[1])  # a longer sum loses too many digits in float32

    def scores(self, weights: Tensor) -> Tensor:
        return (self.matrix @ weights.to(self.dtype).T).T.double()

    def combine(self, beta: Tensor) -> Tensor:
        total = beta.new_zeros((len(beta), self.matrix.shape[1]))
        for start in range(0, len(self.matrix), self._step):
            some = slice(start, start + self._step)
            total += beta[:, some].to(self.dtype) @ self.matrix[some]
        return total

    def rows(self, index: np.ndarray) -> Tensor:
        return self.matrix.index_select(0, torch.from_numpy(index).to(self.matrix.device))


class PointFeatures:
    """The features of a Gram matrix's rows. The first are stored; the rest are computed for each product.

    Those are never whitened for a product: the vector is, which costs next to nothing.

    Parameters
    ----------
    gram : LandmarkGram
    feature_map : FeatureMap
    dtype : torch.dtype
    memory : int
        Bytes for the stored rows.
    """

    def __init__(self, gram: LandmarkGram, feature_map: FeatureMap, dtype: torch.dtype, memory: int) -> None:
        self.gram = gram
        self.map = feature_map
        self.dtype = dtype
        self._whitening = feature_map.whitening.to(dtype)
        self._offset = feature_map.offset.to(dtype)
        self._step = block_rows(self._offset.device, max(len(feature_map), len(feature_map.origin)))
        self._buffer = self._offset.new_empty((min(self._step, len(gram)), len(feature_map.landmarks)))
        self._n_stored = min(len(gram), memory // (len(feature_map) * dtype.itemsize))
        self._stored = StoredFeatures(self._offset.new_empty((self._n_stored, len(feature_map))))
        for rows in self._slices(0, self._n_stored):
            self._whiten(self._kernel_rows(rows), self._stored.matrix[rows])

    def _slices(self, start: int, stop: int) -> Iterator[slice]:
        return (slice(first, min(first + self._step, stop)) for first in range(start, stop, self._step))

    def _kernel_rows(self, rows: slice | np.ndarray) -> Tensor:
        """They are valid until the next call."""
        count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        return self.gram.kernel_rows(rows, self.map, self._buffer[:count])

    def _whiten(self, values: Tensor, out: Tensor) -> None:
        for start in range(0, len(self.map), PANEL):
            stop = start + PANEL
            torch.mm(values[:, :stop], self._whitening[:stop, start:stop], out=out[:, start:stop])
        out.add_(self._offset)

    def scores(self, weights: Tensor) -> Tensor:
        if self._n_stored == len(self.gram):
            return self._stored.scores(weights)
        scores = weights.new_empty((len(weights), len(self.gram)))
        scores[:, : self._n_stored] = self._stored.scores(weights)
        coef = (weights @ self.map.whitening.T).to(self.dtype)
        for rows in self._slices(self._n_stored, len(self.gram)):
            scores[:, rows] = (self._kernel_rows(rows) @ coef.T).T
        scores[:, self._n_stored :] += (weights @ self.map.offset)[:, None]
        return scores

    def combine(self, beta: Tensor) -> Tensor:
        total = self._stored.combine(beta[:, : self._n_stored])
        if self._n_stored == len(self.gram):
            return total
        needed = self._n_stored + np.flatnonzero(beta[:, self._n_stored :].any(0).cpu().numpy())
        beta = beta[:, torch.from_numpy(needed).to(beta.device)]
        sums = beta.new_zeros((len(beta), len(self.map.landmarks)))
        for some in self._slices(0, len(needed)):
            sums += beta[:, some].to(self.dtype) @ self._kernel_rows(needed[some])
        return total + sums @ self.map.whitening + beta.sum(1, keepdim=True) * self.map.offset

    def rows(self, index: np.ndarray) -> Tensor:
        n_stored = int(np.searchsorted(index, self._n_stored))
        if n_stored == len(index):
            return self._stored.rows(index)
        result = self._offset.new_empty((len(index), len(self.map)))
        result[:n_stored] = self._stored.rows(index[:n_stored])
        for some in self._slices(n_stored, len(index)):
            self._whiten(self._kernel_rows(index[some]), result[some])
        return result


class MixedFeatures:
    """The features of examples that are convex combinations of points.

    Parameters
    ----------
    base : PointFeatures
    gram : MixedGram
        It has no `extra`.
    """

    def __init__(self, base: PointFeatures, gram: MixedGram) -> None:
        self.base = base
        self.gram = gram
        self.dtype = base.dtype

    def scores(self, weights: Tensor) -> Tensor:
        gram = self.gram
        values = self.base.scores(weights)
        mixed = [np.bincount(gram.owner, gram.weights * row, len(gram)) for row in values.cpu().numpy()]
        return torch.from_numpy(np.stack(mixed)).to(values.device)

    def combine(self, beta: Tensor) -> Tensor:
        expanded = np.stack([self.gram.expand(row) for row in beta.cpu().numpy()])
        return self.base.combine(torch.from_numpy(expanded).to(beta.device))

    def rows(self, index: np.ndarray) -> Tensor:
        points, owners, weights = self.gram.members(index)
        feature_map = self.base.map
        result = feature_map.offset.new_zeros((len(index), len(feature_map)), dtype=self.dtype)
        by_owner = np.argsort(owners, kind="stable")
        step = block_rows(result.device, len(feature_map))
        for start in range(0, len(points), step):
            some = by_owner[start : start + step]
            ascending = np.sort(some)
            order = torch.from_numpy(np.searchsorted(ascending, some)).to(result.device)
            values = self.base.rows(points[ascending])[order]
            add_by_owner(result, values.mul_(torch.from_numpy(weights[some, None]).to(values)), owners[some])
        return result
