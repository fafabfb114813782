"""The CUDA tests, then the benchmarks, within a time limit. A step that fails or runs out of time is a row too."""

import argparse
import importlib
import signal
import subprocess
import sys
import time
import traceback

import torch

from benchmarks.tools import Row, Settings, table
from milgpu.device import describe_device, resolve_device
from milgpu.errors import InputError

TESTS = (
    "tests/test_bags.py",
    "tests/nn",
    "tests/solvers",
    "tests/learners",
    "tests/training",
)  # the rest need more packages
TEST_SECONDS = 180
SUITE_SECONDS = {"search": 110, "deep": 70, "alternating": 50, "large": 55}


def _tests(selection: str) -> tuple[Row, bool]:
    start, command = time.perf_counter(), [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", selection, *TESTS]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=TEST_SECONDS)
    except subprocess.TimeoutExpired:
        return Row("tests", selection, TEST_SECONDS, None, "FAILED: out of time"), False
    lines = (done.stdout or done.stderr).strip().splitlines()
    if done.returncode:
        print(done.stdout, done.stderr, file=sys.stderr)
    return Row("tests", selection, time.perf_counter() - start, None, lines[-1]), done.returncode == 0


def _out_of_time(*_: object) -> None:
    raise TimeoutError("out of time")


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu makes it a dry run")
    try:
        device = resolve_device(parser.parse_args().device)
    except InputError as error:
        sys.exit(f"error: {error}")
    row, passed = _tests("cuda")
    rows = [row]
    signal.signal(signal.SIGALRM, _out_of_time)
    for suite, seconds in SUITE_SECONDS.items():
        start = time.perf_counter()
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
    print(f"{describe_device(device)}, torch {torch.__version__}\n{table(rows)}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
