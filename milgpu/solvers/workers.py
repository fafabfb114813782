"""Threads that share out compiled loops, and that an error or Ctrl-C stops within one round of work."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

from milgpu.runtime.caller import ProcessSetting

Item = TypeVar("Item")
Result = TypeVar("Result")

_depth: ContextVar[int] = ContextVar("depth", default=0)  # how many calls of `Workers.map` the running code is inside
_team: ContextVar["Workers | None"] = ContextVar("team", default=None)


class _Map:
    """One call of `Workers.map`."""

    def __init__(self, function: Callable[[Any], Any], items: list[Any], at_once: int) -> None:
        self.function = function
        self.items = items
        self.depth = _depth.get()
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
    stopped : threading.Event, optional
        Set when the work is cancelled. Teams that share one stop together.
    """

    def __init__(self, count: int, stopped: threading.Event | None = None) -> None:
        self.count = count
        self.stopped = stopped or threading.Event()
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
        own = _Map(function, items, at_once or len(items))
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
        context = call.context.copy()
        context.run(_depth.set, call.depth + 1)
        call.results[index] = context.run(call.function, call.items[index])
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
    enclosing = _team.get()
    if enclosing is not None:
        yield enclosing
        return
    with single_threaded_blas(), Workers(torch.get_num_threads()) as workers:
        token = _team.set(workers)
        try:
            yield workers
        finally:
            _team.reset(token)
