"""A study is many independent cells. They run on all cores, each is kept when it ends, and one may fail alone."""

import json
import logging
import re
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from joblib import Parallel, delayed

from milgpu.report.run_files import write_json
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError
from milgpu.storage import checkpoints
from milgpu.storage.fingerprint import fingerprint

FORMAT_VERSION = 1
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cell:
    """`work(*arguments)` gives a dict of figures. A kept result counts only for the same arguments."""

    row: str
    column: str
    work: Callable[..., dict[str, Any]]
    arguments: tuple[Any, ...]

    def file_name(self) -> str:
        readable = re.sub(r"[^\w.]+", "_", f"{self.row} {self.column}", flags=re.ASCII)[:80]
        return f"{readable}-{fingerprint(self.row, self.column, self.arguments)}.json"


@dataclass(frozen=True)
class Outcome:
    row: str
    column: str
    figures: dict[str, Any]
    seconds: float
    warnings: list[str]
    error: str | None = None
    traceback: str | None = None


def run_cells(folder: Path, cells: Sequence[Cell], n_jobs: int = -1) -> list[Outcome]:
    """The outcomes, in the cells' order. A cell that failed before is tried again."""
    paths = [folder / "cells" / cell.file_name() for cell in cells]
    outcomes = {place: kept for place, path in enumerate(paths) if (kept := _kept(path))}
    log.info("%d cells, of which %d were finished before", len(cells), len(outcomes))
    # joblib gives each process its share of the threads.
    jobs = (delayed(_run)(place, cells[place], paths[place]) for place in range(len(cells)) if place not in outcomes)
    with monitor.progress("cells", len(cells)) as advance:
        advance(len(outcomes))
        for place, outcome in Parallel(n_jobs, return_as="generator_unordered", batch_size=1)(list(jobs)):
            outcomes[place] = outcome
            if outcome.error:
                log.warning("warning: %s failed on %s: %s", outcome.column, outcome.row, outcome.error)
            advance(1)
    return [outcomes[place] for place in range(len(cells))]


def _kept(path: Path) -> Outcome | None:
    if not path.exists():
        return None
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if (version := content.pop("format_version")) > FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}; upgrade milgpu")
        outcome = Outcome(**content)
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}); delete it to redo its work") from error
    return None if outcome.error else outcome


def _run(place: int, cell: Cell, path: Path) -> tuple[int, Outcome]:
    start, figures, failure = time.perf_counter(), {}, ()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with checkpoints.keeping(path.with_suffix("")):
                figures = cell.work(*cell.arguments)
        except Exception as error:  # noqa: BLE001  (it is kept, shown in the report, and sets the exit code)
            failure = (f"{type(error).__name__}: {' '.join(str(error).split())}", traceback.format_exc())  # type: ignore[assignment]
    messages = list(dict.fromkeys(str(warning.message) for warning in caught))
    outcome = Outcome(cell.row, cell.column, figures, time.perf_counter() - start, messages, *failure)
    write_json(path, {"format_version": FORMAT_VERSION} | asdict(outcome))
    return place, outcome
