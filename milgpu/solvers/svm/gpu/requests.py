"""A batch that is to be solved on a GPU, and parts of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from milgpu.runtime.device import memory_budget
from milgpu.runtime.monitor import Advance
from milgpu.solvers.kernels import Gram, tile_side
from milgpu.solvers.svm.batch import Batch, is_feasible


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
