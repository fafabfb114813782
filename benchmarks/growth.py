"""How the search of `search.py` grows with the number of instances, on SIVAL's first classes against its last."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import milgpu
from benchmarks.peers import agreement, start_workers, svc
from benchmarks.search import ours
from benchmarks.tools import PLAIN, Row, Settings, in_new_process, load, planted, timed
from milgpu.learners import SIL

SIZES = (1000, 2000, 5000, 10_000)
LARGEST_FOR_SVC = 2000


def run(settings: Settings) -> Iterator[Row]:
    name, _ = load("sival_bags")
    for size in SIZES:
        data = _sival(size) if name == "sival_bags" else planted(size)
        title = f"SIL search, {len(data.bags.x):,} instances"
        (seconds, aucs), peak = in_new_process(ours, SIL(device=settings.device, **PLAIN), data, settings.seed, 1)
        yield Row(title, f"milgpu, {settings.device}", seconds, seconds, peak)
        if size <= LARGEST_FOR_SVC and not settings.quick:
            start_workers()
            time, theirs = timed(partial(svc, data, settings.seed))
            yield Row(title, "SVC", time, seconds, agreement(theirs, aucs))


def _sival(instances: int) -> milgpu.Dataset:
    pairs = [milgpu.fetch("sival_bags", positive=number, negative=26 - number) for number in (1, 2, 3)]
    whole = milgpu.Dataset([bag for pair in pairs for bag in pair.bags], np.concatenate([p.labels for p in pairs]))
    order = np.random.default_rng(0).permutation(len(whole))
    return whole[order[np.cumsum(whole.bags.sizes[order]) <= instances]]
