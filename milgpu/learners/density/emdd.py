"""Diverse Density by expectation and maximisation."""

from functools import partial

import torch
from torch import Tensor

from milgpu.core.segments import bag_argmax
from milgpu.learners.base import with_parameters
from milgpu.learners.density.diverse_density import KEPT, STAGE_ITERATIONS, TOL, DiverseDensityLearner, Likelihood
from milgpu.nn import MaxAggregator


@with_parameters
class EMDD(DiverseDensityLearner):
    """EM-DD: each round takes every bag's instance nearest to the concept c, and refits c and the scales s to those.

    An instance is positive with probability `q = exp(-sum_f s_f^2 (x_f - c_f)^2)`, and a bag with `max(q)`.
    A start ends when its likelihood stops rising, or after `max_iter` iterations in all. The likeliest start wins.

    References
    ----------
    Zhang and Goldman, "EM-DD: an improved multiple-instance learning technique", NIPS 2001.
    """

    _aggregator = MaxAggregator()

    def _search(self, data: Likelihood, theta: Tensor) -> tuple[Tensor, Tensor]:
        nearest, losses = _expectation(data, theta)
        for done in range(0, self.max_iter, STAGE_ITERATIONS):
            iterations = min(STAGE_ITERATIONS, self.max_iter - done)
            new_theta = data.descend(partial(_loss_at, data, nearest), theta, iterations).x
            new_nearest, new_losses = _expectation(data, new_theta)
            gains = losses - new_losses
            better = new_losses < losses
            losses = losses.minimum(new_losses)
            kept = losses.argsort(stable=True)[: max(KEPT, len(theta) // 2)]
            theta = torch.where(better[:, None], new_theta, theta)[kept]
            nearest = torch.where(better, new_nearest, nearest)[:, kept]
            losses = losses[kept]
            if float(gains[kept].max()) < 10 * TOL:
                break
        return theta, losses


def _expectation(data: Likelihood, theta: Tensor) -> tuple[Tensor, Tensor]:
    """The row of each bag's nearest instance, of shape (bags, starts), and each start's mean loss."""
    D = data.distances(theta)
    nearest = bag_argmax(-D, data.bags)
    summed, _ = data.log_loss((-D.gather(0, nearest)).exp())
    return nearest, summed / len(data.bags)


def _loss_at(data: Likelihood, nearest: Tensor, D: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
    """The `Loss` in which each bag is the instance that `nearest` names."""
    rows = nearest.index_select(1, active)
    q = D.gather(0, rows).neg_().exp_()
    value, by_q = data.log_loss(q)
    return value, D.zero_().scatter_(0, rows, -by_q * q)
