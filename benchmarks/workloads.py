"""Work that any release can do, as a script: `python workloads.py NAME ARGUMENTS` prints its measurements as JSON.

It imports nothing but milgpu's released names, so `PYTHONPATH` decides which checkout is timed. Each workload first
runs on a small scale, which loads compiled code.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import milgpu
from milgpu.learners import ABMIL, MILR, Net

NETWORKS = {"abmil": ABMIL, "net": Net}
Work = Callable[[], float]  # it gives a bag AUC


def without_cuts(learner: Any) -> Any:
    """The learner with `threshold=None`, if its release has that, so that every release does the same work."""
    return learner.set_params(threshold=None) if "threshold" in learner.get_params() else learner


def milr_search(dataset: str, link: str, seed: int, device: str) -> Work:
    """20 values of C, from 0.001 to 100, on 5 folds, and the refit."""
    data = milgpu.fetch(dataset)
    labels = np.asarray(data.labels)
    learner = without_cuts(MILR(link=link, device=device))
    learner.fit(data.bags, labels)
    search = milgpu.BagSearchCV(learner, [{"C": C} for C in np.logspace(-3, 2, 20)], 5, random_state=seed)
    return lambda: search.fit(data.bags, labels).best_score_


def cross_validation(dataset: str, network: str, seed: int, device: str) -> Work:
    """Ten folds of a network."""
    data = milgpu.fetch(dataset)
    learner = without_cuts(NETWORKS[network](device=device, random_state=seed))
    milgpu.cross_validate(learner.with_params({"epochs": 1}), data, 2)
    return lambda: milgpu.cross_validate(learner, data, 10, random_state=seed).metrics["bag_auc"]


def nested_search(dataset: str, network: str, seed: int, device: str) -> Work:
    """3 outer folds, 4 candidates and 3 inner folds."""
    data = milgpu.fetch(dataset)
    learner = without_cuts(NETWORKS[network](device=device, random_state=seed))
    milgpu.cross_validate(learner.with_params({"epochs": 1}), data, 2)
    candidates = [{"lr": lr, "dropout": dropout} for lr in (2e-4, 1e-3) for dropout in (0.0, 0.5)]
    search = milgpu.BagSearchCV(learner, candidates, 3, random_state=seed)
    return lambda: milgpu.cross_validate(search, data, 3, random_state=seed).metrics["bag_auc"]


def large_bags(dataset: str, network: str, seed: int, device: str) -> Work:
    """30 epochs on 32 generated bags of about 3,000 instances and 1,024 features. The AUC is of 16 other bags."""
    rng = np.random.default_rng(seed)
    bags = [rng.standard_normal((size, 1024), np.float32) for size in rng.lognormal(7.8, 0.7, 48).astype(int)]
    for x in bags[1::2]:
        x[: len(x) // 20, :32] += 1
    data = milgpu.Dataset(bags, np.arange(48) % 2)
    train, test = data[:32], data[32:]
    learner = without_cuts(NETWORKS[network](device=device, random_state=seed))
    learner.with_params({"epochs": 1}).fit(train.bags, train.labels)
    return lambda: milgpu.evaluate(learner.fit(train.bags, train.labels), test).metrics["bag_auc"]


def one_fit(dataset: str, name: str, settings: dict[str, Any], seed: int, device: str) -> Work:
    """A learner, by its class's name, on all the bags. The AUC is that of its training bags."""
    data = milgpu.fetch(dataset)
    learner = getattr(milgpu.learners, name)(**settings, device=device, random_state=seed)
    learner.fit(data.bags[::8], np.asarray(data.labels)[::8])
    return lambda: milgpu.evaluate(learner.fit(data.bags, data.labels), data).metrics["bag_auc"]


WORKLOADS: dict[str, Callable[..., Work]] = {
    workload.__name__: workload for workload in (milr_search, cross_validation, nested_search, large_bags, one_fit)
}


def measure(name: str, arguments: list[Any]) -> dict[str, Any]:
    """A workload's time and AUC, and the package that did it."""
    work = WORKLOADS[name](*arguments)
    start = time.perf_counter()
    auc = work()
    return {"seconds": time.perf_counter() - start, "auc": float(auc), "package": milgpu.__file__}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], json.loads(sys.argv[2]))))
