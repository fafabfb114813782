"""From the values of rows to a `Dataset`: the last step of every reader, and the one that checks labels.

Some labels take several columns. Every reader hands over those, and the covariates, in one form: as `Cells`.
"""

import logging
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from milgpu.core.annotations import answer_words
from milgpu.core.bags import Bags
from milgpu.core.covariates import Covariates
from milgpu.core.dataset import Dataset, without_coding
from milgpu.core.labels import (
    YES_OR_NO,
    are_alike,
    as_flags,
    as_number,
    as_numbers,
    binary_classes,
    encode,
    folded,
    has_leading_zero,
    is_unknown,
    same_label,
    typed,
    usual_levels,
    usual_spellings,
)
from milgpu.core.schema import Schema
from milgpu.core.targets import target_kind
from milgpu.core.targets.survival import survival_labels
from milgpu.core.ties import first_equal
from milgpu.data.numbers import MISSING, as_text, looks_like_quantity, parse_number
from milgpu.data.options import Options
from milgpu.runtime.errors import DataWarning, InputError, listed

log = logging.getLogger(__name__)
FEWEST_TO_JUDGE = 20  # rows; with fewer, a column may look like an id or a label by chance
FOR_UNLABELLED = "skip_unlabelled=true leaves such bags out; or to score them all, ignore= the label's columns"
# A minus sign can be a label, as can `Na` and `Null`. TCGA's clinical tables have the marks in brackets, GDC's `'--`.
_NO_LABEL = {*MISSING, "--", "'--", "n.a.", "N.A.", "N/a", "Nan", "#VALUE!", "#REF!", "#DIV/0!"} - {"-"}
_NO_LABEL_PHRASE = re.compile(
    r"\[?not[ _](available|applicable|evaluated|reported)\]?|\[(unknown|discrepancy|pending|completed)\]"
)
# Columns by the names that the options give them. Each is text of shape (rows,), which is "" where a value is missing.
# Numbers have a dot as their decimal mark.
Cells = dict[str, np.ndarray]


def is_missing_label(text: str, missing: Collection[str] = ()) -> bool:
    """Whether a tidy cell says that there is no label: in one of the usual ways, or by a mark in `missing`."""
    is_usual = text in _NO_LABEL or bool(_NO_LABEL_PHRASE.fullmatch(text.casefold()))
    return is_usual or any(same_label(text, mark) for mark in missing)


def typed_labels(texts: list[str | None]) -> np.ndarray:
    """Convert labels from a file to numbers or booleans, if all are such.

    `1` and `1.0` become one label, as do `Yes` and `yes` beside `no`. Any other labels that differ stay apart. So
    all stay text if two are the same number, as `1.1` and `1.10` are, or if one has a leading zero, as `01`.

    Parameters
    ----------
    texts : list of str or None
        None is a missing label.

    Returns
    -------
    ndarray of shape (len(texts),)
        A missing label is NaN among numbers and None elsewhere.
    """
    known = list(dict.fromkeys(text for text in texts if text is not None))
    key = _likeness(known)
    spelling: dict[str, Any] = usual_spellings(known, key)
    keys = {key(text) for text in known}
    is_one_to_one = len(keys) == len(set(spelling.values()))
    if key is _as_number and is_one_to_one and not any(map(has_leading_zero, known)):
        numbers = {text: key(text) for text in known}
        values = np.array([np.nan if text is None else numbers[text] for text in texts], dtype=np.float64)
        return whole_if_possible(values)
    if keys <= {"true", "false"}:
        spelling = {text: key(text) == "true" for text in known}
    labels = [None if text is None else spelling[text] for text in texts]
    return np.array(labels, dtype=object if None in labels else None)


def _likeness(texts: list[str]) -> Callable[[str], Any]:
    """The function that gives one value for those of a column's labels that may be one class."""
    return _as_number if all(_as_number(text) is not None for text in texts) else folded


def _as_number(text: str) -> float | None:
    return as_number(text.replace(",", ".").replace("\u2212", "-"))


def check_spellings(labels: np.ndarray | None, schema: Schema) -> None:
    """Stop and ask where two of a file's labels may be one class. `target=classes` says that they are not.

    Labels that are all alike, as `AA`, `Aa` and `aa` are, cannot be one class, since there would be no other.
    """
    if labels is None or labels.ndim > 1 or labels.dtype.kind != "U" or schema.target is not None:
        return
    classes = np.unique(labels).tolist()
    if set(classes) <= set(schema.classes):  # a model knows them
        return
    for mark in schema.options.get("missing", ()):
        if marks := [name for name in classes if are_alike(name, mark)]:
            raise InputError(
                f"the label {listed(marks)} is like missing={mark!r}; if it means no label too, add it there, "
                "and if it is a class, say target=classes"
            )
    key = _likeness(classes)
    alike: dict[Any, list[str]] = {}
    for name in classes:
        alike.setdefault(key(name), []).append(name)
    doubtful = max(alike.values(), key=len)
    if len(alike) > 1 and len(doubtful) > 1:
        for_amounts = ", or target=regression if they are amounts" if key is _as_number else ""
        raise InputError(
            f"the labels {listed(doubtful)} may be one class, typed in several ways; if so, give them one spelling, "
            f"and else say target=classes{for_amounts}"
        )


