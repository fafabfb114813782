"""From scanned columns to the feature matrix: ids out, text one-hot coded, missing values reported."""

import logging
import warnings
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from milgpu.data.assembly import FEWEST_TO_JUDGE
from milgpu.data.options import Options
from milgpu.data.tables.columns import TextColumn
from milgpu.data.tables.scan import Scan
from milgpu.runtime.errors import DataWarning, InputError, listed
from milgpu.runtime.limits import MOST_LEVELS, check_fits

log = logging.getLogger(__name__)
LARGEST_COPY = 2**26  # bytes; a larger matrix is reordered in place


@dataclass(frozen=True)
class Features:
    """A table's feature matrix.

    Attributes
    ----------
    x : ndarray of shape (instances, features)
    names : list of str of length features
        The one-hot features of a text column are named `column=level`.
    levels : dict of str to tuple of str
        The levels of each text column.
    left_out : list of str
        The columns that were empty or looked like ids.
    """

    x: np.ndarray
    names: list[str]
    levels: dict[str, tuple[str, ...]]
    left_out: list[str]


def build_features(scan: Scan, order: np.ndarray, trusted: Collection[str], options: Options) -> Features:
    """Build the feature matrix. This empties `scan.numbers`, to free its memory.

    Parameters
    ----------
    scan : Scan
    order : ndarray of shape (rows,)
        The order of rows that makes each bag's adjacent.
    trusted : collection of str
        The columns to keep even if they are empty or look like ids.
    options : Options

    Returns
    -------
    Features
    """
    left_out = _left_out(scan, order, trusted)
    names: list[str] = []
    levels = {}
    numeric = {}  # from an index in `scan.features` to a column of x
    one_hot = []  # for each text column: its first column of x, its number of levels, and each row's level
    for index, column in enumerate(scan.features):
        if column.name in left_out:
            continue
        if column.text is None:
            numeric[index] = len(names)
            names.append(column.name)
        else:
            texts, codes = _checked_levels(column.text, column.declared, scan.rows, options)
            one_hot.append((len(names), len(texts), codes))
            levels[column.name] = tuple(texts)
            names += [f"{column.name}={text}" for text in texts]
    if not names:
        raise InputError("it has no feature columns")
    if len(set(names)) < len(names):
        raise InputError("a column has the name of a one-hot feature, `column=level`; rename it")
    if levels:
        log.info("one-hot coded: %s", listed(f"{name} ({len(texts)} levels)" for name, texts in levels.items()))

    shape = (len(order), len(names))
    check_fits("the features", shape, np.dtype(options.dtype).itemsize)
    x = np.zeros(shape, options.dtype)
    _copy_numbers(scan, numeric, x, options)
    for start, count, codes in one_hot:
        known = codes >= 0
        x[np.flatnonzero(known), start + codes[known]] = 1
        x[~known, start : start + count] = np.nan
    return Features(_reordered(x, order), names, levels, left_out)


def _checked_levels(
    column: TextColumn, declared: bool, rows: np.ndarray, options: Options
) -> tuple[list[str], np.ndarray]:
    """A text column's levels, and each row's index into them."""
    texts, codes = column.levels(fold_case=not declared)
    if not texts and options.like is not None:  # wholly missing in new data, but the model needs the column
        texts = list(options.like.levels.get(column.name, ()))
    if len(texts) > MOST_LEVELS:
        raise InputError(
            f"column {column.name!r} has {len(texts):,} levels, and one-hot coding takes at most {MOST_LEVELS:,}; "
            "name it under ignore="
        )
    if (codes < 0).any() and not options.impute:
        raise _missing_value(rows[codes.argmin()], column.name)
    return texts, codes


def _copy_numbers(scan: Scan, numeric: dict[int, int], x: np.ndarray, options: Options) -> None:
    """Move the numeric columns from the scan's chunks into `x`, and refuse values that are not allowed."""
    sources = list(numeric)
    targets = slice(None) if len(numeric) == x.shape[1] else list(numeric.values())  # a slice is faster

    def copy_chunk(start: int, chunk: np.ndarray) -> None:
        if len(sources) < len(chunk):
            chunk = chunk[sources]
        chunk = np.ascontiguousarray(chunk.T)
        bad = np.isinf(chunk) if options.impute else ~np.isfinite(chunk)
        if bad.any():
            row, column = np.argwhere(bad)[0]
            row_number = scan.rows[start + row]
            name = scan.features[sources[column]].name
            if np.isnan(chunk[row, column]):
                raise _missing_value(row_number, name)
            raise InputError(f"row {row_number}, column {name!r}: the value is infinite, or too large for {x.dtype}")
        x[start : start + len(chunk), targets] = chunk

    starts = np.cumsum([0, *(chunk.shape[1] for chunk in scan.numbers[:-1])])
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(copy_chunk, starts, scan.numbers)
        scan.numbers.clear()  # so that each chunk is freed once it is copied
        list(results)  # raises the first error


def _reordered(x: np.ndarray, order: np.ndarray) -> np.ndarray:
    if (np.diff(order) == 1).all():
        return x
    if x.nbytes <= LARGEST_COPY:
        return x[order]
    from milgpu.data.tables.permute import permute_rows  # loads numba

    permute_rows(x.view(np.uint32), order)
    return x


def _missing_value(row: int, column: str) -> InputError:
    return InputError(
        f"row {row}, column {column!r}: the value is missing or NaN; fill it in, or use impute=median or ignore="
    )


def _left_out(scan: Scan, order: np.ndarray, trusted: Collection[str]) -> list[str]:
    """The names of the columns that are empty or look like ids. Each gets a warning."""
    names = []
    for index, column in enumerate(scan.features):
        reason = None if column.name in trusted else _why_not_a_feature(scan, index, order)
        if reason:
            warnings.warn(f"column {column.name!r} {reason} and is left out; keep= keeps it", DataWarning, stacklevel=2)
            names.append(column.name)
    return names


def _why_not_a_feature(scan: Scan, index: int, order: np.ndarray) -> str | None:
    column = scan.features[index]
    n_rows = len(order)
    is_numeric = column.text is None
    if is_numeric and column.first_number is None:
        return "is empty"
    if n_rows < FEWEST_TO_JUDGE:
        return None
    if column.text is not None:
        if len(column.text.places) > max(n_rows / 2, FEWEST_TO_JUDGE - 1):
            return "has a different text in most rows, like an id,"
        values = column.text.codes[order]
    else:
        head = scan.numbers[0][index][:FEWEST_TO_JUDGE]
        if (head != head.round()).any():  # ids are whole numbers
            return None
        values = scan.column(index)[order]

    bag_column = scan.roles["bag"]
    n_bags = len(bag_column.places)
    same_bag = np.diff(bag_column.codes[order]) == 0
    steps_within_bags = np.diff(values)[same_bag]
    if is_numeric and (steps_within_bags == 1).all() and len(steps_within_bags) >= FEWEST_TO_JUDGE // 2:
        return "counts the rows, like an id,"
    one_for_each_bag = (steps_within_bags == 0).all() and len(np.unique(values)) == n_bags >= FEWEST_TO_JUDGE // 2
    if one_for_each_bag and (not is_numeric or np.ptp(values) == n_bags - 1):
        return "names the bags a second time"
    if is_numeric and np.ptp(values) == n_rows - 1 and len(np.unique(values)) == n_rows:
        return "counts the rows, like an id,"
    return None
