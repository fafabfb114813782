"""Bags as means and variances, for the learners that model a bag as a distribution."""

from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.segments import bag_sum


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


def feature_variance(bags: Bags) -> Tensor:
    """The variance over all instances, of shape (features,); 1 for a constant feature."""
    variance = bags.x.var(0, correction=0)
    return variance.masked_fill(variance <= 1e-24 * bags.x.square().mean(0), 1.0)