def whole_if_possible(values: np.ndarray) -> np.ndarray:
    """The array as int64 if all its values are whole numbers, and otherwise as it is."""
    are_whole = values.dtype.kind == "f" and (np.abs(values) < 2**53).all() and (values == values.round()).all()
    return values.astype(np.int64) if are_whole or values.dtype.kind in "iu" else values


def group_rows(x: np.ndarray, bag_ids: np.ndarray, schema: Schema) -> Bags:
    """`Bags.from_rows` for `x` of shape (instances, features) and `bag_ids` of shape (instances,), with ids as text."""
    bags = Bags.from_rows(x, whole_if_possible(bag_ids), schema=schema)
    bags.ids = bags.ids.astype(str)
    return bags


def first_known(values: np.ndarray, bags: np.ndarray, n_bags: int) -> tuple[np.ndarray, np.ndarray]:
    """Each bag's first row with a known value, or -1; and the rows with another value. `bags` has each row's bag."""
    known = np.flatnonzero(~is_unknown(values))
    first = np.full(n_bags, -1)
    first[bags[known[::-1]]] = known[::-1]  # the last assignment holds
    return first, known[values[known] != values[first[bags[known]]]]


def per_bag(values: np.ndarray, bags: Bags, what: str, fix: str) -> np.ndarray:
    """The one value that the rows of each bag give. A row may leave it blank.

    Parameters
    ----------
    values : ndarray of shape (instances,)
    bags : Bags
    what : str
        What the values are, such as "label", for errors.
    fix : str
        The fix that the error suggests when a bag's rows disagree.

    Returns
    -------
    ndarray of shape (bags,)
    """
    bag_of_row = bags.index.numpy()
    first, odd = first_known(values, bag_of_row, len(bags))
    lacking = bags.ids[first < 0]
    if len(lacking):
        others = f", nor have {len(lacking) - 1} more" if len(lacking) > 1 else ""
        remedy = f"; {FOR_UNLABELLED}" if what == "label" else ""
        raise InputError(f"bag {lacking[0]} has no {what}{others}{remedy}")
    if len(odd):
        bag = bag_of_row[odd[0]]
        raise disagreement(bags.ids[bag], what, values[[first[bag], odd[0]]], fix)
    return whole_if_possible(typed(values[first]))


def disagreement(bag: str, what: str, values: Collection[Any], fix: str) -> InputError:
    """The error for a bag whose rows give two `values` where it can have one."""
    return InputError(f"the rows of bag {bag} disagree on its {what} ({listed(values)}); {fix}")


def as_annotations(texts: np.ndarray, rows: Sequence[Any], data: Dataset) -> np.ndarray:
    """Answers as people type them, as 1, 0 and NaN: each is 1 or 0, a word such as yes or no, or a class of `data`.

    `rows` are what the user calls the rows of `texts`.
    """
    coding = data.bags.coding
    classes = coding.classes.tolist() if coding is not None and len(coding.classes) == 2 else []
    distinct, inverse = np.unique(texts, return_inverse=True)
    answers = np.full(len(distinct), np.nan, np.float32)
    for number, text in enumerate(distinct.tolist()):
        if not text or text == "-" or is_missing_label(text):  # a dash is as likely to mean "skipped" as "no"
            continue
        word = folded(text).replace(",", ".")
        readings = {pair.index(own) for pair in YES_OR_NO for own in pair if are_alike(word, own)}
        readings |= {code for code, name in enumerate(classes) if are_alike(word, name) or are_alike(text, name)}
        if len(readings) != 1:
            cell = f"row {rows[int(np.argmax(inverse == number))]} has the annotation {text!r}"
            if readings:
                cell += ", which as a class means the opposite"
            no, yes = answer_words(classes)
            raise InputError(f"{cell}; write {yes} for a positive instance, {no} for another, or leave it blank")
        answers[number] = readings.pop()
    return answers[inverse]


def warn_of_unknown_class(labels: np.ndarray | None) -> None:
    """Warn of a third class whose name may mean that there is no label."""
    classes = [] if labels is None or labels.ndim > 1 or labels.dtype.kind != "U" else np.unique(labels).tolist()
    doubtful = [name for name in classes if name.casefold() in ("unknown", "missing", "undetermined", "-")]
    if doubtful and len(classes) > 2:
        message = f"the label {listed(doubtful)} counts as a class; if it means no label, name it under missing="
        warnings.warn(message, DataWarning, stacklevel=2)


