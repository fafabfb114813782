"""A fit leaves the caller's process as it was, and the caller's settings and threads do not change the fit."""

import os
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import threadpoolctl
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import milgpu
from milgpu import InputError
from milgpu.nn import ABMILNetwork, MLPEncoder
from milgpu.runtime.caller import isolated_steps
from milgpu.runtime.randomness import Stream, seed_of
from milgpu.training.stack import Stack
from milgpu.training.structure import drawing_from
from tests.helpers import DEEP, make, needles, planted

DATA = planted()
NETWORK = {"epochs": 2, "dropout": 0.3, "precision": "float32", "threshold": None, "device": "cpu"}


def scores(learner, data=DATA):
    return learner.fit(data.bags, data.labels).instance_scores(data.bags)


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def flushed_share():
    """Of some subnormal products, which are enough for all of torch's threads to take part."""
    return float((torch.full((200_000,), 1e-30) * 1e-10).view(torch.int32).eq(0).double().mean())


def process_state():
    _, numpy_words, numpy_position, *_ = np.random.get_state()  # noqa: NPY002
    return {
        "flushed": flushed_share(),
        "torch's threads": (torch.get_num_threads(), in_a_new_thread(torch.get_num_threads)),
        "other threads": {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()},
        "running threads": [thread for thread in threading.enumerate() if thread.name.startswith("milgpu")],
        "generators": (torch.get_rng_state().tolist(), numpy_words.tolist(), numpy_position, random.getstate()),
        "precision": (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32, np.geterr()),
        "defaults": (torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled()),
        "filters": list(warnings.filters),
        "environment": dict(os.environ),
    }


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    with threadpoolctl.threadpool_limits(2, "blas"):
        yield
    torch.set_num_threads(threads)


@pytest.fixture(params=[False, True], ids=["subnormals", "flush-to-zero"])
def flushing(request):
    flushed_share()  # starts torch's threads, which would inherit the setting for good
    torch.set_flush_denormal(request.param)
    yield
    torch.set_flush_denormal(False)


@pytest.mark.usefixtures("two_threads", "flushing")
@pytest.mark.parametrize(
    "learner",
    [
        make("ABMIL", **NETWORK),
        make("Net", **NETWORK, members=3),
        make("TransMIL", **NETWORK | {"epochs": 1}),
        make("SIL", threshold=None),
        make("MILR", threshold=None),
        make("SILForest", threshold=None, random_state=None),
    ],
    ids=lambda learner: type(learner).__name__,
)
def test_a_fit_and_a_prediction_leave_the_process_as_it_was(learner):
    in_a_new_thread(lambda: scores(learner))  # the libraries that it imports may add filters and variables
    before = process_state()
    scores(learner)
    assert process_state() == before


@pytest.mark.usefixtures("two_threads", "flushing")
def test_so_does_a_fit_that_fails():
    learner = make("ABMIL", **NETWORK, lr=1e30, batch_size=2)
    in_a_new_thread(lambda: scores(make("ABMIL", **NETWORK)))
    before = process_state()
    with pytest.raises(InputError, match="the loss was nan"):
        scores(learner)
    assert process_state() == before


@pytest.mark.usefixtures("two_threads")
def test_a_stack_has_one_thread_of_torchs_and_a_thread_that_starts_meanwhile_has_all(monkeypatch):
    seen = set()
    epoch = Stack.epoch

    def watched(stack, check):
        seen.add((torch.get_num_threads(), in_a_new_thread(torch.get_num_threads)))
        return epoch(stack, check)

    monkeypatch.setattr(Stack, "epoch", watched)
    scores(make("Net", **NETWORK))
    assert seen == {(1, 2)}


def with_dropout(features):
    return nn.Sequential(nn.Linear(features, 8), nn.ReLU(), nn.Dropout(0.3))


def with_a_hook(features):
    encoder = with_dropout(features)
    encoder[0].register_forward_hook(lambda module, x, h: h + torch.randn_like(h))
    return encoder


class Noisy(nn.Module):
    """An encoder that draws in many ways, some of them in evaluation mode too."""

    def __init__(self, features):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(8))
        self.layers = nn.Sequential(MLPEncoder(features, (8,), 0.2), nn.RReLU(), nn.AlphaDropout(0.2))
        self.attention = nn.MultiheadAttention(8, 2, dropout=0.2)

    def forward(self, x):
        h = self.layers(x)[None, :, torch.randperm(8)] + self.shift + torch.poisson(torch.rand(8))
        return nn.functional.dropout(self.attention(h, h, h)[0][0], 0.1)


@contextmanager
def another_thread_drawing(monkeypatch):
    """Another thread draws from the global generator whenever a layer is made or called. Gives its numbers."""
    numbers = []
    with ThreadPoolExecutor(1) as thread, monkeypatch.context() as patch:
        for kind, name in ((nn.Linear, "reset_parameters"), (nn.Linear, "forward"), (MLPEncoder, "forward")):

            def interrupted(*arguments, method=getattr(kind, name)):  # noqa: B008
                numbers.append(thread.submit(lambda: torch.rand(()).item()).result())
                return method(*arguments)

            patch.setattr(kind, name, interrupted)
        yield numbers


