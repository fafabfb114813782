"""Keeping the settings of the caller's thread out of a fit or a prediction."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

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
