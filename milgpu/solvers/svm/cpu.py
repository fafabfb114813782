"""The CPU back end: spreads a batch over threads within a memory budget, and solves each problem as a `Dual`."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import brentq

from milgpu.runtime.limits import reuse_freed_memory
from milgpu.runtime.threads import Workers, team
from milgpu.solvers.kernels import Gram, Points
from milgpu.solvers.mixtures import MixedGram
from milgpu.solvers.svm import smo, vectors
from milgpu.solvers.svm.active_set import ActiveSet
from milgpu.solvers.svm.batch import MOST_BASIC, REDUCTION, WIDTH, AnyGram, Batch, feasible, is_feasible
from milgpu.solvers.svm.host_gram import HostGram, HostMixture, Pairs

CERTIFICATES = 6  # how many times a problem's certificate is checked before it is given up
SIMILAR_COST = 1.7  # problems whose total costs are within this factor start from one another
SMALL_PAIRS = 2**25  # bytes; larger `Pairs` are stored only for several Gram matrices
SMALL_MATRIX = 2**29  # bytes; a larger Gram matrix is stored at once only for `MANY_PROBLEMS`, and else when it pays
MANY_PROBLEMS = 3
SMALL_MIXTURE = 2**26  # bytes; a mixture's matrix up to this size is formed, if that many problems share it
MOST_BASES_KEPT = 10  # active-set bases of one Gram matrix that stay in memory until the certificates are checked

PLAIN_ROUNDS = 6  # of SMO in one pass on the stored matrix
WIDE_ROUNDS = 100  # of SMO in one pass on a subproblem
WIDEST = 4096  # the most rows of a subproblem
SINGULAR = 1e-11  # the first pivot threshold of `ActiveSet`; raised tenfold whenever rounding spoils a basis
MOST_SINGULAR = 1e-7  # the highest pivot threshold
ILL_CONDITIONED = 6.0  # SMO steps per moved row, above which the active-set method takes over at once
STALLS = 10  # passes without progress that end a run


def solve(
    batch: Batch,
    beta: np.ndarray,
    tol: float,
    memory: int,
    advance: Callable[[int], None],
    cache: dict[Any, Any] | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Solve a batch on the CPU.

    Parameters
    ----------
    batch : Batch
    beta : ndarray of shape (problems, n)
        A feasible start. It is not changed.
    tol : float
        The KKT gap to get below.
    memory : int
        Bytes for kernel matrices and pairwise distances.
    advance : callable
        Called with the number of problems that have just finished.
    cache : dict or None
        Keeps the `Pairs` and the `HostGram`s for the next call. What this call does not use is dropped from it.

    Returns
    -------
    beta : ndarray of shape (problems, n)
    products : ndarray of shape (problems, points)
        The exact `K expand(beta)`.
    """
    reuse_freed_memory()
    groups = batch.by_base()
    n_points = len(batch.grams[0].base)
    beta = beta.copy()
    products = np.empty((len(beta), n_points))

    gram_of_pairs = {_pairs_key(gram): gram for gram in groups}
    store_pairs, max_matrices = _plan_memory(memory, n_points, len(gram_of_pairs), len(groups))
    kept = {} if cache is None else cache
    for stale in set(kept) - {*groups, *gram_of_pairs}:
        del kept[stale]

    with team() as workers:
        for key, gram in gram_of_pairs.items():
            if key not in kept:
                kept[key] = Pairs(gram.x.cpu().numpy(), gram.kernel.name)
            if store_pairs:
                kept[key].store(workers)

        def solve_group(gram: Gram) -> None:
            problems = np.array(groups[gram])
            host = kept.get(gram) or HostGram(kept[_pairs_key(gram)], gram.kernel)
            host.may_store = max_matrices > 0
            if host.may_store and (4 * n_points**2 <= SMALL_MATRIX or len(problems) >= MANY_PROBLEMS):
                host.store(workers)
            if cache is not None and len(groups) <= max_matrices:
                cache[gram] = host
            beta[problems], products[problems] = _solve_group(host, batch[problems], beta[problems], tol, workers)
            advance(len(problems))

        difficulty = {gram: _difficulty(gram, batch.hi[problems].max()) for gram, problems in groups.items()}
        hardest_first = sorted(groups, key=lambda gram: -difficulty[gram])
        workers.map(solve_group, hardest_first, at_once=max_matrices or None)
    return beta, products


def _pairs_key(gram: Gram) -> tuple[Points, str]:
    """Gram matrices with the same key share their `Pairs`."""
    return gram.points, gram.kernel.name


def _plan_memory(memory: int, n_points: int, n_pairs: int, n_grams: int) -> tuple[bool, int]:
    """Whether to store `n_pairs` float64 matrices of `Pairs`, and how many float32 Gram matrices fit in the rest."""
    pairs_bytes = n_pairs * 8 * n_points**2
    pairs_help = n_grams > n_pairs or pairs_bytes <= SMALL_PAIRS
    store_pairs = pairs_help and pairs_bytes <= memory // 4
    if store_pairs:
        memory -= pairs_bytes
    return store_pairs, memory // (4 * n_points**2)


def _difficulty(gram: Gram, cost: float) -> float:
    """A guess, to start the slowest first: a large C is slow with a kernel that is neither flat nor the identity."""
    if gram.kernel.name != "rbf":
        return cost
    typical_entry = math.exp(-2 * gram.kernel.gamma * gram.points.variance)
    return cost * typical_entry * (1 - typical_entry)


