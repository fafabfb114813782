"""One problem on the CPU. Each pass takes the kind of step that suits how the problem has behaved so far.

- *Plain SMO*: a few rounds on the stored matrix. Most problems end here.
- *Wide SMO*, a form of shrinking: the free rows and the worst violators are copied into a matrix small enough for the
  cache, and many rounds run on that subproblem. It is also the step of a problem whose matrix is not stored.
- *The active-set method*, once SMO converges too slowly.

The choice rests on counts, never on clocks, so results repeat exactly.
"""

import numpy as np

from milgpu.runtime.threads import Workers
from milgpu.solvers.svm import smo, vectors
from milgpu.solvers.svm.active_set import ActiveSet
from milgpu.solvers.svm.host_gram import HostGram
from milgpu.solvers.svm.host_mixture import HostMixture
from milgpu.solvers.svm.tuning import CRAWL, MOST_BASIC, REDUCTION, WIDTH

PLAIN_ROUNDS = 6  # of SMO in one pass on the stored matrix
WIDE_ROUNDS = 100  # of SMO in one pass on a subproblem
WIDEST = 4096  # the most rows of a subproblem
SINGULAR = 1e-11  # the first pivot threshold of `ActiveSet`; raised tenfold whenever rounding spoils a basis
MOST_SINGULAR = 1e-7  # the highest pivot threshold
STALLS = 10  # passes without progress that end a run


