"""From a folder of images or whole slides to a folder of features, one `.h5` for each."""

import json
import logging
import os
import shutil
import warnings
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import torch

from milgpu.core.dataset import Dataset
from milgpu.core.rules import FRACTION, POSITIVE, SHARE, Rule, at_least, one_of
from milgpu.core.schema import OF_ONE_IMAGE
from milgpu.data.assembly import warn_left_out
from milgpu.data.raw import tiles
from milgpu.data.raw.common import Extracted, check_same_settings, prefetched, relative_path
from milgpu.data.raw.encoders import DEFAULT_ENCODER, Encoder
from milgpu.data.raw.image_files import find_images
from milgpu.data.raw.pictures import (
    AT_POWER_ONE,
    LONGEST_SIDE,
    BitDepth,
    Header,
    Picture,
    Size,
    open_picture,
    read_header,
)
from milgpu.data.raw.tiles import Points
from milgpu.data.reading import read
from milgpu.data.slides.arrays import opened
from milgpu.data.slides.survey import EXTRACTION, extraction_of, tiling_of
from milgpu.runtime import monitor
from milgpu.runtime.device import resolve_device
from milgpu.runtime.errors import DataWarning, InputError, listed
from milgpu.runtime.files import Location, replacing, sharing

log = logging.getLogger(__name__)
MOST_PIXELS = 4096  # along the side of the encoder's input


def from_images(path: Location, out: Location, labels: Any = None, **settings: Any) -> Dataset:
    """Make bags of tiles from images or whole slides: `extract_images`, and then `milgpu.read`.

    Parameters
    ----------
    path : str or path
        A folder of images, or one image.
    out : str or path
        The folder for their features.
    labels : str, path or data frame, optional
        A table with a row for each image. For other options of reading, call `milgpu.read(out, ...)`.
    **settings
        Those of `milgpu.data.extract_images`, such as `tile`, `points` and `encoder`.

    Returns
    -------
    Dataset
        Its features are read on demand.
    """
    return read(extract_images(path, out, **settings).out, labels=labels)


