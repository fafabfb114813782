"""CSV, TSV and the like. The delimiter, the header's row and the decimal mark are found from the first lines."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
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
DELIMITERS = ("\t", ";", "|", ",", " ")  # on a tie the comma loses, since it may be a decimal mark
SAMPLE_CHARACTERS = 2**19
Row = tuple[int, list[str]]  # a line number from 1, and the cells there


def read(path: Path, options: Options) -> Dataset:
    return read_table(source(path, options), options)


def source(path: Path, options: Options) -> Source:
    return sniffed_source(partial(open_text, path, find_encoding(path, options.encoding)), options.delimiter)


def sniffed_source(opener: Opener, delimiter: str | None = None) -> Source:
    with opener() as file:
        lines = file.readlines(SAMPLE_CHARACTERS) + list(islice(file, 20))
    if lines and (hint := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):  # Excel's own
        delimiter, lines[0] = delimiter or hint[1], "\n"
    delimiter = delimiter or _find_delimiter(lines)
    if len(delimiter) != 1:
        raise InputError(f"delimiter must be one character, or comma, semicolon, tab or space; got {delimiter!r}")
    rows = _split(lines, delimiter)
    header = _find_header(rows)
    columns = [" ".join(tidy(cell).split()) for cell in rows[header][1]]
    columns[0] = columns[0].removeprefix("#").lstrip()  # as NumPy writes a header
    body = rows[header + 1 :]
    one_more = body and columns[-1] and all(len(cells) == len(columns) + 1 and tidy(cells[-1]) for _, cells in body)
    if one_more and len({cells[0] for _, cells in body}) == len(body):
        columns.insert(0, "")  # R's row names

    def decimal(features: list[int]) -> str:
        sample = ((line, columns[p], cells[p]) for line, cells in body for p in features if p < len(cells))
        return find_decimal(sample, delimiter)

    return Source(columns, partial(chunks, opener, delimiter, rows[header][0], len(columns)), decimal)


def _split(lines: Sequence[str], delimiter: str) -> list[Row]:
    """The rows that are not blank, each with its last line."""
    reader = csv.reader((line.strip(" \n") + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    try:
        return [(reader.line_num, cells) for cells in reader if any(map(tidy, cells))]
    except csv.Error as error:
        raise InputError(
            f"row {reader.line_num} cannot be split ({error}); look for an unclosed quote above"
        ) from error


def _find_delimiter(lines: list[str]) -> str:
    """The one under which most rows have the same number of cells."""
    lines = [line[:100_000] for line in lines[:100]]

    def agreement(delimiter: str) -> float:
        widths = Counter(len(cells) for _, cells in _split(lines, delimiter) if len(cells) > 1)
        return max(widths.values(), default=0) * (0.5 if delimiter == " " else 0.9 if delimiter == "," else 1)

    return max(DELIMITERS, key=agreement)


def _find_header(rows: list[Row]) -> int:
    """The last row of names above the first row of values. Titles and comments lie higher."""
    if not rows:
        raise InputError("it is blank")
    filled = [[tidy(cell) for cell in cells if tidy(cell)] for _, cells in rows[:100]]
    usual = Counter(map(len, filled[len(filled) // 2 :])).most_common(1)[0][0]
    wide = [place for place, cells in enumerate(filled) if len(cells) >= max(2, 0.7 * usual)]
    if not wide:
        raise InputError("it has a single column; a table needs a bag column and features, or delimiter= is wrong")

    def numbers(place: int) -> int:
        return sum(any(parse_number(cell, mark) is not None for mark in ".,") for cell in filled[place])

    first = wide[0]
    # Names may be numbers too (0, 1, 2, or wavelengths), but then they are distinct, and some other name is text.
    if numbers(first) and (numbers(first) == len(filled[first]) or len(set(filled[first])) < len(filled[first])):
        if first and len(filled[first - 1]) > 1 and not numbers(first - 1):
            raise InputError(
                f"its header (row {rows[first - 1][0]}) names {len(filled[first - 1])} columns, but row "
                f"{rows[first][0]} has {len(filled[first])}; name every column"
            )
        raise InputError(f"it has no header: row {rows[first][0]} holds values; add a row that names the columns")
    values = next((place for place in wide if numbers(place)), first)
    names = [place for place in wide if place < values and len(filled[place]) >= usual - 1]
    return next((place for place in names if not filled[place][0].startswith("#")), names[-1] if names else first)
