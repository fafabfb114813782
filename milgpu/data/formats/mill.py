"""The sparse format of the MILL toolkit: `instance,bag,label,index:value,...`, with indices from 1."""

from pathlib import Path

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.data.assembly import from_row_labels, group_rows, typed_labels
from milgpu.data.options import Options
from milgpu.data.text import find_encoding, open_text
from milgpu.runtime.errors import InputError
from milgpu.runtime.limits import MOST_FEATURES, check_fits

OPTIONS = ("encoding",)


def read(path: Path, options: Options) -> Dataset:
    ids, labels, rows = [], [], []
    with open_text(path, find_encoding(path, options.encoding)) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            cells = [cell.strip() for cell in line.strip().removesuffix(",").split(",")]
            if len(cells) < 3 or not cells[1] or ":" in cells[2]:
                raise InputError(f"row {number} must begin with an instance name, a bag name and a label")
            ids.append(cells[1])
            labels.append(None if cells[2] in ("", "?") else cells[2])
            rows.append(_pairs(number, cells[3:]))
    # Trailing features that are zero throughout leave no trace, so new data take the training data's width.
    width = max([options.remembered("width", 0), *(int(indices.max(initial=0)) for indices, _ in rows)])
    check_fits("the features", (len(rows), width), np.dtype(options.dtype).itemsize)
    x = np.zeros((len(rows), width), options.dtype)
    with np.errstate(over="ignore"):  # `Bags` reports what becomes infinite
        for row, (indices, values) in zip(x, rows, strict=True):
            row[indices - 1] = values
    bags = group_rows(x, np.array(ids), options.schema(width=width))
    return from_row_labels(bags, typed_labels(labels)[bags.source_rows])


def _pairs(number: int, cells: list[str]) -> tuple[np.ndarray, np.ndarray]:
    pairs = {}
    for cell in cells:
        text, _, value = cell.partition(":")
        try:
            index, number_there = int(text), float(value)
        except ValueError as error:
            raise InputError(f"row {number}: {cell[:40]!r} is not `index:value`") from error
        if not 1 <= index <= MOST_FEATURES or index in pairs:
            raise InputError(f"row {number}: the index {index} must be new to its row, and from 1 to {MOST_FEATURES:,}")
        pairs[index] = number_there
    return np.array(list(pairs), dtype=np.int64), np.array(list(pairs.values()))
