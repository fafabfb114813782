"""The sparse format of the MILL toolkit: `instance,bag,label,index:value,...`, with indices from 1."""

from pathlib import Path

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.data.assembly import from_row_labels, group_rows, typed_labels
from milgpu.data.digits import AUTO, dtype_for, sample_blocks
from milgpu.data.options import Options
from milgpu.data.text import find_encoding, open_text
from milgpu.runtime.errors import InputError
from milgpu.runtime.limits import MOST_FEATURES, check_fits

OPTIONS = ("encoding",)


def read(path: Path, options: Options) -> Dataset:
    """Read a MILL file into dense bags. Labels that differ within a bag are taken as instance labels."""
    bag_ids = []
    labels = []
    rows = []
    with open_text(path, find_encoding(path, options.encoding)) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            cells = [cell.strip() for cell in line.strip().removesuffix(",").split(",")]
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
