"""A table's columns as text, levels, numbers, labels, outcomes or weights, whatever types their cells have."""

import logging
import re
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from milgpu.core.labels import usual_levels
from milgpu.core.schema import find_name, plain
from milgpu.core.targets import target_kind
from milgpu.data import dates
from milgpu.data.assembly import Cells, is_missing_label, tidy_cell, with_times
from milgpu.data.dates import are_dates
from milgpu.data.numbers import MISSING, as_float, as_text, looks_like_quantity
from milgpu.data.options import Options
from milgpu.data.tables.source import Source
from milgpu.runtime.errors import DataWarning, InputError, listed

log = logging.getLogger(__name__)
MOST_GRADES = 5  # so few numbers may be classes
_RELATION = re.compile(r"relation(ship)?|qualifier|operator|modifier|prefix|sign$")  # in a column's plain name
_OF_ANY_LABEL = ("", "standard", "activity", "value", "result")  # what else such a name may have
_SYMBOL = re.compile(r"""['"]?([<>=~≈≤≥]+|None|ca\.?)['"]?""")
_BOUND = re.compile(r"""^['"]?[<>≤≥]+=?\s*""")


class Texts(NamedTuple):
    """A column of text: its distinct `values` in order of appearance, and each row's index into them, or -1."""

    values: list[str]
    codes: np.ndarray

    def by_row(self) -> np.ndarray:
        """Each row's text, of shape (rows,), with "" for a missing one."""
        return np.array([*self.values, ""])[self.codes]

    def renamed(self, names: list[str]) -> "Texts":
        """With a new name for each value. Values with one name become one, and those named "" become missing."""
        if names == self.values and "" not in names:
            return self
        places: dict[str, int] = {}
        codes = [places.setdefault(name, len(places)) if name else -1 for name in names]
        return Texts(list(places), np.array([*codes, -1], np.int32)[self.codes])


def distinct(cells: pd.Series, name: str) -> tuple[np.ndarray, list[Any]]:
    """Each cell's index among the distinct values (-1 for a null), and those values."""
    try:
        codes, values = pd.factorize(cells)
    except TypeError as error:
        raise InputError(f"column {name!r} holds lists; give each value a column, or name it under ignore=") from error
    return codes.astype(np.int32), list(values.to_numpy(None if values.dtype.kind == "f" else object))


def as_texts(cells: pd.Series, name: str, missing: Collection[str] = ()) -> Texts:
    """A column as tidy text. Blank cells, and those in `missing`, have none."""
    codes, values = distinct(cells, name)
    return Texts(values, codes).renamed(["" if text in missing else text for text in map(as_text, values)])


def as_feature(cells: pd.Series, name: str, decimal: str) -> pa.ChunkedArray | Texts:
    """A column as numbers, or else as text. One that holds both is an error, as is text that was meant as a number."""
    if cells.dtype.kind == "m":
        cells = cells.dt.total_seconds()
    with suppress(pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError):
        return _plain_numbers(cells, decimal)  # the rest is for any other cells, one by one
    codes, values = distinct(cells, name)
    numbers = [as_float(value, decimal) for value in values]
    if None not in numbers:
        return pa.chunked_array([np.array([*numbers, np.nan])[codes]])
    texts = as_texts(cells, name, MISSING)
    first = numbers.index(None)
    cell = as_text(values[first])
    if any(number is not None and not np.isnan(number) for number in numbers):
        fix = "correct it"
    elif looks_like_quantity(cell) and not are_dates(texts.values):
        fix = "leave only the number in each cell"
    else:
        return texts
    raise InputError(
        f"row {cells.index[(codes == first).argmax()]}, column {name!r}: {cell!r} is not a number with the decimal "
        f"mark {decimal!r}; {fix}, or name the column under categorical= or ignore="
    )


def _plain_numbers(cells: pd.Series, decimal: str) -> pa.ChunkedArray:
    """Arrow's conversion of a whole column, which raises an error unless all its cells are plain numbers or missing."""
    column = pa.table([pa.array(cells, from_pandas=True)], [""])[0]
    if column.type in (pa.float32(), pa.float64()):
        return column
    if isinstance(column.type, pa.BaseExtensionType):
        raise pa.ArrowTypeError("a period or an interval is no number")
    if column.type in (pa.string(), pa.large_string()):
        column = pc.if_else(pc.is_in(column, pa.array(MISSING, column.type)), None, column)
        if decimal == ",":  # a full stop then groups thousands, and must not pass for the mark
            column = pc.replace_substring(pc.replace_substring(column, ".", " "), ",", ".")
    return column.cast(pa.float64(), safe=False)


