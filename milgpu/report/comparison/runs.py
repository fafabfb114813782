"""Finding and reading the run folders of `train` and `predict`."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from milgpu.core.targets import Target, target_of_entries
from milgpu.data.numbers import one_line
from milgpu.evaluation.out_of_fold import Estimate, HeldOut, LevelRows
from milgpu.report.run_files import FORMAT_VERSION, from_text
from milgpu.report.run_folder import EARLIER
from milgpu.runtime.errors import InputError
from milgpu.storage.fingerprint import fingerprint

TABLES = {"bag": "bags.csv", "group": "by_group.csv", "instance": "instances.csv"}  # by level


@dataclass
class FinishedRun:
    """A finished run of `train`, or of `predict` on labelled bags.

    Attributes
    ----------
    folder : Path
    facts : dict
        The content of `run.json`.
    metrics : dict from str to float
        The content of `metrics.json`. The figures of a folder of format version 1 are measured again from its tables.
    folds : str
        A fingerprint, the same for runs that held out the same bags in the same folds.
    intervals : dict from str to (float, float)
        The 95% interval of each metric that is compared.
    learner, dataset : str
        The names that `name_runs` gives.
    estimates : dict from str to Estimate
        What those intervals come from.
    units : str
        A fingerprint, the same for runs with the same bags, labels and groups, whose `estimates` are therefore paired.
    n_bags, n_groups : int
        Of those that were scored. `n_groups` is 0 if there are none.
    has_skewed_folds : bool
        As `HeldOut` has it.
    labels : str
        A fingerprint of the ids and the labels of the bags that were scored.
    by_fold : dict from str to ndarray
        Each compared metric's value in every fold of a cross-validation that has one.
    """

    folder: Path
    facts: dict[str, Any]
    metrics: dict[str, float]
    folds: str
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    learner: str = ""
    dataset: str = ""
    estimates: dict[str, Estimate] = field(default_factory=dict, repr=False)
    units: str = ""
    n_bags: int = 0
    n_groups: int = 0
    has_skewed_folds: bool = False
    labels: str = ""
    by_fold: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    @property
    def has_annotated_instances(self) -> bool:
        """Whether it has figures of instances, from which it may have left out annotated ones."""
        dataset = self.facts.get("settings", {}).get("dataset") or {}
        return bool(dataset.get("annotation")) and any(name.startswith("instance_") for name in self.metrics)

    @property
    def provenance(self) -> dict[str, Any]:
        """What made it. Release 0.1.0 kept no such record."""
        return self.facts.get("provenance", {})

    @property
    def identity(self) -> str:
        """A fingerprint, the same for a run and its repetition. Without a seed, only a copy is a repetition."""
        if self.provenance and self.facts["settings"].get("seed") is not None:
            return fingerprint(self.provenance["identity"], self.learner, self.dataset)
        return fingerprint(
            self.facts.get("settings", {}).get("seed"), self.metrics, self.folds, self.learner, self.dataset
        )

    @property
    def is_random(self) -> bool:
        """Whether another seed could have given its learner another model."""
        return self.provenance.get("is_random", "random_state" in self.facts.get("settings", {}).get("learner", {}))

    @property
    def protocol(self) -> str:
        """How its bags were held out, in words."""
        folds = self.facts.get("folds", 1)
        repeats = self.facts.get("repeats", 1)
        if folds == 1:
            return "given to predict" if self.facts.get("command") == "predict" else "one test set"
        text = f"{folds} folds" + (f" by {repeats}" if repeats > 1 else "")
        search = self.facts.get("settings", {}).get("search") or {}
        return f"{text}, search on {search['folds']} inner folds" if "folds" in search else text


def find_runs(places: Iterable[str | Path]) -> list[Path]:
    """Find the folders in which `train` was started, and those in which `predict` measured its model.

    Parameters
    ----------
    places : iterable of paths
        The folders to search, with all that is below them but the runs that later ones have replaced.

    Returns
    -------
    list of Path
        Each run folder once, with a sweep's in the order of their numbers.
    """
    by_real_path: dict[Path, Path] = {}
    for given in places:
        root = Path(str(given)).expanduser()
        if not root.is_dir():
            raise InputError(f"there is no folder {root}")
        markers = [*root.rglob("train.log"), *root.rglob("run.json")]
        for marker in sorted(markers, key=_numeric_order):
            folder = marker.parent
            only_predicted = (folder / "predict.log").exists() and not (folder / "train.log").exists()
            had_no_labels = only_predicted and not (folder / "metrics.json").exists()
            was_replaced = EARLIER in folder.relative_to(root).parts
            if not had_no_labels and not was_replaced:
                by_real_path.setdefault(folder.resolve(), folder)
    return list(by_real_path.values())


def without_repetitions(runs: Sequence[FinishedRun]) -> tuple[list[FinishedRun], dict[Path, Path]]:
    """The first of the named runs with each `identity`; and for the folder of each other run, that of its first."""
    firsts: dict[str, FinishedRun] = {}
    repeated = {}
    for run in runs:
        first = firsts.setdefault(run.identity, run)
        if first is not run:
            repeated[run.folder] = first.folder
    return list(firsts.values()), repeated


def _numeric_order(path: Path) -> list[tuple[int, str]]:
    """A sort key that puts shorter names first, and so the folder 9 before the folder 10."""
    return [(len(part), part) for part in path.parts]


def read_run(folder: Path, measures: Sequence[str], resamples: int, seed: int) -> FinishedRun | str:
    """Read a run folder, and compute the intervals of its metrics.

    Parameters
    ----------
    folder : Path
    measures : sequence of str
        The metrics that need an interval, without the level, such as "auc".
    resamples, seed : int
        Of the bootstrap.

    Returns
    -------
    FinishedRun or str
        The run, or else why it cannot be compared.
    """
    if not (folder / "metrics.json").exists():
        return _why_unfinished(folder)
    try:
        facts = json.loads((folder / "run.json").read_text("utf-8"))
        metrics = json.loads((folder / "metrics.json").read_text("utf-8"))
        if facts["format_version"] > FORMAT_VERSION:
            return f"has format version {facts['format_version']}; upgrade milgpu"
        if "settings" not in facts:  # release 0.1.0 gave those of `predict` only in its config
            facts["settings"] = _saved_config(folder)
        bags = _read_table(folder / TABLES["bag"])
        run = _run_of(folder, facts, {name: float(value) for name, value in metrics.items()}, bags)
        target = target_of_entries(facts)
        if not any(measure in target.all_metrics for measure in measures):  # they are another target's
            measures = [target.default_metric.removeprefix("bag_")]
        was_pooled = facts["format_version"] == 1 and facts["folds"] > 1
        wanted = [(level, measure) for level in TABLES for measure in (target.metrics if was_pooled else measures)]
        levels = {level for level, measure in wanted if f"{level}_{measure}" in metrics}
        held_out = _held_out(folder, facts, bags, levels)
        run.has_skewed_folds = held_out.has_skewed_folds
        if was_pooled:
            over_folds = {name: value for name, value in run.metrics.items() if name.endswith(("_mean", "_std"))}
            run.metrics = held_out.metrics() | over_folds
        for level, measure in product(TABLES, measures):
            name = f"{level}_{measure}"
            if name in run.metrics:
                run.estimates[name] = held_out.estimate(level, measure, resamples, seed)
                run.intervals[name] = run.estimates[name].interval()
        if (folder / "folds.csv").exists():
            by_fold = pd.read_csv(folder / "folds.csv")
            run.by_fold = {name: by_fold[name].dropna().to_numpy(float) for name in run.estimates if name in by_fold}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError) as error:
        return f"has a missing or damaged file ({type(error).__name__}: {one_line(error)})"
    return run


def _why_unfinished(folder: Path) -> str:
    """The run's overrides, which tell it from the others of a sweep, and what became of it."""
    overrides_file = folder / ".hydra" / "overrides.yaml"
    lines = overrides_file.read_text(encoding="utf-8").splitlines() if overrides_file.exists() else []
    overrides = " ".join(line.removeprefix("- ") for line in lines if line.startswith("- "))
    error_file = folder / "error.txt"
    if error_file.exists():
        outcome = f"failed: {error_file.read_text(encoding='utf-8').strip()}"
    else:
        outcome = "running, or was stopped"
    return f"{overrides} {outcome}".strip()


