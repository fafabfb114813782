"""Annotations from a filled-in `review.csv`, or from any table that names instances as it does."""

import logging
import warnings
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from milgpu.core.annotations import annotations_of, with_annotations
from milgpu.core.arrays import as_array
from milgpu.core.dataset import Dataset
from milgpu.core.labels import as_number
from milgpu.core.schema import REVIEW
from milgpu.data.assembly import as_annotations
from milgpu.data.cohorts.label_tables import open_table
from milgpu.data.numbers import as_float, as_text, one_line
from milgpu.data.opening import errors_named
from milgpu.data.options import Options
from milgpu.data.tables.columns import Table
from milgpu.runtime.errors import DataWarning, InputError, listed

log = logging.getLogger(__name__)
SINGLE_ROUNDING = 2e-7  # of a feature's value
SHORTENED_FROM = 1e11  # a spreadsheet saves such a number with only a few digits
UNKNOWN, SHARED = -1, -2  # in place of an index, for a name that nothing has, or several things


def with_reviews(data: Dataset, tables: Sequence[Any]) -> Dataset:
    """Add the answers in some tables to the annotations of `data`. A later answer replaces an earlier one."""
    known = annotations_of(data.bags)
    annotations = np.full(data.bags.n_instances, np.nan, np.float32) if known is None else known.copy()
    for given in tables:
        table = open_table(given, Options())
        with errors_named(table.name):
            rows, answers = _answers(table, data)
        annotations[rows] = answers
        log.info("%s: %d answers, of which %d say yes", table.name, len(answers), answers.sum())
    data.bags = with_annotations(data.bags, annotations)
    return data


