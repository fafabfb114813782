"""Fused layers for training on the CPU. Beside its matrix products, each makes one compiled pass forward and one back.

Autograd's versions spend a third of a large bag's step in passes over memory, and as much again drawing dropout masks.
These have no second derivative. This module loads numba, so it is imported only once `scorers.can_fuse` holds.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from milgpu.nn.dropout import threshold_of
from milgpu.nn.kernels import NO_MASK, activate, differentiate, kept_units
from milgpu.nn.products import BLOCK, blocks, times_transposed, transposed_times
from milgpu.runtime.compiling import compiled

SAMPLED = 32  # one in so many rows shows whether most of a gradient is zero


class Layer(torch.autograd.Function):
    """`Layer.apply(x, weight, bias, keys, first_unit, rate, dtype)`: `dropped(relu(x weight' + bias), ...)`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        keys: Tensor,
        first_unit: int,
        rate: float,
        dtype: torch.dtype,
    ) -> Tensor:
        """Compute the layer.

        Parameters
        ----------
        ctx : autograd's context
        x : tensor of shape (instances, features)
        weight : tensor of shape (width, features)
        bias : tensor of shape (width,)
        keys, first_unit, rate
            As in `nn.dropout.dropped`.
        dtype : torch.dtype
            Of the products, which may be bfloat16. All else has that of `weight`.

        Returns
        -------
        tensor of shape (instances, width)
        """
        ctx.scale = 1 / (1 - rate)
        h = weight.new_empty((len(x), len(weight)))
        weight = weight.to(dtype)
        thresholds = np.full(BLOCK, threshold_of(rate))
        for rows in blocks(len(h)):
            h[rows] = times_transposed(x[rows], weight)
            mask = kept_units(keys[rows].numpy(), thresholds, first_unit, len(bias)) if rate else NO_MASK
            activate(h[rows].numpy(), bias.detach().numpy(), mask, ctx.scale)
        ctx.save_for_backward(x, weight, h)
        return h

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_h: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of `x`, `weight` and `bias`, each in its own shape; and None for the rest."""
        x, weight, h = ctx.saved_tensors
        chosen = _few_rows(grad_h)
        grad_x = _room_for_gradient(ctx, x, chosen)
        grad_weight = h.new_zeros(weight.shape)
        grad_bias = h.new_zeros(len(weight))
        for rows in _blocks_of(h, chosen):
            own = h[rows]
            grad_z = torch.empty_like(own)
            tensors = (own, grad_h[rows].contiguous(), grad_z, grad_bias)
            differentiate(ctx.scale, *(tensor.detach().numpy() for tensor in tensors))
            _through_product(grad_z, x, weight, rows, grad_x, grad_weight)
        return grad_x, grad_weight, grad_bias, None, None, None, None


def _through_product(
    grad_z: Tensor, x: Tensor, weight: Tensor, rows: slice | Tensor, grad_x: Tensor | None, grad_weight: Tensor
) -> None:
    """From the gradient of some rows of `x weight'`, fill those rows of `grad_x`, and add to `grad_weight`."""
    grad_z = grad_z.to(weight.dtype)
    grad_weight += transposed_times(grad_z, x[rows])
    if grad_x is not None:
        of_rows = times_transposed(grad_z, weight.T)
        grad_x[rows] = of_rows if isinstance(rows, slice) else of_rows.to(grad_x.dtype)


def _blocks_of(x: Tensor, chosen: Tensor | None) -> Iterator[slice | Tensor]:
    """The blocks of all rows, or of the chosen ones."""
    return blocks(len(x)) if chosen is None else (chosen[block] for block in blocks(len(chosen)))


def _room_for_gradient(ctx: Any, x: Tensor, chosen: Tensor | None) -> Tensor | None:
    """For that of a function's first input, if it is needed. All its rows are to be filled, or the `chosen` ones."""
    if not ctx.needs_input_grad[0]:
        return None
    return x.new_empty(x.shape) if chosen is None else x.new_zeros(x.shape)


def _few_rows(gradient: Tensor) -> Tensor | None:
    """The rows of a gradient that are not zero, if they are few, as under a maximum. The others need no products."""
    if 4 * np.count_nonzero(gradient[::SAMPLED].numpy().any(1)) > len(gradient) // SAMPLED:
        return None
    rows = np.flatnonzero(_has_values(gradient.contiguous().numpy()))
    return torch.from_numpy(rows) if 2 * len(rows) < len(gradient) else None


@compiled(finite=False)
def _has_values(x: np.ndarray) -> np.ndarray:
    found = np.empty(len(x), np.bool_)
    for row in range(len(x)):
        values = x[row]
        is_found = False
        for k in range(len(values)):
            is_found |= values[k] != 0
        found[row] = is_found
    return found


