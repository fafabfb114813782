"""Rounds of pivoting: keeps the swept basis of `pivoting.py`, and offers it the worst violators of each round."""

import numpy as np

from milgpu.solvers.svm import pivoting
from milgpu.solvers.svm.host_gram import HostGram
from milgpu.solvers.svm.host_mixture import HostMixture

OFFERED = 64
REDUCTION = 0.015  # a round ends once no row of its set violates by this share of the gap


class ActiveSet:
    """The basis of one problem, started from its free rows.

    A row stays out of it if its pivot is below the share `singular` of its own kernel value.
    """

    def __init__(self, gram: HostGram | HostMixture, free: np.ndarray, singular: float) -> None:
        self.gram, self.rows, self.singular = gram, free, singular
        matrix = np.ones((len(free) + 1, len(free) + 1))
        matrix[0, 0] = 0
        matrix[1:, 1:] = gram.centred(free, free)
        self.tableau = pivoting.tableau(matrix, singular * np.abs(matrix.diagonal()), basic=0)
        pivoting.fill_basis(self.tableau)
        self._buffers = [np.empty(0), np.empty(0)]  # used in turn: fresh pages cost as much as the copy into them
        self.usable = bool(self.tableau.basic[0])

    def step(
        self, f: np.ndarray, beta: np.ndarray, lo: np.ndarray, hi: np.ndarray, gap: float, tol: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run a round. Returns the rows of its set and their new coefficients."""
        kept = np.flatnonzero(self.tableau.basic)
        basic = self.rows[kept[1:] - 1]
        g = f[basic].mean() - f
        violation = np.maximum(np.where(beta < hi, -g, -np.inf), np.where(beta > lo, g, -np.inf))
        violation[basic] = -np.inf
        count = min(OFFERED, int((violation > -np.inf).sum()), 16 + 2 * int((violation > 0).sum()))
        new = np.argpartition(-violation, count)[:count]
        newton = self._admit(kept, basic, new, np.concatenate([[beta.sum()], g[basic]]))
        g[basic] = 0
        local_g, local, low, high = (np.concatenate([[0.0], values[self.rows]]) for values in (g, beta, lo, hi))
        self.usable = pivoting.pivot(self.tableau, newton, local_g, local, low, high, max(0.4 * tol, REDUCTION * gap))
        return self.rows, np.clip(local, low, high)[1:]

    def _admit(self, kept: np.ndarray, basic: np.ndarray, new: np.ndarray, error: np.ndarray) -> np.ndarray:
        """Replace the non-basic rows with `new`. Returns the column that removes `error`, the basis's gradient."""
        k, self.rows = len(kept), np.concatenate([basic, new])
        across, among = np.split(self.gram.centred(new, self.rows), [len(basic)], axis=1)
        border = np.ones((len(new) + 1, k))  # M[N, B], and the error as one more row
        border[:-1, 1:], border[-1] = across, error
        m = k + len(new)
        if len(self._buffers[0]) < m * m:
            self._buffers[0] = np.zeros((m + m // 8) ** 2)
        matrix = self._buffers[0][: m * m].reshape(m, m)
        self._buffers.reverse()
        pivoting.copy_symmetric(self.tableau.lower, kept, matrix)
        solved = -(border @ matrix[:k, :k])
        matrix[k:, :k] = solved[:-1]
        matrix[k:, k:] = among - solved[:-1] @ border[:-1].T
        least = np.concatenate([self.tableau.least[kept], self.singular * np.abs(among.diagonal())])
        self.tableau = pivoting.tableau(matrix, least, basic=k)
        return np.concatenate([solved[-1], -solved[:-1] @ error])
