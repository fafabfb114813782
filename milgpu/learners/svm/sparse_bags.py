"""sMIL and sbMIL, the SVMs of Bunescu and Mooney for bags with few positive instances."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.rules import FRACTION, one_of
from milgpu.fitting.protocol import shared_codes, solved_in_groups
from milgpu.learners.base import Solution, Task, parameter, with_parameters
from milgpu.learners.svm.examples import Examples
from milgpu.learners.svm.kernel import KernelLearner, extremes
from milgpu.solvers.kernels import Gram
from milgpu.solvers.mixtures import MixedGram
from milgpu.solvers.svm import SVMSolution, matrices_that_fit, solve_svm
from milgpu.solvers.svm.batch import AnyGram


def sparse_margins(sizes: np.ndarray) -> np.ndarray:
    """The mean score of a bag in which one instance scores +1 and all the others -1."""
    return 2 / sizes - 1


@with_parameters
class SMIL(KernelLearner):
    """Sparse MIL: the mean score of a positive bag of n must reach `2 / n - 1`, and every negative instance -1.

    The paper divides C by the number of examples in each class, which `class_weight="balanced"` does but for a
    constant. It scores a bag by its mean, for which no one threshold suits all sizes; here a bag scores as its best
    instance.

    References
    ----------
    Bunescu and Mooney, "Multiple instance learning for sparse positive bags", ICML 2007.
    """

    class_weight: dict[Any, float] | str | None = parameter(default="balanced")

    def fit_batch(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        examples = Examples(bags, shared_codes(bags, tasks))
        gram_of = dict(zip(map(id, tasks), self._grams(bags, tasks), strict=True))

        def solve(some: list[Task]) -> list[Solution]:
            grams, svms = self._solve([gram_of[id(task)] for task in some], examples, some)
            bag_scores = np.maximum.reduceat(svms.scores, bags.starts, axis=1)
            return [
                Solution(bag_scores[p], partial(task.learner._keep, grams[p], svms, p)) for p, task in enumerate(some)
            ]

        return solved_in_groups(tasks, gram_of.values(), solve, matrices_that_fit(bags.n_instances, bags.device))

    def _solve(
        self, grams: list[Gram], examples: Examples, tasks: list[Task], cache: dict[Any, Any] | None = None
    ) -> tuple[Sequence[AnyGram], SVMSolution]:
        """The Gram matrices of the tasks' examples, and their SVMs."""
        weights = examples.weights(np.ones(len(examples.rows)))
        shared = {gram: MixedGram(gram, examples.owner, weights) for gram in grams}
        mixed = [shared[gram] for gram in grams]
        margins = np.append(sparse_margins(examples.sizes), np.ones(len(examples.negative_rows)))
        costs = [examples.costs(task) for task in tasks]
        return mixed, solve_svm(mixed, 2.0 * examples.labels - 1, costs, margins=margins, tol=self.tol, cache=cache)

    def _keep(self, gram: AnyGram, svms: SVMSolution, problem: int) -> None:
        expansion = gram.base.expansion(gram.expand(svms.beta[problem]), svms.bias[problem])
        self._keep_expansion(expansion, extremes(svms.scores[problem]))


@with_parameters
class SbMIL(SMIL):
    """Sparse balanced MIL: sMIL ranks the instances of positive bags, and an SVM learns the top ones as positive.

    All other instances are negative. A bag scores as its best instance.

    References
    ----------
    Bunescu and Mooney, "Multiple instance learning for sparse positive bags", ICML 2007.
    """

    eta: float | None = parameter(
        default=None,
        allowed=FRACTION | one_of(None),
        search=[0.05, 0.1, 0.2, 0.4, 0.7],
        help="The share of the positive bags' instances that are taken as positive, which the paper chooses by "
        "validation. None takes as many as there are positive bags.",
    )

    capabilities = SMIL.capabilities.extended(batched=["eta"])

    def _solve(
        self, grams: list[Gram], examples: Examples, tasks: list[Task], cache: dict[Any, Any] | None = None
    ) -> tuple[Sequence[AnyGram], SVMSolution]:
        cache = {}
        _, rankings = super()._solve(grams, examples, tasks, cache)
        signs = []
        costs = []
        for task, scores in zip(tasks, rankings.scores, strict=True):
            counts = np.repeat(task.counts(examples.bags), examples.bags.sizes)
            labels = task.learner._top_instances(examples, scores, counts)
            signs.append(2.0 * labels - 1)
            costs.append(task.learner._costs(labels, counts))
        return grams, solve_svm(grams, signs, costs, tol=self.tol, cache=cache)

    def _top_instances(self, examples: Examples, scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """A label of 0 or 1 for each instance. At least one training instance has 1."""
        rows = examples.rows[counts[examples.rows] > 0]
        best_first = rows[np.argsort(-scores[rows], kind="stable")]
        n_bags = counts[examples.rows[examples.starts]].sum()
        wanted = n_bags if self.eta is None else self.eta * counts[rows].sum()
        is_top = np.cumsum(counts[best_first]) - counts[best_first] / 2 <= wanted
        is_top[0] = True
        labels = np.zeros(len(scores), np.int64)
        labels[best_first[is_top]] = 1
        return labels
