"""Joining slides' files with their labels, patients and splits."""

import logging
import os
import warnings
from collections import Counter
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.lazy import LazyBags
from milgpu.core.schema import differences, plain
from milgpu.core.targets import target_kind
from milgpu.data.assembly import check_spellings, warn_left_out
from milgpu.data.cohorts.bag_table import LABEL
from milgpu.data.cohorts.cohort import Cohort
from milgpu.data.cohorts.given_splits import part_named
from milgpu.data.options import Options
from milgpu.data.slides.streaming import SlideFile
from milgpu.data.slides.survey import Survey, find_files, survey
from milgpu.runtime import monitor
from milgpu.runtime.errors import DataWarning, InputError, listed
from milgpu.runtime.files import Location

log = logging.getLogger(__name__)


def read_slides(path: Location, options: Options) -> Dataset:
    """Read a folder with one file of features for each slide, or one such file. The features are read on demand."""
    if options.weight is not None and not options.labels:
        raise InputError("weight= names a column of the table of labels; name that table with labels=")
    if options.split and not (options.labels or options.splits):
        raise InputError("split= names a column of a table; name that table with labels= or splits=")
    if len(options.coords) > 1:
        raise InputError(f"for slides, coords= names one array or folder; got {listed(options.coords)}")
    arrays = {"features": options.features, "coords": "".join(options.coords), "instance_label": options.instance_label}
    options = replace(options, format="slides", coords=(), instance_label=None)  # these name no columns
    place = Path(path).expanduser()
    folder = place.parent if place.is_file() else place
    split_files = [Path(table).expanduser() for table in options.splits if isinstance(table, str | os.PathLike)]
    files = {place.stem: place} if place.is_file() else find_files(folder, [*options.label_files(), *split_files])
    cohort = Cohort(list(files), _names(files, folder), options)
    if options.needs_outcomes() and cohort.labels is None:
        raise InputError(f"{listed(options.outcome_columns())} are columns of a table; name that table with labels=")
    by_folder = _learn_from_subfolders(cohort, files, folder, options)
    if options.label is not None and cohort.labels is None and options.like is None:
        raise InputError("label= names a column of a table; name that table with labels=")

    named = {role: name for role, name in arrays.items() if name}
    remembered = {role: name for role in arrays if isinstance(name := options.remembered(role), str)}
    surveys = _survey_all(_labelled(files, cohort), remembered | named, options.skip_empty)
    slides = [found.slide for found in surveys.values() if found.slide]
    _check_alike(slides, surveys)
    copies = None if options.copy_to is None else Path(options.copy_to).expanduser()
    streamed = [replace(slide, copy_to=copies) for slide in slides]
    columns = {"bag": options.bag, "label": options.label, "group": options.group}
    schema = options.schema(**columns, ignore=list(options.ignore), by_folder=by_folder, **named)
    dtype = "float64" if any(slide.dtype.itemsize == 8 for slide in slides) else "float32"
    schema = schema.with_options(dtype=dtype, extraction=_extraction(surveys))
    chosen = np.flatnonzero(np.isin(list(files), list(surveys)))
    data = Dataset(
        LazyBags(streamed, list(surveys), int(options.cache_mb * 2**20), schema),
        cohort.labels_of(chosen),
        instance_labels=_joined([found.instance_labels for found in surveys.values()], slides, ()),
        coords=_joined([found.coords for found in surveys.values()], slides, (2,)),
    )
    data.tilings = {name: found.tiling for name, found in surveys.items() if found.tiling} or None
    for role, found in (("coords", data.coords), ("instance_label", data.instance_labels)):
        if role in named and found is None:
            raise InputError(f"{role}={named[role]!r} is neither an array of the slides' files nor a folder of theirs")
    check_spellings(data.labels, schema)
    cohort.fill(data, chosen)
    return data


def _names(files: dict[str, Path], folder: Path) -> list[str]:
    """What a table's ids are matched to: each slide's path below the folder, without its extension."""
    paths = [path.relative_to(folder).with_suffix("").as_posix() for path in files.values()]
    return [path if path.endswith(slide) else slide for slide, path in zip(files, paths, strict=True)]


