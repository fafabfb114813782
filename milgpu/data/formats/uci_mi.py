"""Vanwinckelen's layout: `%` comments, then `bag bag_label instance instance_label features...`, split by spaces."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from milgpu.core.dataset import Dataset
from milgpu.data.options import Options
from milgpu.data.tables.parsing import Delimited
from milgpu.data.tables.reader import read_table
from milgpu.data.tables.source import Source
from milgpu.data.text import find_encoding, open_text
from milgpu.runtime.errors import InputError

OPTIONS = ("encoding",)
_LEADING_COLUMNS = ("bag", "bag_label", "instance", "instance_label")


def read(path: Path, options: Options) -> Dataset:
    """Read a file in Vanwinckelen's layout. The features are named `f1`, `f2`, and so on."""
    encoding = find_encoding(path, options.encoding)
    with open_text(path, encoding) as file:
        lines_above, first_row = _first_row(file)
    n_features = len(first_row) - len(_LEADING_COLUMNS)
    if n_features < 1:
        raise InputError(
            f"row {lines_above + 1} needs a bag, its label, an instance, its label and at least one feature"
        )
    features = [f"f{number}" for number in range(1, n_features + 1)]
    columns = [*_LEADING_COLUMNS, *features]
    source = Source(columns, Delimited(path, encoding, " ", lines_above, len(columns)).load)
    return read_table(source, replace(options, ignore=(*options.ignore, "instance")))


def _first_row(lines: Iterable[str]) -> tuple[int, list[str]]:
    """The index and the cells of the first line that is neither blank nor a comment."""
    for index, line in enumerate(lines):
        cells = line.split()
        if cells and not cells[0].startswith("%"):
            return index, cells
    return 0, []
