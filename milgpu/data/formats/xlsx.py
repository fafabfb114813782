"""Excel workbooks. Cells keep their types, so a number is never read from its spelling."""

import logging
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import pandas as pd

from milgpu.core.dataset import Dataset
from milgpu.core.schema import find_name
from milgpu.data.numbers import as_text
from milgpu.data.opening import open_bytes, seekable
from milgpu.data.options import Options
from milgpu.data.tables.reader import read_table
from milgpu.data.tables.source import Source, find_header, frame_source
from milgpu.runtime.errors import DataWarning, InputError, listed
from milgpu.runtime.limits import MOST_CELLS, MOST_WORKBOOK_BYTES, check_unpacked

log = logging.getLogger(__name__)
OPTIONS = ("sheet", "decimal")
LAST_ROW = 2**20  # that a spreadsheet has
Rows = list[tuple[int, list[Any]]]  # each row's number from 1, and its cells


def read(path: Path, options: Options) -> Dataset:
    """Read a sheet with a header and one row to an instance."""
    table = source(path, options)
    if len(table.columns) == 1:
        raise InputError("it has a single column; a table needs a bag column and features")
    return read_table(table, options)


def source(path: Path, options: Options) -> Source:
    """Open a sheet as a table: the one that `options.sheet` names, or else the largest visible one."""
    import openpyxl  # here, so that slides with a CSV of labels, or none, are read without it

    _check_size(path)
    with open_bytes(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Workbook contains no default style|.* extension is not supported")
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {sheet.title: _rows(sheet) for sheet in _candidate_sheets(book, options.sheet)}
        except (KeyError, ParseError) as error:
            raise InputError(
                f"it is not a sound xlsx workbook ({error}); save it again from the spreadsheet"
            ) from error
    largest = max(sheets, key=lambda title: sum(len(as_text(cell)) + 1 for _, row in sheets[title] for cell in row))
    rows = sheets[largest]
    texts = [(number, list(map(as_text, cells))) for number, cells in rows[:100]]
    is_list = bool(texts) and not any(any(cells[1:]) for _, cells in texts)  # as of SMILES
    header_index, first = (0, 1) if is_list else find_header(texts)
    header = rows[header_index][1]
    if len(sheets) > 1:
        _say_which(largest, header, sheets)
    body = dict(rows[first:])
    return frame_source(pd.DataFrame(list(body.values()), list(body), range(len(header)), dtype=object), header)


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(seekable(path)) as archive:
        size = sum(member.file_size for member in archive.infolist() if "/media/" not in member.filename)
    check_unpacked(path.stat().st_size, size, "save its sheet as CSV")
    if size > MOST_WORKBOOK_BYTES:
        raise InputError(f"it unpacks to over {MOST_WORKBOOK_BYTES // 2**30} GiB, a workbook's limit; save it as CSV")


def _say_which(title: str, header: list[Any], sheets: dict[str, Rows]) -> None:
    """Stop if another sheet may be another version of this one, and warn if one has two of the same columns."""
    names = set(header) - {""}
    for other, rows in sheets.items():
        headers = (set(cells) - {""} for _, cells in rows[:10])
        if other != title and any(len(own) > 1 and own <= names and 2 * len(own) > len(names) for own in headers):
            raise InputError(f"the sheets {listed([title, other])} have the same columns; name one with sheet=")
    alike = [other for other, rows in sheets.items() if any(len(names & set(cells)) > 1 for _, cells in rows[:10])]
    message = f"took the largest sheet, {title!r}, of {listed(sheets)}; sheet= names another"
    if len(alike) > 1:
        warnings.warn(message, DataWarning, stacklevel=2)
    else:
        log.info(message)


def _candidate_sheets(book: Any, wanted: str | None) -> list[Any]:
    """The sheet named `wanted`, or else the only sheet, or else the visible ones."""
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if wanted is not None:
        title = find_name(wanted, sheets)
        if title is None:
            raise InputError(f"it has no sheet {wanted!r}; it has {listed(sheets)}")
        return [sheets[title]]
    return [sheet for sheet in sheets.values() if len(sheets) == 1 or sheet.sheet_state == "visible"]


def _rows(sheet: Any) -> Rows:
    """The rows that are not blank, in the columns that are not, so that a stray cell far out costs nothing."""
    sheet.reset_dimensions()  # some writers declare a wrong size
    rows = {}
    columns: set[int] = set()
    n_scanned = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = {column: _value(cell) for column, cell in enumerate(row) if cell.value is not None}
        cells = {column: value for column, value in cells.items() if not isinstance(value, str) or as_text(value)}
        if cells:
            rows[number] = cells
            columns.update(cells)
        n_scanned += len(row)
        if max(n_scanned, len(rows) * len(columns)) > MOST_CELLS or number > LAST_ROW:
            raise InputError(
                f"its sheet {sheet.title!r} spans over {MOST_CELLS:,} cells or {LAST_ROW:,} rows, which is the limit; "
                "delete the rows and columns outside the table, or save the table as CSV"
            )
    in_order = sorted(columns)
    return [(number, [cells.get(column, "") for column in in_order]) for number, cells in rows.items()]


def _value(cell: Any) -> Any:
    """A cell's value: text on one line, and a number that is shown as `001` as that text."""
    value = cell.value
    if isinstance(value, str):
        return " ".join(value.splitlines())
    if type(value) in (int, float) and value == int(value) and re.fullmatch("00+", cell.number_format or ""):
        return f"{int(value):0{len(cell.number_format)}d}"
    return value
