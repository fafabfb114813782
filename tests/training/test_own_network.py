"""A user's network, written with public names alone, and the positions that reach it."""

from typing import ClassVar

import numpy as np
import pytest
import torch

import milgpu
from milgpu import nn
from milgpu.core import uploads
from milgpu.core.segments import bag_max, bag_mean
from milgpu.learners import DeepLearner
from milgpu.training.inference import first_copies
from tests.helpers import make, planted, with_target

SETTINGS = {"hidden": (16,), "lr": 0.02, "dropout": 0.1, "precision": "float64", "threshold": None, "validation": 0}


class MeanMaxNetwork(nn.MILNetwork):
    def __init__(self, encoder, width, outputs):
        super().__init__()
        self.encoder = encoder
        self.head = nn.LinearScorer(2 * width, outputs)

    def explain(self, bags):
        h = self.encoder(bags.x)
        pooled = torch.cat([bag_mean(h, bags), bag_max(h, bags)], 1)
        return nn.Explanation(self.head(pooled), self.head(torch.cat([h, h], 1)))

    @torch.no_grad()
    def shift(self, logits):
        self.head.bias += logits


class MeanMax(DeepLearner):
    def build_network(self, encoder, width, outputs):
        return MeanMaxNetwork(encoder, width, outputs)


@pytest.mark.parametrize("covariates", [False, True])
@pytest.mark.parametrize("target", ["classes", "multilabel", "regression", "survival", "hazards"])
def test_it_learns_every_target_and_scores_an_instance_as_a_bag_of_one(target, covariates, accelerator):
    data = with_target(target.replace("hazards", "survival"), 36)
    bags = data.bags.with_covariates(np.sin(np.arange(36))) if covariates else data.bags
    loss = {"survival_loss": "hazards"} if target == "hazards" else {}
    on_host, model = (
        MeanMax(epochs=4, batch_size=12, device=device, **SETTINGS, **loss).fit(bags, data.labels)
        for device in ("cpu", accelerator)
    )
    assert on_host.history_[-1, 0] < on_host.history_[0, 0]
    scores = on_host.instance_scores(bags)
    np.testing.assert_allclose(scores, on_host.all_scores(bags.singletons())["bag"], atol=1e-9)
    if accelerator.type != "cuda":  # whose dropout draws other numbers
        np.testing.assert_allclose(model.instance_scores(bags), scores, atol=1e-6)


def test_it_learns_from_a_covariate_alone():
    rng = np.random.default_rng(0)
    age = rng.normal(size=80)
    bags = milgpu.Bags(rng.normal(size=(240, 3)), [3] * 80).with_covariates(age)
    model = MeanMax(epochs=5, **SETTINGS).fit(bags[:60], age[:60] > 0)
    assert np.mean(model.predict(bags[60:]) == (age[60:] > 0)) >= 0.9


def test_shift_starts_it_at_the_labels_rates():
    labels = np.stack([np.arange(60) % 2, np.arange(60) < 3], 1)
    data = milgpu.Dataset(planted(60).bags, labels, target="multilabel")
    model = MeanMax(epochs=1, **SETTINGS | {"lr": 1e-9}).fit(data.bags, data.labels)
    np.testing.assert_allclose(model.decision_function(data.bags).mean(0), [0, np.log(3 / 57)], atol=0.8)


@pytest.mark.parametrize("target", ["regression", "survival"])
def test_one_logit_as_a_column_is_refused(target):
    class Column(DeepLearner):
        def build_network(self, encoder, width, outputs):
            network = MeanMaxNetwork(encoder, width, outputs)
            network.head = torch.nn.Linear(2 * width, outputs)
            return network

    data = with_target(target, 36)
    with pytest.raises(milgpu.InputError, match=r"must give logits of shape \(bags,\), not \(\d+, 1\); end it in"):
        Column(**SETTINGS).fit(data.bags, data.labels)


class Checking(MeanMaxNetwork):
    """Its bags' positions are 100 times their first two features."""

    modes: ClassVar = set()

    def explain(self, bags):
        assert bags.coords.device == bags.x.device
        if bags.sizes.max() > 1:  # a fit to slides is checked on their means, as bags of one
            torch.testing.assert_close(bags.coords.cpu().double(), 100 * bags.x[:, :2].cpu(), atol=1e-3, rtol=0)
        self.modes.add("training" if self.training else "evaluation")
        return super().explain(bags)


class Positioned(DeepLearner):
    def build_network(self, encoder, width, outputs):
        return Checking(encoder, width, outputs)


DATA = planted(16)
COORDS = 100 * DATA.bags.x[:, :2].cpu().numpy()


@pytest.fixture(params=["memory", "disk"])
def bags(request, tmp_path):
    if request.param == "memory":
        return DATA.bags
    for number, x in enumerate(DATA.bags):
        np.save(tmp_path / f"{number:02}.npy", x.cpu().numpy())
    return milgpu.read(tmp_path, cache_mb=0).bags


@pytest.mark.parametrize("changes", [{}, {"max_instances": 12}, {"sample": 3}], ids=str)
@pytest.mark.parametrize("megabytes", [None, "0", "64"], ids=["host", "streamed", "resident"])
def test_each_instance_keeps_its_position(megabytes, changes, bags, accelerator, monkeypatch):
    monkeypatch.setenv("MILGPU_MEMORY_MB", megabytes or "64")
    for module in (uploads, milgpu.training.feed):
        monkeypatch.setattr(module, "PIECE_BYTES", 100)
    monkeypatch.setattr(Checking, "modes", set())
    settings = SETTINGS | changes | {"scale": None, "validation": 0.25, "device": accelerator if megabytes else "cpu"}
    data = milgpu.Dataset(bags.with_coords(COORDS), DATA.labels)
    milgpu.cross_validate(Positioned(epochs=1, batch_size=4, **settings), data, 2)
    assert Checking.modes == {"training", "evaluation"}


def test_bags_with_the_same_features_at_other_positions_are_not_copies():
    bags = milgpu.Bags(np.ones((6, 3)), [2, 2, 2]).with_coords([0, 1, 0, 2, 0, 1])
    assert first_copies(bags, np.zeros(3)).tolist() == [0, 1, 0]


@pytest.mark.parametrize("name", ["ABMIL", "TransMIL"], ids=["stack", "eager"])
def test_positions_that_no_network_reads_stay_on_the_host(name, bags, pretend_device, counting):
    def cost(bags):
        with counting() as tally:
            make(name, epochs=1, device=pretend_device, threshold=None).fit(bags, DATA.labels).instance_scores(bags)
        return tally.uploads, tally.waits

    cost(bags)  # slides become resident
    assert cost(bags.with_coords(COORDS)) == cost(bags)
