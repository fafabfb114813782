import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import StratifiedKFold

import milgpu
from milgpu.core.targets import Binary, Regression
from milgpu.core.targets.survival import survival_labels
from milgpu.learners import MILR, SIL, Auto, BoostedTrees, SimpleMI, SummaryForest, SummarySVM, Thresholded
from milgpu.learners.meta import auto, portfolio
from milgpu.learners.meta.auto import stacking_weights
from milgpu.runtime.errors import InputError
from milgpu.solvers import boosting
from tests.helpers import needles, planted

DATA = planted(60, shift=2.0)
NEW = planted(300, seed=1, shift=2.0)
BINARY = Binary(np.arange(2))


def cheap():
    return {"line": MILR(), "summaries": SummarySVM()}


def fitted(data=DATA, **settings):
    return Auto(**{"portfolio": cheap()} | settings).fit(data.bags, data.labels)


class Noise(MILR):
    """Its scores say nothing of the labels."""

    def fit(self, bags, y):
        return super().fit(bags, np.random.default_rng(len(y)).permutation(y))

    def decision_function(self, bags):
        return np.sin(1e4 * super().decision_function(bags))


class Broken(MILR):
    def fit(self, bags, y):
        raise RuntimeError("no\nluck")


def test_the_weights_are_a_generic_solvers():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=50)
    scores = np.array([0.8, 0.5, -0.5, 0.1])[:, None] * signal + rng.normal(size=(4, 50))
    counts = rng.uniform(0.5, 2, 50)
    theirs = minimize(lambda w: counts @ (w @ scores - signal) ** 2 + 7 * w @ w, np.ones(4), bounds=[(0, None)] * 4).x
    np.testing.assert_allclose(stacking_weights(scores, signal, counts, 7.0), theirs / theirs.sum(), atol=1e-4)


def test_a_member_at_chance_has_little_say():
    model = fitted(planted(200, shift=2.0), portfolio=cheap() | {"noise": Noise()})
    assert model.leaderboard_[-1]["member"] == "noise"
    assert model.leaderboard_[-1]["weight"] < 0.1
    assert sum(row["weight"] for row in model.leaderboard_) == pytest.approx(1)


def test_a_member_that_fails_is_reported_and_left_out():
    with pytest.warns(UserWarning, match="Auto leaves out broken, which failed with RuntimeError: no luck"):
        model = fitted(portfolio={"broken": Broken()} | cheap())
    assert model.leaderboard_[-1]["error"] == "RuntimeError: no luck"
    np.testing.assert_array_equal(model.decision_function(NEW.bags), fitted().decision_function(NEW.bags))
    with pytest.raises(RuntimeError, match="luck"):
        fitted(portfolio=[Broken()])


def test_a_seed_repeats():
    scores = [fitted(portfolio=None, effort="quick", random_state=seed).instance_scores(NEW.bags) for seed in (3, 3, 4)]
    np.testing.assert_array_equal(scores[0], scores[1])
    assert not np.allclose(scores[0], scores[2])


def test_all_members_share_inner_folds_of_whole_groups(monkeypatch):
    seen = []
    fit_jobs = auto.fit_jobs
    monkeypatch.setattr(auto, "fit_jobs", lambda bags, jobs: seen.append(jobs) or fit_jobs(bags, jobs))
    groups = np.arange(60) // 4
    Auto(portfolio=cheap()).fit(DATA.bags, DATA.labels, groups=groups)
    first, second = ([job.train.tolist() for job in jobs] for jobs in seen)
    assert first == second
    assert len(first) == 6
    for train in first:
        assert set(np.bincount(groups[train])) <= {0, 4}


def test_twins_in_one_group_do_not_make_it_sure():
    """Each bag has a near twin, and a random label. Folds that part twins would let the forest recall them."""
    twins = np.arange(60).repeat(2)
    model = Auto(portfolio=[SummaryForest(trees=30)], threshold=None)
    spreads = []
    for rng in map(np.random.default_rng, range(5)):
        labels = rng.permutation(DATA.labels)[twins]
        bags = [bag.numpy() + 1e-6 * rng.normal(size=bag.shape) for bag in DATA.bags[twins]]
        fitted = (model.fit(bags, labels, groups=own) for own in (None, twins))
        spreads.append([np.ptp(own.predict_proba(NEW.bags)[:, 1]) for own in fitted])
    sure, modest = np.mean(spreads, 0)
    assert modest < 0.5 < sure


