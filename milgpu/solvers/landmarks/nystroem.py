"""The Nystroem feature map: the projection of the kernel's feature space on the span of some landmarks.

With `K = L L'` the kernel matrix of the landmarks z, the features of a point x are `inverse(L) k(z, x)`. Williams and
Seeger, "Using the Nystroem method to speed up kernel machines", NIPS 2000.

A `LandmarkGram` says which Gram matrix a map approximates. Like a `Gram`, it stores nothing.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.linalg import lapack
from torch import Tensor

from milgpu.runtime.errors import InputError
from milgpu.runtime.limits import check_fits
from milgpu.runtime.threads import single_threaded_blas
from milgpu.solvers.kernels import Gram, Kernel, KernelExpansion, tile_side
from milgpu.solvers.svm import LARGEST_KERNEL_VALUE

# A landmark is dropped if the others span it but for this share of its squared norm in feature space.
LEAST_PIVOT = 1e-13
LEAST_PIVOT_OF_SPREAD = 1e-10
LEAST_EXPONENT = -50.0  # far below it, `exp` gives subnormal numbers, which are slow
OVERFLOW = "the kernel overflows; scale the features, or lower gamma or degree"

WIDTH_PER_ROOT_TOL = 16


class LandmarkSampler:
    """Draws landmarks from the distinct rows of a matrix.

    Rows are ranked by a random projection, and ranks are drawn. So the landmarks depend on which rows are on offer,
    and neither on their order nor on how often each occurs.

    Parameters
    ----------
    x : float64 tensor of shape (n, features)
    seed : int or None
    """

    def __init__(self, x: Tensor, seed: int | None) -> None:
        direction_seed, self._ranks_seed = np.random.SeedSequence(seed).spawn(2)
        direction = torch.from_numpy(np.random.default_rng(direction_seed).normal(size=x.shape[1])).to(x.device)
        # A matrix product may round equal rows differently.
        blocks = x.split(max(1, 2**18 // x.shape[1]))
        self._projections = torch.cat([(block * direction).sum(1) for block in blocks]).cpu().numpy()

    def draw(self, rows: np.ndarray, count: int) -> tuple[np.ndarray, float]:
        """Draw from some of the rows.

        Parameters
        ----------
        rows : int ndarray of shape (on offer,)
        count : int

        Returns
        -------
        landmarks : int ndarray of shape (m,)
            `count` of `rows`, or one for each distinct row if there are no more.
        coverage : float
            Their share of the distinct rows.
        """
        _, distinct = np.unique(self._projections[rows], return_index=True)
        if count >= len(distinct):
            return rows[distinct], 1.0
        drawn = np.random.default_rng(self._ranks_seed).choice(distinct, count, replace=False)
        return rows[drawn], count / len(distinct)


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """`x -> kernel(x - origin, landmarks) @ whitening + offset`.

    The last feature is the constant 1, whose weight is the bias. The others are centred on the landmarks.

    Attributes
    ----------
    kernel : Kernel
    origin : float64 tensor of shape (features,)
    landmarks : float64 tensor of shape (rank, features)
        Less the origin.
    whitening : float64 tensor of shape (rank, rank + 1)
        Upper triangular, with a last column of zeros.
    offset : float64 tensor of shape (rank + 1,)
    largest_value : float
        The largest absolute value of the kernel between two landmarks.
    float32_error : float
        An estimate of what features in float32 add to an SVM's scores, over `C sqrt(examples)`.
    """

    kernel: Kernel
    origin: Tensor
    landmarks: Tensor
    whitening: Tensor
    offset: Tensor
    largest_value: float
    float32_error: float

    @classmethod
    def of(cls, kernel: Kernel, points: Tensor, origin: Tensor) -> "FeatureMap":
        """Make the map on the span of some points. Those that the others span are dropped.

        Parameters
        ----------
        kernel : Kernel
        points : float64 tensor of shape (m, features)
        origin : float64 tensor of shape (features,)
            Subtracted from every point before the kernel sees it.

        Returns
        -------
        FeatureMap
        """
        check_fits("the kernel matrix of the landmarks", (len(points), len(points)), 8)
        points = points - origin
        landmarks = points
        if kernel.name == "linear" and len(points) >= points.shape[1]:
            landmarks = torch.eye(points.shape[1], dtype=points.dtype, device=points.device)  # these span everything
        matrix = kernel(landmarks, landmarks)
        among_points = matrix if landmarks is points else kernel(points, points)
        largest_value = float(among_points.abs().max())
        if not largest_value < LARGEST_KERNEL_VALUE:
            raise InputError(OVERFLOW)

        with single_threaded_blas():  # SciPy's threads would go on spinning, in the way of torch's
            kept, whitening = _whitening(matrix.cpu().numpy() + kernel.lowered)
        landmarks = landmarks[torch.from_numpy(kept).to(points.device)]
        padded = torch.from_numpy(np.pad(whitening, ((0, 0), (0, 1)))).to(points.device)
        offset = -kernel(points, landmarks).mean(0) @ padded
        offset[-1:] = 1

        # A kernel value's rounding reaches the gradient as it is, and each feature times its column of the whitening.
        rounding = torch.finfo(torch.float32).eps * largest_value
        if kernel.name == "rbf":  # a distance is a difference of squared norms
            rounding *= max(1.0, kernel.gamma * float(points.square().sum(1).mean()))
        float32_error = rounding + rounding**2 * float(np.square(whitening).sum())
        return cls(kernel, origin, landmarks, padded, offset, largest_value, float32_error)

    def __len__(self) -> int:
        """The number of features, the constant included."""
        return len(self.offset)

    def kernel_values(self, x: Tensor, out: Tensor) -> Tensor:
        """Write `kernel(x - origin, landmarks)` into `out`, in its precision, and return it."""
        x = (x - self.origin).to(out.dtype)
        landmarks = self.landmarks.to(out.dtype)
        if self.kernel.name != "rbf":
            return self.kernel.apply_(torch.mm(x, landmarks.T, out=out))
        # Two more columns make the whole exponent one matrix product.
        left = torch.cat([x, x.square().sum(1, keepdim=True), torch.ones_like(x[:, :1])], 1)
        if self.largest_value < 1 / 2:
            return torch.mm(left, self._exponents.to(out.dtype), out=out).clamp_(LEAST_EXPONENT, 0).expm1_()
        binary_exponents = (self._exponents / math.log(2)).to(out.dtype)  # `exp2` is several times as fast
        return torch.mm(left, binary_exponents, out=out).clamp_(LEAST_EXPONENT, 0).exp2_().sub_(1)

    @cached_property
    def _exponents(self) -> Tensor:
        z = self.landmarks
        columns = [2 * z, -torch.ones_like(z[:, :1]), -z.square().sum(1, keepdim=True)]
        return self.kernel.gamma * torch.cat(columns, 1).T

    def expansion(self, weights: np.ndarray) -> KernelExpansion:
        """The function `x -> weights . features(x)`, for `weights` of shape `(rank + 1,)`."""
        on_device = torch.from_numpy(weights).to(self.offset.device)
        support = self.landmarks
        coef = self.whitening @ on_device
        if self.kernel.name == "linear":
            support = (coef @ support)[None]
            coef = coef.new_ones(1)
        bias = float(self.offset @ on_device)
        return KernelExpansion(self.kernel, self.origin.cpu().numpy(), support.cpu().numpy(), coef.cpu().numpy(), bias)


def _whitening(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The landmarks that a pivoted Cholesky factorisation keeps, and the inverse of their upper triangular factor."""
    norms = np.sqrt(matrix.diagonal().clip(0))
    if not norms.any():  # every landmark is the origin of feature space, and any weight of it is harmless
        return np.zeros(1, np.int64), np.zeros((1, 1))
    norms[norms == 0] = 1
    cosines = matrix / norms / norms[:, None]
    least = max(LEAST_PIVOT, LEAST_PIVOT_OF_SPREAD * (1 - cosines.mean()))
    factor, pivots, rank, _ = lapack.dpstrf(cosines, tol=least)
    kept = pivots[:rank].astype(np.int64) - 1
    inverse, _ = lapack.dtrtri(np.triu(factor[:rank, :rank]))
    return kept, np.ascontiguousarray(inverse / norms[kept, None])