def extract_images(
    path: Location,
    out: Location,
    *,
    encoder: Any = DEFAULT_ENCODER,
    tile: int = 224,
    mpp: float | None = 0.5,
    slide_mpp: Any = None,
    overlap: float = 0.0,
    min_tissue: float = 0.25,
    points: Any = None,
    instance_label: str | None = None,
    positive: Any = None,
    pixels: int | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    pooling: str | None = None,
    crop: bool = False,
    encoder_args: Mapping[str, Any] | None = None,
    batch_size: int = 32,
    precision: str = "auto",
    part: int = 0,
    parts: int = 1,
    device: str | torch.device = "auto",
) -> Extracted:
    """Cut images into tiles, encode those, and write an `.h5` for each image. It goes on where it was stopped.

    An image that cannot be used is reported by name, and left out.

    Parameters
    ----------
    path : str or path
        A folder of images or whole slides, or one file. Subfolders are kept, so those that name classes still do.
    out : str or path
        The folder for the features.
    encoder : str, path or torch module
        A model of `transformers` or of timm, by name, by folder or as a module; it runs with its publisher's recipe.
        Or another module, which takes RGB values from 0 to 1, of shape (tiles, 3, pixels, pixels), and gives a row for
        each tile.
    tile : int
        The side of a tile, in pixels.
    mpp : float or None
        The micrometres to one of those pixels, for images of a known resolution; 0.5 is about 20 times. None takes
        their own pixels. If the tiles of two images would differ in scale, nothing is extracted.
    slide_mpp : float, str, path, data frame or dict, optional
        The images' own micrometres to a pixel. A number is for those whose files state none. A table with the columns
        image and mpp, or mpp_x and mpp_y, overrules the files that it names.
    overlap : float
        The share of its side that a tile has in common with the next.
    min_tissue : float
        The least share of a tile that is tissue, and not glass or black. 0 keeps every tile.
    points : str, path or data frame, optional
        A table with the columns image, x and y. Tiles are then centred on those points, in place of a grid.
    instance_label, positive : optional
        A column of `points`, and its value for a positive instance. They serve for scoring alone.
    pixels : int, optional
        The side to which a tile is resized for the encoder. By default it is the size that the publisher states, and
        else the tile's own. The default encoder takes a tile at its own size, from 64 pixels up.
    mean, std : float or three floats, optional
        The encoder gets `(x - mean) / std`, for RGB values `x` from 0 to 1. By default they are the publisher's.
    pooling : {"cls", "mean", "cls+mean", "projection", "flatten"}, optional
        What a tile's features are: the class token, the mean over the patches, both side by side, CLIP's projection, or
        all of the last layer. By default they are the model's own pooled output.
    crop : bool
        Whether to crop a tile's rim as the publisher crops a photograph's. By default the encoder sees the whole tile.
    encoder_args : dict, optional
        The arguments that a model card passes to `timm.create_model`, such as `{"init_values": 1e-5}`.
    batch_size : int
    precision : {"auto", "float32"}
        "auto" runs a large encoder in bfloat16 where the device has that in hardware, if on the first tiles the
        features agree with those of float32 to a cosine of 0.999. They are stored as float32 either way.
    part, parts : int
        To share the images among so many `parts`, as the jobs of a sweep are. This call takes one, counted from 0.
    device : str or torch.device

    Returns
    -------
    Extracted
    """
    at_least(1).check("tile", tile)
    at_least(1).check("batch_size", batch_size)
    one_of("auto", "float32").check("precision", precision)
    at_least(1).check("parts", parts)
    Rule(f"from 0 to {parts - 1}, since parts is {parts}", lambda value: value in range(parts)).check("part", part)
    (at_least(1) | one_of(None)).check("pixels", pixels)
    if tile > LONGEST_SIDE:
        raise InputError(f"tile is {tile:,}, and the limit is {LONGEST_SIDE:,}; lower it, and raise mpp to see as much")
    if (pixels or tile) > MOST_PIXELS:
        limit = f"and the limit is {MOST_PIXELS:,}"
        raise InputError(f"the encoder would get tiles of {pixels or tile:,} pixels, {limit}; set pixels to fewer")
    (POSITIVE | one_of(None)).check("mpp", mpp)
    SHARE.check("overlap", overlap)
    (FRACTION | SHARE).check("min_tissue", min_tissue)
    if points is None and instance_label is not None:
        raise InputError("instance_label names a column of a table; name that table with points=")
    folder = Path(out).expanduser()
    files = find_images(Path(path).expanduser())
    by_image = None if points is None else _points_by_image(tiles.read_points(points, instance_label, positive), files)
    report = Extracted(folder)
    sources = _sources(files, by_image, slide_mpp, tile, mpp, report)
    depth = BitDepth([source.image for source in sources.values()])
    _drop_unusable(sources, depth, report)
    if not sources:
        report.check("images")
    outputs = {name: _output(folder, name, source.image) for name, source in sources.items()}
    stored = {path: _Stored.of(path).settings for path in sorted(folder.rglob("*.h5"))}
    own_files = {*outputs.values(), *(folder / f"{name}.h5" for name in files)}
    _check_scales(sources, {path: own for path, own in stored.items() if path not in own_files}, mpp)

    on = resolve_device(device)
    model = Encoder.of(
        encoder, tile, pixels, on, mean=mean, std=std, pooling=pooling, crop=crop, arguments=encoder_args
    )
    settings = {"source": "images"} | model.settings()
    model.check()  # after the checksum, since a call may change a module's attributes
    placing = {"overlap": overlap, "min_tissue": min_tissue} if by_image is None else {"points": True}
    extraction = _Extraction(
        model,
        settings | {"tile": tile, "mpp": mpp} | placing,
        batch_size,
        depth,
        None if precision == "auto" else False,
    )
    for earlier, own in stored.items():
        shared = own and {key: value for key, value in own.items() if key not in OF_ONE_IMAGE}
        check_same_settings(earlier, shared, extraction.settings)

    own_names = list(files)[int(part) :: parts]  # of all the files, so that every part counts alike
    report.failed = {name: report.failed[name] for name in own_names if name in report.failed}
    for name in report.failed:
        _drop_if_changed(files[name][0], _output(folder, name, files[name][0]))
    usable = [name for name in own_names if name in sources]
    with sharing(folder, ".h5", nested=True), ThreadPoolExecutor(1, "milgpu-tissue") as ahead:
        for name, following in zip(monitor.counted("images", usable), [*usable[1:], None], strict=False):
            if following is not None and not outputs[following].exists():
                extraction.look_ahead(sources[following], ahead)
            with report.noting_failure(name):
                extraction.one(sources[name], outputs[name], report)
    report.check("images", is_part=parts > 1)
    if extraction.on_tinted_glass:
        message = f"the grey or tinted background of {listed(extraction.on_tinted_glass)} counts as tissue"
        warnings.warn(f"{message}; if it is glass, state their resolution with slide_mpp", DataWarning, stacklevel=2)
    if depth.dim:
        message = f"the images {listed(dict.fromkeys(depth.dim))} use at most 14 of their 16 bits, and count as dim"
        warnings.warn(f"{message}; if their camera has fewer bits, scale them to 16", DataWarning, stacklevel=2)
    _warn_of_orphans(folder, files, report.failed)
    return report


