"""One epoch of several networks of one shape, as one network."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import micro_batches
from milgpu.nn.stacked.layout import Layout
from milgpu.nn.stacked.modules import stacked
from milgpu.nn.stacked.padded import PaddedLayout
from milgpu.runtime.randomness import seed_of
from milgpu.training.stacked.adam import StackedAdam, shaped_like
from milgpu.training.stacked.steps import Steps
from milgpu.training.trainer import Run

VALIDATION_INSTANCES = 512  # of one model, in a step


class Stack:
    """Does the epochs of several trainers at once. After each, their networks and optimizers are up to date.

    Parameters
    ----------
    runs : sequence of Run
        Their networks have one shape, device and precision, and their bags are in memory. A batch is never cut into
        micro-batches.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = runs
        trainers = [run.trainer for run in runs]
        feeds = [trainer.feed for trainer in trainers]
        x = torch.cat([feed.whole() for feed in feeds])
        sizes = np.concatenate([feed.bags.sizes for feed in feeds])
        self.bags = feeds[0].bags._like(x, sizes, np.arange(len(sizes)))
        self.firsts = np.cumsum([0, *(len(feed.bags) for feed in feeds[:-1])])  # each model's first bag among them
        self.y = torch.cat([trainer.y for trainer in trainers])
        self.weights = torch.cat([trainer.weights for trainer in trainers])

        networks = [trainer.network for trainer in trainers]
        layout, adam = _arithmetic(x.device)
        self.layout = layout(networks)
        self.network = stacked(networks[0], self.layout)
        self.optimizer = adam(self.layout.weights, [trainer.optimizer for trainer in trainers])
        # The networks' own parameters, and the parts of the stack's weights that are copied to them.
        self._own = [parameter.detach() for network in networks for parameter in network.parameters()]
        self._parts = shaped_like(self._own, self.layout.weights.flatten())

    def epoch(self, check: Callable[[], None] = lambda: None) -> list[tuple[float, float]]:
        """Run each model's next epoch.

        Parameters
        ----------
        check : callable
            Called before each step. It may raise, to cancel the work.

        Returns
        -------
        list of (float, float)
            Each model's training loss, and its validation loss or NaN. The host waits for the device once for each.
        """
        training = self._train(check)
        torch._foreach_copy_(self._own, self._parts)
        if self.runs[0].trainer.has_baseline:
            for run in self.runs:
                run.trainer.update_baseline(run.train, run.validation)
            self.y = torch.cat([run.trainer.y for run in self.runs])
        return list(zip(training.tolist(), self._validate().tolist(), strict=True))

    def _train(self, check: Callable[[], None]) -> np.ndarray:
        batches = []
        seeds = []
        for run in self.runs:
            epoch = len(run.trainer.history)
            batches.append(run.trainer.batches(run.train, epoch))
            seeds.append(seed_of(run.trainer.plan.seed, epoch, 0))  # as in `Trainer.epoch`, at rank 0
        steps = self._steps(batches)
        self.layout.seed(seeds)
        self.network.train()

        shares = steps.is_real / steps.counts[steps.step, steps.model].clip(1)  # of a bag in its batch's mean
        factors = self.weights.index_select(0, steps.chosen) * steps.send(shares).to(self.weights.dtype)
        by_step = zip(
            steps,
            self.y.index_select(0, steps.chosen).split(steps.lengths),
            factors.split(steps.lengths),
            self.optimizer.schedule(steps.counts > 0),
            strict=True,
        )
        all_losses = []
        for (bags, bounds), y, own_factors, coefficients in by_step:
            check()
            self.layout.place(bounds)
            with self.runs[0].trainer.precision():
                losses = self.network.losses(bags, y)
            self.optimizer.step(self.layout.gradient(losses, own_factors), coefficients)
            all_losses.append(losses.detach())
        return self._mean_losses(steps, all_losses)

    @torch.no_grad()
    def _validate(self) -> np.ndarray:
        batches = [
            micro_batches(run.validation, run.trainer.feed.bags.sizes, VALIDATION_INSTANCES) for run in self.runs
        ]
        if not any(batches):
            return np.full(len(self.runs), math.nan)
        steps = self._steps(batches)
        self.network.eval()
        all_losses = []
        with self.runs[0].trainer.precision():
            labels = self.y.index_select(0, steps.chosen).split(steps.lengths)
            for (bags, bounds), y in zip(steps, labels, strict=True):
                self.layout.place(bounds)
                all_losses.append(self.network.losses(bags, y))
        return self._mean_losses(steps, all_losses)

    def _steps(self, batches: list[list[np.ndarray]]) -> Steps:
        """The steps for each model's batches, which are indices into its own bags."""
        shifted = [[first + batch for batch in own] for first, own in zip(self.firsts, batches, strict=True)]
        return Steps(self.bags, shifted, self.firsts, self.layout.padded)

    def _mean_losses(self, steps: Steps, losses: list[Tensor]) -> np.ndarray:
        """Each model's weighted mean of its bags' losses; NaN if it had no bag."""
        weighted = (torch.cat(losses) * self.weights.index_select(0, steps.chosen)).cpu().numpy()
        totals = np.bincount(steps.model[steps.is_real], weighted[steps.is_real], len(self.runs))
        counts = steps.counts.sum(0)
        return np.where(counts > 0, totals / counts.clip(1), math.nan)


def _arithmetic(device: torch.device) -> tuple[type[Layout], type[StackedAdam]]:
    """The layout and the optimizer for a device: compiled loops on the CPU, and batched torch elsewhere."""
    if device.type != "cpu":
        return PaddedLayout, StackedAdam
    from milgpu.nn.stacked.ragged import RaggedLayout
    from milgpu.training.stacked.host_adam import HostAdam

    return RaggedLayout, HostAdam
