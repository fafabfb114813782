"""Users' labels and weights. MIL is not symmetric in its classes, so the alphabet never decides which is positive."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from milgpu.core.arrays import as_array
from milgpu.runtime.errors import DataWarning, InputError, listed

_OPPOSITES = (
    ("negative", "positive"), ("neg", "pos"), ("no", "yes"), ("n", "y"), ("false", "true"), ("f", "t"), ("-", "+"),
    ("inactive", "active"), ("absent", "present"),
)  # fmt: skip
_FLAG_PAIRS = (("0", "1"), ("-1", "1"), *_OPPOSITES)
YES_OR_NO = (("0", "1"), *_OPPOSITES)  # as pairs of a no and its yes
_WORDS_OF_PAIRS = {word for pair in _OPPOSITES for word in pair}
_WHOLE = re.compile(r"[-+]?\d{1,15}(\.0*|,00?)?")  # of so few digits that a float holds them all
_CODED = re.compile(r"([01]):\s*[^\W\d].*")  # as cBioPortal writes `0:LIVING` and `1:DECEASED`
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
    return unequal.any(tuple(range(1, unequal.ndim)))


def as_labels(y: ArrayLike, bag_ids: np.ndarray) -> np.ndarray:
    """Check that there is one known label for each bag. `Yes` and `yes` beside `no` get one spelling.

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
    labels = as_array(y)
    if labels.shape == (*labels.shape[:1], 1):
        labels = labels[:, 0]
    if labels.shape[:1] != bag_ids.shape or labels.ndim > 2:
        got = f"{len(labels)} labels" if labels.ndim == 1 else f"labels of shape {labels.shape}"
        raise InputError(f"{len(bag_ids)} bags need one label each, got {got}")
    unknown = is_unknown(labels)
    if unknown.any():
        raise InputError(f"bag {bag_ids[unknown.argmax()]} has no label")
    if labels.ndim == 2:
        return labels
    labels = typed(labels)
    if labels.dtype.kind != "U":
        return labels
    spelling = usual_spellings(labels.tolist(), str.casefold)
    return np.array([spelling[text] for text in labels.tolist()])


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
    distinct, inverse = np.unique(typed(values[known]), return_inverse=True)
    words = distinct.tolist()
    if positive is None:
        words = list(map(_code_of, words))
    pair = next((pair for pair in _FLAG_PAIRS if _are_among(words, pair)), None)
    if as_number(positive) not in (None, -1, 0, 1) and _are_among(words, ["1"]):  # of a column coded 1 and 2, as in R
        pair = None
    if pair and not _are_among([positive], pair):
        positive = pair[1]
    named = None if positive is None or pair else find_named(positive, words)
    yes = positive if named is None else words[named]
    says_yes = [(are_alike if pair else same_label)(word, yes) for word in words]
    others = [word for word, is_yes in zip(words, says_yes, strict=True) if not is_yes]
    if positive is None or not (pair or all(same_label(word, others[0]) for word in others)):
        fix = "name the one that means yes with positive=" if positive is None else f"positive={positive!r} is neither"
        raise InputError(f"{what} has the values {listed(words)}; {'it may have only two' if len(words) > 2 else fix}")
    if not pair and others and len(words) == 1:
        message = (
            f"{what} has only the value {listed(words)}, which is not positive={positive!r}, so it says no throughout"
        )
        warnings.warn(message, DataWarning, stacklevel=2)
    flags = np.full(len(values), np.nan)
    flags[known] = np.array(says_yes, bool)[inverse]
    return flags


def _code_of(label: Any) -> Any:
    """The 0 or 1 that a label begins with, as `1:DECEASED` does; else the label."""
    match = _CODED.fullmatch(label) if isinstance(label, str) else None
    return match[1] if match else label


def _are_among(labels: Sequence[Any], choices: Sequence[str]) -> bool:
    return all(any(are_alike(label, choice) for choice in choices) for label in labels)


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
        values = as_array(weights, np.float64)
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
        return classes if index_of_positive(positive, classes) == 1 else classes[::-1].copy()
    if classes.dtype.kind in "biuf":
        return classes
    first, second = (str(label).strip().casefold() for label in classes)
    if _is_negative_of(first, second):
        return classes
    if _is_negative_of(second, first):
        return classes[::-1].copy()
    raise InputError(f"the labels {listed(classes)} do not say which class is positive; name it with positive=")


