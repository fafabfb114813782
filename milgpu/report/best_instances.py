"""The instances that score highest, as the things themselves: a sheet of tiles, or an SDF of conformers."""

import logging
import math
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from milgpu.data.numbers import one_line
from milgpu.data.raw.molecules import as_record, records
from milgpu.data.raw.pictures import open_picture
from milgpu.evaluation.results import Result
from milgpu.report.plots import literal, save_figure
from milgpu.report.scored_slides import ScoredSlide, scored_bags, shown
from milgpu.runtime.errors import InputError
from milgpu.runtime.files import replacing

log = logging.getLogger(__name__)
TILES = 40
COLUMNS = 8
FEWEST_OF_A_SLIDE = 3  # a slide may give this many tiles, and more only where there are few slides
PIXELS = 160


class _Tile(NamedTuple):
    score: float
    slide: int
    x: int
    y: int


def write_top_tiles(path: Path, slides: Sequence[ScoredSlide]) -> None:
    """Draw the tiles with the highest scores, cut from the slides' images. Without those, warn."""
    slides = [slide for slide in slides if slide.image is not None and slide.image.is_file()]
    if not slides:
        log.warning("warning: top_tiles needs the images, where they lay when milgpu.extract made the features")
        return
    tiles = _top_tiles(slides)
    pixels: dict[_Tile, Any] = {}
    for number, own in groupby(sorted(tiles, key=lambda tile: tile.slide), lambda tile: tile.slide):
        slide = slides[number]
        assert slide.image is not None
        width, height = (1, 1) if slide.sides is None else slide.sides.round().astype(int).tolist()
        try:
            with open_picture(slide.image) as picture:
                pixels |= {tile: picture.tile(tile.x, tile.y, (width, height), PIXELS) for tile in own}
        except InputError as error:
            log.warning("warning: top_tiles leaves out %s, since %s", slide.name, error)
    tiles = [tile for tile in tiles if tile in pixels]
    if not tiles:
        return
    n_rows = math.ceil(len(tiles) / COLUMNS)
    figure = Figure((1.5 * COLUMNS, 1.8 * n_rows))
    figure.subplots_adjust(0.01, 0.01, 0.99, 1 - 0.2 / n_rows, 0.06, 0.3)
    for place, tile in enumerate(tiles, 1):
        axes = figure.add_subplot(n_rows, COLUMNS, place)
        axes.imshow(pixels[tile])
        axes.set_title(
            f"{literal(slides[tile.slide].name[:23])}\n{tile.score:.3g} at {tile.x}, {tile.y}", size="x-small"
        )
        axes.set_axis_off()
    save_figure(figure, path)


def _top_tiles(slides: Sequence[ScoredSlide]) -> list[_Tile]:
    most_of_one = max(FEWEST_OF_A_SLIDE, math.ceil(TILES / len(slides)))
    tiles = []
    for number, slide in enumerate(slides):
        scores = slide.shown("instance")
        for row in np.argsort(-scores, kind="stable")[:most_of_one]:
            x, y = slide.coords[row].round().astype(int).tolist()
            tiles.append(_Tile(float(scores[row]), number, x, y))
    return sorted(tiles, key=lambda tile: -tile.score)[:TILES]


def write_best_conformers(path: Path, result: Result) -> None:
    """Write each held-out molecule's highest-scoring conformer, with its score and the molecule's."""
    data = result.data
    if data.conformers is None or data.instance_ids is None or not data.conformers.is_file():
        log.warning("warning: the best conformers are not written, since there is no file %s", data.conformers)
        return
    best = {}
    for bag in scored_bags(result):
        scores = shown(bag.of_bag["instance"], result.target.evidence(bag.bag_scores))
        of_molecule = {f"molecule_{name}": values[0] for name, values in result.target.columns(bag.bag_scores).items()}
        best[one_line(data.instance_ids[bag.rows][scores.argmax()])] = {"score": scores.max(), **of_molecule}
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        for title, text in records(data.conformers):
            if title in best:
                file.write(as_record(title, text, best.pop(title)))
        if best:
            raise InputError(f"{data.conformers} has no conformer {next(iter(best))}; extract the molecules again")
