"""A `Dataset` from a data frame with one instance in each row. Every tabular format ends here.

Among the features, ids are left out, and text and time stamps become numbers. Nothing is learned from them here.
"""

import logging
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch

from milgpu.core.bags import Bags
from milgpu.core.dataset import Dataset, SourceTable
from milgpu.core.labels import is_unknown
from milgpu.core.schema import OF_HASHED, OF_STAMPS, find_name, level_hashes, simplified
from milgpu.data import dates
from milgpu.data.assembly import (
    FEWEST_TO_JUDGE,
    FOR_UNLABELLED,
    Cells,
    as_annotations,
    assemble,
    flag_columns,
    from_row_labels,
    has_all,
    is_labelled,
    outcome_labels,
    per_bag,
    typed_labels,
    warn_left_out,
)
from milgpu.data.cohorts.bag_table import GROUP, SUBGROUP, WEIGHT, BagTable, Match
from milgpu.data.cohorts.given_splits import PARTS, holds_parts, read_splits
from milgpu.data.cohorts.patients import is_group_name, without_placeholders
from milgpu.data.leaks import warn_of_columns_left_out
from milgpu.data.numbers import AUTO, MISSING, as_text, dtype_for, sample_of_table
from milgpu.data.options import Options
from milgpu.data.tables.columns import Table, Texts, as_feature, as_levels, as_texts, distinct
from milgpu.data.tables.roles import KEY, Layout, as_extracted
from milgpu.data.tables.source import Source
from milgpu.data.tables.stamps import as_hours, as_stamps, stamp_features
from milgpu.runtime.errors import DataWarning, InputError, listed
from milgpu.runtime.limits import MOST_LEVELS, check_fits

log = logging.getLogger(__name__)
BLOCK_CELLS = 2**17  # that are turned from columns into rows at a time
USUAL_LEVELS = 100  # the most that are one-hot coded, unless the column is declared to be categorical
MOST_KEPT = 40  # columns of text, which a report shows
Columns = dict[str, pa.ChunkedArray | Texts]  # numbers or text, by name


@dataclass
class Features:
    """A table's columns of features.

    Attributes
    ----------
    columns : dict of str to numbers or Texts
        A column of `stamps` or of `hashed` is there as its several features.
    stamps, hashed : list of str
        As in `Schema`.
    left_out : dict of str to str
        The reason for each column that is no feature after all.
    orders : dict of str to str or None
        Of day and month, as each column of dates shows it.
    """

    columns: Columns = field(default_factory=dict)
    stamps: list[str] = field(default_factory=list)
    hashed: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    orders: dict[str, str | None] = field(default_factory=dict)

    def add(self, name: str, column: pa.ChunkedArray | Texts) -> None:
        """Add a column, unless its name is taken."""
        if name in self.columns:
            raise InputError(f"column {name!r} has the name of a feature that another column gives; rename it")
        self.columns[name] = column

    def add_stamps(self, name: str, times: np.ndarray, order: str | None) -> None:
        """Add the features of a column of time stamps."""
        for part, values in zip(OF_STAMPS, stamp_features(times), strict=True):
            self.add(f"{name}.{part}", values)
        self.stamps.append(name)
        self.orders[name] = order

    def add_hashed(self, name: str, texts: Texts) -> None:
        """Add the raw features of a text column of many levels. An empty cell is a level of its own."""
        for part, half in zip(OF_HASHED, level_hashes([*texts.values, ""]).T, strict=True):
            self.add(f"{name}.{part}", pa.chunked_array([half[texts.codes]]))
        self.hashed.append(name)


