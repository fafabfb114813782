"""Bags made from ordinary labelled rows, so that the instance labels are known."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from milgpu.core.bags import Bags
from milgpu.core.dataset import Dataset
from milgpu.core.labels import as_labels, binary_classes, index_of_positive, same_label
from milgpu.core.schema import Schema
from milgpu.runtime.errors import InputError


def make_bags(
    x: Any,
    y: ArrayLike,
    positives: int = 1,
    size: int = 2,
    *,
    positive: Any = None,
    n_bags: int | None = None,
    feature_names: Sequence[str] | None = None,
    random_state: int | None = 0,
) -> Dataset:
    """Build bags from labelled rows, in the configuration `positives/size` of Vanwinckelen et al., section 4.1.

    Half of the bags are positive, and no row is used twice. The bags, and the rows in each, are shuffled.

    Parameters
    ----------
    x : array or DataFrame of shape (rows, features)
        The text columns of a data frame are one-hot coded.
    y : array of shape (rows,)
        The label of each row. There must be two classes, unless `positive` is given.
    positives : int, default=1
        The number of positive rows in a positive bag.
    size : int, default=2
        The number of rows in every bag.
    positive : label, optional
        The class of `y` that stands against all the others.
    n_bags : int, optional
        An even number. The default is as many as the rows allow.
    feature_names : sequence of str, optional
        The default is a data frame's column names.
    random_state : int or None, default=0

    Returns
    -------
    Dataset
        With bag labels and instance labels, both 0 or 1. `bags.source_rows` has each instance's row in `x`.
    """
    if hasattr(x, "columns"):
        x = pd.get_dummies(x, prefix_sep="=")
        feature_names = [str(name) for name in x.columns] if feature_names is None else feature_names
    features = Bags(x, np.ones(len(x), np.int64)).x  # checked, and as a float tensor
    is_positive = _positive_mask(as_labels(y, np.arange(len(features))), positive)
    if not (isinstance(positives, int) and isinstance(size, int) and 1 <= positives <= size):
        raise InputError(f"positives must be a whole number from 1 to size, got {positives!r} of {size!r}")
    n_bags = _checked_bag_count(is_positive, positives, size, n_bags)
    rows = _draw_rows(is_positive, positives, size, n_bags, np.random.default_rng(random_state))

    schema = Schema(None if feature_names is None else tuple(feature_names))
    bags = Bags(features[rows.ravel()], np.full(n_bags, size), ids=np.arange(n_bags).astype(str), schema=schema)
    bags.source_rows = rows.ravel()
    bags.has_given_order = True
    instance_labels = is_positive[rows].astype(np.int64)  # (bags, size)
    return Dataset(bags, instance_labels.max(1), instance_labels=instance_labels.ravel())


def _positive_mask(labels: np.ndarray, positive: Any) -> np.ndarray:
    if positive is None:
        return np.isin(labels, binary_classes(labels)[1:].tolist())
    classes = np.unique(labels)
    positive = classes[index_of_positive(positive, classes)]
    return np.isin(labels, [label for label in classes if same_label(label, positive)])


def _checked_bag_count(is_positive: np.ndarray, positives: int, size: int, n_bags: int | None) -> int:
    """`n_bags` if the rows allow it; for None, as many as they allow."""
    n_positive = int(is_positive.sum())
    n_negative = len(is_positive) - n_positive
    # Bags come in pairs, one of each class.
    negatives_per_pair = 2 * size - positives
    max_bags = 2 * min(n_positive // positives, n_negative // negatives_per_pair)
    if n_bags is None:
        n_bags = max_bags
    if not isinstance(n_bags, int | np.integer) or not 2 <= n_bags <= max_bags or n_bags % 2:
        raise InputError(
            f"{n_positive} positive and {n_negative} negative rows allow an even number of {positives}/{size} bags, "
            f"up to {max_bags}; {n_bags} cannot be made"
        )
    return n_bags


def _draw_rows(is_positive: np.ndarray, positives: int, size: int, n_bags: int, rng: np.random.Generator) -> np.ndarray:
    """The indices of each bag's rows, of shape (n_bags, size)."""
    positive_rows = rng.permutation(np.flatnonzero(is_positive))
    negative_rows = rng.permutation(np.flatnonzero(~is_positive))

    positive_slots = np.zeros((n_bags, size), dtype=bool)
    positive_slots[: n_bags // 2, :positives] = True
    positive_slots = rng.permutation(positive_slots)  # shuffles the bags
    positive_slots = rng.permuted(positive_slots, axis=1)  # shuffles within each bag
    negative_slots = ~positive_slots

    rows = np.empty((n_bags, size), dtype=np.int64)
    rows[positive_slots] = positive_rows[: positive_slots.sum()]
    rows[negative_slots] = negative_rows[: negative_slots.sum()]
    return rows


def digits(digit: int = 9, positives: int = 2, size: int = 10, random_state: int | None = 0) -> Dataset:
    """Build bags of the 8 x 8 handwritten digits (Alpaydin and Kaynak, UCI) that come with scikit-learn.

    Parameters
    ----------
    digit : int, default=9
        The positive class.
    positives : int, default=2
        The number of images of `digit` in a positive bag.
    size : int, default=10
        The number of images in every bag.
    random_state : int or None, default=0

    Returns
    -------
    Dataset
        With 64 features, bag labels and instance labels.
    """
    from sklearn.datasets import load_digits

    table = load_digits()
    return make_bags(
        table.data,
        table.target,
        positives,
        size,
        positive=digit,
        feature_names=table.feature_names,
        random_state=random_state,
    )
