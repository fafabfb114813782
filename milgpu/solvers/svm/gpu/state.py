"""What the kernels read and write: a row of each tensor for each problem."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from milgpu.runtime.device import has_tf32
from milgpu.solvers.kernels import Gram
from milgpu.solvers.svm.gpu.requests import Part

PICKS = 4  # rows that each stripe gives to a working set
ALIGNMENT = 16  # Triton would compile a kernel once for strides that are a multiple of this, and again for others
TARGET = 0.95  # of `tol`; the rest is left for the rounding of float32


@dataclass(frozen=True)
class State:
    """Problems on their way to a solution. Short ones are padded with held-out rows.

    Attributes
    ----------
    vectors : float64 tensor of shape (problems, 4, rows)
        f, beta, lo and hi. The residual f is right only up to a constant, which no step depends on.
    tol : float64 tensor of shape (problems,)
    counts : int64 tensor of shape (problems, 3)
        The SMO steps so far, the rows moved so far, and the rows moved by the last round, which is 0 at the end.
    chosen : int32 tensor of shape (problems, width)
        The rows of the working set, and -1 in an empty slot.
    ranges : float64 tensor of shape (problems, 2, width / PICKS)
        The lowest and the highest score in each stripe of rows.
    block : float32 tensor of shape (problems, width, width)
        The Gram matrix of the working set.
    moved, change : int32 and float64 tensors of shape (problems, width)
        At their start, the rows that the last round moved, and by how much.
    """

    vectors: Tensor
    tol: Tensor
    counts: Tensor
    chosen: Tensor
    ranges: Tensor
    block: Tensor
    moved: Tensor
    change: Tensor

    @classmethod
    def of(cls, parts: Sequence[Part], width: int) -> "State":
        """The state of some parts' problems, one part after another, with the exact residual of their `beta`."""
        device = parts[0].request.device
        count = sum(map(len, parts))
        longest = max(part.request.n_rows for part in parts)
        vectors = np.zeros((count, 4, longest + -longest % ALIGNMENT))
        start = 0
        for part in parts:
            own = vectors[start : start + len(part), :, : part.request.n_rows]
            np.stack([part.residual(), part.beta, part.batch.lo, part.batch.hi], 1, out=own)
            start += len(part)
        tol = np.concatenate([np.full(len(part), TARGET * part.request.tol) for part in parts])
        return cls(
            torch.from_numpy(vectors).to(device),
            torch.from_numpy(tol).to(device),
            counts=torch.zeros((count, 3), dtype=torch.int64, device=device),
            chosen=torch.full((count, width), -1, dtype=torch.int32, device=device),
            ranges=torch.empty((count, 2, width // PICKS), dtype=torch.float64, device=device),
            block=torch.empty((count, width, width), dtype=torch.float32, device=device),
            moved=torch.empty((count, width), dtype=torch.int32, device=device),
            change=torch.empty((count, width), dtype=torch.float64, device=device),
        )

    @staticmethod
    def bytes_per_problem(n_rows: int, width: int) -> int:
        """With the float64 coefficients and products of its certificate."""
        return 4 * width**2 + 8 * 8 * n_rows

    @property
    def width(self) -> int:
        """The most rows of a working set."""
        return self.chosen.shape[1]

    def beta(self, problems: np.ndarray) -> np.ndarray:
        """Some problems' coefficients on the host, of shape (len(problems), rows)."""
        return self.vectors[:, 1].index_select(0, self._index(problems)).cpu().numpy()

    def count_free(self, problems: np.ndarray) -> np.ndarray:
        """The number of free rows of each of some problems."""
        _, beta, lo, hi = self.vectors.index_select(0, self._index(problems)).unbind(1)
        return ((lo < beta) & (beta < hi)).sum(1).cpu().numpy()

    def _index(self, problems: np.ndarray) -> Tensor:
        return torch.from_numpy(problems).to(self.vectors.device)


@dataclass(frozen=True)
class Features:
    """The points that some problems share, and each problem's kernel on them, all in float32.

    Attributes
    ----------
    x : tensor of shape (n, features)
        Scaled into the unit ball, so that nothing overflows.
    norms : tensor of shape (n,)
        Squared.
    parameters : tensor of shape (problems, 2)
        gamma, for the scaled points, and coef0.
    degree : int
        Of a polynomial kernel; 1 for the linear kernel, and 0 for RBF.
    tf32 : bool
        Whether the update takes each product of points as three in TF32, which keep nearly the digits of float32.
    """

    x: Tensor
    norms: Tensor
    parameters: Tensor
    degree: int
    tf32: bool

    @classmethod
    def of(cls, grams: Sequence[Gram]) -> "Features":
        """From Gram matrices that differ only in gamma and coef0."""
        first = grams[0]
        norms = first.x.square().sum(1)
        largest = float(norms.max()) or 1.0
        kernels = [gram.kernel for gram in grams]
        pairs = [(1.0, 0.0) if kernel.name == "linear" else (kernel.gamma, kernel.coef0) for kernel in kernels]
        parameters = torch.tensor([(min(gamma * largest, 1e30), coef0) for gamma, coef0 in pairs], dtype=torch.float32)
        return cls(
            (first.x / largest**0.5).float().contiguous(),
            (norms / largest).float(),
            parameters.to(first.x.device),
            degree={"rbf": 0, "linear": 1}.get(first.kernel.name, first.kernel.degree),
            tf32=has_tf32(first.x.device),
        )
