"""From per-row arrays to a `Dataset`: the last step of every reader, and the one that checks labels."""

import logging
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.dataset import Dataset
from milgpu.core.labels import as_number, binary_classes, encode, is_unknown
from milgpu.core.schema import Schema
from milgpu.data.options import Options
from milgpu.runtime.errors import DataWarning, InputError, listed

log = logging.getLogger(__name__)
FEWEST_TO_JUDGE = 20  # rows; with fewer, a column may look like an id or a label by chance


def typed_labels(texts: list[str | None]) -> np.ndarray:
    """Convert labels from a file to numbers or booleans, if all are such.

    `1` and `1.0` become one label, as do `Yes` and `yes`.

    Parameters
    ----------
    texts : list of str or None
        None is a missing label.

    Returns
    -------
    ndarray of shape (len(texts),)
        A missing label is NaN among numbers and None elsewhere.
    """
    known = [text for text in texts if text is not None]
    numbers = {text: as_number(text.replace(",", ".").replace("\u2212", "-")) for text in known}
    if None not in numbers.values():
        values = np.array([np.nan if text is None else numbers[text] for text in texts], dtype=np.float64)
        return whole_if_possible(values)
    spelling: dict[str, Any] = {}
    for text in known:
        spelling.setdefault(text.casefold(), text)
    if set(spelling) <= {"true", "false"}:
        spelling = {"true": True, "false": False}
    labels = [None if text is None else spelling[text.casefold()] for text in texts]
    return np.array(labels, dtype=object if None in labels else None)


def whole_if_possible(values: np.ndarray) -> np.ndarray:
    """The array as int64 if all its values are whole numbers, and otherwise as it is."""
    if values.dtype.kind in "iu":
        return values.astype(np.int64)
    if values.dtype.kind == "f" and (np.abs(values) < 2**53).all() and (values == values.round()).all():
        return values.astype(np.int64)
    return values


def group_rows(x: np.ndarray, bag_ids: np.ndarray, schema: Schema) -> Bags:
    """`Bags.from_rows` for `x` of shape (instances, features) and `bag_ids` of shape (instances,), with ids as text."""
    bags = Bags.from_rows(x, whole_if_possible(bag_ids), schema=schema)
    bags.ids = bags.ids.astype(str)
    return bags


def per_bag(values: np.ndarray, bags: Bags, what: str, mend: str, *, rtol: float = 0.0) -> np.ndarray:
    """The one value that the rows of each bag give. A row may leave it blank.

    Parameters
    ----------
    values : ndarray of shape (instances,)
    bags : Bags
    what : str
        What the values are, such as "label", for errors.
    mend : str
        The fix that the error suggests when a bag's rows disagree.
    rtol : float, default=0
        The relative difference up to which two numbers agree.

    Returns
    -------
    ndarray of shape (bags,)
    """
    known_rows = np.flatnonzero(~is_unknown(values))
    known = values[known_rows]
    bag_index = bags.index.numpy()[known_rows]
    present, first = np.unique(bag_index, return_index=True)
    if len(present) < len(bags):
        raise InputError(f"bag {np.delete(bags.ids, present)[0]} has no {what}")
    result = known[first]
    expected = result[bag_index]
    differs = ~np.isclose(known, expected, rtol=rtol, atol=0) if rtol else known != expected
    if differs.any():
        row = differs.argmax()
        both = listed([expected[row], known[row]])
        raise InputError(f"the rows of bag {bags.ids[bag_index[row]]} disagree on its {what} ({both}); {mend}")
    return whole_if_possible(_without_objects(result))


def from_row_labels(bags: Bags, labels: np.ndarray, groups: np.ndarray | None = None) -> Dataset:
    """Make a `Dataset` for a format that has one label in each row.

    Parameters
    ----------
    bags : Bags
    labels : ndarray of shape (instances,)
        Bag labels if they are constant within every bag, and otherwise instance labels.
    groups : ndarray of shape (bags,), optional

    Returns
    -------
    Dataset
    """
    unknown = is_unknown(labels)
    if unknown.all():
        return assemble(bags, None, None, groups)
    first_labels = labels[bags.starts]
    if unknown.any() or (labels != np.repeat(first_labels, bags.sizes)).any():
        log.info("the labels differ within bags, so they are taken as instance labels")
        return assemble(bags, None, labels, groups)
    return assemble(bags, whole_if_possible(first_labels), None, groups)


