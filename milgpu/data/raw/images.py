"""From a folder of images or whole slides to a folder of features, one `.h5` for each."""

import json
import os
import shutil
import warnings
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from milgpu.core.dataset import Dataset
from milgpu.core.rules import FRACTION, POSITIVE, SHARE, at_least, one_of
from milgpu.data.assembly import warn_left_out
from milgpu.data.raw.common import Extracted, ahead, check_same_settings, relative_path
from milgpu.data.raw.encoders import DEFAULT_ENCODER, Encoder
from milgpu.data.raw.pictures import IMAGES, SLIDES, Picture, open_picture
from milgpu.data.raw.tiles import Points, read_points, tile_side, tissue_grid
from milgpu.data.reading import read
from milgpu.data.slides.arrays import opened
from milgpu.data.slides.sidecars import EXTRACTION, extraction_of, tiling_of
from milgpu.runtime import monitor
from milgpu.runtime.device import resolve_device
from milgpu.runtime.errors import DataWarning, InputError, WriteError, listed
from milgpu.runtime.files import Location, replacing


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
        For whole slides, the micrometres to one of those pixels; 0.5 is about 20 times. None takes the slide's own.
    overlap : float
        The share of its side that a tile has in common with the next.
    min_tissue : float
        The least share of a tile that is neither white nor black. 0 keeps every tile.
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
    device : str or torch.device

    Returns
    -------
    Extracted
    """
    at_least(1).check("tile", tile)
    at_least(1).check("batch_size", batch_size)
    (at_least(1) | one_of(None)).check("pixels", pixels)
    (POSITIVE | one_of(None)).check("mpp", mpp)
    SHARE.check("overlap", overlap)
    (FRACTION | SHARE).check("min_tissue", min_tissue)
    if points is None and instance_label is not None:
        raise InputError("instance_label names a column of a table; name that table with points=")
    folder = Path(out).expanduser()
    files = _find_images(Path(path).expanduser())
    by_image = None if points is None else _points_by_image(read_points(points, instance_label, positive), files)
    on = resolve_device(device)
    model = Encoder.of(
        encoder, tile, pixels, on, mean=mean, std=std, pooling=pooling, crop=crop, arguments=encoder_args
    )
    settings = {"source": "images"} | model.settings()
    model.check()  # after the checksum, since a call may change a module's attributes
    placing = {"overlap": overlap, "min_tissue": min_tissue} if by_image is None else {"points": True}
    extraction = _Extraction(model, settings | {"tile": tile, "mpp": mpp} | placing, batch_size)
    for earlier in sorted(folder.rglob("*.h5")):
        with opened(earlier) as content:
            check_same_settings(earlier, extraction_of(content), extraction.settings)

    report = Extracted(folder)
    for name in monitor.counted("images", files):
        try:
            if len(files[name]) > 1:
                raise InputError(f"{' and '.join(file.name for file in files[name])} have one name; rename one")
            if by_image is not None and name not in by_image:
                raise InputError("the table has no point in it")
            extraction.one(files[name][0], folder / f"{name}.h5", None if by_image is None else by_image[name], report)
        except WriteError:  # no image's fault
            raise
        except InputError as error:
            report.fail(name, str(error))
    report.check("images")
    _warn_of_orphans(folder, files, report.failed)
    return report


def _image_of(path: Path) -> Path | None:
    with opened(path) as content:
        tiling = tiling_of(path, content)
    return tiling.image if tiling else None


def _warn_of_orphans(folder: Path, names: Collection[str], failed: Collection[str]) -> None:
    """Other features may be those of another folder of images, which is fine as long as these exist."""
    others = {path.relative_to(folder).with_suffix("").as_posix(): path for path in sorted(folder.rglob("*.h5"))}
    images = {name: _image_of(path) for name, path in others.items() if name not in names}
    orphans = [name for name, image in images.items() if image is None or not image.exists()]
    orphans += [name for name in failed if name in others]
    if orphans:
        message = (
            f"{folder} still has the features of {listed(orphans)}, whose images have moved, gone or been left out"
        )
        warnings.warn(f"{message}; delete those files, or they count as bags", DataWarning, stacklevel=3)


def _find_images(path: Path) -> dict[str, list[Path]]:
    """The files by their names without extensions, below the folder."""
    if not path.exists():
        raise InputError(f"there is no folder or file {path}")
    found: dict[str, list[Path]] = {}
    for file in sorted(_files_below(path)) if path.is_dir() else [path]:
        below = file.relative_to(path if path.is_dir() else path.parent)
        is_hidden = any(part.startswith((".", "__MACOSX")) for part in below.parts)
        if file.suffix.lower() in (*IMAGES, *SLIDES) and file.is_file() and not is_hidden:
            found.setdefault(below.with_suffix("").as_posix(), []).append(file)
    if not found:
        raise InputError(f"{path} has no file of the kinds {', '.join((*IMAGES, *SLIDES))}")
    return found


def _files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links to folders are followed, unless they lead back up."""
    if not os.access(folder, os.R_OK | os.X_OK):
        warnings.warn(f"{folder} may not be read, so any images in it are left out", DataWarning, stacklevel=2)
    elif folder.resolve() not in above:
        for path in folder.iterdir():
            yield from _files_below(path, (*above, folder.resolve())) if path.is_dir() else [path]


