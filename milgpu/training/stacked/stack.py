"""One epoch of several networks of one shape, as one network."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags, micro_batches
from milgpu.nn.dropout import first_key, later_keys
from milgpu.nn.stacked.layout import Layout
from milgpu.nn.stacked.modules import stacked
from milgpu.training.stacked.adam import StackedAdam, shaped_like
from milgpu.training.trainer import Run

Batches: TypeAlias = list[list[np.ndarray]]  # for each model, the indices of each batch's bags among its own
Losses: TypeAlias = dict[Run, tuple[float, float]]


class Stack(ABC):
    """Does the epochs of several trainers at once. After each, their networks and optimizers are up to date.

    Parameters
    ----------
    runs : sequence of Run
        Their networks have one shape, device and precision.
    layout : Layout
        Of those networks.
    adam : type

    Attributes
    ----------
    sizes : ndarray of shape (bags,)
        Of the first model's bags, then of the second's, and so on.
    firsts : ndarray of shape (models,)
        Each model's first bag among those.
    y, weights : tensor of shape (bags, ...)
        Their labels' codes and their weights in the loss. They keep their addresses.
    """

    def __init__(self, runs: Sequence[Run], layout: Layout, adam: type[StackedAdam]) -> None:
        self.runs = runs
        trainers = [run.trainer for run in runs]
        self.sizes = np.concatenate([trainer.feed.bags.sizes for trainer in trainers])
        self.firsts = np.cumsum([0, *(len(trainer.feed.bags) for trainer in trainers[:-1])])
        self.y = torch.cat([trainer.y for trainer in trainers])
        self.weights = torch.cat([trainer.weights for trainer in trainers])

        self.network = stacked(trainers[0].network, layout)
        self.optimizer = adam(layout.weights, [trainer.optimizer for trainer in trainers])
        # The networks' own parameters, and the parts of the stack's weights that are copied to them.
        self._own = [parameter.detach() for trainer in trainers for parameter in trainer.network.parameters()]
        self._parts = shaped_like(self._own, layout.weights.flatten())

    @property
    @abstractmethod
    def is_wasteful(self) -> bool:
        """Whether so many of its models have stopped that the others should go on in a new stack."""

    def close(self) -> None:  # noqa: B027
        """Free whatever must not wait for the garbage collector."""

    def epoch(self, check: Callable[[], None] = lambda: None) -> Losses:
        """Run the next epoch of each model that has not stopped.

        Parameters
        ----------
        check : callable
            Called before each step. It may raise, to cancel the work.

        Returns
        -------
        dict from Run to (float, float)
            The training loss, and the validation loss or NaN. The host waits for the device once for each.
        """
        going = [run for run in self.runs if not run.trainer.finished]
        self.network.train()
        batches = [
            run.trainer.batches(run.train, len(run.trainer.history)) if run in going else [] for run in self.runs
        ]
        training = self._train(batches, check)
        torch._foreach_copy_(self._own, self._parts)
        if self.runs[0].trainer.has_baseline:
            for run in going:
                run.trainer.update_baseline(run.train, run.validation)
            self.y.copy_(torch.cat([run.trainer.y for run in self.runs]))

        self.network.eval()
        batches = [self._validation_batches(run) if run in going else [] for run in self.runs]
        with torch.no_grad():
            validation = self._validate(batches) if any(batches) else np.full(len(self.runs), math.nan)
        by_model = zip(self.runs, training.tolist(), validation.tolist(), strict=True)
        return {run: (trained, validated) for run, trained, validated in by_model if run in going}

    @abstractmethod
    def _train(self, batches: Batches, check: Callable[[], None]) -> np.ndarray:
        """Take a step for each batch, and give each model's mean loss."""

    @abstractmethod
    def _validation_batches(self, run: Run) -> list[np.ndarray]:
        """A model's validation bags, cut as suits this kind of stack."""

    @abstractmethod
    def _validate(self, batches: Batches) -> np.ndarray:
        """Each model's mean loss; NaN if it has no batch."""

    def _first_keys(self) -> np.ndarray:
        """The dropout key of each bag's first instance in its model's next epoch, of shape (bags,)."""
        keys = []
        for run in self.runs:
            trainer = run.trainer
            keys.append(later_keys(first_key(trainer.plan.seed, len(trainer.history)), trainer.feed.bags.starts))
        return np.concatenate(keys)

    def _all_features(self, dtype: torch.dtype) -> Tensor:
        """The instances of all the bags, each prepared as its own model's feed would, on the device."""
        trainers = [run.trainer for run in self.runs]
        x = torch.empty((self.sizes.sum(), trainers[0].feed.width), dtype=dtype, device=trainers[0].device)
        filled = 0
        for trainer in trainers:
            sizes = trainer.feed.bags.sizes
            for bags, _ in trainer.feed(micro_batches(np.arange(len(sizes)), sizes, trainer.budget.instances)):
                x[filled : filled + len(bags.x)] = bags.x
                filled += len(bags.x)
        return x

    def _as_bags(self, x: Tensor, sizes: np.ndarray, offsets: Tensor, index: Tensor) -> Bags:
        """A step's input."""
        return Bags.from_offsets(x, sizes, offsets, index, schema=self.runs[0].trainer.feed.bags.schema)

    def _mean_losses(self, weighted: np.ndarray, models: np.ndarray) -> np.ndarray:
        """Each model's mean of some bags' weighted losses, given the model of each; NaN if it has none."""
        totals = np.bincount(models, weighted, len(self.runs))
        counts = np.bincount(models, minlength=len(self.runs))
        return np.where(counts > 0, totals / counts.clip(1), math.nan)
