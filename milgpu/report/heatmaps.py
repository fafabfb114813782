"""For each slide, its patches' scores as a table, as a heat map, and as GeoJSON that QuPath imports."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize, TwoSlopeNorm
from matplotlib.figure import Figure

from milgpu.data.raw.pictures import IMAGES, Resolution, open_picture, read_header
from milgpu.data.raw.tiles import users_resolutions
from milgpu.evaluation.results import score_columns
from milgpu.report.plots import literal, save_figure
from milgpu.report.run_files import as_cells, coordinate_columns, rows_of_columns, write_csv
from milgpu.report.scored_slides import ScoredSlide
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError, listed
from milgpu.runtime.files import replacing

log = logging.getLogger(__name__)
BACKDROP = 800  # pixels along the longer side of the image under a map
OPACITY = 0.6  # of the tiles over it
LEAST_SHARE = 1 / 400  # of a map's width that a tile is drawn at, so that none vanishes
LEAST_RED = 0.25  # the top of the colour scale is at least this share of its bottom
TITLE_END = 100  # characters that are shown of each end of a long title
CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
# By class. Of two, the first is blue and the second red, as in a heat map.
COLOURS = [(59, 76, 192), (200, 30, 40), (40, 160, 60), (255, 150, 20), (150, 90, 190), (20, 190, 200), (140, 90, 70)]
COLOURS += [(230, 120, 195), (190, 190, 30), (120, 120, 120)]


class _Panel(NamedTuple):
    values: np.ndarray  # (instances,)
    title: str
    colormap: str
    norm: Normalize


class _Backdrop(NamedTuple):
    pixels: np.ndarray
    extent: tuple[float, float, float, float]


def check_free(folder: Path, slides: Iterable[ScoredSlide]) -> None:
    """Raise `InputError` if a slide's files would replace any in the folder."""
    names = [slide.stem + suffix for slide in slides for suffix in (".csv", ".png", ".geojson")]
    taken = [name for name in names if (folder / name).exists()]
    if taken:
        raise InputError(f"heat maps would replace {listed(taken)} in {folder}; choose another hydra.run.dir")


def write_maps(folder: Path, slides: Sequence[ScoredSlide]) -> None:
    """Write each slide's table and heat map."""
    for slide in monitor.counted("heat maps", slides):
        write_table(folder, slide)
        save_figure(heat_map(slide), folder / f"{slide.stem}.png")


def write_table(folder: Path, slide: ScoredSlide) -> None:
    """Write a slide's coordinates and scores."""
    columns = coordinate_columns(slide.coords) | as_cells(score_columns(slide.scores(), "instance", slide.target))
    write_csv(folder / f"{slide.stem}.csv", list(columns), rows_of_columns(columns))


def heat_map(slide: ScoredSlide) -> Figure:
    """A slide's scores, and any attention. If its image is known, that comes first, and lies under them."""
    panels = _panels(slide)
    backdrop = _backdrop(slide)
    n_axes = len(panels) + (backdrop is not None)
    figure = Figure((5.8 * n_axes, 4.8))
    margin = 0.13 / n_axes
    # A layout engine would double the time.
    figure.subplots_adjust(left=margin, bottom=0.07, right=1 - margin / 2, top=0.87, wspace=0.2)
    figure.suptitle(literal(_shortened(slide.title)), fontsize="medium")
    (row_of_axes,) = figure.subplots(1, n_axes, squeeze=False)
    if backdrop is not None:
        row_of_axes[0].imshow(backdrop.pixels, extent=backdrop.extent)
    for axes, panel in zip(row_of_axes[-len(panels) :], panels, strict=True):
        if backdrop is not None:  # in grey, which leaves the colours to the scores
            axes.imshow(backdrop.pixels.mean(2), "gray", vmin=0, vmax=255, extent=backdrop.extent)
        figure.colorbar(_drawn(axes, slide, panel, backdrop), ax=axes, shrink=0.8).ax.set_yscale("linear")
        axes.set_title(literal(panel.title), fontsize="medium")
    for axes in row_of_axes:
        axes.locator_params(nbins=4)  # coordinates run to six digits
    return figure


def _shortened(title: str) -> str:
    return title if len(title) <= 2 * TITLE_END else f"{title[:TITLE_END]}…{title[-TITLE_END:]}"


def _backdrop(slide: ScoredSlide) -> _Backdrop | None:
    if slide.image is None:
        return None
    try:
        with open_picture(slide.image) as picture:
            return _Backdrop(np.asarray(picture.overview(BACKDROP)), (0, picture.width, picture.height, 0))
    except InputError as error:
        log.warning("warning: the map of %s has no image, since %s: %s", slide.name, slide.image, error)
        return None


