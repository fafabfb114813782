import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold, ParameterGrid, StratifiedGroupKFold
from sklearn.svm import SVC

import milgpu
from milgpu import BagSearchCV, Dataset, InputError, cross_validate
from milgpu.core.spaces import grid_candidates, random_candidates
from milgpu.core.splits import make_splits
from milgpu.evaluation.validation import apart_from
from milgpu.learners import SIL, SILLogistic, Thresholded
from milgpu.learners.svm import kernel
from milgpu.runtime.errors import DataWarning
from tests.helpers import planted

DATA = planted(40, shift=1.5)
SPACE = {"gamma": {"low": 1e-6, "high": 10, "log": True}, "C": {"low": 1e-2, "high": 1e5, "log": True}}


def nested():
    return Thresholded(BagSearchCV(SIL(threshold=None), random_candidates(SPACE, 6), cv=3), cv=3)


def test_folds_are_stratified_grouped_and_repeated():
    labels, groups = np.arange(60) % 3 == 0, np.arange(60) // 2
    plain, grouped = make_splits(5, labels, repeats=2), make_splits(5, labels, groups, repeats=2)
    assert all(labels[test].sum() == 4 for _, test in plain)
    assert all(not set(groups[train]) & set(groups[test]) for train, test in grouped)
    for splits in (plain, grouped):
        first, second = (np.concatenate([test for _, test in part]).tolist() for part in (splits[:5], splits[5:]))
        assert sorted(first) == sorted(second) == list(range(60))
        assert first != second
    assert len(make_splits(GroupKFold(3), labels, groups)) == 3


@pytest.mark.parametrize("n_classes", [1, 2, 3, 9])
@pytest.mark.parametrize("folds", [2, 10])
def test_grouped_folds_are_scikit_learns(n_classes, folds):
    rng = np.random.default_rng(0)
    labels, groups = rng.integers(n_classes, size=300), rng.permutation(300) % 120
    shuffled = np.argsort(np.random.RandomState(0).permutation(120))[groups]
    expected = [test.tolist() for _, test in StratifiedGroupKFold(folds).split(labels, labels, shuffled)]
    assert [test.tolist() for _, test in make_splits(folds, labels, groups)] == expected


@pytest.mark.parametrize("seed", range(5))
def test_grouped_folds_share_a_rare_class_evenly(seed):
    patients = np.arange(80) // 2
    labels = np.isin(patients, np.random.default_rng(seed).choice(40, 5, replace=False))
    assert [labels[test].sum() for _, test in make_splits(5, labels, patients, 2, seed)] == [2] * 10


@pytest.mark.parametrize(
    ("cv", "groups", "message"),
    [
        (5, None, "5 folds are more than the 4 bags of class 0; use at most 4"),
        (3, [0, 0, 0, 0, 1, 1, 1, 1], "the 2 groups of class 0"),
        (1, None, "whole number from 2"),
        ([([0, 1], [1, 2])], None, "both its training and its test"),
        ([([0, 2], [1])], None, "no training bag of class 1"),
        ([([0, 1], [8])], None, "from 0 to 7"),
        (2, [0, 1], "one known group each"),
    ],
)
def test_bad_folds(cv, groups, message):
    with pytest.raises(InputError, match=message):
        make_splits(cv, np.arange(8) % 2, groups)


def test_the_search_agrees_with_grid_search_cv():
    grid, splits = {"C": [0.1, 10.0], "gamma": [0.05, 2.0], "kernel": ["rbf", "linear"]}, make_splits(3, DATA.labels)
    learner = SIL(scale=None, tol=1e-6, threshold=None)
    ours = BagSearchCV(learner, iter(ParameterGrid(grid)), splits).fit(DATA.bags, DATA.labels)
    theirs = GridSearchCV(learner, grid, cv=splits, scoring="roc_auc").fit(DATA.bags, DATA.labels)
    for key in ("mean_test_score", "std_test_score", "split1_test_score"):
        np.testing.assert_allclose(ours.cv_results_[key], theirs.cv_results_[key], atol=1e-12)
    assert ours.best_params_ == theirs.best_params_
    np.testing.assert_allclose(ours.decision_function(DATA.bags), theirs.decision_function(DATA.bags))


def test_candidates_may_differ_in_what_cannot_be_batched():
    candidates = [{"scale": None, "C": 0.01}, {"scale": "minmax", "C": 0.01}, {"scale": None, "C": 9.0}]
    together, *alone = (
        BagSearchCV(SILLogistic(threshold=None), some, 3, "bag_accuracy")
        .fit(DATA.bags, DATA.labels)
        .cv_results_["mean_test_score"]
        for some in (candidates, *([candidate] for candidate in candidates))
    )
    assert together.tolist() == np.ravel(alone).tolist()


@pytest.mark.cpu
def test_a_nested_search_is_one_batch_and_one_refit_for_each_outer_fold(monkeypatch, one_thread):
    sizes, solve = [], kernel.solve_svm
    monkeypatch.setattr(kernel, "solve_svm", lambda grams, *a, **k: sizes.append(len(grams)) or solve(grams, *a, **k))
    cross_validate(BagSearchCV(SIL(threshold=None), [{"C": 1.0}, {"C": 5.0}], cv=3), DATA, 2)
    assert sizes == [6, 1, 6, 1]


