"""Finding the slides' files, and a first look at each: its shape, and its coordinates, labels and settings."""

import json
import os
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from milgpu.core.labels import as_number
from milgpu.core.schema import Tiling
from milgpu.data.numbers import EXACT
from milgpu.data.slides.arrays import as_array, find_array, find_features, opened
from milgpu.data.slides.streaming import SlideFile, as_tensor, checksum_of_ends, stamp_of
from milgpu.runtime.errors import DataWarning, InputError, listed
from milgpu.runtime.limits import check_fits

SUFFIXES = (".h5", ".hdf5", ".pt", ".npy")  # of two files of one slide, the earlier kind is taken
RARER_SUFFIXES = (".h5ad", ".npz", ".csv")  # each counts only where there is no file of an earlier kind
# Folders that hold something else for each slide.
SIDECARS = {"coords": ("coords",), "instance_label": ("patch_labels", "instance_labels", "inst_labels")}
_NOT_FEATURES = {"patches", "labels", "splits", "masks", *SIDECARS["coords"], *SIDECARS["instance_label"]}
USUAL = {
    "coords": ("coords", "coords_patching", "coordinates", "obsm/spatial"),
    "instance_label": ("instance_labels", "instance_label", "patch_labels", "obs/instance_label"),
}
EXTRACTION = "milgpu_extraction"  # the attribute that holds the settings of `milgpu.extract`
_ENCODER = ("extractor", "feature_extractor", "encoder", "patch_encoder", "model", "model_name")


def find_files(folder: Path, tables: Collection[Path] = ()) -> dict[str, Path]:
    """Find each slide's file of features.

    Parameters
    ----------
    folder : Path
        It holds the files, or else its `h5_files` and `pt_files` do, or its one `features_*`, or all its subfolders.
    tables : collection of Path, optional
        Files that are no slides.

    Returns
    -------
    dict of str to Path
        By slide id, sorted. The id is the file's name without its extension; where names repeat in subfolders, those
        are part of it.
    """
    if not folder.is_dir():
        raise InputError(f"there is no file or folder {folder}")
    no_slides = {table.resolve() for table in tables}
    for suffixes in (SUFFIXES, *((suffix,) for suffix in RARER_SUFFIXES)):
        for places, are_alternatives in _places(folder):
            files = [path for path in _files_in(places, suffixes) if not no_slides or path.resolve() not in no_slides]
            files.sort(key=lambda path: -suffixes.index(path.suffix.lower()))  # the preferred kind comes last, and wins
            if files and len(places) > 1 and places[0].name.startswith("features_"):
                choices = listed(path.relative_to(folder).as_posix() for path in places)
                raise InputError(f"{folder} has the features {choices}; name one's folder")
            if files:
                by_id = {path.stem: path for path in files} if are_alternatives else _by_distinct_ids(files, folder)
                return dict(sorted(by_id.items()))
    kinds = ", ".join((*SUFFIXES, *RARER_SUFFIXES))
    raise InputError(f"{folder} has no file of the kinds {kinds}; name the folder of the slides' features")


def _places(folder: Path) -> Iterator[tuple[list[Path], bool]]:
    """Lists of folders to look in, the likeliest first, and whether equal names in them mean one slide."""
    yield [folder], True
    yield [folder / "h5_files", folder / "pt_files"], True
    yield sorted(path for path in folder.glob("features_*") if path.is_dir()), True
    yield sorted(path for path in folder.glob("*px_*overlap/features_*") if path.is_dir()), True  # a job of TRIDENT's
    yield [folder / "features"], True
    below = [path for pattern in ("*/", "*/*/", "*/*/*/") for path in sorted(folder.glob(pattern))]
    names = {path: path.relative_to(folder).parts for path in below}
    yield [path for path in below if all(map(_may_hold_features, names[path]))], False


def _may_hold_features(name: str) -> bool:
    return name not in _NOT_FEATURES and not name.startswith((".", "slide_features_"))


