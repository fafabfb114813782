"""Two-level distributions (Xu, "Statistical learning in multiple instance problems", MSc thesis, Waikato, 2003).

In each class, and for each feature by itself, a bag draws a Gaussian and its instances come from that. A bag's score
is the log odds of its class, given its mean and its sum of squares.
"""

import math
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import POSITIVE, Rule
from milgpu.learners.base import Learner, with_parameters
from milgpu.learners.moments import bag_moments, feature_variance
from milgpu.solvers.lbfgs import minimize

PULL = 1e-4  # toward the starting values; else b drifts without end where all bags have one variance
MAX_ITER, TOL = 60, 1e-3


@with_parameters
class TwoLevelLearner(Learner):
    """
    Parameters
    ----------
    smoothing : instances count as measured with noise of this share of their feature's variance. Without it, the
        likelihood of a feature that is constant in many bags has no maximum.

    Attributes
    ----------
    parameters_ : `(2, parameters, features)`, for the negative and the positive class, on `standard_` features.
    """

    smoothing: float = 0.05
    _rules: ClassVar[dict[str, Rule]] = Learner._rules | {"smoothing": POSITIVE}
    _batched = frozenset({"smoothing"})

    def _estimate(self, n: Tensor, mean: Tensor, squares: Tensor, positive: Tensor) -> Tensor:
        raise NotImplementedError

    def _log_likelihood(self, n: Tensor, mean: Tensor, squares: Tensor, *parameters: Tensor) -> Tensor:
        raise NotImplementedError

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        self.standard_ = torch.stack([bags.x.mean(0), feature_variance(bags).sqrt()]).cpu().numpy()
        self.prior_ = math.log(y.sum() / (len(y) - y.sum()))
        self.parameters_ = self._estimate(*self._moments(bags), torch.tensor(y == 1).to(bags.device)).cpu().numpy()

    def _moments(self, bags: Bags) -> tuple[Tensor, Tensor, Tensor]:
        shift, scale = torch.tensor(self.standard_).to(bags.device)
        n, mean, squares = bag_moments(bags.with_features((bags.x - shift) / scale))
        return n, mean, squares + n * self.smoothing

    def _score_bags(self, bags: Bags) -> Tensor:
        moments, classes = self._moments(bags), torch.tensor(self.parameters_).to(bags.device)
        negative, positive = (self._log_likelihood(*moments, *parameters) for parameters in classes)
        return (positive - negative).sum(1) + self.prior_


class TLD(TwoLevelLearner):
    """A bag's variance is `s2 ~ InverseGamma(b / 2, a / 2)`, and its mean `N(m, w s2)`. The parameters are a, b, w, m.

    The marginal likelihood is maximised for all features of both classes as one batch.
    """

    def _log_likelihood(self, n: Tensor, mean: Tensor, squares: Tensor, *parameters: Tensor) -> Tensor:
        a, b, w, m = parameters
        sizes, which = n[:, 0].unique(return_inverse=True)
        sizes = sizes[:, None]
        by_size = (
            ((b + sizes) / 2).lgamma() - (b / 2).lgamma() - (sizes * (math.pi * a).log() + (sizes * w).log1p()) / 2
        )
        misfit = squares + n / (1 + n * w) * (mean - m).square()
        return by_size.index_select(0, which) - (b + n) / 2 * (misfit / a).log1p()

    def _estimate(self, n: Tensor, mean: Tensor, squares: Tensor, positive: Tensor) -> Tensor:
        classes = [(n[own], mean[own], squares[own]) for own in (~positive, positive)]
        start, width = torch.cat([self._guess(*moments) for moments in classes]), mean.shape[1]

        def objective(theta: Tensor, live: Tensor) -> Tensor:
            losses, negatives = [], int((live < width).sum())
            for (n, mean, squares), rows in zip(classes, (slice(negatives), slice(negatives, None)), strict=True):
                own = (part.index_select(1, live[rows] % width) for part in (mean, squares))
                losses.append(-self._log_likelihood(n, *own, *_natural(theta[rows])).sum(0) / n.sum())
            return torch.cat(losses) + PULL * (theta - start[live]).square().sum(1)

        theta = minimize(objective, start, tol=TOL, max_iter=MAX_ITER, history=6).x
        return torch.stack([torch.stack(_natural(own)) for own in theta.chunk(2)])

    def _guess(self, n: Tensor, mean: Tensor, squares: Tensor) -> Tensor:
        s2 = squares.sum(0) / (n - 1).clamp_min(1).sum()
        w = (mean.var(0, correction=0) / s2 - (1 / n).mean()).clamp_min(0.05)
        return torch.stack([s2.log(), torch.ones_like(w), w.log(), mean.mean(0)], 1)


def _natural(theta: Tensor) -> tuple[Tensor, ...]:
    """From the unbounded `log(a / b)`, `log(b - 2)`, `log w` and m."""
    b = 2 + theta[:, 1].exp()
    return b * theta[:, 0].exp(), b, theta[:, 2].exp(), theta[:, 3]


class TLDSimple(TwoLevelLearner):
    """All bags of a class have the variance s2, so a bag's mean is `N(m, w + s2 / n)`. The parameters are s2, w, m."""

    def _log_likelihood(self, n: Tensor, mean: Tensor, squares: Tensor, *parameters: Tensor) -> Tensor:
        s2, w, m = parameters
        return -((2 * math.pi * (w + s2 / n)).log() + (mean - m).square() / (w + s2 / n)) / 2

    def _estimate(self, n: Tensor, mean: Tensor, squares: Tensor, positive: Tensor) -> Tensor:
        return torch.stack([self._one_class(n[own], mean[own], squares[own]) for own in (~positive, positive)])

    def _one_class(self, n: Tensor, mean: Tensor, squares: Tensor) -> Tensor:
        """By Fisher scoring, which takes one step if the bags are of one size."""
        s2 = (squares - n * self.smoothing).sum(0) / (n - 1).sum().clamp_min(1) + self.smoothing
        w = torch.zeros_like(s2)
        for _ in range(MAX_ITER):
            precision = 1 / (w + s2 / n)
            m = (precision * mean).sum(0) / precision.sum(0)
            excess = (precision.square() * ((mean - m).square() - s2 / n)).sum(0) / precision.square().sum(0)
            before, w = w, excess.clamp_min(0)
            if float((w - before).abs().max()) < 1e-9:
                break
        return torch.stack([s2, w, m])
