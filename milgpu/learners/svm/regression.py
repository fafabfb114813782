"""What the kernel learners share that also do regression, as epsilon-SVRs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.rules import NOT_NEGATIVE
from milgpu.core.targets import Regression
from milgpu.learners.base import Solution, Task, parameter, with_parameters
from milgpu.learners.svm.landmarks import LandmarkLearner
from milgpu.runtime.errors import InputError
from milgpu.solvers.kernels import Gram, KernelExpansion
from milgpu.solvers.svm import SVMSolution
from milgpu.solvers.svm.regression import solve_svr


@with_parameters
class RegressingLearner(LandmarkLearner):
    """A kernel learner that takes `target="regression"`. A subclass defines `_regress`."""

    epsilon: float = parameter(
        default=0.1,
        allowed=NOT_NEGATIVE,
        help="For regression, the error that costs nothing, in standard deviations of the training labels.",
    )

    capabilities = LandmarkLearner.capabilities.extended([Regression], ["epsilon"], same_labels=False)

    def _regress(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        """`fit_batch` for regression, once the parameters are known to suit."""
        raise NotImplementedError

    def fit_batch(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        if self.target_.is_categorical:
            return super().fit_batch(bags, tasks)
        if self.landmarks is not None:
            raise InputError("landmarks are for classes; for regression leave them out, or use milr or abmil")
        for task in tasks:
            task.learner.target_.refuse_class_weight(task.learner.class_weight)
        return self._regress(bags, tasks)

    def _solve_svrs(
        self, grams: Sequence[Gram], tasks: Sequence[Task], y: Any, counts: Any, **options: Any
    ) -> SVMSolution:
        """The SVRs of some tasks, in standard units. `y` and `counts` have a row of shape (n,) for each."""
        standardised = [task.learner.target_.standardised(own) for task, own in zip(tasks, y, strict=True)]
        costs = np.array([task.learner.C for task in tasks])[:, None] * np.array(counts)
        epsilon = np.array([task.learner.epsilon for task in tasks], np.float64)
        return solve_svr(grams, np.where(costs > 0, standardised, 0.0), costs, epsilon, tol=self.tol, **options)

    def _keep_in_own_units(self, expansion: KernelExpansion, scores: np.ndarray) -> None:
        """`_keep_expansion` for a function and its scores in standard units."""
        mean, deviation = self.target_.units
        rescaled = replace(expansion, coef=expansion.coef * deviation, bias=expansion.bias * deviation + mean)
        self._keep_expansion(rescaled, scores)


def in_own_units(svrs: SVMSolution, tasks: Sequence[Task]) -> SVMSolution:
    """The SVRs of some tasks, from standard units to those of each task's labels."""
    means, deviations = np.array([task.learner.target_.units for task in tasks]).T
    return replace(
        svrs,
        beta=svrs.beta * deviations[:, None],
        bias=svrs.bias * deviations + means,
        scores=svrs.scores * deviations[:, None] + means[:, None],
    )
