"""Replayed steps give the models of the plain loop on the CPU. Without a card, a tape stands in for a CUDA graph."""

import itertools
import warnings
from collections import Counter
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import milgpu
from milgpu.core import uploads
from milgpu.learners.base import Job, fit_jobs
from milgpu.storage import checkpoints
from milgpu.training import device_stack, graphs
from milgpu.training.device_stack import DeviceStack
from milgpu.training.stack import Stack
from milgpu.training.trainer import Trainer
from tests.helpers import each, needles, with_target
from tests.training.test_stacks import DATA, EVERY, STACKED, VARIANTS, in_the_loop, small, unlike_jobs


@pytest.fixture
def graphed(accelerator, monkeypatch):
    """The device, and how many steps have been captured and replayed on it. Steps have several widths."""
    tally = SimpleNamespace(device=accelerator, captures=0, replays=0)
    recorder_for = graphs.recorder_for

    def counting_recorder(device):
        record = recorder_for(device)

        def counted(step):
            tally.captures += 1
            replay = record(step)
            return lambda: (setattr(tally, "replays", tally.replays + 1), replay())

        return counted

    monkeypatch.setattr(graphs, "recorder_for", counting_recorder)
    monkeypatch.setattr(device_stack, "LEAST_ROWS", 0)
    return tally


def on(device, job):
    return replace(job, learner=job.learner.with_params({"device": device}))


def assert_replays_give_the_loops_models(graphed, jobs, bags=DATA.bags, in_memory=None):
    models = [fit.model for fit in fit_jobs(bags, [on(graphed.device, job) for job in jobs])]
    assert graphed.replays > graphed.captures > 0
    for model, job in zip(models, jobs, strict=True):
        assert_equal(model, in_the_loop(job, in_memory or bags))
    return models


def assert_equal(found, expected):
    np.testing.assert_allclose(found.history_, expected.history_, atol=1e-12, rtol=0)
    for name, weights in expected.weights_.items():
        np.testing.assert_allclose(found.weights_[name], weights, atol=1e-12, rtol=0, err_msg=name)


def jobs_for(name, labels=DATA.labels, **changes):
    """The decay gives a true gradient to the bias of a softmax's logits. Adam would follow its rounding otherwise."""
    jobs = unlike_jobs(small(name, weight_decay=0.01, **changes), labels)
    return [replace(job, learner=job.learner.with_params({"lr": min(job.learner.lr, 0.05)})) for job in jobs]


@pytest.mark.parametrize(("name", "changes", "classes"), each(VARIANTS, quick=["ABMIL", "CLAM", "DSMIL"]))
def test_every_stacked_network(name, changes, classes, graphed):
    assert_replays_give_the_loops_models(graphed, jobs_for(name, DATA.labels if classes == 2 else EVERY % 3, **changes))


@pytest.mark.parametrize("target", ["multilabel", "regression", "survival", "hazards"])
@pytest.mark.parametrize("name", each(STACKED))
def test_every_target_with_covariates(name, target, graphed):
    data = with_target(target.replace("hazards", "survival"), 36)
    bags = data.bags.with_covariates(np.sin(EVERY))
    learner = small(name, weight_decay=0.01, lr=0.003, **{"survival_loss": "hazards"} if target == "hazards" else {})
    whole = Job(learner, EVERY, data.labels)
    assert_replays_give_the_loops_models(graphed, [whole, whole.subset(EVERY[:25], seed=1)], bags)


@pytest.fixture
def slides(tmp_path):
    for number, x in enumerate(DATA.bags):
        np.save(tmp_path / f"{number:02}.npy", x.numpy())
    return milgpu.read(tmp_path, cache_mb=0).bags


