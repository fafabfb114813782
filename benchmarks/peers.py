"""The peers of a kernel search. Each gives every candidate's mean AUC over the held-out bags."""

import importlib.util
import logging
import math
import time
from collections.abc import Callable
from functools import lru_cache, partial
from threading import Lock
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

import milgpu
from benchmarks.tools import search_task, standardised, threads

Scorer = Callable[[dict[str, Any], np.ndarray, np.ndarray], np.ndarray]
Peer = Callable[..., np.ndarray]  # takes the data, the seed, and optionally a limit in seconds


def bag_auc(data: milgpu.Dataset, test: np.ndarray, instance_scores: np.ndarray) -> float:
    """The AUC of the bags `test`, each scored as its best instance."""
    assert data.labels is not None
    sizes = data.bags.sizes[test]
    return roc_auc_score(data.labels[test], np.maximum.reduceat(instance_scores, np.cumsum(sizes) - sizes))


def looped(
    data: milgpu.Dataset, seed: int, score: Scorer, backend: str = "loky", limit: float = math.inf
) -> np.ndarray:
    """`score(candidate, train rows, test rows)` for every fit. The largest C goes first, so that no core idles.

    No fit starts after `limit` seconds, and a candidate that lacks one gets NaN.
    """
    deadline = time.time() + limit

    def in_time(*arguments: Any) -> np.ndarray | None:
        return score(*arguments) if time.time() < deadline else None

    candidates, splits = search_task(data, seed)
    order = np.argsort([-candidate["C"] for candidate in candidates])
    jobs = [(candidates[index], train, test) for index in order for train, test in splits]
    rows = data.bags.rows_of
    with threadpool_limits(1):
        results = Parallel(threads(), backend, batch_size=1)(
            delayed(in_time)(candidate, rows(train), rows(test)) for candidate, train, test in jobs
        )
    aucs = [
        np.nan if scores is None else bag_auc(data, test, scores)
        for (*_, test), scores in zip(jobs, results, strict=True)
    ]
    return np.reshape(aucs, (len(candidates), -1)).mean(1)[np.argsort(order)]


def _ready() -> None:
    """To unpickle this, a worker imports this module and so scikit-learn; the pause leaves the next task to another."""
    installed_peers()
    time.sleep(1)


def start_workers() -> None:
    """So that no peer pays for starting processes."""
    Parallel(threads(), batch_size=1)(delayed(_ready)() for _ in range(threads()))


def svc(data: milgpu.Dataset, seed: int, limit: float = math.inf, kind: Any = SVC) -> np.ndarray:
    """One fit of `kind` for each candidate and fold."""
    x, y = standardised(data)

    def score(candidate: dict[str, Any], train: np.ndarray, test: np.ndarray) -> np.ndarray:
        return kind(**candidate).fit(x[train], y[train]).decision_function(x[test])

    return looped(data, seed, score, limit=limit)


def precomputed(data: milgpu.Dataset, seed: int, limit: float = math.inf) -> np.ndarray:
    """Distances once, and each candidate's Gram matrix once for its five folds."""
    x, y = standardised(data)
    distances = euclidean_distances(x, squared=True)
    gram = lru_cache(threads())(lambda gamma: np.exp(-gamma * distances))
    lock = Lock()

    def score(candidate: dict[str, Any], train: np.ndarray, test: np.ndarray) -> np.ndarray:
        with lock:
            matrix = gram(candidate["gamma"])
        model = SVC(C=candidate["C"], kernel="precomputed").fit(matrix[train].take(train, 1), y[train])
        return model.decision_function(matrix[test].take(train, 1))

    return looped(data, seed, score, "threading", limit)  # libsvm releases the GIL


def installed_peers() -> dict[str, Peer]:
    """The peers that can run here, by name."""
    found: dict[str, Peer] = {"SVC": svc, "SVC, precomputed": precomputed}
    if importlib.util.find_spec("sklearnex"):
        from sklearnex.svm import SVC as IntelSVC

        logging.getLogger("sklearnex").setLevel(logging.WARNING)
        found["scikit-learn-intelex"] = partial(svc, kind=partial(IntelSVC, n_jobs=1))
    return found


def agreement(theirs: np.ndarray, ours: np.ndarray) -> str:
    """A note on two contenders' AUCs for the same candidates."""
    if np.isnan(theirs).any():
        return f"stopped with {np.isnan(theirs).sum()} of {len(theirs)} candidates left"
    return f"best AUC {theirs.max():.3f}, median difference {np.median(np.abs(theirs - ours)):.4f}"
