"""Cross-validation, and scoring a test set. This is the only place where instance labels are read."""

import logging
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from milgpu.core.dataset import Dataset
from milgpu.core.splits import CV, splits_for
from milgpu.core.targets import Target
from milgpu.evaluation.fold_models import packed, unpacked
from milgpu.evaluation.groups import by_group, in_measured_groups
from milgpu.evaluation.results import Fold, Result
from milgpu.learners.base import BagClassifier, Job, fit_jobs
from milgpu.learners.base.classifier import check_classifier
from milgpu.runtime import monitor
from milgpu.runtime.errors import DataWarning, InputError, listed
from milgpu.storage import checkpoints
from milgpu.storage.fingerprint import fingerprint

log = logging.getLogger(__name__)


class OuterSplit(NamedTuple):
    """The indices of the bags to fit on and of the test bags, and a mask of validation bags among the former."""

    train: np.ndarray
    test: np.ndarray
    validation: np.ndarray | None = None


class Answers(NamedTuple):
    """A model's `all_scores` on some bags, with any probabilities, and what its search chose."""

    scores: dict[str, np.ndarray]
    best_params: dict[str, Any] | None


def cross_validate(
    learner: BagClassifier,
    data: Dataset,
    cv: CV = 10,
    *,
    repeats: int = 1,
    random_state: int | None = 0,
    keep_models: bool = False,
) -> Result:
    """Fit a copy of `learner` on each fold's training bags, and score its test bags and their instances.

    All the folds go to the learner as one batch of jobs. Inside `checkpoints.keeping`, each is kept as it ends.

    Parameters
    ----------
    learner : BagClassifier
        A `BagSearchCV` makes this a nested search.
    data : Dataset
        Its groups stay together, in inner folds too, and its weights reach every fit.
    cv : int, list of (train, test) bag indices, scikit-learn splitter, or "given"
        A number gives stratified folds, and "given" takes the splits in `data.parts`.
    repeats : int
        How often a number of folds is drawn.
    random_state : int or None
        Draws the folds.
    keep_models : bool
        Whether each of the result's `folds` keeps its `model`.

    Returns
    -------
    Result
    """
    labels = _labels(data)
    target = check_classifier(learner).target_of(data.bags, labels)
    truth = _truth(data, target)
    if isinstance(cv, str) and cv == "given":
        splits = given_splits(data)
        splits_for(target, [split[:2] for split in splits], labels, data.groups, repeats, None)  # checks them
    else:
        splits = [OuterSplit(*split) for split in splits_for(target, cv, labels, data.groups, repeats, random_state)]
        _warn_if_groups_are_parted(data, splits)
    folds = []
    with monitor.progress("folds", len(splits)) as advance:
        for number, (answers, model) in enumerate(_held_out_answers(learner, data, splits, keep_models)):
            folds.append(_fold(data, target, truth, splits[number].test, answers, model))
            for metric, value in folds[-1].metrics.items():
                monitor.scalar(f"folds/{metric}", value, number)
            advance(1)
    return Result(data, _classes(target), folds, repeats)


def _warn_if_groups_are_parted(data: Dataset, splits: list[OuterSplit]) -> None:
    if data.groups is None:
        return
    groups = data.groups.astype(str)
    parted = {group for split in splits for group in np.intersect1d(groups[split.train], groups[split.test]).tolist()}
    if parted:
        message = f"these folds ignore the groups: {listed(sorted(parted))} is on both sides, which flatters a model"
        warnings.warn(f"{message}; give cv a number of folds", DataWarning, stacklevel=3)


def _held_out_answers(
    learner: BagClassifier, data: Dataset, splits: list[OuterSplit], keep_models: bool
) -> Iterator[tuple[Answers, BagClassifier | None]]:
    """Each split's answers, and its model if that is kept: from its checkpoint, or from a fit, which then gets one."""
    store = checkpoints.current()
    names = []
    finished = {}
    if store:
        names = _checkpoint_names(learner, data, splits)
        coarse_names = _checkpoint_names(learner, data, splits, coarse=True)
        for number, name in enumerate(names):
            store.adopt(coarse_names[number], name)
            checkpoint = store.load(name)
            if checkpoint is None:
                continue
            facts, scores = checkpoint
            stored = scores.pop("model", None)
            model = unpacked(stored, learner) if keep_models else None
            if model is not None or not keep_models:
                log.info("fold %d was finished before", number)
                finished[number] = Answers(scores, facts["best_params"]), model

    whole = _job(learner, data)
    jobs = (
        whole.subset(split.train, learner=clone(learner), validation=split.validation, name=f"fold_{number}")
        for number, split in enumerate(splits)
        if number not in finished
    )
    fits = fit_jobs(data.bags, jobs)
    for number, split in enumerate(splits):
        if number in finished:
            yield finished[number]
            continue
        model = next(fits).model
        answers = _answers(model, data, split.test)
        if store:
            arrays = answers.scores | (packed(model) if keep_models else {})
            store.save(names[number], {"best_params": answers.best_params}, arrays)
            store.discard("fit-")
        yield answers, model if keep_models else None


