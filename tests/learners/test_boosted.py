import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import logsumexp
from scipy.stats import spearmanr
from sklearn.metrics import log_loss, roc_auc_score

import milgpu
from milgpu.core.schema import Schema
from milgpu.core.targets import Binary, Regression, Survival
from milgpu.learners import BoostedTrees
from milgpu.learners.trees import boosted
from milgpu.runtime.errors import ConstantScoresWarning
from milgpu.solvers import boosting, trees
from tests.helpers import needles, planted, with_target

DATA, NEW = planted(120), planted(200, seed=1)


def with_gaps(x, sizes):
    return milgpu.Bags(x, sizes, schema=Schema(impute="median"))


def test_the_stored_trees_predict_as_lightgbm_does_gaps_included():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(900, 4)).astype(np.float32)
    x[:, 3] = x[:, 3].round()
    y = x[:, 0] * x[:, 1] + x[:, 3]
    x[:, :2][rng.random((900, 2)) < 0.2] = np.nan
    booster = lightgbm.train({"verbose": -1, "num_leaves": 12}, lightgbm.Dataset(x[:600], y[:600]), 25)
    x[600:, 2][::4] = np.nan  # where training had no gap
    sequence = type("Grown", (), {"booster": booster, "features": np.arange(4), "stretches": [1.0] * 25})
    forest, gains = boosted._as_forest(sequence, 20, 4)
    expected = booster.predict(x, num_iteration=20)
    np.testing.assert_allclose(forest(x), expected, atol=1e-12)
    np.testing.assert_allclose([forest(row[None])[0] for row in x[::9]], expected[::9], atol=1e-12)
    np.testing.assert_array_equal(gains, booster.feature_importance("gain", 20))


def test_a_sweep_takes_a_value_on_a_threshold_as_a_walk_does():
    thresholds = np.array([0.1, np.float32(0.1), -0.1, 1e300, -1e300])
    x = np.float32([0.1, np.nextafter(np.float32(0.1), 0), -0.1, 3e38, -3e38, np.nan])[:, None]
    for threshold in thresholds:
        nodes = np.int32([0]), np.int32([1, 0, 0]), np.int32([2, 0, 0]), np.int32([0, -1, -1])
        found = trees.sweep_leaves(x, *nodes, np.array([threshold, 0, 1]), np.zeros(3, bool))
        np.testing.assert_array_equal(found, ~(x[:, 0].astype(float) <= threshold))


@pytest.mark.parametrize("target", [Binary(np.arange(2)), Regression(0.0, 1.0), Survival()], ids=lambda own: own.name)
def test_the_derivatives_are_autograds(target):
    rng = np.random.default_rng(0)
    logits, weights = rng.normal(size=30), rng.uniform(0.5, 2, 30)
    flags, times = rng.integers(2, size=30), rng.integers(1, 9, 30)
    y = {"classes": flags, "regression": times * 1.0, "survival": np.column_stack([flags, times])}[target.name]
    codes, _ = target.for_loss(y, None, weights)
    z, w = torch.tensor(logits, requires_grad=True), torch.tensor(weights)
    if target.has_times:
        at_risk = torch.tensor(times[None] >= times[:, None])
        expected = (w * torch.tensor(flags)) @ ((at_risk * w * z.exp()).sum(1).log() - z)
    else:
        expected = w @ target.loss(z, torch.tensor(codes))
    loss, gradient, curvature = target.derivatives(logits, codes, weights)
    np.testing.assert_allclose(gradient, torch.autograd.grad(expected, z)[0], atol=1e-10)
    assert (curvature > 0).all()
    moved = target.derivatives(logits + 1e-6 * np.eye(30)[0], codes, weights)[0]
    assert (moved - loss) / 1e-6 == pytest.approx(gradient[0], abs=1e-4)


