"""The default learners on twelve tasks with true instance labels, beside what an analyst would do with LightGBM.

Each figure is a mean over three folds. `--task` and `--peer` choose tasks and learners. It needs the public data.

aggregates   LightGBM on each bag's least, mean and greatest values and its size. An instance is a bag of one.
inherited    LightGBM on instances that take their bags' labels. A bag scores as its best instance.

The task "sparse rows" gives the time and the memory of one fit to 100,000 rows of 50,000 columns.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

import lightgbm
import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.metrics import average_precision_score, roc_auc_score

import milgpu
from benchmarks.tools import Row, Settings, in_new_process, threads, timed
from milgpu.core.splits import make_splits
from milgpu.learners import MILR, Auto, BoostedTrees


def payments(seed: int) -> milgpu.Dataset:
    return milgpu.read(payments_table(seed))


def payments_table(seed: int, accounts: int = 6000) -> pd.DataFrame:
    """A raw table, with a time stamp, 4,000 shops and gaps. One account in fifty has one stolen payment."""
    rng = np.random.default_rng(seed)
    sizes = 1 + rng.lognormal(2.5, 1.3, accounts).astype(int).clip(max=4000)
    account = np.arange(accounts).repeat(sizes)
    place = np.arange(len(account)) - (sizes.cumsum() - sizes)[account]
    is_stolen = (place == 0) & (account % 50 == 0)

    def mostly(if_stolen: Any, otherwise: Any) -> np.ndarray:
        return np.where(is_stolen & (rng.random(len(account)) < 0.7), if_stolen, otherwise)

    draw = partial(rng.normal, size=len(account))
    hours = 24 * rng.integers(120, size=len(account)) + mostly(draw(2.5, 1.5), draw(14, 4)) % 24
    shops = mostly(500 + 100 * rng.integers(25, size=len(account)), (4000 ** rng.random(len(account))).astype(int))
    table = {
        "bag": account,
        "instance_label": is_stolen.astype(int),
        "when": pd.Timestamp("2026-01-01") + pd.to_timedelta(hours, "h"),
        "shop": np.char.add("shop ", shops.astype(str)),
        "price": np.exp(mostly(draw(5.5, 0.8), draw(3, 1))),
        "abroad": mostly(draw() > -0.7, draw() > 1.6),
        "km": np.where(draw() > 1.2, np.nan, np.exp(mostly(draw(5, 1), draw(2, 1.4)))),
    }
    return pd.DataFrame(table)


def rare_cells(seed: int, patients: int = 40, size: int = 5000) -> milgpu.Dataset:
    """Patients differ in their mix of eight kinds of cell. In half of them, 1% are raised in three of 20 markers."""
    rng = np.random.default_rng(seed)
    truth = np.outer(np.arange(patients) % 2, np.arange(size) % 100 == 0)
    kinds = np.array([rng.choice(8, size, p=mix) for mix in rng.dirichlet([8] * 8, patients)]) * (1 - truth)
    x = rng.normal(0, 1.5, (8, 20))[kinds] + rng.normal(0, 0.2, (patients, 1, 20)) + rng.normal(size=(*truth.shape, 20))
    x[..., :3] += 2.5 * truth[..., None]
    return milgpu.Dataset(list(x), truth.max(1), instance_labels=truth.ravel())


def needles(seed: int, count: int = 100, size: int = 1000) -> milgpu.Dataset:
    """Noise, in which one instance of every other bag is far out in five of 20 features."""
    truth = np.outer(np.arange(count) % 2, np.arange(size) == 0)
    x = np.random.default_rng(seed).normal(size=(count, size, 20)) + 4 * truth[..., None] * (np.arange(20) < 5)
    return milgpu.Dataset(list(x), truth.max(1), instance_labels=truth.ravel())


def _local(name: str, *ignore: str) -> milgpu.Dataset:
    return milgpu.read(Path(os.environ["MILGPU_DATA"], name), ignore=ignore)


TASKS: dict[str, Callable[[int], milgpu.Dataset]] = {
    "digits": lambda _: milgpu.fetch("digits"),
    "hockey": lambda _: milgpu.fetch("hockey"),
    "spam": lambda _: milgpu.fetch("uci_mi", table="spam", positives=1, size=10),
    "adult": lambda _: milgpu.fetch("uci_mi", table="adult", positives=1, size=10)[::3],
    "bird 3": lambda _: milgpu.fetch("birds", species=3),
    "bird 8": lambda _: milgpu.fetch("birds", species=8),
    "head CT": lambda _: _local("sequences/rsna_ct.parquet", "position"),
    "apnea": lambda _: _local("sequences/apnea_ecg.parquet", "position"),
    "colon nuclei": lambda _: _local("colon/nuclei_features.parquet", "x", "y"),
    "payments": payments,
    "rare cells": rare_cells,
    "needles": needles,
}


class Analyst:
    """LightGBM's classifier with its defaults, and with text of many levels as a category."""

    def __init__(self, on_aggregates: bool) -> None:
        self.on_aggregates = on_aggregates

    def _rows(self, bags: milgpu.Bags) -> np.ndarray:
        x = bags.x.numpy()
        if not self.on_aggregates:
            return x
        means = np.add.reduceat(np.nan_to_num(x), bags.starts) / bags.sizes[:, None]
        return np.column_stack([np.fmin.reduceat(x, bags.starts), means, np.fmax.reduceat(x, bags.starts), bags.sizes])

    def fit(self, bags: milgpu.Bags, y: np.ndarray) -> Self:
        hashes = [bags.schema.features()[column]["count"] for column in bags.schema.hashed if not self.on_aggregates]
        self.model = lightgbm.LGBMClassifier(n_jobs=threads(), verbose=-1)
        self.model.fit(self._rows(bags), y if self.on_aggregates else y.repeat(bags.sizes), categorical_feature=hashes)
        return self

    def bag_and_instance_scores(self, bags: milgpu.Bags) -> tuple[Any, Any]:
        instances: Any = self.model.predict(self._rows(bags.singletons()), raw_score=True)
        if self.on_aggregates:
            return self.model.predict(self._rows(bags), raw_score=True), instances
        return np.maximum.reduceat(instances, bags.starts), instances


