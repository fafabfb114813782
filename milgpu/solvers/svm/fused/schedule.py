"""Requests from start to certificate. The CPU's threads take over crawling problems while the GPU goes on.

Every choice rests on counts, never on clocks, so under one memory budget results repeat exactly.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest
from queue import SimpleQueue

import numpy as np

from milgpu.runtime.device import on_this_stream
from milgpu.solvers.launching import LaunchError, can_launch
from milgpu.solvers.svm import cuda
from milgpu.solvers.svm.fused.plans import plan
from milgpu.solvers.svm.fused.requests import Part, Request, select
from milgpu.solvers.svm.fused.rounds import Rounds, StoredRounds, StreamedRounds
from milgpu.solvers.svm.tuning import CRAWL, MOST_BASIC
from milgpu.solvers.workers import Workers, team

CERTIFICATES = 4  # how many times the GPU goes on from the exact residual before it leaves a problem to the CPU
PATIENCE = 24  # SMO steps per row before a crawling problem is left to the CPU; most have ended by then


def solve_requests(requests: Sequence[Request]) -> None:
    """Fill in each request's `beta` and `products`. Those on stored matrices share their launches."""
    for device in dict.fromkeys(request.device for request in requests):
        with team() as workers:
            schedule = _Schedule([request for request in requests if request.device == device], workers)
            # In this order, one thread can do both.
            sides = [on_this_stream(device, side) for side in (schedule.on_device, schedule.on_host)]
            workers.map(lambda side: side(), sides)


class _Schedule:
    """The work of the two sides, which meet only in a queue."""

    def __init__(self, requests: list[Request], workers: Workers) -> None:
        self.requests = requests
        self.workers = workers
        self.handed_over: SimpleQueue[list[Part] | None] = SimpleQueue()

    def on_host(self) -> None:
        """Finish what is handed over, until the device has ended."""
        for parts in iter(self.handed_over.get, None):
            self.workers.map(_finish_on_host, parts)

    def on_device(self) -> None:
        """Solve, or hand over, every problem."""
        try:
            if can_launch(self.requests[0].device):
                with suppress(LaunchError):  # it has warned, and what is left runs in torch
                    self._run_fused()
            for request in self.requests:
                if request.on_device.any():
                    self._run_in_torch(Part(request, np.flatnonzero(request.on_device)))
        finally:
            self.handed_over.put(None)

    def _run_fused(self) -> None:
        stored, streamed = zip(*map(plan, self.requests), strict=True)
        for together in zip_longest(*stored):
            self._solve([part for part in together if part is not None], StoredRounds)
        for parts in streamed:
            for part in parts:
                self._solve([part], StreamedRounds)

    def _run_in_torch(self, part: Part) -> None:
        request = part.request
        request.matrices.clear()
        beta, products = cuda.solve(part.batch, part.beta, request.tol, request.memory, lambda _: self.workers.check())
        request.beta[part.problems] = beta
        request.products[part.problems] = products
        self._hand_over([part.certify()])

    def _solve(self, parts: list[Part], kind: Callable[[list[Part]], Rounds]) -> None:
        """Run SMO in float32, and go on from the exact residual until each KKT gap is below `tol`."""
        for part in parts:
            part.multiply()
        for _ in range(CERTIFICATES):
            ended = self._descend(parts, kind(parts))
            for part in ended:
                part.multiply()
            parts = [unsolved for unsolved in map(Part.certify, ended) if len(unsolved)]
            if not parts:
                return
        self._hand_over(parts)

    def _descend(self, parts: list[Part], rounds: Rounds) -> list[Part]:
        """Run rounds until each problem has ended or is handed over, and return those that ended."""
        repeats = [len(part) for part in parts]
        n_rows = np.repeat([part.request.n_rows for part in parts], repeats)
        host_stores = np.repeat([4 * part.request.n_points**2 <= part.request.host_memory for part in parts], repeats)
        running = np.ones(len(n_rows), bool)
        stayed = running.copy()
        before = np.zeros((len(n_rows), 3), np.int64)
        while running.any():
            self.workers.check()
            counts = rounds.run(np.flatnonzero(running))
            all_steps, _, last_moved = counts.T
            steps, moved, _ = (counts - before).T
            before = counts
            running &= last_moved > 0

            # The CPU is faster only with its active-set method, which needs a stored matrix and few free rows.
            leaving = running & host_stores & (all_steps >= PATIENCE * n_rows) & (steps > CRAWL * moved)
            if leaving.any():
                leaving[leaving] = rounds.state.count_free(np.flatnonzero(leaving)) <= MOST_BASIC
            leaving |= running & (all_steps >= cuda.MOST_STEPS_PER_ROW * n_rows)
            if leaving.any():
                self._hand_over(_fetch(rounds, parts, leaving))
                running &= ~leaving
                stayed &= ~leaving
        return _fetch(rounds, parts, stayed)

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
    beta, products = cpu.solve(
        part.batch, part.beta, request.tol, request.host_memory, request.advance, request.host_cache
    )
    request.beta[part.problems] = beta
    request.products[part.problems] = products
