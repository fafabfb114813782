"""The jobs that `scripts/gpu-check` times, and their targets on an H100. No learner here fits cuts.

A job's `prepare` takes a device's name and a scale, which is 1 for the whole job. It makes the data and gives the work.
"""

import inspect
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import pandas as pd
import torch

import milgpu
from benchmarks import logistic, path, tools
from benchmarks.tools import planted, search_task, timed
from milgpu.core.metrics import auc
from milgpu.data.raw.encoders import Encoder
from milgpu.learners import ABMIL, LEARNERS, MILR, SIL, Auto, MissSVM, MISVMBag, MISVMInstance, SILLogistic, TransMIL
from milgpu.runtime import monitor

FEWEST_BAGS = 40  # at any scale, so that ten folds have both classes
SLIDES = 96
PATCHES = 847_000  # of all the slides, which take 3.5 GB
SLIDE_FEATURES = 1024
EPOCHS = 12  # of which the median is taken
TORCHMIL_EPOCH = 0.31  # seconds on an H100 for such slides, at batch 1, with all of them on the card
PUBLIC: dict[str, tuple[str, dict[str, Any]]] = {
    "SIVAL": ("sival_bags", {}),
    "a harder SIVAL pair": ("sival_bags", {"positive": "cokecan", "negative": "wd40can"}),
    "birds": ("birds", {}),
    "Musk1": ("musk1", {}),
    "Elephant": ("elephant", {}),
}


class Timing(NamedTuple):
    """A job's seconds, and what came out, by which two devices can be seen to agree."""

    seconds: float
    outcome: str


Work = Callable[[], Timing]


@dataclass(frozen=True)
class Job:
    """Something to time.

    Attributes
    ----------
    title : str
    prepare : callable
        From a device's name and a scale to the work.
    target : float or None
        The most seconds that an H100 should take.
    speedup : float or None
        How many times as fast as its CPU the card should be, however short the job is.
    on_cpu : bool
        Whether the CPU can do it too, in the time that there is.
    warm_up : float
        The scale of the run that comes before the timed one. It is less than 1 only for a job that is long.
    limit : float
        The seconds after which either run is stopped.
    """

    title: str
    prepare: Callable[[str, float], Work]
    target: float | None = None
    speedup: float | None = None
    on_cpu: bool = True
    warm_up: float = 1.0
    limit: float = 40.0


def _timing(function: Callable[[], str]) -> Work:
    return lambda: Timing(*timed(function))


@cache
def _public(title: str, scale: float) -> tuple[str, milgpu.Dataset]:
    """A share of a public set's bags, with as many of each class, or of the generated bags that stand in for them."""
    name, options = PUBLIC[title]
    found, data = tools.load(name, **options)
    if scale < 1:
        count = max(FEWEST_BAGS, round(scale * len(data))) // 2
        data = data[np.concatenate([np.flatnonzero(data.y == label)[:count] for label in (0, 1)])]
    return "" if found == name else " on generated bags", data


def _search(kind: Any, title: str, costs: np.ndarray | None, device: str, scale: float) -> Work:
    """20 random candidates, or a path of costs, on 5 folds."""
    remark, data = _public(title, scale)
    drawn, splits = search_task(data, 0)
    candidates = drawn if costs is None else [{"C": C} for C in costs.tolist()]
    search = milgpu.BagSearchCV(kind(device=device, threshold=None), candidates, splits)
    return _timing(lambda: f"best AUC {search.fit(data.bags, data.y).best_score_:.3f}{remark}")


def _folds(kind: Any, title: str, n_folds: int, device: str, scale: float, nested: bool = False) -> Work:
    remark, data = _public(title, scale)
    learner = kind(device=device, threshold=None)
    data = tools.as_needed_by(learner, data)
    if nested:
        learner = milgpu.BagSearchCV(learner, search_task(data, 0)[0], 5)
    return _timing(lambda: f"bag AUC {milgpu.cross_validate(learner, data, n_folds).metrics['bag_auc']:.3f}{remark}")


