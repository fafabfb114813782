"""A `MixedGram` as the CPU back end reads it: through the shared matrix of its points."""

from dataclasses import replace

import numpy as np

from milgpu.runtime.threads import Workers
from milgpu.solvers.mixtures import MixedGram
from milgpu.solvers.svm import host_loops, smo, vectors
from milgpu.solvers.svm.host_gram import HostGram

MANY_POINTS = 32  # an example of as many is large
TABLE_BYTES = 2**27  # the most that the rows of the large examples may take


class HostMixture:
    """The part of `HostGram`'s interface that `Descent` needs, for examples that are mixtures of points.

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
