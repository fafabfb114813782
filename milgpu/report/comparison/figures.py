"""A comparison's tables as points with their intervals, and all its plots as vector files for a paper."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from milgpu.report.comparison.findings import Comparison
from milgpu.report.plots import literal, save_figure

MOST_COLUMNS = 3
INCHES_PER_LETTER = 0.08


def interval_plots(comparison: Comparison, differences: bool = False) -> Iterator[tuple[str, Figure]]:
    """The caption and the figure of each of a comparison's `tables`, or of its `differences`."""
    for metric, table in (comparison.differences if differences else comparison.tables).items():
        title = f"{metric}, less that of {comparison.reference}" if differences else metric
        yield title, _plot(table, comparison.datasets, comparison.learners, title, marks_zero=differences)


def _plot(table: np.ndarray, datasets: Sequence[str], learners: Sequence[str], title: str, marks_zero: bool) -> Figure:
    """A panel for each data set of a table of shape (3, data sets, learners), with a row for each learner."""
    has_value = ~np.isnan(table[0])
    panels = np.flatnonzero(has_value.any(1)).tolist()
    shown = np.flatnonzero(has_value.any(0)).tolist()
    names = [literal(learners[index]) for index in shown]
    n_columns = min(len(panels), MOST_COLUMNS)
    n_rows = math.ceil(len(panels) / n_columns)
    width = 0.6 + INCHES_PER_LETTER * max(map(len, names)) + max(3.6, 2.4 * n_columns)
    figure = Figure((width, 0.4 + n_rows * (0.7 + 0.25 * len(shown))), layout="constrained")
    grid = figure.subplots(n_rows, n_columns, sharey=True, squeeze=False).ravel()
    places = np.arange(len(shown))
    for axes, panel in zip(grid, panels, strict=False):
        values, lows, highs = table[:, panel, shown]
        axes.hlines(places, lows, highs)
        axes.plot(values, places, "o")
        axes.set_yticks(places, names)
        axes.set_ylim(len(shown) - 0.5, -0.5)
        axes.set_title(literal(datasets[panel]), size="medium")
        axes.locator_params("x", nbins=4)
        if marks_zero:
            axes.axvline(0, color="grey", linewidth=1)
    for unused in grid[len(panels) :]:
        unused.remove()
    figure.supxlabel(literal(title), size="medium")
    return figure


def write_figures(folder: Path, comparison: Comparison) -> None:
    """Write every plot as PDF and as SVG, named by the start of its caption."""
    _write(folder, interval_plots(comparison), "")
    _write(folder, interval_plots(comparison, differences=True), "_difference")
    _write(folder, comparison.figures(), "")


def _write(folder: Path, figures: Iterable[tuple[str, Figure]], ending: str) -> None:
    for caption, figure in figures:
        name = re.split("[,;]", caption)[0].lower().replace(" ", "_") + ending
        for suffix in ("pdf", "svg"):
            save_figure(figure, folder / f"{name}.{suffix}")
