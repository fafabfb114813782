"""The average of several networks."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from milgpu.core.bags import BagsLike, as_bags
from milgpu.nn.network import Explanation, MILNetwork


class AverageNetwork(MILNetwork):
    """The mean of several networks' logits, and of their attention weights.

    Parameters
    ----------
    members : iterable of MILNetwork
        Their outputs have the same shapes.

    Attributes
    ----------
    members : torch.nn.ModuleList
    """

    def __init__(self, members: Iterable[MILNetwork]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def explain(self, bags: BagsLike) -> Explanation:
        bags = as_bags(bags)
        members: Iterable[Any] = self.members
        bag, instance, attention = zip(*(member.explain(bags) for member in members), strict=True)
        return Explanation(_mean(bag), _mean(instance), None if attention[0] is None else _mean(attention))

    def forward(self, bags: BagsLike) -> Tensor:
        bags = as_bags(bags)
        return _mean(member(bags) for member in self.members)


def _mean(values: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(values)).mean(0)
