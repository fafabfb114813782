"""One problem on the CPU. Each pass takes the kind of step that suits how the problem has behaved so far.

- *Plain*: a few rounds of SMO on the stored matrix. Most problems end here.
- *Wide*: the free rows and the worst violators are copied into a matrix small enough for the cache, and rounds of
  SMO run on that. It is also the step of a problem whose matrix is not stored.
- *Pivoting*, once SMO crawls.

The choice rests on counts, never on clocks, so results repeat exactly.
"""

import numpy as np

from milgpu.solvers.svm import smo
from milgpu.solvers.svm.active_set import ActiveSet
from milgpu.solvers.svm.host_gram import HostGram
from milgpu.solvers.svm.host_mixture import HostMixture
from milgpu.solvers.svm.tuning import LEAST_RANGE, REDUCTION, WIDTH
from milgpu.solvers.workers import Workers

PLAIN_ROUNDS, WIDE_ROUNDS = 6, 100
WIDEST = 4096
MOST_BASIC = 3000  # the basis of pivoting is a dense float64 matrix
SINGULAR, MOST_SINGULAR = 1e-11, 1e-7  # see `ActiveSet`; raised tenfold whenever rounding spoils a basis
STALLS = 10
CRAWL = 6.0  # SMO steps per moved row, above which a problem counts as ill-conditioned


class Descent:
    """Improves `beta` and its residual `f` in place. Between certificates `f` is right only up to a constant."""

    def __init__(
        self,
        gram: HostGram | HostMixture,
        y: np.ndarray,
        lo: np.ndarray,
        hi: np.ndarray,
        beta: np.ndarray,
        workers: Workers,
    ) -> None:
        self.gram, self.workers = gram, workers
        self.y, self.lo, self.hi, self.beta, self.f = y, lo, hi, beta, y.copy()
        self.exact = False  # whether to pass the float32 matrix by
        self._training = np.flatnonzero(lo < hi)
        self._passes_left = 2000 + len(y)
        self._basis: ActiveSet | None = None
        self._singular = SINGULAR
        self._last = np.empty(0, np.int64)
        self._moved, self._effort, self._crawl = 0, 0.0, 0.0
        gram.subtract(self.f, np.arange(len(y)), beta, workers, exact=False)

    @property
    def gap(self) -> float:
        top, bottom = smo.extremes(self.f, self.beta, self.lo, self.hi)
        return top - bottom

    def run(self, tol: float) -> None:
        """Descend until the gap is below `tol`, or until rounding stops all progress."""
        stalls = 0
        while self._passes_left > 0 and stalls < STALLS:
            spread = np.ptp((self.y - self.f)[self._training])
            gap, aim = self.gap, tol * min(max(spread, LEAST_RANGE), 1.0)
            if gap < aim:
                break
            self.workers.check()
            self._passes_left -= 1
            free = np.flatnonzero((self.lo < self.beta) & (self.beta < self.hi))
            if self._basis is None and self._pivoting_pays(len(free)):
                self._basis, self._effort, self._crawl = ActiveSet(self.gram, free, self._singular), 0.0, 0.0
            if self._basis is not None and self._basis.usable:
                advanced = self._pivot(self._basis, gap, aim)
            else:
                self._basis = None
                advanced = self._smo(free, gap, aim)
            stalls += not advanced
        self._balance()

    def drop_basis(self) -> None:
        """Free its memory, at the price of building it again should the certificate fail."""
        self._basis = None

    def _pivoting_pays(self, free: int) -> bool:
        """Switch at once if SMO crawls; else once it has cost as much as pivoting would (in rough nanoseconds)."""
        price = (free + 200) * (0.08 * free**2 + 60 * free + 10_000)
        return 1 < free <= MOST_BASIC and (self._crawl > CRAWL or (self._crawl > 1.5 and self._effort > price))

    def _smo(self, free: np.ndarray, gap: float, aim: float) -> bool:
        f, beta, lo, hi, n, turn = self.f, self.beta, self.lo, self.hi, len(self.f), self._passes_left
        width = len(free) * 4 // 3 + 64
        stored = None if self.exact else self.gram.stored
        wide = not self.gram.cheap_rows or (self._moved > 2 * n and 2 * WIDTH < width < min(0.7 * n, WIDEST))
        if stored is not None and not wide:
            steps, moved = smo.run_rounds(stored, f, beta, lo, hi, aim, PLAIN_ROUNDS, turn)
        else:
            n = min(max(width, (1 if self.gram.cheap_rows else 4) * WIDTH), WIDEST if wide else 2 * WIDTH)
            carried, keep = (free, len(free)) if width <= n else (self._last, n // 4)
            rows = self._last = smo.choose_working_set(f, beta, lo, hi, carried, keep, n, turn)
            block, local, enough = self.gram.block(rows, self.workers), beta[rows], max(0.7 * aim, REDUCTION * gap)
            steps, moved = smo.run_rounds(block, f[rows], local, lo[rows], hi[rows], enough, WIDE_ROUNDS, turn)
            self.gram.subtract(f, rows, local - beta[rows], self.workers, self.exact)
            beta[rows] = local
        self._moved += moved
        self._effort += steps * WIDTH + moved * n / 2
        self._crawl = steps / max(moved, 1)
        return moved > 0

    def _pivot(self, basis: ActiveSet, gap: float, aim: float) -> bool:
        """A round of pivoting, kept only if it lowers the objective: rounding can spoil a basis."""
        rows, local = basis.step(self.f, self.beta, self.lo, self.hi, gap, aim)
        change, after = local - self.beta[rows], self.f.copy()
        if np.isfinite(change).all():
            self.gram.subtract(after, rows, change, self.workers, self.exact or self.gram.kernel.name == "linear")
            midway = (self.f[rows] + after[rows]) / 2
            if change @ (midway - np.median(midway)) > 0 and abs(change.sum()) <= 1e-6 * np.abs(local).sum():
                self.f, self.beta[rows] = after, local
                return True
        self._basis, self._singular = None, min(10 * self._singular, MOST_SINGULAR)
        return not basis.usable

    def _balance(self) -> None:
        """Put what rounding has added to `sum(beta)` on the row with the most room."""
        room = np.minimum(self.hi - self.beta, self.beta - self.lo)
        row, excess = room.argmax(), self.beta.sum()
        if room[row] > abs(excess):
            self.beta[row] -= excess
