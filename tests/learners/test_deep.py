import numpy as np
import pytest
import torch
from sklearn import metrics

import milgpu
from milgpu import InputError, nn
from milgpu.core.splits import hold_out
from milgpu.learners import ABMIL, Net, Thresholded
from milgpu.nn.aggregators import AGGREGATORS
from milgpu.training.inference import first_copies
from tests.helpers import DEEP, SMALL, make, planted

DATA, NEW = planted(), planted(40, seed=1)


def three_classes(seed):
    """Each class has a kind of instance of its own, among instances common to all."""
    rng, labels = np.random.default_rng(seed), np.arange(45) % 3
    x = rng.normal(size=(45, 4, 3))
    x[np.arange(45), :2, labels] += 4
    truth = np.where(np.arange(4) < 2, np.array(["c", "a", "b"], object)[labels, None], None)
    return milgpu.Dataset(list(x), np.array(["c", "a", "b"])[labels], instance_labels=truth.ravel())


@pytest.mark.parametrize("name", DEEP)
def test_three_classes(name, tmp_path):
    train, test = three_classes(0), three_classes(1)
    milgpu.save(make(name).fit(train.bags, train.labels), tmp_path / "model")
    model = milgpu.load(tmp_path / "model")
    found, p, predicted = milgpu.evaluate(model, test).metrics, model.predict_proba(test.bags), model.predict(test.bags)
    assert model.classes_.tolist() == ["a", "b", "c"]
    np.testing.assert_allclose(p.sum(1), 1)
    assert found["bag_accuracy"] == np.mean(predicted == test.labels) > 0.85
    assert found["instance_auc"] > 0.95
    assert found["bag_auc"] == pytest.approx(metrics.roc_auc_score(test.labels, p, multi_class="ovr"))
    assert found["bag_f1"] == pytest.approx(metrics.f1_score(test.labels, predicted, average="macro"))
    assert found["bag_balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(test.labels, predicted))


@pytest.mark.parametrize("name", DEEP)
def test_copies_of_a_bag_tie_exactly(name):
    model, arrays = make(name, precision="float32", epochs=1).fit(DATA.bags, DATA.labels), list(NEW.bags)
    bags = milgpu.Bags.from_list(arrays[:3] * 7)
    for level, scores in model.all_scores(bags).items():
        assert (scores.reshape(7, -1) == scores.reshape(7, -1)[0]).all(), level
    assert len(set(model.decision_function(bags))) == 3


def test_near_scores_do_not_make_copies():
    one, other = np.eye(2), np.eye(2)[::-1]
    bags = milgpu.Bags.from_list([one, other, one[:1], other, one])
    assert first_copies(bags, np.array([1, 1, 1, 1 - 1e-7, 1 + 1e-7])).tolist() == [0, 1, 2, 1, 0]


def test_three_classes_in_a_search_and_not_under_a_threshold():
    data = three_classes(0)
    search = milgpu.BagSearchCV(make("ABMIL"), [{"lr": 1e-6}, {"lr": 0.02}], cv=2).fit(data.bags, data.labels)
    assert search.best_params_ == {"lr": 0.02}
    with pytest.raises(InputError, match="3 classes, but a threshold"):
        Thresholded(make("ABMIL")).fit(data.bags, data.labels)


@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_every_aggregator_learns_and_is_saved(aggregator, tmp_path):
    model = make("Net", scorer="linear", lr=0.1, aggregator=AGGREGATORS[aggregator]()).fit(DATA.bags, DATA.labels)
    milgpu.save(model, tmp_path / "model")
    scores = milgpu.load(tmp_path / "model").decision_function(NEW.bags)
    named = make("Net", scorer="linear", lr=0.1, aggregator=aggregator).fit(DATA.bags, DATA.labels)
    np.testing.assert_array_equal(scores, named.decision_function(NEW.bags))
    assert metrics.roc_auc_score(NEW.labels, scores) > 0.9


def test_a_users_module_is_copied_and_its_weights_are_saved(tmp_path):
    def module():
        return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))

    torch.manual_seed(0)
    before = (own := module())[0].weight.clone()
    model = make("Net", scorer=own, epochs=20).fit(DATA.bags, DATA.labels)
    assert torch.equal(own[0].weight, before)
    assert milgpu.evaluate(model, NEW).metrics["instance_auc"] > 0.9
    milgpu.save(model, path := tmp_path / "model")
    with pytest.raises(InputError, match=r"its scorer is a Sequential.*give it again"):
        milgpu.load(path)
    np.testing.assert_array_equal(*(m.instance_scores(NEW.bags) for m in (model, milgpu.load(path, scorer=module()))))
    with pytest.raises(InputError, match="weights do not fit"):
        milgpu.load(path, scorer=torch.nn.Linear(3, 1)).predict(NEW.bags)
    encoded = make("ABMIL", encoder=lambda features: torch.nn.Linear(features, 7)).fit(DATA.bags, DATA.labels)
    assert encoded.weights_["head.weight"].shape == (1, 7)
    for scorer, message in ((torch.nn.Linear(4, 1), "3 features"), (torch.nn.Linear(3, 2), "must give 1 logits")):
        with pytest.raises(InputError, match=message):
            make("Net", scorer=scorer).fit(DATA.bags, DATA.labels)


