"""Naming each run by what sets it apart: its settings, the content of its data, and its code."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from milgpu.report.comparison.runs import FinishedRun
from milgpu.report.provenance import LOCATIONS
from milgpu.report.run_files import flattened
from milgpu.report.run_folder import MODEL, as_list
from milgpu.runtime.errors import InputError, listed
from milgpu.storage.fingerprint import fingerprint

# Runs that differ only in these are one cell.
REPLICATING = ("random_state", "device", "compile", "cache_mb", "copy_to")
# Settings that a run of an earlier release has, without naming them.
IMPLIED = {"learner.members": 1, "learner.epsilon": 0.1, "learner.survival_loss": "cox", "learner.intervals": 4}
WRAPPERS = ("search", "calibration", "threshold")
# They leave the bags and their labels as they are, so where they vary on one data set, they name the learner.
COLUMNS = ("dataset.covariates", "dataset.ignore", "dataset.subgroup", "dataset.annotation")
SEARCHED = "searched"  # in place of the value of a parameter that a search varies
START = "learner.init_from"
DIGITS = 6  # of a checksum in a name


def name_runs(runs: Sequence[FinishedRun]) -> None:
    """Set each run's `learner` and `dataset`: the config's name, and whatever differs among its namesakes."""
    all_facts = [run.facts for run in runs]
    datasets = _dataset_names(runs)
    columns = _differing(datasets, map(_columns, all_facts))
    settings = [own | more for own, more in zip(_with_spaces_unsaid(all_facts), columns, strict=True)]
    _name_starts(runs, settings)
    learners = _distinct_names(_learner_titles(all_facts), settings, "learner.")
    learners = _distinct_names(learners, ({"code": _short(run.provenance.get("code"))} for run in runs), "")
    # Another milgpu makes another row only where the two would otherwise be averaged.
    releases = [{"milgpu": release_of(run)} for run in runs]
    cells = list(map(repr, zip(learners, datasets, strict=True)))
    mixed = {learner for learner, own in zip(learners, _differing(cells, releases), strict=True) if own}
    for run, learner, dataset in zip(runs, learners, datasets, strict=True):
        run.learner = f"{learner} milgpu={release_of(run)}" if learner in mixed else learner
        run.dataset = dataset


def _name_starts(runs: Sequence[FinishedRun], settings: Sequence[dict[str, Any]]) -> None:
    """In the runs' settings, give each model of `init_from` one name wherever it lay, and two of one path two."""
    contents = [run.provenance.get("init_from") for run in runs]
    paths: dict[str, Any] = {}
    for content, own in zip(contents, settings, strict=True):
        if content and START in own:
            paths.setdefault(content, own[START])
    for content, own in zip(contents, settings, strict=True):
        if content in paths:
            is_shared = list(paths.values()).count(paths[content]) > 1
            own[START] = f"{paths[content]}+{content[:DIGITS]}" if is_shared else paths[content]


def release_of(run: FinishedRun) -> str:
    """The version of milgpu that made a run, with the start of its source's checksum where that is known."""
    source = run.provenance.get("milgpu", {}).get("source")
    return str(run.facts.get("milgpu_version")) + (f"+{source[:DIGITS]}" if source else "")


def _short(value: Any) -> str:
    return fingerprint(value or {})[:DIGITS]


