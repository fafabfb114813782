"""Where each feature's ordinary values lie, and which values are so far out that a fit would see little else.

A *sentinel* is a code for a missing value, such as -9999, far outside its feature's range. A *stray* is any other
value that lies far out and beyond a wide gap. A *heavy tail* reaches far out without such a gap.
"""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.blocks import KEPT_ROWS, blocks_of, extremes, in_blocks, run_totals
from milgpu.core.deferred import DeferredBags, blocks_of_bags
from milgpu.core.lazy import LazyBags
from milgpu.core.registry import storable
from milgpu.runtime.errors import DataWarning, listed

# The magnitudes that stand for a missing value: rows of nines, and the limits of integers. They are compared in
# float32. Stored models rely on this list, so a change to it takes a migration.
CODES = np.array(
    [*(10**digits - 1 for digits in range(3, 8)), 999.9, 999.99, 9999.9, 9999.99, 2**15 - 1, 2**15, 2**16 - 1, 2**31],
    np.float32,
)
# In training, these are true readings at the top of a sensor's range.
SATURATED = (2**15 - 1, 2**15, 2**16 - 1)
TAIL = 4  # a tail is heavy if it reaches this many spreads from the median
TAIL_SHARE = 0.001  # with at least this share of the values
FAR = 30  # a stray lies this many spreads from the median
GAP = 10  # and this many times as far out as every nearer value
SPARSE_FAR = 30 * FAR  # in a feature that mostly has one value, whose other values may be of any size
COMMON = 0.05  # far values that are more than this share of a feature,
VARIED = 20  # and that have more distinct values than this, are its heavy tail
SAMPLE_VALUES = 2**18  # from which the medians and the spreads are taken
STAND_IN_VALUES = 2**23
FEWEST_ROWS = 500  # of that sample, however many features there are


