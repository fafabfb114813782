"""`Dataset`: bags, and all that is known about them."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from milgpu.core.bags import Bags, BagsLike, as_bags
from milgpu.core.frames import by_bag_id, by_source_row, column_names
from milgpu.core.labels import any_classes, as_labels, as_weights, encode, is_positive_alone
from milgpu.core.origins import Tiling
from milgpu.core.rules import one_of
from milgpu.core.targets import NAMES, Classes, MultiLabel
from milgpu.runtime.errors import InputError

_PER_BAG = ("labels", "groups", "parts", "weights", "given_ids")
_PER_INSTANCE = ("instance_labels", "coords", "instance_ids", "source_bags", "source_instances")


class Dataset:
    """Bags with their labels, and whatever else is known. A slice, a list of indices or a mask gives a `Dataset`.

    A pandas Series goes to the bags by its index if they have ids of their own, and to the instances by its index if
    they came from a data frame. Give scikit-learn's tools `y` and not `labels`: they take the label that sorts last
    for the positive one, which of `active` and `inactive` is wrong.

    Parameters
    ----------
    bags : Bags, or a list of arrays of shape (size, features)
    labels : array of shape (bags,), optional
        Kept as they are given. Several labels have the shape (bags, labels), with NaN for an unknown one. Survival
        labels are a structured array of (event, time).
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
    instance_ids : array of shape (instances,), optional
        The user's own names for the instances, which come back beside their scores.
    target : {"classes", "multilabel", "regression", "survival"}, optional
        The kind of the labels, which then travels with the bags. By default they are classes.
    covariates : array or data frame of shape (bags, covariates), optional
        As in `Bags.with_covariates`.

    Attributes
    ----------
    bags : Bags
    labels, instance_labels, groups, coords, parts, weights, instance_ids : ndarray or None
    given_ids : ndarray of shape (bags,) or None
        The bags' ids in the type that they had in a data frame.
    source_bags, source_instances : ndarray of shape (instances,) or None
        After `merge_groups`, the id of the bag that each instance came from, and its index there.
    tilings : dict from str to Tiling, or None
        For each slide whose file says so, the size of its tiles, and its image.
    conformers : Path or None
        The SDF that holds the instances, under their `instance_ids`.
    """

    # Also for a data set that was pickled without them:
    weights: np.ndarray | None = None
    instance_ids: np.ndarray | None = None
    given_ids: np.ndarray | None = None
    source_bags: np.ndarray | None = None
    source_instances: np.ndarray | None = None
    tilings: dict[str, Tiling] | None = None
    conformers: Path | None = None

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
        instance_ids: ArrayLike | None = None,
        *,
        target: str | None = None,
        covariates: Any = None,
    ) -> None:
        if bag_ids is not None and isinstance(bags, list | tuple):
            bags = Bags.from_list(bags, ids=bag_ids)  # so that its errors name the bags
        self.bags = _renamed(as_bags(bags), bag_ids, feature_names)
        if covariates is not None:
            self.bags = self.bags.with_covariates(covariates)
        if target is not None:
            one_of(*NAMES).check("target", target)
            self.bags = copy.copy(self.bags)
            self.bags.schema = self.bags.schema.with_options(target=target)
        self.bags = with_label_names(self.bags, labels)
        n_bags = len(self.bags)
        self.labels = None if labels is None else as_labels(by_bag_id(labels, self.bags), self.bags.ids)
        self.groups = _one_for_each(by_bag_id(groups, self.bags, "groups"), n_bags, "groups", "bags")
        self.parts = _one_for_each(by_bag_id(parts, self.bags, "parts"), n_bags, "parts", "bags")
        self.weights = None if weights is None else as_weights(by_bag_id(weights, self.bags, "weights"), self.bags.ids)
        self.instance_labels = self._per_instance(_joined(instance_labels), "instance_labels")
        self.instance_ids = self._per_instance(_joined(instance_ids), "instance_ids")
        self.coords = self._per_instance(coords, "coords")

    def _per_instance(self, values: ArrayLike | None, name: str) -> np.ndarray | None:
        return _one_for_each(by_source_row(values, self.bags), self.bags.n_instances, name, "instances")

    @property
    def y(self) -> np.ndarray:
        """The labels as scikit-learn's tools take them.

        That is 1 for a positive bag and 0 for a negative one, and of more classes their ranks. The labels of any
        other target stay as they are.
        """
        if self.labels is None:
            raise InputError("the bags have no labels; name their column with label=, or a table of them with labels=")
        if not self._has_classes():
            return self.labels
        positive = self.bags.schema.positive
        if len(np.unique(self.labels)) > 1:
            return encode(self.labels, any_classes(self.labels, positive))
        return np.full(len(self), int(is_positive_alone(self.labels[0].item(), positive)))

    def _has_classes(self) -> bool:
        if self.labels is None or self.labels.ndim > 1 or self.labels.dtype.names:
            return False
        return self.bags.schema.target in (None, Classes.name)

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
        return f"Dataset({', '.join([repr(self.bags), *known])}{self._advice()})"

    def _advice(self) -> str:
        """For the user of a notebook, where the positive label sorts first."""
        if self.labels is None or not self._has_classes() or len(np.unique(self.labels)) != 2:
            return ""
        try:
            negative, positive = any_classes(self.labels, self.bags.schema.positive).tolist()
        except InputError:  # a fit will ask which is positive
            return ""
        if negative < positive:
            return ""
        return f"; {positive!r} is positive but sorts first, so give scikit-learn's tools .y"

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


def with_label_names(bags: Bags, labels: Any) -> Bags:
    """The bags, whose schema names several labels if those come as the columns of a data frame."""
    names = column_names(labels)
    if names is None or len(names) < 2 or bags.schema.target not in (None, MultiLabel.name):
        return bags
    named = copy.copy(bags)
    named.schema = bags.schema.with_options(label_columns=list(names))
    return named


def _renamed(bags: Bags, ids: ArrayLike | None, feature_names: Sequence[str] | None) -> Bags:
    if ids is None and feature_names is None:
        return bags
    schema = bags.schema if feature_names is None else replace(bags.schema, names=tuple(feature_names))
    renamed = Bags(bags.x, bags.sizes, ids=bags.ids if ids is None else ids, schema=schema)
    renamed.source_rows = bags.source_rows
    renamed.source_index = bags.source_index
    renamed.covariates = bags.covariates
    renamed.has_own_ids = bags.has_own_ids or ids is not None
    return renamed


def _joined(values: ArrayLike | None) -> ArrayLike | None:
    """One array for each bag as one flat array; anything else as it is."""
    if isinstance(values, list | tuple) and values and np.ndim(values[0]) >= 1:
        return np.concatenate(values)
    return values


def _one_for_each(values: ArrayLike | None, count: int, name: str, unit: str) -> np.ndarray | None:
    if values is None:
        return None
    array = np.atleast_1d(values.cpu().numpy() if isinstance(values, Tensor) else np.asarray(values))
    if len(array) != count:
        raise InputError(f"{name} has {len(array)} entries, but there are {count} {unit}")
    return array
