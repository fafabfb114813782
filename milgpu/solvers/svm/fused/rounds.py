"""Rounds of two-level SMO on a GPU. A round chooses a working set, solves it, and updates the residual."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from milgpu.runtime.compiling import launching
from milgpu.runtime.device import has_tf32
from milgpu.solvers.kernels import Gram
from milgpu.solvers.svm.fused.matrices import stored_matrices
from milgpu.solvers.svm.fused.requests import Part
from milgpu.solvers.svm.fused.state import State
from milgpu.solvers.svm.tuning import ROUNDS_PER_SYNC, WIDTH

WIDE = 1024  # rows of a working set without a stored matrix, as in cuML; it takes a quarter of the rounds of 256
STEPS_PER_ROW_IN_LAUNCH = 8  # the schedule's patience, so that most problems need one launch
# So that a launch ends well within a second, for Ctrl-C and a display's watchdog:
MOST_STEPS_IN_LAUNCH = 2**15
MOST_UPDATES_IN_LAUNCH = 2**27  # steps times rows


def load_kernels() -> ModuleType:
    """The module of the launches. It imports Triton."""
    from milgpu.solvers.svm.fused import triton_kernels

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
