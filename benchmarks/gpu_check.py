"""Times jobs on a card, runs the tests that need one, and times the card's CPU where the two are to be compared.

Each job is timed after a warm-up of its own, and each row is printed as soon as it is known. The check fails if a test
or a job fails, or if a fast path falls back to a slow one. It needs no Hydra, pooch, openpyxl or public data: generated
bags take an absent data set's place.
"""

import argparse
import importlib.util
import logging
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.pool import Pool
from typing import Any

import torch

from benchmarks import device_jobs
from benchmarks.device_jobs import Job
from benchmarks.tools import Row, machine, planted, table
from milgpu.learners import ABMIL, MICA, MILR, SIL, MIWrapper, SILLogistic
from milgpu.runtime.device import resolve_device
from milgpu.runtime.errors import InputError

# The seconds from the start at which each part ends at the latest. What one part leaves goes to the next.
FIRST_JOBS_END = 170
TESTS_END = 270
OTHER_JOBS_END = 375
ALL_END = 450  # which leaves time to import, and to stop a job that hangs, within 8 minutes
TEST_SECONDS = 120  # the most for the tests, however early they begin
CPU_SECONDS = 12  # the most for one run on the CPU
START_SECONDS = 30  # of a new worker
STOP_SECONDS = 8  # for an interrupted process to say what it has found
LONG_JOB = 1.0  # seconds. A job that takes longer should be no slower on the card than on the CPU.
DRY_RUN_SCALE = 0.002
# What milgpu's warnings say when it leaves a fast path.
FALLBACK = re.compile("slower path|more slowly|certificate|out of memory")


@dataclass(frozen=True)
class Result:
    """What a job or the tests gave on one device.

    Attributes
    ----------
    title, device : str
    seconds : float or None
        None if it was not timed.
    note : str
    failed : bool
        Whether it fails the check.
    stopped_after : float or None
        The seconds after which it was stopped unfinished.
    """

    title: str
    device: str
    seconds: float | None
    note: str
    failed: bool = False
    stopped_after: float | None = None


class OutOfTime(KeyboardInterrupt):
    """Ends a job as Ctrl-C would, which leaves its process fit for the next."""


@contextmanager
def _within(seconds: float) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise OutOfTime(seconds)

    handler = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-3))  # since 0 would mean never
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


class _Complaints(logging.Handler):
    """The distinct messages of Python's warnings and of those in milgpu's log."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.add(record.getMessage())

    def add(self, message: object, *_: object) -> None:
        self.messages[" ".join(str(message).split())] = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        logging.getLogger("milgpu").addHandler(self)
        try:
            with warnings.catch_warnings(action="always"):
                warnings.showwarning = self.add  # type: ignore[assignment]
                yield
        finally:
            logging.getLogger("milgpu").removeHandler(self)


def measure(job: Job, device: str, scale: float, seconds: float) -> Result:
    """Warm a job up and time it, within some seconds in all. This must be the main thread."""
    deadline = time.monotonic() + seconds
    complaints = _Complaints()
    run = "warm-up"
    try:
        with complaints.listening():
            with _within(_time_left(deadline, job.limit)):
                work = job.prepare(device, scale * job.warm_up)
                work()
            run = "timed run"
            with _within(_time_left(deadline, job.limit)):
                timing = work() if job.warm_up == 1 else job.prepare(device, scale)()
        result = Result(job.title, device, *timing)
    except OutOfTime as stop:
        (limit,) = stop.args
        result = Result(job.title, device, None, f"its {run} was stopped after {limit:.0f} s", stopped_after=limit)
    for message in complaints.messages:
        print(f"{job.title}, {device}: warning: {message}", file=sys.stderr)
    fallbacks = list(filter(FALLBACK.search, complaints.messages))
    if fallbacks:
        return replace(result, note=f"FELL BACK: {fallbacks[0]:.120}", failed=True)
    return replace(result, note=f"{result.note}; with a warning") if complaints.messages else result


def _time_left(deadline: float, most: float) -> float:
    return max(0, min(most, deadline - time.monotonic()))


def _start(device: str) -> None:
    torch.zeros(1, device=device).item()


class Worker:
    """A process for one job after another. It is replaced after a failure, which may have left its GPU unusable.

    It is also replaced after a fallback, since a process is warned of that only once.
    """

    def __init__(self, scale: float) -> None:
        self._scale = scale
        self._pool: Pool | None = None

    def results(self, jobs: Sequence[Job], device: str, deadline: float) -> Iterator[Result]:
        """One for each job. The deadline is on the clock of `time.monotonic`."""
        for job in jobs:
            if time.monotonic() >= deadline:
                yield Result(job.title, device, None, "no time")
                continue
            result = self._result(job, device, deadline)
            if result.failed:
                self.close()
            yield result

    def _result(self, job: Job, device: str, deadline: float) -> Result:
        try:
            if self._pool is None:
                self._pool = multiprocessing.get_context("spawn").Pool(1)
                self._call(_start, (device,), _time_left(deadline, START_SECONDS))
            seconds = _time_left(deadline, 2 * job.limit)
            return self._call(measure, (job, device, self._scale, seconds), seconds)
        except multiprocessing.TimeoutError:
            self.close()
            if time.monotonic() >= deadline:
                return Result(job.title, device, None, "no time")
            return Result(job.title, device, None, "FAILED: it hung, or its process died", failed=True)
        except Exception as error:  # noqa: BLE001  (it is printed, and fails the check once the rest has run)
            traceback.print_exc()
            return Result(job.title, device, None, f"FAILED: {error!r:.120}", failed=True)

    def _call(self, function: Callable[..., Any], arguments: tuple[Any, ...], seconds: float) -> Any:
        assert self._pool is not None
        return self._pool.apply_async(function, arguments).get(seconds + STOP_SECONDS)

    def close(self) -> None:
        """End the process, even in the middle of a kernel."""
        if self._pool:
            self._pool.terminate()
        self._pool = None


def compile_for_cpu() -> None:
    """Fill numba's cache on disk, which takes longer than a run on the CPU may."""
    data = planted(2000)
    learners = (
        SIL(),
        SIL(1e4, gamma=1e-3),  # ill-conditioned, so that it pivots
        MICA(),
        SILLogistic(),
        MILR(),
        ABMIL(epochs=1),
        MIWrapper(),
    )
    for learner in learners:
        learner.set_params(device="cpu").fit(data.bags, data.y).decision_function(data.bags)


