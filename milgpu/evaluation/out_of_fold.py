"""Metrics of the predictions that a cross-validation held out, and their intervals.

A result and a run folder are both measured here. `core/metrics.py` says why their scores cannot simply be pooled.

An interval comes from a bootstrap of the test bags. Its percentiles are too narrow in four cases, each with a remedy.

- After cross-validation, every test bag has also trained the other folds' models. Two bags that happen to agree then
  raise each other's scores, so the same luck counts twice. See `CROSS_VALIDATED`.
- Some figures of the final model have luck of their own, which no fold's model shares. See `UNSTEADY`.
- With few groups or few positives, the variance is itself uncertain. Student's t takes the place of the normal law.
- Near a perfect score, a bootstrap cannot draw the mistakes that the sample lacks. See `_share_interval`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, stdtrit

from milgpu.core.labels import differs
from milgpu.core.metrics import Metric, OfWeights, binary_columns, defined_mean, mean_of_parts
from milgpu.core.targets import Target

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
MOST_DRAWN_ROWS = 10**7  # over all the resamples. They serve only for a variance, so a larger test set gets fewer.
FEWEST_RESAMPLES = 100  # however large the test set
POOLED = "_pooled"  # ends the name of a figure that treats the scores of all the folds as one model's
SKEWED = 3.0  # times the variance that the shares of a class would have in random folds; stratified folds have none
SKEWED_P_VALUE = 0.01  # since a few random folds may differ that much by chance


class Luck(NamedTuple):
    """The variance of a mean over seeds, and the degrees of freedom with which it is known."""

    variance: float
    degrees_of_freedom: float

    @classmethod
    def of_mean(cls, values: Sequence[float], n_averaged: int) -> "Luck":
        """That of a mean of so many runs, from the values of two or more runs that differ only in their seeds."""
        return cls(float(np.var(values, ddof=1)) / n_averaged, len(values) - 1)

    def margin(self) -> float:
        """Half the width of a 95% interval."""
        return float(stdtrit(self.degrees_of_freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(self.variance)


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
    luck : sequence of Luck
        Of a difference between learners: what their seeds add to its variance.
    """

    value: float
    errors: np.ndarray
    n_units: int
    inflation: float
    bounds: tuple[float, float] = (-math.inf, math.inf)
    trials: float = math.inf
    is_unsteady: bool = False
    luck: Sequence[Luck] = ()

    @property
    def variance(self) -> float:
        """That of the bootstrap, without the `inflation`; NaN if it has none."""
        errors = self.errors[~np.isnan(self.errors)]
        if self.n_units == 1 or not len(errors):
            return math.nan
        return float(np.mean(errors**2)) * self.n_units / (self.n_units - 1)

    def interval(self) -> tuple[float, float]:
        """The 95% interval, which lies within the bounds. Both ends are NaN if all the `errors` are."""
        variance = self.variance
        if math.isnan(variance + self.value):
            return math.nan, math.nan
        degrees_of_freedom = min(self.n_units - 1, max(self.trials, 1), np.count_nonzero(~np.isnan(self.errors)))
        quantile = float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2))
        lowest, highest = self.bounds
        span = highest - lowest
        if math.isfinite(span):
            share = (self.value - lowest) / span
            variance *= _faded(self.inflation, share) + self.is_unsteady
            low, high = _share_interval(share, variance / span**2, self.trials, quantile)
            return min(lowest + span * low, self.value), max(lowest + span * high, self.value)
        margin = quantile * math.sqrt((self.inflation + self.is_unsteady) * variance)
        # Each part has the quantile of its own degrees of freedom. Unlike Welch's rule, that holds for two seeds too.
        margin = math.hypot(margin, *(part.margin() for part in self.luck))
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
    n_rows = max(len(unit) for _, unit in by_repeat)
    errors = np.full(min(resamples, max(FEWEST_RESAMPLES, MOST_DRAWN_ROWS // n_rows)), np.nan)
    if n_units == 1:
        return errors
    values = [metric(None) for metric, _ in by_repeat]
    draw = _times_drawn.__wrapped__ if seed is None else _times_drawn
    for number, times_drawn in enumerate(draw(n_units, len(errors), seed)):
        repeat = number % len(by_repeat)
        metric, unit = by_repeat[repeat]
        weights = (1 + times_drawn) / 2
        errors[number] = 2 * (metric(weights[unit]) - values[repeat])
    return errors


@lru_cache(1)  # for the next metric
def _times_drawn(n_units: int, resamples: int, seed: int | None) -> list[np.ndarray]:
    """How often each resample has each unit."""
    rng = np.random.default_rng(seed)
    draws = (rng.integers(n_units, size=n_units) for _ in range(resamples))
    return [np.bincount(drawn, minlength=n_units).astype(np.uint8) for drawn in draws]


def share_estimate(flags: np.ndarray, unit: np.ndarray, inflation: float) -> Estimate:
    """The share of some rows that are flagged. It needs no bootstrap: each unit gives one error, from its residuals."""
    share = float(flags.mean())
    residuals = np.bincount(np.unique(unit, return_inverse=True)[1], flags - share)
    errors = math.sqrt(len(residuals)) * residuals / len(flags)
    return Estimate(share, errors, len(residuals), inflation, (0.0, 1.0), len(flags))


def difference(ours: Sequence[Estimate], theirs: Sequence[Estimate], luck: Sequence[Luck] = ()) -> Estimate:
    """The mean of some estimates less the mean of others, all on the same units and from one seed of the bootstrap."""
    both = [*ours, *theirs]
    count = min(len(estimate.errors) for estimate in both)
    value = np.mean([own.value for own in ours]) - np.mean([own.value for own in theirs])
    errors = _in_turn(ours, count) - _in_turn(theirs, count)
    inflation = max(estimate.inflation + estimate.is_unsteady for estimate in both)
    return Estimate(float(value), errors, both[0].n_units, inflation, luck=luck)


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


class LevelRows(NamedTuple):
    """The held-out bags, instances or groups of all the repeats. Each array has a row for each.

    Attributes
    ----------
    codes, scores : ndarray
    fold : ndarray
        Counted through the repeats.
    probabilities : ndarray or None
    """

    codes: np.ndarray
    scores: np.ndarray
    fold: np.ndarray
    probabilities: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "LevelRows":
        """Some of the rows."""
        probabilities = None if self.probabilities is None else self.probabilities[rows]
        return LevelRows(self.codes[rows], self.scores[rows], self.fold[rows], probabilities)


class Repeat(NamedTuple):
    """The `LevelRows` of one repeat that have a label.

    Attributes
    ----------
    rows : ndarray
        Their indices among all the `LevelRows`.
    codes, scores, probabilities : ndarray
    comparable, stratum : ndarray
        Scores that can be compared between the rows of one stratum. Those are the scores as they are, and the folds;
        or, where the folds have baselines, each score less its fold's baseline, and a single stratum.
    """

    rows: np.ndarray
    codes: np.ndarray
    scores: np.ndarray
    probabilities: np.ndarray | None
    comparable: np.ndarray
    stratum: np.ndarray

    def binary_problems(self) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
        """For each column of the scores of classes or labels: its number, its 0s and 1s, `comparable` and `stratum`."""
        if self.scores.ndim == 1:
            yield 0, self.codes, self.comparable, self.stratum
            return
        for column, rows, labels in binary_columns(self.codes, self.scores.shape[1]):
            yield column, labels, self.comparable[rows, column], self.stratum[rows]


@dataclass(frozen=True)
class HeldOut:
    """The held-out predictions of a cross-validation, or of a single test set.

    Attributes
    ----------
    target : Target
    rows : dict from str to LevelRows
        By level.
    n_folds : int
        In each repeat.
    n_repeats : int
    units : callable
        Of a level: a number for the group of each of its rows, or without groups for its bag, in the order of the ids.
    baselines : dict from str to ndarray of shape (folds, ...)
        Under "bag" and "instance", or empty. See `validation.need_baselines`.
    """

    target: Target
    rows: Mapping[str, LevelRows]
    n_folds: int
    n_repeats: int
    units: Callable[[str], np.ndarray]
    baselines: Mapping[str, np.ndarray]

    def metrics(self) -> dict[str, float]:
        """`bag_auc` and the like, as their means over the repeats. One that is undefined throughout is left out."""
        by_repeat = [self._metrics(level, repeat) for level in self.rows for repeat in self.repeats(level)]
        return {name: float(np.mean(values)) for name, values in defined_values(by_repeat).items()}

    def value(self, level: str, metric: Metric) -> float:
        """One metric's mean over the repeats; NaN if it is undefined."""
        return defined_mean(self.of_weights(metric, repeat)(None) for repeat in self.repeats(level))

    def estimate(self, level: str, measure: str, resamples: int, seed: int | None) -> Estimate:
        """One metric, such as "auc", of a level that has labels, with its errors over a bootstrap of whole units.

        The errors are NaN, so that there is no interval, if the metric suffers from `has_skewed_folds`.
        """
        metric = self.target.all_metrics[measure]
        repeats = self.repeats(level)
        functions = [self.of_weights(metric, repeat) for repeat in repeats]
        all_units = self.units(level)
        labelled_units = np.unique(np.concatenate([all_units[repeat.rows] for repeat in repeats]))
        units = [np.searchsorted(labelled_units, all_units[repeat.rows]) for repeat in repeats]
        if metric.within_folds is None and self.has_skewed_folds:
            errors = np.full(resamples, np.nan)
        else:
            errors = bootstrap_errors(list(zip(functions, units, strict=True)), len(labelled_units), resamples, seed)
        value = defined_mean(function(None) for function in functions)
        trials = metric.trials(repeats[0].codes, _independent_counts(repeats[0].codes, units[0]))
        is_unsteady = self.inflation > 1 and (measure in UNSTEADY or level == "instance")
        return Estimate(value, errors, len(labelled_units), self.inflation, metric.bounds, trials, is_unsteady)

    @cached_property
    def has_skewed_folds(self) -> bool:
        """Whether the folds' shares of the classes differ far more than chance explains, as those of hospitals may.

        Each model is then tested on the very mix that it saw least of. A metric that judges each prediction by itself
        is worse than on new bags, by more than the variation between the folds shows. In regression it does show.
        """
        if self.n_folds == 1 or not self.target.is_categorical:
            return False
        fold = self.rows["bag"].fold
        unit = self.units("bag")
        ratios = []
        for repeat in self.repeats("bag"):
            counts = _independent_counts(repeat.codes, unit[repeat.rows])
            for labels in self.target.signal(repeat.codes).reshape(len(counts), -1).T:
                known = ~np.isnan(labels)
                ratios.append(_dispersion(labels[known], fold[repeat.rows][known], counts[known]))
        ratio = defined_mean(ratios)
        degrees_of_freedom = self.n_folds - 1
        return bool(ratio > SKEWED and chdtrc(degrees_of_freedom, degrees_of_freedom * ratio) < SKEWED_P_VALUE)

    @cached_property
    def inflation(self) -> float:
        """How many times the variance over the test bags a figure has. It is 1 if all the folds share one test set."""
        if self.baselines:
            return LEFT_ONE_OUT
        fold = self.rows["bag"].fold
        if np.ptp(np.bincount(fold)):
            return CROSS_VALIDATED
        by_fold = np.argsort(fold, kind="stable").reshape(fold.max() + 1, -1)  # (folds, bags)
        tested = self.units("bag")[by_fold]
        return 1.0 if (tested == tested[0]).all() else CROSS_VALIDATED

    def repeats(self, level: str) -> list[Repeat]:
        """Each `repeat` of a level that has a row with a label."""
        repeats = (self.repeat(level, number) for number in range(self.n_repeats))
        return [repeat for repeat in repeats if len(repeat.rows)]

    def repeat(self, level: str, number: int) -> Repeat:
        """The rows of one level and one repeat that have a label, without the `unlearnable_labels`."""
        codes, scores, fold, probabilities = self.rows[level]
        rows = np.flatnonzero(fold // self.n_folds == number)
        codes = without_labels(codes[rows], self.unlearnable_labels[number])
        known = self.target.is_known(codes)
        rows = rows[known]
        comparable = scores = scores[rows]
        stratum = fold[rows] % self.n_folds
        if self.baselines:
            comparable = scores - self.baselines["instance" if level == "instance" else "bag"][fold[rows]]
            stratum = np.zeros_like(stratum)
        probabilities = None if probabilities is None else probabilities[rows]
        return Repeat(rows, codes[known], scores, probabilities, comparable, stratum)

    def of_weights(self, metric: Metric, repeat: Repeat) -> OfWeights:
        """A metric of one repeat, as a function of the rows' weights."""
        if metric.within_folds and self.n_folds > 1:
            return metric.within_folds(repeat.codes, repeat.comparable, repeat.stratum)
        if not self.target.pools_folds:
            return _mean_over_strata(metric, repeat)
        values = repeat.probabilities if metric.of_probabilities else repeat.scores
        assert values is not None
        return partial(metric, repeat.codes, values)

    @cached_property
    def unlearnable_labels(self) -> list[list[int]]:
        """For each repeat, the columns of those of several labels that only one fold or one group has, or lacks.

        The model that is tested on such a label had no example to learn it from, so no metric includes it.
        """
        lone: list[list[int]] = [[] for _ in range(self.n_repeats)]
        codes, _, fold, _ = self.rows["bag"]
        if self.n_folds == 1 or not self.target.has_several_labels:
            return lone
        unit = self.units("bag")
        for number, columns in enumerate(lone):
            in_repeat = fold // self.n_folds == number
            for column, labels in enumerate(codes.T):
                sides = (in_repeat & (labels == value) for value in (0, 1))
                if any(_is_one(fold[side]) or _is_one(unit[side]) for side in sides):
                    columns.append(column)
        return lone

    def _metrics(self, level: str, repeat: Repeat) -> dict[str, float]:
        metrics = self.target.metrics if repeat.probabilities is None else self.target.all_metrics
        values = {f"{level}_{name}": self.of_weights(metric, repeat)(None) for name, metric in metrics.items()}
        for name, metric in metrics.items():
            if metric.within_folds and self.n_folds > 1:
                values[f"{level}_{name}{POOLED}"] = metric(repeat.codes, repeat.scores)
        return values


def without_labels(codes: np.ndarray, columns: list[int]) -> np.ndarray:
    """Codes in which some of several labels are unknown."""
    if not columns:
        return codes
    codes = codes.copy()
    codes[:, columns] = np.nan
    return codes


def defined_values(rows: Sequence[Mapping[str, float]]) -> dict[str, list[float]]:
    """For each metric, its values that are not NaN."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            if not math.isnan(value):
                columns.setdefault(name, []).append(value)
    return columns


def _is_one(values: np.ndarray) -> bool:
    return len(np.unique(values)) == 1


def _mean_over_strata(metric: Metric, repeat: Repeat) -> OfWeights:
    strata = [np.flatnonzero(repeat.stratum == stratum) for stratum in np.unique(repeat.stratum)]
    return mean_of_parts([(partial(metric, repeat.codes[rows], repeat.comparable[rows]), rows) for rows in strata])


def _dispersion(labels: np.ndarray, fold: np.ndarray, counts: np.ndarray) -> float:
    """Pearson's chi-squared of 0s and 1s against the folds, per degree of freedom. It is about 1 for random folds."""
    folds, fold = np.unique(fold, return_inverse=True)
    if len(folds) < 2 or _is_one(labels):
        return math.nan
    share = np.average(labels, weights=counts)
    excess = np.bincount(fold, counts * (labels - share))
    chi_squared = (excess**2 / np.bincount(fold, counts)).sum() / (share * (1 - share))
    return float(chi_squared / (len(folds) - 1))


def _independent_counts(codes: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """How much each row counts as a trial. The rows of a unit with a single label, such as a patient, count as one."""
    _, first_rows, unit, sizes = np.unique(unit, return_index=True, return_inverse=True, return_counts=True)
    is_mixed = np.bincount(unit, differs(codes, codes[first_rows[unit]])) > 0
    return np.where(is_mixed, 1.0, 1 / sizes)[unit]
