"""From a table's columns to the feature matrix: ids left out, text one-hot coded, and missing values reported."""

import logging
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from milgpu.core.labels import usual_levels
from milgpu.core.schema import find_name
from milgpu.data import dates
from milgpu.data.assembly import FEWEST_TO_JUDGE
from milgpu.data.numbers import AUTO, as_text, dtype_for, sample_of_table
from milgpu.data.options import Options
from milgpu.data.tables.columns import Texts
from milgpu.runtime.errors import DataWarning, InputError, listed
from milgpu.runtime.limits import MOST_LEVELS, check_fits

log = logging.getLogger(__name__)
Columns = dict[str, pa.ChunkedArray | Texts]  # numbers or text, by name
BLOCK_CELLS = 2**17  # that are turned from columns into rows at a time


def as_levels(texts: Texts, name: str, options: Options, is_declared: bool) -> Texts:
    """Join the spellings of one level: of a date, and unless the column is declared to be text, of a word.

    In new data, words are joined as they were in training, and take the model's spelling.
    """
    trained_on = options.like.levels.get(name, ()) if options.like else ()
    if dates.are_dates(trained_on) if options.like else dates.is_date_name(name):
        texts = texts.renamed(dates.from_serials(texts.values) or texts.values)
    if dates.are_dates(texts.values):
        order = options.dates or dates.find_order(texts.values) or options.remembered("dates")
        doubtful = [] if order else list(filter(dates.in_doubt, texts.values))
        if doubtful:
            message = f"column {name!r}: day and month are in doubt in {listed(doubtful)}, so they stay as typed"
            warnings.warn(f"{message}; say dates=day_first or dates=month_first", DataWarning, stacklevel=2)
        as_trained = {dates.respelled(level, order): level for level in trained_on if dates.are_dates([level])}
        spellings = [dates.respelled(text, order) for text in texts.values]
        pairs = zip(texts.values, spellings, strict=True)
        return texts.renamed([text if text in trained_on else as_trained.get(new, new) for text, new in pairs])
    if options.like and (own_name := find_name(name, options.remembered("joined_spellings", ()))):
        trained_on = options.like.levels.get(own_name, ())
    elif is_declared:
        return texts
    levels = usual_levels([*trained_on, *texts.values])
    joined = texts.renamed([text if text in trained_on else levels[text] for text in texts.values])
    if len(joined.values) < len(texts.values):
        log.info("column %r: levels that differ only in letter case count as one; categorical= keeps them apart", name)
    return joined


def why_not_a_feature(column: pa.ChunkedArray | Texts, order: np.ndarray, sizes: np.ndarray) -> str | None:
    """The reason to leave a column out, or None. In `order`, the rows form bags of these `sizes`."""
    n_rows = len(order)
    is_numeric = not isinstance(column, Texts)
    if not isinstance(column, Texts):
        head = column[:FEWEST_TO_JUDGE].to_numpy()
        if np.isnan(head).all() and pc.all(column.is_null(nan_is_null=True)).as_py():
            return "is empty"
        if (head != head.round()).any():  # ids are whole numbers
            return None
    elif len(column.values) > max(n_rows / 2, FEWEST_TO_JUDGE - 1):
        return "has a different text in most rows, like an id,"
    if n_rows < FEWEST_TO_JUDGE:
        return None

    values = (column.codes if isinstance(column, Texts) else column.to_numpy())[order]
    steps_within_bags = np.delete(np.diff(values), sizes.cumsum()[:-1] - 1)
    if is_numeric and (steps_within_bags == 1).all() and len(steps_within_bags) >= FEWEST_TO_JUDGE // 2:
        return "counts the rows, like an id,"
    one_for_each_bag = (steps_within_bags == 0).all() and len(np.unique(values)) == len(sizes) >= FEWEST_TO_JUDGE // 2
    if one_for_each_bag and (not is_numeric or np.ptp(values) == len(sizes) - 1):
        return "names the bags a second time"
    if is_numeric and np.ptp(values) == n_rows - 1 and len(np.unique(values)) == n_rows:
        return "counts the rows, like an id,"
    return None


def warn_of_serial_dates(numbers: pa.ChunkedArray, name: str) -> None:
    """A spreadsheet's date that has lost its format is a count of days, which only its column's name gives away."""
    if dates.is_date_name(name) and dates.from_serials(list(map(as_text, numbers.drop_null().unique().to_pylist()))):
        message = f"column {name!r} seems to hold a spreadsheet's dates as counts of days, and is read as numbers"
        warnings.warn(f"{message}; categorical= reads it as dates, and keep= as numbers", DataWarning, stacklevel=2)


