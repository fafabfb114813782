"""C4.5's pair of files. A row of `.data` is the bag, the instance's name, the features and the class."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from milgpu.core.dataset import Dataset
from milgpu.data.options import Options
from milgpu.data.tables.blocks import chunks
from milgpu.data.tables.reader import read_table
from milgpu.data.tables.source import Source
from milgpu.data.text import find_encoding, open_text
from milgpu.runtime.errors import InputError
from milgpu.runtime.files import existing_file

OPTIONS = ("names", "encoding")


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(Path(path.name.removesuffix(".gz")).stem + suffix)


def read(path: Path, options: Options) -> Dataset:
    names = options.names or beside(path, ".names")
    if path.suffix.lower() == ".names":
        names, path = path, beside(path, ".data")
        if not path.is_file():
            raise InputError(f"it is a C4.5 schema, and {path.name} is not beside it; read the rows, with names=")
    attributes = _attributes(existing_file(names), options)
    columns = [*attributes, "class" if "class" not in attributes else "(class)"]
    discrete = [name for name, kind in attributes.items() if not kind.startswith(("continuous", "ignore"))]
    ignored = [name for name, kind in attributes.items() if kind.startswith("ignore")]
    if options.bag is None and columns[1] in discrete:
        ignored.append(columns[1])
    bag, label = options.bag or columns[0], options.label or columns[-1]
    ignore = (*options.ignore, *(name for name in ignored if name not in (*options.keep, bag)))
    roles = (bag, label, options.instance_label, options.group, *ignore)
    categorical = (*options.categorical, *(name for name in discrete if name not in roles))
    rows = partial(chunks, partial(open_text, path, find_encoding(path, options.encoding)), ",", 0, len(columns))

    def without_stops(text: set[int], decimal: str) -> Iterator[pd.DataFrame]:
        last = len(columns) - 1
        for frame in rows(text | {last}, decimal, comment="|"):
            if (short := frame[last].isna() & frame[1].notna()).any():
                raise InputError(f"row {short.idxmax()} has fewer than the {len(columns)} values that the schema names")
            frame[last] = frame[last].astype("string").str.strip().str.removesuffix(".")
            yield frame

    options = replace(options, bag=bag, label=label, ignore=ignore, categorical=categorical)
    return read_table(Source(columns, without_stops), options, row_labels=True)


def _attributes(path: Path, options: Options) -> dict[str, str]:
    """Each attribute's kind. An entry ends at a full stop before white space, and the first lists the classes."""
    with open_text(path, find_encoding(path, options.encoding)) as file:
        text = re.sub(r"\|.*", "", file.read())
    attributes = {}
    for entry in re.split(r"\.(?:\s+|$)|\n(?=[^\n,:]+:)", text)[1:]:
        name, colon, kind = entry.partition(":")
        if entry.strip() and (not colon or name.strip() in attributes):
            raise InputError(f"{path.name} is not a C4.5 schema: {entry.strip()[:40]!r} is no new `name: kind.`")
        if colon:
            attributes[name.strip()] = kind.strip().lower()
    if len(attributes) < 2:
        raise InputError(f"{path.name} is not a C4.5 schema of bags: it needs a bag attribute and a feature")
    return attributes
