"""The text formats of the classic benchmarks, whose rows have no header.

- C4.5 has a pair of files. A row of `.data` is the bag, the instance's name, the features and the class.
- Vanwinckelen's has `%` comments, then `bag bag_label instance instance_label features...`, split by spaces.
- That of the MILL toolkit is sparse: `instance,bag,label,index:value,...`, with indices from 1.
"""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from milgpu.core.dataset import Dataset
from milgpu.data.assembly import from_row_labels, group_rows, typed_labels
from milgpu.data.numbers import AUTO, dtype_for, sample_blocks
from milgpu.data.opening import COMPRESSIONS, content_name, content_suffix, find_encoding, numbered_lines, open_text
from milgpu.data.options import Options
from milgpu.data.tables.parsing import Delimited
from milgpu.data.tables.reader import read_table
from milgpu.data.tables.source import Source
from milgpu.runtime.errors import InputError
from milgpu.runtime.files import existing_file
from milgpu.runtime.limits import MOST_FEATURES, check_fits

_LEADING_COLUMNS = ("bag", "bag_label", "instance", "instance_label")


def beside(path: Path, suffix: str) -> Path:
    """The file in the same folder with another suffix, compressed or not: `musk.names` for `musk.data.gz`."""
    plain = content_name(path).with_suffix(suffix)
    return next(filter(Path.is_file, (Path(f"{plain}{ending}") for ending in ("", *COMPRESSIONS))), plain)


def read_c45(path: Path, options: Options) -> Dataset:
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
    source = _c45_source(data_file, columns, options)
    discrete = [name for name, kind in attributes.items() if not kind.startswith(("continuous", "ignore"))]
    unused = [name for name, kind in attributes.items() if kind.startswith("ignore")]
    if options.bag is None and columns[1] in discrete:  # the instance's name
        unused.append(columns[1])
    unused = [name for name in unused if name not in (options.bag or columns[0], *options.keep)]
    options = replace(options, ignore=(*options.ignore, *unused))
    return read_table(source, options.with_declared(columns[0], class_column, discrete), row_labels=True)


def _c45_source(path: Path, columns: list[str], options: Options) -> Source:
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
    with open_text(path, options.encoding) as file:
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


def read_uci_mi(path: Path, options: Options) -> Dataset:
    """Read a file in Vanwinckelen's layout. The features are named `f1`, `f2`, and so on."""
    encoding = find_encoding(path, options.encoding)
    number, first_row = next(numbered_lines(path, encoding, "%"), (1, ""))
    n_features = len(first_row.split()) - len(_LEADING_COLUMNS)
    if n_features < 1:
        raise InputError(f"row {number} needs a bag, its label, an instance, its label and at least one feature")
    features = [f"f{index}" for index in range(1, n_features + 1)]
    columns = [*_LEADING_COLUMNS, *features]
    source = Source(columns, Delimited(path, encoding, " ", number - 1, len(columns)).load)
    return read_table(source, replace(options, ignore=(*options.ignore, "instance")))


def read_mill(path: Path, options: Options) -> Dataset:
    """Read a MILL file into dense bags. Labels that differ within a bag are taken as instance labels."""
    bag_ids = []
    labels = []
    rows = []
    for number, line in numbered_lines(path, options.encoding):
        cells = [cell.strip() for cell in line.removesuffix(",").split(",")]
        if len(cells) < 3 or not cells[1] or ":" in cells[2]:
            raise InputError(f"row {number} must begin with an instance name, a bag name and a label")
        _, bag_id, label, *pairs = cells
        bag_ids.append(bag_id)
        labels.append(None if label in ("", "?") else label)
        rows.append(_sparse_row(number, pairs))
    x = _dense_matrix(rows, options)
    bags = group_rows(x, np.array(bag_ids), options.schema(width=x.shape[1], dtype=x.dtype.name))
    return from_row_labels(bags, typed_labels(labels)[bags.source_rows])


def _sparse_row(number: int, pairs: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The indices, from 1, and the values of a row's `index:value` cells."""
    values = {}
    for pair in pairs:
        index_text, _, value_text = pair.partition(":")
        try:
            index = int(index_text)
            value = float(value_text)
        except ValueError as error:
            raise InputError(f"row {number}: {pair[:40]!r} is not `index:value`") from error
        if not 1 <= index <= MOST_FEATURES or index in values:
            raise InputError(f"row {number}: the index {index} must be new to its row, and from 1 to {MOST_FEATURES:,}")
        values[index] = value
    return np.array(list(values), dtype=np.int64), np.array(list(values.values()))


def _dense_matrix(rows: list[tuple[np.ndarray, np.ndarray]], options: Options) -> np.ndarray:
    highest_index = max((int(indices.max(initial=0)) for indices, _ in rows), default=0)
    # Trailing features that are zero throughout leave no trace, so new data take the training data's width.
    width = max(options.remembered("width", 0), highest_index)
    dtype = options.dtype
    if dtype == AUTO:
        sample = [row for block in sample_blocks(len(rows)) for row in rows[block]]
        dtype = dtype_for(_filled(sample, width, "float64"))
    return _filled(rows, width, dtype)


def _filled(rows: list[tuple[np.ndarray, np.ndarray]], width: int, dtype: str) -> np.ndarray:
    check_fits("the features", (len(rows), width), np.dtype(dtype).itemsize)
    x = np.zeros((len(rows), width), dtype)
    with np.errstate(over="ignore"):  # `Bags` reports what becomes infinite
        for row, (indices, values) in zip(x, rows, strict=True):
            row[indices - 1] = values
    return x
