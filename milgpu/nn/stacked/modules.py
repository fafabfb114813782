"""The stand-ins for the layers that have weights, and the network that is made of them."""

import copy

from torch import Tensor, nn

from milgpu.nn.attention import AttentionScorer
from milgpu.nn.network import MILNetwork, widened
from milgpu.nn.scorers import LinearScorer, MLPEncoder
from milgpu.nn.stacked.layout import Layout, in_blocks


class _StackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        self.slot = layout.slots[layer]
        self.is_scorer = isinstance(layer, LinearScorer)

    def forward(self, x: Tensor) -> Tensor:
        z = self.layout.linear(x, self.slot)
        return z.squeeze(-1) if self.is_scorer else z


class _StackedEncoder(nn.Module):
    def __init__(self, encoder: MLPEncoder, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        self.slots = [layout.slots[layer] for layer in encoder if isinstance(layer, nn.Linear)]

    def forward(self, x: Tensor) -> Tensor:
        return self.layout.encode(x, self.slots, self.training) if self.slots else x


class _StackedGate(nn.Module):
    def __init__(self, scorer: AttentionScorer, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        self.slots = [layout.slots[layer] for layer in scorer.children()]

    def forward(self, h: Tensor) -> Tensor:
        return widened(self.layout.attend(h, *self.slots).squeeze(-1))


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
        if isinstance(module, MLPEncoder):
            stand_ins[id(module)] = _StackedEncoder(module, layout)
        elif isinstance(module, AttentionScorer) and module.u is not None:
            stand_ins[id(module)] = _StackedGate(module, layout)
        elif isinstance(module, nn.Linear):
            stand_ins[id(module)] = _StackedLinear(module, layout)
    return copy.deepcopy(network, memo=stand_ins)  # which takes them for copies that it has already made


def terms(layer: nn.Linear, h: Tensor) -> Tensor:
    """What `h` would add to each output of a linear layer, as each block of that layer's input.

    Parameters
    ----------
    layer : torch.nn.Linear, or its stand-in in a stack
        From (rows, blocks * width) to (rows, outputs).
    h : tensor of shape (rows, width)

    Returns
    -------
    tensor of shape (rows, outputs * blocks)
        Each block's term has an equal share of the bias.
    """
    if isinstance(layer, _StackedLinear):
        return layer(h)
    return nn.functional.linear(h, *in_blocks(layer.weight, layer.bias, h.shape[1]))
