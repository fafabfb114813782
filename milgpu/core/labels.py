"""Users' labels and weights. MIL is not symmetric in its classes, so the alphabet never decides which is positive."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from milgpu.runtime.errors import DataWarning, InputError, listed

_OPPOSITES = (
    ("negative", "positive"), ("neg", "pos"), ("no", "yes"), ("n", "y"), ("false", "true"), ("f", "t"), ("-", "+"),
    ("inactive", "active"), ("absent", "present"),
)  # fmt: skip
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")


def is_unknown(values: np.ndarray) -> np.ndarray:
    """A mask of the values, of shape (rows,), that are NaN, None, pandas' NA or empty text.

    A row of several labels is unknown if all of them are, and one of a structured array if any part is.
    """
    if values.ndim == 2:
        return np.all(is_unknown(values.ravel()).reshape(values.shape), axis=1)
    if values.dtype.names:
        return np.any([is_unknown(values[part]) for part in values.dtype.names], 0)
    if values.dtype.kind == "f":
        return np.isnan(values)
    if values.dtype.kind == "U":
        return values == ""
    if values.dtype.kind in "OT":
        unknown = [v == "" if isinstance(v, str) else str(v) in ("None", "nan", "<NA>") for v in values.tolist()]
        return np.array(unknown, dtype=bool)
    return np.zeros(len(values), dtype=bool)


def differs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A mask of the rows in which two arrays of labels, of one shape (rows, ...), differ. NaN equals NaN."""
    unequal = (a != b) & ((a == a) | (b == b))
    return unequal.reshape(len(a), -1).any(1)


def as_labels(y: ArrayLike, bag_ids: np.ndarray) -> np.ndarray:
    """Check that there is one known label for each bag.

    Parameters
    ----------
    y : array or tensor of shape (bags,), (bags, 1) or (bags, labels)
    bag_ids : ndarray of shape (bags,)
        For messages.

    Returns
    -------
    ndarray of shape (bags,) or (bags, labels)
    """
    if y is None:
        raise InputError(f"{len(bag_ids)} bags need one label each, got none")
    labels = y.detach().cpu().numpy() if isinstance(y, Tensor) else np.asarray(y)
    if labels.shape == (*labels.shape[:1], 1):
        labels = labels[:, 0]
    if labels.shape[:1] != bag_ids.shape or labels.ndim > 2:
        got = f"{len(labels)} labels" if labels.ndim == 1 else f"labels of shape {labels.shape}"
        raise InputError(f"{len(bag_ids)} bags need one label each, got {got}")
    unknown = is_unknown(labels)
    if unknown.any():
        raise InputError(f"bag {bag_ids[unknown.argmax()]} has no label")
    return _typed(labels) if labels.ndim == 1 else labels


def as_numbers(values: np.ndarray, fault: str) -> np.ndarray:
    """Values of shape (rows,) in float64, with NaN for unknown ones. `fault` leads up to a value that is no number."""
    if values.dtype.kind in "biuf":
        numbers = values.astype(np.float64)
    else:
        numbers = np.array([as_number(value) for value in values.tolist()], dtype=np.float64)
    bad = ~np.isfinite(numbers) & ~is_unknown(values)
    if bad.any():
        raise InputError(f"{fault} {listed(values[bad][:1])}; correct it, or leave its bag out")
    return numbers


def as_flags(values: np.ndarray, what: str, positive: Any = None) -> np.ndarray:
    """Values of shape (rows,) that say yes or no as 1 and 0, with NaN for unknown ones.

    Parameters
    ----------
    values : ndarray of shape (rows,)
    what : str
        Names the values in a message.
    positive : optional
        What says yes, where the values are not 0 and 1, or words such as yes and no.

    Returns
    -------
    float64 ndarray of shape (rows,)
    """
    known = ~is_unknown(values)
    distinct, inverse = np.unique(_typed(values[known]), return_inverse=True)
    words = distinct.tolist()
    pair = next((pair for pair in (("0", "1"), ("-1", "1"), *_OPPOSITES) if _are_among(words, pair)), None)
    if as_number(positive) not in (None, -1, 0, 1) and _are_among(words, ["1"]):  # of a column coded 1 and 2, as in R
        pair = None
    if pair and not _are_among([positive], pair):
        positive = pair[1]
    others = {str(word).casefold() for word in words if not same_label(word, positive)}
    if positive is None or len(others) > 1:
        fix = "name the one that means yes with positive=" if positive is None else f"positive={positive!r} is neither"
        raise InputError(f"{what} has the values {listed(words)}; {'it may have only two' if len(words) > 2 else fix}")
    if not pair and others and len(words) == 1:
        message = (
            f"{what} has only the value {listed(words)}, which is not positive={positive!r}, so it says no throughout"
        )
        warnings.warn(message, DataWarning, stacklevel=2)
    flags = np.full(len(values), np.nan)
    flags[known] = np.array([same_label(word, positive) for word in words], bool)[inverse]
    return flags


def _are_among(labels: Sequence[Any], choices: Sequence[str]) -> bool:
    return all(any(same_label(label, choice) for choice in choices) for label in labels)


