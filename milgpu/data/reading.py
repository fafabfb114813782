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

# Each format's module in `milgpu.data.formats`.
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
_BY_FIRST_BYTES = {b"PK\x03\x04": "xlsx", b"PAR1": "parquet"}
_REFUSED = {
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), "milgpu opens no pickle, since one can run code; save it as .npz"),
    **dict.fromkeys((".xls", ".ods", ".numbers"), "this kind of workbook cannot be read; save it as .xlsx or CSV"),
    ".npy": "a bare array does not say which rows form a bag; save it as .npz, with bag_ids and labels",
}
# Files that only `fetch` can make sense of, each with the name of its public data set.
_NEEDS_THE_CATALOGUE = {
    **{file: "uci" for table in TABLES.values() for file in table.files},
    **{f"hja_birdsong_{part}.txt": "birds" for part in ("features", "bag_labels", "instance_labels", "class_names")},
    "sival.mat": "sival",
}
# A format takes one of these options only if its module lists it in `OPTIONS`.
_FORMAT_OPTIONS = ("features", "delimiter", "decimal", "encoding", "sheet", "names")
# The formats without named columns, and the options that they therefore refuse.
_WITHOUT_COLUMNS = {
    "mat": ("ignore", "categorical"),
    "npz": ("ignore", "categorical"),
    "mill": ("ignore", "categorical", *ROLES),
}
_MILL_ROW = re.compile(r"([^,]*,){2}[^,:]*(?P<pair>,\s*-?\d+:[^,:]+)*,?")  # instance,bag,label,index:value,...
_UCI_MI_ROW = re.compile(r"[^\s,;]+\s+-?[01]\s+[^\s,;]+\s+-?[01](\s+[^\s,;]+)+")  # bag label instance label ...


def read(path: str | os.PathLike[str], **options: Any) -> Dataset:
    """Read bags from a table (CSV, TSV, gzip, xlsx, Parquet), ARFF, C4.5, MILL, `uci-mi` text, `.mat` or `.npz`.

    The usual column names are found unaided, and the logger `milgpu` says what was taken for what.
    `docs/data.md` lists those names and the layout of each format.

    Parameters
    ----------
    path : str or path
        A file, or a folder of slides. A folder takes the options of `milgpu.data.slides.reader.read_slides`.
    bag, label, instance_label, group : str, optional
        The columns with these roles. In `.mat` and `.npz` files they name variables.
    weight : str, optional
        The column with a weight for each bag, in the data or in `labels`. It is never guessed.
    labels : str or path, optional
        A second table, with a row for each bag. `label`, `group` and `weight` may then name its columns.
    positive : optional
        The label of the positive class, where the labels do not say.
    ignore : str or list of str, optional
        Columns to leave out.
    keep : str or list of str, optional
        Columns to keep although they look like ids or labels.
    categorical : str or list of str, optional
        Columns to code one-hot although they hold numbers.
    impute : {"mean", "median"}, optional
        Allow missing values. A learner fills them from its training bags.
    like : fitted model or Schema, optional
        Read the file as the training data were read. Their column of weights is skipped, unless `weight` names it.
    format : {"csv", "xlsx", "parquet", "arff", "c45", "mill", "uci_mi", "mat", "npz", "slides"}, optional
        By default it is found from the name and the content.
    delimiter, decimal, encoding : str, optional
        How text is written, such as "semicolon", "comma" and "cp1252". By default they are found from the content.
    sheet : str, optional
        The sheet of a workbook. The default is the largest visible one.
    names : str or path, optional
        C4.5's `.names` file. The default is the one beside the data.
    features : str, optional
        The variable of a `.mat` or `.npz` file that holds the features.
    dtype : {"float32", "float64"}, default="float32"
        The type of the features.

    Returns
    -------
    Dataset
    """
    if options.get("format") == "slides" or Path(path).expanduser().is_dir():
        return _read_slides(path, options)
    given = Options.of(options)
    path = existing_file(path)
    with _errors_named_after(path):
        format_name = given.format or _find_format(path, given)
        _check_options_apply(format_name, given)
        data = _module(format_name).read(path, given)
    if given.labels is not None:
        data = _join_label_table(data, existing_file(given.labels), given)
    with _errors_named_after(path):
        return without_label_copies(data, given)


