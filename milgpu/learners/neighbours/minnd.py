"""MINND: nearest neighbours among bags that are seen as Gaussians."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import POSITIVE, at_least
from milgpu.core.segments import bag_sum
from milgpu.learners.base import Capabilities, Learner, parameter, with_parameters
from milgpu.learners.summaries import bag_moments, feature_variance
from milgpu.runtime import monitor
from milgpu.solvers.distances import at_most, metric, powers, row_blocks

MOST_RIVALS = 256  # bags of the other class, evenly spaced, from which a bag learns its feature weights
MOST_ROUNDS = 30
SETTLED = 1e-3  # the relative change of the feature weights at which they count as learnt


class _Gaussians(NamedTuple):
    present: Tensor  # (bags,): whether the bag has an instance that counts
    mean: Tensor  # (bags, features)
    variance: Tensor


@with_parameters
class MINND(Learner):
    """Bags are Gaussians with weighted features; the `k` nearest by Kullback-Leibler divergence vote.

    1. Each training bag learns feature weights u that put bags of its class near 0, and the others near
       `sqrt(features - 1)`.
    2. An instance of a positive bag is noise if the nearest other bag, by weighted Mahalanobis distance, is negative.
    3. The weights are learnt again from the bags without their noise.
    4. A query loses the instances that are nearer to some bag's noise than to any bag's rest, unless that is all.

    The score is the lead of the positive votes, as a share of all. Bag weights have no meaning for it.

    Attributes
    ----------
    means_, spreads_ : ndarray of shape (kept bags, features)
        The mean and the variance of each training bag without its noise. A bag that is all noise is not kept.
    variances_ : ndarray of shape (kept bags, features)
        The variance with the noise.
    weights_ : ndarray of shape (kept bags, features)
        u.
    labels_ : bool ndarray of shape (kept bags,)
    noise_ : ndarray of shape (bags with noise, 2 * features + 1)
        The distance to each bag's noise, as a linear function of an instance's powers.

    References
    ----------
    Xu, "A nearest distribution approach to multiple-instance learning", University of Waikato, 2001.
    """

    k: int = parameter(
        default=3, kw_only=False, allowed=at_least(1), search=[1, 3, 5, 7], help="The number of bags that vote."
    )
    smoothing: float = parameter(
        default=1.0,
        allowed=POSITIVE,
        help="This share of a feature's overall variance is added to its variance in every bag. Without it, a bag of "
        "one, or one in which a feature is constant, would be infinitely far from everything.",
    )
    scale: str | None = parameter(default="auto_minmax")

    capabilities = Capabilities(annotations=False)  # a bag of one has no spread to fit a Gaussian to

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        positive = torch.tensor(y == 1).to(bags.device)
        floor = self.smoothing * feature_variance(bags)
        whole = _gaussians(bags, None, floor)
        u = learn_weights(whole.mean, positive, torch.ones_like(whole.mean))
        is_noise = _find_noise(bags, positive, metric(whole.mean, u / whole.variance))
        clean = _gaussians(bags, ~is_noise, floor)
        noise = _gaussians(bags, is_noise, floor)
        kept = clean.present
        self.noise_ = metric(noise.mean, u / noise.variance)[noise.present].cpu().numpy()
        self.weights_ = learn_weights(clean.mean[kept], positive[kept], u[kept]).cpu().numpy()
        self.means_ = clean.mean[kept].cpu().numpy()
        self.spreads_ = clean.variance[kept].cpu().numpy()
        self.variances_ = whole.variance[kept].cpu().numpy()
        self.labels_ = positive[kept].cpu().numpy()

    def _score_bags(self, bags: Bags) -> Tensor:
        means = torch.tensor(self.means_).to(bags.device)
        variances = torch.tensor(self.variances_).to(bags.device)
        u = torch.tensor(self.weights_).to(bags.device)
        signs = torch.tensor(2.0 * self.labels_ - 1).to(bags.device)
        count, _, squares = bag_moments(bags)
        _, clean_mean, _ = bag_moments(bags, self._not_noise(bags, means, u))
        # Twice the divergence, less the terms that are the same for every training bag, is one matrix product.
        queries = torch.cat([powers(clean_mean), squares / (count - 1).clamp_min(1)], 1)
        forms = torch.cat([metric(means, u / variances), 1 / variances], 1)
        log_determinants = variances.log().sum(1)
        scores = []
        for rows in row_blocks(len(bags), len(forms), bags.device):
            divergence = torch.addmm(log_determinants, queries[rows], forms.T)
            kth_nearest = divergence.topk(min(self.k, len(forms)), largest=False).values[:, -1:]
            voters = at_most(divergence, kth_nearest)
            scores.append(voters.double() @ signs / voters.sum(1))
        return torch.cat(scores)

    def _not_noise(self, bags: Bags, means: Tensor, u: Tensor) -> Tensor:
        """Step 4: a mask of the queries' instances."""
        kept = torch.ones_like(bags.index, dtype=torch.bool)
        if not len(self.noise_) or bags.sizes.max() == 1:
            return kept
        terms = powers(bags.x)
        to_noise = torch.tensor(self.noise_).to(bags.device)
        to_clean = metric(means, u / torch.tensor(self.spreads_).to(bags.device))
        for rows in row_blocks(len(terms), len(to_clean), bags.device):
            kept[rows] = at_most((terms[rows] @ to_clean.T).amin(1), (terms[rows] @ to_noise.T).amin(1))
        emptied = bag_sum(kept.double(), bags) == 0
        return kept | emptied[bags.index]


