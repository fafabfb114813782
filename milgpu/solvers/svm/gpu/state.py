"""A batch that is to be solved on a GPU, and the tensors that the kernels read and write for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from milgpu.runtime.device import has_tf32, memory_budget
from milgpu.runtime.monitor import Advance
from milgpu.solvers.kernels import Gram, tile_side
from milgpu.solvers.svm.batch import Batch, is_feasible

PICKS = 4  # rows that each stripe gives to a working set
ALIGNMENT = 16  # Triton would compile a kernel once for strides that are a multiple of this, and again for others
TARGET = 0.95  # of `tol`; the rest is left for the rounding of float32


class Request:
    """One call of the solver, and its results.

    Parameters
    ----------
    batch : Batch
    beta : ndarray of shape (problems, n)
        A feasible start. It is not changed.
    tol : float
        The KKT gap to get below.
    memory : int or None
        Bytes, on the device and on the host alike. None is the budget of each.
    advance : callable
        Called with the number of problems that have just finished.
    cache : dict or None
        Keeps the matrices for the next call.

    Attributes
    ----------
    beta : ndarray of shape (problems, n)
    products : ndarray of shape (problems, points)
        In the end, the exact `K expand(beta)`.
    on_device : bool ndarray of shape (problems,)
        The problems that are neither solved nor left to the CPU.
    matrices : dict from Gram to tensor
        Those that are stored on the device.
    tile_side : int
        Of the float64 tiles of kernel values, to suit the memory.
    """

    def __init__(
        self,
        batch: Batch,
        beta: np.ndarray,
        tol: float,
        memory: int | None,
        advance: Advance,
        cache: dict[Any, Any] | None,
    ) -> None:
        self.batch = batch
        self.beta = beta.copy()
        self.tol = tol
        self.advance = advance
        self.device = batch.grams[0].base.x.device
        self.n_rows = beta.shape[1]
        self.n_points = len(batch.grams[0].base)
        self.products = np.zeros((len(beta), self.n_points))
        self.on_device = np.ones(len(beta), bool)

        kept = {} if cache is None else cache
        self.matrices: dict[Gram, Tensor] = kept.setdefault("device", {})
        self.host_cache = None if cache is None else cache.setdefault("host", {})
        # The first call's budget holds for the later ones, whose free memory lacks what the cache has taken.
        self.memory: int = kept.setdefault("budget", memory_budget(self.device)) if memory is None else memory
        self.host_memory = memory_budget(torch.device("cpu")) if memory is None else memory
        self.tile_side = tile_side(self.device, self.memory)


@dataclass(frozen=True, eq=False)
class Part:
    """Some problems of a request, by their indices in its batch. A mask or indices of its own give a part of it."""

    request: Request
    problems: np.ndarray

    def __len__(self) -> int:
        return len(self.problems)

    def __getitem__(self, chosen: np.ndarray) -> "Part":
        return Part(self.request, self.problems[chosen])

    @cached_property
    def batch(self) -> Batch:
        """The batch of these problems alone."""
        return self.request.batch[self.problems]

    @cached_property
    def training_rows(self) -> np.ndarray:
        """The number of rows of each problem that are not held out."""
        return (self.batch.lo < self.batch.hi).sum(1)

    @property
    def beta(self) -> np.ndarray:
        """A copy of their coefficients, of shape (problems, n)."""
        return self.request.beta[self.problems]

    def multiply(self) -> None:
        """Bring the request's exact products up to date with its `beta`."""
        self.request.products[self.problems] = self.batch.products(self.beta, self.request.tile_side)

    def residual(self) -> np.ndarray:
        """The exact f, of shape (problems, n), as of the last `multiply`."""
        return self.batch.residual(self.beta, self.request.products[self.problems])

    def is_feasible(self) -> np.ndarray:
        """Whether each problem's `beta` is within its box and sums to zero."""
        return is_feasible(self.beta, self.batch.lo, self.batch.hi)

    def certify(self) -> "Part":
        """Report the feasible problems whose exact KKT gap is below `tol` as finished, and return the rest."""
        solved = self.is_feasible() & (self.batch.gap(self.beta, self.residual()) < self.request.tol)
        self.request.on_device[self.problems[solved]] = False
        self.request.advance(int(solved.sum()))
        return self[~solved]


def select(parts: Sequence[Part], indices: np.ndarray) -> Iterator[Part]:
    """The problems at some ascending indices, which count through all the parts."""
    start = 0
    for part in parts:
        own = indices[(start <= indices) & (indices < start + len(part))] - start
        if len(own):
            yield part[own]
        start += len(part)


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
