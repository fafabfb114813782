import logging
import math
import os
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks import device_jobs, gpu_check, tools
from benchmarks.device_jobs import Job, Timing
from benchmarks.gpu_check import Result
from milgpu.runtime.compiling import LaunchError, launching
from milgpu.training import graphs

ONE_OF_EACH_KIND = {getattr(job.prepare, "func", job.prepare): job for job in device_jobs.FIRST}
OF_EACH_LEARNER = [job for job in device_jobs.OTHERS if "5 folds" in job.title]
SLOW_TESTS = """
import time

def test_first():
    assert 6 * 7 == 41

def test_second():
    time.sleep(600)
"""


@pytest.mark.slow
def test_a_timeout_keeps_the_failures_found_before_it(tmp_path, capsys):
    (tmp_path / "test_slow.py").write_text(SLOW_TESTS)
    result = gpu_check.run_tests([str(tmp_path)], seconds=10)
    assert result.failed
    assert result.note.startswith("FAILED, out of time: 1 failed")
    assert "assert (6 * 7) == 41" in capsys.readouterr().err


@pytest.mark.slow
def test_a_timeout_without_a_failure_fails_nothing(tmp_path):
    (tmp_path / "test_slow.py").write_text(SLOW_TESTS.replace("41", "42"))
    result = gpu_check.run_tests([str(tmp_path)], seconds=10)
    assert not result.failed
    assert result.note.startswith("unfinished")


@pytest.mark.parametrize(("warm_up", "runs"), [(1.0, [0.5, 0.5]), (0.1, [0.05, 0.5])])
def test_the_time_is_that_of_a_run_after_the_jobs_own_warm_up(warm_up, runs):
    scales = []

    def prepare(device, scale):
        return lambda: scales.append(scale) or Timing(100.0 * len(scales), device)

    assert gpu_check.measure(Job("a", prepare, warm_up=warm_up), "cpu", 0.5, 60) == Result("a", "cpu", 200.0, "cpu")
    assert scales == runs


def triton_fails(device, scale):
    with pytest.raises(LaunchError), launching(gpu_check.resolve_device(device)):
        raise RuntimeError("no C compiler")
    return lambda: Timing(1.0, "done")


def graphs_fail(device, scale):
    graphs.Graphs(torch.device(device), [])._give_up(torch.OutOfMemoryError("full"))
    return lambda: Timing(1.0, "done")


def complaining(complain, message, device, scale):
    return lambda: complain(message) or Timing(1.0, "done")


@pytest.mark.parametrize(
    ("prepare", "note"),
    [
        (triton_fails, "FELL BACK: Triton cannot run"),
        (graphs_fail, "FELL BACK: CUDA graphs"),
        (
            partial(complaining, logging.getLogger("milgpu.a").warning, "the GPU ran out of memory"),
            "FELL BACK: the GPU",
        ),
        (partial(complaining, warnings.warn, "MIGraph gives every bag one score"), "done; with a warning"),
    ],
)
def test_a_fallback_fails_the_check_and_another_warning_does_not(prepare, note, no_failed_launch):
    result = gpu_check.measure(Job("a", prepare), "cpu", 1.0, 60)
    assert result.note.startswith(note)
    assert result.failed == note.startswith("FELL BACK")


def doing(what, device, scale):
    if what == "fail":
        raise RuntimeError("illegal memory access")
    if what == "die":
        os._exit(1)
    time.sleep(600 * (what == "dawdle"))
    return lambda: Timing(2.0, str(os.getpid()))


@pytest.mark.slow
def test_a_failed_job_loses_no_other_and_a_slow_one_is_stopped_in_its_process(monkeypatch):
    jobs = [Job(what, partial(doing, what), limit=0.5) for what in ("work", "dawdle", "work", "fail", "work", "die")]
    worker = gpu_check.Worker(1.0)
    monkeypatch.setattr(gpu_check, "START_SECONDS", 300)
    monkeypatch.setattr(gpu_check, "STOP_SECONDS", 4)
    first, slow, second, failed, third, dead = worker.results(jobs, "cpu", math.inf)
    assert first.note == second.note != third.note  # the processes
    assert (slow.seconds, slow.stopped_after, slow.failed) == (None, 0.5, False)
    assert [failed.failed, third.failed, dead.failed] == [True, False, True]
    assert "illegal memory access" in failed.note
    assert [result.note for result in worker.results(jobs[:2], "cpu", time.monotonic())] == ["no time"] * 2


