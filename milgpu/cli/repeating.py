"""`repeat=FOLDER`: a run with the config that an earlier one saved, which says what has changed since."""

import json
import logging
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict, read_write

from milgpu.runtime.errors import InputError

log = logging.getLogger("milgpu")

KEY = "repeat="
PATHS = [f"dataset.{name}" for name in ("path", "test_path", "labels", "test_labels", "splits", "annotation")]
PATHS_OF_MODELS = ("learner.init_from", "model")


def with_saved_config(words: list[str], command: str) -> list[str]:
    """A command line on which `repeat=FOLDER` has become the arguments by which Hydra reads that run's config."""
    named = [word.removeprefix(KEY) for word in words if word.startswith(KEY)]
    if not named:
        return words
    folder = Path(named[-1]).expanduser().resolve()
    if not (folder / ".hydra" / "config.yaml").is_file():
        raise InputError(f"repeat must be a run's folder, and {named[-1]} has no .hydra/config.yaml")
    if not (folder / f"{command}.log").exists():
        raise InputError(f"{named[-1]} holds no run of {command}; repeat it with the command that made it")
    others = [word for word in words if not word.startswith(KEY)]
    return ["--config-dir", str(folder / ".hydra"), "--config-name", "repeat", *others]


def repeated_folder() -> Path | None:
    """The folder of the run whose saved config this job has, however Hydra was told of it."""
    hydra = HydraConfig.get()
    sources = [Path(source.path) for source in hydra.runtime.config_sources if source.schema == "file"]
    is_saved = str(hydra.job.config_name).removesuffix(".yaml") in ("config", "repeat")
    return next((path.parent for path in sources if path.name == ".hydra" and is_saved), None)


def recall(config: DictConfig) -> dict[str, Any] | None:
    """If this job repeats a run, take from that run's folder what its config lacks.

    Return that run's `run.json` with its `metrics`: empty if it did not get so far, and None if there is no such run.
    This must come first, since the job may be about to move that run aside.
    """
    folder = repeated_folder()
    if folder is None:
        return None
    hydra = HydraConfig.get()
    facts, metrics = (_read_json(folder / name) for name in ("run.json", "metrics.json"))
    choices = facts.get("choices")
    if choices is None and (folder / ".hydra" / "hydra.yaml").exists():
        choices = OmegaConf.select(OmegaConf.load(folder / ".hydra" / "hydra.yaml"), "hydra.runtime.choices")
    with read_write(hydra.runtime), open_dict(hydra.runtime):  # type: ignore[arg-type]
        hydra.runtime.choices.update({**(choices or {}), **hydra.runtime.choices})
    _find_files_as_before(config, Path(facts.get("provenance", {}).get("directory", Path.cwd())))
    return facts and facts | {"metrics": metrics}


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def _find_files_as_before(config: DictConfig, directory: Path) -> None:
    """Make a saved config's relative paths and modules lead where they did, if its run began in another directory."""
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    overridden = {word.lstrip("+").partition("=")[0] for word in HydraConfig.get().overrides.task}
    for key in {*PATHS, *PATHS_OF_MODELS} - overridden if directory != Path.cwd() else ():
        value = OmegaConf.select(config, key)
        if isinstance(value, ListConfig):
            OmegaConf.update(config, key, [_as_before(own, directory) for own in value], merge=False)
        elif isinstance(value, str):
            OmegaConf.update(config, key, _as_before(value, directory))


def _as_before(name: Any, directory: Path) -> Any:
    return str(directory / name) if isinstance(name, str) and (directory / name).exists() else name


def say_changes(earlier: Mapping[str, Any], folder: Path) -> None:
    """Log in what the run that has just ended in a folder differs from the one that it repeats, and so its metrics."""
    from milgpu.report.provenance import changes

    found = changes(earlier, _read_json(folder / "run.json"))
    log.info("changed since the run that this repeats: %s", "; ".join(found) or "nothing")
    before, metrics = earlier["metrics"], _read_json(folder / "metrics.json")
    shared = [name for name in metrics if name in before and not name.endswith(("_mean", "_std", "_pooled"))]
    unlike = [name for name in shared if not math.isclose(metrics[name], before[name], rel_tol=1e-9)]
    if unlike:
        most = max(unlike, key=lambda name: abs(metrics[name] - before[name]))
        counts = f"{len(unlike)} of {len(shared)} metrics differ from that run's"
        log.info("%s; most of all %s, from %.6g to %.6g", counts, most, before[most], metrics[most])
    elif shared:
        log.info("the metrics are the same as that run's")
