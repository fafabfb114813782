"""The scale at which a cohort's tiles are cut, from what its files and the user say of each image's resolution."""

import os
import warnings
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from milgpu.core.origins import are_one_scale
from milgpu.core.rules import Rule
from milgpu.data.cohorts.ids import match_ids
from milgpu.data.cohorts.label_tables import open_table
from milgpu.data.opening import errors_named
from milgpu.data.options import Options
from milgpu.data.raw.pictures import FINEST, Header, Resolution, Size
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
