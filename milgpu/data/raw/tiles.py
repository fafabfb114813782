"""How an image is cut: the scale of its tiles, and whether they lie on a grid over its tissue or at given points.

The scale follows from what the files and the user say of each image's resolution. Tissue is told from glass in the
bytes of an overview, of shape (height, width, 3).
"""

import os
import warnings
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image
from scipy import ndimage

from milgpu.core.labels import find_named, same_label
from milgpu.core.rules import Rule
from milgpu.core.schema import are_one_scale
from milgpu.data.cohorts.ids import match_ids
from milgpu.data.cohorts.label_tables import open_table
from milgpu.data.numbers import MISSING
from milgpu.data.opening import errors_named
from milgpu.data.options import Options
from milgpu.data.raw.image_files import without_extension
from milgpu.data.raw.pictures import FINEST, Header, Picture, Resolution, Size
from milgpu.data.tables.columns import Table
from milgpu.data.tables.roles import find_roles
from milgpu.runtime.errors import DataWarning, InputError, listed
from milgpu.runtime.files import existing_file

SQUARE = 0.02  # the most by which a square pixel's sides differ
MOST_ENLARGED = 8  # times
MPP_COLUMNS = ("slide_mpp", "mpp", "mpp_x", "microns_per_pixel", "pixel_size", "resolution")
SLIDE_MPP = Rule(
    f"a number of micrometres from {FINEST}, or a table of images and their mpp",
    lambda value: (
        isinstance(value, str | os.PathLike | Mapping | pd.DataFrame | pd.Series | None)
        or (isinstance(value, Real) and not isinstance(value, bool) and FINEST <= float(value) < np.inf)
    ),
)
USUAL_MPP = 0.5  # for judging the size of a fat cell, where a slide's resolution is not known
OVERVIEW = 2048  # pixels along the longer side of the picture in which tissue is found
MOST_PLACES = 30_000_000  # on one image's grid
LIGHT = 205  # a pixel is background if no channel is darker than this, and it is grey
GREY = 20  # the most by which a grey pixel's channels differ
BLACK = 15  # it is also background if no channel is brighter than this

CLEAR = 242  # each channel of ordinary glass
DARKEST_GLASS = 150
MOST_TINT = 50  # by which the channels of glass differ
EVEN = 6  # the most by which neighbouring parts of glass differ
LEAST_GLASS = 0.02  # of an overview, for its colour to be measured
LEAST_TINTED = 0.1  # the same for tinted glass, since a smaller even part may be tissue
DARKEST_INNER = 180  # glass that lies beside pure white
SPECK = 1000  # square micrometres; a smaller piece is a nucleus or a few, and no section
LEAST_SPECKS = 0.001  # of an overview; fewer are dust

PALE_TINT = 8  # the least by which the channels of pale tissue differ
PALE_SHADE = 12  # and by which its green is darker than the glass's, since the usual stains all absorb green
PALE_WIDTH = 40  # micrometres; a narrower band of pale pixels is only the blurred edge of darker tissue
FAT_CELL = (600, 30_000)  # square micrometres
FEWEST_CELLS = 3  # side by side
TEAR = 4  # micrometres; so wide a gap in a membrane is closed
MEMBRANE = 16  # micrometres, at most


def check_slide_mpp(slide_mpp: Any) -> None:
    """Refuse what is neither a number nor a table."""
    SLIDE_MPP.check("slide_mpp", slide_mpp)
    if isinstance(slide_mpp, str | os.PathLike):
        existing_file(slide_mpp)


def users_resolutions(slide_mpp: Any, names: Sequence[str]) -> dict[str, Resolution]:
    """The resolutions that a number or a table gives to some named images."""
    check_slide_mpp(slide_mpp)
    if slide_mpp is None:
        return {}
    if isinstance(slide_mpp, Real):
        return dict.fromkeys(names, (float(slide_mpp),) * 2)
    if isinstance(slide_mpp, Mapping | pd.Series):
        slide_mpp = pd.DataFrame([(str(name), mpp) for name, mpp in slide_mpp.items()], columns=["image", "mpp"])
    sheet = open_table(slide_mpp, Options())
    with errors_named(sheet.name):
        ids, values = _read_table(sheet)
        matches = match_ids(ids, names)
        if not matches:
            raise InputError(f"slide_mpp names the image {listed(ids, 2)}, but the images are {listed(names, 2)}")
        found: dict[str, Resolution] = {}
        for entry, (across, down) in zip(ids, values.tolist(), strict=True):
            for name in (names[index] for index in matches.get(entry, ()) if not np.isnan(across)):
                own = (across, across if np.isnan(down) else down)
                if found.setdefault(name, own) != own:
                    raise InputError(f"it gives {name!r} two resolutions; keep one row")
    unknown = [entry for entry in ids if entry and entry not in matches]
    if unknown and len({index for own in matches.values() for index in own}) < len(names):  # a name may be mistyped
        warnings.warn(f"slide_mpp names {listed(unknown)}, but there is no such image", DataWarning, stacklevel=3)
    return found