class Rows(Table):
    """The rows that are neither blank nor to be skipped, in the table's order, given the column of each role.

    Attributes
    ----------
    order : ndarray of shape (instances,)
        The frame's rows, bag by bag.
    with_bags : DataFrame
        Also the rows that are skipped. `bags.source_rows` are positions in it.
    bags : Bags
        With a placeholder for their features.
    match : Match
        Of the frame's rows to those bags.
    """

    def __init__(self, source: Source, frame: pd.DataFrame, layout: Layout, options: Options) -> None:
        super().__init__(source, frame)
        self.layout = layout
        self.names = source.columns
        self.is_users_frame = source.index_levels is not None
        self.roles = layout.roles
        self.options = options
        bag_ids = self._bag_ids()
        if not bag_ids.values:
            raise InputError("it has a header but no rows")
        has_bag = bag_ids.codes >= 0
        self.with_bags = frame if has_bag.all() else frame[has_bag]
        skips = options.skip_unlabelled and not options.labels  # a table of labels decides later
        wanted = has_bag & self._in_labelled_bag(bag_ids) if skips else has_bag
        if not wanted.all():
            self.frame = frame[wanted]
            bag_ids = self._bag_ids()
        _warn_of_letter_case(bag_ids.values)
        self.order = np.argsort(bag_ids.codes, kind="stable")
        featureless = np.zeros((len(self.order), 1), np.float32)
        self.bags = Bags(featureless, np.bincount(bag_ids.codes), ids=bag_ids.values, schema=options.schema())
        self.bags.source_rows = self.order if wanted.all() else np.flatnonzero(wanted[has_bag])[self.order]
        self.bags.source_index = frame.index[has_bag] if self.is_users_frame else pd.RangeIndex(has_bag.sum())
        self.match = Match(self.bags.ids, self.order, bag_ids.codes[self.order])

    def typed(self, role: str) -> np.ndarray | None:
        """A role's `typed_labels`, of shape (rows,); None if it has no column, or an empty one."""
        texts = self.labels(self.roles[role], self.options, self.roles.get("bag")) if role in self.roles else None
        if texts is None or not texts.values:
            return None
        unknown = [None] if (texts.codes < 0).any() else []  # the code -1 picks the last entry
        return typed_labels([*texts.values, *unknown])[texts.codes]

    def by_bag(self, role: str) -> np.ndarray | None:
        """The same, bag by bag."""
        labels = self.typed(role)
        return None if labels is None else labels[self.order]

    def values(self) -> Cells:
        """The outcomes and the covariates, in the frame's order."""
        bags = self._bag_ids().codes if self.options.time else None
        return self.cells(self.layout.of_bags, self.options, bags)

    def ids(self, role: str) -> np.ndarray:
        """A role's ids, bag by bag: those of a file as text, and those of a user's frame in their own type."""
        index = self.roles[role]
        return (self.frame[index].to_numpy() if self.is_users_frame else self.texts(index))[self.order]

    def _bag_ids(self) -> Texts:
        if "bag" not in self.roles:
            log.info("no column names the bags, so all the rows are one bag")
            return Texts(["0"] * bool(len(self.frame)), np.zeros(len(self.frame), np.int64))
        ids = self.coded(self.roles["bag"])
        if (ids.codes < 0).any():
            cells = self.frame[ids.codes < 0].astype(object)
            filled = (cells.notna() & cells.map(as_text).ne("")).any(axis=1)
            if filled.any():
                name = self.names[self.roles["bag"]]
                raise InputError(f"row {filled.idxmax()} has no bag id in column {name!r}; fill or delete it")
        return ids

    def _in_labelled_bag(self, bag_ids: Texts) -> np.ndarray:
        """A mask of the rows."""
        cells = self.values()
        if has_all(cells, self.options.outcome_columns()):
            labelled_rows = is_labelled(cells, self.options)
        else:
            labels = self.typed("label" if "label" in self.roles else "instance_label")
            labelled_rows = bag_ids.codes >= 0 if labels is None else ~is_unknown(labels)
        is_wanted = np.isin(range(len(bag_ids.values)), bag_ids.codes[labelled_rows])
        warn_left_out(np.array(bag_ids.values)[~is_wanted].tolist(), "bag", "no label")
        return is_wanted[bag_ids.codes]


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
    source, options = as_extracted(source, options)
    layout = Layout(source, options)
    if "bag" not in layout.roles and not _is_one_new_bag(source, layout, options):
        raise InputError(
            f"no column names the bags; name one of {listed(filter(None, source.columns), 8)} with bag=, "
            "or group a table without bags by milgpu.data.make_bags"
        )
    weight = [layout.roles["weight"]] if "weight" in layout.roles else []
    decimal = options.decimal or source.find_decimal([*layout.features, *layout.coords, *weight])
    numeric = set(layout.features) - layout.categorical - {*layout.splits, *layout.groups}
    frame = source.load(set(range(len(source.columns))) - numeric, decimal, options.dtype)
    return _from_frame(Rows(source, frame, layout, options), layout, decimal, row_labels)


def _is_one_new_bag(source: Source, layout: Layout, options: Options) -> bool:
    """Whether a user's frame has only columns that a model knows, and no index that could name several bags."""
    if source.index_levels is None or options.like is None or layout.ids or set(layout.features) - layout.trusted:
        return False
    index = source.load(set(), ".", options.dtype).index
    counts = [index.get_level_values(level).nunique() for level in range(index.nlevels)]
    return all(count in (1, len(index)) for count in counts)