def warn_left_out(names: Collection[str], unit: str, fault: str) -> None:
    """Say how many bags or slides (the `unit`) are left out for a fault, and name the first five."""
    if len(names):
        count = f"1 {unit} has" if len(names) == 1 else f"{len(names):,} {unit}s have"
        examples = ", ".join(sorted(names)[:5]) + (", ..." if len(names) > 5 else "")
        warnings.warn(f"left out, since {count} {fault}: {examples}", DataWarning, stacklevel=2)


def from_row_labels(bags: Bags, labels: np.ndarray, groups: np.ndarray | None = None) -> Dataset:
    """Make a `Dataset` for a format that has one label in each row.

    Parameters
    ----------
    bags : Bags
    labels : ndarray of shape (instances,)
        Bag labels if they are constant within every bag, and otherwise instance labels.
    groups : ndarray of shape (bags,), optional

    Returns
    -------
    Dataset
    """
    unknown = is_unknown(labels)
    if unknown.all():
        return assemble(bags, None, None, groups)
    first_labels = labels[bags.starts]
    if unknown.any() or (labels != np.repeat(first_labels, bags.sizes)).any():
        log.info("the labels differ within bags, so they are taken as instance labels")
        return assemble(bags, None, labels, groups)
    return assemble(bags, whole_if_possible(first_labels), None, groups)


def assemble(
    bags: Bags, labels: np.ndarray | None, instance_labels: np.ndarray | None = None, groups: np.ndarray | None = None
) -> Dataset:
    """Join bags with their labels.

    Parameters
    ----------
    bags : Bags
    labels : ndarray of shape (bags,) or None
        Without them, a bag is positive if it has a positive instance.
    instance_labels : ndarray of shape (instances,), optional
        They are dropped if all are unknown, or if they only repeat the bag labels.
    groups : ndarray of shape (bags,), optional

    Returns
    -------
    Dataset
    """
    if bags.coding is not None:  # it is that of the labels which these replace
        bags = without_coding(bags)
    check_spellings(labels, bags.schema)
    if instance_labels is None or is_unknown(instance_labels).all():
        return Dataset(bags, labels, groups=groups)
    if not target_kind(bags.schema.target).has_classes:  # the instances' labels then do not settle the bags'
        return Dataset(bags, labels, instance_labels=instance_labels, groups=groups)
    if labels is None:
        labels = _labels_from_instances(bags, instance_labels)
    if _repeats_bag_labels(bags, labels, instance_labels):
        message = "the instance labels only repeat the bag labels, so they are left out"
        warnings.warn(message, DataWarning, stacklevel=2)
        instance_labels = None
    return Dataset(bags, labels, instance_labels=instance_labels, groups=groups)


def _labels_from_instances(bags: Bags, instance_labels: np.ndarray) -> np.ndarray:
    known = np.array(instance_labels[~is_unknown(instance_labels)].tolist())
    check_spellings(known, bags.schema)
    if len(np.unique(known)) == 1:
        return per_bag(instance_labels, bags, "label", "give the bags labels of their own")
    classes = binary_classes(whole_if_possible(known), bags.schema.positive)
    codes = encode(instance_labels, classes)  # -1 unknown, 0 negative, 1 positive
    highest = np.maximum.reduceat(codes, bags.starts)
    lowest = np.minimum.reduceat(codes, bags.starts)
    undecided = (highest < 1) & (lowest < 0)
    if undecided.any():
        raise InputError(f"bag {bags.ids[undecided.argmax()]} has no label, and its instance labels do not settle it")
    return classes[highest]


def _repeats_bag_labels(bags: Bags, labels: np.ndarray, instance_labels: np.ndarray) -> bool:
    """Whether instance labels are the bag labels in some coding, where they could have differed."""
    if len(bags) == len(bags.x) or len(np.unique(labels)) == 1 or is_unknown(instance_labels).any():
        return False
    return is_copy(label_codes(instance_labels), np.repeat(label_codes(labels), bags.sizes))


def is_copy(column: np.ndarray, codes: np.ndarray) -> bool:
    """Whether `column` is a one-to-one recoding of `codes`, which count from 0 and vary. Both have shape (rows,)."""
    samples = (slice(None, None, max(1, len(codes) // 64)), slice(None))  # a small one rules most columns out cheaply
    is_one_to_one = all(np.array_equal(first_equal(column[rows]), first_equal(codes[rows])) for rows in samples)
    return is_one_to_one and bool(codes.any())


def label_codes(labels: np.ndarray) -> np.ndarray:
    """Each label's index among the sorted distinct labels."""
    return np.unique(typed(labels), return_inverse=True)[1]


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
                columns[name] = np.array(list(map(parse_number, texts.tolist())), np.float64)
                if np.isinf(columns[name]).any():
                    raise InputError(f"the covariate {name!r} has an infinite value; leave it blank if it is missing")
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
