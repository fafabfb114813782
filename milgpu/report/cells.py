"""Some instances as the user's table has them: a text for each of its columns."""

import string
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from milgpu.core.arrays import as_array
from milgpu.core.bags import SparseBags
from milgpu.core.dataset import Dataset
from milgpu.core.schema import Schema, find_name
from milgpu.evaluation.importance import Feature, features_of

MOST_FEATURES = 40  # with more, a row is an embedding or a count of words, which nobody reads
MOST_NUMBERED = 12  # features that differ only in their numbers, beyond which they are taken for an embedding
MOST_DECIMALS = 3


class Cells:
    """The cells of a few instances.

    Parameters
    ----------
    data : Dataset
    instances : ndarray of shape (instances,)
        Indices into the rows of `data.bags.x`.
    rounds : bool
        Whether a number with many decimals is shortened.

    Attributes
    ----------
    singles : Bags
        The instances as bags of one, in memory.
    """

    def __init__(self, data: Dataset, instances: np.ndarray, rounds: bool = True) -> None:
        self.rounds = rounds
        self.data = data
        self.instances = instances
        self.singles = data.bags.parts(instances, np.ones_like(instances)).loaded()
        self._features = {feature.name: feature for feature in features_of(self.singles)}
        self._kept: Any = None
        if data.source_table is not None and data.bags.source_rows is not None:
            self._kept = data.source_table.cells.iloc[data.bags.source_rows[instances]]

    def table(self) -> dict[str, list[str]]:
        """The columns that a person can read, in the order of the user's table."""
        data = self.data
        names = [] if self._kept is None else list(self._kept.columns)
        names += readable(list(self._features.values()))
        columns = {name: cells for name in names if (cells := self.column(name)) is not None}
        if data.coords is not None:
            columns |= dict(zip(data.coord_names, map(self._as_texts, data.coords[self.instances].T), strict=True))
        in_order = () if data.source_table is None else data.source_table.columns
        return {name: columns[name] for name in (*in_order, *columns) if name in columns}

    def column(self, name: str) -> list[str] | None:
        """A column's cells, which are "" where a value is missing; None if the features no longer tell its values."""
        if self._kept is not None and (found := find_name(name, list(self._kept.columns))):
            cells = self._kept.iloc[:, list(self._kept.columns).index(found)]
            if cells.dtype.kind == "f":
                return self._as_texts(cells.to_numpy(na_value=np.nan))
            return ["" if is_gap else str(cell) for cell, is_gap in zip(cells, cells.isna(), strict=True)]
        found = find_name(name, self._features)
        if found is None:
            return None
        feature = self._features[found]
        singles = self.singles
        if feature.is_covariate:
            assert singles.covariates is not None
            return self._decoded(found, singles.covariates.values[:, feature.columns], singles.covariates.schema)
        if isinstance(singles, SparseBags):
            return self._decoded(found, singles.matrix.csr[:, feature.columns].toarray(), singles.schema)
        return self._decoded(found, as_array(singles.x[:, feature.columns]), singles.schema)

    def _decoded(self, name: str, values: np.ndarray, schema: Schema) -> list[str] | None:
        """The cells of a column, from the values of its features."""
        if name in schema.levels:
            levels = list(schema.features()[name])
            return [str(levels[row.argmax()]) if row.max() > 0 else "" for row in values]
        return self._as_texts(values[:, 0]) if values.shape[1] == 1 else None

    def _as_texts(self, values: np.ndarray) -> list[str]:
        texts = []
        for value in values:
            text = str(value).removesuffix(".0")  # the fewest digits that give the number back
            if self.rounds and len(text.partition(".")[2]) > MOST_DECIMALS:
                text = f"{value:.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
            texts.append("" if np.isnan(value) else text)
        return texts


def readable(features: Sequence[Feature]) -> list[str]:
    """The names of the features and covariates whose values a person might read."""
    if len(features) > MOST_FEATURES:
        embedding = embedding_of(features)
        features = [feature for feature in features if feature.name not in embedding]
    return [feature.name for feature in features if feature.is_covariate or len(features) <= MOST_FEATURES]


def embedding_of(features: Sequence[Feature]) -> set[str]:
    """The names of many features that are only counted through, as e0 to e383 are, and the markers CD3 to CD45 not."""
    by_stem: dict[str, dict[int, str]] = defaultdict(dict)
    for feature in features:
        stem = feature.name.rstrip(string.digits)
        if stem != feature.name:
            by_stem[stem][int(feature.name.removeprefix(stem)[-9:])] = feature.name
    runs = [names for names in by_stem.values() if MOST_NUMBERED < len(names) == max(names) - min(names) + 1]
    return {name for names in runs for name in names.values()}
