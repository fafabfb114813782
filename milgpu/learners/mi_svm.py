"""Andrews, Tsochantaridis and Hofmann, "Support vector machines for multiple-instance learning" (NIPS 2002)."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch

from milgpu.core.bags import Bags
from milgpu.core.rules import Rule, one_of
from milgpu.core.segments import bag_mean
from milgpu.learners.alternation import AlternatingLearner, Examples, Round, Run, best_instances
from milgpu.learners.base import Task, with_parameters
from milgpu.solvers.kernels import Gram


class _Relabelling(Run):
    def __init__(self, gram: Gram, bags: Bags, y: np.ndarray, task: Task) -> None:
        self.bags, self.counts = bags, np.repeat(task.counts(bags), bags.sizes)
        self.open = (np.repeat(y, bags.sizes) == 1) & (self.counts > 0)  # the rows whose labels are unknown
        self.class_costs = task.learner._class_costs(self.open.astype(np.int64), self.counts)
        super().__init__(gram, *self._problem(self.open))
        self.is_new(self.open)

    def _problem(self, positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return 2.0 * positive - 1, self.class_costs[positive.astype(np.intp)] * self.counts

    def revise(self, solved: Round) -> bool:
        positive = solved.scores > 0
        positive[best_instances(solved.scores, self.bags.starts, self.bags.sizes)] = True
        positive &= self.open
        self.y, self.costs = self._problem(positive)
        return self.is_new(positive)


class MISVMInstance(AlternatingLearner):
    """mi-SVM: minimises the SVM objective over the labels in positive bags too, keeping a positive one in each.

    It starts from inherited labels. `class_weight="balanced"` balances those, and stays so, to keep one objective.
    """

    def _runs(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[list[Run]]:
        return [[_Relabelling(gram, bags, y, task)] for gram, task in zip(self._grams(bags, tasks), tasks, strict=True)]


class _Witnessing(Run):
    """Its points are the instances, then the positive bags' centroids."""

    def __init__(self, gram: Gram, examples: Examples, task: Task, init: str) -> None:
        self.examples, count = examples, len(examples.positive)
        costs = examples.costs(task)
        self.used = costs[:count] > 0
        self.bag_costs, self.negative_costs = costs[:count][self.used], np.zeros(len(gram))
        self.negative_costs[examples.negative_rows] = costs[count:]
        y = np.ones(len(gram))
        y[examples.negative_rows] = -1
        self.witnesses = len(gram) - count + np.flatnonzero(self.used) if init == "centroid" else None
        if self.witnesses is None:
            counts = np.pad(np.repeat(task.counts(examples.bags), examples.bags.sizes), (0, count))
            super().__init__(gram, y, task.learner._costs((y > 0).astype(np.int64), counts))
        else:
            super().__init__(gram, y, self._costs(self.witnesses))

    def _costs(self, witnesses: np.ndarray) -> np.ndarray:
        costs = self.negative_costs.copy()
        costs[witnesses] = self.bag_costs
        return costs

    def revise(self, solved: Round) -> bool:
        rows = self.examples.rows
        witnesses = rows[self.examples.best(solved.scores[rows])][self.used]
        self.start = np.zeros(len(self.y))  # SIL's solution is no guide to the first witnesses'
        if self.witnesses is not None:
            self.start = np.minimum(solved.beta, 0)
            self.start[witnesses] = solved.beta[self.witnesses]
        self.witnesses, self.costs = witnesses, self._costs(witnesses)
        return self.is_new(witnesses)


@with_parameters
class MISVMBag(AlternatingLearner):
    """MI-SVM: each positive bag is its highest-scoring instance, the witness; every negative instance counts.

    Parameters
    ----------
    init : the first witnesses. "centroid" is the paper's; "sil" takes SIL's best instances; "both" runs the two and
        keeps the lower objective, since either can end in a poor local optimum.
    """

    init: str = "both"
    _rules: ClassVar[dict[str, Rule]] = AlternatingLearner._rules | {"init": one_of("both", "centroid", "sil")}

    def _runs(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[list[Run]]:
        examples, inits = Examples(bags, y), ("centroid", "sil") if self.init == "both" else (self.init,)
        centroids = bag_mean(bags.x, bags)[torch.from_numpy(examples.positive).to(bags.device)]
        grams = self._grams(bags, tasks, torch.cat([bags.x, centroids]))
        return [
            [_Witnessing(gram, examples, task, init) for init in inits] for gram, task in zip(grams, tasks, strict=True)
        ]
