"""A `Dataset` from a data frame with one instance in each row. Every tabular format ends here."""

import logging
import warnings

import numpy as np
import pandas as pd

from milgpu.core.bags import Bags
from milgpu.core.dataset import Dataset
from milgpu.core.labels import is_unknown
from milgpu.data import dates
from milgpu.data.assembly import assemble, from_row_labels, per_bag, warn_left_out
from milgpu.data.cohorts.patients import is_group_name, one_grouping
from milgpu.data.cohorts.splits import PARTS, Splits, holds_parts, read_splits
from milgpu.data.numbers import MISSING, as_text
from milgpu.data.options import Options
from milgpu.data.tables import suspects
from milgpu.data.tables.columns import Texts, as_feature, as_row_labels, as_texts, distinct
from milgpu.data.tables.features import as_levels, build_features, warn_of_serial_dates
from milgpu.data.tables.layout import Layout, find_layout
from milgpu.data.tables.source import Source
from milgpu.data.tables.weights import bag_weights
from milgpu.runtime.errors import DataWarning, InputError, listed

log = logging.getLogger(__name__)


def read_table(source: Source, options: Options, row_labels: bool = False) -> Dataset:
    """Make bags from a table with one instance in each row.

    Parameters
    ----------
    source : Source
    options : Options
        If they name a table of `labels`, the result has no bag labels.
    row_labels : bool, default=False
        Whether the format's label column may hold instance labels.

    Returns
    -------
    Dataset
    """
    layout = find_layout(source, options)
    if "bag" not in layout.roles and not _is_one_new_bag(source, layout, options):
        raise InputError(
            f"no column names the bags; name one of {listed(filter(None, source.columns), 8)} with bag=, "
            "or group a table without bags by milgpu.data.make_bags"
        )
    weight = [layout.roles["weight"]] if "weight" in layout.roles else []
    decimal = options.decimal or source.find_decimal([*layout.features, *layout.coords, *weight])
    numeric = {*layout.features, *layout.coords} - layout.categorical - set(layout.splits)
    frame = source.load(set(range(len(source.columns))) - numeric, decimal, options.dtype)
    return _Reading(source, frame, layout, options, decimal).dataset(row_labels)


def _is_one_new_bag(source: Source, layout: Layout, options: Options) -> bool:
    """Whether a user's frame has only columns that a model knows, and no index that could name several bags."""
    if source.index_levels is None or options.like is None or layout.ids or set(layout.features) - layout.trusted:
        return False
    index = source.load(set(), ".", options.dtype).index
    counts = [index.get_level_values(level).nunique() for level in range(index.nlevels)]
    return all(count in (1, len(index)) for count in counts)


