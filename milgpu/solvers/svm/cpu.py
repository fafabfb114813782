"""The CPU back end: spreads a batch over threads, within a memory budget."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from milgpu.solvers.kernels import Gram, Points
from milgpu.solvers.mixtures import MixedGram
from milgpu.solvers.svm.batch import Batch, feasible
from milgpu.solvers.svm.descent import Descent
from milgpu.solvers.svm.host_gram import HostGram, Pairs
from milgpu.solvers.svm.host_mixture import HostMixture
from milgpu.solvers.workers import Workers, single_threaded_blas

CERTIFICATES = 6
MOST_BASES_KEPT = 10  # for one Gram matrix, while its problems wait for their certificate


def solve(
    batch: Batch,
    beta: np.ndarray,
    tol: float,
    memory: int,
    advance: Callable[[int], None],
    cache: dict[Any, Any] | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Descend from a feasible `beta`. Returns the solution, and the exact product of the kernel with it."""
    groups, threads, n = batch.by_base(), torch.get_num_threads(), len(batch.grams[0].base)
    beta, products = beta.copy(), np.empty((len(beta), n))
    matrix_bytes = 4 * n * n
    sources = {_source(gram): gram for gram in groups}
    keep_pairs = 2 * matrix_bytes * len(sources) <= memory // 4
    room = (memory - keep_pairs * 2 * matrix_bytes * len(sources)) // matrix_bytes
    kept = {} if cache is None else cache
    for stale in set(kept) - {*groups, *sources}:
        del kept[stale]

    # Each Gram matrix has a thread that only hands out work; `workers` do all of it.
    with (
        single_threaded_blas(),
        Workers(threads) as workers,
        Workers(min(threads, room or threads), workers.stopped) as leaders,
    ):
        for source, gram in sources.items():
            if source not in kept:
                kept[source] = Pairs(gram.x.cpu().numpy(), gram.kernel.name)
            if keep_pairs:
                kept[source].store(workers)

        def solve_group(gram: Gram) -> None:
            problems = np.array(groups[gram])
            host = kept.get(gram) or HostGram(kept[_source(gram)], gram.kernel)
            if room:
                host.store(workers)
            if cache is not None and len(groups) <= room:
                cache[gram] = host
            beta[problems], products[problems] = _solve_group(host, batch[problems], beta[problems], tol, workers)
            advance(len(problems))

        leaders.map(solve_group, sorted(groups, key=lambda gram: -_hardness(gram, batch.hi[groups[gram]].max())))
    return beta, products


def _source(gram: Gram) -> tuple[Points, str]:
    return gram.points, gram.kernel.name


def _hardness(gram: Gram, cost: float) -> float:
    """A guess, to start the slowest first: C is large beside a kernel that is neither flat nor the identity."""
    if gram.kernel.name != "rbf":
        return cost
    typical = math.exp(-2 * gram.kernel.gamma * gram.points.variance)
    return cost * typical * (1 - typical)


def _solve_group(
    gram: HostGram, batch: Batch, start: np.ndarray, tol: float, workers: Workers
) -> tuple[np.ndarray, np.ndarray]:
    """Solve the problems of one Gram matrix, and go on from the exact residual until each passes its certificate."""
    descents: dict[int, Descent] = {}

    def each(function: Callable[[int], None], problems: list[int]) -> None:
        if gram.stored is None:  # the threads share the kernel rows of one problem instead
            for problem in problems:
                function(problem)
        else:
            workers.map(function, problems)

    # Of the cold problems whose C is alike (the folds of a candidate), one is solved first and starts the others.
    first: dict[int, int] = {}
    donors = {}
    for p in np.flatnonzero(~start.any(1)).tolist():
        if (donor := first.setdefault(round(math.log2((batch.hi[p] - batch.lo[p]).max())), p)) != p:
            donors[p] = donor

    def begin(p: int) -> None:
        beta = feasible(descents[donors[p]].beta, batch.lo[p], batch.hi[p]) if p in donors else start[p].copy()
        view = HostMixture(gram, mixed) if isinstance(mixed := batch.grams[p], MixedGram) else gram
        descents[p] = Descent(view, batch.y[p], batch.lo[p], batch.hi[p], beta, workers)
        descents[p].run(0.95 * tol)
        if p >= MOST_BASES_KEPT:
            descents[p].drop_basis()

    pending = list(range(len(start)))
    each(begin, [p for p in pending if p not in donors])
    each(begin, list(donors))
    beta, products = np.empty_like(start), np.empty((len(start), gram.n))
    for attempt in range(1, CERTIFICATES + 1):
        beta[pending] = [descents[p].beta for p in pending]
        coef = batch[np.array(pending)].expand(beta[pending])
        support = np.flatnonzero(coef.any(0))
        products[pending] = gram.product(support, coef[:, support], workers)
        for p in pending:
            descents[p].f = batch.y[p] - batch.grams[p].contract(products[p], beta[p])
            descents[p].exact = attempt > 1
        pending = [p for p in pending if not descents[p].gap < tol]
        if not pending or attempt == CERTIFICATES:
            break
        each(lambda p: descents[p].run(0.8 * tol), pending)
    return beta, products
