"""A pool of threads for compiled loops, which an error or Ctrl-C stops within one round of work."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")


class Workers:
    """A thread pool, to be used in a `with` block. An exception that leaves the block cancels its work.

    Parameters
    ----------
    count : int
        The number of threads.
    stopped : threading.Event, optional
        Set when the work is cancelled. Pools that share one stop together.
    """

    def __init__(self, count: int, stopped: threading.Event | None = None) -> None:
        self.count = count
        self.stopped = stopped or threading.Event()
        self._thread = threading.local()
        self._pool = ThreadPoolExecutor(count, thread_name_prefix="milgpu", initializer=self._mark_thread)

    def _mark_thread(self) -> None:
        self._thread.in_pool = True

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self.stopped.set()
        self._pool.shutdown(cancel_futures=True)

    def check(self) -> None:
        """Raise `CancelledError` if the work has been cancelled. Long tasks call this between rounds."""
        if self.stopped.is_set():
            raise CancelledError

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """`function(item)` for each item, in order. Called from a thread of this pool, it runs in that thread."""
        items = list(items)
        if getattr(self._thread, "in_pool", False):
            return [function(item) for item in items]

        def task(item: Item) -> Result:
            self.check()
            return function(item)

        futures = [self._pool.submit(task, item) for item in items]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()  # raises the first error without waiting for the tasks before it
        return [future.result() for future in futures]

    def over(self, n: int, step: int, function: Callable[[slice], Any]) -> None:
        """Call `function` on consecutive slices of `range(n)`, each of at most `step` indices, in parallel."""
        if n <= step:
            function(slice(0, n))
        else:
            self.map(function, (slice(start, min(start + step, n)) for start in range(0, n, step)))


@cache
def _controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (loads the BLAS that numba calls, so that the controller finds it)

    return ThreadpoolController()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Keep BLAS from starting threads of its own under each worker."""
    with _controller().limit(limits=1, user_api="blas"):
        yield
