"""Multiple-instance logistic regression."""

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import POSITIVE, one_of
from milgpu.learners.base import Task, parameter, with_parameters
from milgpu.learners.linear.logistic import WEAK_C, LogisticLearner, Problems
from milgpu.nn import MeanAggregator, NoisyOrAggregator, SoftmaxAggregator
from milgpu.solvers.noisy_or import fit_noisy_or

MOST_FEATURES = 300  # for Newton's method


@with_parameters
class MILR(LogisticLearner):
    """Maximises the likelihood of the bag labels, where a link joins the instance probabilities `q = sigmoid(w.x + b)`.

    The objective is not convex. Weka's MILR, with its ridge of 1e-6, is `MILR(C=5e5)`.

    References
    ----------
    Xu, "Statistical learning in multiple instance problems", MSc thesis, University of Waikato, 2003.
    Ray and Craven, "Supervised versus multiple instance learning: an empirical comparison", ICML 2005.
    """

    link: str = parameter(
        default="noisy_or",
        allowed=one_of("noisy_or", "softmax", "mean"),
        help='A bag\'s probability: "noisy_or" is `1 - prod(1 - q)`, "softmax" is `sum(q softmax(alpha q))`, and '
        '"mean" is `mean(q)`.',
    )
    alpha: float = parameter(default=3.5, allowed=POSITIVE, help="How near the softmax link comes to the maximum.")

    def _per_example(self, values: np.ndarray, bags: Bags) -> np.ndarray:
        return values

    def _bag_logits(self, logits: Tensor, bags: Bags) -> Tensor:
        if self.link == "noisy_or":
            return NoisyOrAggregator()(logits, bags)
        if self.link == "softmax":
            return SoftmaxAggregator(self.alpha, probabilities=True)(logits, bags)
        return MeanAggregator(probabilities=True)(logits, bags)

    def _example_logits(self, logits: Tensor, bags: Bags) -> Tensor:
        return self._bag_logits(logits, bags)

    def _first_bias(self, bags: Bags, task: Task) -> float:
        """From any higher start, noisy-OR is certain that every large bag is positive."""
        if self.link != "noisy_or":
            return 0.0
        return -float(np.log(np.average(bags.sizes[task.train], weights=task.weights)))

    def _minimize(self, problems: Problems) -> tuple[Tensor, Tensor]:
        bags = problems.bags
        # A task with such a C comes alone, so no other task has a say in its solver.
        ill_conditioned = self.link == "noisy_or" and self.C >= WEAK_C
        if not ill_conditioned or bags.n_features > MOST_FEATURES or bags.device.type != "cpu":
            return super()._minimize(problems)
        z = np.column_stack([bags.x.numpy(), np.ones(len(bags.x))])
        positive = problems.targets == 1
        thetas = []
        gradients = []
        for weights, ridge, start in zip(problems.weights, problems.ridges, problems.start, strict=True):
            penalty = np.append(ridge.numpy(), 0)  # the bias is free
            theta, gradient = fit_noisy_or(
                z, bags.sizes, positive, weights.numpy(), penalty, start.numpy(), self.tol, self.max_iter
            )
            thetas.append(theta)
            gradients.append(gradient)
        return torch.tensor(np.array(thetas)), torch.tensor(gradients)