def index_of_positive(positive: Any, classes: np.ndarray) -> int:
    """The index of the class that `positive=` names, which must be there."""
    index = find_named(positive, classes.tolist())
    if index is None:
        raise InputError(f"positive={positive!r} is not one of the labels {listed(classes)}")
    return index


def find_named(positive: Any, labels: Sequence[Any]) -> int | None:
    """The index of the label that `positive=` names: the one spelt so, or else the only one that is alike."""
    if positive in labels:
        return labels.index(positive)
    alike = [label for label in labels if are_alike(label, positive)]
    if not all(same_label(label, alike[0]) for label in alike):
        raise InputError(
            f"positive={positive!r} could be any of the labels {listed(alike)}; spell it as the label is, and as "
            f"text, which on a command line is \"dataset.positive='{alike[-1]}'\""
        )
    return labels.index(alike[0]) if alike else None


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
        return are_alike(label, positive)
    for pair in _FLAG_PAIRS:
        if _are_among([_code_of(label)], pair):
            return are_alike(_code_of(label), pair[1])
    raise InputError(f"the only label, {label!r}, does not say whether it is positive; name that class with positive=")


def _is_negative_of(negative: str, positive: str) -> bool:
    low = as_number(_code_of(negative))
    high = as_number(_code_of(positive))
    if low is not None and high is not None:
        return low < high
    negated = re.fullmatch(rf"no[nt]?[-_ ]?{re.escape(positive)}", negative)
    return (negative, positive) in _OPPOSITES or bool(negated)


def as_number(value: Any) -> float | None:
    """A number, or text that spells one, as a float; else None."""
    if isinstance(value, str):
        return float(value) if _NUMBER.fullmatch(value) else None
    return float(value) if isinstance(value, int | float | np.number | np.bool_) else None


def are_alike(a: Any, b: Any) -> bool:
    """Whether two labels may be one: they are the same number, or differ only in letter case."""
    return not _keys(a).isdisjoint(_keys(b))


def _keys(label: Any) -> set[Any]:
    """What a label shares with those that are alike."""
    return {as_number(label), str(label).strip().casefold()} - {None}


def same_label(a: Any, b: Any) -> bool:
    """Whether two labels from different places, such as two files, are one.

    `1` and `"1.0"` are, and so are `"Yes"` and `"yes"`, or `"Tumor"` and `"tumor"`. In a symbol or a code every
    character counts, so `"Co"` and `"CO"` are not, nor `"1.1"` and `"1.10"`.
    """
    if not are_alike(a, b):
        return False
    if not (isinstance(a, str) and isinstance(b, str)):
        return True
    texts = {a.strip(), b.strip()}
    return len(texts) == 1 or all(map(_WHOLE.fullmatch, texts)) or all(map(_is_word, texts))


def _is_word(text: str) -> bool:
    """Whether a text is an ordinary word, with capitals only where words have them, unlike `AaBb` or `CO`."""
    n_letters = len({letter for letter in text.casefold() if letter.isalpha()})
    has_usual_case = text in (text.lower(), text.upper(), text.capitalize(), text.title())
    return has_usual_case and (n_letters >= 3 or text.casefold() in _WORDS_OF_PAIRS)


