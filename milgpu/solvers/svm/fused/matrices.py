"""Gram matrices stored on the device: computed in float64, centred in feature space, and kept in float32.

Centring changes the residual by a constant, so no solution changes, and it saves the digits that float32 would lose.
"""

import numpy as np
import torch
from torch import Tensor

from milgpu.solvers.kernels import Gram
from milgpu.solvers.mixtures import MixedGram
from milgpu.solvers.svm.batch import AnyGram
from milgpu.solvers.svm.fused.requests import Part

LANDMARKS = 64  # points whose mean, in feature space, is the origin


def stored_matrices(part: Part) -> list[Tensor]:
    """Each problem's `(n, n)` matrix. The request keeps the matrices of points that this part uses, and no others."""
    kept = part.request.matrices
    needed = part.batch.by_base()
    for stale in kept.keys() - needed.keys():
        del kept[stale]
    for gram in needed:
        if gram not in kept:
            kept[gram] = centred_matrix(gram, part.request.tile_side**2)
    return [
        mixed_matrix(gram, kept[gram.base]) if isinstance(gram, MixedGram) else kept[gram] for gram in part.batch.grams
    ]


def own_bytes(gram: AnyGram) -> int:
    """What a problem stores besides the matrix of its points."""
    return 4 * len(gram) ** 2 if isinstance(gram, MixedGram) else 0


def centred_matrix(gram: Gram, tile_entries: int) -> Tensor:
    """The float32 matrix of a kernel over its points, of shape `(n, n)`, computed `tile_entries` at a time."""
    n = len(gram)
    device = gram.x.device
    landmarks = torch.arange(0, n, max(1, n // LANDMARKS), device=device)
    means = gram.rows(landmarks).mean(0)
    shift = means - means[landmarks].mean() / 2
    matrix = torch.empty((n, n), dtype=torch.float32, device=device)
    step = max(1, tile_entries // n)
    for start in range(0, n, step):
        stop = min(start + step, n)
        index = torch.arange(start, stop, device=device)
        matrix[start:stop] = gram.rows(index).sub_(shift).sub_(shift[start:stop, None])
    return matrix


def mixed_matrix(gram: MixedGram, of_points: Tensor) -> Tensor:
    """`A K A'` plus `extra`, of shape `(examples, examples)`, from the stored K."""

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(of_points.device)

    points, owners, weights = gram.members(np.arange(len(gram)))
    order = np.argsort(owners, kind="stable")
    members = on_device(points[order])
    shares = on_device(weights[order, None].astype(np.float32))
    lengths = on_device(np.bincount(owners, minlength=len(gram)))

    def mixed(rows: Tensor) -> Tensor:
        """`A rows`, by segment sums, which repeat exactly on CUDA; scatters do not."""
        return torch.segment_reduce(rows.index_select(0, members).mul_(shares), "sum", lengths=lengths, unsafe=True)

    matrix = mixed(mixed(of_points).T).contiguous()
    if gram.extra is not None:
        corner = len(gram.extra)
        matrix[:corner, :corner] += on_device(gram.extra.astype(np.float32))
    return matrix