def as_weights(weights: ArrayLike, bag_ids: np.ndarray) -> np.ndarray:
    """Check that there is one finite weight from 0 for each bag, and that some are above 0.

    Parameters
    ----------
    weights : array or tensor of shape (bags,)
    bag_ids : ndarray of shape (bags,)
        For messages.

    Returns
    -------
    float64 ndarray of shape (bags,)
    """
    try:
        values = np.asarray(weights.detach().cpu() if isinstance(weights, Tensor) else weights, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"the bags' weights must be numbers: {error}") from error
    if values.shape != bag_ids.shape:
        raise InputError(f"{len(bag_ids)} bags need one weight each, got weights of shape {values.shape}")
    bad = ~np.isfinite(values) | (values < 0)
    if bad.any():
        first = bad.argmax()
        raise InputError(f"bag {bag_ids[first]} has the weight {values[first]}; a weight is a finite number from 0")
    if not values.any():
        raise InputError("all bags have the weight 0; some must have more")
    return values


def binary_classes(labels: np.ndarray, positive: Any = None) -> np.ndarray:
    """The two classes of some labels, as `[negative, positive]`.

    Parameters
    ----------
    labels : ndarray of shape (bags,)
    positive : optional
        The positive label. Without it, the larger of two numbers is positive, and text must say so itself.

    Returns
    -------
    ndarray of shape (2,)
    """
    classes = np.unique(labels)
    if len(classes) == 1:
        raise InputError(f"all bags have the label {listed(classes)}; training needs positive and negative bags")
    if len(classes) > 2:
        raise InputError(f"the labels have {len(classes)} classes ({listed(classes)}), but this learner takes two")
    if positive is not None:
        matches = [same_label(label, positive) for label in classes.tolist()]
        if sum(matches) != 1:
            raise InputError(f"positive={positive!r} is not one of the labels {listed(classes)}")
        return classes if matches[1] else classes[::-1].copy()
    if classes.dtype.kind in "biuf":
        return classes
    first, second = (str(label).strip().casefold() for label in classes)
    if _is_negative_of(first, second):
        return classes
    if _is_negative_of(second, first):
        return classes[::-1].copy()
    raise InputError(f"the labels {listed(classes)} do not say which class is positive; name it with positive=")


def any_classes(labels: np.ndarray, positive: Any = None) -> np.ndarray:
    """The classes of labels of shape (bags,): two as `binary_classes` orders them, and more than two sorted."""
    classes = np.unique(labels)
    if len(classes) <= 2:
        return binary_classes(labels, positive)
    if positive is not None:
        raise InputError(f"positive= is for two classes, and the labels have {len(classes)} ({listed(classes)})")
    if classes.dtype.kind == "f" and (classes != classes.round()).any():
        raise InputError(
            f"the labels ({listed(classes)}) look like measurements; to predict them say target=regression"
        )
    return classes


def is_positive_alone(label: Any, positive: Any = None) -> bool:
    """Whether a label is the positive one, where the other class is not there to compare it with."""
    if positive is not None:
        return same_label(label, positive)
    for pair in (("0", "1"), ("-1", "1"), *_OPPOSITES):
        if any(same_label(label, word) for word in pair):
            return same_label(label, pair[1])
    raise InputError(f"the only label, {label!r}, does not say whether it is positive; name that class with positive=")


def _is_negative_of(negative: str, positive: str) -> bool:
    low = as_number(negative)
    high = as_number(positive)
    if low is not None and high is not None:
        return low < high
    negated = re.fullmatch(rf"no[nt]?[-_ ]?{re.escape(positive)}", negative)
    return (negative, positive) in _OPPOSITES or bool(negated)


def as_number(value: Any) -> float | None:
    """A number, or text that spells one, as a float; else None."""
    if isinstance(value, str):
        return float(value) if _NUMBER.fullmatch(value) else None
    return float(value) if isinstance(value, int | float | np.number | np.bool_) else None


def same_label(a: Any, b: Any) -> bool:
    """Whether two labels are one, however they are typed: `1` and `"1.0"`, `"Yes"` and `"yes"`."""
    number = as_number(a)
    if number is not None and number == as_number(b):
        return True
    return str(a).strip().casefold() == str(b).strip().casefold()


def encode(labels: np.ndarray, classes: np.ndarray, what: str = "label") -> np.ndarray:
    """Each label's index in `classes`, and -1 for an unknown one. Labels that are 0 and 1 fit any two classes.

    Parameters
    ----------
    labels : ndarray of shape (rows,)
    classes : ndarray of shape (classes,)
    what : str
        Names the labels in a message.

    Returns
    -------
    int64 ndarray of shape (rows,)
    """
    known = ~is_unknown(labels)
    distinct, inverse = np.unique(_typed(labels[known]), return_inverse=True)
    values = distinct.tolist()
    indices = [_index(value, classes.tolist()) for value in values]
    strange = [value for value, index in zip(values, indices, strict=True) if index < 0]
    if strange and len(classes) == 2:
        indices = [_index(value, [0, 1]) for value in values]
    if -1 in indices:
        raise InputError(f"the {what} {listed(strange)} is not one of the classes {listed(classes)}")
    codes = np.full(len(labels), -1, dtype=np.int64)
    codes[known] = np.array(indices, dtype=np.int64)[inverse]
    return codes


def _typed(labels: np.ndarray) -> np.ndarray:
    """An array of Python objects as one of numbers or of text."""
    return np.array(labels.tolist()) if labels.dtype == object else labels


def _index(value: Any, names: list[Any]) -> int:
    if value in names:
        return names.index(value)
    return next((index for index, name in enumerate(names) if same_label(value, name)), -1)
