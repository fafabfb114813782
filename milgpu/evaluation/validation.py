"""Cross-validation, and scoring a test set. This is the only place where instance labels are read."""

import copy
import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from milgpu.core.annotations import ANNOTATION, is_annotated
from milgpu.core.arrays import as_array
from milgpu.core.bags import Bags, SparseBags
from milgpu.core.dataset import Dataset
from milgpu.core.labels import differs, is_unknown
from milgpu.core.rules import BOOLEAN, one_of
from milgpu.core.splits import CV, as_groups, in_whole_groups, most_folds, splits_for, without_overlap
from milgpu.core.targets import Target
from milgpu.core.ties import copies, joined_groups, same_bags, same_groups
from milgpu.data.cohorts.patients import barcode_patient
from milgpu.data.matching import in_layout_of
from milgpu.evaluation.results import BASELINE_KEYS, Candidate, Fold, GroupScores, Result, candidates_of
from milgpu.fitting.overlap import fit_in_stages
from milgpu.learners.base import BagClassifier, Job, fit_jobs
from milgpu.learners.base.classifier import check_classifier
from milgpu.learners.meta.wrapper import cv_results_of
from milgpu.learners.saving import load, save
from milgpu.preprocessing.drift import warn_if_seen
from milgpu.runtime import monitor
from milgpu.runtime.errors import DataWarning, InputError
from milgpu.storage import checkpoints
from milgpu.storage.fingerprint import fingerprint
from milgpu.storage.modelfile import NotStorableError

log = logging.getLogger(__name__)
KEPT_VALUES = 2**25  # of the features, times the folds, up to which "auto" keeps the models


class OuterSplit(NamedTuple):
    """The indices of the bags to fit on and of the test bags, and a mask of validation bags among the former."""

    train: np.ndarray
    test: np.ndarray
    validation: np.ndarray | None = None


class FoldScores(NamedTuple):
    """A model's `all_scores` on some bags, with any probabilities; what its search chose and tried; and it, if kept."""

    scores: dict[str, np.ndarray]
    best_params: dict[str, Any] | None
    model: BagClassifier | None
    candidates: list[Candidate]


def cross_validate(
    learner: BagClassifier,
    data: Dataset,
    cv: CV = 10,
    *,
    repeats: int = 1,
    random_state: int | None = 0,
    keep_models: bool | str = False,
    allow_overlap: bool = False,
) -> Result:
    """Fit a copy of `learner` on each fold's training bags, and score its test bags and their instances.

    All the folds go to the learner as one batch of jobs. Inside `checkpoints.keeping`, each is kept as it ends, and a
    kernel learner on a GPU takes them a few at a time.

    Parameters
    ----------
    learner : BagClassifier
        A `BagSearchCV` makes this a nested search.
    data : Dataset
        Its groups stay together, in inner folds too, as do copies of a bag. Its weights reach every fit, and its
        annotations the fits that train on their bags. Annotated instances are left out of the instances' metrics.
    cv : int, list of (train, test) bag indices, scikit-learn splitter, or "given"
        A number gives stratified folds, and "given" takes the splits in `data.parts`.
    repeats : int
        How often a number of folds is drawn.
    random_state : int or None
        Draws the folds.
    keep_models : bool or "auto"
        Whether each of the result's `folds` keeps its `model`. "auto" keeps those that cost little: it needs small or
        sparse data, and a fold that does not come from a checkpoint.
    allow_overlap : bool
        Whether folds that you give keep the training bags that share a group with a test bag, or are copies of one.
        By default those are left out, with a warning. With it, the folds that are drawn may part copies too.

    Returns
    -------
    Result
        Its `data.groups` are those that the folds kept whole.
    """
    (BOOLEAN | one_of("auto")).check("keep_models", keep_models)
    labels = _labels(data)
    target = check_classifier(learner).target_of(data.bags, labels)
    if allow_overlap:
        data = copy.copy(data)
        data.bags = copy.copy(data.bags)
        data.bags.schema = data.bags.schema.with_options(allow_overlap=True)
    has_groups = data.groups is not None
    bags = data.bags.staged(learner._staging_device())  # one upload serves all the folds
    data, ties = _with_tied_groups(_without_mask(data, target), bags)
    truth = _truth(data, target)
    measured = _in_measured_groups(data, truth["bag"]) if has_groups else None
    if isinstance(cv, str) and cv == "given":
        splits = _given_splits(data, ties)
        splits_for(target, [split[:2] for split in splits], labels, None, repeats, None)  # checks them
    else:
        if isinstance(cv, Integral) and (not has_groups or data.bags.schema.options.get("inferred_groups")):
            cv = _feasible_folds(int(cv), data, target)
        folds_of_cv = splits_for(target, cv, labels, data.groups, repeats, random_state, ties)
        splits = [OuterSplit(*split) for split in folds_of_cv]
    learner._refuse_seen(bags, np.concatenate([split.test for split in splits]))
    with_baselines = need_baselines(target, truth["bag"], [split.test for split in splits])
    needs_models = keep_models != "auto" and bool(keep_models)
    keeps_models = needs_models or (keep_models == "auto" and _are_models_small(bags, len(splits)))
    folds = []
    with monitor.progress("folds", len(splits)) as advance:
        held_out = _out_of_fold_scores(learner, data, bags, splits, needs_models, with_baselines)
        for number, scored in enumerate(held_out):
            scored = scored if keeps_models else scored._replace(model=None)
            folds.append(_fold(data, target, truth, splits[number].test, scored, measured))
            for metric, value in folds[-1].metrics.items():
                monitor.scalar(f"folds/{metric}", value, number)
            advance(1)
    return Result(data, target.class_names, folds, repeats, learner)


