"""Opening text files as people save them: gzipped or not, in any of the usual encodings."""

import codecs
import gzip
import io
import logging
from pathlib import Path
from typing import IO

from milgpu.runtime.errors import InputError

log = logging.getLogger(__name__)
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")  # type: ignore[return-value]


def open_text(path: Path, encoding: str) -> IO[str]:
    """Every kind of line end reads as a newline."""
    return io.TextIOWrapper(open_bytes(path), encoding)


def find_encoding(path: Path, given: str | None = None) -> str:
    """By the byte-order mark; else UTF-16 if many bytes are zero; else UTF-8 if all of it is; else Windows-1252."""
    if given is not None:
        try:
            return "utf-8-sig" if codecs.lookup(given).name == "utf-8" else given
        except LookupError as error:
            raise InputError(f"there is no encoding {given!r}; try utf-8, utf-16 or cp1252") from error
    with open_bytes(path) as file:
        block = file.read(2**16)
        for mark, encoding in _MARKS:
            if block.startswith(mark):
                return encoding
        even, odd = block[::2].count(0), block[1::2].count(0)
        if max(even, odd) > len(block) / 4 and min(even, odd) < len(block) / 20:
            return "utf-16-be" if even > odd else "utf-16-le"
        if even + odd:
            raise InputError("it is not text, nor any other format that milgpu reads; save it as CSV")
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            while block:
                if not block.isascii() or decoder.getstate()[0]:
                    decoder.decode(block)
                block = file.read(2**20)
        except UnicodeDecodeError:
            log.info("%s is not UTF-8, so it is read as Windows-1252; encoding= names another", path.name)
            return "cp1252"
    return "utf-8"
