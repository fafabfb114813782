"""A data frame's column as text, as labels or as numbers, whatever types its cells have."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from milgpu.data.assembly import is_missing_label, typed_labels
from milgpu.data.dates import are_dates
from milgpu.data.numbers import MISSING, as_float, as_text, looks_like_quantity
from milgpu.runtime.errors import InputError


class Texts(NamedTuple):
    """A column of text: its distinct `values` in order of appearance, and each row's index into them, or -1."""

    values: list[str]
    codes: np.ndarray

    def by_row(self) -> np.ndarray:
        """Each row's text, of shape (rows,), with "" for a missing one."""
        return np.array([*self.values, ""])[self.codes]

    def renamed(self, names: list[str]) -> "Texts":
        """With a new name for each value. Values with one name become one, and those named "" become missing."""
        if names == self.values and "" not in names:
            return self
        places: dict[str, int] = {}
        codes = [places.setdefault(name, len(places)) if name else -1 for name in names]
        return Texts(list(places), np.array([*codes, -1], np.int32)[self.codes])


def distinct(cells: pd.Series, name: str) -> tuple[np.ndarray, list[Any]]:
    """Each cell's index among the distinct values (-1 for a null), and those values."""
    try:
        codes, values = pd.factorize(cells)
    except TypeError as error:
        raise InputError(f"column {name!r} holds lists; give each value a column, or name it under ignore=") from error
    return codes.astype(np.int32), list(values.to_numpy(None if values.dtype.kind == "f" else object))


def as_texts(cells: pd.Series, name: str, missing: Collection[str] = ()) -> Texts:
    """A column as tidy text. Blank cells, and those in `missing`, have none."""
    codes, values = distinct(cells, name)
    return Texts(values, codes).renamed(["" if text in missing else text for text in map(as_text, values)])


def as_row_labels(cells: pd.Series, name: str, missing: Collection[str]) -> np.ndarray | None:
    """A column as `typed_labels`, of shape (rows,); None if it has none. `missing` adds to the usual marks."""
    texts = as_texts(cells, name)
    texts = texts.renamed(["" if is_missing_label(text, missing) else text for text in texts.values])
    if not texts.values:
        return None
    unknown = [None] if (texts.codes < 0).any() else []  # the code -1 picks the last entry
    return typed_labels([*texts.values, *unknown])[texts.codes]


def as_feature(cells: pd.Series, name: str, decimal: str) -> pa.ChunkedArray | Texts:
    """A column as numbers, or else as text. One that holds both is an error, as is text that was meant as a number."""
    with suppress(pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError):
        return _plain_numbers(cells, decimal)  # the rest is for any other cells, one by one
    codes, values = distinct(cells, name)
    numbers = [as_float(value, decimal) for value in values]
    if None not in numbers:
        return pa.chunked_array([np.array([*numbers, np.nan])[codes]])
    texts = as_texts(cells, name, MISSING)
    first = numbers.index(None)
    cell = as_text(values[first])
    if any(number is not None and not np.isnan(number) for number in numbers):
        fix = "correct it"
    elif looks_like_quantity(cell) and not are_dates(texts.values):
        fix = "leave only the number in each cell"
    else:
        return texts
    raise InputError(
        f"row {cells.index[(codes == first).argmax()]}, column {name!r}: {cell!r} is not a number with the decimal "
        f"mark {decimal!r}; {fix}, or name the column under categorical= or ignore="
    )


def _plain_numbers(cells: pd.Series, decimal: str) -> pa.ChunkedArray:
    """Arrow's conversion of a whole column, which raises an error unless all its cells are plain numbers or missing."""
    column = pa.table([pa.array(cells, from_pandas=True)], [""])[0]
    if column.type in (pa.float32(), pa.float64()):
        return column
    if isinstance(column.type, pa.BaseExtensionType):
        raise pa.ArrowTypeError("a period or an interval is no number")
    if column.type in (pa.string(), pa.large_string()):
        column = pc.if_else(pc.is_in(column, pa.array(MISSING, column.type)), None, column)
        if decimal == ",":  # a full stop then groups thousands, and must not pass for the mark
            column = pc.replace_substring(pc.replace_substring(column, ".", " "), ",", ".")
    return column.cast(pa.float64(), safe=False)
