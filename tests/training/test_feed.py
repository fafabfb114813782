"""What a feed gives, and the option `sample`."""

import numpy as np
import pytest
import torch

import milgpu
from milgpu import Bags, InputError
from milgpu.core.lazy import LazyBags
from milgpu.core.uploads import Buffers
from milgpu.learners import ABMIL
from milgpu.training.feed import Feed, Sample
from tests.helpers import DEEP, make, planted

CPU = torch.device("cpu")
SIZES = [3, 40, 10, 25]
NUMBERED = Bags(np.arange(78.0)[:, None].repeat(2, 1), SIZES)
PLAN = [np.array([0, 1]), np.array([3]), np.array([2, 0])]


class InMemory:
    """A `Stored` of a user's, which cannot be streamed."""

    checksum = 0

    def __init__(self, x):
        self.shape = tuple(x.shape)
        self.read = lambda: x


@pytest.fixture(params=["memory", "cached", "streamed", "mixed types", "a user's"])
def bags(request, tmp_path):
    if request.param == "memory":
        return NUMBERED
    if request.param == "a user's":
        return LazyBags([InMemory(x) for x in NUMBERED], np.arange(4), 0)
    for number, x in enumerate(NUMBERED):
        np.save(tmp_path / f"{number}.npy", x.half() if request.param == "mixed types" and number == 1 else x)
    return milgpu.read(tmp_path, cache_mb=request.param == "cached").bags


def test_micro_batches_that_are_kept_stay_as_they_were_and_so_does_their_source(bags):
    feed = Feed(bags, CPU, 100, lambda x: x + 1, prepare_in_place=lambda x: x.add_(1))
    kept = [some for _ in range(3) for some, _ in feed(PLAN)]
    for some, indices in zip(kept, 3 * PLAN, strict=True):
        np.testing.assert_array_equal(some.x, np.repeat(NUMBERED.rows_of(indices)[:, None] + 1, 2, 1))
    np.testing.assert_array_equal(bags.x[:, 0], np.arange(78))


def test_a_sample_is_distinct_rows_of_a_bag_in_order_whatever_its_batch(bags):
    feed = Feed(bags, CPU, 100, lambda x: x)
    sample = Sample(10, seed=0, epoch=0)
    ((together, _),) = feed([np.arange(4)], sample)
    assert together.sizes.tolist() == together.offsets.diff().tolist() == [3, 10, 10, 10]
    for bag, rows in enumerate(together):
        assert set(rows[:, 0].tolist()) <= set(NUMBERED[bag][:, 0].tolist())
        assert (rows[:, 0].diff() > 0).all()
        ((alone, _),) = feed([np.array([bag])], sample)
        np.testing.assert_array_equal(alone.x, rows)


def test_every_instance_has_the_same_chance_and_bags_are_independent():
    draws = np.array([[Sample(5, 0, epoch).rows(bag, 20) for bag in (0, 1)] for epoch in range(1000)])
    np.testing.assert_allclose(np.bincount(draws.ravel()) / 2000, 5 / 20, atol=0.04)  # four standard errors
    assert np.mean([len(np.intersect1d(*pair)) for pair in draws]) == pytest.approx(5 * 5 / 20, abs=0.12)


def test_a_buffer_is_used_again_only_when_nothing_refers_to_it():
    buffers = Buffers()
    first = buffers.empty((8, 4), torch.float32)
    address = first.data_ptr()
    row = first[2].numpy()
    del first
    second = buffers.empty((8, 4), torch.float32)
    assert second.data_ptr() != address
    del row
    assert buffers.empty((3, 4), torch.float64).data_ptr() == address


def test_a_learner_trains_on_samples_and_validates_and_scores_on_all():
    seen = {True: set(), False: set()}

    class Encoder(torch.nn.Linear):
        def forward(self, x):
            seen[self.training].add(len(x))
            return super().forward(x)

    arrays = list(np.random.default_rng(0).normal(size=(8, 30, 3)))
    learner = ABMIL(
        encoder=Encoder(3, 4), sample=7, epochs=2, batch_size=4, max_instances=14, device="cpu"
    ).without_cuts()
    learner.fit(arrays, [0, 1] * 4, validation=np.arange(8) >= 6)
    assert max(seen[True]) == 14  # the budget counts the sampled instances
    assert 10 in seen[False]  # a whole bag, in three pieces
    assert learner.instance_scores(arrays).shape == (240,)


@pytest.mark.parametrize("name", DEEP)
def test_a_sample_changes_a_model_only_if_a_bag_is_larger(name):
    data = planted(12)
    largest = int(data.bags.sizes.max())
    whole, same, other = (
        make(name, epochs=1, sample=sample, threshold=None).fit(data.bags, data.labels).decision_function(data.bags)
        for sample in (None, largest, 2)
    )
    np.testing.assert_array_equal(same, whole)
    assert np.abs(other - whole).max() > 1e-6


def test_sample_is_checked_and_stored(tmp_path):
    data = planted(12)
    with pytest.raises(InputError, match="sample must be a whole number from 1, or None"):
        ABMIL(sample=0).fit(data.bags, data.labels)
    milgpu.save(ABMIL(sample=3, epochs=1).fit(data.bags, data.labels), tmp_path / "model")
    assert milgpu.load(tmp_path / "model").sample == 3
