"""Several networks of one shape as one network, whose weights have a leading model axis.

Its input is the bags of the first model, then those of the second, and so on. Pooling and losses treat each bag by
itself anyway, so an architecture's code runs as it is. Only the linear layers and dropout must know whose rows are
whose, and a `Layout` tells them.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from milgpu.nn.attention import AttentionScorer
from milgpu.nn.dropout import threshold_of
from milgpu.nn.network import MILNetwork, widened
from milgpu.nn.scorers import LinearScorer, MLPEncoder


class Slot(NamedTuple):
    """The columns of a linear layer in a stack's weights: from `first` on its matrix, row by row, and then its bias."""

    first: int
    outputs: int
    inputs: int


class Layout(ABC):
    """The weights of a stack, and the arithmetic of its layers. A forward pass must use each layer once.

    Parameters
    ----------
    networks : sequence of Module
        `can_stack` holds for each, and they have one `architecture`.

    Attributes
    ----------
    weights : tensor of shape (models, weights)
        A row is a copy of one network's parameters, in their order.
    thresholds, scales : ndarray of shape (models,)
        Of dropout, which is the same in all the layers of a network: see `nn.dropout`.
    drops : bool
        Whether any model has dropout.
    slots : dict from torch.nn.Linear to Slot
        For the layers of the first network.
    """

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        flat = [parameter.detach().flatten() for network in networks for parameter in network.parameters()]
        self.weights = torch.cat(flat).view(len(networks), -1)
        rates = [_dropout_rate(network) for network in networks]
        self.thresholds = np.array([threshold_of(rate) for rate in rates])
        self.scales = 1 / (1 - np.array(rates))
        self.drops = any(rates)
        self.slots: dict[nn.Module, Slot] = {}
        first = 0
        for layer in networks[0].modules():
            if isinstance(layer, nn.Linear):
                self.slots[layer] = Slot(first, layer.out_features, layer.in_features)
                first += layer.out_features * (layer.in_features + 1)

    @abstractmethod
    def linear(self, x: Tensor, slot: Slot) -> Tensor:
        """A linear layer, from (rows, inputs) to (rows, outputs); on a narrower `x`, as a `BlockLinear`."""

    @abstractmethod
    def encode(self, x: Tensor, slots: Sequence[Slot], training: bool) -> Tensor:
        """An `MLPEncoder` of one or more layers, from (rows, features) to (rows, width)."""

    def attend(self, h: Tensor, v: Slot, u: Slot, w: Slot) -> Tensor:
        """A gated `AttentionScorer`, from (rows, width) to (rows, outputs)."""
        return self.linear(self.linear(h, v).tanh() * self.linear(h, u).sigmoid(), w)

    @abstractmethod
    def gradient(self, losses: Tensor, factors: Tensor) -> Tensor:
        """The gradient of `sum(factors * losses)`, shaped like `weights`. For a model without rows it is any number."""


def _dropout_rate(network: nn.Module) -> float:
    return next((float(module.p) for module in network.modules() if isinstance(module, nn.Dropout)), 0.0)


def with_first_units(slots: Sequence[Slot]) -> Iterator[tuple[Slot, int]]:
    """Each layer of an encoder, and the number of its first unit."""
    return zip(slots, accumulate((slot.outputs for slot in slots), initial=0), strict=False)


class _StandIn(nn.Module):
    """Computes for all the models what a linear layer, an `MLPEncoder` or a gated `AttentionScorer` does for one."""

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.kind = type(module)
        self.layout = layout
        self.slots = [layout.slots[layer] for layer in module.modules() if isinstance(layer, nn.Linear)]

    def forward(self, x: Tensor) -> Tensor:
        if self.kind is MLPEncoder:
            return self.layout.encode(x, self.slots, self.training) if self.slots else x
        if self.kind is AttentionScorer:
            return widened(self.layout.attend(x, *self.slots).squeeze(-1))
        z = self.layout.linear(x, *self.slots)
        return z.squeeze(-1) if self.kind is LinearScorer else z


def stacked(network: MILNetwork, layout: Layout) -> MILNetwork:
    """One network that computes what each of a layout's would on its own rows.

    Parameters
    ----------
    network : MILNetwork
        The first of the layout's networks.
    layout : Layout

    Returns
    -------
    MILNetwork
        Of the same class. It has no parameters: the layout has the weights, and gives their gradient.
    """
    stand_ins: dict[int, nn.Module] = {}
    for module in network.modules():
        is_gate = isinstance(module, AttentionScorer) and module.is_gated_as_built()
        if is_gate or isinstance(module, MLPEncoder | nn.Linear):
            stand_ins[id(module)] = _StandIn(module, layout)
    return copy.deepcopy(network, memo=stand_ins)  # which takes them for copies that it has already made