def _are_models_small(bags: Bags, n_folds: int) -> bool:
    """A model may hold its training instances, as an SVM does, or a large encoder of raw patches."""
    is_small = isinstance(bags, SparseBags) or n_folds * bags.n_instances * bags.n_features <= KEPT_VALUES
    return is_small and bags.schema.patch_shape is None


def _with_tied_groups(data: Dataset, bags: Bags, verbose: bool = True) -> tuple[Dataset, list[np.ndarray]]:
    """The data with their `tied_groups`, and all that ties their bags, as `without_overlap` takes it.

    There are no ties under `allow_overlap`. `bags` are those of the data, on any device.
    """
    given = None if data.groups is None else as_groups(data.groups, len(data))
    same = same_bags(bags, data.structures)
    groups = joined_groups(data.bags, given, same)
    kept_apart = data.given_groups if _has_loose_groups(data) else groups
    if groups is not given:
        data = copy.copy(data)
        data.groups = groups
    if same is not None and verbose:
        count = np.count_nonzero(same != np.arange(len(data)))
        log.info("%s bags repeat the rows, id or structure of another, and are never parted from it", f"{count:,}")
    if data.bags.schema.allow_overlap:
        return data, []
    ties = (kept_apart, joined_groups(data.bags, None, same))  # copies do not join large groups
    return data, [names for names in ties if names is not None]


def _has_loose_groups(data: Dataset) -> bool:
    """Whether the groups come from an id that the labels do not go by. It shapes drawn folds, and no given ones."""
    return data.given_groups is not None and bool(data.bags.schema.options.get("loose_groups"))


def _feasible_folds(folds: int, data: Dataset, target: Target) -> int:
    """Fewer folds, where groups that the user did not name would otherwise make cross-validation impossible."""
    if data.groups is None:
        return folds
    most = most_folds(target, _labels(data), data.groups)
    if not 2 <= most < folds <= most_folds(target, _labels(data), np.arange(len(data))):
        return folds
    warnings.warn(f"the groups of tied bags allow only {most} folds, not {folds}", DataWarning, stacklevel=3)
    return most


def _classes_to_keep(data: Dataset) -> np.ndarray:
    """For `without_overlap`: the labels if they are two classes, and else one class. A fit checks the rest."""
    labels = data.labels
    return labels if labels is not None and labels.ndim == 1 and len(np.unique(labels)) == 2 else np.zeros(len(data))


def _out_of_fold_scores(
    learner: BagClassifier, data: Dataset, bags: Bags, splits: list[OuterSplit], keep_models: bool, with_baselines: bool
) -> Iterator[FoldScores]:
    """Each split's scores, from its checkpoint or from a fit, which then gets one. `keep_models` is of that file."""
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
            model = _unpacked(stored, learner) if keep_models else None
            if model is not None or not keep_models:
                log.info("fold %d was finished before", number)
                candidates = [Candidate(*row) for row in facts.get("candidates", ())]
                finished[number] = FoldScores(scores, facts["best_params"], model, candidates)

    whole = _job(learner, data, bags)
    jobs = (
        whole.subset(split.train, learner=clone(learner), validation=split.validation, name=f"fold_{number}")
        for number, split in enumerate(splits)
        if number not in finished
    )
    fits = fit_in_stages(bags, jobs) if store else fit_jobs(bags, jobs)
    for number, split in enumerate(splits):
        if number in finished:
            yield finished[number]
            continue
        model = next(fits).model
        scored = _scores_of_fold(model, bags, split.test)
        if with_baselines:
            scored = scored._replace(scores=scored.scores | baselines_of(model, bags))
        if store:
            arrays = scored.scores | (_packed(model) if keep_models else {})
            store.save(names[number], {"best_params": scored.best_params, "candidates": scored.candidates}, arrays)
            store.discard("fit-")
        yield scored


