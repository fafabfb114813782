"""A slide's scores as GeoJSON, with the properties that QuPath imports, and in its coordinates."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from milgpu.data.raw.pictures import IMAGES, Resolution, read_header
from milgpu.data.raw.tiles import users_resolutions
from milgpu.evaluation.results import score_columns
from milgpu.report.scored_slides import ScoredSlide
from milgpu.runtime.errors import InputError, listed
from milgpu.runtime.files import replacing

log = logging.getLogger(__name__)
# By class. Of two, the first is blue and the second red, as in a heat map.
COLOURS = [(59, 76, 192), (200, 30, 40), (40, 160, 60), (255, 150, 20), (150, 90, 190), (20, 190, 200), (140, 90, 70)]
COLOURS += [(230, 120, 195), (190, 190, 30), (120, 120, 120)]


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
