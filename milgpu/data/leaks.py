"""Features and covariates that give the label away."""

import warnings
from dataclasses import replace

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.dataset import Dataset
from milgpu.core.labels import is_unknown
from milgpu.core.metrics import spearman
from milgpu.core.schema import find_name
from milgpu.core.targets import Classes
from milgpu.data.assembly import FEWEST_TO_JUDGE, is_copy, label_codes
from milgpu.data.cohorts.other_ties import behaves_like_patients, with_bag_columns
from milgpu.data.options import Options
from milgpu.runtime.errors import DataWarning, InputError, listed

MOST_CHANGES = 0.4  # of the label along a feature that gives it away, as a share of those in a random order
MOST_FOR_COVARIATE = 0.15  # likewise; the user chose it, and may well know that it predicts
SAME_RANKS = 0.99  # Spearman's correlation
# Why a column is left out:
COPY = "repeats the label"
TELLING = "is constant in every bag and nearly gives the label away,"
INSTANCE_COPY = "equals the instance labels"
PATIENT = "behaves like a patient's id, with one label for each of its values,"


def without_label_copies(data: Dataset, options: Options) -> Dataset:
    """Leave out each column that is a label under another name, or that is constant in every bag and gives one away.

    Parameters
    ----------
    data : Dataset
        It is changed in place.
    options : Options
        The columns in `keep` stay. With `like`, the choice made in training is repeated.

    Returns
    -------
    Dataset
    """
    schema = data.bags.schema
    columns = schema.features() or {str(index): {None: index} for index in range(data.bags.n_features)}
    if options.like is None:
        candidates = {name: features for name, features in columns.items() if name not in options.keep}
        reasons = _leaking_columns(data, candidates)
    elif schema.names:  # a model matches named columns itself
        reasons = {}
    else:  # as in training, so that the remaining features keep their indices
        reasons = {name: "was not trained on" for name in options.remembered("ignore", ()) if name in columns}
    if not reasons:
        return data
    copies = list(reasons)
    if len(copies) == len(columns):
        reason = reasons[copies[0]].removesuffix(",")
        raise InputError(f"the only feature column, {listed(copies)}, {reason}; name it under keep= to use it")
    warn_of_columns_left_out(reasons)
    patients = [name for name in copies if reasons[name] == PATIENT]
    first_rows = data.bags.x.numpy()[data.bags.starts] if patients else np.empty(0)
    values = {name: _column(first_rows, columns[name]).astype(str) for name in patients}
    with_bag_columns(data, values, data.bag_ids)
    schema = data.bags.schema
    kept = sorted(index for name in columns if name not in copies for index in columns[name].values())
    schema = replace(
        schema,
        names=schema.names and tuple(schema.names[index] for index in kept),
        levels={name: levels for name, levels in schema.levels.items() if name not in copies},
        options=schema.options | {"ignore": [*schema.options.get("ignore", ()), *copies]},
    )
    data.bags = data.bags.with_features(data.bags.x[:, kept], schema)
    return data


def warn_of_columns_left_out(reasons: dict[str, str]) -> None:
    """Give one warning for each reason, from the reason for each column that is left out."""
    for reason in dict.fromkeys(reasons.values()):
        names = listed(name for name in reasons if reasons[name] == reason)
        warnings.warn(f"column {names} {reason} and is left out; keep= keeps it", DataWarning, stacklevel=2)


def check_covariates(data: Dataset, options: Options) -> None:
    """Refuse covariates that restate a label, as a time in days does one in months, unless they are in `keep`."""
    covariates = data.bags.covariates
    if covariates is None or data.labels is None:
        return
    telling = []
    for name, indices in covariates.schema.features().items():
        if find_name(name, options.keep):
            continue
        values = covariates.values[:, list(indices.values())]
        for labels in _columns_of(data.labels):
            known = ~np.isnan(values).any(1) & ~is_unknown(labels)
            column = values[known, 0] if len(indices) == 1 else values[known].argmax(1)
            if known.sum() >= FEWEST_TO_JUDGE and _tells(column, labels[known], data, MOST_FOR_COVARIATE):
                telling.append(name)
    if telling:
        message = f"the covariate {listed(dict.fromkeys(telling))} nearly gives the label away"
        raise InputError(f"{message}; leave it out, or name it under keep= if it is known before the outcome")


def _columns_of(labels: np.ndarray) -> list[np.ndarray]:
    if labels.dtype.names:
        return [labels[name] for name in labels.dtype.names]
    return list(labels.reshape(len(labels), -1).T)


