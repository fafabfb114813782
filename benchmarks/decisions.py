"""From scores to decisions. `--task` chooses among these parts, of which the first three need the public data.

points       What the operating points reach on fresh bags, in the mean over three folds of each task of the panel.
suggestions  The held-out instance AP of boosted trees, before and after 100 instances of the training bags get their
             true labels. Those are suggested, or drawn at random from the positive bags. Five seeds of three folds.
smoothing    The held-out instance AUC, pooled and within bags, with true and with shuffled positions. Three seeds of
             five folds.
reasons      How often a witness's top reason is one of the three planted features of 30, over three seeds. If shap is
             installed, it explains the same scores against the same typical instance.
page         The time and the size of the page of a million instances.
"""

import importlib.util
import os
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.metrics import average_precision_score, roc_auc_score

import milgpu
from benchmarks.panel import TASKS
from benchmarks.tools import Row, Settings, timed
from milgpu.core.splits import make_splits
from milgpu.learners import MILR, SIL, BoostedTrees, Net, Smoothed, Thresholded

POINTS = {"recall": 0.9, "precision": 0.9, "budget": 0.1}
LABELLED = 100
PLACED = {
    "colon nuclei": ("colon/nuclei_features.parquet", ["x", "y"]),
    "head CT": ("sequences/rsna_ct.parquet", ["position"]),
    "apnea": ("sequences/apnea_ecg.parquet", ["position"]),
}
PLANTED = 3


def run(settings: Settings) -> Iterator[Row]:
    for part in (points, suggestions, smoothing, reasons, page):
        if settings.task in part.__name__:
            with warnings.catch_warnings(action="ignore"):  # of the tables' heavy tails
                rows = list(part(settings))
            yield from rows


def points(settings: Settings) -> Iterator[Row]:
    tasks = {name: load(settings.seed) for name, load in TASKS.items()}
    for kind in (BoostedTrees, MILR):
        for method, level in POINTS.items():
            learner = Thresholded(kind(device=settings.device), method, level=level)
            reached = {}
            for name, data in tasks.items():
                result = milgpu.cross_validate(learner, data, cv=3, random_state=settings.seed)
                reached[name] = (result.operating_point() or {}).get(method, np.nan)
            each = ", ".join(f"{name} {value:.2f}" for name, value in reached.items())
            note = f"mean {np.nanmean(list(reached.values())):.3f}: {each}"
            yield Row(f"a {method} of {level}", kind.__name__, None, None, note)


def suggestions(settings: Settings) -> Iterator[Row]:
    learner = BoostedTrees(device=settings.device)
    table = {}
    for name, load in TASKS.items():
        figures = []
        for seed in range(settings.seed, settings.seed + 5):
            data = load(seed)
            for train, test in make_splits(3, data.y, random_state=seed):
                figures.append(_taught(learner, data[train], data[test], seed))
        table[name] = np.mean(figures, 0)
    table["all tasks"] = np.mean(list(table.values()), 0)
    for name, (before, at_random, suggested) in table.items():
        note = f"instance AP {before:.3f}, at random {at_random - before:+.3f}, suggested {suggested - before:+.3f}"
        yield Row(f"{LABELLED} labels, {name}", "BoostedTrees", None, None, note)


def _taught(learner: Any, train: milgpu.Dataset, test: milgpu.Dataset, seed: int) -> list[float]:
    """The test bags' instance AP with no annotations, with random ones, and with suggested ones."""
    models = [clone(learner).fit(train.bags, train.y)]
    in_positive_bags = np.flatnonzero(train.y.repeat(train.bags.sizes))
    at_random = np.random.default_rng(seed).permutation(in_positive_bags)[:LABELLED]
    for chosen in (at_random, milgpu.suggest(models[0], train, LABELLED, seed)):
        annotations = np.full(train.bags.n_instances, np.nan)
        annotations[chosen] = np.asarray(train.instance_labels, float)[chosen]
        models.append(clone(learner).fit(train.bags, train.y, annotations=annotations))
    truth = np.asarray(test.instance_labels, float)
    known = ~np.isnan(truth)
    return [average_precision_score(truth[known], model.instance_scores(test.bags)[known]) for model in models]


def smoothing(settings: Settings) -> Iterator[Row]:
    for name, (path, coords) in PLACED.items():
        data = milgpu.read(Path(os.environ["MILGPU_DATA"], path), coords=coords)
        for kind in (BoostedTrees, MILR):
            seeds = range(settings.seed, settings.seed + 3)
            figures = np.mean([_smoothed(kind(device=settings.device), data, seed) for seed in seeds], 0)
            cases = zip(("plain", "smoothed", "shuffled"), figures, strict=True)
            note = "; ".join(f"{case} {pooled:.3f}, within bags {within:.3f}" for case, (pooled, within) in cases)
            yield Row(f"smoothing, {name}", kind.__name__, None, None, note)


