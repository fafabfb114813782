"""Warm starts along a regularisation path that does not depend on the batch.

Each fold's path has *stages*, from a strong penalty to ever weaker ones, which its own training bags fix. A problem is
solved at each stage in turn, as far as the stage nearest to its penalty, and from there at its own penalty. It does the
same when it is alone, so in a loss that is not convex it ends at the same local optimum. A batch only saves work: the
problems of a fold share one iterate, a *branch*, for as long as their paths are the same.

Branches advance independently. One that leaves a stage joins the next evaluation, wherever the others are.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from milgpu.runtime.monitor import Advance
from milgpu.solvers.logistic.bfgs import BFGS, EPS, Goal, feature_moments, uncorrelated_inverses
from milgpu.solvers.logistic.gpu import is_confirmed, solver_for
from milgpu.solvers.logistic.problems import LogisticResult, Problems

RATIO = 5.0  # of the penalties of neighbouring stages
MOST_STAGES = 16
ROUND_UP = 0.47  # about a half, but no tie that a round value of C could fall on
STAGE_DECREMENT = 1e-4  # a stage is solved once the decrement is this share of the objective
STALE = 30  # the steps after which a Hessian is computed anew
STALE_AT_STAGE = 8  # fewer on leaving a stage, where many problems share it
FEATURES_PER_STEP = 20  # but no fewer than one for this many features, since a large Hessian costs more


@dataclass
class _Branch:
    """Some problems of one fold whose paths are the same so far."""

    problems: np.ndarray
    stage: int | None  # the one that it is heading for, or None for the penalty of its one problem
    strength: float
    row: int = 0  # where its state is in the `BFGS`
    iterations: int = 0  # since the start of the path
    age: int = 0  # steps since the Hessian was computed

    def is_stale(self, later: int = 0) -> bool:
        """Whether its Hessian is due to be computed anew, after `later` more steps.

        A computed Hessian lacks its negative terms, which only BFGS can learn. So a long run keeps it longer.
        """
        return self.age + later >= max(STALE, (self.iterations + later) // 2)

    def goal(self, tol: float, max_iter: int, most_steps: int) -> Goal:
        """How far it can go before the host has something to decide."""
        steps = 1
        while steps < most_steps and self.iterations + steps < max_iter and not self.is_stale(steps):
            steps += 1
        return Goal(tol, EPS if self.stage is None else STAGE_DECREMENT, steps)


class _Paths:
    """Each fold's stages, and the one from which each problem leaves."""

    def __init__(self, problems: Problems, variance: Tensor) -> None:
        self.problems = problems
        # The total variance of the features, in the penalty's units, bounds the curvature of the loss. The first stage
        # is about `C = 1 / total variance`, but on a grid that stays put if a bag is repeated in place of a weight.
        total = torch.where(problems.ridge > 0, variance / problems.ridge, 0.0).sum(1).cpu().numpy()
        n_bags = (problems.weights > 0).sum(1).cpu().numpy()
        self.first = total * RATIO ** -np.floor(np.log(n_bags) / np.log(RATIO) + ROUND_UP)
        with np.errstate(divide="ignore"):  # constant features have no stages
            position = np.log(self.first[problems.fold] / problems.strength) / np.log(RATIO)
        self.last_stage = np.minimum(np.floor(position + ROUND_UP), MOST_STAGES - 1 if problems.follow_path else -1)

    def branches_after(self, group: np.ndarray, stage: int) -> list[_Branch]:
        """The branches that some problems of one fold become on leaving `stage`, where -1 is the start."""
        goes_on = self.last_stage[group] > stage
        branches = [_Branch(np.array([own]), None, self.problems.strength[own]) for own in group[~goes_on]]
        if goes_on.any():
            first = self.first[self.problems.fold[group[0]]]
            branches.append(_Branch(group[goes_on], stage + 1, first / RATIO ** (stage + 1)))
        return branches


