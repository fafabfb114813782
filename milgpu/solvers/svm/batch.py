"""A batch of SVM duals, and its solution.

With `beta = y * alpha`, a problem is

    minimise  beta' K beta / 2 - y' beta    subject to  lo <= beta <= hi,  sum(beta) = 0,

where a row's box is `[0, C]` if y = +1 and `[-C, 0]` if y = -1. The *residual* `f = y - K beta` is the negative
gradient. A row *can rise* if `beta < hi` and *can fall* if `beta > lo` (libsvm's I_up and I_low); it is *free* if it
can do both. `beta` is optimal when the *KKT gap*, `max(f | can rise) - min(f | can fall)`, is at most zero; like
libsvm, the solver stops below a tolerance. A row with C = 0 is held out, and `y - f + bias` is its score all the same.

The *certificate* of a solution is that it meets the constraints, and that its gap under the exact kernel is below that
tolerance. The gap alone proves nothing: a `beta` with another sum can be the optimum of another problem.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning

from milgpu.solvers.kernels import Gram
from milgpu.solvers.mixtures import MixedGram

AnyGram = Gram | MixedGram

SUM_ROUNDING = 1e-11  # how far from zero `sum(beta)` may be, as a share of `sum(|beta|)`

# The constants that both back ends use. numba freezes them into its cache: after a change, delete the `__pycache__`.
WIDTH = 256  # rows of a working set: its float32 block fits a core's L2 cache, and its vectors a few warps' registers
STEPS_PER_ROW = 20  # the most SMO steps of a round, per row of its working set
REDUCTION = 0.1  # a round ends once the KKT gap of its working set has fallen to this fraction
MOST_BASIC = 3000  # the most free rows for the CPU's active-set method, whose basis is a dense float64 matrix
# Under strong regularisation all scores lie within `tol` of each other, and their order would be noise. So the target
# gap is `tol` times the range of the scores, where that range is below 1, but no less than this fraction of `tol`.
LEAST_RANGE = 0.01


@dataclass(frozen=True)
class Batch:
    """SVM duals of n rows each. An array of indices gives the `Batch` of those problems.

    Parameters
    ----------
    grams : sequence of Gram or MixedGram
        One for each problem. A `Gram` has n points; a `MixedGram` makes its n rows from more.
    y : float64 ndarray of shape (problems, n)
        -1 or +1; with other margins, or for regression, any numbers.
    lo, hi : float64 ndarray of shape (problems, n)
        The bounds of `beta`.
    """

    grams: Sequence[AnyGram]
    y: np.ndarray
    lo: np.ndarray
    hi: np.ndarray

    def __getitem__(self, problems: np.ndarray) -> "Batch":
        return Batch([self.grams[p] for p in problems], self.y[problems], self.lo[problems], self.hi[problems])

    def by_base(self) -> dict[Gram, list[int]]:
        """The indices of the problems that share each Gram matrix of points."""
        groups: dict[Gram, list[int]] = {}
        for problem, gram in enumerate(self.grams):
            groups.setdefault(gram.base, []).append(problem)
        return groups

    def expand(self, beta: np.ndarray) -> np.ndarray:
        """The `(problems, points)` coefficients of the points, for `beta` of shape `(problems, n)`."""
        return np.stack([gram.expand(row) for gram, row in zip(self.grams, beta, strict=True)])

    def products(self, beta: np.ndarray, side: int | None = None) -> np.ndarray:
        """The exact `K expand(beta)`, of shape `(problems, points)`, from tiles of some side on the points' device."""
        result = self.expand(beta)
        for gram, problems in self.by_base().items():
            support = np.flatnonzero(result[problems].any(0))
            if len(support):
                coef = torch.from_numpy(result[problems][:, support]).to(gram.x.device)
                index = torch.from_numpy(support).to(gram.x.device)
                result[problems] = gram.product(coef, index, side).cpu().numpy()
        return result

    def residual(self, beta: np.ndarray, products: np.ndarray) -> np.ndarray:
        """The `(problems, n)` residual f, given the `(problems, points)` array `products = K expand(beta)`."""
        k_beta = [gram.contract(products[p], beta[p]) for p, gram in enumerate(self.grams)]
        return self.y - k_beta

    def gap(self, beta: np.ndarray, f: np.ndarray) -> np.ndarray:
        """The `(problems,)` KKT gaps, for `beta` and `f` of shape `(problems, n)`."""
        top = f.max(1, where=beta < self.hi, initial=-np.inf)
        bottom = f.min(1, where=beta > self.lo, initial=np.inf)
        return top - bottom


