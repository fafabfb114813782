"""Warm starts along a ladder of penalties that does not depend on the batch.

Each fold has rungs, from a strong penalty to ever weaker ones, which its own training bags fix. A problem descends to
the optimum of each rung in turn as far as the rung nearest to its penalty, and from there to its own. It does just the
same when it is alone, so in a loss that is not convex it ends at the same local optimum. A batch only saves work: the
problems of a fold walk as one until they part.

Nobody waits: the walkers that leave a rung join the next evaluation, wherever the others are.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from milgpu.runtime.monitor import Advance
from milgpu.solvers.logistic.descent import EPS, Descent, Plan
from milgpu.solvers.logistic.hessians import feature_moments, inverse_hessians, uncorrelated_inverses
from milgpu.solvers.logistic.problems import LogisticResult, Problems

RATIO = 5.0  # of the penalties of neighbouring rungs
MOST_RUNGS = 16
ROUND_UP = 0.47  # about a half, but no tie that a round value of C could fall on
RUNG_DECREMENT = 1e-4  # a rung is solved once the decrement is this share of the objective
STALE_AT_RUNG = 8  # steps after which the Hessian is computed anew on leaving a rung
STALE = 30  # and anywhere


@dataclass
class _Walker:
    """A row of the batch."""

    problems: np.ndarray  # those that it stands for
    rung: int | None  # the one that it is heading for, or None for the penalty of its one problem
    strength: float
    iterations: int = 0  # since the start of the ladder
    age: int = 0  # steps since the Hessian was computed


class _Ladders:
    """Each fold's rungs, and the one from which each problem leaves."""

    def __init__(self, problems: Problems, variance: Tensor) -> None:
        self.problems = problems
        # The total variance of the features, in the penalty's units, bounds the curvature of the loss. The first rung
        # is about `C = 1 / total variance`, but on a grid that stays put if a bag is repeated in place of a weight.
        total = torch.where(problems.ridge > 0, variance / problems.ridge, 0.0).sum(1).cpu().numpy()
        n_bags = (problems.weights > 0).sum(1).cpu().numpy()
        self.first = total * RATIO ** -np.floor(np.log(n_bags) / np.log(RATIO) + ROUND_UP)
        with np.errstate(divide="ignore"):  # constant features have no rungs
            position = np.log(self.first[problems.fold] / problems.strength) / np.log(RATIO)
        self.last_rung = np.minimum(np.floor(position + ROUND_UP), MOST_RUNGS - 1)

    def part(self, group: np.ndarray, rung: int) -> list[_Walker]:
        """The walkers that some problems of one fold become on leaving `rung`, where -1 is the start."""
        goes_on = self.last_rung[group] > rung
        walkers = [_Walker(np.array([own]), None, self.problems.strength[own]) for own in group[~goes_on]]
        if goes_on.any():
            first = self.first[self.problems.fold[group[0]]]
            walkers.append(_Walker(group[goes_on], rung + 1, first / RATIO ** (rung + 1)))
        return walkers


def solve_on_ladders(problems: Problems, tol: float, max_iter: int, advance: Advance) -> LogisticResult:
    """Solve problems as one batch. The arguments are those of `solve_logistic`; `advance` counts finished problems."""
    result = LogisticResult.empty(problems)
    mean, variance = feature_moments(problems)
    ladders = _Ladders(problems, variance)
    groups = (np.flatnonzero(problems.fold == fold) for fold in range(len(problems.weights)))
    walkers = [walker for group in groups for walker in ladders.part(group, -1)]
    folds = _indices([problems.fold[walker.problems[0]] for walker in walkers], problems)
    penalty = _penalties(walkers, problems)
    inverse = uncorrelated_inverses(mean[folds], variance[folds], penalty)
    descent = Descent.at(problems, problems.start[folds], problems.weights[folds], penalty, inverse)

    while True:
        plan = descent.plan()
        value, gradient_norm, decrement = _to_host(plan)
        converged = (gradient_norm <= tol) | (np.abs(decrement) <= EPS * value)  # the rest is below rounding
        near = np.abs(decrement) <= RUNG_DECREMENT * value
        following: list[_Walker] = []
        sources = []  # the row that each of `following` comes from
        stale = []
        parted = False
        for row, walker in enumerate(walkers):
            out_of_steps = walker.iterations >= max_iter
            if walker.rung is None and (converged[row] or out_of_steps):
                (own,) = walker.problems
                result.theta[own] = descent.theta[row]
                result.gradient_norm[own] = gradient_norm[row]
                result.iterations[own] = walker.iterations
                result.converged[own] = converged[row]
                advance(1)
                continue
            arrived = walker.rung is not None and (converged[row] or near[row] or out_of_steps)
            if walker.age >= (STALE_AT_RUNG if arrived else STALE) or (walker.age and decrement[row] < 0):
                stale.append(row)
                walker.age = 0
            if arrived:
                parted = True
                for heir in ladders.part(walker.problems, walker.rung):
                    following.append(replace(heir, iterations=walker.iterations, age=walker.age))
            else:
                following.append(walker)
            sources += [row] * (len(following) - len(sources))
        if not following:
            return result

        if stale:
            rows = _indices(stale, problems)
            inverse = inverse_hessians(problems, descent.theta[rows], descent.weights[rows], descent.penalty[rows])
            descent.restart(rows, inverse)
        regrouped = parted or len(following) < len(walkers)
        walkers = following
        if regrouped:
            descent = descent.take(_indices(sources, problems))
        if parted:
            descent.penalty = _penalties(walkers, problems)
            continue  # a new walker may need no step at all
        descent.step(problems, descent.plan() if stale or regrouped else plan)
        for walker in walkers:
            walker.iterations += 1
            walker.age += 1


def _to_host(plan: Plan) -> np.ndarray:
    """The objective, the largest entry of its gradient, and the decrement, in one transfer of shape (3, rows)."""
    return torch.stack([plan.value, plan.gradient.abs().amax(1), plan.decrement]).cpu().numpy()


def _indices(values: list[int], problems: Problems) -> Tensor:
    return torch.tensor(values).to(problems.x.device)


def _penalties(walkers: list[_Walker], problems: Problems) -> Tensor:
    strengths = torch.tensor([walker.strength for walker in walkers], dtype=torch.float64)
    return strengths.to(problems.x.device)[:, None] * problems.ridge
