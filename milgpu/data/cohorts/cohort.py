"""All that the tables of `labels` and `splits` say about some bags."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.schema import find_name
from milgpu.data.assembly import assemble, typed_labels, warn_left_out
from milgpu.data.cohorts.other_ties import with_bag_columns
from milgpu.data.cohorts.patients import Grouping, barcode_patient, completed
from milgpu.data.cohorts.sheets import joined, open_sheet, options_of
from milgpu.data.cohorts.split_files import split_tables
from milgpu.data.cohorts.tables import BagTable, Match, bag_table
from milgpu.data.files import errors_named
from milgpu.data.options import DIALECT, Options
from milgpu.data.outcomes import Cells, outcome_labels, with_covariates
from milgpu.runtime.errors import DataWarning, InputError, listed


class Cohort:
    """The tables, matched to the bags. Arrays have a text for each bag, which is "" where the tables have none.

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
    labels, groups : ndarray of shape (bags,) or None
    parts : ndarray of shape (bags, splits) or None
    absent : set of str
        The tables' ids that are no bag's.
    name : str
        Of the table of labels.
    table : BagTable or None
        That table.
    match : Match
        Its rows for each bag.
    """

    def __init__(
        self,
        ids: Sequence[str],
        names: Sequence[str],
        options: Options,
        groups: np.ndarray | None = None,
        ignored: Sequence[str] = (),
    ) -> None:
        self.ids = ids
        self.names = names
        self._options = options
        self._cells: dict[str, np.ndarray] = {}
        self._are_files = options.format == "slides"
        self.labels: np.ndarray | None = None
        self.groups = groups
        self._group_column = ""
        self.absent: set[str] = set()
        self.name = ""
        self.table: BagTable | None = None
        self._parts: list[np.ndarray] = []
        dialect = _dialect(options)
        if options.labels:
            self._read_labels(options, dialect, ignored)
        for name, table in split_tables(options, dialect):
            with errors_named(name):
                self._add(table, takes_labels=not options.labels)
        self.parts = np.stack(self._parts, 1) if self._parts else None

    def _read_labels(self, options: Options, dialect: Options, ignored: Sequence[str]) -> None:
        sheet = joined([open_sheet(table, dialect) for table in options.labels or ()], options)
        self.name = sheet.name
        if options.splits:  # they take the place of this table's own
            options = replace(options, split=())
        with errors_named(sheet.name):
            for name in options.ignore:
                if find_name(name, ignored) is None:
                    sheet.source.require(name, "ignore")
            ignore = (*options.ignore, *options.remembered("ignore", ()))
            own = replace(options, decimal=dialect.decimal, ignore=ignore)
            self.table = bag_table(sheet, own, takes_splits=not options.splits)
            _check_labels(self.table, sheet.source.columns, options)
            self.match = self._add(self.table, takes_labels=True)
        if options.merge_groups:
            self._share_labels()

    def _share_labels(self) -> None:
        """Give a bag without a label that of another bag of its group, with which it is to be merged."""
        if self.labels is None or self.groups is None:
            return
        groups = self.groups.tolist()
        labelled = {groups[bag]: bag for bag in np.flatnonzero((self.labels != "") & (self.groups != "")).tolist()}
        donors = [bag if self.labels[bag] else labelled.get(group, bag) for bag, group in enumerate(groups)]
        self.labels = self.labels[donors]
        for name in self._options.outcome_columns():
            self._cells[name] = self._cells[name][donors]

    def _add(self, table: BagTable, takes_labels: bool) -> Match:
        patients = list(map(barcode_patient, self.ids)) if self.groups is None else list(map(str, self.groups))
        names = () if table.lists_patients and self.groups is not None else self.names  # numbers could be either
        match = Match(table, self.ids, names, patients, self._are_files)
        self.absent.update(match.absent)
        if takes_labels and table.labels is not None:
            labels = match.per_bag(table.labels, "labels")
            self.labels = labels if self.labels is None else np.where(labels != "", labels, self.labels)
        for name, texts in table.cells.columns.items() if takes_labels else ():
            own = match.per_bag(texts, f"values of {name!r}")
            self._cells[name] = np.where(own != "", own, self._cells.get(name, ""))
        if table.groups is not None and self.groups is None:
            groups = match.per_bag(table.groups, "patients")
            self.groups = groups if table is self.table or any(groups) else None
            self._group_column = table.columns["group"] if table is self.table else ""
        has_no_labels = table is self.table and table.labels is None  # else the lack of those is reported
        if not any(match.rows) and (has_no_labels or (table.splits and table is not self.table)):
            raise InputError(
                f"none of its ids ({listed(filter(None, table.ids), 2)}) is a bag's ({listed(self.ids, 2)})"
            )
        self._parts += [match.per_bag(parts, "parts") for parts in table.splits]
        return match

    def labels_of(self, chosen: np.ndarray) -> np.ndarray | None:
        """The labels of the bags at some indices, which must have one."""
        if self.labels is None:
            return None
        if self._options.outcome_columns():
            return outcome_labels(Cells(self._cells)[chosen], self._options)
        return typed_labels(self.labels[chosen].tolist())

    def fill(self, data: Dataset, chosen: np.ndarray) -> None:
        """Give `data`, whose bags are those at some indices, all that the tables have but the labels."""
        cells = Cells(self._cells)[chosen]
        if cells.has(self._options.covariates):
            data.bags = with_covariates(data.bags, cells, self._options)
            unlisted = [self.ids[bag] for bag in chosen if not self.match.rows[bag]] if self.labels is None else []
            if unlisted:
                message = f"{self.name} has no row for bag {listed(unlisted)}, whose covariates are taken as missing"
                warnings.warn(message, DataWarning, stacklevel=2)
        if self.groups is not None:
            data.groups = completed(Grouping(self._group_column, self.groups[chosen]), data.bag_ids, self._options)
        if self.parts is not None:
            data.parts = self.parts[chosen]
        if self.table is None or self.labels is None:
            return
        if self.table.weights is not None:
            with errors_named(self.name):
                data.weights = self.match.weights(self.table, chosen)
        if self._options.like is None:
            listed_bags = [bag for bag in chosen if self.match.rows[bag]]
            first_rows = [self.match.rows[bag][0] for bag in listed_bags]
            unused = {name: cells[first_rows] for name, cells in self.table.unused.items()}
            with_bag_columns(data, unused, np.array(self.ids)[listed_bags])


def _check_labels(table: BagTable, columns: Sequence[str], options: Options) -> None:
    """Refuse a table without labels, unless it gives the covariates or the patients of new data."""
    if table.labels is not None and any(table.labels):
        return
    if options.like is not None and (table.cells.has(options.covariates) or table.groups is not None):
        table.labels = None
    elif table.labels is None:
        raise InputError(f"none of its columns {listed(filter(None, columns), 10)} gives labels; name one with label=")
    else:
        raise InputError(
            f"its column {listed(options.outcome_columns() or [table.columns.get('label', 'label')])} is empty"
        )


def _dialect(options: Options) -> Options:
    """How the tables of labels are written. An option that applies to none of them is an error."""
    given = {name: getattr(options, name) for name in DIALECT} | (options.label_options or {})
    accepted = {name for table in options.labels or () for name in options_of(table)}
    for name, value in given.items():
        if value is not None and name not in accepted and name != "decimal":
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
    if cohort.table is not None and cohort.labels is not None:
        chosen = _labelled(cohort, options.skip_unlabelled)
        if cohort.absent:
            message = f"bag {listed(sorted(cohort.absent))} has a label but no instances"
            warnings.warn(message, DataWarning, stacklevel=2)
        data = data if len(chosen) == len(data) else data[chosen]
        labelled = assemble(data.bags, cohort.labels_of(chosen), data.instance_labels)
        data.labels = labelled.labels
        data.instance_labels = labelled.instance_labels
        named = {role: name for role in ("label", "group") if (name := getattr(options, role))}
        if options.ignore:
            named["ignore"] = list(dict.fromkeys([*schema.options.get("ignore", ()), *options.ignore]))
        data.bags.schema = data.bags.schema.with_options(**named)
    if data.parts is not None and not options.splits:
        cohort.parts = None
    cohort.fill(data, chosen)
    return data


def _labelled(cohort: Cohort, skip_unlabelled: bool) -> np.ndarray:
    """The indices of the bags that have a label. Any others are an error, unless they may be skipped."""
    assert cohort.labels is not None
    assert cohort.table is not None
    lacking = np.array(cohort.ids)[cohort.labels == ""].tolist()
    if lacking and (not skip_unlabelled or len(lacking) == len(cohort.ids)):
        unlisted = [bag for bag, rows in zip(cohort.ids, cohort.match.rows, strict=True) if not rows]
        if unlisted:
            fault = f"it has no row for bag {listed(unlisted)}; its ids are {listed(cohort.table.ids, 3)}"
        else:
            fault = f"bag {listed(lacking)} has no label"
        raise InputError(f"{cohort.name}: {fault}; skip_unlabelled=true leaves such bags out")
    warn_left_out(lacking, "bag", "no label")
    return np.flatnonzero(cohort.labels != "")
