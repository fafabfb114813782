"""Tables with a row for each bag or patient: opening them, and joining several into one."""

import importlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from milgpu.core.labels import same_label
from milgpu.core.schema import plain
from milgpu.data.cohorts.ids import slide_id
from milgpu.data.cohorts.patients import group_columns
from milgpu.data.files import errors_named, table_format
from milgpu.data.formats import FORMATS
from milgpu.data.options import DIALECT, Options
from milgpu.data.tables.columns import as_texts
from milgpu.data.tables.frames import frame_source, users_source
from milgpu.data.tables.roles import find_roles, free_columns
from milgpu.data.tables.source import Source
from milgpu.runtime.errors import InputError, listed
from milgpu.runtime.files import existing_file

FILE_COLUMN = re.compile(r"(slide|wsi|image|feature)?(file|filename|fileid|path|filepath)|wsi(id|name)?|slides")


@dataclass(frozen=True)
class Sheet:
    """A small table, whole.

    Attributes
    ----------
    name : str
        For messages.
    source : Source
    frame : DataFrame
        The source's cells, as typed or stored.
    disputes : dict of str to str
        The columns on which joined tables disagree, each with a row's key.
    """

    name: str
    source: Source
    frame: pd.DataFrame
    disputes: dict[str, str]

    def texts(self, index: int) -> np.ndarray:
        """A column's cells as text, of shape (rows,)."""
        name = self.source.columns[index]
        if name in self.disputes:
            raise InputError(f"the tables disagree on the {name!r} of {self.disputes[name]}; keep it in one")
        return as_texts(self.frame[index], name).by_row()


def options_of(table: Any) -> tuple[str, ...]:
    """Those of `DIALECT` that apply to a path or a data frame."""
    return _module(Path(table)).OPTIONS if isinstance(table, str | os.PathLike) else ("decimal",)


def open_sheet(table: Any, dialect: Options) -> Sheet:
    """Read a CSV, xlsx or Parquet file with those options of `DIALECT` that apply to it, or take a data frame."""
    name = Path(table).name if isinstance(table, str | os.PathLike) else "the data frame"
    if isinstance(table, str | os.PathLike):
        table = existing_file(table)
    elif isinstance(table, pd.Series):
        table = pd.DataFrame({"bag": table.index, "label": table.to_numpy()})
    with errors_named(name):
        own = Options(**{option: getattr(dialect, option) for option in DIALECT})
        source = _module(table).source(table, own) if isinstance(table, Path) else users_source(table)
        return Sheet(name, source, source.load(set(range(len(source.columns))), ".", "float64"), {})


def _module(path: Path) -> Any:
    module = importlib.import_module(f"milgpu.data.formats.{FORMATS[table_format(existing_file(path)) or 'csv']}")
    if not hasattr(module, "source"):
        raise InputError("a table of labels or splits must be a CSV, xlsx or Parquet file")
    return module


def joined(sheets: Sequence[Sheet], options: Options) -> Sheet:
    """One table from several. Those with the same columns are stacked; others are joined on the slide or patient."""
    return reduce(lambda left, right: _join(left, right, options), sheets)


def _join(left: Sheet, right: Sheet, options: Options) -> Sheet:
    name = f"{left.name} and {right.name}"
    names = list(left.source.columns)
    places = [left.source.find(column) if column else None for column in right.source.columns]  # among the left's
    if None not in places and len(places) == len(names):
        frame = pd.concat([left.frame.astype(object), right.frame.astype(object).set_axis(places, axis=1)])
        return Sheet(name, frame_source(frame, names), frame, left.disputes)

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
    return Sheet(name, frame_source(frame, names), frame, disputes)


def _as_keys(sheet: Sheet, index: int) -> list[str]:
    """A column's ids without extensions and letter case, unless that would make two of them one."""
    texts = sheet.texts(index).tolist()
    keys = [slide_id(text).casefold() for text in texts]
    return keys if len(set(keys)) == len(set(texts)) else texts


def _keys(left: Sheet, right: Sheet, options: Options) -> tuple[int, int]:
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
