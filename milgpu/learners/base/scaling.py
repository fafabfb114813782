"""Imputing and scaling features, from training instances alone."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.moments import Moments
from milgpu.runtime.errors import InputError

ROBUST_LIMIT = 10.0  # interquartile ranges


@dataclass(frozen=True, eq=False)
class Scaler:
    """`(x - shift) / scale`, with `fill` in place of NaN. A constant feature is shifted to zero and not scaled.

    Calling it on `Bags` gives them scaled, in float64.

    Attributes
    ----------
    shift, scale : ndarray of shape (features,)
    fill : ndarray of shape (features,) or None
    """

    shift: np.ndarray
    scale: np.ndarray
    fill: np.ndarray | None = None

    @classmethod
    def fit(cls, x: Tensor, kind: str | None, impute: str | None = None) -> "Scaler":
        """Fit to rows in memory.

        Parameters
        ----------
        x : tensor of shape (instances, features)
        kind : "standard", "minmax", "robust" or None
        impute : "mean", "median" or None
            What takes the place of NaN.

        Returns
        -------
        Scaler
        """
        x = x.double()
        if impute is None and kind == "robust":
            return RobustScaler.of_rows(x)
        if impute is None:
            return cls.identity(x.shape[1]) if kind is None else cls.fit_blocks([x], kind)
        fill = x.nanmean(0) if impute == "mean" else _nanmedian(x)
        fill = fill.nan_to_num(0.0)  # a feature with no value at all becomes a constant
        return replace(cls.fit(torch.where(x.isnan(), fill, x), kind), fill=fill.cpu().numpy())

    @classmethod
    def identity(cls, n_features: int) -> "Scaler":
        """The scaler that changes nothing."""
        return cls(np.zeros(n_features), np.ones(n_features))

    @classmethod
    def fit_blocks(cls, blocks: Iterable[Tensor], kind: str) -> "Scaler":
        """Fit to rows that come a block at a time.

        Parameters
        ----------
        blocks : iterable of tensors of shape (rows, features)
            They have no NaN.
        kind : "standard" or "minmax"

        Returns
        -------
        Scaler
        """
        return cls.of_moments(Moments.joined(map(Moments.of, blocks)), kind)

    @classmethod
    def of_moments(cls, moments: Moments, kind: str) -> "Scaler":
        """The scaler of the kind "standard" or "minmax" for rows with these moments."""
        low = moments.low
        high = moments.high
        shift = moments.mean if kind == "standard" else low
        scale = moments.variance.sqrt() if kind == "standard" else high - low
        constant = (high - low <= 4 * torch.finfo(high.dtype).eps * high.abs()) | (scale == 0)
        shift = torch.where(constant, low, shift)
        scale = scale.masked_fill(constant, 1.0)
        finite = shift.isfinite() & scale.isfinite()
        if not finite.all():
            raise InputError(f"feature {int(finite.int().argmin())} is too large to scale; divide it by a constant")
        return cls(shift.cpu().numpy(), scale.cpu().numpy())

    def __call__(self, bags: Bags) -> Bags:
        self.check(bags)
        return bags.with_features(self.on(bags.device, torch.float64)(bags.x))

    def check(self, bags: Bags) -> None:
        """Refuse bags with missing values, if this scaler has nothing to fill them with."""
        if self.fill is None and bags.schema.impute and bags.x.isnan().any():
            raise InputError("the data have missing values, but the model was trained without impute=; train it with")

    def on(self, device: torch.device, dtype: torch.dtype, overwrite: bool = False) -> Callable[[Tensor], Tensor]:
        """The map from rows on `device` to scaled rows of `dtype`.

        It may return its argument, and alters it only with `overwrite`.
        """
        if self.fill is None and not self.shift.any() and (self.scale == 1).all():
            return lambda x: x.to(dtype)
        shift = torch.tensor(self.shift).to(device)
        scale = torch.tensor(self.scale).to(device)
        fill = None if self.fill is None else torch.tensor(self.fill).to(device)

        def scaled(x: Tensor) -> Tensor:
            exact = torch.promote_types(x.dtype, dtype)  # rounding before the shift could lose a feature's spread
            if fill is not None:
                x = torch.where(x.isnan(), fill.to(exact), x)
            if not overwrite or x.dtype != exact:
                return (x - shift.to(exact)).div_(scale.to(exact)).to(dtype)
            _scale_in_place(x, shift.to(exact), scale.to(exact))
            return x.to(dtype)

        return scaled


@dataclass(frozen=True, eq=False)
class RobustScaler(Scaler):
    """`(x - median) / interquartile range`, clipped at `limit` either side of zero.

    Without the clipping, an extreme value would still rule a kernel's width and a network's gradient.
    """

    limit: float = ROBUST_LIMIT

    @classmethod
    def of_rows(cls, x: Tensor) -> "RobustScaler":
        """The scaler for rows of shape (rows, features), which have no NaN."""
        rows = x.cpu().numpy()
        lower, median, upper = np.quantile(rows, [0.25, 0.5, 0.75], axis=0)
        scale = upper - lower
        for feature in np.flatnonzero(scale == 0):  # one that mostly has one value is scaled by its others
            distances = np.abs(rows[:, feature] - median[feature])
            scale[feature] = np.median(distances[distances > 0]) if distances.any() else 1.0
        return cls(median, scale)

    def on(self, device: torch.device, dtype: torch.dtype, overwrite: bool = False) -> Callable[[Tensor], Tensor]:
        scaled = super().on(device, dtype, overwrite)
        clip = torch.clamp_ if overwrite else torch.clamp
        return lambda x: clip(scaled(x), -self.limit, self.limit)


def _scale_in_place(x: Tensor, shift: Tensor, scale: Tensor) -> None:
    if x.device.type == "cpu":
        from milgpu.learners.base.host_scaling import scale_in_place

        scale_in_place(x.numpy(), shift.numpy(), scale.numpy())
    else:
        x.sub_(shift).div_(scale)


def _nanmedian(x: Tensor) -> Tensor:
    """The mean of the two middle values of each column; torch's own median is the lower of them."""
    lower = x.nanmedian(0).values
    upper = -(-x).nanmedian(0).values
    return (lower + upper) / 2
