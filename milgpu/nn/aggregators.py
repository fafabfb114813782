"""Differentiable maps from instance logits s to bag logits. Each leaves a bag of one as it is."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from milgpu.core.bags import Bags, BagsLike, as_bags
from milgpu.core.segments import bag_exp, bag_logsumexp, bag_max, bag_mean, bag_rank, bag_sum
from milgpu.runtime.errors import InputError


class Aggregator(nn.Module):
    """`aggregator(scores, bags)` takes `(instances, ...)` logits to `(bags, ...)`. A subclass defines `aggregate`."""

    def forward(self, scores: Tensor, bags: BagsLike) -> Tensor:
        bags = as_bags(bags)
        if scores.ndim == 0 or len(scores) != len(bags.x):
            raise InputError(f"expected a score for each of {len(bags.x)} instances, got shape {tuple(scores.shape)}")
        # Scores are few beside features, so float64 costs little, and a sum over 100,000 of them keeps its digits.
        return self.aggregate(scores.double(), bags).to(scores.dtype)

    def aggregate(self, s: Tensor, bags: Bags) -> Tensor:
        raise NotImplementedError


class MaxAggregator(Aggregator):
    """`max(s)`: the standard assumption of MIL."""

    def aggregate(self, s: Tensor, bags: Bags) -> Tensor:
        return bag_max(s, bags)


class NoisyOrAggregator(Aggregator):
    """The logit of `1 - prod(1 - sigmoid(s))`, computed in log space (Maron and Lozano-Perez, NIPS 1997)."""

    def aggregate(self, s: Tensor, bags: Bags) -> Tensor:
        log_negative = bag_sum(logsigmoid(-s), bags)
        safe = log_negative.clamp_max(-1e-100)
        logit = torch.log(-torch.expm1(safe)) - safe
        # Where the sum underflows, the logit is logsumexp(s) to every digit.
        return torch.where(log_negative < -1e-100, logit, bag_logsumexp(s, bags))


class MeanAggregator(Aggregator):
    """`mean(s)`; with `probabilities`, the logit of `mean(sigmoid(s))`."""

    def __init__(self, probabilities: bool = False) -> None:
        super().__init__()
        self.probabilities = probabilities

    def aggregate(self, s: Tensor, bags: Bags) -> Tensor:
        return _logit_of_weighted_mean(s, 0.0, bags) if self.probabilities else bag_mean(s, bags)


class LogSumExpAggregator(Aggregator):
    """`log(mean(exp(r s))) / r`: the mean as r falls to 0, and the maximum as it grows."""

    def __init__(self, r: float = 1.0) -> None:
        super().__init__()
        if not r > 0:
            raise InputError(f"r must be positive, got {r!r}")
        self.r = r

    def aggregate(self, s: Tensor, bags: Bags) -> Tensor:
        weights, peak = bag_exp(self.r * s, bags)
        return (bag_mean(weights, bags).log() + peak) / self.r


class SoftmaxAggregator(Aggregator):
    """`sum(s softmax(alpha s))`.

    With `probabilities`, the logit of the same formula in `sigmoid(s)` (Ray and Craven, ICML 2005).
    """

    def __init__(self, alpha: float = 1.0, probabilities: bool = False) -> None:
        super().__init__()
        self.alpha, self.probabilities = alpha, probabilities

    def aggregate(self, s: Tensor, bags: Bags) -> Tensor:
        if self.probabilities:
            return _logit_of_weighted_mean(s, self.alpha * s.sigmoid(), bags)
        weights, _ = bag_exp(self.alpha * s, bags)
        return bag_sum(weights * s, bags) / bag_sum(weights, bags)


class TopKAggregator(Aggregator):
    """The mean of the `k` highest logits, or of all in a smaller bag."""

    def __init__(self, k: int = 3) -> None:
        super().__init__()
        if not (isinstance(k, int | np.integer) and k >= 1):
            raise InputError(f"k must be a whole number from 1, got {k!r}")
        self.k = k

    def aggregate(self, s: Tensor, bags: Bags) -> Tensor:
        chosen = (bag_rank(s, bags) < self.k).to(s.dtype)
        return bag_sum(chosen * s, bags) / bag_sum(chosen, bags)


AGGREGATORS: dict[str, type[Aggregator]] = {
    "max": MaxAggregator,
    "noisy_or": NoisyOrAggregator,
    "mean": MeanAggregator,
    "logsumexp": LogSumExpAggregator,
    "softmax": SoftmaxAggregator,
    "topk": TopKAggregator,
}


def _logit_of_weighted_mean(s: Tensor, log_weights: Tensor | float, bags: Bags) -> Tensor:
    """The logit of a weighted mean of `sigmoid(s)`; the weights' total cancels."""
    return bag_logsumexp(log_weights + logsigmoid(s), bags) - bag_logsumexp(log_weights + logsigmoid(-s), bags)
