"""One pass over a source's cells."""

import mmap
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from milgpu.data.assembly import typed_labels
from milgpu.data.numbers import MISSING, tidy
from milgpu.data.tables.columns import FeatureColumn, TextColumn, WeightColumn
from milgpu.data.tables.source import Source
from milgpu.runtime.errors import InputError
from milgpu.runtime.limits import check_fits

LABEL_MISSING = tuple(mark for mark in MISSING if mark != "-")  # a minus sign can be a label


@dataclass
class Scan:
    """A table's cells, in the order of the file and without its empty rows.

    Attributes
    ----------
    roles : dict of str to TextColumn
        The column of each role but the weight.
    features : list of FeatureColumn
    numbers : list of ndarrays of shape (len(features), rows of a chunk)
        The numbers in the feature columns, with NaN for every other cell.
    rows : ndarray of shape (rows,)
        Each row's number as the user counts it, for messages.
    weights : WeightColumn or None
    """

    roles: dict[str, TextColumn]
    features: list[FeatureColumn]
    numbers: list[np.ndarray] = field(default_factory=list)
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    weights: WeightColumn | None = None

    def labels(self, role: str) -> np.ndarray | None:
        """A role's cells as labels, of shape (rows,); None if it has no column or an empty one."""
        column = self.roles.get(role)
        if column is None or not column.places:
            return None
        texts: list[str | None] = [*column.texts]
        if (column.codes < 0).any():
            texts.append(None)  # the code -1 picks the last entry
        return typed_labels(texts)[column.codes]

    def texts(self, role: str) -> np.ndarray | None:
        """A role's cells as text, of shape (rows,), with "" for a missing one; None if it has no column."""
        column = self.roles.get(role)
        if column is None:
            return None
        return np.array([*column.texts, ""])[column.codes]

    def column(self, place: int) -> np.ndarray:
        """The numbers of the column with the index `place` in `features`, of shape (rows,)."""
        return np.concatenate([chunk[place] for chunk in self.numbers])


def scan(
    source: Source, roles: dict[str, int], features: list[int], categorical: set[int], decimal: str, dtype: str
) -> Scan:
    """Read the wanted columns of a table, chunk by chunk.

    Parameters
    ----------
    source : Source
    roles : dict of str to int
        The column of each role. "bag" must be among them.
    features : list of int
        The feature columns.
    categorical : set of int
        The columns that are text whatever they hold.
    decimal : {".", ","}
    dtype : {"float32", "float64"}
        The type of the features.

    Returns
    -------
    Scan
    """
    result = _empty_scan(source, roles, features, categorical, decimal)
    bag_column = result.roles["bag"]
    text_columns = {roles[role] for role in result.roles} | categorical
    rows = []
    for frame in source.chunks(text_columns, decimal):
        bag_codes = bag_column.encode(frame[roles["bag"]])
        has_bag = bag_codes >= 0
        if not has_bag.all():
            _check_blank(frame[~has_bag], bag_column.name)
            frame = frame[has_bag]
            bag_codes = bag_codes[has_bag]
        if not len(frame):
            continue
        bag_column.parts.append(bag_codes)
        rows.append(frame.index.to_numpy())
        check_fits("the table", (sum(map(len, rows)), len(features)), np.dtype(dtype).itemsize)
        for role in result.roles.keys() - {"bag"}:
            result.roles[role].add(frame[roles[role]])
        if result.weights is not None:
            result.weights.add(frame[roles["weight"]])
        numbers = _mapped_array((len(features), len(frame)), np.dtype(dtype))
        with np.errstate(over="ignore"):  # too large a value becomes infinite, and is reported as such
            for column, index, out in zip(result.features, features, numbers, strict=True):
                column.add(frame[index], out)
        result.numbers.append(numbers)
    if not rows:
        raise InputError("it has a header but no rows")
    result.rows = np.concatenate(rows)
    return result


def _empty_scan(
    source: Source, roles: dict[str, int], features: list[int], categorical: set[int], decimal: str
) -> Scan:
    names = source.columns
    result = Scan({}, [FeatureColumn(names[index], decimal, index in categorical) for index in features])
    for role, index in roles.items():
        if role == "weight":
            result.weights = WeightColumn(names[index], decimal)
        elif role in ("label", "instance_label"):
            result.roles[role] = TextColumn(names[index], LABEL_MISSING)
        else:
            result.roles[role] = TextColumn(names[index])
    return result


def _mapped_array(shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    """An array whose memory goes back to the system when it is freed, which malloc does not promise."""
    size = max(1, shape[0] * shape[1] * dtype.itemsize)
    return np.ndarray(shape, dtype, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))


def _check_blank(rows: pd.DataFrame, column: str) -> None:
    """A row without a bag id must be empty."""
    cells = rows.astype(object)
    filled = (cells.notna() & cells.map(tidy).ne("")).any(axis=1)
    if filled.any():
        raise InputError(f"row {filled.idxmax()} has no bag id in column {column!r}; fill or delete it")