def test_it_is_a_plain_loop_of_adam_whatever_the_instance_budget():
    settings = {"scale": None, "validation": 0.0, "epochs": 3, "batch_size": 7, "class_weight": {0: 1.0, 1: 3.0}}
    model = make("ABMIL", **settings, max_instances=9, threshold=None).fit(DATA.bags, DATA.labels)
    network, y = model._new_network(0), torch.tensor(DATA.labels).double()
    optimizer = torch.optim.Adam(network.parameters(), SMALL["lr"], weight_decay=1e-4)
    for epoch in range(3):
        for batch in np.split(np.random.default_rng([0, epoch]).permutation(30), [7, 14, 21, 28]):
            optimizer.zero_grad()
            logits, weights = network(DATA.bags[batch]), (1 + 2 * y[batch]) / 2
            torch.nn.functional.binary_cross_entropy_with_logits(logits, y[batch], weights).backward()
            optimizer.step()
    np.testing.assert_allclose(model.decision_function(NEW.bags), network(NEW.bags).detach(), atol=1e-6)


def test_early_stopping_keeps_the_best_epoch():
    noise, aside = np.random.default_rng(0).permutation(DATA.labels), np.arange(30) < 10
    model = make("ABMIL", epochs=200, patience=3, threshold=None).fit(DATA.bags, noise, validation=aside)
    assert len(model.history_) == model.best_epoch_ + 4 < 200
    held_out = metrics.log_loss(noise[aside], model.predict_proba(DATA.bags[aside]))
    assert held_out == pytest.approx(model.history_[:, 1].min())


def test_validation_bags_are_whole_groups_of_every_class():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        groups = rng.integers(25, size=80)
        labels = groups % 3
        aside = hold_out(labels, 0.2, groups, rng)
        assert not set(groups[aside]) & set(groups[~aside])
        assert set(labels[aside]) == set(labels[~aside]) == {0, 1, 2}
        assert 0.2 <= aside.mean() < 0.4
    assert hold_out(np.array([0, 0, 1]), 0.9, None, rng).tolist() in ([True, False, False], [False, True, False])


def test_dropout_is_seeded_and_off_in_prediction_and_the_callers_stream_is_left_alone():
    state = torch.get_rng_state()
    first, again, other = (make("Net", dropout=p).fit(DATA.bags, DATA.labels) for p in (0.5, 0.5, 0.0))
    np.testing.assert_array_equal(first.instance_scores(NEW.bags), again.instance_scores(NEW.bags))
    assert np.abs(first.instance_scores(NEW.bags) - other.instance_scores(NEW.bags)).max() > 0.01
    assert torch.equal(state, torch.get_rng_state())


def test_attention_is_not_evidence():
    model = make("ABMIL", threshold=None).fit(DATA.bags, DATA.labels)
    weights, evidence = model.attention(NEW.bags), model.instance_scores(NEW.bags)
    np.testing.assert_allclose(np.add.reduceat(weights, NEW.bags.starts), 1)
    np.testing.assert_allclose(np.add.reduceat(weights * evidence, NEW.bags.starts), model.decision_function(NEW.bags))


@pytest.mark.parametrize("name", DEEP)
def test_mixed_precision_learns(name):
    extra = {"landmarks": 2} if name == "TransMIL" else {}
    model = make(name, precision="mixed", threshold=None, **extra).fit(DATA.bags, DATA.labels)
    assert milgpu.evaluate(model, NEW).metrics["bag_auc"] > 0.9


def test_compiling_changes_no_score():
    scores = [
        make("ABMIL", compile=backend, epochs=2, threshold=None).fit(DATA.bags, DATA.labels).decision_function(NEW.bags)
        for backend in (False, "eager")
    ]
    np.testing.assert_allclose(*scores, atol=1e-9)


def test_noisy_or_starts_undecided_on_large_bags():
    x = np.random.default_rng(0).normal(size=(8, 5000, 3))
    model = Net(aggregator=nn.NoisyOrAggregator(), hidden=(4,), epochs=1, validation=0).fit(list(x), [0, 1] * 4)
    assert model.history_[0, 0] < 1


def test_divergence_is_an_error():
    with pytest.raises(InputError, match="the loss was nan in epoch"):
        ABMIL(lr=1e30, batch_size=2).fit(DATA.bags, DATA.labels)
