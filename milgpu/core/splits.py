"""Folds of bags: stratified, grouped and repeated. Wrappers cross-validate inside `fit`, so this lies beside them."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from milgpu.core.labels import is_unknown
from milgpu.core.rules import SEED, at_least
from milgpu.runtime.errors import InputError

Split: TypeAlias = tuple[np.ndarray, np.ndarray]  # the indices of the training bags and of the test bags
CV: TypeAlias = "int | Iterable[tuple[ArrayLike, ArrayLike]] | Any"


def make_splits(
    cv: CV, labels: np.ndarray, groups: ArrayLike | None = None, repeats: int = 1, random_state: int | None = 0
) -> list[Split]:
    """(train, test) bag indices, one repeat after another.

    `cv` is a number of shuffled, stratified folds, or a list of splits, or a scikit-learn splitter.
    """
    at_least(1).check("repeats", repeats)
    SEED.check("random_state", random_state)
    groups = None if groups is None else _checked_groups(groups, labels)
    if isinstance(cv, Integral):
        splits = _stratified(int(cv), labels, groups, repeats, random_state)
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
    return [_checked(fold, split, labels) for fold, split in enumerate(splits)]


def hold_out(labels: np.ndarray, share: float, groups: ArrayLike | None, rng: np.random.Generator) -> np.ndarray:
    """A mask of about `share` of each class's bags, in whole groups. Every class keeps a bag outside it."""
    groups = np.arange(len(labels)) if groups is None else _checked_groups(groups, labels)
    unit = np.unique(groups.astype(str) if groups.dtype == object else groups, return_inverse=True)[1]
    code = np.unique(labels, return_inverse=True)[1]
    counts = np.zeros((unit.max() + 1, code.max() + 1))
    np.add.at(counts, (unit, code), 1)
    total, taken, chosen = counts.sum(0), np.zeros(counts.shape[1]), np.zeros(len(counts), bool)
    for group in rng.permutation(len(counts)):
        if (taken < share * total)[counts[group] > 0].all() and (taken + counts[group] < total).all():
            taken, chosen[group] = taken + counts[group], True
    return chosen[unit]


def _checked_groups(groups: ArrayLike, labels: np.ndarray) -> np.ndarray:
    groups = np.asarray(groups)
    if groups.shape != labels.shape or is_unknown(groups).any():
        raise InputError(f"{len(labels)} bags need one known group each, got {(~is_unknown(groups.ravel())).sum()}")
    return groups


def _stratified(folds: int, labels: np.ndarray, groups: np.ndarray | None, repeats: int, seed: int | None) -> list[Any]:
    at_least(2).check("the number of folds", folds)
    units, unit = (np.arange(len(labels)), "bags") if groups is None else (groups, "groups")
    count, label = min((len(set(units[labels == label].tolist())), label) for label in np.unique(labels).tolist())
    if count < folds:
        mend = f"use at most {count} folds" if count > 1 else f"it needs more {unit}"
        raise InputError(f"{folds} folds are more than the {count} {unit} of class {label!r}; {mend}")
    kind = StratifiedKFold if groups is None else StratifiedGroupKFold
    splitter = kind(folds, shuffle=True, random_state=np.random.RandomState(seed))
    return [split for _ in range(repeats) for split in splitter.split(labels, labels, groups)]


def _checked(fold: int, split: Any, labels: np.ndarray) -> Split:
    parts = [np.asarray(part) for part in split] if isinstance(split, Iterable) else []
    parts = [np.flatnonzero(part) if part.dtype == bool and part.shape == labels.shape else part for part in parts]
    if len(parts) != 2 or any(
        part.ndim != 1 or part.dtype.kind not in "iu" or not len(part) or part.min() < 0 or part.max() >= len(labels)
        for part in parts
    ):
        raise InputError(f"fold {fold} must be two non-empty lists of bag indices, from 0 to {len(labels) - 1}")
    train, test = (part.astype(np.int64) for part in parts)
    if len(shared := np.intersect1d(train, test)):
        raise InputError(f"fold {fold} has the bag at index {shared[0]} in both its training and its test bags")
    if len(lacking := np.setdiff1d(labels, labels[train])):
        raise InputError(f"fold {fold} has no training bag of class {lacking[0].item()!r}; use fewer folds")
    return train, test
