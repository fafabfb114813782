"""What the host asks of a GPU for SVMs: launches, waits, memory, and what goes to the CPU."""

import threading
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import milgpu
from milgpu.learners import MICA, SIL, MISVMBag, MISVMInstance
from milgpu.solvers.kernels import Gram, Kernel, Points
from milgpu.solvers.svm import cpu, cuda, solve_svm
from milgpu.solvers.svm.fused import matrices, rounds, schedule
from milgpu.solvers.svm.fused.plans import plan
from milgpu.solvers.svm.tuning import ROUNDS_PER_SYNC
from tests.helpers import planted
from tests.solvers.problems import check_optimal, matrix, noisy, whole_part

RBF = Kernel("rbf", 0.3)
DATA = planted()
CANDIDATES = [{"C": C, "gamma": gamma} for C, gamma in ((1.0, 0.3), (10.0, 0.1), (0.5, 1.0))]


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
    made = spy(monkeypatch, matrices, "centred_matrix")
    solved = spy(monkeypatch, schedule, "StoredRounds")
    kind(10.0, device=accelerator).fit(DATA.bags, DATA.labels)
    assert len(solved) > 1
    assert len(made) == len(set(made)) <= 2  # MI-SVM's first SVM has other points


def test_the_cpu_works_on_a_crawling_problem_while_the_device_goes_on(accelerator, monkeypatch):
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
    monkeypatch.setattr(cuda, "MOST_STEPS_PER_ROW", 10**6)
    solution = solve_svm([Gram(points, kernel) for kernel in kernels], y, costs)
    assert taken[0].hi.max(1).tolist() == [1e5]
    assert all(1.0 not in batch.hi.max(1) for batch in taken)
    for kernel, C, beta in zip(kernels, costs, solution.beta, strict=True):
        check_optimal(matrix(kernel, x), y, C[0], beta)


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


def test_without_any_memory_the_error_is_raised(accelerator, monkeypatch):
    def fail(_):
        raise torch.OutOfMemoryError("full")

    monkeypatch.setattr(schedule, "StoredRounds", fail)
    with pytest.raises(torch.OutOfMemoryError, match="full"):
        milgpu.cross_validate(SIL(device=accelerator, threshold=None), DATA, 3)
