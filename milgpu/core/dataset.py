"""`Dataset`: bags, and all that is known about them."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from milgpu.core.alignment import by_bag_id, by_source_row, refuse_table_order
from milgpu.core.annotations import ANNOTATION, annotations_of, with_annotations, without_annotations
from milgpu.core.arrays import as_array, column_names, on_host
from milgpu.core.bags import Bags, BagsLike, as_bags
from milgpu.core.coding import Coding, refuse_doubtful
from milgpu.core.labels import as_labels, as_weights, encode, find_labels, is_positive_alone, is_unknown
from milgpu.core.rules import one_of
from milgpu.core.schema import Tiling
from milgpu.core.targets import NAMES, Target, target_kind
from milgpu.runtime.errors import InputError

_PER_BAG = ("labels", "groups", "parts", "weights", "subgroups", "given_ids", "given_groups", "structures")
_PER_INSTANCE = ("instance_labels", "instance_ids", "source_bags", "source_instances")
MOST_SUBGROUPS = 100


class SourceTable(NamedTuple):
    """What the features do not keep of the table that some bags were read from, so that a report can show their rows.

    Attributes
    ----------
    cells : DataFrame
        Its columns of text, and those that were left out. `Bags.source_rows` are positions in it, and its index is what
        the user calls the rows.
    columns : sequence of str
        The names of all its columns, in order.
    ignored : sequence of str
        Those that the user has left out.
    """

    cells: Any
    columns: Sequence[str]
    ignored: Sequence[str]


class Dataset:
    """Bags with their labels, and whatever else is known. A slice, a list of indices or a mask gives a `Dataset`.

    A pandas Series goes to the bags by its index if they have ids of their own, and to the instances by its index if
    they came from a data frame. Labels, groups and weights may also have a value for each row. Give scikit-learn's
    tools `y` and not `labels`: they take the label that sorts last for the positive one, which of `active` and
    `inactive` is wrong. milgpu takes either, since `bags` can tell one from the other.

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
    coords : array of shape (instances, 1 to 3), optional
        Where each instance lies, as in `Bags.with_coords`. They travel with the bags.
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
    positive : optional
        The label of the positive class, where the labels do not say. It travels with the bags.
    annotations : array of shape (instances,), or a list of one array for each bag, optional
        1, 0 or NaN. Unlike `instance_labels`, they are offered for training. They travel with the bags.
    subgroups : array of shape (bags,), optional
        Such as each bag's site. Figures are also given for each, and nothing else depends on them.

    Attributes
    ----------
    bags : Bags
    labels, instance_labels, groups, coords, parts, weights, instance_ids, annotations, subgroups : ndarray or None
    given_ids : ndarray of shape (bags,) or None
        The bags' ids in the type that they had in a data frame.
    given_groups : ndarray of shape (bags,) or None
        Where `read` has joined the groups by a column that nobody named, such as `batch_id`, the groups before that.
    structures : ndarray of shape (bags,) or None
        For extracted molecules, a key that the repeats of one compound share. No fold parts them.
    source_bags, source_instances : ndarray of shape (instances,) or None
        After `merge_groups`, the id of the bag that each instance came from, and its index there.
    tilings : dict from str to Tiling, or None
        For each slide whose file says so, the size of its tiles, and its image.
    conformers : Path or None
        The SDF that holds the instances, under their `instance_ids`.
    source_table : SourceTable or None
    """

    labels: np.ndarray | None = None
    weights: np.ndarray | None = None
    instance_ids: np.ndarray | None = None
    given_ids: np.ndarray | None = None
    given_groups: np.ndarray | None = None
    structures: np.ndarray | None = None
    source_bags: np.ndarray | None = None
    source_instances: np.ndarray | None = None
    tilings: dict[str, Tiling] | None = None
    conformers: Path | None = None
    subgroups: np.ndarray | None = None
    source_table: SourceTable | None = None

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
        positive: Any = None,
        annotations: ArrayLike | None = None,
        subgroups: ArrayLike | None = None,
    ) -> None:
        if bag_ids is not None and isinstance(bags, list | tuple):
            bags = Bags.from_list(bags, ids=bag_ids)  # so that its errors name the bags
        self.bags = as_bags(bags)
        if bag_ids is not None or feature_names is not None:
            self.bags = self.bags.renamed(bag_ids, feature_names)
        if coords is not None:
            self.bags = self.bags.with_coords(coords)
        self.bags = with_annotations(self.bags, annotations)
        if covariates is not None:
            self.bags = self.bags.with_covariates(covariates)
        if target is not None:
            one_of(*NAMES).check("target", target)
            self.bags = copy.copy(self.bags)
            self.bags.schema = self.bags.schema.with_options(target=target)
        if positive is not None:
            self.bags = without_coding(self.bags)
            self.bags.schema = replace(self.bags.schema, positive=positive)
        self.bags = _with_column_names(self.bags, labels)
        n_bags = len(self.bags)
        labels, groups, parts, weights = (_beside(values, bag_ids) for values in (labels, groups, parts, weights))
        self.labels = None if labels is None else as_labels(by_bag_id(labels, self.bags), self.bags.ids)
        self.groups = _one_for_each(by_bag_id(groups, self.bags, "groups"), n_bags, "groups", "bags")
        subgroups = by_bag_id(_beside(subgroups, bag_ids), self.bags, "subgroups")
        self.subgroups = _one_for_each(subgroups, n_bags, "subgroups", "bags")
        self.parts = _one_for_each(by_bag_id(parts, self.bags, "parts"), n_bags, "parts", "bags")
        self.weights = None if weights is None else as_weights(by_bag_id(weights, self.bags, "weights"), self.bags.ids)
        self.instance_labels = self._instance_labels(instance_labels)
        self.instance_ids = self._per_instance(instance_ids, "instance_ids")

    def __setattr__(self, name: str, value: Any) -> None:
        """Keep the bags' `coding` true to the labels, whichever is replaced.

        New features keep the old positions and annotations.
        """
        if name == "bags" and hasattr(self, "bags") and np.array_equal(value.sizes, self.bags.sizes):
            kept = [own for own in ("coords", ANNOTATION) if self.bags.has_instance_attr(own)]
            if lacking := [own for own in kept if not value.has_instance_attr(own)]:
                value = value.with_instance_attrs(**{own: self.bags.stored_instance_attrs[own] for own in lacking})
        if name == "subgroups" and value is not None:
            value = _as_subgroups(value)
        super().__setattr__(name, value)
        if name == "groups":
            self.given_groups = None
        if name in ("bags", "labels"):
            super().__setattr__("bags", self._coded_bags())

    def _replaced(self, **values: Any) -> "Dataset":
        """A copy with other attributes, which agree with each other already, so that `__setattr__` has no work."""
        other = copy.copy(self)
        for name, value in values.items():
            object.__setattr__(other, name, value)
        return other

    def _coded_bags(self) -> Bags:
        if not self.has_classes:
            return self.bags
        labels = np.asarray(self.labels)
        if len(labels) != len(self.bags) or labels.dtype.kind not in "biufU":
            return self.bags
        bags = _with_class_names(self.bags, labels)
        if bags.coding is not None:
            return bags
        bags = copy.copy(bags)
        with suppress(InputError):  # the labels may be amounts, and else `y` or a fit will say what they lack
            bags.coding = Coding.of(labels, bags.schema)
        return _with_class_names(bags, labels)

    def _per_instance(self, values: ArrayLike | None, name: str) -> np.ndarray | None:
        """A value for each instance, as one flat array. There may be one array for each bag."""
        if isinstance(values, list | tuple) and values and np.ndim(on_host(values[0])) >= 1:
            values = np.concatenate(list(map(as_array, values)))
        return _one_for_each(by_source_row(values, self.bags), self.bags.n_instances, name, "instances")

    def _instance_labels(self, given: Any) -> np.ndarray | None:
        labels = self._per_instance(given, "instance_labels")
        if labels is None:
            return None
        coding = self.bags.coding
        if coding is not None and len(coding.classes) == 2 and labels.ndim == 1:
            refuse_table_order(labels, self.bags, coding.codes == 0)
        names = self.bags.schema.label_columns
        columns = column_names(given) or ()
        return labels[:, [columns.index(name) for name in names]] if names and set(names) == set(columns) else labels

    @property
    def y(self) -> np.ndarray:
        """The labels as scikit-learn's tools take them.

        That is 1 for a positive bag and 0 for a negative one, and of more classes their ranks. A part of a data set
        keeps the codes of the whole. The labels of any other target stay as they are.
        """
        if self.labels is None:
            raise InputError("the bags have no labels; name their column with label=, or a table of them with labels=")
        if not self.has_classes:
            return self.labels
        coding = self._coded_bags().coding
        if coding is not None:
            return coding.codes.copy()
        if len(np.unique(self.labels)) > 1:
            return Coding.of(self.labels, self.bags.schema).codes
        return np.full(len(self), int(is_positive_alone(self.labels[0].item(), self.bags.schema.positive)))

    @property
    def has_classes(self) -> bool:
        """Whether there are labels, and they are one class for each bag."""
        if self.labels is None or np.ndim(self.labels) != 1 or np.asarray(self.labels).dtype.names:
            return False
        return target_kind(self.bags.schema.target).has_classes

    def in_terms_of(self, target: Target) -> "Dataset":
        """These data, with the labels of both levels as a model of this target has them: as classes, or as codes."""
        coding = self.bags.coding
        if coding is None or coding.is_plain or self.labels is None or not target.has_classes:
            return self
        labels = coding.in_terms_of(target, self.labels)
        restated = self._replaced(labels=labels)
        is_changed = not np.array_equal(labels, self.labels)
        codes = self._instance_codes(coding) if is_changed or coding.is_reversed else None
        if codes is not None:
            names = np.arange(len(coding.classes)) if coding.are_codes(labels) else target.as_trained(coding.classes)
            restated.instance_labels = np.where(codes >= 0, names[codes], "" if names.dtype.kind == "U" else np.nan)
        return restated

    def _instance_codes(self, coding: Coding) -> np.ndarray | None:
        """The instance labels as indices into `coding.classes`, or -1 where unknown. None if they name no classes."""
        labels = self.instance_labels
        if labels is None or labels.ndim > 1:
            return None
        values = list(set(labels[~is_unknown(labels)].tolist()))
        ranks = np.arange(len(coding.classes))
        may_be_labels = -1 not in find_labels(values, coding.classes.tolist())
        may_be_codes = -1 not in find_labels(values, ranks.tolist())
        are_codes = self.bags.schema.coded_classes is not None
        if may_be_codes and coding.is_reversed:
            # They are coded like the labels, or 1 is positive. The instances of negative bags are negative either way.
            codes = encode(labels, ranks)
            in_negative_bags = codes[np.repeat(coding.codes == 0, self.bags.sizes) & (codes >= 0)]
            are_codes = in_negative_bags.mean() < 0.5 if len(in_negative_bags) else are_codes
        if may_be_codes and are_codes:
            return encode(labels, ranks)
        return encode(labels, coding.classes) if may_be_labels else None

    @property
    def bag_ids(self) -> np.ndarray:
        """ndarray of shape (bags,): the names of the bags."""
        return self.bags.ids

    @property
    def coords(self) -> np.ndarray | None:
        """ndarray of shape (instances, 1 to 3), or None: `bags.coords`, on the host."""
        coords = self.bags.stored_instance_attrs.get("coords")
        return None if coords is None else as_array(coords)

    @coords.setter
    def coords(self, values: ArrayLike | None) -> None:
        super().__setattr__("bags", self.bags.with_coords(values))

    @property
    def coord_names(self) -> list[str]:
        """The names of the columns of `coords`: the user's own, or else x, y and z."""
        coords = self.coords
        width = 0 if coords is None else coords.shape[1]
        given = self.bags.schema.options.get("coords")
        return given if isinstance(given, list) and len(given) == width else list("xyz"[:width])

    @property
    def annotations(self) -> np.ndarray | None:
        """ndarray of shape (instances,), or None: the labels of instances that are offered for training, or NaN."""
        annotations = annotations_of(self.bags)
        return None if annotations is None else annotations.copy()

    @annotations.setter
    def annotations(self, values: ArrayLike | None) -> None:
        super().__setattr__("bags", with_annotations(without_annotations(self.bags), values))

    def rows_in_source(self, instances: np.ndarray) -> np.ndarray | None:
        """What the user calls the rows of some instances: a file's row numbers, or a frame's index. None if unknown."""
        if self.source_table is None or self.bags.source_rows is None:
            return None
        return self.source_table.cells.index[self.bags.source_rows[instances]].to_numpy()

    @property
    def feature_names(self) -> list[str] | None:
        """The names of the features, if they are known."""
        return None if self.bags.schema.names is None else list(self.bags.schema.names)

    def __len__(self) -> int:
        return len(self.bags)

    def __repr__(self) -> str:
        shown = ("labels", "instance_labels", "groups", "coords", "weights", "annotations", "subgroups")
        known = [name for name in shown if getattr(self, name) is not None]
        return f"Dataset({', '.join([repr(self.bags), *known])}{self._advice()})"

    def _advice(self) -> str:
        """For the user of a notebook, where the positive label sorts first."""
        coding = self.bags.coding
        if coding is None or len(coding.classes) > 2 or self.bags.schema.coded_classes:
            return ""
        negative, positive = coding.classes.tolist()
        if negative < positive:
            return ""
        return f"; {positive!r} is positive but sorts first, so give scikit-learn's tools .y"

    def __getitem__(self, key: slice | Sequence[int] | np.ndarray) -> "Dataset":
        """Some of the bags, with all that is known about them."""
        chosen = np.atleast_1d(np.arange(len(self))[on_host(key)])
        part: dict[str, Any] = {"bags": self.bags[chosen]}
        has_rows = any(getattr(self, name) is not None for name in _PER_INSTANCE)
        for names, indices in ((_PER_BAG, chosen), (_PER_INSTANCE, self.bags.rows_of(chosen) if has_rows else None)):
            part |= {name: getattr(self, name)[indices] for name in names if getattr(self, name) is not None}
        return self._replaced(**part)