class Descent:
    """The state of one SVM dual while it is being solved.

    Parameters
    ----------
    gram : HostGram or HostMixture
    y, lo, hi : ndarray of shape (n,)
        The signs, and the bounds of `beta`.
    beta : ndarray of shape (n,)
        A feasible start. It is improved in place.
    workers : Workers

    Attributes
    ----------
    beta : ndarray of shape (n,)
    f : ndarray of shape (n,)
        The residual `y - K beta`. Updates keep it right only up to a constant, which no step depends on.
    exact : bool
        Whether to update `f` with exact float64 kernel rows instead of the float32 matrix.
    """

    def __init__(
        self,
        gram: HostGram | HostMixture,
        y: np.ndarray,
        lo: np.ndarray,
        hi: np.ndarray,
        beta: np.ndarray,
        workers: Workers,
    ) -> None:
        self.gram = gram
        self.workers = workers
        self.y = y
        self.lo = lo
        self.hi = hi
        self.beta = beta
        self.f = y.copy()
        self.exact = False
        self._passes_left = 2000 + len(y)
        self._basis: ActiveSet | None = None
        self._singular = SINGULAR
        self._last_subproblem = np.empty(0, np.int64)
        self._rows_moved = 0  # by all rounds of SMO so far
        self._smo_cost = 0.0  # in rough nanoseconds, since the last basis was built
        self._steps_per_row = 0.0  # SMO steps per moved row, in the last pass
        gram.subtract(self.f, np.arange(len(y)), beta, workers, exact=False)

    @property
    def gap(self) -> float:
        """The KKT gap according to `f`."""
        return vectors.status(self.y, self.f, self.beta, self.lo, self.hi, 0.0)[0]

    def run(self, tol: float) -> None:
        """Improve `beta` until the KKT gap is below `tol`, or until rounding stops all progress."""
        stalls = 0
        while self._passes_left > 0 and stalls < STALLS:
            gap, target, free = vectors.status(self.y, self.f, self.beta, self.lo, self.hi, tol)
            if gap < target:
                break
            self.workers.check()
            self._passes_left -= 1
            if self._basis is None and self._active_set_pays(len(free)):
                self._basis = ActiveSet(self.gram, free, self._singular)
                self._smo_cost = 0.0
                self._steps_per_row = 0.0
            if self._basis is not None and self._basis.usable:
                progressed = self._active_set_round(self._basis, gap, target)
            else:
                self._basis = None
                progressed = self._smo(free, gap, target)
            if not progressed:
                stalls += 1
        vectors.restore_zero_sum(self.beta, self.lo, self.hi)

    def drop_basis(self) -> None:
        """Free the memory of the active-set basis, at the price of building it again if another run needs it."""
        self._basis = None

    def _active_set_pays(self, n_free: int) -> bool:
        """Switch at once if SMO is very slow; if it is only slow, once it has cost as much as the switch would."""
        if not 1 < n_free <= MOST_BASIC:
            return False
        if self._steps_per_row > CRAWL:
            return True
        active_set_cost = (n_free + 200) * (0.08 * n_free**2 + 60 * n_free + 10_000)
        return self._steps_per_row > 1.5 and self._smo_cost > active_set_cost

    def _smo(self, free: np.ndarray, gap: float, target: float) -> bool:
        """A pass of SMO. Returns whether any row moved."""
        n = len(self.f)
        wanted = len(free) * 4 // 3 + 64  # rows of a subproblem that holds the free rows and some violators
        shrinking_pays = self._rows_moved > 2 * n and 2 * WIDTH < wanted < min(0.7 * n, WIDEST)
        wide = shrinking_pays or not self.gram.cheap_rows
        stored = None if self.exact else self.gram.stored
        if stored is not None and not wide:
            size = n
            turn = self._passes_left
            steps, moved = smo.run_rounds(stored, self.f, self.beta, self.lo, self.hi, target, PLAIN_ROUNDS, turn)
        else:
            smallest = WIDTH if self.gram.cheap_rows else 4 * WIDTH
            largest = WIDEST if wide else 2 * WIDTH
            size = min(max(wanted, smallest), largest)
            if wanted <= size:
                rows = self._choose_subproblem(size, free, keep=len(free))
            else:
                rows = self._choose_subproblem(size, self._last_subproblem, keep=size // 4)
            steps, moved = self._solve_subproblem(rows, tol=max(0.7 * target, REDUCTION * gap))
        self._rows_moved += moved
        self._smo_cost += steps * WIDTH + moved * size / 2
        self._steps_per_row = steps / max(moved, 1)
        return moved > 0

    def _choose_subproblem(self, size: int, carried: np.ndarray, keep: int) -> np.ndarray:
        """Up to `size` rows: `keep` free rows out of `carried`, and then the worst violators."""
        rows = smo.choose_working_set(self.f, self.beta, self.lo, self.hi, carried, keep, size, self._passes_left)
        self._last_subproblem = rows
        return rows

    def _solve_subproblem(self, rows: np.ndarray, tol: float) -> tuple[int, int]:
        """Run SMO on `rows` alone, and update all of `f`. Returns the number of steps, and of rows that moved."""
        block = self.gram.block(rows, self.workers)
        new_beta = self.beta[rows]
        steps, moved = smo.run_rounds(
            block, self.f[rows], new_beta, self.lo[rows], self.hi[rows], tol, WIDE_ROUNDS, self._passes_left
        )
        self.gram.subtract(self.f, rows, new_beta - self.beta[rows], self.workers, self.exact)
        self.beta[rows] = new_beta
        return steps, moved

    def _active_set_round(self, basis: ActiveSet, gap: float, target: float) -> bool:
        """A round of pivoting, kept only if it lowers the objective: rounding can spoil a basis.

        Returns False for a stall, which is a rejected round whose basis had seemed sound.
        """
        rows, new_beta = basis.step(self.f, self.beta, self.lo, self.hi, gap, target)
        change = new_beta - self.beta[rows]
        new_f = self.f.copy()
        if np.isfinite(change).all():
            exact = self.exact or self.gram.kernel.name == "linear"
            self.gram.subtract(new_f, rows, change, self.workers, exact)
            if vectors.descends(self.f, new_f, rows, change, new_beta):
                self.f = new_f
                self.beta[rows] = new_beta
                return True
        self._basis = None
        self._singular = min(10 * self._singular, MOST_SINGULAR)
        return not basis.usable
