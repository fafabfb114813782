"""What the host asks of a GPU for SVMs: launches, waits, memory, and what goes to the CPU."""

import threading
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.svm import SVC, SVR

import milgpu
from milgpu.learners import MICA, MISMO, SIL, MISVMBag, MISVMInstance, SbMIL
from milgpu.runtime.device import has_fast_float64, has_tf32, sharing_memory
from milgpu.solvers.kernels import Gram, Kernel, Points, tile_side
from milgpu.solvers.svm import cpu, interior_point, solve_svm
from milgpu.solvers.svm.gpu import rounds, schedule
from milgpu.solvers.svm.gpu.rounds import ROUNDS_PER_SYNC
from milgpu.solvers.svm.gpu.schedule import plan
from milgpu.solvers.svm.regression import solve_svr
from tests.helpers import planted, with_target
from tests.solvers import naive_kernels
from tests.solvers.problems import check_optimal, matrix, noisy, settings, whole_part

RBF = Kernel("rbf", 0.3)
DATA = planted()
CANDIDATES = [{"C": C, "gamma": gamma} for C, gamma in ((1.0, 0.3), (10.0, 0.1), (0.5, 1.0))]
SMOOTH = Kernel("rbf", 0.01)  # SMO is slow on it, at a large C


@pytest.fixture
def fast_float64(monkeypatch):
    """Any card is taken to be fast at float64."""
    monkeypatch.setattr(schedule, "has_fast_float64", lambda device: True)


def spy(monkeypatch, owner, name):
    """The arguments of every later call."""
    calls = []
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


@pytest.mark.parametrize("problems", [1, 6])
def test_a_round_from_the_points_is_four_launches_and_none_in_torch(problems, pretend_device, counting):
    _, y, points = noisy(3000, device=pretend_device)
    streamed = rounds.StreamedRounds([whole_part([Gram(points, RBF)] * problems, y, 1.0)])
    with counting() as tally:
        streamed.run(np.arange(problems))
    assert tally.launches == dict.fromkeys(["choose", "compute_blocks", "solve_sets", "update"], ROUNDS_PER_SYNC)
    assert (tally.uploads, tally.waits, tally.largest_float64) == (1, 1, 0)


@pytest.mark.parametrize("memory", [None, 2**23], ids=["stored", "streamed"])
def test_between_certificates_a_fit_touches_no_float64_matrix(memory, pretend_device, counting, monkeypatch):
    n = 2000
    tallies = []
    descend = schedule._Schedule._descend

    def counted(self, parts, own):
        with counting() as tally:
            ended = descend(self, parts, own)
        tallies.append(tally)
        return ended

    monkeypatch.setattr(schedule._Schedule, "_descend", counted)
    x, y, points = noisy(n, device=pretend_device)
    solution = solve_svm([Gram(points, RBF)], y, 10.0, memory=memory)
    check_optimal(matrix(RBF, x), y, 10.0, solution.beta[0])
    (tally,) = tallies
    rounds_run = tally.launches["solve_sets"] or tally.launches["run_stored"]  # the latter runs many
    assert tally.launches.total() <= 4 * rounds_run + 1
    assert tally.largest_float64 <= n


def test_a_nested_search_reaches_the_device_as_one_batch(accelerator, monkeypatch):
    made = spy(monkeypatch, schedule, "StoredRounds")
    search = milgpu.BagSearchCV(SIL(device=accelerator, threshold=None), CANDIDATES, 3)
    found = milgpu.cross_validate(search, DATA, 4)
    assert [sum(map(len, parts)) for (parts,) in made] == [4 * 3 * 3, 4]  # then the refits
    expected = milgpu.cross_validate(milgpu.BagSearchCV(SIL(device="cpu", threshold=None), CANDIDATES, 3), DATA, 4)
    for own, theirs in zip(found.folds, expected.folds, strict=True):
        np.testing.assert_allclose(own.scores["bag"], theirs.scores["bag"], atol=0.01)


