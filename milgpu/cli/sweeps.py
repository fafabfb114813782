"""A sweep that is started again goes on: each job finds its own folder, whatever its number is now.

A job's folder has a file `.job` with a checksum of its settings. A finished job is never moved or replaced, so if its
data or its code have changed, the job gets another folder. Each job sees to this itself, and so any launcher serves.
"""

import hashlib
import itertools
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from milgpu.report.run_folder import EARLIER, finished_facts, locked
from milgpu.runtime.files import replacing

log = logging.getLogger("milgpu")

MARK = ".job"
PLAN = "multirun.yaml"  # in a sweep's folder, by Hydra
# A sweep may go on with other values of these, unless it is a sweep over them.
OF_THE_MACHINE = (
    *("device", "checkpoint_seconds", "dataset.cache_mb", "dataset.copy_to", "learner.compile", "learner.n_jobs"),
)
ALSO_SERVED = ".also_served.json"  # in a sweep's folder: the jobs whose results were made under other overrides


@contextmanager
def placed(config: DictConfig, is_same: Callable[[dict[str, Any]], bool] | None) -> Iterator[dict[str, Any] | None]:
    """The context of one job, in which Hydra's output folder is the job's own. Outside a sweep it changes nothing.

    Parameters
    ----------
    config : DictConfig
    is_same : callable or None
        From the `run.json` of a finished run with the same settings to whether it had the same data and code. With
        None, the job is done again in that run's folder.

    Yields
    ------
    dict or None
        If a finished run makes this job needless, its `finished_facts` and its `folder`.
    """
    hydra = HydraConfig.get()
    # Under a config that is not milgpu's, Hydra has written to its own choice of folder already.
    if hydra.mode != RunMode.MULTIRUN or hydra.output_subdir is not None or os.environ.get("WORLD_SIZE", "1") != "1":
        yield None
        return
    given = Path(hydra.runtime.output_dir)
    is_numbered = OmegaConf.to_container(hydra.sweep)["subdir"] == "${hydra.job.num}"  # type: ignore[call-overload,index]
    mark = _mark_of(config)
    others: set[Path] = set()  # finished with these settings, but with other data or code
    while True:
        folder = _claim(given, mark, others) if is_numbered else given
        _move_job_to(folder, given)
        with locked(folder, MARK + ".lock", wait=f"waiting for another process, which has this job's folder {folder}"):
            facts = finished_facts(folder) if is_same and _read_mark(folder) == mark else None
            if is_same and facts and is_same(facts):
                _note_served(folder)
                yield facts | {"folder": folder}
                return
            if facts is None or not is_numbered:
                _write_mark(folder, mark)
                yield None
                return
        others.add(folder)


def _mark_of(config: DictConfig) -> str:
    hydra = HydraConfig.get()
    settings: Any = OmegaConf.to_container(config)
    with suppress(OmegaConfBaseException):  # the job itself reports a reference that leads nowhere
        resolved: Any = OmegaConf.to_container(config, resolve=True)
        settings = {key: resolved[key] for key in settings}
    plan = _read_plan(Path(hydra.runtime.cwd, hydra.sweep.dir, PLAN))
    swept = {word.lstrip("+").partition("=")[0] for word in plan.get("overrides", {}).get("task", ()) if "," in word}
    for key in set(OF_THE_MACHINE) - swept:
        group, _, name = key.rpartition(".")
        (settings.get(group, {}) if group else settings).pop(name, None)
    # Two configs of one learner may have the same settings, and still stand for two rows of a table.
    names = {group: name for group, name in hydra.runtime.choices.items() if not group.startswith("hydra")}
    return hashlib.sha256(json.dumps([settings, names], sort_keys=True, default=str).encode()).hexdigest()[:20]


def _read_plan(path: Path) -> dict[str, Any]:
    """Hydra's own settings for a sweep. There are none if it was killed as it wrote them."""
    return (yaml.safe_load(path.read_text("utf-8")) or {}).get("hydra", {}) if path.is_file() else {}


def _read_mark(folder: Path) -> str | None:
    return (folder / MARK).read_text("utf-8") if (folder / MARK).is_file() else None


def _write_mark(folder: Path, mark: str) -> None:
    if _read_mark(folder) != mark:
        with replacing(folder / MARK) as temporary:
            temporary.write_text(mark, "utf-8")


