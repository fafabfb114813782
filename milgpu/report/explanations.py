"""What a run says of its model beyond the predictions: its features' importance, its leaderboard, or its text."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from milgpu.learners.readable import text_of
from milgpu.report.plots import literal, new_figure, save_figure
from milgpu.report.run_files import as_text, write_csv, write_text
from milgpu.report.terminal import aligned, format_metric

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOTTED = 25  # features
PRINTED = 8  # features, or members


def write_importance(folder: Path, table: pd.DataFrame) -> str:
    """Write `importance.csv` and `importance.png` from a `feature_importance` table, and give its top as text."""
    rows = list(table.itertuples(index=False))
    write_csv(folder / "importance.csv", list(table), [(as_text(name), *values) for name, *values in rows])
    save_figure(importance_plot(table), folder / "importance.png")
    metric = table.attrs["metric"]
    lines = [[name, format_metric(mean, metric, 4), format_metric(sd, metric, 4)] for name, mean, sd in rows[:PRINTED]]
    return aligned([["shuffled feature", f"worsens {metric} by", "sd"], *lines])


def importance_plot(table: pd.DataFrame) -> "Figure":
    """The first rows of a `feature_importance` table, as bars with their standard deviations."""
    top = table[:PLOTTED]
    figure = new_figure(6.4, 1.3 + 0.24 * len(top))
    axes = figure.subplots()
    names = [literal(name if len(name) <= 40 else f"{name[:39]}…") for name in top.feature]
    axes.barh(np.arange(len(top)), top.importance, xerr=top.sd, tick_label=names)
    axes.axvline(0, color="grey", linewidth=1)
    axes.set(ylim=(len(top) - 0.4, -0.6), xlabel=f"how much shuffling worsens {table.attrs['metric']}")
    if len(top) < len(table):
        axes.set_title(f"the first {len(top)} of {len(table):,} features", size="medium")
    return figure


def write_model_text(folder: Path, model: Any) -> Path | None:
    """If a model is a tree, a set of rules or a box, or wraps one, write it to `model.txt`, and give that path."""
    text = text_of(model)
    if text is None:
        return None
    write_text(folder / "model.txt", text)
    return folder / "model.txt"


def write_leaderboard(folder: Path, model: Any) -> str | None:
    """If a model is an `Auto` or wraps one, write `leaderboard.csv`, and give its main rows as text."""
    while not hasattr(model, "leaderboard_"):
        model = getattr(model, "_inner", None)
        if model is None:
            return None
    rows = model.leaderboard_
    metric = rows[0]["metric"]
    cells = [[as_text(row["member"]), row["value"], row["weight"], as_text(row["error"])] for row in rows]
    write_csv(folder / "leaderboard.csv", ["member", metric, "weight", "error"], cells)
    shown = [row for number, row in enumerate(rows) if number < PRINTED or row["weight"] or row["error"]]
    lines = [["member", f"{metric}, inner folds", "weight"]]
    for row in shown:
        lines.append([row["member"], "failed" if row["error"] else f"{row['value']:.3f}", f"{row['weight']:.2f}"])
    return aligned(lines)
