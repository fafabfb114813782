"""What the SVMs share whose examples are whole bags, each as a vector or as a row of a kernel matrix."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import CLASS_WEIGHT, NOT_NEGATIVE, POSITIVE, one_of
from milgpu.core.spaces import Range
from milgpu.core.targets import Regression
from milgpu.fitting.constancy import warn_if_collapsed
from milgpu.learners.base import Capabilities, Learner, Task, parameter, with_parameters
from milgpu.learners.svm.regression import in_own_units
from milgpu.solvers.kernels import Gram, Kernel, Points
from milgpu.solvers.svm import SVMSolution, solve_svm
from milgpu.solvers.svm.batch import LEAST_RANGE
from milgpu.solvers.svm.regression import solve_svr

LinearModel = tuple[np.ndarray, float]  # w, of shape (columns,), and b


@with_parameters
class BagSVM(Learner):
    """An SVM on whole bags, or for regression an epsilon-SVR. An instance scores as a bag of one.

    A subclass defines `fit_batch`.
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

    capabilities = Capabilities(weights=True).extended([Regression], ["C", "class_weight", "epsilon"])

    def _problem(self, bags: Bags, task: Task) -> tuple[np.ndarray, np.ndarray]:
        """Each bag's label, as -1 and +1 or in standard units, and its C, which is 0 if it is held out."""
        codes = task.codes(bags)
        counts = task.counts(bags)
        if self.target_.is_categorical:
            return 2.0 * codes - 1, self.C * counts * self._class_weights(self.class_weight, codes, counts)[codes]
        self.target_.refuse_class_weight(self.class_weight)
        return np.where(counts > 0, self.target_.standardised(codes), 0.0), self.C * counts

    def _solve(self, grams: Sequence[Gram], bags: Bags, tasks: Sequence[Task]) -> SVMSolution:
        """Each task's SVM on its Gram matrix of the bags. That of a regression is in the labels' own units."""
        y, costs = np.array([task.learner._problem(bags, task) for task in tasks]).transpose(1, 0, 2)
        if self.target_.is_categorical:
            return solve_svm(grams, y, costs, tol=self.tol)
        epsilon = np.array([task.learner.epsilon for task in tasks], np.float64)
        return in_own_units(solve_svr(grams, y, costs, epsilon, tol=self.tol), tasks)

    def _check_scores(self, bags: Bags, train: np.ndarray) -> None:
        """`_check_collapse` has judged the solver's own scores."""

    def _check_collapse(self, scores: np.ndarray) -> None:
        """Warn if the solution is w = 0, as far as the solver can tell."""
        warn_if_collapsed(self, scores / self.target_.units[1], 2 * LEAST_RANGE * self.tol)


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

    capabilities = BagSVM.capabilities.extended(batched=["gamma", "sharpness"])

    def _kernel(self, points: Points) -> Kernel:
        if not isinstance(self.gamma, str):
            return Kernel("rbf", float(self.gamma))
        return Kernel("rbf", self.sharpness / (points.variance or 1.0))


def linear_models(bags: Bags, tasks: Sequence[Task], embedding: Tensor, copies: np.ndarray) -> Iterator[LinearModel]:
    """Fit linear SVMs to embedded bags, as in MInD and MILES, for tasks with the same training bags and weights.

    The embedding is divided by its root mean squared distance from its centre, so that one C suits any number of
    columns. They are not scaled one by one, which would magnify those that only their own bag resembles.

    Parameters
    ----------
    bags : Bags
    tasks : sequence of Task
    embedding : tensor of shape (bags, columns)
    copies : ndarray of shape (columns,)
        How many times each column counts: the weight of the bag that it comes from.

    Yields
    ------
    w, b
        For the embedding as it was given.
    """
    learner: BagSVM = tasks[0].learner
    counts = tasks[0].counts(bags)
    shares = torch.from_numpy(counts / counts.sum()).to(bags.device)
    factors = torch.from_numpy(np.sqrt(copies)).to(bags.device)
    centre = shares @ embedding
    scaled = (embedding - centre) * factors
    radius = float(shares @ scaled.square().sum(1)) ** 0.5
    radius = radius if radius > 1e-9 else 1.0  # all the bags are alike
    scaled /= radius
    gram = Gram(Points(scaled @ scaled.T), Kernel("precomputed"))
    svms = learner._solve([gram] * len(tasks), bags, tasks)
    for beta, bias in zip(svms.beta, svms.bias, strict=True):
        w = torch.from_numpy(beta).to(bags.device) @ scaled * factors / radius
        yield w.cpu().numpy(), float(bias - float(w @ centre))