def _gaussians(bags: Bags, counted: Tensor | None, floor: Tensor) -> _Gaussians:
    count, mean, squares = bag_moments(bags, counted)
    return _Gaussians(count[:, 0] > 0, mean, squares / (count - 1).clamp_min(1) + floor)


def _find_noise(bags: Bags, positive: Tensor, to_bags: Tensor) -> Tensor:
    """Step 2: a mask of the instances. `to_bags` gives the distance to each bag from an instance's powers."""
    is_noise = torch.zeros_like(bags.index, dtype=torch.bool)
    suspects = positive[bags.index].nonzero()[:, 0]
    terms = powers(bags.x[suspects])
    for rows in monitor.counted("noise", list(row_blocks(len(suspects), len(bags), bags.device))):
        own_bags = bags.index[suspects[rows], None]
        distances = (terms[rows] @ to_bags.T).scatter_(1, own_bags, torch.inf)
        is_noise[suspects[rows]] = ~at_most(distances[:, positive].amin(1), distances[:, ~positive].amin(1))
    if bool(is_noise[suspects].all()):  # nothing would be left of the positive class
        return torch.zeros_like(is_noise)
    return is_noise


def learn_weights(means: Tensor, positive: Tensor, u: Tensor) -> Tensor:
    """For each bag i, feature weights that lower `sum_l (sqrt(sum_f u_f (M_if - M_lf)^2) - t_il)^2`.

    t is 0 within a class and `sqrt(features - 1)` between them. The problem is convex for u >= 0, and each round
    minimises a bound on it in closed form, as SMACOF does, so there is no step size and no negative weight.

    Parameters
    ----------
    means : tensor of shape (bags, features)
        M.
    positive : bool tensor of shape (bags,)
    u : tensor of shape (bags, features)
        The weights to start from.

    Returns
    -------
    tensor of shape (bags, features)
    """
    means = means - means.mean(0)
    width = means.shape[1]
    u = u.clone()

    def squared_differences(centres: Tensor, sums: Tensor) -> Tensor:
        """Weighted sums of `(M_if - M_lf)^2` over l, from the weighted sums of `powers(M_l)`."""
        return (sums[:, :width] - 2 * centres * sums[:, width:-1] + centres.square() * sums[:, -1:]).clamp_min(0)

    for in_class in (positive, ~positive):
        members = in_class.nonzero()[:, 0]
        others = means[~in_class]
        rivals = powers(others[:: math.ceil(len(others) / MOST_RIVALS)])
        target = max(width - 1, 1) ** 0.5 * len(others) / len(rivals)  # each rival stands for several
        for rows in monitor.counted("feature weights", list(row_blocks(len(members), len(rivals), means.device))):
            centres = means[members[rows]]
            weights = u[members[rows]]
            total = squared_differences(centres, powers(means).sum(0, keepdim=True)) + 1e-12
            for _ in range(MOST_ROUNDS):
                closeness = (metric(centres, weights) @ rivals.T).clamp_min_(1e-8).rsqrt_()
                before = weights
                weights = weights * (target * squared_differences(centres, closeness @ rivals) / total).square()
                if float((weights - before).abs().max()) <= SETTLED * float(weights.max()):
                    break
            u[members[rows]] = weights
    return u
