"""Kernels as operators: a tile of the Gram matrix, or its product with coefficients, on any device.

Everything is float64, which also keeps TF32 out. The coefficients of an SVM sum to zero, so adding a constant to a
kernel or moving the origin of the linear kernel changes only the bias. Both freedoms are used to gain precision: the
RBF kernel is `exp(-gamma d) - 1`, and points are centred wherever the kernel allows it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from milgpu.core.registry import storable
from milgpu.runtime.device import memory_budget
from milgpu.runtime.errors import InputError

KERNELS = ("rbf", "linear", "poly")
SMALLEST_SIDE = 512  # of a tile, which then fits a CPU's cache
LARGEST_SIDE = 4096  # which keeps a GPU busy
TILES_IN_BUDGET = 16  # a few tiles are alive at once, beside what a solver stores


def tile_side(device: torch.device, memory: int | None = None) -> int:
    """The side of a square float64 tile of kernel values. On a GPU it shrinks with `memory`, by default its budget.

    It is a power of two, so that a small change in the free memory seldom changes the order of a sum.
    """
    if device.type == "cpu":
        return SMALLEST_SIDE
    tile_bytes = (memory_budget(device) if memory is None else memory) // TILES_IN_BUDGET
    side = LARGEST_SIDE
    while side > SMALLEST_SIDE and 8 * side**2 > tile_bytes:
        side //= 2
    return side


@storable("Kernel")
@dataclass(frozen=True)
class Kernel:
    """A kernel function. Its fields are part of the model file format.

    Parameters
    ----------
    name : {"rbf", "linear", "poly", "precomputed"}, default "rbf"
        `exp(-gamma |a - b|^2) - 1`, `a.b` or `(gamma a.b + coef0)^degree`. With "precomputed", the points of a `Gram`
        are the kernel matrix itself.
    gamma : float, default 1.0
        For "rbf" and "poly".
    degree : int, default 3
        For "poly".
    coef0 : float, default 0.0
        For "poly".
    """

    name: str = "rbf"
    gamma: float = 1.0
    degree: int = 3
    coef0: float = 0.0

    def __post_init__(self) -> None:
        if self.name not in (*KERNELS, "precomputed"):
            raise InputError(f"kernel must be one of {', '.join(KERNELS)}, got {self.name!r}")

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        """The `(m, n)` matrix of kernel values, for `a` of shape `(m, features)` and `b` of shape `(n, features)`."""
        return self.apply_(self.pairs(a, b))

    @property
    def lowered(self) -> float:
        """The constant to add to these values to get the textbook kernel: 1 for RBF, and 0 otherwise."""
        return float(self.name == "rbf")

    def paired(self, a: Tensor, b: Tensor) -> Tensor:
        """The `(n,)` values `k(a[i], b[i])`, for `a` and `b` of shape `(n, features)`."""
        if self.name == "rbf":
            return self.apply_((a - b).square().sum(1))
        return self.apply_((a * b).sum(1))

    def pairs(self, a: Tensor, b: Tensor) -> Tensor:
        """The `(len(a), len(b))` squared distances (RBF) or inner products, which do not depend on the parameters."""
        if self.name != "rbf":
            return a @ b.T
        values = torch.addmm(b.square().sum(1), a, b.T, alpha=-2)
        return values.add_(a.square().sum(1)[:, None]).clamp_min_(0)

    def apply_(self, pairs: Tensor) -> Tensor:
        """Turn the result of `pairs`, of any shape, into kernel values in place, and return it."""
        if self.name == "rbf":
            return pairs.mul_(-self.gamma).expm1_()
        if self.name == "poly":
            return pairs.mul_(self.gamma).add_(self.coef0).pow_(self.degree)
        return pairs

    def product(self, a: Tensor, b: Tensor, coef: Tensor, side: int | None = None) -> Tensor:
        """Compute `coef @ K(b, a)` in tiles of bounded size.

        Parameters
        ----------
        a : tensor of shape (m, features)
        b : tensor of shape (n, features)
        coef : tensor of shape (..., n)
        side : int, optional
            Of a tile. The default is the device's `tile_side`.

        Returns
        -------
        tensor of shape (..., m)
        """
        if self.name == "linear":
            return (coef @ b) @ a.T
        side = side or tile_side(a.device)
        tile: Callable[[Tensor, Tensor], Tensor] = self
        if self.name == "rbf" and a.device.type != "cpu":  # there each pass over a tile goes through the main memory
            a, b = _exponent_factors(a, b, self.gamma)
            tile = _rbf_of_factors
        result = coef.new_zeros((*coef.shape[:-1], len(a)))
        for i in range(0, len(a), side):
            for j in range(0, len(b), side):
                result[..., i : i + side] += coef[..., j : j + side] @ tile(b[j : j + side], a[i : i + side])
        return result


def _exponent_factors(a: Tensor, b: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """The rows of `a` and `b` with two more columns, so that the inner product of a pair is `-gamma |a - b|^2`."""
    left = torch.cat([a, a.square().sum(1, keepdim=True), a.new_ones((len(a), 1))], 1)
    right = torch.cat([b, b.new_full((len(b), 1), -0.5), b.square().sum(1, keepdim=True) / -2], 1)
    return left, right.mul_(2 * gamma)


def _rbf_of_factors(left: Tensor, right: Tensor) -> Tensor:
    """The RBF kernel of some rows of `_exponent_factors`, in two passes over the tile where `Kernel` takes five."""
    return (left @ right.T).clamp_max_(0).expm1_()


@storable("KernelExpansion")
@dataclass(frozen=True, eq=False)
class KernelExpansion:
    """The decision function `x -> sum_i coef[i] kernel(support[i], x - origin) + bias`, held in NumPy arrays.

    Its fields are part of the model file format.

    Parameters
    ----------
    kernel : Kernel
    origin : ndarray of shape (features,)
        The point on which the training rows were centred.
    support : ndarray of shape (support vectors, features)
        Already centred.
    coef : ndarray of shape (support vectors,)
    bias : float
    """

    kernel: Kernel
    origin: np.ndarray
    support: np.ndarray
    coef: np.ndarray
    bias: float

    def __call__(self, x: Tensor) -> Tensor:
        """The `(rows,)` float64 values at `x` of shape `(rows, features)`, on its device."""
        origin = torch.tensor(self.origin).to(x.device)
        support = torch.tensor(self.support).to(x.device)
        coef = torch.tensor(self.coef).to(x.device)
        return self.kernel.product(x.double() - origin, support, coef) + self.bias


class Points:
    """The rows that a batch of problems shares.

    Parameters
    ----------
    x : tensor of shape (n, features)
        Its device picks the solver's back end.

    Attributes
    ----------
    x : float64 tensor of shape (n, features)
    mean : float64 tensor of shape (features,)
    """

    def __init__(self, x: Tensor) -> None:
        self.x = x.detach().double()
        self.mean = self.x.mean(0)

    def take(self, rows: np.ndarray) -> "Points":
        """Some of the points. They keep this `mean`, so that their Gram matrices are parts of those of all."""
        taken = Points(self.x[torch.from_numpy(rows).to(self.x.device)])
        taken.mean = self.mean
        return taken

    @cached_property
    def centred(self) -> Tensor:
        """`x - mean`, of shape `(n, features)`."""
        return self.x - self.mean

    @cached_property
    def squared_distances(self) -> np.ndarray:
        """Each point's squared distance from the mean, on the host."""
        return self.centred.square().sum(1).cpu().numpy()

    @cached_property
    def variance(self) -> float:
        """The mean squared distance from the mean."""
        return float(self.centred.square().sum(1).mean())


