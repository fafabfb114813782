"""The columns that hold outcomes, covariates, amounts and weights, in a table of instances or of labels."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from milgpu.core.schema import plain
from milgpu.core.targets import target_kind
from milgpu.data.numbers import MISSING, as_float, as_text, looks_like_quantity
from milgpu.data.options import Options
from milgpu.data.outcomes import Cells, tidy_cell, with_times
from milgpu.data.tables.columns import as_texts, distinct
from milgpu.data.tables.source import Source
from milgpu.runtime.errors import InputError

MOST_GRADES = 5  # so few numbers may be classes
_RELATION = re.compile(r"relation(ship)?|qualifier|operator|modifier|prefix|sign$")  # in a column's plain name
_OF_ANY_LABEL = ("", "standard", "activity", "value", "result")  # what else such a name may have
_SYMBOL = re.compile(r"""['"]?([<>=~≈≤≥]+|None|ca\.?)['"]?""")
_BOUND = re.compile(r"""^['"]?[<>≤≥]+=?\s*""")


def find_cells(source: Source, options: Options, needs_outcomes: bool, needs_covariates: bool) -> dict[str, int]:
    """The indices of the outcomes and the covariates, by their names in the options."""
    option = "time, event or censored" if options.time else "label"
    outcomes = find_columns(source, options.outcome_columns(), option, needs_outcomes and options.needs_outcomes())
    return outcomes | find_columns(source, options.covariates, "covariates", needs_covariates)


def find_columns(source: Source, names: Sequence[str], option: str, is_needed: bool) -> dict[str, int]:
    """The index of each of some columns. If the table lacks one, that is an error, or else none is taken."""
    if not is_needed and not all(map(source.if_present, names)):
        return {}
    return {name: source.require(name, option) for name in names}


def read_cells(
    source: Source, frame: pd.DataFrame, columns: dict[str, int], options: Options, bags: np.ndarray | None = None
) -> Cells:
    """Some columns of the frame that a source gave. With each row's bag in `bags`, survival times are checked."""
    decimal = options.decimal or source.find_decimal(list(columns.values())) if columns else "."
    texts = {}
    for name, index in columns.items():
        codes, values = distinct(frame[index], name)
        tidy = [tidy_cell(value, as_text(value), decimal, options) for value in values]
        texts[name] = np.array([*tidy, ""])[codes]
    return texts if bags is None else with_times(texts, bags, options)


def read_weights(source: Source, frame: pd.DataFrame, index: int, decimal: str | None) -> np.ndarray:
    """A column of weights as text, in which each number has one spelling."""
    decimal = decimal or source.find_decimal([index])
    codes, values = distinct(frame[index], "weight")
    numbers = [as_float(value, decimal) for value in values]
    texts = [as_text(value) if own is None else repr(own) for value, own in zip(values, numbers, strict=True)]
    return np.array(["" if text == "nan" else text for text in (*texts, "")])[codes]


def are_amounts(source: Source, frame: pd.DataFrame, index: int, options: Options) -> bool:
    """Whether labels are a regression's: as the options say, or else as a relation beside many numbers shows."""
    name = source.columns[index]
    if options.target is not None or not _relations(source, frame, name):
        return target_kind(options.target).has_amounts
    values = as_texts(frame[index], name, MISSING).values
    return len(values) > MOST_GRADES and all(map(looks_like_quantity, values))


def read_amounts(
    source: Source, frame: pd.DataFrame, index: int, options: Options, bag: int | None = None
) -> np.ndarray:
    """A regression's labels as text, of shape (rows,). One that is only a bound is an error, without `options.bounds`.

    A bound is written in its cell, as `>10000`, or in a column beside it, as ChEMBL's `Standard Relation`.
    `bag` is the column of the bags, where a bag has many rows.
    """
    name = source.columns[index]
    (texts,) = read_cells(source, frame, {name: index}, options).values()
    said = {name: texts} | _relations(source, frame, name)
    marked = {own: np.isin(cells, list(filter(_BOUND.match, set(cells.tolist())))) for own, cells in said.items()}
    is_bound = np.any(list(marked.values()), 0) & (texts != "")
    if not is_bound.any():
        return texts
    if options.bounds == "drop":
        return np.where(is_bound, "", texts)
    if options.bounds == "exact":
        decimal = options.decimal or source.find_decimal([index])
        bare = [_BOUND.sub("", text) for text in texts[marked[name]].tolist()]
        texts = texts.astype(object)  # so that no text is cut to fit
        texts[marked[name]] = [tidy_cell(text, text, decimal, options) for text in bare]
        return texts.astype(str)
    row = is_bound.argmax()
    column = next(own for own in marked if marked[own][row])
    cell = f"row {frame.index[row]} has {said[column][row].item()!r} in {column!r}"
    count = f"{is_bound.sum():,} of its rows" if bag is None else f"{frame[bag][is_bound].nunique():,} of its bags"
    raise InputError(
        f"{name!r} is only a bound in {count} ({cell}); "
        "bounds=drop leaves those out, and bounds=exact takes their numbers"
    )


def _relations(source: Source, frame: pd.DataFrame, label: str) -> Cells:
    """The columns that say how a label's number is meant: those named after it, or else those for any label."""
    stems = {index: _RELATION.sub("", plain(name)) for index, name in enumerate(source.columns) if name != label}
    stems = {index: stem for index, stem in stems.items() if stem != plain(source.columns[index])}
    own = [index for index, stem in stems.items() if stem and stem in plain(label)]
    likely = own or [index for index, stem in stems.items() if stem in _OF_ANY_LABEL]
    columns = {source.columns[index]: as_texts(frame[index], source.columns[index], MISSING) for index in likely}
    return {name: texts.by_row() for name, texts in columns.items() if all(map(_SYMBOL.fullmatch, texts.values))}