def run(settings: Settings) -> Iterator[Row]:
    with warnings.catch_warnings(action="ignore"):  # of the tables' heavy tails
        rows = list(_on_tasks(settings))
    yield from rows
    if settings.task in "sparse rows":
        for kind in (MILR, BoostedTrees, Auto):
            if settings.peer in kind.__name__:
                (seconds, figures), peak = in_new_process(_on_sparse_rows, kind, settings.seed)
                yield Row("sparse rows", kind.__name__, seconds, None, f"{_in_words(figures)}, {peak}")


def _on_tasks(settings: Settings) -> Iterator[Row]:
    shared: dict[str, Any] = {"device": settings.device}
    learners = {
        "Auto": Auto(**shared),
        "Auto for instances": Auto("instances", **shared),
        "BoostedTrees": BoostedTrees(**shared),
        "MILR": MILR(**shared),
        "LightGBM, aggregates": Analyst(on_aggregates=True),
        "LightGBM, inherited": Analyst(on_aggregates=False),
    }
    tasks = {name: load(settings.seed) for name, load in TASKS.items() if settings.task in name}
    for name, learner in learners.items():
        if settings.peer not in name or not tasks:
            continue
        outcomes = []
        for task, data in tasks.items():
            outcomes.append(timed(partial(_measured, learner, data, settings.seed)))
            yield Row(task, name, outcomes[-1][0], None, _in_words(outcomes[-1][1]))
        times, figures = zip(*outcomes, strict=True)
        yield Row("all tasks", name, sum(times), None, _in_words(np.mean(figures, 0)))


def _measured(learner: Any, data: milgpu.Dataset, seed: int, fitted_folds: int = 3) -> np.ndarray:
    """The bags' AUC and the instances' average precision."""
    figures = []
    for train, test in make_splits(3, data.y, random_state=seed)[:fitted_folds]:
        held_out = data[test]
        whole, instances = learner.fit(data.bags[train], data.y[train]).bag_and_instance_scores(held_out.bags)
        truth = np.asarray(held_out.instance_labels, float)
        known = ~np.isnan(truth)
        figures.append([roc_auc_score(held_out.y, whole), average_precision_score(truth[known], instances[known])])
    return np.mean(figures, 0)


def _on_sparse_rows(kind: type, seed: int, n_rows: int = 150_000, width: int = 50_000) -> tuple[float, np.ndarray]:
    """One fit to 100,000 rows of 30 words, in bags of 20. A positive row has three of 50 telling words."""
    rng = np.random.default_rng(seed)
    truth = (np.arange(n_rows) % 40 == 0).astype(int)
    words = (width ** rng.random((n_rows, 30))).astype(int)
    words[truth == 1, :3] = rng.integers(2000, 2050, (truth.sum(), 3))
    x = scipy.sparse.csr_array((np.ones(words.size), (np.arange(n_rows).repeat(30), words.ravel())), (n_rows, width))
    data = milgpu.Dataset(milgpu.Bags.from_rows(x, np.arange(n_rows) // 20), truth[::20], instance_labels=truth)
    return timed(partial(_measured, kind(), data, seed, fitted_folds=1))


def _in_words(figures: np.ndarray) -> str:
    return f"bag AUC {figures[0]:.3f}, instance AP {figures[1]:.3f}"
