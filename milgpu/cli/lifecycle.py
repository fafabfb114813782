"""One job of a command in its run folder: taking the folder, logging, and ending a mistake or a failure in one line."""

import difflib
import errno
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.errors import ConfigCompositionException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from milgpu.report import run_folder as folders
from milgpu.runtime.errors import InputError, how_to_install
from milgpu.runtime.files import replacing

log = logging.getLogger("milgpu")


class StartAgain(Exception):
    """A run that began in the same second has this one's folder. A second later it would get one of its own."""


class LogFile(logging.FileHandler):
    """A run's log. If the disk takes no more, it says so once, and the run goes on without it."""

    failed = False

    def emit(self, record: logging.LogRecord) -> None:
        if self.failed:
            return
        try:
            with open(self.baseFilename, self.mode, encoding="utf-8", errors="backslashreplace") as file:
                file.write(self.format(record) + self.terminator)
        except OSError as error:
            self.failed = True
            print(f"warning: cannot write {self.baseFilename}: {error.strerror}", file=sys.stderr)


class _KeptWarnings(logging.Handler):
    """Keeps the text of each warning that a job logs."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.texts: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.texts.append(record.getMessage().removeprefix("warning: "))


def warnings_so_far() -> list[str]:
    """Those of the job that is running."""
    return [text for handler in log.handlers if isinstance(handler, _KeptWarnings) for text in handler.texts]


@contextmanager
def _keeping_warnings() -> Iterator[None]:
    handler = _KeptWarnings()
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


def run_folder() -> Path:
    """The folder of the job that is running."""
    return Path(HydraConfig.get().runtime.output_dir)


def is_disk_error(error: BaseException) -> bool:
    """Whether an error is about a file or a full disk, and so is the user's to fix."""
    return isinstance(error, OSError) and (error.filename is not None or error.errno in (errno.ENOSPC, errno.EDQUOT))


@contextmanager
def running(command: str, config: DictConfig) -> Iterator[None]:
    """The context of one job, which has its folder to itself. An earlier run's results there are moved aside.

    Each distinct warning is shown once, as one line. A mistake ends in one line, and any failure in `error.txt`.

    Parameters
    ----------
    command : str
        Such as "train".
    config : DictConfig
        The job's config.
    """
    _refuse_unused_launcher()
    with ExitStack() as stack:
        try:
            error_file = stack.enter_context(_own_folder(command, config))
        except (InputError, OSError) as error:  # the folder is not this job's, so not even the log is written
            if isinstance(error, folders.FolderInUseError) and _gets_another_folder():
                raise StartAgain from error
            refusal = folder_refusal(error) if isinstance(error, OSError) else str(error)
            if HydraConfig.get().mode != RunMode.MULTIRUN:
                sys.exit(f"error: {refusal}")
            print(f"this job failed: {refusal}", file=sys.stderr)
            raise InputError(refusal) from error
        stack.enter_context(_warnings_as_lines())
        stack.enter_context(_keeping_warnings())
        try:
            yield
        except Exception as error:
            _report(error, error_file)
            raise


def _refuse_unused_launcher() -> None:
    """Hydra uses a launcher only in a sweep. Otherwise a job that was meant for Slurm would run on the login node."""
    hydra = HydraConfig.get()
    if hydra.mode != RunMode.MULTIRUN and "Slurm" in hydra.launcher.get("_target_", ""):
        sys.exit("error: without -m, Hydra would run this job here and not on Slurm; add -m, for a single job too")


def _gets_another_folder() -> bool:
    """Whether this is a lone run whose folder is named by the second in which it starts, as by default."""
    hydra = HydraConfig.get()
    is_alone = hydra.mode != RunMode.MULTIRUN and _world_size() == 1
    return is_alone and bool(re.search(r"\$\{now:[^}]*%S", str(OmegaConf.to_container(hydra.run))))


