"""Opening text files as people save them: compressed or not, in any of the usual encodings."""

import codecs
import gzip
import io
import logging
import zipfile
from functools import partial
from pathlib import Path
from typing import IO

from milgpu.runtime.errors import InputError, listed

log = logging.getLogger(__name__)
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
SAMPLE_BYTES = 2**18
_GZIP = b"\x1f\x8b"
_ZIP = b"PK\x03\x04"


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


def is_compressed(path: Path) -> bool:
    """Whether a file is gzipped or zipped, whatever its name."""
    return _first_bytes(path).startswith((_GZIP, _ZIP))


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file for reading bytes. Of a gzipped or zipped file, these are its content's."""
    if not is_compressed(path):
        return path.open("rb")
    if _first_bytes(path).startswith(_GZIP):
        return gzip.open(path)  # type: ignore[return-value]
    with zipfile.ZipFile(path) as archive:
        files = [name for name in archive.namelist() if not name.endswith("/") and not Path(name).name.startswith(".")]
        if len(files) != 1:
            raise InputError(f"it is an archive of {len(files)} files ({listed(files)}); unpack it, and name one")
        return archive.open(files[0])


def open_text(path: Path, encoding: str) -> IO[str]:
    """Open a file as text in which every kind of line end reads as a newline."""
    return io.TextIOWrapper(open_bytes(path), encoding)


def find_encoding(path: Path, given: str | None = None) -> str:
    """The name of a file's codec: the one that is given, or what chardet makes of its first block that is not ASCII."""
    if given is not None:
        try:
            return "utf-8-sig" if codecs.lookup(given).name == "utf-8" else given
        except LookupError as error:
            raise InputError(f"there is no encoding {given!r}; try utf-8, utf-16 or cp1252") from error
    with open_bytes(path) as file:
        for block in iter(partial(file.read, SAMPLE_BYTES), b""):
            if not block.isascii() or b"\0" in block:
                return _detect(block, path)
    return "utf-8"


def _detect(block: bytes, path: Path) -> str:
    import chardet

    encoding = chardet.detect(block, max_bytes=len(block), include_encodings=ENCODINGS)["encoding"]
    if encoding is None:
        raise InputError("it is not text, nor any other format that milgpu reads; save it as CSV")
    log.info("%s is read as %s; encoding= names another", path.name, encoding)
    return encoding
