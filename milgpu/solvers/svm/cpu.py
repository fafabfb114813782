"""The CPU back end: spreads a batch over threads, within a memory budget."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from milgpu.runtime.threads import Workers, team
from milgpu.solvers.kernels import Gram, Points
from milgpu.solvers.mixtures import MixedGram
from milgpu.solvers.svm import vectors
from milgpu.solvers.svm.batch import AnyGram, Batch, feasible, is_feasible
from milgpu.solvers.svm.descent import Descent
from milgpu.solvers.svm.host_gram import HostGram, Pairs
from milgpu.solvers.svm.host_mixture import HostMixture

CERTIFICATES = 6  # how many times a problem's certificate is checked before it is given up
SIMILAR_COST = 1.7  # problems whose total costs are within this factor start from one another
SMALL_PAIRS = 2**25  # bytes; larger `Pairs` are stored only for several Gram matrices
SMALL_MATRIX = 2**29  # bytes; a larger Gram matrix is stored at once only for `MANY_PROBLEMS`, and else when it pays
MANY_PROBLEMS = 3
SMALL_MIXTURE = 2**26  # bytes; a mixture's matrix up to this size is formed, if that many problems share it
MOST_BASES_KEPT = 10  # active-set bases of one Gram matrix that stay in memory until that check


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


def _host_matrix(base: HostGram, gram: AnyGram, uses: int) -> HostGram | HostMixture:
    """The matrix that some problems' descents read."""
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
    descents: dict[int, Descent] = {}
    sources = _warm_start_sources(batch, start)
    matrices = {own: _host_matrix(gram, own, uses) for own, uses in Counter(batch.grams).items()}

    def for_each(function: Callable[[int], None], problems: list[int]) -> None:
        if gram.stored is None:  # the threads share the kernel rows of one problem instead
            for problem in problems:
                function(problem)
        else:
            workers.map(function, problems)

    def first_run(p: int) -> None:
        if p in sources:
            source = descents[sources[p]]
            beta = vectors.carried_over(source.beta, source.lo, source.hi, batch.lo[p], batch.hi[p])
        else:
            beta = start[p].copy()
        descents[p] = Descent(matrices[batch.grams[p]], batch.y[p], batch.lo[p], batch.hi[p], beta, workers)
        descents[p].run(0.95 * tol)
        if p >= MOST_BASES_KEPT:
            descents[p].drop_basis()

    pending = list(range(len(start)))
    for_each(first_run, [p for p in pending if p not in sources])
    for_each(first_run, list(sources))

    is_merged = not any(isinstance(own_gram, MixedGram) for own_gram in batch.grams)  # see `merging.py`
    beta = np.empty_like(start)
    products = np.empty((len(start), gram.n))
    for attempt in range(1, CERTIFICATES + 1):
        beta[pending] = [descents[p].beta for p in pending]
        is_sound = is_feasible(beta, batch.lo, batch.hi)
        for p in np.flatnonzero(~is_sound).tolist():
            beta[p] = descents[p].beta = feasible(beta[p], batch.lo[p], batch.hi[p])
            descents[p].drop_basis()
            is_sound[p] = is_feasible(beta[p], batch.lo[p], batch.hi[p])
        coef = batch[np.array(pending)].expand(beta[pending])
        products[pending] = gram.whole_product(coef, workers, distinct=is_merged)
        for p in pending:
            descents[p].f = batch.y[p] - batch.grams[p].contract(products[p], beta[p])
            descents[p].exact = attempt > 1  # after a second failure, float32 is the likely cause
        pending = [p for p in pending if not (is_sound[p] and descents[p].gap < tol)]
        if not pending or attempt == CERTIFICATES:
            break
        for_each(lambda p: descents[p].run(0.8 * tol), pending)
    return beta, products
