"""What the commands share: starting Hydra, building objects from a config, and ending a mistake in one line."""

import functools
import inspect
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, InstantiationException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from milgpu.cli.mistakes import one_line, unknown
from milgpu.runtime.errors import InputError

_HERE = Path(__file__).resolve().parents[1]
CONF = _HERE / "conf" if (_HERE / "conf").is_dir() else _HERE.parent / "conf"  # in a wheel; in a checkout
Result = TypeVar("Result")
log = logging.getLogger("milgpu")


def run(main: Callable[[], Any]) -> None:
    """Call a function that is under `hydra.main`. A user's mistake ends without a traceback."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra passes errors on
    sys.argv[1:] = _completed(sys.argv[1:])
    try:
        main()
    except (InputError, HydraException, OmegaConfBaseException) as error:
        sys.exit(f"error: {one_line(error)}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


def _completed(words: list[str]) -> list[str]:
    """A sweep's arguments, as Hydra needs them to do what they say."""
    # Hydra checks `learner.epochs` against the default learner, not the swept ones. `build` checks it in each job.
    swept = tuple(f"{word.partition('=')[0]}." for word in words if re.match(r"(learner|dataset)=.*[,(]", word))
    words = [f"++{word}" if word.startswith(swept) else word for word in words]
    if "hydra/sweeper=optuna" in words and not any("hydra.sweeper.direction=" in word for word in words):
        # Optuna would minimise, and for every metric here higher is better.
        words.insert(words.index("hydra/sweeper=optuna") + 1, "hydra.sweeper.direction=maximize")
    return words


def plain(config: DictConfig) -> Any:
    """A config as dicts and lists, resolved, with nothing missing."""
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


def build(settings: dict[str, Any], **extra: Any) -> Any:
    """Call the `_target_` of some settings. `extra` arguments reach it as they are."""
    if not isinstance(settings, dict) or "_target_" not in settings:
        raise InputError(f"cannot build {settings!r}: it needs a _target_, the full name of a class or function")
    try:
        target = hydra.utils.instantiate(settings, _convert_="all", _partial_=True)
    except InstantiationException as error:
        raise InputError(f"cannot build {settings.get('_target_')}: {error.__cause__ or error}") from error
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


def build_learner(settings: dict[str, Any], device: Any) -> Any:
    """A learner, with every part of it on `device`."""
    from milgpu.learners.wrapper import check_classifier

    learner = check_classifier(build({key: value for key, value in settings.items() if key != "space"}))
    return learner.set_params(**{name: device for name in learner.get_params() if name.split("__")[-1] == "device"})


def run_folder() -> Path:
    return Path(HydraConfig.get().runtime.output_dir)


def choices() -> dict[str, str]:
    """The option taken in each of our config groups."""
    taken = HydraConfig.get().runtime.choices
    return {group: name for group, name in taken.items() if not group.startswith("hydra")}


def job(main: Callable[[DictConfig], Result]) -> Callable[[DictConfig], Result]:
    """Round one job: each distinct warning once, as one line; a mistake as one line; any failure in `error.txt`."""

    @functools.wraps(main)
    def guarded(config: DictConfig) -> Result:
        seen, record = set(), run_folder() / "error.txt"

        def show(message: Warning | str, *_: Any, **__: Any) -> None:
            if str(message) not in seen:
                seen.add(str(message))
                log.warning("warning: %s", message)

        record.unlink(missing_ok=True)
        with warnings.catch_warnings():
            warnings.showwarning = show
            try:
                return main(config)
            except Exception as error:
                mistake = isinstance(error, InputError | OmegaConfBaseException)
                record.write_text(f"{one_line(error) if mistake else repr(error)}\n", encoding="utf-8")
                if HydraConfig.get().mode == RunMode.MULTIRUN:  # the other jobs go on
                    log.error("this job failed: %s", one_line(error), exc_info=not mistake)
                elif mistake:
                    sys.exit(f"error: {one_line(error)}")
                raise

    return guarded


def announce_device(name: str) -> Any:
    """`auto` and `cuda` take the GPU of a `torchrun` process's local rank, and deal a sweep's jobs over the GPUs."""
    from milgpu.runtime.device import count_gpus, describe_device, resolve_device

    if int(os.environ.get("RANK", "0")) > 0:
        log.setLevel(logging.ERROR)  # the first process says it all
    if name in ("auto", "cuda") and count_gpus() > 1:
        turn = HydraConfig.get().job.num if HydraConfig.get().mode == RunMode.MULTIRUN else 0
        name = f"cuda:{int(os.environ.get('LOCAL_RANK', turn)) % count_gpus()}"
    device = resolve_device(name)
    log.info("device: %s", describe_device(device))
    return device
