"""What every study leaves: `results.csv`, `summary.json` and `report.md`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from milgpu.report.run_files import as_text, write_csv, write_json
from milgpu.runtime.files import replacing
from milgpu.studies.cells import Outcome


def grid(outcomes: Sequence[Outcome], figure: str) -> tuple[list[str], list[str], np.ndarray]:
    """The rows' and the columns' names, and one figure of each cell; NaN where there is none."""
    rows = list(dict.fromkeys(outcome.row for outcome in outcomes))
    columns = list(dict.fromkeys(outcome.column for outcome in outcomes))
    values = np.full((len(rows), len(columns)), np.nan)
    for outcome in outcomes:
        values[rows.index(outcome.row), columns.index(outcome.column)] = outcome.figures.get(figure, np.nan)
    return rows, columns, values


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """In Markdown, with three decimals."""

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return "-" if math.isnan(value) else f"{value:.3f}"
        return "".join(f"\\{mark}" if mark in "|<[\\" else mark for mark in " ".join(str(value).split()))

    lines = ["| " + " | ".join(map(cell, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def write_up(
    folder: Path, axes: tuple[str, str], outcomes: Sequence[Outcome], summary: Mapping[str, Any], parts: Sequence[str]
) -> dict[str, Any]:
    """`parts` are the report's paragraphs; the cells' time, failures and warnings follow. Gives the whole summary."""
    names = list(dict.fromkeys(k for o in outcomes for k, value in o.figures.items() if isinstance(value, int | float)))
    rows = (
        [as_text(o.row), as_text(o.column), *(o.figures.get(name, "") for name in names), o.seconds, o.error or ""]
        for o in outcomes
    )
    write_csv(folder / "results.csv", [*axes, *names, "seconds", "error"], rows)
    failed, seconds = [o for o in outcomes if o.error], sum(o.seconds for o in outcomes)
    parts = [*parts, "## Cells", f"{len(outcomes)} cells took {seconds:,.0f} s in all, and {len(failed)} failed."]
    if remarks := [(o.row, o.column, text) for o in outcomes for text in (o.error, *o.warnings[:1]) if text]:
        parts.append(table([*axes, "error, or first warning"], remarks))
    summary = {**summary, "cells": len(outcomes), "failed": len(failed), "seconds": seconds}
    write_json(folder / "summary.json", _without_nan(summary))
    with replacing(folder / "report.md") as temporary:
        temporary.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return summary


def _without_nan(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nan(item) for key, item in value.items()}
    return None if isinstance(value, float) and math.isnan(value) else value
