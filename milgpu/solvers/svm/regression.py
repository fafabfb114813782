"""Epsilon-SVR on the batched solver, with the same n-by-n matrices as a classifier has.

The dual is

    minimise  beta' K beta / 2 - y' beta + epsilon |beta|_1    subject to  -C <= beta <= C,  sum(beta) = 0.

libsvm splits each coefficient in two, which makes the matrix four times as large, and singular. Here each row is given
a *side* instead: once its sign is fixed, the problem is that of `batch.py`, with `y - side epsilon` in place of the
labels. A row whose coefficient is zero may change sides at no cost. So each round solves that problem from the last
solution, and moves those rows to the side of their residual. The objective falls in every round.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from milgpu.solvers.kernels import Gram
from milgpu.solvers.svm import check_kernels, matrices_that_fit, solve_batch
from milgpu.solvers.svm.batch import Batch, SVMSolution, bias_between, feasible, is_feasible

MOST_ROUNDS = 200
FIRST_TOL = 0.1  # while many rows still change sides, a rough solution serves as well
TIGHTENING = 0.1  # of a round's tolerance, against the gap that is left


def solve_svr(
    grams: Sequence[Gram],
    y: np.ndarray,
    C: np.ndarray,
    epsilon: np.ndarray,
    *,
    start: np.ndarray | None = None,
    tol: float = 1e-3,
    cache: dict[Any, Any] | None = None,
) -> SVMSolution:
    """Solve one epsilon-SVR for each entry of `grams`, on the device of their points.

    Parameters
    ----------
    grams : sequence of Gram
        One for each problem, all of n rows. Problems whose entries are equal share their matrix.
    y, C : ndarray of shape (problems, n)
        The values to predict, and the cost of each row's slack. A cost of zero holds a row out.
    epsilon : ndarray of shape (problems,)
        An error up to this is free.
    start : ndarray of shape (problems, n), optional
        A warm start for `beta`. It need not be feasible.
    tol : float, default 1e-3
        The KKT gap to get below, as in libsvm.
    cache : dict, optional
        As in `solve_svm`.

    Returns
    -------
    SVMSolution
    """
    check_kernels(grams)
    duals = _Duals(grams, y, C, epsilon[:, None], start)
    distinct = list(dict.fromkeys(grams))
    at_once = matrices_that_fit(len(grams[0]), grams[0].x.device)
    for first in range(0, len(distinct), at_once):
        chosen = np.flatnonzero([gram in distinct[first : first + at_once] for gram in grams])
        duals.solve(chosen, tol, {} if cache is None else cache)
    solution = duals.solution(tol)
    solution.warn_unless_converged("SVRs", tol)
    return solution


class _Duals:
    """The problems and their state. Every array has a row for each problem."""

    def __init__(
        self, grams: Sequence[Gram], y: np.ndarray, C: np.ndarray, epsilon: np.ndarray, start: np.ndarray | None
    ) -> None:
        self.grams = grams
        self.y = y
        self.C = C
        self.epsilon = epsilon
        self.beta = np.zeros_like(y)
        if start is not None:
            self.beta = np.stack([feasible(guess, -costs, costs) for guess, costs in zip(start, C, strict=True)])
        self.products = np.zeros_like(y)
        mean = np.average(y, axis=1, weights=C, keepdims=True)
        self.side = np.where(np.where(self.beta == 0, y - mean, self.beta) > 0, 1.0, -1.0)

    def solve(self, active: np.ndarray, tol: float, cache: dict[Any, Any]) -> None:
        """Solve the problems at some indices."""
        round_tol = max(tol, FIRST_TOL)
        for _ in range(MOST_ROUNDS):
            side = self.side[active]
            bounds = side * self.C[active]
            batch = Batch(
                [self.grams[p] for p in active],
                self.y[active] - side * self.epsilon[active],
                lo=np.minimum(bounds, 0),
                hi=np.maximum(bounds, 0),
            )
            self.beta[active], self.products[active] = solve_batch(batch, self.beta[active], round_tol, None, cache)
            changed = self._change_sides(active)
            gaps = self._gaps(active)
            # With no side to change and no tolerance to tighten, another round would only repeat this one.
            goes_on = (gaps >= tol) & (changed | (round_tol > tol))
            active = active[goes_on]
            if not len(active):
                return
            round_tol = max(tol, min(round_tol / 2, TIGHTENING * float(gaps[goes_on].min())))

    def _slopes(self, problems: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The negative gradient as each row rises, and as it falls. It is -inf and inf for one that cannot."""
        beta = self.beta[problems]
        C = self.C[problems]
        epsilon = self.epsilon[problems]
        f = self.y[problems] - self.products[problems]
        rounding = 1e-12 * np.abs(beta).max(1, keepdims=True)
        rising = np.where(beta < -rounding, f + epsilon, f - epsilon)
        falling = np.where(beta > rounding, f - epsilon, f + epsilon)
        can_rise = beta < C - rounding
        can_fall = beta > rounding - C
        return np.where(can_rise, rising, -np.inf), np.where(can_fall, falling, np.inf)

    def _gaps(self, problems: np.ndarray) -> np.ndarray:
        rising, falling = self._slopes(problems)
        return rising.max(1) - falling.min(1)

    def _change_sides(self, problems: np.ndarray) -> np.ndarray:
        """Move the rows at zero to the side of their residual, and say in which problems any has moved."""
        beta = self.beta[problems]
        rising, falling = self._slopes(problems)
        residual = self.y[problems] - self.products[problems] - bias_between(rising, falling)[:, None]
        wanted = np.where(residual > 0, 1.0, -1.0)
        each = np.arange(len(problems))
        wanted[each, rising.argmax(1)] = 1.0  # the pair that violates most can then move, whatever the bias
        wanted[each, falling.argmin(1)] = -1.0
        at_zero = np.abs(beta) <= 1e-12 * np.abs(beta).max(1, keepdims=True)
        moves = at_zero & (self.C[problems] > 0) & (wanted != self.side[problems])
        self.side[problems] = np.where(moves, wanted, self.side[problems])
        self.beta[problems] = np.where(moves, 0.0, beta)
        return moves.any(1)

    def solution(self, tol: float) -> SVMSolution:
        everything = np.arange(len(self.y))
        bias = bias_between(*self._slopes(everything))
        gap = self._gaps(everything)
        objective = (self.beta * (self.products / 2 - self.y) + self.epsilon * np.abs(self.beta)).sum(1)
        converged = is_feasible(self.beta, -self.C, self.C) & (gap < tol)
        return SVMSolution(self.beta, bias, self.products + bias[:, None], objective, gap, converged)
