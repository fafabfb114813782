"""Where an image's instances lie: on a grid over its tissue, or at the points of a table."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from milgpu.core.labels import find_named, same_label
from milgpu.data.cohorts.sheets import open_sheet
from milgpu.data.files import errors_named
from milgpu.data.numbers import MISSING
from milgpu.data.options import Options
from milgpu.data.raw.image_files import without_extension
from milgpu.data.raw.pictures import Picture, Size
from milgpu.data.tables.columns import Texts, as_feature
from milgpu.data.tables.roles import find_roles
from milgpu.runtime.errors import InputError, listed

OVERVIEW = 2048  # pixels along the longer side of the picture in which tissue is found
MOST_PLACES = 30_000_000  # on one image's grid


def _grid(picture: Picture, size: Size, overlap: float) -> tuple[np.ndarray, np.ndarray]:
    """The left edges and the top edges of the whole tiles of a grid."""
    across, down = (
        range(0, length - side + 1, max(1, round(side * (1 - overlap))))
        for length, side in zip((picture.width, picture.height), size, strict=True)
    )
    if not across or not down:
        raise InputError(
            f"it is {picture.width} by {picture.height} pixels, which is less than one tile of {size[0]}; "
            "lower tile or mpp"
        )
    if len(across) * len(down) > MOST_PLACES:
        count = f"{len(across) * len(down):,} tiles, and the limit is {MOST_PLACES:,}"
        raise InputError(f"its grid would have {count}; raise tile or mpp, or lower overlap")
    return np.array(across), np.array(down)


def tissue_grid(
    picture: Picture, size: Size, overlap: float, min_tissue: float, find_tissue: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """The top left corners, of shape (tiles, 2), of the whole tiles of a grid that have enough tissue, row by row.

    `find_tissue` makes a mask from the pixels of an overview.
    """
    xs, ys = _grid(picture, size, overlap)
    kept = np.ones((len(ys), len(xs)), bool)
    if min_tissue:
        is_tissue = find_tissue(np.asarray(picture.overview(OVERVIEW)))
        by_row = _means_over(is_tissue, ys / picture.height, size[1] / picture.height)
        kept = min_tissue <= _means_over(by_row.T, xs / picture.width, size[0] / picture.width).T
    if not kept.any():
        raise InputError("no tile has enough tissue; lower min_tissue")
    rows, columns = np.nonzero(kept)
    return np.column_stack([xs[columns], ys[rows]])


def _means_over(values: np.ndarray, starts: np.ndarray, length: float) -> np.ndarray:
    """The mean of each run of rows. The runs' starts and their length are shares of all the rows."""
    firsts = np.minimum((starts * len(values)).round().astype(int), len(values) - 1)
    count = max(1, round(length * len(values)))
    return np.array([values[first : first + count].mean(0) for first in firsts])


class Points(NamedTuple):
    """One image's rows of a table: their x and y, of shape (points, 2), and any labels as 1, 0 or NaN."""

    centres: np.ndarray
    labels: np.ndarray | None

    def corners(self, picture: Picture, size: Size) -> np.ndarray:
        """Those of the tiles around the points."""
        sides = np.array(size)
        outside = ((self.centres < -sides) | (self.centres > np.add([picture.width, picture.height], sides))).any(1)
        if outside.any():
            x, y = self.centres[outside.argmax()]
            raise InputError(f"the point ({x:g}, {y:g}) lies outside its {picture.width} by {picture.height} pixels")
        return (self.centres - sides / 2).round().astype(np.int64)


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
        names = pd.Series([without_extension(name).replace("\\", "/") for name in sheet.texts(roles["bag"])])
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
