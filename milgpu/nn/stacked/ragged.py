"""A stack's layers on the CPU: compiled loops over the models, without spare rows. It loads numba.

Autograd sees the activations only. The backward pass writes the weights' gradients straight into one matrix.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from milgpu.nn.fused.masks import NO_MASK, kept_units
from milgpu.nn.stacked import loops
from milgpu.nn.stacked.layout import Layout, Slot, with_first_units

NO_RELU = np.empty(0)


class RaggedLayout(Layout):
    """Each model has any number of rows, or none."""

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__(networks)
        self._gradient = torch.zeros_like(self.weights)
        self._weights_array = self.weights.numpy()
        self._gradient_array = self._gradient.numpy()
        self._anchor = torch.zeros((), requires_grad=True)  # makes autograd record a layer whose input is the data
        self._unscaled = np.ones(len(networks))

    def place(self, bounds: np.ndarray, keys: np.ndarray) -> None:
        """In the next forward pass, model m has the rows from `bounds[m]` to `bounds[m + 1]`. Each row has a key."""
        self._bounds = bounds
        self._keys = keys

    def linear(self, x: Tensor, slot: Slot) -> Tensor:
        return _Layers.apply(x, self._anchor, self, [slot], NO_RELU, [NO_MASK])

    def encode(self, x: Tensor, slots: Sequence[Slot], training: bool) -> Tensor:
        if training and self.drops:
            return _Layers.apply(x, self._anchor, self, slots, self.scales, self._masks(slots))
        return _Layers.apply(x, self._anchor, self, slots, self._unscaled, [NO_MASK] * len(slots))

    def attend(self, h: Tensor, v: Slot, u: Slot, w: Slot) -> Tensor:
        return _GatedAttention.apply(h, self._anchor, self, v, u, w)

    def gradient(self, losses: Tensor, factors: Tensor) -> Tensor:
        losses.backward(factors)
        return self._gradient

    def forward(
        self, slot: Slot, x: np.ndarray, scales: np.ndarray = NO_RELU, mask: np.ndarray = NO_MASK
    ) -> np.ndarray:
        """A linear layer. Given `scales`, its ReLU times each model's scale; given a `mask`, times that too."""
        h = np.empty((len(x), slot.outputs * slot.inputs // x.shape[1]), x.dtype)
        loops.forward(self._weights_array, slot.first, slot.outputs, self._bounds, scales, mask, x, h)
        return h

    def backward(
        self, slot: Slot, x: np.ndarray, h: np.ndarray, grad_h: np.ndarray, needs_x: bool, scales: np.ndarray = NO_RELU
    ) -> np.ndarray:
        """Note the gradient of a layer's weights, and give that of `x`, or no rows. `h` matters only with `scales`."""
        grad_x = np.empty_like(x if needs_x else x[:0])
        arrays = self._weights_array, self._gradient_array
        loops.backward(*arrays, slot.first, slot.outputs, self._bounds, scales, x, h, grad_h, grad_x)
        return grad_x

    def _masks(self, slots: Sequence[Slot]) -> list[np.ndarray]:
        """Each layer's mask of the units that are kept, of shape (rows, width)."""
        thresholds = self.thresholds.repeat(self._bounds[1:] - self._bounds[:-1])
        return [kept_units(self._keys, thresholds, first, slot.outputs) for slot, first in with_first_units(slots)]


class _Layers(torch.autograd.Function):
    """Layers in a row, as `RaggedLayout.forward` computes each."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        anchor: Tensor,
        layout: RaggedLayout,
        slots: Sequence[Slot],
        scales: np.ndarray,
        masks: Sequence[np.ndarray],
    ) -> Tensor:
        activations = [np.ascontiguousarray(x.numpy())]
        for slot, mask in zip(slots, masks, strict=True):
            activations.append(layout.forward(slot, activations[-1], scales, mask))
        ctx.kept = layout, slots, scales, activations
        return torch.from_numpy(activations[-1])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        layout, slots, scales, activations = ctx.kept
        needs_x = ctx.needs_input_grad[0]
        grad = np.ascontiguousarray(grad_output.numpy())
        for depth in reversed(range(len(slots))):
            x, h = activations[depth : depth + 2]
            grad = layout.backward(slots[depth], x, h, grad, needs_x or depth > 0, scales)
        return torch.from_numpy(grad) if needs_x else None, None, None, None, None, None


class _GatedAttention(torch.autograd.Function):
    """`Layout.attend`. One tanh serves both branches, as `sigmoid(u)` is `(1 + tanh(u / 2)) / 2`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, layout: RaggedLayout, v: Slot, u: Slot, w: Slot) -> Tensor:
        h = np.ascontiguousarray(x.numpy())
        t = layout.forward(v, h)
        g = layout.forward(u, h)
        g *= 0.5
        np.tanh(t, out=t)
        np.tanh(g, out=g)
        hidden = np.empty_like(t)
        loops.gate(t.ravel(), g.ravel(), hidden.ravel())
        ctx.kept = layout, v, u, w, h, t, g, hidden
        return torch.from_numpy(layout.forward(w, hidden))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        layout, v, u, w, h, t, g, hidden = ctx.kept
        needs_x = ctx.needs_input_grad[0]
        grad = np.ascontiguousarray(grad_output.numpy())
        grad_hidden = layout.backward(w, hidden, grad, grad, True)
        loops.gate_backward(t.ravel(), g.ravel(), grad_hidden.ravel())
        grad_h = layout.backward(v, h, t, t, needs_x)
        grad_h += layout.backward(u, h, g, g, needs_x)
        return torch.from_numpy(grad_h) if needs_x else None, None, None, None, None, None