def _answers(table: Table, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the instances that a table has answers for, and those as 1 and 0."""
    source = table.source
    column = source.find(REVIEW.answer)
    if column is None:
        raise InputError(f"it has no column {REVIEW.answer!r} of answers; its columns are {listed(source.columns, 8)}")
    answers = as_annotations(table.coded(column).by_row(), table.frame.index, data)
    if np.isnan(answers).all():
        raise InputError(f"its column {REVIEW.answer!r} is empty; write 1 or 0 in some rows, and save the file")
    table = Table(source, table.frame[~np.isnan(answers)], table.name)
    answers = answers[~np.isnan(answers)]

    bag_ids, bags = _bags(table, data)
    if (bags < 0).all():
        raise InputError(f"none of its bags ({listed(bag_ids, 2)}) is in these data ({listed(data.bag_ids, 2)})")
    if (bags < 0).any():
        absent = listed(dict.fromkeys(bag_ids[bags < 0]))
        warnings.warn(f"{table.name} has answers for bag {absent}, which the data lack", DataWarning, stacklevel=2)
    table = Table(source, table.frame[bags >= 0], table.name)
    answers = answers[bags >= 0]
    rows = _instances(table, data, bags[bags >= 0])
    _check_cells(table, data, bags[bags >= 0], rows)
    is_disputed = np.isin(rows, rows[answers == 1]) & (answers == 0)
    if is_disputed.any():
        raise InputError(f"row {table.frame.index[is_disputed][0]} says no of an instance of which another says yes")
    return rows, answers


def _bags(table: Table, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Each row's bag id, and the index of that bag, which is negative if the data lack it."""
    column = _find(table, REVIEW.bag, data.bags.schema.options.get("bag"))
    if column is None:
        raise InputError(f"it has no column {REVIEW.bag!r}, which says whose instances these are")
    texts = table.texts(column)
    return texts, _places(texts, data.bag_ids)


def _places(wanted: np.ndarray, names: np.ndarray) -> np.ndarray:
    """Where some texts are among `names`. A spreadsheet may have saved 007 as 7, or kept a formula's apostrophe."""
    places: dict[Any, int] = {}
    for place, name in enumerate(_in_one_line(names)):
        for key in {name, as_number(name)} - {None}:
            places[key] = SHARED if key in places else place
    spellings = ((text, text.removeprefix("'"), as_number(text)) for text in _in_one_line(wanted))
    return np.array([next((places[key] for key in keys if key in places), UNKNOWN) for keys in spellings], np.int64)


def _find(table: Table, *names: str | None) -> int | None:
    return next((index for name in names if name and (index := table.source.find(name)) is not None), None)


def _instances(table: Table, data: Dataset, bags: np.ndarray) -> np.ndarray:
    """Each row's instance: the only one of its bag with that id, or else the one at that place in its bag."""
    starts, sizes = data.bags.starts[bags], data.bags.sizes[bags]
    places = np.full(len(bags), np.nan)
    if (column := table.source.find(REVIEW.instance)) is not None:
        places = _numbers(table, column)
    column = _find(table, REVIEW.instance_id, data.bags.schema.options.get("instance_id"))
    if column is not None and data.instance_ids is not None:
        wanted = table.texts(column)
        for bag in np.unique(bags).tolist():
            own = np.flatnonzero((bags == bag) & (wanted != ""))
            by_id = _places(wanted[own], data.instance_ids[data.bags.rows_of([bag])])
            for row in own[by_id == UNKNOWN][:1]:
                raise InputError(
                    f"row {table.frame.index[row]} names the instance {wanted[row][:60]!r}, which bag "
                    f"{data.bag_ids[bag]} lacks; correct that id, or delete the row"
                )
            places[own] = np.where(by_id == SHARED, places[own], by_id)
    is_unknown = ~((places >= 0) & (places < sizes) & (places % 1 == 0))
    if is_unknown.any():
        row = is_unknown.argmax()
        raise InputError(
            f"row {table.frame.index[row]} names no instance of bag {data.bag_ids[bags[row]]}, which has "
            f"{sizes[row]:,}; the column {REVIEW.instance!r} counts them from 0"
        )
    return starts + places.astype(np.int64)


def _numbers(table: Table, column: int) -> np.ndarray:
    """NaN where a cell has none."""
    decimal = table.source.find_decimal([column])
    cells = table.frame[column].tolist()
    return np.array([None if pd.isna(cell) else as_float(cell, decimal) for cell in cells], np.float64)


def _check_cells(table: Table, data: Dataset, bags: np.ndarray, rows: np.ndarray) -> None:
    """Refuse answers that would go to other instances than those which were reviewed, as after the data were sorted.

    An instance is recognised by its numbers, its position and its texts, where the table shows any, or else by its row.
    """
    shown = {name: index for index, name in enumerate(table.source.columns) if name not in REVIEW}
    numbers = _numbers_in_data(data, rows, shown)
    cells = None if data.source_table is None or data.bags.source_rows is None else data.source_table.cells
    texts = [] if cells is None else [name for name in cells.columns if name in shown and name not in numbers]
    differing = {name: _differ(_numbers(table, shown[name]), values) for name, values in numbers.items()}
    for name in texts:
        assert cells is not None
        column = cells.iloc[:, list(cells.columns).index(name)]
        differing[name] = _are_of_others(table.texts(shown[name]), column, data, bags, rows)
    in_source = data.rows_in_source(rows)
    row_column = table.source.find(REVIEW.row)
    if not differing and row_column is not None and in_source is not None and in_source.dtype.kind in "iu":
        differing[REVIEW.row] = np.abs(_numbers(table, row_column) - in_source) > 0
    for name, differs in differing.items():
        if differs.any():
            raise InputError(
                f"row {table.frame.index[differs.argmax()]} has another {name!r} than its instance in the data, so the "
                f"answers may be of other instances; use the data that were reviewed, or delete the column {name!r} "
                "from the review if each bag's rows are still in their order"
            )


def _numbers_in_data(data: Dataset, rows: np.ndarray, names: Collection[str]) -> dict[str, np.ndarray]:
    """Those of the features and the coordinates of some instances that have these names."""
    features = {name: own[None] for name, own in data.bags.schema.features().items() if None in own and name in names}
    numbers = {}
    if features:
        x = as_array(data.bags.parts(rows, np.ones_like(rows)).x)
        numbers = {name: x[:, index] for name, index in features.items()}
    if data.coords is not None:
        numbers |= {name: own for name, own in zip(data.coord_names, data.coords[rows].T, strict=True) if name in names}
    return numbers


def _differ(shown: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Where a number is not the value, rounded to the digits that it has. A blank differs from nothing."""
    last_digits = [Decimal(repr(own)).normalize().as_tuple().exponent for own in np.nan_to_num(shown).tolist()]
    steps = 10.0 ** np.where(np.abs(shown) < SHORTENED_FROM, np.minimum(last_digits, 0), last_digits)
    return np.abs(shown - values) > steps / 2 + SINGLE_ROUNDING * np.abs(values)


def _are_of_others(shown: np.ndarray, column: Any, data: Dataset, bags: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Where a text is not its instance's, but another's of the same bag. Any other may be a date in a new spelling."""
    source_rows = data.bags.source_rows
    assert source_rows is not None
    shown = _in_one_line(shown)
    differs = (shown != _in_one_line(column.iloc[source_rows[rows]])) & (shown != "")
    for bag in np.unique(bags[differs]).tolist():
        of_bag = column.iloc[source_rows[data.bags.rows_of([bag])]].drop_duplicates()
        differs[bags == bag] &= np.isin(shown[bags == bag], _in_one_line(of_bag))
    return differs


def _in_one_line(cells: Any) -> np.ndarray:
    return np.array([one_line(as_text(cell)) for cell in cells.tolist()], object)
