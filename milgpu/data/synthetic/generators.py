"""Bags made from ordinary labelled rows, so that the instance labels are known."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from milgpu.core.bags import Bags
from milgpu.core.dataset import Dataset
from milgpu.core.labels import as_labels, binary_classes, same_label
from milgpu.core.schema import Schema
from milgpu.runtime.errors import InputError, listed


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
    """Bags in the configuration `positives/size` of Vanwinckelen et al., section 4.1.

    Every bag has `size` rows, half of the bags have `positives` positive ones, and no row is used twice. There are
    as many bags as the rows allow, unless `n_bags` asks for fewer. Bags and their rows are shuffled.

    `x` is a matrix, or a data frame whose text columns are then one-hot coded. With `positive`, that class of `y`
    stands against all others.
    """
    if hasattr(x, "columns"):
        import pandas as pd

        x = pd.get_dummies(x, prefix_sep="=")
        feature_names = feature_names or [str(name) for name in x.columns]
    rows = Bags(x, np.ones(len(x), np.int64)).x
    labels = as_labels(y, np.arange(len(rows)))
    classes = binary_classes(labels)[1:] if positive is None else np.unique(labels)
    wanted = [label for label in classes.tolist() if positive is None or same_label(label, positive)]
    if not wanted:
        raise InputError(f"positive={positive!r} is not one of the labels {listed(classes)}")
    if not (isinstance(positives, int) and isinstance(size, int) and 1 <= positives <= size):
        raise InputError(f"positives must be a whole number from 1 to size, got {positives!r} of {size!r}")
    rng, truth = np.random.default_rng(random_state), np.isin(labels, wanted)
    good, bad = rng.permutation(np.flatnonzero(truth)), rng.permutation(np.flatnonzero(~truth))
    most = 2 * min(len(good) // positives, len(bad) // (2 * size - positives))
    count = most if n_bags is None else n_bags
    if not 2 <= count <= most or count % 2:
        raise InputError(
            f"{len(good)} positive and {len(bad)} negative rows allow an even number of {positives}/{size} bags, "
            f"up to {most}; {count} cannot be made"
        )
    is_positive = np.zeros((count, size), dtype=bool)
    is_positive[: count // 2, :positives] = True
    is_positive = rng.permuted(rng.permutation(is_positive), axis=1)
    chosen = np.empty((count, size), dtype=np.int64)
    chosen[is_positive], chosen[~is_positive] = good[: is_positive.sum()], bad[: (~is_positive).sum()]
    schema = Schema(None if feature_names is None else tuple(feature_names))
    bags = Bags(rows[chosen.ravel()], np.full(count, size), ids=np.arange(count).astype(str), schema=schema)
    bags.source_rows = chosen.ravel()
    return Dataset(bags, is_positive.any(1).astype(np.int64), instance_labels=is_positive.ravel().astype(np.int64))


def digits(digit: int = 9, positives: int = 2, size: int = 10, random_state: int | None = 0) -> Dataset:
    """Bags of the 8 x 8 handwritten digits (Alpaydin and Kaynak, UCI) that come with scikit-learn."""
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