def build_features(
    columns: Columns, rows: pd.Index, order: np.ndarray, options: Options
) -> tuple[np.ndarray, list[str], dict[str, tuple[str, ...]]]:
    """Build the feature matrix. The one-hot features of a text column are named `column=level`.

    Parameters
    ----------
    columns : dict of str to numbers or Texts
    rows : Index
        What the user calls the rows.
    order : ndarray of shape (rows,)
        The rows of the columns, as the matrix is to have them.
    options : Options

    Returns
    -------
    x : ndarray of shape (instances, features)
    names : list of str
    levels : dict of str to tuple of str
    """
    names: list[str] = []
    starts = {}  # each column's first feature
    levels = {}
    for name, column in columns.items():
        starts[name] = len(names)
        if isinstance(column, Texts):
            levels[name] = _sorted_levels(column, name, options)
        names += [f"{name}={level}" for level in levels[name]] if name in levels else [name]
    if not names:
        raise InputError("it has no feature columns")
    if len(set(names)) < len(names):
        raise InputError("a column has the name of a one-hot feature, `column=level`; rename it")
    numbers = pa.table({name: column for name, column in columns.items() if name not in levels})
    dtype = dtype_for(sample_of_table(numbers)) if options.dtype == AUTO else options.dtype
    check_fits("the features", (len(order), len(names)), np.dtype(dtype).itemsize)

    pa.default_memory_pool().release_unused()  # what parsing has left, before the largest array comes
    x = np.zeros((len(order), len(names)), dtype)
    _copy_numbers(numbers, x, order, [starts[name] for name in numbers.column_names], rows, options)
    for name, own in levels.items():
        texts = columns[name]
        if (texts.codes < 0).any() and not options.impute:
            raise _missing_value(rows[texts.codes.argmin()], name)
        one_hot = np.array([*np.equal.outer(np.array(texts.values, str), own), [np.nan] * len(own)], x.dtype)
        x[:, starts[name] : starts[name] + len(own)] = one_hot[texts.codes[order]]
    if levels:
        log.info("one-hot coded: %s", listed(f"{name} ({len(own)} levels)" for name, own in levels.items()))
    return x, names, levels


def _sorted_levels(texts: Texts, name: str, options: Options) -> tuple[str, ...]:
    if len(texts.values) > MOST_LEVELS:
        raise InputError(
            f"column {name!r} has {len(texts.values):,} levels, and one-hot coding takes at most {MOST_LEVELS:,}; "
            "name it under ignore="
        )
    if not texts.values and options.like:  # wholly missing in new data, but the model needs the column
        return options.like.levels.get(name, ())
    return tuple(sorted(texts.values, key=lambda text: (text.casefold(), text)))


def _copy_numbers(
    numbers: pa.Table, x: np.ndarray, order: np.ndarray, features: list[int], rows: pd.Index, options: Options
) -> None:
    """Copy a table into the columns `features` of `x`, in blocks, and refuse values that are not allowed."""
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    batches = numbers.to_batches(max(64, BLOCK_CELLS // max(1, len(features))))
    starts = np.cumsum([0, *map(len, batches)])

    def copy_batch(start: int, batch: pa.RecordBatch) -> None:
        with np.errstate(over="ignore"):  # too large a value becomes infinite, and is reported as such
            block = np.asarray(batch.to_tensor(null_to_nan=True, row_major=False), x.dtype)
        bad = np.isinf(block) if options.impute else ~np.isfinite(block)
        if bad.any():
            row, column = np.argwhere(bad)[0]
            name = numbers.column_names[column]
            if np.isnan(block[row, column]):
                raise _missing_value(rows[start + row], name)
            cell = f"row {rows[start + row]}, column {name!r}"
            raise InputError(f"{cell}: the value is infinite, or too large for {x.dtype}")
        own = places[start : start + len(block)]
        x[own if len(features) == x.shape[1] else (own[:, None], features)] = block

    def copy_half(half: np.ndarray) -> None:
        for number in half.tolist():
            copy_batch(starts[number], batches[number])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(copy_half, np.array_split(np.arange(len(batches)), 2)))


def _missing_value(row: object, column: str) -> InputError:
    return InputError(
        f"row {row}, column {column!r}: the value is missing or NaN; fill it in, or use impute=median or ignore="
    )
