"""Finding the slides' files in a folder."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from milgpu.runtime.errors import InputError, listed

SUFFIXES = (".h5", ".hdf5", ".pt", ".npy")  # of two files of one slide, the earlier kind is taken
RARER_SUFFIXES = (".h5ad", ".npz", ".csv")  # each counts only where there is no file of an earlier kind
# Folders that hold something else for each slide.
SIDECARS = {"coords": ("coords",), "instance_label": ("patch_labels", "instance_labels", "inst_labels")}
_NOT_FEATURES = {"patches", "labels", "splits", "masks", *SIDECARS["coords"], *SIDECARS["instance_label"]}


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
