"""Figures after cross-validation: none depends on a fold's offset, and intervals and p-values hold their level."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import LeaveOneOut

import milgpu
from milgpu.core.metrics import BINARY_METRICS, aligned_scores, auc
from milgpu.core.survival import hazard_ratio, log_rank
from milgpu.core.targets import Binary, Survival
from milgpu.core.targets.survival import survival_labels
from milgpu.evaluation.out_of_fold import HeldOut, LevelRows
from milgpu.evaluation.results import Fold, Result
from milgpu.evaluation.risk_groups import risk_groups
from milgpu.evaluation.validation import baselines_of, need_baselines
from milgpu.learners import MILR, SILLogistic
from milgpu.report import board, terminal
from milgpu.report.comparison.runs import read_run
from milgpu.report.run_files import write_run
from tests.helpers import planted, with_target

BINARY = Binary(np.arange(2))
PLAIN = SILLogistic(threshold=None)
HOSPITAL = np.arange(10).repeat(30)
UNEVEN = 1 * (np.arange(300) % 30 < np.linspace(3, 27, 10)[HOSPITAL])  # from 10% to 90% positives


def held_out(y, scores, fold):
    return HeldOut(BINARY, {"bag": LevelRows(y, scores, fold)}, fold.max() + 1, 1, lambda level: np.arange(len(y)), {})


def least_squares(x, y, fold):
    """Held-out scores, from a learner so quick that hundreds of cohorts take a moment."""
    design = np.column_stack([x, np.ones(len(y))])
    scores = np.empty(len(y))
    for own in fold == np.unique(fold)[:, None]:
        train = design[~own]
        scores[own] = design[own] @ np.linalg.solve(train.T @ train, train.T @ y[~own])
    return scores


def moved(result, offsets):
    folds = []
    for fold, offset in zip(result.folds, offsets, strict=True):
        groups = fold.groups and fold.groups._replace(scores=fold.groups.scores + offset)
        scores = fold.scores | {level: fold.scores[level].astype(float) + offset for level in ("bag", "instance")}
        folds.append(replace(fold, scores=scores, groups=groups))
    return Result(result.data, result.classes, folds, result.repeats)


def test_hospitals_without_signal_are_at_chance():
    figures = []
    for seed in range(4):
        x = np.random.default_rng(seed).normal(size=(300, 2, 2))
        metrics = milgpu.cross_validate(PLAIN, milgpu.Dataset(list(x), UNEVEN, groups=HOSPITAL), 10).metrics
        figures.append([metrics[f"bag_{name}"] for name in ("auc", "average_precision", "auc_pooled")])
    within, precision, pooled = np.mean(figures, 0)
    assert (within, precision) == pytest.approx((0.5, UNEVEN.mean()), abs=0.06)
    assert pooled < 0.42


@pytest.mark.parametrize("target", ["binary", "classes", "multilabel", "regression", "survival"])
def test_no_ranking_depends_on_a_folds_offset(target):
    if target == "binary":
        data = planted(60, shift=1.0)
        patients = np.arange(60) // 4 * 2 + np.arange(60) % 2
        data = milgpu.Dataset(data.bags, data.labels, instance_labels=data.instance_labels, groups=patients)
    else:
        data = with_target(target)
    result = milgpu.cross_validate(MILR(0.01, threshold=None), data, 3, repeats=2)
    other = moved(result, [0, 50, -50, 7, 0, -7])
    names = [name for name in result.metrics if name.endswith(("_auc", "_precision", "_spearman", "_c_index"))]
    assert len(names) >= (6 if target == "binary" else 1)
    intervals = result.intervals(names, 20)
    for name, ends in other.intervals(names, 20).items():
        assert other.metrics[name] == pytest.approx(result.metrics[name])
        assert ends == pytest.approx(intervals[name])
        if target != "survival":
            assert other.metrics[f"{name}_pooled"] != pytest.approx(result.metrics[f"{name}_pooled"])
    assert terminal.notes(other) == terminal.notes(result)
    if "bag_auc" in names:
        assert auc(*board._on_one_scale(other, "bag")) == pytest.approx(auc(*board._on_one_scale(result, "bag")))


def test_the_auc_is_a_weighted_mean_of_scikit_learns_with_ties_weights_and_a_fold_of_one_class():
    rng = np.random.default_rng(0)
    fold = rng.choice(4, 200, p=[0.5, 0.3, 0.1, 0.1])
    y = rng.integers(2, size=200) * (fold != 2)
    scores = rng.integers(5, size=200) + y
    weights = rng.random(200)
    folds = [fold == number for number in (0, 1, 3)]
    aucs = [roc_auc_score(y[own], scores[own], sample_weight=weights[own]) for own in folds]
    sizes = [(weights * y)[own].sum() * (weights * (1 - y))[own].sum() / weights[own].sum() for own in folds]
    assert BINARY_METRICS["auc"].within_folds(y, scores, fold)(weights) == pytest.approx(
        np.average(aucs, weights=sizes)
    )
    assert held_out(y, scores, fold).metrics()["bag_auc_pooled"] == pytest.approx(roc_auc_score(y, scores))


@pytest.mark.parametrize("y", [1 * (np.arange(300) % 30 == 0), UNEVEN], ids=["rare", "uneven"])
def test_the_average_precision_is_that_of_one_model(y):
    rng = np.random.default_rng(0)
    gaps = []
    for _ in range(30):
        scores = rng.normal(size=300) + 1.5 * y
        of_folds = scores * np.exp(rng.normal(size=10))[HOSPITAL] + 5 * rng.normal(size=10)[HOSPITAL]
        ours = held_out(y, of_folds, HOSPITAL).metrics()["bag_average_precision"]
        gaps.append(ours - average_precision_score(y, scores))
    assert abs(np.mean(gaps)) < 0.025  # with rare positives, the mean of the folds is 0.17 too high
    assert held_out(y, y + 3.0 * HOSPITAL, HOSPITAL).metrics()["bag_average_precision"] == 1


def test_constant_scores_are_not_put_in_order_by_their_folds_labels():
    scores = np.where(HOSPITAL == 4, UNEVEN, 0.1 * HOSPITAL)
    assert np.ptp(aligned_scores(UNEVEN, scores, HOSPITAL)[HOSPITAL != 4]) == 0


def test_folds_of_one_class_are_ranked_from_their_baselines_or_not_at_all(tmp_path):
    data = milgpu.Dataset(list(np.random.default_rng(0).normal(size=(20, 2, 3))), np.arange(20) % 2)
    splits = [(np.delete(np.arange(20), bag), np.array([bag])) for bag in range(20)]
    assert need_baselines(BINARY, data.labels, [test for _, test in splits])
    assert not need_baselines(BINARY, data.labels, np.arange(20).reshape(10, 2))
    result = milgpu.cross_validate(SILLogistic(1e-3, threshold=None), data, splits, keep_models=True)
    assert result.metrics["bag_auc_pooled"] < 0.05

    def with_scores(more):
        folds = [replace(fold, scores={key: fold.scores[key] for key in ("bag", "instance")}) for fold in result.folds]
        return Result(data, result.classes, [replace(fold, scores=fold.scores | more(fold.model)) for fold in folds])

    assert not {"bag_auc", "bag_average_precision"} & set(with_scores(lambda model: {}).metrics)
    anchored = with_scores(lambda model: baselines_of(model, data.bags))
    of_all = np.array([fold.model.decision_function(data.bags) for fold in result.folds], float)
    expected = roc_auc_score(data.labels, of_all.diagonal() - of_all.mean(1))
    assert result.metrics["bag_auc"] == anchored.metrics["bag_auc"] == pytest.approx(expected)
    write_run(tmp_path, anchored, {"settings": {}})
    assert read_run(tmp_path, ["auc"], 50, 0).intervals == {"bag_auc": anchored.intervals("bag_auc", 50)["bag_auc"]}


@pytest.mark.parametrize("target", ["classes", "multilabel", "regression", "survival"])
def test_leave_one_out_ranks_every_target(target):
    data = with_target(target, 18)
    metrics = milgpu.cross_validate(SILLogistic(threshold=None), data, LeaveOneOut()).metrics
    assert metrics[{"regression": "bag_spearman", "survival": "bag_c_index"}.get(target, "bag_auc")] > 0.6


@pytest.mark.filterwarnings("ignore::milgpu.runtime.errors.DataWarning")
@pytest.mark.parametrize("value", [1, 0])
def test_a_label_that_one_patient_has_or_lacks_is_left_out_and_said(value, tmp_path):
    data = planted(60)
    patients = np.arange(60) // 2
    labels = np.column_stack([data.labels, np.where(patients == 7, value, 1 - value)])
    learner = MILR(threshold=None, target="multilabel")
    result = milgpu.cross_validate(learner, milgpu.Dataset(data.bags, labels, groups=patients), 3)
    aucs = [roc_auc_score(data.labels[fold.test], fold.scores["bag"][:, 0]) for fold in result.folds]
    assert result.metrics["bag_auc_mean"] == pytest.approx(np.mean(aucs))
    assert result.metrics["bag_auc"] == pytest.approx(np.mean(aucs), abs=0.005)
    codes, scores = result.pooled("bag")
    assert result.metrics["bag_accuracy"] == pytest.approx(np.mean(codes[:, 0] == (scores[:, 0] > 0)))
    assert terminal.notes(result)[-1].startswith("left out of the means: '1'.")
    write_run(tmp_path, result, {"settings": {}})
    assert read_run(tmp_path, ["auc"], 5, 0).estimates["bag_auc"].value == pytest.approx(result.metrics["bag_auc"])


@pytest.mark.parametrize(
    ("bags", "positives", "shift", "folds", "widest"),
    [(100, 50, 0.0, 5, 0.34), (300, 10, 2.7, 10, 0.2), (200, 5, 3.0, 1, 0.3)],
    ids=["noise", "rare", "one test set"],
)
def test_intervals_cover_the_true_auc(bags, positives, shift, folds, widest):
    rng = np.random.default_rng(0)
    y = 1 * (np.arange(bags) < positives)
    fold = np.arange(bags) % folds
    ends = []
    for cohort in range(200):
        x = rng.normal(size=(bags, 1 if shift else 8)) + shift * y[:, None]
        scores = least_squares(x, y, fold) if folds > 1 else x[:, 0]
        ends.append(held_out(y, scores, fold).estimate("bag", "auc", 40, cohort).interval())
    low, high = np.transpose(ends)
    truth = stats.norm.cdf(shift / np.sqrt(2))
    assert np.mean((low <= truth) & (truth <= high)) >= 0.9
    assert np.mean(high - low) < widest


def test_a_perfect_score_on_few_bags_has_about_wilsons_interval():
    y = np.arange(20) % 2
    interval = held_out(y, y - 0.5, 0 * y).estimate("bag", "accuracy", 1000, 0).interval()
    assert interval == pytest.approx(tuple(stats.binomtest(20, 20).proportion_ci(method="wilson")), abs=0.025)


def survival_result(time, risk, fold):
    labels = survival_labels(np.ones(len(time), bool), time)
    target = Survival()
    folds = []
    for test in map(np.flatnonzero, fold == np.unique(fold)[:, None]):
        truth = {"bag": target.encode(labels[test]), "instance": target.unknown(len(test))}
        folds.append(Fold(test, {"bag": risk[test], "instance": risk[test]}, truth, target=target))
    bags = milgpu.Bags(risk[:, None], np.ones(len(risk), int))
    return Result(milgpu.Dataset(bags, labels), np.empty(0), folds)


@pytest.mark.slow
def test_the_log_rank_test_holds_its_level_after_cross_validation():
    rng = np.random.default_rng(0)
    fold = np.arange(100) % 5
    ours = []
    plain = []
    for _ in range(400):
        time = rng.exponential(size=100)
        halves = risk_groups(survival_result(time, least_squares(rng.normal(size=(100, 8)), -time, fold), fold))
        ours.append(halves.test().p_value)
        plain.append(log_rank(halves.event, halves.time, halves.is_high).p_value)
    assert np.mean(np.less(ours, 0.05)) <= 0.07 < np.mean(np.less(plain, 0.05))


def test_the_log_rank_test_allows_for_hospitals():
    rng = np.random.default_rng(0)
    events = np.ones(300, bool)
    p_values = []
    for _ in range(800):
        time = rng.exponential(np.exp(rng.normal(size=10))[HOSPITAL])
        is_high = rng.normal(size=300) + rng.normal(size=10)[HOSPITAL] > 0
        p_values.append([log_rank(events, time, is_high, cluster).p_value for cluster in (HOSPITAL, None)])
    ours, plain = np.mean(np.less(p_values, 0.05), 0)
    assert ours <= 0.07 < 0.3 < plain


def test_the_log_rank_test_says_its_direction():
    rng = np.random.default_rng(0)
    is_high = np.arange(4000) < 2000
    time = rng.exponential(np.where(is_high, 1 / 1.5, 1))
    assert hazard_ratio(np.ones(4000, bool), time, is_high) == pytest.approx(1.5, abs=0.1)
    risk = is_high + rng.random(4000)
    (right,), (wrong,) = (terminal.notes(survival_result(time, own, np.arange(4000) % 2)) for own in (risk, -risk))
    assert "the wrong way round" in wrong
    assert "wrong" not in right


def test_importance_is_measured_within_folds():
    result = milgpu.cross_validate(PLAIN, planted(60, shift=1.0), 3, keep_models=True)
    expected = milgpu.feature_importance(result).importance

    class Moved:
        capabilities = milgpu.learners.base.Capabilities(through_fit=True)

        def __init__(self, model, offset):
            self.decision_function = lambda bags: model.decision_function(bags).astype(float) + offset
            self._for_metric = model._for_metric
            self._staging_device = model._staging_device

    offsets = [0, 50, -50]
    other = moved(result, offsets)
    other.folds = [replace(fold, model=Moved(fold.model, own)) for fold, own in zip(other.folds, offsets, strict=True)]
    np.testing.assert_allclose(milgpu.feature_importance(other).importance, expected, atol=1e-9)
