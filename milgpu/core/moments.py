"""Each feature's range, mean and variance, in a form that adds up over blocks of rows."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import reduce

from torch import Tensor

from milgpu.core.blocks import blocks_of, extremes

KEPT_ROWS = 8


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