def _read_slides(path: str | os.PathLike[str], options: dict[str, Any]) -> Dataset:
    from milgpu.data.slides.reader import read_slides

    given = {name: value for name, value in options.items() if value is not None and name != "format"}
    known = list(inspect.signature(read_slides).parameters)[1:]
    for name in given:
        if name not in known:
            raise InputError(f"{path} is a folder of slides, which takes {', '.join(known)}, and not {name}")
    return read_slides(path, **given)


def _join_label_table(data: Dataset, path: Path, options: Options) -> Dataset:
    from milgpu.data.tables.reader import with_label_table

    with _errors_named_after(path):
        module = _module(_BY_SUFFIX.get(path.suffix.lower(), "csv"))
        if not hasattr(module, "source"):
            raise InputError("labels= must be a CSV, xlsx or Parquet table")
        return with_label_table(data, module.source(path, Options()), options)


def _check_options_apply(format_name: str, options: Options) -> None:
    """Refuse an option that would have no effect on this format."""
    if options.weight and not options.labels and format_name in _WITHOUT_COLUMNS:
        raise InputError(f"weight= does not apply to the format {format_name}, unless it names a column of labels=")
    accepted = set(_module(format_name).OPTIONS)
    if options.labels:  # then these may be meant for that table
        accepted |= {"label", "group"}
        if options.weight:
            accepted.add("decimal")
    for option in (*_FORMAT_OPTIONS, *_WITHOUT_COLUMNS.get(format_name, ())):
        if option not in accepted and getattr(options, option):
            raise InputError(f"{option}= does not apply to the format {format_name}")


@contextmanager
def _errors_named_after(path: Path) -> Iterator[None]:
    """Turn a reader's failure into an `InputError` that begins with the file's name."""
    try:
        yield
    except InputError as error:
        if path.name in _NEEDS_THE_CATALOGUE:
            name = _NEEDS_THE_CATALOGUE[path.name]
            raise InputError(f"{path.name} is part of a public set: use dataset={name}, or fetch({name!r})") from error
        raise InputError(f"{path.name}: {error}") from error
    except UnicodeError as error:
        raise InputError(f"{path.name}: its text cannot be decoded ({error}); name its encoding=") from error
    except (EOFError, OSError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path.name}: it is cut short or damaged ({error}); copy it again") from error


def _module(format_name: str) -> ModuleType:
    if format_name not in FORMATS:
        raise InputError(f"format must be one of {', '.join(FORMATS)}; got {format_name!r}")
    return importlib.import_module(f"milgpu.data.formats.{FORMATS[format_name]}")


def _find_format(path: Path, options: Options) -> str:
    """By the suffix, else by the first bytes, else by the first lines."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _REFUSED:
        raise InputError(_REFUSED[suffix])
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    with path.open("rb") as file:
        first_bytes = file.read(4)
    if first_bytes in _BY_FIRST_BYTES:
        return _BY_FIRST_BYTES[first_bytes]
    if suffix in (".csv", ".tsv"):
        return "csv"
    return _find_text_format(path, suffix, options)


def _find_text_format(path: Path, suffix: str, options: Options) -> str:
    with open_text(path, find_encoding(path, options.encoding)) as file:
        lines = [line.strip() for line in islice(file, 200)]
    rows = [line for line in lines if line and not line.startswith("%")]
    if rows and rows[0].lower().startswith("@relation"):
        return "arff"
    if options.names or (suffix in (".data", ".test") and _module("c45").beside(path, ".names").is_file()):
        return "c45"
    matches = [_MILL_ROW.fullmatch(row) for row in rows[:20]]
    if all(matches) and any(match and match["pair"] for match in matches):
        return "mill"
    if rows and _UCI_MI_ROW.fullmatch(rows[0]):
        return "uci_mi"
    return "csv"
