"""Log losses as functions of the instances' logits s, with their derivatives in closed form.

Arrays have a row for each problem. In that layout, products with the design matrix are fast even for a few problems.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vecdot
from torch.nn.functional import logsigmoid

from milgpu.core.bags import Bags

LINEAR_BELOW = -40.0  # below this logit, `sigmoid(s)` and `softplus(s)` are `exp(s)` to every digit
LARGEST_EXPONENT = 700.0  # `exp` of this, and of its negative, is a normal float64
SAFE_EXPONENT = 300.0  # and so is the product of two such


@dataclass(frozen=True)
class Expansion:
    """A loss and its derivatives in the logits.

    Attributes
    ----------
    value : tensor of shape (problems,)
    slope : tensor of shape (problems, instances)
    curvature : callable
        Gives `diagonal` and `factor`, each of shape (problems, instances); the latter is None where it would be zero.
        The Hessian is `diag(diagonal)` plus `factor factor'` within each bag. The softmax link has a negative
        semi-definite term besides, which is left out.
    """

    value: Tensor
    slope: Tensor
    curvature: Callable[[], tuple[Tensor, Tensor | None]]


class Loss:
    """A weighted sum of the negative log-likelihoods of examples, which are bags unless a subclass says otherwise.

    Parameters
    ----------
    bags : Bags
        Only their sizes and their device matter.
    positive : bool ndarray of shape (bags,)

    Attributes
    ----------
    examples : ndarray of shape (bags,)
        How many examples each bag is.
    """

    def __init__(self, bags: Bags, positive: np.ndarray) -> None:
        self.examples = np.ones(len(bags))
        self.offsets = bags.offsets
        self.index = bags.index
        self.positive = torch.tensor(positive).to(bags.device)
        self.sign = (2 * self.positive.double() - 1).index_select(0, bags.index)  # each instance's label, as -1 or 1

    def expand(self, s: Tensor, weights: Tensor) -> Expansion:
        """The loss and its derivatives.

        Parameters
        ----------
        s : tensor of shape (problems, instances)
            The logits. They are overwritten.
        weights : tensor of shape (problems, bags)
            The weight of each example of a bag.

        Returns
        -------
        Expansion
        """
        raise NotImplementedError

    def per_bag(self, values: Tensor, reduction: str = "sum") -> Tensor:
        """Each bag's "sum" or "max": from (problems, instances) to (problems, bags)."""
        offsets = self.offsets.expand(len(values), -1).contiguous()
        return torch.segment_reduce(values, reduction, offsets=offsets, axis=1, unsafe=True)

    def per_instance(self, values: Tensor) -> Tensor:
        """Each bag's value for all its instances: from (problems, bags) to (problems, instances)."""
        return values.gather(1, self.index.expand(len(values), -1))

    def _lift(self, margins: Tensor, liftable: Tensor | bool = True) -> Tensor | float:
        """Raise, in place, the margins of each bag whose likelihood could underflow, and return by how much.

        Such a bag's loss is `-logsumexp(margins)` plus a constant. So the lift comes off the loss exactly, and leaves
        the derivatives as they are.
        """
        if margins.device.type == "cpu" and margins.amin() > -SAFE_EXPONENT:  # a GPU would have to be waited for
            return 0.0
        lift = (LINEAR_BELOW - self.per_bag(margins, "max")).clamp_min_(0) * liftable
        margins.add_(self.per_instance(lift)).clamp_min_(-LARGEST_EXPONENT)
        return lift


class InstanceLoss(Loss):
    """Every instance is an example, with its bag's label: plain logistic regression."""

    def __init__(self, bags: Bags, positive: np.ndarray) -> None:
        super().__init__(bags, positive)
        self.examples = bags.sizes.astype(np.float64)

    def expand(self, s: Tensor, weights: Tensor) -> Expansion:
        margins = s.mul_(self.sign)
        value = -vecdot(weights, self.per_bag(logsigmoid(margins)))
        miss = margins.neg_().sigmoid_()
        slope = self.per_instance(-weights).mul_(miss).mul_(self.sign)
        return Expansion(value, slope, lambda: (slope.abs() * (1 - miss), None))


