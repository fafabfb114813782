"""No kernel lacks a barrier, and none of its barriers could be deleted unnoticed."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from milgpu import Bags
from milgpu.solvers.kernels import Gram, Kernel
from milgpu.solvers.logistic.losses import LINKS, SoftmaxLoss
from milgpu.solvers.svm.gpu import rounds
from milgpu.solvers.svm.gpu.state import Features, State
from tests.solvers.problems import noisy, whole_part
from tests.solvers.triton_device import ON_CARD

pytest.importorskip("triton")
from milgpu.solvers.logistic import triton_kernels as logistic_kernels
from milgpu.solvers.svm.gpu import triton_kernels as svm_kernels
from tests.solvers.barriers import barriers, logged_events, races

pytestmark = pytest.mark.skipif(ON_CARD, reason="with a card, Triton's interpreter is off")


def launch_svm_kernels():
    """Two rounds on a stored matrix, and one from the points."""
    _, y, points = noisy(12)
    part = whole_part([Gram(points, Kernel("rbf", 0.3))], y, 1.0)
    stored = rounds.StoredRounds([part])
    state = State.of([part], 32)
    svm_kernels.run_stored(state, [0], stored.matrices, [10_000])
    assert state.counts[0, 1] > len(y)

    state = State.of([part], 64)
    features = Features.of(part.batch.grams)
    first = torch.tensor([0])
    svm_kernels.choose(state, first, len(y))
    svm_kernels.compute_blocks(state, first, features)
    svm_kernels.solve_sets(state, first)
    svm_kernels.update(state, first, features)


def launch_logistic_kernels():
    """Each loss on a bag of several chunks, and a step with several strips."""
    bags = Bags(torch.zeros(23, 1), [20, 3])
    for kind in LINKS:
        loss = kind(bags, np.array([True, False]), *[3.5] * (kind is SoftmaxLoss))
        logistic_kernels.expand(loss, torch.zeros(1, 23).double(), torch.ones(1, 2).double())

    def filled(value, *shape):
        return torch.full((1, *shape), value, dtype=torch.float64)

    state = SimpleNamespace(
        **{name: filled(1.0, 20) for name in ("theta", "gradient", "penalty")},
        **{name: filled(1.0) for name in ("value", "decrement", "share", "scale")},
        direction=filled(-1.0, 20),
        store=torch.eye(20, dtype=torch.float64)[None],
    )
    goals = filled(1.0, 4)
    logistic_kernels.take_step(state, goals, logistic_kernels.try_step(state, goals), filled(0.0), filled(0.0, 20))


@pytest.mark.parametrize(
    ("launch", "kernels"),
    [(launch_svm_kernels, svm_kernels), (launch_logistic_kernels, logistic_kernels)],
    ids=["svm", "logistic"],
)
def test_no_accesses_race_but_some_would_without_any_one_barrier(launch, kernels, monkeypatch):
    events = logged_events(monkeypatch)
    launch()
    assert races(events) == set()
    sources = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("triton_*.py"))
    assert len(barriers(events)) == sources.count("tl.debug_barrier()")
    assert [place for place in barriers(events) if not races(events, deleted=place)] == []
