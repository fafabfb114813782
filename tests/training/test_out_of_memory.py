"""Out of GPU memory, networks go on in smaller batches, and end as they would have with enough."""

import numpy as np
import pytest
import torch

import milgpu
from milgpu.learners import Net
from milgpu.training.device_stack import DeviceStack
from milgpu.training.feed import Feed
from tests.helpers import make, planted
from tests.training.test_stacks import assert_same, small

DATA = planted(36)


class Cramped(torch.nn.Linear):
    """An encoder that runs out of memory above `room` rows, from its call number `after` on."""

    room = np.inf
    after = 0
    calls = 0

    def forward(self, x):
        Cramped.calls += 1
        if len(x) > self.room and self.calls > self.after:
            raise torch.OutOfMemoryError("full")
        return super().forward(x)


def cramped_net(device, **changes):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        encoder = Cramped(DATA.bags.n_features, 5)
    settings = {"epochs": 3, "batch_size": 9, "validation": 0.25, "threshold": None}
    return make("Net", encoder=encoder, device=device, **settings, **changes)


@pytest.mark.parametrize("after", range(0, 12, 2))
@pytest.mark.parametrize("sample", [None, 3])
def test_training_validation_and_scoring_halve_their_micro_batches(accelerator, after, sample, monkeypatch, caplog):
    expected = cramped_net("cpu", sample=sample).fit(DATA.bags, DATA.labels)
    monkeypatch.setattr(Cramped, "room", DATA.bags.sizes.max())
    monkeypatch.setattr(Cramped, "after", after)
    monkeypatch.setattr(Cramped, "calls", 0)
    model = cramped_net(accelerator, sample=sample).fit(DATA.bags, DATA.labels)
    assert "ran out of memory; going on with max_instances=" in caplog.text
    assert_same(model, expected)


def test_a_bag_that_does_not_fit_alone_gives_the_error(accelerator, monkeypatch):
    model = cramped_net(accelerator).fit(DATA.bags, DATA.labels)
    monkeypatch.setattr(Cramped, "room", DATA.bags.sizes.max() - 1)
    with pytest.raises(torch.OutOfMemoryError, match="full"):
        model.decision_function(DATA.bags)
    with pytest.raises(torch.OutOfMemoryError, match="full"):
        model.fit(DATA.bags, DATA.labels)


@pytest.mark.parametrize(("room", "tried"), [(2, [5, 2, 2, 1]), (0, [5, 2, 1])])
def test_a_stack_starts_again_in_halves_and_at_last_in_the_loop(accelerator, room, tried, monkeypatch):
    learner = small("Net", members=5, patience=9, device=accelerator)
    expected = Net(**learner.get_params(deep=False)).fit(DATA.bags, DATA.labels)
    validate = DeviceStack._validate
    stacks = {}

    def cramped(self, batches):  # by now the epoch's steps have changed the networks
        stacks[self] = len(self.trainers)
        if len(self.trainers) > room:
            raise torch.OutOfMemoryError("full")
        return validate(self, batches)

    monkeypatch.setattr(DeviceStack, "_validate", cramped)
    assert_same(learner.fit(DATA.bags, DATA.labels), expected)
    assert list(stacks.values()) == tried


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("full"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")], ids=str)
def test_slides_leave_the_device_when_nothing_else_helps(accelerator, error, tmp_path, monkeypatch, caplog):
    for number, x in enumerate(DATA.bags):
        np.save(tmp_path / f"{number:02}.npy", x.numpy())
    bags = milgpu.read(tmp_path, cache_mb=0).bags
    expected = small("ABMIL").fit(DATA.bags, DATA.labels)
    from_memory = Feed._from_memory

    def cramped(feed, x, *arguments):
        if len(x) == bags.n_instances:  # the resident copy
            raise error
        return from_memory(feed, x, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Feed, "_from_memory", cramped)
        model = small("ABMIL", device=accelerator).fit(bags, DATA.labels)
    assert "going on with the slides off it" in caplog.text
    assert_same(model, expected)
    assert bags.cache.on_devices[accelerator].x is None
