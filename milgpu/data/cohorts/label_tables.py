"""Tables with a row for each bag or patient: opening them, joining several, and finding what their columns say.

The split tables of CLAM, TransMIL and MIL_BASELINE, which have a column for each part, are read too.
"""

import logging
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from milgpu.core.labels import same_label
from milgpu.core.schema import plain
from milgpu.data.assembly import has_all, is_labelled
from milgpu.data.cohorts.bag_table import LABEL, SUBGROUP, WEIGHT, BagTable
from milgpu.data.cohorts.given_splits import PARTS, as_flags, holds_parts, is_split_name, part_named, read_splits
from milgpu.data.cohorts.ids import slide_id
from milgpu.data.cohorts.patients import group_columns, without_placeholders
from milgpu.data.formats import delimited, parquet, xlsx
from milgpu.data.opening import errors_named, table_format
from milgpu.data.options import Options
from milgpu.data.tables.columns import Table, as_texts
from milgpu.data.tables.roles import USUAL, find_cells, find_roles, find_subgroup, free_columns
from milgpu.data.tables.source import Source, frame_source, users_source
from milgpu.runtime.errors import InputError, listed
from milgpu.runtime.files import existing_file

log = logging.getLogger(__name__)
FILE_COLUMN = re.compile(r"(slide|wsi|image|feature)?(file|filename|fileid|path|filepath)|wsi(id|name)?|slides")
_PART_COLUMN = re.compile(rf"(?P<part>{'|'.join(PARTS)})(?P<content>label|slidepath|slideid|path|id)?")
Matches = Callable[[Iterable[str]], dict[str, list[int]]]  # from a table's ids to the bags of those that have any
MOST_SUSPECTS = 100  # unused columns that are searched for patients; beyond them, a table holds measurements


def open_table(table: Any, dialect: Options) -> Table:
    """Read a CSV, xlsx or Parquet file with those options of `DIALECT` that apply to it, or take a data frame."""
    name = "the data frame"
    if isinstance(table, str | os.PathLike):
        table = existing_file(table)
        name = table.name
    elif isinstance(table, pd.Series):
        table = pd.DataFrame({"bag": table.index, "label": table.to_numpy()})
    with errors_named(name):
        source = format_of(table).source(table, dialect) if isinstance(table, Path) else users_source(table)
        return Table(source, source.load(set(range(len(source.columns))), ".", "float64"), name)


def format_of(path: Path) -> ModuleType:
    """The module that opens a file as a table."""
    module = {"csv": delimited, "xlsx": xlsx, "parquet": parquet}.get(table_format(existing_file(path)) or "csv")
    if module is None:
        raise InputError("a table of labels or splits must be a CSV, xlsx or Parquet file")
    return module


def joined(left: Table, right: Table, options: Options) -> Table:
    """One table from two. Those with the same columns are stacked; others are joined on the slide or patient."""
    name = f"{left.name} and {right.name}"
    names = list(left.source.columns)
    places = [left.source.find(column) if column else None for column in right.source.columns]  # among the left's
    if None not in places and len(places) == len(names):
        frame = pd.concat([left.frame.astype(object), right.frame.astype(object).set_axis(places, axis=1)])
        return Table(frame_source(frame, names), frame, name, left.disputes)

    with errors_named(name):
        left_key, right_key = _keys(left, right, options)
    places[right_key] = left_key
    ours = left.frame.astype(object).assign(key=_as_keys(left, left_key)).query("key != ''")
    theirs = right.frame.astype(object).add_prefix("right ").assign(key=_as_keys(right, right_key)).query("key != ''")
    both = ours.merge(theirs, "outer", on="key")
    disputes = dict(left.disputes)
    for index, place in enumerate(places):
        cells = both[f"right {index}"]
        if place is None:
            both[len(names)] = cells
            names.append(right.source.columns[index])
            continue
        first, second = (as_texts(own, names[place]).by_row() for own in (both[place], cells))
        for key, one, other in zip(both["key"], first, second, strict=True):
            if one and other and index != right_key and not same_label(one, other):
                disputes[names[place]] = key
        both[place] = both[place].where(first != "", cells)
    frame = both[list(range(len(names)))]
    return Table(frame_source(frame, names), frame, name, disputes)


def _as_keys(sheet: Table, index: int) -> list[str]:
    """A column's ids without extensions and letter case, unless that would make two of them one."""
    texts = sheet.texts(index).tolist()
    keys = [slide_id(text).casefold() for text in texts]
    return keys if len(set(keys)) == len(set(texts)) else texts