@pytest.mark.parametrize("seed", range(3))
def test_rare_positives_with_weak_evidence_are_still_predicted(seed):
    def rare(seed):
        data = planted(800, seed=seed, shift=1.2)
        return data[np.flatnonzero((data.labels == 0) | (np.arange(800) < 42))]

    new = rare(seed + 10)
    predicted = fitted(rare(seed)).predict(new.bags)
    assert 0.01 < predicted.mean() < 0.1


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_third_class_with_weak_evidence_is_still_predicted(seed):
    def drawn(count):
        labels = rng.choice(3, count, p=[0.47, 0.47, 0.06])
        return list(rng.normal(size=(count, 2, 3)) + 0.4 * np.eye(3)[labels, None]), labels

    rng = np.random.default_rng(seed)
    model = Auto(portfolio=[MILR(link="mean")]).fit(*drawn(400))
    bags, labels = drawn(4000)
    assert (model.predict_proba(bags).argmax(1) == 2).mean() < 0.01
    is_predicted = model.predict(bags) == 2
    assert 0.01 < is_predicted.mean() < 0.08
    assert (labels[is_predicted] == 2).mean() > 1.5 * (labels == 2).mean()
    assert model.predict_proba(bags)[:, 2].mean() == pytest.approx(0.06, abs=0.03)


def test_a_class_without_weight_is_named():
    with pytest.raises(InputError, match="class '1' have the weight 0"):
        Auto(portfolio=cheap()).fit(DATA.bags, DATA.labels, sample_weight=1 - DATA.labels)


def test_shuffled_labels_give_chance_and_the_base_rate():
    labels = np.random.default_rng(0).permutation(NEW.labels)
    metrics = milgpu.cross_validate(Auto(portfolio=cheap()), milgpu.Dataset(NEW.bags, labels), 3).metrics
    assert metrics["bag_auc_mean"] == pytest.approx(0.5, abs=0.1)
    assert metrics["bag_log_loss"] == pytest.approx(np.log(2), abs=0.03)


def test_its_probabilities_beat_those_of_an_overconfident_member():
    train = planted(40, features=40, shift=2.0)
    new = planted(300, features=40, seed=1, shift=2.0)
    alone = MILR(100.0).fit(train.bags, train.labels)
    model = fitted(train, portfolio=[MILR(100.0)])
    assert (
        log_loss(new.labels, model.predict_proba(new.bags)) < 0.75 < log_loss(new.labels, alone.predict_proba(new.bags))
    )


def test_a_threshold_around_it_keeps_its_probabilities():
    model = Thresholded(Auto(portfolio=cheap()), cv=2).fit(DATA.bags, DATA.labels)
    probabilities = milgpu.evaluate(model, NEW).to_frame()["probability"]
    np.testing.assert_allclose(probabilities, fitted().predict_proba(NEW.bags)[:, 1], atol=1e-9)


def test_for_instances_a_bag_scores_as_its_best_and_no_instance_label_is_used():
    data = needles(60, 30, size=8)
    model = Auto("instances", "quick", threshold=None).fit(data.bags, data.labels)
    new = needles(40, 20, size=8, seed=1)
    scores = model.instance_scores(new.bags)
    assert roc_auc_score(new.instance_labels, scores) > 0.99
    np.testing.assert_array_equal(model.decision_function(new.bags), scores.reshape(40, 8).max(1))


def chosen(bags, target=BINARY, effort="normal"):
    return {name: own.learner for name, own in portfolio.choose_portfolio(bags, target, "bags", effort).items()}


def test_more_effort_keeps_the_members_of_less():
    quick, normal, thorough = (set(chosen(DATA.bags, effort=effort)) for effort in portfolio.EFFORTS)
    assert quick < normal < thorough


