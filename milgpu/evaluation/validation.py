"""Held-out predictions and their metrics. This is the only place where instance labels are read."""

import logging
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.labels import encode
from milgpu.core.splits import CV, make_splits
from milgpu.core.targets import Classes, target_of_classes
from milgpu.evaluation.metrics import LEVELS, measure
from milgpu.learners.base import BagClassifier
from milgpu.learners.wrapper import check_classifier, fit_copy
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError
from milgpu.storage import checkpoints
from milgpu.storage.fingerprint import fingerprint

log = logging.getLogger(__name__)
Answers = tuple[dict[str, np.ndarray], dict[str, Any] | None]  # a model's scores, and its search's choice


@dataclass(frozen=True)
class Fold:
    """One model's answers on bags that it was not trained on.

    `scores` and `truth` have a key for each level, and `scores` one for "attention" if the model has that.
    """

    test: np.ndarray  # indices of the bags
    scores: dict[str, np.ndarray]
    truth: dict[str, np.ndarray]  # places among the classes; -1 where unknown
    best_params: dict[str, Any] | None = None

    @property
    def metrics(self) -> dict[str, float]:
        return _pooled_metrics([self])


@dataclass
class Result:
    """
    Attributes
    ----------
    metrics : `bag_auc` and the like, of the predictions pooled over the folds, and averaged over the repeats.
        Pooling mixes models whose scores differ in scale, so with several folds `bag_auc_mean` and `bag_auc_std`
        give the mean and the standard deviation over them. A metric that is undefined throughout is left out.
    fold_metrics : the same names for each fold; NaN where undefined.
    folds : the predictions, one repeat after another.
    """

    data: Dataset = field(repr=False)
    classes: np.ndarray
    folds: list[Fold] = field(repr=False)
    repeats: int = 1
    metrics: dict[str, float] = field(init=False)
    fold_metrics: list[dict[str, float]] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.fold_metrics = [fold.metrics for fold in self.folds]
        size = len(self.folds) // self.repeats
        pooled = [_pooled_metrics(self.folds[start : start + size]) for start in range(0, len(self.folds), size)]
        self.metrics = {name: float(np.mean(values)) for name, values in _defined(pooled).items()}
        for name, values in _defined(self.fold_metrics).items() if len(self.folds) > 1 else ():
            self.metrics[f"{name}_mean"], self.metrics[f"{name}_std"] = float(np.mean(values)), float(np.std(values))

    @property
    def target(self) -> Classes:
        return target_of_classes(self.classes)

    def pooled(self, level: str) -> tuple[np.ndarray, np.ndarray]:
        """The truth and the scores of all folds at one level."""
        return _pool(self.folds, level)


def _pool(folds: list[Fold], level: str) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate([fold.truth[level] for fold in folds]), np.concatenate([fold.scores[level] for fold in folds])


def _pooled_metrics(folds: list[Fold]) -> dict[str, float]:
    return {name: value for level in LEVELS for name, value in measure(level, *_pool(folds, level)).items()}


def _defined(rows: list[dict[str, float]]) -> dict[str, list[float]]:
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            if not math.isnan(value):
                columns.setdefault(name, []).append(value)
    return columns


