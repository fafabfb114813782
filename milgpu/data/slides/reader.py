"""Joining slides' files with their labels, patients and splits."""

import logging
import os
import re
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.lazy import LazyBags
from milgpu.data.assembly import typed_labels
from milgpu.data.options import Options
from milgpu.data.slides.files import SlideFile, find_files, survey
from milgpu.data.slides.streaming import StreamedSlide
from milgpu.data.slides.tables import SlideTable, read_table
from milgpu.runtime import monitor
from milgpu.runtime.errors import DataWarning, InputError, listed

log = logging.getLogger(__name__)
Location = str | os.PathLike[str]


def read_slides(
    path: Location,
    labels: Location | None = None,
    splits: Location | Sequence[Location] | None = None,
    bag: str | None = None,
    label: str | None = None,
    group: str | None = None,
    positive: Any = None,
    skip_empty: bool = False,
    cache_mb: float = 256,
    like: Any = None,
    *,
    weight: str | None = None,
    decimal: str | None = None,
    copy_to: Location | None = None,
) -> Dataset:
    """Read a folder with one file of features for each slide. `docs/slides.md` describes the layouts.

    Parameters
    ----------
    path : str or path
        The folder.
    labels : str or path, optional
        A table with a row for each slide.
    splits : str, path or a list of them, optional
        Split tables, or a folder of them.
    bag, label, group : str, optional
        The columns of the slide, its label and its patient, if the usual names do not find them.
    positive : optional
        Of two classes, the positive one.
    skip_empty : bool, default=False
        Leave out slides without patches. Otherwise they are an error.
    cache_mb : float, default=256
        The most that the cache of features holds.
    like : fitted model or Schema, optional
        Read the slides as the training data were read.
    weight : str, optional
        The column of `labels` with a weight for each slide. It is never guessed.
    decimal : {"dot", "comma"}, optional
        The decimal mark of the weights. By default it is found from them.
    copy_to : str or path, optional
        A folder for plain copies of the features, each made when its slide is first streamed and kept for later runs.
        It pays for files that are compressed, or on a slow disk.

    Returns
    -------
    Dataset
        Its features are read on demand.
    """
    if isinstance(cache_mb, str) or not cache_mb >= 0:
        raise InputError(f"cache_mb must be a number from 0, got {cache_mb!r}")
    if weight is not None and labels is None:
        raise InputError("weight= names a column of the table of labels; name that table with labels=")
    columns = {"bag": bag, "label": label, "group": group, "weight": weight}
    options = Options.of(columns | {"positive": positive, "decimal": decimal, "like": like})
    files = find_files(Path(path).expanduser())

    split_tables = [read_table(file, Options(bag=bag), "parts") for file in _split_files(splits)]
    if labels is None:
        label_table = SlideTable()
        for table in split_tables:
            label_table.labels.update(table.labels)
    else:
        label_table = read_table(Path(labels), options, "labels")
        if not split_tables and label_table.parts:
            split_tables = [label_table]

    slides, coords = _survey_all(_matched_files(files, label_table, split_tables), skip_empty)
    ids = list(slides)
    copies = None if copy_to is None else Path(copy_to).expanduser()
    streamed = [StreamedSlide(file.path, file.shape, file.checksum, file.dtype, copies) for file in slides.values()]
    groups = _patients(label_table, ids)
    data = Dataset(
        LazyBags(streamed, ids, int(cache_mb * 2**20), options.schema(label=label)),
        typed_labels([label_table.labels[name] for name in ids]) if label_table.labels else None,
        groups=groups,
        coords=coords,
        parts=_parts(split_tables, ids),
        weights=None if weight is None else _weights(label_table, ids),
    )
    _warn_of_shared_patients(data)
    return data


def _matched_files(files: dict[str, Path], label_table: SlideTable, split_tables: list[SlideTable]) -> dict[str, Path]:
    """The files of the labelled slides, or all if there are no labels. Slides that drop out get a warning."""
    labels = label_table.labels
    if labels:
        _warn_left_out([name for name in files if name not in labels], "a file but no label")
    named = set(label_table.slides)
    for table in split_tables:
        named.update(table.slides)
    _warn_left_out(named - set(files), "no file")
    if not labels:
        return files
    matched = {name: path for name, path in files.items() if name in labels}
    if not matched:
        raise InputError(f"no slide of the table ({listed(labels, 2)}) has a file ({listed(files, 2)})")
    return matched