def _from_frame(rows: Rows, layout: Layout, decimal: str, row_labels: bool) -> Dataset:
    table, used = _bag_table(rows, decimal)
    data = _with_labels(rows, table.of("value"), row_labels)
    if "instance_id" in layout.roles:
        data.instance_ids = rows.ids("instance_id")
    if "bag" in layout.roles and rows.is_users_frame:
        data.given_ids = rows.ids("bag")[rows.bags.starts]
    if rows.source.stated_features is not None and KEY in rows.names:
        data.structures = rows.texts(rows.names.index(KEY))[rows.order[rows.bags.starts]]
    fault = "coords= names the column {!r}, which holds text"
    coords = rows.numbers(layout.coords, decimal, fault)[rows.order] if layout.has_all_coords else None

    features = _feature_columns(rows, decimal, used)
    x, names, levels = _build_features(features.columns, rows.frame.index, rows.order, rows.options)

    taken = {role: rows.names[index] for role, index in layout.roles.items()} | table.names
    ignore = [*(rows.names[index] for index in sorted(layout.ignored)), *features.left_out, *used]
    undeclared = sorted(set(levels) - {rows.names[index] for index in layout.categorical})
    schema = rows.options.schema(
        names,
        levels,
        **taken,
        dtype=x.dtype.name,
        ignore=[name for name in ignore if name not in taken.values()],
        hidden=list(dict.fromkeys([*rows.options.ignore, *rows.options.remembered("hidden", ())])),
        coords=[rows.names[index] for index in layout.coords],
        joined_spellings=rows.options.remembered("joined_spellings", undeclared),
        dates=rows.options.dates or next(filter(None, features.orders.values()), None),
        date_orders={name: features.orders[name] for name in features.stamps if features.orders[name]},
    )
    impute = rows.options.impute or _impute_for(x, names)
    schema = replace(schema, stamps=tuple(features.stamps), hashed=tuple(features.hashed), impute=impute)
    roles = ", ".join(f"{name!r} as the {role.replace('_', ' ')}" for role, name in taken.items() if name)
    log.info("took %s, and %d features (%s)", roles or "no role", len(names), listed(names, 3))
    data.bags = rows.bags.with_features(torch.from_numpy(x), schema).with_coords(coords)
    table.fill(data, rows.options)
    if "annotation" in layout.roles:
        data.annotations = as_annotations(rows.texts(layout.roles["annotation"]), rows.frame.index, data)[rows.order]
    data.source_table = _source_table(rows, features)
    return data


def _source_table(rows: Rows, features: Features) -> SourceTable:
    """The columns that cannot be read off the features, the labels or the ids."""
    layout = rows.layout
    known = {*layout.roles.values(), *layout.coords, *layout.of_instances.values(), *rows.source.absent}
    numeric = {name for name, column in features.columns.items() if not isinstance(column, Texts)}
    kept = [index for index, name in enumerate(rows.names) if name and index not in known and name not in numeric]
    kept = sorted(kept, key=lambda index: index in layout.ignored)[:MOST_KEPT]
    cells = rows.with_bags[kept].set_axis([rows.names[index] for index in kept], axis=1)
    ignored = rows.source.find_all([*rows.options.ignore, *rows.options.remembered("hidden", ())])
    return SourceTable(cells, list(rows.names), [rows.names[index] for index in sorted(ignored)])


def _with_labels(rows: Rows, cells: Cells, row_labels: bool) -> Dataset:
    """The bags with the labels of both levels. `cells` has each bag's outcomes."""
    options = rows.options
    labels = rows.by_bag("label")
    instance_labels = rows.by_bag("instance_label")
    if rows.layout.of_instances:
        by_row = rows.cells(rows.layout.of_instances, options)
        instance_labels = flag_columns(by_row, options.instance_label_columns, options)[rows.order]
    if options.outcome_columns() or options.labels is not None:
        labelled = is_labelled(cells, options) if has_all(cells, options.outcome_columns()) else np.zeros(1, bool)
        if labelled.any() and not labelled.all():
            raise InputError(f"bag {listed(rows.bags.ids[~labelled])} has no label; {FOR_UNLABELLED}")
        labels = outcome_labels(cells, options) if labelled.any() else None
        return Dataset(rows.bags, labels, instance_labels=instance_labels)
    if labels is not None and row_labels and instance_labels is None:
        return from_row_labels(rows.bags, labels)
    if labels is not None:
        fix = f"if these are instance labels, say instance_label={rows.names[rows.roles['label']]}"
        labels = per_bag(labels, rows.bags, "label", fix)
    return assemble(rows.bags, labels, instance_labels)


