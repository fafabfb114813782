"""Which way a request's problems run on the device, and how many at a time fit its memory."""

from collections.abc import Hashable, Iterator

import numpy as np

from milgpu.solvers.kernels import Gram
from milgpu.solvers.svm import interior_point
from milgpu.solvers.svm.fused import rounds
from milgpu.solvers.svm.fused.matrices import own_bytes
from milgpu.solvers.svm.fused.requests import Part, Request, select
from milgpu.solvers.svm.fused.state import State
from milgpu.solvers.svm.tuning import WIDTH

FEW_ROWS = 2048  # up to here, even a single problem stores its matrix
ROWS_PER_PROBLEM = 512  # above, storing needs a problem for every so many rows, since each is only one program


def plan(request: Request) -> tuple[list[Part], list[Part]]:
    """The parts that run on stored matrices, and those that run from the points; each within the request's memory.

    Mixtures and precomputed kernels cannot run from the points. If they do not fit either, both lists are empty.
    """
    stored = list(_stored_parts(request))
    can_stream = all(isinstance(gram, Gram) and gram.kernel.name != "precomputed" for gram in request.batch.grams)
    if stored:
        is_cached = any(gram in request.matrices for gram in request.batch.by_base())
        keeps_card_busy = len(stored[0]) * ROWS_PER_PROBLEM >= request.n_rows
        if is_cached or keeps_card_busy or request.n_rows <= FEW_ROWS or not can_stream:
            return stored, []
    return [], list(_streamed_parts(request)) if can_stream else []


def _stored_parts(request: Request) -> Iterator[Part]:
    """The problems of one matrix stay together where they can. There are no parts if one problem is too large."""
    matrix_bytes = 4 * request.n_points**2
    problem_bytes = State.bytes_per_problem(request.n_rows, WIDTH) + max(map(own_bytes, request.batch.grams))
    if matrix_bytes + problem_bytes > request.memory:
        return
    at_once = (request.memory - matrix_bytes) // problem_bytes
    waiting: list[int] = []
    used = 0
    for problems in request.batch.by_base().values():
        for start in range(0, len(problems), at_once):
            some = problems[start : start + at_once]
            needed = matrix_bytes + len(some) * problem_bytes
            if used + needed > request.memory:
                yield Part(request, np.array(waiting))
                waiting = []
                used = 0
            waiting += some
            used += needed
    yield Part(request, np.array(waiting))


def _streamed_parts(request: Request) -> Iterator[Part]:
    """The problems of a part share their points and their kind of kernel."""
    alike: dict[Hashable, list[int]] = {}
    for problem, gram in enumerate(request.batch.grams):
        base = gram.base
        alike.setdefault((base.points, base.kernel.name, base.kernel.degree), []).append(problem)
    at_once = max(1, request.memory // State.bytes_per_problem(request.n_rows, rounds.WIDE))
    for problems in alike.values():
        for start in range(0, len(problems), at_once):
            yield Part(request, np.array(problems[start : start + at_once]))


def interior_batches(parts: list[Part], memory: int) -> Iterator[tuple[list[Part], int]]:
    """Batches for the interior-point method within `memory`, each with its bytes. Every problem must fit alone.

    A batch is padded to its longest problem, so the problems go in the order of their rows.
    """
    rows = np.array([n for part in parts for n in part.training_rows])
    waiting = np.argsort(-rows, kind="stable")
    while len(waiting):
        problem_bytes = interior_point.bytes_per_problem(int(rows[waiting[0]]))
        chosen, waiting = np.split(waiting, [memory // problem_bytes])
        yield list(select(parts, np.sort(chosen))), len(chosen) * problem_bytes
