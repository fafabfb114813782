"""For each slide, its patches' scores as a table and as a heat map."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
from matplotlib.figure import Figure

from milgpu.core.dataset import Dataset
from milgpu.core.targets.base import Evidence
from milgpu.evaluation.frames import score_columns
from milgpu.evaluation.results import Result
from milgpu.report.figures import literal, save_figure
from milgpu.report.run_files import as_cells, coordinate_columns, rows_of_columns, write_csv
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError, listed

MOST_CELLS = 1500  # along a side; beyond it, a cell shows the highest of its patches


class _Panel(NamedTuple):
    values: np.ndarray  # (instances,)
    title: str
    colormap: str
    low: float  # the ends of the colour scale
    high: float


def write_slides(folder: Path, result: Result, overwrite: bool = True) -> None:
    """Write `ID.csv` and `ID.png` for each bag whose instances all have coordinates; of merged bags, for each slide.

    Parameters
    ----------
    folder : Path
    result : Result
        From `evaluate`, on data with coordinates.
    overwrite : bool
        Without it, a file in the way is an `InputError`, and nothing is written.
    """
    data = result.data
    assert data.coords is not None
    slides = list(_slides(data))
    if not overwrite:
        _check_free(folder, [name for name, _, _ in slides])
    (fold,) = result.folds
    instance_scores = {kind: values for kind, values in fold.scores.items() if kind != "bag"}
    for name, bag, rows in monitor.counted("heat maps", slides):
        coords = data.coords[rows]
        if np.isfinite(coords).all():
            scores = {kind: values[rows] for kind, values in instance_scores.items()}
            stem = _file_stem(name)
            columns = coordinate_columns(coords) | as_cells(score_columns(scores, "instance", result.target))
            write_csv(folder / f"{stem}.csv", list(columns), rows_of_columns(columns))
            bag_id = str(data.bag_ids[bag])
            title = name if name == bag_id else f"{name}, of {bag_id}"
            evidence = result.target.evidence(fold.scores["bag"][bag : bag + 1])
            # A patient's slides share their colour scales.
            of_bag = slice(data.bags.starts[bag], data.bags.starts[bag] + data.bags.sizes[bag])
            panels = _panels(instance_scores, evidence, rows, of_bag)
            figure = _heat_map(f"{title}: predicted {evidence.prediction}", coords, panels)
            save_figure(figure, folder / f"{stem}.png")


def _slides(data: Dataset) -> Iterator[tuple[str, int, slice]]:
    """Each slide's name, the index of its bag, and its rows. A merged bag has several."""
    starts = data.bags.starts if data.source_instances is None else np.flatnonzero(data.source_instances == 0)
    names = data.bag_ids if data.source_bags is None else data.source_bags[starts]
    bags = np.searchsorted(data.bags.starts, starts, "right") - 1
    for name, bag, (start, stop) in zip(names, bags.tolist(), pairwise([*starts, data.bags.n_instances]), strict=True):
        yield str(name), bag, slice(start, stop)


def _check_free(folder: Path, bag_ids: list[str]) -> None:
    names = [_file_stem(bag_id) + suffix for bag_id in bag_ids for suffix in (".csv", ".png")]
    taken = [name for name in names if (folder / name).exists()]
    if taken:
        raise InputError(f"heat maps would replace {listed(taken)} in {folder}; choose another hydra.run.dir")


def _file_stem(bag_id: str) -> str:
    """The id with its slashes percent-encoded, so that it cannot name another folder."""
    return re.sub(r"[/\\]", lambda slash: quote(slash[0], safe=""), bag_id)


def _panels(scores: dict[str, np.ndarray], evidence: Evidence, rows: slice, of_bag: slice) -> list[_Panel]:
    """For some rows, the scores that the target chooses to show, and any attention, on the scales of their bag."""
    shown = {kind: values if values.ndim == 1 else values[:, evidence.column or 0] for kind, values in scores.items()}
    values = shown["instance"]
    if evidence.neutral is None:
        low, high = np.quantile(values[of_bag], [0.01, 0.99]).tolist()
        panels = [_Panel(values[rows], evidence.caption, "plasma", low, high)]
    else:
        limit = max(float(np.quantile(np.abs(values[of_bag]), 0.99)), 1e-9)
        panels = [_Panel(values[rows], evidence.caption, "coolwarm", -limit, limit)]
    if "attention" in shown:
        attention = shown["attention"]
        panels.append(_Panel(attention[rows], "attention", "viridis", 0.0, float(attention[of_bag].max())))
    return panels


def _heat_map(title: str, coords: np.ndarray, panels: list[_Panel]) -> Figure:
    figure = Figure((5.8 * len(panels), 4.8))
    margin = 0.13 / len(panels)
    # A layout engine would double the time.
    figure.subplots_adjust(left=margin, bottom=0.07, right=1 - margin / 2, top=0.87, wspace=0.2)
    figure.suptitle(literal(title), fontsize="medium")
    (row_of_axes,) = figure.subplots(1, len(panels), squeeze=False)
    for axes, panel in zip(row_of_axes, panels, strict=True):
        image, extent = raster(coords, panel.values)
        drawn = axes.imshow(
            image, panel.colormap, vmin=panel.low, vmax=panel.high, extent=extent, interpolation="nearest"
        )
        axes.set_title(literal(panel.title), fontsize="medium")
        axes.locator_params(nbins=4)  # coordinates run to six digits
        figure.colorbar(drawn, shrink=0.8)
    return figure


def raster(coords: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, tuple[float, float, float, float]]:
    """Lay patches' values out as an image.

    A cell is as wide as the median step between neighbouring patches, which also serves where patches overlap.

    Parameters
    ----------
    coords : ndarray of shape (instances, 2)
        The x and y of each patch.
    values : ndarray of shape (instances,)

    Returns
    -------
    image : ndarray of shape (height, width)
        The highest value in each cell; NaN where there is no patch.
    extent : (left, right, bottom, top)
        In the units of `coords`, as `imshow` takes it.
    """
    coords = coords.astype(np.float64)
    origin = coords.min(0)
    cell = _cell_width(coords)
    columns, rows = np.floor((coords - origin) / cell + 0.5).astype(np.int64).T
    image = np.full((rows.max() + 1, columns.max() + 1), np.nan)
    np.fmax.at(image, (rows, columns), values)
    left, top = origin
    height, width = image.shape
    return image, (left, left + cell * width, top + cell * height, top)


def _cell_width(coords: np.ndarray) -> float:
    steps = []  # between neighbours in a row, and between neighbours in a column
    for along, across in ((0, 1), (1, 0)):
        order = np.lexsort((coords[:, along], coords[:, across]))
        moves = np.diff(coords[order], axis=0)
        in_line = (moves[:, across] == 0) & (moves[:, along] > 0)
        steps += moves[in_line, along].tolist()
    span = np.ptp(coords, axis=0).max()
    # Patches that lie on no grid are taken to be spread evenly over a square.
    usual_step = float(np.median(steps)) if steps else span / len(coords) ** 0.5
    return max(usual_step, span / MOST_CELLS) or 1.0  # a single point has no span