def with_label_names(bags: Bags, labels: Any) -> Bags:
    """The bags of a fit, whose schema tells the model what its labels stand for.

    That is the names of several labels, if those are the columns of a data frame; and for the bags of a `Dataset`, its
    classes, and whether these labels are its `y`.
    """
    if bags.coding is not None:
        bags = _with_class_names(bags, as_labels(by_bag_id(labels, bags), bags.ids))
    elif bags.schema.classes and not bags.schema.coded_classes:  # they were made anew from a data set's
        refuse_doubtful(as_labels(by_bag_id(labels, bags), bags.ids), bags.schema.classes)
    return _with_column_names(bags, labels)


def _with_column_names(bags: Bags, labels: Any) -> Bags:
    names = column_names(labels)
    may_be_several = bags.schema.target is None or target_kind(bags.schema.target).has_several_labels
    if names is None or len(names) < 2 or not may_be_several:
        return bags
    named = copy.copy(bags)
    named.schema = bags.schema.with_options(label_columns=list(names))
    return named


def _with_class_names(bags: Bags, labels: np.ndarray) -> Bags:
    coding = bags.coding
    if coding is None:
        return bags
    are_codes = coding.are_codes(labels)
    if not are_codes and not coding.are_labels(labels):
        refuse_doubtful(labels, coding.classes.tolist())
        return without_coding(bags)
    if coding.is_plain and len(coding.classes) == 2:
        return bags
    named = copy.copy(bags)
    schema = bags.schema.without_options("labels_are_codes")
    named.schema = schema.with_options(classes=coding.classes.tolist(), labels_are_codes=are_codes or None)
    return named


