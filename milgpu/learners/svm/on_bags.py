"""The bases of the SVMs whose examples are whole bags, and the SVM on a summary of each bag."""

from collections.abc import Iterator, Sequence
from dataclasses import field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import CLASS_WEIGHT, NOT_NEGATIVE, POSITIVE, one_of
from milgpu.core.spaces import Range
from milgpu.core.targets import Regression
from milgpu.learners.base import Capabilities, Learner, Solution, Task, parameter, with_parameters
from milgpu.learners.summaries import SummaryLearner, bag_quantiles
from milgpu.learners.svm.kernel import C_HELP, CLASS_WEIGHT_HELP, EPSILON_HELP, bag_problem, check_collapse, solve_tasks
from milgpu.preprocessing.scaling import Scaler
from milgpu.solvers.kernels import Gram, Kernel, KernelExpansion, Points
from milgpu.solvers.svm import SVMSolution

LinearModel = tuple[np.ndarray, float]  # w, of shape (columns,), and b


@with_parameters
class BagSVM(Learner):
    """An SVM on whole bags, or for regression an epsilon-SVR. An instance scores as a bag of one.

    A subclass defines `fit_batch`.
    """

    C: float = parameter(default=10.0, kw_only=False, allowed=POSITIVE, search=Range(1e-1, 1e3, log=True), help=C_HELP)
    class_weight: dict[Any, float] | str | None = parameter(default=None, allowed=CLASS_WEIGHT, help=CLASS_WEIGHT_HELP)
    epsilon: float = parameter(default=0.1, allowed=NOT_NEGATIVE, help=EPSILON_HELP)
    tol: float = parameter(default=1e-3, allowed=POSITIVE, help="The optimality gap at which the solver stops.")

    capabilities = Capabilities(weights=True, same_labels=False).extended(
        [Regression], ["C", "class_weight", "epsilon"]
    )

    def _solve(self, grams: Sequence[Gram], bags: Bags, tasks: Sequence[Task]) -> SVMSolution:
        """Each task's SVM on its Gram matrix of the bags."""
        return solve_tasks(grams, tasks, (bag_problem(bags, task) for task in tasks))

    def _check_scores(self, bags: Bags, train: np.ndarray) -> None:
        """`check_collapse` has judged the solver's own scores."""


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


@with_parameters
class SummarySVM(GaussianBagSVM, SummaryLearner):
    """An SVM with the RBF kernel on some quantiles of each feature in a bag. `scale` applies to those too.

    Its time depends on the number of bags, and hardly on that of instances. Covariates join the summary.

    Attributes
    ----------
    summary_scaler_ : Scaler
    expansion_ : KernelExpansion
        Of the scaled summaries.

    References
    ----------
    Gärtner, Flach, Kowalczyk and Smola, "Multi-instance kernels", ICML 2002. Their statistic kernel takes the least
    and the greatest value.
    """

    summary_scaler_: Scaler = field(init=False)
    expansion_: KernelExpansion = field(init=False)

    capabilities = GaussianBagSVM.capabilities.extended(covariates=True)

    def _score_summaries(self, summaries: Tensor) -> Tensor:
        return self.expansion_(self.summary_scaler_.on(summaries.device, torch.float64)(summaries))

    def fit_batch(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        summaries = bag_quantiles(bags, self.quantiles)
        scaler = Scaler.fit(summaries, self.scale)
        points = Points(scaler.on(bags.device, torch.float64)(summaries))
        grams = [Gram(points, task.learner._kernel(points)) for task in tasks]
        svms = self._solve(grams, bags, tasks)
        return [
            Solution(svms.scores[p], partial(task.learner._keep, scaler, grams[p], svms, p))
            for p, task in enumerate(tasks)
        ]

    def _keep(self, scaler: Scaler, gram: Gram, svms: SVMSolution, problem: int) -> None:
        self.summary_scaler_ = scaler
        self.expansion_ = gram.expansion(svms.beta[problem], svms.bias[problem])
        check_collapse(self, svms.scores[problem])