@dataclass
class Table:
    """A source whose cells are loaded: a table of instances, or one with a row for each bag.

    Attributes
    ----------
    source : Source
    frame : DataFrame
        The source's cells, as its `load` gave them.
    name : str
        For messages.
    disputes : dict of str to str
        The columns on which joined tables disagree, each with a row's key.
    """

    source: Source
    frame: pd.DataFrame
    name: str = ""
    disputes: dict[str, str] = field(default_factory=dict)

    def coded(self, index: int, missing: Collection[str] = ()) -> Texts:
        """A column as tidy text. Blank cells, and those in `missing`, have none."""
        return as_texts(self._column(index), self.source.columns[index], missing)

    def texts(self, index: int) -> np.ndarray:
        """A column's cells as text, of shape (rows,)."""
        return self.coded(index).by_row()

    def numbers(self, columns: Sequence[int], decimal: str, fault: str) -> np.ndarray:
        """Some columns, of shape (rows, columns). `fault` is the error for text, with `{}` for its column's name."""
        numbers = []
        for index in columns:
            column = as_feature(self._column(index), self.source.columns[index], decimal)
            if isinstance(column, Texts):
                raise InputError(fault.format(self.source.columns[index]))
            numbers.append(column.to_numpy())
        return np.column_stack(numbers)

    def cells(self, columns: dict[str, int], options: Options, bags: np.ndarray | None = None) -> Cells:
        """Some outcomes or covariates. With each row's bag in `bags`, survival times are checked."""
        decimal = options.decimal or self.source.find_decimal(list(columns.values())) if columns else "."
        texts = {}
        for name, index in columns.items():
            codes, values = distinct(self._column(index), name)
            texts[name] = np.array([*(tidy_cell(value, decimal, options) for value in values), ""])[codes]
        return texts if bags is None else with_times(texts, bags, options)

    def weights(self, index: int, decimal: str | None) -> np.ndarray:
        """A column of weights as text, in which each number has one spelling."""
        decimal = decimal or self.source.find_decimal([index])
        codes, values = distinct(self.frame[index], "weight")
        numbers = [as_float(value, decimal) for value in values]
        texts = [as_text(value) if own is None else repr(own) for value, own in zip(values, numbers, strict=True)]
        return np.array(["" if text == "nan" else text for text in (*texts, "")])[codes]

    def labels(self, index: int, options: Options, bag: int | None = None) -> Texts:
        """A column of labels, less those that are missing. `bag` is the column of the bags, if one has many rows.

        They are a regression's if the options say so, or else if a relation beside many numbers shows it.
        """
        name = self.source.columns[index]
        relations = self._relations(name)
        are_amounts = target_kind(options.target).has_amounts
        if options.target is None and relations:
            values = self.coded(index, MISSING).values
            are_amounts = len(values) > MOST_GRADES and all(map(looks_like_quantity, values))
        cells = pd.Series(self._amounts(index, relations, options, bag)) if are_amounts else self._column(index)
        labels = as_texts(cells, name)
        return labels.renamed(["" if is_missing_label(text, options.missing) else text for text in labels.values])

    def _amounts(self, index: int, relations: Cells, options: Options, bag: int | None) -> np.ndarray:
        """A regression's labels as text. One that is only a bound is an error, without `options.bounds`.

        A bound is written in its cell, as `>10000`, or in a column beside it, as ChEMBL's `Standard Relation`.
        """
        name = self.source.columns[index]
        said = self.cells({name: index}, options) | relations
        texts = said[name]
        marked = {own: np.isin(cells, list(filter(_BOUND.match, set(cells.tolist())))) for own, cells in said.items()}
        is_bound = np.any(list(marked.values()), 0) & (texts != "")
        if options.bounds == "drop" or not is_bound.any():
            return np.where(is_bound, "", texts)
        if options.bounds == "exact":
            decimal = options.decimal or self.source.find_decimal([index])
            texts = texts.astype(object)  # so that no text is cut to fit
            texts[marked[name]] = [tidy_cell(_BOUND.sub("", text), decimal, options) for text in texts[marked[name]]]
            return texts
        row = is_bound.argmax()
        column = next(own for own in marked if marked[own][row])
        cell = f"row {self.frame.index[row]} has {said[column][row].item()!r} in {column!r}"
        count, unit = (is_bound.sum(), "rows") if bag is None else (self.frame[bag][is_bound].nunique(), "bags")
        raise InputError(
            f"{name!r} is only a bound in {count:,} of its {unit} ({cell}); "
            "bounds=drop leaves those out, and bounds=exact takes their numbers"
        )

    def _relations(self, label: str) -> Cells:
        """The columns that say how a label's number is meant: those named after it, or else those for any label."""
        names = self.source.columns
        stems = {index: _RELATION.sub("", plain(name)) for index, name in enumerate(names) if name != label}
        stems = {index: stem for index, stem in stems.items() if stem != plain(names[index])}
        own = [index for index, stem in stems.items() if stem and stem in plain(label)]
        likely = own or [index for index, stem in stems.items() if stem in _OF_ANY_LABEL]
        columns = {names[index]: as_texts(self.frame[index], names[index], MISSING) for index in likely}
        return {name: texts.by_row() for name, texts in columns.items() if all(map(_SYMBOL.fullmatch, texts.values))}

    def _column(self, index: int) -> pd.Series:
        name = self.source.columns[index]
        if name in self.disputes:
            raise InputError(f"the tables disagree on the {name!r} of {self.disputes[name]}; keep it in one")
        return self.frame[index]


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
        if doubtful and is_declared:  # any other column has been warned of, as it was tried as time stamps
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
