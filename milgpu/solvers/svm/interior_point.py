"""A batched primal-dual interior-point method, in float64, for the SVMs on which SMO is slow.

It takes about twenty Cholesky factors of K plus a diagonal, however ill-conditioned K is. That is too much arithmetic
for a CPU, and little for a GPU with fast float64. The problem and its notation are those of `batch.py`. Each bound has
a *slack*, `beta - lo` or `hi - beta`, and a *multiplier*. Both stay positive while their products are driven to zero.

References
----------
Mehrotra, "On the implementation of a primal-dual interior point method", SIAM Journal on Optimization 2, 1992.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from milgpu.solvers.svm.batch import LEAST_RANGE, AnyGram, Batch

BLOCK = 256  # columns of a Cholesky factor that are computed at a time
MOST_STEPS = 50
TARGET = 0.9  # of the KKT gap to get below; the rest is left for the rounding of the certificate
TO_BOUNDARY = 0.995  # a step goes no more than this share of the way to a bound
SHORT_STEP = 0.2  # a predictor that can go less far than this is not trusted in full
RIDGE = 1e-15  # of the trace of K. It outweighs the rounding of a singular K; more would slow the last steps


def bytes_per_problem(n_rows: int) -> int:
    """What a problem takes of a batch in which up to `n_rows` rows train: K, its factor, and a few of their panels."""
    n = _whole_blocks(n_rows)
    return 8 * n * (2 * n + 8 * BLOCK)


def _whole_blocks(n_rows: int) -> int:
    return n_rows + -n_rows % BLOCK


@dataclass(frozen=True)
class Problems:
    """The rows that train in some SVM duals, in float64 on their device. A row with `lo = hi = 0` is padding.

    Attributes
    ----------
    K : tensor of shape (problems, n, n)
        Centred, which changes no solution and makes the lowered RBF kernel positive semi-definite.
    y, lo, hi : tensor of shape (problems, n)
    tol : tensor of shape (problems, 1)
    rows : list of int ndarray
        Where each problem's rows are in its `Batch`.
    """

    K: Tensor
    y: Tensor
    lo: Tensor
    hi: Tensor
    tol: Tensor
    rows: list[np.ndarray]

    @classmethod
    def of(cls, batches: Sequence[Batch], tols: Sequence[float], tile_entries: int) -> "Problems":
        """The problems of some batches, each batch with its tolerance. About `tile_entries` are computed at a time."""
        grams = [gram for batch in batches for gram in batch.grams]
        vectors = [own for batch in batches for own in np.stack([batch.y, batch.lo, batch.hi], 1)]
        rows = [np.flatnonzero(lo < hi) for _, lo, hi in vectors]
        n = _whole_blocks(max(map(len, rows)))
        padded = np.zeros((3, len(grams), n))
        indices = np.zeros((len(grams), n), np.int64)
        for problem, kept in enumerate(rows):
            padded[:, problem, : len(kept)] = vectors[problem][:, kept]
            indices[problem, : len(kept)] = kept
        tol = np.repeat(tols, [len(batch.y) for batch in batches])[:, None]

        device = grams[0].base.x.device
        K = torch.zeros((len(grams), n, n), dtype=torch.float64, device=device)
        for gram, matrix, index, size in zip(
            grams, K, torch.from_numpy(indices).to(device), map(len, rows), strict=True
        ):
            _fill_centred(matrix[:size, :size], gram, index[:size], tile_entries)
        y, lo, hi = torch.from_numpy(padded).to(device)
        return cls(K, y, lo, hi, torch.from_numpy(tol).to(device), rows)


def _fill_centred(matrix: Tensor, gram: AnyGram, index: Tensor, tile_entries: int) -> None:
    """Write `K[index][:, index]` into `matrix`, with the mean of those rows as the origin of feature space."""
    step = max(1, tile_entries // len(gram.base))
    for start in range(0, len(index), step):
        matrix[start : start + step] = gram.rows(index[start : start + step])[:, index]
    means = matrix.mean(0)
    shift = means - means.mean() / 2
    matrix.sub_(shift).sub_(shift[:, None])


class Result(NamedTuple):
    """What the method found.

    Attributes
    ----------
    beta : ndarray of shape (problems, n)
        Zero in a problem that is not solved.
    solved : bool ndarray of shape (problems,)
        Whether `beta` is feasible, and its KKT gap is below the tolerance.
    steps : int
        Of the slowest problem.
    """

    beta: np.ndarray
    solved: np.ndarray
    steps: int


def solve(problems: Problems, check: Callable[[], None] = lambda: None) -> Result:
    """Take steps until every problem is solved or has broken down, but no more than `MOST_STEPS`.

    The host waits for the device once in each step, and then calls `check`, which may raise to cancel the work.
    """
    point = _InteriorPoint(problems)
    found = torch.zeros_like(problems.y)
    solved = torch.zeros(len(found), dtype=torch.bool, device=found.device)
    target = problems.tol
    for steps in range(MOST_STEPS + 1):
        beta = point.beta()
        snapped = _snapped(beta, problems.lo, problems.hi, at_bound=point.multiplier > target / 4)
        products, snapped_products = (torch.stack([beta, snapped], 1) @ problems.K).unbind(1)
        target = _target(problems, products)
        is_new = _is_optimal(problems, snapped, problems.y - snapped_products, TARGET * target) & ~solved
        found = torch.where(is_new[:, None], snapped, found)
        solved |= is_new
        if steps == MOST_STEPS or (solved | products.isnan().any(1)).all():
            break
        check()
        point.step(beta, problems.y - products, moves=~solved[:, None])
    return Result(found.cpu().numpy(), solved.cpu().numpy(), steps)


def _snapped(beta: Tensor, lo: Tensor, hi: Tensor, at_bound: Tensor) -> Tensor:
    """`beta`, with the rows of the two masks `at_bound` on `lo` and `hi`. The others restore the sum, by their room."""
    beta = torch.where(at_bound[0], lo, torch.where(at_bound[1], hi, beta))
    room = torch.minimum(beta - lo, hi - beta)
    return beta - beta.sum(1, keepdim=True) * room / room.sum(1, keepdim=True).clamp_min(1e-300)


def _target(problems: Problems, scores: Tensor) -> Tensor:
    """The KKT gap to get below; see `LEAST_RANGE`. The scores are centred, so the padding's zeros lie among them."""
    score_range = scores.amax(1, keepdim=True) - scores.amin(1, keepdim=True)
    return problems.tol * score_range.clamp(LEAST_RANGE, 1.0)