def folded(text: str) -> str:
    """What the spellings of one word share: no letter case, no full-width forms, and no full stop at the end."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def usual_levels(texts: Iterable[str]) -> dict[str, str]:
    """For each text of a feature or a covariate, the first spelling of its level.

    `Male` and `male` are one level, as are `M` and `m`, but symbols such as `AA` and `Aa` are not.
    """
    first: dict[str, str] = {}
    levels = {}
    for text in texts:
        level = first.setdefault(folded(text), text)
        is_symbol = text != level and len(text) > 1 and are_alike(text, level) and not same_label(text, level)
        levels[text] = text if is_symbol else level
    return levels


def usual_spellings(texts: Iterable[str], key: Callable[[str], Any]) -> dict[str, str]:
    """Find the labels of one column that are beyond doubt one class, typed in several ways.

    Those are whole numbers, such as `1` and `1.0`, and words whose opposite is there too, such as `Yes` and `yes`
    beside `no`.

    Parameters
    ----------
    texts : iterable of str
    key : callable
        What the texts share that may be one class: a number, or a text without capitals.

    Returns
    -------
    dict from str to str
        For each text, the first spelling of its class.
    """
    alike: dict[Any, list[str]] = {}
    for text in dict.fromkeys(texts):
        alike.setdefault(key(text), []).append(text)
    spelling: dict[str, str] = {}
    for shared, spellings in alike.items():
        are_one = len(spellings) > 1 and _are_one_class(spellings, shared, list(alike))
        spelling |= {text: spellings[0] if are_one else text for text in spellings}
    return spelling


def _are_one_class(spellings: list[str], shared: Any, keys: list[Any]) -> bool:
    """`shared` is the key of these spellings, and `keys` are those of the whole column."""
    if not isinstance(shared, str):
        are_whole = all(map(_WHOLE.fullmatch, spellings)) and all(key.is_integer() for key in keys)
        return are_whole and (len(keys) == 2 or not any(map(has_leading_zero, spellings)))
    if len(keys) == 1:  # as new data may have
        return len(shared) > 1 and shared in _WORDS_OF_PAIRS
    has_opposite = any(_is_negative_of(shared, other) or _is_negative_of(other, shared) for other in keys)
    return has_opposite and as_number(shared) is None and (len(shared) > 1 or len(keys) == 2)


def has_leading_zero(text: str) -> bool:
    """Whether a number is written as a code is, such as `01`."""
    return bool(re.match(r"0\d", text))


def find_labels(values: Sequence[Any], classes: Sequence[Any]) -> list[int]:
    """The index in `classes` of each of some distinct labels, and -1 for one that is none of them.

    A label that is spelt as no class is may be the `same_label` as one, and only one.
    """
    places = {name: index for index, name in enumerate(classes)}
    if all(value in places for value in values):
        return [places[value] for value in values]
    by_key: dict[Any, list[Any]] = {}
    for name in places:
        for key in _keys(name):
            by_key.setdefault(key, []).append(name)
    indices = []
    for value in values:
        alike = {name for key in _keys(value) for name in by_key.get(key, ())}
        same = [places[name] for name in alike if same_label(value, name)]
        indices.append(places.get(value, same[0] if len(same) == 1 else -1))
    return indices


def encode(labels: np.ndarray, classes: np.ndarray, what: str = "label", may_be_new: bool = False) -> np.ndarray:
    """Each label's index in `classes`, and -1 for an unknown one. Labels that are 0 and 1 fit any two classes.

    Parameters
    ----------
    labels : ndarray of shape (rows,)
    classes : ndarray of shape (classes,)
    what : str
        Names the labels in a message.
    may_be_new : bool, default=False
        Whether some of the labels, though not all, may be of other classes. They get -1.

    Returns
    -------
    int64 ndarray of shape (rows,)
    """
    known = ~is_unknown(labels)
    distinct, inverse = np.unique(typed(labels[known]), return_inverse=True)
    values = distinct.tolist()
    indices = find_labels(values, classes.tolist())
    strange = [value for value, index in zip(values, indices, strict=True) if index < 0]
    alike = [name for name in classes.tolist() if any(are_alike(name, value) for value in strange[:5])]
    if alike:
        raise InputError(
            f"the {what} {listed(strange)} is not one of the classes, though it is like {listed(alike)}; "
            "if it is that class, spell it so, and else leave it out"
        )
    if strange and len(classes) == 2 and -1 not in find_labels(values, [0, 1]):
        indices = find_labels(values, [0, 1])
    if -1 in indices and not (may_be_new and max(indices) >= 0):
        raise InputError(f"the {what} {listed(strange)} is not one of the classes {listed(classes)}")
    codes = np.full(len(labels), -1, dtype=np.int64)
    codes[known] = np.array(indices, dtype=np.int64)[inverse]
    return codes


def typed(labels: np.ndarray) -> np.ndarray:
    """An array of Python objects as one of numbers or of text."""
    return np.array(labels.tolist()) if labels.dtype == object else labels
