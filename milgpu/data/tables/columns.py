"""Columns that fill chunk by chunk, so that a table is never held as a whole in float64 or as text."""

import logging
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
import pandas as pd

from milgpu.data.numbers import MISSING, looks_like_quantity, parse_number, tidy
from milgpu.data.tables.weights import parse_weight
from milgpu.runtime.errors import InputError

log = logging.getLogger(__name__)


def _distinct(cells: pd.Series, name: str) -> tuple[np.ndarray, list[Any]]:
    """Each cell's place among the distinct values; -1 for a null."""
    try:
        codes, values = pd.factorize(cells)
    except TypeError as error:
        raise InputError(f"column {name!r} holds lists; give each value a column, or name it under ignore=") from error
    return codes, values.to_numpy(object).tolist()


class TextColumn:
    """Cells as codes into their distinct texts, in order of first appearance; -1 for a missing one."""

    def __init__(self, name: str, missing: Sequence[str] = ("",)) -> None:
        self.name, self.missing = name, frozenset(missing)
        self.places: dict[str, int] = {}
        self.parts: list[np.ndarray] = []

    def add(self, cells: pd.Series) -> None:
        self.parts.append(self.encode(cells))

    def encode(self, cells: pd.Series) -> np.ndarray:
        codes, values = _distinct(cells, self.name)
        # Most were seen before, and were tidy. The entry after the last is for nulls.
        places = np.fromiter(chain(map(self.places.get, values, repeat(-1)), [-1]), np.int32, len(values) + 1)
        new = np.flatnonzero(places[:-1] < 0)
        texts = [tidy(values[k]) for k in new.tolist()]
        places[new] = [-1 if text in self.missing else self.places.setdefault(text, len(self.places)) for text in texts]
        return places[codes]

    @property
    def codes(self) -> np.ndarray:
        self.parts = [np.concatenate(self.parts)] if len(self.parts) != 1 else self.parts
        return self.parts[0]

    @property
    def texts(self) -> list[str]:
        return list(self.places)

    def levels(self, fold_case: bool) -> tuple[list[str], np.ndarray]:
        """The sorted distinct texts, and codes into them."""
        spelling: dict[str, str] = {}
        spelt = [spelling.setdefault(text.casefold(), text) if fold_case else text for text in self.places]
        if merged := [(a, b) for a, b in zip(spelt, self.places, strict=True) if a != b]:
            log.info("column %r: %r and %r count as one level; categorical= keeps them apart", self.name, *merged[0])
        levels = sorted(set(spelt), key=lambda text: (text.casefold(), text))
        place = {level: index for index, level in enumerate(levels)}
        return levels, np.array([*(place[text] for text in spelt), -1], dtype=np.int32)[self.codes]


class WeightColumn:
    """The cells of the column of weights, as `parse_weight` reads them."""

    def __init__(self, name: str, decimal: str) -> None:
        self.name = name
        self.decimal = decimal
        self.parts: list[np.ndarray] = []

    def add(self, cells: pd.Series) -> None:
        """Append a chunk's cells."""
        codes, values = _distinct(cells, self.name)
        parsed = [parse_weight(value, self.decimal) for value in values]
        self.parts.append(np.array([*parsed, np.nan], dtype=object)[codes])

    @property
    def cells(self) -> np.ndarray:
        """object ndarray of shape (rows,): a float, or the text of a cell that is not a number."""
        return np.concatenate(self.parts)


class FeatureColumn:
    """A column of numbers or of text. One that holds both is an error, unless it is declared to be text."""

    def __init__(self, name: str, decimal: str, declared: bool) -> None:
        self.name, self.decimal, self.declared = name, decimal, declared
        self.text = TextColumn(name, MISSING) if declared else None
        self.count = 0
        self.first_number: int | None = None
        self.first_text: tuple[int, str] | None = None

    def add(self, cells: pd.Series, out: np.ndarray) -> None:
        """Write the numbers into `out`."""
        if self.text is not None and self.declared:
            self.text.add(cells)
            out[:] = np.nan
        elif pd.api.types.is_numeric_dtype(cells) and self.text is None:
            out[:] = cells.to_numpy()
        else:
            self._add_cells(cells, out)
        if self.first_number is None and not (missing := np.isnan(out)).all():
            self.first_number = int(cells.index[missing.argmin()])
        self.count += len(cells)
        if self.first_text is not None and (self.first_number is not None or looks_like_quantity(self.first_text[1])):
            row, cell = self.first_text
            mend = "correct it" if self.first_number is not None else "leave only the number in each cell"
            raise InputError(
                f"row {row}, column {self.name!r}: {cell!r} is not a number with the decimal mark {self.decimal!r}; "
                f"{mend}, or name the column under categorical= or ignore="
            )

    def _add_cells(self, cells: pd.Series, out: np.ndarray) -> None:
        codes, values = _distinct(cells, self.name)
        texts = list(map(tidy, values))
        numbers = [parse_number(text, self.decimal) for text in texts]
        out[:] = np.array([*numbers, None], dtype=np.float64)[codes]
        if self.text is None and None in numbers:
            first = numbers.index(None)
            self.first_text = int(cells.index[(codes == first).argmax()]), texts[first]
            self.text = TextColumn(self.name, MISSING)
            self.text.parts.append(np.full(self.count, -1, dtype=np.int32))
        if self.text is not None:
            self.text.add(cells)
