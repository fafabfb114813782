"""A stack on the CPU, where each model has just its own rows. It loads numba."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags, micro_batches
from milgpu.nn.dropout import later_keys
from milgpu.nn.stacked.ragged import RaggedLayout
from milgpu.training.stacked.host_adam import HostAdam
from milgpu.training.stacked.stack import Batches, Stack
from milgpu.training.trainer import Run

VALIDATION_INSTANCES = 512  # of one model, in a step


class _Steps:
    """Step k holds batch k of every model that has one, in the models' order.

    Attributes
    ----------
    counts : ndarray of shape (steps, models)
        The number of bags in each batch.
    step, model, chosen : ndarray of shape (slots,)
        For each bag of each step in turn: its step, its model, and its index among the stack's bags.
    lengths : list of int
        The number of slots in each step.
    """

    def __init__(self, batches: Batches, firsts: np.ndarray) -> None:
        self.counts = np.zeros((max(map(len, batches)), len(batches)), np.int64)
        for model, own in enumerate(batches):
            self.counts[: len(own), model] = [len(batch) for batch in own]
        self.step, self.model = np.divmod(np.repeat(np.arange(self.counts.size), self.counts.ravel()), len(batches))
        in_turn = [own[step] for step in range(len(self.counts)) for own in batches if step < len(own)]
        self.chosen = firsts[self.model] + np.concatenate(in_turn)
        self.lengths = self.counts.sum(1).tolist()


class HostStack(Stack):
    """A `Stack` of bags in memory, whose batches are never cut into micro-batches."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.layout = RaggedLayout([run.trainer.network for run in runs])
        super().__init__(runs, self.layout, HostAdam)
        self._x = self._all_features(self.weights.dtype)

    @property
    def is_wasteful(self) -> bool:
        """New stacks cost little here, and even out the threads' loads."""
        return any(run.trainer.finished for run in self.runs)

    def _train(self, batches: Batches, check: Callable[[], None]) -> np.ndarray:
        steps = _Steps(batches, self.firsts)
        weights = self.weights[steps.chosen]
        shares = torch.from_numpy(1 / steps.counts[steps.step, steps.model]).to(weights.dtype)  # in a batch's mean
        factors = (weights * shares).split(steps.lengths)
        schedule = self.optimizer.schedule(steps.counts > 0)
        all_losses = []
        for (bags, y), own_factors, coefficients in zip(self._inputs(steps), factors, schedule, strict=True):
            check()
            losses = self.network.losses(bags, y)
            self.optimizer.step(self.layout.gradient(losses, own_factors), coefficients)
            all_losses.append(losses.detach())
        return self._mean_losses((torch.cat(all_losses) * weights).numpy(), steps.model)

    def _validation_batches(self, run: Run) -> list[np.ndarray]:
        return micro_batches(run.validation, run.trainer.feed.bags.sizes, VALIDATION_INSTANCES)

    def _validate(self, batches: Batches) -> np.ndarray:
        steps = _Steps(batches, self.firsts)
        losses = torch.cat([self.network.losses(bags, y) for bags, y in self._inputs(steps)])
        return self._mean_losses((losses * self.weights[steps.chosen]).numpy(), steps.model)

    def _inputs(self, steps: _Steps) -> Iterator[tuple[Bags, Tensor]]:
        """Each step's bags and labels. The layout is told of a step before it is given."""
        sizes = self.sizes[steps.chosen]
        starts = sizes.cumsum() - sizes
        first_slots = np.cumsum(steps.lengths) - steps.lengths
        row_counts = np.zeros_like(steps.counts)
        np.add.at(row_counts, (steps.step, steps.model), sizes)
        bounds = np.pad(row_counts.cumsum(1), ((0, 0), (1, 0)))
        step_rows = bounds[:, -1].tolist()

        within_bag = np.arange(sizes.sum()) - np.repeat(starts, sizes)
        rows = np.repeat((self.sizes.cumsum() - self.sizes)[steps.chosen], sizes) + within_bag
        keys = later_keys(np.repeat(self._first_keys()[steps.chosen], sizes), within_bag)
        bag_of_row = np.repeat(np.arange(len(sizes)) - first_slots[steps.step], sizes)
        offsets = np.insert(starts + sizes - starts[first_slots][steps.step], first_slots, 0)
        by_step = zip(
            torch.from_numpy(rows).split(step_rows),
            np.split(sizes, first_slots[1:]),
            torch.from_numpy(offsets).split([length + 1 for length in steps.lengths]),
            torch.from_numpy(bag_of_row).split(step_rows),
            self.y[steps.chosen].split(steps.lengths),
            bounds,
            np.split(keys, starts[first_slots[1:]]),
            strict=True,
        )
        for own_rows, own_sizes, own_offsets, index, y, own_bounds, own_keys in by_step:
            self.layout.place(own_bounds, own_keys)
            yield self._as_bags(self._x.index_select(0, own_rows), own_sizes, own_offsets, index), y
