"""Gram matrices as the CPU back end reads them: exact tiles on demand, and a float32 copy where that fits.

A `MixedGram` is read through the shared matrix of its points.
"""

from dataclasses import replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from milgpu.runtime.threads import Workers
from milgpu.solvers.kernels import Kernel
from milgpu.solvers.mixtures import MixedGram
from milgpu.solvers.svm import host_loops, smo, vectors

TILE_ROWS = 64  # of a tile of an exact product
TILE_COLUMNS = 1024
BAND_ENTRIES = 2**20  # about as many entries of a triangle are one task for a thread
FEW_PROBLEMS = 12  # for more, a matrix product over whole rows beats a loop over a triangle
PATIENCE = 4  # rows computed, in multiples of n, before the matrix is stored; most single fits end sooner
LANDMARKS = 64  # points whose mean, in feature space, is the origin of the centred kernel
PROBED = 16  # rows, by which a matrix is judged
FEW_NEIGHBOURS = 8.0  # the sum of a row beside its diagonal

MANY_POINTS = 32  # an example of as many is large
TABLE_BYTES = 2**27  # the most that the rows of the large examples may take


class Pairs:
    """Pairwise squared distances or inner products, shared by kernels that differ only in their parameters.

    Parameters
    ----------
    x : ndarray of shape (n, features)
    kernel : str
        The kernel's name. "rbf" gives squared distances. With "precomputed", `x` is the matrix itself.

    Attributes
    ----------
    left, right : ndarray of shape (n, features), or (n, features + 2) for "rbf"
        Factors of the matrix, which is `left @ right.T`.
    stored : float64 ndarray of shape (n, n) or None
    """

    def __init__(self, x: np.ndarray, kernel: str) -> None:
        self.left = self.right = np.ascontiguousarray(x)
        if kernel == "rbf":  # |a|^2 + |b|^2 - 2 a.b as one matrix product
            x = x[:, x.any(0)]  # centring has made constant features zero
            norms = np.einsum("ij,ij->i", x, x)[:, None]
            ones = np.ones((len(x), 1))
            self.left = np.hstack([-2 * x, norms, ones])
            self.right = np.hstack([x, ones, norms])
        self.stored = self.left if kernel == "precomputed" else None

    def store(self, workers: Workers) -> None:
        """Compute the whole matrix into `stored`, unless it is there already."""
        if self.stored is not None:
            return
        n = len(self.left)
        matrix = np.empty((n, n))
        workers.over(n, 256, lambda part: np.matmul(self.left[part], self.right.T, out=matrix[part]))
        self.stored = matrix


