"""The settings of a network's training, and the optimizer and the learning rates that they stand for."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from milgpu.runtime.errors import InputError

OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
# From the share of the steps after the warm-up that are done, to a factor on the learning rate.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
}


@dataclass(frozen=True)
class Recipe:
    """The settings of one fit. `DeepLearner` says more of each.

    Attributes
    ----------
    epochs : int
        The most passes over the training bags.
    batch_size : int
        The number of bags in one step of the optimizer. The gradients of its micro-batches are summed.
    lr, weight_decay : float
    patience : int
        Training stops after this many epochs without a better one.
    shortcuts : bool
        Whether a network on the CPU may take its products in bfloat16, and sample the gradient of its attention.
    mixed : bool
        Whether to train under autocast to bfloat16.
    compile : bool or str
        Whether to use `torch.compile`, or the name of its back end.
    seed : int
        Of the bags' order, of dropout, of the samples and of the augmentation.
    sample : int or None
        The most instances of a bag that an epoch trains on.
    optimizer : str or callable
        One of `OPTIMIZERS`, or a function that takes the same arguments.
    schedule : str or callable
        One of `SCHEDULES`, or such a function.
    warmup : float
        In epochs.
    clip : float or None
        The greatest norm of a step's gradient.
    augment : dict, callable or None
        As `augmentation.augmented` takes it.
    """

    epochs: int
    batch_size: int
    lr: float
    weight_decay: float
    patience: int
    mixed: bool
    compile: bool | str
    seed: int
    shortcuts: bool = False
    sample: int | None = None
    optimizer: str | Callable[..., torch.optim.Optimizer] = "adam"
    schedule: str | Callable[[float], float] = "constant"
    warmup: float = 0
    clip: float | None = None
    augment: Mapping[str, float] | Callable[[Tensor], Tensor] | None = None

    def new_optimizer(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        """An optimizer of some parameters, which are on their device."""
        if isinstance(self.optimizer, str):
            fused = parameters[0].device.type in ("cpu", "cuda")
            return OPTIMIZERS[self.optimizer](parameters, self.lr, weight_decay=self.weight_decay, fused=fused)
        call = "optimizer(parameters, lr=, weight_decay=)"
        try:
            optimizer = self.optimizer(parameters, lr=self.lr, weight_decay=self.weight_decay)
        except TypeError as error:
            raise InputError(f"{call} failed: {error}") from error
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(f"{call} must give a torch optimizer; it gave a {type(optimizer).__name__}")
        return optimizer

    def rate_factors(self, epoch: int, n_steps: int) -> np.ndarray:
        """The factor on the learning rate in each step of an epoch, counted from 0, of shape (n_steps,)."""
        if self.schedule == "constant" and epoch >= self.warmup:
            return np.ones(n_steps)
        schedule = SCHEDULES[self.schedule] if isinstance(self.schedule, str) else self.schedule
        n_warm = round(self.warmup * n_steps)
        n_after = self.epochs * n_steps - n_warm
        factors = np.empty(n_steps)
        for place, step in enumerate(range(epoch * n_steps, (epoch + 1) * n_steps)):
            factors[place] = (step + 1) / n_warm if step < n_warm else schedule((step - n_warm) / n_after)
        if not (factors >= 0).all():
            raise InputError(f"schedule must give a factor from 0 on the learning rate; it gave {factors.min()}")
        return factors
