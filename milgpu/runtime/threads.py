"""Threads that work side by side, and that an error or Ctrl-C stops within one round of work.

On the CPU, a `team` shares out compiled loops. For a GPU, fits are `gathered`: each has a thread, and their calls of a
solver are answered as one batch. A learner need not know of either, and calls the solver as it would alone.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

from milgpu.runtime.caller import ProcessSetting
from milgpu.runtime.device import is_out_of_memory

Item = TypeVar("Item")
Result = TypeVar("Result")

# Whom the running code works beside: its team, or the inbox of the thread that solves for all gathered fits. It cannot
# be an argument, since a learner, which may be a user's, lies between the scheduler and the solver.
_peers: ContextVar["Workers | SimpleQueue[_Call | None] | None"] = ContextVar("peers", default=None)


class _Map:
    """One call of `Workers.map`."""

    def __init__(self, function: Callable[[Any], Any], items: list[Any], at_once: int, depth: int) -> None:
        self.function = function
        self.items = items
        self.depth = depth
        self.context = copy_context()
        self.at_once = at_once
        self.results: list[Any] = [None] * len(items)
        self.started = 0
        self.running = 0

    @property
    def can_start(self) -> bool:
        return self.started < len(self.items) and self.running < self.at_once

    @property
    def finished(self) -> bool:
        return self.started == len(self.items) and not self.running


class Workers:
    """A team of threads, to be used in a `with` block. An exception in any of them cancels the work of all.

    Calls of `map` may nest. A thread works through its own call's items, and one that has nothing left takes items from
    the outermost call that has some. So a task stays in one thread unless a core falls idle.

    Parameters
    ----------
    count : int
        The number of threads, the caller's included.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.stopped = threading.Event()  # set when the work is cancelled
        self._depths: dict[int, int] = {}  # how many calls of `map` each thread is inside
        self._changed = threading.Condition()
        self._maps: list[_Map] = []
        self._threads: list[threading.Thread] = []
        self._error: BaseException | None = None
        self._closed = False

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self.stopped.set()
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def check(self) -> None:
        """Raise if the work has been cancelled: the error that did it, or else `CancelledError`.

        Long tasks call this between rounds.
        """
        if self.stopped.is_set():
            raise self._error or CancelledError

    def map(
        self, function: Callable[[Item], Result], items: Iterable[Item], at_once: int | None = None
    ) -> list[Result]:
        """`function(item)` for each item, started in order, and no more than `at_once` at a time."""
        items = list(items)
        if len(items) < 2 or self.count < 2 or at_once == 1:
            return [function(item) for item in items]
        own = _Map(function, items, at_once or len(items), self._depths.get(threading.get_ident(), 0))
        with self._changed:
            self._maps.append(own)
            self._start_threads(min(own.at_once, len(items)) - 1)
            self._changed.notify_all()
        while task := self._next_task(own):
            self._run(*task)
        return own.results

    def map_aside(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """`map`, with a new thread in the caller's place. So `function` may change the settings of its thread."""
        results: Future[list[Result]] = Future()

        def stand_in() -> None:
            try:
                results.set_result(self.map(function, items))
            except BaseException as error:  # noqa: BLE001  (the caller's thread raises it)
                results.set_exception(error)

        thread = threading.Thread(target=copy_context().run, args=[stand_in], name="milgpu")
        thread.start()
        try:
            return results.result()
        except BaseException:  # Ctrl-C, for one
            self.stopped.set()
            raise
        finally:
            thread.join()

    def over(self, n: int, step: int, function: Callable[[slice], Any]) -> None:
        """Call `function` on consecutive slices of `range(n)`, each of at most `step` indices, in parallel."""
        self.map(function, (slice(start, min(start + step, n)) for start in range(0, n, step)))

    def _start_threads(self, wanted: int) -> None:
        for _ in range(min(wanted, self.count - 1 - len(self._threads))):
            thread = threading.Thread(target=self._help, name="milgpu")
            thread.start()
            self._threads.append(thread)

    def _help(self) -> None:
        try:
            while task := self._next_task(None):
                self._run(*task)
        except BaseException as error:  # noqa: BLE001  (the caller's thread raises it, in `check`)
            with self._changed:
                self._error = self._error or error
                self.stopped.set()
                self._changed.notify_all()

    def _next_task(self, own: _Map | None) -> tuple[_Map, int] | None:
        """Wait for an item to work on. None once the call `own` has finished, or the team has closed."""
        with self._changed:
            while not self._closed:
                self.check()
                if own is not None and own.finished:
                    self._maps.remove(own)
                    return None
                chosen = self._choose(own)
                if chosen is not None:
                    chosen.started += 1
                    chosen.running += 1
                    return chosen, chosen.started - 1
                self._changed.wait()
        self.check()
        return None

    def _choose(self, own: _Map | None) -> _Map | None:
        if own is not None and own.can_start:
            return own
        # A thread that waits for its own call takes no item of an outer one, which would hold its own up for long.
        least_depth = 0 if own is None else own.depth
        offers = [call for call in self._maps if call.can_start and call.depth >= least_depth]
        return min(offers, key=lambda call: call.depth, default=None)

    def _run(self, call: _Map, index: int) -> None:
        thread = threading.get_ident()
        depth = self._depths.get(thread, 0)
        self._depths[thread] = call.depth + 1
        try:
            call.results[index] = call.context.copy().run(call.function, call.items[index])
        finally:
            self._depths[thread] = depth
        with self._changed:
            call.running -= 1
            self._changed.notify_all()


@cache
def _controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (loads the BLAS that numba calls, so that the controller finds it)

    return ThreadpoolController()


@contextmanager
def _blas_limit() -> Iterator[None]:
    counts = {library: library.get_num_threads() for library in _controller().select(user_api="blas").lib_controllers}
    for library in counts:
        _set_threads(library, 1)
    try:
        yield
    finally:
        for library, count in counts.items():
            if library.get_num_threads() == 1:  # or else another thread has chosen a count since
                _set_threads(library, count)


def _set_threads(library: Any, count: int) -> None:
    # threadpoolctl 3.8 ignores all threads but the one that set OpenBLAS's count first, which may not be the last out.
    getattr(library, "_real_set_num_threads", library.set_num_threads)(count)


_BLAS_LIMIT = ProcessSetting(_blas_limit)


def single_threaded_blas() -> AbstractContextManager[None]:
    """Keep BLAS from starting threads of its own under each worker.

    OpenBLAS has one count for the whole process, so other threads' products use one thread meanwhile.
    """
    return _BLAS_LIMIT


@contextmanager
def single_threaded_torch() -> Iterator[None]:
    """Keep torch's operations in this thread. `torch.set_num_threads` would also reach every thread that starts."""
    torch.get_num_threads()  # a thread's first call sets its count, which would undo the limit
    with _controller().select(user_api="openmp").limit(limits=1):
        yield


@contextmanager
def team() -> Iterator[Workers]:
    """The `Workers` of an enclosing `team()`, or else new ones: as many as torch has threads."""
    enclosing = _peers.get()
    if isinstance(enclosing, Workers):
        yield enclosing
        return
    with single_threaded_blas(), Workers(torch.get_num_threads()) as workers:
        token = _peers.set(workers)
        try:
            yield workers
        finally:
            _peers.reset(token)


@dataclass(frozen=True)
class _Call:
    solver: Callable[[list[Any]], None]
    request: Any
    reply: Future[str | None] = field(default_factory=Future)  # the message, if the GPU ran out of memory


def solve_with_others(solver: Callable[[list[Item]], None], request: Item) -> None:
    """Call `solver([request])`. Inside `gathered`, the list has the requests of the other threads too."""
    inbox = _peers.get()
    if not isinstance(inbox, SimpleQueue):
        solver([request])
        return
    call = _Call(solver, request)
    inbox.put(call)
    lack_of_memory = call.reply.result()
    if lack_of_memory is not None:
        raise torch.OutOfMemoryError(lack_of_memory)


def gathered(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`function(item)` for all items at once. Whenever all wait in `solve_with_others`, this thread calls the solver.

    An error of the solver is raised in each thread that waited for it.
    """
    inbox: SimpleQueue[_Call | None] = SimpleQueue()  # None says that a thread has ended
    all_started: Future[None] = Future()

    def member(item: Item) -> Result:
        all_started.result()
        _peers.set(inbox)
        try:
            return function(item)
        finally:
            inbox.put(None)

    with ThreadPoolExecutor(len(items), "milgpu-fit") as threads:
        waiting: list[_Call] = []
        running = len(items)
        try:
            outcomes = [threads.submit(copy_context().run, member, item) for item in items]
            all_started.set_result(None)
            while running:
                call = inbox.get()
                if call is None:
                    running -= 1
                else:
                    waiting.append(call)
                if len(waiting) == running:
                    _answer(waiting)
                    waiting = []
        finally:  # after Ctrl-C, each thread ends at its next call
            if not all_started.cancel():
                _cancel(waiting, inbox, running)
    return [outcome.result() for outcome in outcomes]


def _answer(calls: list[_Call]) -> None:
    for solver in dict.fromkeys(call.solver for call in calls):
        own = [call for call in calls if call.solver == solver]
        try:
            solver([call.request for call in own])
        except Exception as error:  # noqa: BLE001  (the callers raise it)
            for call in own:
                if is_out_of_memory(error):  # the error itself would keep the failed call's tensors alive
                    call.reply.set_result(str(error))
                else:
                    call.reply.set_exception(error)
        else:
            for call in own:
                call.reply.set_result(None)


def _cancel(waiting: list[_Call], inbox: SimpleQueue[_Call | None], running: int) -> None:
    for unanswered in waiting:
        unanswered.reply.cancel()
    while running:
        call = inbox.get()
        if call is None:
            running -= 1
        else:
            call.reply.cancel()
