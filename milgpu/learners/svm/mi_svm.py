"""mi-SVM and MI-SVM, the two SVMs of Andrews, Tsochantaridis and Hofmann."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from milgpu.core.bags import Bags
from milgpu.core.rules import one_of
from milgpu.core.segments import bag_mean
from milgpu.learners.base import Task, parameter, with_parameters
from milgpu.learners.svm.alternation import AlternatingLandmarkLearner, Round, Run
from milgpu.learners.svm.examples import Examples, best_instances
from milgpu.solvers.kernels import Gram
from milgpu.solvers.landmarks import LandmarkGram


@with_parameters
class MISVMInstance(AlternatingLandmarkLearner):
    """mi-SVM: minimises the SVM objective over the labels in positive bags too, keeping a positive one in each.

    It starts from inherited labels. `class_weight="balanced"` balances those, and stays so, to keep one objective.

    References
    ----------
    Andrews, Tsochantaridis and Hofmann, "Support vector machines for multiple-instance learning", NIPS 2002.
    """

    def _runs(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[list[Run]]:
        grams = self._grams(bags, tasks)
        return [[_Relabelling(gram, bags, y, task)] for gram, task in zip(grams, tasks, strict=True)]


class _Relabelling(Run):
    """Each round gives the instances of positive bags the labels that the last SVM predicts."""

    def __init__(self, gram: Gram, bags: Bags, y: np.ndarray, task: Task) -> None:
        self.bags = bags
        self.counts = np.repeat(task.counts(bags), bags.sizes)
        self.latent = (np.repeat(y, bags.sizes) == 1) & (self.counts > 0)  # the rows whose labels are unknown
        self.class_costs = task.learner._class_costs(self.latent.astype(np.int64), self.counts)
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
class MISVMBag(AlternatingLandmarkLearner):
    """MI-SVM: each positive bag is its highest-scoring instance, the witness; every negative instance counts.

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

    def _runs(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[list[Run]]:
        examples = Examples(bags, y)
        centroids = bag_mean(bags.x, bags)[torch.from_numpy(examples.positive).to(bags.device)]
        grams = self._grams(bags, tasks, torch.cat([bags.x, centroids]))
        distinct = dict(zip(grams, tasks, strict=True))  # tasks that share landmarks share their training bags
        spanning = {gram: _spanning_centroids(gram, examples, task) for gram, task in distinct.items()}
        grams = [spanning[gram] for gram in grams]
        inits = ("centroid", "sil") if self.init == "both" else (self.init,)
        return [
            [_Witnessing(gram, examples, task, init) for init in inits] for gram, task in zip(grams, tasks, strict=True)
        ]


def _spanning_centroids(gram: Gram, examples: Examples, task: Task) -> Gram:
    """If all training instances are landmarks, so are the centroids, since the fit should then be the exact one."""
    if not isinstance(gram, LandmarkGram) or gram.coverage < 1:
        return gram
    centroids = examples.bags.n_instances + np.flatnonzero(np.isin(examples.positive, task.train))
    return replace(gram, landmarks=np.append(gram.landmarks, centroids))


class _Witnessing(Run):
    """Each round trains on the last SVM's witnesses. Its points are the instances, then the positive centroids."""

    def __init__(self, gram: Gram, examples: Examples, task: Task, init: str) -> None:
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
            self.witnesses = examples.bags.n_instances + np.flatnonzero(self.in_training)
            super().__init__(gram, y, self._costs_with(self.witnesses))
        else:
            instance_counts = np.repeat(task.counts(examples.bags), examples.bags.sizes)
            counts = np.pad(instance_counts, (0, n_positive))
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
