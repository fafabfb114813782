"""The outer loop of the MI SVMs: solve an SVM, revise it in the light of its solution, and solve again.

All folds, candidates and restarts advance as one batch. Each round starts from the last one's solution, and a run
leaves the batch when it has nothing to revise, or returns to a state that it has been in.
"""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from milgpu.core.bags import Bags
from milgpu.core.rules import at_least
from milgpu.fitting.protocol import shared_codes
from milgpu.learners.base import Solution, Task, parameter, with_parameters
from milgpu.learners.svm.kernel import KernelLearner, LandmarkLearner, extremes
from milgpu.runtime import monitor
from milgpu.solvers.kernels import KernelExpansion
from milgpu.solvers.landmarks import LandmarkGram, LandmarkSVM, solve_landmark_svm
from milgpu.solvers.svm import matrices_that_fit, solve_svm
from milgpu.solvers.svm.batch import LEAST_RANGE, AnyGram

SAME_OPTIMUM = 1e-7  # objectives that differ by less than this share are a tie
ROUNDING = 1e-8  # of scores
CANCELLING = 1e-10  # of the sum of the coefficients' sizes, which is what is left where they should cancel


@dataclass(frozen=True)
class Round:
    """A solved SVM.

    Attributes
    ----------
    gram : Gram or MixedGram
    beta : ndarray of shape (examples,)
        The dual coefficients, `y * alpha`.
    bias : float
    scores : ndarray of shape (points,)
    objective : float
        `|w|^2 / 2 + C * slack`, at the optimum.
    primal : LandmarkSVM or None
        The whole solution, if the Gram matrix has landmarks.
    """

    gram: AnyGram
    beta: np.ndarray
    bias: float
    scores: np.ndarray
    objective: float
    primal: LandmarkSVM | None = None


class Run:
    """One alternating fit. Its attributes are the SVM that it wants solved next; a subclass defines `revise`.

    Parameters
    ----------
    gram : Gram or MixedGram
    y : ndarray of shape (examples,)
        -1 or +1.
    costs : ndarray of shape (examples,)
        Each example's C; 0 holds it out.

    Attributes
    ----------
    start : ndarray of shape (examples,)
        The solver's first guess at `beta`. On landmarks it starts from the last round's w, unless this is all zero.
    margins : ndarray of shape (examples,) or None
        As in `solve_svm`. All the runs of a batch have them, or none.
    leeway : float
        A state that differs from the last one in less than this share of its choices is not new.
    last : Round
    objectives : list of float
        One for each round so far.
    """

    last: Round
    margins: np.ndarray | None = None
    leeway = 0.0
    _last_state: np.ndarray | None = None

    def __init__(self, gram: AnyGram, y: np.ndarray, costs: np.ndarray) -> None:
        self.gram = gram
        self.y = y
        self.costs = costs
        self.start = np.zeros(len(y))
        self.objectives: list[float] = []
        self.seen: set[Hashable] = set()

    def advance(self, solved: Round) -> bool:
        """Take a solved SVM, and say whether the run goes on."""
        self.start = solved.beta
        self.last = solved
        self.objectives.append(solved.objective)
        return self.revise(solved)

    def revise(self, solved: Round) -> bool:
        """Set the next SVM, and return False if the run is over. `start` is `solved.beta` unless it is changed."""
        raise NotImplementedError

    def model(self) -> Round:
        """What the finished run has learnt."""
        return self.last

    def is_new(self, state: np.ndarray) -> bool:
        """Note a state, and say whether it is new. If not, the run has settled, or is in a cycle."""
        key = (np.packbits(state) if state.dtype == bool else state).tobytes()
        is_new = key not in self.seen
        self.seen.add(key)
        if self.leeway and self._last_state is not None and self._last_state.shape == state.shape:
            n_choices = np.count_nonzero(state) if state.dtype == bool else len(state)
            is_new &= bool(np.count_nonzero(state != self._last_state) >= self.leeway * n_choices)
        self._last_state = state.copy() if self.leeway else None
        return is_new


