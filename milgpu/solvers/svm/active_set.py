"""Rounds of the active-set method: each adds the worst KKT violators to the basis, and pivots on that working set.

`pivoting.py` explains the tableau. Its index 0 is the bias, so row `rows[i]` of the problem has index `i + 1` there.
"""

import numpy as np

from milgpu.solvers.svm import pivoting, vectors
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
    usable : bool
        False once the basis has no row left, or has broken down.
    """

    def __init__(self, gram: HostGram | HostMixture, free: np.ndarray, singular: float) -> None:
        self.gram = gram
        self.rows = free
        self.singular = singular
        self._tableau = pivoting.first_basis(gram.centred(free, free), singular)
        self._buffers = [np.empty(0), np.empty(0)]
        self.usable = bool(self._basic[0])

    @property
    def _basic(self) -> np.ndarray:
        """Whether the bias, and then each of `rows`, is in the basis."""
        return self._tableau[2]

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
        basic_rows = self.rows[self._basic[1:]]
        new_rows = vectors.worst_violators(f, beta, lo, hi, basic_rows, OFFERED)
        self.rows = np.concatenate([basic_rows, new_rows])
        gram = self.gram.centred(new_rows, self.rows)
        set_tol = max(0.4 * tol, REDUCTION * gap)
        matrix = self._next_buffer(len(self.rows) + 1)
        self._tableau, new_beta, self.usable = pivoting.run_round(
            self._tableau, self.rows, gram, (f, beta, lo, hi), self.singular, set_tol, matrix
        )
        return self.rows, new_beta

    def _next_buffer(self, m: int) -> np.ndarray:
        """An `(m, m)` matrix from two buffers used in turn, since fresh pages cost as much as the copy into them."""
        if len(self._buffers[0]) < m * m:
            self._buffers[0] = np.zeros((m + m // 8) ** 2)
        matrix = self._buffers[0][: m * m].reshape(m, m)
        self._buffers.reverse()
        return matrix