def _read_table(sheet: Table) -> tuple[list[str], np.ndarray]:
    """Its ids, and their resolutions, of shape (rows, 2), with NaN for an empty cell."""
    source = sheet.source
    across = next((index for index in map(source.find, MPP_COLUMNS) if index is not None), None)
    down = source.find("mpp_y")
    others = [index for index in range(len(source.columns)) if index not in (across, down)]
    image = others[0] if len(others) == 1 else find_roles(source, Options(), ("bag",)).get("bag")
    if across is None or image is None:
        raise InputError(f"slide_mpp needs the columns image and mpp; it has {listed(source.columns, 8)}")
    axes = [across, across if down is None else down]
    decimal = source.find_decimal(sorted(set(axes)))
    fault = "each mpp must be a bare number of micrometres, such as 0.25, or be empty"
    values = sheet.numbers(axes, decimal, fault).astype(np.float64)
    if np.isnan(values[:, 0]).all():
        raise InputError("it gives no image an mpp; fill in that column, or leave slide_mpp out")
    if ((values < FINEST) | np.isinf(values)).any():
        raise InputError(f"each mpp must be a number of micrometres from {FINEST}, such as 0.25, or be empty")
    return sheet.texts(image).tolist(), values


def with_users(headers: Mapping[str, Header], users: Mapping[str, Resolution], overrule: bool) -> dict[str, Header]:
    """The headers with the user's resolutions. Unless those `overrule`, a file that states its own keeps that."""
    taken = {
        name: header._replace(mpp=users[name], is_nominal=False)
        for name, header in headers.items()
        if name in users and (overrule or header.mpp is None or header.is_nominal)
    }
    stated = {name: own.mpp for name, own in headers.items() if name in users and own.mpp}
    other = [name for name, mpp in stated.items() if not are_one_scale([*mpp, *users[name]])]
    if other and not taken:
        message = f"slide_mpp is not used, since every image states its own resolution, and {listed(other)} another"
        warnings.warn(f"{message}; to overrule them, give a table of image and mpp", DataWarning, stacklevel=3)
    return dict(headers) | taken


def tile_size(header: Header, tile: int, mpp: float | None) -> Size:
    """The width and the height, at the full resolution, of a tile of `tile` pixels at `mpp`. It is square on glass."""
    if header.mpp is None:
        if header.is_slide and mpp is not None:
            raise InputError(
                "the slide does not say its resolution, or gives only a writer's default; "
                "state it with slide_mpp, or take its pixels as they are with mpp=null"
            )
        return tile, tile
    across, down = header.mpp
    if abs(down / across - 1) <= SQUARE:
        down = across
    mpp = mpp or across
    if max(across, down) > MOST_ENLARGED * mpp:
        raise InputError(
            f"its pixels are {max(across, down):.3g} micrometres, too coarse for mpp={mpp:g}; "
            "raise mpp, take its pixels as they are with mpp=null, or correct its resolution in a table, slide_mpp"
        )
    return max(1, round(tile * mpp / across)), max(1, round(tile * mpp / down))


def scale_of(header: Header, mpp: float | None) -> float | None:
    """The micrometres to a pixel of an image's tiles, if that is known."""
    return header.mpp and (mpp or round(header.mpp[0], 4))


