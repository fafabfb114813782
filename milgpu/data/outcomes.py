"""Labels that take several columns, and covariates: from a text for each bag to arrays.

Every reader hands over the cells of `Options.outcome_columns` and `Options.covariates` in the same form.
"""

import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.covariates import Covariates
from milgpu.core.labels import are_alike, as_flags, as_numbers, usual_levels
from milgpu.core.schema import Schema
from milgpu.core.targets.survival import survival_labels
from milgpu.data.assembly import is_missing_label
from milgpu.data.numbers import looks_like_quantity, parse_number
from milgpu.data.options import Options
from milgpu.runtime.errors import DataWarning, InputError, listed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cells:
    """Some columns of a table, by the names that the options give them.

    Attributes
    ----------
    columns : dict from str to ndarray of shape (rows,)
        Text, which is "" where a value is missing. Numbers have a dot as their decimal mark.
    """

    columns: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __getitem__(self, rows: np.ndarray) -> "Cells":
        return Cells({name: texts[rows] for name, texts in self.columns.items()})

    def has(self, names: Sequence[str]) -> bool:
        """Whether there are some names, and all are among the columns."""
        return bool(names) and all(name in self.columns for name in names)


def tidy_cell(cell: object, text: str, decimal: str, options: Options) -> str:
    """A cell and its `as_text` in the form that `Cells` holds, so that one number has one spelling."""
    if is_missing_label(text) or any(are_alike(text, mark) for mark in options.missing):
        return ""
    number = parse_number(text, decimal if isinstance(cell, str) else ".")
    if number is None or text.isalpha():  # such as "true"
        return text
    return "" if np.isnan(number) else repr(number).removesuffix(".0")


def is_labelled(cells: Cells, options: Options) -> np.ndarray:
    """A mask of the rows: those with both parts of a survival label, or with any of several labels."""
    filled = [cells.columns[name] != "" for name in options.outcome_columns()]
    return np.all(filled, 0) if options.time else np.any(filled, 0)


def outcome_labels(cells: Cells, options: Options) -> np.ndarray:
    """The labels of rows that are all labelled: a structured array for survival, and else of shape (rows, labels)."""
    if not options.time:
        return flag_columns(cells, options.label_columns, options)
    time = as_numbers(cells.columns[options.time], f"column {options.time!r} must hold times, but it has")
    if (time < 0).any():
        raise InputError(f"column {options.time!r} has the time {time.min():g}; a time cannot be negative")
    _, column = options.outcome_columns()
    (says_yes,) = flag_columns(cells, [column], options).T == 1
    event = says_yes if options.event else ~says_yes
    meaning = "event" if options.event else "censored"
    said = next(iter(cells.columns[column][says_yes].tolist()), None)
    flag = repr(column) if said in (None, "1") else f"{said!r} in {column!r}"
    log.info("took %s to mean %s: %s events among %s bags", flag, meaning, f"{event.sum():,}", f"{len(event):,}")
    return survival_labels(event, time)


def flag_columns(cells: Cells, names: Sequence[str], options: Options) -> np.ndarray:
    """Columns that say yes or no as 1, 0 and NaN, of shape (rows, columns)."""
    return np.column_stack([as_flags(cells.columns[name], f"column {name!r}", options.positive) for name in names])


def with_covariates(bags: Bags, cells: Cells, options: Options) -> Bags:
    """Bags with the covariates in their rows of `cells`: numbers as they are, and text one-hot."""
    texts_in_training = options.remembered("text_covariates", ())
    columns: dict[str, np.ndarray] = {}
    levels = {}
    for name in options.covariates:
        texts = cells.columns[name]
        distinct = sorted(set(texts.tolist()) - {""})
        if not distinct:
            warnings.warn(f"the covariate {name!r} is blank for every bag", DataWarning, stacklevel=2)
        words = [text for text in distinct if parse_number(text) is None]
        if name not in (*options.categorical, *texts_in_training):
            if not words:
                columns[name] = _numbers(texts, name)
                continue
            if len(words) < len(distinct) / 2 or all(map(looks_like_quantity, words)):
                raise InputError(
                    f"the covariate {name!r} holds numbers, and also {listed(words)}; correct that, or name it "
                    "under missing=, or the column under categorical="
                )
        keeps_spellings = name in options.categorical or options.like is not None  # a model matches them to its own
        level_of_text = {text: text for text in distinct} if keeps_spellings else usual_levels(distinct)
        level_of_bag = np.array([level_of_text.get(text, "") for text in texts.tolist()])
        levels[name] = tuple(sorted(set(level_of_text.values()))) or ("",)
        for level in levels[name]:
            columns[f"{name}={level}"] = np.where(texts == "", np.nan, level_of_bag == level)
    bags = bags.with_covariates(Covariates(np.column_stack(list(columns.values())), Schema(tuple(columns), levels)))
    bags.schema = bags.schema.with_options(text_covariates=list(levels) or None)
    return bags


def _numbers(texts: np.ndarray, name: str) -> np.ndarray:
    numbers = np.array([parse_number(text) for text in texts.tolist()], dtype=np.float64)
    if np.isinf(numbers).any():
        raise InputError(f"the covariate {name!r} has an infinite value; leave it blank if it is missing")
    return numbers