def _auto(device: str, scale: float) -> Work:
    remark, data = _public("Musk1", scale)
    learner = Auto(device=device, threshold=None)
    return _timing(lambda: f"{len(learner.fit(data.bags, data.y).members_)} members{remark}")


def _large_fit(kind: Any, instances: int, features: int, device: str, scale: float, **parameters: Any) -> Work:
    data = planted(max(round(scale * instances), 1000), features)
    test = planted(1000, features, seed=1)
    learner = kind(device=device, threshold=None, **parameters)

    def work() -> Timing:
        seconds, model = timed(partial(learner.fit, data.bags, data.y))
        quality = auc(np.asarray(test.instance_labels), model.instance_scores(test.bags))
        return Timing(seconds, f"instance AUC {quality:.3f}")

    return work


@cache
def _slides(scale: float) -> milgpu.Dataset:
    """Slides of log-normal sizes. In every second one, a tenth of the patches are shifted in 32 features."""
    shares = np.random.default_rng(0).lognormal(0, 0.5, SLIDES)
    sizes = np.ceil(scale * PATCHES * shares / shares.sum()).astype(np.int64)
    x = np.empty((sizes.sum(), SLIDE_FEATURES), np.float32)
    labels = np.arange(SLIDES) % 2

    def fill(number: int, slide: np.ndarray) -> None:
        np.random.default_rng(number).standard_normal(dtype=np.float32, out=slide)
        slide[: len(slide) // 10, :32] += labels[number]

    with ThreadPoolExecutor(tools.threads()) as threads:
        list(threads.map(fill, range(SLIDES), np.split(x, np.cumsum(sizes)[:-1])))
    return milgpu.Dataset(milgpu.Bags(x, sizes), labels)


class _EpochClock(monitor.Monitor):
    """Notes when each epoch's loss is known, for which the host must have waited for the device."""

    def __init__(self) -> None:
        self.ends: dict[int, float] = {}

    def scalar(self, tag: str, value: float, step: int) -> None:
        self.ends.setdefault(step, time.perf_counter())


def _epoch(batch_size: int, device: str, scale: float) -> Work:
    data = _slides(scale)
    learner = ABMIL(epochs=EPOCHS, batch_size=batch_size, validation=0, device=device, threshold=None)

    def work() -> Timing:
        clock = _EpochClock()
        with monitor.watch(clock):
            learner.fit(data.bags, data.y)
        seconds = float(np.median(np.diff(list(clock.ends.values()))))
        return Timing(seconds, f"torchmil's epoch on an H100 is {TORCHMIL_EPOCH / seconds:.1f} times as long")

    return work


def _folds_from_files(device: str, scale: float) -> Work:
    """The files are in the system's page cache, and each run opens them anew."""
    data = _slides(scale)
    folder = Path(tempfile.mkdtemp())  # inside the check's own folder, which goes at the end
    for number, slide in enumerate(data.bags):
        with h5py.File(folder / f"slide_{number}.h5", "w") as file:
            file["features"] = slide.numpy()
    labels = pd.DataFrame({"slide_id": [f"slide_{number}" for number in range(len(data.y))], "label": data.y})
    learner = ABMIL(device=device, threshold=None)

    def work() -> str:
        result = milgpu.cross_validate(learner, milgpu.read(folder, labels=labels), 5)
        return f"bag AUC {result.metrics['bag_auc']:.3f}"

    return _timing(work)


def _transmil(device: str, scale: float) -> Work:
    """Each run takes other slides, since a library may plan its work anew for each size."""
    data = _slides(scale)
    firsts = iter(range(0, SLIDES, 8))
    learner = TransMIL(epochs=1, validation=0, device=device, threshold=None)

    def work() -> Timing:
        some = data[next(firsts) + np.arange(8)]
        seconds, model = timed(partial(learner.fit, some.bags, some.y))
        return Timing(seconds, f"loss {model.history_[-1, 0]:.3f}")

    return work


def _tiles(device: str, scale: float) -> Work:
    """The layers of a ViT-L/16, with random weights, in the batches of `extract_images`."""
    with torch.device(device):
        layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, activation="gelu", batch_first=True, norm_first=True)
        layers = torch.nn.TransformerEncoder(layer, max(1, round(24 * scale)), enable_nested_tensor=False)
        module = _VisionTransformer(torch.nn.Conv2d(3, 1024, 16, 16), layers)
    encoder = Encoder.of(module, 224, None, torch.device(device))
    batches = np.random.default_rng(0).integers(256, size=(4, max(1, round(32 * scale)), 224, 224, 3), dtype=np.uint8)
    return _timing(lambda: f"{sum(len(encoder(tiles)) for tiles in batches)} tiles")


