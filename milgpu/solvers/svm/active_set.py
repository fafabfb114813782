"""An active-set method for the ill-conditioned problems on which SMO takes millions of steps.

It holds the matrix `M = [[0, 1'], [1, K]]` of a working set (index 0 is the bias), swept on the *basic* indices B,
those whose gradient `g = bias - f` is kept at zero (Goodnight, "A tutorial on the SWEEP operator", 1979):

    T[B, B] = -inv(M[B, B])     T[B, N] = inv(M[B, B]) M[B, N]     T[N, N] = the Schur complement

Column j of T is then the whole effect of moving a non-basic `beta[j]`: `beta[B]` falls by `T[B, j]` and `g[N]`
rises by `T[N, j]`. A move ends at the minimum along that line (j becomes basic), at j's bound, or where a basic row
meets a bound (it leaves, and the move goes on). The number of moves does not depend on the condition number.

A sweep is a rank-one update. Sweeps are queued and applied together, as matrix products on T's lower triangle.
"""

from typing import NamedTuple

import numpy as np

from milgpu.runtime.compiling import compiled
from milgpu.solvers.svm import vectors
from milgpu.solvers.svm.host_gram import HostGram, HostMixture

OFFERED = 64  # the most non-basic rows in a working set
ROUND_REDUCTION = 0.015  # a round ends once no row of its working set violates by this fraction of the KKT gap

QUEUE = 48  # sweeps that are applied together
PANEL = 96  # rows of T that one matrix product updates