def test_a_bag_scores_as_the_log_of_the_mean_exponential():
    model = BoostedTrees(threshold=None).fit(DATA.bags, DATA.labels)
    whole, instances = model.bag_and_instance_scores(NEW.bags)
    expected = [logsumexp(own) - np.log(len(own)) for own in np.split(instances, NEW.bags.starts[1:])]
    np.testing.assert_allclose(whole, expected, atol=1e-9)
    assert log_loss(NEW.labels, model.predict_proba(NEW.bags)) < 0.3


def test_a_bag_is_not_flagged_for_being_large():
    model = BoostedTrees().fit(DATA.bags, DATA.labels)
    rng = np.random.default_rng(0)
    assert model.predict([rng.normal(size=(3000, 3)) for _ in range(20)]).mean() == 0
    bag = NEW.bags[0]
    assert model.decision_function([bag.repeat(50, 1)]) == pytest.approx(model.decision_function([bag]))


def test_it_stops_early_on_noise_and_goes_on_for_a_signal():
    labels = np.random.default_rng(0).permutation(NEW.labels)
    noisy = BoostedTrees().fit(NEW.bags, labels)
    assert noisy.n_trees_ <= 20
    assert log_loss(DATA.labels, noisy.predict_proba(DATA.bags)) < 0.75
    assert 30 < BoostedTrees().fit(NEW.bags, NEW.labels).n_trees_ < 500
    assert BoostedTrees(trees=17, folds=1).fit(NEW.bags, labels).n_trees_ == 17


def test_the_cuts_need_no_further_trees_and_change_no_rank(monkeypatch):
    boosted_sequences = []
    boost = boosting.boost
    monkeypatch.setattr(boosting, "boost", lambda own, *rest: boosted_sequences.extend(own) or boost(own, *rest))
    cut = BoostedTrees().fit(DATA.bags, DATA.labels)
    assert len(boosted_sequences) == 5
    uncut = BoostedTrees(threshold=None).fit(DATA.bags, DATA.labels)
    np.testing.assert_allclose(cut.instance_scores(NEW.bags) + cut.cuts_["instance"], uncut.instance_scores(NEW.bags))
    assert cut.score(NEW.bags, NEW.labels) > 0.9


def test_its_folds_keep_groups_whole_and_a_search_bins_once(monkeypatch):
    held_out, n_binned = [], []
    boost, binned = boosting.boost, boosting.binned
    monkeypatch.setattr(boosting, "boost", lambda own, *rest: held_out.extend(own) or boost(own, *rest))
    monkeypatch.setattr(boosting, "binned", lambda *given: n_binned.append(1) or binned(*given))
    groups = np.arange(120) // 4
    BoostedTrees(trees=10).fit(DATA.bags, DATA.labels, groups=groups)
    for sequence in held_out:
        assert not set(groups[sequence.train]) & set(groups[sequence.held_out])
    assert sorted(np.concatenate([sequence.held_out for sequence in held_out])) == list(range(120))
    milgpu.BagSearchCV(BoostedTrees(trees=10), 3, cv=3).fit(DATA.bags, DATA.labels)
    assert len(n_binned) == 3  # that fit, all the candidates' folds, and the refit


def test_held_out_labels_do_not_reach_the_trees():
    train, test = np.arange(80), np.arange(80, 120)
    flipped = np.append(DATA.labels[train], 1 - DATA.labels[test])
    first, second = (
        BoostedTrees().held_out_scores(DATA.bags, y, [{}], [(train, test)]) for y in (DATA.labels, flipped)
    )
    np.testing.assert_array_equal(first, second)


def test_threads_do_not_change_the_model_and_print_nothing(capfd):
    data = needles(60, 30, 100)
    before = torch.get_num_threads()
    scores = []
    try:
        for threads in (1, 10):
            torch.set_num_threads(threads)
            scores.append(BoostedTrees(trees=20).fit(data.bags, data.labels).instance_scores(data.bags))
    finally:
        torch.set_num_threads(before)
    np.testing.assert_allclose(*scores, atol=1e-6)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("scale", ["auto", None])