def _world_size() -> int:
    """The number of processes that `torchrun` started. `runtime.processes` knows it too, but loads torch."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def folder_refusal(error: OSError) -> str:
    """The message for a run folder that cannot be made or written to."""
    reason = "a file is in its place" if error.errno in (errno.EEXIST, errno.ENOTDIR) else error.strerror
    return f"cannot write {error.filename or 'to the run folder'}: {reason}; choose another hydra.run.dir"


@contextmanager
def _own_folder(command: str, config: DictConfig) -> Iterator[Path | None]:
    """Take the run folder. The context gives the file for this job's error, if it has one."""
    folder = run_folder()
    error_file = folder / "error.txt"
    if _world_size() > 1 and int(os.environ.get("RANK", "0")) > 0:
        yield error_file  # the first process of `torchrun` takes the folder for all
        return
    with folders.locked(folder):
        if error_file.exists() and not (folder / ".hydra").exists() and not any(folder.glob("*.log")):
            raise InputError(f"this run would delete {error_file}, which no run wrote; choose another hydra.run.dir")
        resumes = _resumes(folder, config)
        _make_room(folder, command, config, resumes)
        if folders.owned_by_other_command(folder, command):
            yield None
            return
        if (folder / "train.log").exists() and (folder / ".hydra").exists() and not resumes:  # a run without results
            for events in folder.glob(folders.EVENTS):
                events.unlink()
        error_file.unlink(missing_ok=True)
        _save_config(folder / ".hydra", config)
        (folder / f"{HydraConfig.get().job.name}.log").touch()
        yield error_file


def _make_room(folder: Path, command: str, config: DictConfig, resumes: bool) -> None:
    hydra = HydraConfig.get()
    settings: Any = OmegaConf.to_container(config, resolve=True)
    inputs = list(_files_named(settings))
    if command == "predict" and any((folder / name).exists() for name in (folders.MODEL, folders.FOLD_MODELS)):
        inputs += folders.model_files(settings["model"])  # a mistyped name must not send away the model that was meant
    records = [f"{hydra.job.name}.log"]
    if not folders.owned_by_other_command(folder, command):
        # Under a config that is not milgpu's, Hydra has written this run's `.hydra` already.
        records += ["error.txt"] if hydra.output_subdir == ".hydra" else ["error.txt", ".hydra"]
    earlier = folders.make_room(folder, command, inputs, records, resumes)
    if earlier is not None:
        for handler in logging.root.handlers:
            if isinstance(handler, logging.FileHandler):  # under such a config it is open, and has moved
                handler.close()
        log.info("the folder held earlier results, which are now in %s", earlier)


def _files_named(setting: Any) -> Iterator[Path]:
    """The existing files that a setting names, at any depth."""
    if isinstance(setting, dict | list):
        for value in setting.values() if isinstance(setting, dict) else setting:
            yield from _files_named(value)
    elif isinstance(setting, str) and os.path.isfile(os.path.expanduser(setting)):
        yield Path(setting).expanduser()


def _resumes(folder: Path, config: DictConfig) -> bool:
    """Whether the folder has the checkpoints of an unfinished run with this config."""
    saved = folder / ".hydra" / "config.yaml"
    is_alike = saved.exists() and saved.read_bytes() == OmegaConf.to_yaml(config).encode()
    return is_alike and any(folder.glob("checkpoints/*.safetensors")) and not folders.finished_facts(folder)


def _save_config(folder: Path, config: DictConfig) -> None:
    """Write what Hydra would, had it not been told to wait: it writes before a job can look at its folder."""
    hydra = HydraConfig.get()
    is_users_choice = any(word.lstrip("+~").startswith("hydra.output_subdir") for word in hydra.overrides.hydra)
    if hydra.output_subdir is not None or is_users_choice:
        return
    contents: dict[str, Any] = {
        "config": config,
        "hydra": HydraConfig.instance().cfg,
        "overrides": hydra.overrides.task,
    }
    for name, content in contents.items():
        with replacing(folder / f"{name}.yaml") as temporary:
            temporary.write_bytes(OmegaConf.to_yaml(content).encode())


