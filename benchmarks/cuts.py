"""What the default cuts gain and what they cost. `--task` chooses a part by its name, and `--peer` some learners.

gain   On public sets with instance labels, in 3 folds: the F1 at each level over that of the best cut in hindsight,
       with cuts and without. The figure is the mean over the sets.
cost   One fit's time with cuts over its time without, for every learner, on a small set and on a larger one.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from sklearn.metrics import f1_score, precision_recall_curve

import milgpu
from benchmarks.tools import Row, Settings, as_needed_by, planted, standalone_learners, timed
from milgpu.core.splits import make_splits
from milgpu.learners import MILR, SIL, SMIL, Net, SILForest

SETS: dict[str, Callable[[], milgpu.Dataset]] = {
    "digits": partial(milgpu.fetch, "digits"),
    "hockey": partial(milgpu.fetch, "hockey"),
    "spam": partial(milgpu.fetch, "uci_mi", table="spam", positives=2, size=10),
    "diabetes": partial(milgpu.fetch, "uci_mi", table="diabetes", positives=1, size=3),
    **{species: partial(milgpu.fetch, "birds", species=species) for species in ("BRCR", "WIWR", "PSFL")},
}
FOR_GAIN = (SIL, SMIL, MILR, SILForest, Net)
FOR_COST = {"1,000 instances": partial(planted, 1000, size=10), "5,000 instances": partial(planted, 5000, size=20)}
QUICK_SECONDS = 0.3  # a fit that takes less is timed three times


def run(settings: Settings) -> Iterator[Row]:
    for part in (gain, cost):
        if settings.task in part.__name__:
            with warnings.catch_warnings(action="ignore"):  # those that fail rightly warn
                rows = list(part(settings))
            yield from rows


def gain(settings: Settings) -> Iterator[Row]:
    sets = [load() for load in SETS.values()]
    for kind in FOR_GAIN:
        if settings.peer in kind.__name__:
            shares = np.mean(
                [_shares_of_best_f1(kind(device=settings.device), data, settings.seed) for data in sets], 0
            )
            for level, (cut, uncut) in zip(("bags", "instances"), shares, strict=True):
                yield Row(f"gain, {level}", kind.__name__, None, None, f"{cut:.2f}, and {uncut:.2f} without cuts")


def _shares_of_best_f1(learner: milgpu.learners.Learner | Net, data: milgpu.Dataset, seed: int) -> np.ndarray:
    """Of shape (2, 2): for bags and for instances, with cuts and without."""
    figures = []
    for train, test in make_splits(3, data.y, random_state=seed):
        learner.fit(data.bags[train], data.y[train])
        held_out = data[test]
        scores = learner.all_scores(held_out.bags)
        truth = {"bag": np.asarray(held_out.y, float), "instance": np.asarray(held_out.instance_labels, float)}
        figures.append([_f1s(truth[level], scores[level], learner.cuts_[level]) for level in truth])
    means = np.mean(figures, 0)
    return means[:, :2] / means[:, 2:]


def _f1s(truth: np.ndarray, scores: np.ndarray, cut: float) -> tuple[float, float, float]:
    """With the cut, without it, and at the best cut."""
    known = ~np.isnan(truth)
    truth = truth[known]
    scores = scores[known]
    precision, recall, _ = precision_recall_curve(truth, scores)
    best = (2 * precision * recall / np.maximum(precision + recall, 1e-12)).max()
    return f1_score(truth, scores > 0), f1_score(truth, scores + cut > 0), best


def cost(settings: Settings) -> Iterator[Row]:
    for workload, generate in FOR_COST.items():
        generated = generate(seed=settings.seed)
        for name, kind in standalone_learners().items():
            if settings.peer in name:
                learner = kind().with_params({"device": settings.device})
                data = as_needed_by(learner, generated)
                first, _ = timed(partial(learner.fit, data.bags[:40], data.y[:40]))  # loads compiled code
                repeats = 3 if first < QUICK_SECONDS else 1
                uncut, _ = timed(partial(learner.without_cuts().fit, data.bags, data.y), repeats)
                cut, _ = timed(partial(learner.fit, data.bags, data.y), repeats)
                yield Row(f"cost, {workload}", name, cut, uncut)
