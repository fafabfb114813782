"""The rows of delimited text, block by block.

pandas parses the first block, and any that is not regular. `regular.py` parses the rest, with the column types that
pandas found.
"""

import io
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import IO, Any

import numpy as np
import pandas as pd

from milgpu.data.numbers import MISSING, tidy
from milgpu.runtime.errors import InputError

FIRST_BLOCK = 2**21  # bytes
BLOCK = 2**22  # bytes
AHEAD = 3  # blocks that are parsed before the caller asks for them
Opener = Callable[[], IO[str]]


def chunks(
    opener: Opener, delimiter: str, skip: int, width: int, text: set[int], decimal: str, comment: str | None = None
) -> Iterator[pd.DataFrame]:
    """Read delimited text in chunks, for a `Source`. Threads parse a few blocks ahead of the caller.

    Parameters
    ----------
    opener : callable
        Opens the text.
    delimiter : str
        One character. A space stands for any white space.
    skip : int
        The number of lines above the first row.
    width : int
        The number of columns.
    text : set of int
        The columns to keep as typed.
    decimal : {".", ","}
    comment : str, optional
        A character that begins a comment.

    Yields
    ------
    DataFrame of shape (rows, width)
        Its index is the row's number in the file, from 1.
    """
    simple_delimiter = delimiter.isascii() and delimiter not in (" ", decimal)

    def try_regular(block: bytes, numeric: np.ndarray | None) -> pd.DataFrame | None:
        if numeric is None or not simple_delimiter or (comment and comment.encode() in block):
            return None
        from milgpu.data.tables import regular  # loads numba, which a small file does not need

        return regular.parse(block, delimiter, numeric, decimal)

    numeric = None  # which columns hold numbers, once pandas has seen a block
    first_row = skip + 1
    with opener() as file, ThreadPoolExecutor(2) as pool:
        blocks = _blocks(file, skip)
        pending = deque((block, pool.submit(try_regular, block, None)) for block in islice(blocks, 1))
        while pending:
            block, attempt = pending.popleft()
            frame = attempt.result()
            if frame is None:
                frame = _parse(block.decode("utf-8-sig"), delimiter, width, text, decimal, comment, first_row)
                numeric = np.array([dtype.kind in "iuf" for dtype in frame.dtypes])
            for later in islice(blocks, AHEAD - len(pending)):
                pending.append((later, pool.submit(try_regular, later, numeric)))
            frame.index = pd.RangeIndex(first_row, first_row + len(frame))
            first_row += len(frame)
            yield frame


def _blocks(file: IO[str], skip: int) -> Iterator[bytes]:
    """Whole lines in UTF-8, with bare newlines. A block does not end inside quotes."""
    stream = _bytes_if_possible(file)
    for _ in range(skip):
        stream.readline()
    size = FIRST_BLOCK
    while True:
        start = _utf8(stream.read(size))
        if not start:
            return
        size = BLOCK
        block = _with_rest_of_row(start, stream)
        if b"\r" in block:
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        yield block


def _bytes_if_possible(file: IO[str]) -> IO[Any]:
    """The bytes under a text file, to save decoding them, if they are UTF-8 and their lines end in a newline."""
    if isinstance(file, io.TextIOWrapper) and file.encoding.startswith("utf-8"):
        head = file.buffer.peek(4096)
        if b"\n" in head and head[:-1].count(b"\r") == head.count(b"\r\n"):
            return file.buffer
    return file


def _with_rest_of_row(start: bytes, stream: IO[Any]) -> bytes:
    """`start` and the rest of its last line, and further lines while a quote is open."""
    parts = [start, _utf8(stream.readline())]
    quotes = sum(part.count(b'"') for part in parts if b'"' in part)  # `in` is much faster than `count`
    while quotes % 2 and len(parts) < 1000:
        line = _utf8(stream.readline())
        if not line:
            break
        parts.append(line)
        quotes += line.count(b'"')
    return b"".join(parts)


def _utf8(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


def _parse(
    block: str, delimiter: str, width: int, text: set[int], decimal: str, comment: str | None, first_row: int
) -> pd.DataFrame:
    # pandas takes its width from the first line, and may silently cut a longer row short. So the first line is ours,
    # with one spare column in which such a row shows.
    columns = range(width + 1)
    header = delimiter.join(map(str, columns))
    try:
        frame = pd.read_csv(
            io.StringIO(header + "\n" + block),
            sep=r"\s+" if delimiter == " " else delimiter,
            header=0,
            names=columns,
            usecols=columns,
            index_col=False,
            dtype=dict.fromkeys(text, object),
            keep_default_na=False,
            na_values={column: [""] if column in text else MISSING for column in columns},
            decimal=decimal,
            comment=comment,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise InputError(f"its rows cannot be split ({str(error).strip()}); look for an unclosed quote") from error
    too_long = frame.pop(width).dropna().map(tidy) != ""
    if too_long.any():
        raise InputError(
            f"row {first_row + too_long.idxmax()} has more than the {width} cells of the header; "
            f"put quotes around a cell that holds {delimiter!r}"
        )
    return frame
