"""CSV, TSV and the like. The delimiter, the header's row and the decimal mark are found from the first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from milgpu.core.dataset import Dataset
from milgpu.data.numbers import find_decimal, parse_number, tidy
from milgpu.data.options import Options
from milgpu.data.tables.blocks import Opener, chunks
from milgpu.data.tables.reader import read_table
from milgpu.data.tables.source import Source
from milgpu.data.text import find_encoding, open_text
from milgpu.runtime.errors import InputError

OPTIONS = ("delimiter", "decimal", "encoding")
DELIMITERS = ("\t", ";", "|", ",", " ")
# A comma may be a decimal mark, and a space may be part of a cell, so these lose a tie with another delimiter.
_DELIMITER_WEIGHTS = {",": 0.9, " ": 0.5}
SAMPLE_CHARACTERS = 2**19
Row = tuple[int, list[str]]  # a line number from 1, and the cells there


def read(path: Path, options: Options) -> Dataset:
    """Read a delimited text file with a header and one row to an instance."""
    return read_table(source(path, options), options)


def source(path: Path, options: Options) -> Source:
    """Open a delimited text file as a table."""
    opener = partial(open_text, path, find_encoding(path, options.encoding))
    return sniffed_source(opener, options.delimiter)


def sniffed_source(opener: Opener, delimiter: str | None = None) -> Source:
    """Open delimited text as a table, and find its layout from its first lines.

    Parameters
    ----------
    opener : callable
        Takes no argument, and returns the text as a newly opened file. It is called more than once.
    delimiter : str, optional
        One character. By default it is found from the text.

    Returns
    -------
    Source
    """
    with opener() as file:
        lines = file.readlines(SAMPLE_CHARACTERS)
        lines += islice(file, 20)  # so that a very wide table gives some rows too
    excel_hint = re.fullmatch(r'"?sep=(.)"?\s*', lines[0]) if lines else None
    if excel_hint:
        delimiter = delimiter or excel_hint[1]
        lines[0] = "\n"
    delimiter = delimiter or _find_delimiter(lines)
    if len(delimiter) != 1:
        raise InputError(f"delimiter must be one character, or comma, semicolon, tab or space; got {delimiter!r}")

    rows = _split(lines, delimiter)
    header_index = _find_header(rows)
    header_line, header_cells = rows[header_index]
    body = rows[header_index + 1 :]
    columns = _column_names(header_cells, body)

    def decimal_mark(features: list[int]) -> str:
        return find_decimal(_feature_cells(body, columns, features), delimiter)

    return Source(columns, partial(chunks, opener, delimiter, header_line, len(columns)), decimal_mark)


def _column_names(header: list[str], body: list[Row]) -> list[str]:
    columns = [" ".join(tidy(cell).split()) for cell in header]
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


def _feature_cells(body: list[Row], columns: list[str], features: list[int]) -> Iterator[tuple[int, str, str]]:
    """The line number, the column name and the text of each cell in the columns `features`."""
    for line, cells in body:
        for index in features:
            if index < len(cells):
                yield line, columns[index], cells[index]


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
    lines = [line[:100_000] for line in lines[:100]]

    def agreement(delimiter: str) -> float:
        rows_by_width = Counter(len(cells) for _, cells in _split(lines, delimiter) if len(cells) > 1)
        return max(rows_by_width.values(), default=0) * _DELIMITER_WEIGHTS.get(delimiter, 1)

    return max(DELIMITERS, key=agreement)


def _find_header(rows: list[Row]) -> int:
    """The index of the row that names the columns. Titles and comments may lie above it."""
    if not rows:
        raise InputError("it is blank")
    filled = [_filled(cells) for _, cells in rows[:100]]
    lower_half = filled[len(filled) // 2 :]
    usual_width = Counter(map(len, lower_half)).most_common(1)[0][0]
    wide_rows = [index for index, cells in enumerate(filled) if len(cells) >= max(2, 0.7 * usual_width)]
    if not wide_rows:
        raise InputError("it has a single column; a table needs a bag column and features, or delimiter= is wrong")
    first = wide_rows[0]
    if _holds_values(filled[first]):
        raise _missing_header(rows, first)

    first_with_numbers = next((index for index in wide_rows if _count_numbers(filled[index])), first)
    candidates = [index for index in wide_rows if index < first_with_numbers and len(filled[index]) >= usual_width - 1]
    for index in candidates:
        if not filled[index][0].startswith("#"):
            return index
    return candidates[-1] if candidates else first  # NumPy writes the header as the last comment


def _holds_values(cells: list[str]) -> bool:
    """Whether a row holds values, not names."""
    n_numbers = _count_numbers(cells)
    if n_numbers == 0:
        return False
    # Names may be numbers too (0, 1, 2, or wavelengths), but then they are distinct, and some other name is text.
    return n_numbers == len(cells) or len(set(cells)) < len(cells)


def _missing_header(rows: list[Row], first: int) -> InputError:
    """The error for a table whose first wide row, `rows[first]`, holds values."""
    line, cells = rows[first]
    if first > 0:
        line_above, cells_above = rows[first - 1]
        names = _filled(cells_above)
        if len(names) > 1 and not _count_numbers(names):
            return InputError(
                f"its header (row {line_above}) names {len(names)} columns, but row {line} has "
                f"{len(_filled(cells))}; name every column"
            )
    return InputError(f"it has no header: row {line} holds values; add a row that names the columns")


def _filled(cells: list[str]) -> list[str]:
    """The cells that are not blank, tidied."""
    return [cell for cell in map(tidy, cells) if cell]


def _count_numbers(cells: list[str]) -> int:
    """How many cells are numbers, under either decimal mark."""
    return sum(parse_number(cell, ".") is not None or parse_number(cell, ",") is not None for cell in cells)
