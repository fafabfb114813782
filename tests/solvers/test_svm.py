import itertools
import os
import signal
import threading
import time
import tracemalloc

import numpy as np
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVC, SVR

from milgpu import InputError
from milgpu.runtime.threads import Workers
from milgpu.solvers.kernels import Gram, Kernel, Points
from milgpu.solvers.mixtures import MixedGram
from milgpu.solvers.svm import (
    _checked_batch,
    cpu,
    duplicates,
    host_gram,
    host_loops,
    interior_point,
    solve_svm,
)
from milgpu.solvers.svm.batch import SVMSolution
from milgpu.solvers.svm.gpu import schedule
from milgpu.solvers.svm.regression import solve_svr
from tests.solvers.problems import KERNELS, check_optimal, dual, matrix, noisy, settings

budgets = pytest.mark.parametrize("memory", [None, 0], ids=["stored", "streamed"])


def check_against_svc(device, memory):
    x, y, points = noisy(device=device)
    weights = np.random.default_rng(1).uniform(0.5, 2, len(y))
    problems = list(itertools.product(KERNELS, (0.1, 2.0), range(2)))
    costs = [C * weights * (np.arange(len(y)) % 3 != fold) for _, C, fold in problems]
    grams = [Gram(points, kernel) for kernel, _, _ in problems]
    solution = solve_svm(grams, y, costs, memory=memory)
    for p, gram in enumerate(grams):
        train = costs[p] > 0
        svc = SVC(tol=1e-5, **settings(gram.kernel)).fit(x[train], y[train], sample_weight=costs[p][train])
        expected = svc.decision_function(x)
        np.testing.assert_allclose(solution.scores[p], expected, atol=0.01, rtol=0.002)
        model = gram.expansion(solution.beta[p], solution.bias[p])
        np.testing.assert_allclose(model(torch.tensor(x)), solution.scores[p], atol=1e-9)
        check_optimal(matrix(gram.kernel, x), y, costs[p], solution.beta[p])


@budgets
def test_weighted_folds_agree_with_svc(memory):
    check_against_svc("cpu", memory)


@pytest.mark.parametrize("memory", [None, 6_000_000, 0], ids=["stored", "in_chunks", "streamed"])
def test_a_device_agrees_with_svc_by_smo_alone(accelerator, memory, monkeypatch):
    monkeypatch.setattr(schedule, "PATIENCE", schedule.MOST_STEPS_PER_ROW)
    monkeypatch.setattr(interior_point, "solve", None)
    monkeypatch.setattr(cpu, "solve", None)
    check_against_svc(accelerator, memory)


def test_the_objective_is_never_worse_than_svcs_over_the_search_range():
    x, y, points = noisy(250, 8)
    grid = list(itertools.product(np.logspace(-6, 1, 8), np.logspace(-2, 5, 8)))
    solution = solve_svm([Gram(points, Kernel("rbf", gamma)) for gamma, _ in grid], y, [[C] for _, C in grid])
    for p, (gamma, C) in enumerate(grid):
        gram = matrix(Kernel("rbf", gamma), x) - 1
        svc = SVC(C=C, gamma=gamma).fit(x, y)
        svc_beta = np.zeros(len(y))
        svc_beta[svc.support_] = svc.dual_coef_[0]
        ours = dual(gram, y, solution.beta[p])
        assert ours <= dual(gram, y, svc_beta) * (1 - 1e-4)
        assert solution.objective[p] == pytest.approx(ours, rel=1e-8)
        check_optimal(gram, y, C, solution.beta[p])


@budgets
@pytest.mark.parametrize(("kernel", "C"), [(Kernel("rbf", 0.06), 200.0), (Kernel("rbf", 0.01), 1e5), (KERNELS[1], 1e4)])
def test_wide_rounds_and_pivoting_reach_the_optimum(kernel, C, memory):
    x, y, points = noisy(1500, 14)
    solution = solve_svm([Gram(points, kernel)], y, C, memory=memory)
    check_optimal(matrix(kernel, x), y, C, solution.beta[0])


@pytest.mark.parametrize("seed", range(12))
def test_tiny_and_degenerate_problems(seed):
    rng = np.random.default_rng(seed)
    n = (2, 3, 7, 200)[seed % 4]
    x = rng.integers(0, 1 + seed % 3, (n, 2)).astype(float)  # few distinct rows
    y = np.append([1.0, -1.0], rng.choice([-1, 1], n - 2))
    points = Points(torch.tensor(x))
    problems = list(itertools.product(KERNELS, (1e-2, 1.0, 1e4)))
    solution = solve_svm([Gram(points, kernel) for kernel, _ in problems], y, [[C] for _, C in problems])
    for (kernel, C), beta in zip(problems, solution.beta, strict=True):
        check_optimal(matrix(kernel, x), y, C, beta)


