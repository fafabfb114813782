"""CSV, TSV and the like. The delimiter, the header's row and the decimal mark are found from the first lines.

Arrow parses a regular file; pandas any other, more slowly, and as text.
"""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from milgpu.core.dataset import Dataset
from milgpu.data.numbers import AUTO, MISSING, may_have_lost_digits, sample_of_table, tidy
from milgpu.data.opening import find_encoding, open_bytes, open_text, unpacker
from milgpu.data.options import Options
from milgpu.data.tables.reader import read_table
from milgpu.data.tables.source import Row, Source, as_name, find_header
from milgpu.runtime.errors import InputError

OPTIONS = ("delimiter", "decimal", "encoding")
DELIMITERS = ("\t", ";", "|", ",", " ")
# A comma may be a decimal mark, and a space may be part of a cell, so these lose a tie with another delimiter.
_DELIMITER_WEIGHTS = {",": 0.9, " ": 0.5}
SAMPLE_CHARACTERS = 2**19
BLOCK_BYTES = 2**19  # so that a block stays in the cache
LEAST_STRETCH = 2**22  # bytes that are worth a thread
# A "-" begins half of all numbers, so looking for it as a missing value would slow Arrow down.
_NULLS = [mark for mark in MISSING if mark not in ("-", ".")]
_TINY = re.compile(r"[eE]-0*(3[89]|[4-9]\d|[1-9]\d\d)\b")  # the exponent of a number that float32 takes for zero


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


@dataclass(frozen=True)
class Delimited:
    """A file of rows, each on a line.

    Attributes
    ----------
    path : Path
    encoding : str
    delimiter : str
        One character. A space stands for any white space.
    skip : int
        The number of lines above the first row.
    width : int
        The number of columns.
    first_rows : sequence of sequence of str
        They show which columns hold numbers.
    comment : str, optional
        A character that begins a comment.
    """

    path: Path
    encoding: str
    delimiter: str
    skip: int
    width: int
    first_rows: Sequence[Sequence[str]] = ()
    comment: str | None = None

    def load(self, text: set[int], decimal: str, dtype: str) -> pd.DataFrame:
        """The `load` of a `Source`. The index is the row's number in the file, from 1."""
        frame = self._by_arrow(text, decimal, dtype)
        if frame is None:
            frame = self._by_pandas()
        return frame.set_axis(range(self.skip + 1, self.skip + 1 + len(frame)))

    def _by_arrow(self, text: set[int], decimal: str, dtype: str) -> pd.DataFrame | None:
        """None unless all rows are of one length, and columns that begin with plain numbers go on so."""
        if self.comment or self.delimiter == " " or not self.delimiter.isascii():
            return None
        plain = re.compile(rf" *([-+]?[\d{decimal}]+([eE][-+]?\d+)?|{'|'.join(map(re.escape, _NULLS))})", re.ASCII)
        text = text | {index for row in self.first_rows for index, cell in enumerate(row) if not plain.fullmatch(cell)}
        if dtype == AUTO and any(_TINY.search(" ".join(row)) for row in self.first_rows[:20]):
            dtype = "float64"
        kind = "float32" if dtype == AUTO else dtype
        types = {str(index): "string" if index in text else kind for index in range(self.width)}
        convert = pyarrow.csv.ConvertOptions(column_types=types, null_values=_NULLS, decimal_point=decimal)
        try:
            with ThreadPoolExecutor() as threads:  # they are a third faster than Arrow's own
                table = pa.concat_tables(threads.map(partial(self._parse_stretch, convert), self._stretches()))
        except pa.ArrowInvalid:  # pandas reads it, or names the cause
            return None
        # Arrow takes a quote after a space for text, and lets an unclosed one swallow the rows below.
        chunks = [chunk for column in table.columns if column.type == pa.string() for chunk in column.chunks]
        texts = b"".join(chunk.buffers()[-1] for chunk in chunks if len(chunk))
        if any(mark in texts for mark in (b' "', b"\n", b"\r")):
            return None
        numbers = [index for index in range(self.width) if index not in text]
        if dtype == AUTO and may_have_lost_digits(sample_of_table(table.select(numbers))):
            del table, chunks
            return self._by_arrow(text, decimal, "float64")
        return table.to_pandas(types_mapper=pd.ArrowDtype).set_axis(range(self.width), axis=1)

    @property
    def _codec(self) -> str:
        return codecs.lookup(self.encoding).name.removesuffix("-sig")  # Arrow skips a byte-order mark itself

    def _stretches(self) -> Sequence[tuple[int, int] | None]:
        """A range of bytes for each thread, in whole lines. None stands for all of a file that cannot be cut."""
        size = self.path.stat().st_size
        count = min(pa.cpu_count(), size // LEAST_STRETCH)
        if count < 2 or self._codec != "utf-8" or unpacker(self.path):
            return [None]
        with self.path.open("rb") as file:
            cuts = {file.seek(size * part // count) + len(file.readline()) for part in range(1, count)}
        return list(pairwise(sorted({0, *cuts, size})))

    def _parse_stretch(self, convert: pyarrow.csv.ConvertOptions, stretch: tuple[int, int] | None) -> pa.Table:
        read = pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=max(BLOCK_BYTES, 2**12 * self.width),
            skip_rows=0 if stretch and stretch[0] else self.skip,
            column_names=list(map(str, range(self.width))),
            encoding=self._codec,
        )
        parse = pyarrow.csv.ParseOptions(delimiter=self.delimiter, ignore_empty_lines=False)
        with pa.OSFile(str(self.path)) if stretch else open_bytes(self.path) as file:
            stream = file.get_stream(stretch[0], stretch[1] - stretch[0]) if stretch else file  # type: ignore[union-attr]
            return pyarrow.csv.read_csv(stream, read, parse, convert)

    def _by_pandas(self) -> pd.DataFrame:
        # pandas takes its width from the first line, and may silently cut a longer row short. So the first line is
        # ours, with one spare column in which such a row shows.
        columns = range(self.width + 1)
        header = io.StringIO(self.delimiter.join(map(str, columns)) + "\n")
        with open_text(self.path, self.encoding) as file:
            for _ in range(self.skip):
                file.readline()
            try:
                frame = pd.read_csv(
                    SimpleNamespace(read=lambda size: header.read() or file.read(size), __iter__=None),
                    sep=r"\s+" if self.delimiter == " " else self.delimiter,
                    header=0,
                    names=columns,
                    usecols=columns,
                    index_col=False,
                    dtype="string[pyarrow]",
                    na_filter=False,
                    comment=self.comment,
                    skip_blank_lines=False,
                    skipinitialspace=True,
                )
            except pd.errors.ParserError as error:
                cause = str(error).strip()
                raise InputError(f"its rows cannot be split ({cause}); look for an unclosed quote") from error
        too_long = frame.pop(self.width).str.strip(" \t\x1a") != ""
        if too_long.any():
            raise InputError(
                f"row {self.skip + 1 + too_long.idxmax()} has more than the {self.width} cells of the header; "
                f"put quotes around a cell that holds {self.delimiter!r}"
            )
        return frame
