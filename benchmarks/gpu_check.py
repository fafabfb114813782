"""Compiles, runs the device tests, then the benchmarks. A step that fails or runs out of time is a row too.

It needs no Hydra, pooch, openpyxl or public data: where a data set is absent, generated bags take its place.
"""

import argparse
import importlib
import signal
import subprocess
import sys
import tempfile
import time
import traceback

import torch

from benchmarks.tools import Row, Settings, machine, planted, table
from milgpu.learners import ABMIL, MICA, SIL, MIWrapper
from milgpu.runtime.device import resolve_device
from milgpu.runtime.errors import InputError

# The other tests need more packages, and no device.
TESTS = ("tests/core", "tests/nn", "tests/solvers", "tests/learners", "tests/training")
# These add up to less than 8 minutes.
COMPILE_SECONDS = 70
TEST_SECONDS = 150
REPORT_SECONDS = 10  # for an interrupted process to say what it has found
SUITE_SECONDS = {"search": 90, "deep": 60, "alternating": 40, "large": 40}


def compile_everything(device: str) -> None:
    """Fill the disk caches of numba and Triton, so that compiling does not count against the later steps."""
    data = planted(2000)
    assert data.labels is not None
    for where in dict.fromkeys((device, "cpu")):
        learners = (
            SIL(device=where),
            SIL(1e4, gamma=1e-3, device=where),  # ill-conditioned, so that it pivots
            MICA(device=where),
            ABMIL(epochs=1, batch_size=32, device=where),
            MIWrapper(device=where),
        )
        for learner in learners:
            learner.fit(data.bags, data.labels).decision_function(data.bags)


def run_python(step: str, arguments: list[str], seconds: float) -> tuple[Row, bool]:
    """Run Python in a new process, and say whether it passed. If not, its output is printed, after a timeout too."""
    start = time.perf_counter()
    timed_out = False
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments], stdout=log, stderr=subprocess.STDOUT, preexec_fn=_heed_interrupts
        )
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            timed_out = True
            _interrupt(process)
        log.seek(0)
        output = log.read().strip()
    passed = process.returncode == 0 and not timed_out
    note = output.rpartition("\n")[2].strip("= ")
    if not passed:
        print(output, file=sys.stderr)
        note = f"FAILED, out of time: {note}" if timed_out else f"FAILED: {note}"
    return Row(step, "", time.perf_counter() - start, None, note), passed


def _heed_interrupts() -> None:
    """A shell's background job ignores Ctrl-C, and so would its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _interrupt(process: subprocess.Popen[bytes]) -> None:
    """On Ctrl-C, pytest reports the failures so far."""
    process.send_signal(signal.SIGINT)
    try:
        process.wait(REPORT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _out_of_time(*_: object) -> None:
    raise TimeoutError("out of time")


def run_suite(suite: str, device: torch.device, seconds: int) -> tuple[list[Row], bool]:
    """The rows that a benchmark gives within its time, and whether it ran without an error."""
    rows = []
    passed = True
    start = time.perf_counter()
    signal.signal(signal.SIGALRM, _out_of_time)
    signal.alarm(seconds)
    try:
        for row in importlib.import_module(f"benchmarks.{suite}").run(Settings(str(device), quick=True)):
            rows.append(row)
    except TimeoutError:
        rows.append(Row(suite, "the rest", seconds, None, "out of time"))
    except Exception as error:  # noqa: BLE001  (it is printed, and fails the check once the rest has run)
        traceback.print_exc()
        rows.append(Row(suite, "the rest", time.perf_counter() - start, None, f"FAILED: {error!r:.80}"))
        passed = False
    signal.alarm(0)
    return rows, passed


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu makes it a dry run, with the tests on a pretend device")
    try:
        device = resolve_device(parser.parse_args().device)
    except InputError as error:
        sys.exit(f"error: {error}")

    script = f"from benchmarks.gpu_check import compile_everything; compile_everything({str(device)!r})"
    compiling, compiled = run_python("compiling", ["-c", script], COMPILE_SECONDS)
    selection = ["-m", "cuda"] if torch.cuda.is_available() else ["-k", "pretend"]
    testing, tested = run_python("tests", ["-m", "pytest", "-v", "--tb=short", *selection, *TESTS], TEST_SECONDS)

    rows = [compiling, testing]
    passed = compiled and tested
    for suite, seconds in SUITE_SECONDS.items():
        measured, ran = run_suite(suite, device, seconds)
        rows += measured
        passed = passed and ran
    print(f"{machine(device)}\n{table(rows)}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
