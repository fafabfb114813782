"""CLAM: clustering-constrained attention MIL."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from milgpu.core.bags import Bags, BagsLike, as_batch
from milgpu.core.segments import bag_rank, bag_softmax, bag_sum
from milgpu.nn.attention import AttentionScorer, weighted
from milgpu.nn.network import Explanation, MILNetwork, widened
from milgpu.nn.scorers import LinearScorer


class CLAMNetwork(MILNetwork):
    """CLAM (Lu, Williamson, Chen, Chen, Barbieri and Mahmood, Nature Biomedical Engineering 2021).

    Gated attention, with a second loss that clusters the embeddings. For a bag with instances x_j and the label y::

        h_j = encoder(x_j)                      (width,)
        a_c = softmax_j(attention_c(h_j))       (size,); the same for every class c, unless `multi_branch`
        logit_c = head_c(sum_j a_cj h_j)
        loss = bag_weight * loss(logits, y) + (1 - bag_weight) * clustering

    For the clustering loss, each class has a linear instance classifier `z_c = clusters_c(h_j)`. That of the bag's own
    class must tell the `k` most attended instances (t = 1) from the `k` least attended (t = -1), under the smooth
    hinge `softplus(1 - t z)`.

    `explain` gives `head(h_j)` as an instance's logits. Its attention has shape (instances,), or with `multi_branch`
    (instances, classes), even for two classes.

    Parameters
    ----------
    encoder : Module
        From (instances, features) to embeddings of shape (instances, width).
    width : int
        Of the embeddings.
    outputs : int
        1 for two classes; else the number of classes.
    attention_width : int
        Of the hidden layer of the `AttentionScorer`.
    multi_branch : bool
        One attention branch for each class (CLAM-MB), instead of one for all (CLAM-SB).
    k : int
        How many instances are taken from each end of the attention's order; at most half of a small bag.
    bag_weight : float
        The share of the bag's loss in the total.
    subtyping : bool
        Whether the other classes' classifiers must also reject their `k` most attended instances. The clustering loss
        is then the mean over the classes.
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
        n_classes = max(2, outputs)
        self.outputs = outputs
        self.k = k
        self.bag_weight = bag_weight
        self.subtyping = subtyping
        self.encoder = encoder
        self.attention = AttentionScorer(width, attention_width, outputs=n_classes if multi_branch else 1)
        self.head = LinearScorer(width, n_classes if multi_branch else outputs)
        self.clusters = nn.Linear(width, n_classes)

    def explain(self, bags: BagsLike) -> Explanation:
        bags = as_batch(bags)
        return self._pool(self.encoder(bags.x), bags)

    def losses(self, bags: Bags, y: Tensor) -> Tensor:
        h = self.encoder(bags.x)
        bag_logits, _, a = self._pool(h, bags)
        assert a is not None
        bag_loss = self.target_loss(bag_logits, y)
        clustering = self._clustering_loss(h, a, bags, y)
        self.log("loss/bag", bag_loss)
        self.log("loss/clustering", clustering)
        return self.bag_weight * bag_loss + (1 - self.bag_weight) * clustering

    @torch.no_grad()
    def shift(self, logits: Tensor) -> None:
        self.head.bias[-self.outputs :].add_(logits)  # of two branches for one output, the positive class's

    def _pool(self, h: Tensor, bags: Bags) -> Explanation:
        a = bag_softmax(self.attention(h), bags)
        logits = widened(self.head(h))
        bag_logits = bag_sum(weighted(a, logits), bags)
        if self.outputs == 1 and a.ndim == 2:  # two branches give one output: the difference of their logits
            bag_logits = bag_logits[:, 1] - bag_logits[:, 0]
            logits = logits[:, 1] - logits[:, 0]
        return Explanation(bag_logits, logits, a)

    def _clustering_loss(self, h: Tensor, a: Tensor, bags: Bags, y: Tensor) -> Tensor:
        """The instance classifiers' loss, of shape (bags,)."""
        z = widened(self.clusters(h))  # (instances, classes)
        rank = bag_rank(a.reshape(len(a), -1), bags)  # (instances, branches)
        bag_size = bags.offsets.diff().index_select(0, bags.index)[:, None]
        k = (bag_size // 2).clamp_max(self.k)
        most_attended = rank < k
        least_attended = rank >= bag_size - k

        own_class = self._target_for(z).memberships(y).index_select(0, bags.index)  # (instances, classes)
        positive = own_class & most_attended
        negative = own_class & least_attended
        if self.subtyping:
            negative = negative | (~own_class & most_attended)
        counted = positive | negative

        hinge = softplus(1 - torch.where(positive, z, -z)) * counted
        by_class = bag_sum(hinge, bags) / bag_sum(counted.to(z.dtype), bags).clamp_min(1)
        return by_class.mean(1) if self.subtyping else by_class.sum(1)
