"""A path of 20 values of C, from 0.001 to 100, on 5 folds: `sil_logistic` beside `LogisticRegressionCV`, and MILR.

Both sides have the same folds, scaling, tolerance (1e-5) and cores, and end with a refit on all bags. milgpu's time
includes scaling and the held-out bags' AUC, which the peer is spared.

On the first seed the peer runs with each solver and a process for each core, and then with the best of them as one
process with all the threads. The fastest setting runs on every seed, and the summary is of its time over milgpu's.
`--quick` takes Elephant, one seed and `newton-cholesky` alone. MILR has no peer, and keeps its default tolerance.
"""

import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.stats import gmean
from sklearn.linear_model import LogisticRegressionCV

import milgpu
from benchmarks.peers import agreement, bag_auc, start_workers
from benchmarks.search import SEEDS
from benchmarks.tools import PLAIN, Row, Settings, load, standardised, threads, timed
from milgpu.core.splits import Split, make_splits
from milgpu.learners import MILR, BagClassifier, SILLogistic

COSTS = np.logspace(-3, 2, 20)
TOL = 1e-5
TASKS = {"Elephant": "elephant", "Musk2": "musk2"}
SOLVERS = ("newton-cholesky", "newton-cg", "lbfgs")  # liblinear penalises the bias; sag and saga need far more passes
LINKS = ("noisy_or", "softmax", "mean")


def ours(learner: BagClassifier, data: milgpu.Dataset, splits: list[Split], repeats: int) -> tuple[float, np.ndarray]:
    """The median time of the search, and each C's mean AUC."""
    assert data.labels is not None
    search = milgpu.BagSearchCV(learner, [{"C": C} for C in COSTS], splits)
    seconds, _ = timed(partial(search.fit, data.bags, data.labels), repeats)
    return seconds, search.cv_results_["mean_test_score"]


def peer(data: milgpu.Dataset, splits: list[Split], solver: str, n_jobs: int, repeats: int) -> tuple[float, np.ndarray]:
    """The median time of `LogisticRegressionCV`, and each C's mean AUC over the held-out bags."""
    x, y = standardised(data)
    rows = [(data.bags.rows_of(train), data.bags.rows_of(test)) for train, test in splits]
    model = LogisticRegressionCV(Cs=COSTS, cv=rows, solver=solver, tol=TOL, max_iter=10_000, n_jobs=n_jobs)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of defaults that do not matter here
        seconds, _ = timed(partial(model.fit, x, y), repeats)
    paths = model.coefs_paths_
    paths = np.reshape(paths[1] if isinstance(paths, dict) else paths, (len(splits), len(COSTS), -1))
    aucs = [
        [bag_auc(data, test, x[test_rows] @ theta[:-1] + theta[-1]) for theta in path]
        for (_, test), (_, test_rows), path in zip(splits, rows, paths, strict=True)
    ]
    return seconds, np.mean(aucs, 0)


def run(settings: Settings) -> Iterator[Row]:
    """A row for each task, seed and contender, and a summary for each task."""
    start_workers()
    for task in list(TASKS)[:1] if settings.quick else TASKS:
        found, data = load(TASKS[task])
        yield from _task(task if found == TASKS[task] else f"{task}, {found}", data, settings)


def _task(title: str, data: milgpu.Dataset, settings: Settings) -> Iterator[Row]:
    assert data.labels is not None
    us = f"milgpu, {settings.device}"
    learner = SILLogistic(tol=TOL, device=settings.device, **PLAIN)
    learner.fit(data.bags, data.labels)  # starts the device
    fastest = None
    ratios = []
    for seed in range(settings.seed, settings.seed + (1 if settings.quick else SEEDS)):
        splits = make_splits(5, data.labels, random_state=seed)
        workload = f"sil_logistic search, {title}, seed {seed}"
        seconds, aucs = ours(learner, data, splits, 3)
        yield Row(workload, us, seconds, seconds, f"best AUC {aucs.max():.3f}")
        if fastest is None:
            trials = _trials(data, splits, SOLVERS[:1] if settings.quick else SOLVERS)
            fastest, *slower = sorted(trials, key=lambda setting: trials[setting][0])
            for setting in slower:
                taken, theirs = trials[setting]
                yield Row(workload, _named(*setting), taken, seconds, agreement(theirs, aucs))
        taken, theirs = peer(data, splits, *fastest, 3)
        yield Row(workload, _named(*fastest), taken, seconds, agreement(theirs, aucs))
        ratios.append(taken / seconds)
        for link in LINKS:
            seconds, aucs = ours(MILR(link=link, device=settings.device, **PLAIN), data, splits, 1)
            yield Row(f"MILR search, {link}, {title}, seed {seed}", us, seconds, seconds, f"best AUC {aucs.max():.3f}")
    note = f"{gmean(ratios):.1f} times milgpu's time in geometric mean, from {min(ratios):.1f} to {max(ratios):.1f}"
    yield Row(f"sil_logistic search, {title}", "fastest peer", None, None, note)


def _trials(
    data: milgpu.Dataset, splits: list[Split], solvers: tuple[str, ...]
) -> dict[tuple[str, int], tuple[float, np.ndarray]]:
    """One run of the peer for each solver and number of processes that could be its best."""
    trials = {(solver, threads()): peer(data, splits, solver, threads(), 1) for solver in solvers}
    best, _ = min(trials, key=lambda setting: trials[setting][0])
    if threads() > 1:
        trials[best, 1] = peer(data, splits, best, 1, 1)
    return trials


def _named(solver: str, n_jobs: int) -> str:
    return f"LogisticRegressionCV, {solver}, n_jobs={n_jobs}"
