"""The outer loop of the MI SVMs: solve an SVM, revise it in the light of its solution, and solve again.

All folds, candidates and restarts advance as one batch. Each round starts from the last one's solution, and a run
leaves the batch when it has nothing to revise, or returns to a state that it has been in.
"""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from milgpu.core.bags import Bags
from milgpu.core.rules import Rule, at_least
from milgpu.learners.base import Task, with_parameters
from milgpu.learners.kernel import KernelLearner
from milgpu.runtime import monitor
from milgpu.solvers.svm import matrices_that_fit, solve_svm
from milgpu.solvers.svm.batch import AnyGram


@dataclass(frozen=True)
class Round:
    """A solved SVM."""

    gram: AnyGram
    beta: np.ndarray
    bias: float
    scores: np.ndarray  # of the points
    objective: float  # |w|^2 / 2 + C * slack, at the optimum


class Run:
    """One alternating fit. `gram`, `y`, `costs` and `start` are the SVM that it wants solved next."""

    last: Round

    def __init__(self, gram: AnyGram, y: np.ndarray, costs: np.ndarray) -> None:
        self.gram, self.y, self.costs, self.start = gram, y, costs, np.zeros(len(y))
        self.objectives: list[float] = []
        self.seen: set[Hashable] = set()

    def revise(self, solved: Round) -> bool:
        """Set the next SVM; `start` is `solved.beta` unless changed. False if the run is over."""
        raise NotImplementedError

    def model(self) -> Round:
        """What the finished run has learnt."""
        return self.last

    def is_new(self, state: np.ndarray) -> bool:
        """Note a state. If it has been seen, the run has settled, or is going round in a cycle."""
        size = len(self.seen)
        self.seen.add(np.packbits(state).tobytes() if state.dtype == bool else state.tobytes())
        return len(self.seen) > size


def alternate(runs: Sequence[Run], tol: float, max_iter: int) -> None:
    """Take every run to its end, as many Gram matrices at a time as memory keeps from round to round."""
    bases = list(dict.fromkeys(run.gram.base for run in runs))
    step, unsettled = matrices_that_fit(len(bases[0])), 0
    cache: dict[Any, Any] = {}
    with monitor.progress("fits", len(runs)) as advance:
        for first in range(0, len(bases), step):
            live = [run for run in runs if run.gram.base in bases[first : first + step]]
            for _ in range(max_iter):
                count, live = len(live), _round(live, tol, cache)
                advance(count - len(live))
                if not live:
                    break
            unsettled += len(live)
            advance(len(live))
    if unsettled:
        message = f"{unsettled} of {len(runs)} fits had not settled after max_iter={max_iter} rounds; raise max_iter"
        warnings.warn(message, ConvergenceWarning, stacklevel=5)


def _round(live: list[Run], tol: float, cache: dict[Any, Any]) -> list[Run]:
    y, costs, start = ([getattr(run, name) for run in live] for name in ("y", "costs", "start"))
    solution = solve_svm([run.gram for run in live], y, costs, start=start, tol=tol, cache=cache)
    going = []
    for p, run in enumerate(live):
        run.start, objective = solution.beta[p].copy(), -float(solution.objective[p])
        run.last = Round(run.gram, run.start, float(solution.bias[p]), solution.scores[p].copy(), objective)
        run.objectives.append(objective)
        if run.revise(run.last):
            going.append(run)
    return going


def best_instances(scores: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The row of each bag's highest score; the first, on a tie."""
    scores = scores[: sizes.sum()]
    highest = np.flatnonzero(scores == np.repeat(np.maximum.reduceat(scores, starts), sizes))
    return highest[np.searchsorted(highest, starts)]


@with_parameters
class AlternatingLearner(KernelLearner):
    """A kernel learner whose fit is one or more `Run`s, of which the one with the lowest objective wins.

    Parameters
    ----------
    max_iter : the most rounds. The others are those of `KernelLearner`.

    Attributes
    ----------
    objectives_ : the winning run's SVM objective in each round.
    n_iter_ : its number of rounds.
    """

    max_iter: int = 200
    _rules: ClassVar[dict[str, Rule]] = KernelLearner._rules | {"max_iter": at_least(1)}

    def _runs(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[list[Run]]:
        """Each task's runs. The instances must be the first points of their Gram matrices."""
        raise NotImplementedError

    def _best_runs(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[Run]:
        runs = self._runs(bags, y, tasks)
        alternate([run for restarts in runs for run in restarts], self.tol, self.max_iter)
        return [min(restarts, key=lambda run: run.last.objective) for restarts in runs]

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        (run,) = self._best_runs(bags, y, [Task(self, np.arange(len(bags)))])
        model = run.model()
        self.expansion_ = model.gram.base.expansion(model.gram.expand(model.beta), model.bias)
        self.objectives_, self.n_iter_ = np.array(run.objectives), len(run.objectives)
        for step, objective in enumerate(run.objectives):
            monitor.scalar("objective", objective, step)
        self._check_collapse(model.scores)

    def _score_tasks(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> np.ndarray:
        scores = np.stack([run.model().scores[: len(bags.x)] for run in self._best_runs(bags, y, tasks)])
        return np.maximum.reduceat(scores, bags.starts, axis=1)


class Examples:
    """The examples of a learner that lets one vector stand for each positive bag: those, then negative instances."""

    def __init__(self, bags: Bags, y: np.ndarray) -> None:
        self.bags, self.positive = bags, np.flatnonzero(y)
        self.sizes = bags.sizes[self.positive]
        self.starts = np.cumsum(self.sizes) - self.sizes  # within `rows`
        self.rows, self.negative_rows = bags.rows_of(self.positive), bags.rows_of(y == 0)
        self.bag = np.concatenate([self.positive, np.repeat(np.arange(len(bags)), bags.sizes * (y == 0))])
        self.labels = y[self.bag]
        self.owner = np.empty(len(bags.x), np.int64)
        self.owner[self.rows] = np.repeat(np.arange(len(self.positive)), self.sizes)
        self.owner[self.negative_rows] = np.arange(len(self.positive), len(self.bag))

    def costs(self, task: Task) -> np.ndarray:
        return task.learner._costs(self.labels, task.counts(self.bags)[self.bag])

    def best(self, values: np.ndarray) -> np.ndarray:
        """Given a value for each of `rows`, the place there of each positive bag's highest."""
        return best_instances(values, self.starts, self.sizes)

    def weights(self, shares: np.ndarray) -> np.ndarray:
        """The weights of a `MixedGram`, from a share for each of `rows`."""
        weights = np.ones(len(self.owner))
        weights[self.rows] = shares / np.repeat(np.add.reduceat(shares, self.starts, dtype=np.float64), self.sizes)
        return weights
