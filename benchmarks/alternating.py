"""The search of `search.py` for mi-SVM and MI-SVM on Elephant, against the same algorithms looped over `SVC`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.svm import SVC

import milgpu
from benchmarks.search import agreement, looped, ours, start_workers
from benchmarks.tools import Row, Settings, load, standardised, threads, timed
from milgpu.learners import MISVMBag, MISVMInstance

MAX_ITER = 200


def _best_rows(scores: np.ndarray, bag: np.ndarray) -> np.ndarray:
    order = np.lexsort((-scores, bag))
    return order[np.unique(bag[order], return_index=True)[1]]


def instance_svm(x: np.ndarray, y: np.ndarray, bag: np.ndarray, **parameters: Any) -> SVC:
    """mi-SVM, for rows with inherited labels `y` and bag numbers `bag`."""
    labels, rows = y.copy(), np.flatnonzero(y)
    seen: set[bytes] = set()
    while labels.tobytes() not in seen and len(seen) < MAX_ITER:
        seen.add(labels.tobytes())
        model = SVC(**parameters).fit(x, labels)
        scores = model.decision_function(x[rows])
        labels[rows] = scores > 0
        labels[rows[_best_rows(scores, bag[rows])]] = 1
    return model


def bag_svm(x: np.ndarray, y: np.ndarray, bag: np.ndarray, **parameters: Any) -> SVC:
    """MI-SVM from the centroids and from SIL's best instances; the lower objective wins."""
    negatives, inside, owner = x[y == 0], x[y == 1], bag[y == 1]
    centroids = np.stack([inside[owner == number].mean(0) for number in np.unique(owner)])
    labels, ends = np.repeat([0, 1], [len(negatives), len(centroids)]), []
    for first in ((np.vstack([negatives, centroids]), labels), (x, y)):
        model, seen = SVC(**parameters).fit(*first), set()
        while (chosen := _best_rows(model.decision_function(inside), owner)).tobytes() not in seen:
            seen.add(chosen.tobytes())
            model = SVC(**parameters).fit(np.vstack([negatives, inside[chosen]]), labels)
        beta = model.dual_coef_[0]
        objective = np.abs(beta).sum() - beta @ model.decision_function(model.support_vectors_) / 2
        ends.append((objective, model))
    return min(ends, key=lambda end: end[0])[1]


def _peer(algorithm: Any, data: milgpu.Dataset, seed: int) -> np.ndarray:
    (x, y), bag = standardised(data), data.bags.index.numpy()

    def score(candidate: dict[str, Any], train: np.ndarray, test: np.ndarray) -> np.ndarray:
        return algorithm(x[train], y[train], bag[train], **candidate).decision_function(x[test])

    return looped(data, seed, score, threads())


def run(settings: Settings) -> Iterator[Row]:
    name, data = load("elephant")
    for title, learner, algorithm in (("mi-SVM", MISVMInstance, instance_svm), ("MI-SVM", MISVMBag, bag_svm)):
        title = f"{title} search, {name}"
        seconds, aucs = ours(learner(device=settings.device), data, settings.seed)
        yield Row(title, f"milgpu, {settings.device}", seconds, seconds, f"best AUC {aucs.max():.3f}")
        start_workers()
        taken, theirs = timed(partial(_peer, algorithm, data, settings.seed))
        yield Row(title, "loop over SVC", taken, seconds, agreement(theirs, aucs))
