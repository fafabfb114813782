"""A user's encoder, scorer or aggregator: a torch module, or a function that makes one."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from milgpu.core.rules import Rule
from milgpu.runtime.errors import InputError, listed
from milgpu.training.seeding import seeded

MODULE = Rule("a torch module, or a function that makes one", callable)


def made(module: nn.Module | Callable[..., nn.Module], *arguments: int) -> nn.Module:
    """A copy of a user's module, or what a user's function makes of the arguments."""
    return copy.deepcopy(module).cpu() if isinstance(module, nn.Module) else module(*arguments)


def probe(module: nn.Module, width: int, name: str) -> tuple[int, ...]:
    """The shape of a module's output for one instance of `width` features. `name` is the module's, for a message."""
    dtype = next(module.parameters(), torch.zeros(())).dtype
    try:
        with torch.no_grad():
            return tuple(module.eval()(torch.zeros((2, width), dtype=dtype)).shape[1:])
    except RuntimeError as error:
        raise InputError(f"the {name} does not take instances of {width} features: {error}") from error


def with_arguments(part: Any, changes: dict[str, Any], name: str) -> Any:
    """A like part with some of its arguments changed. The part itself is left as it is.

    Parameters
    ----------
    part : torch module, or a function that makes one
        A module is built anew, from the attributes that are named like its constructor's arguments. An encoder or a
        scorer keeps its weights if all their shapes stay the same.
    changes : dict
        New values for some of the arguments.
    name : str
        The learner's parameter that holds the part.

    Returns
    -------
    torch module, or a function that makes one
    """
    if not callable(part):
        raise InputError(f"{name}={part!r} has no parameters, so {name}__{next(iter(changes))} cannot be set")
    is_module = isinstance(part, nn.Module)
    arguments = _arguments_of(part, name) if is_module else inspect.signature(part).parameters
    takes_any = not is_module and any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())
    unknown = [key for key in changes if key not in arguments]
    if unknown and not takes_any:
        raise InputError(f"the {name} does not take {listed(unknown)}; it takes {listed(arguments) or 'nothing'}")
    if not is_module:
        return partial(part, **changes)
    with seeded(torch.device("cpu"), 0):
        rebuilt = type(part)(**{**arguments, **changes})
    # An aggregator's argument may be the first value of a weight, which the old weight must not undo.
    if name != "aggregator" and _shapes(rebuilt) == _shapes(part):
        rebuilt.load_state_dict(part.state_dict())
    return rebuilt


def _arguments_of(module: nn.Module, name: str) -> dict[str, Any]:
    constructor = type(module).__init__
    if constructor is nn.Module.__init__:
        return {}
    kept = getattr(module, "_arguments", {})  # milgpu's scorers keep theirs apart from their layers
    arguments = {}
    for key in inspect.signature(type(module)).parameters:
        if key not in kept and not hasattr(module, key):
            raise InputError(
                f"the {name}, a {type(module).__name__}, does not keep its argument {key!r} as an attribute, so it "
                f"cannot be built again with others; keep it, or list whole modules as candidates for {name}"
            )
        value = kept[key] if key in kept else getattr(module, key)
        is_number = isinstance(value, torch.Tensor) and value.ndim == 0
        arguments[key] = value.item() if is_number else value
    return arguments


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in module.state_dict().items()}
