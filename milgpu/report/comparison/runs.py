"""Finding the run folders of `train`, reading them, and naming each run by what sets it apart."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from milgpu.core.targets import target_of_entries
from milgpu.evaluation.bootstrap import bootstrap_interval
from milgpu.evaluation.metrics import LEVELS
from milgpu.report.run_files import FORMAT_VERSION, from_text
from milgpu.report.run_folder import EARLIER
from milgpu.report.settings import flattened
from milgpu.runtime.errors import InputError
from milgpu.storage.fingerprint import fingerprint

# Runs that differ only in these are one cell.
REPLICATING = ("random_state", "device", "compile", "cache_mb", "copy_to")
# Settings that a run of an earlier release has, without naming them.
IMPLIED = {"learner.members": 1, "learner.epsilon": 0.1, "learner.survival_loss": "cox", "learner.intervals": 4}


@dataclass
class Run:
    """A finished run of `train`.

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
    """

    folder: Path
    facts: dict[str, Any]
    metrics: dict[str, float]
    folds: str
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    learner: str = ""
    dataset: str = ""


def find_runs(places: Iterable[str | Path]) -> list[Path]:
    """Find the folders in which `train` was started.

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
            was_replaced = EARLIER in folder.relative_to(root).parts
            if not only_predicted and not was_replaced:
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
        bags = _read_table(folder / "bags.csv")
        folds = fingerprint(
            sorted(zip(bags.bag_id, bags.fold, *(bags[name] for name in _label_names(bags)), strict=True))
        )
        run = Run(folder, facts, {name: float(value) for name, value in metrics.items()}, folds)
        if not any(f"bag_{measure}" in metrics for measure in measures):  # they are another target's
            measures = [target_of_entries(facts).default_metric.removeprefix("bag_")]
        for level in LEVELS:
            available = [measure for measure in measures if f"{level}_{measure}" in metrics]
            if available:
                table = bags if level == "bag" else _read_table(folder / "instances.csv")
                for measure, interval in _intervals(table, facts, available, resamples, seed).items():
                    run.intervals[f"{level}_{measure}"] = interval
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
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


def _read_table(path: Path) -> pd.DataFrame:
    texts = ["bag_id", "prediction", *_label_names(pd.read_csv(path, nrows=0))]
    return pd.read_csv(path, dtype=dict.fromkeys(texts, str), keep_default_na=False)


def _label_names(table: pd.DataFrame) -> list[str]:
    return [name for name in table.columns if name in ("label", "time", "event") or name.startswith("label_")]


def _intervals(
    table: pd.DataFrame, facts: dict[str, Any], measures: Sequence[str], resamples: int, seed: int
) -> dict[str, tuple[float, float]]:
    """The bootstrap interval of each measure, over the rows of a run's table that have a label."""
    target = target_of_entries(facts)
    codes = target.codes_from_columns({name: table[name].map(from_text).tolist() for name in _label_names(table)})
    labelled = table[target.is_known(codes)]
    codes = codes[target.is_known(codes)]
    scores = target.scores_from_columns(labelled)
    bag_of_row, _ = pd.factorize(labelled.bag_id, sort=True)
    # A metric is the mean over the repeats, or over the folds where those cannot be pooled.
    repeat_of_row = labelled.fold.to_numpy(np.int64) // (facts["folds"] if target.pools_folds else 1)
    intervals = {}
    for measure in measures:
        metric = target.metrics[measure]
        intervals[measure] = bootstrap_interval(metric, codes, scores, bag_of_row, repeat_of_row, resamples, seed=seed)
    return intervals


def name_runs(runs: Sequence[Run]) -> None:
    """Set each run's `learner` and `dataset`: the config's name, and the settings in which its namesakes differ."""
    learners = _distinct_names(
        [_learner_title(run.facts) for run in runs], [_learner_settings(run.facts) for run in runs], "learner."
    )
    datasets = _distinct_names(
        [_dataset_title(run.facts) for run in runs], [_settings_in(run.facts, "dataset") for run in runs], "dataset."
    )
    for run, learner, dataset in zip(runs, learners, datasets, strict=True):
        run.learner = learner
        run.dataset = dataset


def _distinct_names(titles: list[str], settings: list[dict[str, Any]], prefix: str) -> list[str]:
    """Each title, followed by the settings that differ among those of that title. Their keys lose `prefix`."""
    settings_by_title: dict[str, list[dict[str, Any]]] = {}
    for title, own in zip(titles, settings, strict=True):
        settings_by_title.setdefault(title, []).append(own)
    names = []
    for title, own in zip(titles, settings, strict=True):
        words = [title]
        for key, value in own.items():
            if any(other.get(key) != value for other in settings_by_title[title]):
                words.append(f"{key.removeprefix(prefix)}={value}")
        names.append(" ".join(words))
    return names


def _settings_in(facts: dict[str, Any], *groups: str) -> dict[str, Any]:
    """A run's settings in some config groups, by dotted key, except those that only make a replicate."""
    settings = {}
    for key, value in flattened(facts.get("settings", {}), with_space=True):
        path = key.split(".")
        if path[0] in groups and path[-1] not in REPLICATING and (key, value) not in IMPLIED.items():
            settings[key] = value
    return settings


def _learner_settings(facts: dict[str, Any]) -> dict[str, Any]:
    settings = _settings_in(facts, "learner", "search", "threshold")
    choices = facts["choices"]
    if choices.get("search", "none") != "none":  # only a search makes the model depend on the metric
        settings["metric"] = choices.get("metric")
    return settings


def _learner_title(facts: dict[str, Any]) -> str:
    choices = facts["choices"]
    words = []
    for group, option in sorted(choices.items()):
        if group.split("/")[0] == "learner" and option != "mlp":  # the default scorer goes without saying
            words.append(option)
    for group in ("search", "threshold"):
        if choices.get(group, "none") != "none":
            words.append(f"{group}={choices[group]}")
    return " ".join(words)


def _dataset_title(facts: dict[str, Any]) -> str:
    path = facts.get("settings", {}).get("dataset", {}).get("path")
    if not path:
        return facts["choices"]["dataset"]
    return Path(str(path)).name or str(path)
