"""All that the tables of `labels` and `splits` say about some bags.

The option `splits` takes split tables, folders of them, and files that each hold one part.
"""

import os
import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.schema import find_name
from milgpu.data.assembly import assemble, has_all, outcome_labels, typed_labels, warn_left_out
from milgpu.data.cohorts.bag_table import GROUP, LABEL, BagTable, Match
from milgpu.data.cohorts.given_splits import PARTS
from milgpu.data.cohorts.ids import match_ids
from milgpu.data.cohorts.label_tables import Matches, bag_table, format_of, joined, open_table
from milgpu.data.cohorts.patients import barcode_patient
from milgpu.data.numbers import tidy
from milgpu.data.opening import content_name, errors_named, open_text, table_format
from milgpu.data.options import DIALECT, Options
from milgpu.data.tables.roles import present
from milgpu.runtime.errors import DataWarning, InputError, listed
from milgpu.runtime.files import existing_file

_PART_WORD = re.compile(rf"(?<![a-z])({'|'.join(PARTS)})(?![a-z])", re.IGNORECASE)
_CLAM_NAMES = (r"splits_\d+\.csv", r"splits_\d+_bool\.csv")
_ANY_TABLE = r"[^.~].*\.(tsv|txt|xlsx|parquet)"
_HEADER = re.compile(r"(slide|bag|case|patient|file|image|wsi)?[ _]?(id|name|s)?", re.IGNORECASE)