class NoisyOrLoss(Loss):
    """A bag is positive with probability `p = 1 - prod(1 - q) = 1 - exp(-L)`, where `L = sum(softplus(s))`."""

    def expand(self, s: Tensor, weights: Tensor) -> Expansion:
        lift = self._lift(s, self.positive)
        odds = s.clamp_max(LARGEST_EXPONENT).exp_()
        L = self.per_bag(torch.maximum(odds.log1p(), s, out=s))
        q = odds.div_(odds + 1)
        p = -torch.expm1(-L)
        loss = torch.where(self.positive, lift - p.log(), L)
        slope_in_L = torch.where(self.positive, -1 / torch.expm1(L), 1.0)
        slope = self.per_instance(weights * slope_in_L).mul_(q)

        def curvature() -> tuple[Tensor, Tensor]:
            root = torch.where(self.positive, torch.exp(-L / 2) / p, 0.0)  # of the second derivative in L
            return slope * (1 - q), self.per_instance(weights.sqrt() * root) * q

        return Expansion(vecdot(weights, loss), slope, curvature)


class MeanLoss(Loss):
    """A bag is positive with probability `mean(q)`."""

    def expand(self, s: Tensor, weights: Tensor) -> Expansion:
        margins = s.mul_(self.sign)
        lift = self._lift(margins)
        hit = margins.sigmoid_()  # each instance's probability of its bag's label
        rate = torch.addcmul(hit, hit, hit, value=-1).mul_(self.sign)  # its derivative in s
        hits = self.per_bag(hit)
        loss = lift - (hits / self.offsets.diff()).log()
        slope = self.per_instance(-weights / hits).mul_(rate)

        def curvature() -> tuple[Tensor, Tensor]:
            return slope * self.sign * (1 - 2 * hit), self.per_instance(weights.sqrt() / hits) * rate

        return Expansion(vecdot(weights, loss), slope, curvature)


class SoftmaxLoss(Loss):
    """A bag is positive with probability `sum(q softmax(alpha q))`."""

    def __init__(self, bags: Bags, positive: np.ndarray, alpha: float) -> None:
        super().__init__(bags, positive)
        self.alpha = alpha
        self.alpha_on_device = self.sign.new_full((1,), alpha)  # Triton would round a number to float32
        self.gain = alpha * self.sign  # `alpha q` is `gain hit`, plus a constant in each bag

    def expand(self, s: Tensor, weights: Tensor) -> Expansion:
        margins = s.mul_(self.sign)
        lift = self._lift(margins)
        hit = margins.sigmoid_()
        exponent = self.gain * hit
        if self.alpha < SAFE_EXPONENT:
            votes = exponent.exp()
        else:
            votes = (exponent - self.per_instance(self.per_bag(exponent, "max"))).exp_()
        all_votes = self.per_bag(votes)
        hit_votes = self.per_bag(votes * hit)
        loss = lift - (hit_votes / all_votes).log()

        # In `hit`, an instance's vote has the derivative `votes gain`, and its part of `hit_votes` `votes growth`.
        growth = exponent.add_(1)
        rate = torch.addcmul(hit, hit, hit, value=-1)  # the derivative of `hit` in the margin
        vote_rate = votes.mul_(rate).mul_(self.sign)
        pull = self.per_instance(-weights / hit_votes)
        slope = self.per_instance(weights / all_votes).mul_(self.gain).addcmul_(pull, growth).mul_(vote_rate)

        def curvature() -> tuple[Tensor, Tensor]:
            bend = self.gain * rate
            diagonal = self.sign * (slope * (1 - 2 * hit + bend) + vote_rate * pull * bend)
            return diagonal, self.per_instance(weights.sqrt() / hit_votes) * vote_rate * growth

        return Expansion(vecdot(weights, loss), slope, curvature)


# The losses that the Triton kernels know, by the names that they have there.
LINKS = {InstanceLoss: "none", NoisyOrLoss: "noisy_or", MeanLoss: "mean", SoftmaxLoss: "softmax"}