def _points_by_image(points: dict[str, Points], files: dict[str, list[Path]]) -> dict[str, Points]:
    """A table may name an image without its subfolder, if no other has that name."""
    short = Counter(Path(name).name for name in files)
    keys = {name: name if name in points or short[Path(name).name] > 1 else Path(name).name for name in files}
    by_image = {name: points[key] for name, key in keys.items() if key in points}
    if not by_image:
        raise InputError(f"the points name the image {listed(points, 2)}, but the files are {listed(files, 2)}")
    warn_left_out(points.keys() - set(keys.values()), "image", "points but no file")
    return by_image


@dataclass(frozen=True)
class _Extraction:
    encoder: Encoder
    settings: dict[str, Any]
    batch_size: int

    def one(self, image: Path, path: Path, points: Points | None, report: Extracted) -> None:
        """Write an image's features, unless they are there and the image and its points are as they were."""
        stamp = _stamp(image, points)
        count = None
        if path.exists():
            with opened(path) as earlier:
                count = len(earlier["coords"]) if earlier.attrs.get("stamp") == stamp else None
            other = _image_of(path)
            if count is None and other is not None and other.exists() and not other.samefile(image):
                raise InputError(f"{path} holds the features of {other}; rename one image, or choose another out")
            if count is not None and other is not None and not other.exists():
                _point_to(image, path)
        if count is None:
            path.unlink(missing_ok=True)  # those of the image as it was must not outlive a failure
            count = self._write(image, path, points, stamp)
        else:
            report.reused += 1
        report.done += 1
        report.instances += count

    def _write(self, image: Path, path: Path, points: Points | None, stamp: str) -> int:
        with open_picture(image) as picture:
            side = tile_side(picture, self.settings["tile"], self.settings["mpp"])
            if points is None:
                corners = tissue_grid(picture, side, self.settings["overlap"], self.settings["min_tissue"])
            else:
                corners = points.corners(picture, side)
            with replacing(path) as temporary, h5py.File(temporary, "w") as file:
                self._encode(picture, corners, side, file)
                file["features"].attrs.update(encoder=self.encoder.name, name=image.stem)
                file["coords"] = corners
                file["coords"].attrs.update(patch_size=self.settings["tile"], patch_size_level0=side, name=image.stem)
                file["coords"].attrs.update(level0_width=picture.width, level0_height=picture.height)
                if points is not None and points.labels is not None:
                    file["instance_labels"] = points.labels
                file.attrs[EXTRACTION] = json.dumps(self.settings)
                file.attrs.update(stamp=stamp, image=relative_path(image, path))
        return len(corners)

    def _encode(self, picture: Picture, corners: np.ndarray, side: int, file: h5py.File) -> None:
        """The next tiles are read while the last are encoded."""
        starts = range(0, len(corners), self.batch_size)
        batches = (corners[start : start + self.batch_size] for start in starts)
        readers = 1 if self.encoder.device.type == "cpu" else torch.get_num_threads()
        with closing(ahead(partial(self._tiles, picture, side), batches, readers)) as read_ahead:
            for start, tiles in zip(monitor.counted("batches", starts), read_ahead, strict=True):
                features = self.encoder(tiles)
                if not np.isfinite(features).all():
                    raise InputError("the encoder gave it features that are not finite")
                shape = (len(corners), features.shape[1])
                file.require_dataset("features", shape, np.float32)[start : start + len(features)] = features

    def _tiles(self, picture: Picture, side: int, corners: np.ndarray) -> np.ndarray:
        squares = (picture.square(x, y, side, self.encoder.cut) for x, y in corners.tolist())
        return np.stack([self.encoder.resized(square) for square in squares])


def _point_to(image: Path, path: Path) -> None:
    """Tell a file of features where its image has moved."""
    with replacing(path) as temporary, h5py.File(shutil.copyfile(path, temporary), "r+") as file:
        file.attrs["image"] = relative_path(image, path)


def _stamp(image: Path, points: Points | None) -> str:
    status = image.stat()
    of_points = zlib.crc32(b"".join(array.tobytes() for array in points or () if array is not None))
    return f"{status.st_size} {status.st_mtime_ns} {of_points}"
