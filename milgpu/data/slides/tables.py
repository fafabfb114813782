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
Cells = dict[int, list[str]]


@dataclass
class SlideTable:
    """Each maps a slide's id to text."""

    labels: dict[str, str] = field(default_factory=dict)
    groups: dict[str, str] = field(default_factory=dict)
    parts: dict[str, str] = field(default_factory=dict)
    slides: list[str] = field(default_factory=list)
    weights: dict[str, float | str] = field(default_factory=dict)


def read_table(path: str | Path, options: Options, needs: str) -> SlideTable:
    """`needs` is "labels" or "parts"."""
    path = existing_file(path)
    try:
        module = {".xlsx": xlsx, ".parquet": parquet}.get(path.suffix.lower(), delimited)
        source = module.source(path, Options())
        frame = pd.concat(source.chunks(set(range(len(source.columns))), "."))
        cells = {place: ["" if pd.isna(cell) else tidy(str(cell)) for cell in frame[place]] for place in frame}
        table = _side_by_side(source, cells)
        if table is None:
            table = _row_by_row(source, cells, options)
        elif options.weight is not None:
            raise InputError("weight= needs a table with a row for each slide, and this has a column for each part")
        if not getattr(table, needs):
            mend = (
                "name one with label=" if needs == "labels" else "it needs train and test columns, or one named split"
            )
            raise InputError(f"none of its columns {listed(filter(None, source.columns), 10)} gives {needs}; {mend}")
    except InputError as error:
        raise InputError(f"{path.name}: {error}") from error
    return table


def slide_id(text: str) -> str:
    """Without the folder and the extension that some tables give."""
    return _EXTENSION.sub("", re.split(r"[/\\]", text)[-1])


def _side_by_side(source: Source, cells: Cells) -> SlideTable | None:
    """A column for each part: of ids, perhaps beside one of labels, or of True and False after a column of ids."""
    named = {}
    for place, name in enumerate(source.columns):
        if found := re.fullmatch(rf"({'|'.join(PARTS)})(label|slidepath|slideid|path|id)?", simplified(name)):
            named[PARTS[found[1]], found[2] == "label"] = cells[place]
    if ("train", False) not in named:
        return None
    table = SlideTable()
    for (part, are_labels), column in named.items():
        if not are_labels:
            if {cell.casefold() for cell in column} <= {"true", "false"}:
                column = [
                    name if cell.casefold() == "true" else "" for name, cell in zip(cells[0], column, strict=True)
                ]
            _enter(table.parts, column, [part] * len(column), "parts")
            _enter(table.labels, column, named.get((part, True), [""] * len(column)), "labels")
    table.slides = list(table.parts)
    return table


def _row_by_row(source: Source, cells: Cells, options: Options) -> SlideTable:
    roles = find_roles(source, options, ("bag", "label", "group", "weight"))
    if "bag" not in roles:
        raise InputError(f"no column names the slides; name one of {listed(filter(None, source.columns))} with bag=")
    said = {"bag": "slide", "label": "label", "group": "patient", "weight": "weight"}
    log.info("took %s", ", ".join(f"{source.columns[place]!r} as the {said[role]}" for role, place in roles.items()))
    ids = cells[roles["bag"]]
    table = SlideTable(slides=[slide_id(name) for name in ids if name])
    for role, values in (("label", table.labels), ("group", table.groups)):
        if role in roles:
            _enter(values, ids, cells[roles[role]], f"{said[role]}s")
    if "weight" in roles:
        decimal = options.decimal or source.find_decimal([roles["weight"]])
        weights = ["" if cell in MISSING else parse_weight(cell, decimal) for cell in cells[roles["weight"]]]
        _enter(table.weights, ids, weights, "weights")
    if (place := source.find("split")) is not None and {cell.casefold() for cell in cells[place]} <= {*PARTS, ""}:
        _enter(table.parts, ids, [PARTS.get(cell.casefold(), "") for cell in cells[place]], "parts")
    return table


def _enter(known: dict[str, Any], ids: list[str], values: list[Any], what: str) -> None:
    for name, value in zip(ids, values, strict=True):
        if name and value != "" and not same_label(other := known.setdefault(slide_id(name), value), value):
            raise InputError(f"slide {slide_id(name)} has two {what}, {listed([other, value])}; keep one")
