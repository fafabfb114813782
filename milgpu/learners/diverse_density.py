"""Diverse Density (Maron and Lozano-Pérez, NIPS 1997), its mean form (Maron, PhD thesis, MIT 1998), and EM-DD
(Zhang and Goldman, NIPS 2001).

An instance is positive with probability `q = exp(-D)`, where `D = sum_f s_f^2 (x_f - c_f)^2`. The three differ in
how q makes a bag's probability p, and all maximise the likelihood of the bag labels over c and s.
"""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import SEED, Rule, at_least
from milgpu.core.segments import bag_argmax, bag_mean, bag_sum
from milgpu.learners.base import Learner, LogOddsClassifier, with_parameters
from milgpu.nn import Aggregator, MaxAggregator, MeanAggregator, NoisyOrAggregator
from milgpu.solvers.distances import metric, powers
from milgpu.solvers.lbfgs import LBFGSResult, minimize

FLOOR = 1e-8  # under D and under every probability, so that no bag's loss is infinite
FAR = 60.0  # a cap on D, which keeps q from the slow subnormal numbers
TOL = 1e-4  # on the gradient of the mean loss
HEAT, KEPT = 10, 4  # after this many iterations a quarter of the starts go on, and so again after twice as many
# From `(instances, starts)` D and the starts' numbers, each start's summed loss and its derivative by D.
Loss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@with_parameters
class DiverseDensityLearner(LogOddsClassifier, Learner):
    """
    Parameters
    ----------
    max_starts : c starts at the instances of positive bags: at all of them, or those of randomly drawn bags up to
        this number. All starts are one batch, from which the worst drop out early.
    max_iter : of L-BFGS.

    Attributes
    ----------
    centre_, scales_ : c and s, in scaled features.
    loss_ : the mean negative log likelihood of the training bags.
    """

    max_starts: int = 64
    max_iter: int = 100
    random_state: int | None = 0
    _aggregator: ClassVar[Aggregator]
    _rules: ClassVar[dict[str, Rule]] = Learner._rules | {
        "max_starts": at_least(1),
        "max_iter": at_least(1),
        "random_state": SEED,
    }

    def _loss(self, bags: Bags, positive: Tensor, D: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        drawn = np.random.default_rng(self.random_state).permutation(np.flatnonzero(y))
        centres = bags.x[torch.from_numpy(bags.rows_of(drawn)[: self.max_starts]).to(bags.device)]
        # With s = 1, q would start at nearly 0 in many dimensions, where the likelihood is flat.
        spread = float(bags.x.var(0, correction=0).sum()) or 1.0
        theta = torch.cat([centres, torch.full_like(centres, spread**-0.5)], 1)
        theta, losses = self._search(bags, torch.tensor(y == 1)[:, None].to(bags.device), theta)
        centre, scales = theta[int(losses.argmin())].cpu().numpy().reshape(2, -1)
        self.centre_, self.scales_, self.loss_ = centre.copy(), np.abs(scales), float(losses.min())

    def _search(self, bags: Bags, positive: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
        descend, left = partial(_descend, powers(bags.x), len(bags), partial(self._loss, bags, positive)), self.max_iter
        for heat in (HEAT, 2 * HEAT):
            if len(theta) > KEPT and left > heat:
                result, left = descend(theta, heat), left - heat
                theta = result.x[result.value.argsort(stable=True)[: max(KEPT, len(theta) // KEPT)]]
        result = descend(theta, left)
        return result.x, result.value

    def _score_instances(self, bags: Bags) -> Tensor:
        centre, scales = (torch.tensor(values).to(bags.device) for values in (self.centre_, self.scales_))
        D = ((bags.x - centre) * scales).square().sum(1) + FLOOR
        return -D - torch.log(-torch.expm1(-D))  # the logit of q

    def _score_bags(self, bags: Bags) -> Tensor:
        return self._aggregator(self._score_instances(bags), bags)


def _distances(terms: Tensor, theta: Tensor) -> Tensor:
    c, s = theta.chunk(2, 1)
    return (terms @ metric(c, s.square()).T).clamp_(FLOOR, FAR)


def _descend(terms: Tensor, count: int, loss: Loss, theta: Tensor, max_iter: int) -> LBFGSResult:
    """L-BFGS on the mean loss of `count` bags from each row `[c, s]`. `terms` are the instances' powers."""

    def objective(theta: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        value, slope = loss(_distances(terms, theta), live)
        c, s = theta.chunk(2, 1)
        squares, firsts, total = (slope.T @ terms).split([c.shape[1], c.shape[1], 1], 1)
        moment = c * total - firsts
        return value / count, torch.cat([s * s * moment, s * (squares + c * (moment - firsts))], 1) * (2 / count)

    return minimize(objective, theta, tol=TOL, max_iter=max_iter, history=10, with_gradient=True)


def _log_loss(p: Tensor, positive: Tensor) -> tuple[Tensor, Tensor]:
    """Its sum over the bags, and its derivative by p."""
    right = torch.where(positive, p, 1 - p) + FLOOR
    return -right.log().sum(0), torch.where(positive, -1.0, 1.0) / right


class DD(DiverseDensityLearner):
    """`p = 1 - prod(1 - q)`."""

    _aggregator = NoisyOrAggregator()

    def _loss(self, bags: Bags, positive: Tensor, D: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        q = D.neg_().exp_()
        rest = 1 - q
        log_none = bag_sum(rest.log(), bags)
        p = FLOOR - log_none.expm1()
        value = -torch.where(positive, p.log(), log_none).sum(0)
        return value, q.div_(rest).mul_(torch.where(positive, log_none.exp() / p, -1.0).index_select(0, bags.index))


class MDD(DiverseDensityLearner):
    """`p = mean(q)`. One positive instance can be outvoted, so this is no proper multiple-instance rule."""

    _aggregator = MeanAggregator(probabilities=True)

    def _loss(self, bags: Bags, positive: Tensor, D: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        q = D.neg_().exp_()
        value, slope = _log_loss(bag_mean(q, bags), positive)
        return value, q.mul_((slope / -bags.offsets.diff()[:, None]).index_select(0, bags.index))


class EMDD(DiverseDensityLearner):
    """`p = max(q)`. Each round takes every bag's nearest instance, and refits c and s to those for a few iterations.

    A start ends when its likelihood stops rising, or after `max_iter` iterations in all. The likeliest start wins.
    """

    _aggregator = MaxAggregator()

    def _search(self, bags: Bags, positive: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
        terms = powers(bags.x)

        def expect(theta: Tensor) -> tuple[Tensor, Tensor]:
            D = _distances(terms, theta)
            return (nearest := bag_argmax(-D, bags)), _log_loss((-D.gather(0, nearest)).exp(), positive)[0] / len(bags)

        def loss(nearest: Tensor, D: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
            q = D.gather(0, rows := nearest.index_select(1, live)).neg_().exp_()
            value, slope = _log_loss(q, positive)
            return value, D.zero_().scatter_(0, rows, -slope * q)

        nearest, losses = expect(theta)
        for done in range(0, self.max_iter, HEAT):
            steps = min(HEAT, self.max_iter - done)
            new = _descend(terms, len(bags), partial(loss, nearest), theta, steps).x
            new_nearest, new_losses = expect(new)
            gains, better = losses - new_losses, new_losses < losses
            theta, nearest = torch.where(better[:, None], new, theta), torch.where(better, new_nearest, nearest)
            kept = (losses := losses.minimum(new_losses)).argsort(stable=True)[: max(KEPT, len(theta) // 2)]
            theta, nearest, losses = theta[kept], nearest[:, kept], losses[kept]
            if float(gains[kept].max()) < 10 * TOL:
                break
        return theta, losses
