"""Positive definite stand-ins for the inverse Hessians of logistic problems."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from milgpu.core.blocks import block_rows
from milgpu.solvers.logistic.problems import Problems

LEAST_DAMPING = 1e-10  # relative to the diagonal; it keeps the Cholesky factor of collinear features finite
NEGLIGIBLE = 1e-3  # an instance with less than this share of the mean curvature is left out
STRIP = 48  # columns of the Hessian in one product


def inverse_hessians(problems: Problems, theta: Tensor, weights: Tensor, penalty: Tensor) -> Tensor:
    """The inverses of the Hessians without their negative terms. For a convex loss there are none to leave out.

    Parameters
    ----------
    problems : Problems
    theta : tensor of shape (rows, size)
    weights : tensor of shape (rows, bags)
    penalty : tensor of shape (rows, size)
        The penalty's second derivatives.

    Returns
    -------
    tensor of shape (rows, size, size)
    """
    x = problems.x
    diagonal, factor = problems.loss.expand(theta @ problems.transposed, weights).curvature()
    hessians = torch.diag_embed(penalty)
    curvatures = diagonal.clamp_min_(0)
    # The mean is over the instances with any curvature, so that held-out ones have no say.
    means = curvatures.sum(1, keepdim=True) / (curvatures > 0).sum(1, keepdim=True)
    curvatures.masked_fill_(curvatures <= NEGLIGIBLE * means, 0.0)
    if x.device.type == "cpu":
        for hessian, curvature in zip(hessians, curvatures, strict=True):
            _add_lower_gram(hessian, x, curvature)
    else:
        _add_grams(hessians, x, curvatures, problems.block_values)
    if factor is not None:
        instances = torch.arange(len(x), device=x.device)
        starts = problems.loss.offsets[:-1]
        for hessian, row in zip(hessians, factor, strict=True):
            bag_sums = embedding_bag(instances, x, starts, mode="sum", per_sample_weights=row)
            hessian.addmm_(bag_sums.T, bag_sums)
    hessians.diagonal(dim1=1, dim2=2).add_(LEAST_DAMPING**2).mul_(1 + LEAST_DAMPING)
    lower, _ = torch.linalg.cholesky_ex(hessians)  # it reads the lower triangle, and does not wait for a GPU
    identity = torch.diag(torch.ones_like(penalty[0]))
    root = torch.linalg.solve_triangular(lower, identity, upper=False)
    return root.mT @ root


def _add_lower_gram(hessian: Tensor, x: Tensor, curvature: Tensor) -> None:
    """Add `x' diag(curvature) x` to the lower triangle of `hessian`, and to some entries above it."""
    size = x.shape[1]
    kept = curvature.nonzero()[:, 0]
    for rows in kept.split(block_rows(x)):
        z = x.index_select(0, rows).mul_(curvature[rows, None].sqrt_())
        for start in range(0, size, STRIP):
            stop = start + STRIP
            hessian[start:, start:stop].addmm_(z[:, start:].T, z[:, start:stop])


def _add_grams(hessians: Tensor, x: Tensor, curvatures: Tensor, block_values: int) -> None:
    """The same for all rows and both triangles. A GPU has the arithmetic to spare, but not the launches and waits."""
    rows = max(1, block_values // x.shape[1] // len(hessians))
    for block, weights in zip(x.split(rows), curvatures.split(rows, 1), strict=True):
        hessians += (block.T * weights[:, None]) @ block


def feature_moments(problems: Problems) -> tuple[Tensor, Tensor]:
    """The mean and the variance of each column of x over each fold's instances, both of shape (folds, size)."""
    x = problems.x
    shares = problems.loss.per_instance(problems.weights)
    shares /= shares.sum(1, keepdim=True)
    mean = shares @ x
    square = torch.zeros_like(mean)
    rows = block_rows(x)
    for block, block_shares in zip(x.split(rows), shares.split(rows, 1), strict=True):
        square.addmm_(block_shares, block.square())
    return mean, (square - mean.square()).clamp_min_(0)


def uncorrelated_inverses(mean: Tensor, variance: Tensor, penalty: Tensor) -> Tensor:
    """What the inverse Hessians of plain logistic regression at zero would be, if the features were uncorrelated.

    Parameters
    ----------
    mean, variance, penalty : tensors of shape (rows, size)

    Returns
    -------
    tensor of shape (rows, size, size)
    """
    # For centred features the Hessian is diagonal. Centring moves `mean . w` into the bias.
    diagonal = variance / 4 + penalty + LEAST_DAMPING
    diagonal[:, -1] += 1 / 4
    root = torch.diag_embed(diagonal.rsqrt())
    root[:, :-1, -1] = -mean[:, :-1] * diagonal[:, :-1].rsqrt()
    return root.mT @ root
