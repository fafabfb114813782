"""Imputing and scaling features, from training instances alone."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from milgpu.core.bags import Bags, SparseBags
from milgpu.core.blocks import Moments, column_quantiles, in_blocks
from milgpu.core.registry import storable
from milgpu.core.sparse import SparseMatrix
from milgpu.preprocessing.outliers import CODES, Ranges
from milgpu.runtime.errors import InputError

ROBUST_LIMIT = 10.0  # interquartile ranges
AUTO_KINDS = {"auto": "standard", "auto_minmax": "minmax"}  # and what each is on ordinary data
WIDTH = 0.25  # spreads from the median, within which a feature with a heavy tail stays about linear
SPARSE = 0.9  # the share of zeros from which data are sparse
LARGER_UNIT = 30.0  # a sparse feature has another unit than the rest if it is this many times as large
SMALLER_UNIT = 1000.0  # or as small, which must allow for the weight of a rare word


@storable("Scaler")
@dataclass(frozen=True, eq=False)
class Scaler:
    """`(x - shift) / scale`, with `fill` in place of NaN. A constant feature is shifted to zero and not scaled.

    Calling it on `Bags` gives them scaled, in float64.

    Attributes
    ----------
    shift, scale : ndarray of shape (features,)
    fill : ndarray of shape (features,) or None
    ranges : Ranges or None
        Where the training values lay. New bags are compared with it.
    """

    shift: np.ndarray
    scale: np.ndarray
    fill: np.ndarray | None = None
    ranges: Ranges | None = field(default=None, kw_only=True)

    tames: ClassVar[bool] = False  # whether sentinels count as missing, and strays are clipped

    @classmethod
    def fit(cls, x: Tensor, kind: str | None, impute: str | None = None) -> "Scaler":
        """Fit to rows in memory.

        Parameters
        ----------
        x : tensor of shape (instances, features)
        kind : "auto", "auto_minmax", "standard", "minmax", "robust" or None
        impute : "mean", "median" or None
            What takes the place of NaN.

        Returns
        -------
        Scaler
        """
        if kind in AUTO_KINDS:
            return AutoScaler.of_rows(x, kind, impute)
        if impute is not None:
            x = x.double()
            fill = _fill(x, impute)
            return replace(cls.fit(torch.where(x.isnan(), fill, x), kind), fill=fill.cpu().numpy())
        if kind == "robust":
            return RobustScaler.of_rows(x.double())
        return cls.identity(x.shape[1]) if kind is None else cls.of_moments(Moments.of(x), kind)

    @classmethod
    def identity(cls, n_features: int) -> "Scaler":
        """The scaler that changes nothing."""
        return cls(np.zeros(n_features), np.ones(n_features))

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
        both = torch.stack([shift, scale]).cpu().numpy()
        finite = np.isfinite(both).all(0)
        if not finite.all():
            raise InputError(f"feature {finite.argmin()} is too large to scale; divide it by a constant")
        return cls(both[0].copy(), both[1].copy())

    def __call__(self, bags: Bags) -> Bags:
        return bags.with_features(self.for_bags(bags).in_float64(bags.x))

    def in_float64(self, x: Tensor) -> Tensor:
        """Rows of shape (rows, features), scaled on their device. The result may be `x` itself."""
        if type(self) is Scaler and self._is_identity:
            return x.double()
        return in_blocks(self.on(x.device, torch.float64), x)

    @property
    def _is_identity(self) -> bool:
        """Whether `fill`, `shift` and `scale` change nothing."""
        return self.fill is None and not self.shift.any() and bool((self.scale == 1).all())

    def for_bags(self, bags: Bags) -> "Scaler":
        """This scaler; or if the training bags had no gaps and these have some, one that fills in the median."""
        if self.fill is not None or not bags.schema.impute or not bags.x.isnan().any():
            return self
        if self.ranges is None:
            raise InputError("the data have missing values, and this model has no medians to fill in; train it again")
        return replace(self, fill=self.ranges.median)

    @property
    def weights(self) -> np.ndarray:
        """The indices of the features that are not standardised, because the data were sparse."""
        return np.arange(0)

    def on(self, device: torch.device, dtype: torch.dtype, overwrite: bool = False) -> Callable[[Tensor], Tensor]:
        """The map from rows on `device` to scaled rows of `dtype`.

        It may return its argument, and alters it only with `overwrite`.
        """
        if self._is_identity:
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

    def for_training(self) -> "Scaler":
        """A scaler that gives the same on the rows that this one was fitted to, and may be quicker."""
        return self

    def unscaled(self, feature: int, values: np.ndarray) -> np.ndarray:
        """Thresholds on one scaled feature, in its own units: `scaled <= value` where `x <= unscaled(value)`.

        A threshold beyond the point at which the feature is clipped is infinite.
        """
        return np.asarray(values, np.float64) * self.scale[feature] + self.shift[feature]


@storable("RobustScaler")
@dataclass(frozen=True, eq=False)
class RobustScaler(Scaler):
    """`(x - median) / interquartile range`, clipped at `limit` either side of zero.

    Without the clipping, an extreme value would still rule a kernel's width and a network's gradient.
    """

    limit: float = ROBUST_LIMIT

    @classmethod
    def of_rows(cls, x: Tensor) -> "RobustScaler":
        """The scaler for float64 rows of shape (rows, features), which have no NaN."""
        lower, median, upper = column_quantiles(x, [0.25, 0.5, 0.75]).cpu().numpy().copy()
        scale = upper - lower
        sparse = np.flatnonzero(scale == 0)  # a feature that mostly has one value is scaled by its others
        if len(sparse):
            columns = x.index_select(1, torch.from_numpy(sparse).to(x.device))
            distances = columns.sub_(torch.from_numpy(median[sparse]).to(x.device)).abs_()
            (usual,) = column_quantiles(distances.masked_fill_(distances == 0, torch.nan), [0.5]).cpu().numpy()
            scale[sparse] = np.nan_to_num(usual, nan=1.0)
        return cls(median, scale)

    def on(self, device: torch.device, dtype: torch.dtype, overwrite: bool = False) -> Callable[[Tensor], Tensor]:
        scaled = super().on(device, dtype, overwrite)
        clip = torch.clamp_ if overwrite else torch.clamp
        return lambda x: clip(scaled(x), -self.limit, self.limit)

    def unscaled(self, feature: int, values: np.ndarray) -> np.ndarray:
        return super().unscaled(feature, _opened(values, -self.limit, self.limit))


@storable("AutoScaler")
@dataclass(frozen=True, eq=False)
class AutoScaler(Scaler):
    """The standard scaler or the one to [0, 1], after each feature has had the treatment that its `ranges` call for.

    - A sentinel counts as missing, in new rows too. It takes the place of `fill`, or without one of the median.
    - A feature with strays is clipped, one spread beyond its ordinary values.
    - A feature with a heavy tail becomes `width * asinh((x - median) / width)`, which is linear near the median and
      logarithmic far from it.
    - In sparse data, the sparse features are neither shifted nor scaled.

    Attributes
    ----------
    width : ndarray of shape (features,)
        0 for a feature whose tails stay as they are.
    """

    ranges: Ranges = field(kw_only=True)
    width: np.ndarray = field(kw_only=True)

    tames: ClassVar[bool] = True

    @classmethod
    def of_rows(cls, x: Tensor, kind: str, impute: str | None = None) -> "AutoScaler":
        """The scaler of one of the `AUTO_KINDS` for rows of shape (rows, features)."""
        taming = cls.taming(Ranges.of_rows(x), kind)
        if impute is not None:
            blanking = replace(taming, fill=np.full(x.shape[1], np.nan), width=np.zeros(x.shape[1]))
            fill = _fill(blanking.in_float64(x), impute)
            taming = replace(taming, fill=fill.cpu().numpy())
        return taming.finished(Moments.of(x, taming.for_training().on(x.device, torch.float64)), kind)

    @classmethod
    def taming(cls, ranges: Ranges, kind: str) -> "AutoScaler":
        """The scaler that only treats sentinels, strays and tails. `finished` adds the shift and the scale."""
        is_bent = ranges.is_heavy & ~ranges.is_sparse & ~_are_weights(ranges) & (kind == "auto")
        width = np.where(is_bent, WIDTH * ranges.spread, 0.0)
        return cls(np.zeros(len(width)), np.ones(len(width)), ranges=ranges, width=width)

    def finished(self, moments: Moments, kind: str) -> "AutoScaler":
        """The whole scaler, given the moments of the training rows as `taming` leaves them."""
        usual = Scaler.of_moments(moments, AUTO_KINDS[kind])
        are_weights = _are_weights(self.ranges) & (kind == "auto")
        sizes = torch.maximum(moments.high, -moments.low).cpu().numpy()
        scale = usual.scale.copy()
        scale[are_weights] = _units(sizes[are_weights])
        return replace(self, shift=np.where(are_weights, 0.0, usual.shift), scale=scale)

    @property
    def is_plain(self) -> bool:
        """Whether the training rows had nothing to tame."""
        return not (self.width.any() or self.ranges.has_strays.any() or self.ranges.has_sentinels.any())

    @property
    def weights(self) -> np.ndarray:
        return np.flatnonzero(_are_weights(self.ranges))

    def for_training(self) -> Scaler:
        return Scaler(self.shift, self.scale, self.fill) if self.is_plain else self

    def on(self, device: torch.device, dtype: torch.dtype, overwrite: bool = False) -> Callable[[Tensor], Tensor]:
        scaled = Scaler(self.shift, self.scale).on(device, dtype, overwrite)
        filled = self._filling(device)
        tamed = self._clipping_and_bending(device, overwrite)
        is_plain = self.is_plain and self.fill is None

        def treated(x: Tensor) -> Tensor:
            if is_plain and not _may_have_codes(x):
                return scaled(x)
            return scaled(tamed(filled(x.to(torch.promote_types(x.dtype, dtype)))))

        return treated

    def _filling(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """The map that replaces gaps and sentinels."""
        fill = self.ranges.median if self.fill is None else self.fill
        constants = torch.tensor(np.stack([fill, self.ranges.floor, self.ranges.ceiling])).to(device)
        codes = torch.tensor(CODES).to(device)

        def filled(x: Tensor) -> Tensor:
            fill, floor, ceiling = constants.to(x.dtype)
            if self.fill is not None:
                x = torch.where(x.isnan(), fill, x)
            if not _may_have_codes(x):
                return x
            is_outside = (x < floor) | (x > ceiling)
            if x.device.type == "cpu" and not is_outside.any():
                return x
            # On a GPU, `isin` makes a flag for each pair of a value and a code.
            is_coded = in_blocks(lambda block: torch.isin(block.abs().float(), codes), x)
            return torch.where(is_outside & is_coded, fill, x)

        return filled

    def _clipping_and_bending(self, device: torch.device, overwrite: bool) -> Callable[[Tensor], Tensor]:
        """The map that treats strays and heavy tails. It touches only the features that have them."""
        features = np.flatnonzero(self.ranges.has_strays | (self.width > 0))
        if not len(features):
            return lambda x: x
        index = torch.from_numpy(features).to(device)
        is_bent = torch.from_numpy(self.width[features] > 0).to(device)
        constants = torch.tensor(np.stack([*self._limits(), self.ranges.median, self.width])[:, features]).to(device)

        def tamed(x: Tensor) -> Tensor:
            lowest, highest, median, width = constants.to(x.dtype)
            places = index.expand(len(x), -1)
            columns = x.gather(1, places).clamp_(lowest, highest)
            columns = torch.where(is_bent, _asinh((columns - median).div_(width)).mul_(width), columns)
            return x.scatter_(1, places, columns) if overwrite else x.scatter(1, places, columns)

        return tamed

    def _limits(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each feature is clipped, below and above."""
        margin = np.where(self.ranges.has_strays, self.ranges.spread, np.inf)
        return self.ranges.low - margin, self.ranges.high + margin

    def unscaled(self, feature: int, values: np.ndarray) -> np.ndarray:
        if self.ranges.has_strays[feature]:
            limits = torch.tensor(np.stack(self._limits()))
            values = _opened(values, *self.on(limits.device, torch.float64)(limits)[:, feature].tolist())
        tamed = super().unscaled(feature, values)
        width = self.width[feature]
        return self.ranges.median[feature] + width * np.sinh(tamed / width) if width else tamed


