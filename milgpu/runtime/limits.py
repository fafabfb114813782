"""Refusals that come before a large allocation."""

import math
import os
from collections.abc import Iterable

from milgpu.runtime.errors import InputError

MOST_LEVELS = 1000  # of one text column
MOST_FEATURES = 1_000_000


def most_bytes() -> int:
    """Half of the machine's memory; 8 GiB where the system does not say."""
    if "SC_PHYS_PAGES" not in getattr(os, "sysconf_names", {}):
        return 8 * 2**30
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def check_fits(what: str, shape: Iterable[int], itemsize: int) -> None:
    sizes = [int(size) for size in shape]
    if (needed := math.prod(sizes) * itemsize) > most_bytes():
        raise InputError(
            f"{what} would be a dense array of {' x '.join(f'{size:,}' for size in sizes)} values "
            f"({needed / 2**30:,.0f} GiB), more than half of this machine's memory; use fewer rows or features"
        )