@dataclass(frozen=True, eq=False, kw_only=True)
class LandmarkGram(Gram):
    """A `Gram`, with the landmarks through which `solve_landmark_svm` sees it. It is equal only to itself.

    Parameters
    ----------
    points : Points
    kernel : Kernel
    landmarks : int ndarray of shape (m,)
        Indices of points.
    coverage : float
        The landmarks' share of the distinct training points.
    """

    landmarks: np.ndarray
    coverage: float

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def smoothing(self, tol: float) -> float:
        """The width, in units of score, over which the corner of the hinge is rounded.

        It is `16 sqrt(tol) (1 - coverage)`, and at least `tol`. Where the kernel is exact, so is the hinge, to `tol`.
        """
        return max(tol, WIDTH_PER_ROOT_TOL * math.sqrt(tol) * (1 - self.coverage))

    def feature_map(self) -> FeatureMap:
        """Factorise the landmarks' kernel matrix. The same landmarks give the same map."""
        chosen = self.points.x[torch.from_numpy(self.landmarks).to(self.points.x.device)]
        origin = chosen.mean(0) if self._is_centred() else torch.zeros_like(chosen[0])
        return FeatureMap.of(self.kernel, chosen, origin)

    def _is_centred(self) -> bool:
        return self.kernel.name != "poly"

    def kernel_rows(self, rows: slice | np.ndarray, feature_map: FeatureMap, out: Tensor) -> Tensor:
        """Write some rows' kernel values with the landmarks into `out`, of shape `(rows, rank)`, and return it."""
        x = self.points.x
        chosen = x[rows] if isinstance(rows, slice) else x[torch.from_numpy(rows).to(x.device)]
        return feature_map.kernel_values(chosen, out)


