"""Progress bars, and the table at the end of a run."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from tqdm import tqdm

from milgpu.core.dataset import Dataset
from milgpu.core.labels import encode, is_unknown
from milgpu.core.targets import METRICS
from milgpu.evaluation.metrics import LEVELS
from milgpu.evaluation.results import Result
from milgpu.runtime.monitor import Advance, Monitor


class Progress(Monitor):
    """Draws a bar on a terminal for work that has taken a second, and passes curves on to `write_scalar`."""

    def __init__(self, write_scalar: Callable[[str, float, int], None] | None = None) -> None:
        self.write_scalar = write_scalar

    @contextmanager
    def progress(self, name: str, total: int) -> Iterator[Advance]:
        lock = threading.Lock()
        with tqdm(desc=name, total=total, unit="", delay=1, leave=False, miniters=0, disable=None) as bar:

            def advance(done: int) -> None:
                with lock:
                    bar.update(done)

            yield advance

    def scalar(self, tag: str, value: float, step: int) -> None:
        if self.write_scalar is not None:
            self.write_scalar(tag, value, step)


def describe(data: Dataset, classes: np.ndarray | None) -> str:
    parts = [f"{len(data):,} bags", f"{data.bags.n_instances:,} instances", f"{data.bags.n_features:,} features"]
    if classes is not None and len(classes) > 2:
        parts[0] += f" (for {len(classes)} classes)"
    elif data.labels is not None and classes is not None:
        parts[0] += f" ({(encode(data.labels, classes) == 1).sum():,} of the positive class, {classes[1].item()!r})"
    if data.instance_labels is not None:
        parts[1] += f" ({(~is_unknown(data.instance_labels)).sum():,} labelled)"
    if data.groups is not None:
        parts.append(f"{len(set(data.groups.tolist())):,} groups")
    return "data: " + ", ".join(parts)


def parameters(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in values.items())


def table(result: Result) -> str:
    """Each metric at each level that has labels: pooled, and its mean and spread over the folds."""
    metrics, several = result.metrics, len(result.folds) > 1
    levels = [level for level in LEVELS if f"{level}_accuracy" in metrics]

    def cells(name: str) -> list[str]:
        pooled = f"{metrics[name]:.3f}" if name in metrics else "-"
        spread = f"{metrics[f'{name}_mean']:.3f} ({metrics[f'{name}_std']:.3f})" if f"{name}_mean" in metrics else "-"
        return [pooled, spread] if several else [pooled]

    rows = [
        ["", *(cell for level in levels for cell in ([f"{level}s", "fold mean (sd)"] if several else [f"{level}s"]))]
    ]
    rows += [[name, *(cell for level in levels for cell in cells(f"{level}_{name}"))] for name in METRICS]
    return aligned(rows)


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        row[0].ljust(widths[0])
        + "".join(cell.rjust(width + 3) for cell, width in zip(row[1:], widths[1:], strict=True))
        for row in rows
    )
    return "\n" + "\n".join(lines) + "\n"
