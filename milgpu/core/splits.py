"""Folds of bags: stratified, grouped and repeated."""

import warnings
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import StratifiedKFold

from milgpu.core.arrays import as_array
from milgpu.core.labels import is_unknown
from milgpu.core.rules import SEED, at_least
from milgpu.core.targets import Target
from milgpu.runtime.errors import DataWarning, InputError, listed

Split: TypeAlias = tuple[np.ndarray, np.ndarray]  # the indices of the training bags and of the test bags
CV: TypeAlias = "int | Iterable[tuple[ArrayLike, ArrayLike]] | Any"


def make_splits(
    cv: CV,
    labels: np.ndarray,
    groups: ArrayLike | None = None,
    repeats: int = 1,
    random_state: int | None = 0,
    are_classes: bool = True,
    ties: Sequence[np.ndarray] | None = None,
) -> list[Split]:
    """Draw folds, or check the ones that are given.

    Parameters
    ----------
    cv : int, list of (train, test) indices, or a scikit-learn splitter
        A number gives shuffled, stratified folds.
    labels : ndarray of shape (bags,)
        What to stratify by: `Target.strata`.
    groups : array of shape (bags,), optional
        Bags of one group stay in one fold.
    repeats : int
        How often a number of folds is drawn.
    random_state : int or None
    are_classes : bool
        Whether every value of `labels` must be among each fold's training bags. If not, rare values are merged.
    ties : sequence of arrays of shape (bags,), optional
        As in `without_overlap`, for folds that ignore them. By default, the groups.

    Returns
    -------
    list of (ndarray, ndarray)
        The indices of the training bags and of the test bags, one repeat after another.
    """
    at_least(1).check("repeats", repeats)
    SEED.check("random_state", random_state)
    groups = None if groups is None else as_groups(groups, len(labels))
    if isinstance(cv, Integral):
        strata = labels if are_classes else _without_rare(int(cv), labels, groups)
        splits = _stratified(int(cv), strata, groups, repeats, random_state)
    elif repeats != 1:
        raise InputError("repeats needs cv to be a number of folds")
    elif hasattr(cv, "split") and not isinstance(cv, str):
        splits = list(cv.split(labels, labels, groups))
    elif isinstance(cv, Iterable) and not isinstance(cv, str):
        splits = list(cv)
    else:
        raise InputError(f"cv must be a number of folds, a list of (train, test) indices or a splitter; got {cv!r}")
    if not splits:
        raise InputError("cv holds no splits")
    classes = labels if are_classes else np.zeros(len(labels))
    splits = [_checked(fold, split, classes) for fold, split in enumerate(splits)]
    if ties is None:
        ties = [] if groups is None or isinstance(cv, Integral) else [groups]
    return without_overlap(splits, ties, classes)


def without_overlap(splits: list[Split], ties: Sequence[np.ndarray], classes: np.ndarray) -> list[Split]:
    """Leave out of each split, with a warning, the training bags that are tied to one of its test bags.

    Parameters
    ----------
    splits : list of (ndarray, ndarray)
    ties : sequence of arrays of shape (bags,)
        Two bags are tied if one of these gives them the same name.
    classes : ndarray of shape (bags,)
        Each must keep a training bag.

    Returns
    -------
    list of (ndarray, ndarray)
    """
    if not ties:
        return splits
    coded = [np.unique(names.astype(str), return_inverse=True) for names in ties]
    kept = []
    shared: dict[str, None] = {}
    for train, test in splits:
        overlaps = np.zeros(len(train), bool)
        for names, codes in coded:
            own = np.isin(codes[train], codes[test]) & ~overlaps
            shared |= dict.fromkeys(names[np.unique(codes[train[own]])].tolist())
            overlaps |= own
        if len(np.setdiff1d(classes[train], classes[train[~overlaps]])):
            raise InputError(
                f"the split puts {listed(shared)} in training and in test, and too few training bags are left without "
                "them; use a number of folds instead, or say allow_overlap=true"
            )
        kept.append((train[~overlaps], test))
    if shared:
        count = max(len(before) - len(after) for (before, _), (after, _) in zip(splits, kept, strict=True))
        fault = "the split ignores" if len(splits) == 1 else "these folds ignore"
        extent = f"{count:,}" if len(splits) == 1 else f"up to {count:,} in a fold"
        message = f"{fault} the groups or copies of bags: {listed(shared)} is in training and in test"
        warnings.warn(
            f"{message}, so those training bags are left out ({extent}); allow_overlap=true keeps them",
            DataWarning,
            stacklevel=2,
        )
    return kept


