"""`read`: finds a file's format, and hands the file to that format's module."""

import importlib
import inspect
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from milgpu.core.dataset import Dataset
from milgpu.data.assembly import without_label_copies
from milgpu.data.options import ROLES, Options
from milgpu.data.public.uci import TABLES
from milgpu.data.text import find_encoding, open_text
from milgpu.runtime.errors import InputError
from milgpu.runtime.files import existing_file

FORMATS = {
    "csv": "delimited",
    "xlsx": "xlsx",
    "parquet": "parquet",
    "arff": "arff",
    "c45": "c45",
    "mill": "mill",
    "uci_mi": "uci_mi",
    "mat": "matlab",
    "npz": "npz",
}
_BY_SUFFIX = {
    ".xlsx": "xlsx", ".xlsm": "xlsx", ".parquet": "parquet", ".pq": "parquet", ".arff": "arff", ".names": "c45",
    ".mat": "mat", ".npz": "npz",
}  # fmt: skip
_REFUSED = {
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), "milgpu opens no pickle, since one can run code; save it as .npz"),
    **dict.fromkeys((".xls", ".ods", ".numbers"), "this kind of workbook cannot be read; save it as .xlsx or CSV"),
    ".npy": "a bare array does not say which rows form a bag; save it as .npz, with bag_ids and labels",
}
_NEEDS_THE_CATALOGUE = {
    **{file: "uci" for table in TABLES.values() for file in table.files},
    **{f"hja_birdsong_{part}.txt": "birds" for part in ("features", "bag_labels", "instance_labels", "class_names")},
    "sival.mat": "sival",
}
_SPECIFIC = ("features", "delimiter", "decimal", "encoding", "sheet", "names")
_FOR_COLUMNS = ("ignore", "categorical")


def read(path: str | os.PathLike[str], **options: Any) -> Dataset:
    """Read bags from a table (CSV, TSV, gzip, xlsx, Parquet), ARFF, C4.5, MILL, `uci-mi` text, `.mat` or `.npz`.

    A folder is read as slides, with the options of `docs/slides.md`.

    The usual column names are found unaided, and the logger `milgpu` says what was taken for what.

    Parameters
    ----------
    bag, label, instance_label, group : the columns (or variables) with these roles.
    labels : a second table, with a row for each bag; `label` and `group` may then name its columns.
    weight : the column with a weight for each bag, in the data or in `labels`. It is never guessed.
    positive : the label of the positive class, where the labels do not say.
    ignore, keep, categorical : columns to leave out; to keep although they look like ids or labels; to code one-hot.
    impute : "mean" or "median", to allow missing values. A learner fills them from its training bags.
    like : a fitted model, so that the file is read as its training data were.
    format, delimiter, decimal, encoding, sheet, names, features, dtype : see `docs/data.md`.
    """
    if options.get("format") == "slides" or Path(path).expanduser().is_dir():
        return _read_slides(path, {name: value for name, value in options.items() if value is not None})
    given, path = Options.of(options), existing_file(path)
    with _naming(path):
        name = given.format or _find_format(path, given)
        module = _module(name)
        unfit = [option for option in _SPECIFIC if option not in module.OPTIONS]
        unfit += {"mat": _FOR_COLUMNS, "npz": _FOR_COLUMNS, "mill": (*_FOR_COLUMNS, *ROLES)}.get(name, ())
        if given.weight and not given.labels and name in ("mat", "npz", "mill"):
            raise InputError(f"weight= does not apply to the format {name}, unless it names a column of labels=")
        for_labels = ("label", "group", "decimal") if given.weight else ("label", "group")
        for option in unfit:
            if getattr(given, option) and not (given.labels and option in for_labels):
                raise InputError(f"{option}= does not apply to the format {name}")
        data = module.read(path, given)
    if given.labels is not None:
        from milgpu.data.tables.reader import with_label_table

        with _naming(table := existing_file(given.labels)):
            source = _module(_BY_SUFFIX.get(table.suffix.lower(), "csv"))
            if not hasattr(source, "source"):
                raise InputError("labels= must be a CSV, xlsx or Parquet table")
            data = with_label_table(data, source.source(table, Options()), given)
    with _naming(path):
        return without_label_copies(data, given)


def _read_slides(path: str | os.PathLike[str], options: dict[str, Any]) -> Dataset:
    from milgpu.data.slides.reader import read_slides

    options.pop("format", None)
    known = list(inspect.signature(read_slides).parameters)[1:]
    if unknown := [name for name in options if name not in known]:
        raise InputError(f"{path} is a folder of slides, which takes {', '.join(known)}, and not {unknown[0]}")
    return read_slides(path, **options)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Put the file's name before a reader's complaint."""
    try:
        yield
    except InputError as error:
        if name := _NEEDS_THE_CATALOGUE.get(path.name):
            raise InputError(f"{path.name} is part of a public set: use dataset={name}, or fetch({name!r})") from error
        raise InputError(f"{path.name}: {error}") from error
    except UnicodeError as error:
        raise InputError(f"{path.name}: its text cannot be decoded ({error}); name its encoding=") from error
    except (EOFError, OSError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path.name}: it is cut short or damaged ({error}); copy it again") from error


def _module(name: str) -> ModuleType:
    if name not in FORMATS:
        raise InputError(f"format must be one of {', '.join(FORMATS)}; got {name!r}")
    return importlib.import_module(f"milgpu.data.formats.{FORMATS[name]}")


def _find_format(path: Path, options: Options) -> str:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _REFUSED:
        raise InputError(_REFUSED[suffix])
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    with path.open("rb") as file:
        magic = file.read(4)
    if found := {b"PK\x03\x04": "xlsx", b"PAR1": "parquet"}.get(magic):
        return found
    if suffix in (".csv", ".tsv"):
        return "csv"
    with open_text(path, find_encoding(path, options.encoding)) as file:
        lines = [line.strip() for line in islice(file, 200) if line.strip()]
    rows = [line for line in lines if not line.startswith("%")]
    if rows and rows[0].lower().startswith("@relation"):
        return "arff"
    if options.names or (suffix in (".data", ".test") and _module("c45").beside(path, ".names").is_file()):
        return "c45"
    sparse = [re.fullmatch(r"([^,]*,){2}[^,:]*(,\s*-?\d+:[^,:]+)*,?", row) for row in rows[:20]]
    if sparse and all(sparse) and any(match and match[2] for match in sparse):
        return "mill"
    if rows and re.fullmatch(r"[^\s,;]+\s+-?[01]\s+[^\s,;]+\s+-?[01](\s+[^\s,;]+)+", rows[0]):
        return "uci_mi"
    return "csv"
