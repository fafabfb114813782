"""Gated attention logits and class logits on the CPU, from one product and one compiled pass each way.

Autograd's version spends a quarter of a large bag's step in passes over memory. Here `sigmoid(u)` is
`(1 + tanh(u / 2)) / 2`, so that a single tanh serves both branches.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from milgpu.jit import compiled


class GatedLogits(torch.autograd.Function):
    """From `h weight' + bias = [v, u / 2, logits]`, gives `(tanh(v) * sigmoid(u)) . w` and the logits."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor, bias: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        z = torch.addmm(bias, h, weight.T)
        logits, attention = z[:, 2 * len(w) :].clone(), z.new_empty(len(z))
        _attend(z.tanh_().numpy(), w.detach().numpy(), attention.numpy())
        ctx.save_for_backward(h, weight, w, z)
        return attention, logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_attention: Tensor, by_logits: Tensor) -> tuple[Tensor | None, ...]:
        h, weight, w, z = ctx.saved_tensors
        by_z, by_bias, by_w = torch.empty_like(z), z.new_zeros(z.shape[1]), torch.zeros_like(w)
        arrays = z, w, by_attention.contiguous(), by_logits.contiguous(), by_z, by_bias, by_w
        _differentiate(*(array.detach().numpy() for array in arrays))
        return by_z @ weight if ctx.needs_input_grad[0] else None, by_z.T @ h, by_bias, by_w


@compiled()
def _attend(z: np.ndarray, w: np.ndarray, attention: np.ndarray) -> None:
    width, one = len(w), z.dtype.type(1)
    for row in range(len(z)):
        t, g, total = z[row, :width], z[row, width : 2 * width], z.dtype.type(0)
        for k in range(width):
            total += w[k] * t[k] * (one + g[k])
        attention[row] = total / 2


@compiled()
def _differentiate(
    z: np.ndarray,
    w: np.ndarray,
    by_attention: np.ndarray,
    by_logits: np.ndarray,
    by_z: np.ndarray,
    by_bias: np.ndarray,
    by_w: np.ndarray,
) -> None:
    width, one = len(w), z.dtype.type(1)
    for row in range(len(z)):
        t, g, out = z[row, :width], z[row, width : 2 * width], by_z[row]
        by_g, half = out[width : 2 * width], z.dtype.type(by_attention[row] / 2)
        for k in range(width):
            gate = half * (one + g[k])
            by_w[k] += gate * t[k]
            out[k] = gate * w[k] * (one - t[k] * t[k])
            by_g[k] = gate * w[k] * t[k] * (one - g[k])
        for k in range(by_logits.shape[1]):
            out[2 * width + k] = by_logits[row, k]
        for k in range(len(out)):
            by_bias[k] += out[k]
