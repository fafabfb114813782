"""What the commands share: starting Hydra, building objects from a config, and ending a mistake in one line."""

import inspect
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, InstantiationException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from milgpu.errors import InputError

_HERE = Path(__file__).resolve().parent
CONF = _HERE / "conf" if (_HERE / "conf").is_dir() else _HERE.parent / "conf"  # in a wheel; in a checkout
log = logging.getLogger("milgpu")


def run(main: Callable[[], Any]) -> None:
    """Call a function that is under `hydra.main`. A user's mistake ends without a traceback."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra passes errors on
    try:
        main()
    except (InputError, HydraException, OmegaConfBaseException) as error:
        sys.exit(f"error: {_one_line(error)}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


def _one_line(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"there is no {group} {name!r}; choose from {', '.join(error.options)}"
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} is required; add {error.full_key}=..."
    if isinstance(error, OverrideParseException):
        return f"cannot parse {error.override!r}; write key=value, and quote an odd value twice: \"key='a,b=c'\""
    lines = [line.strip() for line in str(error).splitlines()]
    return "; ".join(line.rstrip(".") for line in lines[:2] if line and not line.startswith("See http"))


def plain(config: DictConfig) -> Any:
    """A config as dicts and lists, resolved, with nothing missing."""
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


def build(settings: dict[str, Any], **extra: Any) -> Any:
    """Call the `_target_` of some settings. `extra` arguments reach it as they are."""
    try:
        target = hydra.utils.instantiate(settings, _convert_="all", _partial_=True)
    except InstantiationException as error:
        raise InputError(f"cannot build {settings.get('_target_')}: {error.__cause__ or error}") from error
    try:
        inspect.signature(target).bind(**extra)
    except (TypeError, ValueError) as error:
        unknown = [name for name in target.keywords if name not in inspect.signature(target.func).parameters]
        reason = f"it has no parameter {unknown[0]!r}" if unknown else error
        raise InputError(f"cannot build {settings['_target_']}: {reason}") from error
    return target(**extra)


def run_folder() -> Path:
    return Path(HydraConfig.get().runtime.output_dir)


def choices() -> dict[str, str]:
    """The option taken in each of our config groups."""
    taken = HydraConfig.get().runtime.choices
    return {group: name for group, name in taken.items() if not group.startswith("hydra")}


@contextmanager
def job() -> Iterator[None]:
    """Round one job: each distinct warning once, as one line, and a mistake as one line."""
    seen = set()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            log.warning("warning: %s", message)

    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            yield
        except (InputError, OmegaConfBaseException) as error:
            if HydraConfig.get().mode != RunMode.MULTIRUN:
                sys.exit(f"error: {_one_line(error)}")
            log.error("this job failed: %s", _one_line(error))
            raise  # the other jobs of the sweep go on


def announce_device(name: str) -> Any:
    from milgpu.device import describe_device, resolve_device

    device = resolve_device(name)
    log.info("device: %s", describe_device(device))
    return device
