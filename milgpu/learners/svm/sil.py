"""Single-instance learning with a kernel SVM."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from milgpu.core.bags import Bags
from milgpu.learners.base import Solution, Task, with_parameters
from milgpu.learners.svm.kernel import KernelLearner
from milgpu.solvers.kernels import Gram
from milgpu.solvers.svm import SVMSolution, solve_svm


@with_parameters
class SIL(KernelLearner):
    """Single-instance learning: every instance takes its bag's label, and a kernel SVM does the rest.

    A bag scores as its best instance. SIL ranks instances well, but its threshold is too low; `Thresholded` fixes that.

    References
    ----------
    Doran and Ray, "Learning instance concepts from multiple-instance data with bags as distributions", AAAI 2014.

    Examples
    --------
    >>> import milgpu
    >>> data = milgpu.fetch("digits")
    >>> SIL().fit(data.bags, data.labels).instance_scores(data.bags[:3]).shape
    (30,)
    """

    def _fit_batch(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[Solution]:
        grams = self._grams(bags, tasks)
        inherited = np.repeat(y, bags.sizes)
        costs = [task.learner._costs(inherited, np.repeat(task.counts(bags), bags.sizes)) for task in tasks]
        svms = solve_svm(grams, 2 * inherited - 1, costs, tol=self.tol)
        bag_scores = np.maximum.reduceat(svms.scores, bags.starts, axis=1)
        return [Solution(bag_scores[p], partial(task.learner._keep, grams[p], svms, p)) for p, task in enumerate(tasks)]

    def _keep(self, gram: Gram, svms: SVMSolution, problem: int) -> None:
        self.expansion_ = gram.expansion(svms.beta[problem], svms.bias[problem])
        self._check_collapse(svms.scores[problem])
