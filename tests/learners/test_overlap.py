import itertools
import threading

import numpy as np
import pytest
import torch

import milgpu
from milgpu.fitting import overlap
from milgpu.learners import LEARNERS, SIL, Calibrated, MIEnsemble, MISVMBag, Thresholded
from milgpu.learners.base import Job, fit_jobs
from milgpu.learners.svm.kernel import KernelLearner
from milgpu.runtime.device import memory_budget
from milgpu.storage import checkpoints
from tests.helpers import each, make, planted

KERNEL_LEARNERS = [name for name, kind in LEARNERS.items() if issubclass(kind, KernelLearner)]


@pytest.mark.parametrize("learner", [MISVMBag(), milgpu.BagSearchCV(SIL(), [{"C": 1}, {"C": 30, "gamma": 0.1}], cv=3)])
@pytest.mark.cpu
def test_folds_that_overlap_give_the_scores_of_folds_in_turn(learner, monkeypatch):
    data = planted(40)
    scores = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        folds = milgpu.cross_validate(learner, data, cv=4).folds
        scores.append(np.concatenate([fold.scores["instance"] for fold in folds]))
    np.testing.assert_allclose(*scores, atol=1e-12)


@pytest.mark.parametrize(("megabytes", "at_once"), [(1024, 3), (4, 2), (1, 1)])
def test_as_many_folds_overlap_as_threads_and_memory_allow_and_they_share_the_budget(megabytes, at_once, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setenv("MILGPU_MEMORY_MB", str(megabytes))
    together = threading.Barrier(at_once, timeout=20)
    budgets = []

    class Watched(SIL):
        def fit_batch(self, *arguments):
            budgets.append(memory_budget(torch.device("cpu")))
            together.wait()
            return super().fit_batch(*arguments)

    bags = np.random.default_rng(0).normal(size=(24, 10, 3))  # 240 instances take 1.9 MB
    fits = fit_jobs(list(bags), [Job(Watched(C, device="cpu"), np.arange(24), np.arange(24) % 2) for C in range(1, 7)])
    assert next(fits).model.C == 1
    assert budgets == [megabytes * 2**20 // at_once] * at_once
    assert [fit.model.C for fit in fits] == [2, 3, 4, 5, 6]


def test_a_stop_loses_only_the_folds_that_were_running(tmp_path, monkeypatch, each_device):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    data = planted(36)
    search = milgpu.BagSearchCV(SIL(), [{"C": 1}, {"C": 30}], cv=3)
    unbroken = milgpu.cross_validate(search, data, 6)
    fit_batch = SIL.fit_batch
    searches = itertools.count(1)

    def stop_at_the_fifth_search(self, bags, tasks):
        is_search = len(tasks) == 6  # two candidates on three folds; a refit with its cuts has another number
        if is_search and next(searches) == 5:
            raise KeyboardInterrupt
        return fit_batch(self, bags, tasks)

    monkeypatch.setattr(SIL, "fit_batch", stop_at_the_fifth_search)
    with pytest.raises(KeyboardInterrupt), checkpoints.keeping(tmp_path):
        milgpu.cross_validate(search, data, 6)
    assert len(list(tmp_path.glob("fold-*"))) == 4
    with checkpoints.keeping(tmp_path):
        assert milgpu.cross_validate(search, data, 6).metrics == unbroken.metrics


def searched(learner):
    return milgpu.BagSearchCV(learner, [{}], cv=2)


def folds_kept_before_each_batch(learner, n_folds, folder, monkeypatch):
    """The distinct numbers of saved folds that a stop in one of the device's batches would leave."""
    kept = set()
    by_pool = overlap.overlapped

    def watched(fit, *arguments):
        return by_pool(lambda jobs: kept.add(len(list(folder.glob("fold-*")))) or fit(jobs), *arguments)

    monkeypatch.setattr("milgpu.fitting.steps.overlapped", watched)
    with checkpoints.keeping(folder):
        milgpu.cross_validate(learner, planted(30), n_folds)
    return sorted(kept)


@pytest.mark.parametrize("name", each(KERNEL_LEARNERS))
def test_a_device_saves_the_folds_of_each_stage_before_the_next(name, accelerator, tmp_path, monkeypatch):
    search = searched(make(name, device=accelerator))
    assert folds_kept_before_each_batch(search, 5, tmp_path, monkeypatch) == [0, 1, 2, 4]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda learner: learner,
        lambda learner: MIEnsemble(learner, members=2, threshold=None),
        lambda learner: searched(MIEnsemble(learner, members=2, threshold=None)),
        pytest.param(lambda learner: MIEnsemble(searched(learner), members=2), marks=pytest.mark.slow),
        pytest.param(lambda learner: Calibrated(searched(learner), cv=2), marks=pytest.mark.slow),
        pytest.param(lambda learner: Thresholded(searched(learner), cv=2), marks=pytest.mark.slow),
    ],
)
def test_the_stages_hold_inside_any_wrapper(wrap, accelerator, tmp_path, monkeypatch):
    kept = folds_kept_before_each_batch(wrap(SIL(device=accelerator, threshold=None)), 5, tmp_path, monkeypatch)
    assert kept[:3] == [0, 1, 2]
    assert kept[-1] == 4


def test_the_stages_grow_to_a_limit_and_only_saved_folds_on_a_device_have_them(accelerator, tmp_path, monkeypatch):
    stages = []

    def watched(bags, jobs):
        stages.append(list(jobs))
        return fit_jobs(bags, stages[-1])

    monkeypatch.setattr(overlap, "MOST_UNSAVED", 3)
    monkeypatch.setattr(overlap, "fit_jobs", watched)
    for learner, sizes in [
        (SIL(device=accelerator, threshold=None), [1, 1, 2, 3, 3, 1]),
        (SIL(device="cpu", threshold=None), [11]),
        (make("ABMIL", device=accelerator, epochs=1), [11]),  # a stack has checkpoints of its own
    ]:
        stages.clear()
        with checkpoints.keeping(tmp_path):
            milgpu.cross_validate(learner, planted(30), 11)
        assert list(map(len, stages)) == sizes
