"""Features and covariates that give the label away."""

import warnings
from dataclasses import replace

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.dataset import Dataset
from milgpu.core.labels import differs, is_unknown
from milgpu.core.metrics import spearman
from milgpu.core.schema import find_name
from milgpu.core.targets import target_kind
from milgpu.core.ties import first_equal
from milgpu.data.assembly import FEWEST_TO_JUDGE, is_copy, label_codes
from milgpu.data.cohorts.patients import SAME_RANKS, behaves_like_patients, join_related_groups, with_bag_columns
from milgpu.data.options import Options
from milgpu.runtime.errors import DataWarning, InputError, listed

# How often the label may change along a sorted column, as a share of how often it does in a random order:
MOST_CHANGES = 0.25  # for a feature to be left out, which takes an AUC of about 0.98
MOST_FOR_DOUBT = 0.4  # for a warning, at about 0.94
MOST_FOR_COVARIATE = 0.15  # for a refusal; the user chose it, and may well know that it predicts
ROWS_FOR_LEVEL = 4  # on average; rarer levels of a text column have one label by chance
FEWEST_BLANK = 0.25  # of the rows, in a column that is taken for answers
BY_CHANCE = 1e-6  # with which a fair column's value would lie in the bags of one class alone
# Why a column is left out:
COPY = "repeats the label"
PREDICTIVE = "is constant in every bag and nearly gives the label away,"
DETERMINING = "has one label for each of its values,"
BLANK = "gives a label away by where it is blank,"
ANSWERS = "looks like answers for some instances, which annotation= takes,"
INSTANCE_COPY = "equals the instance labels"
PATIENT = "behaves like a patient's id, with one label for each of its values,"
# Why a column that may be a fair predictor is warned of:
DOUBTS = STRONG, INSTANCE_DETERMINING = (
    "is constant in every bag and predicts the label very well",
    "has one instance label for each of its values",
)