@storable("Ranges")
@dataclass(frozen=True, eq=False)
class Ranges:
    """What the training instances say of each feature. Every attribute has the shape (features,).

    Attributes
    ----------
    median : ndarray
    spread : ndarray
        The range of the middle 80% of the values. Where most values are the median, it is at least the usual distance
        of the others.
    low, high : ndarray
        The least and the greatest value that is neither a sentinel nor a stray.
    floor, ceiling : ndarray
        One of the `CODES` is a sentinel if it lies beyond these.
    reach : ndarray
        95% of the values are no farther than this from the median.
    small : ndarray
        A quarter of the values are no farther than this from zero.
    zeros, gaps : ndarray
        The shares of the values that are 0, and that are missing.
    is_sparse : bool ndarray
        Whether the middle 80% of the values are all the same.
    is_heavy, has_strays, has_sentinels : bool ndarray
    """

    median: np.ndarray
    spread: np.ndarray
    low: np.ndarray
    high: np.ndarray
    floor: np.ndarray
    ceiling: np.ndarray
    reach: np.ndarray
    small: np.ndarray
    zeros: np.ndarray
    gaps: np.ndarray
    is_sparse: np.ndarray
    is_heavy: np.ndarray
    has_strays: np.ndarray
    has_sentinels: np.ndarray

    @classmethod
    def of(cls, bags: Bags) -> "Ranges":
        """Those of some bags.

        Bags on disk are judged by their extremes and a few rows of each, which are known from their moments. Only if
        these show something to tame is a fair sample read.
        """
        if not isinstance(bags, LazyBags):
            return cls.of_rows(bags.x.detach())
        ends = _extremes_of_each(bags)
        most = _sample_size(bags.n_features)

        def judged_by(sample: Tensor) -> Ranges:
            return cls._of_evidence(sample, torch.cat([sample, ends]), n_drawn=len(sample))

        chosen = bags.numbers[_drawn(len(bags), most // KEPT_ROWS)].tolist()
        ranges = judged_by(torch.cat([cast(Tensor, bags.cache.moments(number).some_rows) for number in chosen]))
        farthest = np.maximum(ranges.high - ranges.median, ranges.median - ranges.low)
        is_suspect = ranges.has_strays | ranges.has_sentinels | (farthest > TAIL * ranges.spread)
        return judged_by(sample_rows(bags, most)) if is_suspect.any() else ranges

    @classmethod
    def of_rows(cls, x: Tensor) -> "Ranges":
        """Those of a tensor of shape (rows, features), which may have NaN."""
        most = _sample_size(x.shape[1])
        if len(x) <= most:  # the sample, which the host needs, is all there is
            x = x.cpu()
            return cls._of_evidence(x, x, n_drawn=len(x))
        return cls._of_evidence(x[torch.from_numpy(_drawn(len(x), most)).to(x.device)], x, n_drawn=len(x))

    @classmethod
    def _of_evidence(cls, sample: Tensor, x: Tensor, n_drawn: int) -> "Ranges":
        """The sample and the extremes of `x` clear most features; the others are searched for remote values.

        The first `n_drawn` rows of `x` are a fair sample, and any others only show its extremes.
        """
        low, high = column_extremes(x)
        ends_in_code = is_code(low) | is_code(high)
        columns = sample.cpu().double().numpy().T.copy()
        zeros = (columns == 0).mean(1)
        gaps = np.isnan(columns).mean(1)
        columns[ends_in_code] = np.where(is_code(columns[ends_in_code]), np.nan, columns[ends_in_code])
        lower, median, upper = _quantiles(columns, [0.1, 0.5, 0.9])
        is_sparse = lower == upper
        distances = np.abs(columns - median[:, None])
        (usual_distance,) = _quantiles(np.where(distances > 0, distances, np.nan), [0.5])
        spread = np.maximum(upper - lower, usual_distance)
        (reach,) = _quantiles(distances, [0.95])
        (small,) = _quantiles(np.abs(columns), [0.25])
        low = np.nan_to_num(low)  # a feature with no value at all
        high = np.nan_to_num(high)
        floor, ceiling = _fences(median, spread, low, high)
        is_heavy, has_strays, has_sentinels = np.zeros((3, len(median)), bool)

        farthest = np.maximum(high - median, median - low)
        suspects = np.flatnonzero(ends_in_code | ((spread > 0) & (farthest > TAIL * spread)))
        radius = FAR * spread / GAP  # nearer than this, a value is in no tail and ends no gap
        may_have_codes = bool((np.maximum(high, -low)[suspects] >= CODES.min()).any())
        by_feature = _split_values(x, n_drawn, suspects, median, radius, may_have_codes)
        for k, values in zip(suspects, by_feature, strict=True):
            own = _examine(values, n_drawn, median[k], spread[k], SPARSE_FAR if is_sparse[k] else FAR)
            low[k], high[k], floor[k], ceiling[k], is_heavy[k], has_strays[k], has_sentinels[k] = own
        flags = (is_sparse, is_heavy, has_strays, has_sentinels)
        return cls(median, spread, low, high, floor, ceiling, reach, small, zeros, gaps, *flags)


class _Values(NamedTuple):
    """One feature's values. Those near its median are ordinary, so only their range is kept."""

    remote: np.ndarray  # the others, and all that are one of the `CODES`, in the order of their rows
    n_remote_drawn: int  # how many of those are from the fair sample
    n_known: int
    near_low: float
    near_high: float


def _split_values(
    x: Tensor, n_drawn: int, features: np.ndarray, median: np.ndarray, radius: np.ndarray, may_have_codes: bool
) -> list[_Values]:
    """The `_Values` of some columns of `x`, in one pass on its device. Only the remote values come to the host."""
    if not len(features):
        return []
    index = torch.from_numpy(features).to(x.device)
    centres, radii = torch.from_numpy(np.stack([median, radius])[:, features, None]).to(x.device)
    codes = torch.from_numpy(CODES).to(x.device)
    drawn = blocks_of(x[:n_drawn])
    remote = []
    by_block = []
    for block in drawn + (blocks_of(x[n_drawn:]) if n_drawn < len(x) else ()):
        columns = block.index_select(1, index).T.contiguous().double()  # (features, rows)
        distances = (columns - centres).abs_()
        is_remote = distances > radii  # a gap is neither remote nor near
        is_near = distances <= radii
        if may_have_codes:
            is_coded = torch.isin(columns.abs().float(), codes)
            is_remote |= is_coded
            is_near &= ~is_coded
        near = torch.where(is_near, columns, centres)
        remote.append(columns[is_remote].cpu().numpy())
        by_block.append(torch.stack([is_remote.sum(1).double(), is_near.sum(1).double(), near.amin(1), near.amax(1)]))
    n_remote, n_near, lows, highs = torch.stack(by_block, 1).cpu().numpy()  # each of shape (blocks, features)

    counts = n_remote.astype(np.int64)
    feature_of_value = np.tile(np.arange(len(features)), len(counts)).repeat(counts.ravel())
    in_order = np.concatenate(remote)[np.argsort(feature_of_value, kind="stable")]
    by_feature = np.split(in_order, counts.sum(0).cumsum()[:-1])
    n_known = (n_remote + n_near).sum(0).astype(np.int64)
    low = np.minimum(lows.min(0), median[features])
    high = np.maximum(highs.max(0), median[features])
    return list(map(_Values, by_feature, counts[: len(drawn)].sum(0), n_known, low, high))


def _examine(feature: _Values, n_drawn: int, median: float, spread: float, far: float) -> tuple[Any, ...]:
    """Tell one feature's sentinels, strays and ordinary values apart.

    It gives that feature's `low`, `high`, `floor`, `ceiling`, `is_heavy`, `has_strays` and `has_sentinels` in `Ranges`.
    """
    values = feature.remote
    drawn = slice(feature.n_remote_drawn)
    saturated = np.isin(values, SATURATED)
    coded = is_code(values) & ~saturated
    distances = np.abs(values - median)
    distances[coded] = np.nan
    least_stray = _least_beyond_gap(distances, far * spread) if spread > 0 else np.inf
    strays = values[drawn][distances[drawn] >= least_stray]
    if len(strays) > COMMON * n_drawn and len(np.unique(strays)) > VARIED:  # as where the rest is rounding around 0
        least_stray = np.inf
    is_ordinary = distances < least_stray
    low = values.min(where=is_ordinary, initial=feature.near_low)
    high = values.max(where=is_ordinary, initial=feature.near_high)

    is_a_level = low == high and coded.sum() > 0.1 * feature.n_known  # as in a column of 0 and 999
    floor, ceiling = (-np.inf, np.inf) if is_a_level else _fences(median, spread, low, high)
    codes = values[coded]
    if saturated.any() or (low == high and (codes > high).any()):  # the latter is all that the feature has to tell
        ceiling = np.inf
    is_sentinel = (codes < floor) | (codes > ceiling)
    low = codes.min(where=~is_sentinel, initial=low)
    high = codes.max(where=~is_sentinel, initial=high)

    in_tail = (is_ordinary & (distances > TAIL * spread))[drawn]
    is_heavy = spread > 0 and in_tail.sum() / n_drawn >= TAIL_SHARE
    return low, high, floor, ceiling, is_heavy, least_stray < np.inf, is_sentinel.any()


def _least_beyond_gap(distances: np.ndarray, far: float) -> float:
    """The least of some distances that is over `far`, and `GAP` times every smaller one. Infinite if there is none."""
    ordered = np.sort(np.append(distances[distances > far / GAP], 0.0))
    ends_gap = (ordered[1:] > far) & (ordered[1:] > GAP * ordered[:-1])
    return ordered[1:][ends_gap].min(initial=np.inf)


def _fences(median: Any, spread: Any, low: Any, high: Any) -> tuple[Any, Any]:
    """`floor` and `ceiling`. Each side has its own, so that -999 stands out among amounts that reach a million."""
    return median - GAP * np.maximum(median - low, spread), median + GAP * np.maximum(high - median, spread)


def is_code(values: np.ndarray) -> np.ndarray:
    """A mask of the values that are one of the `CODES`, with either sign."""
    magnitudes = np.abs(values)
    mask = (magnitudes >= CODES.min()) & (magnitudes <= CODES.max())
    if mask.any():
        mask[mask] = np.isin(magnitudes[mask].astype(np.float32), CODES)
    return mask


def _quantiles(columns: np.ndarray, levels: list[float]) -> np.ndarray:
    """From shape (features, rows) to (levels, features). NaN is left out, and a feature with no value has 0."""
    ordered = np.sort(columns)  # NaN comes last
    last = np.maximum(np.count_nonzero(~np.isnan(ordered), 1) - 1, 0)
    positions = np.outer(last, levels).round().astype(np.intp)
    return np.nan_to_num(np.take_along_axis(ordered, positions, 1)).T.copy()


def column_extremes(x: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of each column, in float64. They are NaN only if all its values are."""
    low, high = torch.stack(extremes(x)).double().cpu().numpy()
    if not np.isnan(low).any():
        return low, high
    lows = []
    highs = []
    for block in blocks_of(x):
        lows.append(extremes(block.nan_to_num(torch.inf))[0])
        highs.append(extremes(block.nan_to_num(-torch.inf))[1])
    ends = torch.stack([torch.stack(lows).amin(0), torch.stack(highs).amax(0)]).double().cpu().numpy()
    low, high = np.where(np.isinf(ends), np.nan, ends)
    return low, high


def _sample_size(n_features: int) -> int:
    """How many rows are enough for the medians and the spreads."""
    return max(FEWEST_ROWS, SAMPLE_VALUES // max(n_features, 64))


def sample_rows(bags: Bags, most: int) -> Tensor:
    """At most `most` rows, of shape (rows, features), drawn the same way every time. No other row is kept in memory."""
    return rows_at(bags, _drawn(bags.n_instances, most))


def rows_at(bags: Bags, rows: np.ndarray) -> Tensor:
    """`bags.x[rows]` for ascending indices. Of bags on disk, only those that have one of the rows are read."""
    if isinstance(bags, DeferredBags):
        owners, places = np.unique(np.searchsorted(bags.starts, rows, "right") - 1, return_inverse=True)
        some = bags[owners].loaded()
        return rows_at(some, some.starts[places] + rows - bags.starts[owners][places])
    if not isinstance(bags, LazyBags):
        return bags.x.detach()[torch.from_numpy(rows).to(bags.device)]
    by_bag = zip(
        bags.numbers.tolist(), bags.starts, np.split(rows, np.searchsorted(rows, bags.starts[1:])), strict=True
    )
    return torch.cat([bags.cache.some_rows(number, own - start) for number, start, own in by_bag if len(own)])


def stand_in(bags: Bags) -> Bags:
    """For large bags, a sample of their rows and those with each feature's extremes, in one pass.

    Each row is a bag of one, under its own bag's id. A scaler that is fitted to them knows of any stray or sentinel.
    """
    share = STAND_IN_VALUES / (bags.n_instances * bags.n_features)
    rng = np.random.default_rng(0)
    drawn = []
    records = np.full((2, bags.n_features), -np.inf)  # of the negated least values, and of the greatest
    holders = np.zeros(records.shape, np.int64)
    for place, block in blocks_of_bags(bags):
        x = block.x.detach().cpu()
        rows = np.flatnonzero(rng.random(len(x)) < share)
        drawn.append((bags.starts[place.start] + rows, x[rows]))
        ends = np.stack(column_extremes(x))
        for side, feature in np.argwhere(ends * [[-1], [1]] > records):
            records[side, feature] = ends[side, feature] * (2 * side - 1)
            row = (x[:, feature].double().numpy() == ends[side, feature]).argmax()
            holders[side, feature] = bags.starts[place.start] + row
    sample = np.concatenate([rows for rows, _ in drawn])
    extreme = np.setdiff1d(holders, sample)
    x = torch.cat([*(own for _, own in drawn), *([rows_at(bags, extreme).cpu()] if len(extreme) else [])])
    ids = bags.ids[np.searchsorted(bags.starts, np.append(sample, extreme), "right") - 1]
    return Bags(x, np.ones(len(x), np.int64), ids=ids, schema=bags.schema)


def _drawn(n_rows: int, most: int) -> np.ndarray:
    return np.arange(n_rows) if n_rows <= most else np.sort(np.random.default_rng(0).choice(n_rows, most, False))


def _extremes_of_each(bags: LazyBags) -> Tensor:
    """Two rows for each bag: the least and the greatest value of each feature."""
    moments = bags.for_each(bags.cache.moments, "extreme values")
    return torch.stack([end for own in moments for end in (own.low, own.high)])


def warn_of_outliers(bags: Bags, ranges: Ranges, is_tamed: bool, kind: str = "feature") -> None:
    """Name the bags and the features that have sentinels or strays.

    Parameters
    ----------
    bags : Bags
    ranges : Ranges
        Those of the bags.
    is_tamed : bool
        Whether the scaler disarms such values.
    kind : {"feature", "covariate"}
        What the message calls a column.
    """
    features = np.flatnonzero(ranges.has_sentinels | ranges.has_strays)
    if not len(features):
        return
    if isinstance(bags, LazyBags):
        x, sizes = _extremes_of_each(bags), np.full(len(bags), 2)
    else:
        x, sizes = bags.x.detach(), bags.sizes
    index = torch.from_numpy(features).to(x.device)
    low, high = torch.from_numpy(np.stack([ranges.low, ranges.high])[:, features]).to(x.device)

    def is_extreme(block: Tensor) -> Tensor:
        values = block.index_select(1, index).double()
        return ((values < low) | (values > high)).any(1)

    ids = list(dict.fromkeys(bags.ids[run_totals(in_blocks(is_extreme, x), sizes) > 0].tolist()))
    names = bags.schema.names or range(bags.n_features)
    blank = "leave them blank " + ("and use impute=" if kind == "feature" else "or name them under missing=")
    if is_tamed and not ranges.has_sentinels.any():
        outcome = "so they are clipped"
        otherwise = "if they are true values, nothing need be done"
    elif is_tamed:
        outcome = "so a code such as -9999 counts as missing, and any other is clipped"
        otherwise = "if a code is a true value, use scale='robust'"
    else:
        outcome = "which can spoil a fit"
        otherwise = "else use scale='auto' or scale='robust'"
    warnings.warn(
        f"bag {listed(ids)} has values far from all the others in {kind} {listed([names[k] for k in features])}, "
        f"{outcome}; if they stand for gaps, {blank}, and {otherwise}",
        DataWarning,
        stacklevel=3,
    )
