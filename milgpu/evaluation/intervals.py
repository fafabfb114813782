"""How far a metric may lie from its true value: a bootstrap of the test bags, and the interval that it gives.

The percentiles of a bootstrap are too narrow in four cases, and each has its remedy here.

- After cross-validation, every test bag has also trained the other folds' models. Two bags that happen to agree then
  raise each other's scores, so the same luck counts twice. See `CROSS_VALIDATED`.
- Some figures of the final model have luck of their own, which no fold's model shares. See `UNSTEADY`.
- With few groups or few positives, the variance is itself uncertain. Student's t takes the place of the normal law.
- Near a perfect score, a bootstrap cannot draw the mistakes that the sample lacks. See `_share_interval`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from milgpu.core.metrics import OfWeights

CONFIDENCE = 0.95
# How many times the variance over the test bags a cross-validated figure has. This is the factor for a stable learner
# without signal, with any number of folds. Nadeau and Bengio's correction (2003) gives 2.1 for ten folds.
CROSS_VALIDATED = 2.0
LEFT_ONE_OUT = 4.0  # the same for folds of one label, found by simulating MILR on small cohorts of noise
# The metrics that turn on where the final model's cut falls, or on how sure of itself it is. Their true value varies
# from cohort to cohort about as much as their estimate, so after cross-validation they get that variance once more.
# So does every metric of instances, whose number averages out their own luck, but not the model's.
UNSTEADY = ("tpr", "tnr", "log_loss", "brier", "r2")
UNSEEN_MISTAKES = 0.5  # the weight of the imagined row in `_share_interval`
MOST_DRAWN_ROWS = 2 * 10**8  # over all the resamples; a larger test set gets fewer resamples
FEWEST_RESAMPLES = 100  # however large the test set


@dataclass(frozen=True)
class Estimate:
    """A metric's value, and what its interval needs.

    Attributes
    ----------
    value : float
    errors : ndarray of shape (resamples,)
        From `bootstrap_errors`. Those of two models on the same units, from the same seed, are paired.
    n_units : int
        The number of groups that were resampled, or of bags where there are none.
    inflation : float
        The factor on the bootstrap's variance: 1 for a single test set, or else `CROSS_VALIDATED` or `LEFT_ONE_OUT`.
    bounds : (float, float)
    trials : float
        As the `Metric` has them.
    is_unsteady : bool
        Whether it comes from cross-validation, and is one of the `UNSTEADY` metrics or one of instances.
    """

    value: float
    errors: np.ndarray
    n_units: int
    inflation: float
    bounds: tuple[float, float] = (-math.inf, math.inf)
    trials: float = math.inf
    is_unsteady: bool = False

    def interval(self) -> tuple[float, float]:
        """The 95% interval, which lies within the bounds. Both ends are NaN if all the `errors` are."""
        errors = self.errors[~np.isnan(self.errors)]
        if self.n_units == 1 or not len(errors) or math.isnan(self.value):
            return math.nan, math.nan
        variance = float(np.mean(errors**2)) * self.n_units / (self.n_units - 1)
        degrees_of_freedom = min(self.n_units - 1, max(self.trials, 1), len(errors))
        quantile = float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2))
        lowest, highest = self.bounds
        span = highest - lowest
        if math.isfinite(span):
            share = (self.value - lowest) / span
            variance *= _faded(self.inflation, share) + self.is_unsteady
            low, high = _share_interval(share, variance / span**2, self.trials, quantile)
            return min(lowest + span * low, self.value), max(lowest + span * high, self.value)
        margin = quantile * math.sqrt((self.inflation + self.is_unsteady) * variance)
        if math.isfinite(lowest):
            low, high = _positive_interval(self.value - lowest, margin)
            return lowest + low, lowest + high
        if math.isfinite(highest):
            low, high = _positive_interval(highest - self.value, margin)
            return highest - high, highest - low
        return self.value - margin, self.value + margin


def bootstrap_errors(
    by_repeat: Sequence[tuple[OfWeights, np.ndarray]], n_units: int, resamples: int, seed: int | None
) -> np.ndarray:
    """A metric on each resample of whole units, less its value on the units as they are.

    Each unit's weight moves only halfway from 1 to the number of times that it is drawn, and the error is doubled. The
    variance of a mean stays as it is, but no resample leaves a small fold without a class, which would add to it.

    The repeats of a cross-validation take turns. They score the same bags, so their mean is hardly surer than one.

    Parameters
    ----------
    by_repeat : sequence of (callable, ndarray of shape (rows,))
        The metric as a function of the rows' weights, and each row's unit, from 0.
    n_units : int
    resamples : int
        Fewer are drawn from a very large test set.
    seed : int or None
        The draws depend on nothing else but the number of units.

    Returns
    -------
    ndarray of shape (resamples,)
        NaN where the metric is undefined, and throughout for a single unit, which shows no variation.
    """
    rng = np.random.default_rng(seed)
    n_rows = max(len(unit) for _, unit in by_repeat)
    errors = np.full(min(resamples, max(FEWEST_RESAMPLES, MOST_DRAWN_ROWS // n_rows)), np.nan)
    if n_units == 1:
        return errors
    values = [metric(None) for metric, _ in by_repeat]
    for number in range(len(errors)):
        repeat = number % len(by_repeat)
        metric, unit = by_repeat[repeat]
        times_drawn = np.bincount(rng.integers(n_units, size=n_units), minlength=n_units)
        weights = (1 + times_drawn) / 2
        errors[number] = 2 * (metric(weights[unit]) - values[repeat])
    return errors


def share_estimate(flags: np.ndarray, unit: np.ndarray, inflation: float) -> Estimate:
    """The share of some rows that are flagged. It needs no bootstrap: each unit gives one error, from its residuals."""
    share = float(flags.mean())
    residuals = np.bincount(np.unique(unit, return_inverse=True)[1], flags - share)
    errors = math.sqrt(len(residuals)) * residuals / len(flags)
    return Estimate(share, errors, len(residuals), inflation, (0.0, 1.0), len(flags))


def difference(ours: Sequence[Estimate], theirs: Sequence[Estimate]) -> Estimate:
    """The mean of some estimates less the mean of others, all on the same units and from the same seed."""
    both = [*ours, *theirs]
    count = min(len(estimate.errors) for estimate in both)
    value = np.mean([own.value for own in ours]) - np.mean([own.value for own in theirs])
    errors = _in_turn(ours, count) - _in_turn(theirs, count)
    inflation = max(estimate.inflation + estimate.is_unsteady for estimate in both)
    return Estimate(float(value), errors, both[0].n_units, inflation)


def _in_turn(estimates: Sequence[Estimate], count: int) -> np.ndarray:
    """The errors of several runs, which take turns as repeats do."""
    errors = np.stack([estimate.errors[:count] for estimate in estimates])
    resample = np.arange(count)
    return errors[resample % len(errors), resample]


def _faded(inflation: float, share: float) -> float:
    """The inflation of a figure from 0 to 1. It holds in full at one half, and fades toward 0 and 1.

    There the variance comes from a few unusual bags, which hardly move the other folds' scores.
    """
    return 1 + (inflation - 1) * 2 * _spread(share)


def _spread(share: float) -> float:
    return math.sqrt(max(share * (1 - share), 0.0))


def _share_interval(share: float, variance: float, trials: float, quantile: float) -> tuple[float, float]:
    """Wilson's interval of a figure from 0 to 1, for the number of coin tosses that would have its variance.

    That number is found as if one more of the `trials` had been decided by chance. This matters only near 0 and 1,
    where the sample has too few mistakes to show their variance: a perfect score on ten positives proves little.

    A balanced accuracy can lack variance near one half too, if no positive is found. So the variance there is at least
    that of one trial which might go either way.
    """
    step = 1 / (trials + UNSEEN_MISTAKES)
    variance = max(variance, (4 * share * (1 - share) * step) ** 2)
    shrunk = share + UNSEEN_MISTAKES * step * (0.5 - share)
    tosses = shrunk * (1 - shrunk) / (variance + UNSEEN_MISTAKES * step**2 / 2)
    pull = quantile**2 / tosses
    centre = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * _spread(share) ** 2 + pull**2 / 4) / (1 + pull)
    return max(centre - margin, 0.0), min(centre + margin, 1.0)


def _positive_interval(value: float, margin: float) -> tuple[float, float]:
    """An interval that is symmetric in the logarithm, as suits the mean of skewed losses."""
    if value <= 0:
        return value, value
    factor = math.exp(margin / value)
    return value / factor, value * factor
