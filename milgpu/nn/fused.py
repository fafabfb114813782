"""Fused layers for training on the CPU. Beside its matrix products, each makes one compiled pass forward and one back.

Autograd's versions spend a third of a large bag's step in passes over memory, and as much again drawing dropout masks.
These have no second derivative. This module loads numba, so it is imported only once `scorers.can_fuse` holds.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from milgpu.nn.dropout import threshold_of
from milgpu.nn.kernels import NO_MASK, activate, differentiate, kept_units
from milgpu.runtime.compiling import compiled

BLOCK = 1024  # rows of an intermediate gradient that exist at a time, so that they stay in the cache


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
        activate(h.numpy(), bias.detach().numpy(), mask, ctx.scale)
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
            differentiate(ctx.scale, *(tensor.detach().numpy() for tensor in tensors))
            grad_weight.addmm_(grad_z.T, x[rows])
            if grad_x is not None:
                torch.mm(grad_z, weight, out=grad_x[rows])
        return grad_x, grad_weight, grad_bias, None, None, None


class GatedLogits(torch.autograd.Function):
    """`GatedLogits.apply(h, weight, bias, w)`: the attention logits `(tanh(v) * sigmoid(u)) . w`, and the class logits.

    Both come from one matrix product, `[v, u / 2, class logits] = h weight' + bias`. Since `sigmoid(u)` is
    `(1 + tanh(u / 2)) / 2`, a single tanh serves both branches. A row of `z` in the kernels holds `t = tanh(v)`, then
    `g = tanh(u / 2)`, then columns that they do not read.
    """

    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor, bias: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        """Compute both kinds of logits.

        Parameters
        ----------
        ctx : autograd's context
        h : tensor of shape (instances, width)
        weight : tensor of shape (2 * attention_width + outputs, width)
        bias : tensor of shape (2 * attention_width + outputs,)
        w : tensor of shape (attention_width,)

        Returns
        -------
        attention : tensor of shape (instances,)
        logits : tensor of shape (instances, outputs)
        """
        z = torch.addmm(bias, h, weight.T)
        logits = z[:, 2 * len(w) :].clone()
        z.tanh_()
        attention = z.new_empty(len(z))
        _attend(z.numpy(), w.detach().numpy(), attention.numpy())
        ctx.save_for_backward(h, weight, w, z)
        return attention, logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_attention: Tensor, grad_logits: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of `h`, `weight`, `bias` and `w`, each in its own shape."""
        h, weight, w, z = ctx.saved_tensors
        grad_attention = grad_attention.contiguous()
        grad_logits = grad_logits.contiguous()
        grad_h = h.new_empty(h.shape) if ctx.needs_input_grad[0] else None
        grad_weight = torch.zeros_like(weight)
        grad_bias = z.new_zeros(z.shape[1])
        grad_w = torch.zeros_like(w)
        scratch = torch.empty_like(z[:BLOCK])
        for start in range(0, len(z), BLOCK):
            rows = slice(start, start + BLOCK)
            grad_z = scratch[: len(z) - start]
            tensors = (z[rows], grad_attention[rows], grad_logits[rows], w, grad_z, grad_bias, grad_w)
            _differentiate_gate(*(tensor.detach().numpy() for tensor in tensors))
            grad_weight.addmm_(grad_z.T, h[rows])
            if grad_h is not None:
                torch.mm(grad_z, weight, out=grad_h[rows])
        return grad_h, grad_weight, grad_bias, grad_w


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