def _checkpoint_names(
    learner: BagClassifier, data: Dataset, splits: list[OuterSplit], coarse: bool = False
) -> list[str]:
    work = fingerprint(learner, data.bags, data.labels, data.groups, weights=data.weights, coarse=coarse)
    return [f"fold-{fingerprint(work, *split)}" for split in splits]


def given_splits(data: Dataset) -> list[OuterSplit]:
    """The splits that came with the data.

    Where a split has no test bags, its validation bags take their place, and so never reach the fit. Training bags
    that are tied to a test bag are left out, unless the data were read with `allow_overlap`.

    Parameters
    ----------
    data : Dataset
        With `parts`.

    Returns
    -------
    list of OuterSplit
    """
    data, ties = _with_tied_groups(data, data.bags, verbose=False)
    return _given_splits(data, ties)


def _given_splits(data: Dataset, ties: list[np.ndarray]) -> list[OuterSplit]:
    if data.parts is None:
        raise InputError("cv='given' needs data that came with splits")
    columns = data.parts.reshape(len(data), -1).T
    pairs = []
    for number, parts in enumerate(columns):
        test = parts == ("test" if "test" in parts else "val")
        train = np.isin(parts, ("train", "val")) & ~test
        if "train" not in parts or not test.any():
            raise InputError(f"split {number} needs training bags, and test or validation bags")
        pairs.append((np.flatnonzero(train), np.flatnonzero(test)))
    splits = []
    for parts, (train, test) in zip(columns, without_overlap(pairs, ties, _classes_to_keep(data)), strict=True):
        validation = parts[train] == "val"
        if ties and data.groups is not None:
            validation = in_whole_groups(validation, data.groups[train])
        splits.append(OuterSplit(train, test, validation if validation.any() else None))
    return splits


def apart_from(data: Dataset, test: Dataset) -> Dataset:
    """Training data without the bags that share a patient with a separate test set, or have a copy in it.

    There is a warning if any are left out. Data that were read with `allow_overlap` stay whole, and so do data that
    are their own test set, since that asks for the figures on the training bags.
    """
    if data.bags.schema.allow_overlap:
        return data
    if _are_the_same(data, test):
        message = "the test set is the training set, so its figures are too good; leave it out to cross-validate"
        warnings.warn(message, DataWarning, stacklevel=2)
        return data
    ids = np.concatenate([data.bag_ids.astype(str), test.bag_ids.astype(str)])
    ties = []
    for own in (data.given_groups, None if _has_loose_groups(data) else data.groups):
        if own is not None and test.groups is not None:
            groups = np.concatenate([own.astype(str), test.groups.astype(str)])
            ties.append(groups[same_groups(data.bags, groups)])
    if data.structures is not None and test.structures is not None:
        ties.append(np.concatenate([data.structures, test.structures]))
    # Each set may number its bags from 1, so equal ids alone tie nothing.
    own_names = np.concatenate([ids[: len(data)], np.char.add("test bag ", ids[len(data) :])])
    ties.append(np.array([barcode_patient(bag) or name for bag, name in zip(ids, own_names, strict=True)]))
    test_bags = in_layout_of(test.bags, data.bags.schema)
    if test_bags.n_features == data.bags.n_features:  # else the model will say what is wrong
        ties.append(own_names[copies([data.bags, test_bags])])
    split = np.arange(len(data)), np.arange(len(data), len(ids))
    ((train, _),) = without_overlap([split], ties, _classes_to_keep(data))
    return data if len(train) == len(data) else data[train]


