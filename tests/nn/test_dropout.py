"""Hashed dropout, in torch, numba and Triton, against Python's own integers."""

import numpy as np
import pytest
import torch

from milgpu.nn.dropout import dropped, first_key, later_keys, random_numbers, relu_dropout, threshold_of
from milgpu.nn.kernels import kept_units
from milgpu.training.device_stack import check_activation
from tests.helpers import DEEP, make, needles, planted
from tests.solvers.triton_device import DEVICE, marks


def signed(number):
    return (number + 2**63) % 2**64 - 2**63


def number_of(key, instance, unit):
    number = signed(key + 0x9E3779B97F4A7C15 * (instance * 2**24 + unit))
    for mixer in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        number = signed((number ^ (number >> 31)) * mixer)
    return number


def test_every_form_has_the_same_numbers():
    key = first_key(3, 4)
    instances = np.array([0, 1, 7, 2**35])
    expected = np.array([[number_of(key, row, unit) for unit in range(5, 45)] for row in instances.tolist()])
    np.testing.assert_array_equal(random_numbers(later_keys(key, torch.from_numpy(instances)), 5, 40), expected)
    thresholds = np.array([threshold_of(rate) for rate in (0.0, 0.2, 0.5, 0.9)])
    np.testing.assert_array_equal(
        kept_units(later_keys(key, instances), thresholds, 5, 40), expected >= thresholds[:, None]
    )


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_have_their_rate_and_no_pattern(rate):
    def mask(seed=0, epoch=0, encoder=0, first_unit=0):
        keys = later_keys(first_key(seed, epoch, encoder), torch.arange(1000))
        return dropped(torch.ones(1000, 200).double(), keys, first_unit, rate)

    first = mask()
    assert first.unique().tolist() == [0, 1 / (1 - rate)]
    is_dropped = (first == 0).double()
    assert is_dropped.mean() == pytest.approx(rate, abs=0.005)
    for axis, count in enumerate(first.shape):  # every unit and every instance varies as a binomial does
        assert is_dropped.mean(axis).var() == pytest.approx(rate * (1 - rate) / count, rel=0.4)
    shifted = [first.roll(step, axis) for step in (1, 2, 16, 64) for axis in (0, 1)]
    others = [mask(seed=1), mask(epoch=1), mask(encoder=1), mask(first_unit=200), *shifted]
    correlations = np.corrcoef([own.flatten() for own in (first, *others)])
    assert np.abs(correlations[0, 1:]).max() < 0.009  # four standard errors


@pytest.mark.parametrize("name", DEEP)
def test_a_model_depends_neither_on_its_device_nor_on_its_micro_batches(name, accelerator):
    data = planted(16)
    learner = make(name, dropout=0.4, epochs=2, batch_size=7, validation=0, device="cpu")
    expected = learner.fit(data.bags, data.labels).history_
    assert not np.allclose(
        learner.with_params({"dropout": 0.0}).fit(data.bags, data.labels).history_[:, 0], expected[:, 0]
    )
    for changes in ({"max_instances": 9}, {"device": accelerator}):
        np.testing.assert_allclose(
            learner.with_params(changes).fit(data.bags, data.labels).history_, expected, atol=1e-9
        )


def test_nor_on_whether_the_layers_are_fused():
    data = needles(6, 3, 200)
    learner = make("ABMIL", dropout=0.4, hidden=(8, 6), epochs=2, validation=0, device="cpu")
    fused, plain = (learner.with_params({"max_instances": most}).fit(data.bags, data.labels) for most in (400, 200))
    np.testing.assert_allclose(fused.history_, plain.history_, atol=1e-9)


@marks
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *[torch.bfloat16] * (DEVICE.type == "cuda")])
def test_tritons_kernels_give_plain_torchs_results(dtype):
    pytest.importorskip("triton")
    from milgpu.training.triton_dropout import ReluDropout

    check_activation(ReluDropout.apply, DEVICE, dtype, (256, 9))  # two blocks for each model, and part of one


@pytest.mark.parametrize(
    "faulty",
    [
        lambda z, keys, first_unit, *rest: relu_dropout(z, keys, 0, *rest),
        lambda z, keys, first_unit, thresholds, scales: relu_dropout(z, keys, first_unit, thresholds[[0, 0]], scales),
        lambda z, *rest: relu_dropout(z, *rest).detach() + z - z.detach(),
    ],
    ids=["units", "thresholds", "gradient"],
)
def test_the_check_catches_a_faulty_kernel(faulty):
    with pytest.raises(RuntimeError, match="differs"):
        check_activation(faulty, torch.device("cpu"), torch.float32, (8, 4))
