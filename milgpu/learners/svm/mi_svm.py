"""mi-SVM and MI-SVM, the two SVMs of Andrews, Tsochantaridis and Hofmann, and MICA, which relaxes MI-SVM.

In MI-SVM's regression, each bag is its highest-scoring instance, the primary one. Ray and Page ("Multiple instance
regression", ICML 2001) take the instance that fits the label best, which no new bag can say. The highest is the rule of
Cheung and Kwok ("A regularization framework for multiple-instance learning", ICML 2006), and serves in training and in
prediction alike.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import one_of
from milgpu.core.segments import bag_max, bag_mean
from milgpu.learners.base import Solution, Task, parameter, with_parameters
from milgpu.learners.svm.alternation import AlternatingLandmarkLearner, Examples, Round, Run, best_instances
from milgpu.learners.svm.kernel import RegressingLearner, svm_problem
from milgpu.runtime import monitor
from milgpu.solvers.kernels import Gram
from milgpu.solvers.landmarks import LandmarkGram
from milgpu.solvers.mixtures import MixedGram
from milgpu.solvers.svm import matrices_that_fit
from milgpu.solvers.svm.regression import solve_svr

PATIENCE = 5  # rounds without a lower objective. A new primary instance can raise its bag's error, so it may rise.


@with_parameters
class MISVMInstance(AlternatingLandmarkLearner):
    """mi-SVM: minimises the SVM objective over the labels in positive bags too, keeping a positive one in each.

    It starts from inherited labels. `class_weight="balanced"` balances those, and stays so, to keep one objective.

    References
    ----------
    Andrews, Tsochantaridis and Hofmann, "Support vector machines for multiple-instance learning", NIPS 2002.
    """

    capabilities = AlternatingLandmarkLearner.capabilities.extended(same_labels=False)

    def _runs(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[list[Run]]:
        grams = self._grams(bags, tasks)
        return [[_Relabelling(gram, bags, task.codes(bags, y), task)] for gram, task in zip(grams, tasks, strict=True)]


class _Relabelling(Run):
    """Each round gives the instances of positive bags the labels that the last SVM predicts."""

    def __init__(self, gram: Gram, bags: Bags, y: np.ndarray, task: Task) -> None:
        self.bags = bags
        self.counts = np.repeat(task.counts(bags), bags.sizes)
        self.latent = (np.repeat(y, bags.sizes) == 1) & (self.counts > 0)  # the rows whose labels are unknown
        learner = task.learner
        inherited = self.latent.astype(np.int64)
        self.class_costs = learner.C * learner.target_.class_weights(learner.class_weight, inherited, self.counts)
        super().__init__(gram, *self._signs_and_costs(self.latent))
        self.is_new(self.latent)

    def _signs_and_costs(self, positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return 2.0 * positive - 1, self.class_costs[positive.astype(np.intp)] * self.counts

    def revise(self, solved: Round) -> bool:
        positive = solved.scores > 0
        positive[best_instances(solved.scores, self.bags.starts, self.bags.sizes)] = True
        positive &= self.latent
        self.y, self.costs = self._signs_and_costs(positive)
        return self.is_new(positive)


@with_parameters
class MISVMBag(RegressingLearner, AlternatingLandmarkLearner):
    """MI-SVM: each positive bag is its highest-scoring instance, the witness; every negative instance counts.

    For regression, every bag is its highest-scoring instance, the primary one, and the SVM is an SVR. Of the rounds,
    the one with the lowest objective is kept.

    References
    ----------
    Andrews, Tsochantaridis and Hofmann, "Support vector machines for multiple-instance learning", NIPS 2002.
    """

    init: str = parameter(
        default="both",
        allowed=one_of("both", "centroid", "sil"),
        help='The first witnesses. "centroid" is the paper\'s; "sil" takes SIL\'s best instances; "both" runs the two '
        "and keeps the lower objective, since either can end in a poor local optimum.",
    )

    def _inits(self) -> tuple[str, ...]:
        return ("centroid", "sil") if self.init == "both" else (self.init,)

    def _pooled(self, instance_scores: Tensor, bags: Bags) -> Tensor:
        return bag_max(instance_scores, bags)

    def _fit_exactly(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[Solution]:
        if self.target_.is_categorical:
            return self._alternate(bags, y, tasks)
        grams = self._grams(bags, tasks, torch.cat([bags.x, bag_mean(bags.x, bags)]))
        by_task = [
            [_Regressing(gram, bags, task, init) for init in self._inits()]
            for gram, task in zip(grams, tasks, strict=True)
        ]
        _regress_all([run for restarts in by_task for run in restarts], self.tol, self.max_iter)
        solutions = []
        for task, restarts in zip(tasks, by_task, strict=True):
            winner = min(restarts, key=lambda run: float(np.float32(run.best.objective)))  # a tie stays a tie
            bag_scores = np.maximum.reduceat(winner.best.scores[: bags.n_instances], bags.starts)
            finish = partial(task.learner._keep_svr, winner.best, winner.objectives)
            solutions.append(Solution(task.learner.target_.scores(bag_scores), finish))
        return solutions

    def _keep_svr(self, svr: Round, objectives: list[float]) -> None:
        mean, deviation = self.target_.units
        expansion = svr.gram.expansion(svr.beta * deviation, svr.bias * deviation + mean)
        self._keep_run(expansion, svr.scores * deviation, objectives)

    def _runs(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[list[Run]]:
        codes = [task.codes(bags, y) for task in tasks]
        with_centroid = np.flatnonzero(np.any(codes, 0))
        centroids = bag_mean(bags.x, bags)[torch.from_numpy(with_centroid).to(bags.device)]
        centroid_rows = np.full(len(bags), -1)
        centroid_rows[with_centroid] = bags.n_instances + np.arange(len(with_centroid))
        grams = self._grams(bags, tasks, torch.cat([bags.x, centroids]))
        distinct = dict(zip(grams, tasks, strict=True))  # tasks that share landmarks share their training bags
        spanning = {gram: _spanning_centroids(gram, centroid_rows[task.train]) for gram, task in distinct.items()}
        by_labels = {own.tobytes(): own for own in codes}
        examples = {key: Examples(bags, own) for key, own in by_labels.items()}
        return [
            [_Witnessing(spanning[gram], examples[own.tobytes()], centroid_rows, task, init) for init in self._inits()]
            for gram, task, own in zip(grams, tasks, codes, strict=True)
        ]


def _spanning_centroids(gram: Gram, centroid_rows: np.ndarray) -> Gram:
    """If all training instances are landmarks, so are the centroids, since the fit should then be the exact one."""
    if not isinstance(gram, LandmarkGram) or gram.coverage < 1:
        return gram
    return replace(gram, landmarks=np.append(gram.landmarks, np.sort(centroid_rows[centroid_rows >= 0])))


class _Witnessing(Run):
    """Each round trains on the last SVM's witnesses. Its points are the instances, then some bags' centroids."""

    def __init__(self, gram: Gram, examples: Examples, centroid_rows: np.ndarray, task: Task, init: str) -> None:
        n_positive = len(examples.positive)
        costs = examples.costs(task)
        self.examples = examples
        self.in_training = costs[:n_positive] > 0  # of the positive bags
        self.witness_costs = costs[:n_positive][self.in_training]
        self.negative_costs = np.zeros(len(gram))
        self.negative_costs[examples.negative_rows] = costs[n_positive:]
        y = np.ones(len(gram))
        y[examples.negative_rows] = -1
        self.witnesses: np.ndarray | None = None
        if init == "centroid":
            self.witnesses = centroid_rows[examples.positive[self.in_training]]
            super().__init__(gram, y, self._costs_with(self.witnesses))
        else:
            instance_counts = np.repeat(task.counts(examples.bags), examples.bags.sizes)
            counts = np.pad(instance_counts, (0, len(gram) - len(instance_counts)))
            super().__init__(gram, y, task.learner._costs((y > 0).astype(np.int64), counts))

    def _costs_with(self, witnesses: np.ndarray) -> np.ndarray:
        costs = self.negative_costs.copy()
        costs[witnesses] = self.witness_costs
        return costs

    def revise(self, solved: Round) -> bool:
        rows = self.examples.rows
        if self.witnesses is None:
            witnesses = rows[self.examples.best(self._sil_ranking(solved))][self.in_training]
            self.start = np.zeros(len(self.y))  # SIL's solution is no guide to the first witnesses'
        else:
            witnesses = rows[self.examples.best(solved.scores[rows])][self.in_training]
            self.start = np.minimum(solved.beta, 0)
            self.start[witnesses] = solved.beta[self.witnesses]
        self.witnesses = witnesses
        self.costs = self._costs_with(witnesses)
        return self.is_new(witnesses)

    def _sil_ranking(self, solved: Round) -> np.ndarray:
        """SIL's scores of the instances of positive bags, with the ties on its margin broken.

        All support vectors on the margin score exactly 1, so the solver's noise would choose among them. The one with
        the least coefficient is the nearest to lying beyond the margin.
        """
        rows = self.examples.rows
        scores = solved.scores[rows]
        beta = solved.beta[rows]
        costs = self.costs[rows]
        share_of_cost = beta / np.where(costs > 0, costs, 1)
        beyond_margin = beta <= 0
        inside_margin = share_of_cost > 1 - 1e-9
        ranking = 1 - share_of_cost  # on the margin: between the other two kinds
        ranking[beyond_margin] = np.maximum(scores[beyond_margin], 1)
        ranking[inside_margin] = np.minimum(scores[inside_margin], 1) - 1
        return ranking


@with_parameters
class MICA(AlternatingLandmarkLearner):
    """A positive bag is a convex combination of its instances, in feature space; the penalty on w is L2.

    The SVM alternates with the combinations, which start as the means. With w and the bias fixed, every combination
    that reaches the margin is optimal. This takes the mean of the instances beyond the margin, and the best
    instance where there is none. It stops when the combinations repeat or the objective stops falling.

    References
    ----------
    Mangasarian and Wild, "Multiple instance classification via successive linear programming", JOTA 137, 2008.
    """

    def _runs(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[list[Run]]:
        examples = Examples(bags, y)
        grams = self._grams(bags, tasks)
        return [[_Combining(gram, examples, task)] for gram, task in zip(grams, tasks, strict=True)]


class _Combining(Run):
    """Its state is a mask over `examples.rows`: the instances whose mean stands for their bag."""

    def __init__(self, gram: Gram, examples: Examples, task: Task) -> None:
        costs = examples.costs(task)
        self.examples = examples
        self.tol = task.learner.tol
        self.margin = 1.0  # the score from which a positive example has no loss
        if isinstance(gram, LandmarkGram):
            self.margin += gram.smoothing(self.tol) / 2
        self.in_training = costs[examples.owner[examples.rows]] > 0
        super().__init__(self._mixed(gram, self.in_training), 2.0 * examples.labels - 1, costs)
        self.is_new(self.in_training)

    def _mixed(self, gram: Gram, members: np.ndarray) -> MixedGram:
        starts = self.examples.starts
        shares = members.copy()
        shares[starts] |= ~self.in_training[starts]  # a held-out bag needs some instance
        return MixedGram(gram, self.examples.owner, self.examples.weights(shares))

    def revise(self, solved: Round) -> bool:
        scores = solved.scores[self.examples.rows]
        members = scores > self.margin + self.tol
        members[self.examples.best(scores)] = True
        members &= self.in_training
        self.gram = self._mixed(self.gram.base, members)
        stalled = len(self.objectives) > 1 and solved.objective > (1 - self.tol / 10) * self.objectives[-2]
        return self.is_new(members) and not stalled


class _Regressing(Run):
    """Each round is an SVR, in standard units, on the last one's primary instances.

    The points of its Gram matrix are the instances, and then every bag's centroid. Each has its bag's label.
    """

    best: Round

    def __init__(self, gram: Gram, bags: Bags, task: Task, init: str) -> None:
        self.bags = bags
        self.learner = task.learner
        self.bag_counts = task.counts(bags)
        self.owner = np.concatenate([np.repeat(np.arange(len(bags)), bags.sizes), np.arange(len(bags))])
        self.codes = task.codes(bags)[self.owner]
        self.labels = self.learner.target_.standardised(task.codes(bags))
        distances = gram.points.squared_distances
        self._remoteness = distances / (distances.max() or 1.0)
        if init == "centroid":
            counts = np.pad(self.bag_counts, (bags.n_instances, 0))
        else:
            counts = np.pad(np.repeat(self.bag_counts / bags.sizes, bags.sizes), (0, len(bags)))
        super().__init__(gram, *svm_problem(self.learner, self.codes, counts))

    def round_of(self, beta: np.ndarray, bias: float, scores: np.ndarray) -> Round:
        """A solved SVR, and its objective when every bag scores as its best instance."""
        errors = np.abs(np.maximum.reduceat(scores[: self.bags.n_instances], self.bags.starts) - self.labels)
        slack = self.bag_counts @ np.maximum(errors - self.learner.epsilon, 0)
        objective = float(beta @ (scores - bias) / 2 + self.learner.C * slack)
        return Round(self.gram, beta.copy(), bias, scores.copy(), objective)

    def revise(self, solved: Round) -> bool:
        rounds_since_best = len(self.objectives) - 1 - int(np.argmin(self.objectives))
        if not rounds_since_best:
            self.best = solved
        primary = best_instances(self._ranking(solved.scores), self.bags.starts, self.bags.sizes)
        counts = np.zeros(len(self.gram))
        counts[primary] = self.bag_counts
        self.y, self.costs = svm_problem(self.learner, self.codes, counts)
        self.start = np.zeros(len(self.gram))
        self.start[primary] = np.bincount(self.owner, solved.beta)
        return self.is_new(primary[self.bag_counts > 0]) and rounds_since_best < PATIENCE

    def _ranking(self, scores: np.ndarray) -> np.ndarray:
        """The points' scores, with the ties on the edges of the tube broken.

        A bag's free support vectors all score exactly `label - epsilon` or `label + epsilon`, so the solver's noise
        would choose among them. The one that is farthest from the mean wins, whatever their order.
        """
        learner = self.learner
        own_labels = self.labels[self.owner]
        nearer_edge = own_labels + np.where(scores > own_labels, learner.epsilon, -learner.epsilon)
        is_on_edge = np.abs(scores - nearer_edge) < learner.tol
        return np.where(is_on_edge, nearer_edge + learner.tol * self._remoteness, scores)


def _regress_all(runs: Sequence[_Regressing], tol: float, max_iter: int) -> None:
    """Take every run to its end or to `max_iter` rounds, as one batch of SVRs in each round."""
    grams = list(dict.fromkeys(run.gram.base for run in runs))
    at_once = matrices_that_fit(len(grams[0]), grams[0].x.device)
    cache: dict[Any, Any] = {}
    for first in range(0, len(grams), at_once):
        active = [run for run in runs if run.gram in grams[first : first + at_once]]
        for _ in monitor.counted("rounds", range(max_iter)):
            y, costs, start = np.array([(run.y, run.costs, run.start) for run in active]).swapaxes(0, 1)
            epsilon = np.array([run.learner.epsilon for run in active], np.float64)
            svrs = solve_svr([run.gram.base for run in active], y, costs, epsilon, tol=tol, start=start, cache=cache)
            solved = zip(active, svrs.beta, svrs.bias.tolist(), svrs.scores, strict=True)
            active = [run for run, *svr in solved if run.advance(run.round_of(*svr))]
            if not active:
                break
