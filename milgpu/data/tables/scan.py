"""One pass over a source's cells."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from milgpu.data.assembly import typed_labels
from milgpu.data.limits import check_fits
from milgpu.data.numbers import MISSING, tidy
from milgpu.data.tables.columns import FeatureColumn, TextColumn
from milgpu.data.tables.source import Source
from milgpu.errors import InputError

LABEL_MISSING = tuple(mark for mark in MISSING if mark != "-")  # a minus sign can be a label


@dataclass
class Scan:
    roles: dict[str, TextColumn]
    features: list[FeatureColumn]
    numbers: list[np.ndarray] = field(default_factory=list)  # for each chunk, (features, rows)
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # as the user counts them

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
    result = Scan(
        {role: TextColumn(names[p], LABEL_MISSING if "label" in role else ("",)) for role, p in roles.items()},
        [FeatureColumn(names[place], decimal, place in categorical) for place in features],
    )
    rows = []
    for frame in _without_blank_rows(source.chunks({*roles.values(), *categorical}, decimal), roles["bag"], names):
        rows.append(frame.index.to_numpy())
        check_fits("the table", (sum(map(len, rows)), len(features)), np.dtype(dtype).itemsize)
        for role, place in roles.items():
            result.roles[role].add(frame[place])
        result.numbers.append(np.empty((len(features), len(frame)), dtype))
        with np.errstate(over="ignore"):  # too large a value becomes infinite, and is reported as such
            for column, place, out in zip(result.features, features, result.numbers[-1], strict=True):
                column.add(frame[place], out)
    if not rows:
        raise InputError("it has a header but no rows")
    result.rows = np.concatenate(rows)
    return result


def _without_blank_rows(frames: Iterator[pd.DataFrame], bag: int, names: Sequence[str]) -> Iterator[pd.DataFrame]:
    for frame in frames:
        codes, ids = pd.factorize(frame[bag])
        unnamed = np.array([*(not tidy(name) for name in ids.tolist()), True])[codes]
        if unnamed.any():
            cells = frame[unnamed].astype(object)
            filled = (cells.notna() & cells.map(tidy).ne("")).any(axis=1)
            if filled.any():
                raise InputError(f"row {filled.idxmax()} has no bag id in column {names[bag]!r}; fill or delete it")
            frame = frame[~unnamed]
        if len(frame):
            yield frame