def _dataset_names(runs: Sequence[FinishedRun]) -> list[str]:
    """Data with one content have one name wherever they lay, and data of one name but other content have two."""
    firsts: dict[Any, dict[str, Any]] = {}  # the facts of the first run that read each content from a file
    titles = []
    settings = []
    for run in runs:
        own = _dataset_settings(run.facts)
        is_known_file = run.provenance and "dataset.path" in own
        first = firsts.setdefault(run.provenance["data"], run.facts) if is_known_file else run.facts
        titles.append(_dataset_title(first))
        settings.append(own | {key: value for key, value in _dataset_settings(first).items() if key in LOCATIONS})
    names = _distinct_names(titles, settings, "dataset.")

    # The columns that are read, and the seed of generated data, change the content without making other data of it.
    readings = [
        (name, *_columns(run.facts).items(), _data_seed(run.facts)) for name, run in zip(names, runs, strict=True)
    ]
    suffixes: dict[int, str] = {}
    for reading in set(readings):
        alike = [number for number, own in enumerate(readings) if own == reading]
        are_recorded = all(runs[number].provenance for number in alike)
        contents = {
            number: runs[number].provenance["data"] if are_recorded else runs[number].labels for number in alike
        }
        if len(set(contents.values())) > 1:
            suffixes |= _tell_apart(contents, [run.provenance.get("directory") for run in runs])
    return [name + suffixes.get(number, "") for number, name in enumerate(names)]


def _data_seed(facts: dict[str, Any]) -> Any:
    return facts.get("settings", {}).get("dataset", {}).get("random_state")


def _tell_apart(contents: Mapping[int, str], directories: Sequence[str | None]) -> dict[int, str]:
    """For some runs by number, an ending that names their data: by where they ran, if that tells, or by a checksum."""
    pairs = {(content, Path(directories[number] or "").name) for number, content in contents.items()}
    places = dict(pairs)
    if len(pairs) == len(places) == len(set(places.values())) and all(places.values()):
        return {number: f" in {places[content]}" for number, content in contents.items()}
    return {number: f" content={content[:DIGITS]}" for number, content in contents.items()}


