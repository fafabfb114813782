"""A linear layer, its ReLU and its dropout, fused."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from milgpu.nn.dropout import threshold_of
from milgpu.nn.fused import BLOCK
from milgpu.nn.fused.masks import NO_MASK, kept_units
from milgpu.runtime.compiling import compiled


class Layer(torch.autograd.Function):
    """`Layer.apply(x, weight, bias, keys, first_unit, rate)`: `dropped(relu(x weight' + bias), ...)`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, keys: Tensor, first_unit: int, rate: float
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

        Returns
        -------
        tensor of shape (instances, width)
        """
        h = x @ weight.T
        mask = NO_MASK
        if rate:
            mask = kept_units(keys.numpy(), np.full(len(h), threshold_of(rate)), first_unit, len(bias))
        ctx.scale = 1 / (1 - rate)
        _activate(h.numpy(), bias.detach().numpy(), mask, ctx.scale)
        ctx.save_for_backward(x, weight, h)
        return h

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_h: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of `x`, `weight` and `bias`, each in its own shape; and None for the rest."""
        x, weight, h = ctx.saved_tensors
        grad_x = x.new_empty(x.shape) if ctx.needs_input_grad[0] else None
        grad_weight = torch.zeros_like(weight)
        grad_bias = h.new_zeros(len(weight))
        scratch = torch.empty_like(h[:BLOCK])
        for start in range(0, len(h), BLOCK):
            rows = slice(start, start + BLOCK)
            grad_z = scratch[: len(h) - start]
            tensors = (h[rows], grad_h[rows].contiguous(), grad_z, grad_bias)
            _differentiate(ctx.scale, *(tensor.detach().numpy() for tensor in tensors))
            grad_weight.addmm_(grad_z.T, x[rows])
            if grad_x is not None:
                torch.mm(grad_z, weight, out=grad_x[rows])
        return grad_x, grad_weight, grad_bias, None, None, None


@compiled(finite=False)
def _activate(z: np.ndarray, bias: np.ndarray, mask: np.ndarray, scale: float) -> None:
    """Apply the bias, the ReLU and the dropout to `z`, in place."""
    zero = z.dtype.type(0)
    factor = z.dtype.type(scale)
    keep_all = np.ones(len(bias), np.bool_)
    for row in range(len(z)):
        z_row = z[row]
        kept = mask[row] if len(mask) else keep_all
        for k in range(len(z_row)):
            value = z_row[k] + bias[k]
            zeroed = (value <= 0) | (not kept[k])  # NaN passes the ReLU, as in torch
            z_row[k] = zero if zeroed else value * factor


@compiled(finite=False)
def _differentiate(scale: float, h: np.ndarray, grad_h: np.ndarray, grad_z: np.ndarray, grad_bias: np.ndarray) -> None:
    """Fill `grad_z` with the gradient before the ReLU, and add to `grad_bias`."""
    zero = h.dtype.type(0)
    factor = h.dtype.type(scale)
    for row in range(len(h)):
        h_row = h[row]
        grad_h_row = grad_h[row]
        grad_z_row = grad_z[row]
        for k in range(len(grad_z_row)):
            slope = zero if h_row[k] <= 0 else factor
            grad_z_row[k] = grad_h_row[k] * slope
        for k in range(len(grad_z_row)):
            grad_bias[k] += grad_z_row[k]
