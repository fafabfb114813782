"""Growing one tree on bags, in which a positive leaf retires every bag that reaches it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from milgpu.core.bags import Bags
from milgpu.learners.trees.forest import LEAF


@dataclass(frozen=True)
class Table:
    """Training bags as `solvers/splits.py` takes them, which describes the fields. `order` has all the instances."""

    columns: np.ndarray
    order: np.ndarray
    bag: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, bags: Bags, y: np.ndarray, weights: np.ndarray | None) -> Self:
        """From scaled bags, and their codes and weights."""
        columns = np.ascontiguousarray(bags.x.cpu().numpy().T)
        order = np.argsort(columns, axis=1, kind="stable").astype(np.int32)
        bag = np.repeat(np.arange(len(bags)), bags.sizes)
        # A weight is a number of copies, so those whose mean is below 1 can only be shares.
        counts = np.ones(len(y)) if weights is None else weights / min(1.0, weights.mean())
        return cls(columns, order, bag, y.astype(np.int64), counts)

    def search(self, function: Callable[..., tuple], order: np.ndarray, *more: float) -> tuple:
        """Call a function of `solvers/splits.py` on some of the rows."""
        return function(self.columns, order, self.bag, self.labels, self.weights, *more)

    def counts(self, bags: np.ndarray) -> np.ndarray:
        """The weight of the negative and of the positive ones among some bags, by indices or by a mask."""
        return np.bincount(self.labels[bags], self.weights[bags], 2)


@dataclass(eq=False)
class Node:
    """A node of a growing tree.

    Attributes
    ----------
    order : ndarray of shape (features, rows) or None
        Its rows, until it is split or is a leaf. Some may have retired since.
    number, depth : int
    feature, threshold
        A row goes to the first of its `children` if that feature is at most the threshold.
    """

    order: np.ndarray | None
    number: int
    depth: int = 0
    parent: "Node | None" = None
    feature: int = LEAF
    threshold: float = 0.0
    children: list["Node"] = field(default_factory=list)
    is_positive: bool = False


class Growth:
    """A tree as it grows. A subclass says which node is next, and how it is split.

    Parameters
    ----------
    table : Table
    active : bool ndarray of shape (bags,)
        The bags that have not retired. It is changed in place.
    """

    def __init__(self, table: Table, active: np.ndarray) -> None:
        self.table = table
        self.active = active
        self.nodes = [Node(table.order, 0)]
        self.waiting = self.nodes[:]  # the last is next

    def split_of(self, node: Node, order: np.ndarray) -> tuple[int, float]:
        """The feature and the threshold for a node's active rows, which have both labels; `LEAF` to end there."""
        raise NotImplementedError

    def is_mostly_positive(self, rows: np.ndarray) -> bool:
        """The class of a leaf whose rows have both labels."""
        raise NotImplementedError

    def enqueue(self, children: list[Node]) -> None:
        """Put a node's two children among those `waiting`."""
        raise NotImplementedError

    def retire(self, bags: np.ndarray) -> None:
        """Take some bags, by distinct indices, out of training."""
        self.active[bags] = False

    def positive_leaves(self) -> Iterator[Node]:
        """Grow the tree, and stop at each positive leaf once its bags have retired."""
        from milgpu.solvers.trees import rows_where  # loads numba

        table = self.table
        wanted = np.zeros(len(table.bag), bool)
        while self.waiting:
            node = self.waiting.pop()
            order = node.order
            assert order is not None
            node.order = None
            is_active = self.active[table.bag[order[0]]]
            rows = order[0][is_active]
            labels = table.labels[table.bag[rows]]
            if labels.any() and not labels.all():
                if not is_active.all():
                    wanted[order[0]] = is_active
                    order = rows_where(order, wanted)
                node.feature, node.threshold = self.split_of(node, order)
            if node.feature != LEAF:
                goes_left = table.columns[node.feature, rows] <= node.threshold
                for side in (goes_left, ~goes_left):
                    wanted[rows] = side
                    node.children.append(Node(rows_where(order, wanted), len(self.nodes), node.depth + 1, node))
                    self.nodes.append(node.children[-1])
                self.enqueue(node.children)
            elif labels.all() or (labels.any() and self.is_mostly_positive(rows)):
                node.is_positive = True
                self.retire(np.unique(table.bag[rows]))
                yield node


class BestFirst(Growth):
    """MITI's growth: the next node, and the best split, have the highest `positives / (instances + k)`.

    An instance counts as its share of its bag.
    """

    def __init__(self, table: Table, active: np.ndarray, k: float) -> None:
        super().__init__(replace(table, weights=table.weights / np.bincount(table.bag)), active)
        self.k = k
        self.node_of_row = np.zeros(len(table.bag), np.int64)
        self.counts = np.zeros((2 * len(table.bag), 2))  # of each waiting node's active instances, by label
        self.starts = np.searchsorted(table.bag, np.arange(len(table.labels) + 1))

    def split_of(self, node: Node, order: np.ndarray) -> tuple[int, float]:
        from milgpu.solvers.trees import purest_split

        return self.table.search(purest_split, order, self.k)

    def is_mostly_positive(self, rows: np.ndarray) -> bool:
        negatives, positives = self.table.counts(self.table.bag[rows])
        return bool(positives > negatives + 1e-9)

    def enqueue(self, children: list[Node]) -> None:
        for child in children:
            assert child.order is not None
            self.node_of_row[child.order[0]] = child.number
            self.counts[child.number] = self.table.counts(self.table.bag[child.order[0]])
        self.waiting = [*reversed(children), *self.waiting]
        self._sort()

    def retire(self, bags: np.ndarray) -> None:
        super().retire(bags)
        for bag in bags:
            nodes = self.node_of_row[self.starts[bag] : self.starts[bag + 1]]
            np.subtract.at(self.counts[:, self.table.labels[bag]], nodes, self.table.weights[bag])
        self._sort()

    def _sort(self) -> None:
        """Of equally good nodes, the one that has waited longest is next.

        One with only negative rows is a leaf already. One whose rows have all retired becomes a positive leaf.
        """
        counts = self.counts[[node.number for node in self.waiting]]
        merits = (counts[:, 1] / (counts.sum(1) + self.k)).round(12)
        is_open = (merits > 0) | (counts[:, 0] < 1e-12)
        self.waiting = [self.waiting[index] for index in np.argsort(merits, kind="stable") if is_open[index]]


class DepthFirst(Growth):
    """ID3-MI's growth: the best split has the least entropy of bags, and the more positive side is grown first."""

    def __init__(self, table: Table, active: np.ndarray, min_bags: float, max_depth: int | None) -> None:
        super().__init__(table, active)
        self.min_bags = min_bags
        self.max_depth = max_depth

    def split_of(self, node: Node, order: np.ndarray) -> tuple[int, float]:
        from milgpu.solvers.trees import least_entropy_split

        if node.depth == self.max_depth or self._bags_of(order[0])[1] < self.min_bags:
            return LEAF, 0.0
        return self.table.search(least_entropy_split, order)

    def is_mostly_positive(self, rows: np.ndarray) -> bool:
        negatives, positives = self._bags_of(rows)
        return bool(positives > negatives)

    def enqueue(self, children: list[Node]) -> None:
        self.waiting += sorted(children, key=self._positive_share)

    def _positive_share(self, node: Node) -> float:
        assert node.order is not None
        counts = self._bags_of(node.order[0])
        return round(counts[1] / counts.sum(), 12)

    def _bags_of(self, rows: np.ndarray) -> np.ndarray:
        return self.table.counts(np.unique(self.table.bag[rows]))