def _panels(slide: ScoredSlide) -> list[_Panel]:
    """The scores that the target chooses to show, and any attention. A patient's slides share their scales."""
    values = slide.shown("instance", of_bag=True)
    if slide.evidence.neutral is None:
        colormap = "plasma"
        norm = Normalize(*np.quantile(values, [0.01, 0.99]).tolist())
    else:
        colormap = "coolwarm"
        limit = max(float(np.quantile(np.abs(values), 0.99)), 1e-9)
        # A few positive tiles must show among many that are far below zero.
        norm = TwoSlopeNorm(0.0, -limit, float(np.clip(values.max(), LEAST_RED * limit, limit)))
    panels = [_Panel(slide.shown("instance"), slide.evidence.caption, colormap, norm)]
    if "attention" in slide.of_bag:
        most = float(slide.shown("attention", of_bag=True).max())
        panels.append(_Panel(slide.shown("attention"), "attention", "viridis", Normalize(0.0, most)))
    return panels


def _drawn(axes: Axes, slide: ScoredSlide, panel: _Panel, backdrop: _Backdrop | None) -> Any:
    """Tiles at their true size, or else points. Where they overlap, the highest lies on top."""
    order = np.argsort(panel.values, kind="stable")
    coords = slide.coords[order].astype(np.float64)
    span = float(np.ptp(coords, axis=0).max()) or 1.0
    style: dict[str, Any] = {"cmap": panel.colormap, "norm": panel.norm, "linewidths": 0}
    style["alpha"] = None if backdrop is None else OPACITY
    drawn: Any
    if slide.sides is None:
        area = np.clip(15_000 / len(coords), 1, 40)
        drawn = axes.scatter(coords[:, 0], coords[:, 1], s=float(area), c=panel.values[order], **style)
        low, high = coords.min(0) - 0.03 * span, coords.max(0) + 0.03 * span
    else:
        side = np.maximum(slide.sides, LEAST_SHARE * span)
        drawn = PolyCollection(list(coords[:, None] + side * CORNERS), antialiaseds=False, **style)
        drawn.set_array(panel.values[order])
        axes.add_collection(drawn, autolim=False)
        low, high = coords.min(0), coords.max(0) + side
    left, right, bottom, top = (low[0], high[0], high[1], low[1]) if backdrop is None else backdrop.extent
    axes.set(xlim=(left, right), ylim=(bottom, top), aspect="equal")
    return drawn


def placed(slides: Sequence[ScoredSlide], slide_mpp: Any) -> list[tuple[ScoredSlide, Resolution]]:
    """The slides that can be placed, each with the size of a pixel in the units of its coordinates.

    Those in micrometres need `slide_mpp`, a number or a table, and are warned of without it.
    """
    names = [slide.name for slide in slides if slide.tiling and slide.tiling.in_micrometres]
    known = users_resolutions(slide_mpp, names) if names else {}
    unknown = set(names) - known.keys()
    if unknown:
        log.warning(
            "warning: %s get no GeoJSON, since their coordinates are micrometres and QuPath's are pixels; "
            "state the slides' resolution with slide_mpp, a number or a table of slide and mpp",
            listed(sorted(unknown)),
        )
    return [(slide, known.get(slide.name, (1.0, 1.0))) for slide in slides if slide.name not in unknown]


def write_geojson(path: Path, slide: ScoredSlide, pixel: Resolution = (1.0, 1.0)) -> None:
    """Write a feature for each instance: a rectangle for a tile, or else a point. Its scores are measurements.

    Coordinates are pixels, each of the size `pixel`, from the corner of the scanned area, to which QuPath crops.
    """
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        for number, feature in enumerate(_features(slide, pixel)):
            file.write((",\n" if number else "\n") + json.dumps(feature))
        file.write("\n]}\n")


def _origin(slide: ScoredSlide) -> tuple[int, int]:
    """As the features state it, or else as their image does."""
    if slide.tiling and slide.tiling.origin is not None:
        return slide.tiling.origin
    if slide.image is not None and slide.image.suffix.lower() not in IMAGES:
        try:
            return read_header(slide.image).origin
        except InputError as error:
            log.warning("warning: the GeoJSON of %s may be shifted, since %s: %s", slide.name, slide.image, error)
    return 0, 0


def _features(slide: ScoredSlide, pixel: Resolution) -> Iterator[dict[str, Any]]:
    columns = score_columns(slide.scores(), "instance", slide.target)
    measurements = {
        name: values.tolist() for name, values in columns.items() if name.startswith(("score", "attention"))
    }
    corners = slide.coords.astype(np.float64) / pixel - _origin(slide)
    sides = None if slide.sides is None else (slide.sides / pixel).tolist()
    colours = {str(name): COLOURS[number % len(COLOURS)] for number, name in enumerate(slide.target.class_names)}
    for row, (x, y) in enumerate(corners.tolist()):
        properties: dict[str, Any] = {"objectType": "detection" if slide.size is None else "tile"}
        properties["measurements"] = {name: values[row] for name, values in measurements.items()}
        if colours:  # QuPath rejects a class that has a name and no colour
            name = str(columns["prediction"][row])
            properties["classification"] = {"name": name, "color": colours[name]}
        yield {"type": "Feature", "geometry": _geometry(x, y, sides), "properties": properties}


def _geometry(x: float, y: float, sides: list[float] | None) -> dict[str, Any]:
    if sides is None:
        return {"type": "Point", "coordinates": [x, y]}
    right = x + sides[0]
    bottom = y + sides[1]
    return {"type": "Polygon", "coordinates": [[[x, y], [right, y], [right, bottom], [x, bottom], [x, y]]]}
