"""Which learners find what is rare: held-out bag AUC on planted data, as the median and the worst of five seeds.

Instances are Gaussian noise in 20 features. One in each positive bag is shifted by 4 in five of them. Every learner
has its defaults, and is tested on 100 new bags, half of them positive. The seconds are those of a median fit.
"""

import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
from sklearn.metrics import roc_auc_score

import milgpu
from benchmarks.tools import Row, Settings, as_needed_by, standalone_learners, timed
from milgpu.learners import ABMIL, DD, EMDD, MILR, BagClassifier, MISVMBag, Net

FEATURES = 20
SEEDS = 5
EVERY = {name: kind() for name, kind in standalone_learners().items()}
FOR_LARGE_BAGS = {
    "Net": Net(),
    "Net, max": Net(aggregator="max"),
    "ABMIL": ABMIL(),
    "MILR": MILR(),
    "MISVMBag, 200 landmarks": MISVMBag(landmarks=200),
    "DD": DD(),
    "EMDD": EMDD(),
}
# The number of bags, of positive bags, and of instances in a bag; and the learners.
TASKS = {
    "1% positive bags": ((500, 5, 10), EVERY),
    "1 instance in 100": ((60, 30, 100), EVERY),
    "1 instance in 1,000": ((100, 50, 1000), FOR_LARGE_BAGS),
}


def run(settings: Settings) -> Iterator[Row]:
    for task, (shape, learners) in TASKS.items():
        for name, learner in learners.items():
            if settings.task in task and settings.peer in name:
                seeds = range(settings.seed, settings.seed + SEEDS)
                seconds, aucs = np.transpose([_trial(learner, shape, seed, settings.device) for seed in seeds])
                yield Row(task, name, float(np.median(seconds)), None, f"{np.median(aucs):.2f}, worst {aucs.min():.2f}")


def _trial(learner: BagClassifier, shape: tuple[int, int, int], seed: int, device: str) -> tuple[float, float]:
    rng = np.random.default_rng(seed)
    train = as_needed_by(learner, _planted(*shape, rng))
    test = as_needed_by(learner, _planted(100, 50, shape[2], rng))
    seeded = {"random_state": seed} if "random_state" in learner.get_params() else {}
    model = learner.without_cuts().with_params({"device": device} | seeded)  # cuts change no AUC
    with warnings.catch_warnings(action="ignore"):  # those that fail rightly warn
        seconds, _ = timed(partial(model.fit, train.bags, train.y))
    return seconds, roc_auc_score(test.labels, model.decision_function(test.bags))


def _planted(n_bags: int, n_positive: int, size: int, rng: np.random.Generator) -> milgpu.Dataset:
    x = rng.standard_normal((n_bags, size, FEATURES), dtype=np.float32)
    labels = rng.permutation(n_bags) < n_positive
    x[labels, rng.integers(size, size=n_positive), :5] += 4
    return milgpu.Dataset(list(x), labels)