class HostGram:
    """The Gram matrix K of n points, in NumPy.

    Blocks and the stored copy are centred in feature space. That changes the residual by a constant, so no solution
    changes, and it saves the digits that float32 would lose.

    Parameters
    ----------
    pairs : Pairs
    kernel : Kernel

    Attributes
    ----------
    n : int
    stored : float32 ndarray of shape (n, n) or None
        The centred matrix, once `store` has been called.
    may_store : bool
        Whether `subtract` may call `store`, once computing rows has cost several times as much as that would.
    """

    def __init__(self, pairs: Pairs, kernel: Kernel) -> None:
        self.pairs = pairs
        self.kernel = kernel
        self.n = len(pairs.left)
        self.stored: np.ndarray | None = None
        self.may_store = False
        self._rows_computed = 0

    @property
    def cheap_rows(self) -> bool:
        """Whether rows are read from memory, rather than computed when they are needed."""
        return self.stored is not None

    @property
    def _stored_distances(self) -> np.ndarray | None:
        """The squared distances of an RBF kernel, if they are stored. Only their lower triangle then needs `exp`."""
        return self.pairs.stored if self.kernel.name == "rbf" else None

    def tile(self, rows: np.ndarray, columns: np.ndarray | slice) -> np.ndarray:
        """The exact, uncentred float64 `K[rows][:, columns]`. A slice must have a start and a stop."""
        kernel = self.kernel
        pairs = self.pairs
        if pairs.stored is not None and isinstance(columns, slice):
            if kernel.name == "rbf":  # straight from the stored distances, without a copy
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
        """s such that `K[i, j] - s[i] - s[j]` is the kernel centred on the mean of the landmarks."""
        landmarks = np.linspace(0, self.n - 1, min(self.n, LANDMARKS)).astype(np.int64)
        means = self.tile(landmarks, slice(0, self.n)).mean(0)
        return means - means[landmarks].mean() / 2

    def centred(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The exact, centred float64 submatrix of shape `(len(rows), len(columns))`."""
        distances = self._stored_distances
        if distances is not None:
            return host_loops.centred_rbf(distances, self.kernel.gamma, self._shift, rows, columns)
        tile = self.tile(rows, columns)
        tile -= self._shift[rows, None]
        tile -= self._shift[columns]
        return tile

    def is_nearly_identity(self) -> bool:
        """Whether the kernel is an RBF so narrow that a usual point has few neighbours."""
        if self.kernel.name != "rbf":
            return False
        lowered = self.tile(np.linspace(0, self.n - 1, min(self.n, PROBED)).astype(np.int64), slice(0, self.n))
        return bool(np.median((lowered + 1).sum(1)) - 1 < FEW_NEIGHBOURS)

    def centred_mean(self, rows: np.ndarray, weights: np.ndarray, workers: Workers) -> np.ndarray:
        """The exact mean of some centred rows, of shape `(n,)`, for weights that sum to 1."""
        return self.product(rows, weights[None], workers)[0] - weights @ self._shift[rows] - self._shift

    def store(self, workers: Workers) -> None:
        """Compute the centred float32 matrix into `stored`, unless it is there already."""
        if self.stored is not None:
            return
        matrix = np.empty((self.n, self.n), np.float32)
        shift = self._shift

        distances = self._stored_distances

        def fill(part: slice) -> None:
            for start in range(part.start, part.stop, 16):
                stop = min(start + 16, part.stop)
                tile = self.tile(np.arange(start, stop), slice(0, self.n))
                host_loops.store_centred(tile, shift[start:stop], shift, matrix[start:stop])

        if distances is None:
            workers.over(self.n, 512, fill)
        else:
            gamma = self.kernel.gamma
            workers.map(lambda band: host_loops.store_rbf(distances, gamma, shift, *band, matrix), _bands(self.n))
        self.stored = matrix

    def block(self, rows: np.ndarray, workers: Workers) -> np.ndarray:
        """The centred float32 matrix of a working set, of shape `(len(rows), len(rows))`."""
        if self.stored is not None:
            return smo.gather(self.stored, rows, rows)
        block = np.empty((len(rows), len(rows)), np.float32)
        shift = self._shift[rows]

        def fill(part: slice) -> None:
            host_loops.store_centred(self.tile(rows[part], rows), shift[part], shift, block[part])

        workers.over(len(rows), 128, fill)
        return block

    def subtract(self, f: np.ndarray, rows: np.ndarray, change: np.ndarray, workers: Workers, exact: bool) -> None:
        """Update the residual, up to a constant: `f -= change @ K[rows]`.

        Parameters
        ----------
        f : ndarray of shape (n,)
            Changed in place.
        rows : int ndarray of shape (changed,)
        change : ndarray of shape (changed,)
            The change in `beta[rows]`. It must sum to zero.
        workers : Workers
        exact : bool
            Whether to use exact float64 kernel rows even if the float32 matrix is stored.
        """
        rows, change = vectors.nonzero(rows, change)
        if not len(rows):
            return
        if self.stored is None and self.may_store:
            self._rows_computed += len(rows)
            if self._rows_computed > PATIENCE * self.n:
                self.store(workers)
        if exact or self.stored is None:
            f -= self.product(rows, change[None], workers)[0]
        else:
            smo.subtract_rows(f, self.stored, rows, change)

    def product(self, rows: np.ndarray, coef: np.ndarray, workers: Workers) -> np.ndarray:
        """The exact `coef @ K[rows]` of shape `(problems, n)`, for `coef` of shape `(problems, len(rows))`."""
        if self.kernel.name == "linear":
            return (coef @ self.pairs.left[rows]) @ self.pairs.right.T
        result = np.zeros((len(coef), self.n))

        def accumulate(part: slice) -> None:
            for start in range(0, len(rows), TILE_ROWS):
                workers.check()
                chunk = slice(start, start + TILE_ROWS)
                result[:, part] += coef[:, chunk] @ self.tile(rows[chunk], part)

        workers.over(self.n, TILE_COLUMNS, accumulate)
        return result

    def whole_product(self, coef: np.ndarray, workers: Workers, distinct: bool) -> np.ndarray:
        """The exact `coef @ K`, for `coef` of shape `(problems, n)`.

        `distinct` allows a sum over one triangle, whose order differs from column to column. Equal points would then
        get values that differ by rounding, and a ranking would take that for a signal.
        """
        support = np.flatnonzero(coef.any(0))
        distances = self._stored_distances
        if distances is None or not distinct or 2 * len(support) < self.n or len(coef) > FEW_PROBLEMS:
            return self.product(support, coef[:, support], workers)
        # Points far from all others must tie as well. So where most entries are near -1, they are summed as zeros.
        gamma = self.kernel.gamma
        offset = float(gamma * distances[0].mean() > 1)
        parts = workers.map(lambda band: host_loops.rbf_product(distances, gamma, offset, coef, *band), _bands(self.n))
        return np.sum(parts, 0) - offset * coef.sum(1, keepdims=True)


def _bands(n: int) -> list[tuple[int, int]]:
    """Ranges of rows that cut the lower triangle of an `(n, n)` matrix into parts of about equal area."""
    count = 1 + n * n // (2 * BAND_ENTRIES)
    edges = [round(n * (k / count) ** 0.5) for k in range(count + 1)]
    return list(pairwise(edges))


class HostMixture:
    """The part of `HostGram`'s interface that `Dual` needs, for examples that are mixtures of points.

    An example's weights sum to 1, so centring the points centres the examples.

    An entry between two large examples is a sum over all their pairs of points. Once such sums have cost as much as
    the large examples' whole rows would, those rows are kept in a table.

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
        sizes = np.bincount(gram.owner, gram.weights != 0)
        self._large = np.flatnonzero(sizes >= MANY_POINTS)
        self._table: _Table | None = None
        self._mixed = gram  # the examples that are mixed whenever they are read: all but those in the table
        is_worth_a_table = 0 < 8 * len(self._large) * len(gram) <= TABLE_BYTES
        self._entries_until_table = sizes[self._large].sum() * base.n if is_worth_a_table else np.inf

    @property
    def cheap_rows(self) -> bool:
        """Whether the matrix of the points is stored."""
        return self.base.cheap_rows

    def centred(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The exact, centred float64 submatrix of shape `(len(rows), len(columns))`."""
        result = np.zeros((len(rows), len(columns)))
        row_points, row_owners, row_weights = self._mixed.members(rows)
        column_points, column_owners, column_weights = self._mixed.members(columns)
        tile_columns = (np.arange(len(column_points)), column_owners, column_weights)
        for start in range(0, len(row_points), 256):
            chunk = slice(start, start + 256)
            tile = self.base.centred(row_points[chunk], column_points)
            tile_rows = (np.arange(len(tile)), row_owners[chunk], row_weights[chunk])
            host_loops.add_mixed(result, tile, *tile_rows, *tile_columns)
        self._entries_until_table -= len(row_points) * len(column_points)
        return self._completed(result, rows, columns)

    def _completed(self, block: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """A block of `_mixed`, with the entries of the table and of `extra`."""
        if self._table is not None:
            self._table.fill(block, rows, columns)
        self.gram.add_extra(block, rows, columns)
        return block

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
        points, owners, weights = self._mixed.members(rows)
        if np.array_equal(np.sort(owners), np.arange(len(rows))):  # each example is one point
            in_order = points[np.argsort(owners)]
            block = smo.gather(self.base.stored, in_order, in_order)
        else:
            block = np.zeros((len(rows), len(rows)), np.float32)
            host_loops.add_mixed(block, self.base.stored, points, owners, weights, points, owners, weights)
            self._entries_until_table -= len(points) ** 2
        return self._completed(block, rows, rows)

    def subtract(self, f: np.ndarray, rows: np.ndarray, change: np.ndarray, workers: Workers, exact: bool) -> None:
        """Update the `(examples,)` residual `f` in place for a `change` in `beta[rows]`, like `HostGram.subtract`."""
        if self.stored is not None and not exact:
            smo.subtract_rows(f, self.stored, *vectors.nonzero(rows, change))
            return
        if self._table is None and self._entries_until_table < 0:
            self._table = _Table(self.base, self.gram, self._large, workers)
            is_large = np.isin(self.gram.owner, self._large)
            self._mixed = replace(self.gram, weights=np.where(is_large, 0.0, self.gram.weights))

        full_change = np.zeros(len(f))
        full_change[rows] = change
        of_points = self._mixed.expand(full_change)
        if self._table is not None:
            of_large = full_change[self._large]
            f -= self._table.product(of_large)
            of_points[_Table.ANCHOR] += of_large.sum()
        self._entries_until_table -= (np.count_nonzero(of_points) - np.count_nonzero(change)) * self.base.n
        negated_product = np.zeros(self.base.n)
        self.base.subtract(negated_product, np.arange(self.base.n), of_points, workers, exact)
        f -= self.gram.contract(-negated_product, full_change)


class _Table:
    """The exact, centred rows of some examples in the matrix of all the examples, without its `extra`."""

    ANCHOR = 0  # the point that makes a change in these examples sum to zero, as `HostGram.subtract` needs

    def __init__(self, base: HostGram, gram: MixedGram, examples: np.ndarray, workers: Workers) -> None:
        def row(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
            return np.bincount(gram.owner, gram.weights * base.centred_mean(points, weights, workers))

        points, owners, weights = gram.members(examples)
        self.rows = np.stack([row(points[owners == own], weights[owners == own]) for own in range(len(examples))])
        self.of_anchor = row(np.array([self.ANCHOR]), np.ones(1))
        self.place = np.full(len(gram), -1)
        self.place[examples] = np.arange(len(examples))

    def fill(self, block: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
        """Write the table's entries into a block of shape `(len(rows), len(columns))`."""
        for part, own, others in ((block, rows, columns), (block.T, columns, rows)):
            places = self.place[own]
            part[places >= 0] = self.rows[np.ix_(places[places >= 0], others)]

    def product(self, change: np.ndarray) -> np.ndarray:
        """The matrix times a change in the table's examples, and the opposite of its sum in the anchor."""
        return change @ self.rows - change.sum() * self.of_anchor
