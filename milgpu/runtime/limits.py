"""Size limits, checked before a large allocation so that the user gets a message and not a crash."""

import math
import os
from collections.abc import Iterable

from milgpu.runtime.errors import InputError

MOST_LEVELS = 1000  # of one text column
MOST_FEATURES = 1_000_000


def most_bytes() -> int:
    """The size of the largest array allowed: half of the machine's memory, or 8 GiB if the system does not say."""
    if "SC_PHYS_PAGES" not in getattr(os, "sysconf_names", {}):
        return 8 * 2**30
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def check_fits(what: str, shape: Iterable[int], itemsize: int) -> None:
    """Raise `InputError` if a dense array would take more than `most_bytes()`.

    Parameters
    ----------
    what : str
        The array's name in the message.
    shape : iterable of int
    itemsize : int
        The number of bytes in one value.
    """
    sizes = [int(size) for size in shape]
    n_bytes = math.prod(sizes) * itemsize
    if n_bytes > most_bytes():
        dimensions = " x ".join(f"{size:,}" for size in sizes)
        raise InputError(
            f"{what} would be a dense array of {dimensions} values ({n_bytes / 2**30:,.0f} GiB), "
            "more than half of this machine's memory; use fewer rows or features"
        )
