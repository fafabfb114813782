"""Opening files as people save them: of any kind, compressed or not, and as text in any of the usual encodings."""

import bz2
import codecs
import gzip
import io
import logging
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from milgpu.runtime.errors import InputError, listed
from milgpu.runtime.limits import check_unpacked

log = logging.getLogger(__name__)
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
SAMPLE_BYTES = 2**24  # from which the encoding is judged
COMPRESSIONS = (".gz", ".zip", ".bz2", ".xz")
_BY_SUFFIX = {
    ".xlsx": "xlsx", ".xlsm": "xlsx", ".parquet": "parquet", ".pq": "parquet", ".arff": "arff", ".names": "c45",
    ".mat": "mat", ".npz": "npz", ".h5ad": "anndata",
}  # fmt: skip
_REFUSED = {
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), "milgpu opens no pickle, since one can run code; save it as .npz"),
    **dict.fromkeys((".xls", ".ods", ".numbers"), "this kind of workbook cannot be read; save it as .xlsx or CSV"),
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar", ".zst"), "this kind of archive cannot be read; unpack it first"),
    ".npy": "a bare array does not say which rows form a bag; save it as .npz, with bag_ids and labels",
}


def _only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    files = [name for name in archive.namelist() if not name.endswith("/") and not Path(name).name.startswith(".")]
    if len(files) != 1:
        raise InputError(f"it is an archive of {len(files)} files ({listed(files)}); unpack it, and name one")
    if archive.getinfo(files[0]).flag_bits & 1:
        raise InputError("it is locked with a password; unpack it first")
    return archive.open(files[0])


_BY_FIRST_BYTES = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open, b"PK\3\4": _only_member}


def unpacker(path: Path) -> Any:
    """The function that unpacks a compressed file, whatever its name. None for any other, as for xlsx and npz."""
    with path.open("rb") as file:
        first_bytes = file.read(8)
    found = next((own for start, own in _BY_FIRST_BYTES.items() if re.match(start, first_bytes)), None)
    if found is _only_member:
        with zipfile.ZipFile(path) as archive:
            if any(name == "[Content_Types].xml" or name.endswith(".npy") for name in archive.namelist()):
                return None
    return found


@lru_cache
def _check_size(path: Path, *version: int) -> None:
    """Unpack a file without keeping anything, since the size that it states may be false."""
    size = 0
    with path.open("rb") as file, unpacker(path)(file) as content:
        while block := content.read(2**20):
            size += len(block)
            check_unpacked(file.tell(), size, "unpack it first")


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for reading bytes. Of a compressed file, these are its content's."""
    unpack = unpacker(path)
    if unpack:
        _check_size(path, path.stat().st_size, path.stat().st_mtime_ns)
    with path.open("rb") as file:
        yield unpack(file) if unpack else file


def seekable(path: Path) -> Path | IO[bytes]:
    """What the reader of a binary format is given: the path, or a compressed file's content in memory."""
    with open_bytes(path) as file:
        return io.BytesIO(file.read()) if unpacker(path) else path


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[IO[str]]:
    """Open a file as text in which every kind of line end reads as a newline. The encoding is found, if need be."""
    with open_bytes(path) as file, io.TextIOWrapper(file, find_encoding(path, encoding)) as text:
        yield text


def numbered_lines(path: Path, encoding: str | None, comment: str | tuple[str, ...] = ()) -> Iterator[tuple[int, str]]:
    """A file's lines that are neither blank nor begin with `comment`, stripped, each with its number from 1."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(map(str.strip, file), 1):
            if line and not line.startswith(comment):
                yield number, line


def find_encoding(path: Path, given: str | None = None) -> str:
    """The name of a file's codec: the one that is given, or what chardet makes of the file."""
    if given is not None:
        try:
            return "utf-8-sig" if codecs.lookup(given).name == "utf-8" else given
        except LookupError as error:
            raise InputError(f"there is no encoding {given!r}; try utf-8, utf-16 or cp1252") from error
    import chardet

    with open_bytes(path) as file:
        sample = file.read(SAMPLE_BYTES + 4)  # so that chardet sees that a letter at the end goes on
    found = chardet.detect(sample, max_bytes=SAMPLE_BYTES, include_encodings=ENCODINGS)["encoding"]
    if found is None:
        raise InputError(
            "it is not text, nor any other format that milgpu reads; save it as CSV, or if it is text with control "
            "characters, remove them or name its encoding="
        )
    if found == "ascii":
        return "utf-8"
    log.info("%s is read as %s; encoding= names another", path.name, found)
    return found


def content_name(path: Path) -> Path:
    """The path without the suffix of a compression: `a.csv` for `a.csv.zip`."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def content_suffix(path: Path) -> str:
    """The suffix in lower case, without that of a compression: `.csv` for `a.CSV.zip`."""
    return content_name(path).suffix.lower()


def table_format(path: Path) -> str | None:
    """A file's format, by its suffix or else by its first bytes; None for text whose lines must decide."""
    suffix = content_suffix(path)
    if suffix in _REFUSED:
        raise InputError(_REFUSED[suffix])
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    with open_bytes(path) as file:
        by_content = {b"PAR1": "parquet", b"PK\x03\x04": "xlsx"}.get(file.read(4))
    return by_content or ("csv" if suffix in (".csv", ".tsv") else None)


@contextmanager
def errors_named(name: str) -> Iterator[None]:
    """Turn a reader's failure into an `InputError` that begins with the name of its file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except UnicodeError as error:
        raise InputError(
            f"{name}: its text cannot be decoded ({error}); name its encoding, as in encoding=cp1252"
        ) from error
    except (EOFError, OSError, NotImplementedError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{name}: it is cut short or damaged ({error}); copy it again") from error
