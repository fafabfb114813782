"""What a fit learns from a table's time stamps and from its text of many levels.

The reader learns nothing from such columns. It leaves a time in the feature `age`, and a hash of a level in `count` and
`effect`. Each fit puts the true features there, from its own training bags.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from milgpu.core.bags import Bags
from milgpu.core.registry import storable
from milgpu.core.schema import HASH_BITS, Schema

PARTS = 5  # of the training bags
PRIOR_BAGS = 5.0  # with the mean label, that every level is taken to have besides its own


@storable("LevelTable")
@dataclass(frozen=True, eq=False)
class LevelTable:
    """The two features of each level that the training bags have in one text column. Any other level has zeros.

    Attributes
    ----------
    hashes : int64 ndarray of shape (levels,)
        In ascending order.
    features : ndarray of shape (levels, 2)
        The count is `log(1 + n)` for a level that n bags hold. The effect is the mean of those bags' centred labels,
        drawn toward zero.

    References
    ----------
    Micci-Barreca, "A preprocessing scheme for high-cardinality categorical attributes", SIGKDD Explorations 3, 2001.
    """

    hashes: np.ndarray
    features: np.ndarray

    def __call__(self, hashes: np.ndarray) -> np.ndarray:
        """From shape (rows,) to (rows, 2)."""
        places = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        return self.features[places] * (self.hashes[places] == hashes)[:, None]


@storable("ColumnEncoder")
@dataclass(frozen=True, eq=False)
class ColumnEncoder:
    """Turns the raw features of a table's columns into those that a learner sees. It travels in the bags' schema.

    Attributes
    ----------
    periods : dict from str to (float, float)
        For each column of time stamps, the first and the last in training. An age is the days before the last. It is
        clipped to that period, so that later data do not drift out of a model's range.
    tables : dict from str to LevelTable
        For each text column of many levels.
    """

    periods: dict[str, tuple[float, float]]
    tables: dict[str, LevelTable]

    def __call__(self, bags: Bags) -> Bags:
        """A copy of some raw bags in the training bags' layout, with their true features."""
        x = bags.x.detach().clone()
        features = bags.schema.features()
        for column, (first, last) in self.periods.items():
            age = features[column]["age"]
            x[:, age] = last - x[:, age].clamp(first, last)
        for column, table in self.tables.items():
            x[:, list(features[column].values())] = torch.from_numpy(table(_hashes(bags, column))).to(x)
        return bags.with_features(x, replace(bags.schema, encoder=self))


def encoded(bags: Bags, trained_on: Schema) -> Bags:
    """New bags, in the layout of a model's training bags, as that model's fit saw those."""
    encoder: Callable[[Bags], Bags] | None = trained_on.encoder
    if encoder is None or bags.schema.encoder is not None:
        return bags
    return encoder(bags.with_features(bags.x, bags.schema.in_layout_of(trained_on)))  # plain arrays have no names


def fit_encoded(bags: Bags, train: np.ndarray, signal: np.ndarray, counts: np.ndarray, groups: np.ndarray) -> Bags:
    """Learn a `ColumnEncoder` from some of the raw bags, and encode them all.

    A training bag's levels are encoded from the other parts of the training bags. With its own label in them, a rare
    level would give that label away, and the learner would trust the column far too much.

    Parameters
    ----------
    bags : Bags
    train : ndarray of shape (n,)
        The indices of the training bags.
    signal : ndarray of shape (n, ...)
        Their labels, as `Target.signal` gives them.
    counts, groups : ndarray of shape (n,)
        How much each counts, and the number of its group, which stays in one part.

    Returns
    -------
    Bags
        Their schema has the encoder.
    """
    rows = bags.rows_of(train)
    features = bags.schema.features()
    periods = {}
    for column in bags.schema.stamps:
        times = bags.x[:, features[column]["age"]].detach().cpu().numpy()[rows]
        known = times[~np.isnan(times)]
        periods[column] = (float(known.min()), float(known.max())) if len(known) else (0.0, 0.0)

    bag_of_row = np.repeat(np.arange(len(train)), bags.sizes[train])
    parts = _parts(groups)
    tables = {}
    of_training = {}
    for column in bags.schema.hashed:
        hashes, level_of_row = np.unique(_hashes(bags, column)[rows], return_inverse=True)
        by_part = _level_features(level_of_row, bag_of_row, signal.reshape(len(train), -1), counts, parts)
        tables[column] = LevelTable(hashes, by_part[-1])
        of_training[column] = by_part[parts[bag_of_row], level_of_row]

    bags = ColumnEncoder(periods, tables)(bags)
    for column, values in of_training.items():
        places = torch.from_numpy(rows[:, None]), torch.tensor(list(features[column].values()))
        bags.x[places] = torch.from_numpy(values).to(bags.x)
    return bags


def _hashes(bags: Bags, column: str) -> np.ndarray:
    """Each row's level, of shape (instances,), from the two halves of its hash."""
    halves = bags.x[:, list(bags.schema.features()[column].values())].detach().cpu().long().numpy()
    return (halves[:, 0] << HASH_BITS) + halves[:, 1]


def _parts(groups: np.ndarray) -> np.ndarray:
    """Each bag's part, from 0. The groups' names do not matter."""
    _, first_bags, group_of_bag = np.unique(groups, return_index=True, return_inverse=True)
    dealt = np.random.default_rng(0).permutation(len(first_bags)) % PARTS
    return dealt[np.argsort(np.argsort(first_bags))[group_of_bag]]


def _level_features(
    level_of_row: np.ndarray, bag_of_row: np.ndarray, signal: np.ndarray, counts: np.ndarray, parts: np.ndarray
) -> np.ndarray:
    """`LevelTable.features` without each part in turn, and last from all, of shape (`PARTS` + 1, levels, 2).

    A bag counts once for a level, however many of its rows have it. `signal` has the shape (bags, outputs). Of several
    outputs, the effect is along the direction in which the levels differ most.
    """
    n_levels = level_of_row.max() + 1
    bag, level = np.divmod(np.unique(bag_of_row * n_levels + level_of_row), n_levels)
    is_known = ~np.isnan(signal[bag])
    labels = np.nan_to_num(signal[bag])
    n_bags = []
    effects = []
    for left_out in range(PARTS + 1):
        is_counted = parts != left_out
        weights = (counts * is_counted)[bag]
        mean = weights @ labels / np.maximum(weights @ is_known, 1e-300)
        residuals = weights[:, None] * is_known * (labels - mean)
        holders = np.bincount(level, weights, n_levels)
        sums = np.column_stack([np.bincount(level, column, n_levels) for column in residuals.T])
        effects.append(sums / (holders + PRIOR_BAGS)[:, None])
        n_bags.append(holders * counts.sum() / max(counts @ is_counted, 1e-300))
    direction = np.linalg.eigh(effects[-1].T @ effects[-1])[1][:, -1]
    return np.stack([np.log1p(n_bags), np.array(effects) @ direction], -1)
