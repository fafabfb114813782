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

from milgpu.errors import InputError

KERNELS = ("rbf", "linear", "poly")


@dataclass(frozen=True)
class Kernel:
    """`exp(-gamma |a - b|^2) - 1`, `a.b` or `(gamma a.b + coef0)^degree`."""

    name: str = "rbf"
    gamma: float = 1.0
    degree: int = 3
    coef0: float = 0.0

    def __post_init__(self) -> None:
        if self.name not in KERNELS:
            raise InputError(f"kernel must be one of {', '.join(KERNELS)}, got {self.name!r}")

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        """The `(len(a), len(b))` matrix of kernel values."""
        values = a @ b.T
        if self.name == "rbf":
            values.mul_(-2).add_(a.square().sum(1)[:, None]).add_(b.square().sum(1))
            return values.clamp_min_(0).mul_(-self.gamma).expm1_()
        if self.name == "poly":
            return values.mul_(self.gamma).add_(self.coef0).pow_(self.degree)
        return values

    def product(self, a: Tensor, b: Tensor, coef: Tensor) -> Tensor:
        """`coef @ K(b, a)` for `coef` of shape `(..., len(b))`, in tiles of bounded size."""
        if self.name == "linear":
            return (coef @ b) @ a.T
        side = 512 if a.device.type == "cpu" else 4096  # within the cache; large enough to fill a GPU
        result = coef.new_zeros((*coef.shape[:-1], len(a)))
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
        return self.points.x if self.kernel.name == "poly" else self.points.centred

    def bound(self) -> float:
        """An upper bound on the size of an entry; not finite if computing one would overflow."""
        kernel = self.kernel
        if kernel.name == "rbf":
            return 1.0 if math.isfinite(self.points.variance) else math.inf
        longest = self.x.square().sum(1).max()
        return float(
            longest if kernel.name == "linear" else (kernel.gamma * longest + abs(kernel.coef0)) ** kernel.degree
        )

    def product(self, beta: Tensor) -> Tensor:
        """`beta @ K` for `beta` of shape `(..., n)`."""
        return self.kernel.product(self.x, self.x, beta)

    def expansion(self, beta: np.ndarray, bias: float) -> KernelExpansion:
        """The function that a solution defines. A linear one shrinks to its weight vector."""
        rows = np.flatnonzero(beta)
        support, coef = self.x[torch.from_numpy(rows).to(self.x.device)].cpu().numpy(), beta[rows]
        if self.kernel.name == "linear":
            support, coef = (coef @ support)[None], np.ones(1)
        mean = self.points.mean.cpu().numpy()
        origin = np.zeros_like(mean) if self.kernel.name == "poly" else mean
        return KernelExpansion(self.kernel, origin, support, coef, float(bias))
