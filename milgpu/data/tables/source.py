"""What a tabular format has to provide."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from milgpu.core.schema import find_name
from milgpu.runtime.errors import InputError, listed


@dataclass(frozen=True)
class Source:
    """
    Attributes
    ----------
    columns : the header; "" for a column without a name.
    chunks : `chunks(text, decimal)` yields frames whose columns count from 0 and whose index is the row number that
        the user sees. The columns in `text` hold the cells as typed; the others may be parsed already.
    find_decimal : the decimal mark, judged from the given columns.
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
        """The column of this name, give or take letter case and spaces for underscores."""
        found = find_name(name, self.columns)
        return None if found is None else self.columns.index(found)

    def require(self, name: str, option: str) -> int:
        if (place := self.find(name)) is None:
            raise InputError(f"{option}={name!r} is not a column; the columns are {listed(self.columns, 12)}")
        return place
