"""From scanned columns to the feature matrix: ids out, text one-hot coded, missing values reported."""

import logging
import warnings
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from milgpu.data.assembly import FEWEST_TO_JUDGE
from milgpu.data.options import Options
from milgpu.data.tables.scan import Scan
from milgpu.runtime.errors import DataWarning, InputError, listed
from milgpu.runtime.limits import MOST_LEVELS, check_fits

log = logging.getLogger(__name__)
LARGEST_COPY = 2**26  # bytes


@dataclass(frozen=True)
class Features:
    x: np.ndarray
    names: list[str]
    levels: dict[str, tuple[str, ...]]
    left_out: list[str]


def build_features(scan: Scan, order: np.ndarray, trusted: Collection[str], options: Options) -> Features:
    """The matrix with its rows in `order`. Columns in `trusted` are not judged. This empties `scan.numbers`."""
    reasons = {
        column.name: reason
        for place, column in enumerate(scan.features)
        if column.name not in trusted and (reason := _not_a_feature(scan, place, order))
    }
    for name, reason in reasons.items():
        warnings.warn(f"column {name!r} {reason} and is left out; keep= keeps it", DataWarning, stacklevel=2)
    names: list[str] = []
    levels, numeric, coded = {}, {}, []
    for place, column in enumerate(scan.features):
        if column.name in reasons:
            continue
        if column.text is None:
            numeric[place] = len(names)
            names.append(column.name)
            continue
        texts, codes = column.text.levels(fold_case=not column.declared)
        if not texts and options.like is not None:  # wholly missing in new data, but the model needs the column
            texts = list(options.like.levels.get(column.name, ()))
        if len(texts) > MOST_LEVELS:
            raise InputError(
                f"column {column.name!r} has {len(texts):,} levels, and one-hot coding takes at most {MOST_LEVELS:,}; "
                "name it under ignore="
            )
        if (codes < 0).any() and not options.impute:
            raise _missing(scan.rows[codes.argmin()], column.name)
        coded.append((len(names), len(texts), codes))
        levels[column.name] = tuple(texts)
        names += [f"{column.name}={text}" for text in texts]
    if not names:
        raise InputError("it has no feature columns")
    if len(set(names)) < len(names):
        raise InputError("a column has the name of a one-hot feature, `column=level`; rename it")
    if levels:
        log.info("one-hot coded: %s", listed(f"{name} ({len(texts)} levels)" for name, texts in levels.items()))
    check_fits("the features", (len(order), len(names)), np.dtype(options.dtype).itemsize)
    x = np.zeros((len(order), len(names)), options.dtype)
    _place_numbers(scan, numeric, x, options)
    for start, count, codes in coded:
        x[np.flatnonzero(codes >= 0), start + codes[codes >= 0]] = 1
        x[codes < 0, start : start + count] = np.nan
    return Features(_in_order(x, order), names, levels, list(reasons))


def _place_numbers(scan: Scan, numeric: dict[int, int], x: np.ndarray, options: Options) -> None:
    sources, targets = list(numeric), list(numeric.values())

    def place(start: int, chunk: np.ndarray) -> None:
        chunk = np.ascontiguousarray((chunk if len(sources) == len(chunk) else chunk[sources]).T)
        bad = np.isinf(chunk) if options.impute else ~np.isfinite(chunk)
        if bad.any():
            row, column = np.argwhere(bad)[0]
            where = scan.rows[start + row], scan.features[sources[column]].name
            if np.isnan(chunk[row, column]):
                raise _missing(*where)
            raise InputError("row {}, column {!r}: the value is infinite, or too large for {}".format(*where, x.dtype))
        x[start : start + len(chunk), slice(None) if len(targets) == x.shape[1] else targets] = chunk

    starts = np.cumsum([0, *(chunk.shape[1] for chunk in scan.numbers[:-1])])
    with ThreadPoolExecutor(2) as pool:
        placed = pool.map(place, starts, scan.numbers)
        scan.numbers.clear()  # so that each chunk is freed once it is placed
        list(placed)


def _in_order(x: np.ndarray, order: np.ndarray) -> np.ndarray:
    if (np.diff(order) == 1).all():
        return x
    if x.nbytes <= LARGEST_COPY:
        return x[order]
    from milgpu.data.tables.permute import permute_rows  # loads numba

    permute_rows(x.view(np.uint32), order)
    return x


def _missing(row: int, column: str) -> InputError:
    return InputError(
        f"row {row}, column {column!r}: the value is missing or NaN; fill it in, or use impute=median or ignore="
    )


def _not_a_feature(scan: Scan, place: int, order: np.ndarray) -> str | None:
    column, bag, rows = scan.features[place], scan.roles["bag"], len(order)
    if column.text is None and column.first_number is None:
        return "is empty"
    if rows < FEWEST_TO_JUDGE:
        return None
    if column.text is not None:
        if len(column.text.places) > max(rows / 2, FEWEST_TO_JUDGE - 1):
            return "has a different text in most rows, like an id,"
        values = column.text.codes
    else:
        head = scan.numbers[0][place][:FEWEST_TO_JUDGE]
        if (head != head.round()).any():
            return None
        values = scan.column(place)
    bags, values = bag.codes[order], values[order]
    within, steps = np.diff(bags) == 0, np.diff(values)
    if column.text is None and (steps[within] == 1).all() and within.sum() >= FEWEST_TO_JUDGE // 2:
        return "counts the rows, like an id,"
    one_each = (steps[within] == 0).all() and len(np.unique(values)) == len(bag.places) >= FEWEST_TO_JUDGE // 2
    if one_each and (column.text is not None or np.ptp(values) == len(bag.places) - 1):
        return "names the bags a second time"
    if column.text is None and np.ptp(values) == rows - 1 and len(np.unique(values)) == rows:
        return "counts the rows, like an id,"
    return None