class ActiveSet:
    """The basis of one problem, kept from round to round.

    A round adds the worst KKT violators to it, and pivots on that working set. Row `rows[i]` of the problem has the
    index `i + 1` in the tableau.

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
        self._tableau = first_basis(gram.centred(free, free), singular)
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
        set_tol = max(0.4 * tol, ROUND_REDUCTION * gap)
        matrix = self._next_buffer(len(self.rows) + 1)
        self._tableau, new_beta, self.usable = run_round(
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


class Tableau(NamedTuple):
    """The swept matrix T over m indices, with the sweeps that have yet to be applied to it.

    Attributes
    ----------
    lower : ndarray of shape (m, m)
        T before the queued sweeps. Only the lower triangle is read.
    diagonal : ndarray of shape (m,)
        The diagonal of T, up to date.
    least : ndarray of shape (m,)
        The smallest pivot on which each index may become basic.
    basic : bool ndarray of shape (m,)
    queue : ndarray of shape (QUEUE, m)
        The vector u of each queued update `T -= u u' / pivot`.
    pivots : ndarray of shape (QUEUE,)
        The pivot of each queued update.
    swept : int ndarray of shape (QUEUE,)
        The index of each queued sweep. Its row and column of `lower` count as zero.
    queued : int ndarray of shape (1,)
        The number of queued sweeps; an array, so that compiled code can change it.
    """

    lower: np.ndarray
    diagonal: np.ndarray
    least: np.ndarray
    basic: np.ndarray
    queue: np.ndarray
    pivots: np.ndarray
    swept: np.ndarray
    queued: np.ndarray


@compiled()
def tableau(lower: np.ndarray, least: np.ndarray, basic: int) -> Tableau:
    """Wrap an `(m, m)` matrix that is swept on its first `basic` indices. `least` has the `(m,)` smallest pivots."""
    m = len(lower)
    return Tableau(
        lower=lower,
        diagonal=np.diag(lower),
        least=least + 1e-300,
        basic=np.arange(m) < basic,
        queue=np.empty((QUEUE, m)),
        pivots=np.empty(QUEUE),
        swept=np.empty(QUEUE, np.int64),
        queued=np.zeros(1, np.int64),
    )


@compiled()
def _column(t: Tableau, k: int) -> np.ndarray:
    """Column k of T, with the queued sweeps applied."""
    m = len(t.basic)
    queued = t.queued[0]
    column = np.zeros(m)
    stale = False  # whether a queued sweep replaces this column of `lower`
    for q in range(queued):
        stale |= t.swept[q] == k
    if not stale:
        for i in range(k):
            column[i] = t.lower[k, i]
        for i in range(k, m):
            column[i] = t.lower[i, k]
        for q in range(queued):
            column[t.swept[q]] = 0
    for q in range(queued):
        u = t.queue[q]
        factor = u[k] / t.pivots[q]
        for i in range(m):
            column[i] -= factor * u[i]
    return column


@compiled()
def _flush(t: Tableau) -> None:
    """Apply the queued sweeps to the lower triangle, as one update of low rank."""
    m = len(t.basic)
    queued = t.queued[0]
    if queued == 0:
        return
    left = np.empty((m, queued))
    right = np.empty((m, queued))
    for i in range(m):
        for q in range(queued):
            entry = t.queue[q, i]
            left[i, q] = entry / t.pivots[q]
            right[i, q] = entry
            t.lower[max(i, t.swept[q]), min(i, t.swept[q])] = 0
    for start in range(0, m, PANEL):
        stop = min(start + PANEL, m)
        update = np.dot(left[start:stop], right[:stop].T)
        for i in range(start, stop):
            row = t.lower[i]
            source = update[i - start]
            for k in range(stop):
                row[k] -= source[k]
    t.queued[0] = 0


@compiled()
def _sweep(t: Tableau, k: int, column: np.ndarray) -> None:
    """Queue the sweep that moves k into the basis or out of it. `column` is column k of T."""
    q = t.queued[0]
    pivot = column[k]
    u = t.queue[q]
    for i in range(len(u)):
        u[i] = column[i]
        t.diagonal[i] -= column[i] * column[i] / pivot
    for earlier in range(q):
        t.queue[earlier, k] = 0
    u[k] = 1 if t.basic[k] else -1
    t.diagonal[k] = -1 / pivot
    t.basic[k] = not t.basic[k]
    t.pivots[q] = pivot
    t.swept[q] = k
    t.queued[0] = q + 1
    if q + 1 == QUEUE:
        _flush(t)


@compiled()
def fill_basis(t: Tableau) -> None:
    """Sweep on the bias and on as many rows as are linearly independent, the largest pivot first."""
    while True:
        k = 0
        largest = 0.0
        for i in range(1, len(t.basic)):
            if not t.basic[i] and t.diagonal[i] > max(largest, 100 * t.least[i]):
                k = i
                largest = t.diagonal[i]
        if k == 0:
            break
        _sweep(t, k, _column(t, k))
        if not t.basic[0]:  # the pivot of the bias is zero until a row is basic
            _sweep(t, 0, _column(t, 0))
    _flush(t)


@compiled()
def copy_symmetric(lower: np.ndarray, kept: np.ndarray, out: np.ndarray) -> None:
    """Fill the top left of `out` with the symmetric submatrix of the triangle `lower` on the sorted indices `kept`."""
    for start in range(0, len(kept), 16):
        stop = min(start + 16, len(kept))
        for a in range(start, stop):
            source = lower[kept[a]]
            target = out[a]
            for b in range(a + 1):
                target[b] = source[np.uint64(kept[b])]
        for b in range(stop):
            for a in range(max(start, b), stop):
                out[b, a] = out[a, b]


@compiled()
def _move(
    t: Tableau, j: int, sign: float, column: np.ndarray, g: np.ndarray, beta: np.ndarray, lo: np.ndarray, hi: np.ndarray
) -> bool:
    """Move the non-basic `beta[j]` in the direction `sign`, to its bound or to the minimum along that line.

    `column` is column j of T. With j = 0 it is the Newton column instead, along which one whole step is taken.
    Returns False if the basis loses its last row or breaks down.
    """
    if j == 0:
        room = 1.0
    elif sign > 0:
        room = hi[j] - beta[j]
    else:
        room = beta[j] - lo[j]
    while True:
        to_minimum = 1e300
        if j > 0 and column[j] > 0:
            to_minimum = max(-sign * g[j], 0.0) / column[j]

        # The ratio test: find the first basic row to meet a bound, if any does.
        length = min(room, to_minimum)
        blocker = 0
        n_basic = 0
        squared_norm = 1.0  # of the direction in which beta moves
        for i in range(1, len(g)):
            if t.basic[i]:
                n_basic += 1
                rate = -sign * column[i]
                squared_norm += rate * rate
                space = hi[i] - beta[i] if rate > 0 else beta[i] - lo[i]
                if abs(rate) * length > space and abs(rate) > 1e-11:
                    length = max(space, 0.0) / abs(rate)
                    blocker = i

        for i in range(1, len(g)):
            change = sign * length * column[i]
            beta[i] -= change if t.basic[i] else 0.0
            g[i] += 0.0 if t.basic[i] else change
        beta[j] += sign * length
        if blocker == 0:
            if j > 0 and room <= to_minimum:
                beta[j] = hi[j] if sign > 0 else lo[j]
            elif j > 0 and column[j] > squared_norm * t.least[j]:  # else the basis would be singular
                g[j] = 0
                _sweep(t, j, column)
            return True

        # The blocking row leaves the basis, and the move goes on along the updated column.
        room -= length
        beta[blocker] = hi[blocker] if sign * column[blocker] < 0 else lo[blocker]
        leaving = _column(t, blocker)
        if n_basic == 1 or leaving[blocker] >= 0:
            return False
        factor = column[blocker] / leaving[blocker]
        for i in range(len(g)):
            column[i] -= factor * leaving[i]
        column[blocker] = -factor
        _sweep(t, blocker, leaving)


@compiled()
def pivot(
    t: Tableau, newton: np.ndarray, g: np.ndarray, beta: np.ndarray, lo: np.ndarray, hi: np.ndarray, tol: float
) -> bool:
    """Solve a working set by the active-set method. Each move takes the row that promises the largest decrease.

    Parameters
    ----------
    t : Tableau
        Over m indices, of which 0 is the bias. It is updated in place.
    newton : ndarray of shape (m,)
        The column that takes the gradients of the basic rows to zero. It is overwritten.
    g : ndarray of shape (m,)
        The gradient, already set to zero on the basic rows. It is updated in place.
    beta : ndarray of shape (m,)
        Improved in place.
    lo, hi : ndarray of shape (m,)
    tol : float
        Stop once no gradient violates the KKT conditions by more.

    Returns
    -------
    bool
        False if the basis lost its last row or broke down.
    """
    if not _move(t, 0, 1.0, newton, g, beta, lo, hi):
        return False
    for _ in range(4 * len(g)):
        j = 0
        best_gain = 0.0
        for i in range(1, len(g)):
            slope = abs(g[i])
            room = hi[i] - beta[i] if g[i] < 0 else beta[i] - lo[i]
            if slope > tol and room > 0:
                curvature = max(t.diagonal[i], t.least[i])
                length = min(room, slope / curvature)
                gain = length * (slope - curvature * length / 2)
                if gain > best_gain:
                    j = i
                    best_gain = gain
        if j == 0:
            break
        sign = 1.0 if g[j] < 0 else -1.0
        if not _move(t, j, sign, _column(t, j), g, beta, lo, hi):
            return False
    _flush(t)
    return True


@compiled()
def first_basis(gram: np.ndarray, singular: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sweep the bias and as many rows as possible, given their centred Gram matrix of shape `(m - 1, m - 1)`.

    A row stays out if its pivot is below `singular` times its own kernel value. Returns the `Tableau`'s `lower`,
    `least` and `basic`.
    """
    m = len(gram) + 1
    matrix = np.ones((m, m))
    matrix[0, 0] = 0
    for i in range(1, m):
        for k in range(1, i + 1):
            matrix[i, k] = gram[i - 1, k - 1]
    t = tableau(matrix, singular * np.abs(np.diag(matrix)), 0)
    fill_basis(t)
    return t.lower, t.least, t.basic


