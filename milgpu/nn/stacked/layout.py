"""Where a stack keeps its weights, and how its layers find each model's rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from milgpu.nn.dropout import threshold_of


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
        They differ in their weights and their rates of dropout only. All their weights are in linear layers.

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
        """A linear layer, from (rows, inputs) to (rows, outputs); on a narrower `x`, its `terms`, flattened."""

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


def in_blocks(weight: Tensor, bias: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The weight and the bias that give a linear layer's `terms` for blocks of `width` inputs, flattened.

    Parameters
    ----------
    weight : tensor of shape (..., outputs, blocks * width)
    bias : tensor of shape (..., outputs)
    width : int

    Returns
    -------
    weight : tensor of shape (..., outputs * blocks, width)
    bias : tensor of shape (..., outputs * blocks)
    """
    blocks = weight.shape[-1] // width
    if blocks == 1:
        return weight, bias
    return weight.unflatten(-1, (blocks, width)).flatten(-3, -2), bias.repeat_interleave(blocks, -1) / blocks