@dataclass(frozen=True)
class Gram:
    """The `(n, n)` matrix K of a kernel over n points. It stores nothing: a back end decides what to keep.

    Two are equal if they have equal kernels and the same `Points` object. `base`, `expand` and `contract` let a `Gram`
    stand wherever a `MixedGram` can.

    Parameters
    ----------
    points : Points
    kernel : Kernel
    """

    points: Points
    kernel: Kernel

    def __len__(self) -> int:
        return len(self.points.x)

    @property
    def x(self) -> Tensor:
        """The `(n, features)` points as the kernel sees them: centred, if it is RBF or linear."""
        return self.points.centred if self.kernel.name in ("rbf", "linear") else self.points.x

    @property
    def base(self) -> "Gram":
        """The Gram matrix of the points, which is this one."""
        return self

    def expand(self, beta: np.ndarray) -> np.ndarray:
        """The `(n,)` coefficients of the points, which are `beta` itself."""
        return beta

    def contract(self, values: np.ndarray, beta: np.ndarray) -> np.ndarray:
        """The `(n,)` product `K beta`, which is `values` itself."""
        return values

    def rows(self, index: Tensor) -> Tensor:
        """`K[index]`, of shape `(len(index), n)`."""
        if self.kernel.name == "precomputed":
            return self.x[index]
        return self.kernel(self.x[index], self.x)

    def bound(self) -> float:
        """An upper bound on the absolute value of an entry; not finite if computing one would overflow."""
        kernel = self.kernel
        if kernel.name == "rbf":
            return 1.0 if math.isfinite(self.points.variance) else math.inf
        if kernel.name == "precomputed":
            return float(self.x.diagonal().abs().max())
        max_squared_norm = self.x.square().sum(1).max()
        if kernel.name == "linear":
            return float(max_squared_norm)
        return float((kernel.gamma * max_squared_norm + abs(kernel.coef0)) ** kernel.degree)

    def product(self, beta: Tensor, index: Tensor | None = None, side: int | None = None) -> Tensor:
        """`beta @ K[index]`, of shape `(..., n)`. The default is all rows; `side` is as in `Kernel.product`."""
        rows = self.x if index is None else self.x[index]
        if self.kernel.name == "precomputed":
            return beta @ rows
        return self.kernel.product(self.x, rows, beta, side)

    def expansion(self, beta: np.ndarray, bias: float) -> KernelExpansion:
        """Make the decision function of a solution.

        Parameters
        ----------
        beta : ndarray of shape (n,)
            Signed dual coefficients.
        bias : float

        Returns
        -------
        KernelExpansion
            It keeps only the support vectors, or for a linear kernel only the weight vector.
        """
        rows = np.flatnonzero(beta)
        support = self.x[torch.from_numpy(rows).to(self.x.device)].cpu().numpy()
        coef = beta[rows]
        if self.kernel.name == "linear":
            support = (coef @ support)[None]
            coef = np.ones(1)
        mean = self.points.mean.cpu().numpy()
        origin = np.zeros_like(mean) if self.kernel.name == "poly" else mean
        return KernelExpansion(self.kernel, origin, support, coef, float(bias))
