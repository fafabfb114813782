"""A user's encoder, scorer or aggregator: a torch module, or a function that makes one."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from milgpu.core.parameters import module_arguments
from milgpu.core.rules import Rule
from milgpu.runtime.errors import InputError, listed
from milgpu.runtime.randomness import Stream

MODULE = Rule("a torch module, or a function that makes one", callable)


def made(module: nn.Module | Callable[..., nn.Module], *arguments: int) -> nn.Module:
    """A copy of a user's module, or what a user's function makes of the arguments."""
    return copy.deepcopy(module).cpu() if isinstance(module, nn.Module) else module(*arguments)


def probe(module: nn.Module, width: int, name: str) -> tuple[tuple[int, ...], int]:
    """For one instance of `width` features, the shape of a module's output, and about the bytes of its activations.

    `name` is the module's, for a message.
    """
    dtype = next(module.parameters(), torch.zeros(())).dtype
    x = torch.zeros((2, width), dtype=dtype)
    try:
        with torch.no_grad(), _CountingBytes() as counter:
            shape = tuple(module.eval()(x).shape[1:])
    except RuntimeError as error:
        raise InputError(f"the {name} does not take instances of {width} features: {error}") from error
    return shape, (x.nbytes + counter.n_bytes) // len(x)


class _CountingBytes(TorchFunctionMode):
    """Adds up the sizes of the tensors that torch's functions make."""

    n_bytes = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result._base is None and not any(result is given for given in args):
            self.n_bytes += result.numel() * result.element_size()
        return result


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
    arguments = module_arguments(part) if is_module else inspect.signature(part).parameters
    takes_any = not is_module and any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())
    unknown = [key for key in changes if key not in arguments]
    if unknown and not takes_any:
        raise InputError(f"the {name} does not take {listed(unknown)}; it takes {listed(arguments) or 'nothing'}")
    changed: Any = _rebuilt(part, {**arguments, **changes}, name) if is_module else partial(part, **changes)
    # A model file holds these, since the user will give `load` the part as it was.
    changed._changed_arguments = getattr(part, "_changed_arguments", {}) | changes
    return changed


def _rebuilt(module: nn.Module, arguments: dict[str, Any], name: str) -> nn.Module:
    try:
        with Stream(0).redirected():
            rebuilt = type(module)(**arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"the {name} cannot be built with {arguments}: {error}") from error
    # An aggregator's argument may be the first value of a weight, which the old weight must not undo.
    if name != "aggregator" and _shapes(rebuilt) == _shapes(module):
        rebuilt.load_state_dict(module.state_dict())
    return rebuilt


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in module.state_dict().items()}
