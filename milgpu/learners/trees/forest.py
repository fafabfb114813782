"""Decision trees as plain arrays, which a model file can hold and any version of scikit-learn has no part in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from milgpu.core.departures import Departures
from milgpu.core.registry import storable
from milgpu.core.sparse import SparseMatrix

LEAF = -1
SMALL_TREE = 64  # nodes
FEWEST_SWEPT = 16  # rows


@storable("Forest")
@dataclass(frozen=True, eq=False)
class Forest:
    """The sum, over some binary trees, of the value of the leaf that a row reaches.

    The fields are part of the model file format. A node's children come after it, and before the next root.

    Attributes
    ----------
    roots : int32 ndarray of shape (trees,)
    left, right : int32 ndarray of shape (nodes,)
        A node's children. A row goes left if its `feature` is at most the node's `value`.
    feature : int32 ndarray of shape (nodes,)
        -1 for a leaf.
    value : ndarray of shape (nodes,)
        An inner node's threshold, and a leaf's output.
    single : bool
        Whether rows are rounded to float32 first, as most of scikit-learn's trees do.
    gap_goes_left : bool ndarray of shape (nodes,), or None
        Whether a row whose `feature` is NaN goes left. With None it never does.
    """

    roots: np.ndarray
    left: np.ndarray
    right: np.ndarray
    feature: np.ndarray
    value: np.ndarray
    single: bool = True
    gap_goes_left: np.ndarray | None = None

    def __post_init__(self) -> None:
        # The compiled loop checks no index, and these may come from a file.
        n_nodes = len(self.value)
        inner = np.flatnonzero(self.feature != LEAF)
        is_sound = (
            self.left.shape == self.right.shape == self.feature.shape == self.value.shape == (n_nodes,)
            and (self.gap_goes_left is None or self.gap_goes_left.shape == (n_nodes,))
            and ((self.roots >= 0) & (self.roots < n_nodes)).all()
            and (self.feature >= LEAF).all()
            and all(((side[inner] > inner) & (side[inner] < n_nodes)).all() for side in (self.left, self.right))
        )
        if not is_sound:
            raise ValueError("its trees point to nodes that they do not have")

    @classmethod
    def of_tree(
        cls, left: np.ndarray, right: np.ndarray, feature: np.ndarray, value: np.ndarray, single: bool = True
    ) -> Self:
        """The forest of one tree, whose root is its first node. The arguments are as the attributes."""
        indices = [np.asarray(values, np.int32) for values in ([0], left, right, feature)]
        return cls(indices[0], indices[1], indices[2], indices[3], np.asarray(value, np.float64), single)

    @classmethod
    def joined(cls, forests: Sequence["Forest"], weights: Sequence[float] | np.ndarray | float) -> Self:
        """The forest that gives the weighted sum of what some forests give."""
        sizes = [len(forest.value) for forest in forests]
        firsts = np.cumsum([0, *sizes[:-1]], dtype=np.int32)
        shift = np.repeat(firsts, sizes)
        feature = np.concatenate([forest.feature for forest in forests])
        factor = np.where(feature == LEAF, np.repeat(np.broadcast_to(weights, len(forests)), sizes), 1.0)
        has_gaps = any(forest.gap_goes_left is not None for forest in forests)
        return cls(
            roots=np.concatenate([forest.roots + first for forest, first in zip(forests, firsts, strict=True)]),
            left=np.concatenate([forest.left for forest in forests]) + shift,
            right=np.concatenate([forest.right for forest in forests]) + shift,
            feature=feature,
            value=np.concatenate([forest.value for forest in forests]) * factor,
            single=forests[0].single,
            gap_goes_left=np.concatenate([forest._gaps() for forest in forests]) if has_gaps else None,
        )

    def __call__(self, x: np.ndarray | SparseMatrix) -> np.ndarray:
        """The sums, of shape (rows,), for rows of shape (rows, features)."""
        from milgpu.solvers.trees import sum_leaves, sum_sparse_leaves, sweep_leaves  # loads numba

        if self.feature.max() >= x.shape[1]:
            raise ValueError(f"the trees split on feature {self.feature.max()}, but the rows have {x.shape[1]}")
        dtype = np.float32 if self.single else np.float64
        nodes = (self.roots, self.left, self.right, self.feature, self.value)
        if isinstance(x, SparseMatrix):
            return sum_sparse_leaves(x.csr.data.astype(dtype), x.csr.indices, x.csr.indptr, x.shape[1], *nodes)
        are_small = x.shape[1] < len(self.value) <= SMALL_TREE * len(self.roots)
        walk = sweep_leaves if are_small and self.single and len(x) >= FEWEST_SWEPT else sum_leaves
        return walk(np.ascontiguousarray(x, dtype), *nodes, self._gaps())

    def shares(self, rows: Departures) -> np.ndarray:
        """Each player's Shapley value in each row's sum, against the typical row. The shape is (rows, players)."""
        from milgpu.solvers.tree_shares import add_tree_shares  # loads numba

        dtype = np.float32 if self.single else np.float64
        column_of_feature = np.full(len(rows.typical), -1)
        column_of_feature[rows.features] = np.arange(len(rows.features))
        typical_goes_left = rows.typical.astype(dtype)[self.feature] <= self.value
        nodes = (self.roots, self.left, self.right, self.feature == LEAF, self.value, self._gaps())
        shares = np.zeros((len(rows.x), len(rows.players)))
        x = np.ascontiguousarray(rows.x, dtype)
        add_tree_shares(shares, x, rows.player_of_column, column_of_feature[self.feature], typical_goes_left, *nodes)
        return shares

    def _gaps(self) -> np.ndarray:
        return np.zeros(len(self.value), bool) if self.gap_goes_left is None else self.gap_goes_left
