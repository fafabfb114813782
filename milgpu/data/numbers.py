"""Numbers as people type them, with decimal commas or grouped thousands, and the type that keeps their digits."""

import math
import re
import unicodedata
from collections.abc import Iterable
from datetime import date
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from milgpu.data.dates import spelled
from milgpu.runtime.errors import InputError

MISSING = ("", "?", "-", "NA", "N/A", "n/a", "na", "NaN", "nan", "NAN", "null", "NULL", "#N/A", "<NA>", ".")
_WORDS = {"true": 1.0, "false": 0.0, "inf": math.inf, "+inf": math.inf, "-inf": -math.inf}
_SPACES = " '\u2019"  # also group thousands
# Zero-width characters, NUL and DOS's end-of-file mark vanish; no-break and thin spaces become plain ones.
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a\0")) | dict.fromkeys(map(ord, "\u00a0\u202f\u2009"), " ")
_TO_ASCII = {0x2212: "-"} | {0xFF00 + k: 0x20 + k for k in range(1, 95)}  # the minus sign, and full-width forms
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 may be near one or above a thousand
_ENOUGH_VOTES = 200
_WITH_UNIT = re.compile(r"[-+(<>]?[$€£¥]? ?-?\d[\d.,]*(\)|\s?[%$€£¥]|\s\D{1,6})?")
AUTO = "auto"  # the type of the features that is float32, unless that would make different values equal
EXACT = 2**24  # float32 holds every whole number up to this one
MOST_LOST = 0.05  # of the differences between a feature's neighbouring values
NOISE = 1e-14  # a smaller relative difference comes from rounding in float64
BLOCKS = 8
BLOCK_ROWS = 32


def _pattern(point: str, group: str) -> re.Pattern[str]:
    """A number with the decimal mark `point`, whose thousands may be separated by `group`."""
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+)"
    return re.compile(rf"[-+]?(?:{whole}(?:[{point}]\d*)?|[{point}]\d+)(?:[eE][-+]?\d+)?")


# For each decimal mark: what a number looks like, and the translation that lets `float` read it.
_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_PLAIN = {
    ".": str.maketrans("", "", "," + _SPACES),
    ",": str.maketrans(",", ".", "." + _SPACES),
}


def tidy(cell: object) -> str:
    """A cell without surrounding space, and without differences that cannot be seen."""
    text = str(cell)
    if not text.isascii() or "\x1a" in text or "\0" in text:
        text = unicodedata.normalize("NFC", text.translate(_INVISIBLE))
    return text.strip()


def one_line(value: object) -> str:
    """A value as text, with single spaces between its words."""
    return " ".join(str(value).split())


def as_text(cell: object) -> str:
    """A cell of any type as tidy text: a whole number without a point, and a date as `2024-01-31`."""
    if isinstance(cell, str):
        return tidy(cell)
    if isinstance(cell, float | np.floating) and float(cell).is_integer() and abs(float(cell)) < 1e15:
        return str(int(cell))
    if isinstance(cell, date):
        return spelled(cell)
    return tidy(cell.decode() if isinstance(cell, bytes) else cell)


def as_float(cell: object, decimal: str) -> float | None:
    """`parse_number` for a cell of any type. One that is stored as a number has no decimal mark."""
    return float(cell) if isinstance(cell, Real | Decimal) else parse_number(as_text(cell), decimal)


def parse_number(text: str, decimal: str = ".") -> float | None:
    """The value of a tidy cell: NaN if it marks a missing value, and None if it is no number."""
    if text in MISSING:
        return math.nan
    if not text.isascii():
        text = text.translate(_TO_ASCII)
    if _NUMBER[decimal].fullmatch(text):
        return float(text.translate(_PLAIN[decimal]))
    return _WORDS.get(text.casefold())


def looks_like_quantity(text: str) -> bool:
    """Whether a cell that is no number was meant as one: `12%`, `$5`, `3 kg`, `(7)`, `1,5`."""
    return bool(_WITH_UNIT.fullmatch(text))


