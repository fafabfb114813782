"""Multiple-instance logistic regression."""

import numpy as np
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import POSITIVE, one_of
from milgpu.learners.base import Task, parameter, with_parameters
from milgpu.learners.linear.logistic import LogisticLearner
from milgpu.nn import LogSumExpAggregator, MeanAggregator, NoisyOrAggregator, SoftmaxAggregator
from milgpu.solvers.logistic.losses import Loss, MeanLoss, NoisyOrLoss, SoftmaxLoss


@with_parameters
class MILR(LogisticLearner):
    """Maximises the likelihood of the bag labels, where a link joins the instance probabilities `q = sigmoid(w.x + b)`.

    The objective is not convex. Weka's MILR, with its ridge of 1e-6, is `MILR(C=5e5)`.

    For regression and survival the link joins the instances' values s, in standard units: "noisy_or" is then the smooth
    maximum `log(mean(exp(s)))`, "softmax" is `sum(s softmax(alpha s))`, and "mean" is `mean(s)`.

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

    def _loss(self, bags: Bags, positive: np.ndarray) -> Loss:
        if self.link == "noisy_or":
            return NoisyOrLoss(bags, positive)
        if self.link == "softmax":
            return SoftmaxLoss(bags, positive, self.alpha)
        return MeanLoss(bags, positive)

    def _bag_logits(self, logits: Tensor, bags: Bags) -> Tensor:
        if self.link == "noisy_or":
            return NoisyOrAggregator()(logits, bags)
        if self.link == "softmax":
            return SoftmaxAggregator(self.alpha, probabilities=True)(logits, bags)
        return MeanAggregator(probabilities=True)(logits, bags)

    def _bag_values(self, values: Tensor, bags: Bags) -> Tensor:
        if self.link == "noisy_or":
            return LogSumExpAggregator()(values, bags)
        return (SoftmaxAggregator(self.alpha) if self.link == "softmax" else MeanAggregator())(values, bags)

    def _first_bias(self, bags: Bags, task: Task) -> float:
        """From any higher start, noisy-OR is certain that every large bag is positive."""
        if self.link != "noisy_or":
            return 0.0
        return -float(np.log(np.average(bags.sizes[task.train], weights=task.weights)))
