"""A `Dataset` from a data frame with one instance in each row. Every tabular format ends here."""

import logging

import numpy as np
import pyarrow as pa
import torch

from milgpu.core.dataset import Dataset
from milgpu.data.assembly import FOR_UNLABELLED, assemble, from_row_labels, per_bag
from milgpu.data.cohorts.in_rows import of_bags
from milgpu.data.dates import are_dates, find_order
from milgpu.data.leaks import warn_of_columns_left_out
from milgpu.data.numbers import MISSING
from milgpu.data.options import Options
from milgpu.data.outcomes import Cells, flag_columns, has_all, is_labelled, outcome_labels
from milgpu.data.tables.cells import read_cells
from milgpu.data.tables.columns import Texts, as_feature
from milgpu.data.tables.conformers import KEY, as_extracted
from milgpu.data.tables.features import as_levels, build_features, warn_of_serial_dates, why_not_a_feature
from milgpu.data.tables.layout import Layout
from milgpu.data.tables.rows import Rows
from milgpu.data.tables.source import Source
from milgpu.runtime.errors import InputError, listed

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
    table, used = of_bags(rows, decimal)
    data = _with_outcomes(rows, table.of("value")) if rows.options.outcome_columns() else _with_labels(rows, row_labels)
    if "instance_id" in layout.roles:
        data.instance_ids = rows.ids("instance_id")
    if "bag" in layout.roles and rows.is_users_frame:
        data.given_ids = rows.ids("bag")[rows.bags.starts]
    if rows.source.stated_features is not None and KEY in rows.names:
        data.structures = rows.texts(rows.names.index(KEY)).by_row()[rows.order[rows.bags.starts]]
    axes = [_coordinate(rows, index, decimal) for index in layout.coords] if len(layout.coords) == 2 else None

    columns, left_out = _feature_columns(rows, layout, decimal, used)
    orders = [find_order(own.values) for own in columns.values() if isinstance(own, Texts) and are_dates(own.values)]
    for index in layout.features:
        name = rows.names[index]
        if isinstance(texts := columns.get(name), Texts):
            columns[name] = as_levels(texts, name, rows.options, is_declared=index in layout.categorical)
    x, names, levels = build_features(columns, rows.frame.index, rows.order, rows.options)

    taken = {role: rows.names[index] for role, index in layout.roles.items()} | table.names
    ignore = [*(rows.names[index] for index in sorted(layout.ignored)), *left_out, *used]
    undeclared = sorted(set(levels) - {rows.names[index] for index in layout.categorical})
    schema = rows.options.schema(
        names,
        levels,
        **taken,
        dtype=x.dtype.name,
        ignore=[name for name in ignore if name not in taken.values()],
        coords=[rows.names[index] for index in layout.coords],
        joined_spellings=rows.options.remembered("joined_spellings", undeclared),
        dates=rows.options.dates or next(filter(None, orders), None),
    )
    roles = ", ".join(f"{name!r} as the {role.replace('_', ' ')}" for role, name in taken.items() if name)
    log.info("took %s, and %d features (%s)", roles or "no role", len(names), listed(names, 3))
    data.bags = rows.bags.with_features(torch.from_numpy(x), schema).with_coords(axes and np.stack(axes, 1))
    table.fill(data, rows.options)
    return data


def _with_outcomes(rows: Rows, cells: Cells) -> Dataset:
    options = rows.options
    instance_labels = rows.labels("instance_label")
    if rows.layout.of_instances:
        by_row = read_cells(rows.source, rows.frame, rows.layout.of_instances, options)
        instance_labels = flag_columns(by_row, options.instance_label_columns, options)[rows.order]
    labelled = is_labelled(cells, options) if has_all(cells, options.outcome_columns()) else np.zeros(1, bool)
    if labelled.any() and not labelled.all():
        raise InputError(f"bag {listed(rows.bags.ids[~labelled])} has no label; {FOR_UNLABELLED}")
    labels = outcome_labels(cells, options) if labelled.any() else None
    return Dataset(rows.bags, labels, instance_labels=instance_labels)


def _with_labels(rows: Rows, row_labels: bool) -> Dataset:
    labels = rows.labels("label")
    instance_labels = rows.labels("instance_label")
    if rows.options.labels is not None:
        return Dataset(rows.bags, instance_labels=instance_labels)
    if labels is not None and row_labels and instance_labels is None:
        return from_row_labels(rows.bags, labels)
    if labels is not None:
        fix = f"if these are instance labels, say instance_label={rows.names[rows.roles['label']]}"
        labels = per_bag(labels, rows.bags, "label", fix)
    return assemble(rows.bags, labels, instance_labels)


def _coordinate(rows: Rows, index: int, decimal: str) -> np.ndarray:
    column = as_feature(rows.frame[index], rows.names[index], decimal)
    if isinstance(column, Texts):
        raise InputError(f"coords= names the column {rows.names[index]!r}, which holds text")
    return column.to_numpy()[rows.order]


def _feature_columns(
    rows: Rows, layout: Layout, decimal: str, used: list[str]
) -> tuple[dict[str, pa.ChunkedArray | Texts], list[str]]:
    """The columns of features, which are not those `used` otherwise, and the names of those that are left out."""
    columns = {}
    reasons = {rows.names[index]: "is named like an id" for index in layout.ids if rows.names[index] not in used}
    for index in layout.features:
        name = rows.names[index]
        if name in used:
            continue
        is_declared = index in layout.categorical
        column = rows.texts(index, MISSING) if is_declared else as_feature(rows.frame[index], name, decimal)
        is_judged = index not in layout.trusted
        if is_judged and (reason := why_not_a_feature(column, rows.order, rows.bags.sizes)):
            reasons[name] = reason
            continue
        if is_judged and not isinstance(column, Texts):
            warn_of_serial_dates(column, name)
        columns[name] = column
    warn_of_columns_left_out(reasons)
    return columns, list(reasons)
