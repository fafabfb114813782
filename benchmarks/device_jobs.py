"""The jobs that `scripts/gpu-check` times on a card and on its CPU: milgpu's part of each suite that uses a device.

They stand in order of importance. After them comes a cross-validation of each learner with its defaults.
"""

import inspect
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import milgpu
from benchmarks import deep, folds, logistic, path, slides, tools
from benchmarks.tools import PLAIN, planted, search_task, timed
from milgpu.core.metrics import auc
from milgpu.learners import ABMIL, LEARNERS, MILR, SIL, MISVMBag, MISVMInstance, SILLogistic

REPEAT_BELOW = 4  # seconds. A job as short as this is run again, since starting up would be much of its first time.

load = cache(tools.load)
Work = Callable[[], str]  # it says what came out, so that two devices can be seen to agree


@dataclass(frozen=True)
class Job:
    """Something to time.

    Attributes
    ----------
    title : str
        It begins with the suite's name.
    setting : callable
        From a device's name to a context that gives the work.
    target : str
        What an H100 should reach.
    on_cpu : bool
        Whether the CPU does it too.
    """

    title: str
    setting: Callable[[str], Any]
    target: str = ""
    on_cpu: bool = True


@contextmanager
def _search(kind: Any, dataset: str | int, candidates: Any, device: str) -> Iterator[Work]:
    name, data = load(dataset) if isinstance(dataset, str) else ("generated", planted(dataset))
    labels = np.asarray(data.labels)
    drawn, splits = search_task(data, 0)
    search = milgpu.BagSearchCV(kind(device=device, **PLAIN), candidates or drawn, splits)
    yield lambda: f"best AUC {search.fit(data.bags, labels).best_score_:.3f} on {name}"


@contextmanager
def _fit(kind: Any, instances: int, landmarks: int | None, device: str) -> Iterator[Work]:
    data = planted(instances)
    test = planted(1000, seed=1)
    learner = kind(device=device, landmarks=landmarks, **PLAIN)

    def work() -> str:
        scores = learner.fit(data.bags, np.asarray(data.labels)).instance_scores(test.bags)
        return f"instance AUC {auc(np.asarray(test.instance_labels), scores):.3f}"

    yield work


@contextmanager
def _cross_validation(kind: Any, n_folds: int, n_candidates: int, device: str) -> Iterator[Work]:
    name, data = load("musk1")
    learner = kind(device=device, **PLAIN)
    estimator = milgpu.BagSearchCV(learner, n_candidates, 5) if n_candidates else learner
    yield lambda: f"bag AUC {milgpu.cross_validate(estimator, data, n_folds).metrics['bag_auc']:.3f} on {name}"


@contextmanager
def _epoch(workload: str, batch: int, device: str) -> Iterator[Work]:
    epoch = deep.CONTENDERS["milgpu"](*deep.generated(workload), batch, device)
    yield lambda: f"loss {epoch():.3f}"


@contextmanager
def _slides(device: str) -> Iterator[Work]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        slides.write_slides(folder, count=20)
        data = milgpu.read(folder, labels=folder / "labels.csv", positive="tumour")
        learner = ABMIL(epochs=3, batch_size=1, device=device, **PLAIN)
        yield lambda: f"loss {learner.fit(data.bags, np.asarray(data.labels)).history_[-1, 0]:.3f}"


def _path_of(costs: np.ndarray) -> list[dict[str, float]]:
    return [{"C": C} for C in costs.tolist()]


JOBS = [
    Job("search: SIL, SIVAL", partial(_search, SIL, "sival_bags", None)),
    Job("large: SIL, 100,000 instances", partial(_fit, SIL, 100_000, None), "1.5 s"),
    Job("folds: abmil, 10 folds", partial(_cross_validation, ABMIL, 10, 0), "an eighth of the next row"),
    Job("folds: abmil, fold by fold", partial(_cross_validation, folds.looped(ABMIL), 10, 0), on_cpu=False),
    Job("landmarks: SIL, 1,000,000 on 2,000", partial(_fit, SIL, 1_000_000, 2000), "5 s"),
    Job("logistic: sil_logistic, Elephant", partial(_search, SILLogistic, "elephant", _path_of(logistic.COSTS))),
    Job("logistic: MILR, Elephant", partial(_search, MILR, "elephant", _path_of(logistic.COSTS))),
    Job("alternating: mi-SVM, Elephant", partial(_search, MISVMInstance, "elephant", None)),
    Job("alternating: MI-SVM, Elephant", partial(_search, MISVMBag, "elephant", None)),
    Job("sparse_svms: MissSVM, Elephant", partial(_search, LEARNERS["MissSVM"], "elephant", None)),
    Job("slides: abmil, 3 epochs of 0.8 GB", _slides),
    Job("deep: an epoch of small bags", partial(_epoch, "small", 32)),
    Job("deep: an epoch of large bags", partial(_epoch, "large", 8)),
    Job("search: SIL, nested, Musk1", partial(_cross_validation, SIL, 10, 20)),
    Job("path: SIL, Elephant", partial(_search, SIL, "elephant", _path_of(path.COSTS))),
    Job("growth: SIL search, 10,000 instances", partial(_search, SIL, 10_000, None)),
    *(
        Job(f"classical: {name}, 3 folds", partial(_cross_validation, kind, 3, 0))
        for name, kind in LEARNERS.items()
        if "device" in inspect.signature(kind).parameters
    ),
]


def insist_on_triton() -> None:
    """From now on a failed launch is an error, so that the slow path is never timed in its place."""
    warnings.filterwarnings("error", "Triton cannot run")


def start(device: str) -> None:
    """Make a new process ready for `measure`."""
    insist_on_triton()
    torch.zeros(1, device=device).item()


def measure(number: int, device: str) -> tuple[float, str]:
    """The seconds of `JOBS[number]` on a device, once started, and what came out."""
    with JOBS[number].setting(device) as work:
        seconds, outcome = timed(work)
        return timed(work) if seconds < REPEAT_BELOW else (seconds, outcome)
