import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax

import milgpu
from milgpu.learners import MILR, Calibrated
from tests.helpers import DEEP, arrays, make, planted, with_target

DATA, NEW = planted(), planted(10, seed=1)


def fitted(name, data=DATA, **settings):
    return make(name, epochs=2, **settings).fit(data.bags, data.labels)


def by_bag(values):
    return np.split(values, NEW.bags.starts[1:])


@pytest.mark.parametrize("name", DEEP)
def test_an_instances_is_the_encoders_output_and_a_bags_its_own_alone(name):
    model = fitted(name)
    weight, bias = (
        next(own for key, own in model.weights_.items() if key.endswith(f"0.{end}")) for end in ("weight", "bias")
    )
    expected = np.maximum(model.scaler_(NEW.bags).x.numpy() @ weight.T + bias, 0)
    with torch.inference_mode():
        np.testing.assert_allclose(model.embed_instances(NEW.bags), expected, atol=1e-12)
        whole = model.embed(NEW.bags)
    np.testing.assert_allclose([model.embed([bag[::-1]])[0] for bag in arrays(NEW)], whole, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("ABMIL", {}), ("CLAM", {}), ("TransMIL", {}), ("SILNet", {}), ("Net", {"aggregator": "mean"})],
)
def test_the_head_of_a_bags_embedding_is_its_score(name, settings):
    model = fitted(name, **settings)
    head = "scorer.1" if "Net" in name else "head"
    scores = model.embed(NEW.bags) @ model.weights_[f"{head}.weight"][0] + model.weights_[f"{head}.bias"]
    np.testing.assert_allclose(scores, model.decision_function(NEW.bags), atol=1e-9)


def test_the_other_poolings_are_their_formulas():
    net, conjunctive = fitted("Net"), fitted("Conjunctive")
    pairs = zip(by_bag(net.instance_scores(NEW.bags)), by_bag(net.embed_instances(NEW.bags)), strict=True)
    np.testing.assert_allclose(net.embed(NEW.bags), [softmax(s) @ h for s, h in pairs], atol=1e-9)
    weighted = conjunctive.attention(NEW.bags)[:, None] * conjunctive.embed_instances(NEW.bags)
    np.testing.assert_allclose(conjunctive.embed(NEW.bags), [own.mean(0) for own in by_bag(weighted)], atol=1e-9)


def test_branches_members_and_covariates_stand_side_by_side():
    classes = with_target("classes")
    for name in ("DSMIL", "Net"):
        assert fitted(name, classes).embed(NEW.bags).shape == (10, 3 * 16)
    two = fitted("ABMIL", members=2).embed(NEW.bags)
    assert two.shape == (10, 32)
    np.testing.assert_allclose(two[:, :16], fitted("ABMIL").embed(NEW.bags), atol=1e-6)
    bags = DATA.bags.with_covariates(np.arange(30.0))
    last = make("ABMIL", epochs=1).fit(bags, DATA.labels).embed(bags)[:, 16]
    assert np.corrcoef(last, np.arange(30))[0, 1] == pytest.approx(1)


def test_a_device_gives_the_cpus(accelerator):
    for name in ("Net", "DSMIL"):
        model = fitted(name, device="cpu")
        expected = model.embed(NEW.bags)
        np.testing.assert_allclose(model.set_params(device=accelerator).embed(NEW.bags), expected, atol=1e-8)


def test_a_wrapper_has_them_if_its_learner_has():
    model = Calibrated(make("ABMIL", epochs=2), cv=2).fit(DATA.bags, DATA.labels)
    np.testing.assert_array_equal(model.embed(NEW.bags), model.estimator_.embed(NEW.bags))
    assert not hasattr(Calibrated(MILR()), "embed")
    assert not hasattr(milgpu.learners.MIEnsemble(make("ABMIL")), "embed")


def test_the_commands_write_them(command):
    pd.DataFrame(DATA.bags.x.numpy(), columns=list("pqr")).assign(
        bag=DATA.bags.index, label=DATA.labels.repeat(DATA.bags.sizes)
    ).to_csv("bags.csv", index=False)
    words = ["dataset=file", "dataset.path=bags.csv", "embeddings=true"]
    run = command("train", "learner=abmil", "learner.epochs=1", "cv.folds=2", *words)
    scored = command("predict", "model=run/model.safetensors", *words, folder="scored")
    model = milgpu.load(run / "model.safetensors")
    for folder in (run, scored):
        with np.load(folder / "embeddings.npz") as arrays_of:
            np.testing.assert_allclose(arrays_of["bags"], model.embed(DATA.bags), atol=1e-5)
            assert arrays_of["instances"].shape == (arrays_of["sizes"].sum(), 128)
            assert arrays_of["ids"].tolist() == list(map(str, range(30)))
    with pytest.raises(SystemExit, match="embeddings=true needs one model of a deep learner"):
        command("train", "learner=milr", *words)
