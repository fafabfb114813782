"""Between the level of instances and that of bags: Eqs. 1 to 5 of Vanwinckelen et al.

An instance classifier maps an `(instances, features)` array to one value for each row. A bag classifier maps a list
of such arrays to one value for each bag. Values are scores, or booleans or 0/1 for labels; above zero is positive.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from milgpu.core.bags import BagsLike, as_bags
from milgpu.learners.base import BagClassifier
from milgpu.runtime.errors import InputError

Classifier = Callable[[Any], Any]


def bag_classifier(f: Classifier) -> Callable[[BagsLike], np.ndarray]:
    """Eq. 1, B(f): a bag gets the highest value of its instances."""

    def classify(bags: BagsLike) -> np.ndarray:
        bags = as_bags(bags)
        return np.maximum.reduceat(_values(f(bags.x.detach().cpu().numpy()), bags.n_instances), bags.starts)

    return classify


def instance_classifier(F: Classifier) -> Callable[[ArrayLike], np.ndarray]:
    """Eq. 2, I(F): an instance gets the value of the bag that holds only it."""

    def classify(x: ArrayLike) -> np.ndarray:
        rows = as_bags([x]).x.detach().cpu().numpy()
        return _values(F(list(rows[:, None])), len(rows))

    return classify


def improper_bags(F: Classifier | BagClassifier, bags: BagsLike) -> np.ndarray:
    """The ids of the bags that B(I(F)) labels otherwise than F does. If there is none, F is proper on these bags."""
    bags = as_bags(bags)
    if isinstance(F, BagClassifier):
        own, alone = F.bag_and_instance_scores(bags)
        rebuilt = np.maximum.reduceat(_values(alone, bags.n_instances), bags.starts)
    else:
        own = _values(F([bag.detach().cpu().numpy() for bag in bags]), len(bags))
        rebuilt = bag_classifier(instance_classifier(F))(bags)
    return bags.ids[(own > 0) != (rebuilt > 0)]


def expected_instance_accuracy(tpr: float, tnr: float, positives: ArrayLike, negatives: ArrayLike) -> float:
    """For bags with these numbers of positive and of negative instances, given the instance-level rates."""
    p, n = _counts(tpr, tnr, positives, negatives)
    return float((p.sum() * tpr + n.sum() * tnr) / (p.sum() + n.sum()))


def expected_bag_accuracy(
    tpr: float, tnr: float, positives: ArrayLike, negatives: ArrayLike, exact: bool = True
) -> float:
    """Eq. 3, for independent instances. A negative bag is right with probability `TNR^n` (Eq. 5).

    A positive bag is right with probability `1 - (1 - TPR)^p TNR^n`, since a false positive makes it right too.
    Eq. 4 as printed lacks the last factor; `exact=False` gives that.
    """
    p, n = _counts(tpr, tnr, positives, negatives)
    return float(np.where(p > 0, 1 - (1 - tpr) ** p * (tnr**n if exact else 1), tnr**n).mean())


def _counts(tpr: float, tnr: float, positives: ArrayLike, negatives: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    p, n = np.atleast_1d(positives), np.atleast_1d(negatives)
    if not (0 <= tpr <= 1 and 0 <= tnr <= 1):
        raise InputError(f"tpr and tnr must lie from 0 to 1; got {tpr} and {tnr}")
    if p.shape != n.shape or not p.size or (p < 0).any() or (n < 0).any() or (p + n < 1).any():
        raise InputError("positives and negatives must count each bag's instances, and no bag may be empty")
    return p, n


def _values(given: Any, count: int) -> np.ndarray:
    values = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    if values.shape != (count,) or values.dtype.kind not in "biuf":
        raise InputError(f"the classifier must give {count} numbers or booleans; it gave {values.dtype} {values.shape}")
    return values
