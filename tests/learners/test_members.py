import json
import re

import numpy as np
import pytest
import safetensors
from scipy.special import logit, softmax

import milgpu
from milgpu import InputError
from milgpu.runtime.randomness import seed_of
from tests.fixtures.add import FIXTURES
from tests.helpers import DEEP, make, planted

DATA = planted()


def fitted(name, labels=DATA.labels, **parameters):
    return make(name, **{"epochs": 2, "dropout": 0.2} | parameters).fit(DATA.bags, labels)


def members_alone(name, labels=DATA.labels, **parameters):
    return [fitted(name, labels, random_state=seed, **parameters) for seed in (7, seed_of(7, 1), seed_of(7, 2))]


@pytest.mark.parametrize("name", DEEP)
def test_the_scores_are_the_mean_of_separate_fits_and_come_back_from_one_file(name, tmp_path):
    milgpu.save(fitted(name, members=3, random_state=7), tmp_path / "model")
    alone = [model.all_scores(DATA.bags) for model in members_alone(name)]
    found = milgpu.load(tmp_path / "model").all_scores(DATA.bags)
    assert found.keys() == alone[0].keys()
    for level, scores in found.items():
        np.testing.assert_allclose(scores, np.mean([own[level] for own in alone], 0), atol=1e-9)
    assert np.abs(alone[0]["bag"] - alone[1]["bag"]).max() > 1e-3


def test_with_three_classes_the_logits_are_averaged():
    labels = np.arange(30) % 3
    log_p = np.mean([np.log(model.predict_proba(DATA.bags)) for model in members_alone("ABMIL", labels)], 0)
    found = fitted("ABMIL", labels, members=3, random_state=7).decision_function(DATA.bags)
    np.testing.assert_allclose(found, logit(softmax(log_p, 1)), atol=1e-9)


def test_each_member_stops_by_itself():
    noise = np.random.default_rng(0).permutation(DATA.labels)
    model = fitted("Net", noise, members=3, random_state=7, epochs=30, patience=2)
    alone = members_alone("Net", noise, epochs=30, patience=2)
    assert len({len(own.history_) for own in alone}) > 1
    assert model.best_epoch_.tolist() == [own.best_epoch_ for own in alone]
    for history, own in zip(model.history_, alone, strict=True):
        np.testing.assert_allclose(history[: len(own.history_)], own.history_, atol=1e-9)
        assert np.isnan(history[len(own.history_) :]).all()


def test_the_file_of_one_member_has_its_network_as_the_first_release_wrote_it(tmp_path):
    def layout(path):
        with safetensors.safe_open(path, "np") as file:
            header = json.loads(file.metadata()["milgpu"])
            network = sorted(filter(re.compile(r"model\.(weights|history)_").match, file.keys()))
            shapes = {name: file.get_tensor(name).shape for name in network}
            return header["state"].keys() - {"training_bags_", "curves_"}, shapes

    old = FIXTURES / "v1/ABMIL.safetensors"
    data = milgpu.read(FIXTURES / "v1/bags.csv", label="effect", positive="binds", impute="median")
    milgpu.save(milgpu.load(old).fit(data.bags, data.labels), tmp_path / "new")
    assert layout(tmp_path / "new") == layout(old)
    assert milgpu.load(FIXTURES / "learners/ABMIL.safetensors").members == 3


@pytest.mark.parametrize("members", [0, 1.5, None])
def test_a_wrong_number_is_refused(members):
    with pytest.raises(InputError, match="members must be"):
        fitted("Net", members=members)
