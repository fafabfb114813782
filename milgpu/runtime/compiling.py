"""Compiled code: the one way in which milgpu compiles a CPU loop, and whether Triton can run on a GPU.

Triton may be missing, lack the C compiler that its first launch needs, or not know the card.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch

from milgpu.runtime.device import is_out_of_memory

Function = TypeVar("Function", bound=Callable[..., Any])

_failed: set[torch.device] = set()


def compiled(
    *, reorder: bool = True, finite: bool = True, inline: bool = False, brief: bool = False
) -> Callable[[Function], Function]:
    """Make a decorator that compiles a function with numba.

    The result is cached on disk, and releases the GIL so that threads can share the work. Do not use `prange` in it,
    which aborts when called from threads or after a fork. The disk cache is keyed by file, so a compiled function
    may call only compiled functions of its own module.

    Parameters
    ----------
    reorder : bool, default=True
        Let the compiler reassociate and approximate arithmetic, which it needs to vectorise a reduction.
    finite : bool, default=True
        Let the compiler assume that no value is NaN or infinite.
    inline : bool, default=False
        Inline the function into its callers. A real call that passes an array pays for reference counting.
    brief : bool, default=False
        Keep the GIL, for a call that takes less time than a thread may have to wait to get it back.

    Returns
    -------
    callable
    """
    from numba import njit  # which is slow to load, and of no use on a GPU

    fastmath_flags = {"contract", "nsz"}
    if reorder:
        fastmath_flags |= {"reassoc", "arcp", "afn"}
    if finite:
        fastmath_flags |= {"nnan", "ninf"}
    options: dict[str, Any] = {
        "fastmath": fastmath_flags,
        "nogil": not brief,
        "error_model": "numpy",
        "inline": "always" if inline else "never",
    }

    def decorate(function: Function) -> Function:
        try:
            return njit(cache=True, **options)(function)
        except RuntimeError as error:
            if "cannot cache" not in str(error):
                raise
            warnings.warn("no folder to cache compiled code in; set NUMBA_CACHE_DIR to start faster", stacklevel=1)
            return njit(**options)(function)

    return decorate


class LaunchError(RuntimeError):
    """Triton could not launch. The user has been warned, and the caller is to go on without it."""


def can_launch(device: torch.device) -> bool:
    """Whether no launch has failed on a device so far."""
    return device not in _failed


def give_up(device: torch.device, reason: str) -> None:
    """Warn, and do without Triton on a device from now on."""
    _failed.add(device)
    warnings.warn(f"{reason}, so milgpu takes a slower path", stacklevel=1)


@contextmanager
def launching(device: torch.device) -> Iterator[None]:
    """Inside, Triton launches on `device`. Any failure but a lack of memory becomes a warning and a `LaunchError`."""
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            yield
    except Exception as error:  # each cause has its own type
        if is_out_of_memory(error):
            raise
        reason = f"Triton cannot run here ({error!r:.200})"
        give_up(device, reason)
        raise LaunchError(reason) from error
