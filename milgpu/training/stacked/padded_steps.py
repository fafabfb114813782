"""The steps of one pass over a stack's bags, as tables of one shape, which a CUDA graph can read."""

import math
from collections.abc import Collection

import numpy as np

from milgpu.core.bags import micro_batches
from milgpu.training.stacked.stack import Batches

LEAST_ROWS = 4096  # of a step, over all its models. With fewer a card is idle anyway, so one width serves.
WIDTHS_PER_OCTAVE = 4
ALIGNMENT = 16  # rows


class PaddedSteps:
    """Step k holds micro-batch k of every model. Each model has a fixed number of *slots*, each for one bag.

    A slot without a bag of the micro-batch holds a spare one, which repeats one row and counts for nothing. The last
    slot is always spare, and takes the rows that bring its model up to the step's *width*.

    Parameters
    ----------
    batches : list of list of ndarray
        For each model, the indices of each batch's bags among its own.
    firsts : ndarray of shape (models,)
        Each model's first bag among those of the stack.
    sizes : ndarray of shape (bags,)
        How many instances are taken of each bag of the stack.
    n_slots : int
        More than a batch has bags.
    budget : int or None
        The most instances of a micro-batch; None if no batch has more.

    Attributes
    ----------
    chosen, sizes, is_real, shares : ndarray of shape (steps, models, slots)
        Each slot's bag among those of the stack, its rows, whether it is not spare, and its share in its batch's mean.
    ends_batch : bool ndarray of shape (steps, models)
        Whether a step completes the gradient of one of a model's batches.
    """

    def __init__(
        self, batches: Batches, firsts: np.ndarray, sizes: np.ndarray, n_slots: int, budget: int | None
    ) -> None:
        parts = batches
        if budget is not None:
            parts = [_cut(own, sizes[first:], budget) for own, first in zip(batches, firsts, strict=True)]
        shape = (max(map(len, parts)), len(parts), n_slots)
        self.chosen = np.broadcast_to(firsts[:, None], shape).copy()
        self.shares = np.zeros(shape)
        self.ends_batch = np.zeros(shape[:2], bool)
        for model, own in enumerate(parts):
            if own:
                self._place(model, batches[model], own)
        self.is_real = self.shares > 0
        self.sizes = np.where(self.is_real, sizes[self.chosen], 1)

    def _place(self, model: int, batches: list[np.ndarray], parts: list[np.ndarray]) -> None:
        batch_lengths = np.array([len(batch) for batch in batches])
        lengths = np.array([len(part) for part in parts])
        ends = lengths.cumsum()
        step = np.repeat(np.arange(len(parts)), lengths)
        slot = np.arange(ends[-1]) - (ends - lengths)[step]
        self.chosen[step, model, slot] += np.concatenate(parts)
        self.shares[step, model, slot] = np.repeat(1 / batch_lengths, batch_lengths)
        self.ends_batch[np.searchsorted(ends, batch_lengths.cumsum()), model] = True

    def fill_up(self, preferred: Collection[int]) -> list[int]:
        """Give all the models of a step as many rows, and return that width for each step.

        It is the least of the `preferred` widths that suffices, or else the next of a few in each octave.
        """
        n_models = self.sizes.shape[1]
        needed = np.maximum(self.sizes.sum(2).max(1), LEAST_ROWS // n_models)
        rounded = 2 ** (np.ceil(np.log2(needed) * WIDTHS_PER_OCTAVE) / WIDTHS_PER_OCTAVE)
        widths = np.ceil(np.maximum(rounded, needed) / ALIGNMENT).astype(np.int64) * ALIGNMENT
        for width in sorted(preferred, reverse=True):
            widths[needed <= width] = width
        self.sizes[:, :, -1] += widths[:, None] - self.sizes.sum(2)
        return widths.tolist()


def most_steps(sizes: np.ndarray, batch_size: int, budget: int) -> int:
    """A bound on the micro-batches of any pass over bags of these sizes: within a batch, two exceed the budget."""
    return min(len(sizes), math.ceil(len(sizes) / batch_size) + 2 * math.ceil(sizes.sum() / budget))


def _cut(batches: list[np.ndarray], sizes: np.ndarray, budget: int) -> list[np.ndarray]:
    return [part for batch in batches for part in micro_batches(batch, sizes, budget)]
