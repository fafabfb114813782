"""What belongs to whole bags in a table of instances, where it stands on the rows of each bag."""

import numpy as np

from milgpu.data.cohorts.bag_table import GROUP, WEIGHT, BagTable
from milgpu.data.cohorts.patients import is_group_name, one_grouping, without_placeholders
from milgpu.data.cohorts.splits import PARTS, holds_parts, read_splits
from milgpu.data.numbers import as_text
from milgpu.data.tables.cells import read_weights
from milgpu.data.tables.columns import as_texts, distinct
from milgpu.data.tables.features import as_levels
from milgpu.data.tables.rows import Rows
from milgpu.runtime.errors import InputError


def of_bags(rows: Rows, decimal: str) -> tuple[BagTable, list[str]]:
    """A table with a row for each bag, and the names of the columns that it has taken from the possible features."""
    table = BagTable(rows.bags.ids)
    of_groups = _add_groups(table, rows)
    used = [*_add_splits(table, rows), *of_groups]
    table.add("value", {name: rows.match.per_bag(texts, "value", name) for name, texts in rows.values().items()})
    if "weight" in rows.roles:
        weights = read_weights(rows.source, rows.frame, rows.roles["weight"], decimal)
        table.columns[WEIGHT] = rows.match.per_bag(weights, "weight")
    if rows.options.like is None and rows.options.group is None:
        table.add("other", _repeated_ids(rows, used))
    return table, [*used, *table.of("other")]


def _add_groups(table: BagTable, rows: Rows) -> list[str]:
    """Give the columns of the groups. One that only may be the patient is not if it varies within bags."""
    columns = {}
    for index in rows.layout.groups:
        name = rows.names[index]
        texts = as_levels(rows.texts(index), name, rows.options, is_declared=True)
        if index != rows.roles.get("bag"):
            texts = texts.renamed(without_placeholders(np.array(texts.values, str)).tolist())
        if rows.options.group or is_group_name(name) or rows.match.is_constant(texts.by_row()):
            fix = f"name another column with group=, or {name!r} under keep="
            columns[name] = rows.match.per_bag(texts.by_row(), "group", fix=fix)
    table.names["group"], groups = one_grouping(columns, rows.options)
    if groups is None:
        return []
    table.columns[GROUP] = groups
    return list(columns)


def _add_splits(table: BagTable, rows: Rows) -> list[str]:
    """Give the columns of the splits. One that varies within bags is such only if it is called so."""
    columns = {rows.names[index]: rows.texts(index).by_row() for index in rows.layout.splits}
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
        cells = without_placeholders(rows.texts(index).by_row())
        if rows.match.is_constant(cells):
            columns[name] = rows.match.per_bag(cells, "other")
    return {name: cells for name, cells in columns.items() if len(np.unique(cells)) < len(cells)}
