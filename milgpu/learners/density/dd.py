"""Maron's Diverse Density, with noisy-OR and with the mean."""

import torch
from torch import Tensor

from milgpu.core.segments import bag_mean, bag_sum
from milgpu.learners.base import with_parameters
from milgpu.learners.density.diverse_density import FLOOR, DiverseDensityLearner, Likelihood
from milgpu.nn import MeanAggregator, NoisyOrAggregator


@with_parameters
class DD(DiverseDensityLearner):
    """Diverse Density: the point c that is near some instance of every positive bag, and far from all negative ones.

    An instance is positive with probability `q = exp(-sum_f s_f^2 (x_f - c_f)^2)`, and a bag with `1 - prod(1 - q)`.

    References
    ----------
    Maron and Lozano-Pérez, "A framework for multiple-instance learning", NIPS 1997.
    """

    _aggregator = NoisyOrAggregator()

    def _loss(self, data: Likelihood, D: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
        q = D.neg_().exp_()
        not_q = 1 - q
        log_negative = bag_sum(not_q.log(), data.bags)
        p = FLOOR - log_negative.expm1()
        value = -(data.weights * torch.where(data.positive, p.log(), log_negative)).sum(0)
        by_log_negative = data.weights * torch.where(data.positive, log_negative.exp() / p, -1.0)
        return value, q.div_(not_q).mul_(by_log_negative.index_select(0, data.bags.index))


@with_parameters
class MDD(DiverseDensityLearner):
    """Diverse Density with the mean in place of noisy-OR.

    An instance is positive with probability `q = exp(-sum_f s_f^2 (x_f - c_f)^2)`, and a bag with `mean(q)`.
    One positive instance can be outvoted, so this is no proper multiple-instance rule.

    References
    ----------
    Maron, "Learning from ambiguity", PhD thesis, MIT, 1998.
    """

    _aggregator = MeanAggregator(probabilities=True)

    def _loss(self, data: Likelihood, D: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
        bags = data.bags
        q = D.neg_().exp_()
        value, by_p = data.log_loss(bag_mean(q, bags))
        sizes = bags.offsets.diff()[:, None]
        return value, q.mul_((by_p / -sizes).index_select(0, bags.index))
