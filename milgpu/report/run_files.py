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
from milgpu.core.targets import predicted
from milgpu.evaluation.results import Result
from milgpu.runtime.files import replacing

FORMAT_VERSION = 1
BLOCK_ROWS = 20_000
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
        lacking = {"instance": level == "bag", "fold": not held_out}
        lacking["label"] = not held_out and bool((result.pooled(level)[0] < 0).all())
        blocks = ({k: v for k, v in block.items() if not lacking.get(k)} for block in _blocks(result, level))
        first = next(blocks)
        parts = (zip(*(v.tolist() for v in block.values()), strict=True) for block in chain([first], blocks))
        write_csv(folder / name, list(first), chain.from_iterable(parts))
    if len(result.folds) > 1:
        names = list(dict.fromkeys(name for metrics in result.fold_metrics for name in metrics))
        rows = (
            [fold, *("" if math.isnan(value := metrics.get(name, math.nan)) else value for name in names)]
            for fold, metrics in enumerate(result.fold_metrics)
        )
        write_csv(folder / "folds.csv", ["fold", *names], rows)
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


def score_columns(scores: Mapping[str, np.ndarray], level: str, classes: np.ndarray) -> dict[str, np.ndarray]:
    """With more than two classes, `score` is the predicted class's, and a column for each class follows."""
    own, names = scores[level], np.array([as_text(name) for name in classes.tolist()], dtype=object)
    columns = {"score": own if own.ndim == 1 else own.max(1), "prediction": names[predicted(own)]}
    for kind, values in (("score", own), ("attention", scores.get("attention") if level == "instance" else None)):
        if values is not None and values.ndim == 2:
            columns |= {f"{kind}_{name}": column for name, column in zip(classes.tolist(), values.T, strict=True)}
        elif values is not None:
            columns[kind] = values
    return columns


def _blocks(result: Result, level: str) -> Iterator[dict[str, np.ndarray]]:
    """A table's columns, some rows at a time: one repeat after another, each in the order of the data."""
    data, bags, size = result.data, result.data.bags, len(result.folds) // result.repeats
    ids = np.array([as_text(name) for name in bags.ids.tolist()], dtype=object)
    names = np.array([*map(as_text, result.classes.tolist()), ""], dtype=object)
    for start in range(0, len(result.folds), size):
        folds = result.folds[start : start + size]
        places = [bags.rows_of(fold.test) if level == "instance" else fold.test for fold in folds]
        number = np.repeat(np.arange(start, start + size), list(map(len, places)))
        place, truth = np.concatenate(places), np.concatenate([fold.truth[level] for fold in folds])
        kinds = [kind for kind in folds[0].scores if (kind == "bag") == (level == "bag")]
        scores = {kind: np.concatenate([fold.scores[kind] for fold in folds]) for kind in kinds}
        for rows in np.array_split(np.argsort(place, kind="stable"), math.ceil(len(place) / BLOCK_ROWS)):
            owner = np.searchsorted(bags.starts, place[rows], "right") - 1 if level == "instance" else place[rows]
            block = {"bag_id": ids[owner], "instance": place[rows] - bags.starts[owner], "fold": number[rows]}
            block["label"] = names[truth[rows]]
            block |= score_columns({kind: values[rows] for kind, values in scores.items()}, level, result.classes)
            if level == "instance" and data.coords is not None:
                block |= coordinate_columns(data.coords[place[rows]])
            yield block


def coordinate_columns(coords: np.ndarray) -> dict[str, np.ndarray]:
    """Whole numbers are written as such, and an unknown one as an empty cell."""
    whole = np.isfinite(coords) & (coords == coords.round())
    cells = np.where(whole, np.where(whole, coords, 0).astype(np.int64).astype(object), coords.astype(object))
    return dict(zip("xy", np.where(np.isnan(coords), "", cells).T, strict=False))


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2, default=str) + "\n", encoding="utf-8")