@storable("SparseScaler")
@dataclass(frozen=True, eq=False)
class SparseScaler(Scaler):
    """For sparse rows, which stay sparse. A feature that is mostly zero is divided by its `scale`, and never shifted.

    Calling it on `Bags` gives `SparseBags`, whichever kind they were.

    Attributes
    ----------
    dense : int ndarray of shape (dense features,)
        The other features, such as an amount beside a sentence's words.
    of_dense : Scaler or None
        An ordinary scaler for those.
    """

    dense: np.ndarray = field(kw_only=True)
    of_dense: Scaler | None = field(kw_only=True)

    @classmethod
    def of_matrix(cls, x: SparseMatrix, kind: str | None) -> "SparseScaler":
        """The scaler of one of the kinds that `Scaler.fit` takes. Beyond "auto" and "standard", sizes become 1."""
        dense = np.flatnonzero(2 * x.counts() > len(x))
        of_dense = Scaler.fit(torch.from_numpy(x.csr[:, dense].toarray()), kind) if len(dense) else None
        sizes = np.zeros(x.shape[1])
        np.maximum.at(sizes, x.csr.indices, np.abs(x.csr.data, dtype=np.float64))
        sizes[dense] = 0.0
        if kind == "standard":
            sizes = x.moments()[1].sqrt().numpy()
        scale = _units(sizes) if kind == "auto" else sizes
        scale = np.where((scale > 0) & (kind is not None), scale, 1.0)
        return cls(np.zeros(len(scale)), scale, dense=dense, of_dense=of_dense)

    def __call__(self, bags: Bags) -> Bags:
        x = bags.matrix if isinstance(bags, SparseBags) else SparseMatrix(bags.x.cpu().double().nan_to_num().numpy())
        scale = self.scale.copy()
        scale[self.dense] = np.inf  # which leaves their places empty
        scaled = x / torch.from_numpy(scale)
        if self.of_dense is not None:
            own = scipy.sparse.csr_array(self.of_dense.in_float64(torch.from_numpy(x.csr[:, self.dense].toarray())))
            in_place = scipy.sparse.csr_array((own.data, self.dense[own.indices], own.indptr), x.shape)
            scaled = SparseMatrix(scaled.csr + in_place)
        return bags.with_features(scaled)

    @property
    def weights(self) -> np.ndarray:
        return np.delete(np.arange(len(self.scale)), self.dense)


