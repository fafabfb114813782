"""Opening text files as people save them: gzipped or not, in any of the usual encodings."""

import codecs
import gzip
import io
import logging
from pathlib import Path
from typing import IO

from milgpu.runtime.errors import InputError

log = logging.getLogger(__name__)
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file for reading bytes, and decompress it if it is gzipped."""
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")  # type: ignore[return-value]


def open_text(path: Path, encoding: str) -> IO[str]:
    """Open a file, gzipped or not, as text in which every kind of line end reads as a newline."""
    return io.TextIOWrapper(open_bytes(path), encoding)


def find_encoding(path: Path, given: str | None = None) -> str:
    """Find a text file's encoding.

    A byte-order mark decides. Without one it is UTF-16 if many bytes are zero, UTF-8 if the whole file is valid as
    that, and otherwise Windows-1252.

    Parameters
    ----------
    path : Path
    given : str, optional
        The user's choice, which is only checked.

    Returns
    -------
    str
        The name of a codec.
    """
    if given is not None:
        try:
            return "utf-8-sig" if codecs.lookup(given).name == "utf-8" else given
        except LookupError as error:
            raise InputError(f"there is no encoding {given!r}; try utf-8, utf-16 or cp1252") from error
    with open_bytes(path) as file:
        head = file.read(2**16)
        for mark, encoding in _BYTE_ORDER_MARKS:
            if head.startswith(mark):
                return encoding
        # In UTF-16, every other byte of Latin text is zero.
        even_zeros = head[::2].count(0)
        odd_zeros = head[1::2].count(0)
        if max(even_zeros, odd_zeros) > len(head) / 4 and min(even_zeros, odd_zeros) < len(head) / 20:
            return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"
        if even_zeros or odd_zeros:
            raise InputError("it is not text, nor any other format that milgpu reads; save it as CSV")
        if _is_utf8(head, file):
            return "utf-8"
    log.info("%s is not UTF-8, so it is read as Windows-1252; encoding= names another", path.name)
    return "cp1252"


def _is_utf8(head: bytes, rest: IO[bytes]) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    block = head
    try:
        while block:
            unfinished_character, _ = decoder.getstate()
            if unfinished_character or not block.isascii():
                decoder.decode(block)
            block = rest.read(2**20)
    except UnicodeDecodeError:
        return False
    return True