def _keys(left: Table, right: Table, options: Options) -> tuple[int, int]:
    """The columns to join on: the slides' if both tables have one, else the patients', else the one they share."""
    for ours, theirs in zip(_id_columns(left.source, options), _id_columns(right.source, options), strict=True):
        pairs = [(one, other) for one in ours for other in theirs if {*_as_keys(left, one)} & {*_as_keys(right, other)}]
        if pairs:
            return pairs[0]
    shared = [name for name in left.source.columns if name and right.source.find(name) is not None]
    if len(shared) != 1:
        raise InputError(
            f"they need one column of slides or patients to be joined on; they share {listed(shared) or 'none'}"
        )
    return left.source.require(shared[0], "labels"), right.source.require(shared[0], "labels")


def _id_columns(source: Source, options: Options) -> tuple[list[int], list[int]]:
    """The columns that could hold the slides, and the patients."""
    bag = source.if_present(options.bag)
    roles = find_roles(source, Options(bag=bag), ("bag",))
    patients = group_columns(free_columns(source, Options(), roles), of_bags=True)[::-1]  # `group` is the least likely
    slides = [index for index in roles.values() if bag or plain(source.columns[index]) != "id"]  # it may count rows
    slides += [index for index, name in enumerate(source.columns) if FILE_COLUMN.fullmatch(plain(name))]
    return slides, [*source.find_all(filter(None, [options.group])), *patients]


def bag_table(
    sheet: Table, options: Options, matches: Matches, is_split_table: bool = False, takes_splits: bool = True
) -> BagTable:
    """Read a table in any of the layouts of `docs/cohorts.md`.

    Parameters
    ----------
    sheet : Table
    options : Options
        They name its columns.
    matches : callable
        It shows which column holds the bags, where the names do not.
    is_split_table : bool, default=False
        Whether it was given for its splits, so that any column that may hold one does.
    takes_splits : bool, default=True
        Whether to look for splits at all.

    Returns
    -------
    BagTable
        With a row for each mention of a bag.
    """
    has_bags = any(plain(name) in (*USUAL["bag"][0], *USUAL["bag"][1]) for name in sheet.source.columns)
    table = None if has_bags else _from_part_columns(sheet, options, takes_splits)
    return _from_rows(sheet, options, matches, is_split_table, takes_splits) if table is None else table


def _from_part_columns(sheet: Table, options: Options, takes_splits: bool) -> BagTable | None:
    """Read a table with a column of ids for each part, perhaps beside one of labels; None if it has another layout."""
    ids: dict[str, np.ndarray] = {}
    labels: dict[str, np.ndarray] = {}
    for index, name in enumerate(sheet.source.columns):
        match = _PART_COLUMN.fullmatch(plain(name))
        if match and match["content"] == "label":
            labels[match["part"]] = sheet.labels(index, Options(missing=options.missing)).by_row()
        elif match:
            ids[match["part"]] = sheet.texts(index)
    if not any(PARTS[word] == "train" and as_flags(cells) is None for word, cells in ids.items()):
        return None
    if options.weight is not None:
        raise InputError("weight= needs a table with a row for each slide, and this has a column for each part")
    table = BagTable(np.concatenate(list(ids.values())))
    if takes_splits:
        table.add_splits([np.repeat([PARTS[word] for word in ids], len(sheet.frame))])
    if labels:
        table.columns[LABEL] = np.concatenate([labels.get(word, np.full(len(sheet.frame), "")) for word in ids])
    return table


