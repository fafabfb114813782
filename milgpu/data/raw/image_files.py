"""Finding the images in a folder, naming them, and accounting for every other file."""

import logging
import os
import re
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from milgpu.data.raw.common import optional
from milgpu.data.raw.pictures import IMAGES, SLIDES, slide_file
from milgpu.runtime.errors import DataWarning, InputError, listed

log = logging.getLogger(__name__)
KINDS = (*IMAGES, *SLIDES)
_EXTENSION = re.compile(rf"(?<=.)(\.ome)?({'|'.join(map(re.escape, KINDS))})$", re.IGNORECASE)
# Tables, notes, annotations, features and what a file manager leaves.
_NO_IMAGE = re.compile(
    r".*\.(csv|tsv|xlsx?|parquet|txt|md|log|xml|ndpa|(geo)?json|ya?ml|ini|db|md5|parcel|h5|pt|py|ipynb|sh)"
    r"|readme|licen[cs]e",
    re.IGNORECASE,
)


def without_extension(name: str) -> str:
    """An image's name without its extension, which may be a compound one such as `.ome.tif`."""
    return _EXTENSION.sub("", name)


def _without_any_extension(name: str) -> str:
    """For a slide that is known by its content. The number at the end of a DICOM file's name is no extension."""
    return without_extension(name) if _EXTENSION.search(name) else re.sub(r"(?<=[^/])\.[A-Za-z]\w*$", "", name)


def find_images(path: Path) -> dict[str, list[Path]]:
    """The images by their names, which are their paths below the folder without extensions. Others are reported."""
    if not os.path.exists(path):
        raise InputError(f"there is no folder or file {path}")
    root = path if path.is_dir() else path.parent
    below = {file: file.relative_to(root) for file in (sorted(_files_below(path)) if path.is_dir() else [path])}
    visible = [file for file, own in below.items() if not any(part.startswith((".", "__MACOSX")) for part in own.parts)]
    parts = _parts_of_slides(visible)
    images = [file for file in visible if file not in parts and _is_image(file)]
    others = sorted(below.keys() - parts - set(images))
    unknown = {file for file in set(others).intersection(visible) if not _NO_IMAGE.fullmatch(file.name)}
    names = listed(below[file].as_posix() for file in others if file in unknown)
    if not images:
        has = f"; convert {names} to tiled TIFF" if unknown else ""
        raise InputError(f"{path} has no file of the kinds {', '.join(KINDS)}{has}")
    if unknown:
        message = f"milgpu cannot read files such as {names}, which are passed over"
        warnings.warn(f"{message}; convert any images among them to tiled TIFF", DataWarning, stacklevel=3)
    if len(others) > len(unknown):
        log.info("passed over, as hidden or no images: %s", listed(below[own] for own in others if own not in unknown))

    found: dict[str, list[Path]] = {}
    for file, named_after in _one_file_for_each_slide(images, root).items():
        name = named_after.relative_to(root).as_posix()
        found.setdefault(name if named_after.is_dir() else _without_any_extension(name), []).append(file)
    for name in [name for name, files in found.items() if len(files) > 1]:  # `a.tif` and `a.ome.tif` stay apart
        for file in found.pop(name):
            found.setdefault(below[file].with_suffix("").as_posix(), []).append(file)
    return found


def _files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links to folders are followed, unless they lead back up."""
    if not os.access(folder, os.R_OK | os.X_OK):
        warnings.warn(f"{folder} may not be read, so any images in it are left out", DataWarning, stacklevel=2)
    elif folder.resolve() not in above:
        for path in folder.iterdir():
            yield from _files_below(path, (*above, folder.resolve())) if path.is_dir() else [path]


def _is_image(file: Path) -> bool:
    """By its extension, or else because OpenSlide knows its content. A link that leads nowhere counts, and fails."""
    if file.exists() and not file.is_file():
        return False
    if file.suffix.lower() in KINDS:
        return True
    return not _NO_IMAGE.fullmatch(file.name) and _format(file) is not None


def _format(file: Path) -> str | None:
    return optional("openslide", "images").OpenSlide.detect_format(file) if find_spec("openslide") else None


def _parts_of_slides(files: list[Path]) -> set[Path]:
    """Those that belong to another: a MIRAX slide has a folder of its name, and a VMS or VMU file lists its own."""
    folders = {file.with_suffix("") for file in files if file.suffix.lower() == ".mrxs"}
    parts = {file for file in files if file.parent in folders} if folders else set()
    for index in files:
        if index.suffix.lower() in (".vms", ".vmu") and os.access(index, os.R_OK) and index.is_file():
            with index.open("rb") as file:
                names = re.findall(rb"(?m)^[^=\n]*(?:File|Image)[^=\n]*=(.*)$", file.read(2**16))
            parts.update(index.parent / os.fsdecode(name.strip()) for name in names)
    return parts


def _one_file_for_each_slide(images: list[Path], root: Path) -> dict[Path, Path]:
    """Each with the path that names it. A DICOM slide is a series of files, named by their folder if it is theirs."""
    groups: dict[Path, dict[str, list[Path]]] = {}
    for file in images:
        groups.setdefault(file.parent, {}).setdefault(_series(file) or str(file), []).append(file)
    above = {parent for folder in groups for parent in folder.parents}
    named = {}
    for folder, slides in groups.items():
        for key, files in slides.items():
            has_own_folder = key != str(files[0]) and len(slides) == 1 and folder != root and folder not in above
            largest = max(files, key=os.path.getsize) if len(files) > 1 else files[0]
            named[largest] = folder if has_own_folder else largest
    return dict(sorted(named.items()))


def _series(file: Path) -> str | None:
    """The series of a DICOM slide; None for another file."""
    suffix = file.suffix.lower()
    if (suffix in KINDS and suffix != ".dcm") or _format(file) != "dicom":
        return None
    try:
        with slide_file(file) as slide:
            return slide.properties.get("dicom.SeriesInstanceUID", "")
    except InputError:  # it fails again when its turn comes, and is reported then
        return None
