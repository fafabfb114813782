"""`threshold="auto"`: a score above zero means positive, for bags and for instances."""

import warnings

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score, precision_recall_curve, recall_score
from sklearn.neighbors import KNeighborsClassifier

import milgpu
from milgpu import BagSearchCV, InputError
from milgpu.core.cuts import Scored, cut_at_share, find_cuts
from milgpu.fitting.cuts import inner_splits
from milgpu.learners import (
    ABMIL,
    LEARNERS,
    MILR,
    RIPPERMI,
    SIL,
    SMIL,
    Auto,
    Calibrated,
    MIEnsemble,
    SimpleMI,
    Thresholded,
)
from milgpu.learners.base import Capabilities, Job, Learner, parameter, with_parameters
from milgpu.learners.meta.calibration import without_fold_offsets
from milgpu.learners.readable import ReadableLearner
from milgpu.learners.svm import kernel
from milgpu.storage.fingerprint import fingerprint
from tests.helpers import NAMES, SMALL, make, needles, planted, with_target

DATA, NEW = planted(60, largest=10), planted(200, seed=1, largest=10)
WITH_CUTS = [name for name in NAMES if not issubclass(LEARNERS.get(name, object), ReadableLearner | Thresholded)]


def best_f1(truth, scores):
    precision, recall, _ = precision_recall_curve(truth, scores)
    return np.max(2 * precision * recall / np.maximum(precision + recall, 1e-12))


def hospitals(count, seed, shift=2.0):
    """Five hospitals, with 10% to 90% of positive bags."""
    rng = np.random.default_rng(seed)
    site = np.arange(count) % 5
    y = rng.random(count) < 0.1 + 0.2 * site
    x = rng.normal(size=(count, 5, 4))
    x[y, 0, 0] += shift
    return milgpu.Dataset(list(x), y, groups=site)


@with_parameters
class FirstFeature(Learner):
    """Scores by a feature, in a unit and from a zero that depend on how many bags it was fitted to."""

    per_bag: float = parameter(default=0.0)

    def _fit(self, bags, y):
        self.stretch_ = 1 + self.per_bag * len(y)

    def _score_instances(self, bags):
        return self.stretch_ * (bags.x[:, 0] + self.stretch_)


class NeedsMany(FirstFeature):
    capabilities = Capabilities(weights=True)

    def _fit(self, bags, y, sample_weight=None):
        if np.sum(np.ones(len(y)) if sample_weight is None else sample_weight) < 20:
            raise ValueError("too few bags")
        super()._fit(bags, y)


@pytest.mark.parametrize("seed", range(20))
def test_no_other_cut_is_nearer_to_the_share(seed):
    rng = np.random.default_rng(seed)
    scores, weights, share = rng.integers(0, 6, 15).astype(float), rng.uniform(0.5, 2, 15), rng.random()
    misses = [abs(np.average(scores > cut, weights=weights) - share) for cut in np.unique(scores)[:-1]]
    found = np.average(scores > cut_at_share(scores, weights, share), weights=weights)
    assert abs(found - share) == pytest.approx(min(misses))


@pytest.mark.parametrize("witnesses", [1, 4, 16])
@pytest.mark.parametrize("positive", [0.05, 0.5])
def test_the_cuts_of_gaussian_scores_are_near_the_best(witnesses, positive):
    rng = np.random.default_rng(0)
    y = rng.random(10_000) < positive
    truth = y[:, None] & (np.arange(20) < witnesses)
    scores = 7 + rng.normal(size=truth.shape) + 3 * truth
    held_out = Scored(scores.max(1), scores.ravel(), y, np.ones(len(y)), np.full(len(y), 20))
    overfitted = scores + 100 * y[:, None]
    bag_cut, instance_cut = find_cuts(
        held_out, held_out._replace(bag_scores=overfitted.max(1), instance_scores=overfitted.ravel())
    )
    assert f1_score(y, scores.max(1) > bag_cut) > 0.93 * best_f1(y, scores.max(1))
    assert f1_score(truth.ravel(), scores.ravel() > instance_cut) > 0.93 * best_f1(truth.ravel(), scores.ravel())


def test_every_classifier_has_the_default():
    for kind in LEARNERS.values():
        if kind not in (Thresholded, milgpu.learners.Smoothed):
            learner = kind(SIL()) if kind in (Calibrated, MIEnsemble) else kind()
            assert learner.threshold == "auto"
    with pytest.raises(InputError, match="threshold must be 'auto' or None"):
        SIL(threshold=0.5).fit(DATA.bags, DATA.labels)


