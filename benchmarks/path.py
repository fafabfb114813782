"""A path of 20 values of C, from 0.01 to 100,000, at one gamma on 5 folds of Elephant, beside TorchKM where installed.

TorchKM is built for this search. It has its own default tolerances, and also fits every C to all the bags.
Gram matrices count.
"""

import importlib.util
import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

import milgpu
from benchmarks.peers import agreement, bag_auc
from benchmarks.search import SEEDS
from benchmarks.tools import PLAIN, Row, Settings, load, search_task, standardised, timed
from milgpu.core.splits import Split
from milgpu.learners import SIL

COSTS = np.logspace(-2, 5, 20)


def _torchkm(data: milgpu.Dataset, splits: list[Split], gamma: float, device: str) -> tuple[np.ndarray, int]:
    """Each C's mean AUC, and for how many values of C the fit has not converged."""
    from torchkm.cvksvm import cvksvm
    from torchkm.exceptions import ConvergenceWarning

    x, y = standardised(data)
    fold = np.empty(len(x), np.int64)
    for number, (_, test) in enumerate(splits, 1):
        fold[data.bags.rows_of(test)] = number
    points = torch.tensor(x, device=device)
    gram = torch.cdist(points, points).square_().mul_(-gamma).exp_()
    penalties = torch.tensor(1 / (2 * len(x) * COSTS))
    model = cvksvm(
        gram,
        torch.tensor(2.0 * y - 1),
        len(COSTS),
        penalties,
        torch.tensor(fold),
        len(splits),
        gamma=1e-8,
        device=device,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # they are counted instead
        model.fit()
    held_out = model.pred.cpu().numpy().T
    aucs = [[bag_auc(data, test, scores[data.bags.rows_of(test)]) for _, test in splits] for scores in held_out]
    return np.mean(aucs, 1), int((~model.converged).sum())


def run(settings: Settings) -> Iterator[Row]:
    """A row for each seed and contender."""
    name, data = load("elephant")
    assert data.labels is not None
    gamma = 1 / data.bags.n_features
    for seed in range(settings.seed, settings.seed + SEEDS):
        _, splits = search_task(data, seed)
        search = milgpu.BagSearchCV(
            SIL(gamma=gamma, device=settings.device, **PLAIN), [{"C": C} for C in COSTS], splits
        )
        search.fit(data.bags, data.labels)  # loads compiled code
        seconds, _ = timed(partial(search.fit, data.bags, data.labels), 3)
        aucs = search.cv_results_["mean_test_score"]
        workload = f"SIL path of C, {name}, seed {seed}"
        yield Row(workload, f"milgpu, {settings.device}", seconds, seconds, f"best AUC {aucs.max():.3f}")
        if importlib.util.find_spec("torchkm"):
            taken, (theirs, unconverged) = timed(partial(_torchkm, data, splits, gamma, settings.device))
            yield Row(workload, "TorchKM", taken, seconds, f"{agreement(theirs, aucs)}, {unconverged} C unconverged")