def test_a_batch_is_cut_to_its_memory(pretend_device):
    _, y, points = noisy(1000, device=pretend_device)
    grams = [Gram(points, Kernel("rbf", gamma)) for gamma in (0.1, 0.2, 0.3) for _ in range(4)]
    for megabytes, sizes in ((100, [12]), (11, [8, 4]), (5, [3, 1] * 3)):
        stored, streamed = plan(whole_part(grams, y, 1.0, memory=megabytes * 10**6).request)
        assert ([len(part) for part in stored], streamed) == (sizes, [])
        assert sorted(np.concatenate([part.problems for part in stored])) == list(range(12))


@pytest.mark.parametrize(("n", "problems", "is_stored"), [(500, 1, True), (5000, 1, False), (5000, 10, True)])
def test_few_large_problems_run_from_their_points(n, problems, is_stored, pretend_device):
    _, y, points = noisy(n, device=pretend_device)
    stored, streamed = plan(whole_part([Gram(points, RBF)] * problems, y, 1.0).request)
    assert (len(stored), len(streamed)) == (is_stored, not is_stored)


@pytest.mark.parametrize("kind", [MISVMBag, MISVMInstance, MICA])
def test_an_alternation_makes_each_matrix_once(kind, accelerator, monkeypatch):
    made = spy(monkeypatch, rounds, "centred_matrix")
    solved = spy(monkeypatch, schedule, "StoredRounds")
    kind(10.0, device=accelerator).fit(DATA.bags, DATA.labels)
    assert len(solved) > 1
    assert len(made) == len(set(made)) <= 2  # MI-SVM's first SVM has other points


def test_without_fast_float64_the_cpu_takes_a_slow_problem_early_while_the_device_goes_on(accelerator, monkeypatch):
    monkeypatch.setattr(schedule, "has_fast_float64", lambda device: False)
    monkeypatch.setattr(interior_point, "solve", None)
    launches = spy(monkeypatch, rounds.StoredRounds, "run")
    x, y, points = noisy(400, device=accelerator)
    kernels = [Kernel("rbf", 0.01), RBF, RBF]
    costs = [[1e5], [1.0], [100.0]]
    cpu_began = threading.Event()
    taken = []
    solve_on_cpu = cpu.solve
    monkeypatch.setattr(
        cpu, "solve", lambda batch, *rest: (taken.append(batch), cpu_began.set(), solve_on_cpu(batch, *rest))[-1]
    )
    certify = schedule.Part.certify
    monkeypatch.setattr(schedule.Part, "certify", lambda part: cpu_began.wait(30) and certify(part))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    solution = solve_svm([Gram(points, kernel) for kernel in kernels], y, costs)
    assert 1e5 in taken[0].hi.max(1)
    assert [own for own, _ in launches].count(launches[0][0]) == 1  # none stayed for a second launch
    assert all(1.0 not in batch.hi.max(1) for batch in taken)
    for kernel, C, beta in zip(kernels, costs, solution.beta, strict=True):
        check_optimal(matrix(kernel, x), y, C[0], beta)


@pytest.mark.parametrize("fault", ["error", "nan"])
def test_where_the_factorisation_fails_the_cpu_finishes_with_a_warning(fault, accelerator, monkeypatch):
    def failing(matrices):
        if fault == "error":
            raise RuntimeError("cusolver error: CUSOLVER_STATUS_EXECUTION_FAILED")
        return matrices * torch.nan, None

    monkeypatch.setattr(torch.linalg, "cholesky_ex", failing)
    x, y, points = noisy(400, device=accelerator)
    kernel = Kernel("rbf", 0.01)
    with pytest.warns(UserWarning, match="the interior-point method .* slower path"):
        solution = solve_svm([Gram(points, kernel)] * 2, y, [[1e5], [5e4]])
    for C, beta in zip((1e5, 5e4), solution.beta, strict=True):
        check_optimal(matrix(kernel, x), y, C, beta)