class Cohort:
    """The tables, matched to the bags.

    Parameters
    ----------
    ids : sequence of str
        Of the bags.
    names : sequence of str
        What the tables' ids are matched to: the bags' ids, or the paths of their files.
    options : Options
        The columns and the dialect that they name are those of the tables of `labels`.
    groups : ndarray of shape (bags,), optional
        If they are known already.
    ignored : sequence of str, optional
        The columns of `ignore` that the data had, so that the tables need not.

    Attributes
    ----------
    table : BagTable
        With a row for each bag.
    absent, unlisted : set of str
        The tables' ids that are no bag's, and the bags that the table of labels lacks.
    name : str
        Of the table of labels.
    """

    def __init__(
        self,
        ids: Sequence[str],
        names: Sequence[str],
        options: Options,
        groups: np.ndarray | None = None,
        ignored: Sequence[str] = (),
    ) -> None:
        self.table = BagTable(np.array(ids), {} if groups is None else {GROUP: groups})
        self.absent: set[str] = set()
        self.unlisted: set[str] = set()
        self.name = ""
        self._names = names
        self._options = replace(options, bag=(options.label_options or {}).get("bag", options.bag))
        dialect = _dialect(options)
        if options.labels:
            self._read_labels(dialect, ignored)
        for name, table in split_tables(self._options, dialect, self._matches):
            with errors_named(name):
                match = self._matched(table, needs_bags=bool(table.of("split")))
                if GROUP in table.columns and not any(table.columns[GROUP][match.rows]):
                    del table.columns[GROUP]
                self._add(table, match, () if options.labels else ("label", "value"))

    @property
    def labels(self) -> np.ndarray | None:
        """Each bag's label as text, which is "" where the tables have none."""
        return self.table.columns.get(LABEL)

    def _read_labels(self, dialect: Options, ignored: Sequence[str]) -> None:
        options = self._options
        sheet = reduce(partial(joined, options=options), [open_table(table, dialect) for table in options.labels or ()])
        self.name = sheet.name
        if options.splits:  # they take the place of this table's own
            options = replace(options, split=())
        with errors_named(sheet.name):
            sheet.source.require_all([name for name in options.ignore if find_name(name, ignored) is None], "ignore")
            own = replace(options, decimal=dialect.decimal, ignore=(*options.ignore, *options.remembered("ignore", ())))
            table = bag_table(sheet, own, self._matches, takes_splits=not options.splits)
            _check_labels(table, sheet.source.columns, options)
            match = self._matched(table, needs_bags=LABEL not in table.columns)  # else their lack is reported
            self.unlisted = set(np.delete(match.ids, match.bags).tolist())
            if GROUP not in self.table.columns:
                self.table.names = table.names
            with_labels = ("label", "weight", "other") if LABEL in table.columns else ()
            self._add(table, match, (*with_labels, "value", "subgroup"))
        if options.merge_groups:
            self._share_labels()

    def _matches(self, entries: Iterable[str], are_patients: bool = False) -> dict[str, list[int]]:
        """The bags that a table's ids stand for. A number could be a bag's or a patient's, so `are_patients` says."""
        groups = self.table.columns.get(GROUP)
        patients = list(map(barcode_patient, self.table.ids.tolist()) if groups is None else map(str, groups))
        names = () if are_patients and groups is not None else self._names
        return match_ids(entries, names, patients, self._options.format == "slides")

    def _matched(self, table: BagTable, needs_bags: bool) -> Match:
        entries = table.ids.tolist()
        matches = self._matches(entries, table.lists_patients)
        if needs_bags and not matches:
            ids = listed(self.table.ids, 2)
            raise InputError(f"none of its ids ({listed(filter(None, entries), 2)}) is a bag's ({ids})")
        self.absent |= set(entries) - matches.keys() - {""}
        pairs = [(row, bag) for row, entry in enumerate(entries) for bag in matches.get(entry, ())]
        return Match(self.table.ids, *np.array(pairs, np.int64).reshape(-1, 2).T)

    def _add(self, table: BagTable, match: Match, roles: Sequence[str]) -> None:
        """Take a table's splits, its groups if none are known, and its columns of some more `roles`."""
        for role in roles if GROUP in self.table.columns else (*roles, "group"):
            self.table.add(role, {name: match.per_bag(texts, role, name) for name, texts in table.of(role).items()})
        self.table.add_splits([match.per_bag(parts, "split") for parts in table.of("split").values()])

    def _share_labels(self) -> None:
        """Give a bag without a label that of another bag of its group, with which it is to be merged."""
        columns = self.table.columns
        if self.labels is None or GROUP not in columns:
            return
        groups = columns[GROUP].tolist()
        labelled = {groups[bag]: bag for bag in np.flatnonzero((self.labels != "") & (columns[GROUP] != "")).tolist()}
        donors = [bag if self.labels[bag] else labelled.get(group, bag) for bag, group in enumerate(groups)]
        for key in (LABEL, *(("value", name) for name in self._options.outcome_columns())):
            columns[key] = columns[key][donors]

    def labels_of(self, chosen: np.ndarray) -> np.ndarray | None:
        """The labels of the bags at some indices, which must have one."""
        if self.labels is None:
            return None
        if self._options.outcome_columns():
            return outcome_labels(self.table[chosen].of("value"), self._options)
        return typed_labels(self.labels[chosen].tolist())

    def fill(self, data: Dataset, chosen: np.ndarray) -> None:
        """Give `data`, whose bags are those at some indices, all that the tables have but the labels."""
        with errors_named(self.name) if self.name else nullcontext():
            self.table[chosen].fill(data, self._options)
        unlisted = sorted(self.unlisted.intersection(data.bag_ids.tolist()))
        if unlisted and self.labels is None and has_all(self.table.of("value"), self._options.covariates):
            message = f"{self.name} has no row for bag {listed(unlisted)}, whose covariates are taken as missing"
            warnings.warn(message, DataWarning, stacklevel=2)


def _check_labels(table: BagTable, columns: Sequence[str], options: Options) -> None:
    """Refuse a table without labels, unless it gives the covariates or the patients of new data."""
    if any(table.columns.get(LABEL, ())):
        return
    if options.like is not None and (has_all(table.of("value"), options.covariates) or GROUP in table.columns):
        table.columns.pop(LABEL, None)
    elif LABEL not in table.columns:
        raise InputError(f"none of its columns {listed(filter(None, columns), 10)} gives labels; name one with label=")
    else:
        names = options.outcome_columns() or [table.names.get("label", "label")]
        raise InputError(f"its column {listed(names)} is empty")


