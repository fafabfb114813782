"""The files of a run folder. `docs/runs.md` gives their format."""

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from milgpu.core.targets import target_entries
from milgpu.evaluation.results import Result, join_folds, table_columns, unlabelled_columns
from milgpu.evaluation.risk_groups import risk_groups
from milgpu.report.plots import plots_of, save_figure
from milgpu.runtime import VERSION
from milgpu.runtime.files import replacing

FORMAT_VERSION = 2
BLOCK_ROWS = 20_000  # of a table that are turned into Python objects at a time
# The start of a formula, unless it is a signed number. Apostrophes before it count too, so that two different
# texts never give the same cell.
_FORMULA = re.compile(r"'*(?![-+]\d+(\.\d+)?$)[=+\-@\t\r]")


def as_text(value: Any) -> str:
    """A value as the text of a cell, with an apostrophe in front if a spreadsheet would run it as a formula."""
    text = str(value)
    return "'" + text if _FORMULA.match(text) else text


def write_run(folder: Path, result: Result, about: Mapping[str, Any], held_out: bool = True) -> None:
    """Write a run's tables, plots, `run.json` and `metrics.json`. That is last, so a folder with it has the rest.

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
    if "group" in result.levels:
        _write_predictions(folder / "by_group.csv", result, "group", held_out)
    for name, figure in plots_of(result).items():
        save_figure(figure, folder / f"{name}.png")
    if len(result.folds) > 1:
        _write_fold_metrics(folder / "folds.csv", result.fold_metrics)
    facts = {
        "format_version": FORMAT_VERSION,
        "milgpu_version": VERSION,
        **about,
        **target_entries(result.target),
        "folds": len(result.folds) // result.repeats,
        "repeats": result.repeats,
        "best_params": [fold.best_params for fold in result.folds if fold.best_params],
    }
    if "bag_c_index" in result.metrics:
        halves = risk_groups(result)
        test = halves.test()._asdict() | {"hazard_ratio": halves.hazard_ratio()}
        facts["log_rank"] = {name: value for name, value in test.items() if math.isfinite(value)}
    if point := result.operating_point():
        facts["operating_point"] = point
    if result.baselines:
        facts["baselines"] = {level: values.tolist() for level, values in result.baselines.items()}
    write_json(folder / "run.json", facts)
    if result.metrics:
        write_json(folder / "metrics.json", result.metrics)


def mark_finished(folder: Path, more: Mapping[str, Any]) -> None:
    """Say in `run.json` that the run has written all its files, and add some entries."""
    facts = json.loads((folder / "run.json").read_text("utf-8"))
    write_json(folder / "run.json", {**facts, **more, "finished": True})


def _write_predictions(path: Path, result: Result, level: str, held_out: bool) -> None:
    omitted = [] if held_out else ["fold", *unlabelled_columns(result, level)]
    blocks = _blocks(result, level)
    first_block = next(blocks)
    header = [name for name in first_block if name not in omitted]
    rows_by_block = (rows_of_columns({name: block[name] for name in header}) for block in chain([first_block], blocks))
    write_csv(path, header, chain.from_iterable(rows_by_block))


def write_subgroups(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write `Result.subgroup_rows`. A figure that a subgroup lacks is an empty cell."""
    fullest_first = sorted(rows, key=len, reverse=True)
    names = list(dict.fromkeys(chain.from_iterable(fullest_first)))
    write_csv(path, names, ([_cell(row.get(name)) for name in names] for row in rows))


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
    for repeat in range(result.repeats):
        predictions = join_folds(result, level, repeat)
        order = np.argsort(predictions.indices, kind="stable")
        for rows in np.array_split(order, math.ceil(len(order) / BLOCK_ROWS)):
            block = table_columns(result, level, predictions.take(rows), result.data.bag_ids)
            coords = [block.pop(axis) for axis in "xyz" if axis in block]
            yield as_cells(block) | (coordinate_columns(np.column_stack(coords)) if coords else {})


def as_cells(columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Columns of shape (rows,) for a spreadsheet: text goes through `as_text`, and None becomes an empty cell."""
    cells = dict(columns)
    for name, values in columns.items():
        if values.dtype.kind not in "biuf":
            cells[name] = np.array(list(map(_cell, values.tolist())), dtype=object)
    return cells


@lru_cache(1024, typed=True)
def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return as_text(value)
    return "" if value is None else value


def from_text(cell: str) -> str:
    """Undo `as_text`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def coordinate_columns(coords: np.ndarray) -> dict[str, np.ndarray]:
    """The columns "x", "y" and "z", as many as `coords` has. Whole numbers become integers, and NaN an empty cell."""
    cells = coords.astype(object)
    is_whole = np.isfinite(coords) & (coords == coords.round())
    cells[is_whole] = coords[is_whole].astype(np.int64)
    cells[np.isnan(coords)] = ""
    return dict(zip("xyz", cells.T, strict=False))


def rows_of_columns(columns: Mapping[str, np.ndarray]) -> Iterator[tuple[Any, ...]]:
    """The rows, as Python values, of a table whose columns each have shape (rows,)."""
    return zip(*(column.tolist() for column in columns.values()), strict=True)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]], encoding: str = "utf-8") -> None:
    """Write a header and rows as a CSV file, whole or not at all."""
    with replacing(path) as temporary, temporary.open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write a JSON file, whole or not at all. A value that JSON cannot hold becomes text."""
    write_text(path, json.dumps(content, indent=2, default=str))


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file that ends in a newline, whole or not at all."""
    with replacing(path) as temporary:
        temporary.write_text(text + "\n", encoding="utf-8")


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of a nested config, except those that are None.

    Parameters
    ----------
    settings : dict
    prefix : str
        Put before every key.

    Yields
    ------
    key : str
        Such as "learner.C".
    value : number or str
    """
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        elif isinstance(value, int | float):
            yield f"{prefix}{key}", value
        elif value is not None:
            yield f"{prefix}{key}", str(value)
