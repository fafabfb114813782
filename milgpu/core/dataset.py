"""`Dataset`: bags, and all that is known about them."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from milgpu.core.bags import Bags, BagsLike, as_bags
from milgpu.core.labels import as_labels, as_weights
from milgpu.runtime.errors import InputError

_PER_BAG = ("labels", "groups", "parts", "weights")
_PER_INSTANCE = ("instance_labels", "coords")


class Dataset:
    """Bags with their labels, and whatever else is known. A slice, a list of indices or a mask gives a `Dataset`.

    Parameters
    ----------
    bags : Bags, or a list of arrays of shape (size, features)
    labels : array of shape (bags,), optional
        Kept as they are given.
    bag_ids : array of shape (bags,), optional
        Names that take the place of `bags.ids`.
    instance_labels : array of shape (instances,), or a list of one array for each bag, optional
        Coded like `labels` or as 0 and 1, with NaN or None for an unknown one. They serve for scoring alone.
    groups : array of shape (bags,), optional
        Bags of one group, such as a patient's slides, stay in one fold.
    feature_names : sequence of str of length features, optional
    coords : array of shape (instances, 2), optional
        Where each instance lies in its image; NaN where that is unknown.
    parts : array of shape (bags, splits), optional
        For splits that came with the data: "train", "val", "test" or "" for each bag.
    weights : array of shape (bags,), optional
        The `sample_weight` of every fit on these data. Reported metrics count each bag once.

    Attributes
    ----------
    bags : Bags
    labels, instance_labels, groups, coords, parts, weights : ndarray or None
    """

    weights: np.ndarray | None = None  # also for a data set that was pickled without them

    def __init__(
        self,
        bags: BagsLike,
        labels: ArrayLike | None = None,
        bag_ids: ArrayLike | None = None,
        instance_labels: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        feature_names: Sequence[str] | None = None,
        coords: ArrayLike | None = None,
        parts: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> None:
        if bag_ids is not None and isinstance(bags, list | tuple):
            bags = Bags.from_list(bags, ids=bag_ids)  # so that its errors name the bags
        self.bags = _renamed(as_bags(bags), bag_ids, feature_names)
        n_bags = len(self.bags)
        n_instances = self.bags.n_instances
        self.labels = None if labels is None else as_labels(labels, self.bags.ids)
        self.instance_labels = _one_for_each(_joined(instance_labels), n_instances, "instance_labels", "instances")
        self.groups = _one_for_each(groups, n_bags, "groups", "bags")
        self.coords = _one_for_each(coords, n_instances, "coords", "instances")
        self.parts = _one_for_each(parts, n_bags, "parts", "bags")
        self.weights = None if weights is None else as_weights(weights, self.bags.ids)

    @property
    def bag_ids(self) -> np.ndarray:
        """ndarray of shape (bags,): the names of the bags."""
        return self.bags.ids

    @property
    def feature_names(self) -> list[str] | None:
        """The names of the features, if they are known."""
        return None if self.bags.schema.names is None else list(self.bags.schema.names)

    def __len__(self) -> int:
        return len(self.bags)

    def __repr__(self) -> str:
        shown = ("labels", "instance_labels", "groups", "coords", "weights")
        known = [name for name in shown if getattr(self, name) is not None]
        return f"Dataset({', '.join([repr(self.bags), *known])})"

    def __getitem__(self, key: slice | Sequence[int] | np.ndarray) -> "Dataset":
        """Some of the bags, with all that is known about them."""
        chosen = np.atleast_1d(np.arange(len(self))[key])
        part = copy.copy(self)
        part.bags = self.bags[chosen]
        for names, indices in ((_PER_BAG, chosen), (_PER_INSTANCE, self.bags.rows_of(chosen))):
            for name in names:
                values = getattr(self, name)
                if values is not None:
                    setattr(part, name, values[indices])
        return part


def _renamed(bags: Bags, ids: ArrayLike | None, feature_names: Sequence[str] | None) -> Bags:
    if ids is None and feature_names is None:
        return bags
    schema = bags.schema if feature_names is None else replace(bags.schema, names=tuple(feature_names))
    renamed = Bags(bags.x, bags.sizes, ids=bags.ids if ids is None else ids, schema=schema)
    renamed.source_rows = bags.source_rows
    return renamed


def _joined(values: ArrayLike | None) -> ArrayLike | None:
    """One array for each bag as one flat array; anything else as it is."""
    if isinstance(values, list | tuple) and values and np.ndim(values[0]) == 1:
        return np.concatenate(values)
    return values


def _one_for_each(values: ArrayLike | None, count: int, name: str, unit: str) -> np.ndarray | None:
    if values is None:
        return None
    array = np.atleast_1d(values.cpu().numpy() if isinstance(values, Tensor) else np.asarray(values))
    if len(array) != count:
        raise InputError(f"{name} has {len(array)} entries, but there are {count} {unit}")
    return array