def _feature_columns(rows: Rows, decimal: str, used: list[str]) -> Features:
    """The columns of features, which are not those `used` otherwise."""
    layout = rows.layout
    ids = [rows.names[index] for index in layout.ids if rows.names[index] not in used and index != layout.subgroup]
    features = Features(left_out=dict.fromkeys(ids, "is named like an id"))
    for index in [index for index in layout.features if rows.names[index] not in used]:
        name = rows.names[index]
        is_declared = index in layout.categorical
        if not is_declared and (stamps := as_stamps(rows.frame[index], name, rows.options)):
            features.add_stamps(name, *stamps)
            continue
        column = rows.coded(index, MISSING) if is_declared else as_hours(rows.frame[index])
        column = as_feature(rows.frame[index], name, decimal) if column is None else column
        is_judged = index not in layout.trusted
        if is_judged and (reason := _why_not_a_feature(column, rows.order, rows.bags.sizes)):
            features.left_out[name] = reason
        elif not isinstance(column, Texts):
            if is_judged:
                _warn_of_serial_dates(column, name)
            features.add(name, column)
        elif _has_many_levels(column, name, rows.options, is_declared):
            features.add_hashed(name, column)
        else:
            features.orders[name] = dates.find_order(column.values) if dates.are_dates(column.values) else None
            features.add(name, as_levels(column, name, rows.options, is_declared))
    warn_of_columns_left_out(features.left_out)
    if features.stamps:
        log.info("time stamps, as hour, weekday and age: %s", listed(features.stamps))
    if features.hashed:
        log.info("text of many levels, as each level's count and effect in training: %s", listed(features.hashed))
    return features


def _has_many_levels(texts: Texts, name: str, options: Options, is_declared: bool) -> bool:
    """In new data, whether the column had many in training."""
    if options.like and find_name(name, options.like.features()):
        return find_name(name, options.like.hashed) is not None
    return len(texts.values) > (MOST_LEVELS if is_declared else USUAL_LEVELS)


def _impute_for(x: np.ndarray, names: list[str]) -> str | None:
    """How each fit fills the gaps in the features, if there are any."""
    has_gaps = torch.from_numpy(x).sum(0).isnan().numpy()
    if not has_gaps.any():
        return None
    log.info("gaps, which each fit fills with its median: %s", listed(np.array(names)[has_gaps].tolist()))
    return "median"


def _warn_of_letter_case(bag_ids: list[str]) -> None:
    if len(set(map(str.casefold, bag_ids))) == len(bag_ids):
        return
    spellings = {bag.casefold(): bag for bag in reversed(bag_ids)}
    other = next(bag for bag in bag_ids if spellings[bag.casefold()] != bag)
    message = f"the bag ids {spellings[other.casefold()]!r} and {other!r} differ only in letter case"
    warnings.warn(f"{message}; they count as two bags, which share a fold", DataWarning, stacklevel=2)


def _bag_table(rows: Rows, decimal: str) -> tuple[BagTable, list[str]]:
    """A table with a row for each bag, and the names of the columns that it has taken from the possible features."""
    table = BagTable(rows.bags.ids)
    of_groups = _add_groups(table, rows)
    used = [*_add_splits(table, rows), *of_groups]
    table.add("value", {name: rows.match.per_bag(texts, "value", name) for name, texts in rows.values().items()})
    if "weight" in rows.roles:
        table.columns[WEIGHT] = rows.match.per_bag(rows.weights(rows.roles["weight"], decimal), "weight")
    if rows.layout.subgroup is not None:
        fix = "name a column that has one value for each bag"
        table.columns[SUBGROUP] = rows.match.per_bag(rows.texts(rows.layout.subgroup), "subgroup", fix=fix)
    if rows.options.like is None and rows.options.group is None:
        table.add("other", _repeated_ids(rows, used))
    return table, [*used, *table.of("other")]


