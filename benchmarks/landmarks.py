"""Kernel learners on landmarks (C = 1, RBF): beside the exact fit and scikit-learn, at scale, and where they lose."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.kernel_approximation import Nystroem
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import milgpu
from benchmarks.tools import PLAIN, Row, Settings, in_new_process, load, planted, timed
from milgpu.learners import MISMO, SIL, MISVMBag

LANDMARKS = 500
SEEDS = 3
SIZES = (100_000, 1_000_000)
ADULT = {"table": "adult", "positives": 2, "size": 5}
# `LinearSVC` in both of its forms, each with the solver that it picks for it.
PEERS: dict[str, dict[str, Any]] = {"squared hinge": {"dual": False}, "hinge": {"loss": "hinge", "dual": True}}


def _instance_auc(test: milgpu.Dataset, scores: np.ndarray) -> float:
    return float(roc_auc_score(test.instance_labels, scores))


def _spread(values: list[float]) -> str:
    return f"{np.mean(values):.4f} ({min(values):.4f} to {max(values):.4f})"


def _adult(settings: Settings) -> Iterator[Row]:
    train = milgpu.fetch("uci", part="train", **ADULT)
    test = milgpu.fetch("uci", part="test", **ADULT)
    assert train.labels is not None
    title = f"SIL fit, Adult (2 of 5), {train.bags.n_instances:,} instances"
    seeds = range(settings.seed, settings.seed + SEEDS)
    small = planted(1000)
    assert small.labels is not None
    for landmarks in (None, LANDMARKS):  # loads compiled code
        SIL(landmarks=landmarks, device=settings.device, **PLAIN).fit(small.bags, small.labels)

    times = []
    aucs = []
    for seed in seeds:
        learner = SIL(landmarks=LANDMARKS, random_state=seed, device=settings.device, **PLAIN)
        times.append(timed(partial(learner.fit, train.bags, train.labels))[0])
        aucs.append(_instance_auc(test, learner.instance_scores(test.bags)))
    ours = float(np.median(times))
    yield Row(title, f"milgpu, {LANDMARKS} landmarks", ours, ours, f"instance AUC {_spread(aucs)}")

    seconds, exact = timed(partial(SIL(device=settings.device, **PLAIN).fit, train.bags, train.labels))
    auc = _instance_auc(test, exact.instance_scores(test.bags))
    yield Row(title, "milgpu, exact", seconds, ours, f"instance AUC {auc:.4f}")

    inherited = np.repeat(train.labels == exact.classes_[1], train.bags.sizes)
    for name, options in PEERS.items():
        times = []
        aucs = []
        for seed in seeds[:1] if settings.quick else seeds:
            nystroem = Nystroem(gamma=exact.expansion_.kernel.gamma, n_components=LANDMARKS, random_state=seed)
            peer = make_pipeline(StandardScaler(), nystroem, LinearSVC(random_state=seed, **options))
            times.append(timed(partial(peer.fit, train.bags.x.numpy(), inherited))[0])
            aucs.append(_instance_auc(test, peer.decision_function(test.bags.x.numpy())))
        seconds = float(np.median(times))
        yield Row(title, f"Nystroem and LinearSVC, {name}", seconds, ours, f"instance AUC {_spread(aucs)}")


def _fit_and_score(kind: type[SIL], instances: int, settings: Settings) -> tuple[float, float]:
    """The seconds of a fit, and its held-out instance AUC. Scoring all the training bags counts towards the peak."""
    data = planted(instances, seed=settings.seed)
    test = planted(10_000, seed=settings.seed + 1)
    assert data.labels is not None
    learner = kind(landmarks=LANDMARKS, random_state=settings.seed, device=settings.device, **PLAIN)
    seconds, _ = timed(partial(learner.fit, data.bags, data.labels))
    learner.bag_and_instance_scores(data.bags)
    return seconds, _instance_auc(test, learner.instance_scores(test.bags))


def _at_scale(settings: Settings) -> Iterator[Row]:
    for name, kind in (("SIL", SIL), ("MI-SVM", MISVMBag)):
        for size in SIZES:
            (seconds, auc), peak = in_new_process(_fit_and_score, kind, size, settings)
            note = f"{1e6 * seconds / size:.1f} s a million, {peak}, instance AUC {auc:.4f}"
            yield Row(f"{name} fit, {size:,} instances", f"milgpu, {LANDMARKS} landmarks", seconds, seconds, note)


def rare_witnesses(seed: int, n_bags: int = 60, size: int = 100, features: int = 10) -> milgpu.Dataset:
    """Gaussian bags. Every second one has one witness, from a tight cluster in the thick of the other instances."""
    rng = np.random.default_rng(seed)
    labels = np.arange(n_bags) % 2
    truth = np.repeat(labels, size) * (np.arange(n_bags * size) % size == 0)
    x = rng.standard_normal((n_bags * size, features))
    x[truth == 1] = 1 + 0.2 * x[truth == 1]
    return milgpu.Dataset(milgpu.Bags(x, np.full(n_bags, size)), labels, instance_labels=truth)


def _bag_auc(learner: SIL | MISVMBag | MISMO, data: milgpu.Dataset, seed: int) -> float:
    learner = learner.with_params({"random_state": seed})
    return milgpu.cross_validate(learner, data, 3, random_state=seed).metrics["bag_auc_pooled"]


def _accuracy(settings: Settings) -> Iterator[Row]:
    """The mean over the seeds of the bag AUC in 3-fold cross-validation, at C = 10."""
    seeds = range(settings.seed, settings.seed + SEEDS)
    public = [load("musk1"), load("elephant"), load("sival_bags", positive=1, negative=2)]
    tasks = [(name, data, factor) for name, data in public for factor in (1, 10)]
    tasks.append(("rare witnesses", rare_witnesses(settings.seed), 5))
    for name, data, factor in tasks:
        for kind in (SIL, MISVMBag, MISMO):
            notes = []
            for landmarks in (None, LANDMARKS, 50):
                learner = kind(
                    10.0, gamma=factor / data.bags.n_features, landmarks=landmarks, device=settings.device, **PLAIN
                )
                notes.append(
                    f"{landmarks or 'exact'}: {np.mean([_bag_auc(learner, data, seed) for seed in seeds]):.3f}"
                )
            yield Row(f"bag AUC, {name}, gamma {factor} / features", kind.__name__, None, None, ", ".join(notes))


def run(settings: Settings) -> Iterator[Row]:
    yield from _adult(settings)
    yield from _at_scale(settings)
    if not settings.quick:
        yield from _accuracy(settings)
