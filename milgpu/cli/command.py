"""What the commands share: starting Hydra, building objects from a config, and choosing the device."""

import atexit
import functools
import gc
import inspect
import logging
import math
import os
import re
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, InstantiationException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from milgpu.cli import repeating, sweeps
from milgpu.cli.lifecycle import (
    StartAgain,
    folder_refusal,
    is_disk_error,
    one_line,
    run_folder,
    running,
    slurm_failure,
    unknown,
)
from milgpu.runtime.errors import InputError

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # in a wheel; in a checkout
NEW_OBJECTS = 50_000  # between two collections of garbage
log = logging.getLogger("milgpu")


def entry_point(
    name: str,
    prepare: Callable[[DictConfig], None] | None = None,
    is_same: Callable[[dict[str, Any], dict[str, Any]], bool] | None = None,
) -> Callable[[Callable[[dict[str, Any]], Any]], Callable[..., Any]]:
    """Make a command of a function that runs one job. It gets the job's config in `plain` form.

    Parameters
    ----------
    name : str
    prepare : callable, optional
        Completes a job's config, before that is saved.
    is_same : callable, optional
        From a job's settings and the `run.json` of a finished run with those, to whether the job would only repeat it.
        A sweep then keeps that run, and gives the sweeper its metric.

    Returns
    -------
    callable
    """

    def decorate(job: Callable[[Any], Any]) -> Callable[..., Any]:
        @hydra.main(version_base="1.3", config_path=str(CONF), config_name=name)
        @functools.wraps(job)  # Hydra names the job, and so its log, by this function's file
        def main(config: DictConfig) -> Any:
            earlier = repeating.recall(config)
            if prepare:
                prepare(config)
            check = functools.partial(_quietly, is_same, config) if is_same else None
            with sweeps.placed(config, check) if name in ("train", "predict") else nullcontext() as kept:
                if kept:
                    print(f"this job was finished before, in {kept['folder']}")
                    return kept["metrics"][kept["metric"]]
                with running(name, config):
                    if name in ("train", "predict"):
                        _load_library()
                    outcome = job(plain(config))
                    if earlier and name in ("train", "predict"):
                        repeating.say_changes(earlier, run_folder())
                    return outcome

        main.command_name = name
        return main

    return decorate


def _load_library() -> None:
    """Import the learners with no search for garbage, and keep their half a million objects out of later searches."""
    if "milgpu.learners" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        import milgpu.learners  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()


