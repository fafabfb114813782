"""A batch of SVM duals, and its solution.

With `beta = y * alpha`, a problem is

    minimise  beta' K beta / 2 - y' beta    subject to  lo <= beta <= hi,  sum(beta) = 0,

where a row's box is `[0, C]` if y = +1 and `[-C, 0]` if y = -1. The residual `f = y - K beta` is optimal when the
*gap*, `max(f | beta < hi) - min(f | beta > lo)`, is at most zero; like libsvm, the solver stops below a tolerance.
A row with C = 0 is held out, and `y - f + bias` is its score all the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from milgpu.solvers.kernels import Gram
from milgpu.solvers.mixtures import MixedGram

AnyGram = Gram | MixedGram


@dataclass(frozen=True)
class Batch:
    """Problems with one Gram matrix each; every array is float64 of shape `(problems, n)`."""

    grams: Sequence[AnyGram]
    y: np.ndarray
    lo: np.ndarray
    hi: np.ndarray

    def __getitem__(self, problems: np.ndarray) -> "Batch":
        return Batch([self.grams[p] for p in problems], self.y[problems], self.lo[problems], self.hi[problems])

    def by_base(self) -> dict[Gram, list[int]]:
        """The problems that share each matrix of points."""
        groups: dict[Gram, list[int]] = {}
        for problem, gram in enumerate(self.grams):
            groups.setdefault(gram.base, []).append(problem)
        return groups

    def expand(self, beta: np.ndarray) -> np.ndarray:
        return np.stack([gram.expand(row) for gram, row in zip(self.grams, beta, strict=True)])

    def residual(self, beta: np.ndarray, products: np.ndarray) -> np.ndarray:
        """f, from `products = K expand(beta)`."""
        return self.y - [gram.contract(*rows) for gram, *rows in zip(self.grams, products, beta, strict=True)]

    def extremes(self, beta: np.ndarray, f: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return f.max(1, where=beta < self.hi, initial=-np.inf), f.min(1, where=beta > self.lo, initial=np.inf)

    def gap(self, beta: np.ndarray, f: np.ndarray) -> np.ndarray:
        top, bottom = self.extremes(beta, f)
        return top - bottom


def feasible(start: np.ndarray, lo: np.ndarray, hi: np.ndarray) -> np.ndarray:
    """Clip one problem's `start` to its box, then zero the largest coefficients of the heavier side until it sums to 0.

    Scaling that side down would be nearer, but would take all its rows off their bounds, each at the cost of a step.
    """
    beta = np.clip(start, lo, hi)
    excess = beta.sum()
    if abs(excess) <= 1e-13 * np.abs(beta).sum():
        return beta
    side = np.flatnonzero(beta * excess > 0)
    side = side[np.argsort(-np.abs(beta[side]), kind="stable")]
    sizes = np.abs(beta[side])
    beta[side] -= np.sign(excess) * np.clip(abs(excess) - (np.cumsum(sizes) - sizes), 0, sizes)
    return beta


@dataclass(frozen=True)
class SVMSolution:
    """One entry, or one row, for each problem. All of it is recomputed from `beta` and the exact float64 kernel."""

    beta: np.ndarray  # (problems, n)
    bias: np.ndarray
    scores: np.ndarray  # (problems, points): K beta + bias, held-out rows included
    objective: np.ndarray
    gap: np.ndarray
    converged: np.ndarray

    @classmethod
    def certify(cls, batch: Batch, beta: np.ndarray, products: np.ndarray, tol: float) -> "SVMSolution":
        f = batch.residual(beta, products)
        top, bottom = batch.extremes(beta, f)
        # A coefficient within rounding of its bound says nothing about the bias.
        slack = 1e-9 * np.abs(beta).max(1, keepdims=True)
        rises, falls = beta < batch.hi - slack, beta > batch.lo + slack
        free = rises & falls
        middle = (f.max(1, where=rises, initial=-1e300) + f.min(1, where=falls, initial=1e300)) / 2
        bias = np.where(free.any(1), f.sum(1, where=free) / np.maximum(free.sum(1), 1), middle)
        objective = -(beta * (batch.y + f - bias[:, None])).sum(1) / 2
        return cls(beta, bias, products + bias[:, None], objective, top - bottom, top - bottom < tol)
