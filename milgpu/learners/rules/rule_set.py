"""A model that is a set of rules, and MIRI, which takes them from the first positive leaves of trees."""

from collections.abc import Sequence
from dataclasses import field
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import POSITIVE
from milgpu.learners.base import parameter, with_parameters
from milgpu.learners.readable import ReadableLearner
from milgpu.learners.trees.mi_trees import K_HELP, BestFirst, Node, Table
from milgpu.runtime import monitor

JUST_BELOW_ZERO = -1e-9  # the scale of the scores of a model without a rule


class Condition(NamedTuple):
    """That a feature lies above a threshold, or else at most at it."""

    feature: int
    threshold: float
    is_above: bool

    def holds(self, columns: np.ndarray) -> np.ndarray:
        """A mask of shape (rows,), for `columns` of shape (features, rows)."""
        return (columns[self.feature] > self.threshold) == self.is_above


Rule: TypeAlias = tuple[Condition, ...]  # one instance must meet them all


def covered_rows(rule: Rule, table: Table) -> np.ndarray:
    """A mask of the instances that meet a rule."""
    meets = np.ones(len(table.bag), bool)
    for condition in rule:
        meets &= condition.holds(table.columns)
    return meets


def bags_of(rows: np.ndarray, table: Table) -> np.ndarray:
    """From a mask of instances to a mask of the bags that have one of them."""
    return np.bincount(table.bag[rows], minlength=len(table.labels)) > 0


@with_parameters
class RuleLearner(ReadableLearner):
    """The base of the learners of rules for the positive class. A subclass defines `_learn`.

    An instance that meets some rules scores as the best one's share of positive training bags, by Laplace's rule. Any
    other scores from 0 to -1, by how narrowly it misses the nearest rule. The papers give only the class. A bag scores
    as its best instance. With no rule at all, every score is just below 0. So among more classes, the commonest one
    without a rule is the default, as in RIPPER.

    Attributes
    ----------
    rule_, feature_, low_, high_ : ndarray of shape (ranges,)
        Rule number `rule_[i]` needs `low_[i] < x[feature_[i]] <= high_[i]`, on the scaled features.
    bag_counts_ : ndarray of shape (rules, 2)
        The negative and the positive training bags that each rule covers.
    spread_ : ndarray of shape (features,)
        The standard deviations in which a miss is measured.
    share_ : float
        Of the training bags that are positive.
    """

    rule_: np.ndarray = field(init=False)
    feature_: np.ndarray = field(init=False)
    low_: np.ndarray = field(init=False)
    high_: np.ndarray = field(init=False)
    bag_counts_: np.ndarray = field(init=False)
    spread_: np.ndarray = field(init=False)
    share_: float = field(init=False)

    def _learn(self, table: Table) -> Sequence[Rule]:
        raise NotImplementedError

    def _fit(self, bags: Bags, y: np.ndarray, sample_weight: np.ndarray | None = None) -> None:
        table = Table.of(bags, y, sample_weight)
        self._note_spans(np.ptp(table.columns, axis=1))
        self.share_ = float(np.average(y, weights=table.weights))
        rules = self._learn(table)
        ranges: dict[tuple[int, int], list[float]] = {}
        for number, rule in enumerate(rules):
            for feature, threshold, is_above in rule:
                low, high = ranges.get((number, feature), [-np.inf, np.inf])
                ranges[number, feature] = [max(low, threshold), high] if is_above else [low, min(high, threshold)]
        self.rule_, self.feature_ = np.array(list(ranges), np.int64).reshape(-1, 2).T.copy()
        self.low_, self.high_ = np.array(list(ranges.values()), np.float64).reshape(-1, 2).T.copy()
        self.bag_counts_ = np.reshape(
            [table.counts(bags_of(covered_rows(rule, table), table)) for rule in rules], (-1, 2)
        )
        weights = table.weights[table.bag]
        centred = table.columns - np.average(table.columns, 1, weights, keepdims=True)
        spread = np.sqrt(np.average(centred**2, 1, weights))
        self.spread_ = np.where(spread > 0, spread, 1.0)

    def _score_instances(self, bags: Bags) -> Tensor:
        x = bags.x.cpu().numpy()
        has_rules = len(self.bag_counts_) > 0
        lowest = -1.0 if has_rules else JUST_BELOW_ZERO * (1 - self.share_)
        scores = np.full(len(x), lowest)
        for number, (negatives, positives) in enumerate(self.bag_counts_):
            own = self.rule_ == number
            features, low, high = self.feature_[own], self.low_[own], self.high_[own]
            values = x[:, features]
            meets = ((values > low) & (values <= high)).all(1)
            miss = np.abs(values - values.clip(low, high)) @ (1 / self.spread_[features])
            precision = (positives + 1) / (positives + negatives + 2)
            scores = np.maximum(scores, np.where(meets, precision, -miss / (1 + miss)))
        return torch.from_numpy(scores).to(bags.device)

    def _as_text(self, negative: str, positive: str) -> str:
        if not len(self.bag_counts_):
            return f"There is no rule, so every bag is {negative}."
        lines = [f"A bag is {positive} if one of its instances meets all the conditions of a rule."]
        for number, (negatives, positives) in enumerate(self.bag_counts_):
            lines.append(
                f"rule {number + 1} (of the training bags, {positives:g} {positive} and {negatives:g} {negative})"
            )
            for index in np.flatnonzero(self.rule_ == number):
                lines.append("  " + self._range_as_text(self.feature_[index], self.low_[index], self.high_[index]))
        return "\n".join(lines)


@with_parameters
class MIRI(RuleLearner):
    """The multi-instance rule inducer: the path to a `MITI` tree's first positive leaf becomes a rule.

    The covered bags retire, and it starts again, until no positive leaf can be found. The rules are not pruned.
    `as_text()` gives them.

    References
    ----------
    Bjerring and Frank, "Beyond trees: adopting MITI to learn rules and ensemble classifiers for multi-instance data",
    Australasian AI 2011.
    """

    k: float = parameter(default=5.0, kw_only=False, allowed=POSITIVE, search=[1.0, 5.0, 20.0, 80.0], help=K_HELP)

    def _learn(self, table: Table) -> list[Rule]:
        active = np.ones(len(table.labels), bool)
        rules: list[Rule] = []
        with monitor.progress("positive bags", int(table.labels.sum())) as advance:
            while True:
                before = table.labels[active].sum()
                leaf = next(BestFirst(table, active, float(self.k)).positive_leaves(), None)
                if leaf is None:
                    return rules
                rules.append(_path_to(leaf))
                advance(int(before - table.labels[active].sum()))


def _path_to(node: Node) -> Rule:
    conditions = []
    while node.parent is not None:
        parent = node.parent
        conditions.append(Condition(parent.feature, parent.threshold, is_above=node is parent.children[1]))
        node = parent
    return tuple(reversed(conditions))
