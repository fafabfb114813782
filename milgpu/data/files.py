"""What kind of file a path is, and errors that begin with its name."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from milgpu.data.text import open_bytes
from milgpu.runtime.errors import InputError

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
