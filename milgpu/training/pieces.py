"""A user's encoder on a few instances at a time, so that its activations fit in memory however large a bag is.

In training, a piece's activations are dropped at once, and computed again in the backward pass (Chen, Xu, Zhang and
Guestrin, "Training deep nets with sublinear memory cost", 2016). The gradient stays exact.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from milgpu.runtime.randomness import Stream
from milgpu.training.structure import call_method, replaced

MOST_ROWS = "_most_rows"  # the attribute of a module that takes its instances in pieces


def limit_rows(module: nn.Module, most_rows: int) -> None:
    """Mark a module that treats each instance by itself, so that `in_pieces` gives it at most so many at a time."""
    setattr(module, MOST_ROWS, most_rows)


def fewest_rows(network: nn.Module) -> float:
    """The lowest limit of any module in a network; infinite if none has one."""
    return min(getattr(module, MOST_ROWS, math.inf) for module in network.modules())


@contextmanager
def in_pieces(network: nn.Module, stream: Stream | None = None) -> Iterator[None]:
    """Inside, the modules of a network that have a limit keep to it.

    Parameters
    ----------
    network : Module
    stream : Stream, optional
        From which the network draws in training, so that a piece can be repeated. By default, the global generators.
    """
    with ExitStack() as stack:
        for module in network.modules():
            if hasattr(module, MOST_ROWS):
                name = call_method(module)
                stack.enter_context(replaced(module, name, partial(_call, module, getattr(module, name), stream)))
        yield


def _call(module: nn.Module, whole: Callable[..., Tensor], stream: Stream | None, *arguments: Any, **named: Any) -> Any:
    most_rows = getattr(module, MOST_ROWS)
    if named or len(arguments) != 1 or len(arguments[0]) <= most_rows:
        return whole(*arguments, **named)
    (x,) = arguments
    pieces = x.tensor_split(math.ceil(len(x) / most_rows))  # of even sizes, since batch normalisation fails on one row
    has_gradient = x.requires_grad or any(parameter.requires_grad for parameter in module.parameters())
    if not (torch.is_grad_enabled() and has_gradient):
        return torch.cat([whole(piece) for piece in pieces])

    def contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """Those of a piece's first forward pass, and of its second."""
        return nullcontext(), _as_before(module, stream.repeating(stream.place()) if stream else nullcontext())

    options: dict[str, Any] = {"use_reentrant": False, "context_fn": contexts, "preserve_rng_state": stream is None}
    return torch.cat([checkpoint(whole, piece, **options) for piece in pieces])


@contextmanager
def _as_before(module: nn.Module, same_draws: AbstractContextManager[None]) -> Iterator[None]:
    """Inside, a module works on copies of its buffers, so that a piece counts only once in any running statistics."""
    with same_draws, ExitStack() as stack:
        for part in module.modules():
            copies = {name: None if own is None else own.clone() for name, own in part._buffers.items()}
            stack.enter_context(replaced(part, "_buffers", copies))
        yield
