"""What the kernel learners share: scikit-learn's parameters, and a kernel expansion as the instance scorer."""

from collections.abc import Sequence
from dataclasses import field
from typing import Any

import numpy as np
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import CLASS_WEIGHT, NUMBER, POSITIVE, at_least, one_of
from milgpu.core.spaces import Range
from milgpu.fitting.constancy import warn_if_collapsed
from milgpu.learners.base import Capabilities, Learner, Task, parameter, with_parameters
from milgpu.solvers.kernels import KERNELS, Gram, Kernel, KernelExpansion, Points
from milgpu.solvers.svm.batch import LEAST_RANGE

MOST_FOR_ALL_FOLDS = 10_000  # instances


@with_parameters
class KernelLearner(Learner):
    """The base of the kernel learners. Its parameters mean what they do in `sklearn.svm.SVC`, on the scaled features.

    A subclass defines `fit_batch`.

    Attributes
    ----------
    expansion_ : KernelExpansion
        The support vectors, their coefficients and the bias.
    """

    # The ranges are those of Doran and Ray (2014).
    kernel: str = parameter(default="rbf", allowed=one_of(*KERNELS), help="The kernel between two instances.")
    gamma: float | str = parameter(
        default="scale",
        allowed=POSITIVE | one_of("scale", "auto"),
        search=Range(1e-6, 10.0, log=True),
        help='The coefficient of the "rbf" and "poly" kernels. "auto" is 1 / features, and "scale" divides that by '
        "the variance of all feature values.",
    )
    C: float = parameter(
        default=1.0,
        kw_only=False,
        allowed=POSITIVE,
        search=Range(1e-2, 1e5, log=True),
        help="The cost of a unit of slack. A lower one regularises more.",
    )
    degree: int = parameter(default=3, allowed=at_least(1), help='The degree of the "poly" kernel.')
    coef0: float = parameter(default=0.0, allowed=NUMBER, help='The constant term of the "poly" kernel.')
    class_weight: dict[Any, float] | str | None = parameter(
        default=None, allowed=CLASS_WEIGHT, help='Multiplies C for each class. "balanced" evens out the two classes.'
    )
    tol: float = parameter(default=1e-3, allowed=POSITIVE, help="The optimality gap at which the SVM solver stops.")
    expansion_: KernelExpansion = field(init=False)

    capabilities = Capabilities(
        weights=True,
        batched=("C", "kernel", "gamma", "degree", "coef0", "class_weight"),
        same_labels=True,
        concurrent=True,
    )

    def _cut_folds(self, sizes: np.ndarray) -> tuple[int, int]:
        """The folds are cheap for as long as they share a stored kernel matrix with the model."""
        shares_matrix = sizes.sum() <= MOST_FOR_ALL_FOLDS and not getattr(self, "landmarks", None)
        return 3, 3 if shares_matrix else 1

    def _score_instances(self, bags: Bags) -> Tensor:
        return self.expansion_(bags.x)

    def _kernels(self, bags: Bags, tasks: Sequence[Task]) -> list[Kernel]:
        """Each task's kernel."""
        variance = float(bags.x.var(correction=0))
        named_gammas = {"auto": 1 / bags.n_features, "scale": 1 / (bags.n_features * variance) if variance > 0 else 1.0}
        return [task.learner._kernel(named_gammas) for task in tasks]

    def _kernel(self, named_gammas: dict[str, float]) -> Kernel:
        """A kernel has none of the parameters that it ignores, so that equal kernels share a matrix."""
        if self.kernel == "linear":
            return Kernel("linear")
        gamma = named_gammas[self.gamma] if isinstance(self.gamma, str) else float(self.gamma)
        if self.kernel == "rbf":
            return Kernel("rbf", gamma)
        return Kernel("poly", gamma, int(self.degree), float(self.coef0))

    def _grams(self, bags: Bags, tasks: Sequence[Task], x: Tensor | None = None) -> list[Gram]:
        """Each task's Gram matrix, over the instances unless `x` has other points."""
        points = Points(bags.x if x is None else x)
        return [Gram(points, kernel) for kernel in self._kernels(bags, tasks)]

    def _class_costs(self, y: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """C for the negative and the positive class, given examples with labels `y` that count `counts` times each."""
        return self.C * self._class_weights(self.class_weight, y, counts)

    def _costs(self, y: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The solver's C for each of the examples with labels `y` that count `counts` times each."""
        return self._class_costs(y, counts)[y] * counts

    def _keep_expansion(self, expansion: KernelExpansion, scores: np.ndarray) -> None:
        """Take a decision function as the model. `scores` are those of the pool, or their `extremes`."""
        self.expansion_ = expansion
        self._check_collapse(scores)

    def _check_scores(self, bags: Bags, train: np.ndarray) -> None:
        """`_check_collapse` has judged the solver's own scores."""

    def _check_collapse(self, scores: np.ndarray) -> None:
        """Warn if the solution is w = 0, as far as the solver can tell."""
        warn_if_collapsed(self, scores, 2 * LEAST_RANGE * self.tol)


def extremes(scores: np.ndarray) -> np.ndarray:
    """The lowest and the highest score: all that a fit that waits to become a model must keep of them."""
    return np.array([scores.min(), scores.max()])