def cross_validate(
    learner: BagClassifier, data: Dataset, cv: CV = 10, *, repeats: int = 1, random_state: int | None = 0
) -> Result:
    """Fit a copy of `learner` on each fold's training bags, and score its test bags and their instances.

    Folds are stratified, and keep `data.groups` together; `cv="given"` takes the splits in `data.parts`.
    A `BagSearchCV` makes this a nested search.
    """
    labels = _labels(data)
    classes = check_classifier(learner).classes_of(data.bags, labels)
    truth = _truth(data, classes)
    given = given_splits(data) if isinstance(cv, str) and cv == "given" else None
    splits = make_splits([split[:2] for split in given] if given else cv, labels, data.groups, repeats, random_state)
    store, folds = checkpoints.current(), []
    work = store and fingerprint(learner, data.bags, labels, data.groups)

    def answer(number: int, train: np.ndarray, test: np.ndarray) -> Answers:
        validation = given[number][2] if given else None
        name = f"fold-{fingerprint(work, train, test, validation)}" if store else ""
        if store and (found := store.load(name)):
            log.info("fold %d was finished before", number)
            return found[1], found[0]["best_params"]
        with monitor.section(f"fold_{number}"):
            scores, best_params = _answers(fit_on(learner, data[train], validation), data, test)
        if store:
            store.save(name, {"best_params": best_params}, scores)
            store.discard("fit-")
        return scores, best_params

    with monitor.progress("folds", len(splits)) as advance:
        for number, (train, test) in enumerate(splits):
            folds.append(_fold(data, truth, test, *answer(number, train, test)))
            for metric, value in folds[-1].metrics.items():
                monitor.scalar(f"folds/{metric}", value, number)
            advance(1)
    return Result(data, classes, folds, repeats)


def given_splits(data: Dataset) -> list[tuple[np.ndarray, np.ndarray, np.ndarray | None]]:
    """For each split in `data.parts`: the bags to fit on, the test bags, and a mask of "val" among the former.

    Where there are no test bags, the validation bags take their place, and so never reach the fit.
    """
    if data.parts is None:
        raise InputError("cv='given' needs data that came with splits")
    splits = []
    for number, parts in enumerate(data.parts.reshape(len(data), -1).T):
        test = parts == ("test" if "test" in parts else "val")
        train = np.isin(parts, ("train", "val")) & ~test
        if "train" not in parts or not test.any():
            raise InputError(f"split {number} needs training bags, and test or validation bags")
        validation = parts[train] == "val"
        splits.append((np.flatnonzero(train), np.flatnonzero(test), validation if validation.any() else None))
    return splits


def evaluate(model: BagClassifier, data: Dataset) -> Result:
    """Score `data` with a fitted model. There are metrics for each level that has labels."""
    check_classifier(model)._check_fitted()
    truth, everything = _truth(data, model.classes_), np.arange(len(data))
    return Result(data, model.classes_, [_fold(data, truth, everything, *_answers(model, data, everything))])


def fit_on(learner: BagClassifier, data: Dataset, validation: np.ndarray | None = None) -> BagClassifier:
    """Fit a copy of `learner` to the bags, bag labels and groups of `data`, and to nothing else."""
    return fit_copy(learner, data.bags, _labels(data), groups=data.groups, validation=validation)


def _labels(data: Dataset) -> np.ndarray:
    if not isinstance(data, Dataset):
        raise InputError(f"expected a Dataset, got {type(data).__name__}; make one with Dataset(bags, labels)")
    if data.labels is None:
        raise InputError("the bags have no labels; name their column with label=, or a table of them with labels=")
    return data.labels


def _truth(data: Dataset, classes: np.ndarray) -> dict[str, np.ndarray]:
    given = {"bag": (data.labels, len(data)), "instance": (data.instance_labels, data.bags.n_instances)}
    return {
        level: np.full(count, -1) if labels is None else encode(labels, classes, f"{level} label")
        for level, (labels, count) in given.items()
    }


def _answers(model: BagClassifier, data: Dataset, test: np.ndarray) -> Answers:
    scores = model.all_scores(data.bags if np.array_equal(test, np.arange(len(data))) else data.bags[test])
    if not (finite := np.isfinite(scores["bag"]).reshape(len(test), -1).all(1)).all():
        raise InputError(f"bag {data.bag_ids[test][finite.argmin()]} has no finite score; look for extreme features")
    return scores, getattr(model, "best_params_", None)


def _fold(
    data: Dataset, truth: dict[str, np.ndarray], test: np.ndarray, scores: dict[str, np.ndarray], best_params: Any
) -> Fold:
    held_out = {"bag": truth["bag"][test], "instance": truth["instance"][data.bags.rows_of(test)]}
    return Fold(test, scores, held_out, best_params)