def splits_for(
    target: Target,
    cv: CV,
    labels: np.ndarray,
    groups: ArrayLike | None,
    repeats: int,
    random_state: int | None,
    ties: Sequence[np.ndarray] | None = None,
) -> list[Split]:
    """`make_splits`, stratified as suits the target of some labels."""
    return make_splits(cv, target.strata(labels), groups, repeats, random_state, target.needs_every_stratum, ties)


def most_folds(target: Target, labels: np.ndarray, groups: np.ndarray) -> int:
    """The largest number of folds that some groups, of shape (bags,), allow."""
    strata = target.strata(labels) if target.needs_every_stratum else np.zeros(len(labels))
    return min(_units_by_stratum(strata, groups).values())


def _units_by_stratum(strata: np.ndarray, groups: np.ndarray | None) -> dict[Any, int]:
    """How many groups have a bag of each stratum. Without groups, how many bags it has."""
    units = np.arange(len(strata)) if groups is None else groups
    return {value: len(set(units[strata == value].tolist())) for value in np.unique(strata).tolist()}


def hold_out(labels: np.ndarray, share: float, groups: ArrayLike | None, rng: np.random.Generator) -> np.ndarray:
    """Set aside about `share` of each class's bags, in whole groups. Every class keeps a bag that is not set aside.

    Parameters
    ----------
    labels : ndarray of shape (bags,)
        What to stratify by.
    share : float
    groups : array of shape (bags,) or None
    rng : numpy.random.Generator

    Returns
    -------
    bool ndarray of shape (bags,)
    """
    groups = np.arange(len(labels)) if groups is None else as_groups(groups, len(labels))
    group_of_bag = np.unique(groups.astype(str) if groups.dtype == object else groups, return_inverse=True)[1]
    counts = _class_counts(group_of_bag, labels)
    total = counts.sum(0)
    taken = np.zeros_like(total)
    chosen = np.zeros(len(counts), bool)
    for group in rng.permutation(len(counts)):
        wanted = (taken < share * total)[counts[group] > 0].all()
        leaves_every_class = (taken + counts[group] < total).all()
        if wanted and leaves_every_class:
            taken += counts[group]
            chosen[group] = True
    return chosen[group_of_bag]