class _Reading:
    """A frame's rows, grouped into bags, without those that are blank or to be skipped."""

    def __init__(self, source: Source, frame: pd.DataFrame, layout: Layout, options: Options, decimal: str) -> None:
        self.names = source.columns
        self.layout = layout
        self.options = options
        self.decimal = decimal
        self.is_users_frame = source.index_levels is not None
        self.frame = frame
        bag_ids = self._bag_ids()
        if not bag_ids.values:
            raise InputError("it has a header but no rows")
        has_bag = bag_ids.codes >= 0
        self.index = frame.index[has_bag] if self.is_users_frame else pd.RangeIndex(has_bag.sum())
        wanted = has_bag & self._in_labelled_bag(bag_ids) if options.skip_unlabelled else has_bag
        if not wanted.all():
            self.frame = frame[wanted]
            bag_ids = self._bag_ids()
        self.order = np.argsort(bag_ids.codes, kind="stable")
        # Each instance's place among the rows that are not blank.
        self.places = self.order if wanted.all() else np.flatnonzero(wanted[has_bag])[self.order]
        featureless = np.zeros((len(self.order), 1), np.float32)
        self.rows = Bags(featureless, np.bincount(bag_ids.codes), ids=bag_ids.values, schema=options.schema())

    def _bag_ids(self) -> Texts:
        if "bag" not in self.layout.roles:
            log.info("no column names the bags, so all the rows are one bag")
            return Texts(["0"] * bool(len(self.frame)), np.zeros(len(self.frame), np.int64))
        name = self.names[self.layout.roles["bag"]]
        ids = as_texts(self.frame[self.layout.roles["bag"]], name)
        if (ids.codes < 0).any():
            cells = self.frame[ids.codes < 0].astype(object)
            filled = (cells.notna() & cells.map(as_text).ne("")).any(axis=1)
            if filled.any():
                raise InputError(f"row {filled.idxmax()} has no bag id in column {name!r}; fill or delete it")
        return ids

    def _in_labelled_bag(self, bag_ids: Texts) -> np.ndarray:
        """A mask of the rows. With a table of `labels`, that table decides later."""
        role = "label" if "label" in self.layout.roles else "instance_label"
        labels = None if self.options.labels else self._labels(role)
        if labels is None:
            return np.ones(len(self.frame), bool)
        is_labelled = np.isin(range(len(bag_ids.values)), bag_ids.codes[~is_unknown(labels)])
        warn_left_out(np.array(bag_ids.values)[~is_labelled].tolist(), "bag", "no label")
        return is_labelled[bag_ids.codes]

    def dataset(self, row_labels: bool) -> Dataset:
        """The bags, with all that the table says of them."""
        layout = self.layout
        _warn_of_letter_case(list(map(str, self.rows.ids.tolist())))
        groups = {self.names[index]: self._groups(index) for index in self._group_columns()}
        grouping = one_grouping(groups, self.options)
        if grouping.groups is not None and "" in grouping.groups:
            raise InputError(f"bag {self.rows.ids[(grouping.groups == '').argmax()]} has no group; fill that column")
        splits = self._splits()
        self._refuse_unused_splits(splits)
        parts = [self._per_bag(own, "part in a split", "split whole bags") for own in splits.parts]
        data = self._with_labels(self.rows, grouping.groups, row_labels)
        data.parts = np.stack(parts, 1) if parts else None
        if "weight" in layout.roles:
            data.weights = bag_weights(self.frame[layout.roles["weight"]].iloc[self.order], self.rows, self.decimal)
        if "instance_id" in layout.roles:
            data.instance_ids = self._as_given(layout.roles["instance_id"], self.order)
        if len(layout.coords) == 2:
            data.coords = np.stack([self._coordinate(index) for index in layout.coords], 1)
        if self.is_users_frame and "bag" in layout.roles:
            data.given_ids = self._as_given(layout.roles["bag"], self.order[self.rows.starts])
        taken = {role: self.names[index] for role, index in layout.roles.items()} | {"group": grouping.column}
        data.bags = self._bags(taken, [*splits.columns, *(groups if grouping.column else ())])
        return data

    def _bags(self, taken: dict[str, str], used: list[str]) -> Bags:
        """With their features. `taken` has the column of each role, and `used` those that turned out no features."""
        layout = self.layout
        columns = {}
        date_order = self.options.dates
        reasons = {self.names[index]: "is named like an id" for index in layout.ids if self.names[index] not in used}
        for index in [index for index in layout.features if self.names[index] not in used]:
            name = self.names[index]
            is_declared = index in layout.categorical
            column = self._texts(index, MISSING) if is_declared else as_feature(self.frame[index], name, self.decimal)
            reason = (
                None if index in layout.trusted else suspects.why_not_a_feature(column, self.order, self.rows.sizes)
            )
            if reason:
                reasons[name] = reason
            elif isinstance(column, Texts):
                date_order = date_order or (dates.are_dates(column.values) and dates.find_order(column.values)) or None
                columns[name] = as_levels(column, name, self.options, is_declared)
            else:
                columns[name] = column
                if index not in layout.trusted:
                    warn_of_serial_dates(column, name)
        suspects.warn_left_out(reasons)
        x, names, levels = build_features(columns, self.frame.index, self.order, self.options)

        left_out = [*(self.names[index] for index in layout.ignored), *reasons, *used]
        ignore = [name for name in left_out if name not in taken.values()]
        coords = [self.names[index] for index in layout.coords]
        schema = self.options.schema(names, levels, **taken, ignore=ignore, coords=coords, dates=date_order)
        roles = ", ".join(f"{name!r} as the {role.replace('_', ' ')}" for role, name in taken.items() if name)
        log.info("took %s, and %d features (%s)", roles or "no role", len(names), listed(names, 3))
        bags = Bags(x, self.rows.sizes, ids=self.rows.ids, schema=schema)
        bags.source_rows = self.places
        bags.source_index = self.index
        return bags

    def _with_labels(self, bags: Bags, groups: np.ndarray | None, row_labels: bool) -> Dataset:
        labels, instance_labels = (self._labels(role) for role in ("label", "instance_label"))
        if instance_labels is not None:
            instance_labels = instance_labels[self.order]
        if self.options.labels is not None:
            return Dataset(bags, instance_labels=instance_labels, groups=groups)
        if labels is None:
            return assemble(bags, None, instance_labels, groups)
        if row_labels and instance_labels is None:
            return from_row_labels(bags, labels[self.order], groups)
        fix = f"if these are instance labels, say instance_label={self.names[self.layout.roles['label']]}"
        return assemble(bags, per_bag(labels[self.order], bags, "label", fix), instance_labels, groups)

    def _texts(self, index: int, missing: tuple[str, ...] = ()) -> Texts:
        return as_texts(self.frame[index], self.names[index], missing)

    def _labels(self, role: str) -> np.ndarray | None:
        index = self.layout.roles.get(role)
        return None if index is None else as_row_labels(self.frame[index], self.names[index], self.options.missing)

    def _group_columns(self) -> list[int]:
        """A column that only may be the patient is not if it varies within bags."""
        return [
            index
            for index in self.layout.groups
            if self.options.group or is_group_name(self.names[index]) or self._is_constant(self._by_row(index))
        ]

    def _by_row(self, index: int) -> np.ndarray:
        return self._texts(index).by_row()[self.order]

    def _is_constant(self, by_row: np.ndarray) -> bool:
        """Within each bag, but for blanks."""
        return bool(((by_row == np.repeat(by_row[self.rows.starts], self.rows.sizes)) | (by_row == "")).all())

    def _groups(self, index: int) -> np.ndarray:
        name = self.names[index]
        by_row = as_levels(self._texts(index), name, self.options, is_declared=True).by_row()
        return self._per_bag(by_row[self.order], "group", f"name another column with group=, or {name!r} under keep=")

    def _splits(self) -> Splits:
        """A column that was not named for it, and that varies within bags, is a split only if it is called so."""
        columns = {}
        meant = []
        for index in self.layout.splits:
            name = self.names[index]
            cells = self._by_row(index)
            is_constant = self._is_constant(cells)
            is_called_so = "split" in name.casefold()
            if is_constant or is_called_so or self.options.split:
                columns[name] = cells
            if is_constant and is_called_so:
                meant.append(name)
        return read_splits(columns, bool(self.options.split), meant)

    def _per_bag(self, by_row: np.ndarray, what: str, mend: str) -> np.ndarray:
        """Each bag's one text, from its rows', or "" if they have none."""
        has_text = np.logical_or.reduceat(by_row != "", self.rows.starts)
        filled = np.where(np.repeat(has_text, self.rows.sizes), by_row, "-")
        return np.where(has_text, per_bag(filled, self.rows, what, mend), "")

    def _refuse_unused_splits(self, splits: Splits) -> None:
        """A column of another name that holds a split would be trained on, test bags and all."""
        if splits.parts or self.options.splits or self.options.like:
            return
        for index in {*self.layout.groups, *self.layout.features} - self.layout.trusted:
            is_text = self.frame[index].dtype.kind not in "biuf"
            values = distinct(self.frame[index], self.names[index])[1] if is_text else []
            if len(values) <= len(PARTS) and holds_parts(map(as_text, values)):
                name = self.names[index]
                raise InputError(f"column {name!r} holds a split; name it with split=, or under ignore= or keep=")

    def _as_given(self, index: int, rows: np.ndarray) -> np.ndarray:
        """Ids: those of a file as text, and those of a data frame in their own type."""
        return self.frame[index].to_numpy()[rows] if self.is_users_frame else self._texts(index).by_row()[rows]

    def _coordinate(self, index: int) -> np.ndarray:
        column = as_feature(self.frame[index], self.names[index], self.decimal)
        if isinstance(column, Texts):
            raise InputError(f"coords= names the column {self.names[index]!r}, which holds text")
        return column.to_numpy()[self.order]


def _warn_of_letter_case(bag_ids: list[str]) -> None:
    if len(set(map(str.casefold, bag_ids))) == len(bag_ids):
        return
    first_spelling: dict[str, str] = {}
    for bag in bag_ids:
        first = first_spelling.setdefault(bag.casefold(), bag)
        if first != bag:
            message = f"the bag ids {first!r} and {bag!r} differ only in letter case; they count as two bags"
            warnings.warn(message, DataWarning, stacklevel=2)
            return