def find_decimal(cells: Iterable[tuple[int, str, str]], delimiter: str) -> str:
    """Find a table's decimal mark, by a vote among the cells that are numbers with only one of the two.

    Parameters
    ----------
    cells : iterable of (row number, column name, text)
        A sample of the cells that should hold numbers.
    delimiter : str
        Files with semicolons often have decimal commas, so in them `1.234` is ambiguous too.

    Returns
    -------
    "." or ","
    """
    votes = {".": 0, ",": 0}
    first_ambiguous = None
    for row, column, cell in cells:
        if "." not in cell and "," not in cell:
            continue
        cell = tidy(cell).translate(_TO_ASCII)
        if _AMBIGUOUS.fullmatch(cell):
            if first_ambiguous is None and ("," in cell or delimiter == ";"):
                first_ambiguous = (row, column, cell)
            continue
        for mark in votes:
            if _NUMBER[mark].fullmatch(cell):
                votes[mark] += 1
        if max(votes.values()) >= _ENOUGH_VOTES:
            break
    if first_ambiguous and not any(votes.values()):
        row, column, cell = first_ambiguous
        raise InputError(
            f"row {row}, column {column!r}: the mark in {cell!r} may be decimal or may group thousands; "
            "say which is the decimal mark, with decimal=comma or decimal=dot"
        )
    return "," if votes[","] > votes["."] else "."


def sample_blocks(n_rows: int) -> list[slice]:
    """The rows by which features are judged. They lie in blocks, since the rows of one bag differ least."""
    step = max(BLOCK_ROWS, -(-n_rows // BLOCKS))
    return [slice(start, start + BLOCK_ROWS) for start in range(0, n_rows, step)]


def sample_of_table(numbers: Any) -> np.ndarray:
    """The `sample_blocks` of a table of floats, as a matrix."""
    blocks = [numbers[rows].to_batches() for rows in sample_blocks(numbers.num_rows if numbers.num_columns else 0)]
    matrices = [np.asarray(batch.to_tensor(null_to_nan=True)) for block in blocks for batch in block if len(batch)]
    return np.concatenate(matrices) if matrices else np.empty((0, 0))


def dtype_for(x: np.ndarray, asked: str = AUTO) -> str:
    """The type for features of shape (rows, features): the one that is asked for, or else the narrowest that serves."""
    if asked != AUTO:
        return asked
    if x.ndim != 2 or not x.size or np.can_cast(x.dtype, np.float32):
        return "float32"
    values = np.sort(np.concatenate([x[rows] for rows in sample_blocks(len(x))], dtype=np.float64), axis=0)
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = values.astype(np.float32)
        differ = np.diff(values, axis=0) > NOISE * np.abs(values[1:])
    are_lost = differ & (rounded[1:] == rounded[:-1])
    # A large value that is the same throughout the sample may vary elsewhere.
    is_large_constant = ~differ.any(0) & (np.abs(values[0]) >= EXACT)
    return "float64" if (is_large_constant | (are_lost.sum(0) > MOST_LOST * differ.sum(0))).any() else "float32"


def may_have_lost_digits(sample: np.ndarray) -> bool:
    """Whether a sample that was parsed as float32 has values so close, or so large and equal, that it may have."""
    values = np.sort(sample, axis=0)
    with np.errstate(over="ignore", invalid="ignore"):
        gaps = np.diff(values, axis=0)
        are_close = (gaps > 0) & (gaps <= 2 * np.spacing(np.abs(values[1:])))
    are_merged = (gaps == 0) & (np.abs(values[1:]) >= EXACT / 256)
    is_suspect = (are_close.sum(0) > MOST_LOST * (gaps > 0).sum(0)) | (are_merged.sum(0) > len(gaps) / 4)
    return bool(is_suspect.any() or (np.abs(values) >= EXACT).any())
