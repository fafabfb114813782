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
    roles: dict[str, TextColumn]
    features: list[FeatureColumn]
    numbers: list[np.ndarray] = field(default_factory=list)  # for each chunk, (features, rows)
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # as the user counts them
    weights: WeightColumn | None = None

    def labels(self, role: str) -> np.ndarray | None:
        """A label for each row, if the role has a column with anything in it."""
        if (column := self.roles.get(role)) is None or not column.places:
            return None
        return typed_labels([*column.texts, *[None] * bool((column.codes < 0).any())])[column.codes]

    def texts(self, role: str) -> np.ndarray | None:
        if (column := self.roles.get(role)) is None:
            return None
        return np.array([*column.texts, ""])[column.codes]

    def column(self, place: int) -> np.ndarray:
        return np.concatenate([chunk[place] for chunk in self.numbers])


def scan(
    source: Source, roles: dict[str, int], features: list[int], categorical: set[int], decimal: str, dtype: str
) -> Scan:
    names = source.columns
    roles = dict(roles)
    weight = roles.pop("weight", None)
    result = Scan(
        {role: TextColumn(names[p], LABEL_MISSING if "label" in role else ("",)) for role, p in roles.items()},
        [FeatureColumn(names[place], decimal, place in categorical) for place in features],
    )
    if weight is not None:
        result.weights = WeightColumn(names[weight], decimal)
    rows = []
    for frame in source.chunks({*roles.values(), *categorical}, decimal):
        bags = result.roles["bag"].encode(frame[roles["bag"]])
        if (bags < 0).any():
            _check_blank(frame[bags < 0], names[roles["bag"]])
            frame, bags = frame[bags >= 0], bags[bags >= 0]
        if not len(frame):
            continue
        result.roles["bag"].parts.append(bags)
        rows.append(frame.index.to_numpy())
        check_fits("the table", (sum(map(len, rows)), len(features)), np.dtype(dtype).itemsize)
        for role in roles.keys() - {"bag"}:
            result.roles[role].add(frame[roles[role]])
        if result.weights is not None:
            result.weights.add(frame[weight])
        result.numbers.append(_returnable((len(features), len(frame)), np.dtype(dtype)))
        with np.errstate(over="ignore"):  # too large a value becomes infinite, and is reported as such
            for column, place, out in zip(result.features, features, result.numbers[-1], strict=True):
                column.add(frame[place], out)
    if not rows:
        raise InputError("it has a header but no rows")
    result.rows = np.concatenate(rows)
    return result


def _returnable(shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    """An array whose memory goes back to the system when it is freed, which malloc does not promise."""
    return np.ndarray(
        shape, dtype, mmap.mmap(-1, max(1, shape[0] * shape[1] * dtype.itemsize), access=mmap.ACCESS_COPY)
    )


def _check_blank(rows: pd.DataFrame, column: str) -> None:
    """A row without a bag id must be empty."""
    cells = rows.astype(object)
    if (filled := (cells.notna() & cells.map(tidy).ne("")).any(axis=1)).any():
        raise InputError(f"row {filled.idxmax()} has no bag id in column {column!r}; fill or delete it")