def _dialect(options: Options) -> Options:
    """How the tables of labels are written. An option that applies to none of them is an error."""
    given = {name: getattr(options, name) for name in DIALECT} | (options.label_options or {})
    accepted = {"bag", "decimal", *(name for path in options.label_files() for name in format_of(path).OPTIONS)}
    for name, value in given.items():
        if value is not None and name not in accepted:
            raise InputError(f"{name}= does not apply to these data, nor to a table of labels=")
    return Options.of(given)


def with_tables(data: Dataset, options: Options, own_dialect: Sequence[str]) -> Dataset:
    """Give bags in memory what the tables of `labels` and `splits` say.

    Parameters
    ----------
    data : Dataset
        The groups, weights and splits that it has are kept.
    options : Options
    own_dialect : sequence of str
        The options of `DIALECT` that were meant for the data's own file.

    Returns
    -------
    Dataset
    """
    ids = data.bag_ids.tolist()
    schema = data.bags.schema
    weight_column = [options.weight] if options.weight and data.weights is not None else []
    for_tables = replace(
        options,
        bag=schema.options.get("bag"),
        group=options.group if data.groups is None else None,
        weight=options.weight if data.weights is None else None,
        ignore=(*options.ignore, *weight_column),
        covariates=options.covariates if data.bags.covariates is None else (),
        split=options.split if data.parts is None else (),
        **{name: None for name in own_dialect if name in DIALECT and name != "decimal"},  # type: ignore[arg-type]
    )
    cohort = Cohort(ids, ids, for_tables, data.groups, [*schema.options.get("ignore", ()), *weight_column])
    chosen = np.arange(len(data))
    if options.labels and cohort.labels is not None:
        chosen = _labelled(cohort, options.skip_unlabelled)
        data = data if len(chosen) == len(data) else data[chosen]
        labelled = assemble(data.bags, cohort.labels_of(chosen), data.instance_labels)
        data.labels = None  # the old ones do not fit the new bags' coding
        data.bags = labelled.bags
        data.labels = labelled.labels
        data.instance_labels = labelled.instance_labels
        named = {role: name for role in ("label", "group") if (name := getattr(options, role))}
        if options.ignore:
            named["ignore"] = list(dict.fromkeys([*schema.options.get("ignore", ()), *options.ignore]))
        data.bags.schema = data.bags.schema.with_options(**named)
    own_parts = None if options.splits else data.parts
    cohort.fill(data, chosen)
    data.parts = data.parts if own_parts is None else own_parts
    return data


def _labelled(cohort: Cohort, skip_unlabelled: bool) -> np.ndarray:
    """The indices of the bags that have a label. Any others are an error, unless they may be skipped."""
    lacking = cohort.table.ids[cohort.labels == ""].tolist()
    if lacking and (not skip_unlabelled or len(lacking) == len(cohort.table.ids)):
        fault = f"bag {listed(lacking)} has no label"
        if cohort.unlisted:
            others = f"; its other ids are {listed(sorted(cohort.absent), 3)}" if cohort.absent else ""
            fault = f"it has no row for bag {listed(sorted(cohort.unlisted))}{others}"
        raise InputError(f"{cohort.name}: {fault}; skip_unlabelled=true leaves such bags out")
    warn_left_out(lacking, "bag", "no label")
    if cohort.absent:
        warnings.warn(f"bag {listed(sorted(cohort.absent))} has a label but no instances", DataWarning, stacklevel=2)
    return np.flatnonzero(cohort.labels != "")


