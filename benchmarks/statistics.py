"""Whether figures, intervals and p-values are true, on simulated cohorts.

Each cohort is drawn anew and measured as a run would be. Its true figure is that of the model fitted on all its bags,
on 4,000 fresh ones. Instances are Gaussian noise, and one in each positive bag is shifted. A row gives the means over
its cohorts, and its seconds are those of all of them.

The first rows judge a ranking, which cuts do not move, so their learners fit none. The rows of "every metric" keep the
default cuts, and judge each interval that a run would print, on fresh bags from the same mix.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import LeaveOneOut

import milgpu
from benchmarks.tools import Row, Settings, timed
from milgpu.core.survival import c_index
from milgpu.core.targets.survival import survival_labels
from milgpu.evaluation.results import Result
from milgpu.evaluation.risk_groups import risk_groups
from milgpu.evaluation.validation import fit_on
from milgpu.learners import MILR, SIL, Auto, BagClassifier, Calibrated

COHORTS = 200
QUICK_COHORTS = 20  # with --quick, and for the rows of probabilities, whose fits are dear
FRESH_BAGS = 4000
BAG_SIZE = 4
FEATURES = 10
RESAMPLES = 100
TEST_SET = "one test set"


@dataclass(frozen=True)
class Cohorts:
    """How a row's cohorts are drawn and measured.

    In `hospitals`, the share of positives runs from 10% to 90%. The bags of a patient share their label and an offset
    of their features. In regression, the label is 1 for a positive bag and 0 for another, plus noise.
    """

    learner: BagClassifier
    bags: int = 100
    share: float = 0.5
    shift: float = 0.0
    hospitals: int = 0
    bags_of_patient: int = 0
    is_survival: bool = False
    is_regression: bool = False
    cv: Any = 10  # as `cross_validate` takes it, or TEST_SET
    repeats: int = 1

    def draw(self, rng: np.random.Generator) -> milgpu.Dataset:
        groups = None
        is_positive = np.arange(self.bags) < self.share * self.bags
        if self.hospitals:
            groups = np.arange(self.bags) % self.hospitals
            place_in_hospital = (np.arange(self.bags) // self.hospitals + 0.5) * self.hospitals / self.bags
            is_positive = place_in_hospital < np.linspace(0.1, 0.9, self.hospitals)[groups]
        x = rng.standard_normal((self.bags, BAG_SIZE, FEATURES), dtype=np.float32)
        patient = np.arange(self.bags)
        if self.bags_of_patient:
            groups = patient = patient // self.bags_of_patient
            is_positive = is_positive[patient * self.bags_of_patient]
            x += 0.5 * rng.standard_normal((self.bags, 1, FEATURES), dtype=np.float32)[patient]
        x[is_positive, 0, 0] += self.shift
        bags = milgpu.Bags(x.reshape(-1, FEATURES), np.full(self.bags, BAG_SIZE))
        if self.is_regression:
            return milgpu.Dataset(bags, is_positive + rng.normal(0, 0.3, self.bags)[patient], groups=groups)
        if not self.is_survival:
            is_shifted = (is_positive[:, None] & (np.arange(BAG_SIZE) == 0)).ravel()
            return milgpu.Dataset(bags, is_positive.astype(int), instance_labels=is_shifted.astype(int), groups=groups)
        time = rng.exponential(np.where(is_positive, 0.3, 1.0))
        censoring = rng.exponential(1.5, self.bags)
        return milgpu.Dataset(bags, survival_labels(time < censoring, np.minimum(time, censoring)), groups=groups)

    def fresh(self, rng: np.random.Generator) -> milgpu.Dataset:
        return replace(self, bags=FRESH_BAGS, share=0.5, hospitals=0).draw(rng)


TASKS = {
    "10 hospitals, no signal": Cohorts(MILR(), 300, hospitals=10),
    "10 hospitals, weak signal": Cohorts(SIL(), 300, shift=1.45, hospitals=10),
    "noise": Cohorts(MILR()),
    "noise, 5 repeats": Cohorts(MILR(), repeats=5),
    "survival, noise": Cohorts(MILR(), is_survival=True),
    "survival, signal": Cohorts(MILR(), shift=4.0, is_survival=True),
    "10 positives in 300": Cohorts(MILR(), 300, share=1 / 30, shift=3.4),
    "strong signal": Cohorts(MILR(), shift=4.0),
    "10 positives in 300, one test set": Cohorts(MILR(), 300, share=1 / 30, shift=3.4, cv=TEST_SET),
    "noise, leave one out": Cohorts(MILR(), 30, cv=LeaveOneOut()),
}
EVERY_METRIC = {
    "noise": Cohorts(MILR()),
    "moderate signal": Cohorts(MILR(), shift=2.0),
    "10 positives in 300": Cohorts(MILR(), 300, share=1 / 30, shift=3.4),
    "40 patients, noise": Cohorts(MILR(), 120, bags_of_patient=3),
    "40 patients, moderate signal": Cohorts(MILR(), 120, shift=2.0, bags_of_patient=3),
    "10 hospitals, no signal": Cohorts(MILR(), 300, hospitals=10),
    "5 hospitals, weak signal": Cohorts(MILR(), 200, shift=1.45, hospitals=5, cv=5),
    "regression, noise": Cohorts(MILR(target="regression"), is_regression=True),
    "regression, 40 patients": Cohorts(
        MILR(target="regression"), 120, shift=4.0, bags_of_patient=3, is_regression=True
    ),
    "regression, 5 hospitals": Cohorts(
        MILR(target="regression"), 200, shift=3.0, hospitals=5, is_regression=True, cv=5
    ),
}
FIVE_HOSPITALS = {
    "Calibrated": Cohorts(Calibrated(MILR()), 200, shift=2.0, hospitals=5),
    "Auto": Cohorts(Auto(effort="quick"), 200, shift=2.0, hospitals=5),
}


class Trial(NamedTuple):
    """One cohort's figures. Only survival has a p-value, and only folds of classes a pooled figure."""

    truth: float
    figure: float
    low: float
    high: float
    pooled: float
    p_value: float


