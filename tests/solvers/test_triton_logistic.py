"""The logistic solver's Triton kernels against its torch code, and the launches and waits of a fit."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning

import milgpu
from milgpu.learners import MILR, SILLogistic
from milgpu.runtime.compiling import can_launch
from milgpu.solvers.logistic import Problems, gpu, path, solve_logistic
from milgpu.solvers.logistic.bfgs import BFGS, Goal, inverse_hessians
from milgpu.solvers.logistic.losses import InstanceLoss, MeanLoss, NoisyOrLoss, SoftmaxLoss
from milgpu.solvers.logistic.problems import Design
from tests.helpers import planted
from tests.solvers.triton_device import DEVICE, marks, slow_but_first

pytest.importorskip("triton")
from milgpu.solvers.logistic import triton_kernels

LOSSES = {
    "instances": InstanceLoss,
    "noisy_or": NoisyOrLoss,
    "mean": MeanLoss,
    "softmax": lambda bags, positive: SoftmaxLoss(bags, positive, 3.3),
    "sharp softmax": lambda bags, positive: SoftmaxLoss(bags, positive, 900.0),
}
PLAIN = {"scale": "standard", "threshold": None}  # so that the solver is all that there is to count
LEARNERS = [SILLogistic(**PLAIN), MILR(**PLAIN), MILR(link="softmax", **PLAIN), MILR(link="mean", **PLAIN)]


def problems_of(name, features=4, strengths=(0.1, 0.003)):
    data = planted(24, features=features, shift=1.5)
    bags = data.bags.with_features(data.bags.x.double().to(DEVICE))
    standard = Design(bags.x)
    weights = torch.tensor(np.arange(24) > 3, device=DEVICE).double()[None] / 20
    start = standard.x.new_zeros((1, features + 1))
    loss = LOSSES[name](bags, data.labels == 1)
    return Problems(
        standard.x, loss, standard.ridge, weights, start, np.zeros(len(strengths), int), np.array(strengths)
    )


@marks
@pytest.mark.parametrize("sizes", [[1, 9, 3, 20] * 9, [300, 1, 40, 7]], ids=["small_bags", "large_bags"])
@pytest.mark.parametrize("name", LOSSES)
def test_losses_and_slopes_keep_their_digits_at_any_logit(name, sizes):
    generator = torch.Generator().manual_seed(0)
    bags = milgpu.Bags(torch.zeros(sum(sizes), 1, device=DEVICE), sizes)
    loss = LOSSES[name](bags, np.arange(len(sizes)) % 3 == 0)
    noise = torch.randn(sum(sizes), generator=generator, dtype=torch.float64)
    logits = torch.stack([noise, 30 * noise, noise - 25, noise - 2000, noise + 2000]).to(DEVICE)
    weights = torch.rand((len(logits), len(sizes)), generator=generator, dtype=torch.float64).to(DEVICE)
    expected = loss.expand(logits.clone(), weights)
    value = triton_kernels.expand(loss, logits, weights).sum(1)
    torch.testing.assert_close(value, expected.value, rtol=1e-12, atol=0)
    torch.testing.assert_close(logits, expected.slope, rtol=1e-9, atol=1e-12)


@marks
@pytest.mark.parametrize("features", [4, 300])
def test_a_triton_step_is_torchs_and_a_row_stops_at_its_goal(features):
    problems = problems_of("softmax", features, strengths=[0.1] * 3)
    theta = problems.start.repeat(3, 1)
    penalty = 0.1 * problems.ridge.repeat(3, 1)
    weights = problems.weights.repeat(3, 1)
    inverse = inverse_hessians(problems, theta, weights, penalty)
    plain = BFGS(problems, theta, penalty, weights, inverse)
    plain.share[1] = 1000.0  # so that its first step fails
    ours = copy.deepcopy(plain)
    ours.__class__ = gpu.TritonBFGS
    ours.advance([Goal(0.0, 0.0, 3), Goal(0.0, 0.0, 2), Goal(1e9, 0.0, 3)])
    assert [steps for *_, steps in ours.status()] == [3, 2, 1]
    for row in (2, 1, 0):
        plain.step()
        assert row != 2 or plain.share[1] == 300.0
        for name in ("theta", "value", "gradient", "direction", "decrement", "share", "scale", "store"):
            torch.testing.assert_close(getattr(ours, name)[row], getattr(plain, name)[row], rtol=1e-9, atol=1e-11)


@marks
@pytest.mark.parametrize("name", slow_but_first(list(LOSSES)[:4]))
def test_whole_fits_take_the_steps_that_torch_takes(name, monkeypatch):
    problems = problems_of(name)
    results = []
    for kind in (BFGS, gpu.TritonBFGS):
        monkeypatch.setattr(path, "solver_for", lambda problems, kind=kind: kind)
        results.append(solve_logistic(problems, 1e-6, 200))
    plain, ours = results
    assert ours.converged.all()
    assert ours.iterations.tolist() == plain.iterations.tolist()
    torch.testing.assert_close(ours.theta, plain.theta, rtol=0, atol=1e-8)


@pytest.mark.parametrize("learner", LEARNERS, ids=repr)
def test_a_fit_on_musk1_keeps_its_budget(learner, pretend_device, counting, public):
    data = milgpu.fetch("musk1")
    with counting() as tally:
        model = learner.with_params({"device": pretend_device}).fit(data.bags, data.labels)
    assert tally.operations <= 2000
    assert tally.waits <= 30
    on_cpu = learner.with_params({"device": "cpu"}).fit(data.bags, data.labels)
    np.testing.assert_allclose(model.coef_, on_cpu.coef_, atol=1e-7)


def test_where_triton_cannot_launch_torch_takes_the_steps(accelerator, monkeypatch):
    def fail():
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(gpu, "load_kernels", fail)
    data = planted()
    with pytest.warns(UserWarning, match="Triton cannot run here.*no C compiler") as caught:
        model = MILR(device=accelerator, **PLAIN).fit(data.bags, data.labels)
    assert len(caught) == 1
    np.testing.assert_allclose(model.coef_, MILR(device="cpu", **PLAIN).fit(data.bags, data.labels).coef_, atol=1e-7)


def skip_bags(kernels, share):
    def expand(loss, logits, weights):
        kept = weights.clone()
        kept[:, : max(1, int(share * weights.shape[1]))] = 0
        return kernels.expand(loss, logits, kept)

    return {"expand": expand}


def skip_slopes(kernels):
    """The objective stays right."""

    def expand(loss, logits, weights):
        losses = kernels.expand(loss, logits, weights)
        logits[:, ::2] = 0
        return losses

    return {"expand": expand}


FAULTS = {
    "half the bags": lambda kernels: skip_bags(kernels, 0.5),
    "one bag": lambda kernels: skip_bags(kernels, 0.0),
    "half the slopes": skip_slopes,
    "a false stop": lambda kernels: {"take_step": lambda state, *_: state.decrement.zero_()},
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("learner", LEARNERS[:2], ids=["SILLogistic", "MILR"])
def test_a_faulty_kernel_is_caught_and_the_model_is_right(learner, fault, accelerator, monkeypatch):
    kernels = gpu.load_kernels()
    faulty = SimpleNamespace(**vars(kernels) | FAULTS[fault](kernels))
    monkeypatch.setattr(gpu, "load_kernels", lambda: faulty)
    data = planted(shift=1.5)
    learner = learner.with_params({"max_iter": 50})
    with pytest.warns(UserWarning, match="1 of 1 logistic fits by Triton failed their check") as caught:
        models = [learner.with_params({"device": accelerator}).fit(data.bags, data.labels) for _ in range(2)]
    assert len(caught) == 1
    expected = learner.with_params({"device": "cpu"}).fit(data.bags, data.labels)
    for model in models:
        np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-7)


def test_a_kernel_that_does_nothing_cannot_hang_a_fit(accelerator, monkeypatch):
    idle = SimpleNamespace(**vars(gpu.load_kernels()) | {"take_step": lambda *_: None})
    monkeypatch.setattr(gpu, "load_kernels", lambda: idle)
    data = planted()
    with pytest.warns(ConvergenceWarning):
        MILR(device=accelerator, max_iter=5, **PLAIN).fit(data.bags, data.labels)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "parameters", [{"C": 1e8}, {"tol": 1e-300}, {"max_iter": 2}, {"scale": None, "tol": 1e-300}], ids=str
)
def test_sound_kernels_pass_the_check_in_hard_cases(parameters, accelerator):
    data = planted()
    bags = data.bags.with_features(data.bags.x * torch.tensor([1e6, 1.0, 1e-9]))
    MILR(device=accelerator, **PLAIN | parameters).fit(bags, data.labels)
    assert can_launch(accelerator)
