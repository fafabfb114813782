"""The files that every study writes: `results.csv`, `summary.json` and `report.md`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from milgpu.report.run_files import as_text, write_csv, write_json, write_text
from milgpu.studies.cells import CellOutcome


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
    text = " ".join(str(value).split())
    for mark in "\\|<[":  # the backslash first, or those added here would be doubled
        text = text.replace(mark, "\\" + mark)
    return text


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
    names = []
    for outcome in outcomes:
        for name, value in outcome.figures.items():
            if isinstance(value, int | float) and name not in names:
                names.append(name)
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