def test_neither_the_tests_nor_the_cpu_take_the_time_of_the_cards_jobs(monkeypatch):
    """On a clock of its own, everything takes all the time that it is allowed."""
    now = 0.0
    started = []

    def use_up(worker, job, device, deadline):
        nonlocal now
        started.append((device, job.title))
        now = min(deadline, now + 2 * job.limit) + gpu_check.STOP_SECONDS
        return Result(job.title, device, 5.0, "")

    def run_tests(arguments, seconds):
        nonlocal now
        now += seconds + gpu_check.STOP_SECONDS
        return Result("tests", "", seconds, "")

    monkeypatch.setattr(gpu_check.time, "monotonic", lambda: now)
    monkeypatch.setattr(gpu_check.Worker, "_result", use_up)
    monkeypatch.setattr(gpu_check, "run_tests", run_tests)
    monkeypatch.setattr(gpu_check, "_python", lambda *_: warnings.catch_warnings())
    results = list(gpu_check.check("cuda:0", 1.0))
    assert now < 8 * 60 - 15
    assert {("cuda:0", device_jobs.OTHERS[0].title), ("cpu", device_jobs.FIRST[0].title)} <= set(started)
    jobs = [*device_jobs.FIRST, *device_jobs.OTHERS, *device_jobs.LAST]
    assert [result.title for result in results if result.device == "cuda:0"] == [job.title for job in jobs]


def timed(seconds, stopped_after=None):
    return Result("a", "", seconds, "", stopped_after=stopped_after)


@pytest.mark.parametrize(
    ("targets", "on_card", "on_cpu", "expected"),
    [
        ({"target": 0.7, "speedup": 2}, timed(0.6), timed(1.5), [True, True]),
        ({"target": 0.7, "speedup": 2}, timed(0.8), timed(1.5), [False, False]),
        ({"target": 0.7, "speedup": 2}, timed(0.6), None, [True, None]),
        ({}, timed(0.9), timed(0.1), []),
        ({}, timed(1.1), timed(1.0), [False]),
        ({}, timed(3.0), timed(None, 12), [True]),
        ({}, timed(20.0), timed(None, 12), [None]),
        ({"target": 4.0}, timed(None, 6), timed(2.0), [False, False]),
        ({"target": 4.0, "on_cpu": False}, timed(None), None, [None]),
    ],
)
def test_a_target_is_met_or_missed_only_where_the_times_tell(targets, on_card, on_cpu, expected):
    job = Job("a", None, **targets)
    assert [is_met for _, is_met in gpu_check.verdict(job, on_card, on_cpu)] == expected
    report = gpu_check.report([on_card, *filter(None, [on_cpu])], [job])
    assert ("missed a target for an H100: a" in report) == (False in expected)


@pytest.mark.slow
@pytest.mark.parametrize("job", [*ONE_OF_EACH_KIND.values(), *OF_EACH_LEARNER], ids=lambda job: job.title)
def test_a_job_runs_without_public_data(job, monkeypatch, tmp_path):
    monkeypatch.setattr(device_jobs, "SLIDES", 16)
    monkeypatch.setattr(device_jobs, "FEWEST_BAGS", 20)
    monkeypatch.setenv("MILGPU_DATA", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    timing = job.prepare("cpu", gpu_check.DRY_RUN_SCALE / 4)()
    assert timing.seconds > 0
    assert "nan" not in timing.outcome


def test_without_pooch_or_data_a_benchmark_gets_generated_bags(monkeypatch):
    monkeypatch.delenv("MILGPU_DATA", raising=False)
    monkeypatch.setitem(sys.modules, "pooch", None)
    name, data = tools.load("musk1")
    assert (name, data.bags.n_features) == ("generated (musk1's shape)", 166)


@pytest.mark.slow
def test_the_check_and_its_tests_start_without_the_packages_that_a_cards_machine_may_lack():
    script = f"""
import os, sys, pytest
from tests.conftest import MAY_BE_ABSENT
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # an installed Hydra brings a plugin
sys.modules.update(dict.fromkeys([*MAY_BE_ABSENT, "openslide", "rdkit", "sksurv"]))
import benchmarks.gpu_check
sys.exit(pytest.main(["-q", "--collect-only", *{gpu_check.pytest_arguments(has_card=False)}]))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "test_a_device_gives_the_cpus_scores[pretend-SIL]" in done.stdout
