"""`Descent` on a GPU: a step is six launches, and the host waits once in several steps.

A row stops on the device as soon as the ladder would have something to decide for it. So it takes just the steps that
it would on the CPU.
"""

from collections.abc import Sequence
from contextlib import suppress
from types import ModuleType

import torch
from torch import Tensor

from milgpu.solvers.launching import LaunchError, can_launch, launching
from milgpu.solvers.logistic.descent import Descent, Goal
from milgpu.solvers.logistic.losses import InstanceLoss, MeanLoss, NoisyOrLoss, SoftmaxLoss
from milgpu.solvers.logistic.problems import Problems

LINKS = {InstanceLoss: "none", NoisyOrLoss: "noisy_or", MeanLoss: "mean", SoftmaxLoss: "softmax"}


def load_kernels() -> ModuleType:
    """The module of the launches. It imports Triton."""
    from milgpu.solvers.logistic import triton_kernels

    return triton_kernels


def descent_for(problems: Problems) -> type[Descent]:
    """`FusedDescent` where its kernels know the loss and can run, and else `Descent`."""
    device = problems.x.device
    return FusedDescent if device.type != "cpu" and can_launch(device) and type(problems.loss) in LINKS else Descent


class FusedDescent(Descent):
    """A `Descent` whose steps are Triton kernels around the two products with the design matrix."""

    steps_per_wait = 8
    _goals: Tensor | None = None  # (rows, 4): a `Goal`, and the steps taken towards it since the last `status`

    def advance(self, goals: Sequence[Goal]) -> None:
        device = self.theta.device
        if can_launch(device):
            on_device = torch.tensor([(*goal, 0) for goal in goals], dtype=torch.float64).to(device)
            with suppress(LaunchError):  # it has warned, and no row has moved
                for _ in range(max(goal.most_steps for goal in goals)):
                    self._fused_step(on_device)
                self._goals = on_device
                return
        super().advance(goals)

    def _fused_step(self, goals: Tensor) -> None:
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
        return [(value, norm, decrement, int(steps)) for value, norm, decrement, steps in columns.tolist()]
