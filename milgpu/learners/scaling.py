"""Imputing and scaling features, from training instances alone."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.runtime.errors import InputError


@dataclass(frozen=True, eq=False)
class Scaler:
    """`(x - shift) / scale`, with `fill` in place of NaN. A constant feature is shifted to zero and not scaled."""

    shift: np.ndarray
    scale: np.ndarray
    fill: np.ndarray | None = None

    @classmethod
    def fit(cls, x: Tensor, kind: str | None, impute: str | None = None) -> "Scaler":
        x, fill = x.double(), None
        if impute is not None:
            fill = x.nanmean(0) if impute == "mean" else (x.nanmedian(0).values - (-x).nanmedian(0).values) / 2
            fill = fill.nan_to_num(0.0)  # a feature with no value at all becomes a constant
            x = torch.where(x.isnan(), fill, x)
        scaler = cls.identity(x.shape[1]) if kind is None else cls.fit_blocks([x], kind)
        return scaler if fill is None else replace(scaler, fill=fill.cpu().numpy())

    @classmethod
    def identity(cls, n_features: int) -> "Scaler":
        return cls(np.zeros(n_features), np.ones(n_features))

    @classmethod
    def fit_blocks(cls, blocks: Iterable[Tensor], kind: str) -> "Scaler":
        """From rows that come a block at a time, and have no gaps. Moments merge as in Chan, Golub and LeVeque."""
        count = 0
        for block in blocks:
            x, share = block.double(), len(block) / (count + len(block))
            own = x.amin(0), x.amax(0), x.mean(0), x.var(0, correction=0)
            if not count:
                low, high, mean, variance = own
            else:
                low, high, step = low.minimum(own[0]), high.maximum(own[1]), own[2] - mean
                mean, variance = mean + share * step, (1 - share) * (variance + share * step**2) + share * own[3]
            count += len(x)
        shift, scale = (mean, variance.sqrt()) if kind == "standard" else (low, high - low)
        constant = (high - low <= 4 * torch.finfo(high.dtype).eps * high.abs()) | (scale == 0)
        shift, scale = torch.where(constant, low, shift), scale.masked_fill(constant, 1.0)
        if not (finite := shift.isfinite() & scale.isfinite()).all():
            raise InputError(f"feature {int(finite.int().argmin())} is too large to scale; divide it by a constant")
        return cls(shift.cpu().numpy(), scale.cpu().numpy())

    def __call__(self, bags: Bags) -> Bags:
        self.check(bags)
        return bags.with_features(self.on(bags.device, torch.float64)(bags.x))

    def check(self, bags: Bags) -> None:
        if self.fill is None and bags.schema.impute and bags.x.isnan().any():
            raise InputError("the data have missing values, but the model was trained without impute=; train it with")

    def on(self, device: torch.device, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """The map from rows on `device` to scaled rows of `dtype`. It may return its argument, and never alters it."""
        if self.fill is None and not self.shift.any() and (self.scale == 1).all():
            return lambda x: x.to(dtype)
        shift, scale = torch.tensor(self.shift).to(device), torch.tensor(self.scale).to(device)
        fill = None if self.fill is None else torch.tensor(self.fill).to(device)

        def scaled(x: Tensor) -> Tensor:
            exact = torch.promote_types(x.dtype, dtype)  # rounding before the shift could lose a feature's spread
            x = x if fill is None else torch.where(x.isnan(), fill.to(exact), x)
            return (x - shift.to(exact)).div_(scale.to(exact)).to(dtype)

        return scaled
