"""Where an image's instances lie: on a grid over its tissue, or at the points of a table."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from milgpu.core.labels import find_named, same_label
from milgpu.data.cohorts.sheets import open_sheet
from milgpu.data.files import errors_named
from milgpu.data.numbers import MISSING
from milgpu.data.options import Options
from milgpu.data.raw.pictures import IMAGES, SLIDES, Picture
from milgpu.data.tables.columns import Texts, as_feature
from milgpu.data.tables.roles import find_roles
from milgpu.runtime.errors import InputError, listed

OVERVIEW = 2048  # pixels along the longer side of the picture in which tissue is found
GLASS = 205  # a pixel is background if no channel is darker than this, and it is grey
GREY = 20  # the most by which a grey pixel's channels differ
BLACK = 15  # it is also background if no channel is brighter than this


def tile_side(picture: Picture, tile: int, mpp: float | None) -> int:
    """The side, at the full resolution, of a tile of `tile` pixels at `mpp`. That applies only to slides."""
    if mpp is None or not picture.is_slide:
        return tile
    if picture.mpp is None:
        raise InputError("the slide does not say its resolution; mpp=null takes its pixels as they are")
    return max(1, round(tile * mpp / picture.mpp))


def tissue_grid(picture: Picture, side: int, overlap: float, min_tissue: float) -> np.ndarray:
    """The top left corners, of shape (tiles, 2), of the whole tiles of a grid that have enough tissue, row by row."""
    step = max(1, round(side * (1 - overlap)))
    xs = np.arange(0, picture.width - side + 1, step)
    ys = np.arange(0, picture.height - side + 1, step)
    if not len(xs) or not len(ys):
        raise InputError(f"it is {picture.width} by {picture.height} pixels, which is less than one tile of {side}")
    kept = np.ones((len(ys), len(xs)), bool)
    if min_tissue:
        is_tissue = tissue_mask(np.asarray(picture.overview(OVERVIEW)))
        by_row = _means_over(is_tissue, ys / picture.height, side / picture.height)
        kept = min_tissue <= _means_over(by_row.T, xs / picture.width, side / picture.width).T
    if not kept.any():
        raise InputError("no tile has enough tissue; lower min_tissue")
    rows, columns = np.nonzero(kept)
    return np.column_stack([xs[columns], ys[rows]])


def tissue_mask(rgb: np.ndarray) -> np.ndarray:
    """Of shape (height, width): the pixels that are neither blank glass nor black."""
    darkest = rgb.min(2)
    brightest = rgb.max(2)
    is_glass = (darkest > GLASS) & (brightest - darkest < GREY)
    return ~is_glass & (brightest > BLACK)


def _means_over(values: np.ndarray, starts: np.ndarray, length: float) -> np.ndarray:
    """The mean of each run of rows. The runs' starts and their length are shares of all the rows."""
    firsts = np.minimum((starts * len(values)).round().astype(int), len(values) - 1)
    count = max(1, round(length * len(values)))
    return np.array([values[first : first + count].mean(0) for first in firsts])


class Points(NamedTuple):
    """One image's rows of a table: their x and y, of shape (points, 2), and any labels as 1, 0 or NaN."""

    centres: np.ndarray
    labels: np.ndarray | None

    def corners(self, picture: Picture, side: int) -> np.ndarray:
        """Those of the squares around the points."""
        outside = ((self.centres < -side) | (self.centres > np.add([picture.width, picture.height], side))).any(1)
        if outside.any():
            x, y = self.centres[outside.argmax()]
            raise InputError(f"the point ({x:g}, {y:g}) lies outside its {picture.width} by {picture.height} pixels")
        return (self.centres - side / 2).round().astype(np.int64)


def read_points(table: Any, instance_label: str | None, positive: Any) -> dict[str, Points]:
    """Each image's points, by its name without the extension, from a table with columns for the image, x and y."""
    if (instance_label is None) != (positive is None):
        raise InputError("instance_label and positive go together: a column of the points, and its positive value")
    sheet = open_sheet(table, Options())
    source = sheet.source
    with errors_named(sheet.name):
        roles = find_roles(source, Options(), ("bag",))
        axes = [source.find("x"), source.find("y")]
        if "bag" not in roles or None in axes:
            raise InputError(f"points need the columns image, x and y; it has {listed(source.columns, 8)}")
        decimal = source.find_decimal([source.require(axis, "points") for axis in "xy"])
        centres = np.column_stack(
            [_numbers(sheet.frame[index], name, decimal) for index, name in zip(axes, "xy", strict=True)]
        )
        labels = None
        if instance_label is not None:
            labels = _flags(sheet.texts(source.require(instance_label, "instance_label")), str(positive))
        names = pd.Series(list(map(_without_extension, sheet.texts(roles["bag"]))))
    rows_by_name = names.groupby(names).indices
    return {
        name: Points(centres[rows], None if labels is None else labels[rows]) for name, rows in rows_by_name.items()
    }


def _numbers(cells: pd.Series, name: str, decimal: str) -> np.ndarray:
    column = as_feature(cells, name, decimal)
    if isinstance(column, Texts) or not np.isfinite(column.to_numpy()).all():
        raise InputError(f"every point needs a number as its {name}")
    return column.to_numpy()


def _flags(texts: np.ndarray, positive: str) -> np.ndarray:
    levels, level_of_row = np.unique(texts.astype(str), return_inverse=True)
    named = find_named(positive, levels.tolist())
    positive = positive if named is None else levels[named].item()
    flags = np.array(
        [np.nan if level in MISSING or not level else same_label(level, positive) for level in levels.tolist()]
    )
    if not (flags == 1).any():
        raise InputError(f"no point is {positive!r}; they are {listed(levels)}")
    return flags[level_of_row].astype(np.float32)


def _without_extension(name: str) -> str:
    suffix = Path(name).suffix
    return name.removesuffix(suffix if suffix.lower() in (*IMAGES, *SLIDES) else "").replace("\\", "/")
