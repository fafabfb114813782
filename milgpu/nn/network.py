"""The instance-level MIL network: score each instance, then aggregate."""

from torch import Tensor, nn

from milgpu.bags import BagsLike, as_bags


class BagNetwork(nn.Module):
    """`network(bags)` gives bag logits, and `network.scorer(bags.x)` the instance logits behind them."""

    def __init__(self, scorer: nn.Module, aggregator: nn.Module) -> None:
        super().__init__()
        self.scorer, self.aggregator = scorer, aggregator

    def forward(self, bags: BagsLike) -> Tensor:
        bags = as_bags(bags)
        return self.aggregator(self.scorer(bags.x), bags)