def of_shape(n_bags, size, width):
    """Bags whose features take no memory."""
    x = torch.zeros(1, 1).expand(n_bags * size, width)
    return milgpu.Bags(torch.zeros(n_bags * size, 1), np.full(n_bags, size)).with_features(x)


def test_the_costly_members_drop_out_as_the_data_grow_and_slides_get_networks():
    small, medium, large, huge = (set(chosen(of_shape(n_bags, 10, 5))) for n_bags in (100, 700, 3000, 10**5))
    assert small > medium > {"mi_graph", "mind"}
    assert "mi_smo C=10.0 landmarks=300" in large
    assert not {"mi_graph", "mind", "mi_svm_bag"} & large
    assert huge == {"boosted_trees", "summary_forest", "milr"} == set(chosen(of_shape(10**5, 10, 100)))
    assert list(chosen(of_shape(100, 1000, 1024))) == ["abmil", "net aggregator=max"]


@pytest.mark.parametrize("goal", ["bags", "instances"])
def test_it_follows_a_clear_winner(goal):
    data = needles(300, 150, 30)
    members = {"line": MILR(), "mean": SimpleMI(), "again": SimpleMI(scale="minmax")}
    best, *others = fitted(data, portfolio=members, goal=goal).leaderboard_
    assert min(row["value"] for row in others) > 0.6
    assert (best["member"], best["weight"]) == ("line", 1)


def test_on_times_without_noise_it_is_as_good_as_a_line():
    x = np.random.default_rng(0).normal(size=(260, 3, 4))
    y = survival_labels(np.ones(260, bool), np.exp(-x[..., 0].mean(1)))
    line, automatic = (
        learner.fit(list(x[:160]), y[:160]).score(list(x[160:]), y[160:])
        for learner in (MILR(0.01, link="mean", target="survival"), Auto(effort="quick", target="survival"))
    )
    assert automatic > line - 0.01


def test_boosted_trees_are_fitted_once_on_its_folds(monkeypatch):
    held_out = []
    boost = boosting.boost
    monkeypatch.setattr(boosting, "boost", lambda own, *rest: held_out.extend(own) or boost(own, *rest))
    splits = list(StratifiedKFold(3).split(DATA.labels, DATA.labels))
    fitted(portfolio=[BoostedTrees()], cv=splits)
    assert [sequence.held_out.tolist() for sequence in held_out] == [test.tolist() for _, test in splits]
    overlapping = [(np.arange(40), np.arange(40, 60)), (np.arange(30), np.arange(30, 60))]
    assert fitted(portfolio=[BoostedTrees()], cv=overlapping).score(NEW.bags, NEW.labels) > 0.7


def test_slides_are_never_loaded_whole(monkeypatch, tmp_path):
    for index, bag in enumerate(DATA.bags[:16]):
        np.save(tmp_path / f"{index:02}.npy", bag.numpy())
    bags = milgpu.read(tmp_path, cache_mb=0).bags
    monkeypatch.setattr(portfolio, "MOST_VALUES", 100)
    monkeypatch.setattr(portfolio, "FOR_STREAMS", [portfolio.Entry(portfolio.ABMIL, "quick", {"epochs": 1})])
    model = Auto(effort="quick").fit(bags, DATA.labels[:16])
    assert list(model.members_) == ["abmil epochs=1"]
    assert model.predict_proba(bags).shape == (16, 2)


def test_every_member_takes_the_target():
    target = Regression.from_labels(np.arange(60.0))
    assert all(member.capabilities.takes(target) for member in chosen(DATA.bags, target).values())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"goal": "bag"}, "goal must be"),
        ({"effort": 3}, "effort must be"),
        ({"portfolio": [SIL]}, "list of learners"),
        ({"portfolio": [MILR(positive=0)]}, "give that to Auto"),
    ],
)
def test_wrong_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        fitted(**settings)


def test_a_class_of_one_bag_is_refused():
    with pytest.raises(InputError, match="two bags of every class"):
        Auto().fit(DATA.bags, np.arange(60) == 0)
