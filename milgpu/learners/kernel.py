"""What the kernel learners share: scikit-learn's parameters, and a kernel expansion as the instance scorer."""

from collections.abc import Sequence
from dataclasses import field
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import CLASS_WEIGHT, NUMBER, POSITIVE, Rule, at_least, one_of
from milgpu.learners.base import Learner, Task, with_parameters
from milgpu.solvers.kernels import KERNELS, Gram, Kernel, KernelExpansion, Points
from milgpu.solvers.svm.tuning import LEAST_RANGE


@with_parameters
class KernelLearner(Learner):
    """
    Parameters
    ----------
    C, kernel, gamma, degree, coef0, class_weight, tol : as in `sklearn.svm.SVC`, on the scaled features.
        `kernel` is "rbf", "linear" or "poly".
    """

    C: float = field(default=1.0, kw_only=False)
    kernel: str = "rbf"
    gamma: float | str = "scale"
    degree: int = 3
    coef0: float = 0.0
    class_weight: dict[Any, float] | str | None = None
    tol: float = 1e-3
    expansion_: KernelExpansion = field(init=False)
    _rules: ClassVar[dict[str, Rule]] = Learner._rules | {
        "C": POSITIVE,
        "kernel": one_of(*KERNELS),
        "gamma": POSITIVE | one_of("scale", "auto"),
        "degree": at_least(1),
        "coef0": NUMBER,
        "class_weight": CLASS_WEIGHT,
        "tol": POSITIVE,
    }
    _batched = frozenset({"C", "kernel", "gamma", "degree", "coef0", "class_weight"})

    def _score_instances(self, bags: Bags) -> Tensor:
        return self.expansion_(bags.x)

    def _kernels(self, bags: Bags, tasks: Sequence[Task]) -> list[Kernel]:
        """Each task's kernel, without the parameters that it ignores, so that equal kernels share a matrix."""
        named = {"auto": 1 / bags.n_features, "scale": 1.0}
        if (variance := float(bags.x.var(correction=0))) > 0:
            named["scale"] = 1 / (bags.n_features * variance)
        kernels = []
        for learner in (task.learner for task in tasks):
            gamma = float(named.get(learner.gamma, learner.gamma))
            poly = Kernel("poly", gamma, int(learner.degree), float(learner.coef0))
            kernels.append({"linear": Kernel("linear"), "rbf": Kernel("rbf", gamma), "poly": poly}[learner.kernel])
        return kernels

    def _grams(self, bags: Bags, tasks: Sequence[Task], x: Tensor | None = None) -> list[Gram]:
        """Each task's matrix, over the instances unless `x` has other points."""
        points = Points(bags.x if x is None else x)
        return [Gram(points, kernel) for kernel in self._kernels(bags, tasks)]

    def _class_costs(self, y: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return self.C * self._class_weights(self.class_weight, y, counts)

    def _costs(self, y: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The solver's C for examples with labels `y` that count `counts` times each."""
        return self._class_costs(y, counts)[y] * counts

    def _check_collapse(self, scores: np.ndarray) -> None:
        self._warn_if_constant(scores, 2 * LEAST_RANGE * self.tol)
