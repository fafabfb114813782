"""A mistake on the command line as one line, with the choices that there were."""

import difflib
import re
from collections.abc import Iterable
from subprocess import CalledProcessError

from hydra.errors import ConfigCompositionException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig
from omegaconf.errors import MissingMandatoryValue

from milgpu.runtime.errors import how_to_install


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
    if not match:
        return _first_lines(error)
    key = match[1]
    parent = getattr(error.__cause__, "parent_node", None)
    if isinstance(parent, DictConfig):
        full_key = str(getattr(error.__cause__, "full_key", key))
        parent_key, _, name = full_key.rpartition(".")
        siblings = [str(sibling) for sibling in parent if sibling not in ("_target_", "hydra")]
        kind = f"{parent_key} key".strip()
        return f"{unknown(kind, name, siblings)}; a new one is +{key}=..."
    if "/" in key:
        return f"{key} is no choice here; net takes learner/scorer and learner/aggregator, sil_net the first"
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
