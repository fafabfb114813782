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
    """Each cell's index among the distinct values (-1 for a null), and those values."""
    try:
        codes, values = pd.factorize(cells)
    except TypeError as error:
        raise InputError(f"column {name!r} holds lists; give each value a column, or name it under ignore=") from error
    return codes, values.to_numpy(object).tolist()


class TextColumn:
    """A column of text, held as codes into its distinct texts. A missing cell has the code -1.

    Parameters
    ----------
    name : str
    missing : sequence of str
        The texts that mark a missing cell.

    Attributes
    ----------
    places : dict of str to int
        The code of each distinct text. Codes count from 0 in order of first appearance.
    parts : list of int32 ndarrays of shape (rows of a chunk,)
        The codes so far.
    """

    def __init__(self, name: str, missing: Sequence[str] = ("",)) -> None:
        self.name = name
        self.missing = frozenset(missing)
        self.places: dict[str, int] = {}
        self.parts: list[np.ndarray] = []

    def add(self, cells: pd.Series) -> None:
        """Append a chunk's cells."""
        self.parts.append(self.encode(cells))

    def encode(self, cells: pd.Series) -> np.ndarray:
        """The codes of a chunk's cells, of shape (rows,). New texts get codes, but the rows are not appended."""
        indices, values = _distinct(cells, self.name)
        # Most values were seen before and need no tidying, so look them all up first.
        looked_up = map(self.places.get, values, repeat(-1))
        codes = np.fromiter(chain(looked_up, [-1]), np.int32, len(values) + 1)  # the last entry is for nulls
        unseen = np.flatnonzero(codes[:-1] < 0)
        texts = [tidy(values[index]) for index in unseen.tolist()]
        known = self.places
        codes[unseen] = [-1 if text in self.missing else known.setdefault(text, len(known)) for text in texts]
        return codes[indices]

    @property
    def codes(self) -> np.ndarray:
        """int32 ndarray of shape (rows,): each row's index into `texts`, or -1."""
        if len(self.parts) != 1:
            self.parts = [np.concatenate(self.parts)]
        return self.parts[0]

    @property
    def texts(self) -> list[str]:
        """The distinct texts, in order of first appearance."""
        return list(self.places)

    def levels(self, fold_case: bool) -> tuple[list[str], np.ndarray]:
        """The column as a categorical variable.

        Parameters
        ----------
        fold_case : bool
            Whether texts that differ only in letter case are one level, spelt as it first appears.

        Returns
        -------
        levels : list of str
            Sorted.
        codes : int32 ndarray of shape (rows,)
            Each row's index into `levels`, or -1.
        """
        spellings = self._first_spellings() if fold_case else self.texts
        levels = sorted(set(spellings), key=lambda text: (text.casefold(), text))
        level_index = {level: index for index, level in enumerate(levels)}
        new_codes = [level_index[text] for text in spellings]
        return levels, np.array([*new_codes, -1], dtype=np.int32)[self.codes]

    def _first_spellings(self) -> list[str]:
        """For each text, the first one that equals it but for letter case."""
        first: dict[str, str] = {}
        spellings = [first.setdefault(text.casefold(), text) for text in self.places]
        for spelling, text in zip(spellings, self.places, strict=True):
            if spelling != text:
                message = "column %r: %r and %r count as one level; categorical= keeps them apart"
                log.info(message, self.name, spelling, text)
                break
        return spellings


class WeightColumn:
    """The cells of the column of weights, as `parse_weight` reads them with the mark `decimal`."""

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
    """A column of numbers or of text. One that holds both is an error, unless it is declared to be text.

    Parameters
    ----------
    name : str
    decimal : {".", ","}
    declared : bool
        Whether it is text whatever it holds, as `categorical=` says.

    Attributes
    ----------
    text : TextColumn or None
        The cells, if the column is text. Numbers are not kept here.
    count : int
        The number of rows so far.
    first_number : int or None
        The row of the first number.
    first_text : (int, str) or None
        The row and the text of the first cell that is not a number.
    """

    def __init__(self, name: str, decimal: str, declared: bool) -> None:
        self.name = name
        self.decimal = decimal
        self.declared = declared
        self.text = TextColumn(name, MISSING) if declared else None
        self.count = 0
        self.first_number: int | None = None
        self.first_text: tuple[int, str] | None = None

    def add(self, cells: pd.Series, out: np.ndarray) -> None:
        """Take a chunk's cells. Their numbers go into `out`, of shape (rows,), with NaN for every other cell."""
        if self.text is not None and self.declared:
            self.text.add(cells)
            out[:] = np.nan
        elif pd.api.types.is_numeric_dtype(cells) and self.text is None:
            out[:] = cells.to_numpy()
        else:
            self._add_unparsed(cells, out)
        if self.first_number is None:
            missing = np.isnan(out)
            if not missing.all():
                self.first_number = int(cells.index[missing.argmin()])
        self.count += len(cells)
        self._check_text()

    def _add_unparsed(self, cells: pd.Series, out: np.ndarray) -> None:
        codes, values = _distinct(cells, self.name)
        texts = list(map(tidy, values))
        numbers = [parse_number(text, self.decimal) for text in texts]
        out[:] = np.array([*numbers, None], dtype=np.float64)[codes]
        if self.text is None and None in numbers:
            first = numbers.index(None)
            row = int(cells.index[(codes == first).argmax()])
            self.first_text = (row, texts[first])
            self.text = TextColumn(self.name, MISSING)
            self.text.parts.append(np.full(self.count, -1, dtype=np.int32))  # earlier chunks had no text
        if self.text is not None:
            self.text.add(cells)

    def _check_text(self) -> None:
        """Refuse text among numbers, and text that was meant as a number."""
        if self.first_text is None:
            return
        row, cell = self.first_text
        if self.first_number is not None:
            fix = "correct it"
        elif looks_like_quantity(cell):
            fix = "leave only the number in each cell"
        else:
            return
        raise InputError(
            f"row {row}, column {self.name!r}: {cell!r} is not a number with the decimal mark {self.decimal!r}; "
            f"{fix}, or name the column under categorical= or ignore="
        )