@pytest.mark.parametrize("levels", [2, 3, 6])
def test_the_highest_value_of_a_feature_can_be_split_off(levels, scale):
    rng = np.random.default_rng(0)
    x = rng.integers(5, 4 + levels, (80, 4, 2)).astype(float)
    x[1::2, 0, 0] = 4 + levels
    model = BoostedTrees(scale=scale).fit(list(x), np.arange(80) % 2)
    assert roc_auc_score(x[..., 0].ravel() == 4 + levels, model.instance_scores(list(x))) == 1


def test_a_gap_can_be_the_evidence():
    x = np.random.default_rng(0).normal(size=(200, 5, 2))
    x[1::2, 0, 0] = np.nan
    bags = with_gaps(x.reshape(-1, 2), np.full(200, 5))
    model = BoostedTrees().fit(bags[:100], np.arange(100) % 2)
    assert roc_auc_score(np.isnan(x[100:, :, 0]).ravel(), model.instance_scores(bags[100:])) == 1


@pytest.mark.parametrize(("summary", "sharpness"), [(np.mean, 0), (np.max, 4)])
def test_a_regression_chooses_its_pooling(summary, sharpness):
    x = np.random.default_rng(0).normal(size=(500, 30, 3))
    y = 50 + 10 * summary(np.abs(x[..., 0]), axis=1)
    model = BoostedTrees(target="regression").fit(list(x[:300]), y[:300])
    assert model.r_ == sharpness
    assert model.score(list(x[300:]), y[300:]) > 0.8


def test_weights_and_class_weights_move_the_model():
    labels = np.append(DATA.labels, 1 - DATA.labels)
    bags = [*DATA.bags, *(bag + 1e-3 for bag in DATA.bags)]
    for weights, sign in [(np.repeat([1, 0.05], 120), 1), (np.repeat([0.05, 1], 120), -1)]:
        scores = BoostedTrees().fit(bags, labels, weights).decision_function(NEW.bags)
        assert roc_auc_score(NEW.labels, sign * scores) > 0.8
    noise = np.random.default_rng(0).permutation(DATA.labels)
    model = BoostedTrees(class_weight={1: 9}).fit(DATA.bags, noise)
    assert model.predict_proba(NEW.bags)[:, 1].mean() == pytest.approx(0.9, abs=0.05)


def test_the_importances_name_the_features_and_the_covariate_that_count():
    model = BoostedTrees().fit(DATA.bags, DATA.labels)
    assert model.feature_importances_.sum() == pytest.approx(1)
    assert model.feature_importances_[:2].sum() > 0.85
    age = np.random.default_rng(0).normal(size=200)
    bags = NEW.bags.with_covariates(pd.DataFrame({"age": age}))
    model = BoostedTrees(target="regression").fit(bags, 2 * age)
    assert model.feature_importances_[3] > 10 * model.feature_importances_[:3].max()
    assert spearmanr(model.predict(bags), age).statistic > 0.99
    classes = with_target("classes")
    assert BoostedTrees().fit(classes.bags, classes.labels).feature_importances_.min() > 0.15


def test_a_class_of_one_bag_and_constant_features_still_give_a_model():
    few = DATA[[0, 1, 2, 4, 6]]
    assert np.isfinite(BoostedTrees().fit(few.bags, few.labels).decision_function(NEW.bags)).all()
    with pytest.warns(ConstantScoresWarning):
        BoostedTrees().fit([np.ones((3, 2))] * 10, [0, 1] * 5)


def test_a_subclass_with_its_own_scores_is_the_same_model():
    class Doubled(BoostedTrees):
        def compute_scores(self, bags, levels):
            return {level: 2 * scores for level, scores in super().compute_scores(bags, levels).items()}

    groups = np.arange(120) // 2
    plain, doubled = (
        kind(threshold=None).fit(DATA.bags, DATA.labels, groups=groups) for kind in (BoostedTrees, Doubled)
    )
    np.testing.assert_allclose(doubled.decision_function(NEW.bags), 2 * plain.decision_function(NEW.bags))
