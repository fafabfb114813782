"""The rows of delimited text, block by block.

pandas parses the first block, and any that is untidy. `regular.py` parses the rest, with the column types that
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

FIRST_BLOCK, BLOCK = 2**21, 2**22  # bytes
AHEAD = 3
Opener = Callable[[], IO[str]]


def chunks(
    opener: Opener, delimiter: str, skip: int, width: int, text: set[int], decimal: str, comment: str | None = None
) -> Iterator[pd.DataFrame]:
    """The rows below line `skip`, for a `Source`. Threads parse a few blocks ahead of the caller."""
    numeric, plain = None, delimiter.isascii() and delimiter not in (" ", decimal)

    def try_regular(block: bytes, numeric: np.ndarray | None) -> pd.DataFrame | None:
        if numeric is None or not plain or (comment and comment.encode() in block):
            return None
        from milgpu.data.tables import regular  # loads numba, which a small file is spared

        return regular.parse(block, delimiter, numeric, decimal)

    with opener() as file, ThreadPoolExecutor(2) as pool:
        blocks = _blocks(file, skip)
        coming = deque((block, pool.submit(try_regular, block, None)) for block in islice(blocks, 1))
        while coming:
            block, attempt = coming.popleft()
            if (frame := attempt.result()) is None:
                frame = _parse(block.decode("utf-8-sig"), delimiter, width, text, decimal, comment, skip + 1)
                numeric = np.array([dtype.kind in "iuf" for dtype in frame.dtypes])
            coming += [(more, pool.submit(try_regular, more, numeric)) for more in islice(blocks, AHEAD - len(coming))]
            frame.index = pd.RangeIndex(skip + 1, skip + 1 + len(frame))
            skip += len(frame)
            yield frame


def _blocks(file: IO[str], skip: int) -> Iterator[bytes]:
    """Whole lines in UTF-8, with bare newlines. A block does not end inside quotes."""
    source: Any = file
    if isinstance(file, io.TextIOWrapper) and file.encoding.startswith("utf-8"):
        head = file.buffer.peek(4096)
        if b"\n" in head and head[:-1].count(b"\r") == head.count(b"\r\n"):
            source = file.buffer  # its bytes will do as they are

    def utf8(piece: str | bytes) -> bytes:
        return piece.encode() if isinstance(piece, str) else piece

    for _ in range(skip):
        source.readline()
    size = FIRST_BLOCK
    while first := utf8(source.read(size)):
        pieces, size = [first, utf8(source.readline())], BLOCK
        quotes = sum(piece.count(b'"') for piece in pieces if b'"' in piece)
        while quotes % 2 and len(pieces) < 1000 and (line := utf8(source.readline())):
            pieces.append(line)
            quotes += line.count(b'"')
        block = b"".join(pieces)
        yield block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block


def _parse(
    block: str, delimiter: str, width: int, text: set[int], decimal: str, comment: str | None, first_row: int
) -> pd.DataFrame:
    # pandas takes its width from the first line, and may cut a longer row short without a word. So the first line
    # is ours, with one column to spare in which such a row shows.
    places = range(width + 1)
    try:
        frame = pd.read_csv(
            io.StringIO(delimiter.join(map(str, places)) + "\n" + block),
            sep=r"\s+" if delimiter == " " else delimiter,
            header=0,
            names=places,
            usecols=places,
            index_col=False,
            dtype=dict.fromkeys(text, object),
            keep_default_na=False,
            na_values={place: [""] if place in text else MISSING for place in places},
            decimal=decimal,
            comment=comment,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise InputError(f"its rows cannot be split ({str(error).strip()}); look for an unclosed quote") from error
    if (spare := frame.pop(width).dropna().map(tidy) != "").any():
        raise InputError(
            f"row {first_row + spare.idxmax()} has more than the {width} cells of the header; "
            f"put quotes round a cell that holds {delimiter!r}"
        )
    return frame
