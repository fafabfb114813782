import numpy as np
import pytest
import torch
from torch import nn

import milgpu
from milgpu.learners import SIL
from milgpu.runtime.errors import InputError
from tests.helpers import DEEP, make


def patches(count, seed):
    """Bags of four 6 by 8 patches. In every second bag, the first has a green stripe, at any column."""
    rng = np.random.default_rng(seed)
    x = rng.integers(100, 156, (count, 4, 6, 8, 3), dtype=np.uint8)
    for bag in x[1::2]:
        bag[0, :, rng.integers(8), 1] = 255
    truth = (np.arange(count) % 2)[:, None] * [1, 0, 0, 0]
    return milgpu.Dataset(list(x), truth.max(1), instance_labels=truth.ravel())


def encoder(channels):
    return nn.Sequential(nn.Conv2d(channels, 32, 3, padding=1), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten())


@pytest.mark.parametrize("name", [DEEP[0], *(pytest.param(name, marks=pytest.mark.slow) for name in DEEP[1:])])
def test_a_network_learns_from_raw_patches_and_is_saved(name, tmp_path):
    data = patches(40, 0)
    learner = make(name, encoder=encoder, validation=0.0, lr=0.002, epochs=8, batch_size=4, threshold=None)
    milgpu.save(learner.fit(data.bags, data.labels), tmp_path / "model")
    assert milgpu.evaluate(milgpu.load(tmp_path / "model", encoder=encoder), patches(40, 1)).metrics["bag_auc"] > 0.95


def test_the_encoder_sees_each_patch_with_its_channels_first_and_scaled_alike():
    x = np.random.default_rng(0).normal([1, 5, 9], [1, 2, 3], (10, 4, 6, 8, 3))
    seen = []

    def spying(channels):
        module = encoder(channels)
        module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        return module

    model = make("ABMIL", encoder=spying, epochs=1).fit(list(x), np.arange(10) % 2)
    model.predict([torch.tensor(x[0])])
    expected = (x[0] - x.mean((0, 1, 2, 3))) / x.std((0, 1, 2, 3))
    np.testing.assert_allclose(seen[-1].cpu().permute(0, 2, 3, 1), expected, atol=1e-5)


def test_mistakes_are_named():
    data = patches(8, 0)
    for learner in (SIL(), make("ABMIL")):
        with pytest.raises(InputError, match="need a deep learner with an encoder="):
            learner.fit(data.bags, data.labels)
    with pytest.raises(InputError, match="put the channels last"):
        milgpu.Bags.from_list([np.zeros((2, 3, 8, 8))])
    with pytest.raises(InputError, match="bag 1 has the shape"):
        milgpu.Bags.from_list([np.zeros((2, 8, 8, 3)), np.zeros((2, 9, 8, 3))])
    with pytest.raises(InputError, match=r"these patches have the shape \(8, 6, 3\)"):
        make("ABMIL", encoder=encoder, epochs=1).fit(data.bags, data.labels).predict([np.zeros((1, 8, 6, 3))])