def check_one_scale(scales: Mapping[str, float | None], stored: Mapping[str, float], mpp: float | None) -> None:
    """Refuse a cohort whose tiles would have different scales. `stored` are those of other features in its folder."""
    known = {name: scale for name, scale in scales.items() if scale} | dict(stored)
    unknown = [name for name, scale in scales.items() if not scale]
    if not known:
        return
    finest, coarsest = (extreme(known, key=known.__getitem__) for extreme in (min, max))
    if not are_one_scale(list(known.values())):
        raise InputError(
            f"with mpp=null the tiles would differ in scale: {finest!r} has {known[finest]:g} micrometres to a pixel, "
            f"and {coarsest!r} has {known[coarsest]:g}; set mpp={known[coarsest]:g}"
        )
    message = f"{finest!r} has a known resolution, and {listed(unknown)} none, so their tiles may differ in scale"
    if unknown and mpp is not None:
        raise InputError(f"{message}; state theirs with slide_mpp, or move them out of the folder")
    if unknown:
        warnings.warn(f"{message}; state theirs with slide_mpp", DataWarning, stacklevel=3)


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
    picture: Picture, header: Header, size: Size, overlap: float, min_tissue: float
) -> tuple[np.ndarray, bool]:
    """The top left corners, of shape (tiles, 2), of the whole tiles of a grid that have enough tissue, row by row.

    Also whether a tinted background counted as tissue, since without a resolution it may be a photographer's backdrop.
    """
    xs, ys = _grid(picture, size, overlap)
    kept = np.ones((len(ys), len(xs)), bool)
    keeps_background = False
    if min_tissue:
        overview = np.asarray(picture.overview(OVERVIEW))
        if header.is_slide or header.mpp:
            mpp = header.mpp[0] if header.mpp else USUAL_MPP
            is_tissue = tissue_on_glass(overview, mpp * picture.width / overview.shape[1])
        else:
            is_tissue = not_blank(overview)
            keeps_background = lies_on_tinted_glass(overview)
        by_row = _means_over(is_tissue, ys / picture.height, size[1] / picture.height)
        kept = min_tissue <= _means_over(by_row.T, xs / picture.width, size[0] / picture.width).T
    if not kept.any():
        raise InputError("no tile has enough tissue; lower min_tissue")
    rows, columns = np.nonzero(kept)
    return np.column_stack([xs[columns], ys[rows]]), keeps_background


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
    sheet = open_table(table, Options())
    source = sheet.source
    with errors_named(sheet.name):
        roles = find_roles(source, Options(), ("bag",))
        axes = list(source.require_all(["x", "y"], "points", is_needed=False).values())
        if "bag" not in roles or not axes:
            raise InputError(f"points need the columns image, x and y; it has {listed(source.columns, 8)}")
        fault = "every point needs a number as its {}"
        centres = sheet.numbers(axes, source.find_decimal(axes), fault)
        if not np.isfinite(centres).all():
            raise InputError(fault.format("xy"[np.isfinite(centres).all(0).argmin()]))
        labels = None
        if instance_label is not None:
            labels = _flags(sheet.texts(source.require(instance_label, "instance_label")), str(positive))
        names = pd.Series([without_extension(name).replace("\\", "/") for name in sheet.texts(roles["bag"])])
    rows_by_name = names.groupby(names).indices
    return {
        name: Points(centres[rows], None if labels is None else labels[rows]) for name, rows in rows_by_name.items()
    }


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


def not_blank(rgb: np.ndarray) -> np.ndarray:
    """The mask of the pixels that are neither light grey nor black. It suits any picture."""
    darkest, brightest = _extremes(rgb)
    is_light_grey = (darkest > LIGHT) & (brightest - darkest < GREY)
    return ~is_light_grey & (brightest > BLACK)


def tissue_on_glass(rgb: np.ndarray, mpp: float) -> np.ndarray:
    """The mask of a slide's tissue, pale tissue and fat included, against the colour of its own glass.

    `mpp` is the micrometres to a pixel of the overview.
    """
    glass = glass_colour(rgb)
    if glass is not None and not_blank(glass) and _has_only_specks(not_blank(_cleared(rgb, glass)), mpp):
        glass = None  # it is evenly stained tissue, with its nuclei
    cleared = rgb if glass is None else _cleared(rgb, glass)
    is_stained = not_blank(cleared if glass is not None and is_tinted(glass) else rgb)
    darkest, brightest = _extremes(cleared)
    is_blank = ~is_stained & (brightest > 2 * BLACK)
    is_pale = is_blank & (brightest - darkest >= PALE_TINT) & (cleared[..., 1] <= CLEAR - PALE_SHADE)
    is_mostly_pale = ndimage.uniform_filter(is_pale * np.uint8(255), _pixels(PALE_WIDTH, mpp)) > 127
    return is_stained | (is_blank & is_mostly_pale) | _fat(is_blank & ~is_pale, is_stained, mpp)


