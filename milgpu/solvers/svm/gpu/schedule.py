"""Requests from start to certificate: first SMO, then the interior-point method, and the CPU for what both leave.

The CPU's threads work on what they are handed while the GPU goes on. Every choice rests on counts, never on clocks, so
under one memory budget results repeat exactly.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from queue import SimpleQueue

import numpy as np

from milgpu.runtime.compiling import LaunchError, can_launch
from milgpu.runtime.device import has_fast_float64, is_out_of_memory, on_this_stream
from milgpu.runtime.threads import Workers, team
from milgpu.solvers.kernels import Gram
from milgpu.solvers.svm import interior_point
from milgpu.solvers.svm.batch import MOST_BASIC, WIDTH, feasible
from milgpu.solvers.svm.gpu.rounds import WIDE, Rounds, StoredRounds, StreamedRounds, own_bytes
from milgpu.solvers.svm.gpu.state import Part, Request, State, select

CERTIFICATES = 4  # how many times SMO goes on from the exact residual before it gives a problem up
PATIENCE = 8  # SMO steps per row, after which a problem goes to a method that suits it, if there is one
MOST_STEPS_PER_ROW = 150  # after which any problem leaves SMO
MOST_CHEAP_ROWS = 23_000  # beyond, the interior-point method's cubic cost makes it worth waiting for SMO
MOST_INTERIOR_BYTES = 24 * 2**30  # of one batch of that method
ON_CPU = "milgpu takes a slower path, on the CPU"

FEW_ROWS = 2048  # up to here, even a single problem stores its matrix
ROWS_PER_PROBLEM = 512  # above, storing needs a problem for every so many rows, since each is only one program


def solve_requests(requests: Sequence[Request]) -> None:
    """Fill in each request's `beta` and `products`. They share their launches where they can."""
    for device in dict.fromkeys(request.device for request in requests):
        with team() as workers:
            schedule = _Schedule([request for request in requests if request.device == device], workers)
            # In this order, one thread can do both.
            sides = [on_this_stream(device, side) for side in (schedule.on_device, schedule.on_host)]
            workers.map(lambda side: side(), sides)


