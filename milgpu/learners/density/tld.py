"""Xu's two-level distributions.

In each class, and for each feature by itself, a bag draws a Gaussian and its instances come from that. A bag's score
is the log odds of its class, given its number of instances n, its mean and its centred sum of squares.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import POSITIVE
from milgpu.core.spaces import Range
from milgpu.learners.base import Capabilities, Learner, parameter, with_parameters
from milgpu.learners.summaries import bag_moments, feature_variance
from milgpu.solvers.lbfgs import minimize

PULL = 1e-4  # a penalty toward the starting values; else b drifts without end where all bags have one variance
MAX_ITER = 60
TOL = 1e-3


class _Class(NamedTuple):
    """The training bags of one class."""

    n: Tensor  # (bags, 1)
    mean: Tensor  # (bags, features)
    squares: Tensor  # (bags, features)
    weights: Tensor  # (bags, 1)

    def sum(self, values: Tensor) -> Tensor:
        return (self.weights * values).sum(0)

    def average(self, values: Tensor) -> Tensor:
        return self.sum(values) / self.weights.sum()


@with_parameters
class TwoLevelLearner(Learner):
    """The base of `TLD` and `TLDSimple`. A subclass defines `_estimate` and `_log_likelihood`.

    Attributes
    ----------
    parameters_ : ndarray of shape (2, parameters, features)
        For the negative and the positive class, on features standardised by `standard_`.
    standard_ : ndarray of shape (2, features)
        The features' means and standard deviations.
    prior_ : float
        The log odds of the positive class.
    """

    smoothing: float = parameter(
        default=0.05,
        allowed=POSITIVE,
        search=Range(1e-3, 1.0, log=True),
        help="Instances count as measured with noise of this share of their feature's variance. Without it, the "
        "likelihood of a feature that is constant in many bags has no maximum.",
    )

    capabilities = Capabilities(weights=True)

    def _estimate(self, classes: list[_Class]) -> Tensor:
        """`parameters_`, from the negative and the positive class."""
        raise NotImplementedError

    def _log_likelihood(self, n: Tensor, mean: Tensor, squares: Tensor, *parameters: Tensor) -> Tensor:
        """Of shape (bags, features), under one class's parameters."""
        raise NotImplementedError

    def _fit(self, bags: Bags, y: np.ndarray, sample_weight: np.ndarray | None = None) -> None:
        weights = np.ones(len(bags)) if sample_weight is None else sample_weight
        self.standard_ = torch.stack([bags.x.mean(0), feature_variance(bags).sqrt()]).cpu().numpy()
        self.prior_ = math.log(weights[y == 1].sum() / weights[y == 0].sum())
        columns = (*self._moments(bags), torch.tensor(weights)[:, None].to(bags.device))
        positive = torch.tensor(y == 1).to(bags.device)
        classes = [_Class(*(column[members] for column in columns)) for members in (~positive, positive)]
        self.parameters_ = self._estimate(classes).cpu().numpy()

    def _moments(self, bags: Bags) -> tuple[Tensor, Tensor, Tensor]:
        shift, scale = torch.tensor(self.standard_).to(bags.device)
        n, mean, squares = bag_moments(bags.with_features((bags.x - shift) / scale))
        return n, mean, squares + n * self.smoothing

    def _score_bags(self, bags: Bags) -> Tensor:
        moments = self._moments(bags)
        negative, positive = torch.tensor(self.parameters_).to(bags.device)
        log_ratios = self._log_likelihood(*moments, *positive) - self._log_likelihood(*moments, *negative)
        return log_ratios.sum(1) + self.prior_


