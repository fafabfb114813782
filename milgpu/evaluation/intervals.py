"""Bootstrap intervals of a result's metrics, drawn in whole groups."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from milgpu.core.rules import at_least
from milgpu.evaluation.bootstrap import percentiles, resampled
from milgpu.evaluation.frames import join_folds
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError, listed

if TYPE_CHECKING:
    from milgpu.evaluation.results import Result


def intervals_of(
    result: "Result", names: Sequence[str] | None, resamples: int, seed: int | None
) -> dict[str, tuple[float, float]]:
    """`Result.intervals`."""
    at_least(1).check("resamples", resamples)
    pooled = [name for name in result.metrics if name.partition("_")[2] in result.target.all_metrics]
    if names is None:
        of_instances = result.target.default_metric.replace("bag_", "instance_")  # the rest would take too long
        names = [name for name in pooled if not name.startswith("instance_") or name == of_instances]
    names = [names] if isinstance(names, str) else names
    unknown = [name for name in names if name not in pooled]
    if unknown:
        raise InputError(f"the result has no metric {listed(unknown)}; it has {listed(pooled, most=20)}")
    intervals = {name: _interval(result, name, resamples, seed) for name in monitor.counted("intervals", names)}
    return {name: ends for name, ends in intervals.items() if not np.isnan(ends[0])}


def _interval(result: "Result", name: str, resamples: int, seed: int | None) -> tuple[float, float]:
    level, _, measure = name.partition("_")
    target = result.target
    metric = target.all_metrics[measure]
    by_repeat = [join_folds(result, level, repeat) for repeat in range(result.repeats)]
    codes = np.concatenate([own.codes for own in by_repeat])
    values = np.concatenate([own.scores["probability" if metric.of_probabilities else level] for own in by_repeat])
    folds = np.concatenate([own.folds for own in by_repeat])
    known = target.is_known(codes)
    units = _units(result, level, np.concatenate([own.indices for own in by_repeat])[known])
    # A metric is the mean over the repeats, or over the folds where those cannot be pooled.
    parts = folds // (len(result.folds) // result.repeats) if target.pools_folds else folds
    return percentiles(resampled(metric, codes[known], values[known], units, parts[known], resamples, seed))


def _units(result: "Result", level: str, indices: np.ndarray) -> np.ndarray:
    """A number from 0 for the group of each of some bags, instances or groups; without groups, for its bag."""
    data = result.data
    if level == "group":
        return np.unique(indices.astype(str), return_inverse=True)[1]
    of_bags = np.unique((data.bag_ids if data.groups is None else data.groups).astype(str), return_inverse=True)[1]
    of_rows = of_bags if level == "bag" else of_bags.repeat(data.bags.sizes)
    return np.unique(of_rows[indices], return_inverse=True)[1]
