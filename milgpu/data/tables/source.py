"""A table before any column has a role: what a format must provide, data frames as such tables, and their header."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from milgpu.core.schema import find_name, plain
from milgpu.data.assembly import is_missing_label
from milgpu.data.numbers import as_text, find_decimal, looks_like_quantity, one_line, parse_number, tidy
from milgpu.runtime.errors import InputError, listed

log = logging.getLogger(__name__)
FIRST_ROWS = 1000  # from which the decimal mark is judged
Row = tuple[int, list[str]]  # a line number from 1, and the cells there
MOST_DESCRIPTIONS = 20  # rows below a header
_USUAL_NAME = re.compile(r"(bag|slide|molecule)(id)?|(patient|case|sample|subject|compound)?id|filename|label|smiles")
# How a row that describes the columns begins in the files of PubChem, Qualtrics and TCGA.
_DESCRIPTION = re.compile(r'RESULT_(TYPE|DESCR|UNIT|IS_\w+|ATTR_\w+)|\{"ImportId":.*|CDE_ID:\d*')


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
    absent : collection of int
        The columns of features that the digest of a large table has only by name.
    """

    columns: Sequence[str]
    load: Callable[[set[int], str, str], pd.DataFrame]
    first_rows: Sequence[tuple[Any, Sequence[Any]]] = ()
    delimiter: str = ""
    index_levels: Collection[int] | None = None
    stated_features: Collection[str] | None = None
    absent: Collection[int] = ()

    def __post_init__(self) -> None:
        for name, count in Counter(filter(None, self.columns)).items():
            if count > 1:
                raise InputError(f"two columns are named {name!r}; rename one")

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
        return self.columns.index(require_column(name, self.columns, option))

    def require_all(self, names: Sequence[str], option: str, is_needed: bool = True) -> dict[str, int]:
        """The index of each of some columns. If the table lacks one, that is an error, or else none is taken."""
        is_taken = is_needed or all(map(self.if_present, names))
        return {name: self.require(name, option) for name in names} if is_taken else {}

    def find_decimal(self, columns: Sequence[int]) -> str:
        """The decimal mark of the numbers that are typed as text in some columns."""
        typed = (
            (row, self.columns[index], cells[index])
            for row, cells in self.first_rows
            for index in columns
            if index < len(cells) and isinstance(cells[index], str)
        )
        return find_decimal(typed, self.delimiter)


def require_column(name: object, columns: Collection[str], option: str) -> str:
    """The one of some columns that `option` names, as it is spelt there. It is an error if there is none."""
    found = find_name(str(name), columns)
    if found is None:
        raise InputError(f"{option}={name!r} is not a column; the columns are {listed(columns, 12)}")
    return found


def frame_source(frame: pd.DataFrame, names: Sequence[Any], index_levels: Sequence[int] | None = None) -> Source:
    """A data frame under a header of `names`. See `Source` for `index_levels`."""
    frame = frame.set_axis(range(len(names)), axis=1)
    head = frame.head(FIRST_ROWS if any(dtype.kind not in "biuf" for dtype in frame.dtypes) else 0)
    first_rows = list(zip(head.index, head.to_numpy(object), strict=True))
    return Source([as_name(as_text(name)) for name in names], lambda *_: frame, first_rows, "", index_levels)


def from_arrow(table: pa.Table) -> pd.DataFrame:
    """A table's columns, with the index that pandas may have stored among them. Numbers are not copied."""
    for index, column in enumerate(table.columns):
        if pa.types.is_dictionary(column.type):  # older versions of Arrow cannot hand Polars' kind to pandas
            table = table.set_column(index, table.column_names[index], column.cast(column.type.value_type))
    numeric = {kind: pd.ArrowDtype(kind) for kind in table.schema.types if pa.types.is_floating(kind)}
    return table.to_pandas(types_mapper=numeric.get, integer_object_nulls=True, ignore_metadata=True)