@compiled()
def _with_new_rows(
    old: tuple[np.ndarray, np.ndarray, np.ndarray],
    gram: np.ndarray,
    basis_error: np.ndarray,
    singular: float,
    matrix: np.ndarray,
) -> tuple[Tableau, np.ndarray]:
    """The tableau of the `old` basis and new rows, in `matrix`, and the Newton column that removes `basis_error`."""
    lower, least, basic = old
    kept = np.flatnonzero(basic)
    k = len(kept)
    m = len(matrix)
    border = np.ones((m - k + 1, k))  # M[N, B], and the error as one more row
    for a in range(m - k):
        for b in range(1, k):
            border[a, b] = gram[a, b - 1]
    border[-1] = basis_error

    copy_symmetric(lower, kept, matrix)
    matrix[:k, k:] = 0
    solved = np.dot(border, matrix[:k])  # -border inv(M[B, B]), padded with zeros
    solved = -solved[:, :k]
    explained = np.dot(solved, border.T)
    new_least = np.empty(m)
    new_least[:k] = least[kept]
    for a in range(m - k):
        row = matrix[k + a]
        for b in range(k):
            row[b] = solved[a, b]
        for b in range(m - k):
            row[k + b] = gram[a, k - 1 + b] - explained[a, b]  # the Schur complement
        new_least[k + a] = singular * abs(gram[a, k - 1 + a])
    newton = np.concatenate((solved[-1], -explained[:-1, -1]))
    return tableau(matrix, new_least, k), newton


@compiled()
def run_round(
    old: tuple[np.ndarray, np.ndarray, np.ndarray],
    rows: np.ndarray,
    gram: np.ndarray,
    problem: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    singular: float,
    tol: float,
    matrix: np.ndarray,
) -> tuple[tuple[np.ndarray, np.ndarray, np.ndarray], np.ndarray, bool]:
    """Keep the basic rows of a tableau, replace the others with new rows, and `pivot`.

    Parameters
    ----------
    old : (lower, least, basic)
        Of the last `Tableau`.
    rows : int ndarray of shape (m - 1,)
        Its basic rows, in order, and then the new ones.
    gram : ndarray of shape (new rows, m - 1)
        The centred kernel between the new rows and all of `rows`.
    problem : (f, beta, lo, hi), each of shape (n,)
        They are not changed.
    singular, tol : float
        As for `first_basis` and `pivot`.
    matrix : ndarray of shape (m, m)
        Memory for the new tableau.

    Returns
    -------
    new : (lower, least, basic)
    beta : ndarray of shape (m - 1,)
        The new coefficients of `rows`.
    usable : bool
        What `pivot` returns.
    """
    f, beta, lo, hi = problem
    k = len(rows) - len(gram) + 1  # the basic indices, with the bias
    of_bias = np.zeros(1)
    g = np.concatenate((of_bias, f[rows[: k - 1]].mean() - f[rows]))
    basis_error = g[:k].copy()  # the gradient on the basis, which should be zero
    basis_error[0] = beta.sum()
    g[:k] = 0
    t, newton = _with_new_rows(old, gram, basis_error, singular, matrix)
    set_beta = np.concatenate((of_bias, beta[rows]))
    set_lo = np.concatenate((of_bias, lo[rows]))
    set_hi = np.concatenate((of_bias, hi[rows]))
    usable = pivot(t, newton, g, set_beta, set_lo, set_hi, tol)
    return (t.lower, t.least, t.basic), np.minimum(np.maximum(set_beta, set_lo), set_hi)[1:], usable
