"""Patients and splits that stand in a table of instances, on the rows of each bag."""

import numpy as np

from milgpu.data.assembly import per_bag
from milgpu.data.cohorts.patients import Grouping, completed, is_group_name, one_grouping, without_placeholders
from milgpu.data.cohorts.splits import PARTS, Splits, holds_parts, read_splits
from milgpu.data.numbers import as_text
from milgpu.data.outcomes import Cells
from milgpu.data.tables.columns import as_texts, distinct
from milgpu.data.tables.features import as_levels
from milgpu.data.tables.layout import Layout
from milgpu.data.tables.rows import Rows
from milgpu.runtime.errors import InputError


def find_groups(rows: Rows, layout: Layout) -> tuple[Grouping, list[str]]:
    """The groups, and the columns that hold them. One that only may be the patient is not if it varies within bags."""
    columns = {}
    for index in layout.groups:
        name = rows.names[index]
        texts = as_levels(rows.texts(index), name, rows.options, is_declared=True)
        if index != layout.roles.get("bag"):
            texts = texts.renamed(without_placeholders(np.array(texts.values, str)).tolist())
        cells = texts.by_row()[rows.order]
        if rows.options.group or is_group_name(name) or _is_constant(cells, rows):
            columns[name] = _per_bag(cells, rows, "group", f"name another column with group=, or {name!r} under keep=")
    grouping = one_grouping(columns, rows.options)
    if grouping.groups is None:
        return grouping, []
    return Grouping(grouping.column, completed(grouping, rows.bags.ids, rows.options)), list(columns)


def repeated_ids(rows: Rows, layout: Layout, used: list[str]) -> dict[str, np.ndarray]:
    """The columns that are named like ids, are constant in every bag and repeat over bags, with each bag's text."""
    columns = {}
    starts = rows.bags.starts[rows.bags.sizes > 1][:20]  # they rule out the instances' own ids cheaply
    for index in layout.ids:
        name = rows.names[index]
        pairs = rows.frame[index].iloc[rows.order[np.concatenate([starts, starts + 1])]]
        first, second = np.split(without_placeholders(as_texts(pairs, name).by_row()), 2)
        if name in used or ((first != second) & (first != "") & (second != "")).any():
            continue
        cells = without_placeholders(rows.texts(index).by_row()[rows.order])
        if _is_constant(cells, rows):
            columns[name] = _per_bag(cells, rows, repr(name), "give a bag one value")
    return {name: cells for name, cells in columns.items() if len(np.unique(cells)) < len(cells)}


def find_splits(rows: Rows, layout: Layout) -> Splits:
    """The given splits, with a part for each bag. A column that varies within bags is one only if it is called so."""
    columns = {}
    meant = []
    for index in layout.splits:
        name = rows.names[index]
        cells = rows.texts(index).by_row()[rows.order]
        is_constant = _is_constant(cells, rows)
        is_called_so = "split" in name.casefold()
        if is_constant or is_called_so or rows.options.split:
            columns[name] = cells
        if is_constant and is_called_so:
            meant.append(name)
    parts, used = read_splits(columns, bool(rows.options.split), meant)
    if not (parts or rows.options.splits or rows.options.like):
        _refuse_unused_splits(rows, layout)
    return Splits([_per_bag(own, rows, "part in a split", "split whole bags") for own in parts], used)


def bag_cells(rows: Rows, layout: Layout) -> Cells:
    """The outcomes and the covariates, with a row for each bag."""
    by_row = rows.cells(layout.of_bags)[rows.order].columns
    return Cells({name: _per_bag(texts, rows, repr(name), "give a bag one value") for name, texts in by_row.items()})


def _refuse_unused_splits(rows: Rows, layout: Layout) -> None:
    """A column of another name that holds a split would be trained on, test bags and all."""
    for index in {*layout.groups, *layout.features} - layout.trusted:
        name = rows.names[index]
        is_text = rows.frame[index].dtype.kind not in "biuf"
        _, values = distinct(rows.frame[index], name) if is_text else (None, [])
        if len(values) <= len(PARTS) and holds_parts(map(as_text, values)):
            raise InputError(f"column {name!r} holds a split; name it with split=, or under ignore= or keep=")


def _is_constant(cells: np.ndarray, rows: Rows) -> bool:
    """Within each bag, but for blanks."""
    filled = cells != ""
    same_bag = np.diff(rows.bags.index.numpy()[filled]) == 0
    return bool((cells[filled][1:] == cells[filled][:-1])[same_bag].all())


def _per_bag(cells: np.ndarray, rows: Rows, what: str, mend: str) -> np.ndarray:
    """Each bag's one text, from its rows', or "" if they have none."""
    has_text = np.logical_or.reduceat(cells != "", rows.bags.starts)
    filled = np.where(np.repeat(has_text, rows.bags.sizes), cells, "-")
    return np.where(has_text, per_bag(filled, rows.bags, what, mend), "")
