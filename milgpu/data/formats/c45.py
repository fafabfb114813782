"""C4.5's pair of files. A row of `.data` is the bag, the instance's name, the features and the class."""

import re
from dataclasses import replace
from pathlib import Path

import pandas as pd

from milgpu.core.dataset import Dataset
from milgpu.data.files import COMPRESSIONS, content_name, content_suffix
from milgpu.data.options import Options
from milgpu.data.tables.parsing import Delimited
from milgpu.data.tables.reader import read_table
from milgpu.data.tables.source import Source
from milgpu.data.text import find_encoding, open_text
from milgpu.runtime.errors import InputError
from milgpu.runtime.files import existing_file

OPTIONS = ("names", "encoding")


def beside(path: Path, suffix: str) -> Path:
    """The file in the same folder with another suffix, compressed or not: `musk.names` for `musk.data.gz`."""
    plain = content_name(path).with_suffix(suffix)
    return next(filter(Path.is_file, (Path(f"{plain}{ending}") for ending in ("", *COMPRESSIONS))), plain)


def read(path: Path, options: Options) -> Dataset:
    """Read a C4.5 data set, given either its `.data` file or its `.names` file."""
    if content_suffix(path) == ".names":
        names_file = path
        data_file = beside(path, ".data")
        if not data_file.is_file():
            raise InputError(f"it is a C4.5 schema, and {data_file.name} is not beside it; read the rows, with names=")
    else:
        names_file = Path(options.names or beside(path, ".names"))
        data_file = path
    attributes = _attributes(existing_file(names_file), options)
    class_column = "(class)" if "class" in attributes else "class"
    columns = [*attributes, class_column]
    source = _source(data_file, columns, options)
    return read_table(source, _with_roles(options, attributes, columns), row_labels=True)


def _with_roles(options: Options, attributes: dict[str, str], columns: list[str]) -> Options:
    """The user's options, completed with what the schema says of each column."""
    bag = options.bag or columns[0]
    label = options.label or columns[-1]
    discrete = [name for name, kind in attributes.items() if not kind.startswith(("continuous", "ignore"))]

    unused = [name for name, kind in attributes.items() if kind.startswith("ignore")]
    if options.bag is None and columns[1] in discrete:  # the instance's name
        unused.append(columns[1])
    unused = [name for name in unused if name != bag and name not in options.keep]
    ignore = (*options.ignore, *unused)

    not_features = (bag, label, options.instance_label, options.group, *ignore)
    discrete_features = [name for name in discrete if name not in not_features]
    categorical = (*options.categorical, *discrete_features)
    return replace(options, bag=bag, label=label, ignore=ignore, categorical=categorical)


def _source(path: Path, columns: list[str], options: Options) -> Source:
    """The rows of a `.data` file, without the full stop that may follow the class."""
    file = Delimited(path, find_encoding(path, options.encoding), ",", 0, len(columns), comment="|")
    last = len(columns) - 1

    def load(text: set[int], decimal: str, dtype: str) -> pd.DataFrame:
        frame = file.load(text, decimal, dtype)
        short = (frame[last] == "") & (frame[1] != "")
        if short.any():
            raise InputError(f"row {short.idxmax()} has fewer than the {len(columns)} values that the schema names")
        frame[last] = frame[last].str.strip().str.removesuffix(".")
        return frame

    return Source(columns, load)


def _attributes(path: Path, options: Options) -> dict[str, str]:
    """The kind of each attribute in a `.names` file, by name."""
    with open_text(path, find_encoding(path, options.encoding)) as file:
        text = re.sub(r"\|.*", "", file.read())  # `|` begins a comment
    # An entry ends at a full stop before white space, or where a line begins with the next `name:`.
    entries = re.split(r"\.(?:\s+|$)|\n(?=[^\n,:]+:)", text)
    attributes = {}
    for entry in entries[1:]:  # the first lists the classes
        if not entry.strip():
            continue
        name, colon, kind = entry.partition(":")
        name = name.strip()
        if not colon or name in attributes:
            raise InputError(f"{path.name} is not a C4.5 schema: {entry.strip()[:40]!r} is no new `name: kind.`")
        attributes[name] = kind.strip().lower()
    if len(attributes) < 2:
        raise InputError(f"{path.name} is not a C4.5 schema of bags: it needs a bag attribute and a feature")
    return attributes
