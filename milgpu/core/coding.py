"""`Coding`: what tells `Dataset.y` from `Dataset.labels`.

Under `positive=0` both are 0 and 1, with opposite meanings, and labels of 1, 2 and 3 overlap their ranks. Neither the
values nor the type can say which of the two an array is, since it may have been sliced, made a list or passed through
scikit-learn. So the bags of a data set remember their codes, and an array is compared with those, bag by bag.
"""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from milgpu.core.labels import any_classes, are_alike, as_number, find_labels, is_positive_alone
from milgpu.core.schema import Schema
from milgpu.core.targets import Classes, Target
from milgpu.runtime.errors import InputError


@dataclass(frozen=True, eq=False)
class Coding:
    """The classes of some bags. No learner reads it. Indexing gives that of some of the bags, with all the classes.

    Attributes
    ----------
    classes : ndarray of shape (classes,)
        `[negative, positive]`; more than two are sorted.
    codes : int64 ndarray of shape (bags,)
        Indices into `classes`. They are `Dataset.y`.
    """

    classes: np.ndarray
    codes: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, schema: Schema) -> "Coding":
        """Code labels of shape (bags,). Raise `InputError` if they are no classes, or do not say which is positive."""
        distinct, inverse = np.unique(labels, return_inverse=True)
        classes = np.array(schema.classes)  # a model's or a whole data set's, if they are known
        if schema.coded_classes and set(distinct.tolist()) <= set(range(len(classes))):
            return cls(classes, labels.astype(np.int64))
        positive = told_positive(distinct, schema)
        is_other_positive = positive is not None and not (len(classes) == 2 and are_alike(positive, classes[1]))
        if is_other_positive or -1 in find_labels(distinct.tolist(), classes.tolist()):
            classes = any_classes(distinct, positive) if len(distinct) > 1 else _with_other_class(distinct, positive)
        return cls(classes, np.array(find_labels(distinct.tolist(), classes.tolist()), np.int64)[inverse])

    def __getitem__(self, key: Any) -> "Coding":
        return Coding(self.classes, self.codes[key])

    @property
    def labels(self) -> np.ndarray:
        """ndarray of shape (bags,): each bag's class."""
        return self.classes[self.codes]

    @property
    def is_plain(self) -> bool:
        """Whether every class is its own code."""
        return self.classes.tolist() == list(range(len(self.classes)))

    @property
    def is_reversed(self) -> bool:
        """Whether the classes are 0 and 1, and 0 is positive."""
        return _are_reversed(self.classes.tolist())

    def are_labels(self, values: np.ndarray) -> bool:
        """Whether some values are the classes of these bags."""
        if values.shape != self.codes.shape:
            return False
        distinct, inverse = np.unique(values, return_inverse=True)
        return np.array_equal(np.array(find_labels(distinct.tolist(), self.classes.tolist()))[inverse], self.codes)

    def are_codes(self, values: np.ndarray) -> bool:
        """Whether some values are the codes of these bags, and not their classes as well."""
        return values.dtype.kind in "biuf" and np.array_equal(values, self.codes) and not self.are_labels(values)

    def in_terms_of(self, target: Target, values: np.ndarray) -> np.ndarray:
        """These bags' labels or codes, whichever `values` are, as a model has them. Others stay as they are."""
        if self.is_plain or not target.has_classes:
            return values
        target = cast(Classes, target)
        are_codes = self.are_codes(values)
        if not (are_codes or self.are_labels(values)):
            refuse_doubtful(values, self.classes.tolist())
            return values
        takes_codes = np.array_equal(target.classes, range(len(self.classes)))
        if takes_codes and target.coded_classes is None:  # it never saw a data set, so it knows no other classes
            if self.is_reversed and not are_codes:
                raise InputError(
                    f"the model takes 1 for the positive class, but these bags have positive={self.classes[1]}; fit "
                    "it to bags with that positive too, or measure it on Dataset(data.bags, data.y)"
                )
            return values
        trained_on = target.classes if target.coded_classes is None else target.coded_classes
        places = np.array(find_labels(self.classes.tolist(), trained_on.tolist()))
        if are_codes and (places >= 0).sum() < 2:  # the two name their classes differently, and only codes can match
            return values
        return target.as_trained(self.labels)


def refuse_doubtful(values: np.ndarray, classes: list[Any]) -> None:
    """Raise `InputError` if values that are not known to be the labels or the codes could be meant as either."""
    if _are_reversed(classes) and _are_zero_and_one(values):
        raise InputError(
            f"these bags have positive={classes[1]}, and the labels are neither their data.labels nor their data.y, "
            "so 0 or 1 could be positive; say which with Dataset(bags, labels, positive=...), and use its .bags"
        )


def told_positive(labels: np.ndarray, schema: Schema) -> Any:
    """The `positive` that the bags were read with, unless the labels are 0 and 1, and it is neither."""
    is_of_other_labels = as_number(schema.positive) not in (0, 1) and _are_zero_and_one(labels)
    return None if is_of_other_labels and len(np.unique(labels)) == 2 else schema.positive


def positive_code(positive: Any, schema: Schema) -> int | None:
    """A learner's `positive` for a fit to `Dataset.y`, in which the coding has already made the positive class 1."""
    classes = schema.classes
    if positive is None or len(classes) > 2:
        return positive
    if are_alike(positive, classes[1]) or (schema.positive is not None and as_number(positive) == 1):
        return 1
    if are_alike(positive, classes[0]):
        raise InputError(
            f"the labels are data.y, whose 1 stands for {classes[1]!r}, but the learner has positive={positive!r}; "
            "give positive= to read or to Dataset instead, or fit to data.labels"
        )
    return positive


def _are_reversed(classes: list[Any]) -> bool:
    return len(classes) == 2 and list(map(as_number, classes)) == [1, 0]


def _are_zero_and_one(values: np.ndarray) -> bool:
    return values.ndim == 1 and values.dtype.kind in "biuf" and bool(np.isin(values, (0, 1)).all())


def _with_other_class(only: np.ndarray, positive: Any) -> np.ndarray:
    """Two classes, given an array of one. The other must be known: it is `positive`, or the other of 0 and 1."""
    if _are_zero_and_one(only) and as_number(positive) in (0, 1):
        return any_classes(np.arange(2).astype(only.dtype), positive)
    if positive is not None and not is_positive_alone(only[0].item(), positive):
        return np.array([only[0], positive])
    raise InputError("the labels have only one class")
