"""What the benchmarks share: data, candidates, clocks and rows of the table."""

import copy
import importlib.util
import math
import os
import platform
import resource
import sys
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

import milgpu
from milgpu.core.spaces import random_candidates
from milgpu.core.splits import Split, make_splits
from milgpu.learners import LEARNERS, SmMIL
from milgpu.learners.meta.wrapper import Wrapper
from milgpu.runtime.device import describe_device

Result = TypeVar("Result")
# The instances, features and bag size of the generated bags that stand in for a public set.
SHAPES = {
    "sival_bags": (3780, 30, 30),
    "birds": (10_240, 38, 20),
    "musk1": (480, 166, 5),
    "elephant": (1400, 230, 7),
    "mutagenesis": (1620, 10, 9),
    "hockey": (2000, 200, 20),
}
# A learner that is compared with a peer does the peer's work and no more: it standardises, and fits no cuts.
PLAIN: dict[str, Any] = {"threshold": None, "scale": "standard"}


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    seed: int = 0
    quick: bool = False  # leave out the peers that take minutes
    limit: float = math.inf  # seconds after which a peer of the `search` suite starts no more fits
    baseline: Path | None = None  # another checkout, for the suite of that name
    task: str = ""  # the suites `search`, `rare` and `auto` take the tasks whose names contain this
    peer: str = ""  # and likewise the peers, or the learners


@dataclass(frozen=True)
class Row:
    workload: str
    contender: str
    seconds: float | None  # None in a summary
    ours: float | None  # milgpu's seconds on the same workload
    note: str = ""


def timed(function: Callable[[], Result], repeats: int = 1) -> tuple[float, Result]:
    """The median wall time, and the last result. Results are host arrays, so a GPU has finished."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return float(np.median(times)), result


def in_new_process(
    function: Callable[..., Result], *arguments: Any, timeout: float | None = None
) -> tuple[Result, str]:
    """The result, and the peak resident memory of a process that did nothing else."""
    with get_context("spawn").Pool(1) as pool:
        return pool.apply_async(_with_peak, (function, *arguments)).get(timeout)


def _with_peak(function: Callable[..., Result], *arguments: Any) -> tuple[Result, str]:
    return function(*arguments), f"peak {peak_bytes() / 1e9:.2f} GB"


def peak_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/status") as status:  # on Linux, ru_maxrss starts from the parent's peak
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def threads() -> int:
    return torch.get_num_threads()


def search_task(data: milgpu.Dataset, seed: int) -> tuple[list[dict[str, Any]], list[Split]]:
    """20 candidates from Doran and Ray's ranges, and 5 folds."""
    assert data.labels is not None
    candidates = random_candidates(milgpu.learners.SIL().search_space(), 20, seed)
    return candidates, make_splits(5, data.labels, random_state=seed)


def standardised(data: milgpu.Dataset) -> tuple[np.ndarray, np.ndarray]:
    """The instances as the peers take them, and their inherited labels of 0 and 1."""
    from sklearn.preprocessing import StandardScaler

    assert data.labels is not None
    return StandardScaler().fit_transform(data.bags.x.double().numpy()), np.repeat(data.labels > 0, data.bags.sizes) * 1


def planted(instances: int, features: int = 30, size: int = 20, seed: int = 0) -> milgpu.Dataset:
    """Gaussian bags. In half of them, a fifth of the instances are shifted by 1.5 in each of 5 features."""
    rng, count = np.random.default_rng(seed), instances // size
    labels, x = np.arange(count) % 2, rng.standard_normal((count * size, features), dtype=np.float32)
    truth = np.repeat(labels, size) * (np.arange(count * size) % size < size // 5)
    x[:, :5] += 1.5 * truth[:, None]
    return milgpu.Dataset(milgpu.Bags(x, np.full(count, size)), labels, instance_labels=truth)


def standalone_learners() -> dict[str, Any]:
    """By name, the classes that need no other learner to wrap."""
    return {name: kind for name, kind in LEARNERS.items() if not issubclass(kind, Wrapper)}


def as_needed_by(learner: Any, data: milgpu.Dataset) -> milgpu.Dataset:
    """The data as they are; or for a learner that needs positions, a copy with each bag's instances in a line."""
    if not isinstance(learner, SmMIL):
        return data
    lined_up = copy.copy(data)
    lined_up.coords = np.arange(data.bags.n_instances)
    return lined_up


def load(name: str, **options: Any) -> tuple[str, milgpu.Dataset]:
    """A public set; on a machine that cannot have it, generated bags of its shape, named as such."""
    if os.environ.get("MILGPU_DATA") or importlib.util.find_spec("pooch"):
        try:
            return name, milgpu.fetch(name, **options)
        except milgpu.InputError as error:
            reason = str(error)
    else:
        reason = f"{name} needs MILGPU_DATA, or pooch to find the default folder"
    print(f"{reason}\nusing generated bags of the same shape instead", file=sys.stderr)
    seed = zlib.crc32(repr(options).encode()) if options else 0  # another part of a set gets other bags
    return f"generated ({name}'s shape)", planted(*SHAPES[name], seed=seed)


def machine(device: torch.device) -> str:
    """The first line of a table: what its times were taken on."""
    cpu = platform.processor() or platform.machine()
    if sys.platform == "linux":
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), cpu)
    return f"{cpu}, {describe_device(device)}, torch {torch.__version__}"


def table(rows: list[Row]) -> str:
    """The rows as aligned text, each with its time over milgpu's."""
    cells = [("workload", "contender", "seconds", "/ milgpu", "note")]
    for row in rows:
        seconds = "" if row.seconds is None else f"{row.seconds:.{3 if row.seconds < 0.1 else 2}f}"
        ratio = f"{row.seconds / row.ours:.1f}" if row.seconds and row.ours else ""
        cells.append((row.workload, row.contender, seconds, ratio, row.note))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for line in cells:
        aligned = (f"{cell:{side}{width}}" for cell, side, width in zip(line, "<<>><", widths, strict=True))
        lines.append("  ".join(aligned).rstrip())
    return "\n".join(lines)
