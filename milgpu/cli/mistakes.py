"""A mistake on the command line as one line, with the choices that there were."""

import difflib
import re
from collections.abc import Iterable

from hydra.errors import ConfigCompositionException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig
from omegaconf.errors import MissingMandatoryValue


def one_line(error: BaseException) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        plugin = group.startswith("hydra/") and name.startswith(("joblib", "submitit", "optuna"))
        return f"{name} needs `pip install 'milgpu[sweeps]'`" if plugin else unknown(group, name, error.options)
    if isinstance(error, ConfigCompositionException):
        key = re.match(r"Could not override '([^']*)'", str(error))
        if key and isinstance(parent := getattr(error.__cause__, "parent_node", None), DictConfig):
            *above, name = str(getattr(error.__cause__, "full_key", key[1])).split(".")
            keys = [str(own) for own in parent if own not in ("_target_", "hydra")]
            return unknown(" ".join([".".join(above), "key"]).strip(), name, keys) + f"; a new one is +{key[1]}=..."
        if key and "/" in key[1]:
            return f"{key[1]} is no choice here; net takes learner/scorer and learner/aggregator, sil_net the first"
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} is required; add {error.full_key}=..."
    if isinstance(error, OverrideParseException):
        return f"cannot parse {error.override!r}; write key=value, and quote an odd value twice: \"key='a,b=c'\""
    lines = [line.strip() for line in str(error).splitlines()]
    return "; ".join(line.rstrip(".") for line in lines[:2] if line and not line.startswith("See http"))


def unknown(kind: str, name: str, choices: Iterable[str]) -> str:
    by_case = {choice.casefold(): choice for choice in choices}
    near = "".join(
        f" (did you mean {by_case[c]}?)" for c in difflib.get_close_matches(name.casefold(), by_case, 1, 0.75)
    )
    return f"there is no {kind} {name!r}{near}; " + (
        f"choose from {', '.join(by_case.values())}" if by_case else "it has none"
    )