def repeated(seed=0, device="cpu"):
    """400 rows that take 60 distinct values, most of them with both labels."""
    rng = np.random.default_rng(seed)
    distinct = rng.normal(size=(60, 4)) + 0.5
    x = distinct[np.append(np.arange(60), rng.integers(0, 40, 340))]
    y = np.where(x[:, 0] + rng.normal(size=400) > 0.5, 1.0, -1.0)
    return x, y, Points(torch.tensor(x).to(device))


def check_merged_rows(device, cache):
    x, y, points = repeated(device=device)
    rng = np.random.default_rng(1)
    grams = [Gram(points, kernel) for kernel in KERNELS]
    start = None
    for _ in range(2):  # the second call has other signs, which the cached merging must allow for
        signs = y * rng.choice([1, -1], (3, 400), p=[0.9, 0.1])
        costs = rng.choice([0, 0.3, 1.0], (3, 400))
        solution = solve_svm(grams, signs, costs, start=start, cache=cache, tol=1e-5)
        start = solution.beta
        for p, gram in enumerate(grams):
            train = costs[p] > 0
            svc = SVC(tol=1e-6, **settings(gram.kernel)).fit(x[train], signs[p, train], costs[p, train])
            np.testing.assert_allclose(solution.scores[p], svc.decision_function(x), atol=0.005)
            check_optimal(matrix(gram.kernel, x), signs[p], costs[p], solution.beta[p], tol=1e-5)
            model = gram.expansion(solution.beta[p], solution.bias[p])
            np.testing.assert_allclose(model(torch.tensor(x)), solution.scores[p], atol=1e-9)
            assert len(np.unique(solution.scores[p])) <= 60  # equal rows tie exactly


@pytest.mark.parametrize("cached", [False, True])
def test_equal_rows_are_solved_as_one_and_agree_with_svc(cached, monkeypatch):
    sizes = []
    solve = cpu.solve
    monkeypatch.setattr(cpu, "solve", lambda batch, *rest: sizes.append(batch.y.shape[1]) or solve(batch, *rest))
    check_merged_rows("cpu", {} if cached else None)
    assert max(sizes) <= 20 + 2 * 40


def test_equal_rows_on_a_device(accelerator):
    check_merged_rows(accelerator, {})


def test_equal_rows_are_found_on_a_device_without_fetching_them(accelerator, monkeypatch):
    x = np.random.default_rng(0).integers(-1, 2, (3000, 7)).astype(float)
    x[::2] *= -1  # which gives zeros of both signs
    _, firsts, group = np.unique(x + 0.0, axis=0, return_index=True, return_inverse=True)
    points = Points(torch.tensor(x.T.copy()).to(accelerator).T)
    fetched = []
    fetch = torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: fetched.append(tensor.numel()) or fetch(tensor))
    np.testing.assert_array_equal(duplicates._first_equal_rows(points), firsts[group.ravel()])
    assert len(x) <= sum(fetched) <= 2 * len(x)


def test_rows_that_differ_by_little_beside_a_large_feature_are_not_merged():
    x = np.column_stack([np.full(6, 1e18), [0, 0, 1, 1, 2, 2]])
    y = np.array([-1, -1, 1, 1, -1, -1])
    solution = solve_svm([Gram(Points(torch.tensor(x)), Kernel("rbf", 1.0))], y, 100.0)
    np.testing.assert_allclose(solution.scores[0], y, atol=0.01)


def test_held_out_rows_far_from_all_others_tie_exactly():
    _, y, points = noisy(301, 40)
    order = np.argsort(y)  # rounding that followed the position would rank these classes
    held_out = np.arange(301) % 5 == 0
    solution = solve_svm([Gram(points, Kernel("rbf", 10.0))], y[order], 3.0 * ~held_out)
    assert np.ptp(solution.scores[0, held_out]) == 0


@pytest.mark.parametrize("gamma", [1e-3, 0.5])
def test_a_matrix_in_several_bands_is_scikit_learns(gamma, monkeypatch):
    monkeypatch.setattr(host_gram, "BAND_ENTRIES", 3000)
    x, _, _ = noisy(203)
    coef = np.random.default_rng(0).normal(size=(3, 203))
    expected = matrix(Kernel("rbf", gamma), x) - 1
    with Workers(3) as workers:
        gram = host_gram.HostGram(host_gram.Pairs(x, "rbf"), Kernel("rbf", gamma))
        gram.pairs.store(workers)
        gram.store(workers)
        np.testing.assert_allclose(gram.whole_product(coef, workers, distinct=True), coef @ expected, atol=1e-12)
    centring = np.eye(203) - 1 / 203
    np.testing.assert_allclose(centring @ gram.stored @ centring, centring @ expected @ centring, atol=gamma * 1e-5)


