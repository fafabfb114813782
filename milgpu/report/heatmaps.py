"""For each slide, its patches' scores as a table and as a picture."""

import re
from pathlib import Path
from urllib.parse import quote

import numpy as np
from matplotlib.figure import Figure

from milgpu.core.targets import predicted
from milgpu.evaluation.results import Result
from milgpu.report.figures import literal, save_figure
from milgpu.report.run_files import coordinate_columns, score_columns, write_csv
from milgpu.runtime import monitor

MOST_CELLS = 1500  # along a side; beyond it, a cell shows the highest of its patches


def write_slides(folder: Path, result: Result) -> None:
    """`ID.csv` and `ID.png` for each bag of `evaluate`'s result that has coordinates."""
    data, (fold,) = result.data, result.folds
    assert data.coords is not None
    with monitor.progress("heat maps", len(data)) as advance:
        for number, name in enumerate(data.bag_ids.tolist()):
            rows = slice(data.bags.starts[number], data.bags.starts[number] + data.bags.sizes[number])
            if np.isfinite(coords := data.coords[rows]).all():
                scores = {level: values[rows] for level, values in fold.scores.items() if level != "bag"}
                columns = coordinate_columns(coords) | score_columns(scores, "instance", result.classes)
                stem = re.sub(r"[/\\]", lambda mark: quote(mark[0], safe=""), str(name))
                write_csv(
                    folder / f"{stem}.csv", list(columns), zip(*(v.tolist() for v in columns.values()), strict=True)
                )
                verdict = int(predicted(fold.scores["bag"][number : number + 1])[0])
                save_figure(_figure(str(name), coords, scores, result.classes, verdict), folder / f"{stem}.png")
            advance(1)


def _figure(name: str, coords: np.ndarray, scores: dict[str, np.ndarray], classes: np.ndarray, verdict: int) -> Figure:
    """Evidence for the positive class, or among several for the predicted one; attention, if any, beside it."""
    shown = verdict if len(classes) > 2 else 1
    kinds = [scores[kind] for kind in ("instance", "attention") if kind in scores]
    evidence, *attention = (values if values.ndim == 1 else values[:, shown] for values in kinds)
    limit = max(float(np.quantile(np.abs(evidence), 0.99)), 1e-9)
    panels = [(evidence, f"evidence for {classes[shown]} (log odds)", "coolwarm", limit)]
    panels += [(values, "attention", "viridis", 0.0) for values in attention]
    figure, margin = Figure((5.8 * len(panels), 4.8)), 0.13 / len(panels)
    figure.subplots_adjust(margin, 0.07, 1 - margin / 2, 0.87, 0.2)  # a layout engine would double the time
    figure.suptitle(literal(f"{name}: predicted {classes[verdict]}"), fontsize="medium")
    for axes, (values, title, colours, limit) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
    ):
        image, extent = raster(coords, values)
        low, high = (-limit, limit) if limit else (0.0, None)
        picture = axes.imshow(image, colours, vmin=low, vmax=high, extent=extent, interpolation="nearest")
        axes.set_title(literal(title), fontsize="medium")
        axes.locator_params(nbins=4)  # coordinates run to six digits
        figure.colorbar(picture, shrink=0.8)
    return figure


def raster(coords: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, tuple[float, float, float, float]]:
    """An image with NaN where there is no patch, and its (left, right, bottom, top).

    A cell is as wide as the usual step between neighbouring patches, which also serves where patches overlap.
    """
    coords, steps = coords.astype(np.float64), []
    for along, across in ((0, 1), (1, 0)):
        moves = np.diff(coords[np.lexsort((coords[:, along], coords[:, across]))], axis=0)
        steps += moves[(moves[:, across] == 0) & (moves[:, along] > 0), along].tolist()
    low, span = coords.min(0), np.ptp(coords, axis=0).max()
    step = max(float(np.median(steps)) if steps else span / len(coords) ** 0.5, span / MOST_CELLS) or 1.0
    column, row = np.floor((coords - low) / step + 0.5).astype(np.int64).T
    image = np.full((row.max() + 1, column.max() + 1), np.nan)
    np.fmax.at(image, (row, column), values)
    return image, (low[0], low[0] + step * image.shape[1], low[1] + step * image.shape[0], low[1])