class GatedLogits(torch.autograd.Function):
    """`GatedLogits.apply(h, weight, bias, w, dtype)`: attention logits `(tanh(v) * sigmoid(u)) . w`, and class logits.

    Both come from one matrix product, `[v, u / 2, class logits] = h weight' + bias`. Since `sigmoid(u)` is
    `(1 + tanh(u / 2)) / 2`, a single tanh serves both branches. A row of `z` in the kernels holds `t = tanh(v)`, then
    `g = tanh(u / 2)`, then columns that they do not read.
    """

    @staticmethod
    def forward(
        ctx: Any, h: Tensor, weight: Tensor, bias: Tensor, w: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Compute both kinds of logits.

        Parameters
        ----------
        ctx : autograd's context
        h : tensor of shape (instances, width)
        weight : tensor of shape (2 * attention_width + outputs, width)
        bias : tensor of shape (2 * attention_width + outputs,)
        w : tensor of shape (attention_width,)
        dtype : torch.dtype
            Of the products.

        Returns
        -------
        attention : tensor of shape (instances,)
        logits : tensor of shape (instances, outputs)
        """
        z = h.new_empty((len(h), len(weight)))
        logits = h.new_empty((len(h), len(weight) - 2 * len(w)))
        attention = h.new_empty(len(h))
        weight = weight.to(dtype)
        for rows in blocks(len(h)):
            own = z[rows].copy_(times_transposed(h[rows], weight)).add_(bias)
            logits[rows] = own[:, 2 * len(w) :]
            _attend(own.tanh_().numpy(), w.detach().numpy(), attention[rows].numpy())
        ctx.save_for_backward(h, weight, w, z)
        return attention, logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_attention: Tensor, grad_logits: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of `h`, `weight`, `bias` and `w`, each in its own shape; and None."""
        h, weight, w, z = ctx.saved_tensors
        grad_attention = grad_attention.contiguous()
        grad_logits = grad_logits.contiguous()
        chosen = _few_rows(torch.column_stack([grad_attention, grad_logits]))
        grad_h = _room_for_gradient(ctx, h, chosen)
        grad_weight = z.new_zeros(weight.shape)
        grad_bias = z.new_zeros(len(weight))
        grad_w = torch.zeros_like(w)
        for rows in _blocks_of(z, chosen):
            own = z[rows]
            grad_z = torch.empty_like(own)
            tensors = (own, grad_attention[rows], grad_logits[rows], w, grad_z, grad_bias, grad_w)
            _differentiate_gate(*(tensor.detach().numpy() for tensor in tensors))
            _through_product(grad_z, h, weight, rows, grad_h, grad_weight)
        return grad_h, grad_weight, grad_bias, grad_w, None


@compiled(finite=False)
def _attend(z: np.ndarray, w: np.ndarray, attention: np.ndarray) -> None:
    """Fill `attention` with each row's logit."""
    width = len(w)
    one = z.dtype.type(1)
    for row in range(len(z)):
        t = z[row, :width]
        g = z[row, width : 2 * width]
        total = z.dtype.type(0)
        for k in range(width):
            total += w[k] * t[k] * (one + g[k])
        attention[row] = total / 2


@compiled(finite=False)
def _differentiate_gate(
    z: np.ndarray,
    grad_attention: np.ndarray,
    grad_logits: np.ndarray,
    w: np.ndarray,
    grad_z: np.ndarray,
    grad_bias: np.ndarray,
    grad_w: np.ndarray,
) -> None:
    """Fill `grad_z` with the gradient before the tanh, and add to `grad_bias` and `grad_w`."""
    width = len(w)
    one = z.dtype.type(1)
    for row in range(len(z)):
        t = z[row, :width]
        g = z[row, width : 2 * width]
        grad_row = grad_z[row]
        grad_gate = grad_row[width : 2 * width]
        half_grad = z.dtype.type(grad_attention[row] / 2)
        for k in range(width):  # separate loops, since one that writes to several arrays is not vectorised
            grad_w[k] += half_grad * (one + g[k]) * t[k]
        for k in range(width):
            grad_row[k] = half_grad * (one + g[k]) * w[k] * (one - t[k] * t[k])
        for k in range(width):
            grad_gate[k] = half_grad * (one - g[k] * g[k]) * w[k] * t[k]
        for k in range(grad_logits.shape[1]):
            grad_row[2 * width + k] = grad_logits[row, k]
        for k in range(len(grad_row)):
            grad_bias[k] += grad_row[k]
