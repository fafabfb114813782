"""Attention pooling, and its conjunctive form."""

from typing import Any

import torch
from torch import Tensor, nn

from milgpu.core.bags import BagsLike, as_batch
from milgpu.core.segments import bag_mean, bag_softmax, bag_sum
from milgpu.nn.network import Embeddings, Explanation, MILNetwork, widened
from milgpu.nn.sampling import SampledGradient
from milgpu.nn.scorers import LinearScorer, can_fuse


class AttentionScorer(nn.Module):
    """The attention logits `w . (tanh(V h) * sigmoid(U h))` of embeddings h (Ilse, Tomczak and Welling, ICML 2018).

    Parameters
    ----------
    width : int
        Of the embeddings.
    attention_width : int
        The number of rows of V and of U.
    gated : bool
        Without the gate, the logits are `w . tanh(V h)`.
    outputs : int
        The number of attention branches. Each has its own w.
    """

    def __init__(self, width: int, attention_width: int = 128, gated: bool = True, outputs: int = 1) -> None:
        super().__init__()
        self.v = nn.Linear(width, attention_width)
        self.u = nn.Linear(width, attention_width) if gated else None
        self.w = LinearScorer(attention_width, outputs)

    def forward(self, h: Tensor) -> Tensor:
        """Logits of shape (instances,), or (instances, outputs) for several, from `h` of shape (instances, width)."""
        hidden = self.v(h).tanh_()
        if self.u is not None:
            hidden = hidden * self.u(h).sigmoid_()
        return widened(self.w(hidden))

    def is_gated_as_built(self) -> bool:
        """Whether it has the gate, and a user has replaced none of its layers."""
        return [type(layer) for layer in self.children()] == [nn.Linear, nn.Linear, LinearScorer]


class ABMILNetwork(MILNetwork):
    """Attention-based MIL (Ilse, Tomczak and Welling, ICML 2018).

    For a bag with instances x_j::

        h_j = encoder(x_j)                  (width,)
        a = softmax_j(attention(h_j))       (size,)
        logits = head(sum_j a_j h_j)        (outputs,)

    The head is linear and the weights sum to 1, so the logits are computed as `sum_j a_j head(h_j)`. No embedding is
    ever pooled, and the instances' logits `head(h_j)` cost nothing more. `explain` gives `a` as the attention, of
    shape (instances,).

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
    gated : bool
        Whether the attention has the paper's sigmoid gate.
    """

    keys: Tensor | None = None  # of the next input's rows, which a learner sets to have the gradient sampled

    def __init__(
        self, encoder: nn.Module, width: int, outputs: int = 1, attention_width: int = 128, gated: bool = True
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.attention = AttentionScorer(width, attention_width, gated)
        self.head = LinearScorer(width, outputs)

    def explain(self, bags: BagsLike) -> Explanation:
        bags = as_batch(bags)
        attention_logits, logits = self._logits(self.encoder(bags.x), bags.x.dtype)
        if self.keys is not None:
            both = SampledGradient.apply(torch.column_stack([attention_logits, logits]), bags, self.keys)
            attention_logits, logits = both[:, 0], both[:, 1:].view_as(logits)
        a = bag_softmax(attention_logits, bags)
        return Explanation(bag_sum(weighted(a, logits), bags), logits, a)

    @torch.no_grad()
    def shift(self, logits: Tensor) -> None:
        self.head.bias.add_(logits)

    def _logits(self, h: Tensor, features_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """From the embeddings, each instance's attention logit and its class logits."""
        attention: Any = self.attention
        is_plain = type(self.head) is LinearScorer and type(attention) is AttentionScorer
        if not (is_plain and h.itemsize > 2 and can_fuse(h, attention, self.head) and attention.is_gated_as_built()):
            return attention(h), widened(self.head(h))
        from milgpu.nn.fused import GatedLogits

        weight = torch.cat([attention.v.weight, attention.u.weight / 2, self.head.weight])
        bias = torch.cat([attention.v.bias, attention.u.bias / 2, self.head.bias])
        dtype = features_dtype if features_dtype == torch.bfloat16 else h.dtype
        attention_logits, logits = GatedLogits.apply(h, weight, bias, attention.w.weight[0], dtype)
        return attention_logits + attention.w.bias, logits.squeeze(1)


class ConjunctiveNetwork(ABMILNetwork):
    """Conjunctive pooling (Early et al., ICLR 2024): an instance must both be attended to and speak for a class.

    For a bag with instances x_j::

        h_j = encoder(x_j)                  (width,)
        a_j = sigmoid(attention(h_j))       a number
        logits = mean_j a_j head(h_j)       (outputs,)

    `explain` gives `a_j head(h_j)` as an instance's logits, and `a` as the attention, of shape (instances,).

    `shift` adds a constant `offset` to the logits at both levels. In the head's bias it would be multiplied by a, so
    that attending to an instance would count against a rare class.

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
    gated : bool
        Whether that layer has a sigmoid gate.
    """

    offset: Tensor | None

    def __init__(
        self, encoder: nn.Module, width: int, outputs: int = 1, attention_width: int = 128, gated: bool = True
    ) -> None:
        super().__init__(encoder, width, outputs, attention_width, gated)
        self.register_buffer("offset", None)

    def explain(self, bags: BagsLike) -> Explanation:
        bags = as_batch(bags)
        attention_logits, logits = self._logits(self.encoder(bags.x), bags.x.dtype)
        a = attention_logits.sigmoid()
        evidence = weighted(a, logits)
        if self.offset is not None:
            evidence = evidence + self.offset
        return Explanation(bag_mean(evidence, bags), evidence, a)

    def embed(self, bags: BagsLike) -> Embeddings:
        """A bag's embedding is `mean_j a_j h_j`."""
        bags = as_batch(bags)
        sums, h = super().embed(bags)
        return Embeddings(sums / bags.offsets.diff()[:, None], h)

    def shift(self, logits: Tensor) -> None:
        self.offset = logits.round()  # so that the folds of a data set have the same, and can share a stack

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *others: Any) -> None:
        """A network has an offset if the one whose state it takes had one."""
        offset = state_dict.get(f"{prefix}offset")
        self.offset = None if offset is None else torch.empty_like(self.head.bias)
        super()._load_from_state_dict(state_dict, prefix, *others)


def weighted(weights: Tensor, logits: Tensor) -> Tensor:
    """Logits of shape (instances,) or (instances, outputs), times weights of that shape or of shape (instances,)."""
    if weights.ndim != logits.ndim:
        weights = weights[:, None]
    return weights * logits
