"""What a run's searches tried and chose: `search.csv`, and a plot of score against setting."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from milgpu.evaluation.results import Candidate
from milgpu.report.plots import literal, save_figure
from milgpu.report.run_files import as_text, write_csv

FINAL = "final"  # in place of a fold's number, for the search on all the training bags
MOST_COLUMNS = 3
WIDE_RANGE = 20  # the ratio of a setting's greatest value to its least, from which its axis is logarithmic


def write_searches(folder: Path, searches: Mapping[str, list[Candidate]], metric: str) -> None:
    """Write `search.csv` and `search.png`.

    Parameters
    ----------
    folder : Path
    searches : dict from str to list of Candidate
        Under each outer fold's number, and under `FINAL`.
    metric : str
        By which the candidates were scored.
    """
    candidates = [candidate for own in searches.values() for candidate in own]
    names = list(dict.fromkeys(name for candidate in candidates for name in candidate.params))
    n_splits = max(len(candidate.scores) for candidate in candidates)
    header = ["fold", "candidate", *names, "metric", *(f"split{split}_test_score" for split in range(n_splits))]
    rows = []
    for fold, own in searches.items():
        for number, candidate in enumerate(own):
            settings = [_cell(candidate.params.get(name, "")) for name in names]
            scores = [*map(_cell, candidate.scores), *[""] * (n_splits - len(candidate.scores))]
            summary = [candidate.mean, candidate.deviation, candidate.rank, candidate.is_chosen]
            rows.append([fold, number, *settings, metric, *scores, *summary])
    write_csv(folder / "search.csv", [*header, "mean_test_score", "std_test_score", "rank_test_score", "chosen"], rows)
    if names:
        save_figure(_plot(searches, names, metric), folder / "search.png")


def _cell(value: Any) -> Any:
    if isinstance(value, int | float):
        return "" if math.isnan(value) else value
    return as_text(value)


def _plot(searches: Mapping[str, list[Candidate]], names: list[str], metric: str) -> Figure:
    """A panel for each parameter."""
    n_columns = min(len(names), MOST_COLUMNS)
    n_rows = math.ceil(len(names) / n_columns)
    figure = Figure((max(6.4, 3.2 * n_columns), 0.5 + 2.8 * n_rows), layout="constrained")
    grid = figure.subplots(n_rows, n_columns, sharey=True, squeeze=False).ravel()
    for axes, name in zip(grid, names, strict=False):
        _panel(axes, searches, name)
    for unused in grid[len(names) :]:
        unused.remove()
    figure.supylabel(f"{metric} on the inner folds", size="medium")
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def _panel(axes: Axes, searches: Mapping[str, list[Candidate]], name: str) -> None:
    points = [(fold == FINAL, own) for fold, candidates in searches.items() for own in candidates if name in own.params]
    values = [own.params[name] for _, own in points]
    are_numbers = all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)
    places = values if are_numbers else list(map(literal, values))
    styles: dict[tuple[bool, bool], dict[str, Any]] = {
        (False, False): {"label": "in a fold", "marker": ".", "color": "silver"},
        (False, True): {"label": "chosen in a fold", "marker": "*", "color": "grey"},
        (True, False): {"label": "on all bags", "marker": "o", "color": "C0", "markersize": 4},
        (True, True): {"label": "final choice", "marker": "*", "color": "C3", "markersize": 13},
    }
    for kind, style in styles.items():
        shown = [
            (x, own.mean)
            for x, (is_final, own) in zip(places, points, strict=True)
            if (is_final, own.is_chosen) == kind
        ]
        if shown:
            axes.plot(*zip(*shown, strict=True), linestyle="none", **style)
    if are_numbers and 0 < WIDE_RANGE * min(values) <= max(values):
        axes.set_xscale("log")
    axes.set_xlabel(literal(name))
