"""The one way in which milgpu compiles a CPU loop."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(*, reorder: bool = True, finite: bool = True, inline: bool = False) -> Callable[[Function], Function]:
    """Compile with numba: cached on disk, and free of the GIL so that threads can share the work.

    `reorder` lets the compiler reassociate arithmetic, which it needs to vectorise a reduction. With `finite`, the
    code may not meet NaN or infinity. It never uses `prange`, which aborts when called from threads or after a fork.
    The disk cache is keyed by file, so a compiled function calls only compiled functions of its own module.
    """
    liberties = {"contract", "nsz"}
    liberties |= {"reassoc", "arcp", "afn"} if reorder else set()
    liberties |= {"nnan", "ninf"} if finite else set()
    options: dict[str, Any] = {"fastmath": liberties, "nogil": True, "error_model": "numpy"}
    options["inline"] = "always" if inline else "never"  # a call that passes an array counts its references

    def decorate(function: Function) -> Function:
        try:
            return njit(cache=True, **options)(function)
        except RuntimeError as error:
            if "cannot cache" not in str(error):
                raise
            warnings.warn("no folder to cache compiled code in; set NUMBA_CACHE_DIR to start faster", stacklevel=1)
            return njit(**options)(function)

    return decorate
