"""TransMIL, and the layers that it is made of."""

import math
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import conv2d, pad, scaled_dot_product_attention

from milgpu.core.bags import Bags, BagsLike, as_batch
from milgpu.nn.network import Embeddings, Explanation, MILNetwork, widened
from milgpu.nn.scorers import LinearScorer
from milgpu.runtime.caller import ProcessSetting
from milgpu.runtime.errors import InputError

SKIP_REACH = 16  # tokens on either side, in the convolution that carries values past the attention
# Not cuDNN, which some cards prefer: it plans anew for each shape, and every bag has another.
BACK_ENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
WITHOUT_CUDNN = ProcessSetting(partial(sdpa_kernel, BACK_ENDS))
INVERSE_STEPS = 6  # of the iteration for the pseudo-inverse
BLOCK = 4096  # instances that are scored, or given their sort key, at a time


class TransMILNetwork(MILNetwork):
    """TransMIL (Shao et al., NeurIPS 2021): a transformer over the instances of a bag.

    A class token and the embeddings pass two attention layers, with a positional convolution between them. For that
    convolution a bag is laid out as a square, filled up with its first instances::

        h = encoder(x), filled up to a square           (side^2, width)
        tokens = first([class token, h])                (1 + side^2, width)
        tokens[1:] = position(tokens[1:])
        logits = head(norm(last(tokens)[0]))            (outputs,)

    Bags of one size run together, and none is padded to fit another. `explain` gives as the attention, of shape
    (instances,), that of the class token in the last layer.

    Parameters
    ----------
    encoder : Module
        From (instances, features) to embeddings of shape (instances, width).
    width : int
        Of the embeddings; a multiple of `heads`.
    outputs : int
        1 for two classes; else the number of classes.
    heads : int
        The number of attention heads.
    landmarks : int
        Of the `NystromLayer`.
    ordered : bool
        Lay the instances out as they come, as in the paper, so that their order matters. Otherwise they are first
        sorted by a fixed function of their features.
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
        self.encoder = encoder
        self.ordered = ordered
        self.token = nn.Parameter(torch.randn(1, 1, width))
        self.first = NystromLayer(width, heads, landmarks)
        self.last = ClassTokenLayer(width, heads)
        self.position = PositionalConvolution(width)
        self.norm = nn.LayerNorm(width)
        self.head = LinearScorer(width, outputs)

    @torch.no_grad()
    def shift(self, logits: Tensor) -> None:
        self.head.bias.add_(logits)

    def forward(self, bags: BagsLike) -> Tensor:
        bags = as_batch(bags)
        tokens, _ = self._class_tokens(self.encoder(bags.x), bags)
        return widened(self.head(tokens))

    def explain(self, bags: BagsLike) -> Explanation:
        bags = as_batch(bags)
        h = self.encoder(bags.x)
        tokens, attention = self._class_tokens(h, bags)
        return Explanation(widened(self.head(tokens)), self._score_instances(h), attention)

    def embed(self, bags: BagsLike) -> Embeddings:
        """A bag's embedding is its class token, as the head takes it."""
        bags = as_batch(bags)
        h = self.encoder(bags.x)
        return Embeddings(self._class_tokens(h, bags)[0], h)

    def _class_tokens(self, h: Tensor, bags: Bags) -> tuple[Tensor, Tensor]:
        """The bags' last class tokens, and their attention to each instance in the last layer."""
        order = torch.arange(len(h), device=h.device) if self.ordered else _order_by_content(bags)
        sizes = bags.offsets.diff()
        by_size = sizes.argsort(stable=True)
        sides, counts = np.unique(np.ceil(np.sqrt(bags.sizes)).astype(np.int64), return_counts=True)
        tokens_by_size = []
        attention = widened(h.new_zeros(len(h)))
        for side, bag_indices in zip(sides.tolist(), by_size.split(counts.tolist()), strict=True):
            instance_in_cell = torch.arange(side**2, device=h.device) % sizes[bag_indices][:, None]
            rows = order[bags.offsets[bag_indices][:, None] + instance_in_cell]  # (bags of this side, side^2)
            tokens, weights = self._transform_squares(h[rows])
            tokens_by_size.append(tokens)
            # An instance that fills two cells gets the attention of both.
            attention.index_add_(0, rows.flatten(), weights.detach().flatten().to(attention.dtype))
        return torch.cat(tokens_by_size)[by_size.argsort()], attention

    def _score_instances(self, h: Tensor) -> Tensor:
        """The logits of each instance as a bag of one."""
        blocks = []
        for block in h.split(BLOCK):
            tokens, _ = self._transform_squares(block[:, None])
            blocks.append(widened(self.head(tokens)))
        return torch.cat(blocks)

    def _transform_squares(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """For `h` of shape (bags, side^2, width): the class tokens, and attention weights of shape (bags, side^2)."""
        class_token = self.token.expand(len(h), -1, -1).to(h.dtype)
        tokens = self.first(torch.cat([class_token, h], 1))
        tokens = torch.cat([tokens[:, :1], self.position(tokens[:, 1:])], 1)
        class_token, weights = self.last(tokens)
        return self.norm(class_token), weights


def _order_by_content(bags: Bags) -> Tensor:
    """The indices of the rows, with each bag's in an order that depends on their features alone."""
    feature_numbers = torch.arange(1, bags.n_features + 1, device=bags.device).double()
    direction = (feature_numbers**1.5).sin()  # fixed and irregular, so that different instances seldom tie
    keys = torch.cat([block.double() @ direction for block in bags.x.detach().split(BLOCK)])
    by_key = keys.argsort()
    return by_key[bags.index[by_key].argsort(stable=True)]


class PositionalConvolution(nn.Module):
    """TransMIL's position encoding (PPEG): the identity plus depthwise convolutions of sizes 7, 5 and 3.

    The three kernels are added, so that they run as one convolution.

    Parameters
    ----------
    width : int
        Of the tokens.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.wide = nn.Conv2d(width, width, 7, groups=width)
        self.middle = nn.Conv2d(width, width, 5, groups=width)
        self.narrow = nn.Conv2d(width, width, 3, groups=width)

    def forward(self, h: Tensor) -> Tensor:
        """Tokens of shape (bags, side^2, width), taken as a square grid, to new ones of the same shape."""
        side = math.isqrt(h.shape[1])
        reach = min(3, side - 1)  # the rest of the kernel would meet only padding
        kernel = self.wide.weight + pad(self.middle.weight, [1] * 4) + pad(self.narrow.weight, [2] * 4)
        kernel = kernel[:, :, 3 - reach : 4 + reach, 3 - reach : 4 + reach]
        # The sum of a stack would give the three biases one gradient tensor, to which each micro-batch adds thrice.
        bias = self.wide.bias + self.middle.bias + self.narrow.bias  # type: ignore[operator]
        grid = h.unflatten(1, (side, side)).permute(0, 3, 1, 2)  # (bags, width, side, side)
        return h + _depthwise(grid, kernel, bias, (reach, reach)).flatten(2).mT


class _Layer(nn.Module):
    """The weights of a self-attention layer, whose values also reach its output through a convolution, `skip`."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.q = nn.Linear(width, width, bias=False)
        self.k = nn.Linear(width, width, bias=False)
        self.v = nn.Linear(width, width, bias=False)
        self.skip = nn.Conv2d(heads, heads, (2 * SKIP_REACH + 1, 1), groups=heads, bias=False)
        self.out = nn.Linear(width, width)

    def _split_heads(self, tokens: Tensor) -> Tensor:
        """From (bags, tokens, width) to (bags, heads, tokens, d)."""
        return tokens.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def _convolve_values(self, v: Tensor) -> Tensor:
        reach = min(SKIP_REACH, v.shape[2] - 1)  # the rest of the kernel would meet only padding
        kernel = self.skip.weight[:, :, SKIP_REACH - reach : SKIP_REACH + reach + 1]
        return _depthwise(v, kernel, None, (reach, 0))


class NystromLayer(_Layer):
    """Residual self-attention by the Nystrom approximation (Xiong et al., AAAI 2021).

    With `S(a, b) = softmax(a b' / sqrt(d))`, and landmarks Q and K that are means over runs of queries q and keys k::

        S(q, k) v  ~  S(q, K) pinv(S(Q, K)) S(Q, k) v

    Parameters
    ----------
    width : int
        Of the tokens.
    heads : int
        The number of attention heads, each of width `d = width / heads`.
    landmarks : int
        Attention is exact up to twice this many tokens, and linear in time and memory beyond.
    """

    def __init__(self, width: int, heads: int, landmarks: int) -> None:
        super().__init__(width, heads)
        self.landmarks = landmarks

    def forward(self, tokens: Tensor) -> Tensor:
        """Tokens of shape (bags, tokens, width) to new ones of the same shape."""
        normed = self.norm(tokens)
        q = self._split_heads(self.q(normed))
        k = self._split_heads(self.k(normed))
        v = self._split_heads(self.v(normed))
        is_short = tokens.shape[1] <= 2 * self.landmarks
        attended = _attend(q, k, v) if is_short else self._approximate_attention(normed, q, k, v)
        heads_joined = (attended + self._convolve_values(v)).transpose(1, 2).flatten(2)
        return tokens + self.out(heads_joined)

    def _approximate_attention(self, normed: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        d = q.shape[3]
        means = _means_of_runs(normed, self.landmarks)  # the mean of some queries is the query of their tokens' mean
        landmark_q = self._split_heads(self.q(means))
        landmark_k = self._split_heads(self.k(means))
        landmark_v = _attend(landmark_q, k, v)
        half_precision = q.dtype.itemsize < 4  # too coarse for the pseudo-inverse
        with torch.autocast(q.device.type, enabled=False) if half_precision else nullcontext():
            among_landmarks = (widened(landmark_q) @ widened(landmark_k).mT / d**0.5).softmax(3)
            landmark_v = _pseudo_inverse(among_landmarks) @ widened(landmark_v)
        return _attend(q, landmark_k, landmark_v.to(q.dtype))


class ClassTokenLayer(_Layer):
    """The same layer as `NystromLayer`, for the class token alone. With one query, exact attention is the cheaper.

    Parameters
    ----------
    width : int
        Of the tokens.
    heads : int
        The number of attention heads.
    """

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Let the class token attend to all tokens.

        Parameters
        ----------
        tokens : tensor of shape (bags, tokens, width)
            The class token comes first.

        Returns
        -------
        class_token : tensor of shape (bags, width)
        attention : tensor of shape (bags, tokens - 1)
            To the other tokens: scaled to sum to 1, and averaged over the heads.
        """
        normed = self.norm(tokens)
        q = self._split_heads(self.q(normed[:, :1]))
        k = self._split_heads(self.k(normed))
        v = self._split_heads(self.v(normed))
        logits = widened(q @ k.mT) / q.shape[3] ** 0.5  # (bags, heads, 1, tokens)
        attended = logits.softmax(3).to(v.dtype) @ v
        within_reach = v[:, :, : SKIP_REACH + 1]
        convolved = self._convolve_values(within_reach)[:, :, :1]
        class_token = tokens[:, 0] + self.out((attended + convolved).flatten(1))
        attention = logits[:, :, 0, 1:].softmax(2).mean(1)
        return class_token, attention


def _means_of_runs(tokens: Tensor, count: int) -> Tensor:
    """From (bags, tokens, width) to (bags, count, width), as torch's adaptive average pooling.

    On a GPU that pooling has no deterministic gradient, and a product has.
    """
    n_tokens = tokens.shape[1]
    runs = torch.arange(count, device=tokens.device)[:, None]
    starts = runs * n_tokens // count
    ends = ((runs + 1) * n_tokens + count - 1) // count
    positions = torch.arange(n_tokens, device=tokens.device)
    is_in_run = (starts <= positions) & (positions < ends)
    return is_in_run.to(tokens.dtype) @ tokens / (ends - starts)


def _depthwise(x: Tensor, kernel: Tensor, bias: Tensor | None, padding: tuple[int, int]) -> Tensor:
    """Convolve each channel of `x`, of shape (bags, channels, height, width), with its own kernel.

    On a GPU torch gives channels-last tensors to cuDNN, which plans for about half a second for each new shape. It
    keeps contiguous ones for its own kernels, which need no plan. A clone also settles the strides of axes of length 1.
    """
    if x.device.type != "cpu":
        x = x.clone(memory_format=torch.contiguous_format)
        kernel = kernel.clone(memory_format=torch.contiguous_format)
    return conv2d(x, kernel, bias, padding=padding, groups=len(kernel))


def _pseudo_inverse(a: Tensor) -> Tensor:
    """The iteration of Razavi et al., started for each matrix by itself, so that no bag affects another."""
    eye = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    z = a.mT / a.sum(-2, keepdim=True).amax(-1, keepdim=True)
    for _ in range(INVERSE_STEPS):
        az = a @ z
        z = z @ (13 * eye - az @ (15 * eye - az @ (7 * eye - az))) / 4
    return z


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.device.type == "cpu":
        return scaled_dot_product_attention(q, k, v)
    with sdpa_kernel(BACK_ENDS) if torch.compiler.is_compiling() else WITHOUT_CUDNN:  # a lock cannot be compiled
        return scaled_dot_product_attention(q, k, v)
