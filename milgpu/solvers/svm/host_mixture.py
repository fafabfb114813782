"""A `MixedGram` as the CPU back end reads it: through the shared matrix of its points."""

import numpy as np

from milgpu.solvers.mixtures import MixedGram
from milgpu.solvers.svm import host_loops, smo, vectors
from milgpu.solvers.svm.host_gram import HostGram
from milgpu.solvers.workers import Workers


class HostMixture:
    """The part of `HostGram`'s interface that `Descent` needs, for examples that are mixtures of points.

    An example's weights sum to 1, so centring the points centres the examples.

    Parameters
    ----------
    base : HostGram
        The matrix of the points.
    gram : MixedGram

    Attributes
    ----------
    stored : float32 ndarray of shape (examples, examples) or None
        The centred matrix of the examples, once `store` has been called.
    kernel : Kernel
    """

    def __init__(self, base: HostGram, gram: MixedGram) -> None:
        self.base = base
        self.gram = gram
        self.kernel = base.kernel
        self.stored: np.ndarray | None = None

    @property
    def cheap_rows(self) -> bool:
        """Whether the matrix of the points is stored."""
        return self.base.cheap_rows

    def centred(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The exact, centred float64 submatrix of shape `(len(rows), len(columns))`."""
        result = np.zeros((len(rows), len(columns)))
        row_points, row_owners, row_weights = self.gram.members(rows)
        column_points, column_owners, column_weights = self.gram.members(columns)
        tile_columns = (np.arange(len(column_points)), column_owners, column_weights)
        for start in range(0, len(row_points), 256):
            chunk = slice(start, start + 256)
            tile = self.base.centred(row_points[chunk], column_points)
            tile_rows = (np.arange(len(tile)), row_owners[chunk], row_weights[chunk])
            host_loops.add_mixed(result, tile, *tile_rows, *tile_columns)
        self.gram.add_extra(result, rows, columns)
        return result

    def store(self) -> None:
        """Form the matrix of the examples from the stored one of the points. That pays if several problems share it."""
        assert self.base.stored is not None
        examples = np.arange(len(self.gram))
        members = self.gram.members(examples)
        self.stored = np.zeros((len(examples), len(examples)), np.float32)
        host_loops.mix_whole(self.stored, self.base.stored, *members)
        self.gram.add_extra(self.stored, examples, examples)

    def block(self, rows: np.ndarray, workers: Workers) -> np.ndarray:
        """The centred float32 matrix of a working set, of shape `(len(rows), len(rows))`."""
        if self.stored is not None:
            return smo.gather(self.stored, rows, rows)
        if self.base.stored is None:
            return self.centred(rows, rows).astype(np.float32)
        points, owners, weights = self.gram.members(rows)
        if len(points) == len(rows):  # each example is one point
            in_order = points[np.argsort(owners)]
            block = smo.gather(self.base.stored, in_order, in_order)
        else:
            block = np.zeros((len(rows), len(rows)), np.float32)
            host_loops.add_mixed(block, self.base.stored, points, owners, weights, points, owners, weights)
        self.gram.add_extra(block, rows, rows)
        return block

    def subtract(self, f: np.ndarray, rows: np.ndarray, change: np.ndarray, workers: Workers, exact: bool) -> None:
        """Update the `(examples,)` residual `f` in place for a `change` in `beta[rows]`, like `HostGram.subtract`."""
        if self.stored is not None and not exact:
            smo.subtract_rows(f, self.stored, *vectors.nonzero(rows, change))
            return
        full_change = np.zeros(len(f))
        full_change[rows] = change
        negated_product = np.zeros(self.base.n)
        self.base.subtract(negated_product, np.arange(self.base.n), self.gram.expand(full_change), workers, exact)
        f -= self.gram.contract(-negated_product, full_change)