def _quietly(is_same: Callable[..., bool], config: DictConfig, facts: dict[str, Any]) -> bool:
    """A finished run's log must stay as it is. If the question fails, so will the job, and report it in its folder."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            return is_same(plain(config), facts)
    except (InputError, OSError):
        return False
    finally:
        logging.disable(before)


def run(main: Callable[[], Any]) -> None:
    """Call an `entry_point`. A user's mistake ends without a traceback."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra passes errors on
    # A fifth of a short run would go to searching the libraries' objects for garbage: as they load, and at the end.
    usual = gc.get_threshold()
    gc.set_threshold(NEW_OBJECTS)
    atexit.register(gc.freeze)
    try:
        words = repeating.with_saved_config(sys.argv[1:], getattr(main, "command_name", ""))
        sys.argv[1:] = _with_sweeper_direction(_with_swept_keys_added(words))
        _in_free_folder(main)
    except (InputError, HydraException, OmegaConfBaseException) as error:
        sys.exit(f"error: {one_line(error)}")
    except OSError as error:  # Hydra makes the folder
        if not is_disk_error(error):
            raise
        sys.exit(f"error: {folder_refusal(error)}")
    except RuntimeError as error:
        failure = slurm_failure(error)
        if failure is None:
            raise
        sys.exit(f"error: {failure}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
    finally:
        gc.set_threshold(*usual)


def _in_free_folder(main: Callable[[], Any]) -> Any:
    while True:
        try:
            return main()
        except StartAgain:
            time.sleep(1)


def _with_swept_keys_added(words: list[str]) -> list[str]:
    """Hydra checks `learner.epochs` against the default learner, not the swept ones. `build` checks it in each job."""
    swept = tuple(f"{word.partition('=')[0]}." for word in words if re.match(r"(learner|dataset)=.*[,(]", word))
    return [f"++{word}" if word.startswith(swept) else word for word in words]


def _with_sweeper_direction(words: list[str]) -> list[str]:
    """Optuna minimises unless it is told the metric's direction."""
    if "hydra/sweeper=optuna" not in words or any("hydra.sweeper.direction=" in word for word in words):
        return words
    from milgpu.core.targets import METRICS

    measures = re.findall(r"^metric(?:\.name)?=(?:bag|instance)_(\w+)$", "\n".join(words), re.MULTILINE)
    minimise = bool(measures) and measures[-1] in METRICS and not METRICS[measures[-1]].higher_is_better
    after = words.index("hydra/sweeper=optuna") + 1
    return [*words[:after], f"hydra.sweeper.direction={'minimize' if minimise else 'maximize'}", *words[after:]]


def plain(config: DictConfig) -> Any:
    """A config as dicts and lists, resolved, with nothing missing."""
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


def build(settings: dict[str, Any], **extra: Any) -> Any:
    """Call the `_target_` of some settings.

    Parameters
    ----------
    settings : dict
        `_target_` is the full name of a class or function, and the other keys are its arguments.
    **extra
        More arguments, which reach it as they are.

    Returns
    -------
    object
        What the call gives; with `_partial_`, the function that is still to be called.
    """
    if not isinstance(settings, dict) or "_target_" not in settings:
        raise InputError(f"cannot build {settings!r}: it needs a _target_, the full name of a class or function")
    # The settings are resolved already, so a `${` in them is text, which Hydra would take for a reference.
    with_text = {key: _built(value) for key, value in settings.items() if "${" in repr(value) and str(key)[0] != "_"}
    others = {key: value for key, value in settings.items() if key not in with_text}
    try:
        target = hydra.utils.instantiate(others, _convert_="all", _partial_=True)
    except InstantiationException as error:
        raise InputError(f"cannot build {settings.get('_target_')}: {error.__cause__ or error}") from error
    target.keywords.update(with_text)
    if settings.get("_partial_"):
        return target
    try:
        inspect.signature(target).bind(**extra)
    except (TypeError, ValueError) as error:
        known = [name for name in inspect.signature(target.func).parameters if name not in extra]
        strange = [name for name in target.keywords if name not in known]
        reason = unknown("parameter", strange[0], known) if strange else error
        raise InputError(f"cannot build {settings['_target_']}: {reason}") from error
    return target(**extra)


def _built(value: Any) -> Any:
    """A setting, with every `_target_` inside it called."""
    if isinstance(value, dict):
        return build(value) if "_target_" in value else {key: _built(item) for key, item in value.items()}
    return list(map(_built, value)) if isinstance(value, list) else value


def build_learner(settings: dict[str, Any], device: Any) -> Any:
    """The learner of some settings, with every part of it on `device`."""
    from milgpu.learners.base.classifier import check_classifier

    learner = check_classifier(build({key: value for key, value in settings.items() if key != "space"}))
    devices = {name: device for name in learner.get_params() if name.split("__")[-1] == "device"}
    return learner.set_params(**devices)


def choices() -> dict[str, str]:
    """The option taken in each of our config groups."""
    taken = HydraConfig.get().runtime.choices
    return {group: name for group, name in taken.items() if not group.startswith("hydra")}


def announce_device(name: str) -> Any:
    """Choose this job's device, and log it.

    `auto` and `cuda` take the GPU of a `torchrun` process's local rank, and deal a sweep's jobs over the GPUs.
    """
    from joblib import effective_n_jobs

    from milgpu.runtime.device import count_gpus, describe_device, device_of_job, resolve_device, share_gpu, usable_gpus

    config = HydraConfig.get()
    is_sweep = config.mode == RunMode.MULTIRUN
    if int(os.environ.get("RANK", "0")) > 0:
        log.setLevel(logging.ERROR)  # the first process says it all
    n_gpus = count_gpus() if name in ("auto", "cuda") else 0
    n_processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if 0 < n_gpus < n_processes:
        raise InputError(f"{n_processes} processes need a GPU each, but there are {n_gpus}; lower --nproc-per-node")
    if n_gpus and "LOCAL_RANK" in os.environ:
        name = f"cuda:{usable_gpus()[int(os.environ['LOCAL_RANK']) % n_gpus]}"
    elif n_gpus:
        dealt = device_of_job(config.job.num if is_sweep else 0)
        name = str(dealt) if dealt.type == "cuda" else name
    device = resolve_device(name)
    if device.type == "cuda":
        jobs_at_once = effective_n_jobs(config.launcher.get("n_jobs", 1)) if is_sweep else 1  # on this machine
        share_gpu(math.ceil(jobs_at_once / max(1, n_gpus)))
    log.info("device: %s", describe_device(device))
    return device
