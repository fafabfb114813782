"""How one fit's time and memory grow at ten times the bags, mostly from 200 to 2,000 bags of ten in 30 features.

Each fit has default settings, no cuts, and a process of its own. Memory is what it adds to the process's peak. The
positive instances overlap the others, so trees and rule sets grow with the data.
"""

import warnings
from collections.abc import Iterator
from functools import partial

import milgpu
from benchmarks.tools import Row, Settings, in_new_process, peak_bytes, planted, timed
from milgpu import learners

BAGS = (200, 2000)
FEWER_BAGS = {"stmil": (50, 500), "miss_svm": (50, 500)}  # each of their rounds is a whole SVM
SIZE = 10
LEARNERS = {
    "apr": learners.APR(),
    "miti": learners.MITI(),
    "miri": learners.MIRI(),
    "id3_mi": learners.ID3MI(),
    "ripper_mi": learners.RIPPERMI(),
    "mi_ensemble": learners.MIEnsemble(learners.MITI(), 5),
    "dd_svm": learners.DDSVM(),
    "blum_kalai": learners.BlumKalai(),
    "smil": learners.SMIL(),
    "sbmil": learners.SbMIL(),
    "stmil": learners.StMIL(),
    "miss_svm": learners.MissSVM(),
}


def _fit(name: str, n_bags: int, seed: int) -> tuple[float, float, float]:
    """The seconds, the megabytes, and the AUC on new bags."""
    learner = LEARNERS[name].without_cuts()
    small, data, new = (planted(count * SIZE, size=SIZE, seed=seed + n) for n, count in enumerate((20, n_bags, 200)))
    with warnings.catch_warnings(action="ignore"):
        learner.fit(small.bags, small.y)  # loads compiled code
        before = peak_bytes()
        seconds, _ = timed(partial(learner.fit, data.bags, data.y))
    return seconds, (peak_bytes() - before) / 1e6, milgpu.evaluate(learner, new).metrics["bag_auc"]


def run(settings: Settings) -> Iterator[Row]:
    for name in LEARNERS:
        if settings.peer in name:
            counts = FEWER_BAGS.get(name, BAGS)
            fits = [in_new_process(_fit, name, n_bags, settings.seed)[0] for n_bags in counts]
            for n_bags, (seconds, megabytes, auc) in zip(counts, fits, strict=True):
                yield Row(name, f"{n_bags:,} bags", seconds, fits[0][0], f"{megabytes:.0f} MB, bag AUC {auc:.2f}")
