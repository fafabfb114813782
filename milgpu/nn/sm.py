"""Attention over embeddings that are first smoothed over the instances' positions."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from milgpu.core.bags import Bags, BagsLike, as_batch
from milgpu.core.neighbours import Neighbours, check_coords
from milgpu.core.segments import bag_softmax, bag_sum
from milgpu.nn.attention import ABMILNetwork, weighted
from milgpu.nn.network import Embeddings, Explanation, weighted_sums, widened


class SmMILNetwork(ABMILNetwork):
    """Attention with the smooth operator Sm (Castro-Macías, Morales-Álvarez, Wu, Molina and Katsaggelos, NeurIPS 2024).

    Neighbouring instances tend to share their label, so each embedding is mixed with its neighbours'. The matrix A
    gives an instance the mean over its neighbours, which `core.neighbours` finds from the bags' `coords`::

        U = encoder(X)                                          (size, width)
        G = (1 - alpha) U + alpha A G, `steps` times from U     (size, width)
        a = softmax_j(attention(g_j))                           (size,)
        logits = head(sum_j a_j g_j)                            (outputs,)

    alpha is learned, from 0.5. An instance's logits are `head(g_j)`. They are those in its place among its neighbours,
    and not those of a bag of one.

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
        Whether the attention has a sigmoid gate.
    steps : int
        Of the smoothing. Each reaches one neighbour farther.
    """

    def __init__(
        self,
        encoder: nn.Module,
        width: int,
        outputs: int = 1,
        attention_width: int = 128,
        gated: bool = True,
        steps: int = 10,
    ) -> None:
        super().__init__(encoder, width, outputs, attention_width, gated)
        self.steps = steps
        self.alpha_logit = nn.Parameter(torch.zeros(1))
        self._neighbours = Neighbours()

    def explain(self, bags: BagsLike) -> Explanation:
        bags = as_batch(bags)
        attention_logits, logits = self._logits(self._smoothed(bags), bags.x.dtype)
        a = bag_softmax(attention_logits, bags)
        return Explanation(bag_sum(weighted(a, logits), bags), logits, a)

    def embed(self, bags: BagsLike) -> Embeddings:
        """An instance's embedding is the smoothed one."""
        bags = as_batch(bags)
        g = self._smoothed(bags)
        return Embeddings(weighted_sums(g, bag_softmax(self.attention(g), bags), bags), g)

    def _smoothed(self, bags: Bags) -> Tensor:
        """G, as a polynomial in A with the coefficients `(1 - alpha) alpha^k` and last `alpha^steps`."""
        check_coords(bags, "SmMIL")
        alpha = self.alpha_logit.sigmoid()
        self.log("smoothing", alpha)
        powers = alpha ** torch.arange(self.steps + 1, device=alpha.device)
        coefficients = torch.cat([(1 - alpha) * powers[:-1], powers[-1:]])
        means = self._neighbours.means(bags, remember=self.training)
        return _Polynomial.apply(widened(self.encoder(bags.x)), coefficients, means)


class _Rows(NamedTuple):
    """A sparse matrix on a device. Its product is a weighted lookup, whose sums have a fixed order on every device."""

    columns: Tensor
    starts: Tensor
    values: Tensor

    @classmethod
    def of(cls, matrix: scipy.sparse.csr_array, like: Tensor) -> "_Rows":
        integers = torch.from_numpy(np.concatenate([matrix.indices, matrix.indptr[:-1]])).to(like.device)
        return cls(integers[: matrix.nnz], integers[matrix.nnz :], torch.from_numpy(matrix.data).to(like))

    def times(self, x: Tensor) -> Tensor:
        return nn.functional.embedding_bag(self.columns, x, self.starts, mode="sum", per_sample_weights=self.values)


class _Polynomial(torch.autograd.Function):
    """`sum_k c_k A^k U` for a sparse A. Unlike autograd's form, it keeps none of the terms for the backward pass."""

    @staticmethod
    def forward(ctx: Any, u: Tensor, coefficients: Tensor, matrix: scipy.sparse.csr_array) -> Tensor:
        ctx.save_for_backward(u, coefficients)
        ctx.matrix = matrix
        rows = _Rows.of(matrix, u)
        term = u.detach()
        total = coefficients[0] * term
        for coefficient in coefficients[1:]:
            term = rows.times(term)
            total.addcmul_(term, coefficient)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        u, coefficients = ctx.saved_tensors
        rows = _Rows.of(ctx.matrix.T.tocsr(), u)
        term = grad.contiguous()
        grad_u = coefficients[0] * term
        grad_coefficients = [term.flatten() @ u.flatten()]
        for coefficient in coefficients[1:]:
            term = rows.times(term)
            grad_u.addcmul_(term, coefficient)
            grad_coefficients.append(term.flatten() @ u.flatten())
        return grad_u, torch.stack(grad_coefficients), None
