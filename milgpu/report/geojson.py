"""A slide's scores as GeoJSON, with the properties that QuPath imports."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from milgpu.core.targets import Classes
from milgpu.evaluation.frames import score_columns
from milgpu.report.scored_slides import ScoredSlide
from milgpu.runtime.files import replacing


def write_geojson(path: Path, slide: ScoredSlide) -> None:
    """Write a feature for each instance: a square for a tile, or else a point. Its scores are measurements."""
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        for number, feature in enumerate(_features(slide)):
            file.write((",\n" if number else "\n") + json.dumps(feature))
        file.write("\n]}\n")


def _features(slide: ScoredSlide) -> Iterator[dict[str, Any]]:
    columns = score_columns(slide.scores(), "instance", slide.target)
    measurements = {
        name: values.tolist() for name, values in columns.items() if name.startswith(("score", "attention"))
    }
    for row, (x, y) in enumerate(slide.coords.tolist()):
        properties: dict[str, Any] = {"objectType": "detection" if slide.size is None else "tile"}
        properties["measurements"] = {name: values[row] for name, values in measurements.items()}
        if isinstance(slide.target, Classes):
            properties["classification"] = {"name": str(columns["prediction"][row])}
        yield {"type": "Feature", "geometry": _geometry(x, y, slide.size), "properties": properties}


def _geometry(x: float, y: float, size: float | None) -> dict[str, Any]:
    if size is None:
        return {"type": "Point", "coordinates": [x, y]}
    ring = [[x, y], [x + size, y], [x + size, y + size], [x, y + size], [x, y]]
    return {"type": "Polygon", "coordinates": [ring]}
