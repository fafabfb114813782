"""CSV, TSV and the like. The delimiter, the header's row and the decimal mark are found from the first lines."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from milgpu.core.dataset import Dataset
from milgpu.data.numbers import tidy
from milgpu.data.opening import find_encoding, open_text
from milgpu.data.options import Options
from milgpu.data.tables.parsing import Delimited
from milgpu.data.tables.reader import read_table
from milgpu.data.tables.source import Row, Source, as_name, find_header
from milgpu.runtime.errors import InputError

OPTIONS = ("delimiter", "decimal", "encoding")
DELIMITERS = ("\t", ";", "|", ",", " ")
# A comma may be a decimal mark, and a space may be part of a cell, so these lose a tie with another delimiter.
_DELIMITER_WEIGHTS = {",": 0.9, " ": 0.5}
SAMPLE_CHARACTERS = 2**19


def read(path: Path, options: Options) -> Dataset:
    """Read a delimited text file with a header and one row to an instance."""
    return read_table(source(path, options), options)


def source(path: Path, options: Options) -> Source:
    """Open a delimited text file as a table."""
    encoding = find_encoding(path, options.encoding)
    with open_text(path, encoding) as file:
        lines = file.readlines(SAMPLE_CHARACTERS)
        lines += islice(file, 20)  # so that a very wide table gives some rows too
    delimiter = options.delimiter
    excel_hint = re.fullmatch(r'"?sep=(.)"?\s*', lines[0]) if lines else None
    if excel_hint:
        delimiter = delimiter or excel_hint[1]
        lines[0] = "\n"
    delimiter = delimiter or _find_delimiter(lines)
    if len(delimiter) != 1:
        raise InputError(f"delimiter must be one character, or comma, semicolon, tab or space; got {delimiter!r}")

    rows = _split(lines, delimiter)
    header, first = find_header(rows)
    body = rows[first:]
    columns = _column_names(rows[header][1], body)
    lines_above, _ = rows[first - 1]
    layout = Delimited(path, encoding, delimiter, lines_above, len(columns), [cells for _, cells in body[:20]])
    return Source(columns, layout.load, body, delimiter)


def _column_names(header: list[str], body: list[Row]) -> list[str]:
    columns = list(map(as_name, header))
    columns[0] = columns[0].removeprefix("#").lstrip()  # as NumPy writes a header
    if _has_row_names(columns, body):
        columns.insert(0, "")
    return columns


def _has_row_names(columns: list[str], body: list[Row]) -> bool:
    """Whether the rows begin with a distinct name for which the header has no cell, as R writes them."""
    if not body or not columns[-1]:
        return False
    one_cell_more = all(len(cells) == len(columns) + 1 and tidy(cells[-1]) for _, cells in body)
    first_cells = {cells[0] for _, cells in body}
    return one_cell_more and len(first_cells) == len(body)


def _split(lines: Sequence[str], delimiter: str) -> list[Row]:
    """The rows that are not blank, each with the number of its last line."""
    stripped = (line.strip(" \n") + "\n" for line in lines)
    reader = csv.reader(stripped, delimiter=delimiter, skipinitialspace=True)
    try:
        return [(reader.line_num, cells) for cells in reader if any(map(tidy, cells))]
    except csv.Error as error:
        raise InputError(
            f"row {reader.line_num} cannot be split ({error}); look for an unclosed quote above"
        ) from error


def _find_delimiter(lines: list[str]) -> str:
    """The delimiter under which most rows have the same number of cells."""
    n_comments = next((index for index, line in enumerate(lines) if not line.startswith("#")), 0)
    lines = [line[:100_000] for line in lines[max(0, n_comments - 1) :][:100]]  # the last comment may be the header

    def agreement(delimiter: str) -> float:
        rows_by_width = Counter(len(cells) for _, cells in _split(lines, delimiter) if len(cells) > 1)
        return max(rows_by_width.values(), default=0) * _DELIMITER_WEIGHTS.get(delimiter, 1)

    return max(DELIMITERS, key=agreement)
