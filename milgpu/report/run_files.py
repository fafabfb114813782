"""The files of a run folder. `docs/runs.md` gives their format."""

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from milgpu import __version__
from milgpu.core.targets import target_of_classes
from milgpu.evaluation.frames import join_folds
from milgpu.evaluation.results import Result
from milgpu.runtime.files import replacing

FORMAT_VERSION = 1
BLOCK_ROWS = 20_000  # of a table that are turned into Python objects at a time
# The start of a formula, unless it is a signed number. Apostrophes before it count too, so that two different
# texts never give the same cell.
_FORMULA = re.compile(r"'*(?![-+]\d+(\.\d+)?$)[=+\-@\t\r]")


def as_text(value: Any) -> str:
    """A value as the text of a cell, with an apostrophe in front if a spreadsheet would run it as a formula."""
    text = str(value)
    return "'" + text if _FORMULA.match(text) else text


def write_run(folder: Path, result: Result, about: Mapping[str, Any], held_out: bool = True) -> None:
    """Write a run's tables, `run.json` and `metrics.json`. That comes last, so a folder that has it has the rest.

    Parameters
    ----------
    folder : Path
    result : Result
    about : dict
        More entries for `run.json`, such as the command and its settings.
    held_out : bool
        False for predictions on new data. The tables then have no fold column, nor a label column where there are no
        labels.
    """
    _write_predictions(folder / "bags.csv", result, "bag", held_out)
    _write_predictions(folder / "instances.csv", result, "instance", held_out)
    if len(result.folds) > 1:
        _write_fold_metrics(folder / "folds.csv", result.fold_metrics)
    facts = {
        "format_version": FORMAT_VERSION,
        "milgpu_version": __version__,
        **about,
        "classes": result.classes.tolist(),
        "folds": len(result.folds) // result.repeats,
        "repeats": result.repeats,
        "best_params": [fold.best_params for fold in result.folds if fold.best_params],
    }
    write_json(folder / "run.json", facts)
    if result.metrics:
        write_json(folder / "metrics.json", result.metrics)


def _write_predictions(path: Path, result: Result, level: str, held_out: bool) -> None:
    omitted = set()
    if not held_out:
        omitted.add("fold")
        codes, _ = result.pooled(level)
        if not result.target.is_known(codes).any():
            omitted.add("label")
    blocks = _blocks(result, level)
    first_block = next(blocks)
    header = [name for name in first_block if name not in omitted]
    rows_by_block = (rows_of_columns({name: block[name] for name in header}) for block in chain([first_block], blocks))
    write_csv(path, header, chain.from_iterable(rows_by_block))


def _write_fold_metrics(path: Path, fold_metrics: Sequence[Mapping[str, float]]) -> None:
    names = list(dict.fromkeys(chain.from_iterable(fold_metrics)))
    rows = []
    for fold, metrics in enumerate(fold_metrics):
        values = [metrics.get(name, math.nan) for name in names]
        cells = ["" if math.isnan(value) else value for value in values]
        rows.append([fold, *cells])
    write_csv(path, ["fold", *names], rows)


def _blocks(result: Result, level: str) -> Iterator[dict[str, np.ndarray]]:
    """A table's columns, some rows at a time: one repeat after another, each in the order of the data."""
    bags = result.data.bags
    coords = result.data.coords
    id_cells = _text_cells(bags.ids)
    class_cells = _text_cells(result.classes)
    for repeat in range(result.repeats):
        indices, fold_numbers, codes, scores = join_folds(result, level, repeat)
        order = np.argsort(indices, kind="stable")
        for rows in np.array_split(order, math.ceil(len(order) / BLOCK_ROWS)):
            if level == "bag":
                block = {"bag_id": id_cells[indices[rows]]}
            else:
                bag_of_row = np.searchsorted(bags.starts, indices[rows], "right") - 1
                block = {"bag_id": id_cells[bag_of_row], "instance": indices[rows] - bags.starts[bag_of_row]}
                if result.data.instance_ids is not None:
                    block["instance_id"] = _text_cells(result.data.instance_ids[indices[rows]])
            block["fold"] = fold_numbers[rows]
            block["label"] = np.where(result.target.is_known(codes[rows]), class_cells[codes[rows]], "")
            block |= score_columns({kind: values[rows] for kind, values in scores.items()}, level, result.classes)
            if level == "instance" and coords is not None:
                block |= coordinate_columns(coords[indices[rows]])
            yield block


def _text_cells(values: np.ndarray) -> np.ndarray:
    return np.array([as_text(value) for value in values.tolist()], dtype=object)


def score_columns(scores: Mapping[str, np.ndarray], level: str, classes: np.ndarray) -> dict[str, np.ndarray]:
    """The columns of a table that hold a model's output.

    Parameters
    ----------
    scores : dict from str to ndarray of shape (rows,) or (rows, classes)
        With the key `level`, and "attention" if the model has that.
    level : "bag" or "instance"
    classes : ndarray of shape (classes,)

    Returns
    -------
    dict from str to ndarray of shape (rows,)
        The target's `columns`, with the predictions as text for a spreadsheet; then the instances' attention.
    """
    target = target_of_classes(classes)
    columns = target.columns(scores[level])
    columns["prediction"] = _text_cells(classes)[target.predict_codes(scores[level])]
    if level == "instance" and "attention" in scores:
        columns |= target.output_columns("attention", scores["attention"])
    return columns


def coordinate_columns(coords: np.ndarray) -> dict[str, np.ndarray]:
    """The columns "x" and "y" for `coords` of shape (rows, 2). Whole numbers become integers, and NaN an empty cell."""
    cells = coords.astype(object)
    is_whole = np.isfinite(coords) & (coords == coords.round())
    cells[is_whole] = coords[is_whole].astype(np.int64)
    cells[np.isnan(coords)] = ""
    return dict(zip("xy", cells.T, strict=False))


def rows_of_columns(columns: Mapping[str, np.ndarray]) -> Iterator[tuple[Any, ...]]:
    """The rows, as Python values, of a table whose columns each have shape (rows,)."""
    return zip(*(column.tolist() for column in columns.values()), strict=True)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write a header and rows as a UTF-8 CSV file, whole or not at all."""
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write a JSON file, whole or not at all. A value that JSON cannot hold becomes text."""
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2, default=str) + "\n", encoding="utf-8")
