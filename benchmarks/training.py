"""What the options of training give: positions, going on from a model, encoders in pieces, and the cost of watching.

- positions: three seeds of five folds, with default settings. torchmil's SmABMIL has the same folds, encoder, graph,
  scaling and Adam. Its instance score is its attention logit, as its `predict` gives it.
- going on: a model of 2,000 bags is trained further on 20 bags of a related task, over five seeds. The bags hold ten of
  scikit-learn's digits, and no image is in two of the three parts.
- patches: one epoch of a convolutional encoder, in a new process.
- watching: the share of the command `train`, without its imports, that is spent on the curves and the measurements.
"""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import nn

import milgpu
from benchmarks.tools import Row, Settings, in_new_process, timed
from milgpu.core.neighbours import Neighbours
from milgpu.core.splits import make_splits
from milgpu.learners import ABMIL, SmMIL
from milgpu.preprocessing.scaling import Scaler

PLACED = {"colon": ("colon/nuclei_features.parquet", ["x", "y"]), "rsna": ("sequences/rsna_ct.parquet", "position")}
Scores = tuple[np.ndarray, np.ndarray]  # of bags, and of instances


def _ours(kind: type[ABMIL], device: str, train: milgpu.Dataset, test: milgpu.Bags, seed: int) -> Scores:
    return kind(random_state=seed, threshold=None, device=device).fit(train.bags, train.y).bag_and_instance_scores(test)


def _torchmil(device: str, train: milgpu.Dataset, test: milgpu.Bags, seed: int) -> Scores:
    from torchmil.models import SmABMIL

    like = SmMIL()
    scaler = Scaler.fit(train.bags.x, "auto")

    def padded(bags: milgpu.Bags) -> tuple[torch.Tensor, ...]:
        x, mask = scaler(bags).to(device, torch.float32).to_padded()
        adjacency = x.new_zeros((*mask.shape, mask.shape[1]))
        for number, size in enumerate(bags.sizes):
            adjacency[number, :size, :size] = torch.tensor(Neighbours().means(bags[[number]]).toarray())
        return x, adjacency, mask

    torch.manual_seed(seed)
    encoder = nn.Sequential(*milgpu.nn.MLPEncoder(test.n_features, like.hidden, like.dropout))
    model = SmABMIL((test.n_features,), like.attention_width, feat_ext=encoder).to(device)
    optimizer = torch.optim.Adam(model.parameters(), like.lr, weight_decay=like.weight_decay, fused=True)
    x, adjacency, mask = padded(train.bags)
    y = torch.tensor(train.y, dtype=torch.float32, device=device)
    for _ in range(like.epochs):
        for batch in torch.randperm(len(y)).split(like.batch_size):
            n = train.bags.sizes[batch.numpy()].max()
            optimizer.zero_grad()
            _, losses = model.compute_loss(y[batch], x[batch, :n], adjacency[batch, :n, :n], mask[batch, :n])
            torch.stack(list(losses.values())).sum().backward()
            optimizer.step()
    x, adjacency, mask = padded(test)
    with torch.no_grad():
        bag_scores, attention = model.eval().predict(x, adjacency, mask, return_inst_pred=True)
    return bag_scores.cpu().numpy(), attention[mask].cpu().numpy()


def _aucs(fit_and_score: Any, data: milgpu.Dataset, first_seed: int) -> np.ndarray:
    """For each seed, the folds' mean AUC of bags, of all instances, and of instances within a bag."""
    figures = []
    for seed in range(first_seed, first_seed + 3):
        for train, test in make_splits(5, data.y, random_state=seed):
            held = data[test]
            assert held.instance_labels is not None
            bag_scores, scores = fit_and_score(data[train], held.bags, seed)
            by_bag = zip(*(np.split(own, held.bags.starts[1:]) for own in (held.instance_labels, scores)), strict=True)
            within = [roc_auc_score(labels, own) for labels, own in by_bag if len(set(labels)) == 2]
            figures.append(
                [roc_auc_score(held.y, bag_scores), roc_auc_score(held.instance_labels, scores), np.mean(within)]
            )
    return np.reshape(figures, (3, 5, 3)).mean(1)


