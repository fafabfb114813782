"""Tables of slides: a row for each with its label, or the split tables of CLAM, TransMIL and MIL_BASELINE."""

import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from milgpu.core.labels import same_label
from milgpu.core.schema import simplified
from milgpu.data.formats import delimited, parquet, xlsx
from milgpu.data.numbers import MISSING, tidy
from milgpu.data.options import Options
from milgpu.data.tables.roles import find_roles
from milgpu.data.tables.source import Source
from milgpu.data.tables.weights import parse_weight
from milgpu.runtime.errors import InputError, listed
from milgpu.runtime.files import existing_file

log = logging.getLogger(__name__)
PARTS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_EXTENSION = re.compile(r"\.(h5|hdf5|pt|npy|svs|tiff?|ndpi|mrxs|scn|vms|bif|czi|dcm)$", re.IGNORECASE)
_PART_COLUMN = re.compile(rf"(?P<part>{'|'.join(PARTS)})(?P<content>label|slidepath|slideid|path|id)?")
_ROLE_WORDS = {"bag": "slide", "label": "label", "group": "patient", "weight": "weight"}
_FIXES = {"labels": "name one with label=", "parts": "it needs train and test columns, or one named split"}
Cells = dict[int, list[str]]  # the texts of each column, by its index


@dataclass
class SlideTable:
    """What a table says about slides. The dicts are by slide id, and lack a slide whose cell is blank.

    Attributes
    ----------
    labels, groups : dict of str to str
    parts : dict of str to {"train", "val", "test"}
    slides : list of str
        Every slide that the table names.
    weights : dict of str to float or str
        A weight that is not a number stays text.
    """

    labels: dict[str, str] = field(default_factory=dict)
    groups: dict[str, str] = field(default_factory=dict)
    parts: dict[str, str] = field(default_factory=dict)
    slides: list[str] = field(default_factory=list)
    weights: dict[str, float | str] = field(default_factory=dict)


def read_table(path: str | Path, options: Options, needs: str) -> SlideTable:
    """Read a table of labels or of splits, in any of the layouts of `docs/slides.md`.

    Parameters
    ----------
    path : str or Path
        A CSV, xlsx or Parquet file.
    options : Options
    needs : {"labels", "parts"}
        What the table must give.

    Returns
    -------
    SlideTable
    """
    path = existing_file(path)
    try:
        module = {".xlsx": xlsx, ".parquet": parquet}.get(path.suffix.lower(), delimited)
        source = module.source(path, Options())
        cells = _read_cells(source)
        table = _from_part_columns(source, cells)
        if table is None:
            table = _from_slide_rows(source, cells, options)
        elif options.weight is not None:
            raise InputError("weight= needs a table with a row for each slide, and this has a column for each part")
        if not getattr(table, needs):
            columns = listed(filter(None, source.columns), 10)
            raise InputError(f"none of its columns {columns} gives {needs}; {_FIXES[needs]}")
    except InputError as error:
        raise InputError(f"{path.name}: {error}") from error
    return table


def slide_id(text: str) -> str:
    """A slide's id, without the folder and the extension that some tables give."""
    file_name = re.split(r"[/\\]", text)[-1]
    return _EXTENSION.sub("", file_name)


def _read_cells(source: Source) -> Cells:
    all_columns = set(range(len(source.columns)))
    frame = pd.concat(source.chunks(all_columns, "."))
    cells = {}
    for index in frame:
        cells[index] = ["" if pd.isna(cell) else tidy(cell) for cell in frame[index]]
    return cells


def _from_part_columns(source: Source, cells: Cells) -> SlideTable | None:
    """Read a table with a column for each part; None if it has another layout.

    Such a column holds ids, perhaps beside a column of their labels, or True and False for the ids in the first column.
    """
    id_columns = {}
    label_columns = {}
    for index, name in enumerate(source.columns):
        match = _PART_COLUMN.fullmatch(simplified(name))
        if match and match["content"] == "label":
            label_columns[PARTS[match["part"]]] = cells[index]
        elif match:
            id_columns[PARTS[match["part"]]] = cells[index]
    if "train" not in id_columns:
        return None
    table = SlideTable()
    for part, ids in id_columns.items():
        flags = [cell.casefold() for cell in ids]
        if set(flags) <= {"true", "false"}:
            ids = [name if flag == "true" else "" for name, flag in zip(cells[0], flags, strict=True)]
        _record(table.parts, ids, [part] * len(ids), "parts")
        if part in label_columns:
            _record(table.labels, ids, label_columns[part], "labels")
    table.slides = list(table.parts)
    return table


def _from_slide_rows(source: Source, cells: Cells, options: Options) -> SlideTable:
    """Read a table with a row for each slide."""
    roles = find_roles(source, options, tuple(_ROLE_WORDS))
    if "bag" not in roles:
        raise InputError(f"no column names the slides; name one of {listed(filter(None, source.columns))} with bag=")
    taken = [f"{source.columns[index]!r} as the {_ROLE_WORDS[role]}" for role, index in roles.items()]
    log.info("took %s", ", ".join(taken))
    ids = cells[roles["bag"]]
    table = SlideTable(slides=[slide_id(name) for name in ids if name])
    if "label" in roles:
        _record(table.labels, ids, cells[roles["label"]], "labels")
    if "group" in roles:
        _record(table.groups, ids, cells[roles["group"]], "patients")
    if "weight" in roles:
        decimal = options.decimal or source.find_decimal([roles["weight"]])
        weights = ["" if cell in MISSING else parse_weight(cell, decimal) for cell in cells[roles["weight"]]]
        _record(table.weights, ids, weights, "weights")
    split_column = source.find("split")
    if split_column is not None:
        parts = [cell.casefold() for cell in cells[split_column]]
        if set(parts) <= {*PARTS, ""}:
            _record(table.parts, ids, [PARTS.get(part, "") for part in parts], "parts")
    return table


def _record(known: dict[str, Any], ids: list[str], values: list[Any], what: str) -> None:
    """Add each slide's value to `known`. Blank cells are skipped, and a slide may not have two values."""
    for name, value in zip(ids, values, strict=True):
        if not name or value == "":
            continue
        slide = slide_id(name)
        first = known.setdefault(slide, value)
        if not same_label(first, value):
            raise InputError(f"slide {slide} has two {what}, {listed([first, value])}; keep one")
