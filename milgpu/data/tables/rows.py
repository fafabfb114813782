"""A data frame's rows, gathered into bags."""

import logging
import warnings

import numpy as np
import pandas as pd

from milgpu.core.bags import Bags
from milgpu.core.labels import is_unknown
from milgpu.data.assembly import warn_left_out
from milgpu.data.cohorts.bag_table import Match
from milgpu.data.numbers import as_text
from milgpu.data.options import Options
from milgpu.data.outcomes import Cells, has_all, is_labelled
from milgpu.data.tables.cells import are_amounts, read_amounts, read_cells
from milgpu.data.tables.columns import Texts, as_row_labels, as_texts
from milgpu.data.tables.layout import Layout
from milgpu.data.tables.source import Source
from milgpu.runtime.errors import DataWarning, InputError

log = logging.getLogger(__name__)


class Rows:
    """The rows that are neither blank nor to be skipped, given the column of each role.

    Attributes
    ----------
    frame : DataFrame
        Those rows, in the table's order.
    order : ndarray of shape (instances,)
        The frame's rows, bag by bag.
    bags : Bags
        With a placeholder for their features.
    match : Match
        Of the frame's rows to those bags.
    """

    def __init__(self, source: Source, frame: pd.DataFrame, layout: Layout, options: Options) -> None:
        self.source = source
        self.layout = layout
        self.names = source.columns
        self.is_users_frame = source.index_levels is not None
        self.frame = frame
        self.roles = layout.roles
        self.options = options
        bag_ids = self._bag_ids()
        if not bag_ids.values:
            raise InputError("it has a header but no rows")
        has_bag = bag_ids.codes >= 0
        wanted = has_bag & self._in_labelled_bag(bag_ids) if options.skip_unlabelled else has_bag
        if not wanted.all():
            self.frame = frame[wanted]
            bag_ids = self._bag_ids()
        _warn_of_letter_case(bag_ids.values)
        self.order = np.argsort(bag_ids.codes, kind="stable")
        featureless = np.zeros((len(self.order), 1), np.float32)
        self.bags = Bags(featureless, np.bincount(bag_ids.codes), ids=bag_ids.values, schema=options.schema())
        self.bags.source_rows = self.order if wanted.all() else np.flatnonzero(wanted[has_bag])[self.order]
        self.bags.source_index = frame.index[has_bag] if self.is_users_frame else pd.RangeIndex(has_bag.sum())
        self.match = Match(self.bags.ids, self.order, bag_ids.codes[self.order])

    def texts(self, index: int, missing: tuple[str, ...] = ()) -> Texts:
        """A column as text, in the frame's order."""
        return as_texts(self.frame[index], self.names[index], missing)

    def labels(self, role: str) -> np.ndarray | None:
        """A role's labels, bag by bag, of shape (instances,); None if it has no column, or an empty one."""
        labels = self._labels(role)
        return None if labels is None else labels[self.order]

    def values(self) -> Cells:
        """The outcomes and the covariates, in the frame's order."""
        bags = self._bag_ids().codes if self.options.time else None
        return read_cells(self.source, self.frame, self.layout.of_bags, self.options, bags)

    def ids(self, role: str) -> np.ndarray:
        """A role's ids, bag by bag: those of a file as text, and those of a user's frame in their own type."""
        index = self.roles[role]
        return (self.frame[index].to_numpy() if self.is_users_frame else self.texts(index).by_row())[self.order]

    def _labels(self, role: str) -> np.ndarray | None:
        index = self.roles.get(role)
        if index is None:
            return None
        cells = self.frame[index]
        if are_amounts(self.source, self.frame, index, self.options):
            cells = pd.Series(read_amounts(self.source, self.frame, index, self.options, self.roles.get("bag")))
        return as_row_labels(cells, self.names[index], self.options.missing)

    def _bag_ids(self) -> Texts:
        if "bag" not in self.roles:
            log.info("no column names the bags, so all the rows are one bag")
            return Texts(["0"] * bool(len(self.frame)), np.zeros(len(self.frame), np.int64))
        ids = self.texts(self.roles["bag"])
        if (ids.codes < 0).any():
            cells = self.frame[ids.codes < 0].astype(object)
            filled = (cells.notna() & cells.map(as_text).ne("")).any(axis=1)
            if filled.any():
                name = self.names[self.roles["bag"]]
                raise InputError(f"row {filled.idxmax()} has no bag id in column {name!r}; fill or delete it")
        return ids

    def _in_labelled_bag(self, bag_ids: Texts) -> np.ndarray:
        """A mask of the rows. With a table of `labels`, that table decides later."""
        labelled_rows = None if self.options.labels else self._labelled_rows()
        if labelled_rows is None:
            return np.ones(len(self.frame), bool)
        is_wanted = np.isin(range(len(bag_ids.values)), bag_ids.codes[labelled_rows])
        warn_left_out(np.array(bag_ids.values)[~is_wanted].tolist(), "bag", "no label")
        return is_wanted[bag_ids.codes]

    def _labelled_rows(self) -> np.ndarray | None:
        cells = self.values()
        if has_all(cells, self.options.outcome_columns()):
            return is_labelled(cells, self.options)
        labels = self._labels("label" if "label" in self.roles else "instance_label")
        return None if labels is None else ~is_unknown(labels)


def _warn_of_letter_case(bag_ids: list[str]) -> None:
    if len(set(map(str.casefold, bag_ids))) == len(bag_ids):
        return
    spellings = {bag.casefold(): bag for bag in reversed(bag_ids)}
    other = next(bag for bag in bag_ids if spellings[bag.casefold()] != bag)
    message = f"the bag ids {spellings[other.casefold()]!r} and {other!r} differ only in letter case"
    warnings.warn(f"{message}; they count as two bags, which share a fold", DataWarning, stacklevel=2)
