"""The Gram matrix of examples that are convex combinations of points, in feature space."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from milgpu.solvers.kernels import Gram, KernelExpansion


@dataclass(frozen=True, eq=False)
class MixedGram:
    """The `(examples, examples)` matrix `A K A'`, where row e of A holds the weights of example e's points.

    It need not be formed, so many of them can share one K.

    Parameters
    ----------
    base : Gram
        K, the Gram matrix of the points.
    owner : int ndarray of shape (points,)
        The example that each point belongs to.
    weights : ndarray of shape (points,)
        They sum to 1 within each example.
    extra : ndarray of shape (m, m), optional
        Added to the top left corner. It must be symmetric and positive semi-definite.
    """

    base: Gram
    owner: np.ndarray
    weights: np.ndarray
    extra: np.ndarray | None = None

    def __len__(self) -> int:
        return self._size

    @cached_property
    def _size(self) -> int:
        return int(self.owner.max()) + 1

    def expand(self, beta: np.ndarray) -> np.ndarray:
        """`A' beta`: the `(points,)` coefficients of the points, from the `(examples,)` ones of the examples."""
        return beta[self.owner] * self.weights

    def expansion(self, beta: np.ndarray, bias: float) -> KernelExpansion:
        """The decision function of a solution whose `(examples,)` coefficients are `beta`."""
        return self.base.expansion(self.expand(beta), bias)

    def contract(self, values: np.ndarray, beta: np.ndarray) -> np.ndarray:
        """This matrix times `beta`, of shape `(examples,)`, given the `(points,)` product `values = K expand(beta)`."""
        result = np.bincount(self.owner, self.weights * values, len(self))
        if self.extra is not None:
            result[: len(self.extra)] += self.extra @ beta[: len(self.extra)]
        return result

    def members(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """List the points that have a non-zero weight in some examples.

        Parameters
        ----------
        examples : int ndarray of shape (chosen,)
            Distinct indices of examples.

        Returns
        -------
        points : int ndarray of shape (members,)
        owners : int ndarray of shape (members,)
            The index, into `examples`, of each point's example.
        weights : ndarray of shape (members,)
        """
        index = np.full(len(self), -1)
        index[examples] = np.arange(len(examples))
        points = np.flatnonzero((index[self.owner] >= 0) & (self.weights != 0))
        return points, index[self.owner[points]], self.weights[points]

    def add_extra(self, block: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
        """Add, in place, the entries of `extra` that fall in a block of shape `(len(rows), len(columns))`."""
        if self.extra is not None:
            i = np.flatnonzero(rows < len(self.extra))
            j = np.flatnonzero(columns < len(self.extra))
            block[np.ix_(i, j)] += self.extra[np.ix_(rows[i], columns[j])]

    def rows(self, index: Tensor) -> Tensor:
        """The `(len(index), examples)` rows of the matrix for distinct indices, on the device of `index`.

        They come from matrix products and segment sums, which are deterministic on CUDA; scatters are not.
        """

        def on_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(index.device)

        examples = index.cpu().numpy()
        points, owners, weights = self.members(examples)
        mixed = torch.zeros((len(examples), len(self.owner)), dtype=torch.float64, device=index.device)  # A[index] K
        step = min(max(len(examples), 64), 1024)  # so that a caller that asks for few rows needs little memory
        for start in range(0, len(points), step):
            chunk = slice(start, start + step)
            mixing = (owners[chunk] == np.arange(len(examples))[:, None]) * weights[chunk]
            mixed += on_device(mixing) @ self.base.rows(on_device(points[chunk]))

        # Multiply by A': sum the weighted columns of each example.
        order = np.argsort(self.owner, kind="stable")
        columns = mixed.T[on_device(order)] * on_device(self.weights[order, None])
        lengths = on_device(np.bincount(self.owner))
        result = torch.segment_reduce(columns, "sum", lengths=lengths, unsafe=True).T.contiguous()

        if self.extra is not None:
            corner = np.zeros((len(examples), len(self.extra)))
            self.add_extra(corner, examples, np.arange(len(self.extra)))
            result[:, : len(self.extra)] += on_device(corner)
        return result
