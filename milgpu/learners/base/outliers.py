"""Values so far from the rest that a scaler, a kernel or a gradient would see little else."""

import warnings
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.lazy import LazyBags
from milgpu.runtime.errors import DataWarning, listed

FAR = 30  # a value is extreme this many spreads from the median; a spread holds the middle 80% of the values
GAP = 10  # if it is also this many times as far out as every nearer value, which is not so in a long tail
SPREAD_IN_DEVIATIONS = 2.56  # for a normal distribution
SPARSE_SPREAD = 30  # usual distances, of a feature that mostly has one value; its others may be of any size
JUDGED_ROWS = 500  # from which the median and the spread are taken


def sample_rows(bags: Bags, most: int) -> Tensor:
    """At most `most` rows, of shape (rows, features), drawn the same way every time. No other row is kept in memory."""
    n_rows = bags.n_instances
    rows = np.arange(n_rows) if n_rows <= most else np.sort(np.random.default_rng(0).choice(n_rows, most, False))
    if not isinstance(bags, LazyBags):
        return bags.x.detach()[torch.from_numpy(rows).to(bags.device)]
    parts = []
    by_bag = np.split(rows, np.searchsorted(rows, bags.starts[1:]))
    for number, start, own in zip(bags.numbers.tolist(), bags.starts, by_bag, strict=True):
        if len(own):
            parts.append(torch.empty((len(own), bags.n_features), dtype=bags.cache.dtype or torch.float64))
            bags.cache.read_into(number, parts[-1], own - start)
    return torch.cat(parts)


def warn_of_outliers(bags: Bags) -> None:
    """Name the bags, and the features or covariates, that have extreme values, such as -9999 for a missing one.

    Bags on disk are judged by their moments.
    """
    is_extreme = _in_moments(bags) if isinstance(bags, LazyBags) else _in_rows(bags)
    _warn(is_extreme, bags, "feature", "leave them blank and use impute=")
    if bags.covariates is not None:
        schema = replace(bags.covariates.schema, impute="mean")
        rows = Bags(bags.covariates.values, np.ones(len(bags), np.int64), ids=bags.ids, schema=schema)
        _warn(_in_rows(rows), rows, "covariate", "leave them blank or name them under missing=")


def _warn(is_extreme: np.ndarray, bags: Bags, kind: str, remedy: str) -> None:
    if not is_extreme.any():
        return
    names = bags.schema.names or range(bags.n_features)
    columns = [names[index] for index in np.flatnonzero(is_extreme.any(0))]
    warnings.warn(
        f"bag {listed(bags.ids[is_extreme.any(1)])} has values far from all the others in {kind} {listed(columns)}, "
        f"which can spoil a fit; if they stand for gaps, {remedy}, and else use scale='robust'",
        DataWarning,
        stacklevel=3,
    )


def _in_rows(bags: Bags) -> np.ndarray:
    """A mask of shape (bags, features)."""
    ordered = np.sort(sample_rows(bags, JUDGED_ROWS).double().cpu().numpy(), 0)  # NaN comes last
    last = np.maximum((~np.isnan(ordered)).sum(0) - 1, 0)
    positions = (np.array([[0.1], [0.5], [0.9]]) * last).round().astype(np.intp)
    low, median, high = np.take_along_axis(ordered, positions, 0)
    spread = np.where(high > low, high - low, SPARSE_SPREAD * _usual_distance(ordered, median))
    x = bags.x.detach()
    farthest = np.maximum(x.amax(0).double().cpu().numpy() - median, median - x.amin(0).double().cpu().numpy())
    is_extreme = np.zeros((len(bags), bags.n_features), bool)
    for feature in np.flatnonzero((spread > 0) & ~(farthest <= FAR * spread)).tolist():  # those with NaN too
        distances = np.abs(x[:, feature].double().cpu().numpy() - median[feature])
        is_extreme[:, feature] = np.logical_or.reduceat(_are_extreme(distances, spread[feature]), bags.starts)
    return is_extreme


def _usual_distance(rows: np.ndarray, median: np.ndarray) -> np.ndarray:
    """For each feature, the median distance of the values that are not its median. 0 if there are none."""
    distances = np.sort(np.abs(np.nan_to_num(rows - median)), 0)
    n_others = np.count_nonzero(distances, 0)
    middle = len(rows) - 1 - n_others // 2
    return np.take_along_axis(distances, middle[None], 0)[0]


def _in_moments(bags: LazyBags) -> np.ndarray:
    """A mask of shape (bags, features). The median and the spread are those of a typical bag."""
    moments = list(bags.for_each(bags.cache.moments, "extreme values"))
    median = torch.stack([own.mean for own in moments]).median(0).values
    within = torch.stack([own.variance for own in moments]).median(0).values.sqrt()
    between = torch.stack([(own.mean - median).abs() for own in moments]).median(0).values
    spread = SPREAD_IN_DEVIATIONS * (within + between)
    distances = torch.stack([torch.maximum(own.high - median, median - own.low) for own in moments])
    is_extreme = np.zeros(distances.shape, bool)
    for feature in ((spread > 0) & (distances.amax(0) > FAR * spread)).nonzero()[:, 0].tolist():
        is_extreme[:, feature] = _are_extreme(distances[:, feature].numpy(), float(spread[feature]))
    return is_extreme


def _are_extreme(distances: np.ndarray, spread: float) -> np.ndarray:
    """A mask of one feature's distances from its median: those that are far, and lie beyond a gap."""
    ordered = np.sort(distances)
    ends_gap = (ordered[1:] > FAR * spread) & (ordered[1:] > GAP * ordered[:-1])
    return distances >= ordered[1:][ends_gap].min(initial=np.inf)
