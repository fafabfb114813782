import importlib

import numpy as np
import pytest

from benchmarks import peers, search, tools
from benchmarks.__main__ import SUITES
from milgpu.learners import SIL, SmMIL
from tests.helpers import planted


def test_the_summary_has_geometric_means_and_the_worst_case():
    *tasks, whole = search.summary({"easy": [2.0, 8.0], "hard": [1.0, 16.0], "other": [32.0, 32.0]})
    assert tasks[0].note == "4.0 times milgpu's time in geometric mean, from 2.0 to 8.0"
    assert whole.note == "8.0 times milgpu's time in geometric mean, from 1.0 to 32.0; worst on hard"
    assert tools.table([whole]).splitlines()[1].endswith(whole.note)


@pytest.mark.filterwarnings("ignore::milgpu.runtime.errors.ConstantScoresWarning")
def test_a_peer_does_the_same_search():
    data = planted(40, shift=1.5)
    _, ours = search.ours(SIL(), data, seed=0, repeats=1)
    assert np.median(np.abs(peers.precomputed(data, seed=0) - ours)) < 0.005


def test_a_peer_that_is_out_of_time_says_so():
    theirs = peers.precomputed(planted(40), seed=0, limit=0.0)
    assert peers.agreement(theirs, np.ones(20)) == "stopped with 20 of 20 candidates left"


@pytest.mark.parametrize("suite", SUITES)
def test_a_suite_can_be_started(suite):
    assert callable(importlib.import_module(f"benchmarks.{suite}").run)


def test_only_the_learner_that_needs_positions_gets_them():
    data = planted(10)
    assert tools.as_needed_by(SmMIL(), data).coords.shape == (data.bags.n_instances, 1)
    assert tools.as_needed_by(SIL(), data).coords is None
