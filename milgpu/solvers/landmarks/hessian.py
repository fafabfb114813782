"""The Hessian of a smoothed SVM, `I + sum of (C / width) f f'` over the examples f on the curved part of the loss."""

import numpy as np
import torch
from torch import Tensor

from milgpu.runtime.errors import InputError
from milgpu.solvers.landmarks.features import PANEL, Features, block_rows
from milgpu.solvers.landmarks.nystroem import OVERFLOW

# The sample starts at the largest of these sizes.
SAMPLE_PER_FEATURE = 6
SAMPLE_SHARE = 1 / 40  # of the examples
LEAST_SAMPLE = 2000


class Hessian:
    """Follows the set of curved examples from step to step, adding those that come and subtracting those that go.

    If there are many, it takes a sample of them, in which an example's chance is proportional to its cost.

    Parameters
    ----------
    features : Features
    costs : ndarray of shape (n,)
    like : tensor of shape (rank + 1,)
        Gives the size and the device.

    Attributes
    ----------
    is_exact : bool
        Whether the last `update` took every curved example.
    """

    def __init__(self, features: Features, costs: np.ndarray, like: Tensor) -> None:
        self._features = features
        self._costs = costs
        self._largest_cost = float(costs.max())
        self._draws = np.random.default_rng(0).random(len(costs), np.float32)
        self._sample_size = max(LEAST_SAMPLE, SAMPLE_PER_FEATURE * len(like), SAMPLE_SHARE * len(costs))
        self._unit = 0.0  # of the weights: the cost that one member of the sample stands for
        self._counted = np.zeros(len(costs))  # each example's weight in `_sum`
        self._sum = like.new_zeros((len(like), len(like)), dtype=features.dtype)  # its lower triangle
        self._step = block_rows(like.device, len(like))
        self.is_exact = True

    def update(self, curved: np.ndarray, width: float) -> None:
        """Factorise the Hessian, given a mask of shape (n,) of the curved examples and the width of the curved part."""
        weights = self._sample(self._costs * curved)
        changed = np.flatnonzero(weights != self._counted)
        members = np.flatnonzero(weights)
        if len(changed) < len(members):
            self._add(changed, (weights - self._counted)[changed])
        else:
            self._sum.zero_()
            self._add(members, weights[members])
        self._counted = weights

        matrix = self._sum.double() * (self._unit / width)
        diagonal = matrix.diagonal()
        diagonal[:-1] += 1
        if not len(members):  # nothing determines the bias; the line search will
            diagonal[-1:] += self._largest_cost / width
        damping = 10 * torch.finfo(self._sum.dtype).eps
        while True:
            self._factor, failed = torch.linalg.cholesky_ex(matrix)
            if not failed:
                break
            if not matrix.isfinite().all():
                raise InputError(OVERFLOW)
            diagonal.add_(damping * diagonal.abs().max())  # rounding has made it indefinite
            damping *= 10

    def double_sample(self) -> None:
        """Take twice as many examples from the next `update` on."""
        self._sample_size *= 2

    def solve(self, vector: Tensor) -> Tensor:
        """The inverse times a vector of shape (rank + 1,)."""
        half = torch.linalg.solve_triangular(self._factor, vector[:, None], upper=False)
        return torch.linalg.solve_triangular(self._factor.T, half, upper=True)[:, 0]

    def _sample(self, costs: np.ndarray) -> np.ndarray:
        """Weights whose expectation is `costs / _unit`. The unit moves seldom, so that the sample stays the same."""
        self.is_exact = int(np.count_nonzero(costs)) <= 1.5 * self._sample_size
        if self.is_exact:
            self._unit = self._largest_cost
            return costs / self._unit
        wanted = costs.sum() / self._sample_size
        if not wanted / 1.5 < self._unit < wanted * 1.5:
            self._unit = wanted
        chances = costs / self._unit
        return np.maximum(chances, 1) * (self._draws < chances)

    def _add(self, examples: np.ndarray, weights: np.ndarray) -> None:
        for first in range(0, len(examples), self._step):
            some = slice(first, first + self._step)
            rows = self._features.rows(examples[some])
            weighted = rows * torch.from_numpy(weights[some, None]).to(rows)
            for start in range(0, len(self._sum), PANEL):
                stop = start + PANEL
                self._sum[start:stop, :stop].addmm_(weighted[:, start:stop].T, rows[:, :stop])