def alternate(runs: Sequence[Run], tol: float, max_iter: int) -> None:
    """Take every run to its end, as many Gram matrices at a time as memory keeps from round to round.

    Parameters
    ----------
    runs : sequence of Run
    tol : float
        Of the SVM solver.
    max_iter : int
        The most rounds. A run that has not ended by then gives a `ConvergenceWarning`.
    """
    grams = list(dict.fromkeys(run.gram.base for run in runs))
    at_once = matrices_that_fit(len(grams[0]), grams[0].points.x.device)
    solve = _solve_exactly
    if isinstance(grams[0], LandmarkGram):
        at_once = 1
        solve = _solve_on_landmarks
        for run in runs:  # among a million instances, a few always change sides
            run.leeway = tol
    cache: dict[Any, Any] = {}
    unsettled = 0
    with monitor.progress("fits", len(runs)) as advance:
        for first in range(0, len(grams), at_once):
            active = [run for run in runs if run.gram.base in grams[first : first + at_once]]
            for _ in range(max_iter):
                before = len(active)
                rounds = zip(active, solve(active, tol, cache), strict=True)
                active = [run for run, solved in rounds if run.advance(_without_noise(solved, tol))]
                advance(before - len(active))
                if not active:
                    break
            unsettled += len(active)
            advance(len(active))
    if unsettled:
        message = f"{unsettled} of {len(runs)} fits had not settled after max_iter={max_iter} rounds; raise max_iter"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)


def _solve_exactly(runs: list[Run], tol: float, cache: dict[Any, Any]) -> list[Round]:
    svms = solve_svm(
        [run.gram for run in runs],
        [run.y for run in runs],
        [run.costs for run in runs],
        margins=None if runs[0].margins is None else np.array([run.margins for run in runs]),
        start=[run.start for run in runs],
        tol=tol,
        cache=cache,
    )
    return [
        Round(run.gram, svms.beta[p].copy(), float(svms.bias[p]), svms.scores[p].copy(), -float(svms.objective[p]))
        for p, run in enumerate(runs)
    ]


def _solve_on_landmarks(runs: list[Run], tol: float, cache: dict[Any, Any]) -> list[Round]:
    svms = solve_landmark_svm(
        [run.gram for run in runs],
        [run.y for run in runs],
        [run.costs for run in runs],
        start=[run.last.primal if run.objectives and run.start.any() else None for run in runs],
        tol=tol,
        cache=cache,
    )
    return [
        Round(run.gram, svm.beta, svm.expansion.bias, svm.scores, svm.objective, svm)
        for run, svm in zip(runs, svms, strict=True)
    ]


def _without_noise(solved: Round, tol: float) -> Round:
    """Where the optimum is w = 0, all scores are made equal, so that rounding does not choose the next round."""
    cancelling = min(CANCELLING * np.abs(solved.beta).sum(), tol)
    if np.ptp(solved.scores) > max(2 * LEAST_RANGE * tol, ROUNDING, cancelling):
        return solved
    return replace(solved, scores=np.full_like(solved.scores, solved.scores.mean()))


def _winner(restarts: list[Run]) -> Run:
    """The run with the lowest objective. Of those that end in one optimum it is the first, whatever the rounding."""
    lowest = min(run.last.objective for run in restarts)
    return next(run for run in restarts if run.last.objective <= lowest + SAME_OPTIMUM * abs(lowest))


