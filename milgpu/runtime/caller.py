"""Keeping the caller's settings out of a fit or a prediction, and leaving them as they were."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

Item = TypeVar("Item")

AUTOCAST_DEVICES = ("cpu", "cuda")


@contextmanager
def isolated() -> Iterator[None]:
    """A context, or a decorator, in which the caller's autocast, default device and `numpy.seterr` have no effect.

    These settings belong to a thread, so no other thread notices. A generator must not yield inside this context,
    because the caller's own code would then run in it: use `isolated_steps`.
    """
    with ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(np.errstate(all="warn", under="ignore"))  # NumPy's defaults
        yield


def isolated_steps(items: Iterable[Item]) -> Iterator[Item]:
    """The items of a lazy iterable. Each is computed inside `isolated`, and handed over outside it."""
    iterator = iter(items)
    while True:
        with isolated():
            try:
                item = next(iterator)
            except StopIteration:
                return
        yield item
        del item  # which may be large, while the next is computed


class ProcessSetting:
    """A context that changes a setting of the whole process, and in which several threads may be at once.

    The first thread in makes the change, and the last one out undoes it. If each thread put back the value that it had
    found, the last could leave another's change behind.

    Parameters
    ----------
    change : callable
        Makes the context that changes the setting.
    """

    def __init__(self, change: Callable[[], AbstractContextManager[Any]]) -> None:
        self._change = change
        self._lock = threading.Lock()
        self._holders = 0
        self._stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._stack.enter_context(self._change())
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._stack.close()