def without_coding(bags: Bags) -> Bags:
    """The bags, ready for other labels than those of their data set."""
    plain = copy.copy(bags)
    plain.coding = None
    plain.schema = bags.schema.without_options("classes", "labels_are_codes")
    return plain


def labels_for(target: Target, bags: Bags, y: ArrayLike) -> np.ndarray:
    """A user's labels for some bags, in the bags' order, and as a model of this target has them."""
    labels = as_labels(by_bag_id(y, bags), bags.ids)
    if not target.has_classes:
        return target.in_own_order(labels, column_names(y) or bags.schema.label_columns)
    if labels.ndim > 1:
        raise InputError(f"{len(bags)} bags need one label each, got labels of shape {labels.shape}")
    return labels if bags.coding is None else bags.coding.in_terms_of(target, labels)


def _as_subgroups(values: Any) -> np.ndarray:
    """As text, which is "" where a bag has none."""
    given = as_array(values)
    names = np.where(is_unknown(given), "", given.astype(str))
    if (count := len(np.unique(names))) > MOST_SUBGROUPS:
        raise InputError(
            f"there are {count:,} subgroups, and figures are given for at most {MOST_SUBGROUPS}; name a column with "
            "fewer values, such as a band of ages in place of the age"
        )
    return names


def _beside(values: Any, bag_ids: Any) -> Any:
    """A column of the same data frame as `bag_ids`, indexed by those; anything else as it is."""
    are_columns = hasattr(values, "iloc") and hasattr(bag_ids, "iloc") and values.index.equals(bag_ids.index)
    return values.set_axis(bag_ids).rename_axis("id") if are_columns else values


def _one_for_each(values: ArrayLike | None, count: int, name: str, unit: str) -> np.ndarray | None:
    if values is None:
        return None
    array = np.atleast_1d(as_array(values))
    if len(array) != count:
        raise InputError(f"{name} has {len(array)} entries, but there are {count} {unit}")
    return array