@pytest.mark.parametrize(
    ("capability", "float64", "tf32"),
    [
        *((capability, True, False) for capability in [(6, 0), (7, 0)]),
        *((capability, True, True) for capability in [(8, 0), (9, 0), (10, 0)]),
        *((capability, False, False) for capability in [(5, 0), (6, 1), (7, 5)]),
        *((capability, False, True) for capability in [(8, 6), (8, 9), (10, 3), (12, 0)]),
    ],
)
def test_what_a_card_is_good_at(capability, float64, tf32, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    card = torch.device("cuda", 0)
    assert (has_fast_float64(card), has_tf32(card)) == (float64, tf32)


@pytest.mark.usefixtures("fast_float64")
def test_what_a_nested_search_leaves_after_one_launch_is_one_interior_point_batch(accelerator, monkeypatch):
    data = planted(40, shift=1)
    candidates = [{"C": 1e5, "gamma": 0.01}, {"C": 1e4, "gamma": 0.003}]

    def folds(device):
        search = milgpu.BagSearchCV(SIL(device=device, threshold=None), candidates, 2)
        return milgpu.cross_validate(search, data, 2).folds

    expected = folds("cpu")
    monkeypatch.setattr(cpu, "solve", None)
    launches = spy(monkeypatch, rounds.StoredRounds, "run")
    batches = spy(monkeypatch, interior_point, "solve")
    for own, theirs in zip(folds(accelerator), expected, strict=True):
        np.testing.assert_allclose(own.scores["bag"], theirs.scores["bag"], atol=0.02)
    assert len(launches) == 2
    assert [len(problems.K) for problems, _ in batches] == [2 * 2 * 2, 2]  # then the refits


@pytest.mark.usefixtures("fast_float64")
@pytest.mark.parametrize(
    ("kind", "target"), [(MISVMBag, "classes"), (MICA, "classes"), (SbMIL, "classes"), (SIL, "regression")]
)
def test_a_learner_that_the_interior_point_method_solves_has_the_cpus_model(kind, target, accelerator, monkeypatch):
    data = planted(16) if target == "classes" else with_target(target, 16)

    def scores(device):
        learner = kind(100.0, gamma=0.1, tol=1e-6, threshold=None, device=device)
        learner.set_params(**{"target": target} if target == "regression" else {})
        return learner.fit(data.bags, data.labels).instance_scores(data.bags)

    expected = scores("cpu")
    monkeypatch.setattr(cpu, "solve", None)
    monkeypatch.setattr(schedule, "PATIENCE", 0)
    monkeypatch.setattr(rounds, "MOST_STEPS_IN_LAUNCH", 1)
    batches = spy(monkeypatch, interior_point, "solve")
    np.testing.assert_allclose(scores(accelerator), expected, atol=1e-3)
    assert batches


@pytest.mark.usefixtures("fast_float64")
@pytest.mark.parametrize(
    ("spare", "sizes", "keeps_matrix"), [(4.5, [4], True), (4, [4], False), (3, [3, 1], False), (0.9, [], True)]
)
def test_the_interior_point_method_shares_the_memory(spare, sizes, keeps_matrix, accelerator, monkeypatch):
    """The memory is `spare` times that of one problem."""
    x, y, points = noisy(200, device=accelerator)
    costs = [1e5 * (np.arange(200) % 4 != fold) for fold in range(4)]
    batches = spy(monkeypatch, interior_point, "solve")
    on_cpu = spy(monkeypatch, cpu, "solve")
    cache = {}
    memory = int(spare * interior_point.bytes_per_problem(150))
    solution = solve_svm([Gram(points, SMOOTH)] * 4, y, costs, memory=memory, cache=cache)
    assert [len(problems.K) for problems, _ in batches] == sizes
    assert sum(len(batch.y) for batch, *_ in on_cpu) == 4 - sum(sizes)
    assert bool(cache["matrices"]["device"]) == keeps_matrix
    for own, beta in zip(costs, solution.beta, strict=True):
        check_optimal(matrix(SMOOTH, x), y, own, beta)


@pytest.mark.usefixtures("fast_float64")
@pytest.mark.parametrize("fault", ["unsolved", "gap", "sum", "nan"])
def test_what_the_interior_point_method_gets_wrong_is_finished_on_the_cpu(fault, accelerator, monkeypatch):
    x, y, points = noisy(150, device=accelerator)
    solve = interior_point.solve

    def faulty(*arguments):
        result = solve(*arguments)
        result.solved[1] = fault != "unsolved"
        result.beta[1] *= {"unsolved": 0, "gap": 0.5, "sum": result.beta[1] > 0, "nan": np.nan}[fault]
        return result

    monkeypatch.setattr(interior_point, "solve", faulty)
    on_cpu = spy(monkeypatch, cpu, "solve")
    solution = solve_svm([Gram(points, SMOOTH)] * 2, y, [[5e4], [1e5]])
    assert [batch.hi.max(1).tolist() for batch, *_ in on_cpu] == [[1e5]]
    for C, beta in zip((5e4, 1e5), solution.beta, strict=True):
        check_optimal(matrix(SMOOTH, x), y, C, beta)


@pytest.mark.parametrize("memory", [None, 0], ids=["stored", "streamed"])
@pytest.mark.parametrize("target", ["classes", "regression"])
@pytest.mark.parametrize("fault", ["lost stores", "box", "nan"])
def test_a_faulty_kernel_does_not_change_the_model(fault, target, memory, pretend_device, monkeypatch):
    x, y, points = noisy(200, device=pretend_device)
    solve_set = naive_kernels._solve

    def faulty(state, problem):
        """The first round goes wrong, and the rest are sound."""
        _, beta, lo, hi = naive_kernels.host(state.vectors)[problem]
        is_first = not beta.any()
        if is_first and fault == "box":
            lo *= 2
            hi *= 2
        solve_set(state, problem)
        if is_first and fault != "box":
            beta[np.flatnonzero(beta > 0)[:10]] = 0 if fault == "lost stores" else np.nan

    monkeypatch.setattr(naive_kernels, "_solve", faulty)
    if memory is not None:
        monkeypatch.setenv("MILGPU_MEMORY_MB", str(memory))
    on_cpu = spy(monkeypatch, cpu, "solve")
    warned = pytest.warns(UserWarning, match="failed its certificate")
    if target == "classes":
        with warned:
            solution = solve_svm([Gram(points, RBF)], y, 1.0)
        expected = SVC(tol=1e-6, **settings(RBF)).fit(x, y).decision_function(x)
    else:
        with warned:
            solution = solve_svr([Gram(points, RBF)], y[None], np.ones((1, len(y))), np.array([0.1]))
        expected = SVR(tol=1e-6, **settings(RBF)).fit(x, y).predict(x)
    assert len(on_cpu) == 1
    np.testing.assert_allclose(solution.scores[0], expected, atol=0.005)


def test_tiles_shrink_with_the_budget_of_a_device(monkeypatch):
    monkeypatch.setenv("MILGPU_MEMORY_MB", "4096")
    sides = []
    for sharers in (1, 2, 4, 64, 10_000):
        with sharing_memory(sharers):
            sides.append(tile_side(torch.device("cuda", 0)))
    assert sides == [4096, 4096, 2048, 512, 512]


@pytest.mark.parametrize("learner", [SIL(), SIL(landmarks=300), MISMO()], ids=["exact", "on landmarks", "set kernels"])
def test_under_a_small_budget_no_tile_is_large(learner, pretend_device, counting, monkeypatch):
    monkeypatch.setenv("MILGPU_MEMORY_MB", "2" if getattr(learner, "landmarks", None) else "16")
    rng = np.random.default_rng(0)
    bags = milgpu.Bags(torch.tensor(rng.normal(size=(1500, 3))), [50] * 30)
    with counting() as tally:
        learner.with_params({"device": pretend_device, "threshold": None}).fit(bags, np.arange(30) % 2).predict(bags)
    assert tally.largest_float64 <= 512**2


@pytest.mark.parametrize("gamma", [1e-9, 0.3, 1e3])
def test_a_product_on_a_device_keeps_the_digits_of_float64(gamma, accelerator):
    x, _, points = noisy(200, device=accelerator)
    coef = np.random.default_rng(0).normal(size=(2, 150))
    product = Kernel("rbf", gamma).product(points.x, points.x[:150], torch.tensor(coef).to(accelerator), side=64)
    exact = np.expm1(-gamma * np.square(x[:150, None] - x).sum(2))
    np.testing.assert_allclose(product.cpu(), coef @ exact, rtol=0, atol=1e-13 * gamma * len(x))


def test_features_beyond_float32_run_from_their_points(accelerator, monkeypatch):
    monkeypatch.setattr(cpu, "solve", None)
    x, y, _ = noisy(200)
    gram = Gram(Points(torch.tensor(1e25 * x).to(accelerator)), Kernel("rbf", 0.3e-50))
    check_optimal(matrix(RBF, x), y, 1.0, solve_svm([gram], y, 1.0, memory=0).beta[0])


@pytest.mark.parametrize("fault", [ModuleNotFoundError("triton"), RuntimeError("no C compiler"), KeyError("maxnreg")])
def test_where_triton_cannot_launch_there_is_one_warning_and_the_same_model(fault, accelerator, monkeypatch):
    def fail(*_):
        raise fault

    is_missing = isinstance(fault, ImportError)
    monkeypatch.setattr(rounds, "load_kernels", fail if is_missing else lambda: SimpleNamespace(run_stored=fail))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        models = [SIL(device=accelerator, threshold=None).fit(DATA.bags, DATA.labels) for _ in range(2)]
    (message,) = [str(warning.message) for warning in caught]
    assert message.startswith(f"Triton cannot run here ({fault!r})")
    expected = SIL(device="cpu", threshold=None).fit(DATA.bags, DATA.labels).decision_function(DATA.bags)
    for model in models:
        np.testing.assert_allclose(model.decision_function(DATA.bags), expected, atol=0.01)


def test_out_of_memory_a_search_goes_on_in_smaller_batches(accelerator, monkeypatch, caplog):
    monkeypatch.setenv("MILGPU_MEMORY_MB", "64")
    sizes = []

    def limited(parts):
        sizes.append(sum(map(len, parts)))
        if sizes[-1] > 10:
            raise torch.OutOfMemoryError
        return rounds.StoredRounds(parts)

    monkeypatch.setattr(schedule, "StoredRounds", limited)
    found, expected = (
        milgpu.cross_validate(milgpu.BagSearchCV(SIL(device=device, threshold=None), CANDIDATES, 3), DATA, 3)
        for device in (accelerator, "cpu")
    )
    assert sizes[0] == 27
    assert "ran out of memory" in caplog.text
    for own, theirs in zip(found.folds, expected.folds, strict=True):
        np.testing.assert_allclose(own.scores["bag"], theirs.scores["bag"], atol=0.01)


def test_a_launch_that_finds_no_memory_is_tried_again_in_triton(accelerator, monkeypatch, caplog):
    faults = [RuntimeError("Triton Error [CUDA]: out of memory")]
    load_kernels = rounds.load_kernels

    def failing_once():
        if faults:
            raise faults.pop()
        return load_kernels()

    monkeypatch.setattr(rounds, "load_kernels", failing_once)
    monkeypatch.setattr(cpu, "solve", None)
    SIL(device=accelerator, threshold=None).fit(DATA.bags, DATA.labels)
    assert "ran out of memory" in caplog.text


def test_without_any_memory_the_error_is_raised(accelerator, monkeypatch):
    def fail(_):
        raise torch.OutOfMemoryError("full")

    monkeypatch.setattr(schedule, "StoredRounds", fail)
    with pytest.raises(torch.OutOfMemoryError, match="full"):
        milgpu.cross_validate(SIL(device=accelerator, threshold=None), DATA, 3)
