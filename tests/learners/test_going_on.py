"""`init_from` and `freeze`."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone

import milgpu
from milgpu import BagSearchCV, InputError
from milgpu.learners import ABMIL, CLAM, MILR, Net
from milgpu.learners.deep.going_on import Pretrained
from milgpu.runtime.errors import DataWarning
from milgpu.storage.fingerprint import fingerprint
from tests.helpers import DEEP, LEARNERS, make, planted, with_target

OLD = planted(30, seed=1)
NEW = planted(16, seed=2, shift=2.0)
STILL = {"lr": 1e-12, "epochs": 1, "precision": "float64", "threshold": None}  # so that a model stays as it starts


def fitted(name="ABMIL", **parameters):
    return make(name, epochs=3, **parameters).fit(OLD.bags, OLD.labels)


def assert_same_scores(found, expected, bags=NEW.bags):
    np.testing.assert_allclose(found.instance_scores(bags), expected.instance_scores(bags), atol=1e-8)


@pytest.mark.parametrize("name", DEEP)
def test_a_network_starts_as_its_source_with_its_widths_and_its_scaling(name, tmp_path):
    source = fitted(name)
    milgpu.save(source, tmp_path / "source")
    for given in (source, tmp_path / "source", str(tmp_path / "source")):
        model = clone(LEARNERS[name](init_from=given, **STILL)).fit(NEW.bags, NEW.labels)
        milgpu.save(model, tmp_path / "model")
        assert_same_scores(model, source)
    (tmp_path / "source").unlink()
    assert_same_scores(milgpu.load(tmp_path / "model"), source)


def test_the_source_is_left_as_it_is_by_cuts_searches_and_folds():
    source = fitted(threshold="auto")
    before = source.get_params(), source.instance_scores(NEW.bags)
    search = BagSearchCV(ABMIL(init_from=source, epochs=1), [{"lr": 1e-9}, {"lr": 2e-9}], cv=2)
    assert milgpu.cross_validate(search, NEW, 2).metrics["bag_auc"] > 0.8
    np.testing.assert_equal((source.get_params(), source.instance_scores(NEW.bags)), before)


def test_a_model_goes_on_from_itself_and_from_a_search():
    model = fitted(members=2)
    expected = model.instance_scores(NEW.bags)
    model.set_params(init_from=model, **STILL).fit(NEW.bags, NEW.labels)
    np.testing.assert_allclose(model.instance_scores(NEW.bags), expected, atol=1e-8)
    search = BagSearchCV(make("ABMIL"), [{"lr": 0.01}], cv=2).fit(OLD.bags, OLD.labels)
    assert_same_scores(ABMIL(init_from=search, **STILL).fit(NEW.bags, NEW.labels), search)


@pytest.mark.parametrize("name", DEEP)
@pytest.mark.parametrize("target", ["two others", "classes", "regression", "survival"])
def test_for_another_question_only_the_outputs_are_new(name, target):
    source = fitted(name)
    data = (
        with_target(target, 18)
        if target != "two others"
        else milgpu.Dataset(NEW.bags, np.array(["no", "yes"])[NEW.labels])
    )
    model = LEARNERS[name](init_from=source, **STILL).fit(data.bags, data.labels)
    np.testing.assert_allclose(model.embed_instances(NEW.bags), source.embed_instances(NEW.bags), atol=1e-8)
    old = source.weights_
    new = [
        key
        for key, own in model.weights_.items()
        if own.shape != np.shape(old.get(key)) or not np.allclose(own, old[key])
    ]
    assert new
    assert all(np.abs(model.weights_[key]).max() < 1e-9 for key in new if key.endswith("weight"))
    assert {key.rpartition(".")[0] for key in new} <= {"head", "scorer.1", "critic", "clusters", ""}


@pytest.mark.parametrize(("first", "second"), [("ABMIL", Net), ("Net", CLAM)])
def test_another_network_takes_the_encoder(first, second):
    source = fitted(first)
    model = second(init_from=source, **STILL).fit(NEW.bags, NEW.labels)
    np.testing.assert_allclose(model.embed_instances(NEW.bags), source.embed_instances(NEW.bags), atol=1e-8)


@pytest.mark.parametrize(
    ("name", "freeze", "frozen"),
    [
        ("ABMIL", True, ("encoder.",)),
        ("ABMIL", ["encoder.0", "attention"], ("encoder.0.", "attention.")),
        ("Net", "encoder", ("scorer.0.",)),
        ("Net", "head.bias", ("scorer.1.bias",)),
    ],
)
def test_what_is_frozen_stays_and_the_rest_learns(name, freeze, frozen):
    source = fitted(name, hidden=(8, 6))
    model = make(name, hidden=(8, 6), init_from=source, freeze=freeze, weight_decay=0.1).fit(NEW.bags, NEW.labels)
    for key, weights in model.weights_.items():
        assert np.array_equal(weights, source.weights_[key]) == key.startswith(frozen), key


def test_a_frozen_encoder_of_ones_own_keeps_its_running_statistics():
    encoder = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).double()
    model = fitted(encoder=encoder, freeze=True)
    for key, values in encoder.state_dict().items():
        np.testing.assert_array_equal(model.weights_[f"encoder.{key}"], values)


def test_columns_are_matched_by_name_and_gaps_are_filled():
    def frames(data, columns):
        return [pd.DataFrame(x.numpy(), columns=list("abc"))[list(columns)] for x in data.bags]

    source = make("ABMIL").fit(frames(OLD, "abc"), OLD.labels)
    table = pd.concat(frames(NEW, "cab"), ignore_index=True).assign(
        bag=NEW.bags.index, label=NEW.labels[NEW.bags.index]
    )
    table.loc[3, "a"] = np.nan
    data = milgpu.read(table, impute="median", dtype="float64")
    assert_same_scores(ABMIL(init_from=source, **STILL).fit(data.bags, data.labels), source, frames(NEW, "bca"))


def test_bags_that_the_source_has_seen_are_not_held_out():
    learner = ABMIL(init_from=fitted(), **STILL)
    among_candidates = BagSearchCV(ABMIL(**STILL), [{}, {"init_from": Pretrained(fitted())}], cv=2)
    with pytest.raises(InputError, match="init_from was trained on 30"):
        among_candidates.fit(OLD.bags, OLD.labels)
    for own in (learner, BagSearchCV(learner, [{}], cv=2), among_candidates, milgpu.learners.Auto(portfolio=[learner])):
        with pytest.raises(InputError, match="init_from was trained on 30 of the bags that would be held out"):
            milgpu.cross_validate(own, OLD, 2)
    assert milgpu.cross_validate(learner, OLD, 2, allow_overlap=True).metrics["bag_auc"] > 0.8
    with pytest.warns(DataWarning, match="has seen 30 of these 30"):
        milgpu.evaluate(learner.fit(NEW.bags, NEW.labels), OLD)


def test_checkpoints_go_by_the_sources_weights(tmp_path):
    names = []
    for seed in (0, 0, 1):
        source = fitted(random_state=seed)
        milgpu.save(source, tmp_path / "source")
        names += [fingerprint(ABMIL(init_from=given)) for given in (source, tmp_path / "source")]
    assert len(set(names[:4])) == len(set(names[4:])) == 1 != len(set(names))


def test_a_mistake_is_named(tmp_path):
    source = fitted()
    wider = planted(16, features=4)
    for learner, data, message in [
        (ABMIL(init_from=ABMIL()), NEW, "must be fitted"),
        (ABMIL(init_from=MILR().fit(OLD.bags, OLD.labels)), NEW, "it is a MILR"),
        (ABMIL(init_from=tmp_path / "absent"), NEW, "init_from: .*absent"),
        (ABMIL(init_from=torch.nn.Linear(3, 3)), NEW, "init_from must be"),
        (ABMIL(init_from=source), wider, "4 features, but the model has 3"),
        (ABMIL(init_from=source, hidden=(5,)), NEW, r"is of shape \(.*16.*\) there"),
        (ABMIL(init_from=source, freeze="enc"), NEW, "no weights under 'enc'; it has 'encoder.0'"),
        (ABMIL(init_from=source, freeze=["encoder", "attention", "head"]), NEW, "nothing to learn"),
    ]:
        with pytest.raises(InputError, match=message):
            learner.fit(data.bags, data.labels)
    with pytest.raises(InputError, match="both have covariates"):
        ABMIL(init_from=source).fit(NEW.bags.with_covariates(np.arange(16.0)), NEW.labels)