@pytest.mark.parametrize("name", each(STACKED))
@pytest.mark.parametrize("changes", [{}, {"batch_size": 1, "epochs": 1}, {"max_instances": 12}, {"sample": 3}], ids=str)
@pytest.mark.parametrize("megabytes", ["0", "64"], ids=["streamed", "held"])
def test_slides_on_disk_whatever_the_memory(megabytes, changes, name, slides, graphed, monkeypatch):
    monkeypatch.setenv("MILGPU_MEMORY_MB", megabytes)
    monkeypatch.setattr(uploads, "PIECE_BYTES", 100)  # four rows
    assert_replays_give_the_loops_models(graphed, jobs_for(name, **changes)[:1], slides, DATA.bags)


@pytest.mark.parametrize("name", ["DSMIL", "CLAM"])
def test_bags_so_long_that_their_sums_take_two_levels(name, graphed):
    data = needles(6, 3, 500, features=5)
    learner = small(name, weight_decay=0.01, lr=0.003, batch_size=2, epochs=1, validation=0)
    assert_replays_give_the_loops_models(
        graphed, [Job(learner, np.arange(6), data.labels)], data.bags.to(None, torch.float64)
    )


def test_bags_in_memory_that_do_not_fit_the_device(graphed, monkeypatch):
    monkeypatch.setenv("MILGPU_MEMORY_MB", "0")
    monkeypatch.setattr(uploads, "PIECE_BYTES", 100)
    assert_replays_give_the_loops_models(graphed, jobs_for("ABMIL", max_instances=20)[:2])


def test_a_model_that_stops_early_causes_no_capture(graphed):
    jobs = jobs_for("ABMIL", epochs=12)
    jobs[2] = replace(jobs[2], labels=np.random.default_rng(0).permutation(DATA.labels))
    models = assert_replays_give_the_loops_models(graphed, jobs)
    assert len(models[2].history_) < 12 == len(models[0].history_)
    captures = graphed.captures
    graphed.captures = 0
    unstopped = [replace(job, learner=job.learner.with_params({"epochs": 12, "patience": 12})) for job in jobs]
    list(fit_jobs(DATA.bags, [on(graphed.device, job) for job in unstopped]))
    assert captures <= graphed.captures


def test_a_large_stack_is_made_anew_once_half_has_stopped(graphed, monkeypatch):
    monkeypatch.setattr(device_stack, "FEW_MODELS", 2)
    sizes = []
    monkeypatch.setattr("milgpu.training.fit.DeviceStack", lambda own: sizes.append(len(own)) or DeviceStack(own))
    jobs = [Job(small("Net", epochs=epochs), EVERY, DATA.labels) for epochs in (1, 2, 3, 4)]
    assert_replays_give_the_loops_models(graphed, jobs)
    assert sizes == [4, 2]


def test_no_graphs_are_freed_while_others_are_still_to_be_replayed(graphed, monkeypatch):
    events = []
    for name in ("__init__", "close"):

        def noted(*arguments, name=name, method=getattr(graphs.Graphs, name)):  # noqa: B008
            events.append(name)
            method(*arguments)

        monkeypatch.setattr(graphs.Graphs, name, noted)
    jobs = [Job(small("Net", hidden=(width,), epochs=width), EVERY, DATA.labels) for width in (3, 1, 2)]
    assert_replays_give_the_loops_models(graphed, jobs)
    assert events == ["__init__", "close"] * 3


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_resumed_checkpoint(on_disk, slides, graphed, tmp_path, monkeypatch):
    jobs = jobs_for("CLAM", epochs=4, max_instances=12 if on_disk else None)[: 1 if on_disk else None]
    bags = slides if on_disk else DATA.bags
    batches = Trainer.batches
    epochs = []

    def stopping(trainer):
        epoch = len(trainer.history)
        if epoch == 2 and 2 not in epochs:
            epochs.append(epoch)
            raise KeyboardInterrupt
        epochs.append(epoch)
        return batches(trainer)

    monkeypatch.setattr(Trainer, "batches", stopping)
    with checkpoints.keeping(tmp_path / "checkpoints", every=0):
        with pytest.raises(KeyboardInterrupt):
            list(fit_jobs(bags, [on(graphed.device, job) for job in jobs]))
        epochs[:] = [2]
        models = [fit.model for fit in fit_jobs(bags, [on(graphed.device, job) for job in jobs])]
    assert set(epochs) == {2, 3}
    for model, job in zip(models, jobs, strict=True):
        assert_equal(model, in_the_loop(job))


