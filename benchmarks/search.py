"""A 5-fold search over 20 random (C, gamma) for SIL: milgpu's one batch against 100 fits of each peer.

Everyone has the same folds, candidates, scaling, tolerance (1e-3) and cores, and ends with the held-out bags' AUC.
Gram matrices count. milgpu's time includes its refit on all bags, which the peers are spared.

Each data set is searched with three seeds. All peers run until one has finished a seed; the fastest of them runs on the
rest, and the summary is of its time over milgpu's. `--quick` takes two data sets, one seed and `SVC` alone.

The peers take an hour or more on two cores, most of it on SIVAL. `--task` and `--peer` narrow the suite, and `--limit`
stops peers early. A stopped peer counts with the time that it has taken so far, which understates milgpu's lead.
"""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.stats import gmean

import milgpu
from benchmarks.peers import agreement, installed_peers, start_workers, svc
from benchmarks.tools import PLAIN, Row, Settings, in_new_process, load, search_task, timed
from milgpu.learners import SIL, BagClassifier

TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "Musk1": ("musk1", {}),
    "Elephant": ("elephant", {}),
    "mutagenesis": ("mutagenesis", {}),
    "hockey": ("hockey", {}),
    "SIVAL, first pair": ("sival_bags", {}),
    "SIVAL, second pair": ("sival_bags", {"positive": "cokecan", "negative": "wd40can"}),
}
QUICK_TASKS = ("SIVAL, first pair", "Musk1")
SEEDS = 3
FEW_INSTANCES = 1000  # below this a peer's search is short, and is timed three times


def ours(learner: BagClassifier, data: milgpu.Dataset, seed: int, repeats: int = 3) -> tuple[float, np.ndarray]:
    """The median time after a run that loads compiled code, and each candidate's mean AUC."""
    assert data.labels is not None
    fit = partial(milgpu.BagSearchCV(learner, *search_task(data, seed)).fit, data.bags, data.labels)
    fit()
    seconds, search = timed(fit, repeats)
    return seconds, search.cv_results_["mean_test_score"]


def run(settings: Settings) -> Iterator[Row]:
    """A row for each task, seed and contender, then the summary."""
    ratios: dict[str, list[float]] = {}
    for task in QUICK_TASKS if settings.quick else TASKS:
        if settings.task not in task:
            continue
        name, options = TASKS[task]
        found, data = load(name, **options)
        title = task if found == name else f"{task}, {found}"
        peers = {"SVC": svc} if settings.quick else installed_peers()
        peers = {peer: search for peer, search in peers.items() if settings.peer in peer}
        if not peers:
            sys.exit(f"error: no installed peer has {settings.peer!r} in its name")
        for seed in range(settings.seed, settings.seed + (1 if settings.quick else SEEDS)):
            workload = f"SIL search, {title}, seed {seed}"
            (seconds, aucs), peak = in_new_process(ours, SIL(device=settings.device, **PLAIN), data, seed)
            yield Row(workload, f"milgpu, {settings.device}", seconds, seconds, f"best AUC {aucs.max():.3f}, {peak}")
            if settings.device != "cpu":
                on_host, theirs = ours(SIL(device="cpu", **PLAIN), data, seed)
                yield Row(workload, "milgpu, cpu", on_host, seconds, agreement(theirs, aucs))
            standing = {}  # of each peer: the candidates that it left undone, and its time
            for peer, search in peers.items():
                start_workers()
                repeats = 3 if data.bags.n_instances < FEW_INSTANCES else 1
                taken, theirs = timed(partial(search, data, seed, settings.limit), repeats)
                standing[peer] = (np.isnan(theirs).sum(), taken)
                yield Row(workload, peer, taken, seconds, agreement(theirs, aucs))
            fastest = min(standing, key=standing.__getitem__)
            undone, _ = standing[fastest]
            if not undone:
                peers = {fastest: peers[fastest]}
            ratios.setdefault(title, []).append(min(taken for _, taken in standing.values()) / seconds)
    if not ratios:
        sys.exit(f"error: no task has {settings.task!r} in its name")
    yield from summary(ratios)


def summary(ratios: dict[str, list[float]]) -> Iterator[Row]:
    """From each task's ratios to its fastest peer, one for each seed: their geometric means, and the worst case."""
    for title, own in ratios.items():
        yield Row(f"SIL search, {title}", "fastest peer", None, None, _spread(own))
    worst = min(ratios, key=lambda title: min(ratios[title]))
    everything = [ratio for own in ratios.values() for ratio in own]
    yield Row("SIL search, all tasks", "fastest peer", None, None, f"{_spread(everything)}; worst on {worst}")


def _spread(ratios: list[float]) -> str:
    return f"{gmean(ratios):.1f} times milgpu's time in geometric mean, from {min(ratios):.1f} to {max(ratios):.1f}"
