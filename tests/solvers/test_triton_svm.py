"""The SVM solver's Triton kernels against float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from milgpu.solvers.kernels import Gram, Kernel
from milgpu.solvers.svm import cpu, interior_point, solve_svm
from milgpu.solvers.svm.gpu import rounds, schedule, solve_requests
from milgpu.solvers.svm.gpu.state import Features, State
from tests.solvers import naive_kernels
from tests.solvers.problems import KERNELS, check_optimal, dual, matrix, noisy, whole_part
from tests.solvers.triton_device import DEVICE, ON_CARD, marks, slow_but_first

pytest.importorskip("triton")
from milgpu.solvers.svm.gpu import triton_kernels

GAMMAS = [1e-6, 1e-4, 1e-2, 0.3, 10.0]


def on_host(tensors):
    """A copy of a `State` or of `Features`."""
    copies = {name: value.cpu().clone() for name, value in vars(tensors).items() if torch.is_tensor(value)}
    return type(tensors)(**vars(tensors) | copies)


def midway(kernel, n=700, d=21, C=1.0, problems=2):
    """Folds after two rounds of NumPy, so that rows are free, bounded and carried over."""
    x, y, points = noisy(n, d, device=DEVICE)
    costs = [C * (np.arange(n) % 7 != fold) for fold in range(problems)]
    part = whole_part([Gram(points, kernel)] * problems, y, costs)
    features = Features.of(part.batch.grams)
    state = on_host(State.of([part], 256))
    every = torch.arange(problems)
    for _ in range(2):
        naive_kernels.choose(state, every, n)
        naive_kernels.compute_blocks(state, every, on_host(features))
        naive_kernels.solve_sets(state, every)
        naive_kernels.update(state, every, on_host(features))
    on_device = State(**{name: value.to(DEVICE, copy=True) for name, value in vars(state).items()})
    return x, on_device, state, features


@marks
def test_each_stripe_gives_its_worst_violators_and_its_newest_free_rows():
    _, state, expected, _ = midway(Kernel("rbf", 0.05), n=4500, d=5)  # more layers than one load holds
    triton_kernels.choose(state, torch.tensor([1], device=DEVICE), 4500)
    naive_kernels.choose(expected, torch.tensor([1]), 4500)
    torch.testing.assert_close(state.chosen.cpu(), expected.chosen)
    torch.testing.assert_close(state.ranges.cpu(), expected.ranges, rtol=0, atol=0)

    f, beta, lo, hi = expected.vectors[1].numpy()
    rows = state.chosen[1].cpu().numpy()
    assert len(set(rows)) == 256
    assert {np.where(beta < hi, f, -9e9).argmax(), np.where(beta > lo, f, 9e9).argmin()} <= set(rows)


@pytest.mark.parametrize(
    "kernel", [*(Kernel("rbf", gamma) for gamma in GAMMAS), *KERNELS[1:], Kernel("poly", 1e-6, 4, 1.5)], ids=str
)
@pytest.mark.parametrize("tf32", slow_but_first([True, False]), ids=["as_the_card_can", "without_tf32"])
@marks
def test_blocks_and_updates_keep_the_digits_of_float32(kernel, tf32):
    x, state, before, features = midway(kernel, n=300)
    features = replace(features, tf32=tf32 and features.tf32)
    exact = matrix(kernel, x if kernel.name == "poly" else x - x.mean(0))
    exact -= kernel.lowered + kernel.coef0**kernel.degree
    second = torch.tensor([1], device=DEVICE)
    rows = before.chosen[1].numpy()
    slots = np.flatnonzero(rows >= 0)
    state.block.fill_(torch.nan)
    triton_kernels.compute_blocks(state, second, features)
    block = state.block[1].cpu().numpy()
    assert np.isfinite(block).all()
    np.testing.assert_allclose(
        block[np.ix_(slots, slots)], exact[np.ix_(rows[slots], rows[slots])], atol=2e-6 * abs(exact).max()
    )

    change = np.random.default_rng(0).normal(size=150)
    state.moved[1, :150] = torch.arange(0, 300, 2)
    state.change[1, :150] = torch.tensor(change)
    state.counts[1, 2] = 150
    triton_kernels.update(state, second, features)
    difference = (before.vectors - state.vectors.cpu()).numpy()
    np.testing.assert_allclose(difference[1, 0, :300], change @ exact[::2], atol=1e-5 * abs(exact).max())
    difference[1, 0, :300] = 0
    assert not difference.any()


@marks
def test_solving_a_set_cuts_its_gap_tenfold_and_lists_the_rows_that_moved():
    kernel = Kernel("rbf", 0.05)
    x, state, before, _ = midway(kernel, problems=1)
    rows = before.chosen[0].numpy()
    f, beta, lo, hi = before.vectors[0].numpy()
    triton_kernels.solve_sets(state, torch.tensor([0], device=DEVICE))
    after = on_host(state)
    new_beta = after.vectors[0, 1].numpy()
    n_moved = int(after.counts[0, 2])
    moved = after.moved[0, :n_moved].numpy()
    assert sorted(moved) == np.flatnonzero(new_beta != beta).tolist()
    np.testing.assert_array_equal(after.change[0, :n_moved], (new_beta - beta)[moved])
    assert after.counts[0, 1] == before.counts[0, 1] + n_moved
    assert after.counts[0, 0] >= before.counts[0, 0] + n_moved / 2

    def gap(f, beta):
        return f[rows][(beta < hi)[rows]].max() - f[rows][(beta > lo)[rows]].min()

    new_f = f[:700] - matrix(kernel, x) @ (new_beta - beta)[:700]
    assert gap(new_f, new_beta) < 0.1001 * gap(f, beta)
    assert abs(new_beta.sum()) < 1e-12
    assert ((lo <= new_beta) & (new_beta <= hi)).all()


@marks
def test_a_launch_on_stored_matrices_keeps_each_residual_exact_and_stops_at_its_steps():
    kernel = Kernel("rbf", 0.3)
    problems = [noisy(n, device=DEVICE) for n in (20, 600)]
    stored = rounds.StoredRounds([whole_part([Gram(points, kernel)], y, 0.5) for _, y, points in problems])
    triton_kernels.run_stored(stored.state, [1, 0], stored.matrices[::-1], [1, 10_000])
    state = on_host(stored.state)
    for (x, y, _), (f, beta, _, _) in zip(problems, state.vectors.numpy(), strict=True):
        assert np.ptp(f[: len(y)] - (y - matrix(kernel, x) @ beta[: len(y)])) < 1e-6
        assert not f[len(y) :].any()
    assert state.counts[0, 2] == 0  # it has ended
    assert state.counts[1, 2] == state.counts[1, 1] > 0  # it has had one round


def check_whole_fits(kernels, costs, n, streamed, monkeypatch):
    x, y, points = noisy(n, device=DEVICE)
    grams = [Gram(points, kernel) for kernel in kernels]
    costs = [C * (np.arange(n) % 15 > 0) for C in costs]
    by_cpu = solve_svm([Gram(noisy(n)[2], kernel) for kernel in kernels], y, costs, tol=1e-5)
    monkeypatch.setattr(cpu, "solve", None)
    monkeypatch.setattr(interior_point, "solve", None)
    monkeypatch.setattr(schedule, "PATIENCE", schedule.MOST_STEPS_PER_ROW)
    request = whole_part(grams, y, costs, memory=0 if streamed else None).request
    solve_requests([request])
    for p, kernel in enumerate(kernels):
        exact = matrix(kernel, x) - kernel.lowered
        check_optimal(exact, y, costs[p], request.beta[p])
        assert dual(exact, y, request.beta[p]) == pytest.approx(by_cpu.objective[p], rel=1e-4)


@pytest.mark.parametrize("streamed", [False, True], ids=["stored", "streamed"])
@pytest.mark.parametrize("gamma", slow_but_first(GAMMAS))
@marks
def test_whole_fits_pass_the_certificate(gamma, streamed, monkeypatch):
    """C makes up for a small gamma, so that the kernel's last digits matter. The interpreter gets a small problem."""
    if not ON_CARD:
        monkeypatch.setattr(rounds, "WIDE", 64)
    check_whole_fits([Kernel("rbf", gamma)], [max(0.5, 0.05 / gamma)], 3000 if ON_CARD else 80, streamed, monkeypatch)


