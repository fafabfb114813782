"""The design matrix: the features that vary, standardised, and a column of ones."""

import torch
from torch import Tensor

from milgpu.core.blocks import block_rows
from milgpu.runtime.errors import InputError


class Design:
    """Standardising is only a preconditioner: `ridge` keeps the penalty on the weights of the features as given.

    A constant feature is left out, since its weight is zero.

    Parameters
    ----------
    features : float64 tensor of shape (instances, features)

    Attributes
    ----------
    x : tensor of shape (instances, size)
    ridge : tensor of shape (size,)
        `|w|^2` is `sum(ridge theta^2)`.
    """

    def __init__(self, features: Tensor) -> None:
        mean, variance = _moments(features)
        self._n_features = features.shape[1]
        self._columns = (variance > torch.finfo(variance.dtype).tiny).nonzero()[:, 0]
        self._shift = mean[self._columns]
        self._scale = variance[self._columns].sqrt()
        self.ridge = torch.cat([self._scale**-2, mean.new_zeros(1)])
        self.x = features.new_empty((len(features), len(self.ridge)))
        rows = block_rows(features)
        for block, target in zip(features.split(rows), self.x.split(rows), strict=True):
            if len(self._columns) < self._n_features:
                block = block.gather(1, self._columns.expand(len(block), -1))
            target[:, :-1] = (block - self._shift).div_(self._scale)
            target[:, -1] = 1

    def coefficients(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """From theta of shape (problems, size) to w of shape (problems, features) and b of shape (problems,)."""
        varying = theta[:, :-1] / self._scale
        w = theta.new_zeros((len(theta), self._n_features)).index_copy_(1, self._columns, varying)
        return w, theta[:, -1] - varying @ self._shift


def _moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and variance, in one pass. About the first row, a constant's variance is exactly zero."""
    first = features[0]
    offset = torch.zeros_like(first)
    square = torch.zeros_like(first)
    for block in features.split(block_rows(features)):
        centred = block - first
        offset += centred.sum(0) / len(features)
        square += centred.square_().sum(0) / len(features)
    finite = square.isfinite()
    if not finite.all():
        raise InputError(f"feature {int(finite.int().argmin())} is too large to scale; divide it by a constant")
    return first + offset, square - offset.square()