def _is_optimal(problems: Problems, beta: Tensor, f: Tensor, target: Tensor) -> Tensor:
    """Whether each problem's `beta` is feasible, and its KKT gap below `target`."""
    top = f.masked_fill(beta >= problems.hi, -torch.inf).amax(1)
    bottom = f.masked_fill(beta <= problems.lo, torch.inf).amin(1)
    is_in_box = ((problems.lo <= beta) & (beta <= problems.hi)).all(1)
    sums_to_zero = beta.sum(1).abs() <= 1e-12 * beta.abs().sum(1)
    return is_in_box & sums_to_zero & (top - bottom < target[:, 0])


class _Move(NamedTuple):
    """A Newton direction, and the longest step along it that keeps the slacks and the multipliers positive."""

    slack: Tensor
    multiplier: Tensor
    bias: Tensor
    length: Tensor


class _InteriorPoint:
    """The iterate, which starts in the middle of the box.

    Attributes
    ----------
    slack, multiplier : tensor of shape (2, problems, n)
        Of the lower bounds, and of the upper ones. The padding's stay 1.
    bias : tensor of shape (problems, 1)
        The multiplier of `sum(beta) = 0`.
    """

    def __init__(self, problems: Problems) -> None:
        self.problems = problems
        self.trains = (problems.lo < problems.hi).double()
        self.n_bounds = 2 * self.trains.sum(1, keepdim=True)
        self.ridge = RIDGE * problems.K.diagonal(dim1=1, dim2=2).sum(1, keepdim=True)
        self.sign = torch.tensor([1.0, -1.0], dtype=torch.float64).to(problems.K.device)[:, None, None]
        self.slack = torch.stack([(problems.hi - problems.lo) / 2 + (1 - self.trains)] * 2)
        self.multiplier = torch.ones_like(self.slack)
        self.bias = torch.zeros_like(self.n_bounds)

    def beta(self) -> Tensor:
        """The coefficients, each from its smaller slack, which has more of its digits."""
        above_lo, below_hi = self.slack
        return torch.where(above_lo < below_hi, self.problems.lo + above_lo, self.problems.hi - below_hi) * self.trains

    def step(self, beta: Tensor, f: Tensor, moves: Tensor) -> None:
        """Take a step of Mehrotra's predictor and corrector from `beta`, whose residual is `f`, where `moves` says."""
        factor = _Factor(self.problems.K, (self.multiplier / self.slack).sum(0) + self.ridge)
        right_sides = torch.stack([(f - self.bias) * self.trains, self.trains], 2)
        unconstrained, of_ones = factor.solve(right_sides).unbind(2)
        predictor = self._move(beta, unconstrained, of_ones, goal=0.0)

        # The less the predictor would lower the products, the nearer the corrector keeps to the central path.
        mu = self._mean_product(self.slack, self.multiplier)
        predicted_mu = self._mean_product(
            self.slack + predictor.length * predictor.slack, self.multiplier + predictor.length * predictor.multiplier
        )
        # The second-order term is that of a whole step. After a short one it overshoots, and the iterates can cycle.
        weight = torch.where(predictor.length < SHORT_STEP, predictor.length, 1.0)
        goal = mu * (predicted_mu / mu) ** 3 - weight * predictor.slack * predictor.multiplier
        right_side = (f - self.bias + (self.sign * goal / self.slack).sum(0)) * self.trains
        corrector = self._move(beta, factor.solve(right_side[:, :, None])[:, :, 0], of_ones, goal)

        length = TO_BOUNDARY * corrector.length * moves
        self.slack = self.slack + length * corrector.slack
        self.multiplier = self.multiplier + length * corrector.multiplier
        self.bias = self.bias + length * corrector.bias

    def _mean_product(self, slack: Tensor, multiplier: Tensor) -> Tensor:
        return ((slack * multiplier).sum(0) * self.trains).sum(1, keepdim=True) / self.n_bounds

    def _move(self, beta: Tensor, unconstrained: Tensor, of_ones: Tensor, goal: Tensor | float) -> _Move:
        """The move towards `slack * multiplier = goal` and `sum(beta) = 0`.

        `unconstrained` is how `beta` would move with the bias fixed, and `of_ones` how far back for each unit of bias.
        """
        bias = (unconstrained + beta).sum(1, keepdim=True) / of_ones.sum(1, keepdim=True)
        slack = self.sign * (unconstrained - bias * of_ones)
        multiplier = ((goal - self.multiplier * slack) / self.slack - self.multiplier) * self.trains
        steepest = torch.maximum(-slack / self.slack, -multiplier / self.multiplier).amax((0, 2))[:, None]
        return _Move(slack, multiplier, bias, length=1 / steepest.clamp_min(TO_BOUNDARY))


