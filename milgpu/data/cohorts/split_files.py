"""The option `splits`: split tables, folders of them, and files that each hold one part."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from milgpu.data.cohorts.bag_table import BagTable
from milgpu.data.cohorts.sheets import open_sheet
from milgpu.data.cohorts.splits import PARTS
from milgpu.data.cohorts.tables import Matches, bag_table
from milgpu.data.files import content_name, errors_named, table_format
from milgpu.data.numbers import tidy
from milgpu.data.options import Options
from milgpu.data.text import find_encoding, open_text
from milgpu.runtime.errors import InputError, listed
from milgpu.runtime.files import existing_file

_PART_WORD = re.compile(rf"(?<![a-z])({'|'.join(PARTS)})(?![a-z])", re.IGNORECASE)
_CLAM_NAMES = (r"splits_\d+\.csv", r"splits_\d+_bool\.csv")
_ANY_TABLE = r"[^.~].*\.(tsv|txt|xlsx|parquet)"
_HEADER = re.compile(r"(slide|bag|case|patient|file|image|wsi)?[ _]?(id|name|s)?", re.IGNORECASE)


def split_tables(options: Options, dialect: Options, matches: Matches) -> list[tuple[str, BagTable]]:
    """The tables that `options.splits` names, each with its name. The files of one split's parts are one table."""
    given = [table for entry in options.splits for table in _expanded(entry)]
    parts = list(map(_part_in_name, given))
    are_parts = len(set(parts) - {""}) > 1  # else the word in a name says nothing
    tables = []
    by_split: dict[str, dict[str, BagTable]] = {}  # by a file's path without its part, and by that part
    for file, part in zip(given, parts, strict=True):
        own_dialect = dialect if _is_label_table(file, options) else Options()
        name, table = _read(file, options, own_dialect, matches, part if are_parts else "")
        if part and are_parts:
            table.add_splits([np.full(len(table.ids), part)])
            by_split.setdefault(str(file.with_name(_PART_WORD.sub("*", content_name(file).stem))), {})[part] = table
        else:
            tables.append((name, table))
    # Files without a training file of their own, such as one `test.csv`, belong to every split that lacks that part.
    shared = {part: table for own in by_split.values() if "train" not in own for part, table in own.items()}
    whole = {pattern: shared | own for pattern, own in by_split.items() if "train" in own}
    used = {id(table) for own in whole.values() for table in own.values()}
    for pattern, own in by_split.items():
        if not used.issuperset(map(id, own.values())):
            raise InputError(
                f"no file of training bags goes with {Path(pattern).name}; name the files of a split alike"
            )
    return tables + [(Path(pattern).name, _stacked(list(own.values()))) for pattern, own in whole.items()]


def _part_in_name(given: Any) -> str:
    words = _PART_WORD.findall(given.name) if isinstance(given, Path) else []
    return PARTS[words[0].lower()] if len(words) == 1 else ""


def _expanded(entry: Any) -> Sequence[Any]:
    """Of a folder: CLAM's `splits_K.csv` in order of K, or else all its tables, or else those of its subfolders."""
    if not isinstance(entry, str | os.PathLike):
        return [entry]
    path = Path(entry).expanduser()
    if not path.is_dir():
        return [existing_file(path)]
    for depth in ("*", "*/*"):
        names = {file: content_name(file).name for file in path.glob(depth)}
        for pattern in (*_CLAM_NAMES, r"[^.].*\.csv", _ANY_TABLE):
            files = {file for file, name in names.items() if re.fullmatch(pattern, name)}
            if any(map(_part_in_name, files)):  # the other parts may be tables of another kind
                files |= {file for file in names if re.fullmatch(_ANY_TABLE, names[file]) and _part_in_name(file)}
            files -= {file for file in files if file.name != names[file] and content_name(file) in files}  # a copy
            if files:
                return sorted(files, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(9), str(file)))
    raise InputError(f"{path} has no split table")


def _is_label_table(given: Any, options: Options) -> bool:
    paths = [Path(table).expanduser() for table in options.labels or () if isinstance(table, str | os.PathLike)]
    return isinstance(given, Path) and given in paths


def _read(given: Any, options: Options, dialect: Options, matches: Matches, part: str) -> tuple[str, BagTable]:
    """A table of the one `part` that its file's name gives is not searched for splits."""
    ids = _one_to_a_line(given) if part else None
    if ids is not None:
        return given.name, BagTable(np.array(ids))
    sheet = open_sheet(given, dialect)
    own = Options(  # of the columns that the options name, a split table need have none
        bag=sheet.source.if_present(options.bag),
        label=sheet.source.if_present(options.label),
        split=list(filter(sheet.source.if_present, options.split)),
        missing=options.missing,
        format=options.format,
        bounds=options.bounds,
        **({} if options.labels else options.of_target()),
    )
    with errors_named(sheet.name):
        table = bag_table(sheet, own, matches, is_split_table=not part, takes_splits=not part)
        if not table.of("split") and not part:
            columns = listed(filter(None, sheet.source.columns), 10)
            raise InputError(f"none of its columns {columns} gives parts; it needs train and test columns, or split=")
    return sheet.name, table


def _one_to_a_line(path: Path) -> list[str] | None:
    """The ids of a file that is a bare list of them, perhaps under a header; else None."""
    if table_format(path) not in (None, "csv"):
        return None
    with errors_named(path.name), open_text(path, find_encoding(path)) as file:
        lines = [line for line in (tidy(line).strip('"') for line in file) if line and not line.startswith("# ")]
    if any(re.search("[,;\t|]", line) for line in lines):
        return None
    return lines[1:] if lines and _HEADER.fullmatch(lines[0]) else lines


def _stacked(parts: list[BagTable]) -> BagTable:
    shared = [key for key in parts[0].columns if all(key in part.columns for part in parts)]
    columns = {key: np.concatenate([part.columns[key] for part in parts]) for key in shared}
    return BagTable(np.concatenate([part.ids for part in parts]), columns)