@dataclass(frozen=True, eq=False, kw_only=True)
class LandmarkSetGram(LandmarkGram):
    """The same for n sets of consecutive points. A set's features are the sum of its points', over its norm.

    Parameters
    ----------
    sizes : int ndarray of shape (n,)
    norms : float64 tensor of shape (n,)
    """

    sizes: np.ndarray
    norms: Tensor

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    def _is_centred(self) -> bool:
        return self.kernel.name == "rbf"  # moving the origin of the linear kernel would move each set by its size

    def kernel_rows(self, rows: slice | np.ndarray, feature_map: FeatureMap, out: Tensor) -> Tensor:
        x = self.points.x
        sets = np.arange(len(self))[rows]
        sizes = self.sizes[sets]
        owners = np.repeat(np.arange(len(sets)), sizes)
        members = np.arange(len(owners)) + (self._starts[sets] - (np.cumsum(sizes) - sizes))[owners]
        lowered = self.kernel.lowered
        step = tile_side(x.device)
        out.zero_()
        for start in range(0, len(members), step):
            some = x[torch.from_numpy(members[start : start + step]).to(x.device)]
            values = feature_map.kernel_values(some, out.new_empty((len(some), out.shape[1])))
            add_by_owner(out, values, owners[start : start + step])
        out.add_(torch.from_numpy(lowered * sizes[:, None]).to(out))
        return out.div_(self.norms[torch.from_numpy(sets).to(x.device), None]).sub_(lowered)


def add_by_owner(totals: Tensor, values: Tensor, owners: np.ndarray) -> None:
    """Add each row of `values` to the row of `totals` that `owners` names. `owners` rises in steps of 0 or 1."""
    if totals.device.type == "cpu":
        totals.index_add_(0, torch.from_numpy(owners), values)
    else:  # `index_add_` is not repeatable on CUDA
        lengths = torch.from_numpy(np.bincount(owners - owners[0])).to(totals.device)
        totals[owners[0] : owners[-1] + 1] += torch.segment_reduce(values, "sum", lengths=lengths, unsafe=True)