def assemble(
    bags: Bags, labels: np.ndarray | None, instance_labels: np.ndarray | None = None, groups: np.ndarray | None = None
) -> Dataset:
    """Join bags with their labels.

    Parameters
    ----------
    bags : Bags
    labels : ndarray of shape (bags,) or None
        Without them, a bag is positive if it has a positive instance.
    instance_labels : ndarray of shape (instances,), optional
        They are dropped if all are unknown, or if they only repeat the bag labels.
    groups : ndarray of shape (bags,), optional

    Returns
    -------
    Dataset
    """
    if instance_labels is None or is_unknown(instance_labels).all():
        return Dataset(bags, labels, groups=groups)
    if labels is None:
        labels = _labels_from_instances(bags, instance_labels)
    if _repeats_bag_labels(bags, labels, instance_labels):
        message = "the instance labels only repeat the bag labels, so they are left out"
        warnings.warn(message, DataWarning, stacklevel=2)
        instance_labels = None
    return Dataset(bags, labels, instance_labels=instance_labels, groups=groups)


def _labels_from_instances(bags: Bags, instance_labels: np.ndarray) -> np.ndarray:
    known = np.array(instance_labels[~is_unknown(instance_labels)].tolist())
    if len(np.unique(known)) == 1:
        return per_bag(instance_labels, bags, "label", "give the bags labels of their own")
    classes = binary_classes(whole_if_possible(known), bags.schema.positive)
    codes = encode(instance_labels, classes)  # -1 unknown, 0 negative, 1 positive
    highest = np.maximum.reduceat(codes, bags.starts)
    lowest = np.minimum.reduceat(codes, bags.starts)
    undecided = (highest < 1) & (lowest < 0)
    if undecided.any():
        raise InputError(f"bag {bags.ids[undecided.argmax()]} has no label, and its instance labels do not settle it")
    return classes[highest]


def _repeats_bag_labels(bags: Bags, labels: np.ndarray, instance_labels: np.ndarray) -> bool:
    """Whether instance labels are the bag labels in some coding, where they could have differed."""
    if len(bags) == len(bags.x) or len(np.unique(labels)) == 1 or is_unknown(instance_labels).any():
        return False
    return is_copy(_codes(instance_labels), np.repeat(_codes(labels), bags.sizes))


def is_copy(column: np.ndarray, codes: np.ndarray) -> bool:
    """Whether `column` is a one-to-one recoding of `codes`, which count from 0 and vary. Both have shape (rows,)."""
    step = max(1, len(codes) // 64)  # a small sample rules most columns out cheaply
    return _is_one_to_one(column[::step], codes[::step]) and _is_one_to_one(column, codes) and bool(codes.any())


def _is_one_to_one(left: np.ndarray, right: np.ndarray) -> bool:
    left_values, left_codes = np.unique(left, return_inverse=True)
    right_values, right_codes = np.unique(right, return_inverse=True)
    if len(left_values) != len(right_values):
        return False
    pairs = left_codes * len(right_values) + right_codes
    return len(np.unique(pairs)) == len(left_values)


def without_label_copies(data: Dataset, options: Options) -> Dataset:
    """Leave out each column that is the bag label under another name, and warn of one that is the instance label.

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


def _label_copies(data: Dataset, columns: dict[str, dict[str | None, int]]) -> list[str]:
    """The names of those `columns`, given as by `Schema.features`, that recode the bag label."""
    if data.labels is None or len(data.bags.x) < FEWEST_TO_JUDGE:
        return []
    x = data.bags.x.numpy()
    bag_codes = np.repeat(_codes(data.labels), data.bags.sizes)
    n_classes = bag_codes.max() + 1
    instance_codes = None
    if data.instance_labels is not None and not is_unknown(data.instance_labels).any():
        instance_codes = _codes(data.instance_labels)
    copies = []
    for name, features in columns.items():
        indices = list(features.values())
        if len(indices) > n_classes:
            continue
        column = x[:, indices[0]] if len(indices) == 1 else x[:, indices].argmax(1)  # undoes one-hot coding
        if is_copy(column, bag_codes):
            copies.append(name)
        elif instance_codes is not None and is_copy(column, instance_codes):
            # It stays, since instance labels must not choose features.
            message = f"column {name!r} equals the instance labels; name it under ignore="
            warnings.warn(message, DataWarning, stacklevel=2)
    return copies


def _codes(labels: np.ndarray) -> np.ndarray:
    """Each label's index among the sorted distinct labels."""
    return np.unique(_without_objects(labels), return_inverse=True)[1]


def _without_objects(values: np.ndarray) -> np.ndarray:
    return np.array(values.tolist()) if values.dtype == object else values
