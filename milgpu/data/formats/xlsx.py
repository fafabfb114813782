"""Excel workbooks. A sheet is turned into delimited text, so that titles and blank rows are handled in one place."""

import csv
import io
import logging
import re
import warnings
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from milgpu.core.dataset import Dataset
from milgpu.core.schema import find_name
from milgpu.data.formats.delimited import sniffed_source
from milgpu.data.options import Options
from milgpu.data.tables.reader import read_table
from milgpu.data.tables.source import Source
from milgpu.runtime.errors import InputError, listed

log = logging.getLogger(__name__)
OPTIONS = ("sheet", "decimal")


def read(path: Path, options: Options) -> Dataset:
    """Read a sheet with a header and one row to an instance."""
    return read_table(source(path, options), options)


def source(path: Path, options: Options) -> Source:
    """Open a sheet as a table: the one that `options.sheet` names, or else the largest visible one."""
    import openpyxl  # here, so that slides with a CSV of labels, or none, are read without it

    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Workbook contains no default style|.* extension is not supported")
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            texts = {sheet.title: _as_text(sheet) for sheet in _candidate_sheets(book, options.sheet)}
        except (KeyError, ParseError) as error:
            raise InputError(
                f"it is not a sound xlsx workbook ({error}); save it again from the spreadsheet"
            ) from error
    largest = max(texts, key=lambda title: len(texts[title]))
    if len(texts) > 1:
        log.info("took the largest sheet, %r, of %s; sheet= names another", largest, listed(texts))
    return sniffed_source(lambda: io.StringIO(texts[largest]), "\t")


def _candidate_sheets(book: Any, wanted: str | None) -> list[Any]:
    """The sheet named `wanted`, or else the only sheet, or else the visible ones."""
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if wanted is not None:
        title = find_name(wanted, sheets)
        if title is None:
            raise InputError(f"it has no sheet {wanted!r}; it has {listed(sheets)}")
        return [sheets[title]]
    if len(sheets) == 1:
        return list(sheets.values())
    return [sheet for sheet in sheets.values() if sheet.sheet_state == "visible"]


def _as_text(sheet: Any) -> str:
    sheet.reset_dimensions()  # some writers declare a wrong size
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    for row in sheet.iter_rows():
        writer.writerow(map(_as_shown, row))
    return text.getvalue()


def _as_shown(cell: Any) -> str:
    """A cell's value on one line, with whole numbers as the spreadsheet shows them."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    if type(value) is int and re.fullmatch("00+", cell.number_format or ""):  # the number 1, shown as 001
        return f"{value:0{len(cell.number_format)}d}"
    return " ".join(str(value).splitlines())
