"""The one way in which milgpu compiles a CPU loop."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])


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
