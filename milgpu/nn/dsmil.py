"""DSMIL: the dual-stream network."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from milgpu.core.bags import Bags, BagsLike, as_batch
from milgpu.core.segments import bag_argmax, bag_max, bag_softmax, bag_sum, per_instance
from milgpu.nn.network import Explanation, MILNetwork, widened


class _Streams(NamedTuple):
    max_logits: Tensor  # (bags, outputs), of the first stream
    pooled_logits: Tensor  # (bags, outputs), of the second
    instance_logits: Tensor  # (instances, outputs)
    attention: Tensor  # (instances, outputs)


class DSMILNetwork(MILNetwork):
    """The dual-stream network (Li, Li and Eliceiri, CVPR 2021).

    The first stream is the maximum of a linear instance classifier, `critic`. The instance m that attains it is a
    class's critical instance. The second stream weighs the embeddings by their similarity to that instance, and reads
    the sums of all classes with one linear map. For a bag with instances x_j, and each output c::

        h_j = encoder(x_j)                                  (width,)
        q_j = query(h_j)                                    (attention_width,)
        first_c = max_j critic_c(h_j), attained at m
        a_c = softmax_j(q_j . q_m / sqrt(attention_width))  (size,)
        second = head([sum_j a_cj h_j for each c])          (outputs,)
        logits = (first + second) / 2                       (outputs,)

    The training loss is the mean of the two streams' losses. `explain` gives `a` as the attention, of shape
    (instances,) for one output and else (instances, outputs).

    Parameters
    ----------
    encoder : Module
        From (instances, features) to embeddings of shape (instances, width).
    width : int
        Of the embeddings.
    outputs : int
        1 for two classes; else the number of classes.
    attention_width : int
        Of the queries.
    """

    def __init__(self, encoder: nn.Module, width: int, outputs: int = 1, attention_width: int = 128) -> None:
        super().__init__()
        self.encoder = encoder
        self.critic = nn.Linear(width, outputs)
        self.query = nn.Sequential(
            nn.Linear(width, attention_width), nn.ReLU(), nn.Linear(attention_width, attention_width), nn.Tanh()
        )
        self.head = BlockLinear(outputs * width, outputs)

    def explain(self, bags: BagsLike) -> Explanation:
        streams = self._streams(as_batch(bags))
        bag_logits = (streams.max_logits + streams.pooled_logits) / 2
        return Explanation(bag_logits.squeeze(1), streams.instance_logits.squeeze(1), streams.attention.squeeze(1))

    def losses(self, bags: Bags, y: Tensor) -> Tensor:
        streams = self._streams(bags)
        max_loss = self.target_loss(streams.max_logits.squeeze(1), y)
        pooled_loss = self.target_loss(streams.pooled_logits.squeeze(1), y)
        self.log("loss/max_stream", max_loss)
        self.log("loss/attention_stream", pooled_loss)
        return (max_loss + pooled_loss) / 2

    @torch.no_grad()
    def shift(self, logits: Tensor) -> None:
        self.critic.bias.add_(logits)
        self.head.bias.add_(logits)

    def _streams(self, bags: Bags) -> _Streams:
        h = self.encoder(bags.x)
        critic_logits = widened(self.critic(h))
        n_instances, outputs = critic_logits.shape
        q = self.query(h)
        max_logits = bag_max(critic_logits, bags)
        a = _attention(q, bag_argmax(critic_logits, bags), bags)

        # The head is linear, so it can come before the sums: added[j, o, c] is what h_j adds to output o through the
        # sum of class c. A sum's weights add up to 1, so the bias can come before it too.
        added = widened(self.head(h)).view(n_instances, outputs, outputs)
        pooled_logits = bag_sum((added * a[:, None]).sum(2), bags)
        instance_logits = (critic_logits + added.sum(2)) / 2
        return _Streams(max_logits, pooled_logits, instance_logits, a)


def _attention(q: Tensor, critical_rows: Tensor, bags: Bags) -> Tensor:
    """Weights of shape (instances, outputs), from queries (instances, d) and the critical rows (bags, outputs)."""
    n_instances, d = q.shape
    critical_q = q[critical_rows]  # (bags, outputs, d)
    if len(bags) <= d:  # a product with every bag's query is then smaller than a copy for each instance
        with_every_bag = (q @ critical_q.flatten(0, 1).T).view(n_instances, len(bags), -1)
        rows = torch.arange(n_instances, device=q.device)
        similarity = with_every_bag[rows, bags.index]
    else:
        similarity = (q[:, None] * per_instance(critical_q, bags)).sum(2)
    return bag_softmax(widened(similarity) / d**0.5, bags)


class BlockLinear(nn.Linear):
    """A linear layer whose input is several blocks of one width. It gives what `h` would add, as each of those.

    It maps (rows, width) to (rows, outputs * blocks). Each block's term has an equal share of the bias.
    """

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, *in_blocks(self.weight, self.bias, input.shape[-1]))


def in_blocks(weight: Tensor, bias: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The weight and the bias of the plain linear layer that equals a `BlockLinear` with blocks of `width` inputs.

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