def _tells(values: np.ndarray, labels: np.ndarray, data: Dataset, most_changes: float) -> bool:
    """Whether a value for each bag nearly gives its label away."""
    codes = label_codes(labels)
    n_classes = codes.max() + 1
    are_classes = (data.bags.schema.target or Classes.name) == Classes.name or labels.dtype.kind == "U"
    if n_classes > 2 and not are_classes:
        return _ranks_alike(values, labels)
    return bool(n_classes <= len(codes) / 2 and _nearly_gives(values, codes, most_changes))


def _leaking_columns(data: Dataset, columns: dict[str, dict[str | None, int]]) -> dict[str, str]:
    """The reason for each of those `columns`, given as by `Schema.features`, that is to be left out."""
    if data.labels is None or len(data.bags.x) < FEWEST_TO_JUDGE:
        return {}
    x = data.bags.x.numpy()
    constant = _constant_in_bags(data.bags)
    reasons: dict[str, str] = {}
    for labels in [] if data.instance_labels is None else _columns_of(data.instance_labels):
        known = np.flatnonzero(~is_unknown(labels))
        if len(known) >= FEWEST_TO_JUDGE:
            reasons |= dict.fromkeys(_copies_of(labels[known], x, known, columns), INSTANCE_COPY)
    first_rows = x[data.bags.starts] if constant.any() else x[:0]
    of_bags = {name: _column(first_rows, own) for name, own in columns.items() if constant[list(own.values())].all()}
    for labels in _columns_of(data.labels):
        known = ~is_unknown(labels)
        if known.any():
            telling = [name for name in of_bags if _tells(of_bags[name][known], labels[known], data, MOST_CHANGES)]
            reasons |= dict.fromkeys(telling, TELLING)
            rows = data.bags.rows_of(known)
            copies = _copies_of(labels[known], x, rows, columns, data.bags.sizes[known])
            reasons |= dict.fromkeys(copies, COPY)
    for name, values in of_bags.items() if data.groups is None else ():
        if reasons.get(name) != COPY and (values == values.round()).all() and behaves_like_patients(values, data):
            reasons[name] = PATIENT
    return {name: reasons[name] for name in columns if name in reasons}


def _column(x: np.ndarray, features: dict[str | None, int]) -> np.ndarray:
    """A column's values, from its features. One-hot coding is undone."""
    indices = list(features.values())
    return x[:, indices[0]] if len(indices) == 1 else x[:, indices].argmax(1)


def _copies_of(
    labels: np.ndarray,
    x: np.ndarray,
    rows: np.ndarray,
    columns: dict[str, dict[str | None, int]],
    sizes: np.ndarray | int = 1,
) -> list[str]:
    """The columns that recode some labels in some `rows` of `x`. Each label stands for as many rows as `sizes` says."""
    codes = label_codes(labels)
    row_codes = np.repeat(codes, sizes)
    n_classes = codes.max() + 1
    labels_repeat = n_classes <= len(codes) / 2  # else any column with a value for each of them recodes them
    copies = []
    for name, features in columns.items():
        if len(features) > n_classes:
            continue
        column = _column(x, features) if len(rows) == len(x) else _column(x, features)[rows]
        if is_copy(column, row_codes) and (labels_repeat or _are_equal(column, np.repeat(labels, sizes))):
            copies.append(name)
    return copies


def _are_equal(values: np.ndarray, labels: np.ndarray) -> bool:
    return labels.dtype.kind in "biuf" and np.allclose(values, labels, rtol=1e-6, atol=0)


def _ranks_alike(values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether a feature restates some amounts on another scale, as a concentration does its logarithm."""
    return len(labels) >= FEWEST_TO_JUDGE and abs(spearman(labels, values)) > SAME_RANKS


def _constant_in_bags(bags: Bags) -> np.ndarray:
    """A mask of the features, of shape (features,). Where most bags have one instance, it says nothing and is False."""
    if bags.n_instances < 1.5 * len(bags):
        return np.zeros(bags.n_features, bool)
    x = bags.x.numpy()
    some = bags.starts[bags.sizes > 1][:100]  # they rule most features out cheaply
    constant = (x[some] == x[some + 1]).all(0)
    for feature in np.flatnonzero(constant):
        constant[feature] = (x[:, feature] == np.repeat(x[bags.starts, feature], bags.sizes)).all()
    return constant


def _nearly_gives(values: np.ndarray, codes: np.ndarray, most_changes: float) -> bool:
    """Whether the bags' labels seldom change along the sorted `values`, by Wald and Wolfowitz's count of runs."""
    shuffled = np.random.default_rng(0).permutation(len(codes))  # a file may be sorted by its labels
    in_order = codes[shuffled[np.argsort(values[shuffled], kind="stable")]]
    changes = np.count_nonzero(np.diff(in_order))
    by_chance = len(codes) - np.square(np.bincount(codes)).sum() / len(codes)
    spread = by_chance / np.sqrt(len(codes))
    return bool(changes <= most_changes * by_chance and by_chance - changes > 4 * spread)
