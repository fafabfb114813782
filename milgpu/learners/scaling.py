"""Imputing and scaling features, from training instances alone."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from milgpu.bags import Bags
from milgpu.errors import InputError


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
        low, high = x.amin(0), x.amax(0)
        if kind is None:
            shift, scale = torch.zeros_like(low), torch.ones_like(low)
        else:
            shift, scale = (x.mean(0), x.std(0, correction=0)) if kind == "standard" else (low, high - low)
            constant = (high - low <= 4 * torch.finfo(x.dtype).eps * high.abs()) | (scale == 0)
            shift, scale = torch.where(constant, low, shift), scale.masked_fill(constant, 1.0)
        if not (finite := shift.isfinite() & scale.isfinite()).all():
            raise InputError(f"feature {int(finite.int().argmin())} is too large to scale; divide it by a constant")
        return cls(shift.cpu().numpy(), scale.cpu().numpy(), None if fill is None else fill.cpu().numpy())

    def __call__(self, bags: Bags) -> Bags:
        x = bags.x.double()
        if self.fill is not None:
            x = torch.where(x.isnan(), torch.tensor(self.fill).to(x.device), x)
        elif bags.schema.impute and x.isnan().any():
            raise InputError("the data have missing values, but the model was trained without impute=; train it with")
        return bags.with_features(
            (x - torch.tensor(self.shift).to(x.device)).div_(torch.tensor(self.scale).to(x.device))
        )