def _learn_from_subfolders(cohort: Cohort, files: dict[str, Path], folder: Path, options: Options) -> bool:
    """Take the parts, and the classes, that no table gives from the subfolders' names. Say whether classes were."""
    folders = [path.relative_to(folder).parts[:-1] for path in files.values()]
    parts = [next(filter(None, map(part_named, own)), "") for own in folders]
    if "test" in parts and "train" not in parts:  # as in CAMELYON16: normal, tumor and test
        parts = [part or "train" for part in parts]
    if not cohort.table.of("split") and len(set(parts) - {""}) > 1:
        log.info("took the subfolders for a split")
        cohort.table.add_splits([np.array(parts)])
    classes = [
        "/".join(name for name in own if not part_named(name) and not name.endswith("_files")) for own in folders
    ]
    are_classes = all(classes) and (1 < len(set(classes)) < len(classes))
    if options.like is not None:
        are_classes = all(classes) and bool(options.remembered("by_folder"))
    if cohort.labels is not None or not are_classes or not target_kind(options.target).has_classes:
        return False
    log.info("took the subfolders %s for the labels; labels= names a table instead", listed(sorted(set(classes))))
    cohort.table.columns[LABEL] = np.array(classes)
    return True


def _labelled(files: dict[str, Path], cohort: Cohort) -> dict[str, Path]:
    """The files of the labelled slides, or all if there are no labels. Slides that drop out get a warning."""
    labelled = files if cohort.labels is None else dict(compress(files.items(), cohort.labels))
    if not labelled:
        ids = listed(sorted(cohort.absent), 2) if cohort.absent else "none"
        raise InputError(f"no labelled slide of the table (its other ids: {ids}) has a file ({listed(files, 2)})")
    warn_left_out(files.keys() - labelled.keys(), "slide", "a file but no label")
    warn_left_out(cohort.absent, "slide", "no file")
    return labelled


def _survey_all(files: dict[str, Path], arrays: dict[str, str], skip_empty: bool) -> dict[str, Survey]:
    """Of the slides that have patches."""
    surveys = {name: survey(files[name], **arrays) for name in monitor.counted("slides", files)}
    empty = [name for name, found in surveys.items() if found.slide is None]
    if empty and not (skip_empty and len(empty) < len(files)):
        raise InputError(f"slide {listed(empty)} has no patches; skip_empty=true leaves such slides out")
    warn_left_out(empty, "slide", "no patches")
    return {name: found for name, found in surveys.items() if found.slide}


def _check_alike(slides: list[SlideFile], surveys: dict[str, Survey]) -> None:
    """Refuse features of two widths or of two encoders, and warn of slides that are no bags."""
    first = slides[0]
    for slide in slides:
        if slide.shape[1] != first.shape[1]:
            raise InputError(
                f"{slide.path.name} has {slide.shape[1]} features, but {first.path.name} has {first.shape[1]}"
            )
    # Files of milgpu's own know their encoder by its weights, which `_extraction` compares.
    named = {name: plain(found.encoder) for name, found in surveys.items() if found.encoder and not found.extraction}
    encoders = Counter(named.values())
    if len(encoders) > 1:
        usual, _ = encoders.most_common(1)[0]
        odd = [name for name, encoder in named.items() if encoder != usual]
        raise InputError(
            f"the files' attributes name different encoders ({listed(encoders)}), whose features do not compare; "
            f"remove or extract again what is not from {usual!r}: slide {listed(odd)}"
        )
    if len(slides) > 1 and all(slide.shape[0] == 1 for slide in slides):
        message = "every file holds one vector for its slide, so each bag has one instance"
        warnings.warn(f"{message}; name the folder of the patches' features", DataWarning, stacklevel=2)


def _extraction(surveys: dict[str, Survey]) -> dict[str, Any] | None:
    """The slides' settings of extraction, if they state any. Another encoder than the first's is an error."""
    stated = {name: found.extraction for name, found in surveys.items() if found.extraction}
    first = next(iter(stated.values()), None)
    odd = {name: changes for name, own in stated.items() if (changes := differences(first or {}, own))}
    if odd:
        message = f"slide {listed(odd)} was extracted otherwise than the first ({next(iter(odd.values()))})"
        if len({own.get("weights") for own in stated.values()}) > 1:
            raise InputError(f"{message}, so their features do not compare; extract them alike")
        warnings.warn(f"{message}, so their features may not compare", DataWarning, stacklevel=2)
    return first


def _joined(arrays: list[np.ndarray | None], slides: list[SlideFile], shape: tuple[int, ...]) -> np.ndarray | None:
    """A value of some `shape` for every patch, which is NaN in the slides that have none; None if all are such."""
    known = [array for array in arrays if array is not None]
    if not known:
        return None
    dtype = np.float32 if all(array.dtype.kind in "biuf" for array in known) else object  # exact to 16 million pixels
    filled = [
        np.broadcast_to(np.float32("nan"), (slide.shape[0], *shape)) if array is None else array.astype(dtype)
        for array, slide in zip(arrays, slides, strict=True)
    ]
    return np.concatenate(filled, dtype=dtype)