class _Stored(NamedTuple):
    """What a file of features says of its making: its settings, its image, that one's `_stamp`, and its `_cut`."""

    settings: dict[str, Any] | None
    image: Path | None
    stamp: str
    cut: str | None

    @classmethod
    def of(cls, path: Path) -> "_Stored":
        with opened(path) as content:
            image = getattr(tiling_of(path, content), "image", None)
            return cls(extraction_of(content), image, content.attrs.get("stamp", ""), content.attrs.get("cut"))


class _Source(NamedTuple):
    """One image, and how it is to be cut. `size` is a tile's, and `scale` the micrometres to a pixel of a tile."""

    image: Path
    header: Header
    size: Size
    scale: float | None
    points: Points | None


def _sources(
    files: dict[str, list[Path]],
    by_image: dict[str, Points] | None,
    slide_mpp: Any,
    tile: int,
    mpp: float | None,
    report: Extracted,
) -> dict[str, _Source]:
    """Those images whose headers show no fault. The others are noted in the report."""
    users = tiles.users_resolutions(slide_mpp, list(files))
    headers = {}
    for name in monitor.counted("headers", files):
        with report.noting_failure(name):
            if len(files[name]) > 1:
                raise InputError(f"{' and '.join(file.name for file in files[name])} have one name; rename one")
            if by_image is not None and name not in by_image:
                raise InputError("the table has no point in it")
            headers[name] = read_header(files[name][0])
    sources = {}
    for name, header in tiles.with_users(headers, users, overrule=not isinstance(slide_mpp, Real)).items():
        with report.noting_failure(name):
            size = tiles.tile_size(header, tile, mpp)
            points = (by_image or {}).get(name)
            sources[name] = _Source(files[name][0], header, size, tiles.scale_of(header, mpp), points)
    nominal = [name for name, source in sources.items() if source.header.is_nominal]
    if nominal:
        log.info("the resolution of %s is taken from the objective's power; slide_mpp can state it", listed(nominal))
    return sources


def _drop_unusable(sources: dict[str, _Source], depth: BitDepth, report: Extracted) -> None:
    """Try the images without a scale until one can be read, so that none stops the run that would fail anyway."""
    without_scale = [name for name, source in sources.items() if not source.scale]
    for name in without_scale if len(without_scale) < len(sources) else ():
        with report.noting_failure(name), open_picture(sources[name].image) as picture:
            depth.check(picture, sources[name].image.name)
            return
        del sources[name]


def _output(folder: Path, name: str, image: Path) -> Path:
    """The file for an image's features. Those of `a.ome.tif` may be stored already, as `a.ome.h5`."""
    path = folder / f"{name}.h5"
    stored = path.with_name(f"{image.stem}.h5")
    return stored if image.stem.lower().endswith(".ome") and stored.exists() else path


def _check_scales(sources: dict[str, _Source], others: dict[Path, dict[str, Any] | None], mpp: float | None) -> None:
    """`others` are the settings of the other features in the folder. Those of another `mpp` are refused later."""
    scales = {path.name: own.get("scale") for path, own in others.items() if own and own.get("mpp") == mpp}
    known = {name: scale for name, scale in scales.items() if scale}
    tiles.check_one_scale({name: source.scale for name, source in sources.items()}, known, mpp)
    unknown = [name for name in scales if name not in known]
    if unknown and any(source.scale for source in sources.values()):
        message = f"the features {listed(unknown)} state no scale, so their tiles may be cut otherwise"
        warnings.warn(f"{message}; extract their images again, into the same folder", DataWarning, stacklevel=3)


