"""Every interval that a run prints holds its level, and one that could not is left out with a reason."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.metrics import average_precision_score
from sklearn.model_selection import KFold, LeaveOneGroupOut

import milgpu
from benchmarks import statistics
from milgpu.core.metrics import aligned_scores
from milgpu.core.targets import Binary
from milgpu.evaluation.out_of_fold import HeldOut, LevelRows
from milgpu.learners import MILR
from milgpu.report import terminal
from milgpu.report.comparison.findings import Comparison
from milgpu.report.comparison.runs import read_run
from milgpu.report.run_files import write_run

HOSPITAL = np.arange(5).repeat(40)
PLAIN = MILR(threshold=None)


def held_out(y, fold, unit=None, scores=None):
    scores = np.zeros(len(y)) if scores is None else scores
    unit = np.arange(len(y)) if unit is None else unit
    rows = {"bag": LevelRows(y, scores, fold, expit(scores))}
    return HeldOut(Binary(np.arange(2)), rows, fold.max() + 1, 1, lambda level: unit, {})


def in_hospitals(lowest, highest):
    return 1 * (np.arange(200) % 40 < 40 * np.linspace(lowest, highest, 5)[HOSPITAL])


def noise(labels, groups):
    return milgpu.Dataset(list(np.random.default_rng(0).normal(size=(len(labels), 2, 3))), labels, groups=groups)


@pytest.mark.parametrize("target", ["binary", "classes", "multilabel"])
def test_unlike_hospitals_keep_only_the_intervals_of_rankings(target, tmp_path):
    y = in_hospitals(0.1, 0.9)
    labels = {"binary": y, "classes": y * (1 + np.arange(200) % 2), "multilabel": np.column_stack([y, y[::-1]])}[target]
    learner = MILR(threshold=None, target="multilabel") if target == "multilabel" else PLAIN
    result = milgpu.cross_validate(learner, noise(labels, HOSPITAL), 5)
    assert set(result.intervals(resamples=20)) == {"bag_auc", "bag_average_precision"}
    assert terminal.SKEWED_FOLDS in terminal.notes(result)

    write_run(tmp_path, result, {"settings": {}})
    run = replace(read_run(tmp_path, ["accuracy", "auc"], 20, 0), learner="milr", dataset="noise")
    comparison = Comparison([run], {}, ["accuracy", "auc"], 0.1)
    assert comparison.rows("bag_accuracy")[1] == ["milr", f"{result.metrics['bag_accuracy']:.3f}"]
    assert " to " in comparison.rows("bag_auc")[1][1]
    assert list(comparison.cautions()) == [f"On noise {terminal.SKEWED_FOLDS}"]


@pytest.mark.parametrize(
    ("labels", "groups", "cv"),
    [
        (in_hospitals(0.4, 0.6), HOSPITAL, 5),
        (in_hospitals(0.1, 0.9), None, 5),
        (in_hospitals(0.1, 0.9), np.arange(200) // 4, 5),
        (np.arange(80) // 10 % 2, np.arange(80) // 10, LeaveOneGroupOut()),
        (in_hospitals(0.1, 0.9), HOSPITAL, [(np.arange(120), np.arange(120, 200))]),
        (in_hospitals(0.1, 0.9) + np.linspace(0, 0.5, 200), HOSPITAL, 5),
    ],
    ids=["like hospitals", "no groups", "patients", "leave one patient out", "one test set", "regression"],
)
def test_ordinary_runs_keep_every_interval(labels, groups, cv):
    learner = MILR(target="regression") if labels.dtype == float else PLAIN
    result = milgpu.cross_validate(learner, noise(labels, groups), cv)
    assert set(result.intervals(resamples=20)) >= {f"bag_{name}" for name in result.target.all_metrics}
    assert terminal.SKEWED_FOLDS not in terminal.notes(result)


def test_folds_are_unlike_where_scipys_chi_squared_test_says_so():
    verdicts = []
    for spread in np.linspace(0, 0.3, 13):
        y = in_hospitals(0.5 - spread, 0.5 + spread)
        verdicts.append(stats.chi2_contingency(stats.contingency.crosstab(y, HOSPITAL).count).pvalue < 0.01)
        assert held_out(y, HOSPITAL, HOSPITAL).has_skewed_folds == verdicts[-1]
    assert set(verdicts) == {False, True}


@pytest.mark.parametrize("n_folds", [2, 10])
def test_random_folds_are_seldom_unlike(n_folds):
    y = np.arange(100) % 2
    fold = np.empty(100, int)
    verdicts = []
    for seed in range(200):
        for number, (_, test) in enumerate(KFold(n_folds, shuffle=True, random_state=seed).split(y)):
            fold[test] = number
        verdicts.append(held_out(y, fold).has_skewed_folds)
    assert np.mean(verdicts) < 0.03


def test_intervals_cover_the_final_models_log_loss_on_noise():
    """The learner is one Newton step of logistic regression, so that its log odds on fresh bags are normal."""
    rng = np.random.default_rng(0)
    y = np.arange(100) % 2
    fold = np.arange(100) // 10
    normal_quantiles = stats.norm.ppf((np.arange(1000) + 0.5) / 1000)
    covered = []
    for cohort in range(300):
        x = rng.normal(size=(100, 4))
        gradients = 4 * x * (y - 0.5)[:, None]
        scores = np.concatenate([x[fold == own] @ gradients[fold != own].mean(0) for own in range(10)])
        truth = np.logaddexp(0, np.linalg.norm(gradients.mean(0)) * normal_quantiles).mean()
        low, high = held_out(y, fold, scores=scores).estimate("bag", "log_loss", 40, cohort).interval()
        covered.append(low <= truth <= high)
    assert np.mean(covered) >= 0.9


def test_a_balanced_accuracy_that_finds_no_positive_allows_for_a_model_that_finds_some():
    y = 1 * (np.arange(200) % 20 == 0)
    _, high = held_out(y, np.arange(200) // 20).estimate("bag", "balanced_accuracy", 50, 0).interval()
    assert stats.binom.pmf(0, 10, 0.2) > 0.1  # so a true positive rate of 0.2 often finds none
    assert high > (0.2 + 1) / 2


def test_one_positive_in_each_fold_does_not_raise_the_average_precision():
    rng = np.random.default_rng(0)
    y = 1 * (np.arange(300) % 30 == 0)
    fold = np.arange(300) // 30
    gaps = []
    for _ in range(100):
        scores = rng.normal(size=300) + 2.5 * y
        gaps.append(average_precision_score(y, aligned_scores(y, scores, fold)) - average_precision_score(y, scores))
    assert abs(np.mean(gaps)) < 0.025  # standardising each fold in full gives 0.04


@pytest.mark.slow
@pytest.mark.parametrize("name", ["noise", "5 hospitals, weak signal"])
def test_the_benchmarks_intervals_cover(name):
    covered = statistics.coverage(statistics.EVERY_METRIC[name], 100, 0)
    assert "bag_auc" in covered
    assert min(map(np.mean, covered.values())) >= 0.9
