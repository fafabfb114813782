"""A matrix that is nearly all zeros, such as the words of sentences, and what the learners ask of it."""

from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from milgpu.core.blocks import hash_factors
from milgpu.runtime.errors import InputError

SKETCH_WIDTH = 4
COMMON = 10.0  # times the mean variance, from which a feature is common


class SparseMatrix:
    """Compressed rows on the host. Products with tensors are written with `@`, and have gradients.

    Parameters
    ----------
    values : SciPy sparse matrix of any format, or array, of shape (rows, features)
        It is never changed.

    Attributes
    ----------
    csr : scipy.sparse.csr_array
        Of float32 or float64, with sorted indices and none twice.
    """

    device = torch.device("cpu")

    def __init__(self, values: Any) -> None:
        if values.dtype.kind not in "biuf":
            raise InputError(f"a sparse matrix must hold real numbers, not {values.dtype}")
        self.csr = scipy.sparse.csr_array(values, dtype=np.float32 if values.dtype == np.float32 else np.float64)
        if not self.csr.has_canonical_format:
            self.csr = self.csr.copy()
            self.csr.sum_duplicates()

    def __len__(self) -> int:
        return self.csr.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        """`(rows, features)`."""
        return self.csr.shape

    def __getitem__(self, rows: Any) -> "SparseMatrix":
        return SparseMatrix(self.csr[rows.numpy() if isinstance(rows, Tensor) else rows])

    def __matmul__(self, right: Tensor) -> Tensor:
        return _Product.apply(self.csr, right)

    def __rmatmul__(self, left: Tensor) -> Tensor:
        return _Product.apply(self.csr.T, left.t()).t().contiguous()

    def __truediv__(self, by_feature: Tensor) -> "SparseMatrix":
        values = self.csr.data / by_feature.numpy()[self.csr.indices]
        return SparseMatrix(scipy.sparse.csr_array((values, self.csr.indices, self.csr.indptr), self.shape))

    def dense(self) -> Tensor:
        """The tensor with the same values."""
        return torch.from_numpy(self.csr.toarray())

    def by_columns(self) -> scipy.sparse.csc_array:
        """A copy in compressed columns, in float32 with 32-bit indices, as growers of trees take it."""
        csc = self.csr.tocsc()
        parts = (csc.data.astype(np.float32), csc.indices.astype(np.int32), csc.indptr.astype(np.int32))
        return scipy.sparse.csc_array(parts, self.shape)

    def beside(self, columns: Tensor) -> "SparseMatrix":
        """This matrix, followed by some more columns, of shape (rows, columns)."""
        return SparseMatrix(scipy.sparse.hstack([self.csr, scipy.sparse.csr_array(columns.numpy())], "csr"))

    def counts(self) -> np.ndarray:
        """How many values of each feature are not zero, of shape (features,)."""
        return np.bincount(self.csr.indices[self.csr.data != 0], minlength=self.shape[1])

    def moments(self) -> tuple[Tensor, Tensor]:
        """Each feature's mean and variance, in float64. A constant's variance is exactly zero."""
        n_rows, width = self.shape
        feature = self.csr.indices
        mean = np.bincount(feature, self.csr.data, width) / n_rows
        n_absent = n_rows - np.bincount(feature, minlength=width)
        squares = np.bincount(feature, (self.csr.data - mean[feature]) ** 2, width) + n_absent * mean**2
        variance = np.where(squares > 1e-20 * n_rows * mean**2, squares / n_rows, 0.0)
        return torch.from_numpy(mean), torch.from_numpy(variance)

    def step_units(self) -> Tensor:
        """What a solver should divide each feature by: its deviation, but no less than a common one's.

        The penalty, and not the data, gives a rare feature's weight its curvature.
        """
        _, variance = self.moments()
        return (variance + COMMON * variance.mean()).sqrt().clamp_min(1e-150)

    def row_hashes(self) -> Tensor:
        """What `core.blocks.row_hashes` gives for the same rows in float32."""
        words = (self.csr.data.astype(np.float32) + np.float32(0)).view(np.uint32)
        totals = np.append(np.uint64(0), np.cumsum(words * hash_factors(self.shape[1])[self.csr.indices]))
        return torch.from_numpy(np.diff(totals[self.csr.indptr]).view(np.int64))


def sketch(x: Tensor | SparseMatrix) -> Tensor:
    """A few random mixtures of the features, which are equal for equal rows, and nearly never for any others."""
    rows = x if isinstance(x, SparseMatrix) else SparseMatrix(x.detach().cpu().double().numpy())
    return rows @ torch.from_numpy(np.random.default_rng(0).normal(size=(rows.shape[1], SKETCH_WIDTH)))


class _Product(torch.autograd.Function):
    """A SciPy matrix times a tensor on the host."""

    @staticmethod
    def forward(ctx: Any, matrix: Any, right: Tensor) -> Tensor:
        ctx.matrix = matrix
        return torch.from_numpy(matrix @ right.detach().numpy())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, _Product.apply(ctx.matrix.T, gradient)
