"""The dual-stream network (Li, Li and Eliceiri, CVPR 2021)."""

import torch
from torch import Tensor, nn

from milgpu.core.bags import Bags, BagsLike, as_bags
from milgpu.core.segments import bag_argmax, bag_max, bag_softmax, bag_sum
from milgpu.nn.network import Explanation, MILNetwork, log_loss, widened


class DSMILNetwork(MILNetwork):
    """The mean of two streams' logits, each with a loss of its own.

    The first is the maximum of a linear instance classifier; its instance is the critical one, m, of a class. The
    second weighs the embeddings by `softmax_j(q_j . q_m / sqrt(d))` for each class, and reads all those sums with
    one linear map.
    """

    def __init__(self, encoder: nn.Module, width: int, outputs: int = 1, attention_width: int = 128) -> None:
        super().__init__()
        self.encoder = encoder
        self.critic = nn.Linear(width, outputs)
        self.query = nn.Sequential(
            nn.Linear(width, attention_width), nn.ReLU(), nn.Linear(attention_width, attention_width), nn.Tanh()
        )
        self.head = nn.Linear(outputs * width, outputs)

    def _streams(self, bags: Bags) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Both streams' bag logits, the instances' logits and the attention, each with a column for each output."""
        h = self.encoder(bags.x)
        c, q = widened(self.critic(h)), self.query(h)
        (count, outputs), rows = c.shape, torch.arange(len(h), device=h.device)
        peak = bag_max(c, bags)
        critical = q[bag_argmax(c, bags)]  # (bags, outputs, d)
        if len(bags) <= q.shape[1]:  # a product with every bag's query is then smaller than a copy for each instance
            similarity = (q @ critical.flatten(0, 1).T).view(count, -1, outputs)[rows, bags.index]
        else:
            similarity = (q[:, None] * critical.index_select(0, bags.index)).sum(2)
        a = bag_softmax(widened(similarity) / q.shape[1] ** 0.5, bags)
        # The head is linear, so it can come before the sums.
        parts = widened(h @ self.head.weight.view(outputs * outputs, -1).T).view(count, outputs, outputs)
        pooled = bag_sum((parts * a[:, None]).sum(2), bags) + self.head.bias
        return peak, pooled, (c + parts.sum(2) + self.head.bias) / 2, a

    def explain(self, bags: BagsLike) -> Explanation:
        peak, pooled, alone, a = self._streams(as_bags(bags))
        return Explanation(((peak + pooled) / 2).squeeze(1), alone.squeeze(1), a.squeeze(1))

    def losses(self, bags: Bags, y: Tensor) -> Tensor:
        peak, pooled, _, _ = self._streams(bags)
        return (log_loss(peak.squeeze(1), y) + log_loss(pooled.squeeze(1), y)) / 2