def pytest_arguments(has_card: bool) -> list[str]:
    """These select the tests marked cuda, as those with `accelerator` are; without a card, their quick twins."""
    if not has_card:
        return ["-m", "not slow", "-k", "pretend"]
    processes = min(8, torch.get_num_threads() // 2) if importlib.util.find_spec("xdist") else 0
    return ["-m", "cuda", *(["-n", str(processes), "--dist", "worksteal"] if processes > 1 else [])]


def run_tests(arguments: list[str], seconds: float) -> Result:
    """Run pytest in a new process. If a test fails, its output is printed, after a timeout too."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        with _python(["-m", "pytest", "-q", "-rfE", "--tb=short", *arguments], log) as process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            timed_out = process.returncode is None
        log.seek(0)
        output = log.read().strip()
    note = output.rpartition("\n")[2].strip("= ")
    is_unfinished = timed_out and re.match(r"\d+ passed(?!.*error)", note) is not None  # pytest names failures first
    failed = not is_unfinished and (timed_out or process.returncode != 0)
    if is_unfinished:
        note = f"unfinished, so run scripts/test -m cuda: {note}"
    elif failed:
        print(output, file=sys.stderr)
        note = f"FAILED, out of time: {note}" if timed_out else f"FAILED: {note}"
    return Result("tests", "", time.perf_counter() - start, note, failed)


@contextmanager
def _python(arguments: list[str], log: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Python with one thread in a new process, which ends with the block. On Ctrl-C, pytest reports what it has."""
    process = subprocess.Popen(
        [sys.executable, "-u", *arguments],
        stdout=log,
        stderr=subprocess.STDOUT,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        start_new_session=True,
        preexec_fn=_heed_interrupts,
    )
    try:
        yield process
    finally:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any processes that it has started
        process.wait()


def _heed_interrupts() -> None:
    """A shell's background job ignores Ctrl-C, and so would its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _needed_speedup(job: Job, on_card: Result) -> float | None:
    """How many times as fast as the CPU the card should be, if that matters."""
    least_seconds = on_card.seconds or on_card.stopped_after
    if not (job.on_cpu and least_seconds) or on_card.failed:
        return None
    return job.speedup or (1.0 if least_seconds > LONG_JOB else None)


def check(device: str, scale: float, only: str | None = None) -> Iterator[Result]:
    """The results as they come. With `only`, those of the jobs that have it in their titles, and no tests."""
    first, others, last = (
        [job for job in jobs if only is None or only.lower() in job.title.lower()]
        for jobs in (device_jobs.FIRST, device_jobs.OTHERS, device_jobs.LAST)
    )
    start = time.monotonic()
    worker = Worker(scale)
    twins = []

    def on_card(jobs: list[Job], end: float) -> Iterator[Result]:
        for job, result in zip(jobs, worker.results(jobs, device, start + end), strict=True):
            if _needed_speedup(job, result):
                twins.append(replace(job, limit=min(job.limit, CPU_SECONDS)))
            yield result

    try:
        yield from on_card(first, FIRST_JOBS_END)
        worker.close()  # which frees the card's memory, and the slides
        if only is None:
            with _python(["-c", "from benchmarks.gpu_check import compile_for_cpu; compile_for_cpu()"], sys.stderr):
                yield run_tests(pytest_arguments(device != "cpu"), _time_left(start + TESTS_END, TEST_SECONDS))
        yield from on_card(others, OTHER_JOBS_END)
        yield from worker.results(twins, "cpu", start + ALL_END)
        yield from on_card(last, ALL_END)
    finally:
        worker.close()


def verdict(job: Job, on_card: Result, on_cpu: Result | None) -> list[tuple[str, bool | None]]:
    """Each target of a job in words, and whether it was met; None if the times do not tell."""
    least, most = _range(on_card)
    found = []
    if job.target:
        found.append((f"{job.target:.2g} s", _at_most((least, most), (job.target, job.target))))
    speedup = _needed_speedup(job, on_card)
    if speedup:
        words = "no slower than the CPU" if speedup == 1 else f"{speedup:g} times as fast as the CPU"
        found.append((words, _at_most((speedup * least, speedup * most), _range(on_cpu))))
    return found


def _range(result: Result | None) -> tuple[float, float]:
    """The least and the most seconds that a job may take. One that was stopped has no most."""
    if result is None or result.failed:
        return 0.0, float("inf")
    if result.seconds is None:
        return result.stopped_after or 0.0, float("inf")
    return result.seconds, result.seconds


def _at_most(seconds: tuple[float, float], allowed: tuple[float, float]) -> bool | None:
    if seconds[0] > allowed[1]:
        return False
    return True if seconds[1] <= allowed[0] else None


def report(results: list[Result], jobs: Sequence[Job]) -> str:
    """The table, with each job's targets and its time on the CPU beside it, and then what needs attention."""
    by_title: dict[str, list[Result]] = {}
    for result in results:
        by_title.setdefault(result.title, []).append(result)
    job_of = {job.title: job for job in jobs}
    words = {True: "met", False: "MISSED", None: "unknown"}
    rows = []
    missed = []
    for title, (on_card, *on_cpu) in by_title.items():
        targets = verdict(job_of[title], on_card, on_cpu[0] if on_cpu else None) if title in job_of else []
        notes = [on_card.note, *(f"target {target}: {words[is_met]}" for target, is_met in targets)]
        rows.append(Row(title, on_card.device, on_card.seconds, None, "; ".join(notes)))
        rows += [Row(title, own.device, own.seconds, on_card.seconds, own.note) for own in on_cpu]
        if any(is_met is False for _, is_met in targets):
            missed.append(title)
    titles = {
        "failed or fell back": [result.title for result in results if result.failed],
        "missed a target for an H100": missed,
        "not timed on the card": [title for title, (on_card, *_) in by_title.items() if on_card.seconds is None],
    }
    return "\n".join([table(rows), "", *(f"{what}: {'; '.join(own) or 'none'}" for what, own in titles.items())])


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu makes it a dry run: small jobs, and the pretend device")
    parser.add_argument("--only", help="time only the jobs whose titles contain this, and run no tests")
    arguments = parser.parse_args()
    try:
        device = resolve_device(arguments.device)
    except InputError as error:
        sys.exit(f"error: {error}")

    is_dry_run = device.type == "cpu"
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TMPDIR"] = scratch  # for the workers, which may be ended before they can tidy up
        for result in check(str(device), DRY_RUN_SCALE if is_dry_run else 1.0, arguments.only):
            row = Row(result.title, result.device, result.seconds, None, result.note)
            print(table([row]).splitlines()[-1], file=sys.stderr, flush=True)
            results.append(result)
    if not results:
        sys.exit(f"error: no job has {arguments.only!r} in its title")
    print(machine(device) + (", a dry run on small data, whose times mean nothing" if is_dry_run else ""))
    print(report(results, [*device_jobs.FIRST, *device_jobs.OTHERS, *device_jobs.LAST]))
    sys.exit(any(result.failed for result in results))


if __name__ == "__main__":
    main()
