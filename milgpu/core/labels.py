"""Label codings. MIL is not symmetric in its classes, so which one is positive is never a matter of the alphabet."""

import re
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from milgpu.runtime.errors import InputError, listed

_OPPOSITES = (
    ("negative", "positive"), ("neg", "pos"), ("no", "yes"), ("n", "y"), ("false", "true"), ("f", "t"), ("-", "+"),
    ("inactive", "active"), ("absent", "present"),
)  # fmt: skip


def is_unknown(values: np.ndarray) -> np.ndarray:
    """Where values are NaN, None, pandas' NA or empty text."""
    if values.dtype.kind == "f":
        return np.isnan(values)
    if values.dtype.kind in "OUT":
        unknown = [v == "" if isinstance(v, str) else str(v) in ("None", "nan", "<NA>") for v in values.tolist()]
        return np.array(unknown, dtype=bool)
    return np.zeros(len(values), dtype=bool)


def as_labels(y: ArrayLike, bag_ids: np.ndarray) -> np.ndarray:
    """One known label for each bag, as an array."""
    labels = y.detach().cpu().numpy() if isinstance(y, Tensor) else np.asarray(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.shape != bag_ids.shape:
        got = (
            "none" if y is None else f"{len(labels)} labels" if labels.ndim == 1 else f"labels of shape {labels.shape}"
        )
        raise InputError(f"{len(bag_ids)} bags need one label each, got {got}")
    if (unknown := is_unknown(labels)).any():
        raise InputError(f"bag {bag_ids[unknown.argmax()]} has no label")
    return np.array(labels.tolist()) if labels.dtype == object else labels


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
    """`[negative, positive]`. Of two numbers the larger is positive; text must say so itself, or `positive` must."""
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
    for order in (classes, classes[::-1].copy()):
        if _is_negative_of(*(str(label).strip().casefold() for label in order)):
            return order
    raise InputError(f"the labels {listed(classes)} do not say which class is positive; name it with positive=")


def any_classes(labels: np.ndarray, positive: Any = None) -> np.ndarray:
    """Two classes as `binary_classes` orders them; more than two, sorted."""
    classes = np.unique(labels)
    if len(classes) <= 2:
        return binary_classes(labels, positive)
    if positive is not None:
        raise InputError(f"positive= is for two classes, and the labels have {len(classes)} ({listed(classes)})")
    if classes.dtype.kind == "f" and (classes != classes.round()).any():
        raise InputError(f"the labels ({listed(classes)}) look like measurements; milgpu predicts classes")
    return classes


def predicted(scores: np.ndarray) -> np.ndarray:
    """The place among the classes that scores predict: 1 above zero, or with a column for each class, the highest."""
    return (scores > 0).astype(np.intp) if scores.ndim == 1 else scores.argmax(1)


def _is_negative_of(negative: str, positive: str) -> bool:
    if (low := as_number(negative)) is not None and (high := as_number(positive)) is not None:
        return low < high
    return (negative, positive) in _OPPOSITES or bool(re.fullmatch(rf"no[nt]?[-_ ]?{re.escape(positive)}", negative))


def as_number(value: Any) -> float | None:
    """A number, or text that spells one, as a float."""
    if isinstance(value, str):
        return float(value) if re.fullmatch(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", value) else None
    return float(value) if isinstance(value, int | float | np.number | np.bool_) else None


def same_label(a: Any, b: Any) -> bool:
    """Whether two labels are one, however they are typed: `1` and `"1.0"`, `"Yes"` and `"yes"`."""
    if (number := as_number(a)) is not None and number == as_number(b):
        return True
    return str(a).strip().casefold() == str(b).strip().casefold()


def encode(labels: np.ndarray, classes: np.ndarray, what: str = "label") -> np.ndarray:
    """Each label's place in `classes`, and -1 for an unknown one. Labels that are 0/1 fit any two classes."""
    codes = np.full(len(labels), -1, dtype=np.int64)
    known = ~is_unknown(labels)
    given = labels[known]
    values, inverse = np.unique(np.array(given.tolist()) if given.dtype == object else given, return_inverse=True)
    for names in (classes.tolist(), [0, 1] if len(classes) == 2 else []):
        places = [_place(value, names) for value in values.tolist()]
        if -1 not in places:
            codes[known] = np.array(places, dtype=np.int64)[inverse]
            return codes
    strange = [value for value in values.tolist() if _place(value, classes.tolist()) < 0]
    raise InputError(f"the {what} {listed(strange)} is not one of the classes {listed(classes)}")


def _place(value: Any, names: list[Any]) -> int:
    if value in names:
        return names.index(value)
    return next((place for place, name in enumerate(names) if same_label(value, name)), -1)