@pytest.mark.parametrize("name", WITH_CUTS)
def test_cuts_label_both_levels_and_change_no_ranking_or_probability(name):
    data, new = planted(100, spread=0.1, largest=4), planted(200, seed=1, spread=0.1, largest=4)  # which all can learn
    model, plain = (make(name, threshold).fit(data.bags, data.labels) for threshold in ("auto", None))
    scores, plain_scores = model.all_scores(new.bags), plain.all_scores(new.bags)
    cuts = getattr(model, "best_estimator_", model).cuts_
    for level, truth in (("bag", new.labels), ("instance", new.instance_labels)):
        np.testing.assert_allclose(scores[level] + cuts[level], plain_scores[level], atol=0.01)
        assert f1_score(truth, scores[level] > 0) > 0.8 * best_f1(truth, scores[level])
    np.testing.assert_array_equal(model.predict(new.bags), scores["bag"] > 0)
    np.testing.assert_array_equal(model.predict_instances(new.bags), scores["instance"] > 0)
    if hasattr(model, "predict_proba"):
        np.testing.assert_allclose(model.predict_proba(new.bags), plain.predict_proba(new.bags), atol=1e-4)


def test_the_main_job_labels_digits_well():
    with warnings.catch_warnings(action="error"):
        metrics = milgpu.cross_validate(SIL(), milgpu.fetch("digits")).metrics
    assert metrics["bag_accuracy"] >= 0.88
    assert metrics["instance_accuracy"] >= 0.94


@pytest.mark.parametrize("learner", [SIL(), SMIL(), MILR()], ids=repr)
def test_a_rare_class_is_caught(learner):
    data, new = needles(400, 8, 5), needles(1000, 20, 5, seed=1)
    predicted = learner.fit(data.bags, data.labels).predict(new.bags)
    assert recall_score(new.labels, predicted) >= 0.7
    assert predicted.sum() < 40


def test_noisy_or_calls_all_of_a_bags_many_witnesses():
    rng = np.random.default_rng(0)
    truth = (np.arange(400) % 2 == 1)[:, None] & (np.arange(30) < 12)
    x = rng.normal(size=(*truth.shape, 3)) + 2.5 * truth[..., None] * [1, 0, 0]
    model = MILR().fit(list(x[:200]), truth[:200, 0])
    scores, truth = model.instance_scores(list(x[200:])), truth[200:].ravel()
    assert (
        f1_score(truth, scores > 0)
        > 0.8 * best_f1(truth, scores)
        > f1_score(truth, scores + model.cuts_["instance"] > 0)
    )


def test_a_folds_own_unit_and_zero_do_not_reach_the_cuts():
    plain, stretched = (FirstFeature(per_bag=per_bag).fit(DATA.bags, DATA.labels) for per_bag in (0.0, 0.3))
    np.testing.assert_array_equal(stretched.predict(NEW.bags), plain.predict(NEW.bags))
    np.testing.assert_array_equal(stretched.predict_instances(NEW.bags), plain.predict_instances(NEW.bags))
    plain, stretched = (Thresholded(FirstFeature(per_bag=own)).fit(DATA.bags, DATA.labels) for own in (0.0, 0.3))
    np.testing.assert_array_equal(stretched.predict(NEW.bags), plain.predict(NEW.bags))


def test_a_model_that_memorises_is_cut_by_held_out_scores():
    data, new = needles(300, 30, 3, features=30), needles(1000, 100, 3, features=30, seed=1)
    model = make("SummaryForest", "auto").fit(data.bags, data.labels)
    assert 60 < model.predict(new.bags).sum() < 160


@pytest.mark.parametrize("name", ["SIL", "MILR", "ABMIL"])
def test_each_of_several_labels_and_classes_has_its_cuts(name):
    for target, least in (("multilabel", 0.85), ("classes", 0.9)):
        data, new = with_target(target, 90, largest=8), with_target(target, 90, seed=1, largest=8)
        model = make(name, "auto").fit(data.bags, data.labels)
        assert model.cuts_["bag"].shape == model.cuts_["instance"].shape == (3,)
        assert milgpu.evaluate(model, new).metrics["bag_accuracy"] > least


@pytest.mark.parametrize("target", ["regression", "survival"])
def test_numbers_and_risks_have_no_cuts(target):
    data = with_target(target)
    scores = [MILR(threshold=own).fit(data.bags, data.labels).decision_function(data.bags) for own in ("auto", None)]
    np.testing.assert_array_equal(*scores)


@pytest.mark.parametrize("chosen", [[0, 1], [0, 2, 4, 6, 1], [0, 2, 1, 3]], ids=str)
@pytest.mark.parametrize("name", ["SIL", "MILR", "CitationKNN", "ABMIL"])
def test_a_few_bags_are_enough(name, chosen):
    data = planted(shift=8.0)[chosen]
    with warnings.catch_warnings(action="ignore"):  # of constant scores
        model = make(name, "auto").fit(data.bags, data.labels)
    assert np.isfinite([*model.cuts_.values()]).all()


