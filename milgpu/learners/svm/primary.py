"""MI-SVM's regression: each bag is its highest-scoring instance, the primary one.

Ray and Page ("Multiple instance regression", ICML 2001) take the instance that fits the label best, which no new bag
can say. The highest is the rule of Cheung and Kwok ("A regularization framework for multiple-instance learning", ICML
2006), and serves in training and in prediction alike.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from milgpu.core.bags import Bags
from milgpu.learners.base import Task
from milgpu.learners.svm.alternation import best_instances
from milgpu.learners.svm.kernel import svm_problem
from milgpu.runtime import monitor
from milgpu.solvers.kernels import Gram
from milgpu.solvers.svm import matrices_that_fit
from milgpu.solvers.svm.regression import solve_svr

PATIENCE = 5  # rounds without a lower objective. A new primary instance can raise its bag's error, so it may rise.


class Found(NamedTuple):
    """An SVR in standard units, and its objective when every bag scores as its best instance."""

    objective: float
    beta: np.ndarray
    bias: float
    scores: np.ndarray


class Search:
    """One run of the alternation. The points of its Gram matrix are the instances, and then every bag's centroid.

    Attributes
    ----------
    y, counts : ndarray of shape (points,)
        Each point's inherited label, and how much it counts in the next SVR.
    start : ndarray of shape (points,)
        The first guess at that SVR's coefficients.
    best : Found
    objectives : list of float
    """

    best: Found

    def __init__(self, gram: Gram, bags: Bags, task: Task, init: str) -> None:
        self.gram = gram
        self.bags = bags
        self.task = task
        self.labels = task.codes(bags)
        self.bag_counts = task.counts(bags)
        self.owner = np.concatenate([np.repeat(np.arange(len(bags)), bags.sizes), np.arange(len(bags))])
        self.y = self.labels[self.owner]
        if init == "centroid":
            self.counts = np.pad(self.bag_counts, (bags.n_instances, 0))
        else:
            self.counts = np.pad(np.repeat(self.bag_counts / bags.sizes, bags.sizes), (0, len(bags)))
        self.start = np.zeros(len(gram))
        self.objectives: list[float] = []
        self._seen: set[bytes] = set()
        distances = gram.points.squared_distances
        self._remoteness = distances / (distances.max() or 1.0)

    def revise(self, beta: np.ndarray, bias: float, scores: np.ndarray) -> bool:
        """Take a solved SVR and set the next, on its primary instances. Return False if the run is over."""
        learner = self.task.learner
        labels = learner.target_.standardised(self.labels)
        errors = np.abs(np.maximum.reduceat(scores[: self.bags.n_instances], self.bags.starts) - labels)
        slack = self.bag_counts @ np.maximum(errors - learner.epsilon, 0)
        objective = float(beta @ (scores - bias) / 2 + learner.C * slack)
        if objective < min(self.objectives, default=np.inf):
            self.best = Found(objective, beta.copy(), bias, scores.copy())
        self.objectives.append(objective)

        primary = best_instances(self._ranking(scores, labels), self.bags.starts, self.bags.sizes)
        self.counts = np.zeros(len(self.gram))
        self.counts[primary] = self.bag_counts
        self.start = np.zeros(len(self.gram))
        self.start[primary] = np.bincount(self.owner, beta)
        state = primary[self.bag_counts > 0].tobytes()
        is_new = state not in self._seen
        self._seen.add(state)
        return is_new and len(self.objectives) - int(np.argmin(self.objectives)) <= PATIENCE

    def _ranking(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The points' scores, with the ties on the edges of the tube broken. The bags' `labels` are standardised.

        A bag's free support vectors all score exactly `label - epsilon` or `label + epsilon`, so the solver's noise
        would choose among them. The one that is farthest from the mean wins, whatever their order.
        """
        learner = self.task.learner
        own_labels = labels[self.owner]
        nearer_edge = own_labels + np.where(scores > own_labels, learner.epsilon, -learner.epsilon)
        is_on_edge = np.abs(scores - nearer_edge) < learner.tol
        return np.where(is_on_edge, nearer_edge + learner.tol * self._remoteness, scores)


def search_all(learner: Any, searches: Sequence[Search]) -> None:
    """Take every search to its end or to `learner.max_iter` rounds, as one batch of SVRs in each round."""
    grams = list(dict.fromkeys(search.gram for search in searches))
    at_once = matrices_that_fit(len(grams[0]), grams[0].x.device)
    cache: dict[Any, Any] = {}
    for first in range(0, len(grams), at_once):
        active = [search for search in searches if search.gram in grams[first : first + at_once]]
        for _ in monitor.counted("rounds", range(learner.max_iter)):
            problems = [svm_problem(search.task.learner, search.y, search.counts) for search in active]
            y, costs = np.array(problems).swapaxes(0, 1)
            epsilon = np.array([search.task.learner.epsilon for search in active], np.float64)
            start = np.array([search.start for search in active])
            svrs = solve_svr([own.gram for own in active], y, costs, epsilon, tol=learner.tol, start=start, cache=cache)
            solved = zip(active, svrs.beta, svrs.bias.tolist(), svrs.scores, strict=True)
            active = [search for search, beta, bias, scores in solved if search.revise(beta, bias, scores)]
            if not active:
                break