def _warn_of_orphans(folder: Path, names: Collection[str], failed: Collection[str]) -> None:
    """Other features may be those of another folder of images, which is fine as long as these exist."""
    others = {path.relative_to(folder).with_suffix("").as_posix(): path for path in sorted(folder.rglob("*.h5"))}
    images = {name: _Stored.of(path).image for name, path in others.items() if name not in names}
    orphans = [name for name, image in images.items() if image is None or not image.exists()]
    orphans += [name for name in failed if name in others]
    if orphans:
        message = (
            f"{folder} still has the features of {listed(orphans)}, whose images have moved, gone or been left out"
        )
        warnings.warn(f"{message}; delete those files, or they count as bags", DataWarning, stacklevel=3)


def _points_by_image(points: dict[str, Points], files: dict[str, list[Path]]) -> dict[str, Points]:
    """A table may name an image without its subfolder, if no other has that name."""
    short = Counter(Path(name).name for name in files)
    keys = {name: name if name in points or short[Path(name).name] > 1 else Path(name).name for name in files}
    by_image = {name: points[key] for name, key in keys.items() if key in points}
    if not by_image:
        raise InputError(f"the points name the image {listed(points, 2)}, but the files are {listed(files, 2)}")
    warn_left_out(points.keys() - set(keys.values()), "image", "points but no file")
    return by_image


@dataclass
class _Extraction:
    encoder: Encoder
    settings: dict[str, Any]
    batch_size: int
    depth: BitDepth
    mixed: bool | None  # whether the encoder runs in bfloat16; None until the first tiles have shown it
    on_tinted_glass: list[str] = field(default_factory=list)
    _grids: dict[Path, Future[tuple[np.ndarray, bool]]] = field(default_factory=dict)  # of the slides that come next

    def look_ahead(self, source: _Source, pool: Executor) -> None:
        """Begin to find a slide's tissue, so that the encoder need not wait for that."""

        def grid() -> tuple[np.ndarray, bool]:
            with open_picture(source.image) as picture:
                return self._grid(source, picture)

        if source.header.is_slide and source.points is None:
            self._grids[source.image] = pool.submit(grid)

    def _grid(self, source: _Source, picture: Picture) -> tuple[np.ndarray, bool]:
        overlap, min_tissue = self.settings["overlap"], self.settings["min_tissue"]
        return tiles.tissue_grid(picture, source.header, source.size, overlap, min_tissue)

    def one(self, source: _Source, path: Path, report: Extracted) -> None:
        """Write an image's features, unless they are there, and are of the tiles that would be cut."""
        stamp = _stamp(source.image, source.points)
        _, other, stored_stamp, cut = _Stored.of(path) if path.exists() else (None, None, "", None)
        if stored_stamp != stamp:
            if other is not None and other.exists() and not other.samefile(source.image):
                raise InputError(f"{path} holds the features of {other}; rename one image, or choose another out")
            path.unlink(missing_ok=True)  # those of the image as it was must not outlive a failure
        if (stored_stamp, cut) == (stamp, _cut(source)):
            report.reused += 1
            with opened(path) as earlier:
                count = len(earlier["coords"])
            if other is not None and not other.exists():
                with _editing(path) as file:
                    file.attrs["image"] = relative_path(source.image, path)
        else:
            count = self._write(source, path, stamp, report)
        report.done += 1
        report.instances += count

    def _write(self, source: _Source, path: Path, stamp: str, report: Extracted) -> int:
        """Features that are stored for the same pixels are kept, and only described anew."""
        with open_picture(source.image) as picture, ExitStack() as stack:
            self.depth.check(picture, source.image.name)
            corners = self._corners(source, picture)
            if path.exists() and _has_tiles(path, picture, corners, source.size):
                file = stack.enter_context(_editing(path))
                report.reused += 1
            else:
                if path.exists():
                    log.warning("%s is extracted again, since its tiles are cut otherwise", path.name)
                file = stack.enter_context(h5py.File(stack.enter_context(replacing(path)), "w"))
                self._encode(picture, corners, source.size, file)
                file["features"].attrs.update(encoder=self.encoder.name, name=path.stem)
                file["coords"] = corners
                if source.points is not None and source.points.labels is not None:
                    file["instance_labels"] = source.points.labels
            file["coords"].attrs.update(self._layout(source, picture, path))
            file.attrs[EXTRACTION] = json.dumps(self.settings | self._of_one_image(source, picture))
            file.attrs.update(stamp=stamp, cut=_cut(source), image=relative_path(source.image, path))
        return len(corners)

    def _corners(self, source: _Source, picture: Picture) -> np.ndarray:
        if source.points is not None:
            return source.points.corners(picture, source.size)
        begun = self._grids.pop(source.image, None)
        corners, keeps_background = begun.result() if begun else self._grid(source, picture)
        if keeps_background:
            self.on_tinted_glass.append(source.image.name)
        return corners

    def _layout(self, source: _Source, picture: Picture, path: Path) -> dict[str, Any]:
        """TRIDENT's attributes of `coords`, and two more. Its tools get a tile's side from the two magnifications."""
        tile = self.settings["tile"]
        width, height = source.size
        target = AT_POWER_ONE / source.scale if source.scale else 1.0
        full = target * width / tile
        return {
            "patch_size": tile,
            "patch_size_level0": width,
            "level0_magnification": int(full) if full.is_integer() else full,
            "target_magnification": int(target) if target.is_integer() else target,
            "overlap": round(tile * self.settings.get("overlap", 0)),
            "name": path.stem,
            "savetodir": os.fsencode(path.parent).decode(errors="replace"),
            "level0_width": picture.width,
            "level0_height": picture.height,
            "patch_height_level0": height,
            "level0_origin": source.header.origin,
        }

    def _of_one_image(self, source: _Source, picture: Picture) -> dict[str, Any]:
        """Those of `OF_ONE_IMAGE` that apply."""
        width, height = source.size
        is_resized = width != height or (not source.header.is_slide and width != self.settings["tile"])
        own = {"scale": source.scale, "corrected": is_resized or picture.is_stretched}
        return {key: value for key, value in own.items() if value}

    def _encode(self, picture: Picture, corners: np.ndarray, size: Size, file: h5py.File) -> None:
        """The next tiles are read while the last are encoded."""
        starts = range(0, len(corners), self.batch_size)
        batches = (corners[start : start + self.batch_size] for start in starts)
        readers = torch.get_num_threads()  # they wait whenever they are ahead, and so take nothing from a slow encoder
        with closing(prefetched(partial(self._tiles, picture, size), batches, readers)) as read_ahead:
            for start, batch in zip(monitor.counted("batches", starts), read_ahead, strict=True):
                if self.mixed is None:
                    self.mixed = self.encoder.gains_by_mixing(batch)
                features = self.encoder(batch, self.mixed)
                if not np.isfinite(features).all():
                    raise InputError("the encoder gave it features that are not finite")
                shape = (len(corners), features.shape[1])
                file.require_dataset("features", shape, np.float32)[start : start + len(features)] = features

    def _tiles(self, picture: Picture, size: Size, corners: np.ndarray) -> np.ndarray:
        squares = (picture.tile(x, y, size, self.encoder.cut) for x, y in corners.tolist())
        return np.stack([self.encoder.resized(square) for square in squares])