def _patients(table: SlideTable, ids: list[str]) -> list[str] | None:
    if not table.groups:
        return None
    lacking = [name for name in ids if name not in table.groups]
    if lacking:
        raise InputError(f"slide {listed(lacking)} has no patient, so its folds could leak; fill that column")
    return [table.groups[name] for name in ids]


def _parts(split_tables: list[SlideTable], ids: list[str]) -> list[list[str]] | None:
    """Each slide's part in each split, of shape (slides, splits)."""
    if not split_tables:
        return None
    return [[table.parts.get(name, "") for table in split_tables] for name in ids]


def _weights(table: SlideTable, ids: list[str]) -> np.ndarray:
    """The weight of each of these slides. The table's other rows are not checked."""
    for name in ids:
        if name not in table.weights:
            raise InputError(f"slide {name} has no weight; fill that column")
        if isinstance(table.weights[name], str):
            raise InputError(f"slide {name} has the weight {table.weights[name]!r}, which is not a number; correct it")
    return np.array([table.weights[name] for name in ids])


def _split_files(splits: Location | Sequence[Location] | None) -> list[Path]:
    """A table, a list of them, or a folder: CLAM's `splits_K.csv` in order of K, or else all its CSV files."""
    if not isinstance(splits, str | os.PathLike):
        return [Path(file) for file in splits or ()]
    path = Path(splits).expanduser()
    if not path.is_dir():
        return [path]
    for pattern in (r"splits_\d+\.csv", r"splits_\d+_bool\.csv", r"[^.].*\.csv"):
        files = [file for file in path.iterdir() if re.fullmatch(pattern, file.name)]
        if files:
            return sorted(files, key=lambda file: (len(file.name), file.name))
    raise InputError(f"{path} has no split table")


def _survey_all(files: dict[str, Path], skip_empty: bool) -> tuple[dict[str, SlideFile], np.ndarray | None]:
    """The slides that have patches, and the coordinates of all patches, of shape (instances, 2), if any are known."""
    slides = {}
    all_coords = []
    with monitor.progress("slides", len(files)) as advance:
        for name, path in files.items():
            slide, coords = survey(path)
            if slide is not None:
                if coords is None:
                    coords = np.broadcast_to(np.float32("nan"), (slide.shape[0], 2))
                slides[name] = slide
                all_coords.append(coords)
            advance(1)
    empty = [name for name in files if name not in slides]
    if empty and not (skip_empty and slides):
        raise InputError(f"slide {listed(empty)} has no patches; skip_empty=true leaves such slides out")
    _warn_left_out(empty, "no patches")
    _check_same_features(list(slides.values()))
    if all(np.isnan(coords[0, 0]) for coords in all_coords):
        return slides, None
    return slides, np.concatenate(all_coords, dtype=np.float32)  # exact up to 16 million pixels


def _check_same_features(slides: list[SlideFile]) -> None:
    first = slides[0]
    for slide in slides:
        if slide.shape[1] != first.shape[1]:
            raise InputError(
                f"{slide.path.name} has {slide.shape[1]} features, but {first.path.name} has {first.shape[1]}"
            )


def _warn_left_out(names: Collection[str], fault: str) -> None:
    if names:
        count = "1 slide has" if len(names) == 1 else f"{len(names)} slides have"
        warnings.warn(f"left out, since {count} {fault}: {', '.join(sorted(names))}", DataWarning, stacklevel=4)


def _warn_of_shared_patients(data: Dataset) -> None:
    if data.parts is None or data.groups is None:
        return
    for number, parts in enumerate(data.parts.T):
        fitted = data.groups[np.isin(parts, ("train", "val"))]
        tested = data.groups[parts == "test"]
        shared = np.intersect1d(fitted, tested)
        if len(shared):
            message = f"split {number} has patient {listed(shared)} in training and in test, which flatters a model"
            warnings.warn(message, DataWarning, stacklevel=4)
