"""Adam (Kingma and Ba, ICLR 2015) for a stack. Each model has its own learning rate, L2 penalty and count of steps."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# Torch's defaults, which a `Trainer` uses.
BETA_1 = 0.9
BETA_2 = 0.999
EPSILON = 1e-8

N_COEFFICIENTS = 5  # of each model, in a step


class StackedAdam:
    """Continues the work of several `torch.optim.Adam`, in a number of operations that does not depend on theirs.

    Their states become views of this one's, so they can be checkpointed once the scheduled steps have been taken.

    Parameters
    ----------
    weights : tensor of shape (models, weights)
        They are updated in place.
    optimizers : sequence of torch.optim.Adam
        One for each model, with its parameters in the same order.
    """

    def __init__(self, weights: Tensor, optimizers: Sequence[torch.optim.Adam]) -> None:
        self.weights = weights
        self.means = torch.zeros_like(weights)
        self.squares = torch.zeros_like(weights)
        groups = [optimizer.param_groups[0] for optimizer in optimizers]
        self.lr = np.array([group["lr"] for group in groups], np.float64)
        self.weight_decay = np.array([group["weight_decay"] for group in groups], np.float64)
        self.taken = np.zeros(len(optimizers), np.float32)  # steps; torch counts them in this type
        for model, optimizer in enumerate(optimizers):
            self._adopt(model, optimizer)

    def _adopt(self, model: int, optimizer: torch.optim.Adam) -> None:
        """Move an optimizer's state into this one's."""
        parameters = optimizer.param_groups[0]["params"]
        self.taken[model] = float(optimizer.state[parameters[0]].get("step", 0))
        counter = torch.from_numpy(self.taken)[model]
        for name, moments in (("exp_avg", self.means), ("exp_avg_sq", self.squares)):
            for parameter, moment in zip(parameters, shaped_like(parameters, moments[model]), strict=True):
                state = optimizer.state[parameter]
                if name in state:
                    moment.copy_(state[name])
                state.update({name: moment, "step": counter})

    def schedule(self, active: np.ndarray) -> Tensor:
        """Count some steps as taken, and give their coefficients.

        Parameters
        ----------
        active : bool ndarray of shape (steps, models)
            Whether a step ends one of a model's batches. If not, the step leaves it as it is.

        Returns
        -------
        tensor of shape (steps, N_COEFFICIENTS, models, 1)
            On the host. Each row is for one call of `step`.
        """
        taken = self.taken + active.cumsum(0)
        self.taken[:] = taken[-1]
        taken = taken.clip(1)  # a model may be idle before its first step
        coefficients = np.broadcast_arrays(
            self.weight_decay,
            active * (1 - BETA_1),
            active * (1 - BETA_2),
            active * self.lr / (1 - BETA_1**taken),
            1 / np.sqrt(1 - BETA_2**taken),
        )
        return torch.from_numpy(np.stack(coefficients, 1)[..., None]).to(self.means.dtype)

    @staticmethod
    def is_idle(coefficients: Tensor) -> Tensor:
        """Whether a step leaves each model as it is, of shape (models, 1)."""
        _, mean_share, *_ = coefficients
        return mean_share == 0

    def step(self, gradient: Tensor, coefficients: Tensor) -> None:
        """Update the weights from their gradient, which may be overwritten, and the next row of `schedule`."""
        weight_decay, mean_share, square_share, step_size, correction = coefficients
        gradient.addcmul_(self.weights, weight_decay)
        self.means.lerp_(gradient, mean_share)
        self.squares.lerp_(gradient.square_(), square_share)
        spread = self.squares.sqrt().mul_(correction).add_(EPSILON)
        self.weights.addcdiv_(self.means * step_size, spread, value=-1)


def shaped_like(parameters: Sequence[Tensor], flat: Tensor) -> list[Tensor]:
    """Views of consecutive parts of a vector, in the shapes of some parameters."""
    parts = flat.split([parameter.numel() for parameter in parameters])
    return [part.view_as(parameter) for part, parameter in zip(parts, parameters, strict=True)]
