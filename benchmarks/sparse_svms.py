"""The search of `search.py` for sMIL, sbMIL and MissSVM, against the same algorithms looped over `SVC`.

`SVC` has one margin for each class, so it expresses sMIL only where all bags have one size, and stMIL never. The data
are therefore bags of ten: digits, and spam. A bag's mean needs a precomputed kernel; other rounds take the features.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

import milgpu
from benchmarks.alternating import MAX_ITER
from benchmarks.peers import agreement, looped, start_workers
from benchmarks.search import ours
from benchmarks.tools import PLAIN, Row, Settings, standardised, timed
from milgpu.learners import SMIL, MissSVM, SbMIL, StMIL

Scorer: TypeAlias = Callable[[np.ndarray], np.ndarray]
TASKS: dict[str, dict[str, Any]] = {
    "digits": {"name": "digits"},
    "spam": {"name": "uci_mi", "table": "spam", "positives": 1, "size": 10},
}
SEEDS = 2


def _on_means(x: np.ndarray, y: np.ndarray, bag: np.ndarray, C: float, gamma: float, tol: float) -> Scorer:
    """A balanced SVM of the positive bags' means against the negative instances. The bags have one size."""
    size = np.count_nonzero(bag == bag[0])
    rows = np.concatenate([x[y == 1], x[y == 0]])
    n_positive = int(y.sum())

    def mixed(values: np.ndarray) -> np.ndarray:
        return np.concatenate([values[:n_positive].reshape(-1, size, values.shape[1]).mean(1), values[n_positive:]])

    gram = mixed(mixed(rbf_kernel(rows, gamma=gamma)).T)
    labels = np.arange(len(gram)) < n_positive // size
    model = SVC(C=C, kernel="precomputed", class_weight="balanced", tol=tol).fit(gram, labels)
    return lambda new: model.decision_function(mixed(rbf_kernel(rows, new, gamma=gamma)).T)


def smil(x: np.ndarray, y: np.ndarray, bag: np.ndarray, C: float, gamma: float, tol: float = 1e-3) -> Scorer:
    """With bags of n, the margins `2 / n - 1` and 1 are those of an ordinary SVM, shrunk by n and shifted."""
    size = np.count_nonzero(bag == bag[0])
    scorer = _on_means(x, y, bag, C * size, gamma, tol * size)
    return lambda new: (scorer(new) + 1) / size - 1


def sbmil(x: np.ndarray, y: np.ndarray, bag: np.ndarray, C: float, gamma: float, tol: float = 1e-3) -> Scorer:
    """With as many positive instances as positive bags."""
    rows = np.flatnonzero(y)
    best_first = rows[np.argsort(-smil(x, y, bag, C, gamma, tol)(x[rows]), kind="stable")]
    labels = np.isin(np.arange(len(x)), best_first[: len(np.unique(bag[rows]))])
    return SVC(C=C, gamma=gamma, class_weight="balanced", tol=tol).fit(x, labels).decision_function


def miss_svm(x: np.ndarray, y: np.ndarray, bag: np.ndarray, C: float, gamma: float, tol: float = 1e-3) -> Scorer:
    """The negative instances, the unlabelled ones and the witnesses each have the same total weight."""
    negatives = x[y == 0]
    unlabelled = x[y == 1]
    counts = np.array([len(negatives), len(unlabelled), len(np.unique(bag[y == 1]))])
    weights = np.repeat((counts[0] + counts[2]) / (2 * counts), counts)
    scorer = _on_means(x, y, bag, C, gamma, tol)
    seen: set[bytes] = set()
    while len(seen) < MAX_ITER:
        scores = scorer(unlabelled)
        by_bag = scores.reshape(counts[2], -1)
        is_best = by_bag >= by_bag.max(1, keepdims=True) - 2 * tol
        witnesses = np.arange(counts[2]) * by_bag.shape[1] + is_best.argmax(1)
        state = (scores > 0).tobytes() + witnesses.tobytes()
        if state in seen:
            break
        seen.add(state)
        labels = np.concatenate([np.zeros(counts[0]), scores > 0, np.ones(counts[2])])
        rows = np.concatenate([negatives, unlabelled, unlabelled[witnesses]])
        scorer = SVC(C=C, gamma=gamma, tol=tol).fit(rows, labels, weights).decision_function
    return scorer


def _peer(algorithm: Callable[..., Scorer], data: milgpu.Dataset, seed: int) -> np.ndarray:
    x, y = standardised(data)
    bag = data.bags.index.numpy()

    def score(candidate: dict[str, Any], train: np.ndarray, test: np.ndarray) -> np.ndarray:
        return algorithm(x[train], y[train], bag[train], **candidate)(x[test])

    return looped(data, seed, score)


def run(settings: Settings) -> Iterator[Row]:
    peers = {SMIL: smil, SbMIL: sbmil, MissSVM: miss_svm, StMIL: None}
    for task, options in TASKS.items():
        for learner, algorithm in peers.items():
            if settings.task not in task or settings.peer not in learner.__name__:
                continue
            data = milgpu.fetch(**options)
            for seed in range(settings.seed, settings.seed + (1 if settings.quick else SEEDS)):
                title = f"{learner.__name__} search, {task}, seed {seed}"
                seconds, aucs = ours(learner(device=settings.device, **PLAIN), data, seed, 1)
                yield Row(title, f"milgpu, {settings.device}", seconds, seconds, f"best AUC {aucs.max():.3f}")
                if algorithm is not None:
                    start_workers()
                    taken, theirs = timed(partial(_peer, algorithm, data, seed))
                    yield Row(title, "loop over SVC", taken, seconds, agreement(theirs, aucs))
