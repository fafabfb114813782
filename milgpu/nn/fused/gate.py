"""Gated attention logits and class logits, from one product.

`sigmoid(u)` is `(1 + tanh(u / 2)) / 2`, so that a single tanh serves both branches.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from milgpu.nn.fused import BLOCK
from milgpu.runtime.compiling import compiled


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
        by_h = h.new_empty(h.shape) if ctx.needs_input_grad[0] else None
        by_weight, by_bias, by_w = torch.zeros_like(weight), z.new_zeros(z.shape[1]), torch.zeros_like(w)
        scratch, given = torch.empty_like(z[:BLOCK]), (z, by_attention.contiguous(), by_logits.contiguous())
        for start in range(0, len(z), BLOCK):
            rows, by_z = slice(start, start + BLOCK), scratch[: len(z) - start]
            arrays = *(values[rows] for values in given), w, by_z, by_bias, by_w
            _differentiate(*(array.detach().numpy() for array in arrays))
            by_weight.addmm_(by_z.T, h[rows])
            if by_h is not None:
                torch.mm(by_z, weight, out=by_h[rows])
        return by_h, by_weight, by_bias, by_w


@compiled(finite=False)
def _attend(z: np.ndarray, w: np.ndarray, attention: np.ndarray) -> None:
    width, one = len(w), z.dtype.type(1)
    for row in range(len(z)):
        t, g, total = z[row, :width], z[row, width : 2 * width], z.dtype.type(0)
        for k in range(width):
            total += w[k] * t[k] * (one + g[k])
        attention[row] = total / 2


@compiled(finite=False)
def _differentiate(
    z: np.ndarray,
    by_attention: np.ndarray,
    by_logits: np.ndarray,
    w: np.ndarray,
    by_z: np.ndarray,
    by_bias: np.ndarray,
    by_w: np.ndarray,
) -> None:
    width, one = len(w), z.dtype.type(1)
    for row in range(len(z)):
        t, g, out = z[row, :width], z[row, width : 2 * width], by_z[row]
        by_g, half = out[width : 2 * width], z.dtype.type(by_attention[row] / 2)
        for k in range(width):  # a loop that writes to several arrays is not vectorised
            by_w[k] += half * (one + g[k]) * t[k]
        for k in range(width):
            out[k] = half * (one + g[k]) * w[k] * (one - t[k] * t[k])
        for k in range(width):
            by_g[k] = half * (one - g[k] * g[k]) * w[k] * t[k]
        for k in range(by_logits.shape[1]):
            out[2 * width + k] = by_logits[row, k]
        for k in range(len(out)):
            by_bias[k] += out[k]