def as_pandas(table: Any) -> pd.DataFrame:
    """A pandas data frame as it is, and any table that Arrow can take as one."""
    if isinstance(table, pd.DataFrame):
        return table
    try:
        frame = from_arrow(table.to_arrow() if hasattr(table, "to_arrow") else pa.table(table))
    except (TypeError, ValueError) as error:
        raise InputError(f"expected a path, or a pandas, Polars or Arrow table; got {type(table).__name__}") from error
    stored_index = [name for name in frame.columns if name.startswith("__index_level_")]
    return frame.set_index(stored_index).rename_axis([None] * len(stored_index)) if stored_index else frame


def users_source(table: Any) -> Source:
    """A user's table, which is never changed."""
    table = as_pandas(table)
    kinds = {name: kind for name, kind in table.dtypes.items() if isinstance(kind, np.dtype)}
    swapped = {name: kind.newbyteorder() for name, kind in kinds.items() if not kind.isnative}
    table = table.astype(swapped) if swapped else table
    names = [" ".join(map(str, name)) if isinstance(name, tuple) else name for name in table.columns]
    levels = [name for name in table.index.names if name is not None and name not in names]
    if levels:
        table = pd.concat([table, table.index.to_frame()[levels]], axis=1)
    return frame_source(table, [*names, *levels], range(len(names), len(names) + len(levels)))


def as_name(cell: str) -> str:
    """A cell of a header, with single spaces between its words."""
    return one_line(tidy(cell))


