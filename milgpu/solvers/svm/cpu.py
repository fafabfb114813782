"""The CPU back end: spreads a batch over threads, within a memory budget."""

import math
from collections.abc import Callable

import numpy as np
import torch

from milgpu.solvers.kernels import Gram, Points
from milgpu.solvers.svm.batch import Batch, feasible
from milgpu.solvers.svm.descent import Descent
from milgpu.solvers.svm.host_gram import HostGram, Pairs
from milgpu.solvers.workers import Workers, single_threaded_blas

CERTIFICATES = 6


def solve(
    batch: Batch, beta: np.ndarray, tol: float, memory: int, advance: Callable[[int], None]
) -> tuple[np.ndarray, np.ndarray]:
    """Descend from a feasible `beta`. Returns the solution and its exact residual."""
    beta, f = beta.copy(), np.empty_like(beta)
    groups, threads = batch.by_gram(), torch.get_num_threads()
    matrix_bytes = 4 * beta.shape[1] ** 2
    store = matrix_bytes <= memory
    sources = {_source(gram): gram for gram in groups}
    keep_pairs = 2 * matrix_bytes * len(sources) <= memory // 4
    spare = memory - keep_pairs * 2 * matrix_bytes * len(sources)
    at_once = max(1, min(threads, spare // matrix_bytes)) if store else threads

    # Each Gram matrix has a thread that only hands out work; `workers` do all of it.
    with single_threaded_blas(), Workers(threads) as workers, Workers(at_once, workers.stopped) as leaders:
        pairs = {source: Pairs(gram.x.cpu().numpy(), gram.kernel.name == "rbf") for source, gram in sources.items()}
        for shared in pairs.values() if keep_pairs else ():
            shared.store(workers)

        def solve_group(gram: Gram) -> None:
            problems = np.array(groups[gram])
            host = HostGram(pairs[_source(gram)], gram.kernel)
            if store:
                host.store(workers)
            beta[problems], f[problems] = _solve_group(host, batch[problems], beta[problems], tol, workers)
            advance(len(problems))

        leaders.map(solve_group, sorted(groups, key=lambda gram: -_hardness(gram, batch.hi[groups[gram]].max())))
    return beta, f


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
        descents[p] = Descent(gram, batch.y[p], batch.lo[p], batch.hi[p], beta, workers)
        descents[p].run(0.95 * tol)

    pending = list(range(len(start)))
    each(begin, [p for p in pending if p not in donors])
    each(begin, list(donors))
    for attempt in range(1, CERTIFICATES + 1):
        beta = np.stack([descents[p].beta for p in pending])
        support = np.flatnonzero(beta.any(0))
        for p, scores in zip(pending, gram.product(support, beta[:, support], workers), strict=True):
            descents[p].f = batch.y[p] - scores
            descents[p].exact = attempt > 1
        pending = [p for p in pending if not descents[p].gap < tol]
        if not pending or attempt == CERTIFICATES:
            break
        each(lambda p: descents[p].run(0.8 * tol), pending)
    done = [descents[p] for p in range(len(start))]
    return np.stack([descent.beta for descent in done]), np.stack([descent.f for descent in done])
