"""What every MIL network answers, and the two that score each instance by itself."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from milgpu.core.bags import Bags, BagsLike, as_bags
from milgpu.core.segments import bag_mean
from milgpu.core.targets import Target
from milgpu.nn.aggregators import MaxAggregator


class Explanation(NamedTuple):
    """Logits are `(rows,)` for two classes, and `(rows, classes)` for more."""

    bag: Tensor
    instance: Tensor  # evidence for a class: the logits that each instance would get as a bag of one
    attention: Tensor | None = None  # how much each instance counts, for whichever class


class MILNetwork(nn.Module):
    """`network(bags)` gives bag logits. A subclass defines `explain`, and `forward` too where that is cheaper."""

    target: Target | None = None

    def explain(self, bags: BagsLike) -> Explanation:
        raise NotImplementedError

    def forward(self, bags: BagsLike) -> Tensor:
        return self.explain(bags).bag

    def losses(self, bags: Bags, y: Tensor) -> Tensor:
        """`(bags,)`: each bag's training loss, for labels that count from 0."""
        return log_loss(self(bags), y)


def log_loss(logits: Tensor, y: Tensor) -> Tensor:
    logits = widened(logits)
    if logits.ndim == 1:
        return functional.binary_cross_entropy_with_logits(logits, y.to(logits.dtype), reduction="none")
    return functional.cross_entropy(logits, y, reduction="none")


def widened(values: Tensor) -> Tensor:
    """At least float32, which sums over a bag need under mixed precision."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


class BagNetwork(MILNetwork):
    """Scores each instance, then aggregates: mi-Net (Wang, Yan, Tang, Bai and Liu, Pattern Recognition 2018)."""

    def __init__(self, scorer: nn.Module, aggregator: nn.Module) -> None:
        super().__init__()
        self.scorer, self.aggregator = scorer, aggregator

    def explain(self, bags: BagsLike) -> Explanation:
        bags = as_bags(bags)
        logits = self._instance_logits(bags.x)
        return Explanation(self.aggregator(logits, bags), logits)

    def _instance_logits(self, x: Tensor) -> Tensor:
        logits = widened(self.scorer(x))
        return logits.squeeze(1) if logits.ndim == 2 else logits


class SILNetwork(BagNetwork):
    """Trains every instance on its bag's label. A bag scores as its best instance does, class by class."""

    def __init__(self, scorer: nn.Module) -> None:
        super().__init__(scorer, MaxAggregator())

    def _instance_logits(self, x: Tensor) -> Tensor:
        logits = super()._instance_logits(x)
        return logits if logits.ndim == 1 else logits.log_softmax(1)  # so that instances can be compared

    def losses(self, bags: Bags, y: Tensor) -> Tensor:
        return bag_mean(log_loss(self._instance_logits(bags.x), y.index_select(0, bags.index)), bags)