def _warm_start_sources(batch: Batch, start: np.ndarray) -> dict[int, int]:
    """Map a problem to the one whose solution is to be its warm start.

    Of the problems that start from zero with about the same C and signs (the folds of a candidate), the first starts
    the rest.
    """
    total_costs = (batch.hi - batch.lo).sum(1).tolist()
    firsts: list[int] = []
    sources = {}
    for p in np.flatnonzero(~start.any(1)).tolist():
        similar = (first for first in firsts if 1 / SIMILAR_COST < total_costs[p] / total_costs[first] < SIMILAR_COST)
        source = next((first for first in similar if _have_like_signs(batch, p, first)), None)
        if source is None:
            firsts.append(p)
        else:
            sources[p] = source
    return sources


def _have_like_signs(batch: Batch, p: int, q: int) -> bool:
    """Whether the rows whose signs differ between two problems are few, beside those that are positive in both."""
    products = (batch.lo[p] + batch.hi[p]) * (batch.lo[q] + batch.hi[q])
    return bool(4 * np.count_nonzero(products < 0) <= np.count_nonzero((batch.hi[p] > 0) & (products > 0)))


def _solution_of_identity(y: np.ndarray, lo: np.ndarray, hi: np.ndarray) -> np.ndarray:
    """The coefficients if the kernel were the identity: `clip(y - bias)`, with the bias that makes their sum zero."""
    reach = np.abs(y).max()
    bias = brentq(lambda bias: np.clip(y - bias, lo, hi).sum(), -reach, reach)
    return feasible(np.clip(y - bias, lo, hi), lo, hi)


def _host_matrix(base: HostGram, gram: AnyGram, uses: int) -> HostGram | HostMixture:
    """The matrix that some problems read."""
    if not isinstance(gram, MixedGram):
        return base
    mixture = HostMixture(base, gram)
    if base.stored is not None and uses >= MANY_PROBLEMS and 4 * len(gram) ** 2 <= SMALL_MIXTURE:
        mixture.store()
    return mixture


def _solve_group(
    gram: HostGram, batch: Batch, start: np.ndarray, tol: float, workers: Workers
) -> tuple[np.ndarray, np.ndarray]:
    """Solve the problems of one Gram matrix, and go on from the exact residual until each KKT gap is below `tol`.

    Coefficients that have left their constraints are brought back first, so the gap is that of a feasible point.
    """
    duals: dict[int, Dual] = {}
    is_merged = not any(isinstance(own_gram, MixedGram) for own_gram in batch.grams)  # see `duplicates.py`
    is_diagonal = is_merged and gram.stored is not None and gram.is_nearly_identity()
    sources = {} if is_diagonal else _warm_start_sources(batch, start)
    matrices = {own: _host_matrix(gram, own, uses) for own, uses in Counter(batch.grams).items()}

    def for_each(function: Callable[[int], None], problems: list[int]) -> None:
        if gram.stored is None:  # the threads share the kernel rows of one problem instead
            for problem in problems:
                function(problem)
        else:
            workers.map(function, problems)

    def first_run(p: int) -> None:
        if is_diagonal and not start[p].any():
            beta = _solution_of_identity(batch.y[p], batch.lo[p], batch.hi[p])
        elif p in sources:
            source = duals[sources[p]]
            beta = vectors.carried_over(source.beta, source.lo, source.hi, batch.lo[p], batch.hi[p])
        else:
            beta = start[p].copy()
        duals[p] = Dual(matrices[batch.grams[p]], batch.y[p], batch.lo[p], batch.hi[p], beta, workers)
        duals[p].run(0.95 * tol)
        if p >= MOST_BASES_KEPT:
            duals[p].drop_basis()

    pending = list(range(len(start)))
    for_each(first_run, [p for p in pending if p not in sources])
    for_each(first_run, list(sources))

    beta = np.empty_like(start)
    products = np.empty((len(start), gram.n))
    for attempt in range(1, CERTIFICATES + 1):
        beta[pending] = [duals[p].beta for p in pending]
        is_sound = is_feasible(beta, batch.lo, batch.hi)
        for p in np.flatnonzero(~is_sound).tolist():
            beta[p] = duals[p].beta = feasible(beta[p], batch.lo[p], batch.hi[p])
            duals[p].drop_basis()
            is_sound[p] = is_feasible(beta[p], batch.lo[p], batch.hi[p])
        coef = batch[np.array(pending)].expand(beta[pending])
        products[pending] = gram.whole_product(coef, workers, distinct=is_merged)
        for p in pending:
            duals[p].f = batch.y[p] - batch.grams[p].contract(products[p], beta[p])
            duals[p].exact = attempt > 1  # after a second failure, float32 is the likely cause
        pending = [p for p in pending if not (is_sound[p] and duals[p].gap < tol)]
        if not pending or attempt == CERTIFICATES:
            break
        for_each(lambda p: duals[p].run(0.8 * tol), pending)
    return beta, products


class Dual:
    """One SVM dual while it is being solved. Each pass takes the kind of step that suits how it has behaved so far.

    - *Plain SMO*: a few rounds on the stored matrix. Most problems end here.
    - *Wide SMO*, a form of shrinking: the free rows and the worst violators are copied into a matrix small enough for
      the cache, and many rounds run on that subproblem. It is also the step of a problem whose matrix is not stored.
    - *The active-set method*, once SMO converges too slowly.

    The choice rests on counts, never on clocks, so results repeat exactly.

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
        if self._steps_per_row > ILL_CONDITIONED:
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
