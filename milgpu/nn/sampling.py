"""A backward pass through only some instances of a large bag, which leaves the gradient unbiased.

The forward pass is exact. Each instance is then kept with a chance in proportion to the size of its gradient, and a
kept one's is divided by that chance (Horvitz and Thompson, 1952). The layers of `nn.fused` skip the rows of zeros.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from milgpu.core.bags import Bags
from milgpu.core.segments import bag_sum
from milgpu.nn.dropout import random_numbers

SHARE = 1 / 8  # of a bag's instances, at most, that are kept on average
FEWEST = 256  # unless that would be fewer than this; a bag of this size or less is kept whole


class SampledGradient(torch.autograd.Function):
    """`SampledGradient.apply(values, bags, keys)` gives `values`, of shape (instances, columns), as they are.

    The instances' `keys` are those of `nn.dropout`, so the sample does not depend on the bags beside a bag.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, bags: Bags, keys: Tensor) -> Tensor:
        """Remember the bags and the keys."""
        ctx.bags, ctx.keys = bags, keys
        return values.view_as(values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """The sampled gradient of the values, and None for the rest."""
        bags = ctx.bags
        sizes = bags.offsets.diff()
        magnitudes = gradient.abs().sum(1).double()
        units = bag_sum(magnitudes, bags) / (SHARE * sizes).clamp_min(FEWEST)  # the magnitude that is sure to be kept
        chances = (magnitudes / (units * (sizes > FEWEST))[bags.index]).nan_to_num(1.0).clamp_max(1)
        uniform = random_numbers(ctx.keys, 0, 1)[:, 0].double() / 2.0**64 + 0.5
        factors = torch.where(uniform < chances, 1 / chances, 0.0)
        return gradient * factors[:, None].to(gradient.dtype), None, None
