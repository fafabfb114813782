"""The arguments of an aggregator, a scorer or an encoder, as parameters of their learner."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.model_selection import GridSearchCV

import milgpu
from milgpu import BagSearchCV, InputError, nn
from milgpu.core.segments import bag_max, bag_mean
from milgpu.core.spaces import random_candidates
from milgpu.learners import ABMIL, Thresholded
from tests.helpers import make, planted

DATA = planted()


class Blend(nn.Aggregator):
    def __init__(self, share=0.5):
        super().__init__()
        self.share = torch.nn.Parameter(torch.tensor(share))

    def aggregate(self, s, bags):
        return self.share * bag_max(s, bags) + (1 - self.share) * bag_mean(s, bags)


def scorer(features, outputs, width=2):
    return nn.MLPScorer(features, (width,), outputs)


def scores(learner):
    return learner.set_params(epochs=2).fit(DATA.bags, DATA.labels).decision_function(DATA.bags)


@pytest.mark.parametrize(
    ("given", "change", "same_as"),
    [
        ({}, {"aggregator__r": 5.0}, {"aggregator": nn.LogSumExpAggregator(5.0)}),
        ({}, {"aggregator__k": 1, "aggregator": "topk"}, {"aggregator": nn.TopKAggregator(1)}),
        (
            {"aggregator": nn.SoftmaxAggregator(2.0)},
            {"aggregator__probabilities": True},
            {"aggregator": nn.SoftmaxAggregator(2.0, True)},
        ),
        ({"aggregator": Blend()}, {"aggregator__share": 0.9}, {"aggregator": Blend(0.9)}),
        ({}, {"scorer__hidden": (4,)}, {"hidden": (4,)}),
        ({"scorer": scorer}, {"scorer__width": 5}, {"scorer": lambda *shape: scorer(*shape, 5)}),
    ],
)
def test_a_parts_argument_gives_the_model_of_that_part(given, change, same_as):
    learner = make("Net", **given)
    before = scores(learner)
    np.testing.assert_array_equal(scores(learner.with_params(change)), scores(make("Net", **same_as)))
    assert np.abs(scores(learner.with_params(change)) - before).max() > 1e-4
    np.testing.assert_array_equal(scores(learner), before)


def test_a_module_is_built_again_and_keeps_its_weights_if_they_fit():
    own, state = nn.MLPScorer(3, (8,)), torch.get_rng_state()
    learner = make("Net", scorer=own)
    wider, again = (learner.with_params({"scorer__hidden": (4, 2)}).scorer for _ in range(2))
    assert wider.head.weight.shape == (1, 2)
    torch.testing.assert_close(wider.state_dict(), again.state_dict())
    dropping = learner.with_params({"scorer__dropout": 0.4}).scorer
    assert (dropping.encoder[2].p, own.encoder[2].p) == (0.4, 0.0)
    torch.testing.assert_close(dropping.state_dict(), own.state_dict())
    assert torch.equal(state, torch.get_rng_state())


def test_searches_take_a_parts_argument_and_the_winner_is_saved(tmp_path):
    values = [0.01, 20.0]
    learner = make("Net", scale=None)
    splits = [(np.arange(20), np.arange(20, 30))]
    ours = BagSearchCV(Thresholded(learner, cv=2), [{"estimator__aggregator__r": r} for r in values], splits)
    theirs = GridSearchCV(learner, {"aggregator__r": values}, cv=splits, scoring="roc_auc").fit(DATA.bags, DATA.labels)
    milgpu.save(ours.fit(DATA.bags, DATA.labels), tmp_path / "model")
    np.testing.assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])
    assert milgpu.load(tmp_path / "model").estimator_.aggregator.r == theirs.best_params_["aggregator__r"]


def test_a_parts_argument_on_the_command_line(command):
    space = ("+learner.space.aggregator__r=[7.0]", "learner.space.lr=null", "learner.space.weight_decay=null")
    small = ("learner.epochs=1", "learner.hidden=[4]", "cv.folds=2", "search.folds=2")
    run = command("train", "learner=net", "search=grid", *space, *small)
    assert milgpu.load(run / "model.safetensors").aggregator.r == 7.0


def test_modules_that_print_alike_are_different_candidates():
    space = {"aggregator": [nn.LogSumExpAggregator(1.0), nn.LogSumExpAggregator(5.0)]}
    assert sorted(candidate["aggregator"].r for candidate in random_candidates(space, 20)) == [1.0, 5.0]


@pytest.mark.parametrize(
    ("given", "change", "message"),
    [
        ({}, {"aggregator__k": 2}, "the aggregator does not take 'k'; it takes 'r'"),
        ({}, {"aggregator__r": -1.0}, "r must be positive"),
        ({}, {"aggregator__r": "a"}, "the aggregator cannot be built with"),
        ({"aggregator": "max"}, {"aggregator__r": 2.0}, "it takes nothing"),
        ({"aggregator": "min"}, {"aggregator__r": 2.0}, "aggregator must be"),
        ({"scorer": "linear"}, {"scorer__hidden": (2,)}, "scorer='linear' has no parameters"),
        ({"scorer": scorer}, {"scorer__depth": 2}, "the scorer does not take 'depth'"),
        ({"scorer": torch.nn.Sequential(torch.nn.Linear(3, 1))}, {"scorer__width": 2}, "cannot be built again"),
        ({}, {"pooling__r": 2}, "Net does not take 'pooling__r'"),
    ],
)
def test_a_wrong_argument_is_one_line(given, change, message):
    with pytest.raises(InputError, match=message):
        BagSearchCV(make("Net", **given), [change], 2).fit(DATA.bags, DATA.labels)


def test_the_network_is_built_once_for_many_predictions(monkeypatch):
    model, built, build = make("ABMIL").fit(DATA.bags, DATA.labels), [], ABMIL._build
    size = len(pickle.dumps(model))
    monkeypatch.setattr(ABMIL, "_build", lambda self, outputs: built.append(outputs) or build(self, outputs))
    first = model.decision_function(DATA.bags)
    model.attention(DATA.bags)
    model.predict_proba(DATA.bags)
    assert (len(built), len(pickle.dumps(model))) == (1, size)
    with torch.no_grad():
        model.network().head.bias += 5  # a copy
    np.testing.assert_array_equal(model.decision_function(DATA.bags), first)
    model.weights_["head.bias"] = model.weights_["head.bias"] + 1
    np.testing.assert_allclose(model.decision_function(DATA.bags), first + 1)
    model.weights_["head.bias"] -= 3
    np.testing.assert_allclose(model.decision_function(DATA.bags), first - 2)
    refitted, fresh = (learner.fit(DATA.bags, 1 - DATA.labels) for learner in (model, make("ABMIL")))
    np.testing.assert_array_equal(refitted.decision_function(DATA.bags), fresh.decision_function(DATA.bags))


def test_an_edit_to_a_part_reaches_the_next_prediction():
    model = make("Net", aggregator=nn.LogSumExpAggregator()).fit(DATA.bags, DATA.labels)
    best = np.maximum.reduceat(model.instance_scores(DATA.bags), DATA.bags.starts)
    model.aggregator.r = 1e6
    np.testing.assert_allclose(model.decision_function(DATA.bags), best, atol=1e-5)


def leaky(features, slope=0.01):
    return torch.nn.Sequential(torch.nn.Linear(features, 4), torch.nn.LeakyReLU(slope))


@pytest.mark.parametrize(
    ("part", "given", "change"), [("encoder", leaky, {"slope": 0.9}), ("aggregator", nn.TopKAggregator, {"k": 1})]
)
def test_a_searched_argument_of_a_users_part_comes_back_from_a_file(part, given, change, tmp_path):
    if part == "aggregator":
        given = type("Own", (given,), {})()
    candidate = {f"{part}__{name}": value for name, value in change.items()}
    search = BagSearchCV(make("Net", **{part: given}), [candidate], 2).fit(DATA.bags, DATA.labels)
    milgpu.save(search, tmp_path / "model")
    loaded = milgpu.load(tmp_path / "model", **{part: given})
    np.testing.assert_array_equal(loaded.decision_function(DATA.bags), search.decision_function(DATA.bags))