def _are_weights(ranges: Ranges) -> np.ndarray:
    """A mask of the features that are mostly zero, in data that are nearly all zero, as the weights of words are.

    Standardising such a feature would let its few other values rule every distance.
    """
    return (ranges.zeros >= 0.5) & (ranges.zeros.mean() >= SPARSE)


def _units(sizes: np.ndarray) -> np.ndarray:
    """What to divide sparse features by, given the greatest magnitude of each: 1, unless their units are unusual."""
    if not sizes.any():
        return np.ones(len(sizes))
    narrow, usual, wide = np.quantile(sizes[sizes > 0], [0.1, 0.5, 0.9])
    if wide >= LARGER_UNIT * narrow:  # they have no unit in common
        return np.where(sizes > 0, sizes, 1.0)
    shared = 1.0 if 1 / LARGER_UNIT < usual < LARGER_UNIT else usual
    has_own = (sizes > LARGER_UNIT * usual) | ((sizes > 0) & (sizes < usual / SMALLER_UNIT))
    return shared * np.where(has_own, sizes / usual, 1.0)


def _asinh(z: Tensor) -> Tensor:
    """On a CPU this takes a quarter of the time of torch's own, which is not vectorised."""
    return z.hypot(z.new_ones(())).add_(z.abs()).log_().copysign_(z)


