"""Multiple-instance logistic regression: Xu (MSc thesis, Waikato, 2003), and Ray and Craven (ICML 2005)."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import POSITIVE, Rule, one_of
from milgpu.learners.base import Task, with_parameters
from milgpu.learners.logistic import LogisticLearner, Problems
from milgpu.nn import MeanAggregator, NoisyOrAggregator, SoftmaxAggregator
from milgpu.solvers.noisy_or import fit_noisy_or

WEAK_C, MOST_FEATURES = 1e3, 300  # from this C up, and up to this width, the CPU takes Newton's method


@with_parameters
class MILR(LogisticLearner):
    """The likelihood of the bag labels, where a link joins the instance probabilities `q = sigmoid(w.x + b)`.

    The objective is not convex. Weka's MILR, with its ridge of 1e-6, is `MILR(C=5e5)`.

    Parameters
    ----------
    link : "noisy_or" is `1 - prod(1 - q)`, "softmax" is `sum(q softmax(alpha q))`, and "mean" is `mean(q)`.
    alpha : how near the softmax link comes to the maximum.
    """

    link: str = "noisy_or"
    alpha: float = 3.5
    _rules: ClassVar[dict[str, Rule]] = LogisticLearner._rules | {
        "link": one_of("noisy_or", "softmax", "mean"),
        "alpha": POSITIVE,
    }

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
        return -float(np.log(bags.sizes[task.train].mean())) if self.link == "noisy_or" else 0.0

    def _minimize(self, problems: Problems) -> tuple[Tensor, Tensor]:
        bags, weak = problems.bags, min(problems.C) >= WEAK_C
        if not weak or self.link != "noisy_or" or bags.n_features > MOST_FEATURES or bags.device.type != "cpu":
            return super()._minimize(problems)
        data = np.column_stack([bags.x.numpy(), np.ones(len(bags.x))]), bags.sizes, problems.targets == 1
        tasks = zip(problems.weights.numpy(), problems.ridges.numpy(), problems.start.numpy(), strict=True)
        fits = [
            fit_noisy_or(*data, weights, np.append(ridge, 0), start, self.tol, self.max_iter)
            for weights, ridge, start in tasks
        ]
        thetas, gradients = zip(*fits, strict=True)
        return torch.tensor(np.array(thetas)), torch.tensor(gradients)
