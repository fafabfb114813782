"""Finding the run folders of `train`, reading them, and naming each run by what sets it apart."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from milgpu.core.targets import METRICS
from milgpu.evaluation.bootstrap import bootstrap_interval
from milgpu.evaluation.metrics import LEVELS
from milgpu.report.run_files import FORMAT_VERSION, as_text
from milgpu.report.settings import flattened
from milgpu.runtime.errors import InputError
from milgpu.storage.fingerprint import fingerprint

REPLICATING = ("random_state", "device", "compile", "cache_mb")  # runs that differ only in these are one cell


@dataclass
class Run:
    folder: Path
    facts: dict[str, Any]
    metrics: dict[str, float]
    folds: str  # the same for runs that held out the same bags in the same folds
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    learner: str = ""
    dataset: str = ""


def find_runs(places: Iterable[str | Path]) -> list[Path]:
    """Every folder at or below `places` in which `train` was started."""
    found: dict[Path, Path] = {}
    for place in (Path(str(place)).expanduser() for place in places):
        if not place.is_dir():
            raise InputError(f"there is no folder {place}")
        marks = [mark for name in ("train.log", "run.json") for mark in place.rglob(name)]
        for mark in sorted(marks, key=lambda mark: [(len(part), part) for part in mark.parts]):
            if not (mark.parent / "predict.log").exists() or (mark.parent / "train.log").exists():
                found.setdefault(mark.parent.resolve(), mark.parent)
    return list(found.values())


def read_run(folder: Path, measures: Sequence[str], resamples: int, seed: int) -> Run | str:
    """The run with its intervals, or else why it cannot be compared."""
    if not (folder / "metrics.json").exists():
        asked, error = folder / ".hydra" / "overrides.yaml", folder / "error.txt"
        lines = asked.read_text(encoding="utf-8").splitlines() if asked.exists() else []
        reason = f"failed: {error.read_text(encoding='utf-8').strip()}" if error.exists() else "running, or was stopped"
        return f"{' '.join(line[2:] for line in lines if line.startswith('- '))} {reason}".strip()
    try:
        facts, metrics = (json.loads((folder / f"{name}.json").read_text("utf-8")) for name in ("run", "metrics"))
        if facts["format_version"] > FORMAT_VERSION:
            return f"has format version {facts['format_version']}; upgrade milgpu"
        bags = _table(folder / "bags.csv")
        folds = fingerprint(sorted(zip(bags.bag_id, bags.fold, bags.label, strict=True)))
        run = Run(folder, facts, {name: float(value) for name, value in metrics.items()}, folds)
        for level in LEVELS:
            if wanted := [measure for measure in measures if f"{level}_{measure}" in metrics]:
                rows = _arrays(bags if level == "bag" else _table(folder / "instances.csv"), facts)
                for measure in wanted:
                    run.intervals[f"{level}_{measure}"] = bootstrap_interval(
                        METRICS[measure], *rows, resamples, seed=seed
                    )
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        return f"has a missing or damaged file ({type(error).__name__}: {' '.join(str(error).split())})"
    return run


def _table(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, dtype=dict.fromkeys(("bag_id", "label", "prediction"), str), keep_default_na=False)


def _arrays(table: pd.DataFrame, facts: dict[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    table, classes = table[table.label != ""], facts["classes"]
    y = table.label.map({as_text(name): code for code, name in enumerate(classes)}).to_numpy(np.int64)
    scores = table["score" if len(classes) == 2 else [f"score_{name}" for name in classes]].to_numpy(np.float64)
    return y, scores, pd.factorize(table.bag_id, sort=True)[0], table.fold.to_numpy(np.int64) // facts["folds"]


def name_runs(runs: Sequence[Run]) -> None:
    """A learner or a data set is called by its config's name, and the settings in which its namesakes differ."""
    for axis, groups in (("learner", ("learner", "search", "threshold")), ("dataset", ("dataset",))):
        titles = [_title(run.facts, axis) for run in runs]
        settings = [
            {
                key: value
                for key, value in flattened(run.facts.get("settings", {}), with_space=True)
                if key.split(".")[0] in groups and key.split(".")[-1] not in REPLICATING
            }
            | ({"metric": run.facts["choices"].get("metric")} if axis == "learner" and _searched(run.facts) else {})
            for run in runs
        ]
        for run, title, own in zip(runs, titles, settings, strict=True):
            namesakes = [other for name, other in zip(titles, settings, strict=True) if name == title]
            differing = [key for key in own if any(other.get(key) != own[key] for other in namesakes)]
            setattr(run, axis, " ".join([title, *(f"{key.removeprefix(axis + '.')}={own[key]}" for key in differing)]))


def _searched(facts: dict[str, Any]) -> bool:
    return facts["choices"].get("search", "none") != "none"


def _title(facts: dict[str, Any], axis: str) -> str:
    choices = facts["choices"]
    if axis == "dataset":
        path = facts.get("settings", {}).get("dataset", {}).get("path")
        return Path(str(path)).name or str(path) if path else choices["dataset"]
    parts = [name for group, name in sorted(choices.items()) if group.split("/")[0] == "learner" and name != "mlp"]
    more = [f"{group}={choices[group]}" for group in ("search", "threshold") if choices.get(group, "none") != "none"]
    return " ".join(parts + more)