def _are_the_same(data: Dataset, test: Dataset) -> bool:
    """Whether two data sets have the same bags, in the same order."""
    if not (np.array_equal(data.bag_ids, test.bag_ids) and np.array_equal(data.bags.sizes, test.bags.sizes)):
        return False
    return data.bags.digest() == test.bags.digest()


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
    has_groups = data.groups is not None
    data = _without_mask(data, target)
    bags = data.bags.staged(model._staging_device())
    if data.labels is not None and not (data.groups is not None and is_unknown(data.groups).any()):
        # Intervals are to count a bag and its copy once.
        data, _ = _with_tied_groups(data, bags, verbose=False)
    truth = _truth(data, target)
    if data.labels is not None:
        warn_if_seen(model, bags)
    measured = _in_measured_groups(data, truth["bag"]) if has_groups else None
    everything = np.arange(len(data))
    fold = _fold(data, target, truth, everything, _scores_of_fold(model, bags, everything), measured)
    return Result(data, target.class_names, [fold], learner=model)


def fit_on(learner: BagClassifier, data: Dataset, validation: np.ndarray | None = None) -> BagClassifier:
    """Fit a copy of `learner` to the bags, bag labels, groups and weights of `data`, and to nothing else.

    Parameters
    ----------
    learner : BagClassifier
    data : Dataset
    validation : bool ndarray of shape (bags,), optional
        The bags that a network sets aside to stop early, with the others of their groups.

    Returns
    -------
    BagClassifier
    """
    _labels(data)
    bags = data.bags.staged(check_classifier(learner)._staging_device())
    job = _job(clone(learner), data, bags)
    if validation is not None and not data.bags.schema.allow_overlap:
        validation = in_whole_groups(as_array(validation), job.groups)
    (fit,) = fit_jobs(bags, [replace(job, validation=validation)])
    return fit.model


def _job(learner: BagClassifier, data: Dataset, bags: Bags) -> Job:
    return Job.on_all(learner, bags, _labels(data), data.weights, data.groups)


def _labels(data: Dataset) -> np.ndarray:
    if not isinstance(data, Dataset):
        raise InputError(f"expected a Dataset, got {type(data).__name__}; make one with Dataset(bags, labels)")
    if data.labels is None:
        raise InputError("the bags have no labels; name their column with label=, or a table of them with labels=")
    return data.labels


def check_test_labels(learner: BagClassifier, data: Dataset, test: Dataset) -> None:
    """Raise `InputError` now, if a fit to `data` could not be measured on `test`."""
    target = learner.target_of(data.bags, _labels(data))
    _truth(_without_mask(test, target), target)


def _without_mask(data: Dataset, target: Target, verbose: bool = True) -> Dataset:
    """The data without their instance labels, if those only mark some instances and say nothing of the target."""
    marks = data.instance_labels
    if marks is None or data.labels is None or not target.may_be_mask(marks, data.labels, data.bags.sizes):
        return data
    message = "the instance labels are only 0 and 1, though the bags have other labels, so instances are not measured"
    if verbose:
        warnings.warn(f"{message}; label them as the bags are labelled", DataWarning, stacklevel=3)
    unmarked = copy.copy(data)
    unmarked.instance_labels = None
    return unmarked


def label_codes(data: Dataset, target: Target) -> dict[str, np.ndarray]:
    """The codes of the labels at each level, against which scores are measured."""
    return _truth(_without_mask(data, target, verbose=False), target)


def _truth(data: Dataset, target: Target) -> dict[str, np.ndarray]:
    """The codes of all the labels at each level. That of an annotated instance counts as unknown."""
    data = data.in_terms_of(target)
    truth = {"bag": target.unknown(len(data)), "instance": target.unknown(data.bags.n_instances)}
    columns = data.bags.schema.label_columns
    if data.labels is not None:
        truth["bag"] = target.encode(target.in_own_order(data.labels, columns), "bag label")
    if data.instance_labels is not None:
        truth["instance"] = target.encode_instances(target.in_own_order(data.instance_labels, columns))
        if data.bags.has_instance_attr(ANNOTATION):  # they were chosen by a model's scores, and are no fair sample
            truth["instance"] = np.where(is_annotated(data.bags), target.unknown(1).T, truth["instance"].T).T
    return truth


def _scores_of_fold(model: BagClassifier, bags: Bags, test: np.ndarray) -> FoldScores:
    scores = model.all_scores(bags.take(test))
    finite = np.isfinite(scores["bag"]).reshape(len(test), -1).all(1)
    if not finite.all():
        raise InputError(f"bag {bags.ids[test][finite.argmin()]} has no finite score; look for extreme features")
    probabilities = model._probabilities(scores["bag"])
    if probabilities is not None:
        scores = scores | {"probability": probabilities}
    return FoldScores(scores, getattr(model, "best_params_", None), model, candidates_of(cv_results_of(model)))