def glass_colour(rgb: np.ndarray) -> np.ndarray | None:
    """The colour of the lightest large part that is even and nearly grey; None if there is no such part."""
    small = np.asarray(Image.fromarray(rgb).reduce(max(1, max(rgb.shape) // 256))).astype(np.int16)
    red, green, blue = np.moveaxis(small, 2, 0)
    darkest, brightest = _extremes(small)
    is_even = ndimage.maximum_filter(green, 3) - ndimage.minimum_filter(green, 3) <= EVEN
    is_pink = green < np.minimum(red, blue) - EVEN
    could_be = is_even & ~is_pink & (darkest >= DARKEST_GLASS) & (brightest - darkest <= MOST_TINT)
    # What a scanner skipped is filled with pure white. Grey or yellowed glass inside that has darker tissue on it.
    is_scanned = darkest < 254
    is_inner = could_be & is_scanned & (blue <= green + EVEN) & (darkest >= DARKEST_INNER)
    has_tissue = np.mean(green < DARKEST_GLASS) > 0.002
    if has_tissue and is_inner.sum() > 0.25 * is_scanned.sum():
        could_be &= is_scanned
    if could_be.mean() < LEAST_GLASS:
        return None
    colours = small[could_be]
    lightness = colours.sum(1)
    glass = np.median(colours[lightness >= np.quantile(lightness, 0.8)], axis=0)
    return None if is_tinted(glass) and could_be.sum() < LEAST_TINTED * np.sum(brightest > BLACK) else glass


def is_tinted(glass: np.ndarray) -> bool:
    """Whether glass is so dark or so coloured that its noise could pass for tissue."""
    return bool(glass.min() < LIGHT + GREY or np.ptp(glass) > GREY / 2)


def lies_on_tinted_glass(rgb: np.ndarray) -> bool:
    """Whether nearly all of a picture's rim is of one such colour, and `not_blank` keeps it."""
    rim = _rim(rgb)
    colour = np.median(rim, axis=0)
    if np.mean(np.abs(rim - colour).max(1) <= EVEN) < 0.9 or not_blank(rim).mean() < 0.9:
        return False
    glass = glass_colour(rgb)
    return glass is not None and bool(np.abs(glass - colour).max() <= EVEN)


def _cleared(rgb: np.ndarray, glass: np.ndarray) -> np.ndarray:
    """The picture as it would be on ordinary glass. What is lighter than the glass becomes glass."""
    tables = CLEAR * np.minimum(np.arange(256) / glass[:, None], 1)
    return np.asarray(Image.fromarray(rgb).point(tables.round().astype(int).ravel().tolist()))


def _has_only_specks(is_darker: np.ndarray, mpp: float) -> bool:
    """Whether most of what is darker than an even background is scattered over it, and not in large pieces."""
    areas = np.bincount(ndimage.label(is_darker)[0].ravel())[1:]
    in_specks = areas[areas * mpp**2 < SPECK].sum()
    return bool(in_specks > max(areas.sum() / 2, LEAST_SPECKS * is_darker.size))


def _fat(is_clear: np.ndarray, is_stained: np.ndarray, mpp: float) -> np.ndarray:
    """Groups of closed, clear spaces of a fat cell's size, with mostly thin walls. A gland lies in solid tissue."""
    tear = round(TEAR / mpp) | 1
    is_inside = ~_spread(~is_clear, tear)
    spaces, count = ndimage.label(is_inside)
    areas = np.bincount(spaces.ravel()) * mpp**2
    could_be = (areas >= FAT_CELL[0]) & (areas <= FAT_CELL[1])
    could_be[0] = False  # the walls themselves
    could_be[_rim(spaces)] = False
    if not could_be.any():
        return np.zeros_like(is_clear)
    width = _pixels(MEMBRANE, mpp)
    is_beside_solid = _spread(~_spread(~is_stained, width), 2 * width + 1)
    is_edge = is_inside & _spread(~is_inside, 3)
    edges = np.bincount(spaces[is_edge], minlength=count + 1)
    solid_edges = np.bincount(spaces[is_edge & is_beside_solid], minlength=count + 1)
    is_cell = (could_be & (2 * solid_edges < edges))[spaces]
    groups, _ = ndimage.label(_spread(is_cell, width + tear))
    group_of_space = np.zeros(count + 1, int)
    group_of_space[spaces[is_cell]] = groups[is_cell]
    is_fat = (group_of_space > 0) & (np.bincount(group_of_space)[group_of_space] >= FEWEST_CELLS)
    return _spread(is_fat[spaces], tear)


def _spread(mask: np.ndarray, width: int) -> np.ndarray:
    """Each true pixel becomes a square of this width."""
    return ndimage.maximum_filter(mask, width) if width > 1 else mask


def _rim(pixels: np.ndarray) -> np.ndarray:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])


def _pixels(micrometres: float, mpp: float) -> int:
    """The odd width of a filter, from 3 up."""
    return max(3, round(micrometres / mpp) | 1)


def _extremes(rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's darkest and brightest channel. A reduction over so short an axis would be ten times slower."""
    red, green, blue = np.moveaxis(rgb, -1, 0)
    return np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