def _smoothed(learner: Any, data: milgpu.Dataset, seed: int) -> np.ndarray:
    """The instance AUC, pooled and within bags, of the learner, of it smoothed, and of that on shuffled positions."""
    bags = data.bags
    assert data.coords is not None
    order = np.lexsort([np.random.default_rng(seed).random(bags.n_instances), bags.index.numpy()])
    cases = [(learner, bags), (Smoothed(learner), bags), (Smoothed(learner), bags.with_coords(data.coords[order]))]
    figures = []
    for train, test in make_splits(5, data.y, data.groups, random_state=seed):
        truth = np.asarray(data[test].instance_labels, float)
        ends = bags.sizes[test].cumsum()[:-1]
        for model, own in cases:
            scores = clone(model).fit(own[train], data.y[train]).instance_scores(own[test])
            by_bag = zip(np.split(truth, ends), np.split(scores, ends), strict=True)
            within = [roc_auc_score(labels, own_scores) for labels, own_scores in by_bag if 0 < labels.mean() < 1]
            figures.append([roc_auc_score(truth, scores), np.mean(within)])
    return np.reshape(figures, (-1, len(cases), 2)).mean(0)


def planted(seed: int, count: int = 300, size: int = 10, width: int = 30) -> milgpu.Dataset:
    """Noise, in units from 0.1 to 100. The witness of every other bag is raised by 2.5 deviations in three features."""
    rng = np.random.default_rng(seed)
    truth = np.outer(np.arange(count) % 2, np.arange(size) == 0)
    x = rng.normal(size=(count, size, width)) + 2.5 * truth[..., None] * (np.arange(width) < PLANTED)
    return milgpu.Dataset(list(x * 10 ** rng.uniform(-1, 2, width)), truth.max(1), instance_labels=truth.ravel())


def reasons(settings: Settings) -> Iterator[Row]:
    for kind in (MILR, SIL, BoostedTrees, Net):
        hits = []
        for seed in range(settings.seed, settings.seed + 3):
            data = planted(seed, 600)
            model = kind(device=settings.device).fit(data.bags[:300], data.y[:300])
            witnesses = data.bags[300:].singletons()[np.asarray(data[300:].instance_labels) == 1]
            seconds, shares = timed(partial(milgpu.reasons, model, witnesses), 3)
            hits.append(np.mean(shares.to_numpy().argmax(1) < PLANTED))
        error = np.abs(shares.sum(axis=1) + shares.attrs["baseline"] - model.instance_scores(witnesses)).max()
        way = "exact" if shares.attrs["is_exact"] else "estimated"
        note = f"planted {np.mean(hits):.1%}, {way}, adds up to {error:.0e}"
        yield Row(f"reasons of {kind.__name__}", "milgpu", seconds, None, note)
        if importlib.util.find_spec("shap"):
            typical = np.median(data.bags[:300].x.numpy(), 0, keepdims=True)
            peer_seconds, theirs = timed(partial(_by_shap, model, witnesses.x.numpy(), typical), 3)
            note = f"correlation with ours {np.corrcoef(theirs.ravel(), shares.to_numpy().ravel())[0, 1]:.4f}"
            yield Row(f"reasons of {kind.__name__}", "shap, one order and its reverse", peer_seconds, seconds, note)


def _by_shap(model: Any, x: np.ndarray, typical: np.ndarray) -> np.ndarray:
    shap = importlib.import_module("shap")
    explainer = shap.PermutationExplainer(lambda rows: model.instance_scores([rows]), typical, seed=0)
    return explainer(x, max_evals=2 * x.shape[1] + 1, silent=True).values


def page(settings: Settings) -> Iterator[Row]:
    for size in (10, 10_000):
        data = planted(settings.seed, 1_000_000 // size, size)
        frame = pd.DataFrame(data.bags.x.numpy()).add_prefix("feature ")
        frame = frame.assign(bag=data.bags.index.numpy(), instance_label=data.instance_labels)
        data = milgpu.read(frame.assign(site=frame.bag % 7), subgroup="site")
        result = milgpu.cross_validate(MILR(device=settings.device), data, cv=3, keep_models=True)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "report.html")
            seconds, _ = timed(partial(result.to_html, path))
            yield Row(f"a page, in bags of {size:,}", "milgpu", seconds, None, f"{path.stat().st_size / 1e6:.2f} MB")
