"""Annotations from a filled-in `review.csv`, or from any table that names instances as it does."""

import logging
import warnings
from collections.abc import Sequence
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
MOST_COMPARED = 8  # columns, by which an instance is recognised
ROUNDING = 0.01  # of a value, that a spreadsheet may have lost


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
    _check_values(table, data, rows)
    is_disputed = np.isin(rows, rows[answers == 1]) & (answers == 0)
    if is_disputed.any():
        raise InputError(f"row {table.frame.index[is_disputed][0]} says no of an instance of which another says yes")
    return rows, answers


def _bags(table: Table, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Each row's bag id, and the index of that bag or -1. A spreadsheet may have saved the id 007 as 7."""
    column = _find(table, REVIEW.bag, data.bags.schema.options.get("bag"))
    if column is None:
        raise InputError(f"it has no column {REVIEW.bag!r}, which says whose instances these are")
    places: dict[Any, int] = {}
    for place, bag in enumerate(map(as_text, data.bag_ids.tolist())):
        places[bag] = place
        if (number := as_number(bag)) is not None:
            places[number] = -1 if number in places else place
    texts = table.texts(column)
    found = [places.get(own, places.get(own.removeprefix("'"), places.get(as_number(own), -1))) for own in texts]
    return texts, np.array(found)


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
            ids = pd.Series([one_line(as_text(own)) for own in data.instance_ids[data.bags.rows_of([bag])]])
            place_of_id = {name: place for place, name in ids.drop_duplicates(keep=False).items()}
            for row in np.flatnonzero(bags == bag).tolist():
                places[row] = place_of_id.get(wanted[row], place_of_id.get(wanted[row][1:], places[row]))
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


def _check_values(table: Table, data: Dataset, rows: np.ndarray) -> None:
    """Refuse answers that would go to other instances than those which were reviewed, as after the data were sorted.

    An instance is recognised by its numbers and its position, where the table shows any, or else by its row.
    """
    features = data.bags.schema.features()
    numeric = [name for name in features if None in features[name] and name in table.source.columns]
    numeric = [name for name in numeric if name not in REVIEW][:MOST_COMPARED]
    expected: dict[str, np.ndarray] = {}
    if numeric:
        x = as_array(data.bags.parts(rows, np.ones_like(rows)).x)
        expected = {name: x[:, features[name][None]] for name in numeric}
    if data.coords is not None:
        expected |= dict(zip(data.coord_names, data.coords[rows].T, strict=True))
    expected = {name: values for name, values in expected.items() if name in table.source.columns}
    tolerance = ROUNDING
    in_source = data.rows_in_source(rows)
    if not expected and in_source is not None and in_source.dtype.kind in "iu" and REVIEW.row in table.source.columns:
        expected = {REVIEW.row: in_source}
        tolerance = 0.0
    for name, values in expected.items():
        shown = _numbers(table, table.source.columns.index(name))
        differs = np.abs(shown - values) > tolerance * (np.abs(values) + np.nan_to_num(values).std())
        if differs.any():
            row = differs.argmax()
            raise InputError(
                f"row {table.frame.index[row]} has {shown[row]:g} in {name!r}, but its instance in the data has "
                f"{values[row]:g}, so the answers may be of other instances; use the data that were reviewed, or "
                f"delete the column {name!r} from the review if each bag's rows are still in their order"
            )
