"""The Gram matrix as the CPU back end reads it: exact tiles on demand, and a float32 copy where that fits."""

from functools import cached_property

import numpy as np

from milgpu.solvers.kernels import Kernel
from milgpu.solvers.svm import host_loops, smo
from milgpu.solvers.workers import Workers

TILE_ROWS, TILE_COLUMNS = 64, 1024
LANDMARKS = 64


class Pairs:
    """Squared distances or inner products of points: what kernels that differ only in their parameters share."""

    def __init__(self, x: np.ndarray, kernel: str) -> None:
        self.left = self.right = np.ascontiguousarray(x)
        if kernel == "rbf":  # |a|^2 + |b|^2 - 2 a.b as one matrix product
            norms, ones = np.einsum("ij,ij->i", x, x)[:, None], np.ones((len(x), 1))
            self.left, self.right = np.hstack([-2 * x, norms, ones]), np.hstack([x, ones, norms])
        self.stored = self.left if kernel == "precomputed" else None

    def store(self, workers: Workers) -> None:
        if self.stored is not None:
            return
        n = len(self.left)
        matrix = np.empty((n, n))
        workers.over(n, 256, lambda part: np.matmul(self.left[part], self.right.T, out=matrix[part]))
        self.stored = matrix


class HostGram:
    """A kernel over `Pairs`.

    Blocks and the stored copy are centred in feature space. That changes f by a constant, so no solution changes,
    and it saves the digits that float32 would lose.
    """

    def __init__(self, pairs: Pairs, kernel: Kernel) -> None:
        self.pairs, self.kernel, self.n = pairs, kernel, len(pairs.left)
        self.stored: np.ndarray | None = None

    @property
    def cheap_rows(self) -> bool:
        return self.stored is not None

    def tile(self, rows: np.ndarray, columns: np.ndarray | slice) -> np.ndarray:
        """Exact, uncentred `K[rows][:, columns]`."""
        kernel, pairs = self.kernel, self.pairs
        if pairs.stored is not None and isinstance(columns, slice):
            if kernel.name == "rbf":
                return host_loops.rbf_tile(pairs.stored, rows, columns.start, columns.stop, kernel.gamma)
            values = pairs.stored[rows, columns]
        elif pairs.stored is not None:
            values = smo.gather(pairs.stored, rows, np.asarray(columns))
        else:
            values = pairs.left[rows] @ pairs.right[columns].T
        if kernel.name == "rbf":
            return host_loops.rbf_tile(values, np.arange(len(rows)), 0, values.shape[1], kernel.gamma)
        if kernel.name == "poly":
            base = kernel.gamma * values + kernel.coef0
            values.fill(1.0)
            for _ in range(kernel.degree):  # many times as fast as NumPy's power
                values *= base
        return values

    @cached_property
    def _shift(self) -> np.ndarray:
        """s such that `K[i, j] - s[i] - s[j]` is the kernel about the mean of a few points."""
        landmarks = np.linspace(0, self.n - 1, min(self.n, LANDMARKS)).astype(np.int64)
        means = self.tile(landmarks, slice(0, self.n)).mean(0)
        return means - means[landmarks].mean() / 2

    def centred(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        tile = self.tile(rows, columns)
        tile -= self._shift[rows, None]
        tile -= self._shift[columns]
        return tile

    def store(self, workers: Workers) -> None:
        if self.stored is not None:
            return
        matrix, shift = np.empty((self.n, self.n), np.float32), self._shift

        def fill(part: slice) -> None:
            for start in range(part.start, part.stop, 16):
                some = slice(start, min(start + 16, part.stop))
                tile = self.tile(np.arange(some.start, some.stop), slice(0, self.n))
                host_loops.store_centred(tile, shift[some], shift, matrix[some])

        workers.over(self.n, 512, fill)
        self.stored = matrix

    def block(self, rows: np.ndarray, workers: Workers) -> np.ndarray:
        """The float32 matrix of a working set."""
        if self.stored is not None:
            return smo.gather(self.stored, rows, rows)
        block = np.empty((len(rows), len(rows)), np.float32)
        shift = self._shift[rows]

        def fill(part: slice) -> None:
            host_loops.store_centred(self.tile(rows[part], rows), shift[part], shift, block[part])

        workers.over(len(rows), 128, fill)
        return block

    def subtract(self, f: np.ndarray, rows: np.ndarray, change: np.ndarray, workers: Workers, exact: bool) -> None:
        """Update the residual, up to a constant, for a change in `beta[rows]` that sums to zero."""
        moved = np.flatnonzero(change)
        if exact or self.stored is None:
            f -= self.product(rows[moved], change[None, moved], workers)[0]
        else:
            smo.subtract_rows(f, self.stored, rows[moved], change[moved])

    def product(self, rows: np.ndarray, coef: np.ndarray, workers: Workers) -> np.ndarray:
        """Exact `coef @ K[rows]`, for `coef` of shape `(problems, len(rows))`."""
        if self.kernel.name == "linear":
            return (coef @ self.pairs.left[rows]) @ self.pairs.right.T
        result = np.zeros((len(coef), self.n))

        def accumulate(part: slice) -> None:
            for start in range(0, len(rows), TILE_ROWS):
                workers.check()
                some = slice(start, start + TILE_ROWS)
                result[:, part] += coef[:, some] @ self.tile(rows[some], part)

        workers.over(self.n, TILE_COLUMNS, accumulate)
        return result
