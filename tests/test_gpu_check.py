import math
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks import device_jobs, gpu_check, tools
from benchmarks.__main__ import SUITES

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
    row, passed = gpu_check.run_python("tests", ["-m", "pytest", "-v", str(tmp_path)], seconds=10)
    assert not passed
    assert row.note.startswith("FAILED, out of time: 1 failed")
    assert "assert (6 * 7) == 41" in capsys.readouterr().err


def fail_first_and_hang_last(number, device):
    if (number, device) == (0, "cpu:0"):
        raise RuntimeError("illegal memory access")
    time.sleep(600 * (number == 2))
    return {"cpu:0": 2.0, "cpu": 6.0}[device], "done"


@pytest.mark.slow
def test_a_failed_job_keeps_the_others_rows_and_the_deadline_holds(monkeypatch):
    jobs = [device_jobs.Job(title, None, on_cpu=title != "c") for title in "abcde"]
    steps = gpu_check.time_jobs("cpu:0", time.monotonic() + 300, jobs, fail_first_and_hang_last)
    found = [next(steps) for _ in range(4)]
    monkeypatch.setattr(gpu_check, "JOB_SECONDS", 0.1)
    found.append(next(steps))
    monkeypatch.setattr(gpu_check, "time", SimpleNamespace(monotonic=lambda: math.inf))
    found += steps
    assert [(row.workload, row.contender, row.seconds, row.ours, passed) for row, passed in found] == [
        ("a", "cpu:0", None, None, False),
        ("a", "cpu", 6.0, None, True),
        ("b", "cpu:0", 2.0, 2.0, True),
        ("b", "cpu", 6.0, 2.0, True),
        ("c", "cpu:0", None, None, False),
        ("d", "", None, None, True),
    ]
    assert "illegal memory access" in found[0][0].note


def test_every_suite_that_uses_a_device_has_a_job():
    assert {job.title.partition(":")[0] for job in device_jobs.JOBS} == set(SUITES) - {
        "reading",
        "rare",
        "labels",
        "baseline",
        "auto",
        "tenfold",
        "extraction",
        "statistics",
        "cuts",
    }


def test_without_pooch_or_data_a_benchmark_gets_generated_bags(monkeypatch):
    monkeypatch.delenv("MILGPU_DATA", raising=False)
    monkeypatch.setitem(sys.modules, "pooch", None)
    name, data = tools.load("musk1")
    assert (name, data.bags.n_features) == ("generated (musk1's shape)", 166)


@pytest.mark.slow
def test_the_checks_own_tests_and_suites_import_without_hydra_pooch_or_openpyxl():
    script = f"""
import os, sys, pytest
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # an installed Hydra brings a plugin
sys.modules.update(dict.fromkeys(["hydra", "omegaconf", "pooch", "openpyxl"]))
import benchmarks.gpu_check
sys.exit(pytest.main(["-q", "-k", "slides_are_streamed", *{gpu_check.TESTS}]))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