def is_feasible(beta: np.ndarray, lo: np.ndarray, hi: np.ndarray) -> np.ndarray:
    """Whether each problem's `beta` is within its box and sums to zero. The last axis is that of the rows."""
    is_in_box = ((lo <= beta) & (beta <= hi)).all(-1)
    return is_in_box & (np.abs(beta.sum(-1)) <= SUM_ROUNDING * np.abs(beta).sum(-1))


def feasible(start: np.ndarray, lo: np.ndarray, hi: np.ndarray) -> np.ndarray:
    """Make one problem's start feasible, whatever numbers it has.

    It is clipped to its box. Then the largest coefficients of the heavier class are zeroed until it sums to 0. Scaling
    that class down would stay nearer, but would take all its rows off their bounds, each at the cost of a step.

    Parameters
    ----------
    start, lo, hi : ndarray of shape (n,)

    Returns
    -------
    ndarray of shape (n,)
    """
    beta = np.clip(np.nan_to_num(start), lo, hi)
    excess = beta.sum()
    if abs(excess) <= 1e-13 * np.abs(beta).sum():
        return beta
    heavier = np.flatnonzero(beta * excess > 0)
    heavier = heavier[np.argsort(-np.abs(beta[heavier]), kind="stable")]
    sizes = np.abs(beta[heavier])
    removed_before = np.cumsum(sizes) - sizes
    beta[heavier] -= np.sign(excess) * np.clip(abs(excess) - removed_before, 0, sizes)
    return beta


@dataclass(frozen=True)
class SVMSolution:
    """The solutions of a batch. Everything is recomputed from `beta` and the exact float64 kernel.

    Attributes
    ----------
    beta : ndarray of shape (problems, n)
        The signed dual coefficients, `y * alpha`.
    bias : ndarray of shape (problems,)
    scores : ndarray of shape (problems, points)
        The decision value `K beta + bias` of each point, held-out ones included.
    objective : ndarray of shape (problems,)
        The dual objective that was minimised, `beta' K beta / 2 - y' beta`.
    gap : ndarray of shape (problems,)
        The KKT gap.
    converged : bool ndarray of shape (problems,)
        Whether `beta` is feasible, and the gap is below `tol`.
    """

    beta: np.ndarray
    bias: np.ndarray
    scores: np.ndarray
    objective: np.ndarray
    gap: np.ndarray
    converged: np.ndarray

    @classmethod
    def certify(cls, batch: Batch, beta: np.ndarray, products: np.ndarray, tol: float) -> "SVMSolution":
        """Complete the coefficients that a back end found, and check their certificate.

        Parameters
        ----------
        batch : Batch
        beta : ndarray of shape (problems, n)
        products : ndarray of shape (problems, points)
            The exact `K expand(beta)`.
        tol : float

        Returns
        -------
        SVMSolution
        """
        f = batch.residual(beta, products)
        gap = batch.gap(beta, f)
        rounding = 1e-9 * np.abs(beta).max(1, keepdims=True)  # a coefficient this near its bound is not free
        rising = np.where(beta < batch.hi - rounding, f, -1e300)
        falling = np.where(beta > batch.lo + rounding, f, 1e300)
        bias = bias_between(rising, falling)
        objective = -(beta * (batch.y + f - bias[:, None])).sum(1) / 2
        converged = is_feasible(beta, batch.lo, batch.hi) & (gap < tol)
        return cls(beta, bias, products + bias[:, None], objective, gap, converged)

    def warn_unless_converged(self, kind: str, tol: float) -> None:
        """Warn the caller's caller of the problems, "SVMs" or "SVRs", that failed their certificate."""
        if not self.converged.all():
            warnings.warn(
                f"{(~self.converged).sum()} of {len(self.beta)} {kind} stopped with an optimality gap of up to "
                f"{self.gap.max():.2g}, above tol={tol:g}; scale the features, or lower C or gamma",
                ConvergenceWarning,
                stacklevel=3,
            )


def bias_between(rising: np.ndarray, falling: np.ndarray) -> np.ndarray:
    """The mean slope of the free rows; without any, the middle of the interval that the KKT conditions allow.

    The arguments, of shape (problems, n), are the negative gradient as each row rises and as it falls. They are equal
    in a free row, and beyond all the others in a row that cannot move that way.
    """
    free = rising == falling
    mean_of_free = rising.sum(1, where=free) / np.maximum(free.sum(1), 1)
    return np.where(free.any(1), mean_of_free, (rising.max(1) + falling.min(1)) / 2)
