"""TransMIL (Shao et al., NeurIPS 2021), on Nystrom attention (Xiong et al., AAAI 2021)."""

import math
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, conv2d, pad, scaled_dot_product_attention

from milgpu.core.bags import Bags, BagsLike, as_bags
from milgpu.nn.network import Explanation, MILNetwork, widened
from milgpu.nn.scorers import LinearScorer
from milgpu.runtime.errors import InputError

SKIP_REACH = 16  # tokens on either side, in the convolution that carries values past the attention
INVERSE_STEPS = 6
BLOCK = 4096  # rows


class TransMILNetwork(MILNetwork):
    """A class token and the embeddings pass two attention layers, with a positional convolution between them.

    For that convolution a bag is laid out as a square, filled up with its first instances. With `ordered`, they are
    laid out as they come, as in the paper, so that their order matters. Otherwise they are first sorted by a fixed
    function of their features. Bags of one size run together, and none is padded to fit another.
    """

    def __init__(
        self,
        encoder: nn.Module,
        width: int,
        outputs: int = 1,
        heads: int = 8,
        landmarks: int = 128,
        ordered: bool = False,
    ) -> None:
        super().__init__()
        if width % heads:
            raise InputError(f"the width of the embeddings, {width}, must be a multiple of heads={heads}")
        self.encoder, self.ordered = encoder, ordered
        self.token = nn.Parameter(torch.randn(1, 1, width))
        self.first, self.last = NystromLayer(width, heads, landmarks), ClassTokenLayer(width, heads)
        self.position = PositionalConvolution(width)
        self.norm, self.head = nn.LayerNorm(width), LinearScorer(width, outputs)

    def forward(self, bags: BagsLike) -> Tensor:
        bags = as_bags(bags)
        return self._bags(self.encoder(bags.x), bags)[0]

    def explain(self, bags: BagsLike) -> Explanation:
        bags = as_bags(bags)
        h = self.encoder(bags.x)
        logits, attention = self._bags(h, bags)
        return Explanation(logits, torch.cat([self._squares(part[:, None])[0] for part in h.split(BLOCK)]), attention)

    def _bags(self, h: Tensor, bags: Bags) -> tuple[Tensor, Tensor]:
        """The logits, and the class token's attention to each instance in the last layer."""
        order = torch.arange(len(h), device=h.device) if self.ordered else _by_content(bags)
        by_size = bags.offsets.diff().argsort(stable=True)
        sizes, counts = np.unique(bags.sizes, return_counts=True)
        logits, attention = [], widened(h.new_zeros(len(h)))
        for size, chosen in zip(sizes.tolist(), by_size.split(counts.tolist()), strict=True):
            cells = torch.arange(math.ceil(size**0.5) ** 2, device=h.device) % size
            rows = order[bags.offsets[chosen][:, None] + cells]
            own, weights = self._squares(h[rows])
            logits.append(own)
            attention.index_add_(0, rows.flatten(), weights.detach().flatten().to(attention.dtype))
        return torch.cat(logits)[by_size.argsort()], attention

    def _squares(self, h: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.first(torch.cat([self.token.expand(len(h), -1, -1).to(h.dtype), h], 1))
        token, weights = self.last(torch.cat([tokens[:, :1], self.position(tokens[:, 1:])], 1))
        return widened(self.head(self.norm(token))), weights


def _by_content(bags: Bags) -> Tensor:
    """The rows, with each bag's in an order that depends on their features alone."""
    direction = (torch.arange(1, bags.n_features + 1, device=bags.device).double() ** 1.5).sin()
    order = torch.cat([part.double() @ direction for part in bags.x.detach().split(BLOCK)]).argsort()
    return order[bags.index[order].argsort(stable=True)]


class PositionalConvolution(nn.Module):
    """The identity plus depthwise convolutions of sizes 7, 5 and 3, run as one, on `(bags, side^2, width)`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.wide, self.middle, self.narrow = (nn.Conv2d(width, width, size, groups=width) for size in (7, 5, 3))

    def forward(self, h: Tensor) -> Tensor:
        side, width = math.isqrt(h.shape[1]), h.shape[2]
        reach = min(3, side - 1)  # the rest of the kernel would meet only padding
        kernel = self.wide.weight + pad(self.middle.weight, [1] * 4) + pad(self.narrow.weight, [2] * 4)
        kernel = kernel[:, :, 3 - reach : 4 + reach, 3 - reach : 4 + reach]
        bias = torch.stack([part.bias for part in (self.wide, self.middle, self.narrow)]).sum(0)  # type: ignore[misc]
        grid = h.unflatten(1, (side, side)).permute(0, 3, 1, 2)
        return h + conv2d(grid, kernel, bias, padding=reach, groups=width).flatten(2).mT


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.q, self.k, self.v = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.skip = nn.Conv2d(heads, heads, (2 * SKIP_REACH + 1, 1), groups=heads, bias=False)
        self.out = nn.Linear(width, width)

    def _split(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(2, (self.heads, -1)).transpose(1, 2)  # (bags, heads, tokens, d)

    def _skipped(self, v: Tensor) -> Tensor:
        reach = min(SKIP_REACH, v.shape[2] - 1)
        kernel = self.skip.weight[:, :, SKIP_REACH - reach : SKIP_REACH + reach + 1]
        return conv2d(v, kernel, padding=(reach, 0), groups=self.heads)


class NystromLayer(_Layer):
    """Residual self-attention: exact up to twice `landmarks` tokens, and linear in time and memory beyond."""

    def __init__(self, width: int, heads: int, landmarks: int) -> None:
        super().__init__(width, heads)
        self.landmarks = landmarks

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.norm(tokens)
        q, k, v = (self._split(linear(normed)) for linear in (self.q, self.k, self.v))
        if tokens.shape[1] <= 2 * self.landmarks:
            mixed = scaled_dot_product_attention(q, k, v)
        else:
            few_q, few_k = (adaptive_avg_pool2d(part, (self.landmarks, q.shape[3])) for part in (q, k))
            gathered = scaled_dot_product_attention(few_q, k, v)
            with torch.autocast(q.device.type, enabled=False) if q.dtype.itemsize < 4 else nullcontext():
                core = (widened(few_q) @ widened(few_k).mT / q.shape[3] ** 0.5).softmax(3)
                gathered = _pseudo_inverse(core) @ widened(gathered)
            mixed = scaled_dot_product_attention(q, few_k, gathered.to(q.dtype))
        return tokens + self.out((mixed + self._skipped(v)).transpose(1, 2).flatten(2))


class ClassTokenLayer(_Layer):
    """The same layer for the class token alone. With one query, exact attention is cheaper than Nystrom's."""

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The token, and its attention to the others: the mean over the heads, scaled to sum to 1."""
        normed = self.norm(tokens)
        q, k, v = self._split(self.q(normed[:, :1])), self._split(self.k(normed)), self._split(self.v(normed))
        logits = widened(q @ k.mT) / q.shape[3] ** 0.5
        mixed = logits.softmax(3).to(v.dtype) @ v + self._skipped(v[:, :, : SKIP_REACH + 1])[:, :, :1]
        return tokens[:, 0] + self.out(mixed.flatten(1)), logits[:, :, 0, 1:].softmax(2).mean(1)


def _pseudo_inverse(a: Tensor) -> Tensor:
    """The iteration of Razavi et al., started for each matrix by itself, so that no bag affects another."""
    eye = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    z = a.mT / a.sum(-2, keepdim=True).amax(-1, keepdim=True)
    for _ in range(INVERSE_STEPS):
        az = a @ z
        z = z @ (13 * eye - az @ (15 * eye - az @ (7 * eye - az))) / 4
    return z