def _add_groups(table: BagTable, rows: Rows) -> list[str]:
    """Give the columns of the groups. One that only may be the patient is not if it varies within bags."""
    columns = {}
    for index in rows.layout.groups:
        name = rows.names[index]
        texts = as_levels(rows.coded(index), name, rows.options, is_declared=True)
        if index != rows.roles.get("bag"):
            texts = texts.renamed(without_placeholders(np.array(texts.values, str)).tolist())
        if rows.options.group or is_group_name(name) or rows.match.is_constant(texts.by_row()):
            fix = f"name another column with group=, or {name!r} under keep="
            columns[name] = rows.match.per_bag(texts.by_row(), "group", fix=fix)
    table.add_groups(columns, rows.options)
    return list(columns) if GROUP in table.columns else []


def _add_splits(table: BagTable, rows: Rows) -> list[str]:
    """Give the columns of the splits. One that varies within bags is such only if it is called so."""
    columns = {rows.names[index]: rows.texts(index) for index in rows.layout.splits}
    constant = {name for name, cells in columns.items() if rows.match.is_constant(cells)}
    called_so = {name for name in columns if "split" in name.casefold()}
    columns = {name: cells for name, cells in columns.items() if rows.options.split or name in constant | called_so}
    splits, used = read_splits(columns, bool(rows.options.split), constant & called_so)
    if not (splits or rows.options.splits or rows.options.like):
        _refuse_unused_splits(rows)
    table.add_splits([rows.match.per_bag(parts, "split", fix="split whole bags") for parts in splits])
    return used


def _refuse_unused_splits(rows: Rows) -> None:
    """A column of another name that holds a split would be trained on, test bags and all."""
    for index in {*rows.layout.groups, *rows.layout.features} - rows.layout.trusted:
        name = rows.names[index]
        is_text = rows.frame[index].dtype.kind not in "biuf"
        _, values = distinct(rows.frame[index], name) if is_text else (None, [])
        if len(values) <= len(PARTS) and holds_parts(map(as_text, values)):
            raise InputError(f"column {name!r} holds a split; name it with split=, or under ignore= or keep=")


def _repeated_ids(rows: Rows, used: list[str]) -> dict[str, np.ndarray]:
    """The columns that are named like ids, are constant in every bag and repeat over bags, with each bag's text."""
    columns = {}
    starts = rows.bags.starts[rows.bags.sizes > 1][:20]  # they rule out the instances' own ids cheaply
    for index in rows.layout.ids:
        name = rows.names[index]
        pairs = rows.frame[index].iloc[rows.order[np.concatenate([starts, starts + 1])]]
        first, second = np.split(without_placeholders(as_texts(pairs, name).by_row()), 2)
        if name in used or ((first != second) & (first != "") & (second != "")).any():
            continue
        cells = without_placeholders(rows.texts(index))
        if rows.match.is_constant(cells):
            columns[name] = rows.match.per_bag(cells, "other")
    return {name: cells for name, cells in columns.items() if len(np.unique(cells)) < len(cells)}


def _why_not_a_feature(column: pa.ChunkedArray | Texts, order: np.ndarray, sizes: np.ndarray) -> str | None:
    """The reason to leave a column out, or None. In `order`, the rows form bags of these `sizes`."""
    n_rows = len(order)
    is_numeric = not isinstance(column, Texts)
    if not isinstance(column, Texts):
        head = column[:FEWEST_TO_JUDGE].to_numpy()
        if np.isnan(head).all() and pc.all(column.is_null(nan_is_null=True)).as_py():
            return "is empty"
        if (head != head.round()).any():  # ids are whole numbers
            return None
    elif len(column.values) > max(n_rows / 2, FEWEST_TO_JUDGE - 1):
        return "has a different text in most rows, like an id,"
    if n_rows < FEWEST_TO_JUDGE:
        return None

    values = (column.codes if isinstance(column, Texts) else column.to_numpy())[order]
    steps_within_bags = np.delete(np.diff(values), sizes.cumsum()[:-1] - 1)
    if is_numeric and (steps_within_bags == 1).all() and len(steps_within_bags) >= FEWEST_TO_JUDGE // 2:
        return "counts the rows, like an id,"
    one_for_each_bag = (steps_within_bags == 0).all() and len(np.unique(values)) == len(sizes) >= FEWEST_TO_JUDGE // 2
    if one_for_each_bag and (not is_numeric or np.ptp(values) == len(sizes) - 1):
        return "names the bags a second time"
    if is_numeric and np.ptp(values) == n_rows - 1 and len(np.unique(values)) == n_rows:
        return "counts the rows, like an id,"
    return None