def run(settings: Settings) -> Iterator[Row]:
    n_cohorts = QUICK_COHORTS if settings.quick else COHORTS
    for task, cohorts in TASKS.items():
        if settings.task in task:
            seconds, trials = timed(partial(simulate, _on(_uncut(cohorts), settings), n_cohorts, settings.seed))
            yield Row(task, type(cohorts.learner).__name__, seconds, None, summary(trials))
    for name, cohorts in EVERY_METRIC.items():
        task = f"every metric: {name}"
        if settings.task in task:
            seconds, covered = timed(partial(coverage, _on(cohorts, settings), n_cohorts, settings.seed))
            yield Row(task, type(cohorts.learner).__name__, seconds, None, least_coverage(covered, n_cohorts))
    task = "5 hospitals, probabilities"
    for name, cohorts in FIVE_HOSPITALS.items():
        if settings.task in task:
            seconds, note = timed(partial(_probabilities, _on(_uncut(cohorts), settings), settings.seed))
            yield Row(task, name, seconds, None, note)


def _uncut(cohorts: Cohorts) -> Cohorts:
    return replace(cohorts, learner=cohorts.learner.without_cuts())


def _on(cohorts: Cohorts, settings: Settings) -> Cohorts:
    learner = cohorts.learner
    devices = {key: settings.device for key in learner.get_params() if key.split("__")[-1] == "device"}
    return replace(cohorts, learner=learner.with_params(devices))


def simulate(cohorts: Cohorts, count: int, seed: int) -> list[Trial]:
    with warnings.catch_warnings(action="ignore"):  # models of noise rightly warn
        return [_trial(cohorts, np.random.default_rng([seed, number])) for number in range(count)]


