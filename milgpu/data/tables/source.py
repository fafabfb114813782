"""What a tabular format has to provide."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from milgpu.core.schema import find_name
from milgpu.runtime.errors import InputError, listed


@dataclass(frozen=True)
class Source:
    """A table whose rows can be read in chunks. Columns are addressed by their index.

    Attributes
    ----------
    columns : sequence of str
        The header, with "" for a column without a name.
    chunks : callable
        `chunks(text, decimal)` yields data frames whose columns count from 0 and whose index is the row number that
        the user sees. The columns in the set `text` hold the cells as typed; the others may be parsed already.
    find_decimal : callable
        `find_decimal(columns)` gives the decimal mark, judged from those columns.
    """

    columns: Sequence[str]
    chunks: Callable[[set[int], str], Iterator[pd.DataFrame]]
    find_decimal: Callable[[list[int]], str] = lambda columns: "."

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

    def find_all(self, names: Iterable[str]) -> set[int]:
        """The indices of those of the named columns that the table has."""
        return {index for index in map(self.find, names) if index is not None}

    def require(self, name: str, option: str) -> int:
        """Like `find`, but a missing column is an error that blames `option`."""
        index = self.find(name)
        if index is None:
            raise InputError(f"{option}={name!r} is not a column; the columns are {listed(self.columns, 12)}")
        return index
