"""The interior-point method against the KKT conditions of scikit-learn's matrices, and against the CPU's solver."""

import itertools

import numpy as np
import pytest
import torch
from sklearn.svm import SVR

from milgpu.solvers.kernels import Gram, Kernel, Points
from milgpu.solvers.mixtures import MixedGram
from milgpu.solvers.svm import _checked_batch, cpu, interior_point, regression, solve_svm
from milgpu.solvers.svm.batch import Batch
from tests.solvers.problems import KERNELS, check_optimal, matrix, noisy, settings
from tests.solvers.triton_device import DEVICE, ON_CARD

pytestmark = [pytest.mark.cuda] * ON_CARD
COSTS = [0.01, 1.0, 300.0, 1e5]
GAMMAS = [1e-6, 1e-3, 0.1, 10.0]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that a small problem has several. A card keeps its own."""
    if not ON_CARD:
        monkeypatch.setattr(interior_point, "BLOCK", 32)


def solved(batch, tol=1e-3):
    """The coefficients of all rows, which must be found within 30 steps."""
    problems = interior_point.Problems.of([batch], [tol], tile_entries=2000)
    result = interior_point.solve(problems)
    assert result.solved.all()
    assert result.steps <= 30
    beta = np.zeros_like(batch.y)
    for own, rows, found in zip(beta, problems.rows, result.beta, strict=True):
        own[rows] = found[: len(rows)]
    return beta


def check_against_the_cpu(batch, matrices):
    """The certificate under the explicit `matrices`, and the objective of the CPU's solver."""
    ours = solved(batch)
    theirs, _ = cpu.solve(batch, 0 * batch.y, 1e-3, 2**30, lambda done: None, None)
    for K, y, lo, hi, beta, other in zip(matrices, batch.y, batch.lo, batch.hi, ours, theirs, strict=True):
        assert ((lo <= beta) & (beta <= hi)).all()
        assert abs(beta.sum()) <= 1e-11 * abs(beta).sum()
        f = y - K @ beta
        assert f[beta < hi].max() - f[beta > lo].min() < 1e-3
        objective, expected = (own @ K @ own / 2 - y @ own for own in (beta, other))
        assert objective == pytest.approx(expected, rel=1e-4)


def explicit(kernel, x):
    return matrix(kernel, x) - kernel.lowered


@pytest.mark.parametrize(
    "kernels",
    [
        [Kernel("rbf", gamma) for gamma in GAMMAS],
        [Kernel("linear")],
        [Kernel("poly", gamma, 2, coef0) for gamma in GAMMAS for coef0 in (0.0, 1.0)],
    ],
    ids=["rbf", "linear", "poly"],
)
@pytest.mark.parametrize("rows", ["distinct", "duplicates", "margins"])
def test_weighted_folds_pass_the_certificate_over_the_search_range(kernels, rows):
    rng = np.random.default_rng(0)
    x, y, _ = noisy(100)
    x = x / 4
    if rows == "duplicates":  # with either label
        x = x[rng.integers(0, 30, len(x))]
    points = Points(torch.tensor(x).to(DEVICE))
    grid = list(itertools.product(kernels, COSTS))
    costs = [C * rng.uniform(0.5, 1, len(y)) * (rng.random(len(y)) < 0.8) for _, C in grid]
    batch = _checked_batch([Gram(points, kernel) for kernel, _ in grid], y, costs, 1e-3)
    if rows == "margins":
        batch = Batch(batch.grams, batch.y * rng.uniform(-0.5, 1, batch.y.shape), batch.lo, batch.hi)
    check_against_the_cpu(batch, [explicit(kernel, x) for kernel, _ in grid])


@pytest.mark.slow
def test_a_cubic_kernel_near_the_limit_of_float64_passes_the_certificate():
    x, y, points = noisy(600, 8, device=DEVICE)
    kernel = Kernel("poly", 10.0, 3, 0.0)
    costs = 3e4 * (np.arange(600) % 5 > 0)
    batch = _checked_batch([Gram(points, kernel)], y, costs, 1e-3)
    (beta,) = solved(batch)
    check_optimal(matrix(kernel, x), y, costs, beta, tol=2e-3)  # the product itself rounds by over 1e-4


