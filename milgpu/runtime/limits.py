"""Size limits, checked before a large allocation so that the user gets a message and not a crash."""

import math
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np

from milgpu.runtime.errors import InputError

MOST_LEVELS = 1000  # of a text column that is one-hot coded
MOST_FEATURES = 1_000_000
MOST_CELLS = 50_000_000  # in the area of a workbook's sheet
MOST_WORKBOOK_BYTES = 2**30  # unpacked
MOST_RATIO = 100  # of a file's unpacked size to its packed one, beyond `ANY_RATIO_BYTES`
ANY_RATIO_BYTES = 2**28
ROOT = Path("/")  # of the file system


def most_bytes() -> int:
    """The size of the largest array allowed: half of the memory that this process may have, or 8 GiB if unknown.

    That is the least of the machine's memory, the limits of its control groups (as Docker and Slurm set), and `ulimit`.
    """
    if "SC_PHYS_PAGES" not in getattr(os, "sysconf_names", {}):
        return 8 * 2**30
    import resource  # which Windows lacks

    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    soft_limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    ulimits = [limit for limit in soft_limits if limit != resource.RLIM_INFINITY]
    return min([machine, *ulimits, *_control_group_limits(ROOT)]) // 2


@cache
def _control_group_limits(root: Path) -> list[int]:
    """Those of this process's group and of the groups above it, in either version of cgroups."""
    membership = root / "proc/self/cgroup"
    limits = []
    for line in membership.read_text().splitlines() if membership.is_file() else ():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            file = root / "sys/fs/cgroup" / controllers / folder / name
            text = file.read_text().strip() if os.access(file, os.R_OK) else "max"
            if text != "max":
                limits.append(int(text))
    return limits


def reuse_freed_memory() -> None:
    """Have the C library keep freed blocks of up to 32 MiB, as glibc's does once it has seen one so large.

    Otherwise each large array is fresh memory from the system, which costs a network on the CPU a fifth of its time.
    """
    np.empty(2**25 - 2**16, np.uint8)


def check_fits(what: str, shape: Iterable[int], itemsize: int, fix: str = "use fewer rows or features") -> None:
    """Raise `InputError` if a dense array would take more than `most_bytes()`.

    Parameters
    ----------
    what : str
        The array's name in the message.
    shape : iterable of int
    itemsize : int
        The number of bytes in one value.
    fix : str, optional
        What the message advises.
    """
    sizes = [int(size) for size in shape]
    n_bytes = math.prod(sizes) * itemsize
    if n_bytes > most_bytes():
        dimensions = " x ".join(f"{size:,}" for size in sizes)
        raise InputError(
            f"{what} would be a dense array of {dimensions} values ({n_bytes / 2**30:,.1f} GiB), "
            f"more than half of this machine's memory, or of this job's limit; {fix}"
        )


def check_unpacked(packed: int, unpacked: int, fix: str) -> None:
    """Raise `InputError` if `packed` bytes unpack to far more than real data do. `fix` is the way round the limit."""
    if unpacked > max(ANY_RATIO_BYTES, MOST_RATIO * packed):
        raise InputError(
            f"it unpacks to over {ANY_RATIO_BYTES // 2**20} MiB and over {MOST_RATIO} times its size, which is the "
            f"limit for a compressed file; if you trust it, {fix}"
        )
