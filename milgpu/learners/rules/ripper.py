"""RIPPER-MI: Cohen's rule learner, with bags in place of examples."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import gammaln

from milgpu.core.rules import BOOLEAN, SEED, at_least
from milgpu.learners.base import parameter, with_parameters
from milgpu.learners.rules.rule_set import Condition, Rule, RuleLearner, bags_of, covered_rows
from milgpu.learners.trees.mi_trees import Table
from milgpu.runtime import monitor

SURPLUS = 64.0  # bits. No rule is added once the description is this much longer than the shortest so far.
REDUNDANCY = 0.5  # a rule's bits count only this much, since many conditions are alike


@with_parameters
class RIPPERMI(RuleLearner):
    """RIPPER, in which a rule covers a bag if one instance meets all its conditions, and every count is of bags.

    Each rule is grown on some bags by FOIL's gain, and pruned on the others. Rules are added until the description
    length is 64 bits above its least. Each is then compared with a replacement and a revision, and those that lengthen
    the description are deleted. `as_text()` gives the rules.

    This is what the authors' second paper calls the naive extension; its further coverage measure is not used. The
    exceptions are coded as two plain subsets, of the covered bags and of the others.

    References
    ----------
    Chevaleyre and Zucker, "Solving multiple-instance and multiple-part learning problems with decision trees and rule
    sets. Application to the mutagenesis problem", Canadian AI 2001.
    Cohen, "Fast effective rule induction", ICML 1995.
    """

    optimisations: int = parameter(
        default=2, allowed=at_least(0), search=[0, 2, 5], help="How often all the rules are reconsidered."
    )
    folds: int = parameter(
        default=3, allowed=at_least(2), search=[2, 3, 5], help="One bag in this many is set aside to prune a rule."
    )
    prune: bool = parameter(
        default=True,
        allowed=BOOLEAN,
        help="False grows each rule on all the bags, and keeps it as it is, with no optimisation.",
    )
    random_state: int | None = parameter(default=0, allowed=SEED, help="Draws the bags that prune each rule.")

    def _learn(self, table: Table) -> list[Rule]:
        ripper = Ripper(table, self.folds if self.prune else None, np.random.default_rng(self.random_state))
        rules = ripper.extended([])
        if not self.prune:
            return rules
        rules = ripper.reduced(rules)
        for _ in monitor.counted("optimisations", range(self.optimisations)):
            rules = ripper.reduced(ripper.extended(ripper.optimised(rules)))
        return rules


class Ripper:
    """The steps of one fit. Sets of bags are masks of shape (bags,).

    Parameters
    ----------
    table : Table
    folds : int or None
        None does not prune.
    rng : Generator
    """

    def __init__(self, table: Table, folds: int | None, rng: np.random.Generator) -> None:
        self.table = table
        self.folds = folds
        self.rng = rng
        self.is_positive = table.labels == 1
        ascending = np.take_along_axis(table.columns, table.order, 1)
        self.n_conditions = max(2, 2 * int(np.count_nonzero(np.diff(ascending))))  # from which a rule's are chosen
        self._covers: dict[Rule, np.ndarray] = {}

    def cover(self, rules: Sequence[Rule]) -> np.ndarray:
        """The bags that any of some rules covers."""
        covered = np.zeros(len(self.is_positive), bool)
        for rule in rules:
            if rule not in self._covers:
                self._covers[rule] = bags_of(covered_rows(rule, self.table), self.table)
            covered |= self._covers[rule]
        return covered

    def extended(self, rules: list[Rule]) -> list[Rule]:
        """These rules, and more for the positive bags that they leave."""
        shortest = self.description_length(rules)
        left = ~self.cover(rules)
        while (left & self.is_positive).any():
            growing, pruning = self._split(left)
            rule = self.pruned(self.grown((), growing), pruning, _precision)
            if not rule:
                break
            length = self.description_length([*rules, rule])
            negatives, positives = self.table.counts(self.cover([rule]) & left)
            if negatives >= positives or (self.folds is not None and length > shortest + SURPLUS):
                break
            shortest = min(shortest, length)
            rules = [*rules, rule]
            left &= ~self.cover([rule])
        return rules

    def optimised(self, rules: list[Rule]) -> list[Rule]:
        """Each rule in turn, or its replacement or its revision, whichever gives the shortest description."""
        for place in range(len(rules)):
            before, rule, after = rules[:place], rules[place], rules[place + 1 :]
            growing, pruning = self._split(~self.cover([*before, *after]))
            variants = [self.pruned(self.grown(start, growing), pruning, _gain_in_accuracy) for start in ((), rule)]
            choices = [[*before, variant, *after] for variant in (rule, *variants) if variant]
            rules = min(choices, key=lambda choice: self.description_length(self.reduced(choice)))
        return rules

    def reduced(self, rules: list[Rule]) -> list[Rule]:
        """Without the rules that lengthen the description, tried from the last to the first."""
        covers = [self.cover([rule]) for rule in rules]
        times_covered = np.sum(covers, 0)
        kept = []
        for rule, cover in zip(reversed(rules), reversed(covers), strict=True):
            saving = self._exception_bits(times_covered - cover > 0) - self._exception_bits(times_covered > 0)
            if saving > self._rule_bits(rule):
                kept.append(rule)
            else:
                times_covered = times_covered - cover
        return kept[::-1]

    def grown(self, rule: Rule, bags: np.ndarray) -> Rule:
        """A rule with more conditions, until it covers none of the negative ones of some bags, or none gains."""
        from milgpu.solvers.trees import best_condition, rows_where  # loads numba

        table = self.table
        order = rows_where(table.order, covered_rows(rule, table) & bags[table.bag])
        while table.counts(table.bag[order[0]]).all():
            condition = Condition(*table.search(best_condition, order))
            if condition.feature < 0:
                break
            rule = (*rule, condition)
            order = rows_where(order, condition.holds(table.columns))
        return rule

    def pruned(self, rule: Rule, bags: np.ndarray, merit: Callable[[float, float], float]) -> Rule:
        """A rule's first conditions, as many as have the highest merit on some bags; the fewest, on a tie."""
        if not rule or not (bags & self.is_positive).any():
            return rule
        rows = bags[self.table.bag]
        merits = []
        for condition in rule:
            rows = rows & condition.holds(self.table.columns)
            merits.append(merit(*self.table.counts(bags_of(rows, self.table))))
        return rule[: int(np.argmax(merits)) + 1]

    def description_length(self, rules: Sequence[Rule]) -> float:
        """The bits that it takes to send some rules, and then the bags that they label wrongly."""
        return sum(map(self._rule_bits, rules)) + self._exception_bits(self.cover(rules))

    def _rule_bits(self, rule: Rule) -> float:
        return REDUNDANCY * (math.log2(len(rule) + 1) + _subset_bits(max(self.n_conditions, len(rule)), len(rule)))

    def _exception_bits(self, covered: np.ndarray) -> float:
        false_positives, true_positives = self.table.counts(covered)
        true_negatives, false_negatives = self.table.counts(~covered)
        among_covered = _subset_bits(false_positives + true_positives, false_positives)
        return among_covered + _subset_bits(true_negatives + false_negatives, false_negatives)

    def _split(self, bags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Some bags as those that grow a rule and those that prune it, with each class in the same proportion."""
        pruning = np.zeros_like(bags)
        if self.folds is not None:
            for of_class in (self.is_positive, ~self.is_positive):
                shuffled = self.rng.permutation(np.flatnonzero(bags & of_class))
                pruning[shuffled[: len(shuffled) // self.folds]] = True
        return bags & ~pruning, pruning


def _precision(negatives: float, positives: float) -> float:
    """It rises with Cohen's `(p - n) / (p + n)`, and is smoothed so that a rule which covers nothing has one."""
    return (positives + 1) / (positives + negatives + 2)


def _gain_in_accuracy(negatives: float, positives: float) -> float:
    return positives - negatives


def _subset_bits(size: float, chosen: float) -> float:
    """The base-2 logarithm of the binomial coefficient."""
    return float(gammaln(size + 1) - gammaln(chosen + 1) - gammaln(size - chosen + 1)) / math.log(2)