def assert_undisturbed(work, monkeypatch):
    alone = work()
    generator = torch.Generator().set_state(torch.get_rng_state())
    with another_thread_drawing(monkeypatch) as numbers:
        beside = work()
    np.testing.assert_array_equal(beside, alone)
    assert numbers
    assert numbers == [torch.rand((), generator=generator).item() for _ in numbers]


@pytest.mark.parametrize("name", DEEP)
def test_a_network_and_a_thread_that_draws_do_not_disturb_each_other(name, monkeypatch):
    learner = make(name, **NETWORK | {"epochs": 1}, max_instances=40)
    assert_undisturbed(lambda: scores(learner), monkeypatch)


@pytest.mark.parametrize("encoder", [None, with_dropout, with_a_hook, Noisy])
def test_nor_do_they_in_a_stack_with_a_users_encoder_or_in_loading(encoder, tmp_path, monkeypatch):
    def work():
        milgpu.save(make("ABMIL", **NETWORK, encoder=encoder).fit(DATA.bags, DATA.labels), tmp_path / "model")
        modules = {"encoder": encoder} if encoder else {}
        return milgpu.load(tmp_path / "model", "cpu", **modules).instance_scores(DATA.bags)

    assert_undisturbed(work, monkeypatch)


def test_nor_in_the_fused_layers(monkeypatch):
    data = needles(8, 4, 300)
    assert_undisturbed(lambda: scores(make("ABMIL", **NETWORK), data), monkeypatch)


@pytest.mark.parametrize("backend", ["eager", pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_compiled_dropout_is_seeded_too(backend):
    before = torch.get_rng_state()
    compiled, plain = (scores(make("Net", **NETWORK, compile=value, max_instances=40)) for value in (backend, False))
    np.testing.assert_allclose(compiled, plain, atol=1e-5)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("size", [3, 300])  # the fused layers take the larger
@pytest.mark.parametrize("encoder", [with_dropout, Noisy])
def test_a_stream_gives_what_torch_gives_after_manual_seed(encoder, size):
    bags = needles(2, 1, size).bags
    with torch.random.fork_rng([]):
        torch.manual_seed(seed_of(5))
        expected = ABMILNetwork(encoder(10), 8).train()(bags)
    stream = Stream(5)
    with stream.redirected():
        network = ABMILNetwork(encoder(10), 8).train()
    with drawing_from(stream, network):
        assert torch.equal(network(bags), expected)


def test_an_operation_that_has_a_generator_keeps_it():
    expected = torch.poisson(torch.full((9,), 5.0), torch.Generator().manual_seed(1))
    with Stream(0).redirected():
        assert torch.equal(torch.poisson(torch.full((9,), 5.0), torch.Generator().manual_seed(1)), expected)


def test_dropout_that_is_computed_again_for_the_gradient_has_the_same_masks():
    class Recomputed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    before = torch.get_rng_state()
    found = scores(make("ABMIL", **NETWORK, encoder=lambda features: Recomputed(*with_dropout(features))))
    np.testing.assert_array_equal(found, scores(make("ABMIL", **NETWORK, encoder=with_dropout)))
    assert torch.equal(torch.get_rng_state(), before)


def test_fits_of_a_users_encoder_in_two_threads_repeat():
    def fitted(seed):
        return scores(make("ABMIL", **NETWORK, encoder=Noisy, random_state=seed))

    with ThreadPoolExecutor(2) as threads:
        together = list(threads.map(fitted, range(4)))
    np.testing.assert_allclose(together, list(map(fitted, range(4))), atol=1e-6)


CALLERS_SETTINGS = {
    "autocast": lambda: torch.autocast("cpu"),
    "device": lambda: torch.device("meta"),
    "errors": lambda: np.errstate(all="raise"),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
}


@pytest.mark.parametrize("setting", CALLERS_SETTINGS)
@pytest.mark.parametrize(
    "learner",
    [
        make("ABMIL", **NETWORK),
        make("Net", **NETWORK, encoder=with_dropout),
        make("Net", **NETWORK | {"precision": "mixed"}),
        make("SIL", threshold=None, landmarks=20),
        make("MILR", threshold=None),
    ],
    ids=["stack", "loop", "mixed", "SIL", "MILR"],
)
def test_the_callers_settings_change_no_score(learner, setting):
    expected = scores(learner)
    with CALLERS_SETTINGS[setting]():
        found = scores(learner)
    np.testing.assert_array_equal(found, expected)


def test_the_callers_settings_hold_between_the_steps():
    inside = (torch.is_autocast_enabled("cpu") for _ in range(2))
    with torch.autocast("cpu"):
        seen = [(own, torch.is_autocast_enabled("cpu")) for own in isolated_steps(inside)]
    assert seen == [(False, True)] * 2
