"""A kernel fit to many labels at once, against one fit for each label.

The tasks are the 13 bird species, and the 10 digits in random bags. Each seed draws 80% of the bags.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_digits

import milgpu
from benchmarks.tools import PLAIN, Row, Settings, timed
from milgpu.learners import MISMO, SIL, BagClassifier, MISVMBag

SEEDS = 3
BAG_SIZE = 4  # of digits


def run(settings: Settings) -> Iterator[Row]:
    tasks: dict[str, Callable[[], milgpu.Dataset]] = {
        "birds": partial(milgpu.fetch, "birds", species="all"),
        "digits": _digits,
    }
    for task, load in tasks.items():
        if settings.task not in task:
            continue
        data = load()
        for kind in (MISMO, SIL, MISVMBag):
            learner = kind(device=settings.device, **PLAIN)
            clone(learner).fit(data.bags[:50], data.y[:50])  # compiles
            seeds = range(settings.seed, settings.seed + SEEDS)
            together, apart = np.median([_seconds(learner, data, seed) for seed in seeds], 0)
            yield Row(f"{task}, {kind.__name__}", "all labels at once", together, together)
            yield Row(f"{task}, {kind.__name__}", "a fit for each", apart, together)


def _seconds(learner: BagClassifier, data: milgpu.Dataset, seed: int) -> tuple[float, float]:
    data = data[np.random.default_rng(seed).random(len(data)) < 0.8]
    binary = learner.with_params({"target": "classes"})
    together, _ = timed(lambda: learner.fit(data.bags, data.y))
    apart, _ = timed(lambda: [binary.fit(data.bags, labels) for labels in data.y.T])
    return together, apart


def _digits() -> milgpu.Dataset:
    x, digits = load_digits(return_X_y=True)
    rows = np.random.default_rng(0).permutation(len(x) // BAG_SIZE * BAG_SIZE).reshape(-1, BAG_SIZE)
    labels = (digits[rows][:, :, None] == np.arange(10)).any(1)
    return milgpu.Dataset(list(x[rows]), labels.astype(np.int64), target="multilabel")
