"""Going on from a fitted network: which of its weights a new one takes, and which of them stay as they are."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from milgpu.core.parameters import default_values
from milgpu.core.rules import BOOLEAN, Rule, one_of
from milgpu.core.targets import Target
from milgpu.learners.base.classifier import BagClassifier
from milgpu.learners.saving import load
from milgpu.runtime.errors import InputError, listed

# The parameters that decide the shapes or the meaning of the weights.
SHAPING = ("hidden", "scorer", "attention_width", "gated", "multi_branch", "heads")
NOT_STORED = "a model, which was not stored"  # what a model file has in place of a `Pretrained`
USERS_PARTS = ("encoder", "scorer", "aggregator")
ALIASES = {
    "scorer.0.": "encoder.",
    "scorer.1.": "head.",
}  # the halves of an instance scorer, as other networks name them


class Pretrained:
    """A fitted model as a parameter. Bare, scikit-learn would take it for a part, to clone unfitted and to tune."""

    def __init__(self, model: BagClassifier) -> None:
        self.model = copy.copy(model)  # which a later fit of the model leaves as it is

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<a fitted {type(self.model).__name__}>"


SOURCE = one_of(None) | Rule(
    "a fitted deep learner, or its file", lambda value: isinstance(value, Pretrained | str | os.PathLike)
)
PARTS = (one_of(None) | BOOLEAN) | Rule(
    "the name of a part of the network, or a list of such names",
    lambda value: isinstance(value, Sequence) and all(isinstance(name, str) for name in value),
)


def source_of(learner: Any) -> Any:
    """The fitted deep learner that a learner's `init_from` names, without any search or calibration around it."""
    given = learner.init_from
    SOURCE.check("init_from", given)
    if isinstance(given, Pretrained):
        model = given.model
    elif given == NOT_STORED:
        raise InputError("this model's file does not hold the model that it went on from; set init_from again")
    else:
        parts = {name: getattr(learner, name) for name in USERS_PARTS if callable(getattr(learner, name, None))}
        try:
            model = load(given, "cpu", **parts)
        except InputError as error:
            raise InputError(f"init_from: {error}") from error
    if not model.__sklearn_is_fitted__():
        raise InputError(
            f"init_from must be fitted, and this {type(model).__name__} is not; in a search, give its file"
        )
    while getattr(model, "_inner", None) is not None:
        model = model._inner
    if not hasattr(model, "weights_") or not hasattr(model, "build_network"):
        raise InputError(f"init_from must be a deep learner such as ABMIL; it is a {type(model).__name__}")
    return model


def inherited_shape(learner: Any, source: Any) -> dict[str, Any]:
    """The source's values of those `SHAPING` parameters that the learner leaves at their defaults."""
    defaults = default_values(type(learner))
    shaped = source._shaped()
    inherited = {}
    for name in SHAPING:
        if name in defaults and hasattr(source, name):
            own, theirs = _as_tuple(getattr(learner, name)), _as_tuple(getattr(shaped, name))
            if own == defaults[name] != theirs and not callable(theirs):
                inherited[name] = theirs
    return inherited


def _as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def is_same_question(target: Target, other: Target) -> bool:
    """Whether the outputs of a network for one target mean the same for another."""
    return (target.loss_name, target.output_names) == (other.loss_name, other.output_names)


def output_weights(build: Callable[[int], nn.Module]) -> dict[str, bool]:
    """The weights whose shapes change with the number of outputs, and whether each is a matrix of outputs."""
    fewer, more = (build(outputs).state_dict() for outputs in (3, 4))
    changed = {name: weights for name, weights in fewer.items() if _shape(more, name) != _shape(fewer, name)}
    return {name: weights.ndim == 2 and len(weights) == 3 for name, weights in changed.items()}


def take_weights(network: nn.Module, source: nn.Module, fresh: Mapping[str, bool]) -> None:
    """Copy into a new network the weights that a source has under the same names, except the `fresh` ones.

    The encoders must agree, and so must all the rest if the networks are of one class.

    A fresh matrix of outputs starts at zero. A random one would read the trained embeddings with random signs, and the
    few steps that few bags give could not undo that.
    """
    theirs = {_usual_name(name): weights for name, weights in source.state_dict().items()}
    own = network.state_dict()
    usual = {_usual_name(name): weights for name, weights in own.items()}
    is_alike = type(network) is type(source)
    compared = {name for name in (*usual, *theirs) if name.startswith("encoder.") or (is_alike and name != "offset")}
    compared -= set(map(_usual_name, fresh))
    if unlike := sorted(name for name in compared if _shape(usual, name) != _shape(theirs, name)):
        raise InputError(
            f"init_from does not fit this network: {unlike[0]} is {_shape(theirs, unlike[0])} there, and "
            f"{_shape(usual, unlike[0])} here; give the learner that model's encoder, layers and covariates"
        )
    if is_alike and not fresh:
        network.load_state_dict(source.state_dict())
        return
    kept = [name for name in own if name not in fresh and name != "offset"]
    taken = [name for name in kept if _shape(theirs, _usual_name(name)) == _shape(own, name)]
    if not taken:
        raise InputError("init_from has no weights that this network can take; use a model with hidden layers")
    zeros = {name: torch.zeros_like(own[name]) for name in own if fresh.get(name)}
    network.load_state_dict(own | zeros | {name: theirs[_usual_name(name)] for name in taken})


def _shape(state: Mapping[str, Tensor], name: str) -> str:
    return f"of shape {tuple(state[name].shape)}" if name in state else "absent"


def _usual_name(name: str) -> str:
    return next((usual + name.removeprefix(own) for own, usual in ALIASES.items() if name.startswith(own)), name)


@torch.no_grad()
def freeze(network: nn.Module, parts: bool | str | Sequence[str] | None) -> None:
    """Keep some parts of a network from learning. True stands for the encoder."""
    if not parts:
        return
    weights = dict(network.named_parameters())
    for part in [parts] if isinstance(parts, str) else parts if isinstance(parts, Sequence) else ["encoder"]:
        names = [own for own in weights if any(f"{name}.".startswith(f"{part}.") for name in (own, _usual_name(own)))]
        if not names:
            known = dict.fromkeys(_usual_name(name).rpartition(".")[0] or name for name in weights)
            raise InputError(f"freeze: the network has no weights under {part!r}; it has {listed(known, most=12)}")
        for name in names:
            weights[name].requires_grad_(False)
    if not any(own.requires_grad for own in weights.values()):
        raise InputError("freeze leaves the network nothing to learn; name fewer parts")