def _checkpoint_names(
    learner: BagClassifier, data: Dataset, splits: list[OuterSplit], coarse: bool = False
) -> list[str]:
    work = fingerprint(learner, data.bags, data.labels, data.groups, weights=data.weights, coarse=coarse)
    return [f"fold-{fingerprint(work, *split)}" for split in splits]


def given_splits(data: Dataset) -> list[OuterSplit]:
    """The splits that came with the data.

    Where a split has no test bags, its validation bags take their place, and so never reach the fit.

    Parameters
    ----------
    data : Dataset
        With `parts`.

    Returns
    -------
    list of OuterSplit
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
        splits.append(OuterSplit(np.flatnonzero(train), np.flatnonzero(test), validation if validation.any() else None))
    return splits


def evaluate(model: BagClassifier, data: Dataset) -> Result:
    """Score bags and their instances with a fitted model.

    Parameters
    ----------
    model : BagClassifier
    data : Dataset
        There are metrics for each level that has labels.

    Returns
    -------
    Result
        With one fold.
    """
    check_classifier(model)._check_fitted()
    target = model.target_
    truth = _truth(data, target)
    everything = np.arange(len(data))
    fold = _fold(data, target, truth, everything, _answers(model, data, everything), model)
    return Result(data, _classes(target), [fold])


def fit_on(learner: BagClassifier, data: Dataset, validation: np.ndarray | None = None) -> BagClassifier:
    """Fit a copy of `learner` to the bags, bag labels, groups and weights of `data`, and to nothing else.

    Parameters
    ----------
    learner : BagClassifier
    data : Dataset
    validation : bool ndarray of shape (bags,), optional
        The bags that a network sets aside to stop early.

    Returns
    -------
    BagClassifier
    """
    job = replace(_job(clone(learner), data), validation=validation)
    (fit,) = fit_jobs(data.bags, [job])
    return fit.model


def _job(learner: BagClassifier, data: Dataset) -> Job:
    labels = _labels(data)
    return Job.on_all(learner, data.bags, labels, data.weights, data.groups)


def _labels(data: Dataset) -> np.ndarray:
    if not isinstance(data, Dataset):
        raise InputError(f"expected a Dataset, got {type(data).__name__}; make one with Dataset(bags, labels)")
    if data.labels is None:
        raise InputError("the bags have no labels; name their column with label=, or a table of them with labels=")
    return data.labels


def check_test_labels(learner: BagClassifier, data: Dataset, test: Dataset) -> None:
    """Raise `InputError` now, if a fit to `data` could not be measured on `test`."""
    _truth(test, learner.target_of(data.bags, _labels(data)))


def _truth(data: Dataset, target: Target) -> dict[str, np.ndarray]:
    """The codes of all the labels at each level."""
    truth = {"bag": target.unknown(len(data)), "instance": target.unknown(data.bags.n_instances)}
    columns = data.bags.schema.options.get("label_columns")
    if data.labels is not None:
        truth["bag"] = target.encode(target.in_own_order(data.labels, columns), "bag label")
    if data.instance_labels is None:
        return truth
    if data.labels is not None and target.may_be_mask(data.instance_labels, data.labels.repeat(data.bags.sizes, 0)):
        message = "the instance labels are only 0 and 1, though the bags have other classes"
        remedy = "if they are a mask, leave them out: they must name classes"
        warnings.warn(f"{message}; {remedy}", DataWarning, stacklevel=3)
    truth["instance"] = target.encode_instances(target.in_own_order(data.instance_labels, columns))
    return truth


def _answers(model: BagClassifier, data: Dataset, test: np.ndarray) -> Answers:
    scores = model.all_scores(data.bags.take(test))
    finite = np.isfinite(scores["bag"]).reshape(len(test), -1).all(1)
    if not finite.all():
        raise InputError(f"bag {data.bag_ids[test][finite.argmin()]} has no finite score; look for extreme features")
    probabilities = model._probabilities(scores["bag"])
    if probabilities is not None:
        scores = scores | {"probability": probabilities}
    return Answers(scores, getattr(model, "best_params_", None))


def _fold(
    data: Dataset,
    target: Target,
    truth: dict[str, np.ndarray],
    test: np.ndarray,
    answers: Answers,
    model: BagClassifier | None,
) -> Fold:
    held_out = {"bag": truth["bag"][test], "instance": truth["instance"][data.bags.rows_of(test)]}
    groups = None
    measured = in_measured_groups(data, truth["bag"])
    if measured is not None and data.groups is not None:
        own = measured[test]
        groups = by_group(data.groups[test][own], held_out["bag"][own], answers.scores["bag"][own])
    return Fold(test, answers.scores, held_out, answers.best_params, target, groups, model)


def _classes(target: Target) -> np.ndarray:
    return getattr(target, "classes", np.empty(0))