@pytest.mark.parametrize("seed", range(10))
def test_inner_folds_keep_groups_whole_and_leave_out_weightless_bags(seed):
    rng = np.random.default_rng(seed)
    y, groups, weights = rng.integers(2, size=80), rng.integers(25, size=80), rng.choice([0.0, 1.0, 2.0], 80)
    splits = inner_splits(y[:, None], Job(SIL(), np.arange(80), y, weights, groups), 3)
    assert sorted(np.concatenate([test for _, test in splits])) == np.flatnonzero(weights).tolist()
    for train, test in splits:
        assert not set(groups[train]) & set(groups[test])
        assert weights[train].all()
        assert set(y[train]) == set(y[test]) == {0, 1}


def test_the_labels_names_change_no_cut():
    named = np.array(["inactive", "active"])[DATA.labels]
    assert SIL().fit(DATA.bags, named).cuts_ == SIL().fit(DATA.bags, DATA.labels).cuts_


def test_a_search_fits_the_cuts_once_and_large_data_take_one_part(monkeypatch):
    problems, solve = [], kernel.solve_svm
    monkeypatch.setattr(
        kernel, "solve_svm", lambda grams, *a, **k: problems.append(len(grams)) or solve(grams, *a, **k)
    )
    BagSearchCV(SIL(), [{"C": 0.5}, {"C": 2.0}], cv=5).fit(DATA.bags, DATA.labels)
    large = planted(400, largest=2)
    SIL().fit(large.bags, large.labels)
    assert problems == [2 * 5, 1 + 3, 1 + 1]


def test_a_search_by_accuracy_judges_a_candidate_with_a_cut():
    data = milgpu.fetch("digits")
    searches = [BagSearchCV(SIL(threshold=own), [{}], metric="bag_accuracy") for own in (None, "auto")]
    without, with_cut = (search.fit(data.bags, data.labels).best_score_ for search in searches)
    assert without < 0.6
    assert with_cut > 0.85


def test_a_network_that_stops_early_has_a_fold_that_does():
    learner = ABMIL(**SMALL | {"validation": "auto"})
    job = Job(learner, np.arange(60), DATA.labels)
    assert learner._for_inner_fold(DATA.bags, job).validation == "auto"
    job = Job(learner, np.arange(60), DATA.labels, validation=np.arange(60) < 10)
    assert learner._for_inner_fold(DATA.bags, job).validation == 0.15


def test_a_readable_models_predictions_are_those_of_its_text():
    model, plain = (RIPPERMI(threshold=own).fit(DATA.bags, DATA.labels) for own in ("auto", None))
    np.testing.assert_array_equal(model.instance_scores(NEW.bags), plain.instance_scores(NEW.bags))


def test_a_subclass_may_have_a_threshold_of_its_own():
    @with_parameters
    class Own(FirstFeature):
        threshold: float = parameter(default=0.5)

    assert not hasattr(Own(threshold=2.0).fit(DATA.bags, DATA.labels), "cuts_")


@pytest.mark.parametrize("name", ["ABMIL", "MILR"])
def test_a_score_that_is_not_finite_is_an_error(name):
    model = make(name, scale=None, **({"precision": "float32"} if name == "ABMIL" else {})).fit(DATA.bags, DATA.labels)
    huge = 3e38 if name == "ABMIL" else 1.7e308
    with pytest.raises(InputError, match="bag 1 has no finite score"), warnings.catch_warnings(action="ignore"):
        model.decision_function([np.ones((2, 3)), np.array([[huge, huge, -huge]])])


def test_offsets_that_run_against_the_labels_are_taken_out():
    rng = np.random.default_rng(0)
    fold = np.arange(500) % 5
    y = (rng.random(500) < 0.1 + 0.2 * fold).astype(float)
    scores = y + 0.01 * rng.normal(size=500)
    found = without_fold_offsets(scores - 3 * fold, y, fold, np.ones(500))
    np.testing.assert_allclose(found - found.mean(), scores - scores.mean(), atol=0.01)


