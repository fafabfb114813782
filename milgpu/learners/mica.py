"""Mangasarian and Wild, "Multiple instance classification via successive linear programming" (JOTA 137, 2008)."""

from collections.abc import Sequence

import numpy as np

from milgpu.core.bags import Bags
from milgpu.learners.alternation import AlternatingLearner, Examples, Round, Run
from milgpu.learners.base import Task
from milgpu.solvers.kernels import Gram
from milgpu.solvers.mixtures import MixedGram


class _Combining(Run):
    def __init__(self, gram: Gram, examples: Examples, task: Task) -> None:
        self.examples, self.tol, costs = examples, task.learner.tol, examples.costs(task)
        self.used = costs[examples.owner[examples.rows]] > 0
        super().__init__(self._mixed(gram, self.used), 2.0 * examples.labels - 1, costs)
        self.is_new(self.used)

    def _mixed(self, gram: Gram, members: np.ndarray) -> MixedGram:
        shares = members.copy()
        shares[self.examples.starts] |= ~self.used[self.examples.starts]  # a held-out bag needs some instance
        return MixedGram(gram, self.examples.owner, self.examples.weights(shares))

    def revise(self, solved: Round) -> bool:
        scores = solved.scores[self.examples.rows]
        members = scores > 1 + self.tol
        members[self.examples.best(scores)] = True
        members &= self.used
        self.gram = self._mixed(self.gram.base, members)
        stalled = len(self.objectives) > 1 and solved.objective > (1 - self.tol / 10) * self.objectives[-2]
        return self.is_new(members) and not stalled


class MICA(AlternatingLearner):
    """A positive bag is a convex combination of its instances, in feature space; the penalty on w is L2.

    The SVM alternates with the combinations, which start as the means. With w and the bias fixed, every combination
    that reaches the margin is optimal. This takes the mean of the instances beyond the margin, and the best
    instance where there is none. It stops when the combinations repeat or the objective stops falling.
    """

    def _runs(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[list[Run]]:
        examples = Examples(bags, y)
        return [[_Combining(gram, examples, task)] for gram, task in zip(self._grams(bags, tasks), tasks, strict=True)]
