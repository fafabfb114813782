"""Gram matrices that a Nystroem map approximates. Like `Gram`, they store nothing."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from milgpu.solvers.kernels import Gram, tile_side
from milgpu.solvers.landmarks.nystroem import FeatureMap

WIDTH_PER_ROOT_TOL = 16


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
