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
) -> Dataset:
    """A `Dataset` whose features are read on demand. `docs/slides.md` describes the options and the layouts."""
    if isinstance(cache_mb, str) or not cache_mb >= 0:
        raise InputError(f"cache_mb must be a number from 0, got {cache_mb!r}")
    if weight is not None and labels is None:
        raise InputError("weight= names a column of the table of labels; name that table with labels=")
    columns = {"bag": bag, "label": label, "group": group, "weight": weight}
    options = Options.of(columns | {"positive": positive, "decimal": decimal, "like": like})
    files = find_files(Path(path).expanduser())
    tables = [read_table(file, Options(bag=bag), "parts") for file in _split_files(splits)]
    if labels is not None:
        known = read_table(Path(labels), options, "labels")
        tables = tables or [known] * bool(known.parts)
    else:
        known = SlideTable({name: value for table in tables for name, value in table.labels.items()})
    if known.labels:
        _report([name for name in files if name not in known.labels], "a file but no label")
    _report({*known.slides, *(name for table in tables for name in table.slides)} - set(files), "no file")
    if known.labels and not set(files) & set(known.labels):
        raise InputError(f"no slide of the table ({listed(known.labels, 2)}) has a file ({listed(files, 2)})")
    slides, coords = _surveyed({k: v for k, v in files.items() if k in known.labels or not known.labels}, skip_empty)
    ids = list(slides)
    if known.groups and (lacking := [name for name in ids if name not in known.groups]):
        raise InputError(f"slide {listed(lacking)} has no patient, so its folds could leak; fill that column")
    data = Dataset(
        LazyBags(list(slides.values()), ids, int(cache_mb * 2**20), options.schema(label=label)),
        typed_labels([known.labels[name] for name in ids]) if known.labels else None,
        groups=[known.groups[name] for name in ids] if known.groups else None,
        coords=coords,
        parts=[[table.parts.get(name, "") for table in tables] for name in ids] if tables else None,
        weights=None if weight is None else _weights(known, ids),
    )
    _warn_of_shared_patients(data)
    return data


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
    if not (folder := Path(splits).expanduser()).is_dir():
        return [folder]
    for pattern in (r"splits_\d+\.csv", r"splits_\d+_bool\.csv", r"[^.].*\.csv"):
        if files := [file for file in folder.iterdir() if re.fullmatch(pattern, file.name)]:
            return sorted(files, key=lambda file: (len(file.name), file.name))
    raise InputError(f"{folder} has no split table")


def _surveyed(files: dict[str, Path], skip_empty: bool) -> tuple[dict[str, SlideFile], np.ndarray | None]:
    slides, coords = {}, []
    with monitor.progress("slides", len(files)) as advance:
        for name, path in files.items():
            slide, own = survey(path)
            if slide is not None:
                slides[name] = slide
                coords.append(np.broadcast_to(np.float32("nan"), (slide.shape[0], 2)) if own is None else own)
            advance(1)
    empty = [name for name in files if name not in slides]
    if empty and not (skip_empty and slides):
        raise InputError(f"slide {listed(empty)} has no patches; skip_empty=true leaves such slides out")
    _report(empty, "no patches")
    first = next(iter(slides.values()))
    if other := next((slide for slide in slides.values() if slide.shape[1] != first.shape[1]), None):
        raise InputError(f"{other.path.name} has {other.shape[1]} features, but {first.path.name} has {first.shape[1]}")
    if all(np.isnan(own[0, 0]) for own in coords):
        return slides, None
    return slides, np.concatenate(coords, dtype=np.float32)  # exact up to 16 million pixels


def _report(names: Collection[str], fault: str) -> None:
    if names:
        count = "1 slide has" if len(names) == 1 else f"{len(names)} slides have"
        warnings.warn(f"left out, since {count} {fault}: {', '.join(sorted(names))}", DataWarning, stacklevel=4)


def _warn_of_shared_patients(data: Dataset) -> None:
    if data.parts is not None and data.groups is not None:
        for number, parts in enumerate(data.parts.T):
            fitted = data.groups[np.isin(parts, ("train", "val"))]
            if len(shared := np.intersect1d(fitted, data.groups[parts == "test"])):
                message = f"split {number} has patient {listed(shared)} in training and in test, which flatters a model"
                warnings.warn(message, DataWarning, stacklevel=4)
