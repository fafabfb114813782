"""How much a metric would vary with another sample of test bags. The models are taken as fixed."""

import numpy as np

from milgpu.core.metrics import Metric

MOST_DRAWN_ROWS = 2 * 10**8  # beyond this, there are fewer resamples, down to FEWEST
FEWEST = 100


def bootstrap_interval(
    metric: Metric,
    y: np.ndarray,
    scores: np.ndarray,
    bag: np.ndarray,
    repeat: np.ndarray,
    resamples: int = 1000,
    confidence: float = 0.95,
    seed: int = 0,
) -> tuple[float, float]:
    """The percentile interval of the metric's mean over the repeats. NaN if no resample defines it.

    Each row has a label, a score, its `bag` from 0, and its `repeat`. Bags are drawn whole, with all their rows.
    """
    rng, count = np.random.default_rng(seed), int(bag.max()) + 1
    repeats = [np.flatnonzero(repeat == number) for number in np.unique(repeat)]
    values = []
    for _ in range(min(resamples, max(FEWEST, MOST_DRAWN_ROWS // len(y)))):
        times = np.bincount(rng.integers(count, size=count), minlength=count)
        drawn = [np.repeat(rows, times[bag[rows]]) for rows in repeats]
        values.append(np.mean([metric(y[rows], scores[rows]) for rows in drawn]))
    defined = [float(value) for value in values if not np.isnan(value)] or [np.nan]
    low, high = np.quantile(defined, [(1 - confidence) / 2, (1 + confidence) / 2])
    return float(low), float(high)
