"""Naming each run's learner and data set by what sets them apart."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from milgpu.report.comparison.runs import FinishedRun
from milgpu.report.run_files import flattened
from milgpu.report.run_folder import MODEL, as_list

# Runs that differ only in these are one cell.
REPLICATING = ("random_state", "device", "compile", "cache_mb", "copy_to")
# Settings that a run of an earlier release has, without naming them.
IMPLIED = {"learner.members": 1, "learner.epsilon": 0.1, "learner.survival_loss": "cox", "learner.intervals": 4}
WRAPPERS = ("search", "calibration", "threshold")
# They leave the bags and their labels as they are, so where they vary on one data set, they name the learner.
COLUMNS = ("dataset.covariates", "dataset.ignore")


def name_runs(runs: Sequence[FinishedRun]) -> None:
    """Set each run's `learner` and `dataset`: the config's name, and the settings in which its namesakes differ."""
    all_facts = [run.facts for run in runs]
    datasets = _distinct_names(
        list(map(_dataset_title, all_facts)), list(map(_dataset_settings, all_facts)), "dataset."
    )
    settings = list(map(_learner_settings, all_facts))
    columns = list(map(_columns, all_facts))
    for own, dataset, chosen in zip(settings, datasets, columns, strict=True):
        rivals = [other for other, name in zip(columns, datasets, strict=True) if name == dataset]
        own |= {key: value for key, value in chosen.items() if any(other.get(key) != value for other in rivals)}
    learners = _distinct_names(_learner_titles(all_facts), settings, "learner.")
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
    settings = _settings_in(facts, "learner", *WRAPPERS)
    choices = facts["choices"]
    settings.pop("learner.threshold", None)  # the title has it
    if _threshold(facts) == "none":
        settings.pop("threshold.method", None)
    if choices.get("search", "none") != "none":  # only a search makes the model depend on the metric
        settings["metric"] = choices.get("metric")
    return settings


def _columns(facts: dict[str, Any]) -> dict[str, Any]:
    settings = _settings_in(facts, "dataset")
    return {key.removeprefix("dataset."): settings[key] for key in COLUMNS if settings.get(key, "[]") != "[]"}


def _dataset_settings(facts: dict[str, Any]) -> dict[str, Any]:
    settings = _settings_in(facts, "dataset")
    for key in COLUMNS:
        settings.pop(key, None)
    return settings


def _learner_titles(all_facts: list[dict[str, Any]]) -> list[str]:
    """A run of `predict` is named by its models' paths, from the folder in which those of all such runs part."""
    models = [_models(facts) for facts in all_facts]
    folders_by_depth = zip(*(path.parts[:-1] for paths in models for path in paths), strict=False)
    shared = list(takewhile(lambda names: len(set(names)) == 1, folders_by_depth))
    # Fitted cuts go without saying. So does their absence, unless some other run has them.
    has_cuts = any(_threshold(facts) == "auto" for facts in all_facts)
    unsaid = dict.fromkeys(WRAPPERS, "none") | {"threshold": "auto" if has_cuts else "none"}
    titles = []
    for facts, paths in zip(all_facts, models, strict=True):
        names = [str(Path(*path.parts[len(shared) :])) for path in paths]
        titles.append(f"model={'+'.join(names)}" if paths else _learner_title(facts, unsaid))
    return titles


def _models(facts: dict[str, Any]) -> list[Path]:
    named = facts.get("model_paths", facts.get("model", []))
    paths = [Path(str(name)) for name in as_list(named)]
    return [path.parent if path.name == MODEL and path.parent.name else path for path in paths]


def _threshold(facts: dict[str, Any]) -> str:
    """The choice of threshold in effect: "none" also where the learner's own parameter turns the default off."""
    choice = facts["choices"].get("threshold", "none")
    is_turned_off = facts.get("settings", {}).get("learner", {}).get("threshold", "auto") is None
    return "none" if choice == "auto" and is_turned_off else choice


def _learner_title(facts: dict[str, Any], unsaid: dict[str, str]) -> str:
    """The learner's config and its wrappers, but for the choice of each that is `unsaid`."""
    choices = facts["choices"] | {"threshold": _threshold(facts)}
    words = []
    for group, option in sorted(choices.items()):
        if group.split("/")[0] == "learner" and option != "mlp":  # the default scorer goes without saying
            words.append(option)
    for group in WRAPPERS:
        if choices.get(group, "none") != unsaid[group]:
            words.append(f"{group}={choices[group]}")
    return " ".join(words)


def _dataset_title(facts: dict[str, Any]) -> str:
    path = facts.get("settings", {}).get("dataset", {}).get("path")
    if not path:
        return facts["choices"]["dataset"]
    return Path(str(path)).name or str(path)