def _fold(
    data: Dataset,
    target: Target,
    truth: dict[str, np.ndarray],
    test: np.ndarray,
    scored: FoldScores,
    measured: np.ndarray | None,
) -> Fold:
    """`measured` is the result of `_in_measured_groups`."""
    held_out = {"bag": truth["bag"][test], "instance": truth["instance"][data.bags.rows_of(test)]}
    groups = None
    if measured is not None and data.groups is not None:
        own = measured[test]
        groups = _mean_by_group(data.groups[test][own], held_out["bag"][own], scored.scores["bag"][own])
    return Fold(test, scored.scores, held_out, scored.best_params, target, groups, scored.model, scored.candidates)


def _in_measured_groups(data: Dataset, truth: np.ndarray) -> np.ndarray | None:
    """A mask of the bags whose group has one label.

    It is None if no group has two bags, or if the label is not the groups', since most of those have several.
    """
    if data.groups is None or data.labels is None:
        return None
    _, first_bags, group_of_bag = np.unique(data.groups.astype(str), return_index=True, return_inverse=True)
    is_mixed = np.bincount(group_of_bag, differs(truth, truth[first_bags[group_of_bag]])) > 0
    has_several = np.bincount(group_of_bag) > 1
    return ~is_mixed[group_of_bag] if 2 * is_mixed.sum() < has_several.sum() else None


def _mean_by_group(groups: np.ndarray, truth: np.ndarray, scores: np.ndarray) -> GroupScores:
    """From the group, the code and the scores of each of some bags, those of each group."""
    _, first_bags, group_of_bag = np.unique(groups.astype(str), return_index=True, return_inverse=True)
    sums = np.zeros((len(first_bags), *scores.shape[1:]))
    np.add.at(sums, group_of_bag, scores)
    return GroupScores(groups[first_bags], truth[first_bags], (sums.T / np.bincount(group_of_bag)).T)


def need_baselines(target: Target, codes: np.ndarray, tests: Sequence[np.ndarray]) -> bool:
    """Whether most test bags lie in folds whose labels are too alike to be ranked. `tests` has each fold's indices.

    A fold with a single label, as in leave-one-out, holds no pair to compare, so its scores must be set against those
    of other folds. But its model's offset runs against that very label, which the model has seen less of. A model's
    baseline is its mean score over all the bags. Those are the same for every fold, so two baselines differ only as the
    two models do.
    """
    if len(tests) == 1:
        return False
    metric = target.metrics[target.default_metric.removeprefix("bag_")]
    shape = np.shape(target.signal(codes))[1:]
    unranked = [test for test in tests if np.isnan(metric(codes[test], np.zeros((len(test), *shape))))]
    return 2 * sum(map(len, unranked)) > sum(map(len, tests))


def baselines_of(model: BagClassifier, bags: Bags) -> dict[str, np.ndarray]:
    """A model's mean scores of some bags and of their instances, each of shape (1, ...), under `BASELINE_KEYS`."""
    scores = model.all_scores(bags)
    return {key: scores[level].mean(0, np.float64, keepdims=True) for level, key in BASELINE_KEYS.items()}


def _packed(model: BagClassifier) -> dict[str, np.ndarray]:
    """The bytes of a model's file, under "model"; nothing if it cannot be saved.

    They go into a fold's checkpoint, so that a run which keeps its models can resume.
    """
    with TemporaryDirectory() as folder:
        path = Path(folder, "model")
        try:
            save(model, path)
        except NotStorableError as error:
            log.info("a fold's checkpoint lacks its model: %s", error)
            return {}
        return {"model": np.fromfile(path, np.uint8)}


def _unpacked(content: np.ndarray | None, learner: BagClassifier) -> BagClassifier | None:
    """The model of `_packed` bytes, on the device of the learner that gave it; None if it must be fitted again."""
    if content is None:
        return None
    devices = [value for key, value in learner.get_params().items() if key.rpartition("__")[2] == "device"]
    with TemporaryDirectory() as folder:
        path = Path(folder, "model")
        content.tofile(path)
        try:
            return load(path, *devices[:1])
        except InputError as error:
            log.info("a fold is fitted again, since its stored model does not open: %s", error)
            return None