def _with_spaces_unsaid(all_facts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each run's `_learner_settings`. The range that a parameter is searched over shows only if runs differ in it."""
    settings = list(map(_learner_settings, all_facts))
    spaces: dict[tuple[Any, str], set[str]] = {}
    for own in settings:
        for key, value in own.items():
            if str(value).startswith(f"{SEARCHED}("):
                spaces.setdefault((own.get("learner._target_"), key), set()).add(value)
    for own in settings:
        own |= {
            key: SEARCHED for key, value in own.items() if spaces.get((own.get("learner._target_"), key)) == {value}
        }
    return settings


def relabel(
    runs: Sequence[FinishedRun], rename: Mapping[Any, Any], order: Sequence[Any], reference: Any
) -> tuple[list[str], str | None]:
    """Give some learners and data sets other names, and find those that a user's settings mean.

    A setting may give a name from before the renaming or after it. A run's folder stands for its learner.

    Parameters
    ----------
    runs : sequence of FinishedRun
        Named by `name_runs`. They are renamed in place.
    rename : dict
        From old names to new ones.
    order : sequence
        Learners and data sets.
    reference : a learner, or None

    Returns
    -------
    order : list of str
    reference : str or None
        By their new names.
    """
    learners, datasets = ({getattr(run, kind): getattr(run, kind) for run in runs} for kind in ("learner", "dataset"))
    for old, new in rename.items():
        name = _find("a key of rename", old, learners | datasets, runs)
        (learners if name in learners else datasets)[name] = str(new)
    for new_names in (list(learners.values()), list(datasets.values())):
        if twice := {name for name in new_names if new_names.count(name) > 1}:
            raise InputError(f"rename gives two rows or columns the name {listed(twice)}; give each its own")
    firsts = [_find("an entry of order", own, learners | datasets, runs) for own in order]
    chosen = None if reference is None else _find("reference", reference, learners, runs)
    for run in runs:
        run.learner, run.dataset = learners[run.learner], datasets[run.dataset]
    return firsts, chosen


def _find(setting: str, given: Any, new_names: Mapping[str, str], runs: Sequence[FinishedRun]) -> str:
    """The new name that a setting means. The runs still have their old ones."""
    if str(given) in new_names.values():
        return str(given)
    folder = Path(str(given)).expanduser().resolve()
    old = next((run.learner for run in runs if run.folder.resolve() == folder), None)
    if str(given) not in new_names and old is None:
        raise InputError(
            f"{setting} must be the folder of one of the runs, or one of {listed(new_names, 12)}; got {given!r}"
        )
    return new_names[str(given)] if str(given) in new_names else new_names[str(old)]


def _distinct_names(titles: list[str], settings: Iterable[dict[str, Any]], prefix: str) -> list[str]:
    """Each title, followed by the settings that differ among those of that title. Their keys lose `prefix`."""
    return [
        title + "".join(f" {key.removeprefix(prefix)}={value}" for key, value in own.items())
        for title, own in zip(titles, _differing(titles, settings), strict=True)
    ]


def _differing(names: list[str], settings: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Of each run's settings, those that some run of the same name does not share."""
    runs = list(zip(names, settings, strict=True))
    for name, own in runs:
        rivals = [other for other_name, other in runs if other_name == name]
        yield {key: value for key, value in own.items() if any(other.get(key) != value for other in rivals)}


def _settings_in(facts: dict[str, Any], *groups: str) -> dict[str, Any]:
    """A run's settings in some config groups, by dotted key, except those that only make a replicate."""
    settings = {}
    for key, value in flattened(facts.get("settings", {})):
        path = key.split(".")
        if path[0] in groups and path[-1] not in REPLICATING and (key, value) not in IMPLIED.items():
            settings[key] = value
    return settings


def _learner_settings(facts: dict[str, Any]) -> dict[str, Any]:
    settings = _settings_in(facts, "learner", "spatial", *WRAPPERS)
    space = facts.get("settings", {}).get("learner", {}).get("space") or {}
    settings = {key: value for key, value in settings.items() if not key.startswith("learner.space.")}
    for name in facts.get("searched") or next(iter(facts.get("best_params", ())), ()):
        values = ",".join(str(value) for _, value in flattened({name: space.get(name)}))
        settings[f"learner.{name.replace('__', '.')}"] = f"{SEARCHED}({values})"
    settings.pop("learner.threshold", None)  # the title has it
    if _threshold(facts) == "none":
        settings.pop("threshold.method", None)
    if facts.get("settings", {}).get("search"):  # only a search makes the model depend on the metric
        settings["metric"] = facts["settings"].get("metric", {}).get("name")
    return settings


def _columns(facts: dict[str, Any]) -> dict[str, Any]:
    settings = _settings_in(facts, "dataset")
    return {key.removeprefix("dataset."): settings[key] for key in COLUMNS if settings.get(key, "[]") != "[]"}


def _dataset_settings(facts: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in _settings_in(facts, "dataset").items() if key not in COLUMNS}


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
    own = facts.get("settings", {}).get("threshold") or {}
    choice = facts["choices"].get("threshold", own.get("method", "none"))  # a user's own config has no choices
    is_turned_off = facts.get("settings", {}).get("learner", {}).get("threshold", "auto") is None
    return "none" if choice == "auto" and is_turned_off else choice


def _learner_title(facts: dict[str, Any], unsaid: dict[str, str]) -> str:
    """The learner's config and its wrappers, but for the choice of each that is `unsaid`."""
    choices = facts["choices"] | {"threshold": _threshold(facts)}
    words = []
    for group, option in sorted(choices.items()):
        if group.split("/")[0] == "learner" and option != "mlp":  # the default scorer goes without saying
            words.append(option)
    words = words or [_class_name(facts, "learner")]
    for group in WRAPPERS:
        if choices.get(group, "none") != unsaid[group]:
            words.append(f"{group}={choices[group]}")
    return " ".join(words)


def _dataset_title(facts: dict[str, Any]) -> str:
    path = facts.get("settings", {}).get("dataset", {}).get("path")
    if not path:
        return facts["choices"].get("dataset") or _class_name(facts, "dataset")
    return Path(str(path)).name or str(path)


def _class_name(facts: dict[str, Any], group: str) -> str:
    """The name of a part of a config that was not chosen from a group: its `name`, or that of its `_target_`."""
    settings = facts.get("settings", {}).get(group, {})
    return str(settings.get("name") or settings.get("_target_", group).rpartition(".")[2])
