import sys
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import milgpu
from benchmarks.deep import new_trainer
from milgpu.core.bags import micro_batches
from milgpu.nn import transmil
from milgpu.storage import checkpoints
from milgpu.training.eager import EagerSteps
from milgpu.training.trainer import Trainer
from tests.helpers import DEEP, make, planted

DATA = planted()
aten = torch.ops.aten


class Waits(TorchDispatchMode):
    """Counts the calls whose result the host needs from a device."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if args and torch.is_tensor(args[0]) and args[0].device.type != "cpu":
            masked = op is aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in args[1])
            fetched = op is aten._to_copy.default and result.device.type == "cpu"
            if masked or fetched or op in (aten._local_scalar_dense.default, aten.nonzero.default):
                self.calls[op] += 1
        return result


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls[op] += 1
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("budget", ["0", "64"])  # streamed, and moved once
@pytest.mark.parametrize("name", DEEP)
def test_an_epoch_waits_for_the_device_once(name, budget, accelerator, monkeypatch):
    monkeypatch.setenv("MILGPU_MEMORY_MB", budget)
    losses = []
    for device in (accelerator, "cpu"):
        learner = make(name, device=device, batch_size=4, max_instances=10)
        steps = EagerSteps(new_trainer(learner, DATA.bags[:8], DATA.labels[:8]))
        with Waits() as waits:
            losses += steps.train(lambda: None)
        assert waits.calls.total() == (device != "cpu")
    assert losses[0] == pytest.approx(losses[1])


def test_pieces_keep_to_the_budget():
    rng = np.random.default_rng(0)
    for _ in range(50):
        sizes, chosen = rng.integers(1, 30, 40), rng.permutation(40)[: rng.integers(1, 40)]
        runs = micro_batches(chosen, sizes, 25)
        np.testing.assert_array_equal(np.concatenate(runs), chosen)
        assert all(len(run) == 1 or sizes[run].sum() <= 25 for run in runs)
        assert all(sizes[run].sum() + sizes[after[0]] > 25 for run, after in pairwise(runs))


@pytest.mark.parametrize("name", DEEP)
def test_the_default_precision_learns_on_a_device(name, accelerator):
    """On CUDA that is mixed precision and fused Adam."""
    learner = make(name, device=accelerator, precision="auto", epochs=4, batch_size=30, threshold=None)
    model = learner.fit(DATA.bags, DATA.labels)
    assert model.history_[-1, 0] < model.history_[0, 0]


def test_slides_are_streamed_to_a_device_and_a_fit_there_resumes(accelerator, tmp_path, monkeypatch):
    for number, x in enumerate(DATA.bags):
        np.save(tmp_path / f"{number:02}.npy", x.numpy().astype(np.float16))
    bags = milgpu.read(tmp_path, cache_mb=0).bags
    batches = Trainer.batches

    def scores(device):
        with checkpoints.keeping(tmp_path / "checkpoints", every=0):
            model = make("ABMIL", device=device, epochs=3, threshold=None).fit(bags, DATA.labels)
        return model.instance_scores(bags)

    with monkeypatch.context() as patch:
        patch.setenv("MILGPU_MEMORY_MB", "0")
        patch.setattr(Trainer, "batches", lambda self: batches(self) if len(self.history) < 2 else sys.exit())
        with pytest.raises(SystemExit):
            scores(accelerator)
        patch.setattr(Trainer, "batches", lambda self: batches(self) if len(self.history) == 2 else sys.exit())
        resumed = scores(accelerator)
    np.testing.assert_allclose(resumed, scores("cpu"), atol=1e-5)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_compiling_for_a_gpu_changes_no_score():
    models = (make("ABMIL", device="cuda", precision="float32", epochs=2, compile=on) for on in (False, True))
    np.testing.assert_allclose(
        *(model.fit(DATA.bags, DATA.labels).decision_function(DATA.bags) for model in models), atol=1e-3
    )


def test_transmil_keeps_away_from_cudnns_attention(accelerator, monkeypatch):
    attention = transmil.scaled_dot_product_attention
    allowed = []

    def watched(*arguments):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attention(*arguments)

    monkeypatch.setattr(transmil, "scaled_dot_product_attention", watched)
    layer = transmil.NystromLayer(8, 2, 2).to(accelerator)
    for tokens in (3, 9):  # exact, and approximate
        layer(torch.ones(1, tokens, 8).to(accelerator))
    assert allowed == [False] * 3


def test_transmil_gives_its_convolutions_the_layout_that_torch_keeps_from_cudnn(accelerator, monkeypatch):
    convolve = transmil.conv2d
    strides = []

    def watched(x, kernel, *arguments, **options):
        strides.extend((own.stride(), torch.empty(own.shape).stride()) for own in (x, kernel))
        return convolve(x, kernel, *arguments, **options)

    monkeypatch.setattr(transmil, "conv2d", watched)
    network = transmil.TransMILNetwork(torch.nn.Identity(), 8, heads=2).to(accelerator)
    network.explain(milgpu.Bags(torch.ones(71, 8), [1, 70]).to(accelerator))
    assert len(strides) == 2 * 3 * 3  # both bags and their instances, in three layers
    assert all(found == contiguous for found, contiguous in strides)


@pytest.mark.parametrize(("n_tokens", "count"), [(9, 4), (12, 4), (301, 128)])
def test_transmils_landmarks_are_torchs_adaptive_pooling(n_tokens, count):
    tokens = torch.randn(2, n_tokens, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.adaptive_avg_pool2d(tokens, (count, 3))
    torch.testing.assert_close(transmil._means_of_runs(tokens, count), expected)


def test_transmil_trains_in_deterministic_mode(accelerator, monkeypatch):
    """The pretend device cannot refuse what a card does, so the one operation that did is looked for by its name."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    learner = make("TransMIL", device=accelerator, landmarks=2, epochs=1, dropout=0.1, precision="auto")
    torch.use_deterministic_algorithms(True)
    try:
        with Operations() as operations:
            first, second = (learner.fit(DATA.bags[:8], DATA.labels[:8]).weights_ for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    np.testing.assert_equal(first, second)
    assert not [op for op in operations.calls if "pool" in str(op)]


def test_the_device_refuses_the_hosts_tensors(accelerator):
    away, here = torch.ones(2).to(accelerator), torch.ones(2)
    for mixed in (lambda: away + here, lambda: torch.cat([away, here]), lambda: torch.mul(away, 2, out=here)):
        with pytest.raises(RuntimeError, match="device"):
            mixed()