def positions(settings: Settings) -> Iterator[Row]:
    contenders = {name: partial(_ours, kind, settings.device) for name, kind in (("sm_mil", SmMIL), ("abmil", ABMIL))}
    if importlib.util.find_spec("torchmil") and not settings.quick:
        contenders["torchmil"] = partial(_torchmil, settings.device)
    for name, (file, coords) in PLACED.items():
        path = Path(os.environ.get("MILGPU_DATA", ""), file)
        if not path.exists():
            print(f"{name} needs {file} under MILGPU_DATA", file=sys.stderr)
            continue
        data = milgpu.read(path, coords=coords)
        ours = None
        for contender, fit_and_score in contenders.items():
            seconds, aucs = timed(partial(_aucs, fit_and_score, data, settings.seed))
            ours = ours or seconds
            levels = zip(("bags", "instances", "within bags"), aucs.T, strict=True)
            note = "; ".join(f"{level} {own.mean():.3f} ({own.min():.3f} to {own.max():.3f})" for level, own in levels)
            yield Row(f"positions, {name}", contender, seconds, ours, note)


def _digit_bags(rows: np.ndarray, sought: list[int], count: int, rng: np.random.Generator) -> tuple[Any, np.ndarray]:
    """Bags of ten images. Each has one of the `sought` digits in turn, or none; its class is that place in the turn."""
    images, digits = load_digits(return_X_y=True)
    y = np.arange(count) % (len(sought) + 1)
    chosen = rng.choice(rows[~np.isin(digits[rows], sought)], (count, 10))
    for label, digit in enumerate(sought, 1):
        chosen[y == label, 0] = rng.choice(rows[digits[rows] == digit], (y == label).sum())
    return list(images[chosen]), y


def going_on(settings: Settings) -> Iterator[Row]:
    tasks = {"from the same digit": slice(0, 1), "from five classes, with its digit": slice(0, 4)}
    tasks["from five other classes"] = slice(1, 5)
    for task, part in tasks.items():
        aucs: dict[str, list[float]] = {}
        for seed in range(settings.seed, settings.seed + 5):
            rng = np.random.default_rng(seed)
            digits = rng.permutation(10).tolist()
            related, few, held_out = np.array_split(rng.permutation(1797), 3)
            plain: dict[str, Any] = {"random_state": seed, "threshold": None, "device": settings.device}
            source = ABMIL(**plain).fit(*_digit_bags(related, digits[part], 2000, rng))
            train, (bags, y) = _digit_bags(few, digits[:1], 20, rng), _digit_bags(held_out, digits[:1], 1000, rng)
            for name, start in (("fresh", None), ("init_from", source), ("and freeze", source)):
                model = ABMIL(init_from=start, freeze=name == "and freeze", **plain).fit(*train)
                aucs.setdefault(name, []).append(roc_auc_score(y, model.decision_function(bags)))
        for name, own in aucs.items():
            wins = np.greater(own, aucs["fresh"]).sum()
            yield Row(f"going on {task}", name, None, None, f"bag AUC {np.mean(own):.3f}; beats fresh in {wins} of 5")


def _convolutions(channels: int) -> nn.Module:
    layers = [nn.Conv2d(channels, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def _fit_patches(max_instances: int | None, device: str) -> float:
    bags = list(np.random.default_rng(0).integers(256, size=(6, 5000, 32, 32, 3), dtype=np.uint8))
    learner = ABMIL(encoder=_convolutions, epochs=1, max_instances=max_instances, device=device)
    return timed(partial(learner.fit, bags, [0, 1] * 3))[0]


def patches(settings: Settings) -> Iterator[Row]:
    ours = None
    for name, most in (("default", None), ("whole bags", 5000)):
        seconds, peak = in_new_process(_fit_patches, most, settings.device)
        ours = ours or seconds
        yield Row("6 bags of 5,000 patches of 32 by 32", name, seconds, ours, peak)


def _train(arguments: list[str]) -> None:
    from milgpu import train
    from milgpu.cli import command

    with TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):  # noqa: SIM117
        with mock.patch.object(sys, "argv", ["train", *arguments, f"hydra.run.dir={folder}"]):
            command.run(train.main)


def watching(settings: Settings) -> Iterator[Row]:
    from milgpu.report.watching import Watcher

    spent: list[float] = []

    def clocked(method: Any) -> Any:
        return lambda *arguments: spent.append(timed(partial(method, *arguments))[0])

    for job in ("learner=abmil", "learner=clam dataset=musk2", "learner=net dataset=elephant learner.validation=0.15"):
        run = partial(_train, [*job.split(), f"device={settings.device}"])
        run()
        spent.clear()
        with mock.patch.multiple(Watcher, network=clocked(Watcher.network), scalars=clocked(Watcher.scalars)):
            seconds, _ = timed(run)
        yield Row(job, "milgpu", seconds, seconds, f"watching takes {sum(spent) / seconds:.1%}")


def run(settings: Settings) -> Iterator[Row]:
    for task in (positions, going_on, patches, watching):
        if settings.task in task.__name__:
            yield from task(settings)
