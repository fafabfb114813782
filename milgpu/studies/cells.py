"""A study is a table of independent cells, such as one learner on one data set, and the files that it writes of them.

The cells run in parallel. Each is saved as it ends, so that a study can resume, and one that fails stops no other.
"""

import json
import logging
import math
import re
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from joblib import Parallel, delayed

from milgpu.data.numbers import one_line
from milgpu.evaluation.out_of_fold import POOLED
from milgpu.learners import BagClassifier
from milgpu.preprocessing.scaling import AUTO_KINDS
from milgpu.report.run_files import as_text, write_csv, write_json, write_text
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError
from milgpu.storage import checkpoints
from milgpu.storage.fingerprint import fingerprint

FORMAT_VERSION = 2
MARKDOWN_ESCAPES = str.maketrans({mark: f"\\{mark}" for mark in "\\|<["})
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cell:
    """One unit of a study's work.

    Attributes
    ----------
    row, column : str
        Its position in the study's table, such as a data set and a learner.
    work : callable
        `work(*arguments)` returns the cell's results, as a dict that JSON can hold.
    arguments : tuple
        A saved outcome is reused only for the same row, column and arguments.
    """

    row: str
    column: str
    work: Callable[..., dict[str, Any]]
    arguments: tuple[Any, ...]

    def file_name(self, coarse: bool = False) -> str:
        """The name of the file of its outcome: the row and the column, then a `fingerprint`, which may be coarse."""
        readable = re.sub(r"[^\w.]+", "_", f"{self.row} {self.column}", flags=re.ASCII)[:80]
        return f"{readable}-{fingerprint(self.row, self.column, self.arguments, coarse=coarse)}.json"


@dataclass(frozen=True)
class CellOutcome:
    """What running a cell gave.

    Attributes
    ----------
    row, column : str
        Those of the cell.
    figures : dict
        The results that its `work` returned, by name. Empty if it failed.
    seconds : float
    warnings : list of str
        The distinct messages of its warnings.
    error, traceback : str or None
        If it failed, the exception on one line and its traceback.
    """

    row: str
    column: str
    figures: dict[str, Any]
    seconds: float
    warnings: list[str]
    error: str | None = None
    traceback: str | None = None


def run_cells(folder: Path, cells: Sequence[Cell], n_jobs: int = -1) -> list[CellOutcome]:
    """Run the cells that have no saved outcome, and those that failed before.

    Parameters
    ----------
    folder : Path
        The study's folder. Outcomes are saved in its subfolder `cells`.
    cells : sequence of Cell
    n_jobs : int, default=-1
        The number of processes; -1 is one for each core.

    Returns
    -------
    list of CellOutcome
        In the order of `cells`.
    """
    outcomes = {}
    jobs = []
    for index, cell in enumerate(cells):
        path = folder / "cells" / cell.file_name()
        coarse_path = path.with_name(cell.file_name(coarse=True))
        checkpoints.adopt(coarse_path, path)
        checkpoints.adopt(coarse_path.with_suffix(""), path.with_suffix(""))  # the folder of its checkpoints
        saved = _load_outcome(path)
        if saved is None or saved.error:
            jobs.append(delayed(_run)(index, cell, path))
        else:
            outcomes[index] = saved
    log.info("%d cells, of which %d were finished before", len(cells), len(outcomes))

    with monitor.progress("cells", len(cells)) as advance:
        advance(len(outcomes))
        # joblib gives each process its share of the threads.
        parallel = Parallel(n_jobs, return_as="generator_unordered", batch_size=1)
        for index, outcome in parallel(jobs):
            outcomes[index] = outcome
            if outcome.error:
                log.warning("warning: %s failed on %s: %s", outcome.column, outcome.row, outcome.error)
            advance(1)
    return [outcomes[index] for index in range(len(cells))]


def _load_outcome(path: Path) -> CellOutcome | None:
    if not path.exists():
        return None
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        version = content.pop("format_version")
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}; upgrade milgpu")
        outcome = CellOutcome(**content)
        return replace(outcome, figures=_with_pooled_names(outcome.figures)) if version == 1 else outcome
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}); delete it to redo its work") from error


def _with_pooled_names(figures: dict[str, Any]) -> dict[str, Any]:
    """In version 1, a cross-validated metric that compares rows was pooled over the folds, under its plain name."""
    renamed = {}
    for name, value in figures.items():
        is_pooled = name.endswith(("_auc", "_average_precision", "_spearman")) and f"{name}_mean" in figures
        renamed[name + POOLED if is_pooled else name] = value
    return renamed


def _run(index: int, cell: Cell, path: Path) -> tuple[int, CellOutcome]:
    """Run a cell and save its outcome. `index` is handed back, since cells end in any order."""
    start = time.perf_counter()
    figures = {}
    failure = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with checkpoints.keeping(path.with_suffix("")):
                figures = cell.work(*cell.arguments)
        except Exception as error:  # noqa: BLE001  (it is saved, shown in the report, and sets the exit code)
            failure = {"error": f"{type(error).__name__}: {one_line(error)}", "traceback": traceback.format_exc()}
    seconds = time.perf_counter() - start
    distinct_warnings = list(dict.fromkeys(str(warning.message) for warning in caught))
    outcome = CellOutcome(cell.row, cell.column, figures, seconds, distinct_warnings, **failure)
    write_json(path, {"format_version": FORMAT_VERSION} | asdict(outcome))
    return index, outcome


