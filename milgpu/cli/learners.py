"""From a config to its learner, in such a way that the seed reaches it and a parameter that is set stays so."""

from collections.abc import Iterator, Mapping
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, ListConfig, OmegaConf

from milgpu.cli.command import build, build_learner, log
from milgpu.cli.repeating import repeated_folder
from milgpu.core.parameters import default_values
from milgpu.core.rules import SHARE, one_of
from milgpu.core.spaces import grid_candidates, random_candidates
from milgpu.core.targets import Classes
from milgpu.learners import BagClassifier, Smoothed
from milgpu.learners.meta.search import BagSearchCV, unset_space
from milgpu.runtime.errors import InputError


def close_set_parameters(config: DictConfig) -> None:
    """In a config's search space, put null for each parameter that is set.

    It is set if the command line names it, or if a YAML file gives it a value that is not its default. An entry of the
    space that the command line names wins over such a file. A saved config has had its files' say already.
    """
    space = OmegaConf.select(config, "learner.space")
    if not (config.get("search") and space):
        return
    given = dict(word.lstrip("+").partition("=")[::2] for word in HydraConfig.get().overrides.task)
    is_new = repeated_folder() is None
    for name in [name for name in space if space[name] is not None]:
        key = f"learner.{name.replace('__', '.')}"
        is_opened = any(f"{own}.".startswith(f"learner.space.{name}.") or own == "learner.space" for own in given)
        if key in given and is_opened:
            raise InputError(f"{key} is set, and learner.space.{name} asks to search it; leave out one of the two")
        if key in given or (is_new and not is_opened and _is_changed(config.learner, name)):
            space[name] = None


def _is_changed(learner: DictConfig, name: str) -> bool:
    """Whether a config gives a plain parameter another value than its class would."""
    if name not in learner or isinstance(learner[name], DictConfig):
        return False
    try:
        defaults = default_values(hydra.utils.get_object(learner._target_))
    except ImportError as error:
        raise InputError(f"cannot build {learner._target_}: {error}") from error
    value = tuple(learner[name]) if isinstance(learner[name], ListConfig) else learner[name]
    return name in defaults and value != defaults[name]


def make_learner(settings: dict[str, Any], device: Any) -> BagClassifier:
    """The learner of a config, on `device`, inside its search, calibration, threshold and smoothing, if any."""
    learner = build_learner(settings["learner"], device)
    _seed(learner, settings["learner"], settings["seed"])
    if settings["search"]:
        learner = _search(learner, settings)
    for wrapper in (settings.get("calibration"), settings["threshold"]):  # a user's own config may lack the first
        if wrapper and "_target_" in wrapper:
            learner = build(wrapper, estimator=learner)
            if "random_state" not in wrapper and hasattr(learner, "random_state"):
                learner.random_state = settings["seed"]
    if not settings["threshold"]:
        learner = learner.without_cuts()
    spatial = settings.get("spatial")
    if spatial in (None, "none", 0):
        return learner
    (SHARE | one_of("auto", "none")).check("spatial", spatial)
    return Smoothed(learner, spatial)


def _seed(value: Any, settings: Any, seed: int | None, is_seeded: bool = False) -> None:
    """Give the seed to each estimator in a learner whose `random_state` neither its config nor its maker has set.

    An estimator of scikit-learn's is left to the learner around it if that `is_seeded`, since it passes its own on.
    """
    given = (
        settings if isinstance(settings, Mapping) else dict(enumerate(settings if isinstance(settings, list) else ()))
    )
    parts = dict(_parts(value))
    if hasattr(value, "get_params") and "random_state" in parts:
        is_default = parts["random_state"] == default_values(type(value)).get("random_state")
        if "random_state" not in given and is_default and (isinstance(value, BagClassifier) or not is_seeded):
            value.random_state = seed
        is_seeded = True
    for name, part in parts.items():
        _seed(part, given.get(name), seed, is_seeded)


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if hasattr(value, "get_params") and not isinstance(value, type):
        yield from value.get_params(deep=False).items()
    elif isinstance(value, Mapping | list | tuple):
        yield from value.items() if isinstance(value, Mapping) else enumerate(value)


def _search(learner: BagClassifier, settings: dict[str, Any]) -> BagClassifier:
    search = settings["search"]
    own = settings["learner"]
    if "space" in own:
        space = own["space"] or {}
    else:  # a file of one line, whose only parameters are those that the user has added
        unset = unset_space(learner)
        space = {name: None if name in own else unset.get(name) for name in learner.search_space()}
    if closed := [name for name, values in space.items() if values is None]:
        log.info("search: without %s, %s set", ", ".join(closed), "which is" if len(closed) == 1 else "which are")
    if space and len(closed) == len(space):
        log.info("search: nothing is left to try")
        return learner
    if "points" in search:
        candidates = grid_candidates(space, search["points"])
    else:
        candidates = random_candidates(space, search["candidates"], settings["seed"])
    log.info("search: %d candidates, on %s inner folds", len(candidates), search["folds"])
    return BagSearchCV(learner, candidates, search["folds"], search_metric(settings), random_state=settings["seed"])


def search_metric(settings: dict[str, Any]) -> str:
    """The metric by which a config's search chooses."""
    metric = settings["metric"]["name"]
    if not metric.startswith("bag_"):  # instance labels serve for scoring alone
        return Classes.default_metric
    if settings.get("calibration") and metric.removeprefix("bag_") in Classes.probability_metrics:
        return Classes.default_metric  # the probabilities come after the search
    return metric


def searched_parameters(learner: BagClassifier) -> list[str]:
    """The names of the parameters that the search of `make_learner` varies, if there is one."""
    searches = [part for part in (learner, *learner.get_params().values()) if isinstance(part, BagSearchCV)]
    return list(dict.fromkeys(name for search in searches[:1] for own in search._listed_candidates() for name in own))
