"""Delimited text as a data frame. Arrow parses a regular file; pandas any other, more slowly, and as text."""

import codecs
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from milgpu.data.numbers import MISSING
from milgpu.data.text import open_bytes, open_text
from milgpu.runtime.errors import InputError

BLOCK_BYTES = 2**19
# A "-" begins half of all numbers, so looking for it as a missing value would slow Arrow down.
_NULLS = [mark for mark in MISSING if mark not in ("-", ".")]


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
        types = {str(index): "string" if index in text else dtype for index in range(self.width)}
        codec = codecs.lookup(self.encoding).name.removesuffix("-sig")
        try:
            with open_bytes(self.path) as file:
                table = pyarrow.csv.read_csv(
                    file,
                    pyarrow.csv.ReadOptions(
                        block_size=max(BLOCK_BYTES, 2**11 * self.width),
                        skip_rows=self.skip,
                        column_names=list(types),
                        encoding=codec,
                    ),
                    pyarrow.csv.ParseOptions(delimiter=self.delimiter, ignore_empty_lines=False),
                    pyarrow.csv.ConvertOptions(column_types=types, null_values=_NULLS, decimal_point=decimal),
                )
        except pa.ArrowInvalid:  # pandas reads it, or names the cause
            return None
        # Arrow takes a quote after a space for text, and lets an unclosed one swallow the rows below.
        for column in (column for column in table.columns if column.type == pa.string()):
            if pc.any(pc.match_substring_regex(column.unique(), r'^ +"|[\r\n]')).as_py():
                return None
        return table.to_pandas(types_mapper=pd.ArrowDtype).set_axis(range(self.width), axis=1)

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