def paper_form(learner: BagClassifier) -> BagClassifier:
    """A learner without the two defaults that no paper has: fitted cuts, and scaling that adapts to each feature."""
    learner = learner.without_cuts()
    scales = {key: value for key, value in learner.get_params().items() if key.split("__")[-1] == "scale"}
    plain = {key: AUTO_KINDS[value] for key, value in scales.items() if isinstance(value, str) and value in AUTO_KINDS}
    return learner.with_params(plain) if plain else learner


def grid(outcomes: Sequence[CellOutcome], figure: str) -> tuple[list[str], list[str], np.ndarray]:
    """Arrange one result of every cell as a matrix.

    Parameters
    ----------
    outcomes : sequence of CellOutcome
    figure : str
        The result's name in `CellOutcome.figures`.

    Returns
    -------
    rows, columns : list of str
        Their names, in order of first appearance.
    values : ndarray of shape (rows, columns)
        NaN where a cell lacks the result.
    """
    rows = list(dict.fromkeys(outcome.row for outcome in outcomes))
    columns = list(dict.fromkeys(outcome.column for outcome in outcomes))
    values = np.full((len(rows), len(columns)), np.nan)
    for outcome in outcomes:
        values[rows.index(outcome.row), columns.index(outcome.column)] = outcome.figures.get(figure, np.nan)
    return rows, columns, values


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Format a Markdown table. Floats get three decimals, NaN is a dash, and text is escaped."""
    lines = [_markdown_row(header), "|---" * len(header) + "|"]
    lines += [_markdown_row(row) for row in rows]
    return "\n".join(lines)


def _markdown_row(values: Sequence[Any]) -> str:
    return "| " + " | ".join(map(_markdown_cell, values)) + " |"


def _markdown_cell(value: Any) -> str:
    if isinstance(value, float):
        return "-" if math.isnan(value) else f"{value:.3f}"
    return one_line(value).translate(MARKDOWN_ESCAPES)


def write_up(
    folder: Path,
    axes: tuple[str, str],
    outcomes: Sequence[CellOutcome],
    summary: Mapping[str, Any],
    parts: Sequence[str],
) -> dict[str, Any]:
    """Write a study's `results.csv`, `summary.json` and `report.md`.

    Parameters
    ----------
    folder : Path
    axes : tuple of two str
        What the cells' rows and columns are, such as `("task", "learner")`.
    outcomes : sequence of CellOutcome
    summary : mapping
        The study's findings, for `summary.json`.
    parts : sequence of str
        The report's paragraphs, in Markdown. A section on the cells' time, errors and warnings follows them.

    Returns
    -------
    dict
        `summary`, with the number of "cells", the number that "failed", and the "seconds" that they took in all.
    """
    _write_results(folder / "results.csv", axes, outcomes)

    n_failed = sum(1 for outcome in outcomes if outcome.error)
    seconds = sum(outcome.seconds for outcome in outcomes)
    summary = {**summary, "cells": len(outcomes), "failed": n_failed, "seconds": seconds}
    write_json(folder / "summary.json", _without_nan(summary))

    paragraphs = [*parts, "## Cells", f"{len(outcomes)} cells took {seconds:,.0f} s in all, and {n_failed} failed."]
    problems = _problems(outcomes)
    if problems:
        paragraphs.append(table([*axes, "error, or first warning"], problems))
    write_text(folder / "report.md", "\n\n".join(paragraphs))
    return summary


def _write_results(path: Path, axes: tuple[str, str], outcomes: Sequence[CellOutcome]) -> None:
    """A row for each cell, with a column for each result that is a number."""
    figures = [pair for outcome in outcomes for pair in outcome.figures.items()]
    names = list(dict.fromkeys(name for name, value in figures if isinstance(value, int | float)))
    rows = []
    for outcome in outcomes:
        values = [outcome.figures.get(name, "") for name in names]
        rows.append([as_text(outcome.row), as_text(outcome.column), *values, outcome.seconds, outcome.error or ""])
    write_csv(path, [*axes, *names, "seconds", "error"], rows)


def _problems(outcomes: Sequence[CellOutcome]) -> list[tuple[str, str, str]]:
    """The row, the column and the text of each cell's error, and of its first warning."""
    problems = []
    for outcome in outcomes:
        for text in (outcome.error, *outcome.warnings[:1]):
            if text:
                problems.append((outcome.row, outcome.column, text))
    return problems


def _without_nan(value: Any) -> Any:
    """With None for NaN, which JSON lacks."""
    if isinstance(value, Mapping):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, float) and math.isnan(value):
        return None
    return value