class _Factor:
    """The Cholesky factors of `K + diag(d)`, by blocks, so that nearly all the work is in batched matrix products.

    Attributes
    ----------
    L : tensor of shape (problems, n, n)
        Only the blocks below the diagonal are set.
    inverses : dict from int to tensor of shape (problems, BLOCK, BLOCK)
        Those of the blocks on the diagonal, by their first row.
    """

    def __init__(self, K: Tensor, d: Tensor) -> None:
        self.L = L = torch.empty_like(K)
        self.inverses: dict[int, Tensor] = {}
        identity = torch.eye(BLOCK, dtype=K.dtype, device=K.device)
        for start in range(0, K.shape[1], BLOCK):
            stop = start + BLOCK
            panel = torch.baddbmm(K[:, start:, start:stop], L[:, start:, :start], L[:, start:stop, :start].mT, alpha=-1)
            panel[:, :BLOCK].diagonal(dim1=1, dim2=2).add_(d[:, start:stop])
            corner, _ = torch.linalg.cholesky_ex(panel[:, :BLOCK])  # a problem whose factor fails stays unsolved
            self.inverses[start] = torch.linalg.solve_triangular(corner, identity, upper=False)
            L[:, stop:, start:stop] = panel[:, BLOCK:] @ self.inverses[start].mT

    def solve(self, right_sides: Tensor) -> Tensor:
        """`(K + diag(d))^-1 right_sides`, of shape (problems, n, columns)."""
        x = right_sides.clone()
        for start, inverse in self.inverses.items():
            own = slice(start, start + BLOCK)
            x[:, own] = inverse @ torch.baddbmm(x[:, own], self.L[:, own, :start], x[:, :start], alpha=-1)
        for start, inverse in reversed(self.inverses.items()):
            own = slice(start, start + BLOCK)
            x[:, own] = inverse.mT @ torch.baddbmm(x[:, own], self.L[:, own.stop :, own].mT, x[:, own.stop :], alpha=-1)
        return x
