"""The Gram matrix of examples that are convex combinations of points, in feature space."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from milgpu.solvers.kernels import Gram


@dataclass(frozen=True, eq=False)
class MixedGram:
    """`A K A'`, plus `extra` on its top left. It is never formed, so many of them can share one K.

    Example e is made of the points whose `owner` is e, with their `weights`, which sum to 1.
    """

    base: Gram
    owner: np.ndarray  # (points,)
    weights: np.ndarray  # (points,)
    extra: np.ndarray | None = None  # symmetric and positive semi-definite

    def __len__(self) -> int:
        return self._size

    @cached_property
    def _size(self) -> int:
        return int(self.owner.max()) + 1

    def expand(self, beta: np.ndarray) -> np.ndarray:
        """`A' beta`: the coefficients of the points."""
        return beta[self.owner] * self.weights

    def contract(self, values: np.ndarray, beta: np.ndarray) -> np.ndarray:
        """This matrix times `beta`, given `values = K expand(beta)`."""
        result = np.bincount(self.owner, self.weights * values, len(self))
        if self.extra is not None:
            result[: len(self.extra)] += self.extra @ beta[: len(self.extra)]
        return result

    def members(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The points that weigh in some distinct examples, each one's place among those, and its weight."""
        place = np.full(len(self), -1)
        place[examples] = np.arange(len(examples))
        points = np.flatnonzero((place[self.owner] >= 0) & (self.weights != 0))
        return points, place[self.owner[points]], self.weights[points]

    def add_extra(self, block: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
        if self.extra is not None:
            a, b = np.flatnonzero(rows < len(self.extra)), np.flatnonzero(columns < len(self.extra))
            block[np.ix_(a, b)] += self.extra[np.ix_(rows[a], columns[b])]

    def rows(self, index: Tensor) -> Tensor:
        """Distinct rows of the matrix, on the device."""
        examples, device = index.cpu().numpy(), index.device
        points, place, weights = self.members(examples)
        mixed = torch.zeros((len(examples), len(self.owner)), dtype=torch.float64, device=device)
        for start in range(0, len(points), 1024):  # products and segment sums repeat exactly on CUDA; scatters do not
            some = slice(start, start + 1024)
            mixing = (place[some] == np.arange(len(examples))[:, None]) * weights[some]
            mixed += torch.from_numpy(mixing).to(device) @ self.base.rows(torch.from_numpy(points[some]).to(device))
        order = np.argsort(self.owner, kind="stable")
        columns = mixed.T[torch.from_numpy(order).to(device)] * torch.from_numpy(self.weights[order, None]).to(device)
        lengths = torch.from_numpy(np.bincount(self.owner)).to(device)
        result = torch.segment_reduce(columns, "sum", lengths=lengths, unsafe=True).T.contiguous()
        if self.extra is not None:
            corner = np.zeros((len(examples), len(self.extra)))
            self.add_extra(corner, examples, np.arange(len(self.extra)))
            result[:, : len(self.extra)] += torch.from_numpy(corner).to(device)
        return result
