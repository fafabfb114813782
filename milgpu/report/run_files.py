"""The files of a run folder. `docs/runs.md` gives their format."""

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from milgpu import __version__
from milgpu.evaluation.validation import Result
from milgpu.files import replacing

FORMAT_VERSION = 1
_FORMULA = re.compile(r"'*(?![-+]\d+(\.\d+)?$)[=+\-@\t\r]")


def as_text(value: Any) -> str:
    """A cell that a spreadsheet would run as a formula gets an apostrophe in front; a signed number needs none."""
    text = str(value)
    return "'" + text if _FORMULA.match(text) else text


def write_run(folder: Path, result: Result, about: Mapping[str, Any], held_out: bool = True) -> None:
    """Without `held_out` there is no fold column, nor a label column where there are no labels.

    `metrics.json` comes last, so a folder that has it has the rest.
    """
    for level, name in (("bag", "bags.csv"), ("instance", "instances.csv")):
        columns = ["bag_id", "instance", "fold", "label", "score", "prediction"]
        lacking = {"instance": level == "bag", "fold": not held_out}
        lacking["label"] = not held_out and bool((result.pooled(level)[0] < 0).all())
        columns = [column for column in columns if not lacking.get(column)]
        _write_csv(folder / name, columns, _rows(result, level, columns))
    if len(result.folds) > 1:
        names = list(dict.fromkeys(name for metrics in result.fold_metrics for name in metrics))
        rows = (
            [fold, *("" if math.isnan(value := metrics.get(name, math.nan)) else value for name in names)]
            for fold, metrics in enumerate(result.fold_metrics)
        )
        _write_csv(folder / "folds.csv", ["fold", *names], rows)
    facts = {
        "format_version": FORMAT_VERSION,
        "milgpu_version": __version__,
        **about,
        "classes": result.classes.tolist(),
        "folds": len(result.folds) // result.repeats,
        "repeats": result.repeats,
        "best_params": [fold.best_params for fold in result.folds if fold.best_params],
    }
    _write_json(folder / "run.json", facts)
    if result.metrics:
        _write_json(folder / "metrics.json", result.metrics)


def _rows(result: Result, level: str, columns: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    """One repeat after another, each in the order of the data."""
    bags, size = result.data.bags, len(result.folds) // result.repeats
    ids = np.array([as_text(name) for name in bags.ids.tolist()], dtype=object)
    names = np.array([*map(as_text, result.classes.tolist()), ""], dtype=object)
    owner = np.repeat(np.arange(len(bags)), bags.sizes) if level == "instance" else np.arange(len(bags))
    for start in range(0, len(result.folds), size):
        folds = result.folds[start : start + size]
        places = [bags.rows_of(fold.test) if level == "instance" else fold.test for fold in folds]
        place = np.concatenate(places)
        scores = np.concatenate([fold.scores[level] for fold in folds])
        values = {
            "bag_id": ids[owner[place]],
            "instance": place - bags.starts[owner[place]],
            "fold": np.repeat(np.arange(start, start + size), list(map(len, places))),
            "label": names[np.concatenate([fold.truth[level] for fold in folds])],
            "score": scores,
            "prediction": names[(scores > 0).astype(np.intp)],
        }
        order = np.argsort(place, kind="stable")
        yield from zip(*(values[column][order].tolist() for column in columns), strict=True)


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2, default=str) + "\n", encoding="utf-8")