def _may_have_codes(x: Tensor) -> bool:
    """A quick look, on one thread so that each of a feed's readers can take it. An accelerator is not waited for."""
    if x.device.type != "cpu":
        return True
    rows = x.detach().to(torch.promote_types(x.dtype, torch.float32)).numpy()
    return not -CODES.min() < rows.min() <= rows.max() < CODES.min()


def _opened(thresholds: np.ndarray, lowest: float, highest: float) -> np.ndarray:
    """Thresholds on a feature that is clipped at these limits, as they act on it before the clipping."""
    thresholds = np.asarray(thresholds, np.float64)
    return np.where(thresholds < lowest, -np.inf, np.where(thresholds >= highest, np.inf, thresholds))


def _fill(x: Tensor, impute: str) -> Tensor:
    """The "mean" or the "median" of each column's known values. A feature with no value at all becomes a constant."""
    return (x.nanmean(0) if impute == "mean" else column_quantiles(x, [0.5])[0]).nan_to_num(0.0)


def _scale_in_place(x: Tensor, shift: Tensor, scale: Tensor) -> None:
    if x.device.type == "cpu":
        from milgpu.preprocessing.host_scaling import scale_in_place

        scale_in_place(x.numpy(), shift.numpy(), scale.numpy())
    else:
        x.sub_(shift).div_(scale)
