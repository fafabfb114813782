"""A 5-fold search over 20 (C, gamma) for SIL: milgpu's one batch against 100 fits of each peer.

Everyone has the same folds, candidates, scaling, tolerance (1e-3) and cores, and ends with the held-out bags' AUC.
Gram matrices count. milgpu's time includes its refit on all bags, which the peers are spared.
"""

import importlib.util
import logging
import time
from collections.abc import Callable, Iterator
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
from benchmarks.tools import Row, Settings, in_new_process, load, search_task, standardised, threads, timed
from milgpu.learners import SIL
from milgpu.learners.base import BagClassifier

Scorer = Callable[[dict[str, Any], np.ndarray, np.ndarray], np.ndarray]


def ours(learner: BagClassifier, data: milgpu.Dataset, seed: int, repeats: int = 3) -> tuple[float, np.ndarray]:
    """The median time after a run that loads compiled code, and each candidate's mean AUC."""
    assert data.labels is not None
    fit = partial(milgpu.BagSearchCV(learner, *search_task(data, seed)).fit, data.bags, data.labels)
    fit()
    seconds, search = timed(fit, repeats)
    return seconds, search.cv_results_["mean_test_score"]


def looped(data: milgpu.Dataset, seed: int, score: Scorer, workers: int, backend: str = "loky") -> np.ndarray:
    """`score(candidate, train rows, test rows)` for every fit. The largest C goes first, so that no core idles."""
    assert data.labels is not None
    (candidates, splits), labels, bags = search_task(data, seed), data.labels, data.bags
    order = np.argsort([-candidate["C"] for candidate in candidates])
    jobs = [(candidates[place], train, test) for place in order for train, test in splits]
    with threadpool_limits(1 if workers > 1 else None):
        results = Parallel(workers, backend, batch_size=1)(
            delayed(score)(candidate, bags.rows_of(train), bags.rows_of(test)) for candidate, train, test in jobs
        )
    aucs = [
        roc_auc_score(labels[test], np.maximum.reduceat(scores, np.cumsum(bags.sizes[test]) - bags.sizes[test]))
        for (*_, test), scores in zip(jobs, results, strict=True)
    ]
    return np.reshape(aucs, (len(candidates), -1)).mean(1)[np.argsort(order)]


def _ready() -> None:
    """To unpickle this, a worker imports this module and so scikit-learn; the pause leaves the next task to another."""
    peers()
    time.sleep(1)


def start_workers() -> None:
    """So that no peer pays for starting processes."""
    Parallel(threads(), batch_size=1)(delayed(_ready)() for _ in range(threads()))


def svc(data: milgpu.Dataset, seed: int, kind: Any = SVC, workers: int | None = None) -> np.ndarray:
    x, y = standardised(data)

    def score(candidate: dict[str, Any], train: np.ndarray, test: np.ndarray) -> np.ndarray:
        return kind(**candidate).fit(x[train], y[train]).decision_function(x[test])

    return looped(data, seed, score, workers or threads())


def precomputed(data: milgpu.Dataset, seed: int) -> np.ndarray:
    """Distances once, and each candidate's Gram matrix once for its five folds."""
    x, y = standardised(data)
    distances, lock = euclidean_distances(x, squared=True), Lock()
    gram = lru_cache(threads())(lambda gamma: np.exp(-gamma * distances))

    def score(candidate: dict[str, Any], train: np.ndarray, test: np.ndarray) -> np.ndarray:
        with lock:
            matrix = gram(candidate["gamma"])
        model = SVC(C=candidate["C"], kernel="precomputed").fit(matrix[train].take(train, 1), y[train])
        return model.decision_function(matrix[test].take(train, 1))

    return looped(data, seed, score, threads(), "threading")  # libsvm releases the GIL


def peers() -> dict[str, Callable[[milgpu.Dataset, int], np.ndarray]]:
    found: dict[str, Callable[[milgpu.Dataset, int], np.ndarray]] = {"SVC": svc, "SVC, precomputed": precomputed}
    if importlib.util.find_spec("sklearnex"):
        from sklearnex.svm import SVC as IntelSVC

        logging.getLogger("sklearnex").setLevel(logging.WARNING)
        found["scikit-learn-intelex"] = partial(svc, kind=partial(IntelSVC, n_jobs=1))
    return found


def agreement(theirs: np.ndarray, mine: np.ndarray) -> str:
    return f"best AUC {theirs.max():.3f}, median difference {np.median(np.abs(theirs - mine)):.4f}"


def run(settings: Settings) -> Iterator[Row]:
    for name in ("sival_bags", "musk1"):
        title, data = load(name)
        title = f"SIL search, {title}"
        (seconds, aucs), peak = in_new_process(ours, SIL(device=settings.device), data, settings.seed)
        yield Row(title, f"milgpu, {settings.device}", seconds, seconds, f"best AUC {aucs.max():.3f}, {peak}")
        others = {"SVC": svc} if settings.quick else peers()
        if settings.device != "cpu":
            host, theirs = ours(SIL(device="cpu"), data, settings.seed)
            yield Row(title, "milgpu, cpu", host, seconds, agreement(theirs, aucs))
        for peer, search in others.items():
            start_workers()
            taken, theirs = timed(partial(search, data, settings.seed), 3 if name == "musk1" else 1)
            yield Row(title, peer, taken, seconds, agreement(theirs, aucs))
