"""MITI and ID3-MI: decision trees on instances, grown on bags. A positive leaf retires every bag that reaches it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import POSITIVE, at_least, one_of
from milgpu.learners.base import parameter, with_parameters
from milgpu.learners.readable import ReadableLearner
from milgpu.learners.trees.forest import LEAF, Forest
from milgpu.runtime import monitor

SMOOTHING = 5.0  # a node's share of positives counts its parent's as this many instances
K_HELP = (
    "A node or a side of a split is worth `positives / (instances + k)`, so a higher k prefers larger ones. An "
    "instance counts as its share of its bag."
)


@dataclass(frozen=True)
class Table:
    """Training bags as `solvers/trees.py` takes them, which describes the fields. `order` has all the instances."""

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
        """Call a function of `solvers/trees.py` on some of the rows."""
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


@with_parameters
class TreeLearner(ReadableLearner):
    """The base of the learners of one tree. A subclass defines `_growth`.

    A leaf's score is the smoothed share of its training instances that lie in positive bags, less 1 if the leaf is
    negative. The papers give only its class. A bag scores as its best instance.

    Attributes
    ----------
    tree_ : Forest
        Of one tree, on the scaled features.
    bag_counts_ : ndarray of shape (nodes, 2)
        The negative and the positive training bags that reach each node.
    """

    tree_: Forest = field(init=False)
    bag_counts_: np.ndarray = field(init=False)

    def _growth(self, table: Table, active: np.ndarray) -> Growth:
        raise NotImplementedError

    def _fit(self, bags: Bags, y: np.ndarray, sample_weight: np.ndarray | None = None) -> None:
        table = Table.of(bags, y, sample_weight)
        self._note_spans(np.ptp(table.columns, axis=1))
        growth = self._growth(table, np.ones(len(y), bool))
        with monitor.progress("positive leaves", int(y.sum())) as advance:
            for _ in growth.positive_leaves():
                advance(1)
        nodes = growth.nodes
        shares, self.bag_counts_ = _statistics(nodes, table)
        children = np.array([[child.number for child in node.children] or [LEAF, LEAF] for node in nodes])
        values = [node.threshold if node.children else shares[node.number] - (not node.is_positive) for node in nodes]
        features = np.array([node.feature for node in nodes])
        self.tree_ = Forest.of_tree(children[:, 0], children[:, 1], features, np.array(values), single=False)

    def _score_instances(self, bags: Bags) -> Tensor:
        return torch.from_numpy(self.tree_(bags.x.cpu().numpy())).to(bags.device)

    def _as_text(self, negative: str, positive: str) -> str:
        """A branch without a positive leaf is given as one leaf."""
        tree = self.tree_
        has_positive = (tree.feature == LEAF) & (tree.value > 0)
        for node in np.flatnonzero(tree.feature != LEAF)[::-1]:
            has_positive[node] = has_positive[tree.left[node]] or has_positive[tree.right[node]]
        lines = [
            f"A bag is {positive} if any of its instances is. In brackets are the training bags that reach a leaf."
        ]
        waiting = [(0, -1, "every instance")]
        while waiting:
            node, depth, condition = waiting.pop()
            line = "|  " * depth + condition
            if tree.feature[node] == LEAF or not has_positive[node]:
                negatives, positives = self.bag_counts_[node]
                verdict = positive if has_positive[node] else negative
                lines.append(f"{line}: {verdict} ({positives:g} {positive}, {negatives:g} {negative})")
                continue
            if node:
                lines.append(line)
            feature = tree.feature[node]
            waiting.append((tree.right[node], depth + 1, self._range_as_text(feature, tree.value[node], np.inf)))
            waiting.append((tree.left[node], depth + 1, self._range_as_text(feature, -np.inf, tree.value[node])))
        return "\n".join(lines)


def _statistics(nodes: list[Node], table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Each node's smoothed share of instances of positive bags, and its negative and positive bags, retired or not."""
    shares = np.empty(len(nodes))
    bag_counts = np.empty((len(nodes), 2))
    waiting = [(nodes[0], np.arange(len(table.bag)), 0.5)]
    while waiting:
        node, rows, prior = waiting.pop()
        counts = table.counts(table.bag[rows])
        share = (counts[1] + SMOOTHING * prior) / (counts.sum() + SMOOTHING)
        shares[node.number] = share
        bag_counts[node.number] = table.counts(np.unique(table.bag[rows]))
        if node.children:
            goes_left = table.columns[node.feature, rows] <= node.threshold
            waiting += [(node.children[0], rows[goes_left], share), (node.children[1], rows[~goes_left], share)]
    return shares, bag_counts


@with_parameters
class MITI(TreeLearner):
    """The multi-instance tree inducer: it grows the most positive node first, until that is wholly positive.

    The bags that reach such a leaf then retire with all their instances. The tree is not pruned. Where equal rows have
    both labels, their leaf takes the commoner, and a node whose rows have all retired is positive.
    `as_text()` gives the tree.

    References
    ----------
    Blockeel, Page and Srinivasan, "Multi-instance tree learning", ICML 2005.

    Examples
    --------
    >>> bags = [[[1.0], [9.0]], [[2.0], [8.0]], [[1.0], [3.0]], [[2.0], [4.0]]] * 5
    >>> print(MITI(k=1).fit(bags, ["active", "active", "inactive", "inactive"] * 5).as_text())
    A bag is active if any of its instances is. In brackets are the training bags that reach a leaf.
    feature 0 <= 6: inactive (10 active, 10 inactive)
    feature 0 > 6: active (10 active, 0 inactive)
    """

    k: float = parameter(default=5.0, kw_only=False, allowed=POSITIVE, search=[1.0, 5.0, 20.0, 80.0], help=K_HELP)

    def _growth(self, table: Table, active: np.ndarray) -> Growth:
        return BestFirst(table, active, float(self.k))


@with_parameters
class ID3MI(TreeLearner):
    """ID3 that counts bags in place of instances. A bag counts on each side of a split on which it has an instance.

    It grows depth first, and the bags that reach a positive leaf retire. The two sides' entropies are averaged with
    weights that sum to 1. Weights over the parent's number of bags, as the paper may intend, sum to as much as 2, and
    then no split beats cutting off one instance. Splits are at thresholds, as in C4.5. `as_text()` gives the tree.

    In large bags, most have an instance on both sides of any split, so it often misses a concept that needs several
    conditions at once. `MITI` was made to mend that.

    References
    ----------
    Chevaleyre and Zucker, "Solving multiple-instance and multiple-part learning problems with decision trees and rule
    sets. Application to the mutagenesis problem", Canadian AI 2001.
    """

    min_bags: int = parameter(
        default=2,
        allowed=at_least(1),
        search=[1, 2, 5, 10],
        help="A node that fewer positive bags reach is not split, and takes the class of most of its bags.",
    )
    max_depth: int | None = parameter(
        default=None, allowed=at_least(1) | one_of(None), search=[4, 8, 16, None], help="The most splits on a path."
    )

    def _growth(self, table: Table, active: np.ndarray) -> Growth:
        return DepthFirst(table, active, self.min_bags, self.max_depth)