@pytest.mark.parametrize(("C", "problems", "stored"), [(0.1, 1, False), (1e4, 1, True), (0.1, 3, True)])
def test_a_large_matrix_is_stored_only_where_it_pays(C, problems, stored, monkeypatch):
    monkeypatch.setattr(cpu, "SMALL_MATRIX", 0)
    x, y, points = noisy(2500, 10)
    gram = Gram(points, Kernel("rbf", 0.03))
    cache = {}
    solution = solve_svm([gram] * problems, y, C, cache=cache)
    assert (cache["matrices"][gram].stored is not None) == stored
    assert cache["matrices"][gram].pairs.stored is None
    check_optimal(matrix(gram.kernel, x), y, C, solution.beta[0])


def check_mixtures(device, memory):
    x, _, points = noisy(120, device=device)
    rng = np.random.default_rng(0)
    owner = rng.permutation(np.concatenate([np.arange(70), rng.integers(0, 20, 50)]))
    y = np.where(np.arange(70) < 20, 1.0, -1.0)
    weights = rng.random(120)
    weights /= np.bincount(owner, weights)[owner]
    mixing = (owner == np.arange(70)[:, None]) * weights
    root = rng.normal(size=(20, 3)) / 20
    extra = root @ root.T
    grams = [MixedGram(Gram(points, kernel), owner, weights, extra) for kernel in KERNELS]
    solution = solve_svm(grams, y, 1e3, memory=memory)
    for p, kernel in enumerate(KERNELS):
        explicit = mixing @ matrix(kernel, x) @ mixing.T + np.pad(extra, (0, 50))
        check_optimal(explicit, y, 1e3, solution.beta[p])
        scores_without_bias = matrix(kernel, x) @ mixing.T @ solution.beta[p]
        assert np.ptp(solution.scores[p] - scores_without_bias) < 1e-6


@budgets
def test_mixtures_are_their_explicit_matrix(memory):
    check_mixtures("cpu", memory)


@budgets
def test_large_examples_are_mixed_once_and_give_their_explicit_matrix(memory, monkeypatch):
    x, _, points = noisy(500)
    rng = np.random.default_rng(0)
    owner = rng.permutation(np.concatenate([np.arange(200), rng.integers(0, 6, 280), rng.integers(6, 12, 20)]))
    y = np.where(np.arange(200) < 40, 1.0, -1.0)
    weights = rng.random(500)
    weights /= np.bincount(owner, weights)[owner]
    mixing = (owner == np.arange(200)[:, None]) * weights
    root = rng.normal(size=(12, 3)) / 20
    extra = root @ root.T
    tables = []
    make_table = host_gram._Table.__init__
    monkeypatch.setattr(host_gram._Table, "__init__", lambda *given: tables.append(make_table(*given)))
    grams = [MixedGram(Gram(points, kernel), owner, weights, extra) for kernel in KERNELS]
    solution = solve_svm(grams, y, 1e3, memory=memory)
    assert len(tables) == len(KERNELS)
    for p, kernel in enumerate(KERNELS):
        check_optimal(mixing @ matrix(kernel, x) @ mixing.T + np.pad(extra, (0, 188)), y, 1e3, solution.beta[p])


@budgets
def test_mixtures_on_a_device(accelerator, memory):
    check_mixtures(accelerator, memory)


def test_a_warm_start_is_kept_if_optimal_and_fixed_if_infeasible():
    x, y, points = noisy()
    grams = [Gram(points, KERNELS[0])]
    cold = solve_svm(grams, y, 1.0, tol=1e-5)
    np.testing.assert_allclose(solve_svm(grams, y, 1.0, start=cold.beta).beta, cold.beta, atol=1e-12)
    wild = np.random.default_rng(0).normal(size=len(y)) * 5
    check_optimal(matrix(KERNELS[0], x), y, 1.0, solve_svm(grams, y, 1.0, start=wild).beta[0])


