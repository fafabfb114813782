"""`BFGS` on a GPU: a step is six launches, and the host waits once in several steps.

A row stops on the device as soon as the host would have something to decide for it. So it takes just the steps that
it would on the CPU.
"""

from collections.abc import Sequence
from contextlib import suppress
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from milgpu.runtime.compiling import LaunchError, can_launch, give_up, launching
from milgpu.solvers.logistic.bfgs import BFGS, Goal
from milgpu.solvers.logistic.losses import LINKS
from milgpu.solvers.logistic.problems import LogisticResult, Problems, penalised

AGREEMENT = 1e-8  # of two evaluations, relative to 1 + their size; rounding parts them by about 1e-14
FLAT = 1e-8  # an estimate of the decrement, below which BFGS may have found it to be mere rounding


def load_kernels() -> ModuleType:
    """The module of the launches. It imports Triton."""
    from milgpu.solvers.logistic import triton_kernels

    return triton_kernels


def solver_for(problems: Problems) -> type[BFGS]:
    """`TritonBFGS` where its kernels know the loss and can run, and else `BFGS`."""
    device = problems.x.device
    return TritonBFGS if device.type != "cpu" and can_launch(device) and type(problems.loss) in LINKS else BFGS


def is_confirmed(problems: Problems, result: LogisticResult, values: np.ndarray, tol: float) -> bool:
    """Whether plain torch, in one evaluation, finds the objectives and the gradients that a `TritonBFGS` reported.

    If not, there is a warning, and no kernel is launched on that device again.
    """
    device = problems.x.device
    penalty = torch.tensor(problems.strength).to(device)[:, None] * problems.ridge
    loss = problems.loss_and_gradient(result.theta, problems.weights[problems.fold])
    objective, gradient = penalised(*loss, result.theta, penalty)
    decrement = (gradient.square() / (1 + penalty)).amax(1)  # standardised features have a curvature of about 1
    found = torch.stack([objective, gradient.abs().amax(1), decrement]).cpu().numpy()
    agree = np.isclose([values, result.gradient_norm], found[:2], rtol=AGREEMENT, atol=AGREEMENT).all(0)
    is_stationary = (result.gradient_norm <= tol) | (found[2] <= FLAT * (1 + found[0]))
    is_sound = agree & (is_stationary | ~result.converged)
    if not is_sound.all():
        give_up(device, f"{np.sum(~is_sound)} of {len(is_sound)} logistic fits by Triton failed their check")
    return bool(is_sound.all())


class TritonBFGS(BFGS):
    """A `BFGS` whose steps are Triton kernels around the two products with the design matrix."""

    steps_per_wait = 8
    _goals: Tensor | None = None  # (rows, 4): a `Goal`, and the steps taken towards it since the last `status`

    def advance(self, goals: Sequence[Goal]) -> None:
        device = self.theta.device
        if can_launch(device):
            on_device = torch.tensor([(*goal, 0) for goal in goals], dtype=torch.float64).to(device)
            with suppress(LaunchError):  # it has warned, and no row has moved
                for _ in range(max(goal.most_steps for goal in goals)):
                    self._triton_step(on_device)
                self._goals = on_device
                return
        super().advance(goals)

    def _triton_step(self, goals: Tensor) -> None:
        x = self.problems.x
        with launching(x.device):
            kernels = load_kernels()
            trial = kernels.try_step(self, goals)
            logits = trial @ x.T
            losses = kernels.expand(self.problems.loss, logits, self.weights)
            kernels.take_step(self, goals, trial, losses.sum(1), logits @ x)

    def status(self) -> list[tuple[float, float, float, int]]:
        if self._goals is None:
            return super().status()
        columns = torch.stack([self.value, self.gradient.abs().amax(1), self.decrement, self._goals[:, -1]], 1)
        self._goals = None
        # Every row has tried a step. Counting it, whatever a kernel says, lets `max_iter` end any fit.
        return [(value, norm, decrement, max(1, int(steps))) for value, norm, decrement, steps in columns.tolist()]
