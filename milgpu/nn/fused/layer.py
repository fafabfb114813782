"""A linear layer, its ReLU and its dropout."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from milgpu.nn.fused import BLOCK
from milgpu.runtime.compiling import compiled

LEVELS = 2**16  # a unit's draw has 16 bits, so the dropout rate is rounded down to a multiple of 1 / LEVELS


class Layer(torch.autograd.Function):
    """`dropout(relu(x weight' + bias), rate)`, for a rate below 1. The mask's seed is drawn from torch's generator."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, rate: float) -> Tensor:
        h, dropped = x @ weight.T, int(rate * LEVELS)
        ctx.scale = LEVELS / (LEVELS - dropped)
        draws = _draws(h.numel()).reshape(h.shape) if dropped else np.zeros((1, len(bias)), np.uint16)
        _activate(h.numpy(), bias.detach().numpy(), draws, dropped, ctx.scale)
        ctx.save_for_backward(x, weight, h)
        return h

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_h: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, h = ctx.saved_tensors
        by_x = x.new_empty(x.shape) if ctx.needs_input_grad[0] else None
        by_weight, by_bias, scratch = torch.zeros_like(weight), h.new_zeros(len(weight)), torch.empty_like(h[:BLOCK])
        for start in range(0, len(h), BLOCK):
            rows, by_z = slice(start, start + BLOCK), scratch[: len(h) - start]
            arrays = h[rows], by_h[rows].contiguous(), by_z, by_bias
            _differentiate(ctx.scale, *(array.detach().numpy() for array in arrays))
            by_weight.addmm_(by_z.T, x[rows])
            if by_x is not None:
                torch.mm(by_z, weight, out=by_x[rows])
        return by_x, by_weight, by_bias, None


def _draws(count: int) -> np.ndarray:
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    return generator.random_raw(count // 4 + 1).view(np.uint16)[:count]


@compiled(finite=False)
def _activate(z: np.ndarray, bias: np.ndarray, draws: np.ndarray, dropped: int, scale: float) -> None:
    zero, factor = z.dtype.type(0), z.dtype.type(scale)
    for row in range(len(z)):
        out, own = z[row], draws[row % len(draws)]
        for k in range(len(out)):
            value = out[k] + bias[k]
            out[k] = zero if (value <= 0) | (own[k] < dropped) else value * factor  # NaN passes, as in torch


@compiled(finite=False)
def _differentiate(scale: float, h: np.ndarray, by_h: np.ndarray, by_z: np.ndarray, by_bias: np.ndarray) -> None:
    zero, factor = h.dtype.type(0), h.dtype.type(scale)
    for row in range(len(h)):
        kept, given, out = h[row], by_h[row], by_z[row]
        for k in range(len(out)):
            out[k] = given[k] * (zero if kept[k] <= 0 else factor)
        for k in range(len(out)):
            by_bias[k] += out[k]
