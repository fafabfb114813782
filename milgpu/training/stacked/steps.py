"""The steps of one pass over a stack's bags, laid out on the host and sent to the device once."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags


class Steps:
    """Step k holds batch k of every model that has one, in the models' order.

    Parameters
    ----------
    bags : Bags
        Those of all the models, on the device.
    batches : sequence of sequence of ndarray
        For each model, the indices of the bags of each of its batches.
    firsts : ndarray of shape (models,)
        The index of a bag of each model.
    padded : bool
        Whether a spare bag fills each model's rows up to the most that any has in that step. It repeats the first row
        of the bag in `firsts`.

    Attributes
    ----------
    counts : ndarray of shape (steps, models)
        The number of bags in each batch, without the spare one.
    step, model, is_real : ndarray of shape (slots,)
        For each bag of each step in turn: its step, its model, and whether it is not a spare one.
    chosen : tensor of shape (slots,)
        Its index in `bags`, on the device.
    lengths : list of int
        The number of slots in each step.
    """

    def __init__(self, bags: Bags, batches: Sequence[Sequence[np.ndarray]], firsts: np.ndarray, padded: bool) -> None:
        self.bags = bags
        self.counts = np.zeros((max(map(len, batches)), len(batches)), np.int64)
        for model, own in enumerate(batches):
            self.counts[: len(own), model] = [len(batch) for batch in own]
        chosen = np.concatenate([own[step] for step in range(len(self.counts)) for own in batches if step < len(own)])
        sizes = bags.sizes[chosen]
        is_real = np.ones(len(chosen), bool)
        cell = np.repeat(np.arange(self.counts.size), self.counts.ravel())  # a step and a model, as one number
        rows = np.bincount(cell, sizes, self.counts.size).astype(np.int64).reshape(self.counts.shape)

        if padded:
            spare = rows.max(1, keepdims=True) - rows
            rows = rows + spare
            short = np.flatnonzero(spare)
            ends = self.counts.cumsum()[short]
            chosen = np.insert(chosen, ends, firsts[short % len(batches)])
            sizes = np.insert(sizes, ends, spare.ravel()[short])
            is_real = np.insert(is_real, ends, False)
            cell = np.insert(cell, ends, short)

        self.step, self.model = np.divmod(cell, len(batches))
        self.is_real = is_real
        self.lengths = np.bincount(self.step).tolist()
        self.chosen = self.send(chosen)
        self._bounds = np.pad(rows.cumsum(1), ((0, 0), (1, 0)))
        self._sizes = sizes
        self._first_rows = bags.starts[chosen]

    def send(self, values: np.ndarray) -> Tensor:
        """An array as a tensor on the bags' device."""
        return torch.from_numpy(values).to(self.bags.device)

    def __iter__(self) -> Iterator[tuple[Bags, np.ndarray]]:
        """Each step's bags, and the bounds of the models' rows among them, of shape (models + 1,)."""
        sizes = self._sizes
        starts = sizes.cumsum() - sizes
        first_slots = np.cumsum(self.lengths) - self.lengths
        row_counts = self._bounds[:, -1].tolist()

        within_bag = np.arange(sizes.sum()) - np.repeat(starts, sizes)
        rows = np.repeat(self._first_rows, sizes) + within_bag * np.repeat(self.is_real, sizes)
        bag_of_row = np.repeat(np.arange(len(sizes)) - first_slots[self.step], sizes)
        offsets = np.insert(starts + sizes - starts[first_slots][self.step], first_slots, 0)
        by_step = zip(
            self.send(rows).split(row_counts),
            self.send(bag_of_row).split(row_counts),
            self.send(offsets).split([length + 1 for length in self.lengths]),
            np.split(sizes, first_slots[1:]),
            self._bounds,
            strict=True,
        )
        for own_rows, index, own_offsets, own_sizes, bounds in by_step:
            bags = self.bags._like(self.bags.x.index_select(0, own_rows), own_sizes, np.arange(len(own_sizes)))
            # Fill the cached properties, which would otherwise make transfers of their own.
            vars(bags).update(offsets=own_offsets, index=index)
            yield bags, bounds