@with_parameters
class TLD(TwoLevelLearner):
    """Two-level distributions: each bag draws a Gaussian for each feature, from a distribution of its class.

    A bag's variance is `s2 ~ InverseGamma(b / 2, a / 2)`, and its mean `N(m, w s2)`. The parameters are a, b, w, m.
    The marginal likelihood is maximised for all features of both classes as one batch.

    References
    ----------
    Xu, "Statistical learning in multiple instance problems", MSc thesis, University of Waikato, 2003.
    """

    def _log_likelihood(self, n: Tensor, mean: Tensor, squares: Tensor, *parameters: Tensor) -> Tensor:
        a, b, w, m = parameters
        sizes, size_of_bag = n[:, 0].unique(return_inverse=True)  # lgamma is slow, and many bags share a size
        sizes = sizes[:, None]
        log_gamma_ratio = ((b + sizes) / 2).lgamma() - (b / 2).lgamma()
        by_size = log_gamma_ratio - (sizes * (math.pi * a).log() + (sizes * w).log1p()) / 2
        misfit = squares + n / (1 + n * w) * (mean - m).square()
        return by_size.index_select(0, size_of_bag) - (b + n) / 2 * (misfit / a).log1p()

    def _estimate(self, classes: list[_Class]) -> Tensor:
        # One problem for each feature of the negative class, then one for each of the positive class.
        start = torch.cat([_first_guess(own) for own in classes])
        width = len(start) // 2

        def objective(theta: Tensor, active: Tensor) -> Tensor:
            n_negative = int((active < width).sum())
            losses = []
            for own, problems in zip(classes, (slice(n_negative), slice(n_negative, None)), strict=True):
                features = active[problems] % width
                mean = own.mean.index_select(1, features)
                squares = own.squares.index_select(1, features)
                log_likelihood = self._log_likelihood(own.n, mean, squares, *_natural(theta[problems]))
                losses.append(-own.sum(log_likelihood) / own.sum(own.n))
            return torch.cat(losses) + PULL * (theta - start[active]).square().sum(1)

        theta = minimize(objective, start, tol=TOL, max_iter=MAX_ITER, history=6).x
        return torch.stack([torch.stack(_natural(own)) for own in theta.chunk(2)])


def _first_guess(own: _Class) -> Tensor:
    """Theta of shape (features, 4), by the method of moments."""
    s2 = own.sum(own.squares) / own.sum((own.n - 1).clamp_min(1))
    m = own.average(own.mean)
    variance_of_means = own.average((own.mean - m).square())
    w = (variance_of_means / s2 - own.average(1 / own.n)).clamp_min(0.05)
    return torch.stack([s2.log(), torch.ones_like(w), w.log(), m], 1)


def _natural(theta: Tensor) -> tuple[Tensor, ...]:
    """a, b, w and m, from the unbounded `log(a / b)`, `log(b - 2)`, `log w` and m."""
    b = 2 + theta[:, 1].exp()
    return b * theta[:, 0].exp(), b, theta[:, 2].exp(), theta[:, 3]


@with_parameters
class TLDSimple(TwoLevelLearner):
    """Two-level distributions in which all bags of a class have one variance, s2.

    The mean of a bag of n instances is then `N(m, w + s2 / n)`. The parameters are s2, w, m.

    References
    ----------
    Xu, "Statistical learning in multiple instance problems", MSc thesis, University of Waikato, 2003.
    """

    def _log_likelihood(self, n: Tensor, mean: Tensor, squares: Tensor, *parameters: Tensor) -> Tensor:
        s2, w, m = parameters
        variance = w + s2 / n
        return -((2 * math.pi * variance).log() + (mean - m).square() / variance) / 2

    def _estimate(self, classes: list[_Class]) -> Tensor:
        return torch.stack([self._one_class(own) for own in classes])

    def _one_class(self, own: _Class) -> Tensor:
        """By Fisher scoring, which takes one step if the bags are of one size."""
        n = own.n
        degrees_of_freedom = own.sum(n - 1).clamp_min(1e-300)  # if all bags have one instance, s2 is the smoothing
        s2 = own.sum(own.squares - n * self.smoothing) / degrees_of_freedom + self.smoothing
        w = torch.zeros_like(s2)
        for _ in range(MAX_ITER):
            precision = 1 / (w + s2 / n)
            m = own.sum(precision * own.mean) / own.sum(precision)
            excess = (own.mean - m).square() - s2 / n
            new_w = (own.sum(precision.square() * excess) / own.sum(precision.square())).clamp_min(0)
            change = float((new_w - w).abs().max())
            w = new_w
            if change < 1e-9:
                break
        return torch.stack([s2, w, m])
