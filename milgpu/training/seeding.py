"""Making a network's random numbers follow its seed: keys for our own dropout, and a `Stream` for any other draw."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from milgpu.nn.network import MILNetwork
from milgpu.runtime.randomness import Stream
from milgpu.training.structure import is_known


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
            if is_known(module):
                modules += [child for child in module.children() if child not in modules]
            for name, value in _replacements(module, stream).items():
                stack.enter_context(_replaced(module, name, value))
        yield


def _replacements(module: nn.Module, stream: Stream) -> dict[str, Any]:
    """The attributes with which a module draws from a stream."""
    if not is_known(module):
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