def in_whole_groups(validation: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """A mask of validation bags, which the other bags of their groups have joined, since none of them may train."""
    if groups is None or validation.dtype != bool or validation.shape != groups.shape:
        return validation
    whole = np.isin(groups, groups[validation])
    if (whole != validation).any():
        shared = listed(dict.fromkeys(groups[whole & ~validation].tolist()))
        message = f"group {shared} has training and validation bags, so all of them count as validation bags"
        warnings.warn(message, DataWarning, stacklevel=2)
    return whole


def as_groups(groups: ArrayLike, n_bags: int) -> np.ndarray:
    """Check that there is one known group for each bag, and give them as an array of shape (bags,)."""
    groups = as_array(groups)
    if groups.shape != (n_bags,) or is_unknown(groups).any():
        raise InputError(f"{n_bags} bags need one known group each, got {(~is_unknown(groups.ravel())).sum()}")
    cannot_be_sorted = groups.dtype == object and len({isinstance(name, str) for name in groups.tolist()}) > 1
    return groups.astype(str) if cannot_be_sorted else groups


def _without_rare(folds: int, strata: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """The strata, of which those with fewer bags or groups than folds have joined the commonest."""
    n_units = len(strata) if groups is None else len(set(groups.tolist()))
    if n_units < folds:
        raise InputError(f"{folds} folds are more than the {n_units} {'bags' if groups is None else 'groups'}")
    counts = _units_by_stratum(strata, groups)
    commonest = max(counts, key=counts.__getitem__)
    return np.where(np.isin(strata, [value for value in counts if counts[value] < folds]), commonest, strata)


def _stratified(folds: int, labels: np.ndarray, groups: np.ndarray | None, repeats: int, seed: int | None) -> list[Any]:
    at_least(2).check("the number of folds", folds)
    unit_name = "bags" if groups is None else "groups"
    units_by_class = _units_by_stratum(labels, groups)
    rarest = min(units_by_class, key=units_by_class.__getitem__)
    count = units_by_class[rarest]
    if count < folds:
        fix = f"use at most {count} folds" if count > 1 else f"it needs more {unit_name}"
        raise InputError(f"{folds} folds are more than the {count} {unit_name} of class {rarest!r}; {fix}")
    rng = np.random.RandomState(seed)
    return [split for _ in range(repeats) for split in _shuffled_folds(folds, labels, groups, rng)]


def _shuffled_folds(
    folds: int, labels: np.ndarray, groups: np.ndarray | None, rng: np.random.RandomState
) -> Iterable[Split]:
    if groups is None:
        return StratifiedKFold(folds, shuffle=True, random_state=rng).split(labels, labels)
    names, group_of_bag = np.unique(groups, return_inverse=True)
    place_of_bag = np.argsort(rng.permutation(len(names)))[group_of_bag]
    fold_of_bag = _folds_of_groups(_class_counts(place_of_bag, labels), folds)[place_of_bag]
    return [(np.flatnonzero(fold_of_bag != fold), np.flatnonzero(fold_of_bag == fold)) for fold in range(folds)]


def _class_counts(group_of_bag: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How many bags each group has of each class, of shape (groups, classes)."""
    class_of_bag = np.unique(labels, return_inverse=True)[1]
    counts = np.zeros((group_of_bag.max() + 1, class_of_bag.max() + 1))
    np.add.at(counts, (group_of_bag, class_of_bag), 1)
    return counts


def _folds_of_groups(counts: np.ndarray, folds: int) -> np.ndarray:
    """Put each group, the most lopsided first, in the fold where it spreads the classes most evenly.

    These are the folds of scikit-learn's `StratifiedGroupKFold`, which tries them one by one, in thirty times the time.
    Rounding breaks its ties, so the spreads are computed as by `shares.std(1).mean(1)`, but with less overhead.
    """
    totals = counts.sum(0)
    in_folds = np.zeros((folds, len(totals)))
    sizes = [0.0] * folds
    group_sizes = counts.sum(1).tolist()
    each_fold = np.eye(folds)[:, :, None]
    chosen = np.empty(len(counts), np.int64)
    total = np.add.reduce
    for group in np.argsort(-counts.std(1), kind="stable").tolist():
        shares = (in_folds + each_fold * counts[group]) / totals  # (fold that is tried, folds, classes)
        shares -= total(shares, 1, keepdims=True) / folds
        spreads = (total(np.sqrt(total(shares * shares, 1) / folds), 1) / len(totals)).tolist()
        best = 0
        for fold in range(1, folds):
            is_tie = abs(spreads[fold] - spreads[best]) <= 1e-8 + 1e-5 * spreads[best]
            if spreads[fold] < spreads[best] or (is_tie and sizes[fold] < sizes[best]):
                best = fold
        chosen[group] = best
        in_folds[best] += counts[group]
        sizes[best] += group_sizes[group]
    return chosen


def _checked(fold: int, split: Any, labels: np.ndarray) -> Split:
    parts = [_as_indices(part, len(labels)) for part in split] if isinstance(split, Iterable) else []
    if len(parts) != 2 or parts[0] is None or parts[1] is None:
        raise InputError(f"fold {fold} must be two non-empty lists of bag indices, from 0 to {len(labels) - 1}")
    train = parts[0]
    test = parts[1]
    shared = np.sort(test[np.isin(test, train, kind="table")])
    if len(shared):
        raise InputError(f"fold {fold} has the bag at index {shared[0]} in both its training and its test bags")
    lacking = np.setdiff1d(np.delete(labels, train), labels[train])
    if len(lacking):
        raise InputError(f"fold {fold} has no training bag of class {lacking[0].item()!r}; use fewer folds")
    return train, test


def _as_indices(part: ArrayLike, n_bags: int) -> np.ndarray | None:
    """Indices or a mask as indices; None if they are neither, or name no bag."""
    indices = as_array(part)
    if indices.dtype == bool and indices.shape == (n_bags,):
        indices = np.flatnonzero(indices)
    if indices.ndim != 1 or indices.dtype.kind not in "iu" or not len(indices):
        return None
    return indices.astype(np.int64) if indices.min() >= 0 and indices.max() < n_bags else None
