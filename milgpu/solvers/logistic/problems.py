"""What the logistic solver is given, and what it returns."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from milgpu.core.blocks import block_rows, block_values
from milgpu.core.sparse import SparseMatrix
from milgpu.runtime.errors import InputError
from milgpu.solvers.logistic.losses import Loss

MOST_COPIED = 2**25  # bytes


class Design:
    """The design matrix: the features that vary, standardised, and a column of ones.

    Standardising is only a preconditioner: `ridge` keeps the penalty on the weights of the features as given.
    A constant feature is left out, since its weight is zero. Sparse features are not centred.

    Parameters
    ----------
    features : float64 tensor or SparseMatrix of shape (instances, features)
    moments : (mean, variance), optional
        Of the features, if these rows are only a sample.

    Attributes
    ----------
    x : tensor or SparseMatrix of shape (instances, size)
    ridge : tensor of shape (size,)
        `|w|^2` is `sum(ridge theta^2)`.
    """

    def __init__(self, features: Tensor | SparseMatrix, moments: tuple[Tensor, Tensor] | None = None) -> None:
        mean, variance = moments or (features.moments() if isinstance(features, SparseMatrix) else _moments(features))
        self._n_features = features.shape[1]
        self._columns = (variance > torch.finfo(variance.dtype).tiny).nonzero()[:, 0]
        self._shift = mean[self._columns]
        self._scale = (features.step_units() if isinstance(features, SparseMatrix) else variance.sqrt())[self._columns]
        self.ridge = torch.cat([self._scale**-2, mean.new_zeros(1)])
        self.x: Any = self._sparse(features) if isinstance(features, SparseMatrix) else self._dense(features)

    def _sparse(self, features: SparseMatrix) -> SparseMatrix:
        self._shift = torch.zeros_like(self._shift)
        varying = SparseMatrix(features.csr[:, self._columns.numpy()]) / self._scale
        return varying.beside(self._scale.new_ones((len(features), 1)))

    def _dense(self, features: Tensor) -> Tensor:
        x = features.new_empty((len(features), len(self.ridge)))
        rows = block_rows(features)
        for block, target in zip(features.split(rows), x.split(rows), strict=True):
            if len(self._columns) < self._n_features:
                block = block.gather(1, self._columns.expand(len(block), -1))
            target[:, :-1] = (block - self._shift).div_(self._scale)
            target[:, -1] = 1
        return x

    def coefficients(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """From theta of shape (problems, size) to w of shape (problems, features) and b of shape (problems,)."""
        varying = theta[:, :-1] / self._scale
        w = theta.new_zeros((len(theta), self._n_features)).index_copy_(1, self._columns, varying)
        return w, theta[:, -1] - varying @ self._shift

    def gradient(self, of_w: Tensor, of_b: Tensor) -> Tensor:
        """From a function's gradients in the `coefficients`, that in theta."""
        varying = (of_w[:, self._columns] - of_b[:, None] * self._shift) / self._scale
        return torch.column_stack([varying, of_b])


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


@dataclass(frozen=True)
class Problems:
    """Problem p minimises `loss(x theta, weights[fold[p]]) + strength[p] sum(ridge theta^2) / 2` over theta.

    Attributes
    ----------
    x : float64 tensor or SparseMatrix of shape (instances, size)
        Standardised features, and a last column of ones.
    loss : Loss
    ridge : tensor of shape (size,)
        The shape of the penalty, which is zero for the bias.
    weights : tensor of shape (folds, bags)
        A fold is any weighting of the bags, with zero for those held out. The weights of its examples sum to 1.
    start : tensor of shape (folds, size)
    fold : int ndarray of shape (problems,)
    strength : ndarray of shape (problems,)
    follow_path : bool
        Whether a problem may be solved under stronger penalties first, which leaves little of its start.
    """

    x: Any
    loss: Loss
    ridge: Tensor
    weights: Tensor
    start: Tensor
    fold: np.ndarray
    strength: np.ndarray
    follow_path: bool = True

    def __len__(self) -> int:
        return len(self.fold)

    def take(self, chosen: np.ndarray) -> "Problems":
        """Some of the problems, with only the folds that they use."""
        used, fold = np.unique(self.fold[chosen], return_inverse=True)
        return replace(
            self, weights=self.weights[used], start=self.start[used], fold=fold, strength=self.strength[chosen]
        )

    def loss_and_gradient(self, theta: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Without the penalty, for theta of shape (rows, size) and weights of shape (rows, bags)."""
        if isinstance(self.x, SparseMatrix):
            expansion = self.loss.expand((self.x @ theta.T).T.contiguous(), weights)
            return expansion.value, expansion.slope @ self.x
        expansion = self.loss.expand(theta @ self.transposed, weights)
        return expansion.value, expansion.slope @ self.transposed.T

    def objectives(self, theta: Tensor) -> Tensor:
        """Each problem's objective, for theta of shape (problems, size)."""
        loss, gradient = self.loss_and_gradient(theta, self.weights[self.fold])
        penalties = torch.tensor(self.strength).to(theta.device)[:, None] * self.ridge
        return penalised(loss, gradient, theta, penalties)[0]

    @cached_property
    def block_values(self) -> int:
        """How many values to copy at a time."""
        return block_values(self.x.device)

    @cached_property
    def transposed(self) -> Tensor:
        """`x.T`. The CPU multiplies a few rows by a small, tall x up to twice as fast if that is a copy."""
        n, size = self.x.shape
        worth_a_copy = self.x.device.type == "cpu" and len(self) > 1 and n > size and self.x.nbytes <= MOST_COPIED
        return self.x.T.contiguous() if worth_a_copy else self.x.T


def penalised(loss: Tensor, gradient: Tensor, theta: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss and its gradient, with those of `sum(penalty theta^2) / 2` added."""
    pull = penalty * theta
    return torch.add(loss, torch.linalg.vecdot(pull, theta), alpha=0.5), gradient + pull


@dataclass(frozen=True)
class LogisticResult:
    """Where each problem stopped.

    Attributes
    ----------
    theta : tensor of shape (problems, size)
    gradient_norm : ndarray of shape (problems,)
        The largest absolute entry of the gradient at `theta`.
    iterations : int ndarray of shape (problems,)
    converged : bool ndarray of shape (problems,)
    """

    theta: Tensor
    gradient_norm: np.ndarray
    iterations: np.ndarray
    converged: np.ndarray

    @classmethod
    def empty(cls, problems: Problems) -> "LogisticResult":
        """A result to fill in."""
        count = len(problems)
        theta = problems.ridge.new_zeros((count, problems.x.shape[1]))
        return cls(theta, np.zeros(count), np.zeros(count, np.int64), np.zeros(count, bool))

    def take(self, chosen: np.ndarray) -> "LogisticResult":
        """That of some of the problems."""
        return LogisticResult(
            self.theta[chosen], self.gradient_norm[chosen], self.iterations[chosen], self.converged[chosen]
        )

    def put(self, chosen: np.ndarray, part: "LogisticResult") -> None:
        """Fill in the problems `chosen`."""
        self.theta[chosen] = part.theta
        self.gradient_norm[chosen] = part.gradient_norm
        self.iterations[chosen] = part.iterations
        self.converged[chosen] = part.converged
