"""MITI and ID3-MI: decision trees on instances, learnt from bags."""

from dataclasses import field

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import POSITIVE, at_least, one_of
from milgpu.learners.base import parameter, with_parameters
from milgpu.learners.readable import ReadableLearner
from milgpu.learners.trees.forest import LEAF, Forest
from milgpu.learners.trees.growing import BestFirst, DepthFirst, Growth, Node, Table
from milgpu.runtime import monitor

SMOOTHING = 5.0  # a node's share of positives counts its parent's as this many instances
K_HELP = (
    "A node or a side of a split is worth `positives / (instances + k)`, so a higher k prefers larger ones. An "
    "instance counts as its share of its bag."
)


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

    scale: str | None = parameter(default=None)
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
