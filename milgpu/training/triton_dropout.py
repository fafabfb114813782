"""`nn.dropout.relu_dropout` as one Triton kernel forward and one back. It loads Triton.

In plain torch the hash is seven passes over 64-bit integers, which take longer than the layer's product.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from milgpu.nn.dropout import MIXERS, SHIFT, STRIDE

BLOCK = 2048  # units of one model, for one program


class ReluDropout(torch.autograd.Function):
    """`ReluDropout.apply` takes the arguments of `relu_dropout`, all contiguous, and overwrites `z`."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, keys: Tensor, first_unit: int, thresholds: Tensor, scales: Tensor) -> Tensor:
        """The layer's output, in the memory of `z`."""
        count = z.numel() // len(scales)
        constants = (z.shape[1], first_unit, STRIDE, *MIXERS, SHIFT, BLOCK)
        dropout_kernel[triton.cdiv(count, BLOCK), len(scales)](z, keys, thresholds, scales, count, *constants)
        ctx.mark_dirty(z)
        ctx.save_for_backward(z, scales)
        return z

    @staticmethod
    def backward(ctx: Any, grad_h: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient of `z`. It needs no mask, since the units that passed are those that are not zero."""
        h, scales = ctx.saved_tensors
        grad_z = torch.empty_like(h)
        count = h.numel() // len(scales)
        slope_kernel[triton.cdiv(count, BLOCK), len(scales)](grad_h.contiguous(), h, scales, grad_z, count, BLOCK)
        return grad_z, None, None, None, None


@triton.jit
def dropout_kernel(
    z: tl.tensor,
    keys: tl.tensor,
    thresholds: tl.tensor,
    scales: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    FIRST_UNIT: tl.constexpr,
    STRIDE: tl.constexpr,
    FIRST_MIXER: tl.constexpr,
    SECOND_MIXER: tl.constexpr,
    SHIFT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each model has `count` consecutive units. The grid is (blocks of a model, models)."""
    model = tl.program_id(1).to(tl.int64)
    own = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = own < count
    places = model * count + own
    numbers = tl.load(keys + places // WIDTH, inside) + STRIDE * (FIRST_UNIT + places % WIDTH)
    numbers = (numbers ^ (numbers >> SHIFT)) * FIRST_MIXER
    numbers = (numbers ^ (numbers >> SHIFT)) * SECOND_MIXER
    values = tl.load(z + places, inside)
    zeroed = (values <= 0) | (numbers < tl.load(thresholds + model))  # NaN passes the ReLU, as in torch
    tl.store(z + places, tl.where(zeroed, 0, values * tl.load(scales + model)), inside)


@triton.jit
def slope_kernel(
    grad_h: tl.tensor, h: tl.tensor, scales: tl.tensor, grad_z: tl.tensor, count: int, BLOCK: tl.constexpr
) -> None:
    """On the grid of `dropout_kernel`."""
    model = tl.program_id(1).to(tl.int64)
    own = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = own < count
    places = model * count + own
    slopes = tl.load(grad_h + places, inside) * tl.load(scales + model)
    tl.store(grad_z + places, tl.where(tl.load(h + places, inside) > 0, slopes, 0), inside)
