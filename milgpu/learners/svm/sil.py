"""Single-instance learning with a kernel SVM."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from milgpu.core.bags import Bags
from milgpu.learners.base import Solution, Task, with_parameters
from milgpu.learners.svm.kernel import RegressingLearner, extremes, solve_tasks, svm_problem
from milgpu.solvers.landmarks import solve_landmark_svm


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

    def _fit_exactly(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[Solution]:
        grams = self._grams(bags, tasks)
        svms = solve_tasks(grams, tasks, (_on_inherited_labels(bags, y, task) for task in tasks))
        if self.target_.is_categorical:
            bag_scores = np.maximum.reduceat(svms.scores, bags.starts, axis=1)
        else:
            bag_scores = np.add.reduceat(svms.scores, bags.starts, axis=1) / bags.sizes
        return [
            Solution(bag_scores[p], partial(task.learner._keep_svm, grams[p], svms, p)) for p, task in enumerate(tasks)
        ]

    def _fit_on_landmarks(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[Solution]:
        signs, costs = zip(*(_on_inherited_labels(bags, y, task) for task in tasks), strict=True)
        svms = solve_landmark_svm(self._landmark_grams(bags, tasks), signs, costs, tol=self.tol)
        solutions = []
        for task, svm in zip(tasks, svms, strict=True):
            finish = partial(task.learner._keep_expansion, svm.expansion, extremes(svm.scores))
            solutions.append(Solution(np.maximum.reduceat(svm.scores, bags.starts), finish))
        return solutions


def _on_inherited_labels(bags: Bags, y: np.ndarray, task: Task) -> tuple[np.ndarray, np.ndarray]:
    """A task's `svm_problem` with one example for each instance."""
    return svm_problem(task.learner, task.codes(bags, y).repeat(bags.sizes), task.counts(bags).repeat(bags.sizes))
