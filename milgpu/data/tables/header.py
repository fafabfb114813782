"""Which of a table's first rows is its header."""

from collections import Counter

from milgpu.data.numbers import parse_number, tidy
from milgpu.runtime.errors import InputError

Row = tuple[int, list[str]]  # a line number from 1, and the cells there


def as_name(cell: str) -> str:
    """A cell of a header, with single spaces between its words."""
    return " ".join(tidy(cell).split())


def find_header(rows: list[Row]) -> int:
    """The index of the row that names the columns. Titles and comments may lie above it."""
    if not rows:
        raise InputError("it is blank")
    filled = [_filled(cells) for _, cells in rows[:100]]
    lower_half = filled[len(filled) // 2 :]
    usual_width = Counter(map(len, lower_half)).most_common(1)[0][0]
    wide_rows = [index for index, cells in enumerate(filled) if len(cells) >= max(2, 0.7 * usual_width)]
    if not wide_rows:
        raise InputError("it has a single column; a table needs a bag column and features, or delimiter= is wrong")
    first = wide_rows[0]
    if _holds_values(filled[first]):
        raise _missing_header(rows, first)

    first_with_numbers = next((index for index in wide_rows if _count_numbers(filled[index])), first)
    candidates = [index for index in wide_rows if index < first_with_numbers and len(filled[index]) >= usual_width - 1]
    for index in candidates:
        if not filled[index][0].startswith("#"):
            return index
    return candidates[-1] if candidates else first  # NumPy writes the header as the last comment


def _holds_values(cells: list[str]) -> bool:
    """Whether a row holds values, not names."""
    n_numbers = _count_numbers(cells)
    if n_numbers == 0:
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


def _filled(cells: list[str]) -> list[str]:
    """The cells that are not blank, tidied."""
    return [cell for cell in map(tidy, cells) if cell]


def _count_numbers(cells: list[str]) -> int:
    """How many cells are numbers, under either decimal mark."""
    return sum(parse_number(cell, ".") is not None or parse_number(cell, ",") is not None for cell in cells)
