"""Attention pooling (Ilse, Tomczak and Welling, ICML 2018), and its conjunctive form (Early et al., ICLR 2024)."""

import torch
from torch import Tensor, nn

from milgpu.core.bags import BagsLike, as_bags
from milgpu.core.segments import bag_mean, bag_softmax, bag_sum
from milgpu.nn import fused
from milgpu.nn.network import Explanation, MILNetwork, widened
from milgpu.nn.scorers import LinearScorer


class AttentionScorer(nn.Module):
    """Attention logits `w.(tanh(V h) * sigmoid(U h))`; without the gate, `w.tanh(V h)`. Shapes are a scorer's."""

    def __init__(self, width: int, attention_width: int = 128, gated: bool = True, outputs: int = 1) -> None:
        super().__init__()
        self.v = nn.Linear(width, attention_width)
        self.u = nn.Linear(width, attention_width) if gated else None
        self.w = LinearScorer(attention_width, outputs)

    def forward(self, h: Tensor) -> Tensor:
        hidden = self.v(h).tanh_()
        return widened(self.w(hidden if self.u is None else hidden * self.u(h).sigmoid_()))


class ABMILNetwork(MILNetwork):
    """`head(sum_j a_j h_j)`, where `h = encoder(x)` has `width` columns and `a` is a softmax over the bag.

    The head is linear and the weights sum to 1, so this is `sum_j a_j head(h_j)`: no embedding is ever pooled, and
    the instances' logits come free.
    """

    def __init__(
        self, encoder: nn.Module, width: int, outputs: int = 1, attention_width: int = 128, gated: bool = True
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.attention = AttentionScorer(width, attention_width, gated)
        self.head = LinearScorer(width, outputs)

    def explain(self, bags: BagsLike) -> Explanation:
        bags = as_bags(bags)
        a, logits = self._logits(bags.x)
        a = bag_softmax(a, bags)
        return Explanation(bag_sum(weighted(a, logits), bags), logits, a)

    def _logits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each instance's attention logit, and its class logits."""
        h, part = self.encoder(x), self.attention
        if part.u is None or not fused.applies(h, part, self.head):
            return part(h), widened(self.head(h))
        from milgpu.nn.fused.gate import GatedLogits

        weight = torch.cat([part.v.weight, part.u.weight / 2, self.head.weight])
        bias = torch.cat([part.v.bias, part.u.bias / 2, self.head.bias])
        a, logits = GatedLogits.apply(h, weight, bias, part.w.weight[0])
        return a + part.w.bias, logits.squeeze(1)


class ConjunctiveNetwork(ABMILNetwork):
    """`mean_j a_j head(h_j)`, where each `a_j` is a sigmoid. An instance's evidence is its term of that mean."""

    def explain(self, bags: BagsLike) -> Explanation:
        bags = as_bags(bags)
        a, logits = self._logits(bags.x)
        evidence = weighted(a := a.sigmoid(), logits)
        return Explanation(bag_mean(evidence, bags), evidence, a)


def weighted(weights: Tensor, logits: Tensor) -> Tensor:
    return (weights if weights.ndim == logits.ndim else weights[:, None]) * logits