@with_parameters
class AlternatingLearner(KernelLearner):
    """A kernel learner whose fit is one or more `Run`s, of which the one with the lowest objective wins.

    A subclass defines `_runs`.

    Attributes
    ----------
    objectives_ : ndarray of shape (n_iter_,)
        The winning run's SVM objective in each round.
    n_iter_ : int
        Its number of rounds.
    """

    max_iter: int = parameter(default=200, allowed=at_least(1), help="The most rounds of the alternation.")

    def _runs(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[list[Run]]:
        """Each task's runs. The instances must be the first points of their Gram matrices.

        `y` has a code for every bag, of which a task may use only those of its own training bags. Unless
        `capabilities.same_labels` is true, a task's own are `task.codes(bags, y)`.
        """
        raise NotImplementedError

    def fit_batch(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        return self._alternate(bags, shared_codes(bags, tasks), tasks)

    def _alternate(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[Solution]:
        runs = self._runs(bags, y, tasks)
        alternate([run for restarts in runs for run in restarts], self.tol, self.max_iter)
        solutions = []
        for task, restarts in zip(tasks, runs, strict=True):
            winner = _winner(restarts)
            svm = winner.model()
            bag_scores = np.maximum.reduceat(svm.scores[: len(bags.x)], bags.starts)
            if svm.primal is None:
                finish = partial(task.learner._keep, svm, winner.objectives)
            else:  # nothing as long as the instances is kept
                finish = partial(task.learner._keep_run, svm.primal.expansion, extremes(svm.scores), winner.objectives)
            solutions.append(Solution(bag_scores, finish))
        return solutions

    def _keep(self, svm: Round, objectives: list[float]) -> None:
        self._keep_run(svm.gram.expansion(svm.beta, svm.bias), svm.scores, objectives)

    def _keep_run(self, expansion: KernelExpansion, scores: np.ndarray, objectives: list[float]) -> None:
        self._keep_expansion(expansion, scores)
        self.objectives_ = np.array(objectives)
        self.n_iter_ = len(objectives)
        for step, objective in enumerate(objectives):
            monitor.scalar("objective", objective, step)


@with_parameters
class AlternatingLandmarkLearner(LandmarkLearner, AlternatingLearner):
    """An `AlternatingLearner` with the option `landmarks`. Its runs must take their Gram matrices from `_grams`."""

    _fit_exactly = _fit_on_landmarks = AlternatingLearner._alternate


def best_instances(scores: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The index of each bag's highest score; the first, on a tie.

    Parameters
    ----------
    scores : ndarray of shape (points,)
        The instances' come first.
    starts, sizes : ndarray of shape (bags,)

    Returns
    -------
    ndarray of shape (bags,)
    """
    scores = scores[: sizes.sum()]
    bag_maxima = np.maximum.reduceat(scores, starts)
    highest = np.flatnonzero(scores == np.repeat(bag_maxima, sizes))
    return highest[np.searchsorted(highest, starts)]


class Examples:
    """One example for each positive bag, then one for each instance of a negative bag.

    Parameters
    ----------
    bags : Bags
    y : ndarray of shape (bags,)
        0 or 1.

    Attributes
    ----------
    positive : ndarray of shape (positive bags,)
        Their indices.
    rows, negative_rows : ndarray
        The rows of `bags.x` that are in positive bags, and in negative ones.
    sizes, starts : ndarray of shape (positive bags,)
        Where each positive bag lies within `rows`.
    bag, labels : ndarray of shape (examples,)
        Each example's bag, and that bag's label.
    owner : ndarray of shape (instances,)
        The example that each instance belongs to.
    """

    def __init__(self, bags: Bags, y: np.ndarray) -> None:
        self.bags = bags
        self.positive = np.flatnonzero(y)
        self.rows = bags.rows_of(self.positive)
        self.negative_rows = bags.rows_of(y == 0)
        self.sizes = bags.sizes[self.positive]
        self.starts = np.cumsum(self.sizes) - self.sizes
        bag_of_row = np.repeat(np.arange(len(bags)), bags.sizes)
        self.bag = np.concatenate([self.positive, bag_of_row[self.negative_rows]])
        self.labels = y[self.bag]
        self.owner = np.empty(len(bags.x), np.int64)
        self.owner[self.rows] = np.repeat(np.arange(len(self.positive)), self.sizes)
        self.owner[self.negative_rows] = np.arange(len(self.positive), len(self.bag))

    def costs(self, task: Task) -> np.ndarray:
        """Each example's C in a task, of shape (examples,)."""
        return task.learner._costs(self.labels, task.counts(self.bags)[self.bag])

    def best(self, values: np.ndarray) -> np.ndarray:
        """Index, into `rows`, of the highest-valued instance of each positive bag. `values` is shaped like `rows`."""
        return best_instances(values, self.starts, self.sizes)

    def weights(self, shares: np.ndarray) -> np.ndarray:
        """A `MixedGram`'s weights, of shape (instances,), from `shares` shaped like `rows`. Each bag's sum to 1."""
        totals = np.add.reduceat(shares, self.starts, dtype=np.float64)
        weights = np.ones(len(self.owner))
        weights[self.rows] = shares / np.repeat(totals, self.sizes)
        return weights
