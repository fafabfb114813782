"""An epoch of one network, beside torchmil and beside its five large matrix products alone.

The network is Linear, ReLU, gated attention of width 128 and one logit, under Adam in float32; and in milgpu also
with the default precision. Bag sizes are log-normal with sigma 1. On the CPU everyone has one thread, and is timed in
CPU seconds.
Contenders take turns, and each has the median of its epochs after the first: ten, as a shared machine's speed drifts,
but three for torchmil on large bags, or its only one at batch 32. Memory is measured apart, in a new process: its peak
in training, less that before.
"""

import importlib.util
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.tools import Row, Settings, in_new_process, peak_bytes, threads
from milgpu import Bags
from milgpu.fitting.pools import Pool
from milgpu.learners import ABMIL, DeepLearner
from milgpu.learners.base import Job
from milgpu.training import Trainer
from milgpu.training.device_stack import DeviceStack
from milgpu.training.eager import EagerSteps

ATTENTION = 128
# Bags, their median and greatest size, features, and the width of the embeddings.
WORKLOADS = {"small": (2000, 20, 10**6, 166, 128), "large": (60, 2000, 15_000, 512, 256)}
Epoch = Callable[[], float]


def generated(workload: str) -> tuple[Bags, np.ndarray, int]:
    """A workload's bags, their labels, and the width of its embeddings."""
    (count, median, most, features, width), rng = WORKLOADS[workload], np.random.default_rng(0)
    sizes = np.clip(rng.lognormal(np.log(median), 1, count).round().astype(np.int64), 1, most)
    return Bags(rng.standard_normal((sizes.sum(), features), dtype=np.float32), sizes), np.arange(count) % 2, width


def new_trainer(learner: DeepLearner, bags: Bags, y: np.ndarray) -> Trainer:
    """The trainer that `learner.fit` would run without validation bags, so that its epochs can be taken one by one."""
    job = Job.on_all(learner, bags, y, validation=np.zeros(len(y), bool))
    task = Pool(bags, job).task(job)
    return next(task.learner._trainers(bags, task, None))


def _milgpu(bags: Bags, y: np.ndarray, width: int, batch: int, device: str, precision: str = "float32") -> Epoch:
    plain: dict[str, Any] = {"dropout": 0.0, "weight_decay": 0.0, "scale": None, "precision": precision}
    plain["epochs"] = 1000  # more than are timed
    learner = ABMIL(hidden=(width,), attention_width=ATTENTION, batch_size=batch, lr=1e-4, device=device, **plain)
    trainer = new_trainer(learner, bags, y)
    steps = EagerSteps(trainer) if device == "cpu" else DeviceStack([trainer])  # as in a fit

    def epoch() -> float:
        (values,) = steps.train(lambda: None)
        trainer.record(values)
        return values["loss/training"]

    return epoch


def _torchmil(bags: Bags, y: np.ndarray, width: int, batch: int, device: str) -> Epoch:
    from tensordict import TensorDict
    from torchmil.data import collate_fn
    from torchmil.models import ABMIL as Peer

    encoder = torch.nn.Sequential(torch.nn.Linear(bags.n_features, width), torch.nn.ReLU())
    model = Peer((bags.n_features,), ATTENTION, gated=True, feat_ext=encoder).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    items: Any = [TensorDict({"X": x, "Y": torch.tensor(label)}) for x, label in zip(bags, y, strict=True)]
    loader = torch.utils.data.DataLoader(items, batch, shuffle=True, collate_fn=collate_fn)

    def epoch() -> float:
        for padded in loader:
            padded = padded.to(device)
            optimizer.zero_grad()
            (loss,) = model.compute_loss(padded["Y"], padded["X"], padded["mask"])[1].values()
            loss.backward()
            optimizer.step()
        return loss.item()

    return epoch


def _floor(bags: Bags, y: np.ndarray, width: int, batch: int, device: str) -> Epoch:
    """Both layers forward, both weights' gradients, and the embeddings' gradient: bag by bag, or a batch at once."""
    step = 1 if np.median(bags.sizes) > 1000 else batch
    parts = bags.x.to(device).split(np.add.reduceat(bags.sizes, np.arange(0, len(bags), step)).tolist())
    first, second = torch.randn(width, bags.n_features, device=device), torch.randn(2 * ATTENTION, width, device=device)
    most = max(map(len, parts))
    embeddings, gates, back = (torch.zeros(most, columns, device=device) for columns in (width, 2 * ATTENTION, width))

    def epoch() -> float:
        for x in parts:
            h = torch.mm(x, first.T, out=embeddings[: len(x)])
            g = torch.mm(h, second.T, out=gates[: len(x)])
            gradients = g.T @ h, torch.mm(g, second, out=back[: len(x)]).T @ x
        return float(gradients[1][0, 0])

    return epoch


CONTENDERS: dict[str, Callable[..., Epoch]] = {
    "milgpu": _milgpu,
    "precision=auto": partial(_milgpu, precision="auto"),
    "torchmil": _torchmil,
    "floor": _floor,
}


def _growth(contender: str, workload: str, batch: int) -> float:
    torch.set_num_threads(1)
    bags, y, width = generated(workload)
    tiny = Bags(bags.x[:600], [300, 300])
    CONTENDERS[contender](tiny, y[:2], width, batch, "cpu")()  # loads the code
    before = peak_bytes()
    epoch = CONTENDERS[contender](bags, y, width, batch, "cpu")
    for _ in range(2 if contender == "milgpu" else 1):
        epoch()
    return (peak_bytes() - before) / 1e6


def _seconds(workload: str, batch: int, settings: Settings) -> dict[str, float]:
    peer = ["torchmil"] if importlib.util.find_spec("torchmil") else []
    clock = time.process_time if settings.device == "cpu" else time.perf_counter
    names, data = (
        ["milgpu", "precision=auto", "floor", *(peer if (workload, batch) != ("large", 8) else [])],
        generated(workload),
    )
    epochs = {name: CONTENDERS[name](*data, batch, settings.device) for name in names}
    times: dict[str, list[float]] = {name: [] for name in names}
    turns = dict.fromkeys(names, 4 if settings.quick else 11)
    if workload == "large":
        turns["torchmil"] = 1 if batch == 32 else 4
    for turn in range(turns["milgpu"]):
        for name in names:
            if turn < turns[name]:
                start = clock()
                epochs[name]()
                times[name].append(clock() - start)
    return {name: float(np.median(taken[1:] or taken)) for name, taken in times.items()}


def run(settings: Settings) -> Iterator[Row]:
    all_threads = threads()
    for workload, batch in (("small", 32), ("large", 1), ("large", 8), ("large", 32)):
        torch.set_num_threads(1 if settings.device == "cpu" else all_threads)
        try:
            seconds = _seconds(workload, batch, settings)
        finally:
            torch.set_num_threads(all_threads)
        for name in seconds:
            note = f"milgpu takes {seconds['milgpu'] / seconds[name]:.2f} times this" if name == "floor" else ""
            if settings.device == "cpu" and not settings.quick and name != "floor":
                note = f"memory grew by {in_new_process(_growth, name, workload, batch)[0]:.0f} MB"
            yield Row(f"epoch, {workload} bags, batch {batch}", name, seconds[name], seconds["milgpu"], note)
