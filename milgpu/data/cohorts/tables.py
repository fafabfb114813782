"""What a table says about bags: a row for each, or the split tables of CLAM, TransMIL and MIL_BASELINE."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from milgpu.core.bags import Bags
from milgpu.core.labels import are_alike, same_label
from milgpu.core.schema import plain
from milgpu.core.targets import Regression
from milgpu.data.assembly import is_missing_label
from milgpu.data.cohorts.ids import match_ids
from milgpu.data.cohorts.patients import group_columns, one_grouping, without_placeholders
from milgpu.data.cohorts.sheets import FILE_COLUMN, Sheet
from milgpu.data.cohorts.splits import PARTS, as_flags, holds_parts, is_split_name, part_named, read_splits
from milgpu.data.options import Options
from milgpu.data.outcomes import Cells, is_labelled
from milgpu.data.tables.cells import find_columns, read_cells
from milgpu.data.tables.columns import as_texts
from milgpu.data.tables.roles import USUAL, find_roles, free_columns
from milgpu.data.tables.source import Source
from milgpu.data.tables.weights import bag_weights
from milgpu.runtime.errors import InputError, listed

log = logging.getLogger(__name__)
_PART_COLUMN = re.compile(rf"(?P<part>{'|'.join(PARTS)})(?P<content>label|slidepath|slideid|path|id)?")

MOST_SUSPECTS = 100  # unused columns that are searched for patients; beyond them, a table holds measurements


@dataclass
class BagTable:
    """A row for each mention of a bag. Every array has the shape (rows,), and holds text that is "" if blank.

    Attributes
    ----------
    ids : ndarray
    labels, groups : ndarray or None
    splits : list of ndarray
        Each row's part in each split.
    columns : dict of str to str
        The column that was taken for each role.
    unused : dict of str to ndarray
        The other columns.
    weights : Series or None
        The cells as they are.
    decimal : {".", ","}
        Of the weights.
    lists_patients : bool
        Whether its ids are known to be patients'.
    cells : Cells
        The outcomes and the covariates. `labels` then has each row's outcomes as one text.
    """

    ids: np.ndarray
    labels: np.ndarray | None = None
    groups: np.ndarray | None = None
    splits: list[np.ndarray] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)
    unused: dict[str, np.ndarray] = field(default_factory=dict)
    weights: pd.Series | None = None
    decimal: str = "."
    lists_patients: bool = False
    cells: Cells = field(default_factory=Cells)


class Match:
    """A table's rows, sorted to the bags. See `match_ids` for the last three arguments.

    Attributes
    ----------
    rows : list of list of int
        Of each bag.
    absent : list of str
        The table's ids that are no bag's.
    """

    def __init__(
        self, table: BagTable, ids: Sequence[str], names: Sequence[str], patients: Sequence[str], are_files: bool
    ) -> None:
        self.ids = ids
        entries = table.ids.tolist()
        matches = match_ids(entries, names, patients, are_files)
        self.absent = sorted(set(entries) - matches.keys() - {""})
        self.rows: list[list[int]] = [[] for _ in ids]
        for row, entry in enumerate(entries):
            for bag in matches.get(entry, ()):
                self.rows[bag].append(row)

    def per_bag(self, cells: np.ndarray, what: str) -> np.ndarray:
        """Each bag's one value in a column, or "". `what` names such values in an error."""
        texts = cells.tolist()
        are_one = same_label if what == "labels" else are_alike
        values = []
        for bag, rows in zip(self.ids, self.rows, strict=True):
            first, *others = [texts[row] for row in rows if texts[row]] or [""]
            for other in others:
                if not are_one(first, other):
                    raise InputError(f"{bag} has two {what}, {listed([first, other])}; keep one")
            values.append(first)
        return np.array(values)

    def weights(self, table: BagTable, chosen: np.ndarray) -> np.ndarray:
        """The weights of the bags at some indices, which must have rows. The table's other rows are not checked."""
        assert table.weights is not None
        rows = np.concatenate([self.rows[bag] for bag in chosen])
        bags = Bags(rows[:, None], [len(self.rows[bag]) for bag in chosen], ids=np.array(self.ids)[chosen])
        return bag_weights(table.weights.iloc[rows], bags, table.decimal)


def bag_table(sheet: Sheet, options: Options, is_split_table: bool = False, takes_splits: bool = True) -> BagTable:
    """Read a table in any of the layouts of `docs/cohorts.md`.

    Parameters
    ----------
    sheet : Sheet
    options : Options
        They name its columns.
    is_split_table : bool, default=False
        Whether it was given for its splits, so that any column that may hold one does.
    takes_splits : bool, default=True
        Whether to look for splits at all.

    Returns
    -------
    BagTable
    """
    has_bags = any(plain(name) in (*USUAL["bag"][0], *USUAL["bag"][1]) for name in sheet.source.columns)
    table = None if has_bags else _from_part_columns(sheet)
    if table is None:
        table = _from_rows(sheet, options, is_split_table, takes_splits)
    elif options.weight is not None:
        raise InputError("weight= needs a table with a row for each slide, and this has a column for each part")
    elif not takes_splits:
        table.splits = []
    if table.labels is not None:
        marks = [text for text in set(table.labels.tolist()) if is_missing_label(text, options.missing)]
        table.labels = np.where(np.isin(table.labels, marks), "", table.labels)
    return table


