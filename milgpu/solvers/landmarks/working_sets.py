"""Which examples Newton's method sees. A pass over all of them is the main cost, so each problem takes few.

A large problem without a good start is first solved on a sample. Then, if few examples are near or inside the margin,
it is solved on a copy of those, and one pass checks that no other has a loss.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from milgpu.runtime.errors import InputError
from milgpu.solvers.kernels import Gram, KernelExpansion
from milgpu.solvers.landmarks.newton import Newton, run_newton, share_of_cost, smoothed_hinge
from milgpu.solvers.landmarks.nystroem import Features, LandmarkGram, MixedFeatures, PointFeatures, StoredFeatures
from milgpu.solvers.mixtures import MixedGram

REACH = 0.25  # how far beyond the curved part of the loss an example may lie, and be in a working set
SAMPLE_PER_FEATURE = 20  # the least size of a sample
SAMPLE_SHARE = 1 / 16
SAMPLE_TOL = 0.03


@dataclass(frozen=True)
class LandmarkSVM:
    """A solved SVM.

    Attributes
    ----------
    expansion : KernelExpansion
        The decision function, over the landmarks.
    weights : ndarray of shape (rank + 1,)
        Those of the Nystroem features, and then the bias.
    beta : ndarray of shape (examples,)
        The dual coefficients, `y * alpha`.
    scores : ndarray of shape (points,)
        Held-out points have theirs too.
    objective : float
        `|w|^2 / 2 + sum C loss`, with the smoothed hinge.
    converged : bool
    """

    expansion: KernelExpansion
    weights: np.ndarray
    beta: np.ndarray
    scores: np.ndarray
    objective: float
    converged: bool


class Problem:
    """An SVM, and the best that is known of its solution. The parameters are those of `solve_landmark_svm`.

    Attributes
    ----------
    base : LandmarkGram
    costs : ndarray of shape (examples,)
    solution : LandmarkSVM
        Once `solve_together` has run.
    """

    solution: LandmarkSVM

    def __init__(
        self, gram: Gram | MixedGram, y: np.ndarray, costs: np.ndarray, start: LandmarkSVM | None, tol: float
    ) -> None:
        if not isinstance(gram.base, LandmarkGram) or getattr(gram, "extra", None) is not None:
            raise InputError("this solver takes a LandmarkGram, or a MixedGram over one that has no extra")
        self.gram = gram
        self.base = gram.base
        self.y = np.asarray(y, np.float64)
        self.costs = np.asarray(costs, np.float64)
        self.tol = tol
        self._check()
        self.width = self.base.smoothing(tol)
        self.working = np.zeros(len(gram), bool)
        self.converged = False
        self.is_warm = False
        if start is not None:
            self.weights = start.weights
            self.scores = start.scores
            self.is_warm = self._objective() <= 2 * start.objective  # else the problem has changed beyond its help

    def _check(self) -> None:
        if not self.y.shape == self.costs.shape == (len(self.gram),):
            raise InputError(f"y and C must have an entry for each of the {len(self.gram)} examples")
        are_costs = np.isfinite(self.costs).all() and self.costs.min() >= 0
        if (np.abs(self.y) != 1).any() or not are_costs or not self.tol > 0:
            raise InputError("y must be -1 or +1, C must be finite and not negative, and tol must be positive")
        signed = self.y * self.costs
        if not signed.min() < 0 < signed.max():
            raise InputError("a problem has examples of one class only; each class needs an example with C > 0")

    def _example_scores(self) -> np.ndarray:
        return self.gram.contract(self.scores, self.y)

    def _slack(self) -> np.ndarray:
        return 1 - self.y * self._example_scores()

    def _objective(self) -> float:
        losses = smoothed_hinge(torch.from_numpy(self._slack()), self.width)
        return float(np.square(self.weights[:-1]).sum() / 2 + (self.costs * losses.numpy()).sum())

    def _examples(self, features: PointFeatures) -> Features:
        return MixedFeatures(features, self.gram) if isinstance(self.gram, MixedGram) else features

    def start_cold(self, features: PointFeatures, most_rows: int) -> bool:
        """Start from w = 0, or from the solution on a sample. Say whether it was that, so that `scores` are due."""
        self.weights = np.zeros(len(features.map))
        self.scores = np.zeros(len(self.base))
        n_training = np.count_nonzero(self.costs)
        least_size = SAMPLE_PER_FEATURE * len(features.map)
        size = min(max(least_size, SAMPLE_SHARE * n_training), most_rows)
        if not least_size <= size <= n_training / 8:
            return False
        class_totals = np.where(self.y > 0, self.costs[self.y > 0].sum(), self.costs[self.y < 0].sum())
        chances = np.minimum(size / 2 * self.costs / class_totals, 1)  # the two classes get half each
        rows = np.flatnonzero(np.random.default_rng(1).random(len(chances)) < chances)
        sample = StoredFeatures(self._examples(features).rows(rows))
        costs = self.costs[rows] / chances[rows]
        zeros = torch.zeros_like(features.map.offset)
        solver = Newton(sample, self.y[rows], costs, zeros, np.zeros(len(rows)), self.width, SAMPLE_TOL, is_warm=False)
        run_newton([solver])
        self.take(solver)
        return True

    def make_solver(self, features: PointFeatures, most_rows: int) -> Newton:
        """The problem on a copy of the examples near or inside the margin if they are few, and else on all."""
        examples = self._examples(features)
        scores = self._example_scores()
        self.working |= (self.costs > 0) & (self.y * scores < 1 + self.width / 2 + REACH)
        if examples is features:  # where it can share its products, a copy must save much
            most_rows = min(most_rows, len(self.base) // 2)
        rows: np.ndarray | slice = slice(None)
        if 0 < np.count_nonzero(self.working) <= most_rows:
            rows = np.flatnonzero(self.working)
            examples = StoredFeatures(examples.rows(rows))
        else:
            self.working[:] = True
        start = _on_device(self.weights, features)
        return Newton(examples, self.y[rows], self.costs[rows], start, scores[rows], self.width, self.tol, self.is_warm)

    def take(self, solver: Newton) -> None:
        """Go on from where a solver ended. `scores` are then out of date."""
        self.weights = solver.weights.cpu().numpy()
        self.converged = solver.converged
        self.is_warm = True

    def finish(self, features: PointFeatures) -> bool:
        """Set `solution`, unless an example outside the working set has a loss. Say whether it was set."""
        beta = self.y * self.costs * share_of_cost(torch.from_numpy(self._slack()), self.width).numpy()
        if beta[~self.working].any():
            return False
        expansion = features.map.expansion(self.weights)
        self.solution = LandmarkSVM(expansion, self.weights, beta, self.scores, self._objective(), self.converged)
        return True


def solve_together(problems: Sequence[Problem], features: PointFeatures, memory: int) -> None:
    """Solve problems that have the same `base`.

    Parameters
    ----------
    problems : sequence of Problem
    features : PointFeatures
        Those of that Gram matrix.
    memory : int
        Bytes for the features of one working set or sample.
    """
    most_rows = memory // (len(features.map) * features.dtype.itemsize)
    cold = [problem for problem in problems if not problem.is_warm]
    _score([problem for problem in cold if problem.start_cold(features, most_rows)], features)
    while problems:
        sharing = {}
        apart = []
        for problem in problems:
            solver = problem.make_solver(features, most_rows)
            if solver.features is features:
                sharing[problem] = solver
            else:
                run_newton([solver])
                problem.take(solver)
                apart.append(problem)
            del solver  # and its working set, before the next is copied
        _score(apart, features)

        run_newton(list(sharing.values()))
        for problem in list(sharing):
            problem.take(sharing[problem])
            problem.scores = sharing.pop(problem).scores().cpu().numpy()
        problems = [problem for problem in problems if not problem.finish(features)]


def _score(problems: Sequence[Problem], features: PointFeatures) -> None:
    """Bring the problems' scores up to date, in one pass."""
    if problems:
        weights = _on_device(np.stack([problem.weights for problem in problems]), features)
        for problem, scores in zip(problems, features.scores(weights).cpu().numpy(), strict=True):
            problem.scores = np.ascontiguousarray(scores)


def _on_device(array: np.ndarray, features: PointFeatures) -> Tensor:
    return torch.from_numpy(array).to(features.map.offset.device)