@pytest.mark.parametrize(
    "learner", [Calibrated(MILR()), Auto(portfolio=[MILR(), SIL()], cv=5)], ids=["Calibrated", "Auto"]
)
@pytest.mark.parametrize("seed", range(3))
def test_hospitals_as_groups_calibrate_as_no_groups_do(learner, seed):
    data, new = hospitals(200, seed), hospitals(500, 100 + seed)
    grouped, plain = (
        learner.with_params({}).fit(data.bags, data.labels, groups=groups) for groups in (data.groups, None)
    )
    probabilities = [model.predict_proba(new.bags)[:, 1] for model in (grouped, plain)]
    assert 0.6 < probabilities[0].std() / probabilities[1].std() < 1.5
    assert accuracy_score(new.labels, grouped.predict(new.bags)) > plain.score(new.bags, new.labels) - 0.04


@pytest.mark.parametrize("name", ["SummaryForest", "SummarySVM", "MILR"])
def test_a_site_with_most_of_the_positives_spoils_no_cut(name):
    positives_first = np.argsort(-DATA.labels, kind="stable")
    groups = np.r_[np.zeros(28), 1, 1, np.arange(30) + 2]
    model = make(name, "auto").fit(DATA.bags[positives_first], DATA.labels[positives_first], groups=groups)
    assert model.score(NEW.bags, NEW.labels) > 0.85


def test_a_bag_that_a_job_has_twice_lies_in_one_inner_fold():
    train = np.tile(np.arange(20), 3)
    for inner, test in inner_splits(DATA.labels[train, None], Job(SIL(), train, DATA.labels[train]), 3):
        assert not set(train[inner]) & set(train[test])


@pytest.mark.parametrize("name", ["MILR", "SIL", "MISVMBag"])
def test_class_weight_moves_the_cut_its_way(name):
    data, new = (planted(count, seed=seed, shift=1.8) for count, seed in ((400, 0), (600, 1)))
    data = data[(data.labels == 0) | (np.arange(400) % 8 == 1)]
    recalls = [
        recall_score(new.labels, make(name, "auto", class_weight=weights).fit(data.bags, data.labels).predict(new.bags))
        for weights in (None, "balanced", {0: 1, 1: 30})
    ]
    assert recalls[0] < recalls[1] < recalls[2]


def test_class_weight_moves_the_cuts_of_several_labels():
    data = with_target("multilabel", 90)
    data.bags.x[:] += 1.5 * torch.randn(data.bags.x.shape, generator=torch.Generator().manual_seed(0))
    plain, eager = (MILR(class_weight=own).fit(data.bags, data.labels) for own in (None, {1: 10}))
    assert (eager.predict(data.bags).sum(0) > plain.predict(data.bags).sum(0)).all()


@pytest.mark.parametrize(
    "learner",
    [SimpleMI(KNeighborsClassifier(15)), MIEnsemble(NeedsMany(), 2), NeedsMany()],
    ids=["scoring", "members", "fit"],
)
def test_a_learner_that_needs_all_its_bags_is_cut_by_them(learner, caplog):
    data = planted(20, shift=6.0)
    model = learner.fit(data.bags, data.labels)
    assert model.score(data.bags, data.labels) > 0.8
    assert "the cuts come from the training bags" in caplog.text


@pytest.mark.parametrize("name", ["ABMIL", "SILForest", "MILR", "SIL"])
def test_instances_that_no_class_claims_belong_to_the_background(name):
    def tissue(seed):
        rng = np.random.default_rng(seed)
        labels = np.arange(150) % 3
        truth = labels[:, None] * (np.arange(10) < 2)
        x = rng.normal(size=(150, 10, 4)) + 4 * (truth[..., None] == np.arange(1, 5))
        return list(x), labels, truth.ravel()

    (bags, labels, _), (new, _, truth) = tissue(0), tissue(1)
    assert f1_score(truth, make(name, "auto").fit(bags, labels).predict_instances(new), average="macro") > 0.85


def test_a_constructor_that_does_not_take_threshold_has_no_cuts_and_resumes_no_earlier_work():
    class Plain(SIL):
        def __init__(self, C=1.0):
            super().__init__(C=C)

    assert not hasattr(Plain().fit(DATA.bags, DATA.labels), "cuts_")
    earlier = Plain()
    earlier.scale, earlier.threshold = "standard", None
    assert fingerprint(Plain()) != fingerprint(earlier)


@pytest.mark.parametrize(("others", "value"), [(0.0, 999.0), (0.0, 32767.0), (50.0, 65535.0)])
def test_a_saturated_reading_or_a_flag_that_looks_like_a_code_is_still_a_witness(others, value):
    rng = np.random.default_rng(0)
    x = np.dstack([others * rng.random((120, 20)), rng.normal(size=(120, 20))])
    labels = np.arange(120) % 2
    x[labels == 1, 0, 0] = value
    with warnings.catch_warnings(action="ignore"):  # of the far values
        assert MILR().fit(list(x[:60]), labels[:60]).score(list(x[60:]), labels[60:]) > 0.95
