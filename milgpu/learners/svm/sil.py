"""Single-instance learning with a kernel SVM."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from milgpu.core.bags import Bags
from milgpu.learners.base import Solution, Task, with_parameters
from milgpu.learners.svm.kernel import extremes
from milgpu.learners.svm.regression import RegressingLearner
from milgpu.solvers.kernels import Gram
from milgpu.solvers.landmarks import solve_landmark_svm
from milgpu.solvers.svm import SVMSolution, solve_svm


@with_parameters
class SIL(RegressingLearner):
    """Single-instance learning: every instance takes its bag's label, and a kernel SVM does the rest.

    A bag scores as its best instance. SIL ranks well, but without cuts it calls nearly every bag positive.
    For regression it is an SVR on inherited values, and a bag scores as the mean of its instances.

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

    def _cut_folds(self, sizes: np.ndarray) -> tuple[int, int]:
        """On landmarks most of the time goes to the features, which the folds share."""
        return super()._cut_folds(sizes) if self.landmarks is None else (3, 3)

    def _regress(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        grams = self._grams(bags, tasks)
        inherited = [np.repeat(task.codes(bags), bags.sizes) for task in tasks]
        svrs = self._solve_svrs(grams, tasks, inherited, [np.repeat(task.counts(bags), bags.sizes) for task in tasks])
        means = np.add.reduceat(svrs.scores, bags.starts, axis=1) / bags.sizes
        return [
            Solution(task.learner.target_.scores(means[p]), partial(task.learner._keep_svr, grams[p], svrs, p))
            for p, task in enumerate(tasks)
        ]

    def _keep_svr(self, gram: Gram, svrs: SVMSolution, problem: int) -> None:
        self._keep_in_own_units(gram.expansion(svrs.beta[problem], svrs.bias[problem]), svrs.scores[problem])

    def _fit_exactly(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[Solution]:
        grams = self._grams(bags, tasks)
        signs, costs = _signs_and_costs(bags, y, tasks)
        svms = solve_svm(grams, signs, costs, tol=self.tol)
        bag_scores = np.maximum.reduceat(svms.scores, bags.starts, axis=1)
        return [Solution(bag_scores[p], partial(task.learner._keep, grams[p], svms, p)) for p, task in enumerate(tasks)]

    def _keep(self, gram: Gram, svms: SVMSolution, problem: int) -> None:
        self.expansion_ = gram.expansion(svms.beta[problem], svms.bias[problem])
        self._check_collapse(svms.scores[problem])

    def _fit_on_landmarks(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[Solution]:
        signs, costs = _signs_and_costs(bags, y, tasks)
        svms = solve_landmark_svm(self._landmark_grams(bags, tasks), signs, costs, tol=self.tol)
        solutions = []
        for task, svm in zip(tasks, svms, strict=True):
            finish = partial(task.learner._keep_expansion, svm.expansion, extremes(svm.scores))
            solutions.append(Solution(np.maximum.reduceat(svm.scores, bags.starts), finish))
        return solutions


def _signs_and_costs(bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each task, the instances' inherited labels as -1 and +1, and their C."""
    signs = []
    costs = []
    for task in tasks:
        inherited = np.repeat(task.codes(bags, y), bags.sizes)
        signs.append(2.0 * inherited - 1)
        costs.append(task.learner._costs(inherited, np.repeat(task.counts(bags), bags.sizes)))
    return signs, costs
