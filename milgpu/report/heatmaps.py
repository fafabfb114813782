"""For each slide, its patches' scores as a table and as a heat map."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
from matplotlib.figure import Figure

from milgpu.core.targets import Classes
from milgpu.evaluation.results import Result
from milgpu.report.figures import literal, save_figure
from milgpu.report.run_files import coordinate_columns, rows_of_columns, score_columns, write_csv
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError, listed

MOST_CELLS = 1500  # along a side; beyond it, a cell shows the highest of its patches


class _Panel(NamedTuple):
    values: np.ndarray  # (instances,)
    title: str
    colormap: str
    low: float  # the ends of the colour scale
    high: float | None


def write_slides(folder: Path, result: Result, overwrite: bool = True) -> None:
    """Write `ID.csv` and `ID.png` for each bag whose instances all have coordinates.

    Parameters
    ----------
    folder : Path
    result : Result
        From `evaluate`, on data with coordinates.
    overwrite : bool
        Without it, a file in the way is an `InputError`, and nothing is written.
    """
    data = result.data
    if not overwrite:
        _check_free(folder, data.bag_ids.tolist())
    assert data.coords is not None
    (fold,) = result.folds
    instance_scores = {kind: values for kind, values in fold.scores.items() if kind != "bag"}
    predicted_codes = result.target.predict_codes(fold.scores["bag"]).tolist()
    with monitor.progress("heat maps", len(data)) as advance:
        for index, bag_id in enumerate(data.bag_ids.tolist()):
            start = data.bags.starts[index]
            rows = slice(start, start + data.bags.sizes[index])
            coords = data.coords[rows]
            if np.isfinite(coords).all():
                scores = {kind: values[rows] for kind, values in instance_scores.items()}
                stem = _file_stem(str(bag_id))
                columns = coordinate_columns(coords) | score_columns(scores, "instance", result.classes)
                write_csv(folder / f"{stem}.csv", list(columns), rows_of_columns(columns))
                figure = _heat_map(str(bag_id), coords, scores, result.target, predicted_codes[index])
                save_figure(figure, folder / f"{stem}.png")
            advance(1)


def _check_free(folder: Path, bag_ids: list[object]) -> None:
    names = [_file_stem(str(bag_id)) + suffix for bag_id in bag_ids for suffix in (".csv", ".png")]
    taken = [name for name in names if (folder / name).exists()]
    if taken:
        raise InputError(f"heat maps would replace {listed(taken)} in {folder}; choose another hydra.run.dir")


def _file_stem(bag_id: str) -> str:
    """The id with its slashes percent-encoded, so that it cannot name another folder."""
    return re.sub(r"[/\\]", lambda slash: quote(slash[0], safe=""), bag_id)


def _panels(scores: dict[str, np.ndarray], target: Classes, predicted_code: int) -> list[_Panel]:
    """The evidence for the class that the target chooses to explain, and the attention if there is any."""
    shown = target.class_to_explain(predicted_code)
    evidence = target.for_class(scores["instance"], shown)
    limit = max(float(np.quantile(np.abs(evidence), 0.99)), 1e-9)
    panels = [_Panel(evidence, f"evidence for {target.classes[shown]} (log odds)", "coolwarm", -limit, limit)]
    if "attention" in scores:
        attention = target.for_class(scores["attention"], shown)
        panels.append(_Panel(attention, "attention", "viridis", 0.0, None))
    return panels


def _heat_map(
    bag_id: str, coords: np.ndarray, scores: dict[str, np.ndarray], target: Classes, predicted_code: int
) -> Figure:
    panels = _panels(scores, target, predicted_code)
    figure = Figure((5.8 * len(panels), 4.8))
    margin = 0.13 / len(panels)
    # A layout engine would double the time.
    figure.subplots_adjust(left=margin, bottom=0.07, right=1 - margin / 2, top=0.87, wspace=0.2)
    figure.suptitle(literal(f"{bag_id}: predicted {target.classes[predicted_code]}"), fontsize="medium")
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
