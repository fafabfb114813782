"""MIRI: rules from the first positive leaves of MITI's trees."""

import numpy as np

from milgpu.core.rules import POSITIVE
from milgpu.learners.base import parameter, with_parameters
from milgpu.learners.rules.rule_set import Condition, Rule, RuleLearner
from milgpu.learners.trees.growing import BestFirst, Node, Table
from milgpu.learners.trees.mi_trees import K_HELP
from milgpu.runtime import monitor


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
