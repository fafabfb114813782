"""What a tabular format has to provide."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from milgpu.core.schema import find_name
from milgpu.data.numbers import find_decimal
from milgpu.runtime.errors import InputError, listed


@dataclass(frozen=True)
class Source:
    """A table whose header is known. Columns are addressed by their index.

    Attributes
    ----------
    columns : sequence of str
        The header, with "" for a column without a name.
    load : callable
        `load(text, decimal, dtype)` gives a data frame whose columns count from 0, and whose index is what the user
        calls the rows. The columns in the set `text` are as typed or stored; the others may be parsed as `dtype`.
        If that is "auto", they keep the digits that they need.
    first_rows : sequence of (row, cells)
        From which the decimal mark is judged.
    delimiter : str
    index_levels : collection of int or None
        For a user's own data frame, the columns that were its index. They may have a role, and are never features.
    stated_features : collection of str or None
        If the file names its features, any other column is one only if the options say so.
    """

    columns: Sequence[str]
    load: Callable[[set[int], str, str], pd.DataFrame]
    first_rows: Sequence[tuple[Any, Sequence[Any]]] = ()
    delimiter: str = ""
    index_levels: Collection[int] | None = None
    stated_features: Collection[str] | None = None

    def __post_init__(self) -> None:
        seen: set[str] = set()
        for name in filter(None, self.columns):
            if name in seen:
                raise InputError(f"two columns are named {name!r}; rename one")
            seen.add(name)

    def find(self, name: str) -> int | None:
        """The index of the column of this name, or None. Letter case, spaces and underscores may differ."""
        found = find_name(name, self.columns)
        return None if found is None else self.columns.index(found)

    def if_present(self, name: str | None) -> str | None:
        """A name if the table has such a column, and else None."""
        return name if name and self.find(name) is not None else None

    def find_all(self, names: Iterable[str]) -> set[int]:
        """The indices of those of the named columns that the table has."""
        return {index for index in map(self.find, names) if index is not None}

    def require(self, name: str, option: str) -> int:
        """Like `find`, but a missing column is an error that blames `option`."""
        index = self.find(name)
        if index is None:
            raise InputError(f"{option}={name!r} is not a column; the columns are {listed(self.columns, 12)}")
        return index

    def find_decimal(self, columns: Sequence[int]) -> str:
        """The decimal mark of the numbers that are typed as text in some columns."""
        typed = (
            (row, self.columns[index], cells[index])
            for row, cells in self.first_rows
            for index in columns
            if index < len(cells) and isinstance(cells[index], str)
        )
        return find_decimal(typed, self.delimiter)
