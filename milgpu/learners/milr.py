"""Multiple-instance logistic regression: Xu (MSc thesis, Waikato, 2003), and Ray and Craven (ICML 2005)."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from milgpu.bags import Bags
from milgpu.learners.base import Task
from milgpu.learners.logistic import LogisticLearner
from milgpu.learners.rules import POSITIVE, Rule, one_of
from milgpu.nn import MeanAggregator, NoisyOrAggregator, SoftmaxAggregator
from milgpu.solvers.noisy_or import fit_noisy_or

WEAK_C, MOST_FEATURES = 1e3, 300  # from this C up, and up to this width, the CPU takes Newton's method


class MILR(LogisticLearner):
    """The likelihood of the bag labels, where a link joins the instance probabilities `q = sigmoid(w.x + b)`.

    The objective is not convex. Weka's MILR, with its ridge of 1e-6, is `MILR(C=5e5)`.

    Parameters
    ----------
    link : "noisy_or" is `1 - prod(1 - q)`, "softmax" is `sum(q softmax(alpha q))`, and "mean" is `mean(q)`.
    alpha : how near the softmax link comes to the maximum.
    """

    link: str
    alpha: float
    _rules: ClassVar[dict[str, Rule]] = LogisticLearner._rules | {
        "link": one_of("noisy_or", "softmax", "mean"),
        "alpha": POSITIVE,
    }

    def __init__(
        self,
        C: float = 1.0,
        *,
        link: str = "noisy_or",
        alpha: float = 3.5,
        class_weight: dict[Any, float] | str | None = None,
        tol: float = 1e-6,
        max_iter: int = 2000,
        scale: str | None = "standard",
        positive: Any = None,
        device: str | torch.device = "auto",
    ) -> None:
        self._store(locals())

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

    def _second_order(
        self, bags: Bags, y: np.ndarray, tasks: Sequence[Task], weights: Tensor, ridges: Tensor, start: np.ndarray
    ) -> tuple[Tensor, Tensor] | None:
        weak = min(task.learner.C for task in tasks) >= WEAK_C
        if not weak or self.link != "noisy_or" or bags.n_features > MOST_FEATURES or bags.device.type != "cpu":
            return None
        z, fits = np.column_stack([bags.x.numpy(), np.ones(len(bags.x))]), []
        for own, ridge, first in zip(weights.numpy(), ridges.numpy(), start, strict=True):
            fits.append(fit_noisy_or(z, bags.sizes, y == 1, own, np.append(ridge, 0), first, self.tol, self.max_iter))
        thetas, gradients = zip(*fits, strict=True)
        return torch.tensor(np.array(thetas)), torch.tensor(gradients)