def find_header(rows: list[Row]) -> tuple[int, int]:
    """The indices of the row that names the columns, and of the first row of values.

    Titles and comments may lie above the header, and comments, units or descriptions below it.
    """
    if not rows:
        raise InputError("it is blank")
    n_comments = next((index for index, (_, cells) in enumerate(rows) if not _is_comment(cells)), 0)
    cells = [list(map(tidy, own)) for _, own in rows[: n_comments + 100]]
    widths = [len(_filled(own)) for own in cells]
    usual_width = Counter(widths[(n_comments + len(cells)) // 2 :]).most_common(1)[0][0]
    wide = [
        index
        for index, width in enumerate(widths)
        if width >= max(2, 0.7 * usual_width) or (width == usual_width - 1 and _lacks_index_name(cells[index:]))
    ]
    if not wide:
        raise InputError("it has a single column; a table needs a bag column and features, or delimiter= is wrong")
    header = _choose(cells, wide, usual_width)
    if _holds_values(cells[header]):
        raise _missing_header(rows, header)
    n_descriptions = _count_descriptions(cells[header], cells[header + 1 :])
    if n_descriptions:
        log.info("passed over %d rows below the header, which describe its columns", n_descriptions)
    return header, header + 1 + n_descriptions


def _choose(cells: list[list[str]], wide: list[int], usual_width: int) -> int:
    """The header among the rows that are wide enough. It may be the last comment, as NumPy writes it."""
    uncommented = [index for index in wide if not _is_comment(cells[index])] or wide
    first = uncommented[0]
    if first == wide[0] and _holds_values(cells[first]):
        return first
    with_numbers = next((index for index in uncommented if _count_numbers(cells[index])), first)
    candidates = [index for index in wide if index < with_numbers and len(_filled(cells[index])) >= usual_width - 1]
    header = next((index for index in candidates if index in uncommented), candidates[-1] if candidates else wide[0])
    may_be_title = _is_comment(cells[header]) or len(_filled(cells[header])) < min(3, usual_width)
    below = next((index for index in uncommented if index > header), None)
    if may_be_title and below is not None and not _recurs(cells[below], cells[below + 1 :]):
        return below if any(_USUAL_NAME.fullmatch(plain(cell)) for cell in cells[below]) else header
    return header


def _lacks_index_name(rows: list[list[str]]) -> bool:
    """Whether the first row is a header with a blank above the index, as pandas writes, or with no cell, as R does."""
    header, *body = rows
    if not body or not all(own[0] for own in body):
        return False
    if len(header) == len(body[0]) - 1:
        return bool(_count_numbers(body[0])) and len({own[0] for own in body}) == len(body)
    return not header[0] and all(header[1 : len(_filled(header)) + 1])


def _count_descriptions(header: list[str], body: list[list[str]]) -> int:
    """How many rows below the header are comments, a known program's descriptions, or a second header."""
    marked = [index for index, own in enumerate(body) if _DESCRIPTION.fullmatch(next(filter(None, own)))]
    if marked and marked[0] <= 1 and marked[-1] < MOST_DESCRIPTIONS:
        return marked[-1] + 1
    comments = [index for index, own in enumerate(body) if _is_comment(own)]
    if comments == list(range(len(comments))) and 0 < len(comments) < len(body) / 2:
        return 0 if any(_count_numbers(own) for own in body[: len(comments)]) else len(comments)
    return int(len(body) > 2 and _is_second_header(header, body[0], body[1:]))


def _is_second_header(header: list[str], row: list[str], below: list[list[str]]) -> bool:
    """Whether a row names the first column again, or has units or names wherever the rows below have numbers."""
    row_of_words = [cell for cell in row if cell != "-" and not is_missing_label(cell)]  # a dash may stand for no unit
    if _count_numbers(row_of_words) or _recurs(row, below):
        return False
    columns = zip(row, map(_filled, zip_longest(*below, fillvalue="")), strict=False)
    above_numbers = [cell for cell, column in columns if column and _count_numbers(column) == len(column)]
    words = {cell for cell in above_numbers if cell in row_of_words and not looks_like_quantity(cell)}
    if not row[0]:
        return bool(header[0]) and all(own[0] for own in below) and _filled(row) == _filled(above_numbers)
    is_unlike_ids = not re.search(r"\d", row[0]) and all(re.search(r"\d", own[0]) for own in below)
    return plain(row[0]) == plain(header[0]) or (is_unlike_ids and len(words) == len(above_numbers) > 1)


def _recurs(row: list[str], below: list[list[str]]) -> bool:
    """Whether a cell comes again in its column, as values do and names do not."""
    return any(cell and cell == other for own in below for cell, other in zip(row, own, strict=False))


def _holds_values(row: list[str]) -> bool:
    """Whether a row holds values, not names."""
    cells = _filled(row)
    n_numbers = _count_numbers(cells)
    if n_numbers == 0 or row == ["", "0"]:  # pandas' header for a series without a name
        return False
    # Names may be numbers too (0, 1, 2, or wavelengths), but then they are distinct, and some other name is text.
    return n_numbers == len(cells) or len(set(cells)) < len(cells)


def _missing_header(rows: list[Row], first: int) -> InputError:
    """The error for a table whose first wide row, `rows[first]`, holds values."""
    line, cells = rows[first]
    if first > 0:
        line_above, cells_above = rows[first - 1]
        names = _filled(cells_above)
        if len(names) > 1 and not _count_numbers(names):
            return InputError(
                f"its header (row {line_above}) names {len(names)} columns, but row {line} has "
                f"{len(_filled(cells))}; name every column"
            )
    return InputError(f"it has no header: row {line} holds values; add a row that names the columns")


def _is_comment(cells: list[str]) -> bool:
    return next(filter(None, map(tidy, cells))).startswith("#")


def _filled(cells: list[str] | tuple[str, ...]) -> list[str]:
    """The cells that are not blank, tidied."""
    return [cell for cell in map(tidy, cells) if cell]


def _count_numbers(cells: list[str]) -> int:
    """How many cells are numbers, under either decimal mark. Marks such as `NA` count, and blanks do not."""
    return sum(parse_number(cell, ".") is not None or parse_number(cell, ",") is not None for cell in cells if cell)
