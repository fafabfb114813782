"""Features and covariates that give the label away."""

import warnings
from dataclasses import replace

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.dataset import Dataset
from milgpu.core.labels import is_unknown
from milgpu.core.metrics import spearman
from milgpu.core.targets import Classes
from milgpu.data.assembly import FEWEST_TO_JUDGE, is_copy, label_codes
from milgpu.data.options import Options
from milgpu.runtime.errors import DataWarning, InputError, listed

MOST_CHANGES = 0.4  # of the label along a feature that gives it away, as a share of those in a random order
MOST_FOR_COVARIATE = 0.15  # likewise; the user chose it, and may well know that it predicts
SAME_RANKS = 0.99  # Spearman's correlation


def without_label_copies(data: Dataset, options: Options) -> Dataset:
    """Leave out each column that is the bag label under another name, and warn of others that give a label away.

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
        copies = _label_copies(data, candidates)
    elif schema.names:  # a model matches named columns itself
        copies = []
    else:  # as in training, so that the remaining features keep their indices
        copies = [name for name in options.remembered("ignore", ()) if name in columns]
    if not copies:
        return data
    if len(copies) == len(columns):
        raise InputError(f"the only feature column, {listed(copies)}, repeats the label; name it under keep= to use it")
    message = f"column {listed(copies)} repeats the label and is left out; keep= keeps it"
    warnings.warn(message, DataWarning, stacklevel=2)
    kept = sorted(index for name in columns if name not in copies for index in columns[name].values())
    schema = replace(
        schema,
        names=schema.names and tuple(schema.names[index] for index in kept),
        levels={name: levels for name, levels in schema.levels.items() if name not in copies},
        options=schema.options | {"ignore": [*schema.options.get("ignore", ()), *copies]},
    )
    data.bags = data.bags.with_features(data.bags.x[:, kept], schema)
    return data


def warn_of_telling_covariates(data: Dataset) -> None:
    """Warn of covariates that restate a label, as a time in days does one in months."""
    covariates = data.bags.covariates
    if covariates is None or data.labels is None:
        return
    telling = []
    for name, indices in covariates.schema.features().items():
        values = covariates.values[:, list(indices.values())]
        for labels in _columns_of(data.labels):
            known = ~np.isnan(values).any(1) & ~is_unknown(labels)
            column = values[known, 0] if len(indices) == 1 else values[known].argmax(1)
            if known.sum() >= FEWEST_TO_JUDGE and _tells(column, labels[known], data, MOST_FOR_COVARIATE):
                telling.append(name)
    if telling:
        message = f"the covariate {listed(dict.fromkeys(telling))} nearly gives the label away"
        warnings.warn(f"{message}; leave it out, unless it is known before the outcome", DataWarning, stacklevel=2)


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


def _label_copies(data: Dataset, columns: dict[str, dict[str | None, int]]) -> list[str]:
    """The names of those `columns`, given as by `Schema.features`, that recode the bag label."""
    if data.labels is None or len(data.bags.x) < FEWEST_TO_JUDGE:
        return []
    constant = _constant_in_bags(data.bags)
    copies = [name for labels in _columns_of(data.labels) for name in _copies_of(labels, data, columns, constant)]
    return list(dict.fromkeys(copies))


def _copies_of(
    labels: np.ndarray, data: Dataset, columns: dict[str, dict[str | None, int]], constant: np.ndarray
) -> list[str]:
    """`_label_copies` for one column of labels, given a mask of the features that are constant in every bag."""
    x = data.bags.x.numpy()
    codes = label_codes(labels)
    row_codes = np.repeat(codes, data.bags.sizes)
    n_classes = codes.max() + 1
    labels_repeat = n_classes <= len(codes) / 2  # else any column with a value for each bag recodes them
    instance_codes = None
    of_instances = data.instance_labels
    if of_instances is not None and of_instances.ndim == 1 and not is_unknown(of_instances).any():
        instance_codes = label_codes(of_instances)
    copies = []
    telling = []
    for name, features in columns.items():
        indices = list(features.values())
        is_constant = constant[indices].all()
        if len(indices) > n_classes and not is_constant:
            continue
        column = x[:, indices[0]] if len(indices) == 1 else x[:, indices].argmax(1)  # undoes one-hot coding
        by_bag = column[data.bags.starts]
        if is_copy(column, row_codes) and (labels_repeat or _are_equal(by_bag, labels)):
            copies.append(name)
        elif instance_codes is not None and is_copy(column, instance_codes):
            # It stays, since instance labels must not choose features.
            message = f"column {name!r} equals the instance labels; name it under ignore="
            warnings.warn(message, DataWarning, stacklevel=2)
        elif is_constant and _tells(by_bag, labels, data, MOST_CHANGES):
            telling.append(name)
    if telling:
        message = f"column {listed(telling)} is constant in every bag and nearly gives the label away"
        warnings.warn(f"{message}; name it under ignore=, or under keep= if it is fair", DataWarning, stacklevel=2)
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