def test_the_result_does_not_depend_on_threads_or_a_cache(monkeypatch):
    _, y, points = noisy(600)
    grams = [Gram(points, Kernel("rbf", gamma)) for gamma in (0.01, 0.01, 1.0)]
    costs = [1e3 * (np.arange(600) % 3 != fold) for fold in range(3)]
    results = []
    cache = {}
    for threads in (1, 4, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(solve_svm(grams, y, costs, cache=cache).scores)
    np.testing.assert_array_equal(results[0], results[1])
    np.testing.assert_array_equal(results[0], results[2])


def test_beyond_the_budget_no_matrix_is_held():
    _, y, points = noisy(6000)
    solve_svm([Gram(Points(points.x[:50]), KERNELS[0])], y[:50], 1.0, memory=0)  # compiles
    tracemalloc.start()
    solve_svm([Gram(points, KERNELS[0])], y, 1.0, memory=2**20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    float32_matrix_bytes = 4 * 6000**2
    assert peak < float32_matrix_bytes / 4


def test_a_gap_above_tol_is_reported():
    _, y, points = noisy(60)
    with pytest.warns(ConvergenceWarning, match="1 of 1 SVMs"):
        assert not solve_svm([Gram(points, KERNELS[0])], y, 10.0, tol=1e-18).converged[0]


def test_the_certificate_refuses_a_closed_gap_with_another_sum_or_outside_the_box():
    gram = Gram(Points(torch.eye(2)), Kernel("precomputed"))
    batch = _checked_batch([gram] * 3, [1, -1], [[2.0], [2.0], [0.5]], 1e-3)
    beta = np.array([[1.0, -1.0], [1.5, -0.5], [1.0, -1.0]])
    solution = SVMSolution.certify(batch, beta, beta, 1e-3)
    assert solution.gap.tolist() == [0, 0, 0]
    assert solution.converged.tolist() == [True, False, False]


@pytest.mark.parametrize("target", ["classes", "regression"])
def test_on_the_cpu_coefficients_that_lose_their_sum_are_brought_back(target, monkeypatch):
    x, y, points = noisy(100)
    run = cpu.Dual.run
    runs = itertools.count()

    def faulty(self, tol):
        """The first run of each solve ends at the optimum for another sum."""
        if not hasattr(self, "has_run"):
            self.has_run = next(runs)
            self.beta[self.hi.argmax()] = self.hi.max()
            self.f = self.y - explicit @ self.beta
        run(self, tol)

    explicit = matrix(KERNELS[0], x)
    monkeypatch.setattr(cpu.Dual, "run", faulty)
    monkeypatch.setattr(cpu.vectors, "restore_zero_sum", lambda *_: None)
    grams = [Gram(points, KERNELS[0])]
    if target == "classes":
        solution = solve_svm(grams, y, 1.0)
        expected = SVC(tol=1e-6, **settings(KERNELS[0])).fit(x, y).decision_function(x)
    else:
        solution = solve_svr(grams, y[None], np.ones((1, 100)), np.array([0.1]))
        expected = SVR(tol=1e-6, **settings(KERNELS[0])).fit(x, y).predict(x)
    assert next(runs) > 0
    assert abs(solution.beta.sum()) < 1e-9
    np.testing.assert_allclose(solution.scores[0], expected, atol=0.005)


def test_ctrl_c_stops_every_worker_within_a_pass(monkeypatch):
    _, y, points = noisy()
    passes = itertools.count()

    def endless(*_):
        if next(passes) == 20:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.01)
        return True

    monkeypatch.setattr(cpu.Dual, "_smo", endless)
    old_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threads = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        solve_svm([Gram(points, Kernel("rbf", gamma)) for gamma in range(1, 30)], y, 1.0)
    signal.signal(signal.SIGINT, old_handler)
    assert threading.active_count() == threads
    assert next(passes) < 1000  # one problem alone would take 2,300


@pytest.mark.parametrize(
    ("y", "C", "message"),
    [
        ([1, 1, -1], [1, 1, 0], "one class only"),
        ([1, 0, 1], 1, "-1 or"),
        ([1, -1], 1, "broadcast"),
        (1, np.nan, "finite"),
    ],
)
def test_bad_problems(y, C, message):
    with pytest.raises(InputError, match=message):
        solve_svm([Gram(Points(torch.eye(3)), KERNELS[0])], y, C)


def test_an_overflowing_kernel_is_refused():
    with pytest.raises(InputError, match="overflows"):
        solve_svm([Gram(Points(1e9 * torch.eye(2)), KERNELS[2])], [1, -1], 1.0)


def test_the_compiled_expm1_has_float64_accuracy():
    distances = np.append(0, np.logspace(-300, 300, 20_001))[None]
    distances[0, 1:5000] = np.linspace(0, 50, 4999)
    result = host_loops.rbf_tile(distances, np.zeros(1, np.int64), 0, distances.size, 1.0)
    np.testing.assert_allclose(result, np.expm1(-distances), rtol=1e-15, atol=0)