class _VisionTransformer(torch.nn.Module):
    def __init__(self, embedding: torch.nn.Module, layers: torch.nn.Module) -> None:
        super().__init__()
        self.embedding = embedding
        self.layers = layers

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.layers(self.embedding(pixels).flatten(2).transpose(1, 2)).mean(1)


_large = partial(Job, on_cpu=False)

# Those on which a card is most easily held up, by the host or by one slow problem.
FIRST = [
    Job("SIL search, SIVAL", partial(_search, SIL, "SIVAL", None), target=0.7, speedup=2),
    Job("SIL search, a harder SIVAL pair", partial(_search, SIL, "a harder SIVAL pair", None), speedup=1),
    Job("SIL search, nested in 10 folds, SIVAL", partial(_folds, SIL, "SIVAL", 10, nested=True), speedup=1),
    _large("SIL search, 10,232 bird segments", partial(_search, SIL, "birds", None), warm_up=0.4),
    Job("SIL, a path of 20 values of C, SIVAL", partial(_search, SIL, "SIVAL", path.COSTS), speedup=1),
    _large("exact SIL, 30,000 by 512", partial(_large_fit, SIL, 30_000, 512)),
    _large("exact SIL, 100,000 by 30", partial(_large_fit, SIL, 100_000, 30), target=1.5),
    Job("abmil, 10 folds, Musk1", partial(_folds, ABMIL, "Musk1", 10), speedup=1),
    Job("abmil, 10 folds, Elephant", partial(_folds, ABMIL, "Elephant", 10), target=0.7, speedup=1),
    _large("abmil, an epoch of 96 slides, batch 1", partial(_epoch, 1), target=TORCHMIL_EPOCH / 7),
    _large("abmil, an epoch of 96 slides, batch 8", partial(_epoch, 8), target=TORCHMIL_EPOCH / 20),
    _large("abmil, 5 folds from 3.5 GB of files", _folds_from_files, target=4.0),
    _large("transmil, one epoch on 8 slides of new sizes", _transmil),
    _large("milr, ten million instances", partial(_large_fit, MILR, 10_000_000, 30), target=1.0),
    Job("auto, one fit, Musk1", _auto, speedup=1),
    _large("128 tiles through a ViT-L", _tiles),
]
OTHERS = [
    _large("SIL, 1,000,000 on 2,000 landmarks", partial(_large_fit, SIL, 1_000_000, 30, landmarks=2000), target=5.0),
    Job("sil_logistic search, Elephant", partial(_search, SILLogistic, "Elephant", logistic.COSTS), limit=10),
    Job("milr search, Elephant", partial(_search, MILR, "Elephant", logistic.COSTS), limit=10),
    *(
        Job(f"{kind.__name__} search, Elephant", partial(_search, kind, "Elephant", None), limit=10)
        for kind in (MISVMInstance, MISVMBag, MissSVM)
    ),
    *(
        Job(f"{name}, 5 folds, SIVAL", partial(_folds, kind, "SIVAL", 5), limit=6)
        for name, kind in LEARNERS.items()
        if "device" in inspect.signature(kind).parameters and kind not in (ABMIL, Auto, TransMIL)
    ),
]
# It takes as long as all the first jobs together, so it gets the time that is left.
LAST = [_large("exact SIL, a million by 30", partial(_large_fit, SIL, 1_000_000, 30), warm_up=0.05, limit=200)]
