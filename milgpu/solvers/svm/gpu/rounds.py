"""Rounds of two-level SMO on a GPU. A round chooses a working set, solves it, and updates the residual.

A stored Gram matrix is computed in float64, centred in feature space, and kept in float32. Centring changes the
residual by a constant, so no solution changes, and it saves the digits that float32 would lose.
"""

from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from milgpu.runtime.compiling import launching
from milgpu.solvers.kernels import Gram
from milgpu.solvers.mixtures import MixedGram
from milgpu.solvers.svm.batch import WIDTH, AnyGram
from milgpu.solvers.svm.gpu.state import Features, Part, State

WIDE = 1024  # rows of a working set without a stored matrix, as in cuML; it takes a quarter of the rounds of 256
ROUNDS_PER_SYNC = 4  # without a stored matrix, where the host launches each round
STEPS_PER_ROW_IN_LAUNCH = 8  # the schedule's patience, so that most problems need one launch
# So that a launch ends well within a second, for Ctrl-C and a display's watchdog:
MOST_STEPS_IN_LAUNCH = 2**15
MOST_UPDATES_IN_LAUNCH = 2**27  # steps times rows

LANDMARKS = 64  # points whose mean, in feature space, is the origin


def load_kernels() -> ModuleType:
    """The module of the launches. It imports Triton."""
    from milgpu.solvers.svm.gpu import triton_kernels

    return triton_kernels


class Rounds:
    """A way to run SMO on the problems of some parts.

    Attributes
    ----------
    state : State
    """

    state: State

    def run(self, active: np.ndarray) -> np.ndarray:
        """Take the problems `active` further, and return the state's `counts` of all, which is the one wait."""
        with launching(self.state.vectors.device):
            self._launch(load_kernels(), active)
        return self.state.counts.cpu().numpy().copy()

    def _launch(self, kernels: ModuleType, active: np.ndarray) -> None:
        raise NotImplementedError


class StoredRounds(Rounds):
    """For many problems: one launch, in which each runs its own rounds on a stored matrix and waits for no other."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.matrices = [matrix for part in parts for matrix in stored_matrices(part)]
        self.state = State.of(parts, WIDTH)

    def _launch(self, kernels: ModuleType, active: np.ndarray) -> None:
        matrices = [self.matrices[problem] for problem in active]
        most_steps = [
            min(STEPS_PER_ROW_IN_LAUNCH * n, MOST_STEPS_IN_LAUNCH, MOST_UPDATES_IN_LAUNCH // n)
            for n in map(len, matrices)
        ]
        kernels.run_stored(self.state, active.tolist(), matrices, most_steps)


class StreamedRounds(Rounds):
    """For large problems: four launches a round, over the whole card. No kernel row is ever written to memory."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.features = Features.of([gram.base for part in parts for gram in part.batch.grams])
        self.state = State.of(parts, WIDE)

    def _launch(self, kernels: ModuleType, active: np.ndarray) -> None:
        problems = torch.from_numpy(active).to(self.state.vectors.device)
        for _ in range(ROUNDS_PER_SYNC):
            kernels.choose(self.state, problems, len(self.features.x))
            kernels.compute_blocks(self.state, problems, self.features)
            kernels.solve_sets(self.state, problems)
            kernels.update(self.state, problems, self.features)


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
