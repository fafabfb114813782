"""The training examples of the SVMs in which one vector stands for each positive bag."""

import numpy as np

from milgpu.core.bags import Bags
from milgpu.learners.base import Task


def best_instances(scores: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The index of each bag's highest score; the first, on a tie.

    Parameters
    ----------
    scores : ndarray of shape (points,)
        The instances' come first.
    starts, sizes : ndarray of shape (bags,)

    Returns
    -------
    ndarray of shape (bags,)
    """
    scores = scores[: sizes.sum()]
    bag_maxima = np.maximum.reduceat(scores, starts)
    highest = np.flatnonzero(scores == np.repeat(bag_maxima, sizes))
    return highest[np.searchsorted(highest, starts)]


class Examples:
    """One example for each positive bag, then one for each instance of a negative bag.

    Parameters
    ----------
    bags : Bags
    y : ndarray of shape (bags,)
        0 or 1.

    Attributes
    ----------
    positive : ndarray of shape (positive bags,)
        Their indices.
    rows, negative_rows : ndarray
        The rows of `bags.x` that are in positive bags, and in negative ones.
    sizes, starts : ndarray of shape (positive bags,)
        Where each positive bag lies within `rows`.
    bag, labels : ndarray of shape (examples,)
        Each example's bag, and that bag's label.
    owner : ndarray of shape (instances,)
        The example that each instance belongs to.
    """

    def __init__(self, bags: Bags, y: np.ndarray) -> None:
        self.bags = bags
        self.positive = np.flatnonzero(y)
        self.rows = bags.rows_of(self.positive)
        self.negative_rows = bags.rows_of(y == 0)
        self.sizes = bags.sizes[self.positive]
        self.starts = np.cumsum(self.sizes) - self.sizes
        bag_of_row = np.repeat(np.arange(len(bags)), bags.sizes)
        self.bag = np.concatenate([self.positive, bag_of_row[self.negative_rows]])
        self.labels = y[self.bag]
        self.owner = np.empty(len(bags.x), np.int64)
        self.owner[self.rows] = np.repeat(np.arange(len(self.positive)), self.sizes)
        self.owner[self.negative_rows] = np.arange(len(self.positive), len(self.bag))

    def costs(self, task: Task) -> np.ndarray:
        """Each example's C in a task, of shape (examples,)."""
        return task.learner._costs(self.labels, task.counts(self.bags)[self.bag])

    def best(self, values: np.ndarray) -> np.ndarray:
        """Index, into `rows`, of the highest-valued instance of each positive bag. `values` is shaped like `rows`."""
        return best_instances(values, self.starts, self.sizes)

    def weights(self, shares: np.ndarray) -> np.ndarray:
        """A `MixedGram`'s weights, of shape (instances,), from `shares` shaped like `rows`. Each bag's sum to 1."""
        totals = np.add.reduceat(shares, self.starts, dtype=np.float64)
        weights = np.ones(len(self.owner))
        weights[self.rows] = shares / np.repeat(totals, self.sizes)
        return weights