@pytest.mark.parametrize("streamed", [False, True], ids=["stored", "streamed"])
@marks
def test_whole_fits_of_other_kernels(streamed, monkeypatch):
    if not ON_CARD:
        monkeypatch.setattr(rounds, "WIDE", 64)
    check_whole_fits(KERNELS[1:], [0.05, 0.02], 1500 if ON_CARD else 40, streamed, monkeypatch)


@pytest.mark.skipif(ON_CARD, reason="the stores are lost in Triton's interpreter")
@marks
def test_stores_that_the_kernel_loses_do_not_reach_the_result(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    x, y, points = noisy(30)
    kernel = Kernel("rbf", 0.3)
    made = []
    make = State.of
    monkeypatch.setattr(State, "of", lambda parts, _: made.append(make(parts, 64)) or made[-1])
    store = InterpreterBuilder.create_masked_store
    lost = []

    def losing(builder, pointers, values, mask, *rest):
        """The first round's new coefficients of three positive rows never arrive."""
        of_positives = made[0].vectors[0, 1].data_ptr() + 8 * np.flatnonzero(y > 0)
        if not lost:
            lost.extend(np.intersect1d(pointers.data[mask.data].astype(np.int64), of_positives)[:3])
            mask = TensorHandle(mask.data & ~np.isin(pointers.data.astype(np.int64), lost), mask.dtype)
        return store(builder, pointers, values, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", losing)
    request = whole_part([Gram(points, kernel)], y, 1.0).request
    with pytest.warns(UserWarning, match="failed its certificate"):
        solve_requests([request])
    assert len(lost) == 3
    assert abs(made[0].vectors[0, 1].sum()) > 0.1
    check_optimal(matrix(kernel, x), y, 1.0, request.beta[0])
