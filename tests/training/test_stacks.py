"""A network learns the same in a stack as alone. The loop, with torch's own layers and Adam, is the oracle."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

import milgpu
from milgpu import BagSearchCV, InputError, nn
from milgpu.learners.base import Job, fit_jobs
from milgpu.nn.aggregators import AGGREGATORS
from milgpu.runtime import monitor
from milgpu.storage import checkpoints
from milgpu.training import device_stack
from milgpu.training import fit as training
from milgpu.training.eager import EagerSteps
from milgpu.training.stack import Stack
from milgpu.training.trainer import Trainer
from tests.helpers import make, planted
from tests.training.test_device import Operations, Waits

STACKED = ["Net", "SILNet", "ABMIL", "Conjunctive", "DSMIL", "CLAM"]
DATA = planted(36)
EVERY = np.arange(36)


def small(name, **changes):
    own = {} if name.endswith("Net") else {"attention_width": 5}
    shared = {"hidden": (9, 6), "epochs": 3, "batch_size": 7, "dropout": 0.3, "device": "cpu", "threshold": None}
    return make(name, **shared | own | changes)


def unlike_jobs(learner, labels=DATA.labels, pool=None):
    """They differ in all that the models of one stack may differ in, and in their numbers of steps."""
    whole = Job(learner, EVERY, labels, pool=pool)
    second = learner.with_params({"lr": 0.05, "weight_decay": 0.1, "validation": 0, "scale": "minmax", "epochs": 2})
    third = learner.with_params({"dropout": learner.dropout / 3, "class_weight": "balanced", "patience": 1, "lr": 0.2})
    return [
        whole.subset(EVERY[:30], seed=1),
        replace(whole, learner=second).subset(EVERY[22:], seed=2),
        replace(whole, learner=third, weights=np.linspace(0, 2, 36), groups=EVERY // 2),
        replace(whole, learner=learner.with_params({"dropout": 0.0})).subset(EVERY[5:26]),
    ]


@contextmanager
def without_stacks():
    """Inside, networks train as plain torch modules. It fails unless one has, and no stack was made."""
    with (
        mock.patch.object(training, "can_stack", return_value=False),
        mock.patch.object(Stack, "__init__", side_effect=AssertionError("a stack was made")),
        mock.patch.object(EagerSteps, "train", autospec=True, side_effect=EagerSteps.train) as train,
    ):
        yield
    assert train.called


def in_the_loop(job, bags=DATA.bags):
    with without_stacks():
        (fit,) = fit_jobs(bags, [job])
        return fit.model


def assert_same(found, expected, atol=1e-9):
    np.testing.assert_allclose(found.history_, expected.history_, atol=atol)
    np.testing.assert_array_equal(found.best_epoch_, expected.best_epoch_)
    assert list(found.weights_) == list(expected.weights_)
    np.testing.assert_allclose(found.instance_scores(DATA.bags), expected.instance_scores(DATA.bags), atol=atol)
    np.testing.assert_allclose(found.decision_function(DATA.bags), expected.decision_function(DATA.bags), atol=atol)


@pytest.fixture
def stacks(monkeypatch):
    """The number of models in each stack that is made. There is one thread, so that it is known."""
    sizes = []
    make_stack = Stack.__init__
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(
        Stack, "__init__", lambda self, own, *rest: sizes.append(len(own)) or make_stack(self, own, *rest)
    )
    return sizes


@pytest.fixture
def padded(monkeypatch):
    """The form that a GPU takes, on the CPU."""
    monkeypatch.setattr(training, "_fit_on_host", training._fit_on_device)


VARIANTS = [
    *((name, {}, classes) for name in STACKED for classes in (2, 3)),
    ("ABMIL", {"gated": False}, 2),
    ("ABMIL", {"hidden": ()}, 2),
    ("CLAM", {"multi_branch": True, "subtyping": True, "k": 1}, 3),
    ("Net", {"scorer": "linear"}, 2),
    *(("Net", {"aggregator": aggregator}, 2) for aggregator in AGGREGATORS if aggregator != "logsumexp"),
]


@pytest.mark.parametrize(("name", "changes", "classes"), VARIANTS)
def test_a_stack_gives_the_loops_models(name, changes, classes, stacks):
    jobs = unlike_jobs(small(name, **changes), DATA.labels if classes == 2 else EVERY % 3)
    models = [fit.model for fit in fit_jobs(DATA.bags, jobs)]
    assert stacks[0] == 4 > stacks[-1]
    for model, job in zip(models, jobs, strict=True):
        assert_same(model, in_the_loop(job))


def test_so_it_does_in_float32_on_threads_and_where_some_batches_take_the_fused_layers(monkeypatch):
    monkeypatch.setattr(nn.scorers, "FEWEST_FUSED_ROWS", 27)
    monkeypatch.setattr(training, "PYTHON_WORK", 1)
    threads = torch.get_num_threads()
    jobs = unlike_jobs(small("ABMIL", precision="float32"), pool=EVERY)
    torch.set_num_threads(2)
    try:
        models = [fit.model for fit in fit_jobs(DATA.bags, jobs)]
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
    for model, job in zip(models, jobs, strict=True):
        assert_same(model, in_the_loop(job), atol=1e-3)


@pytest.mark.parametrize("name", STACKED)
def test_the_padded_form_gives_the_loops_models(name, padded):
    jobs = unlike_jobs(small(name), EVERY % 3 if name == "DSMIL" else DATA.labels)
    for fit, job in zip(list(fit_jobs(DATA.bags, jobs)), jobs, strict=True):
        assert_same(fit.model, in_the_loop(job))


@pytest.mark.parametrize("members", [1, 2])
@pytest.mark.parametrize("name", STACKED)
def test_in_mixed_precision_it_stays_near_float32(name, members, padded, monkeypatch):
    monkeypatch.setattr("milgpu.learners.deep.learner.has_fast_bfloat16", lambda device: True)
    monkeypatch.setattr(device_stack, "LEAST_ROWS", 0)
    bags = DATA.bags.with_covariates(np.sin(EVERY))
    learner = small(name, members=members, epochs=1, lr=0.001)
    mixed, exact = (learner.with_params({"precision": own}).fit(bags, DATA.labels) for own in ("auto", "float32"))
    assert 0 < np.abs(mixed.history_ - exact.history_).max() < 0.02


def test_the_padded_form_learns_in_mixed_precision(padded, monkeypatch):
    monkeypatch.setattr("milgpu.learners.deep.learner.has_fast_bfloat16", lambda device: True)
    result = milgpu.cross_validate(small("DSMIL", precision="auto", epochs=10, hidden=(16,)), DATA, 2)
    assert result.metrics["bag_auc_mean"] > 0.9


@pytest.mark.parametrize("name", STACKED)
def test_on_a_device_an_epoch_waits_once_and_its_operations_do_not_grow_with_the_models(name, accelerator, monkeypatch):
    monkeypatch.setattr(device_stack, "LEAST_ROWS", 0)  # the spare bags of few models would be long enough for chunks
    monkeypatch.setattr("milgpu.training.graphs.recorder_for", lambda device: None)
    counts = []
    epoch = Stack.epoch

    def counted(self):
        with Waits() as waits, Operations() as operations:
            losses = epoch(self)
        counts.append((waits.calls.total(), operations.calls))
        return losses

    monkeypatch.setattr(Stack, "epoch", counted)
    for members in (2, 6):  # so few bags that DSMIL takes the same branch
        widths = {} if name.endswith("Net") else {"attention_width": 64}
        learner = small(name, device=accelerator, members=members, epochs=1, validation=0, batch_size=4, **widths)
        learner.fit(DATA.bags[:8], DATA.labels[:8])
    assert counts[0] == counts[1]
    assert counts[0][0] == 1


@pytest.mark.parametrize(
    "name", ["ABMIL", *(pytest.param(name, marks=pytest.mark.slow) for name in STACKED if name != "ABMIL")]
)
def test_fifty_networks_take_the_launches_of_five_and_upload_once_an_epoch(name, pretend_device, counting, monkeypatch):
    monkeypatch.setattr(device_stack, "LEAST_ROWS", 0)
    monkeypatch.setattr("milgpu.training.graphs.recorder_for", lambda device: None)
    tallies = []
    epoch = Stack.epoch

    def counted(self):
        with counting() as tally:
            losses = epoch(self)
        tallies.append(tally)
        return losses

    monkeypatch.setattr(Stack, "epoch", counted)
    for members, batch_size in ((5, 12), (50, 12), (5, 3)):
        learner = small(name, device=pretend_device, members=members, epochs=1, validation=0, batch_size=batch_size)
        learner.fit(DATA.bags, DATA.labels)
    five, fifty, more_steps = tallies
    assert five.launches == fifty.launches
    assert five.uploads == fifty.uploads == more_steps.uploads == 3
    assert five.waits == fifty.waits == more_steps.waits == 1


def test_shapes_are_stacked_apart_and_the_fits_come_in_order(stacks):
    learners = [small("Net", hidden=hidden, epochs=1, validation=0) for hidden in [(4,), (5,), (4,), (5,), (4,)]]
    learners += [learners[0].with_params({"aggregator": nn.TopKAggregator(k)}) for k in np.array([1, 2, 1])]
    jobs = [Job(learner, EVERY, DATA.labels, seed=seed) for seed, learner in enumerate(learners)]
    jobs.append(replace(jobs[0], labels=EVERY % 3))
    models = [fit.model for fit in fit_jobs(DATA.bags, jobs)]
    assert stacks == [3, 2, 2, 1, 1]
    for model, job in zip(models, jobs, strict=True):
        assert_same(model, in_the_loop(job))


def test_jobs_are_taken_only_as_they_are_trained(stacks):
    taken = []
    job = Job(small("Net", epochs=1), EVERY, DATA.labels)
    next(fit_jobs(DATA.bags, (taken.append(seed) or replace(job, seed=seed) for seed in range(100))))
    assert stacks == [len(taken)] == [training.HOST_STACK]


class Halved(nn.MeanAggregator):
    def aggregate(self, s, bags):
        return super().aggregate(s, bags) / 2


@pytest.mark.parametrize(
    "changes",
    [
        {"encoder": lambda features: torch.nn.Sequential(torch.nn.Linear(features, 4), torch.nn.LayerNorm(4))},
        {"scorer": torch.nn.Linear(3, 1, bias=False)},
        {"aggregator": Halved()},
        {"aggregator": nn.LogSumExpAggregator(torch.nn.Parameter(torch.tensor(1.0)))},
        {"max_instances": 10},
        {"precision": "mixed"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_job_that_cannot_be_stacked_takes_the_loop_in_its_turn(changes, stacks):
    plain = Job(small("Net", epochs=1), EVERY, DATA.labels)
    other = replace(plain, learner=small("Net", epochs=1, **changes))
    models = [fit.model for fit in fit_jobs(DATA.bags, [plain, plain, other, plain])]
    assert stacks == [2, 1]
    assert_same(models[2], in_the_loop(other))


def test_large_and_lazy_bags_and_those_beyond_the_memory_budget_take_the_loop(stacks, tmp_path, monkeypatch):
    learner = small("Net", epochs=1, batch_size=2, validation=0)
    large = np.random.default_rng(0).normal(size=(4, 600, 3))
    learner.fit(list(large), [0, 1, 0, 1])
    for number, x in enumerate(large):
        np.save(tmp_path / f"{number}.npy", x[:5])
    learner.fit(milgpu.read(tmp_path, cache_mb=0).bags, [0, 1, 0, 1])
    monkeypatch.setenv("MILGPU_MEMORY_MB", "0")
    learner.fit(DATA.bags, DATA.labels)
    assert stacks == []


def test_the_memory_budget_limits_a_stack(stacks, monkeypatch):
    monkeypatch.setenv("MILGPU_MEMORY_MB", "1")
    milgpu.cross_validate(small("Net", hidden=(48, 48), epochs=1), DATA, 4)
    assert stacks == [2, 2]


def test_a_lone_network_with_much_work_has_all_the_threads_in_the_loop(stacks, monkeypatch):
    job = Job(small("Net"), EVERY, DATA.labels)
    (stacked,) = fit_jobs(DATA.bags, [job])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(training, "SHARED_WORK", 1)
    assert_same(next(fit_jobs(DATA.bags, [job])).model, stacked.model)
    assert stacks == [1]


def test_one_models_divergence_is_an_error():
    jobs = [Job(small("ABMIL", lr=lr, precision="float32"), EVERY, DATA.labels) for lr in (0.01, 1e30)]
    with pytest.raises(InputError, match=r"the loss was nan in epoch 1; lower lr"):
        list(fit_jobs(DATA.bags, jobs))


def test_each_curve_has_the_name_of_its_fold_and_member():
    class Curves(monitor.Monitor):
        def scalar(self, tag, value, step):
            points.setdefault(tag, []).append(value)

    points = {}
    jobs = [replace(job, name=f"fold_{number}") for number, job in enumerate(unlike_jobs(small("Net")))]
    jobs[3] = replace(jobs[3], learner=small("Net", members=2))
    with monitor.watch(Curves()):
        histories = [fit.model.history_ for fit in fit_jobs(DATA.bags, jobs)]
    names = ["fold_0", "fold_1", "fold_2", "fold_3/member_0", "fold_3/member_1"]
    assert len(points) == 4 * len(names)  # two losses, the learning rate and the norm
    for name, history in zip(names, [*histories[:3], *histories[3]], strict=True):
        np.testing.assert_array_equal([points[f"loss/training/{name}"], points[f"loss/validation/{name}"]], history.T)


@pytest.fixture
def epochs(monkeypatch):
    """The number of each epoch that a network begins. Setting `last` kills the run before that many have begun."""

    class Begun(list):
        last = None

    begun = Begun()
    batches = Trainer.batches

    def watched(trainer):
        if len(begun) == begun.last:
            raise KeyboardInterrupt
        begun.append(len(trainer.history))
        return batches(trainer)

    monkeypatch.setattr(Trainer, "batches", watched)
    return begun


def held_out(learner, folder):
    with checkpoints.keeping(folder, every=0):
        return milgpu.cross_validate(learner, DATA, 3).pooled("instance")[1]


@pytest.mark.parametrize("name", STACKED)
def test_a_killed_stack_ends_as_an_unbroken_one(name, epochs, stacks, tmp_path):
    learner = small(name, epochs=4)
    unbroken = held_out(learner, tmp_path)
    epochs.last = 12 + 7
    with pytest.raises(KeyboardInterrupt):
        held_out(learner, tmp_path)
    assert len(list(tmp_path.glob("fit-*"))) == 3
    epochs.clear()
    np.testing.assert_array_equal(held_out(learner, tmp_path), unbroken)
    assert epochs == [2, 2, 2, 3, 3, 3]
    assert not tmp_path.exists()


@pytest.mark.parametrize("stacked_first", [True, False])
def test_a_stack_and_the_loop_resume_each_others_checkpoints(stacked_first, epochs, tmp_path):
    learner = small("ABMIL", epochs=4, members=2)
    unbroken = held_out(learner, tmp_path)
    epochs.clear()
    epochs.last = 14 if stacked_first else 6
    with nullcontext() if stacked_first else without_stacks(), pytest.raises(KeyboardInterrupt):
        held_out(learner, tmp_path)
    epochs.clear()
    epochs.last = None
    with without_stacks() if stacked_first else nullcontext():
        np.testing.assert_allclose(held_out(learner, tmp_path), unbroken, atol=1e-9)
    assert len(epochs) == (12 if stacked_first else 18)


def test_a_stack_on_a_device_resumes(accelerator, epochs, tmp_path):
    learner = small("Net", device=accelerator, epochs=2, batch_size=12)
    unbroken = held_out(learner, tmp_path)
    epochs.last = 6 + 4
    with pytest.raises(KeyboardInterrupt):
        held_out(learner, tmp_path)
    epochs.clear()
    np.testing.assert_allclose(held_out(learner, tmp_path), unbroken, atol=1e-9)
    assert epochs == [1, 1, 1]


def test_a_finished_fold_leaves_the_checkpoints_of_the_rest_of_its_stack(epochs, tmp_path, monkeypatch):
    learner = small("Net")
    unbroken = held_out(learner, tmp_path)
    all_scores = type(learner).all_scores

    def only_the_first_fold(model, bags):
        if list(tmp_path.glob("fold-*")):
            raise KeyboardInterrupt
        return all_scores(model, bags)

    with monkeypatch.context() as patch:
        patch.setattr(type(learner), "all_scores", only_the_first_fold)
        with pytest.raises(KeyboardInterrupt):
            held_out(learner, tmp_path)
    assert sorted(path.name[:4] for path in tmp_path.iterdir()) == ["fit-", "fit-", "fold"]
    epochs.clear()
    np.testing.assert_array_equal(held_out(learner, tmp_path), unbroken)
    assert epochs == []


def test_a_nested_search_stacks_its_refits_unless_each_fold_is_to_be_kept(stacks, epochs, tmp_path):
    search = BagSearchCV(small("Net", epochs=1), [{"lr": 0.01 * k} for k in range(1, 6)], cv=2)
    unbroken = milgpu.cross_validate(search, DATA, 3).pooled("instance")[1]
    assert stacks == [10, 10, 10, 3]
    epochs.last = 33 + 25
    with pytest.raises(KeyboardInterrupt):
        held_out(search, tmp_path)
    assert len(list(tmp_path.glob("fold-*"))) == 2
    epochs.clear()
    np.testing.assert_allclose(held_out(search, tmp_path), unbroken, atol=1e-9)
    assert len(epochs) == 11
