"""Making a network's random numbers follow its seed: keys for our own dropout, and a `Stream` for any other draw."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from milgpu.nn.network import MILNetwork
from milgpu.nn.scorers import MLPEncoder
from milgpu.runtime.randomness import Stream, seed_of

__all__ = ["drawing_from", "has_unknown_parts", "keyed_encoders", "seed_of", "seeded"]

# Torch's layers that are known to draw nothing themselves. Any other is redirected, which costs a little time.
PLAIN_LAYERS = frozenset(
    {nn.Sequential, nn.ModuleList, nn.Identity, nn.Flatten, nn.Unflatten}
    | {nn.Linear, nn.Conv1d, nn.Conv2d, nn.LayerNorm}
    | {nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid}
)


def seeded(device: torch.device, *keys: int) -> AbstractContextManager[None]:
    """A context in which this thread's random numbers in torch depend on `keys` alone. No other thread notices.

    Parameters
    ----------
    device : torch.device
        Where the work is. Draws on any other device are seeded too.
    *keys : int
        Such as a seed and an epoch's number.
    """
    return Stream(*keys).redirected()


@contextmanager
def drawing_from(stream: Stream, network: nn.Module) -> Iterator[None]:
    """Inside, a network's forward passes draw from a stream. No other thread may use the network meanwhile.

    Only the parts that are not known run under `Stream.redirected`, so that the others lose no time.
    """
    with ExitStack() as stack:
        modules = [network]
        for module in modules:  # the list grows as it is read
            if _is_known(module):
                modules += [child for child in module.children() if child not in modules]
            for name, value in _replacements(module, stream).items():
                stack.enter_context(_replaced(module, name, value))
        yield


def keyed_encoders(network: nn.Module) -> list[MLPEncoder]:
    """The encoders whose dropout takes the instances' keys: those that no class of a user's may call in its own way."""
    modules = [network] if _is_of_known_class(network) else []
    for module in modules:  # the list grows as it is read
        modules += [child for child in module.children() if _is_of_known_class(child) and child not in modules]
    return [module for module in modules if isinstance(module, MLPEncoder)]


def has_unknown_parts(network: nn.Module) -> bool:
    """Whether a network runs a user's code or compiled code, which may draw random numbers in any way."""
    return not all(map(_is_known, network.modules()))


def _is_known(module: nn.Module) -> bool:
    """Whether a call of the module, its children aside, draws only in the ways that `_replacements` provides for."""
    if module._forward_hooks or module._forward_pre_hooks or module._compiled_call_impl:
        return False
    return _is_of_known_class(module)


def _is_of_known_class(module: nn.Module) -> bool:
    kind = type(module)
    return kind in PLAIN_LAYERS or kind is nn.Dropout or kind.__module__.startswith("milgpu.")


def _replacements(module: nn.Module, stream: Stream) -> dict[str, Any]:
    """The attributes with which a module draws from a stream."""
    if not _is_known(module):
        methods = ["_compiled_call_impl" if module._compiled_call_impl else "_call_impl"]  # these run the hooks too
        if isinstance(module, MILNetwork):
            methods.append("losses")
        return {name: partial(_redirected, stream, getattr(module, name)) for name in methods}
    if isinstance(module, nn.Dropout):
        return {"forward": partial(_dropout, stream, module)}
    return {}


def _redirected(stream: Stream, method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    with stream.redirected():
        return method(*arguments, **options)


def _dropout(stream: Stream, layer: nn.Dropout, x: Tensor) -> Tensor:
    return x * stream.dropout_factors(x, layer.p) if layer.training and layer.p else x


@contextmanager
def _replaced(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    attributes = vars(module)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
