"""Finding the run folders of `train` and `predict`, and reading them."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from milgpu.core.targets import target_of_entries
from milgpu.evaluation.bootstrap import percentiles, resampled
from milgpu.report.comparison.names import IMPLIED, REPLICATING, name_runs
from milgpu.report.run_files import FORMAT_VERSION, from_text
from milgpu.report.run_folder import EARLIER
from milgpu.runtime.errors import InputError
from milgpu.storage.fingerprint import fingerprint

__all__ = ["IMPLIED", "REPLICATING", "TABLES", "Run", "find_runs", "name_runs", "read_run"]

TABLES = {"bag": "bags.csv", "group": "by_group.csv", "instance": "instances.csv"}  # by level


@dataclass
class Run:
    """A finished run of `train`, or of `predict` on labelled bags.

    Attributes
    ----------
    folder : Path
    facts : dict
        The content of `run.json`.
    metrics : dict from str to float
        The content of `metrics.json`.
    folds : str
        A fingerprint, the same for runs that held out the same bags in the same folds.
    intervals : dict from str to (float, float)
        The 95% bootstrap interval of each metric that is compared.
    learner, dataset : str
        The names that `name_runs` gives.
    estimates : dict from str to ndarray of shape (resamples,)
        The values that those intervals come from.
    units : str
        A fingerprint, the same for runs with the same bags, labels and groups, whose `estimates` are therefore paired.
    n_bags, n_groups : int
        Of those that were scored. `n_groups` is 0 if there are none.
    """

    folder: Path
    facts: dict[str, Any]
    metrics: dict[str, float]
    folds: str
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    learner: str = ""
    dataset: str = ""
    estimates: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    units: str = ""
    n_bags: int = 0
    n_groups: int = 0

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


def _numeric_order(path: Path) -> list[tuple[int, str]]:
    """A sort key that puts shorter names first, and so the folder 9 before the folder 10."""
    return [(len(part), part) for part in path.parts]


def read_run(folder: Path, measures: Sequence[str], resamples: int, seed: int) -> Run | str:
    """Read a run folder, and compute the bootstrap intervals of its metrics.

    Parameters
    ----------
    folder : Path
    measures : sequence of str
        The metrics that need an interval, without the level, such as "auc".
    resamples, seed : int
        Of the bootstrap.

    Returns
    -------
    Run or str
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
        for level, name in TABLES.items():
            available = [measure for measure in measures if f"{level}_{measure}" in metrics]
            if available:
                table = bags if level == "bag" else _read_table(folder / name)
                for measure, estimates in _estimates(table, bags, facts, available, resamples, seed).items():
                    run.estimates[f"{level}_{measure}"] = estimates
                    run.intervals[f"{level}_{measure}"] = percentiles(estimates)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError) as error:
        message = " ".join(str(error).split())
        return f"has a missing or damaged file ({type(error).__name__}: {message})"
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


def _run_of(folder: Path, facts: dict[str, Any], metrics: dict[str, float], bags: pd.DataFrame) -> Run:
    labels = [bags[name] for name in _label_names(bags)]
    groups = [bags["group"]] if "group" in bags else []
    run = Run(folder, facts, metrics, fingerprint(sorted(zip(bags.bag_id, bags.fold, *labels, strict=True))))
    run.units = fingerprint(sorted(set(zip(bags.bag_id, *labels, *groups, strict=True))))
    run.n_bags = bags.bag_id.nunique()
    run.n_groups = bags["group"].nunique() if groups else 0
    return run


def _read_table(path: Path) -> pd.DataFrame:
    texts = ["bag_id", "group", "prediction", *_label_names(pd.read_csv(path, nrows=0))]
    table = pd.read_csv(path, dtype=dict.fromkeys(texts, str), keep_default_na=False, float_precision="round_trip")
    return table if "fold" in table else table.assign(fold=0)


def _label_names(table: pd.DataFrame) -> list[str]:
    return [name for name in table.columns if name in ("label", "time", "event") or name.startswith("label_")]


def _estimates(
    table: pd.DataFrame, bags: pd.DataFrame, facts: dict[str, Any], measures: Sequence[str], resamples: int, seed: int
) -> dict[str, np.ndarray]:
    """Each measure on the resamples of the labelled rows of a run's table. `bags` gives the groups of instances."""
    target = target_of_entries(facts)
    codes = target.codes_from_columns({name: table[name].map(from_text).tolist() for name in _label_names(table)})
    labelled = table[target.is_known(codes)]
    codes = codes[target.is_known(codes)]
    if "group" in labelled:
        units = labelled["group"]
    elif "group" in bags:
        units = labelled.bag_id.map(dict(zip(bags.bag_id, bags["group"], strict=True)))
    else:
        units = labelled.bag_id
    unit_of_row, _ = pd.factorize(units.map(from_text), sort=True)
    # A metric is the mean over the repeats, or over the folds where those cannot be pooled.
    repeat_of_row = labelled.fold.to_numpy(np.int64) // (facts["folds"] if target.pools_folds else 1)
    estimates = {}
    for measure in measures:
        metric = target.all_metrics[measure]
        if metric.of_probabilities:
            values = target.outputs_from_columns("probability", labelled)
        else:
            values = target.scores_from_columns(labelled)
        estimates[measure] = resampled(metric, codes, values, unit_of_row, repeat_of_row, resamples, seed)
    return estimates
