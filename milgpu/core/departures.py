"""How some instances depart from a typical one, which is what a reason explains."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from milgpu.core.sparse import SparseMatrix

DENSE_VALUES = 2**20  # in a block
SPARSE_ROWS = 64  # in a block, whose columns are all the words of its rows


class Departures(NamedTuple):
    """Some rows, in those features alone in which any of them differs from the typical row.

    A *player* is a column of the user's table. It gets one share for all its features, such as a text's levels.

    Attributes
    ----------
    x : ndarray of shape (rows, columns)
    features : ndarray of shape (columns,)
        The feature in each column of `x`.
    typical : ndarray of shape (features,)
    players : ndarray of shape (players here,)
    player_of_column : ndarray of shape (columns,)
        Indices into `players`.
    """

    x: np.ndarray
    features: np.ndarray
    typical: np.ndarray
    players: np.ndarray
    player_of_column: np.ndarray

    @property
    def differences(self) -> np.ndarray:
        """ndarray of shape (rows, columns): the rows less the typical one."""
        return self.x - self.typical[self.features]

    def by_player(self, values: np.ndarray) -> np.ndarray:
        """The sums of some values over each player's columns: from shape (rows, columns) to (rows, players here)."""
        order = np.argsort(self.player_of_column, kind="stable")
        firsts = np.searchsorted(self.player_of_column[order], np.arange(len(self.players)))
        return np.add.reduceat(values[:, order], firsts, axis=1)


def departures(
    x: np.ndarray | SparseMatrix, typical: np.ndarray, player_of_feature: np.ndarray, most_rows: int | None = None
) -> Iterator[tuple[slice, Departures]]:
    """The rows of a matrix, a block at a time, and where each block lies."""
    n_rows = SPARSE_ROWS if isinstance(x, SparseMatrix) else max(1, DENSE_VALUES // x.shape[1])
    n_rows = min(n_rows, most_rows or n_rows)
    for start in range(0, len(x), n_rows):
        rows = slice(start, start + n_rows)
        if isinstance(x, SparseMatrix):
            block = x.csr[rows]
            features = np.union1d(block.indices, np.append(0, np.flatnonzero(typical)))  # so that there is one
            values = block[:, features].toarray()
        else:
            features = np.arange(x.shape[1])
            values = x[rows]
        yield rows, Departures(values, features, typical, *np.unique(player_of_feature[features], return_inverse=True))
