"""The search of the suite `search`, on dense tasks with few equal rows, beside `SVC` on precomputed kernels."""

from collections.abc import Callable, Iterator
from functools import partial

import milgpu
from benchmarks.panel import TASKS as PANEL
from benchmarks.peers import agreement, precomputed
from benchmarks.search import ours, summary
from benchmarks.tools import PLAIN, Row, Settings, timed
from milgpu.learners import SIL

TASKS: dict[str, Callable[[], milgpu.Dataset]] = {
    "Tiger": lambda: milgpu.fetch("tiger"),
    "digits": lambda: milgpu.fetch("digits"),
    "a third of the bird songs": lambda: PANEL["bird 3"](0)[::3],
    "a seventh of the colon images": lambda: PANEL["colon nuclei"](0)[::7],
    "Fox": lambda: milgpu.fetch("fox"),
    "a fifth of the head CTs": lambda: PANEL["head CT"](0)[::5],
}


def run(settings: Settings) -> Iterator[Row]:
    ratios = {}
    for task in [task for task in TASKS if settings.task in task]:
        data = TASKS[task]()
        workload = f"SIL search, {task} ({data.bags.n_instances:,} instances)"
        seconds, aucs = ours(SIL(device=settings.device, **PLAIN), data, settings.seed)
        yield Row(workload, f"milgpu, {settings.device}", seconds, seconds, f"best AUC {aucs.max():.3f}")
        taken, theirs = timed(partial(precomputed, data, settings.seed, settings.limit))
        yield Row(workload, "precomputed", taken, seconds, agreement(theirs, aucs))
        ratios[task] = [taken / seconds]
    yield from summary(ratios)
