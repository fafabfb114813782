"""From per-row arrays to a `Dataset`: the last step of every reader, and the one that judges labels."""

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
FEWEST_TO_JUDGE = 20  # rows; among fewer, a column's likeness to an id or a label is chance


def typed_labels(texts: list[str | None]) -> np.ndarray:
    """Distinct labels from a file, as numbers or booleans if all are such; `1` and `1.0` become one, as do `Yes` and
    `yes`. A missing label is NaN among numbers and None elsewhere."""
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
    is_whole = values.dtype.kind in "iu" or (values.dtype.kind == "f" and (np.abs(values) < 2**53).all())
    return values.astype(np.int64) if is_whole and (values == values.round()).all() else values


def group_rows(x: np.ndarray, bag_ids: np.ndarray, schema: Schema) -> Bags:
    """`Bags.from_rows`, with ids as text."""
    bags = Bags.from_rows(x, whole_if_possible(bag_ids), schema=schema)
    bags.ids = bags.ids.astype(str)
    return bags


def per_bag(values: np.ndarray, bags: Bags, what: str, mend: str, *, rtol: float = 0.0) -> np.ndarray:
    """The one value that each bag's rows give, in bag order. A row may leave it blank."""
    known = np.flatnonzero(~is_unknown(values))
    owner = bags.index.numpy()[known]
    present, first = np.unique(owner, return_index=True)
    if len(present) < len(bags):
        raise InputError(f"bag {np.delete(bags.ids, present)[0]} has no {what}")
    result = values[known[first]]
    differs = ~np.isclose(values[known], result[owner], rtol=rtol, atol=0) if rtol else values[known] != result[owner]
    if differs.any():
        bag = owner[differs.argmax()]
        both = listed([result[bag], values[known[differs.argmax()]]])
        raise InputError(f"the rows of bag {bags.ids[bag]} disagree on its {what} ({both}); {mend}")
    return whole_if_possible(np.array(result.tolist()) if result.dtype == object else result)


def from_row_labels(bags: Bags, labels: np.ndarray, groups: np.ndarray | None = None) -> Dataset:
    """For formats with one label to a row: the bag's label repeated, or else the instance's own."""
    if is_unknown(labels).all():
        return assemble(bags, None, None, groups)
    if is_unknown(labels).any() or (labels != np.repeat(labels[bags.starts], bags.sizes)).any():
        log.info("the labels differ within bags, so they are taken as instance labels")
        return assemble(bags, None, labels, groups)
    return assemble(bags, whole_if_possible(labels[bags.starts]), None, groups)


def assemble(
    bags: Bags, labels: np.ndarray | None, instance_labels: np.ndarray | None = None, groups: np.ndarray | None = None
) -> Dataset:
    """Join bags with their labels. Without bag labels, a bag is positive if it has a positive instance."""
    if instance_labels is not None and is_unknown(instance_labels).all():
        instance_labels = None
    if instance_labels is not None:
        if labels is None:
            labels = _any_positive(bags, instance_labels)
        instance_labels = _true_instance_labels(bags, labels, instance_labels)
    return Dataset(bags, labels, instance_labels=instance_labels, groups=groups)


def _any_positive(bags: Bags, instance_labels: np.ndarray) -> np.ndarray:
    known = np.array(instance_labels[~is_unknown(instance_labels)].tolist())
    if len(np.unique(known)) == 1:
        return per_bag(instance_labels, bags, "label", "give the bags labels of their own")
    classes = binary_classes(whole_if_possible(known), bags.schema.positive)
    codes = encode(instance_labels, classes)
    highest, lowest = np.maximum.reduceat(codes, bags.starts), np.minimum.reduceat(codes, bags.starts)
    if (open_ended := (highest < 1) & (lowest < 0)).any():
        raise InputError(f"bag {bags.ids[open_ended.argmax()]} has no label, and its instance labels do not settle it")
    return classes[highest]


def _true_instance_labels(bags: Bags, labels: np.ndarray, instance_labels: np.ndarray) -> np.ndarray | None:
    """None if they only repeat the bag labels, in whatever coding."""
    if len(bags) == len(bags.x) or len(np.unique(labels)) == 1:
        return instance_labels
    if not is_unknown(instance_labels).any() and is_copy(
        _codes(instance_labels), np.repeat(_codes(labels), bags.sizes)
    ):
        message = "the instance labels only repeat the bag labels, so they are left out"
        warnings.warn(message, DataWarning, stacklevel=2)
        return None
    return instance_labels


def is_copy(column: np.ndarray, codes: np.ndarray) -> bool:
    """Whether a column is a recoding of `codes`, which count from 0."""
    for rows in (slice(0, None, max(1, len(codes) // 64)), slice(None)):  # a cheap look rules most columns out
        a, b = (np.unique(values[rows], return_inverse=True)[1] for values in (column, codes))
        if not a.max() == b.max() == len(np.unique(a * (b.max() + 1) + b)) - 1:
            return False
    return bool(codes.any())


def without_label_copies(data: Dataset, options: Options) -> Dataset:
    """Leave out each column that is the bag label under another name; warn of one that is the instance label."""
    bags, schema = data.bags, data.bags.schema
    columns = schema.features() or {str(place): {None: place} for place in range(bags.n_features)}
    if options.like is not None:  # as in training, so that the remaining features keep their places
        copies = [] if schema.names else [name for name in options.remembered("ignore", ()) if name in columns]
    else:
        copies = _label_copies(data, {name: levels for name, levels in columns.items() if name not in options.keep})
    if not copies:
        return data
    if len(copies) == len(columns):
        raise InputError(f"the only feature column, {listed(copies)}, repeats the label; name it under keep= to use it")
    warnings.warn(
        f"column {listed(copies)} repeats the label and is left out; keep= keeps it", DataWarning, stacklevel=2
    )
    kept = sorted(place for name in columns if name not in copies for place in columns[name].values())
    schema = replace(
        schema,
        names=schema.names and tuple(schema.names[place] for place in kept),
        levels={name: levels for name, levels in schema.levels.items() if name not in copies},
        options=schema.options | {"ignore": [*schema.options.get("ignore", ()), *copies]},
    )
    data.bags = bags.with_features(bags.x[:, kept], schema)
    return data


def _label_copies(data: Dataset, columns: dict[str, dict[str | None, int]]) -> list[str]:
    if data.labels is None or len(data.bags.x) < FEWEST_TO_JUDGE:
        return []
    x, codes, own = data.bags.x.numpy(), np.repeat(_codes(data.labels), data.bags.sizes), None
    if data.instance_labels is not None and not is_unknown(data.instance_labels).any():
        own = _codes(data.instance_labels)
    copies, classes = [], codes.max() + 1
    for name, levels in columns.items():
        if len(places := list(levels.values())) > classes:
            continue
        column = x[:, places[0]] if len(places) == 1 else x[:, places].argmax(1)
        if is_copy(column, codes):
            copies.append(name)
        elif own is not None and is_copy(column, own):  # instance labels must not choose features, so it stays
            warnings.warn(
                f"column {name!r} equals the instance labels; name it under ignore=", DataWarning, stacklevel=2
            )
    return copies


def _codes(labels: np.ndarray) -> np.ndarray:
    return np.unique(np.array(labels.tolist()) if labels.dtype == object else labels, return_inverse=True)[1]
