"""Kernels as operators: a tile of the Gram matrix, or its product with coefficients, on any device.

Everything is float64, which also keeps TF32 out. The coefficients of an SVM sum to zero, so adding a constant to a
kernel or moving the origin of the linear kernel changes only the bias. Both freedoms are spent on precision: the RBF
kernel is `exp(-gamma d) - 1`, and points are centred wherever the kernel allows it.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from milgpu.runtime.errors import InputError

KERNELS = ("rbf", "linear", "poly")


def tile_side(device: torch.device) -> int:
    return 512 if device.type == "cpu" else 4096  # within the cache; large enough to fill a GPU


@dataclass(frozen=True)
class Kernel:
    """`exp(-gamma |a - b|^2) - 1`, `a.b` or `(gamma a.b + coef0)^degree`.

    Under the name "precomputed", a `Gram` takes its points for the matrix itself.
    """

    name: str = "rbf"
    gamma: float = 1.0
    degree: int = 3
    coef0: float = 0.0

    def __post_init__(self) -> None:
        if self.name not in (*KERNELS, "precomputed"):
            raise InputError(f"kernel must be one of {', '.join(KERNELS)}, got {self.name!r}")

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        """The `(len(a), len(b))` matrix of kernel values."""
        return self.apply_(self.pairs(a, b))

    @property
    def lowered(self) -> float:
        """How far these values lie below those of the textbook kernel."""
        return float(self.name == "rbf")

    def paired(self, a: Tensor, b: Tensor) -> Tensor:
        """The value for each row of `a` with the same row of `b`."""
        return self.apply_(((a - b).square() if self.name == "rbf" else a * b).sum(1))

    def pairs(self, a: Tensor, b: Tensor) -> Tensor:
        """Squared distances or inner products: the part that does not depend on the parameters."""
        values = a @ b.T
        if self.name == "rbf":
            values.mul_(-2).add_(a.square().sum(1)[:, None]).add_(b.square().sum(1)).clamp_min_(0)
        return values

    def apply_(self, pairs: Tensor) -> Tensor:
        """Turn `pairs` into kernel values, in place."""
        if self.name == "rbf":
            return pairs.mul_(-self.gamma).expm1_()
        return pairs.mul_(self.gamma).add_(self.coef0).pow_(self.degree) if self.name == "poly" else pairs

    def product(self, a: Tensor, b: Tensor, coef: Tensor) -> Tensor:
        """`coef @ K(b, a)` for `coef` of shape `(..., len(b))`, in tiles of bounded size."""
        if self.name == "linear":
            return (coef @ b) @ a.T
        side, result = tile_side(a.device), coef.new_zeros((*coef.shape[:-1], len(a)))
        for i in range(0, len(a), side):
            for j in range(0, len(b), side):
                result[..., i : i + side] += coef[..., j : j + side] @ self(b[j : j + side], a[i : i + side])
        return result


@dataclass(frozen=True, eq=False)
class KernelExpansion:
    """The function `x -> sum_i coef[i] kernel(support[i], x - origin) + bias`, held in host arrays."""

    kernel: Kernel
    origin: np.ndarray
    support: np.ndarray
    coef: np.ndarray
    bias: float

    def __call__(self, x: Tensor) -> Tensor:
        origin, support, coef = (torch.tensor(a).to(x.device) for a in (self.origin, self.support, self.coef))
        return self.kernel.product(x.double() - origin, support, coef) + self.bias


class Points:
    """The `(n, d)` rows that a batch of problems shares. Their device picks the solver's back end."""

    def __init__(self, x: Tensor) -> None:
        self.x = x.detach().double()
        self.mean = self.x.mean(0)

    @cached_property
    def centred(self) -> Tensor:
        return self.x - self.mean

    @cached_property
    def variance(self) -> float:
        """The mean squared distance from the mean."""
        return float(self.centred.square().sum(1).mean())


@dataclass(frozen=True)
class Gram:
    """The matrix of a kernel over some points. It stores nothing: a back end decides what to keep."""

    points: Points
    kernel: Kernel

    def __len__(self) -> int:
        return len(self.points.x)

    @property
    def x(self) -> Tensor:
        return self.points.centred if self.kernel.name in ("rbf", "linear") else self.points.x

    # `base`, `expand` and `contract` let a `Gram` stand wherever a `MixedGram` can.
    @property
    def base(self) -> "Gram":
        return self

    def expand(self, beta: np.ndarray) -> np.ndarray:
        return beta

    def contract(self, values: np.ndarray, beta: np.ndarray) -> np.ndarray:
        return values

    def rows(self, index: Tensor) -> Tensor:
        return self.x[index] if self.kernel.name == "precomputed" else self.kernel(self.x[index], self.x)

    def bound(self) -> float:
        """An upper bound on the size of an entry; not finite if computing one would overflow."""
        kernel = self.kernel
        if kernel.name == "rbf":
            return 1.0 if math.isfinite(self.points.variance) else math.inf
        if kernel.name == "precomputed":
            return float(self.x.diagonal().abs().max())
        longest = self.x.square().sum(1).max()
        return float(
            longest if kernel.name == "linear" else (kernel.gamma * longest + abs(kernel.coef0)) ** kernel.degree
        )

    def product(self, beta: Tensor) -> Tensor:
        """`beta @ K` for `beta` of shape `(..., n)`."""
        return beta @ self.x if self.kernel.name == "precomputed" else self.kernel.product(self.x, self.x, beta)

    def expansion(self, beta: np.ndarray, bias: float) -> KernelExpansion:
        """The function that a solution defines. A linear one shrinks to its weight vector."""
        rows = np.flatnonzero(beta)
        support, coef = self.x[torch.from_numpy(rows).to(self.x.device)].cpu().numpy(), beta[rows]
        if self.kernel.name == "linear":
            support, coef = (coef @ support)[None], np.ones(1)
        mean = self.points.mean.cpu().numpy()
        origin = np.zeros_like(mean) if self.kernel.name == "poly" else mean
        return KernelExpansion(self.kernel, origin, support, coef, float(bias))