def solve_along_paths(problems: Problems, tol: float, max_iter: int, advance: Advance) -> LogisticResult:
    """Solve problems as one batch. The arguments are those of `solve_logistic`; `advance` counts finished problems.

    What a GPU's kernels have found is checked in plain torch, which starts again if it disagrees.
    """
    kind = solver_for(problems)
    result, values = _follow_paths(problems, kind, tol, max_iter, advance)
    if kind is BFGS or is_confirmed(problems, result, values, tol):
        return result
    return _follow_paths(problems, BFGS, tol, max_iter, lambda _: None)[0]


def _follow_paths(
    problems: Problems, kind: type[BFGS], tol: float, max_iter: int, advance: Advance
) -> tuple[LogisticResult, np.ndarray]:
    """The result, and each problem's objective there, as one kind of `BFGS` reports them."""
    result = LogisticResult.empty(problems)
    values = np.zeros(len(problems))
    mean, variance = feature_moments(problems)
    paths = _Paths(problems, variance)
    groups = (np.flatnonzero(problems.fold == fold) for fold in range(len(problems.weights)))
    branches = [branch for group in groups for branch in paths.branches_after(group, -1)]
    folds = np.array([problems.fold[branch.problems[0]] for branch in branches])
    penalty = _penalties(branches, problems)
    inverse = uncorrelated_inverses(mean[folds], variance[folds], penalty)
    solver = kind(problems, problems.start[folds], penalty, problems.weights[folds], inverse)
    stale_at_stage = max(STALE_AT_STAGE, problems.x.shape[1] // FEATURES_PER_STEP)

    while True:
        following: list[_Branch] = []
        stale = []
        branched = False
        for row, (value, gradient_norm, decrement, steps) in enumerate(solver.status()):  # the one wait for a GPU
            branch = branches[row]
            branch.row = row
            branch.iterations += steps
            branch.age += steps
            flat = abs(decrement) <= EPS * value or value <= EPS  # what is left to gain is below rounding
            converged = gradient_norm <= tol or flat
            stops = converged or branch.iterations >= max_iter
            if branch.stage is None and stops:
                own = int(branch.problems[0])
                result.theta[own] = solver.theta[row]
                values[own] = value
                result.gradient_norm[own] = gradient_norm
                result.iterations[own] = branch.iterations
                result.converged[own] = converged
                advance(1)
                continue
            if branch.stage is not None and (stops or abs(decrement) <= STAGE_DECREMENT * value):
                branched = True
                age = branch.age
                if age >= stale_at_stage or decrement < 0:
                    stale.append(row)
                    age = 0
                children = paths.branches_after(branch.problems, branch.stage)
                following += [replace(child, row=row, iterations=branch.iterations, age=age) for child in children]
                continue
            if branch.is_stale() or decrement < 0:  # below 0 only by rounding
                stale.append(row)
                branch.age = 0
            following.append(branch)
        if not following:
            return result, values

        if stale:
            solver.restart(stale)
        if branched or len(following) < len(branches):
            branches = _in_row_order(following)
            solver.rearrange([branch.row for branch in branches])
        if branched:
            solver.set_penalty(_penalties(branches, problems))
            continue  # a new branch may need no step at all
        solver.advance([branch.goal(tol, max_iter, solver.steps_per_wait) for branch in branches])


def _in_row_order(branches: list[_Branch]) -> list[_Branch]:
    """The branches in an order that leaves as many as possible in their rows."""
    staying = {branch.row: branch for branch in branches if branch.row < len(branches)}
    moving = (branch for branch in branches if staying.get(branch.row) is not branch)
    return [staying[row] if row in staying else next(moving) for row in range(len(branches))]


def _penalties(branches: list[_Branch], problems: Problems) -> Tensor:
    strengths = torch.tensor([branch.strength for branch in branches], dtype=torch.float64)
    return strengths.to(problems.x.device)[:, None] * problems.ridge
