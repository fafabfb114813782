"""What follows from the modules that a network is made of: whether it can be stacked, and how it is seeded.

Our own dropout takes the instances' keys, and any other random number comes from a `Stream`.
Only a module of exactly one of the classes that are listed here is known. A subclass may compute anything.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

import milgpu.nn as mil
from milgpu.nn import transmil
from milgpu.nn.aggregators import AGGREGATORS
from milgpu.nn.dsmil import BlockLinear
from milgpu.nn.scorers import CovariateEncoder, PatchEncoder, has_hooks
from milgpu.runtime.randomness import Stream

# Each treats every instance or every bag by itself, calls each child once, and takes no number from the bags' sizes
# on the host, which a CUDA graph would repeat.
STACKABLE = frozenset(
    {mil.ABMILNetwork, mil.BagNetwork, mil.CLAMNetwork, mil.ConjunctiveNetwork, mil.DSMILNetwork, mil.SILNetwork}
    | {mil.AttentionScorer, mil.LinearScorer, mil.MLPEncoder, mil.MLPScorer, BlockLinear, CovariateEncoder}
    | {nn.Sequential, nn.Identity, nn.Linear, nn.Dropout, *AGGREGATORS.values()}
    | {nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid}
)
# Dropout aside, none of these draws a random number itself.
KNOWN = (
    STACKABLE
    | {mil.TransMILNetwork, transmil.NystromLayer, transmil.ClassTokenLayer, transmil.PositionalConvolution}
    | {mil.SmMILNetwork}
    | {mil.AverageNetwork, PatchEncoder, nn.ModuleList, nn.Flatten, nn.Unflatten, nn.Conv1d, nn.Conv2d, nn.LayerNorm}
)


def can_stack(network: nn.Module) -> bool:
    """Whether a stack computes a network as torch does.

    All its modules must be `STACKABLE`, and run no other code. All its parameters must be the weights and the biases
    of linear layers, and be trained, unshared and without hooks. And a stack has one rate of dropout for each network,
    in the layers of a single `MLPEncoder`.
    """
    modules = [module for _, module in network.named_modules(remove_duplicate=False)]
    if not all(type(module) in STACKABLE and _is_known(module) for module in modules):
        return False

    parameters = list(network.parameters())  # a shared one is here only once
    of_layers = [own for layer in modules if isinstance(layer, nn.Linear) for own in (layer.weight, layer.bias)]
    if list(map(id, parameters)) != list(map(id, of_layers)):
        return False
    layers = [layer for layer in modules if isinstance(layer, nn.Linear)]
    if any(layer.weight.shape != (layer.out_features, layer.in_features) for layer in layers):  # as after pruning
        return False
    if any(not own.requires_grad or own._backward_hooks or own._post_accumulate_grad_hooks for own in parameters):
        return False

    encoders = [module for module in modules if isinstance(module, mil.MLPEncoder)]
    dropouts = [module for module in modules if isinstance(module, nn.Dropout)]
    if len(encoders) > 1 or not all(encoder.is_as_built() for encoder in encoders):
        return False
    of_encoder = [dropout for encoder in encoders for dropout in list(encoder)[2::3]]
    return dropouts == of_encoder and len({dropout.p for dropout in dropouts}) <= 1


def architecture(network: mil.MILNetwork) -> Hashable:
    """All that decides the losses of a network that `can_stack`, but for its weights and its rate of dropout."""
    description: list[Any] = [network.learner_target and network.learner_target.loss_name]
    for name, module in network.named_modules():
        description += [name, type(module)]
        for key, value in (vars(module) | module._buffers).items():
            if not key.startswith("_") and key not in ("training", "p", "learner_target"):
                description += [key, value.tolist() if hasattr(value, "tolist") else value]
    return repr(description)


def _is_known(module: nn.Module) -> bool:
    """Whether a call of the module, its children aside, runs only the code of a `KNOWN` class."""
    has_own_methods = any(map(callable, vars(module).values()))  # as a compiled module has
    return type(module) in KNOWN and not has_hooks(module) and not has_own_methods


def has_unknown_parts(network: nn.Module) -> bool:
    """Whether a network runs a user's code or compiled code, which may draw random numbers in any way."""
    return not all(map(_is_known, network.modules()))


def begins_with_layers(network: nn.Module) -> bool:
    """Whether the features go only to an `MLPEncoder` with layers. A known module gives them to its first child."""
    first: nn.Module | None = network
    while first is not None and not isinstance(first, mil.MLPEncoder):
        first = next(first.children(), None)
    return first is not None and len(first) > 0 and not has_unknown_parts(network)


def keyed_encoders(network: nn.Module) -> list[mil.MLPEncoder]:
    """The encoders whose dropout takes the instances' keys: those that no class of a user's may call in its own way."""
    modules = [network] if type(network) in KNOWN else []
    for module in modules:  # the list grows as it is read
        modules += [child for child in module.children() if type(child) in KNOWN and child not in modules]
    return [module for module in modules if isinstance(module, mil.MLPEncoder)]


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
                stack.enter_context(replaced(module, name, value))
        yield


def _replacements(module: nn.Module, stream: Stream) -> dict[str, Any]:
    """The attributes with which a module draws from a stream."""
    if not _is_known(module):
        methods = [call_method(module)]
        if isinstance(module, mil.MILNetwork):
            methods.append("losses")
        return {name: partial(_redirected, stream, getattr(module, name)) for name in methods}
    if isinstance(module, nn.Dropout):
        return {"forward": partial(_dropout, stream, module)}
    return {}


def call_method(module: nn.Module) -> str:
    """The name of the method that a call of a module runs. Unlike `forward`, it runs the hooks too."""
    return "_compiled_call_impl" if module._compiled_call_impl else "_call_impl"


def _redirected(stream: Stream, method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    with stream.redirected():
        return method(*arguments, **options)


def _dropout(stream: Stream, layer: nn.Dropout, x: Tensor) -> Tensor:
    return x * stream.dropout_factors(x, layer.p) if layer.training and layer.p else x


@contextmanager
def replaced(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    """Inside, a module has another value for an attribute, such as a method."""
    attributes = vars(module)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
