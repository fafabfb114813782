"""Passes over a tall matrix on the device where it lies, a block of rows at a time, so that nothing large is copied."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, reduce

import numpy as np
import torch
from torch import Tensor

from milgpu.runtime.device import memory_budget

# The values that are converted to float64 at a time: few enough for a CPU's cache, or enough to keep a GPU busy.
HOST_BLOCK = 2**18
DEVICE_BLOCK = 2**24
LEAST_DEVICE_BLOCK = 2**19
BYTES_PER_VALUE = 64  # of the copies that the work on a block makes
NARROW = 128  # columns, below which the CPU finds their extremes ten times as fast if rows are laid side by side
WIDE = 1024
GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64
KEPT_ROWS = 8


def block_values(device: torch.device) -> int:
    """How many values to work on at a time. On a GPU it is a power of two that shrinks with the memory budget."""
    if device.type == "cpu":
        return HOST_BLOCK
    affordable = max(LEAST_DEVICE_BLOCK, memory_budget(device) // BYTES_PER_VALUE)
    return min(DEVICE_BLOCK, 2 ** (affordable.bit_length() - 1))


def block_rows(x: Tensor) -> int:
    """How many rows of a matrix to work on at a time."""
    values = HOST_BLOCK if x.numel() <= HOST_BLOCK else block_values(x.device)  # asking for the budget takes time
    return max(1, values // x.shape[1])


def blocks_of(x: Tensor) -> tuple[Tensor, ...]:
    """The rows of a matrix, in blocks of the size that suits its device."""
    return x.split(block_rows(x))


def in_blocks(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`, for a function that maps each row of a matrix by itself."""
    rows = block_rows(x)
    if len(x) <= rows:
        return function(x)
    first = function(x[:rows])
    result = first.new_empty((len(x), *first.shape[1:]))
    result[:rows] = first
    for start in range(rows, len(x), rows):
        result[start : start + rows] = function(x[start : start + rows])
    return result


def extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x.amin(0)` and `x.amax(0)` of a matrix."""
    n_rows, width = x.shape
    abreast = WIDE // width
    if x.device.type != "cpu" or width >= NARROW or n_rows < 8 * abreast or not x.is_contiguous():
        return x.amin(0), x.amax(0)
    n_even = n_rows - n_rows % abreast
    wide = x[:n_even].view(-1, abreast * width)
    candidates = torch.cat([wide.amin(0).view(-1, width), wide.amax(0).view(-1, width), x[n_even:]])
    return candidates.amin(0), candidates.amax(0)


def ascending(values: Tensor) -> Tensor:
    """Values sorted along their last axis. On the CPU, NumPy sorts several times as fast as torch."""
    return torch.from_numpy(np.sort(values.numpy())) if values.device.type == "cpu" else values.sort().values


def column_quantiles(x: Tensor, levels: list[float]) -> Tensor:
    """`numpy.nanquantile` of a float64 matrix along its rows, of shape (levels, columns)."""
    shares = torch.tensor(levels, dtype=x.dtype).to(x.device)

    def of_columns(columns: Tensor) -> Tensor:
        columns = columns.contiguous()
        n_known = (~columns.isnan()).sum(1, keepdim=True)
        ordered = ascending(columns.nan_to_num(torch.inf))  # a GPU may sort NaN by its sign bit
        ranks = shares * (n_known - 1).clamp_min(0)
        below = ordered.gather(1, ranks.floor().long())
        above = ordered.gather(1, ranks.ceil().long())
        return below.lerp(above, ranks.frac())

    return in_blocks(of_columns, x.T).T


def run_totals(values: Tensor, sizes: np.ndarray) -> np.ndarray:
    """The sums, modulo 2^64, of consecutive runs of whole numbers or flags. Only those sums come to the host."""
    last_rows = torch.from_numpy(np.cumsum(sizes) - 1).to(values.device)
    return np.diff(values.cumsum(0).index_select(0, last_rows).cpu().numpy(), prepend=0)


def row_hashes(x: Tensor, prepare: Callable[[Tensor], Tensor]) -> Tensor:
    """A hash of the bits of each row of a matrix, as `prepare` leaves a block of them: in float32 or float64.

    Hashes are the same on every device. Model files hold some, so they must never change. They are 64-bit words without
    a sign. Torch keeps those as int64, whose sums and products wrap around alike.
    """

    def of_block(block: Tensor) -> Tensor:
        values = prepare(block) + 0.0  # the sum turns -0 into 0
        words = values.reshape(-1).view(torch.int32).view(len(block), -1)
        factors = hash_factors(words.shape[1])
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
def hash_factors(count: int) -> np.ndarray:
    """What `row_hashes` multiplies the words of a row by."""
    return (mixed(torch.arange(1, count + 1, device="cpu")) | 1).numpy().view(np.uint64)


@dataclass(frozen=True, eq=False)
class Moments:
    """What a scaler needs to know of some rows.

    Attributes
    ----------
    count : int
        The number of rows.
    low, high, mean, variance : float64 tensor of shape (features,)
    some_rows : tensor of shape (at most `KEPT_ROWS`, features), or None
        Evenly spaced, so that a bag on disk can be sampled without reading it again. Joined moments have none.
    """

    count: int
    low: Tensor
    high: Tensor
    mean: Tensor
    variance: Tensor
    some_rows: Tensor | None = None

    @classmethod
    def of(cls, x: Tensor, prepare: Callable[[Tensor], Tensor] = Tensor.double) -> "Moments":
        """Those of a tensor of shape (rows, features), as `prepare` leaves each block of its rows: without NaN."""
        moments = cls.joined(cls._of_block(prepare(block)) for block in blocks_of(x))
        return replace(moments, some_rows=x[:: math.ceil(len(x) / KEPT_ROWS)].clone())

    @classmethod
    def joined(cls, parts: Iterable["Moments"]) -> "Moments":
        """Those of all the rows of one or more parts, as in Chan, Golub and LeVeque (COMPSTAT 1982)."""
        return reduce(cls._join, parts)

    @classmethod
    def _of_block(cls, block: Tensor) -> "Moments":
        x = block.double()
        mean = x.mean(0)
        variance = (x - mean).square_().mean(0)
        low, high = extremes(block)
        return cls(len(x), low.double(), high.double(), mean, variance)

    def _join(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        share = other.count / count
        step = other.mean - self.mean
        mean = self.mean + share * step
        variance = (1 - share) * (self.variance + share * step**2) + share * other.variance
        return Moments(count, self.low.minimum(other.low), self.high.maximum(other.high), mean, variance)
