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
from milgpu.solvers.logistic.descent import EPS, Descent, Goal
from milgpu.solvers.logistic.fused import descent_for, is_confirmed
from milgpu.solvers.logistic.hessians import feature_moments, uncorrelated_inverses
from milgpu.solvers.logistic.problems import LogisticResult, Problems

RATIO = 5.0  # of the penalties of neighbouring rungs
MOST_RUNGS = 16
ROUND_UP = 0.47  # about a half, but no tie that a round value of C could fall on
RUNG_DECREMENT = 1e-4  # a rung is solved once the decrement is this share of the objective
STALE = 30  # the steps after which a Hessian is computed anew
STALE_AT_RUNG = 8  # fewer on leaving a rung, where many problems share it
FEATURES_PER_STEP = 20  # but no fewer than one for this many features, since a large Hessian costs more


@dataclass
class _Walker:
    """Some problems of one fold that have not parted yet."""

    problems: np.ndarray
    rung: int | None  # the one that it is heading for, or None for the penalty of its one problem
    strength: float
    row: int = 0  # where its state is in the `Descent`
    iterations: int = 0  # since the start of the ladder
    age: int = 0  # steps since the Hessian was computed

    def is_stale(self, later: int = 0) -> bool:
        """Whether its Hessian is due to be computed anew, after `later` more steps.

        A computed Hessian lacks its negative terms, which only BFGS can learn. So a long walk keeps it longer.
        """
        return self.age + later >= max(STALE, (self.iterations + later) // 2)

    def goal(self, tol: float, max_iter: int, most_steps: int) -> Goal:
        """How far it can go before the ladder has something to decide."""
        steps = 1
        while steps < most_steps and self.iterations + steps < max_iter and not self.is_stale(steps):
            steps += 1
        return Goal(tol, EPS if self.rung is None else RUNG_DECREMENT, steps)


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
    """Solve problems as one batch. The arguments are those of `solve_logistic`; `advance` counts finished problems.

    What a GPU's kernels have found is checked in plain torch, which starts again if it disagrees.
    """
    kind = descent_for(problems)
    result, values = _walk(problems, kind, tol, max_iter, advance)
    if kind is Descent or is_confirmed(problems, result, values, tol):
        return result
    return _walk(problems, Descent, tol, max_iter, lambda _: None)[0]


def _walk(
    problems: Problems, kind: type[Descent], tol: float, max_iter: int, advance: Advance
) -> tuple[LogisticResult, np.ndarray]:
    """The result, and each problem's objective there, as one kind of descent has them."""
    result = LogisticResult.empty(problems)
    values = np.zeros(len(problems))
    mean, variance = feature_moments(problems)
    ladders = _Ladders(problems, variance)
    groups = (np.flatnonzero(problems.fold == fold) for fold in range(len(problems.weights)))
    walkers = [walker for group in groups for walker in ladders.part(group, -1)]
    folds = np.array([problems.fold[walker.problems[0]] for walker in walkers])
    penalty = _penalties(walkers, problems)
    inverse = uncorrelated_inverses(mean[folds], variance[folds], penalty)
    descent = kind(problems, problems.start[folds], penalty, problems.weights[folds], inverse)
    stale_at_rung = max(STALE_AT_RUNG, problems.x.shape[1] // FEATURES_PER_STEP)

    while True:
        following: list[_Walker] = []
        stale = []
        parted = False
        for row, (value, gradient_norm, decrement, steps) in enumerate(descent.status()):  # the one wait for a GPU
            walker = walkers[row]
            walker.row = row
            walker.iterations += steps
            walker.age += steps
            flat = abs(decrement) <= EPS * value or value <= EPS  # what is left to gain is below rounding
            converged = gradient_norm <= tol or flat
            stops = converged or walker.iterations >= max_iter
            if walker.rung is None and stops:
                own = int(walker.problems[0])
                result.theta[own] = descent.theta[row]
                values[own] = value
                result.gradient_norm[own] = gradient_norm
                result.iterations[own] = walker.iterations
                result.converged[own] = converged
                advance(1)
                continue
            if walker.rung is not None and (stops or abs(decrement) <= RUNG_DECREMENT * value):
                parted = True
                age = walker.age
                if age >= stale_at_rung or decrement < 0:
                    stale.append(row)
                    age = 0
                heirs = ladders.part(walker.problems, walker.rung)
                following += [replace(heir, row=row, iterations=walker.iterations, age=age) for heir in heirs]
                continue
            if walker.is_stale() or decrement < 0:  # below 0 only by rounding
                stale.append(row)
                walker.age = 0
            following.append(walker)
        if not following:
            return result, values

        if stale:
            descent.restart(stale)
        if parted or len(following) < len(walkers):
            walkers = _seated(following)
            descent.rearrange([walker.row for walker in walkers])
        if parted:
            descent.set_penalty(_penalties(walkers, problems))
            continue  # a new walker may need no step at all
        descent.advance([walker.goal(tol, max_iter, descent.steps_per_wait) for walker in walkers])


def _seated(walkers: list[_Walker]) -> list[_Walker]:
    """The walkers in an order that leaves as many as possible in their rows."""
    staying = {walker.row: walker for walker in walkers if walker.row < len(walkers)}
    moving = (walker for walker in walkers if staying.get(walker.row) is not walker)
    return [staying[row] if row in staying else next(moving) for row in range(len(walkers))]


def _penalties(walkers: list[_Walker], problems: Problems) -> Tensor:
    strengths = torch.tensor([walker.strength for walker in walkers], dtype=torch.float64)
    return strengths.to(problems.x.device)[:, None] * problems.ridge