def split_tables(options: Options, dialect: Options, matches: Matches) -> list[tuple[str, BagTable]]:
    """The tables that `options.splits` names, each with its name. The files of one split's parts are one table."""
    given = [table for entry in options.splits for table in _expanded(entry)]
    parts = list(map(_part_in_name, given))
    are_parts = len(set(parts) - {""}) > 1  # else the word in a name says nothing
    tables = []
    by_split: dict[str, dict[str, BagTable]] = {}  # by a file's path without its part, and by that part
    for file, part in zip(given, parts, strict=True):
        own_dialect = dialect if isinstance(file, Path) and file in options.label_files() else Options()
        name, table = _read(file, options, own_dialect, matches, part if are_parts else "")
        if part and are_parts:
            table.add_splits([np.full(len(table.ids), part)])
            by_split.setdefault(str(file.with_name(_PART_WORD.sub("*", content_name(file).stem))), {})[part] = table
        else:
            tables.append((name, table))
    # Files without a training file of their own, such as one `test.csv`, belong to every split that lacks that part.
    shared = {part: table for own in by_split.values() if "train" not in own for part, table in own.items()}
    whole = {pattern: shared | own for pattern, own in by_split.items() if "train" in own}
    used = {id(table) for own in whole.values() for table in own.values()}
    for pattern, own in by_split.items():
        if not used.issuperset(map(id, own.values())):
            fault = f"no file of training bags goes with {Path(pattern).name}"
            raise InputError(f"{fault}; name the files of a split alike")
    return tables + [(Path(pattern).name, _stacked(list(own.values()))) for pattern, own in whole.items()]


def _part_in_name(given: Any) -> str:
    words = _PART_WORD.findall(given.name) if isinstance(given, Path) else []
    return PARTS[words[0].lower()] if len(words) == 1 else ""


def _expanded(entry: Any) -> Sequence[Any]:
    """Of a folder: CLAM's `splits_K.csv` in order of K, or else all its tables, or else those of its subfolders."""
    if not isinstance(entry, str | os.PathLike):
        return [entry]
    path = Path(entry).expanduser()
    if not path.is_dir():
        return [existing_file(path)]
    for depth in ("*", "*/*"):
        names = {file: content_name(file).name for file in path.glob(depth)}
        for pattern in (*_CLAM_NAMES, r"[^.].*\.csv", _ANY_TABLE):
            files = {file for file, name in names.items() if re.fullmatch(pattern, name)}
            if any(map(_part_in_name, files)):  # the other parts may be tables of another kind
                files |= {file for file in names if re.fullmatch(_ANY_TABLE, names[file]) and _part_in_name(file)}
            files -= {file for file in files if file.name != names[file] and content_name(file) in files}  # a copy
            if files:
                return sorted(files, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(9), str(file)))
    raise InputError(f"{path} has no split table")


def _read(given: Any, options: Options, dialect: Options, matches: Matches, part: str) -> tuple[str, BagTable]:
    """A table of the one `part` that its file's name gives is not searched for splits."""
    ids = _one_to_a_line(given) if part else None
    if ids is not None:
        return given.name, BagTable(np.array(ids))
    sheet = open_table(given, dialect)
    named = present(sheet.source, options, "bag", "label", "split")  # a split table need have none of these columns
    named |= {} if options.labels else options.of_target()
    own = Options(**named, missing=options.missing, format=options.format, bounds=options.bounds)
    with errors_named(sheet.name):
        table = bag_table(sheet, own, matches, is_split_table=not part, takes_splits=not part)
        if not table.of("split") and not part:
            columns = listed(filter(None, sheet.source.columns), 10)
            raise InputError(f"none of its columns {columns} gives parts; it needs train and test columns, or split=")
    return sheet.name, table


def _one_to_a_line(path: Path) -> list[str] | None:
    """The ids of a file that is a bare list of them, perhaps under a header; else None."""
    if table_format(path) not in (None, "csv"):
        return None
    with errors_named(path.name), open_text(path) as file:
        lines = [line for line in (tidy(line).strip('"') for line in file) if line and not line.startswith("# ")]
    if any(re.search("[,;\t|]", line) for line in lines):
        return None
    return lines[1:] if lines and _HEADER.fullmatch(lines[0]) else lines


def _stacked(parts: list[BagTable]) -> BagTable:
    shared = [key for key in parts[0].columns if all(key in part.columns for part in parts)]
    columns = {key: np.concatenate([part.columns[key] for part in parts]) for key in shared}
    return BagTable(np.concatenate([part.ids for part in parts]), columns)