def _trial(cohorts: Cohorts, rng: np.random.Generator) -> Trial:
    data = cohorts.draw(rng)
    model = fit_on(cohorts.learner, data)
    if cohorts.cv == TEST_SET:
        result = milgpu.evaluate(model, cohorts.draw(rng))
    else:
        result = milgpu.cross_validate(cohorts.learner, data, cohorts.cv, repeats=cohorts.repeats)
    name = result.target.default_metric
    low, high = result.intervals([name], RESAMPLES)[name]
    p_value = risk_groups(result).test().p_value if cohorts.is_survival else np.nan
    pooled = result.metrics.get(f"{name}_pooled", np.nan)
    return Trial(_truth(cohorts, model, rng), result.metrics[name], low, high, pooled, p_value)


def _truth(cohorts: Cohorts, model: BagClassifier, rng: np.random.Generator) -> float:
    if not cohorts.shift:
        return 0.5
    fresh = cohorts.fresh(rng)
    assert fresh.labels is not None
    scores = model.decision_function(fresh.bags)
    if cohorts.is_survival:
        return c_index(fresh.labels["event"], fresh.labels["time"], scores)
    return roc_auc_score(fresh.labels, scores)


def summary(trials: list[Trial]) -> str:
    truth, figure, low, high, pooled, p_value = np.transpose(trials)
    note = f"true {truth.mean():.3f}, reported {figure.mean():.3f}"
    if not np.isnan(pooled).all():
        note += f" (pooled {pooled.mean():.3f})"
    note += f"; intervals cover {np.mean((low <= truth) & (truth <= high)):.1%}, and are {np.mean(high - low):.2f} wide"
    if not np.isnan(p_value).all():
        note += f"; p < 0.05 in {np.mean(p_value < 0.05):.1%}"
    return note


def coverage(cohorts: Cohorts, count: int, seed: int) -> dict[str, list[bool]]:
    """For each metric, whether its interval holds the true figure, in each cohort whose run would print one."""
    covered = defaultdict(list)
    for number in range(count):
        result, truth = _result_and_truth(cohorts, np.random.default_rng([seed, number]))
        for name, (low, high) in result.intervals(None, RESAMPLES).items():
            covered[name].append(low <= truth[name] <= high)
    return dict(covered)


def _result_and_truth(cohorts: Cohorts, rng: np.random.Generator) -> tuple[Result, dict[str, float]]:
    data = cohorts.draw(rng)
    fresh = replace(cohorts, bags=FRESH_BAGS).draw(rng)
    with warnings.catch_warnings(action="ignore"):
        result = milgpu.cross_validate(cohorts.learner, data, cohorts.cv, repeats=cohorts.repeats)
        return result, milgpu.evaluate(fit_on(cohorts.learner, data), fresh).metrics


def least_coverage(covered: dict[str, list[bool]], n_cohorts: int) -> str:
    shares = {name: float(np.mean(flags)) for name, flags in covered.items()}
    worst = min(shares, key=shares.__getitem__)
    n_printed = sum(map(len, covered.values())) / n_cohorts
    return (
        f"a run prints {n_printed:.1f} intervals, which cover {np.mean(list(shares.values())):.1%}; "
        f"the least is {shares[worst]:.1%} of {len(covered[worst])}, for {worst}"
    )


def _probabilities(cohorts: Cohorts, seed: int) -> str:
    """How the probabilities of fresh bags fare after a fit that knows the hospitals, and after one that does not."""
    figures = []  # (cohorts, with and without groups, 3)
    for number in range(QUICK_COHORTS):
        rng = np.random.default_rng([seed, number])
        data = cohorts.draw(rng)
        fresh = cohorts.fresh(rng)
        with warnings.catch_warnings(action="ignore"):
            models = [fit_on(cohorts.learner, own) for own in (data, milgpu.Dataset(data.bags, data.labels))]
        both = [model.predict_proba(fresh.bags)[:, 1] for model in models]
        figures.append([(roc_auc_score(fresh.labels, own), own.std(), own.std() < 0.01) for own in both])
    (auc, spread, flat), (auc_without, spread_without, flat_without) = np.mean(figures, 0)
    return (
        f"AUC {auc:.3f} (without groups {auc_without:.3f}); probabilities spread by {spread:.3f} "
        f"({spread_without:.3f}), and are all alike in {flat:.0%} of {QUICK_COHORTS} cohorts ({flat_without:.0%})"
    )