def _warn_of_serial_dates(numbers: pa.ChunkedArray, name: str) -> None:
    """A spreadsheet's date that has lost its format is a count of days, which only its column's name gives away."""
    if dates.is_date_name(name) and dates.from_serials(list(map(as_text, numbers.drop_null().unique().to_pylist()))):
        message = f"column {name!r} seems to hold a spreadsheet's dates as counts of days, and is read as numbers"
        warnings.warn(f"{message}; categorical= reads it as dates, and keep= as numbers", DataWarning, stacklevel=2)


def _build_features(
    columns: Columns, rows: pd.Index, order: np.ndarray, options: Options
) -> tuple[np.ndarray, list[str], dict[str, tuple[str, ...]]]:
    """Build the feature matrix. The one-hot features of a text column are named `column=level`.

    Parameters
    ----------
    columns : dict of str to numbers or Texts
    rows : Index
        What the user calls the rows.
    order : ndarray of shape (rows,)
        The rows of the columns, as the matrix is to have them.
    options : Options

    Returns
    -------
    x : ndarray of shape (instances, features)
    names : list of str
    levels : dict of str to tuple of str
    """
    names: list[str] = []
    starts = {}  # each column's first feature
    levels = {}
    for name, column in columns.items():
        starts[name] = len(names)
        if isinstance(column, Texts):
            columns[name] = _with_few_unseen(column, name, options)
            levels[name] = _sorted_levels(columns[name], name, options)
        names += [f"{name}={level}" for level in levels[name]] if name in levels else [name]
    if not names:
        raise InputError("it has no feature columns")
    if len(set(names)) < len(names):
        raise InputError("a column has the name of a one-hot feature, `column=level`; rename it")
    numbers = pa.table({name: column for name, column in columns.items() if name not in levels})
    dtype = dtype_for(sample_of_table(numbers)) if options.dtype == AUTO else options.dtype
    check_fits("the features", (len(order), len(names)), np.dtype(dtype).itemsize)

    pa.default_memory_pool().release_unused()  # what parsing has left, before the largest array comes
    x = np.zeros((len(order), len(names)), dtype)
    _copy_numbers(numbers, x, order, [starts[name] for name in numbers.column_names], rows)
    for name, own in levels.items():
        texts = columns[name]
        one_hot = np.array([*np.equal.outer(np.array(texts.values, str), own), [np.nan] * len(own)], x.dtype)
        x[:, starts[name] : starts[name] + len(own)] = one_hot[texts.codes[order]]
    if levels:
        log.info("one-hot coded: %s", listed(f"{name} ({len(own)} levels)" for name, own in levels.items()))
    return x, names, levels


def _with_few_unseen(texts: Texts, name: str, options: Options) -> Texts:
    """New data may have any number of levels that training lacked. They all count alike, so a few stand for them."""
    if options.like is None or len(texts.values) <= MOST_LEVELS:
        return texts
    known = {simplified(level) for level in options.like.levels.get(find_name(name, options.like.levels) or "", ())}
    unseen = [text for text in texts.values if simplified(text) not in known]
    dropped = set(unseen[USUAL_LEVELS:])
    return texts.renamed([unseen[0] if text in dropped else text for text in texts.values])


def _sorted_levels(texts: Texts, name: str, options: Options) -> tuple[str, ...]:
    if not texts.values and options.like:  # wholly missing in new data, but the model needs the column
        return options.like.levels.get(name, ())
    return tuple(sorted(texts.values, key=lambda text: (text.casefold(), text)))


def _copy_numbers(numbers: pa.Table, x: np.ndarray, order: np.ndarray, features: list[int], rows: pd.Index) -> None:
    """Copy a table into the columns `features` of `x`, in blocks, and refuse infinite values."""
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    batches = numbers.to_batches(max(64, BLOCK_CELLS // max(1, len(features))))
    starts = np.cumsum([0, *map(len, batches)])

    def copy_batch(start: int, batch: pa.RecordBatch) -> None:
        with np.errstate(over="ignore"):  # too large a value becomes infinite, and is reported as such
            block = np.asarray(batch.to_tensor(null_to_nan=True, row_major=False), x.dtype)
        bad = np.isinf(block)
        if bad.any():
            row, column = np.argwhere(bad)[0]
            cell = f"row {rows[start + row]}, column {numbers.column_names[column]!r}"
            raise InputError(f"{cell}: the value is infinite, or too large for {x.dtype}")
        own = places[start : start + len(block)]
        x[own if len(features) == x.shape[1] else (own[:, None], features)] = block

    def copy_half(half: np.ndarray) -> None:
        for number in half.tolist():
            copy_batch(starts[number], batches[number])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(copy_half, np.array_split(np.arange(len(batches)), 2)))