@pytest.fixture
def python_counter(monkeypatch):
    """A fault: each step's gradient depends on a count that the host keeps, and so that a replay repeats."""
    calls = itertools.count(1)
    descend = DeviceStack._descend
    monkeypatch.setattr(DeviceStack, "_descend", lambda self, gradient: descend(self, gradient * next(calls)))


@pytest.mark.usefixtures("python_counter")
def test_a_planted_python_counter_is_noticed(graphed):
    with pytest.raises(UserWarning, match="a replay differed"):
        assert_replays_give_the_loops_models(graphed, jobs_for("ABMIL"))


def test_and_one_that_the_first_replay_hides_fails_these_tests(graphed, monkeypatch):
    """The keys of the first epoch are baked in. Eager steps would be right."""
    first_keys = Stack._first_keys
    later_keys = device_stack.later_keys
    epoch = SimpleNamespace(number=0)

    def keys_less_the_epoch(stack):
        epoch.number = len(stack.trainers[0].history)
        return first_keys(stack) - epoch.number

    monkeypatch.setattr(Stack, "_first_keys", keys_less_the_epoch)
    monkeypatch.setattr(device_stack, "later_keys", lambda keys, rows: later_keys(keys + epoch.number, rows))
    jobs = jobs_for("ABMIL")[:1]
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_replays_give_the_loops_models(graphed, jobs)
    monkeypatch.setattr(graphs, "recorder_for", lambda device: None)
    assert_equal(next(fit_jobs(DATA.bags, [on(graphed.device, jobs[0])])).model, in_the_loop(jobs[0]))


def failing(step):
    step()
    raise RuntimeError("operation failed due to a previous error during capture")


def idle(step):
    return lambda: None


@pytest.mark.parametrize("fault", [failing, idle])
@pytest.mark.parametrize("sound_captures", [0, 2])
def test_a_bad_capture_leads_to_eager_steps_and_one_warning(fault, sound_captures, graphed, monkeypatch):
    recorder_for = graphs.recorder_for

    def faulty_recorder(device):
        record = recorder_for(device)
        return lambda step: record(step) if graphed.captures < sound_captures else fault(step)

    monkeypatch.setattr(graphs, "recorder_for", faulty_recorder)
    jobs = jobs_for("ABMIL")[:2]
    with warnings.catch_warnings(record=True, action="always") as caught:
        models = [next(fit_jobs(DATA.bags, [on(graphed.device, job)])).model for job in jobs]
    assert [str(warning.message).startswith("CUDA graphs cannot be used") for warning in caught] == [True]
    for model, job in zip(models, jobs, strict=True):
        assert_equal(model, in_the_loop(job))


@pytest.mark.parametrize("on_disk", [False, True])
def test_the_hosts_work_in_an_epoch_does_not_grow_with_its_steps(on_disk, slides, graphed, counting, monkeypatch):
    monkeypatch.setattr(device_stack, "LEAST_ROWS", 256)
    tallies = []
    epoch = Stack.epoch

    def counted(stack):
        with counting() as tally:
            tallies.append(tally)
            return epoch(stack)

    monkeypatch.setattr(Stack, "epoch", counted)
    for batch_size in (15, 2):
        learner = small("ABMIL", device=graphed.device, batch_size=batch_size, epochs=2, members=1 if on_disk else 2)
        learner.fit(slides if on_disk else DATA.bags, DATA.labels)
    _, few, _, many = tallies
    replays = [tally.launches.pop("replay") for tally in (few, many)]
    assert replays == [2 + 1, 15 + 3]  # 30 bags train, and 6 validate
    assert few.launches == many.launches
    assert few.operations - replays[0] == many.operations - replays[1]
    assert (few.uploads, few.waits) == (many.uploads, many.waits) == (4, 2)


