"""A stack's layers as batched torch operations, for any device. Their number does not depend on that of the models.

They read nothing from the host but the shapes, so a CUDA graph can hold them.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from milgpu.nn.dropout import random_numbers
from milgpu.nn.stacked.layout import Layout, Slot, in_blocks, with_first_units

ReluDropout: TypeAlias = Callable[[Tensor, Tensor, int, Tensor, Tensor], Tensor]


def relu_dropout(z: Tensor, keys: Tensor, first_unit: int, thresholds: Tensor, scales: Tensor) -> Tensor:
    """A layer's ReLU and dropout, in plain torch.

    Parameters
    ----------
    z : tensor of shape (rows, width)
        Each model has an equal share of the rows.
    keys : int64 tensor of shape (rows,)
    first_unit : int
    thresholds, scales : tensor of shape (models, 1)

    Returns
    -------
    tensor of the shape and the type of `z`
    """
    is_kept = random_numbers(keys, first_unit, z.shape[1]).view(len(scales), -1) >= thresholds
    return (z.relu() * (is_kept * scales).view_as(z)).to(z.dtype)


class PaddedLayout(Layout):
    """All the models have the same number of rows.

    Parameters
    ----------
    networks : sequence of Module
    activation : callable
        `relu_dropout`, or one that gives the same and may overwrite `z`.

    Attributes
    ----------
    keys : int64 tensor of shape (rows,)
        Those of the next forward pass in training. The caller sets them.
    """

    keys: Tensor

    def __init__(self, networks: Sequence[nn.Module], activation: ReluDropout = relu_dropout) -> None:
        super().__init__(networks)
        device = self.weights.device
        self._activation = activation
        self._thresholds = torch.from_numpy(self.thresholds).to(device)[:, None]
        self._scales = torch.from_numpy(self.scales).to(device, self.weights.dtype)[:, None]
        self._leaves = {slot: self._views(slot) for slot in self.slots.values()}

    def _views(self, slot: Slot) -> tuple[Tensor, Tensor]:
        """A layer's weight, of shape (models, outputs, inputs), and its bias, as leaves of autograd's graph."""
        middle = slot.first + slot.outputs * slot.inputs
        weight = self.weights[:, slot.first : middle].unflatten(1, (slot.outputs, slot.inputs))
        bias = self.weights[:, middle : middle + slot.outputs]
        return weight.detach().requires_grad_(), bias.detach().requires_grad_()

    def linear(self, x: Tensor, slot: Slot) -> Tensor:
        weight, bias = in_blocks(*self._leaves[slot], x.shape[1])
        if len(weight) == 1:
            return _TallLinear.apply(x, weight.squeeze(0).to(x.dtype), bias.squeeze(0).to(x.dtype))
        by_model = x.unflatten(0, (len(weight), -1))
        return torch.baddbmm(bias[:, None], by_model, weight.mT).flatten(0, 1)

    def encode(self, x: Tensor, slots: Sequence[Slot], training: bool) -> Tensor:
        for slot, first_unit in with_first_units(slots):
            z = self.linear(x, slot)
            if training and self.drops:
                x = self._activation(z, self.keys, first_unit, self._thresholds, self._scales)
            else:
                x = z.relu()
        return x

    def gradient(self, losses: Tensor, factors: Tensor) -> Tensor:
        leaves = [leaf for pair in self._leaves.values() for leaf in pair]
        return torch.cat([own.flatten(1) for own in torch.autograd.grad(losses, leaves, factors)], 1)


class _TallLinear(torch.autograd.Function):
    """One model's layer. The gradient of its bias is a product, since a GPU sums a few tall columns slowly."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.addmm(bias, x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad_z: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad_x = grad_z @ weight if ctx.needs_input_grad[0] else None
        ones = grad_z.new_ones((8, len(x)))  # tensor cores take eight rows, and not one
        return grad_x, grad_z.T @ x, (ones @ grad_z)[0]
