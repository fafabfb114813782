"""The search of `search.py` for mi-SVM and MI-SVM on Elephant, against the same algorithms looped over `SVC`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.svm import SVC

import milgpu
from benchmarks.peers import agreement, looped, start_workers
from benchmarks.search import ours
from benchmarks.tools import PLAIN, Row, Settings, load, standardised, timed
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


def _sil_witnesses(x: np.ndarray, y: np.ndarray, bag: np.ndarray, **parameters: Any) -> np.ndarray:
    """SIL's best instance of each positive bag. Of those that tie on the margin, the one with the least alpha."""
    model = SVC(**parameters).fit(x, y)
    alpha = np.zeros(len(x))
    alpha[model.support_] = np.abs(model.dual_coef_[0])
    positive = y == 1
    order = np.lexsort((-model.decision_function(x[positive]), alpha[positive], bag[positive]))
    return order[np.unique(bag[positive][order], return_index=True)[1]]


def bag_svm(x: np.ndarray, y: np.ndarray, bag: np.ndarray, **parameters: Any) -> SVC:
    """MI-SVM from the centroids and from SIL's best instances; the lower objective wins."""
    negatives = x[y == 0]
    candidates = x[y == 1]
    owner = bag[y == 1]
    centroids = np.stack([candidates[owner == number].mean(0) for number in np.unique(owner)])
    labels = np.repeat([0, 1], [len(negatives), len(centroids)])
    from_centroids = SVC(**parameters).fit(np.vstack([negatives, centroids]), labels)
    ends = []
    for chosen in (
        _best_rows(from_centroids.decision_function(candidates), owner),
        _sil_witnesses(x, y, bag, **parameters),
    ):
        seen = set()
        while chosen.tobytes() not in seen:
            seen.add(chosen.tobytes())
            model = SVC(**parameters).fit(np.vstack([negatives, candidates[chosen]]), labels)
            chosen = _best_rows(model.decision_function(candidates), owner)
        beta = model.dual_coef_[0]
        objective = np.abs(beta).sum() - beta @ model.decision_function(model.support_vectors_) / 2
        ends.append((objective, model))
    return min(ends, key=lambda end: end[0])[1]


def _peer(algorithm: Any, data: milgpu.Dataset, seed: int) -> np.ndarray:
    (x, y), bag = standardised(data), data.bags.index.numpy()

    def score(candidate: dict[str, Any], train: np.ndarray, test: np.ndarray) -> np.ndarray:
        return algorithm(x[train], y[train], bag[train], **candidate).decision_function(x[test])

    return looped(data, seed, score)


def run(settings: Settings) -> Iterator[Row]:
    name, data = load("elephant")
    for title, learner, algorithm in (("mi-SVM", MISVMInstance, instance_svm), ("MI-SVM", MISVMBag, bag_svm)):
        title = f"{title} search, {name}"
        seconds, aucs = ours(learner(device=settings.device, **PLAIN), data, settings.seed)
        yield Row(title, f"milgpu, {settings.device}", seconds, seconds, f"best AUC {aucs.max():.3f}")
        start_workers()
        taken, theirs = timed(partial(_peer, algorithm, data, settings.seed))
        yield Row(title, "loop over SVC", taken, seconds, agreement(theirs, aucs))
