"""Between the level of instances and that of bags: Eqs. 1 to 5 of Vanwinckelen et al.

An instance classifier maps an `(instances, features)` array to one value for each row. A bag classifier maps a list
of such arrays to one value for each bag. Values are scores, or booleans or 0/1 for labels; above zero is positive.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from milgpu.core.arrays import as_array
from milgpu.core.bags import BagsLike, as_bags
from milgpu.learners.base import BagClassifier
from milgpu.runtime.errors import InputError

Classifier = Callable[[Any], Any]


def bag_classifier(f: Classifier) -> Callable[[BagsLike], np.ndarray]:
    """Eq. 1, B(f): the bag classifier that gives a bag the highest value of its instances.

    Parameters
    ----------
    f : callable
        An instance classifier, from an array of shape (instances, features) to one of shape (instances,).

    Returns
    -------
    callable
        From `Bags` or a list of matrices to an ndarray of shape (bags,).
    """

    def classify(bags: BagsLike) -> np.ndarray:
        bags = as_bags(bags)
        instance_values = _checked_values(f(as_array(bags.x)), bags.n_instances)
        return np.maximum.reduceat(instance_values, bags.starts)

    return classify


def instance_classifier(F: Classifier) -> Callable[[ArrayLike], np.ndarray]:
    """Eq. 2, I(F): the instance classifier that gives an instance the value of the bag that holds only it.

    Parameters
    ----------
    F : callable
        A bag classifier, from a list of arrays of shape (size, features) to an array of shape (bags,).

    Returns
    -------
    callable
        From an array of shape (instances, features) to an ndarray of shape (instances,).
    """

    def classify(x: ArrayLike) -> np.ndarray:
        instances = as_array(as_bags([x]).x)
        singletons = list(instances[:, None])
        return _checked_values(F(singletons), len(singletons))

    return classify


def improper_bags(F: Classifier | BagClassifier, bags: BagsLike) -> np.ndarray:
    """Find the bags that F and B(I(F)) label differently. If there is none, F is proper on these bags.

    Parameters
    ----------
    F : callable or BagClassifier
        A bag classifier, or a fitted learner. A learner's instance scores stand for I(F).
    bags : Bags or list of arrays of shape (size, features)

    Returns
    -------
    ndarray
        The ids of those bags.
    """
    bags = as_bags(bags)
    if isinstance(F, BagClassifier):
        bag_values, instance_scores = F.bag_and_instance_scores(bags)
        instance_values = _checked_values(instance_scores, bags.n_instances)
        from_instances = np.maximum.reduceat(instance_values, bags.starts)
    else:
        bag_values = _checked_values(F([as_array(bag) for bag in bags]), len(bags))
        from_instances = bag_classifier(instance_classifier(F))(bags)
    return bags.ids[(bag_values > 0) != (from_instances > 0)]


def expected_instance_accuracy(tpr: float, tnr: float, positives: ArrayLike, negatives: ArrayLike) -> float:
    """The expected accuracy of an instance classifier on the instances of some bags.

    Parameters
    ----------
    tpr, tnr : float
        Its true positive rate and its true negative rate on instances.
    positives, negatives : int or array of shape (bags,)
        The numbers of positive and of negative instances in each bag.

    Returns
    -------
    float
    """
    p, n = _checked_counts(tpr, tnr, positives, negatives)
    return float((p.sum() * tpr + n.sum() * tnr) / (p.sum() + n.sum()))


def expected_bag_accuracy(
    tpr: float, tnr: float, positives: ArrayLike, negatives: ArrayLike, exact: bool = True
) -> float:
    """Eq. 3: the expected accuracy of B(f) on some bags, if f errs on each instance independently.

    A negative bag of n instances is right with probability `TNR^n` (Eq. 5). A positive bag, with p positive and n
    negative instances, is right with probability `1 - (1 - TPR)^p TNR^n`, since a false positive makes it right too.

    Parameters
    ----------
    tpr, tnr : float
        The true positive rate and the true negative rate of f on instances.
    positives, negatives : int or array of shape (bags,)
        The numbers of positive and of negative instances in each bag.
    exact : bool, default=True
        False gives Eq. 4 as printed, which lacks the factor `TNR^n` for a positive bag.

    Returns
    -------
    float
    """
    p, n = _checked_counts(tpr, tnr, positives, negatives)
    no_false_positive = tnr**n
    no_true_positive = (1 - tpr) ** p
    missed = no_true_positive * no_false_positive if exact else no_true_positive
    correct = np.where(p > 0, 1 - missed, no_false_positive)
    return float(correct.mean())


def _checked_counts(
    tpr: float, tnr: float, positives: ArrayLike, negatives: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    p = np.atleast_1d(as_array(positives))
    n = np.atleast_1d(as_array(negatives))
    if not (0 <= tpr <= 1 and 0 <= tnr <= 1):
        raise InputError(f"tpr and tnr must lie from 0 to 1; got {tpr} and {tnr}")
    if p.shape != n.shape or not p.size or (p < 0).any() or (n < 0).any() or (p + n < 1).any():
        raise InputError("positives and negatives must count each bag's instances, and no bag may be empty")
    return p, n


def _checked_values(output: Any, count: int) -> np.ndarray:
    values = as_array(output)
    if values.shape != (count,) or values.dtype.kind not in "biuf":
        raise InputError(f"the classifier must give {count} numbers or booleans; it gave {values.dtype} {values.shape}")
    return values