def _files_in(folders: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    paths = [path for folder in folders if folder.is_dir() for path in sorted(folder.iterdir())]
    visible = [path for path in paths if not path.name.startswith(".") and not path.stem.endswith(".index")]
    return [path for path in visible if path.suffix.lower() in suffixes]


def _by_distinct_ids(files: list[Path], folder: Path) -> dict[str, Path]:
    by_path = {}
    for path in files:
        parts = [
            part for part in path.relative_to(folder).with_suffix("").parts if part not in ("h5_files", "pt_files")
        ]
        by_path["/".join(parts)] = path
    stems = {path.stem for path in by_path.values()}
    if len(stems) == len(by_path):
        return {path.stem: path for path in by_path.values()}
    if len(stems) == 1:  # a folder for each slide
        return {os.path.dirname(name): path for name, path in by_path.items()}
    return by_path


class Survey(NamedTuple):
    """What a slide's file and its sidecars hold, but for the features themselves."""

    slide: SlideFile | None  # None for a slide without patches
    coords: np.ndarray | None = None
    instance_labels: np.ndarray | None = None
    encoder: str = ""
    tiling: Tiling | None = None
    extraction: dict[str, Any] | None = None


def survey(
    path: Path, features: str | None = None, coords: str | None = None, instance_label: str | None = None
) -> Survey:
    """Check a slide's file and find its shape, from two rows of its features. The other arguments name arrays."""
    stamp = stamp_of(path)
    with opened(path) as content:
        x = find_features(path, content, features)
        shape = tuple(x.shape)
        if len(shape) == 3 and shape[0] == 1:  # a batch of one slide
            shape = shape[1:]
        if shape and shape[0] == 0:
            return Survey(None)
        if len(shape) == 1:
            raise InputError(f"{path.name} holds one vector for the whole slide, not one for each patch")
        if len(shape) != 2 or 0 in shape:
            raise InputError(f"{path.name} holds an array of shape {shape}; expected (patches, features)")
        check_fits(path.name, shape, 4)
        n_patches, n_features = shape
        ends = [slice(0, 1), slice(n_patches - 1, None)]
        first, last = (as_tensor(x, rows) for rows in ends)
        if torch.cat([first, last]).double().abs().max() >= EXACT:
            first, last = (as_tensor(x, rows, torch.float64) for rows in ends)
        checksum = checksum_of_ends(first, last)
        return Survey(
            SlideFile(path, (n_patches, n_features), checksum, first.dtype, array=features, surveyed=stamp),
            per_patch(path, content, "coords", coords, n_patches),
            per_patch(path, content, "instance_label", instance_label, n_patches),
            encoder_of(content, x),
            tiling_of(path, content),
            extraction_of(content),
        )


def per_patch(path: Path, content: Any, role: str, name: str | None, n_patches: int) -> np.ndarray | None:
    """A slide's coordinates, of shape (patches, 2), or its instance labels, of shape (patches,).

    Parameters
    ----------
    path : Path
        Of the features.
    content
        That file, opened.
    role : {"coords", "instance_label"}
    name : str or None
        An array in that file, or a folder with a file for each slide. None looks in the usual places.
    n_patches : int

    Returns
    -------
    ndarray, or None if the slide has none
    """
    names = (name, f"obs/{name}", f"obsm/{name}") if name else USUAL[role]
    found = find_array(content, names)
    values = _from_sidecar(path, role, name) if found is None else as_array(found)
    if values is None:
        return None
    shape = (n_patches, 2) if role == "coords" else (n_patches,)
    if [size for size in values.shape if size != 1] != [size for size in shape if size != 1]:
        what = "coordinates" if role == "coords" else "instance labels"
        are_another_slides = role == "coords" and values.shape[-1:] == (2,)
        if name or are_another_slides:
            raise InputError(f"{path.name} has {n_patches} patches, but their {what} have the shape {values.shape}")
        warnings.warn(
            f"what looks like the {what} does not fit the patches, and is left out", DataWarning, stacklevel=2
        )
        return None
    return values.reshape(shape)


def _from_sidecar(path: Path, role: str, name: str | None) -> np.ndarray | None:
    for other in _sidecars(path, role, name):
        if other != path and os.path.isfile(other):  # which is false for a name that is too long
            with opened(other) as content:
                found = find_array(content, (*USUAL[role], "arr_0")) if hasattr(content, "keys") else content
                return None if found is None else as_array(found)
    return None


def _sidecars(path: Path, role: str, name: str | None) -> Iterator[Path]:
    """Where other tools keep them: CLAM, TRIDENT and Slideflow, and then in a folder beside that of the features."""
    above = path.parent.parent
    if role == "coords" and name is None:
        yield above / "h5_files" / f"{path.stem}.h5"
        yield above / "patches" / f"{path.stem}.h5"
        yield above / "patches" / f"{path.stem}_patches.h5"
        yield path.with_suffix(".index.npz")
        yield path.with_suffix(".index.npy")
    folders = [above / name, Path(name).expanduser()] if name else [above / usual for usual in SIDECARS[role]]
    for folder in filter(Path.is_dir, folders):
        for suffix in (".npy", ".h5", ".npz", ".pt"):
            yield folder / f"{path.stem}{suffix}"


def extraction_of(content: Any) -> dict[str, Any] | None:
    """The settings with which `milgpu.extract` wrote an HDF5 file, if it did."""
    attributes = getattr(content, "attrs", {})
    return json.loads(attributes[EXTRACTION]) if EXTRACTION in attributes else None


def tiling_of(path: Path, content: Any) -> Tiling | None:
    """What an HDF5 file of milgpu's, TRIDENT's, CLAM's or STAMP's says of its tiles."""
    of_file = getattr(content, "attrs", {})
    if "unit" in of_file and str(as_array(of_file["unit"])) == "um":
        size = as_number(of_file.get("tile_size_um", of_file.get("tile_size")))
        return Tiling(size or 0.0, in_micrometres=True)
    attributes = getattr(find_array(content, ["coords"]), "attrs", {})
    is_at_full_resolution = attributes.get("patch_level") == 0
    size = as_number(
        attributes.get("patch_size_level0", attributes.get("patch_size") if is_at_full_resolution else None)
    )
    if not size:
        return None
    image = content.attrs.get("image") if EXTRACTION in content.attrs else None
    height = as_number(attributes.get("patch_height_level0"))
    origin = tuple(attributes["level0_origin"].tolist()) if "level0_origin" in attributes else None
    image = image and Path(os.path.normpath(path.resolve().parent / image))
    return Tiling(size, image, None if height == size else height, origin)


def encoder_of(content: Any, features: Any) -> str:
    """The name that an HDF5 file gives its encoder, or ""."""
    attributes = [getattr(holder, "attrs", {}) for holder in (features, content)]
    return next((str(as_array(own[name])) for own in attributes for name in _ENCODER if name in own), "")