def _from_rows(sheet: Table, options: Options, matches: Matches, is_split_table: bool, takes_splits: bool) -> BagTable:
    source = sheet.source
    if options.format != "slides":  # then `bag` names the data's column, which this table may call otherwise
        options = replace(options, bag=source.if_present(options.bag))
    roles = find_roles(source, options, ("bag", "label", "group", "weight"))
    free = free_columns(source, options, roles)
    groups = [roles["group"]] if "group" in roles else group_columns(free, of_bags=True)
    splits = [source.require(name, "split") for name in options.split]
    splits = splits or [index for index in free if is_split_name(source.columns[index])]
    others = [index for index in free if index not in (*groups, *splits)]
    is_all_that_is_left = "label" in roles or is_split_table
    guess = _guess_bags(sheet, roles.get("bag"), options, others, groups, is_all_that_is_left)
    roles["bag"] = _matching_bags(sheet, guess, options, others, groups, matches)
    subgroup = find_subgroup(source, options)
    left = [index for index in others if source.columns[index] and index not in (roles["bag"], subgroup)]
    if len(left) == 1 and set(groups) <= {roles["bag"]} and not is_split_table and not options.outcome_columns():
        roles.setdefault("label", left[0])

    def texts(indices: list[int]) -> dict[str, np.ndarray]:
        return {source.columns[index]: sheet.texts(index) for index in indices}

    names = {role: source.columns[index] for role, index in roles.items()}
    table = BagTable(sheet.texts(roles["bag"]), {}, names, roles["bag"] in groups and "group" not in roles)
    outcomes = sheet.cells(find_cells(source, options, is_needed=not is_split_table), options, table.ids)
    table.add("value", outcomes)
    if has_all(outcomes, options.outcome_columns()):  # a row's label is then all their texts
        by_row = zip(*(outcomes[name].tolist() for name in options.outcome_columns()), strict=True)
        table.columns[LABEL] = np.where(is_labelled(outcomes, options), list(map(" / ".join, by_row)), "")
    elif "label" in roles:
        table.columns[LABEL] = sheet.labels(roles["label"], options).by_row()
    if not is_split_table or len(groups) == 1:
        of_patients = texts(groups).items()
        patients = {name: own if name == names["bag"] else without_placeholders(own) for name, own in of_patients}
        table.add_groups(patients, options)
    if "weight" in roles:
        table.columns[WEIGHT] = sheet.weights(roles["weight"], options.decimal)
    if subgroup is not None:
        table.columns[SUBGROUP] = sheet.texts(subgroup)
    unused = [index for index in others if index not in roles.values() and source.columns[index] not in sheet.disputes]
    table.add("other", texts(unused[:MOST_SUSPECTS]))
    if takes_splits:
        cells = texts(splits)
        is_named = bool(options.split) or (is_split_table and bool(cells) and all(map(part_named, cells)))
        if not options.split:
            cells |= {name: own for name, own in (table.of("other") | texts(groups)).items() if holds_parts(set(own))}
        meant = [name for name in cells if re.search("split|fold", plain(name))]
        table.add_splits(read_splits(cells, is_named, meant)[0])
    log.info("%s: took %s", sheet.name, ", ".join(f"{name!r} as the {role}" for role, name in names.items() if name))
    return table


def _guess_bags(
    sheet: Table, usual: int | None, options: Options, others: list[int], groups: list[int], may_be_last: bool
) -> int | None:
    """The column of the bags, by the names: the `usual` one, or else the files, the last one left, or the patients."""
    names = sheet.source.columns
    named = [index for index in others if names[index]]
    files = [index for index in named if FILE_COLUMN.fullmatch(plain(names[index]))]
    is_guessed_id = usual is not None and options.bag is None and plain(names[usual]) == "id"
    if usual is not None and not (is_guessed_id and files and _are_numbers(sheet.texts(usual))):  # it may count rows
        return usual
    last = named if may_be_last and len(named) == 1 and not groups else []
    unnamed_first = [0] if 0 in others and not names[0] else []  # as pandas writes an index
    return next(iter(files or last or groups[-1:] or unnamed_first), None)


def _matching_bags(
    sheet: Table, guess: int | None, options: Options, others: list[int], groups: list[int], matches: Matches
) -> int:
    """The `guess`, unless none of its ids is a bag's and another column has them. A doubt is for the user to settle."""
    names = sheet.source.columns
    if guess is not None:
        ids = sheet.texts(guess)
        may_count_rows = not names[guess] and _are_numbers(ids)
        if not may_count_rows and (matches(ids[:1].tolist()) or matches(ids.tolist())):
            return guess
    rest = [index for index in (*others, *groups) if index != guess and names[index] not in ("", *sheet.disputes)]
    columns = {index: sheet.texts(index) for index in rest}
    found = matches(text for cells in columns.values() for text in cells.tolist())
    fitting: dict[str, int] = {}  # columns that give the same bags count once
    for index, cells in columns.items():
        fits = found.keys() & set(cells.tolist())
        # Any column of whole numbers fits some numbered bags, so those must be distinct and nearly all fit.
        if not all(map(str.isdecimal, fits)) or len(fits) >= 0.9 * len(cells) > 0:
            fitting.setdefault(repr([found.get(text) for text in cells.tolist()]), index)
    option = "bag=COLUMN" if options.format == "slides" else "label_options={bag:COLUMN}"
    if not fitting:
        if guess is None:
            raise InputError(f"no column names the bags; name one of {listed(filter(None, names), 8)} with {option}")
        return guess
    first, *more = fitting.values()
    is_named = options.bag is not None and options.format == "slides"
    are_other_slides = first in groups and guess not in groups  # of the same patients, perhaps with other labels
    if more or (guess is not None and (is_named or are_other_slides or _are_numbers(columns[first]))):
        raise InputError(
            f"column {listed(names[index] for index in fitting.values())} may hold the bags' ids; name one with "
            f"{option.replace('COLUMN', names[first])}, or turn it down with ignore="
        )
    log.info("%s: column %r has the bags' ids", sheet.name, names[first])
    return first


def _are_numbers(cells: np.ndarray) -> bool:
    return all(text.isdecimal() for text in cells.tolist() if text)
