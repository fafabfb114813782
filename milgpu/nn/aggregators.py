"""Differentiable maps from instance logits s to bag logits. Each leaves the logit of a bag of one as it is."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from milgpu.core.bags import Bags, BagsLike, as_batch
from milgpu.core.registry import storable
from milgpu.core.segments import bag_exp, bag_logsumexp, bag_max, bag_mean, bag_rank, bag_sum
from milgpu.runtime.errors import InputError


class Aggregator(nn.Module):
    """The base class of the aggregators: `aggregator(scores, bags)` turns instance logits into bag logits.

    To write one, subclass it and define `aggregate`:

    - Build it from the reductions in `milgpu.core.segments`, such as `bag_sum`, `bag_max` and `bag_softmax`. They treat
      all the bags at once, and each column of the logits by itself.
    - Leave the logit of a bag of one as it is, since an instance's score is the one it would get as such a bag.
    - Keep each argument of the constructor as an attribute of the same name.

    Examples
    --------
    >>> class HalfwayAggregator(Aggregator):
    ...     def aggregate(self, s, bags):
    ...         return (bag_max(s, bags) + bag_mean(s, bags)) / 2
    >>> bags = Bags(torch.zeros(3, 1), sizes=[2, 1])
    >>> HalfwayAggregator()(torch.tensor([0.0, 4.0, 1.0]), bags)
    tensor([3., 1.])
    """

    def forward(self, scores: Tensor, bags: BagsLike) -> Tensor:
        """Check the instances' logits, and aggregate them in float64.

        Parameters
        ----------
        scores : tensor of shape (instances, ...)
        bags : Bags, or a list of tensors of shape (size, features)

        Returns
        -------
        tensor of shape (bags, ...)
            In the dtype of `scores`.
        """
        bags = as_batch(bags)
        if scores.ndim == 0 or len(scores) != len(bags.matrix):
            raise InputError(
                f"expected a score for each of {bags.n_instances} instances, got shape {tuple(scores.shape)}"
            )
        # Scores are few beside features, so float64 costs little, and a sum over 100,000 of them keeps its digits.
        return self.aggregate(scores.double(), bags).to(scores.dtype)

    def aggregate(self, s: Tensor, bags: Bags) -> Tensor:
        """The aggregator's formula.

        Parameters
        ----------
        s : float64 tensor of shape (instances, ...)
            The instances' logits.
        bags : Bags

        Returns
        -------
        tensor of shape (bags, ...)
            The bags' logits.
        """
        raise NotImplementedError


class MaxAggregator(Aggregator):
    """`max(s)`: the standard assumption of MIL."""

    def aggregate(self, s: Tensor, bags: Bags) -> Tensor:
        return bag_max(s, bags)


class NoisyOrAggregator(Aggregator):
    """The logit of `1 - prod(1 - sigmoid(s))`, computed in log space (Maron and Lozano-Perez, NIPS 1997)."""

    def aggregate(self, s: Tensor, bags: Bags) -> Tensor:
        log_negative = bag_sum(logsigmoid(-s), bags)  # the log probability that no instance is positive
        clamped = log_negative.clamp_max(-1e-100)
        logit = torch.log(-torch.expm1(clamped)) - clamped
        # Where the sum underflows, the logit is logsumexp(s) to every digit.
        return torch.where(log_negative < -1e-100, logit, bag_logsumexp(s, bags))


class MeanAggregator(Aggregator):
    """`mean(s)`.

    Parameters
    ----------
    probabilities : bool
        Average the probabilities instead: the result is the logit of `mean(sigmoid(s))`.
    """

    def __init__(self, probabilities: bool = False) -> None:
        super().__init__()
        self.probabilities = probabilities

    def aggregate(self, s: Tensor, bags: Bags) -> Tensor:
        if self.probabilities:
            return _logit_of_weighted_mean(s, 0.0, bags)
        return bag_mean(s, bags)


class LogSumExpAggregator(Aggregator):
    """`log(mean(exp(r s))) / r`.

    Parameters
    ----------
    r : float
        Positive. The result tends to the mean as it falls to 0, and to the maximum as it grows.
    """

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

    Parameters
    ----------
    alpha : float
        The result is the mean at 0, and tends to the maximum as it grows.
    probabilities : bool
        Apply the formula to `sigmoid(s)`, and give the logit of the result (Ray and Craven, ICML 2005).
    """

    def __init__(self, alpha: float = 1.0, probabilities: bool = False) -> None:
        super().__init__()
        self.alpha = alpha
        self.probabilities = probabilities

    def aggregate(self, s: Tensor, bags: Bags) -> Tensor:
        if self.probabilities:
            return _logit_of_weighted_mean(s, self.alpha * s.sigmoid(), bags)
        weights, _ = bag_exp(self.alpha * s, bags)
        return bag_sum(weights * s, bags) / bag_sum(weights, bags)


class TopKAggregator(Aggregator):
    """The mean of the `k` highest logits.

    Parameters
    ----------
    k : int
        At least 1. A smaller bag gives the mean of all its logits.
    """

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
for _name, _aggregator in AGGREGATORS.items():
    storable(_name)(_aggregator)


def _logit_of_weighted_mean(s: Tensor, log_weights: Tensor | float, bags: Bags) -> Tensor:
    """The logit of a weighted mean of `sigmoid(s)`. The weights need not sum to 1, since their total cancels."""
    log_positive = bag_logsumexp(log_weights + logsigmoid(s), bags)
    log_negative = bag_logsumexp(log_weights + logsigmoid(-s), bags)
    return log_positive - log_negative
