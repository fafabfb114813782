"""What belongs to whole bags, on its way from any table to a `Dataset`.

A table of instances, of labels or of splits becomes a `BagTable` of its rows, and a `Match` gathers those into bags.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.labels import are_alike, as_number, as_weights, same_label, usual_levels
from milgpu.core.schema import find_name
from milgpu.core.ties import first_equal
from milgpu.data.assembly import disagreement, first_known, has_all, with_covariates
from milgpu.data.cohorts.patients import fill_missing_groups, may_be_groups, with_bag_columns
from milgpu.data.numbers import MISSING
from milgpu.data.options import Options
from milgpu.runtime.errors import InputError, listed

LABEL = ("label", "")
GROUP = ("group", "")
WEIGHT = ("weight", "")
SUBGROUP = ("subgroup", "")


@dataclass
class BagTable:
    """Columns of text, which is "" where a cell is blank. Every array has the shape (rows,).

    Attributes
    ----------
    ids : ndarray
        Each row's bag.
    columns : dict of (role, name) to ndarray
        `LABEL`, `GROUP`, `WEIGHT` and `SUBGROUP`; each row's part in each "split"; each "value" of an outcome or a
        covariate; and any "other" column, which may turn out to tie bags together.
    names : dict of str to str
        The user's column that was taken for each role.
    lists_patients : bool
        Whether its ids are known to be patients'.
    """

    ids: np.ndarray
    columns: dict[tuple[str, str], np.ndarray] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)
    lists_patients: bool = False

    def of(self, role: str) -> dict[str, np.ndarray]:
        """The columns of one role, by name."""
        return {name: texts for (own, name), texts in self.columns.items() if own == role}

    def add(self, role: str, columns: Mapping[str, np.ndarray]) -> None:
        """Add columns of one role. Their blanks leave what a column of the same name has."""
        for name, texts in columns.items():
            self.columns[role, name] = np.where(texts != "", texts, self.columns.get((role, name), ""))

    def add_splits(self, splits: list[np.ndarray]) -> None:
        """Add splits after those that it has."""
        self.add("split", {str(number): parts for number, parts in enumerate(splits, len(self.of("split")))})

    def add_groups(self, columns: Mapping[str, np.ndarray], options: Options) -> None:
        """Add the first of some columns that holds groups. All such must group the bags alike, but in new data."""
        known = [find_name(name, columns) for name in (options.group, options.remembered("group")) if name]
        columns = {name: cells for name, cells in columns.items() if name in known or may_be_groups(name, cells)}
        if options.like is None and len({first_equal(cells).tobytes() for cells in columns.values()}) > 1:
            fault = f"each of {listed(columns)} could be the group that folds keep together"
            raise InputError(f"{fault}; name one with group=")
        self.names["group"] = next(iter(columns), "")
        if columns:
            self.columns[GROUP] = columns[self.names["group"]]

    def __getitem__(self, rows: np.ndarray) -> "BagTable":
        return replace(self, ids=self.ids[rows], columns={key: texts[rows] for key, texts in self.columns.items()})

    def fill(self, data: Dataset, options: Options) -> None:
        """Give `data`, which has a bag for each row, its covariates, groups, splits, weights and subgroups."""
        if has_all(self.of("value"), options.covariates):
            data.bags = with_covariates(data.bags, self.of("value"), options)
        if GROUP in self.columns:
            data.groups = fill_missing_groups(self.names.get("group", ""), self.columns[GROUP], data.bag_ids, options)
        if self.of("split"):
            data.parts = np.stack(list(self.of("split").values()), 1)
        if WEIGHT in self.columns:
            data.weights = as_weights(list(map(_weight, self.ids, self.columns[WEIGHT].tolist())), self.ids)
        if SUBGROUP in self.columns:
            texts = self.columns[SUBGROUP].tolist()
            levels = usual_levels(text for text in dict.fromkeys(texts) if text not in MISSING)
            data.subgroups = np.array([levels.get(text, "") for text in texts])
        if options.like is None:
            with_bag_columns(data, self.of("other"), self.ids)


def _weight(bag: str, text: str) -> float:
    number = float(text) if text in ("inf", "-inf") else as_number(text)
    if number is None:
        fault = f"the weight {text!r}, which is not a number" if text else "no weight"
        raise InputError(f"bag {bag} has {fault}; correct it")
    return number


class Match(NamedTuple):
    """Which rows of a table speak of which of the bags `ids`: each of `rows` of the same entry of `bags`."""

    ids: np.ndarray
    rows: np.ndarray
    bags: np.ndarray

    def per_bag(self, cells: np.ndarray, role: str, name: str = "", fix: str = "keep one") -> np.ndarray:
        """Each bag's one text in a column, or "". Two are an error, but in an "other" column, whose first counts."""
        texts = cells[self.rows]
        first, odd = first_known(texts, self.bags, len(self.ids))
        values = np.append(texts, "")[first]
        agree = {"label": same_label, "weight": _are_close}.get(role, are_alike)
        for bag, text in zip(self.bags[odd], texts[odd], strict=True) if role != "other" else ():
            if not agree(values[bag], text):
                what = {"value": repr(name), "split": "part in a split"}.get(role, role)
                raise disagreement(self.ids[bag], what, [values[bag], text], fix)
        return values

    def is_constant(self, cells: np.ndarray) -> bool:
        """Whether a column has one text in each bag, but for blanks."""
        return not len(first_known(cells[self.rows], self.bags, len(self.ids))[1])


def _are_close(first: str, second: str) -> bool:
    return math.isclose(as_number(first) or math.nan, as_number(second) or math.nan, rel_tol=1e-12)