class _Schedule:
    """The work of the two sides, which meet only in a queue.

    Attributes
    ----------
    memory : int
        The bytes that all the requests together may use on the device.
    interior_memory : int
        The most of them for a batch of the interior-point method; none on a card that is slow at float64.
    waiting : list of Part
        What SMO has left to that method.
    handed_over : queue of lists of Part
        What is left to the CPU. A list has at most one part of each request, and None ends the queue.
    """

    def __init__(self, requests: list[Request], workers: Workers) -> None:
        self.requests = requests
        self.workers = workers
        self.memory = sum(request.memory for request in requests)
        self.interior_memory = min(self.memory, MOST_INTERIOR_BYTES) if has_fast_float64(requests[0].device) else 0
        self.waiting: list[Part] = []
        self.handed_over: SimpleQueue[list[Part] | None] = SimpleQueue()

    def on_host(self) -> None:
        """Finish what is handed over, until the device has ended."""
        for parts in iter(self.handed_over.get, None):
            self.workers.map(_finish_on_host, parts)

    def on_device(self) -> None:
        """Solve, or hand over, every problem."""
        try:
            if can_launch(self.requests[0].device):
                with suppress(LaunchError):  # it has warned, and what is left goes to the CPU
                    self._run_smo()
            self._finish_waiting()
            self._hand_over([Part(request, np.flatnonzero(request.on_device)) for request in self.requests])
        finally:
            self.handed_over.put(None)

    def _run_smo(self) -> None:
        stored, streamed = zip(*map(plan, self.requests), strict=True)
        for together in zip_longest(*stored):
            self._solve([part for part in together if part is not None], StoredRounds)
        for parts in streamed:
            for part in parts:
                self._solve([part], StreamedRounds)

    def _solve(self, parts: list[Part], kind: Callable[[list[Part]], Rounds]) -> None:
        """Run SMO in float32, and go on from the exact residual until each KKT gap is below `tol`."""
        for part in parts:
            part.multiply()
        for _ in range(CERTIFICATES):
            ended = self._descend(parts, kind(parts))
            for part in ended:
                part.multiply()
            unsolved = [part.certify() for part in ended]
            # No step leaves the box or changes the sum. So the kernels that did are not trusted to go on.
            parts = self._hand_over_unless(Part.is_feasible, unsolved)
            if sum(map(len, parts)) < sum(map(len, unsolved)):
                warnings.warn("an SVM from Triton failed its certificate, so the CPU solves it again", stacklevel=1)
            if not parts:
                return
        self._give_up(parts)

    def _descend(self, parts: list[Part], rounds: Rounds) -> list[Part]:
        """Run rounds until each problem has ended or is given up, and return those that ended."""
        repeats = [len(part) for part in parts]
        n_rows = np.repeat([part.request.n_rows for part in parts], repeats)
        host_stores = np.repeat([4 * part.request.n_points**2 <= part.request.host_memory for part in parts], repeats)
        fits_interior = np.concatenate([self._fits_interior(part) for part in parts])
        is_cheap = np.concatenate([part.training_rows <= MOST_CHEAP_ROWS for part in parts])
        running = np.ones(len(n_rows), bool)
        stayed = running.copy()
        while running.any():
            self.workers.check()
            steps, _, last_moved = rounds.run(np.flatnonzero(running)).T
            running &= last_moved > 0
            is_slow = running & (steps >= PATIENCE * n_rows)

            # The CPU is faster only with its active-set method, which needs a stored matrix and few free rows.
            suits_cpu = is_slow & ~fits_interior & host_stores
            if suits_cpu.any():
                suits_cpu[suits_cpu] = rounds.state.count_free(np.flatnonzero(suits_cpu)) <= MOST_BASIC
            suits_interior = is_slow & fits_interior & is_cheap
            leaving = suits_cpu | suits_interior | (running & (steps >= MOST_STEPS_PER_ROW * n_rows))
            if leaving.any():
                self._give_up(_fetch(rounds, parts, leaving))
                running &= ~leaving
                stayed &= ~leaving
        return _fetch(rounds, parts, stayed)

    def _fits_interior(self, part: Part) -> np.ndarray:
        """Whether the interior-point method has the memory for each problem, at least alone."""
        return np.array([interior_point.bytes_per_problem(n) <= self.interior_memory for n in part.training_rows], bool)

    def _give_up(self, parts: list[Part]) -> None:
        """Leave problems to the interior-point method if it can take them, and else to the CPU."""
        self.waiting += self._hand_over_unless(self._fits_interior, parts)

    def _finish_waiting(self) -> None:
        """Run the interior-point method. Whatever it does not solve, for any reason, is left for the CPU."""
        try:
            for parts, n_bytes in interior_batches(self.waiting, self.interior_memory):
                self._make_room(n_bytes)
                self._run_interior_point(parts)
        except RuntimeError as error:  # as from cuSOLVER
            if is_out_of_memory(error):
                raise
            self.workers.check()  # in case the error is the other side's
            warnings.warn(f"the interior-point method failed ({error!r:.200}), so {ON_CPU}", stacklevel=1)
            return
        n_waiting = sum(map(len, self.waiting))
        n_left = sum(part.request.on_device[part.problems].sum() for part in self.waiting)
        if n_left > max(1, n_waiting // 2):  # a few may lie at the limit of float64
            warnings.warn(
                f"the interior-point method solved only {n_waiting - n_left} of {n_waiting} SVMs, so {ON_CPU}",
                stacklevel=1,
            )

    def _make_room(self, n_bytes: int) -> None:
        """Drop SMO's matrices if `n_bytes` do not fit beside them. To make one again costs far less than a factor."""
        stored = sum(matrix.nbytes for request in self.requests for matrix in request.matrices.values())
        if stored + n_bytes > self.memory:
            for request in self.requests:
                request.matrices.clear()

    def _run_interior_point(self, parts: list[Part]) -> None:
        """One batch. A problem that it does not solve keeps SMO's coefficients, from which the CPU will start."""
        batches = [part.batch for part in parts]
        tols = [part.request.tol for part in parts]
        problems = interior_point.Problems.of(batches, tols, parts[0].request.tile_side ** 2)
        result = interior_point.solve(problems, self.workers.check)
        rows = problems.rows
        del problems  # its matrices, before the certificate makes its tiles

        places = [(part.request, problem) for part in parts for problem in part.problems]
        solved = np.flatnonzero(result.solved)
        for index in solved:
            request, problem = places[index]
            request.beta[problem] = 0
            request.beta[problem, rows[index]] = result.beta[index, : len(rows[index])]
        for part in select(parts, solved):
            part.multiply()
            part.certify()

    def _hand_over_unless(self, stays: Callable[[Part], np.ndarray], parts: list[Part]) -> list[Part]:
        """Hand over the problems that are not in the mask `stays(part)`, and return those that are."""
        masked = [(part, stays(part)) for part in parts if len(part)]
        self._hand_over([part[~mask] for part, mask in masked])
        return [part[mask] for part, mask in masked if mask.any()]

    def _hand_over(self, parts: list[Part]) -> None:
        for part in parts:
            part.request.on_device[part.problems] = False
        self.handed_over.put([part for part in parts if len(part)])


def _fetch(rounds: Rounds, parts: list[Part], chosen: np.ndarray) -> list[Part]:
    """The problems of a mask, with their coefficients copied from the device into their requests."""
    indices = np.flatnonzero(chosen)
    beta = rounds.state.beta(indices)
    fetched = list(select(parts, indices))
    start = 0
    for part in fetched:
        part.request.beta[part.problems] = beta[start : start + len(part), : part.request.n_rows]
        start += len(part)
    return fetched


def _finish_on_host(part: Part) -> None:
    from milgpu.solvers.svm import cpu  # loads numba

    request = part.request
    start = np.stack(list(map(feasible, part.beta, part.batch.lo, part.batch.hi)))
    beta, products = cpu.solve(part.batch, start, request.tol, request.host_memory, request.advance, request.host_cache)
    request.beta[part.problems] = beta
    request.products[part.problems] = products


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
    at_once = max(1, request.memory // State.bytes_per_problem(request.n_rows, WIDE))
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