def _from_part_columns(sheet: Sheet) -> BagTable | None:
    """Read a table with a column of ids for each part, perhaps beside one of labels; None if it has another layout."""
    ids: dict[str, np.ndarray] = {}
    labels: dict[str, np.ndarray] = {}
    for index, name in enumerate(sheet.source.columns):
        match = _PART_COLUMN.fullmatch(plain(name))
        if match:
            (labels if match["content"] == "label" else ids)[match["part"]] = sheet.texts(index)
    if not any(PARTS[word] == "train" and as_flags(cells) is None for word, cells in ids.items()):
        return None
    n_rows = len(sheet.frame)
    table = BagTable(np.concatenate(list(ids.values())), splits=[np.repeat([PARTS[word] for word in ids], n_rows)])
    if labels:
        table.labels = np.concatenate([labels.get(word, np.full(n_rows, "")) for word in ids])
    return table


def _from_rows(sheet: Sheet, options: Options, is_split_table: bool, takes_splits: bool) -> BagTable:
    source = sheet.source
    if options.format != "slides":  # then `bag` names the data's column, which this table may call otherwise
        options = replace(options, bag=source.if_present(options.bag))
    roles = find_roles(source, options, ("bag", "label", "group", "weight"))
    free = free_columns(source, options, roles)
    if (
        options.bag is None
        and _is_row_number(sheet, roles.get("bag"))
        and any(map(FILE_COLUMN.fullmatch, free.values()))
    ):
        del roles["bag"]
    groups = [roles["group"]] if "group" in roles else group_columns(free, of_bags=True)
    splits = [source.require(name, "split") for name in options.split]
    splits = splits or [index for index in free if is_split_name(source.columns[index])]
    others = [index for index in free if index not in (*groups, *splits)]
    _complete_roles(source, roles, others, groups, is_split_table)
    if options.outcome_columns():
        roles.pop("label", None)

    def texts(indices: list[int]) -> dict[str, np.ndarray]:
        return {source.columns[index]: sheet.texts(index) for index in indices}

    table = BagTable(sheet.texts(roles["bag"]), lists_patients=roles["bag"] in groups and "group" not in roles)
    table.columns = {role: source.columns[index] for role, index in roles.items()}
    if "label" in roles:
        table.labels = sheet.texts(roles["label"])
    _read_cells(table, sheet, roles, options, is_split_table)
    if not is_split_table or len(groups) == 1:
        patients = {
            name: cells if name == table.columns["bag"] else without_placeholders(cells)
            for name, cells in texts(groups).items()
        }
        table.columns["group"], table.groups = one_grouping(patients, options)
    if "weight" in roles:
        table.weights = sheet.frame[roles["weight"]]
        table.decimal = options.decimal or source.find_decimal([roles["weight"]])
    unused = [index for index in others if index not in roles.values() and source.columns[index] not in sheet.disputes]
    table.unused = texts(unused[:MOST_SUSPECTS])
    if takes_splits:
        cells = texts(splits)
        is_named = bool(options.split) or (is_split_table and bool(cells) and all(map(part_named, cells)))
        if not options.split:
            cells |= {name: own for name, own in (table.unused | texts(groups)).items() if holds_parts(set(own))}
        meant = [name for name in cells if re.search("split|fold", plain(name))]
        table.splits = read_splits(cells, is_named, meant).parts
    taken = [f"{name!r} as the {role}" for role, name in table.columns.items() if name]
    log.info("%s: took %s", sheet.name, ", ".join(taken))
    return table


def _read_cells(table: BagTable, sheet: Sheet, roles: dict[str, int], options: Options, is_split_table: bool) -> None:
    """Give a table its outcomes and its covariates."""
    source = sheet.source
    option = "time, event or censored" if options.time else "label"
    columns = find_columns(source, options.outcome_columns(), option, options.needs_outcomes() and not is_split_table)
    columns |= find_columns(source, options.covariates, "covariates", is_needed=not is_split_table)
    for index in columns.values():
        sheet.texts(index)  # which refuses a column that joined tables dispute
    table.cells = read_cells(source, sheet.frame, columns, options)
    if table.cells.has(options.outcome_columns()):
        outcomes = zip(*(table.cells.columns[name].tolist() for name in options.outcome_columns()), strict=True)
        table.labels = np.where(is_labelled(table.cells, options), list(map(" / ".join, outcomes)), "")
    elif options.target == Regression.name and "label" in roles:  # an amount may have a mark for its thousands
        table.labels = read_cells(source, sheet.frame, {"label": roles["label"]}, options).columns["label"]


def _is_row_number(sheet: Sheet, index: int | None) -> bool:
    """Whether a column is called `id` and holds whole numbers, which may only count the rows."""
    if index is None or plain(sheet.source.columns[index]) != "id":
        return False
    return all(map(str.isdecimal, as_texts(sheet.frame[index], "id").values))


def _complete_roles(
    source: Source, roles: dict[str, int], others: list[int], groups: list[int], is_split_table: bool
) -> None:
    """Find the bags where they have no usual name, and the label in a table of two columns."""
    named = [index for index in others if source.columns[index]]
    if "bag" not in roles:
        files = [index for index in named if FILE_COLUMN.fullmatch(plain(source.columns[index]))]
        is_all_that_is_left = len(named) == 1 and ("label" in roles or is_split_table) and not groups
        unnamed_first = [0] if 0 in others and not source.columns[0] else []  # as pandas writes an index
        guesses = files[:1] or (named if is_all_that_is_left else []) or groups[-1:] or unnamed_first
        if not guesses:
            raise InputError(
                f"no column names the bags; name one of {listed(filter(None, source.columns), 8)} with bag="
            )
        roles["bag"] = guesses[0]
    left = [index for index in named if index != roles["bag"]]
    if "label" not in roles and len(left) == 1 and set(groups) <= {roles["bag"]} and not is_split_table:
        roles["label"] = left[0]
