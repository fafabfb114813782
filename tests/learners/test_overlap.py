import threading

import numpy as np
import pytest
import torch

import milgpu
from milgpu.learners import SIL, MISVMBag
from milgpu.learners.base import Job, fit_jobs
from milgpu.runtime.device import memory_budget
from milgpu.storage import checkpoints
from tests.helpers import planted


@pytest.mark.parametrize("learner", [MISVMBag(), milgpu.BagSearchCV(SIL(), [{"C": 1}, {"C": 30, "gamma": 0.1}], cv=3)])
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
        def _fit_batch(self, *arguments):
            budgets.append(memory_budget(torch.device("cpu")))
            together.wait()
            return super()._fit_batch(*arguments)

    bags = np.random.default_rng(0).normal(size=(24, 10, 3))  # 240 instances take 1.9 MB
    fits = fit_jobs(list(bags), [Job(Watched(C, device="cpu"), np.arange(24), np.arange(24) % 2) for C in range(1, 7)])
    assert next(fits).model.C == 1
    assert budgets == [megabytes * 2**20 // at_once] * at_once
    assert [fit.model.C for fit in fits] == [2, 3, 4, 5, 6]


def test_a_stop_loses_only_the_folds_that_were_running(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    data = planted(36)
    search = milgpu.BagSearchCV(SIL(), [{"C": 1}, {"C": 30}], cv=3)
    unbroken = milgpu.cross_validate(search, data, 6)
    fit_batch = SIL._fit_batch
    searches = []

    def stop_at_the_fifth_search(self, bags, y, tasks):
        if len(tasks) == 6:  # two candidates on three folds; a refit with its cuts has another number
            searches.append(None)
            if len(searches) == 5:
                raise KeyboardInterrupt
        return fit_batch(self, bags, y, tasks)

    monkeypatch.setattr(SIL, "_fit_batch", stop_at_the_fifth_search)
    with pytest.raises(KeyboardInterrupt), checkpoints.keeping(tmp_path):
        milgpu.cross_validate(search, data, 6)
    assert len(list(tmp_path.glob("fold-*"))) == 4
    with checkpoints.keeping(tmp_path):
        assert milgpu.cross_validate(search, data, 6).metrics == unbroken.metrics
