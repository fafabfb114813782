"""CLAM (Lu, Williamson, Chen, Chen, Barbieri and Mahmood, Nature Biomedical Engineering 2021)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from milgpu.core.bags import Bags, BagsLike, as_bags
from milgpu.core.segments import bag_rank, bag_softmax, bag_sum
from milgpu.nn.attention import AttentionScorer, weighted
from milgpu.nn.network import Explanation, MILNetwork, log_loss, widened
from milgpu.nn.scorers import LinearScorer


class CLAMNetwork(MILNetwork):
    """Gated attention, with one branch or one for each class, and a second loss that clusters the embeddings.

    Each class has a linear instance classifier. That of a bag's own class must tell its `k` most attended instances
    from its `k` least attended, under the smooth hinge `softplus(1 - t z)`; `k` shrinks to half of a small bag. With
    `subtyping`, the other classes' classifiers must reject their most attended instances. The bag's loss has the
    share `bag_weight`.
    """

    def __init__(
        self,
        encoder: nn.Module,
        width: int,
        outputs: int = 1,
        attention_width: int = 128,
        multi_branch: bool = False,
        k: int = 8,
        bag_weight: float = 0.7,
        subtyping: bool = False,
    ) -> None:
        super().__init__()
        classes = max(2, outputs)
        self.outputs, self.k, self.bag_weight, self.subtyping = outputs, k, bag_weight, subtyping
        self.encoder = encoder
        self.attention = AttentionScorer(width, attention_width, outputs=classes if multi_branch else 1)
        self.head = LinearScorer(width, classes if multi_branch else outputs)
        self.clusters = nn.Linear(width, classes)

    def explain(self, bags: BagsLike) -> Explanation:
        bags = as_bags(bags)
        return self._pool(self.encoder(bags.x), bags)

    def _pool(self, h: Tensor, bags: Bags) -> Explanation:
        a, logits = bag_softmax(self.attention(h), bags), widened(self.head(h))
        pooled = bag_sum(weighted(a, logits), bags)
        if self.outputs == 1 and a.ndim == 2:
            return Explanation(pooled[:, 1] - pooled[:, 0], logits[:, 1] - logits[:, 0], a)
        return Explanation(pooled, logits, a)

    def losses(self, bags: Bags, y: Tensor) -> Tensor:
        h = self.encoder(bags.x)
        pooled, _, a = self._pool(h, bags)
        assert a is not None
        z = widened(self.clusters(h))  # (instances, classes)
        rank = bag_rank(a.reshape(len(a), -1), bags)
        size = bags.offsets.diff().index_select(0, bags.index)[:, None]
        k = (size // 2).clamp_max(self.k)
        own = y.index_select(0, bags.index)[:, None] == torch.arange(z.shape[1], device=z.device)
        counted = (own & ((rank < k) | (rank >= size - k))) | (~own & (rank < k) & self.subtyping)
        hinge = softplus(1 - torch.where(own & (rank < k), z, -z)) * counted
        by_class = bag_sum(hinge, bags) / bag_sum(counted.to(z.dtype), bags).clamp_min(1)
        clustering = by_class.mean(1) if self.subtyping else by_class.sum(1)
        return self.bag_weight * log_loss(pooled, y) + (1 - self.bag_weight) * clustering
