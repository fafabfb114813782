"""Hashes of rows, which are the same on every device. Model files hold some, so they must never change.

They are 64-bit words without a sign. Torch keeps those as int64, whose sums and products wrap around alike.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from milgpu.core.blocks import in_blocks

GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64


def row_hashes(x: Tensor, prepare: Callable[[Tensor], Tensor]) -> Tensor:
    """A hash of the bits of each row of a matrix, as `prepare` leaves a block of them: in float32 or float64."""

    def of_block(block: Tensor) -> Tensor:
        values = prepare(block) + 0.0  # the sum turns -0 into 0
        words = values.reshape(-1).view(torch.int32).view(len(block), -1)
        factors = _factors(words.shape[1])
        if x.device.type == "cpu":  # NumPy needs no widened copy
            return torch.from_numpy(np.einsum("ij,j->i", words.numpy().view(np.uint32), factors).view(np.int64))
        on_device = torch.from_numpy(factors.view(np.int64)).to(x.device)
        return (words.long() & (2**32 - 1)).mul_(on_device).sum(1)

    return in_blocks(of_block, x)


def mixed(numbers: Tensor) -> Tensor:
    """A hash of each int64, such that sums of hashes do not agree where sums of numbers do."""
    for _ in range(3):
        high_bits = (numbers >> 31).bitwise_and_(2**33 - 1)  # less the copies of the sign
        numbers = high_bits.bitwise_xor_(numbers).mul_(GOLDEN_RATIO)
    return numbers


@cache
def _factors(count: int) -> np.ndarray:
    return (mixed(torch.arange(1, count + 1, device="cpu")) | 1).numpy().view(np.uint64)