@pytest.mark.parametrize(
    ("search", "message"),
    [
        (BagSearchCV(SIL(), [{}], metric="instance_auc"), "scoring alone"),
        (BagSearchCV(SIL(), [{}], metric="auc"), "must be one of bag_accuracy"),
        (BagSearchCV(SIL(), {"C": [1]}), "ParameterGrid"),
        (BagSearchCV(SIL(), [{"c": 1}]), "does not take 'c'"),
        (BagSearchCV(SIL(), [{"C": 1}, {"C": 0}]), "C must be a positive number"),
        (BagSearchCV(SVC(), [{}]), "SILWrapper"),
    ],
)
def test_bad_searches(search, message):
    with pytest.raises(InputError, match=message):
        search.fit(DATA.bags, DATA.labels)


def test_results_are_those_of_a_loop_by_hand():
    known = np.arange(len(DATA.bags.x)) % 3 > 0
    data = Dataset(DATA.bags, DATA.labels, instance_labels=np.where(known, DATA.instance_labels, np.nan))
    bags, instances, by_fold = np.zeros(40), np.zeros(len(known)), []
    for train, test in make_splits(4, data.labels):
        model = SIL(threshold=None).fit(data.bags[train], data.labels[train])
        bags[test], instances[data.bags.rows_of(test)] = model.bag_and_instance_scores(data.bags[test])
        by_fold.append(roc_auc_score(data.labels[test], bags[test]))
    metrics = cross_validate(SIL(threshold=None), data, 4).metrics
    assert metrics["bag_auc_pooled"] == pytest.approx(roc_auc_score(data.labels, bags))
    assert metrics["bag_auc"] == pytest.approx(np.mean(by_fold))  # the folds have equally many pairs
    assert metrics["instance_auc_pooled"] == pytest.approx(roc_auc_score(DATA.instance_labels[known], instances[known]))
    assert (metrics["bag_auc_mean"], metrics["bag_auc_std"]) == pytest.approx((np.mean(by_fold), np.std(by_fold)))
    assert not any(
        "instance" in name for name in cross_validate(SIL(threshold=None), Dataset(DATA.bags, DATA.labels), 2).metrics
    )


def test_repeats_are_pooled_one_by_one():
    result = cross_validate(SIL(threshold=None), DATA, 2, repeats=2)
    splits = make_splits(2, DATA.labels, repeats=2)
    each = [cross_validate(SIL(threshold=None), DATA, part).metrics["bag_auc"] for part in (splits[:2], splits[2:])]
    assert result.metrics["bag_auc"] == pytest.approx(np.mean(each))


def test_groups_reach_the_inner_folds():
    data = Dataset(DATA.bags, DATA.labels, groups=np.arange(40) // 10)
    with pytest.raises(InputError, match="3 folds are more than the 2 groups"):
        cross_validate(nested(), data, 2)


def test_shuffled_instance_labels_change_no_score():
    shuffled = np.random.default_rng(0).permutation(DATA.instance_labels)
    a, b = (cross_validate(nested(), d, 3) for d in (DATA, Dataset(DATA.bags, DATA.labels, instance_labels=shuffled)))
    for level in ("bag", "instance"):
        np.testing.assert_array_equal(a.pooled(level)[1], b.pooled(level)[1])


def test_a_test_bag_does_not_reach_the_model():
    x, labels, split = DATA.bags.x.clone(), DATA.labels.copy(), [(np.arange(30), np.arange(30, 40))]
    x[DATA.bags.starts[35] :] *= 50
    labels[30:] = 1 - labels[30:]
    a, b = (cross_validate(nested(), d, split) for d in (DATA, Dataset(DATA.bags.with_features(x), labels)))
    np.testing.assert_array_equal(a.folds[0].scores["bag"][:5], b.folds[0].scores["bag"][:5])


@pytest.mark.filterwarnings("ignore::milgpu.runtime.errors.ConstantScoresWarning")
def test_shuffled_bag_labels_give_chance_under_a_nested_search():
    data, rng, search = (
        planted(100),
        np.random.default_rng(0),
        BagSearchCV(SIL(threshold=None), random_candidates(SPACE, 10), cv=3),
    )
    aucs = [cross_validate(search, Dataset(data.bags, rng.permutation(data.labels)), 3).metrics for _ in range(4)]
    assert np.mean([m["bag_auc_mean"] for m in aucs]) == pytest.approx(0.5, abs=0.09)  # 3 standard errors


def test_spaces():
    drawn = np.log10([[c["gamma"], c["C"]] for c in random_candidates(SPACE, 2000)])
    np.testing.assert_allclose(np.quantile(drawn, [0, 0.5, 1], axis=0), [[-6, -2], [-2.5, 1.5], [1, 5]], atol=0.25)
    grid = grid_candidates({"C": {"low": 1, "high": 100, "log": True}, "kernel": ["rbf"], "gamma": None}, 3)
    assert grid == [{"C": C, "kernel": "rbf"} for C in (1, 10, 100)]
    with pytest.raises(milgpu.InputError, match="low > 0"):
        random_candidates({"C": {"low": 0, "high": 1, "log": True}}, 3)


def test_data_that_are_their_own_test_set_stay_whole_with_a_warning():
    with pytest.warns(DataWarning, match="the test set is the training set"):
        assert apart_from(DATA, planted(40, shift=1.5)) is DATA
    with pytest.warns(DataWarning, match="those training bags are left out"):
        assert len(apart_from(DATA, DATA[:10])) == 30


def test_groups_may_be_numbers_and_text():
    groups = np.array([bag // 2 if bag < 20 else f"p{bag // 2}" for bag in range(40)], object)
    splits = make_splits(4, DATA.labels, groups)
    assert all(not set(groups[train]) & set(groups[test]) for train, test in splits)
