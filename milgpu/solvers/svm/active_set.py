"""Rounds of the active-set method: each adds the worst KKT violators to the basis, and pivots on that working set.

`pivoting.py` explains the tableau. Its index 0 is the bias, so row `rows[i]` of the problem has index `i + 1` there.
"""

import numpy as np

from milgpu.solvers.svm import pivoting
from milgpu.solvers.svm.host_gram import HostGram
from milgpu.solvers.svm.host_mixture import HostMixture

OFFERED = 64  # the most non-basic rows in a working set
REDUCTION = 0.015  # a round ends once no row of its working set violates by this fraction of the KKT gap


class ActiveSet:
    """The basis of one problem, kept from round to round.

    Parameters
    ----------
    gram : HostGram or HostMixture
    free : int ndarray of shape (free rows,)
        The rows strictly within their bounds. The first basis is a linearly independent subset of them.
    singular : float
        A row stays out of the basis if its pivot is below this fraction of its own kernel value.

    Attributes
    ----------
    rows : int ndarray of shape (working set,)
    tableau : Tableau
        Of the bias and `rows`.
    usable : bool
        False once the basis has no row left, or has broken down.
    """

    def __init__(self, gram: HostGram | HostMixture, free: np.ndarray, singular: float) -> None:
        self.gram = gram
        self.rows = free
        self.singular = singular
        matrix = np.ones((len(free) + 1, len(free) + 1))
        matrix[0, 0] = 0
        matrix[1:, 1:] = gram.centred(free, free)
        self.tableau = pivoting.tableau(matrix, singular * np.abs(matrix.diagonal()), basic=0)
        pivoting.fill_basis(self.tableau)
        self._buffers = [np.empty(0), np.empty(0)]
        self.usable = bool(self.tableau.basic[0])

    def step(
        self, f: np.ndarray, beta: np.ndarray, lo: np.ndarray, hi: np.ndarray, gap: float, tol: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run one round. The arguments are not changed.

        Parameters
        ----------
        f, beta, lo, hi : ndarray of shape (n,)
            The residual, the coefficients and their bounds.
        gap : float
            The problem's KKT gap now.
        tol : float
            The gap to get below in the end.

        Returns
        -------
        rows : int ndarray of shape (working set,)
        beta : ndarray of shape (working set,)
            The new coefficients of those rows.
        """
        kept = np.flatnonzero(self.tableau.basic)
        basic_rows = self.rows[kept[1:] - 1]
        bias = f[basic_rows].mean()
        g = bias - f
        new_rows = _worst_violators(g, beta, lo, hi, basic_rows)
        basis_error = np.concatenate([[beta.sum()], g[basic_rows]])
        newton = self._rebuild_tableau(kept, basic_rows, new_rows, basis_error)
        g[basic_rows] = 0

        def for_tableau(values: np.ndarray) -> np.ndarray:
            return np.concatenate([[0.0], values[self.rows]])

        set_beta = for_tableau(beta)
        set_lo = for_tableau(lo)
        set_hi = for_tableau(hi)
        set_tol = max(0.4 * tol, REDUCTION * gap)
        self.usable = pivoting.pivot(self.tableau, newton, for_tableau(g), set_beta, set_lo, set_hi, set_tol)
        return self.rows, np.clip(set_beta, set_lo, set_hi)[1:]

    def _rebuild_tableau(
        self, kept: np.ndarray, basic_rows: np.ndarray, new_rows: np.ndarray, basis_error: np.ndarray
    ) -> np.ndarray:
        """Keep the basic indices `kept` of the tableau, and replace its non-basic rows with `new_rows`.

        `basis_error` is the gradient on the basis, which should be zero. Returns the Newton column that removes it.
        """
        k = len(kept)
        self.rows = np.concatenate([basic_rows, new_rows])
        new_by_basic, new_by_new = np.split(self.gram.centred(new_rows, self.rows), [len(basic_rows)], axis=1)
        border = np.ones((len(new_rows) + 1, k))  # M[N, B], and the error as one more row
        border[:-1, 1:] = new_by_basic
        border[-1] = basis_error

        matrix = self._next_buffer(k + len(new_rows))
        pivoting.copy_symmetric(self.tableau.lower, kept, matrix)
        solved = -(border @ matrix[:k, :k])  # border inv(M[B, B])
        matrix[k:, :k] = solved[:-1]
        matrix[k:, k:] = new_by_new - solved[:-1] @ border[:-1].T  # the Schur complement
        min_pivots = np.concatenate([self.tableau.least[kept], self.singular * np.abs(new_by_new.diagonal())])
        self.tableau = pivoting.tableau(matrix, min_pivots, basic=k)
        return np.concatenate([solved[-1], -solved[:-1] @ basis_error])

    def _next_buffer(self, m: int) -> np.ndarray:
        """An `(m, m)` matrix from two buffers used in turn, since fresh pages cost as much as the copy into them."""
        if len(self._buffers[0]) < m * m:
            self._buffers[0] = np.zeros((m + m // 8) ** 2)
        matrix = self._buffers[0][: m * m].reshape(m, m)
        self._buffers.reverse()
        return matrix


def _worst_violators(
    g: np.ndarray, beta: np.ndarray, lo: np.ndarray, hi: np.ndarray, basic_rows: np.ndarray
) -> np.ndarray:
    """The non-basic rows whose gradient `g` most violates the KKT conditions, and some that nearly do."""
    violation = np.maximum(np.where(beta < hi, -g, -np.inf), np.where(beta > lo, g, -np.inf))
    violation[basic_rows] = -np.inf
    n_movable = int((violation > -np.inf).sum())
    n_violators = int((violation > 0).sum())
    count = min(OFFERED, n_movable, 16 + 2 * n_violators)
    return np.argpartition(-violation, count)[:count]
