"""A bag as one row: some quantiles of each of its features, or their means and variances."""

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags, SparseBags
from milgpu.core.blocks import block_values
from milgpu.core.parameters import parameter, with_parameters
from milgpu.core.rules import at_least
from milgpu.core.segments import bag_sum
from milgpu.learners.base import Learner

BLOCK_VALUES = 2**20  # of the summaries that the CPU scores at a time, which then stay in its cache


def bag_quantiles(bags: Bags, count: int) -> Tensor:
    """Evenly spaced quantiles of each feature, from its least value to its greatest, as `numpy.quantile` gives them.

    Parameters
    ----------
    bags : Bags
    count : int
        The number of quantiles. A single one is the median.

    Returns
    -------
    tensor of shape (bags, count * features)
        All the features' first quantile, then their second.
    """
    if bags.n_instances == len(bags):
        return bags.x.repeat(1, count)
    levels = np.linspace(0, 1, count) if count > 1 else np.array([0.5])
    quantiles = bags.x.new_empty((len(bags), count, bags.n_features))
    for size in np.unique(bags.sizes).tolist():
        alike = np.flatnonzero(bags.sizes == size)
        rows = torch.from_numpy(bags.rows_of(alike)).to(bags.device)
        ordered = bags.x[rows].view(len(alike), size, -1).sort(1).values
        ranks = levels * (size - 1)
        below = torch.from_numpy(np.floor(ranks).astype(np.int64)).to(bags.device)
        above = torch.from_numpy(np.ceil(ranks).astype(np.int64)).to(bags.device)
        share = torch.from_numpy(ranks % 1).to(bags.device, bags.x.dtype)[:, None]
        quantiles[torch.from_numpy(alike).to(bags.device)] = ordered[:, below].lerp(ordered[:, above], share)
    return quantiles.flatten(1)


def bag_moments(bags: Bags, kept: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Each bag's number of instances, mean and centred sum of squares.

    Parameters
    ----------
    bags : Bags
    kept : bool tensor of shape (instances,), optional
        The instances that count.

    Returns
    -------
    count : tensor of shape (bags, 1)
    mean, squares : tensor of shape (bags, features)
    """
    weights = bags.x.new_ones((len(bags.x), 1)) if kept is None else kept[:, None].to(bags.x.dtype)
    count = bag_sum(weights, bags)
    mean = bag_sum(weights * bags.x, bags) / count.clamp_min(1)
    deviations = bags.x - mean.index_select(0, bags.index)
    return count, mean, bag_sum(weights * deviations.square(), bags)


def feature_variance(bags: Bags, of_constant: float = 1.0) -> Tensor:
    """The variance over all instances, of shape (features,), with a stand-in for that of a constant feature."""
    if isinstance(bags, SparseBags):
        _, variance = bags.matrix.moments()
        return variance.masked_fill(variance == 0, of_constant)
    variance = bags.x.var(0, correction=0)
    return variance.masked_fill(variance <= 1e-24 * bags.x.square().mean(0), of_constant)


@with_parameters
class SummaryLearner(Learner):
    """A learner on `bag_quantiles`. A subclass defines `_score_summaries`."""

    quantiles: int = parameter(
        default=7,
        allowed=at_least(1),
        help="How many quantiles of each feature stand for a bag, evenly spaced from its least value to its greatest.",
    )

    def _score_summaries(self, summaries: Tensor) -> Tensor:
        """From shape (bags, quantiles * features) to (bags,)."""
        raise NotImplementedError

    def _score_bags(self, bags: Bags) -> Tensor:
        n_values = BLOCK_VALUES if bags.device.type == "cpu" else block_values(bags.device)
        at_once = max(1, n_values // (self.quantiles * bags.n_features))
        blocks = (bags[first : first + at_once] for first in range(0, len(bags), at_once))
        return torch.cat([self._score_summaries(bag_quantiles(block, self.quantiles)) for block in blocks])
