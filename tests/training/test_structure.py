"""Whether a network is stacked follows from its modules, and either way it learns what torch's own layers teach it."""

import numpy as np
import pytest
import torch
from torch.nn import Dropout, Linear, Sequential

from milgpu import nn
from milgpu.learners import ABMIL
from milgpu.learners.base import Job, fit_jobs
from milgpu.training import can_stack
from tests.training.test_stacks import DATA, EVERY, assert_same, in_the_loop, padded, small, stacks  # noqa: F401


class Doubled(Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def changed(change):
    """An encoder of ours, after a user has done something to it."""

    def encoder(features):
        module = nn.MLPEncoder(features, (features, features), 0.3)
        change(module)
        return module

    return encoder


def twice(features):
    layer = Linear(features, features)
    return Sequential(layer, torch.nn.Tanh(), layer)


STACKED = {
    "linear": lambda features: Linear(features, 4),
    "activations": lambda features: Sequential(Linear(features, 4), torch.nn.GELU(), Linear(4, 3), torch.nn.SiLU(True)),
    "ours": changed(lambda module: None),
    "ours after a layer": lambda features: Sequential(Linear(features, 4), nn.MLPEncoder(4, (5, 3), 0.3)),
    "no weights": lambda features: torch.nn.Identity(),
}
NOT_STACKED = {
    "layer norm": lambda features: Sequential(Linear(features, 4), torch.nn.LayerNorm(4)),
    "batch norm": lambda features: Sequential(Linear(features, 4), torch.nn.BatchNorm1d(4, affine=False)),
    "no bias": lambda features: Linear(features, 4, bias=False),
    "subclass": lambda features: Doubled(features, 4),
    "three axes": lambda features: Sequential(torch.nn.Unflatten(1, (-1, 1)), Linear(1, 2), torch.nn.Flatten()),
    "used twice": twice,
    "other dropout": lambda features: Sequential(Linear(features, 4), Dropout(0.3)),
    "two encoders": lambda features: Sequential(nn.MLPEncoder(features, (4,), 0.3), nn.MLPEncoder(4, (4,), 0.3)),
    "two rates": changed(lambda module: setattr(module[5], "p", 0.1)),
    "other activation": changed(lambda module: module.__setitem__(1, torch.nn.Tanh())),
    "other width than it states": changed(lambda module: setattr(module[0], "out_features", 9)),
    "frozen": changed(lambda module: module[0].requires_grad_(False)),
    "tied": changed(lambda module: setattr(module[3], "weight", module[0].weight)),
    "other parameter": changed(lambda module: setattr(module, "gain", torch.nn.Parameter(torch.ones(1)))),
    "parametrized": changed(lambda module: torch.nn.utils.parametrizations.weight_norm(module[0])),
    "own forward": changed(lambda module: setattr(module[1], "forward", torch.tanh)),
    "forward hook": changed(lambda module: module[0].register_forward_hook(lambda _, x, h: 2 * h)),
    "forward pre-hook": changed(lambda module: module.register_forward_pre_hook(lambda _, x: (2 * x[0],))),
    "backward hook": changed(lambda module: module[5].register_full_backward_hook(lambda *_: None)),
    "gradient hook": changed(lambda module: module[0].weight.register_hook(torch.zeros_like)),
}


@pytest.mark.parametrize("form", ["ragged", "padded"])
@pytest.mark.parametrize("name", STACKED)
def test_a_users_encoder_of_plain_layers_is_stacked(name, form, stacks, request):  # noqa: F811
    if form == "padded":
        request.getfixturevalue("padded")
    job = Job(small("ABMIL", encoder=STACKED[name], members=2, validation=0, weight_decay=0.01), EVERY, DATA.labels)
    (fit,) = fit_jobs(DATA.bags, [job])
    assert stacks == [2]
    assert_same(fit.model, in_the_loop(job))


@pytest.mark.parametrize("name", NOT_STACKED)
def test_any_other_is_not(name, stacks):  # noqa: F811
    small("ABMIL", encoder=NOT_STACKED[name], epochs=1, validation=0).fit(DATA.bags, DATA.labels)
    assert stacks == []


def test_nor_is_a_network_with_code_or_weights_of_its_own():
    class Tempered(nn.ABMILNetwork):
        def forward(self, bags):
            return super().forward(bags) / 2

    assert can_stack(nn.ABMILNetwork(nn.MLPEncoder(3, (4,)), 4))
    assert not can_stack(Tempered(nn.MLPEncoder(3, (4,)), 4))
    assert not can_stack(nn.TransMILNetwork(nn.MLPEncoder(3, (8,)), 8))
    assert not can_stack(nn.BagNetwork(nn.LinearScorer(3), nn.SoftmaxAggregator(torch.nn.Parameter(torch.ones(())))))


def test_a_learners_subclass_is_stacked_with_it(stacks):  # noqa: F811
    class Mine(ABMIL):
        pass

    learner = small("ABMIL", members=2, validation=0)
    mine = Mine(**learner.get_params(deep=False)).fit(DATA.bags, DATA.labels)
    assert stacks == [2]
    assert_same(mine, in_the_loop(Job(learner, EVERY, DATA.labels)))


def test_networks_that_differ_in_one_setting_of_a_layer_do_not_share_a_stack(stacks):  # noqa: F811
    def leaky(slope):
        return lambda features: Sequential(Linear(features, 4), torch.nn.LeakyReLU(slope))

    learners = [small("Net", encoder=leaky(slope), validation=0) for slope in np.array([0.1, 0.5, 0.1])]
    jobs = [Job(learner, EVERY, DATA.labels, seed=seed) for seed, learner in enumerate(learners)]
    models = [fit.model for fit in fit_jobs(DATA.bags, jobs)]
    assert stacks == [2, 1]
    for model, job in zip(models, jobs, strict=True):
        assert_same(model, in_the_loop(job))
