"""Compiles, tests the kernels and the rest of the device code, then times jobs on the device and on the CPU.

Each row is printed as soon as it is known. A step that fails or runs out of time is a row too, and the next one starts
in a new process. It needs no Hydra, pooch, openpyxl or public data: generated bags take an absent data set's place.
"""

import argparse
import multiprocessing
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.pool import Pool
from typing import Any

import torch

from benchmarks import device_jobs
from benchmarks.tools import Row, machine, planted, table
from milgpu.learners import ABMIL, MICA, MILR, SIL, MIWrapper, SILLogistic
from milgpu.runtime.device import resolve_device
from milgpu.runtime.errors import InputError

KERNEL_TESTS = ("tests/solvers/test_triton_svm.py", "tests/solvers/test_triton_logistic.py")
# The other tests need more packages, and no device.
TESTS = ("tests/core", "tests/nn", "tests/solvers", "tests/learners", "tests/training", "tests/data/test_streaming.py")

ALL_SECONDS = 465  # which leaves time to start and to end within 8 minutes
# The most for each step. What one leaves goes to the jobs.
COMPILE_SECONDS = 80
KERNEL_SECONDS = 70
TEST_SECONDS = 90
JOB_SECONDS = 25
START_SECONDS = 30  # of a new worker
REPORT_SECONDS = 10  # for an interrupted process to say what it has found


def compile_everything(device: str) -> None:
    """Fill the disk caches of numba and Triton, so that compiling does not count against the later steps."""
    device_jobs.insist_on_triton()
    small = planted(2000)
    large = planted(6000)  # on a GPU, its kernel matrix is never stored
    for where in dict.fromkeys((device, "cpu")):
        learners = (
            SIL(device=where),
            SIL(1e4, gamma=1e-3, device=where),  # ill-conditioned, so that it pivots
            MICA(device=where),
            SILLogistic(device=where),
            *(MILR(link=link, device=where) for link in ("noisy_or", "softmax", "mean")),
            ABMIL(epochs=1, batch_size=32, device=where),
            MIWrapper(device=where),
        )
        for learner, data in [*((learner, small) for learner in learners), (SIL(device=where), large)]:
            assert data.labels is not None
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


class Worker:
    """A process for one call after another. It is replaced after a failure, which may have left its GPU unusable."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._pool: Pool | None = None

    def start(self, seconds: float) -> None:
        """Start the process and its device, if they are not running, so that no call's time goes to that."""
        if self._pool is None:
            self._pool = multiprocessing.get_context("spawn").Pool(1)
            self.call(device_jobs.start, (self._device,), seconds)

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], seconds: float) -> Any:
        """The result. A call that takes too long, or whose process dies, raises `multiprocessing.TimeoutError`."""
        assert self._pool is not None
        try:
            return self._pool.apply_async(function, arguments).get(seconds)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the process, even in the middle of a kernel."""
        if self._pool:
            self._pool.terminate()
        self._pool = None


def _time_left(deadline: float, most: float) -> float:
    return max(0, min(most, deadline - time.monotonic()))


def time_jobs(
    device: str,
    deadline: float,
    jobs: list[device_jobs.Job] = device_jobs.JOBS,
    measure: Callable[[int, str], tuple[float, str]] = device_jobs.measure,
) -> Iterator[tuple[Row, bool]]:
    """A row for each job on the device, then one on the CPU, and whether it ran without an error.

    Parameters
    ----------
    device : str
    deadline : float
        On the clock of `time.monotonic`. The jobs that it cuts off are named in one last row.
    jobs : list of Job
    measure : callable
        From a job's number and a device to its seconds and its outcome.
    """
    worker = Worker(device)
    for number, job in enumerate(jobs):
        if time.monotonic() >= deadline:
            yield (
                Row(job.title, "", None, None, f"no time for this job and the {len(jobs) - number - 1} after it"),
                True,
            )
            break
        on_device = None
        for where in dict.fromkeys([device, "cpu"] if job.on_cpu else [device]):
            limit = _time_left(deadline, START_SECONDS)
            try:
                worker.start(limit)
                limit = _time_left(deadline, JOB_SECONDS)
                seconds, note = worker.call(measure, (number, where), limit)
            except multiprocessing.TimeoutError:
                is_excused = where == "cpu" or limit < JOB_SECONDS  # a card that takes so long has hung or crashed
                yield Row(job.title, where, None, None, f"unfinished after {limit:.0f} s"), is_excused
            except Exception as error:  # noqa: BLE001  (it is printed, and fails the check once the rest has run)
                traceback.print_exc()
                yield Row(job.title, where, None, None, f"FAILED: {error!r:.80}"), False
            else:
                if where == device:
                    on_device = seconds
                    note += f"; target on an H100: {job.target}" if job.target else ""
                yield Row(job.title, where, seconds, on_device, note), True
    worker.close()


def steps(device: torch.device) -> Iterator[tuple[Row, bool]]:
    """Each step's row, and whether it passed."""
    deadline = time.monotonic() + ALL_SECONDS
    script = f"from benchmarks.gpu_check import compile_everything; compile_everything({str(device)!r})"
    yield run_python("compiling", ["-c", script], COMPILE_SECONDS)
    pytest = ["-m", "pytest", "-v", "--tb=short"]
    selection = [] if torch.cuda.is_available() else ["-k", "not whole_fits"]  # which take the interpreter minutes
    yield run_python("tests of the kernels", [*pytest, *selection, *KERNEL_TESTS], KERNEL_SECONDS)
    selection = ["-m", "cuda"] if torch.cuda.is_available() else ["-k", "pretend"]
    selection += [f"--ignore={path}" for path in KERNEL_TESTS]
    yield run_python("other tests", [*pytest, *selection, *TESTS], TEST_SECONDS)
    yield from time_jobs(str(device), deadline)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu makes it a dry run, with the tests on a pretend device")
    try:
        device = resolve_device(parser.parse_args().device)
    except InputError as error:
        sys.exit(f"error: {error}")

    rows = []
    all_passed = True
    for row, passed in steps(device):
        print(table([row]).splitlines()[-1], file=sys.stderr, flush=True)
        rows.append(row)
        all_passed &= passed
    print(f"{machine(device)}\n{table(rows)}")
    sys.exit(not all_passed)


if __name__ == "__main__":
    main()
