"""Single-instance learning: every instance takes its bag's label, and a supervised learner does the rest.

Doran and Ray, "Learning instance concepts from multiple-instance data with bags as distributions" (AAAI 2014), show
that this ranks instances well, although its threshold is too low.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.segments import bag_max
from milgpu.learners.base import Task
from milgpu.learners.kernel import KernelLearner
from milgpu.learners.logistic import LogisticLearner
from milgpu.solvers.kernels import Gram
from milgpu.solvers.svm import SVMSolution, solve_svm


class SIL(KernelLearner):
    """A kernel SVM on inherited labels. Its parameters are those of `KernelLearner`."""

    def _solve(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> tuple[list[Gram], SVMSolution]:
        grams, inherited = self._grams(bags, tasks), np.repeat(y, bags.sizes)
        costs = [task.learner._costs(inherited, np.repeat(task.counts(bags), bags.sizes)) for task in tasks]
        return grams, solve_svm(grams, 2 * inherited - 1, costs, tol=self.tol)

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        (gram,), solution = self._solve(bags, y, [Task(self, np.arange(len(bags)))])
        self.expansion_ = gram.expansion(solution.beta[0], solution.bias[0])
        self._check_collapse(solution.scores[0])

    def _score_tasks(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> np.ndarray:
        return np.maximum.reduceat(self._solve(bags, y, tasks)[1].scores, bags.starts, axis=1)


class SILLogistic(LogisticLearner):
    """Logistic regression on inherited labels. Its parameters are those of `LogisticLearner`."""

    def _per_example(self, values: np.ndarray, bags: Bags) -> np.ndarray:
        return np.repeat(values, bags.sizes)

    def _example_logits(self, logits: Tensor, bags: Bags) -> Tensor:
        return logits

    def _bag_logits(self, logits: Tensor, bags: Bags) -> Tensor:
        return bag_max(logits, bags)
