"""What `Auto` gains and what it costs. `--task` chooses a part by its name. It needs the public data.

speed          one fit to Elephant at each effort, beside one of ABMIL in the checkout `--baseline`; 3 seeds
classic        bag accuracy on the five classic sets, in 10 folds, 3 times
members        bag AUC beside that of the member that was best in hindsight, on the same 5 folds
probabilities  log loss on Musk2, in 10 folds of whole groups. It has none, so 3 neighbours in its file are one.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import milgpu
from benchmarks.baseline import HERE, measure
from benchmarks.tools import Row, Settings, timed
from milgpu.learners import ABMIL, MILR, Auto, BagClassifier, Calibrated
from milgpu.learners.meta.portfolio import choose_portfolio

CLASSIC = ("musk1", "musk2", "fox", "tiger", "elephant")
SPEED_SEEDS = 3
GROUP_SIZE = 3


def _lung() -> milgpu.Dataset:
    folder = Path(os.environ["MILGPU_DATA"], "tcga")
    labels = folder / "tcga_lung_subset.csv.zip"
    return milgpu.read(folder / "features", labels=labels, label="oncotree_code", positive="LUSC")


FOR_MEMBERS: dict[str, Callable[[], milgpu.Dataset]] = {
    "mutagenesis": partial(milgpu.fetch, "mutagenesis"),
    "hockey": partial(milgpu.fetch, "hockey"),
    "sival": partial(milgpu.fetch, "sival_bags", positive=3, negative=9),
    "lung": _lung,
}


def run(settings: Settings) -> Iterator[Row]:
    for part in (speed, classic, members, probabilities):
        if settings.task in part.__name__:
            yield from part(settings)


def speed(settings: Settings) -> Iterator[Row]:
    if settings.baseline is None:
        yield Row("speed", "", None, None, "not run: it needs --baseline")
        return
    contenders = {
        "ABMIL, baseline": (settings.baseline.resolve(), "ABMIL", {}),
        **{f"Auto, {effort}": (HERE.parent, "Auto", {"effort": effort}) for effort in ("quick", "normal", "thorough")},
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for seed in range(settings.seed, settings.seed + SPEED_SEEDS):
        for name, (checkout, kind, options) in contenders.items():
            arguments = ["elephant", kind, options, seed, settings.device]
            seconds[name].append(measure(checkout, "one_fit", arguments)["seconds"])
    baseline = np.median(seconds["ABMIL, baseline"])
    for name, own in seconds.items():
        median = float(np.median(own))
        yield Row("speed, elephant", name, median, None, f"{median / baseline:.2f} times the baseline's")


def classic(settings: Settings) -> Iterator[Row]:
    accuracies = []
    for name in CLASSIC:
        seconds, metrics = _cross_validated(Auto(), milgpu.fetch(name), settings, 10, 3)
        accuracies.append(metrics["bag_accuracy"])
        yield Row(f"classic, {name}", "Auto", seconds, None, f"bag accuracy {accuracies[-1]:.3f}")
    yield Row("classic", "Auto", None, None, f"mean bag accuracy {np.mean(accuracies):.3f}")


def members(settings: Settings) -> Iterator[Row]:
    for name, load in FOR_MEMBERS.items():
        data = load()
        target = Auto().target_of(data.bags, np.asarray(data.labels))
        portfolio = {own: one.learner for own, one in choose_portfolio(data.bags, target, "bags", "normal").items()}
        aucs = {own: _cross_validated(member, data, settings)[1]["bag_auc_mean"] for own, member in portfolio.items()}
        best = max(aucs, key=aucs.__getitem__)
        seconds, metrics = _cross_validated(Auto(), data, settings)
        note = f"bag AUC {metrics['bag_auc_mean']:.3f}; {best} has {aucs[best]:.3f}"
        yield Row(f"members, {name}", "Auto", seconds, None, note)


def probabilities(settings: Settings) -> Iterator[Row]:
    data = milgpu.fetch("musk2")
    data.groups = np.arange(len(data)) // GROUP_SIZE
    share = np.mean(data.y)
    base_rate = -share * np.log(share) - (1 - share) * np.log(1 - share)
    learners = {"MILR": MILR(), "ABMIL": ABMIL()}
    learners |= {f"Calibrated {name}": Calibrated(learner) for name, learner in learners.items()} | {"Auto": Auto()}
    for name, learner in learners.items():
        seconds, metrics = _cross_validated(learner, data, settings, 10)
        note = f"log loss {metrics['bag_log_loss']:.3f}; the base rate's is {base_rate:.3f}"
        yield Row("probabilities, musk2", name, seconds, None, note)


def _cross_validated(
    learner: BagClassifier, data: milgpu.Dataset, settings: Settings, folds: int = 5, repeats: int = 1
) -> tuple[float, dict[str, float]]:
    shared = {"device": settings.device, "random_state": settings.seed}
    own = {key: key.rpartition("__")[2] for key in learner.get_params()}
    learner = learner.with_params({key: shared[name] for key, name in own.items() if name in shared})
    work = partial(milgpu.cross_validate, learner, data, folds, repeats=repeats, random_state=settings.seed)
    with warnings.catch_warnings(action="ignore"):  # those that fail rightly warn
        seconds, result = timed(work)
    return seconds, result.metrics