def _saved_config(folder: Path) -> Any:
    path = folder / ".hydra" / "config.yaml"
    return yaml.safe_load(path.read_text("utf-8")) if path.exists() else {}


def _run_of(folder: Path, facts: dict[str, Any], metrics: dict[str, float], bags: pd.DataFrame) -> FinishedRun:
    labels = [bags[name] for name in _label_names(bags)]
    groups = [bags["group"]] if "group" in bags else []
    run = FinishedRun(folder, facts, metrics, fingerprint(sorted(zip(bags.bag_id, bags.fold, *labels, strict=True))))
    run.units = fingerprint(sorted(set(zip(bags.bag_id, *labels, *groups, strict=True))))
    run.labels = fingerprint(sorted(set(zip(bags.bag_id, *labels, strict=True))))
    run.n_bags = bags.bag_id.nunique()
    run.n_groups = bags["group"].nunique() if groups else 0
    return run


def _read_table(path: Path) -> pd.DataFrame:
    texts = ["bag_id", "group", "prediction", *_label_names(pd.read_csv(path, nrows=0))]
    table = pd.read_csv(path, dtype=dict.fromkeys(texts, str), keep_default_na=False)
    return table if "fold" in table else table.assign(fold=0)


def _label_names(table: pd.DataFrame) -> list[str]:
    return [name for name in table.columns if name in ("label", "time", "event") or name.startswith("label_")]


def _held_out(folder: Path, facts: dict[str, Any], bags: pd.DataFrame, levels: set[str]) -> HeldOut:
    """A run's predictions for its bags, and at the other `levels`."""
    target = target_of_entries(facts)
    tables = {"bag": bags} | {level: _read_table(folder / TABLES[level]) for level in sorted(levels - {"bag"})}
    rows = {level: _rows(table, target) for level, table in tables.items()}
    units = {level: _units(table, bags) for level, table in tables.items()}
    baselines = {level: np.array(values) for level, values in facts.get("baselines", {}).items()}
    return HeldOut(target, rows, facts["folds"], facts["repeats"], units.__getitem__, baselines)


def _rows(table: pd.DataFrame, target: Target) -> LevelRows:
    codes = target.codes_from_columns({name: table[name].map(from_text).tolist() for name in _label_names(table)})
    has_probabilities = any(name.startswith("probability") for name in table.columns)
    probabilities = target.outputs_from_columns("probability", table) if has_probabilities else None
    return LevelRows(codes, target.scores_from_columns(table), table.fold.to_numpy(np.int64), probabilities)


def _units(table: pd.DataFrame, bags: pd.DataFrame) -> np.ndarray:
    """A number for the group of each row of a table, or else for its bag. `bags` gives the groups of instances."""
    if "group" in table:
        ids = table["group"]
    elif "group" in bags:
        ids = table.bag_id.map(dict(zip(bags.bag_id, bags["group"], strict=True)))
    else:
        ids = table.bag_id
    return pd.factorize(ids.map(from_text), sort=True)[0]