def test_mixtures_pass_the_certificate():
    x, _, points = noisy(120, device=DEVICE)
    rng = np.random.default_rng(0)
    owner = rng.permutation(np.concatenate([np.arange(70), rng.integers(0, 20, 50)]))
    weights = rng.random(120)
    weights /= np.bincount(owner, weights)[owner]
    mixing = (owner == np.arange(70)[:, None]) * weights
    root = rng.normal(size=(20, 3)) / 20
    extra = root @ root.T
    grid = list(itertools.product([*KERNELS[1:], *(Kernel("rbf", gamma) for gamma in GAMMAS)], COSTS))
    grams = [MixedGram(Gram(points, kernel), owner, weights, extra) for kernel, _ in grid]
    costs = [C * (np.arange(70) % 7 > 0) for _, C in grid]
    batch = _checked_batch(grams, np.where(np.arange(70) < 20, 1.0, -1.0), costs, 1e-3)
    check_against_the_cpu(
        batch, [mixing @ explicit(kernel, x) @ mixing.T + np.pad(extra, (0, 50)) for kernel, _ in grid]
    )


def test_regression_has_the_cpus_objective_and_svrs_scores(monkeypatch):
    x, _, points = noisy(60, device=DEVICE)
    y = x[:, 0] + np.sin(2 * x[:, 1]) + np.random.default_rng(0).normal(0, 0.3, len(x))
    grid = [(KERNELS[2], 1.0), *itertools.product([KERNELS[1], *(Kernel("rbf", gamma) for gamma in GAMMAS)], COSTS)]
    problems = np.tile(y, (len(grid), 1)), np.outer([C for _, C in grid], np.ones(len(y))), np.full(len(grid), 0.1)
    on_host = Points(torch.tensor(x))
    expected = regression.solve_svr([Gram(on_host, kernel) for kernel, _ in grid], *problems)

    def by_interior_point(batch, start, tol, *_):
        beta = solved(batch, tol)
        return beta, batch.products(beta)

    monkeypatch.setattr(regression, "solve_batch", by_interior_point)
    found = regression.solve_svr([Gram(points, kernel) for kernel, _ in grid], *problems)
    assert found.converged.all()
    np.testing.assert_allclose(found.objective, expected.objective, rtol=1e-4)
    np.testing.assert_allclose(found.scores[0], SVR(tol=1e-6, **settings(KERNELS[2])).fit(x, y).predict(x), atol=0.01)


def test_scores_that_lie_within_tol_of_each_other_are_still_right():
    x, y, points = noisy(100, device=DEVICE)
    kernel = Kernel("rbf", 1e-3)
    (beta,) = solved(_checked_batch([Gram(points, kernel)], y, 0.01, 1e-3))
    assert np.ptp(matrix(kernel, x) @ beta) < 0.01
    check_optimal(matrix(kernel, x), y, 0.01, beta, tol=1e-5)


def test_a_problem_keeps_its_own_tolerance_and_one_that_breaks_down_harms_no_other():
    x, y, points = noisy(100, device=DEVICE)
    batch = _checked_batch([Gram(points, KERNELS[0])], y, 10.0, 1e-3)
    problems = interior_point.Problems.of([batch] * 4, [1e-2, 1e-8, 1e-3, 1e-20], tile_entries=2000)
    problems.K[2] = torch.nan
    result = interior_point.solve(problems)
    assert result.solved.tolist() == [True, True, False, False]
    check_optimal(matrix(KERNELS[0], x), y, 10.0, result.beta[1, :100], tol=1e-8)
    np.testing.assert_allclose(result.beta[0, :100], solved(batch, 1e-2)[0], atol=1e-9)


def test_with_blocks_of_the_real_size_it_gives_the_cpus_scores(monkeypatch):
    monkeypatch.undo()
    x, y, points = noisy(600, device=DEVICE)
    kernel = Kernel("rbf", 0.01)
    (beta,) = solved(_checked_batch([Gram(points, kernel)], y, 1e5, 1e-3))
    expected = solve_svm([Gram(noisy(600)[2], kernel)], y, 1e5)
    assert np.ptp(explicit(kernel, x) @ beta - expected.scores[0]) < 0.02


def test_the_host_waits_once_in_a_step(pretend_device, counting):
    _, y, points = noisy(60, device=pretend_device)
    problems = interior_point.Problems.of([_checked_batch([Gram(points, KERNELS[0])] * 3, y, 1.0, 1e-3)], [1e-3], 2000)
    with counting() as tally:
        result = interior_point.solve(problems)
    assert (tally.uploads, tally.waits) == (1, result.steps + 3)  # the last test, and the two results
