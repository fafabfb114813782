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
    """Maps functions over items. A map that one of the pool's own threads starts runs in that thread."""

    def __init__(self, count: int, stopped: threading.Event | None = None) -> None:
        self.count = count
        self.stopped = stopped or threading.Event()
        self._thread = threading.local()
        self._pool = ThreadPoolExecutor(count, "milgpu", lambda: setattr(self._thread, "inside", True))

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self.stopped.set()
        self._pool.shutdown(cancel_futures=True)

    def check(self) -> None:
        """Long tasks call this between rounds, to give up when the work has been abandoned."""
        if self.stopped.is_set():
            raise CancelledError

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        items = list(items)
        if getattr(self._thread, "inside", False):
            return [function(item) for item in items]

        def task(item: Item) -> Result:
            self.check()
            return function(item)

        futures = [self._pool.submit(task, item) for item in items]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()  # raises the first error without waiting for the tasks before it
        return [future.result() for future in futures]

    def over(self, n: int, step: int, function: Callable[[slice], Any]) -> None:
        """Call `function` on consecutive slices of `range(n)`."""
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