@contextmanager
def _editing(path: Path) -> Iterator[h5py.File]:
    """A copy of a file of features, which then takes its place."""
    with replacing(path) as temporary, h5py.File(shutil.copyfile(path, temporary), "r+") as file:
        yield file


def _drop_if_changed(image: Path, path: Path) -> None:
    """Delete the features of an image as it was, now that it has become unusable."""
    if path.exists() and image.exists():
        stored = _Stored.of(path)
        if stored.image == image.resolve() and stored.stamp.split()[:2] != _stamp(image, None).split()[:2]:
            path.unlink()


def _has_tiles(path: Path, picture: Picture, corners: np.ndarray, size: Size) -> bool:
    """Whether the stored features of a picture are those of these tiles."""
    with opened(path) as content:
        tiling = tiling_of(path, content)
        has_same_range = "cut" in content.attrs or not picture.is_stretched
        is_same_size = tiling is not None and (tiling.size, tiling.height or tiling.size) == size
        return has_same_range and is_same_size and np.array_equal(content["coords"], corners)


def _cut(source: _Source) -> str:
    """What decides an image's tiles, beside the image and the settings. A file without it is checked tile by tile."""
    return f"{source.size} at {source.header.mpp}" if source.header.mpp or source.header.is_slide else "pixels"


def _stamp(image: Path, points: Points | None) -> str:
    status = image.stat()
    of_points = zlib.crc32(b"".join(array.tobytes() for array in points or () if array is not None))
    return f"{status.st_size} {status.st_mtime_ns} {of_points}"
