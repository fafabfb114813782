"""Xu, "A nearest distribution approach to multiple-instance learning" (Waikato, 2001)."""

from dataclasses import field
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import POSITIVE, Rule, at_least
from milgpu.core.segments import bag_sum
from milgpu.learners.base import Learner, with_parameters
from milgpu.learners.moments import bag_moments, feature_variance
from milgpu.solvers.distances import at_most, metric, powers, row_blocks

MOST_RIVALS = 256  # bags of the other class, evenly spaced, from which a bag learns its weights
MOST_ROUNDS, SETTLED = 30, 1e-3


@with_parameters
class MINND(Learner):
    """Bags are Gaussians with weighted features; the `k` nearest by Kullback-Leibler divergence vote.

    1. Each training bag learns feature weights u that put bags of its class near 0, and the others near
       `sqrt(features - 1)`.
    2. An instance of a positive bag is noise if the nearest other bag, by weighted Mahalanobis distance, is negative.
    3. The weights are learnt again from the bags without their noise.
    4. A query loses the instances that are nearer to some bag's noise than to any bag's rest, unless that is all.

    The score is the lead of the positive votes, as a share of all.

    Parameters
    ----------
    smoothing : this share of a feature's overall variance is added to its variance in every bag. Without it, a bag
        of one, or one in which a feature is constant, would be infinitely far from everything.
    """

    k: int = field(default=3, kw_only=False)
    smoothing: float = 1.0
    scale: str | None = "minmax"
    _rules: ClassVar[dict[str, Rule]] = Learner._rules | {"k": at_least(1), "smoothing": POSITIVE}
    _batched = frozenset({"k", "smoothing"})

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        floor, positive = self.smoothing * feature_variance(bags), torch.tensor(y == 1).to(bags.device)

        def gaussians(kept: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
            count, mean, squares = bag_moments(bags, kept)
            return count[:, 0] > 0, mean, squares / (count - 1).clamp_min(1) + floor

        _, mean, variance = gaussians(None)
        u = learn_weights(mean, positive, torch.ones_like(mean))
        noise, suspects = torch.zeros_like(bags.index, dtype=torch.bool), positive[bags.index].nonzero()[:, 0]
        terms, forms = powers(bags.x[suspects]), metric(mean, u / variance)
        for rows in row_blocks(len(suspects), len(bags), bags.device):
            distances = (terms[rows] @ forms.T).scatter_(1, bags.index[suspects[rows], None], torch.inf)
            noise[suspects[rows]] = ~at_most(distances[:, positive].amin(1), distances[:, ~positive].amin(1))
        if bool(noise[suspects].all()):  # nothing would be left of the positive class
            noise = torch.zeros_like(noise)
        (valid, mean, spread), (noisy, noise_mean, noise_spread) = gaussians(~noise), gaussians(noise)
        noise_forms = metric(noise_mean, u / noise_spread)[noisy]
        u = learn_weights(mean[valid], positive[valid], u[valid])
        state = mean[valid], spread[valid], variance[valid], u, positive[valid], noise_forms
        self.means_, self.spreads_, self.variances_, self.weights_, self.labels_, self.noise_ = (
            part.cpu().numpy() for part in state
        )

    def _score_bags(self, bags: Bags) -> Tensor:
        state = self.means_, self.spreads_, self.variances_, self.weights_, 2.0 * self.labels_ - 1, self.noise_
        means, spreads, variances, u, signs, noise = (torch.tensor(part).to(bags.device) for part in state)
        kept = torch.ones_like(bags.index, dtype=torch.bool)
        if len(noise) and bags.sizes.max() > 1:
            terms, valid = powers(bags.x), metric(means, u / spreads)
            for rows in row_blocks(len(terms), len(valid), bags.device):
                kept[rows] = at_most((terms[rows] @ valid.T).amin(1), (terms[rows] @ noise.T).amin(1))
            kept |= (bag_sum(kept.double(), bags) == 0)[bags.index]
        count, _, squares = bag_moments(bags)
        # Twice the divergence, less the terms that are the same for every training bag.
        queries = torch.cat([powers(bag_moments(bags, kept)[1]), squares / (count - 1).clamp_min(1)], 1)
        forms, volumes, scores = torch.cat([metric(means, u / variances), 1 / variances], 1), variances.log().sum(1), []
        for rows in row_blocks(len(bags), len(forms), bags.device):
            divergence = torch.addmm(volumes, queries[rows], forms.T)
            voters = at_most(divergence, divergence.topk(min(self.k, len(forms)), largest=False).values[:, -1:])
            scores.append(voters.double() @ signs / voters.sum(1))
        return torch.cat(scores)


def learn_weights(means: Tensor, positive: Tensor, u: Tensor) -> Tensor:
    """For each bag i, weights that lower `sum_l (sqrt(sum_f u_f (M_if - M_lf)^2) - t_il)^2`.

    t is 0 within a class and `sqrt(features - 1)` between them. The problem is convex for u >= 0, and each round
    minimises a bound on it in closed form, as SMACOF does, so there is no step size and no negative weight.
    """
    means, u, width = means - means.mean(0), u.clone(), means.shape[1]

    def spreads(centres: Tensor, sums: Tensor) -> Tensor:
        """Weighted sums of `(M_if - M_lf)^2` over l, from those of `powers(M_l)`."""
        return (sums[:, :width] - 2 * centres * sums[:, width:-1] + centres.square() * sums[:, -1:]).clamp_min(0)

    for own in (positive, ~positive):
        members, others = own.nonzero()[:, 0], means[~own]
        rivals = powers(others[:: -(-len(others) // MOST_RIVALS)])
        target = max(width - 1, 1) ** 0.5 * len(others) / len(rivals)
        for rows in row_blocks(len(members), len(rivals), means.device):
            centres, weights = means[members[rows]], u[members[rows]]
            total = spreads(centres, powers(means).sum(0, keepdim=True)) + 1e-12
            for _ in range(MOST_ROUNDS):
                closeness = (metric(centres, weights) @ rivals.T).clamp_min_(1e-8).rsqrt_()
                before, weights = weights, weights * (target * spreads(centres, closeness @ rivals) / total).square()
                if float((weights - before).abs().max()) <= SETTLED * float(weights.max()):
                    break
            u[members[rows]] = weights
    return u