def _claim(given: Path, mark: str, others: set[Path]) -> Path:
    """The job's folder: a finished one with its settings, an unfinished one, or the first free one from its number."""
    sweep = given.parent
    with locked(sweep, ".jobs.lock", wait=""):
        numbered = sorted((path for path in sweep.iterdir() if path.name.isdecimal()), key=lambda path: int(path.name))
        own = [
            path for path in numbered if path not in others and (_read_mark(path) == mark or _was_begun_unmarked(path))
        ]
        later = (sweep / str(number) for number in itertools.count(int(given.name)))
        free = (path for path in later if _is_free(path))
        folder = min(own, key=lambda path: finished_facts(path) is None) if own else next(free)
        _write_mark(folder, mark)
        return folder


def _is_free(folder: Path) -> bool:
    """Whether it is absent, or holds only what a kill has left of its mark."""
    return not folder.exists() or (folder.is_dir() and all(path.suffix == ".part" for path in folder.iterdir()))


def _was_begun_unmarked(folder: Path) -> bool:
    """Whether a folder without a mark, as release 0.1.0 left them, holds this job unfinished."""
    is_unmarked = _read_mark(folder) is None and not (folder / "metrics.json").exists()
    return is_unmarked and _saved_overrides(folder) == _as_job(HydraConfig.get().overrides.task)


def _move_job_to(folder: Path, given: Path) -> None:
    """Point Hydra and the log file at a folder, in place of the `given` one that Hydra has made."""
    hydra = HydraConfig.get()
    before = Path(hydra.runtime.output_dir)
    with read_write(hydra.runtime):  # type: ignore[arg-type]
        hydra.runtime.output_dir = str(folder)
    for handler in logging.root.handlers:
        if isinstance(handler, logging.FileHandler) and Path(handler.baseFilename).parent == before:
            handler.baseFilename = str(folder / Path(handler.baseFilename).name)
    if hydra.job.chdir:
        os.chdir(folder)
    with locked(given.parent, ".jobs.lock", wait=""):
        if given != folder and given.is_dir() and not any(given.iterdir()):
            given.rmdir()


def _as_job(overrides: Iterable[str]) -> str:
    """A job's overrides as text that does not depend on their order."""
    return " ".join(sorted(word.lstrip("+") for word in overrides))


def _saved_overrides(folder: Path) -> str | None:
    path = folder / ".hydra" / "overrides.yaml"
    return _as_job(yaml.safe_load(path.read_text("utf-8")) or ()) if path.is_file() else None


def _also_served(sweep: Path) -> dict[str, str]:
    return json.loads((sweep / ALSO_SERVED).read_text("utf-8")) if (sweep / ALSO_SERVED).exists() else {}


def _note_served(folder: Path) -> None:
    job = _as_job(HydraConfig.get().overrides.task)
    if job != _saved_overrides(folder):
        with locked(folder.parent, ".jobs.lock", wait=""), replacing(folder.parent / ALSO_SERVED) as temporary:
            temporary.write_text(json.dumps(_also_served(folder.parent) | {job: folder.name}), "utf-8")


def never_ran(roots: Iterable[Any]) -> Iterator[tuple[Path, str]]:
    """The folder of each sweep at or below some roots, and the overrides of each of its jobs that has no run.

    A sweep's jobs are those of its last start. Those of a sweeper such as Optuna are not known beforehand.
    """
    plans = {path.resolve(): path for root in roots for path in Path(str(root)).expanduser().rglob(PLAN)}
    for plan in sorted(plans.values()):
        hydra = _read_plan(plan)
        if not hydra.get("sweeper", {}).get("_target_", "").endswith(".BasicSweeper"):
            continue
        sweep = plan.parent
        folders = [
            path.parents[1]
            for path in sweep.rglob(".hydra/overrides.yaml")
            if EARLIER not in path.parts[len(sweep.parts) :]
        ]
        begun = {
            *map(_saved_overrides, folders),
            *(job for job, name in _also_served(sweep).items() if (sweep / name).exists()),
        }
        words = [
            *(f"{key}={values}" for key, values in (hydra["sweeper"].get("params") or {}).items()),
            *hydra["overrides"]["task"],
        ]
        overrides = OverridesParser.create(GlobalHydra.instance().config_loader()).parse_overrides(words)
        for job in itertools.chain.from_iterable(BasicSweeper.split_arguments(overrides, None)):
            if _as_job(job) not in begun:
                yield sweep, " ".join(word.lstrip("+") for word in job)