@pytest.fixture
def cuda_calls(monkeypatch):
    """Mocks of what only a card has, which take the arguments that torch's own functions do, and note their order."""
    calls = mock.Mock()
    with ExitStack() as stack:
        for name in ("Stream", "current_stream", "graph_pool_handle", "empty_cache", "set_device"):
            calls.attach_mock(stack.enter_context(mock.patch.object(torch.cuda, name, mock.Mock())), name)
        graph = mock.create_autospec(torch.cuda.CUDAGraph, instance=True)
        calls.attach_mock(graph, "graph")
        monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
        for name in ("stream", "device"):
            monkeypatch.setattr(torch.cuda, name, lambda *given, name=name: nullcontext(getattr(calls, name)(*given)))
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**30, 2**31))
        for name in ("memory_reserved", "memory_allocated"):
            monkeypatch.setattr(torch.cuda, name, lambda device: 0)
        monkeypatch.setattr(graphs, "_failed", set())
        monkeypatch.setattr(graphs, "_of_thread", SimpleNamespace())
        monkeypatch.setattr(uploads, "_copy_stream", uploads._copy_stream.__wrapped__)
        monkeypatch.setenv("MILGPU_MEMORY_MB", "1")
        yield calls


@pytest.mark.cpu
def test_the_order_of_a_capture_is_the_one_that_ran_on_a_card(cuda_calls):
    total = torch.zeros(1)
    cuda_calls.step.side_effect = lambda: total.add_(not cuda_calls.graph.capture_begin.called)
    cuda_calls.graph.replay.side_effect = lambda: total.add_(1)
    runner = graphs.Graphs(torch.device("cuda", 0), [total])
    with runner.running():
        assert not torch.autograd.is_multithreading_enabled()
        for _ in range(2):
            runner.run("key", cuda_calls.step)
    assert total == 2
    assert [name for name, *_ in cuda_calls.mock_calls] == [
        *("graph_pool_handle", "Stream", "current_stream", "Stream().wait_stream", "device", "stream"),
        *("step", "empty_cache", "graph.capture_begin", "step", "graph.capture_end", "graph.replay"),
        *("graph.replay", "current_stream().wait_stream"),
    ]
    pool = cuda_calls.graph_pool_handle.return_value
    cuda_calls.graph.capture_begin.assert_called_once_with(pool, capture_error_mode="thread_local")


@pytest.mark.cpu
def test_a_capture_that_cuda_rejects_is_cleaned_up_and_its_cause_is_named(cuda_calls, monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", cuda_calls.end_pool, raising=False)
    runner = graphs.Graphs(torch.device("cuda", 0), [torch.zeros(1)])
    monkeypatch.setattr(torch, "zeros", cuda_calls.zeros)
    cuda_calls.step.side_effect = [None, RuntimeError("the cause"), None]
    cuda_calls.graph.capture_end.side_effect = [RuntimeError("a previous error"), None]
    with pytest.warns(UserWarning, match="the cause"):
        runner.run("key", cuda_calls.step)
    runner.run("key", cuda_calls.step)
    names = [name for name, *_ in cuda_calls.mock_calls]
    assert names[-6:] == ["graph.capture_end", "end_pool", "graph.capture_begin", "zeros", "graph.capture_end", "step"]


def test_an_upload_waits_until_its_memory_is_free_and_takes_a_stream_of_its_own(cuda_calls):
    destination = torch.zeros(3, 2)
    is_untouched = []
    event = cuda_calls.current_stream.return_value.record_event.return_value
    event.synchronize.side_effect = lambda: is_untouched.append(not destination.any())
    (arrived,) = uploads.uploaded([(destination, lambda buffer: [buffer.fill_(7)])], torch.device("cuda", 0))
    assert is_untouched == [True]
    assert arrived.eq(7).all()
    cuda_calls.Stream.assert_called_once_with(torch.device("cuda", 0), priority=-1)
    assert Counter(name for name, *_ in cuda_calls.mock_calls)["stream"] == 1