def without_label_copies(data: Dataset, options: Options) -> Dataset:
    """Leave out each column that is a label under another name, or that is constant in every bag and gives one away.

    One that may be a fair predictor stays, with a warning.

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
        candidates |= {name: {None: columns[name]["age"]} for name in schema.stamps if name in candidates}
        reasons = _suspect_columns(data, candidates)
        for doubt in DOUBTS:
            if names := [name for name in reasons if reasons[name] == doubt]:
                advice = "if it comes from the label, name it under ignore=, and if it is fair, under keep="
                warnings.warn(f"column {listed(names)} {doubt}; {advice}", DataWarning, stacklevel=2)
        reasons = {name: reason for name, reason in reasons.items() if reason not in DOUBTS}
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
    if patients and not options.merge_groups:
        first_rows = data.bags.x.numpy()[data.bags.starts]
        values = {name: _column(first_rows, columns[name]).astype(str) for name in patients}
        with_bag_columns(data, values, data.bag_ids)
        join_related_groups(data, options)
    schema = data.bags.schema
    kept = sorted(index for name in columns if name not in copies for index in columns[name].values())
    schema = replace(
        schema,
        names=schema.names and tuple(schema.names[index] for index in kept),
        levels={name: levels for name, levels in schema.levels.items() if name not in copies},
        stamps=tuple(name for name in schema.stamps if name not in copies),
        hashed=tuple(name for name in schema.hashed if name not in copies),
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
    if covariates is None or data.labels is None or len(data) < FEWEST_TO_JUDGE:
        return
    telling = [
        name
        for name, features in covariates.schema.features().items()
        if not find_name(name, options.keep)
        and _changes_along(_column(covariates.values, features), None not in features, data) <= MOST_FOR_COVARIATE
    ]
    if telling:
        message = f"the covariate {listed(telling)} nearly gives the label away"
        raise InputError(f"{message}; leave it out, or name it under keep= if it is known before the outcome")


def _columns_of(labels: np.ndarray) -> list[np.ndarray]:
    if labels.dtype.names:
        return [labels[name] for name in labels.dtype.names]
    return list(labels.reshape(len(labels), -1).T)


def _suspect_columns(data: Dataset, columns: dict[str, dict[str | None, int]]) -> dict[str, str]:
    """The reason for each of those `columns`, given as by `Schema.features`, that is to be left out or warned of."""
    if data.labels is None or len(data.bags.x) < FEWEST_TO_JUDGE:
        return {}
    x = data.bags.x.numpy()
    constant = _constant_in_bags(data.bags)
    first_rows = x[data.bags.starts] if constant.any() else x[:0]
    of_bags = {name: _column(first_rows, own) for name, own in columns.items() if constant[list(own.values())].all()}
    texts = {name: own for name, own in columns.items() if None not in own and name not in of_bags}
    gaps = _gaps(data.bags, columns)
    reasons: dict[str, str] = {}  # a later one takes the place of an earlier one
    for name, values in of_bags.items():
        changes = _changes_along(values, None not in columns[name], data)
        if changes <= MOST_FOR_DOUBT:
            reasons[name] = PREDICTIVE if changes <= MOST_CHANGES else STRONG
        restates_amounts = changes == 0
        may_be_ids = data.groups is None and not restates_amounts and (values == values.round()).all()
        if may_be_ids and behaves_like_patients(values, data):
            reasons[name] = PATIENT
    for labels in [] if data.instance_labels is None else _columns_of(data.instance_labels):
        rows = np.flatnonzero(~is_unknown(labels))
        if len(rows) >= FEWEST_TO_JUDGE:
            codes = label_codes(labels[rows])
            reasons = dict.fromkeys(_determining(codes, x, rows, texts), INSTANCE_DETERMINING) | reasons
            reasons |= {name: BLANK for name, is_gap in gaps.items() if is_copy(is_gap[rows], codes)}
            reasons |= dict.fromkeys(_copies_of(labels[rows], codes, x, rows, columns), INSTANCE_COPY)
    for labels in _columns_of(data.labels):
        known = ~is_unknown(labels)
        if known.any():
            codes = label_codes(labels[known])
            rows = data.bags.rows_of(known)
            sizes = data.bags.sizes[known]
            blank = {name: columns[name] for name in gaps if name not in of_bags and gaps[name].mean() >= FEWEST_BLANK}
            reasons |= dict.fromkeys(_answers(codes, sizes, x, rows, blank), ANSWERS)
            reasons |= dict.fromkeys(_determining(np.repeat(codes, sizes), x, rows, texts), DETERMINING)
            reasons |= {name: BLANK for name, is_gap in gaps.items() if is_copy(is_gap[rows], np.repeat(codes, sizes))}
            reasons |= dict.fromkeys(_copies_of(labels[known], codes, x, rows, columns, sizes), COPY)
    return {name: reasons[name] for name in columns if name in reasons}


def _gaps(bags: Bags, columns: dict[str, dict[str | None, int]]) -> dict[str, np.ndarray]:
    """For each column that has gaps, 1 in their rows and 0 in the others. A learner may take a gap for evidence."""
    if not bags.schema.impute:
        return {}
    has_gaps = bags.x.sum(0).isnan().numpy()
    firsts = {name: next(iter(features.values())) for name, features in columns.items()}
    return {name: bags.x[:, first].isnan().float().numpy() for name, first in firsts.items() if has_gaps[first]}


def _column(x: np.ndarray, features: dict[str | None, int]) -> np.ndarray:
    """A column's values, from its features. One-hot coding is undone, and a missing value stays NaN.

    Text of many levels is told apart by the second half of its hash.
    """
    indices = list(features.values())
    return x[:, indices[0]] if len(indices) == 1 else x[:, indices] @ np.arange(len(indices), dtype=x.dtype)


def _copies_of(
    labels: np.ndarray,
    codes: np.ndarray,
    x: np.ndarray,
    rows: np.ndarray,
    columns: dict[str, dict[str | None, int]],
    sizes: np.ndarray | int = 1,
) -> list[str]:
    """The columns that recode some labels in some `rows` of `x`. Each label stands for as many rows as `sizes` says."""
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


def _determining(
    codes: np.ndarray, x: np.ndarray, rows: np.ndarray, texts: dict[str, dict[str | None, int]]
) -> list[str]:
    """The text columns in which each level has one label, given the labels' codes in some `rows` of `x`."""
    settling = []
    step = max(1, len(rows) // 1024)
    for name, features in texts.items() if codes.any() else ():
        first = first_equal(_column(x[rows[::step]], features))  # a sample rules most columns out cheaply
        if (codes[::step][first] != codes[::step]).any():
            continue
        first = first_equal(_column(x, features)[rows])
        n_levels = np.bincount(codes[np.unique(first)])  # of each class
        if (codes[first] == codes).all() and (np.bincount(codes) >= ROWS_FOR_LEVEL * n_levels).all():
            settling.append(name)
    return settling


def _answers(
    codes: np.ndarray, sizes: np.ndarray, x: np.ndarray, rows: np.ndarray, columns: dict[str, dict[str | None, int]]
) -> list[str]:
    """The columns of a yes, a no and blanks, whose yes lies only in bags of one of two classes, as a witness does."""
    answers = []
    for name, features in columns.items() if codes.max() == 1 else ():
        values = _column(x, features)[rows]
        distinct = np.unique(values[~np.isnan(values)])
        for value in distinct if len(distinct) <= 2 else ():
            having = codes[np.logical_or.reduceat(values == value, np.cumsum(sizes) - sizes)]
            if (having == having[0]).all() and np.mean(codes == having[0]) ** len(having) < BY_CHANCE:
                answers.append(name)
    return answers


def _constant_in_bags(bags: Bags) -> np.ndarray:
    """A mask of the features, of shape (features,). Where most bags have one instance, it says nothing and is False."""
    if bags.n_instances < 1.5 * len(bags):
        return np.zeros(bags.n_features, bool)
    x = bags.x.numpy()
    some = bags.starts[bags.sizes > 1][:100]  # they rule most features out cheaply
    constant = ((x[some] == x[some + 1]) | np.isnan(x[some])).all(0)
    for feature in np.flatnonzero(constant):
        constant[feature] = not differs(x[:, feature], np.repeat(x[bags.starts, feature], bags.sizes)).any()
    return constant


def _changes_along(values: np.ndarray, is_text: bool, data: Dataset) -> float:
    """How little a value for each bag says about a label: from 0, if it gives one away, to about 1.

    The known values are judged alone too, and the missing ones may be what tells. A value that belongs to a group, as
    a patient's age does, counts once for all its bags, or else any such value would seem to give a group's label away.
    """
    assert data.labels is not None
    is_missing = np.isnan(values)
    first = np.arange(len(data)) if data.groups is None else first_equal(data.groups)
    units = np.arange(len(data)) if differs(values, values[first]).any() else first
    shares = [1.0]
    for labels in _columns_of(data.labels):
        known = np.flatnonzero(~is_unknown(labels))
        with_value = known[~is_missing[known]]
        are_classes = target_kind(data.bags.schema.target).has_classes or labels.dtype.kind == "U"
        if not are_classes and len(np.unique(labels[known])) > 2:
            shares.append(0 if _ranks_alike(values[with_value], labels[with_value]) else 1)
            continue
        for bags in filter(len, [known, with_value] if is_missing.any() else [known]):
            codes = label_codes(labels[bags])
            share, z = _runs(values[bags], codes, is_text)
            if z > 4 and 2 * (codes.max() + 1) <= len(codes):
                once = np.unique(units[bags] * len(bags) + codes, return_index=True)[1]
                shares.append(max(share, _runs(values[bags[once]], codes[once], is_text)[0]))
    return min(shares)


def _ranks_alike(values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether a feature restates some amounts on another scale, as a concentration does its logarithm."""
    return len(labels) >= FEWEST_TO_JUDGE and abs(spearman(labels, values)) > SAME_RANKS


def _runs(values: np.ndarray, codes: np.ndarray, is_text: bool) -> tuple[float, float]:
    """Wald and Wolfowitz's count of how often the labels change along the sorted `values`.

    The result is that count as a share of the one by chance, and as a z. Levels of text are sorted by their labels.
    """
    if is_text:
        levels = np.unique(values, return_inverse=True)[1]
        if ROWS_FOR_LEVEL * (levels.max() + 1) <= len(values):
            values = (np.bincount(levels, codes) / np.bincount(levels))[levels]
    shuffled = np.random.default_rng(0).permutation(len(codes))  # a file may be sorted by its labels
    in_order = codes[shuffled[np.argsort(values[shuffled], kind="stable")]]
    changes = np.count_nonzero(np.diff(in_order))
    by_chance = len(codes) - np.square(np.bincount(codes)).sum() / len(codes)
    share = float(changes / by_chance) if by_chance else 1.0
    return share, (1 - share) * len(codes) ** 0.5
