"""Excel workbooks. A sheet is turned into delimited text, so that titles and blank rows are handled in one place."""

import csv
import io
import logging
import re
import warnings
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import openpyxl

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
    return read_table(source(path, options), options)


def source(path: Path, options: Options) -> Source:
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Workbook contains no default style|.* extension is not supported")
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {sheet.title: sheet for sheet in book.worksheets}
            if options.sheet is not None:
                if (title := find_name(options.sheet, sheets)) is None:
                    raise InputError(f"it has no sheet {options.sheet!r}; it has {listed(sheets)}")
                sheets = {title: sheets[title]}
            texts = {title: _as_text(sheet) for title, sheet in sheets.items() if len(sheets) == 1 or _is_shown(sheet)}
        except (KeyError, ParseError) as error:
            raise InputError(
                f"it is not a sound xlsx workbook ({error}); save it again from the spreadsheet"
            ) from error
    title = max(texts, key=lambda title: len(texts[title]))
    if len(texts) > 1:
        log.info("took the largest sheet, %r, of %s; sheet= names another", title, listed(texts))
    return sniffed_source(lambda: io.StringIO(texts[title]), "\t")


def _is_shown(sheet: Any) -> bool:
    return sheet.sheet_state == "visible"


def _as_text(sheet: Any) -> str:
    sheet.reset_dimensions()  # some writers declare a wrong size
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(map(_as_shown, row) for row in sheet.iter_rows())
    return text.getvalue()


def _as_shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    if type(value) is int and re.fullmatch("00+", cell.number_format or ""):  # the number 1, shown as 001
        return f"{value:0{len(cell.number_format)}d}"
    return "" if value is None else " ".join(str(value).splitlines())
