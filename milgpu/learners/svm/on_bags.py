"""What the SVMs share whose examples are whole bags, each as a vector or as a row of a kernel matrix."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.rules import CLASS_WEIGHT, NOT_NEGATIVE, POSITIVE, one_of
from milgpu.core.spaces import Range
from milgpu.core.targets import Regression
from milgpu.learners.base import Learner, Solution, Task, parameter, with_parameters
from milgpu.solvers.kernels import Gram, Kernel, Points
from milgpu.solvers.svm import SVMSolution, solve_svm
from milgpu.solvers.svm.batch import LEAST_RANGE
from milgpu.solvers.svm.regression import solve_svr


@with_parameters
class BagSVM(Learner):
    """An SVM on whole bags, or for regression an epsilon-SVR. An instance scores as a bag of one.

    A subclass defines `_fit_values`, which serves for classes too, says `_labels_vary = True`, and repeats
    `_fit_batch` if it defines its scores.
    """

    C: float = parameter(
        default=10.0,
        kw_only=False,
        allowed=POSITIVE,
        search=Range(1e-1, 1e3, log=True),
        help="The cost of a unit of slack. A lower one regularises more.",
    )
    class_weight: dict[object, float] | str | None = parameter(
        default=None, allowed=CLASS_WEIGHT, help='Multiplies C for each class. "balanced" evens out the two classes.'
    )
    epsilon: float = parameter(
        default=0.1,
        allowed=NOT_NEGATIVE,
        help="For regression, the error that costs nothing, in standard deviations of the training labels.",
    )
    tol: float = parameter(default=1e-3, allowed=POSITIVE, help="The optimality gap at which the solver stops.")

    _batched = frozenset({"C", "class_weight", "epsilon"})
    _targets = (*Learner._targets, Regression)

    def _fit_batch(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[Solution]:
        return self._fit_values(bags, tasks)

    def _problem(self, bags: Bags, task: Task) -> tuple[np.ndarray, np.ndarray]:
        """Each bag's label, as -1 and +1 or in standard units, and its C, which is 0 if it is held out."""
        codes = task.codes(bags)
        counts = task.counts(bags)
        if self._has_classes():
            return 2.0 * codes - 1, self.C * counts * self._class_weights(self.class_weight, codes, counts)[codes]
        self.target_.refuse_class_weight(self.class_weight)
        mean, deviation = self._units()
        return np.where(counts > 0, (codes - mean) / deviation, 0.0), self.C * counts

    def _units(self) -> tuple[float, float]:
        """The mean and the deviation by which the fit standardises its labels."""
        return getattr(self.target_, "mean", 0.0), getattr(self.target_, "deviation", 1.0)

    def _solve(self, grams: Sequence[Gram], bags: Bags, tasks: Sequence[Task]) -> SVMSolution:
        """Each task's SVM on its Gram matrix of the bags. That of a regression is in the labels' own units."""
        y, costs = np.array([task.learner._problem(bags, task) for task in tasks]).transpose(1, 0, 2)
        if self._has_classes():
            return solve_svm(grams, y, costs, tol=self.tol)
        epsilon = np.array([task.learner.epsilon for task in tasks], np.float64)
        svrs = solve_svr(grams, y, costs, epsilon, tol=self.tol)
        means, deviations = np.array([task.learner._units() for task in tasks]).T
        return replace(
            svrs,
            beta=svrs.beta * deviations[:, None],
            bias=svrs.bias * deviations + means,
            scores=svrs.scores * deviations[:, None] + means[:, None],
        )

    def _check_scores(self, bags: Bags, train: np.ndarray) -> None:
        """`_check_collapse` has judged the solver's own scores."""

    def _check_collapse(self, scores: np.ndarray) -> None:
        """Warn if the solution is w = 0, as far as the solver can tell."""
        self._warn_if_constant(scores / self._units()[1], 2 * LEAST_RANGE * self.tol)


def solved_in_groups(
    tasks: Sequence[Task], key: Callable[[Task], Hashable], solve: Callable[[list[Task]], Iterator[Solution]]
) -> list[Solution]:
    """Give `solve` all the tasks with one `key` at a time, and put its solutions in the tasks' order."""
    groups: dict[Hashable, list[int]] = {}
    for index, task in enumerate(tasks):
        groups.setdefault(key(task), []).append(index)
    solutions: dict[int, Solution] = {}
    for indices in groups.values():
        solutions.update(zip(indices, solve([tasks[index] for index in indices]), strict=True))
    return [solutions[index] for index in range(len(tasks))]


@with_parameters
class GaussianBagSVM(BagSVM):
    """A `BagSVM` that compares two rows by `exp(-gamma |a - b|^2)`."""

    gamma: float | str = parameter(
        default="scale",
        allowed=POSITIVE | one_of("scale"),
        help='How fast the similarity of two rows falls with their squared distance. "scale" is `sharpness` over the '
        "sum of the features' variances.",
    )
    sharpness: float = parameter(
        default=1.0,
        allowed=POSITIVE,
        search=Range(1 / 16, 16.0, log=True),
        help='Multiplies gamma="scale", so that one range of values suits any data.',
    )

    _batched = BagSVM._batched | {"gamma", "sharpness"}

    def _kernel(self, points: Points) -> Kernel:
        if not isinstance(self.gamma, str):
            return Kernel("rbf", float(self.gamma))
        return Kernel("rbf", self.sharpness / (points.variance or 1.0))
