"""A stack's layers as batched torch operations, for any device. Their number does not depend on that of the models."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from milgpu.nn.stacked.layout import Layout, Slot, in_blocks

# The odd constants of SplitMix64 (Steele, Lea and Flood, OOPSLA 2014), as signed integers.
STRIDE = 0x9E3779B97F4A7C15 - 2**64
MIXERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
UNIT_BITS = 36  # of a counter; the bits above them count the masks


class PaddedLayout(Layout):
    """All the models have the same number of rows.

    A unit's random number is a hash of its model's seed, its mask's number, its row and its column. So no model needs
    a generator, and spare rows after its own change no mask.
    """

    padded = True

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__(networks)
        device = self.weights.device
        thresholds = [math.floor(rate * 2**64) - 2**63 for rate in self.rates.tolist()]
        self._thresholds = torch.tensor(thresholds).to(device)[:, None]
        self._scales = torch.tensor(1 / (1 - self.rates)).to(device, self.weights.dtype)[:, None]
        self._leaves = {slot: self._views(slot) for slot in self.slots.values()}

    def _views(self, slot: Slot) -> tuple[Tensor, Tensor]:
        """A layer's weight, of shape (models, outputs, inputs), and its bias, as leaves of autograd's graph."""
        middle = slot.first + slot.outputs * slot.inputs
        weight = self.weights[:, slot.first : middle].unflatten(1, (slot.outputs, slot.inputs))
        bias = self.weights[:, middle : middle + slot.outputs]
        return weight.detach().requires_grad_(), bias.detach().requires_grad_()

    def seed(self, seeds: Sequence[int]) -> None:
        keys = np.concatenate([np.random.SeedSequence(seed).generate_state(1, np.uint64) for seed in seeds])
        self._keys = torch.from_numpy(keys.view(np.int64)).to(self.weights.device)[:, None]
        self._masks_drawn = 0

    def place(self, bounds: np.ndarray) -> None:
        """The number of rows says it all."""

    def linear(self, x: Tensor, slot: Slot) -> Tensor:
        weight, bias = in_blocks(*self._leaves[slot], x.shape[1])
        by_model = x.unflatten(0, (len(weight), -1))
        return torch.baddbmm(bias[:, None], by_model, weight.mT).flatten(0, 1)

    def encode(self, x: Tensor, slots: Sequence[Slot], training: bool) -> Tensor:
        for slot in slots:
            x = self.linear(x, slot).relu()
            if training and self.rates.any():
                kept = self._draws(x.numel() // len(self.weights)) >= self._thresholds
                x = x * (kept * self._scales).view_as(x)
        return x

    def gradient(self, losses: Tensor, factors: Tensor) -> Tensor:
        leaves = [leaf for pair in self._leaves.values() for leaf in pair]
        return torch.cat([own.flatten(1) for own in torch.autograd.grad(losses, leaves, factors)], 1)

    def _draws(self, count: int) -> Tensor:
        """Uniform 64-bit integers for each model's next mask, of shape (models, count). Products wrap around."""
        first = self._masks_drawn << UNIT_BITS
        self._masks_drawn += 1
        draws = self._keys + STRIDE * torch.arange(first, first + count, device=self.weights.device)
        for mixer in MIXERS:
            draws ^= draws >> 31
            draws *= mixer
        return draws
