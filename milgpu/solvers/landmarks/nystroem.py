"""The Nystroem feature map, and the matrix of a problem's features as an operator.

The map is the projection of the kernel's feature space on the span of some landmarks.

With `K = L L'` the kernel matrix of the landmarks z, the features of a point x are `inverse(L) k(z, x)`. Williams and
Seeger, "Using the Nystroem method to speed up kernel machines", NIPS 2000.

A `LandmarkGram` says which Gram matrix a map approximates. Like a `Gram`, it stores nothing.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from scipy.linalg import lapack
from torch import Tensor

from milgpu.runtime.errors import InputError
from milgpu.runtime.limits import check_fits
from milgpu.runtime.threads import single_threaded_blas
from milgpu.solvers.kernels import Gram, Kernel, KernelExpansion, tile_side
from milgpu.solvers.mixtures import MixedGram
from milgpu.solvers.svm import LARGEST_KERNEL_VALUE

# A landmark is dropped if the others span it but for this share of its squared norm in feature space.
LEAST_PIVOT = 1e-13
LEAST_PIVOT_OF_SPREAD = 1e-10
LEAST_EXPONENT = -50.0  # far below it, `exp` gives subnormal numbers, which are slow
OVERFLOW = "the kernel overflows; scale the features, or lower gamma or degree"

WIDTH_PER_ROOT_TOL = 16
PANEL = 128  # columns of a triangular or symmetric product that are computed at once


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


def block_rows(device: torch.device, width: int) -> int:
    """How many rows of features to work on at once: few enough for a CPU's cache, or enough to keep a GPU busy."""
    return max(256, (2**20 if device.type == "cpu" else tile_side(device) ** 2) // width)


class Features(Protocol):
    """A matrix F of shape (n, rank + 1). Vectors are float64, whatever the precision of F."""

    dtype: torch.dtype

    def scores(self, weights: Tensor) -> Tensor:
        """`weights @ F'`: from (problems, rank + 1) to (problems, n)."""

    def combine(self, beta: Tensor) -> Tensor:
        """`beta @ F`: from (problems, n) to (problems, rank + 1)."""

    def rows(self, index: np.ndarray) -> Tensor:
        """`F[index]`, for ascending indices."""


class StoredFeatures:
    """Features that are held whole, in a tensor of shape (n, rank + 1)."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix
        self.dtype = matrix.dtype
        self._step = 4 * block_rows(matrix.device, matrix.shape[1])  # a longer sum loses too many digits in float32

    def scores(self, weights: Tensor) -> Tensor:
        return (self.matrix @ weights.to(self.dtype).T).T.double()

    def combine(self, beta: Tensor) -> Tensor:
        total = beta.new_zeros((len(beta), self.matrix.shape[1]))
        for start in range(0, len(self.matrix), self._step):
            some = slice(start, start + self._step)
            total += beta[:, some].to(self.dtype) @ self.matrix[some]
        return total

    def rows(self, index: np.ndarray) -> Tensor:
        return self.matrix.index_select(0, torch.from_numpy(index).to(self.matrix.device))


class PointFeatures:
    """The features of a Gram matrix's rows. The first are stored; the rest are computed for each product.

    Those are never whitened for a product: the vector is, which costs next to nothing.

    Parameters
    ----------
    gram : LandmarkGram
    feature_map : FeatureMap
    dtype : torch.dtype
    memory : int
        Bytes for the stored rows.
    """

    def __init__(self, gram: LandmarkGram, feature_map: FeatureMap, dtype: torch.dtype, memory: int) -> None:
        self.gram = gram
        self.map = feature_map
        self.dtype = dtype
        self._whitening = feature_map.whitening.to(dtype)
        self._offset = feature_map.offset.to(dtype)
        self._step = block_rows(self._offset.device, max(len(feature_map), len(feature_map.origin)))
        self._buffer = self._offset.new_empty((min(self._step, len(gram)), len(feature_map.landmarks)))
        self._n_stored = min(len(gram), memory // (len(feature_map) * dtype.itemsize))
        self._stored = StoredFeatures(self._offset.new_empty((self._n_stored, len(feature_map))))
        for rows in self._slices(0, self._n_stored):
            self._whiten(self._kernel_rows(rows), self._stored.matrix[rows])

    def _slices(self, start: int, stop: int) -> Iterator[slice]:
        return (slice(first, min(first + self._step, stop)) for first in range(start, stop, self._step))

    def _kernel_rows(self, rows: slice | np.ndarray) -> Tensor:
        """They are valid until the next call."""
        count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        return self.gram.kernel_rows(rows, self.map, self._buffer[:count])

    def _whiten(self, values: Tensor, out: Tensor) -> None:
        for start in range(0, len(self.map), PANEL):
            stop = start + PANEL
            torch.mm(values[:, :stop], self._whitening[:stop, start:stop], out=out[:, start:stop])
        out.add_(self._offset)

    def scores(self, weights: Tensor) -> Tensor:
        if self._n_stored == len(self.gram):
            return self._stored.scores(weights)
        scores = weights.new_empty((len(weights), len(self.gram)))
        scores[:, : self._n_stored] = self._stored.scores(weights)
        coef = (weights @ self.map.whitening.T).to(self.dtype)
        for rows in self._slices(self._n_stored, len(self.gram)):
            scores[:, rows] = (self._kernel_rows(rows) @ coef.T).T
        scores[:, self._n_stored :] += (weights @ self.map.offset)[:, None]
        return scores

    def combine(self, beta: Tensor) -> Tensor:
        total = self._stored.combine(beta[:, : self._n_stored])
        if self._n_stored == len(self.gram):
            return total
        needed = self._n_stored + np.flatnonzero(beta[:, self._n_stored :].any(0).cpu().numpy())
        beta = beta[:, torch.from_numpy(needed).to(beta.device)]
        sums = beta.new_zeros((len(beta), len(self.map.landmarks)))
        for some in self._slices(0, len(needed)):
            sums += beta[:, some].to(self.dtype) @ self._kernel_rows(needed[some])
        return total + sums @ self.map.whitening + beta.sum(1, keepdim=True) * self.map.offset

    def rows(self, index: np.ndarray) -> Tensor:
        n_stored = int(np.searchsorted(index, self._n_stored))
        if n_stored == len(index):
            return self._stored.rows(index)
        result = self._offset.new_empty((len(index), len(self.map)))
        result[:n_stored] = self._stored.rows(index[:n_stored])
        for some in self._slices(n_stored, len(index)):
            self._whiten(self._kernel_rows(index[some]), result[some])
        return result


class MixedFeatures:
    """The features of examples that are convex combinations of points.

    Parameters
    ----------
    base : PointFeatures
    gram : MixedGram
        It has no `extra`.
    """

    def __init__(self, base: PointFeatures, gram: MixedGram) -> None:
        self.base = base
        self.gram = gram
        self.dtype = base.dtype

    def scores(self, weights: Tensor) -> Tensor:
        gram = self.gram
        values = self.base.scores(weights)
        mixed = [np.bincount(gram.owner, gram.weights * row, len(gram)) for row in values.cpu().numpy()]
        return torch.from_numpy(np.stack(mixed)).to(values.device)

    def combine(self, beta: Tensor) -> Tensor:
        expanded = np.stack([self.gram.expand(row) for row in beta.cpu().numpy()])
        return self.base.combine(torch.from_numpy(expanded).to(beta.device))

    def rows(self, index: np.ndarray) -> Tensor:
        points, owners, weights = self.gram.members(index)
        feature_map = self.base.map
        result = feature_map.offset.new_zeros((len(index), len(feature_map)), dtype=self.dtype)
        by_owner = np.argsort(owners, kind="stable")
        step = block_rows(result.device, len(feature_map))
        for start in range(0, len(points), step):
            some = by_owner[start : start + step]
            ascending = np.sort(some)
            order = torch.from_numpy(np.searchsorted(ascending, some)).to(result.device)
            values = self.base.rows(points[ascending])[order]
            add_by_owner(result, values.mul_(torch.from_numpy(weights[some, None]).to(values)), owners[some])
        return result