@contextmanager
def _warnings_as_lines() -> Iterator[None]:
    shown = set()

    def show_once(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            log.warning("warning: %s", message)

    with warnings.catch_warnings():
        warnings.showwarning = show_once
        yield


def _report(error: Exception, error_file: Path | None) -> None:
    """Note a job's failure. A mistake ends the program, unless other jobs of a sweep are to go on."""
    is_mistake = isinstance(error, InputError | OmegaConfBaseException) or is_disk_error(error)
    if error_file is not None:
        try:
            error_file.write_text(f"{one_line(error) if is_mistake else repr(error)}\n", encoding="utf-8")
        except OSError as failure:
            log.warning("warning: cannot write %s: %s", error_file, failure.strerror)
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        log.error("this job failed: %s", one_line(error), exc_info=not is_mistake)
    elif is_mistake:
        sys.exit(f"error: {one_line(error)}")
    if is_disk_error(error):
        raise InputError(one_line(error)) from error


def one_line(error: BaseException) -> str:
    """An error's message as one line. For the errors of Hydra and OmegaConf, it names the cause and the fix."""
    if isinstance(error, MissingConfigException) and error.options:
        return _missing_option(str(error.missing_cfg_file), error.options)
    if isinstance(error, ConfigCompositionException):
        return _failed_override(error)
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} is required; add {error.full_key}=..."
    if isinstance(error, OverrideParseException):
        return f"cannot parse {error.override!r}; write key=value, and quote an odd value twice: \"key='a,b=c'\""
    return _first_lines(error)


def slurm_failure(error: RuntimeError) -> str | None:
    """One line for an error of submitit's, which sends jobs to Slurm; None for any other error."""
    if "srun" in str(error) and "slurm cluster" in str(error):
        return "there is no Slurm on this machine; submit from a login node, or use hydra/launcher=joblib"
    if not type(error).__module__.startswith("submitit."):
        return None
    if isinstance(error.__cause__, CalledProcessError):
        return (
            f"Slurm refused the jobs ({_first_lines(error)}); set hydra.launcher.partition, .account, .mem_gb and so on"
        )
    return f"a job did not end ({_first_lines(error)}); its logs are in the sweep's folder, under .submitit"


def _missing_option(config_file: str, options: Iterable[str]) -> str:
    group, _, name = config_file.rpartition("/")
    is_plugin = group.startswith("hydra/") and name.startswith(("joblib", "submitit", "optuna"))
    if is_plugin:
        return f"{name} needs Hydra's plugins; {how_to_install('sweeps')}"
    return unknown(group, name, options)


def _failed_override(error: ConfigCompositionException) -> str:
    match = re.match(r"Could not override '([^']*)'", str(error))
    parent = getattr(error.__cause__, "parent_node", None)
    if match and isinstance(parent, DictConfig):
        full_key = str(getattr(error.__cause__, "full_key", match[1]))
        parent_key, _, name = full_key.rpartition(".")
        siblings = [str(sibling) for sibling in parent if sibling not in ("_target_", "hydra")]
        kind = f"{parent_key} key".strip()
        if match[1].startswith("learner.") and not any(own.startswith("learner=") for own in sys.argv):
            return f"{unknown(kind, name, siblings)}; the default learner is auto; name another as in learner=sil"
        return f"{unknown(kind, name, siblings)}; a new one is +{match[1]}=..."
    if match and "/" in match[1]:
        return f"{match[1]} is no choice here; net takes learner/scorer and learner/aggregator, sil_net the first"
    return _first_lines(error)


def _first_lines(error: BaseException) -> str:
    """The first two lines of a message as one, without Hydra's link to its manual."""
    lines = [line.strip() for line in str(error).splitlines()[:2]]
    return "; ".join(line.rstrip(".") for line in lines if line and not line.startswith("See http"))


def unknown(kind: str, name: str, choices: Iterable[str]) -> str:
    """The message for a name that is not among the choices. It lists them, and suggests a close one.

    Parameters
    ----------
    kind : str
        What was to be named, such as "learner".
    name : str
        What the user typed.
    choices : iterable of str

    Returns
    -------
    str
    """
    by_folded_case = {choice.casefold(): choice for choice in choices}
    message = f"there is no {kind} {name!r}"
    if not by_folded_case:
        return f"{message}; it has none"
    close = difflib.get_close_matches(name.casefold(), by_folded_case, n=1, cutoff=0.75)
    if close:
        message += f" (did you mean {by_folded_case[close[0]]}?)"
    return f"{message}; choose from {', '.join(by_folded_case.values())}"
