"""Labels that take several columns, and covariates: from a text for each bag to arrays.

Every reader hands over the cells of `Options.outcome_columns` and `Options.covariates` in the same form.
"""

import logging
import warnings
from collections.abc import Sequence

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.covariates import Covariates
from milgpu.core.labels import are_alike, as_flags, as_numbers, usual_levels
from milgpu.core.schema import Schema
from milgpu.core.targets.survival import survival_labels
from milgpu.data.assembly import is_missing_label
from milgpu.data.numbers import as_text, looks_like_quantity, parse_number
from milgpu.data.options import Options
from milgpu.runtime.errors import DataWarning, InputError, listed

log = logging.getLogger(__name__)
# Columns by the names that the options give them. Each is text of shape (rows,), which is "" where a value is missing.
# Numbers have a dot as their decimal mark.
Cells = dict[str, np.ndarray]


def has_all(cells: Cells, names: Sequence[str]) -> bool:
    """Whether there are some names, and all are among the columns."""
    return bool(names) and all(name in cells for name in names)


def tidy_cell(cell: object, decimal: str, options: Options) -> str:
    """A cell in the form that `Cells` holds, so that one number has one spelling."""
    text = as_text(cell)
    if is_missing_label(text) or any(are_alike(text, mark) for mark in options.missing):
        return ""
    number = parse_number(text, decimal if isinstance(cell, str) else ".")
    if number is None or text.isalpha():  # such as "true"
        return text
    return "" if np.isnan(number) else repr(number).removesuffix(".0")


def is_labelled(cells: Cells, options: Options) -> np.ndarray:
    """A mask of the rows: those with both parts of a survival label, or with any of several labels."""
    filled = [cells[name] != "" for name in options.outcome_columns()]
    return np.all(filled, 0) if options.time else np.any(filled, 0)


def with_times(cells: Cells, bags: np.ndarray, options: Options) -> Cells:
    """Of two columns of survival times, put in both the one that a row's status calls for. `bags` has each row's bag.

    It is an error if the blank times go with one status, since to leave those bags out would bias every estimate.
    """
    if not options.time or not has_all(cells, options.outcome_columns()):
        return cells
    *names, flag = options.outcome_columns()
    status = cells[flag]
    if len(names) == 2:
        is_event = flag_columns(cells, [flag], options)[:, 0] == bool(options.event)
        is_censored = ~is_event & (status != "")

        def share_of_events(name: str) -> float:
            filled = cells[name] != ""
            among_events, among_censored = (filled[rows].sum() / max(1, rows.sum()) for rows in (is_event, is_censored))
            return among_events - among_censored

        of_events, of_censored = sorted(names, key=share_of_events, reverse=True)  # the user's order breaks a tie
        log.info("took the times of events from %r, and the others from %r", of_events, of_censored)
        times = np.select([is_event, is_censored], [cells[of_events], cells[of_censored]], "")
        cells = cells | dict.fromkeys(names, times)
    known, rows = np.unique(bags[status != ""], return_index=True)
    is_blank = ~np.isin(known, bags[cells[names[0]] != ""])
    if options.needs_outcomes() and 1 < is_blank.sum() < len(is_blank):
        _check_blank_times(is_blank, status[status != ""][rows], options)
    return cells


def _check_blank_times(is_blank: np.ndarray, status: np.ndarray, options: Options) -> None:
    """Refuse times that are blank for a quarter more of one status's bags than of the others, beyond chance."""
    for value in set(status[is_blank].tolist()):
        own, others = is_blank[status == value], is_blank[status != value]
        if not len(others):
            return
        excess = own.mean() - others.mean()
        by_chance = np.sqrt(is_blank.var() * (1 / len(own) + 1 / len(others)))  # its standard error
        if own.sum() > 1 and excess >= max(0.25, 2.3 * by_chance):
            *names, flag = options.outcome_columns()
            raise InputError(
                f"{listed(names)} has no time for {own.sum():,} of the {len(own):,} bags with {value!r} in {flag!r}, "
                f"but for {others.sum():,} of the {len(others):,} others, so leaving them out would bias the result; "
                "if the events and the censored have a column each, name both, as in "
                "time=[days_to_death,days_to_last_follow_up], and else fill or delete those rows"
            )


def outcome_labels(cells: Cells, options: Options) -> np.ndarray:
    """The labels of rows that are all labelled: a structured array for survival, and else of shape (rows, labels)."""
    if not options.time:
        return flag_columns(cells, options.label_columns, options)
    *names, column = options.outcome_columns()
    time = as_numbers(cells[names[0]], f"column {listed(names)} must hold times, but it has")
    if (time < 0).any():
        raise InputError(f"column {listed(names)} has the time {time.min():g}; a time cannot be negative")
    (says_yes,) = flag_columns(cells, [column], options).T == 1
    event = says_yes if options.event else ~says_yes
    meaning = "event" if options.event else "censored"
    said = next(iter(cells[column][says_yes].tolist()), None)
    flag = repr(column) if said in (None, "1") else f"{said!r} in {column!r}"
    log.info("took %s to mean %s: %s events among %s bags", flag, meaning, f"{event.sum():,}", f"{len(event):,}")
    return survival_labels(event, time)


def flag_columns(cells: Cells, names: Sequence[str], options: Options) -> np.ndarray:
    """Columns that say yes or no as 1, 0 and NaN, of shape (rows, columns)."""
    return np.column_stack([as_flags(cells[name], f"column {name!r}", options.positive) for name in names])


def with_covariates(bags: Bags, cells: Cells, options: Options) -> Bags:
    """Bags with the covariates in their rows of `cells`: numbers as they are, and text one-hot."""
    texts_in_training = options.remembered("text_covariates", ())
    columns: dict[str, np.ndarray] = {}
    levels = {}
    for name in options.covariates:
        texts = cells[name]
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
