"""SVMs for bags with few positive instances: sMIL, sbMIL and stMIL of Bunescu and Mooney, and MissSVM.

stMIL and MissSVM take the instances of positive bags as unlabelled, and want them outside the margin. Both have three
kinds of example: the instances of negative bags; those of positive bags, each with the sign that the last round gave
it; and one for each positive bag. So a positive bag's instances are among the points twice.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from milgpu.core.bags import Bags
from milgpu.core.rules import FRACTION, NOT_NEGATIVE, one_of
from milgpu.fitting.protocol import shared_codes, solved_in_groups
from milgpu.learners.base import Solution, Task, parameter, with_parameters
from milgpu.learners.svm.alternation import AlternatingLearner, Examples, Round, Run
from milgpu.learners.svm.kernel import KernelLearner, svm_problem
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

        def solve(some: list[Task]) -> Iterator[Solution]:
            grams, svms = self._solve([gram_of[id(task)] for task in some], examples, some)
            bag_scores = np.maximum.reduceat(svms.scores, bags.starts, axis=1)
            for p, task in enumerate(some):
                yield Solution(bag_scores[p], partial(task.learner._keep_svm, grams[p], svms, p))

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
        problems = []
        for task, scores in zip(tasks, rankings.scores, strict=True):
            counts = np.repeat(task.counts(examples.bags), examples.bags.sizes)
            labels = task.learner._top_instances(examples, scores, counts)
            problems.append(svm_problem(task.learner, labels, counts))
        signs, costs = zip(*problems, strict=True)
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


def _mixed(gram: Gram, examples: Examples, shares: np.ndarray) -> MixedGram:
    """The matrix of all the instances, then of the positive bags, each as its instances in these shares."""
    n_instances = examples.bags.n_instances
    owner = np.append(np.arange(n_instances), n_instances + examples.owner[examples.rows])
    weights = np.append(np.ones(n_instances), examples.weights(shares)[examples.rows])
    return MixedGram(gram, owner, weights)


class _Signing(Run):
    """The examples are all the instances, then the positive bags. In the first round the unlabelled cost nothing."""

    def __init__(self, gram: MixedGram, examples: Examples, task: Task) -> None:
        bags = examples.bags
        n_positive = len(examples.positive)
        labelled = examples.costs(task)
        counts = np.repeat(task.counts(bags), bags.sizes)[examples.rows]
        self.examples = examples
        self.tol = task.learner.tol
        self.unlabelled_costs = task.learner.transduction * labelled[n_positive:].sum() * counts / counts.sum()
        y = np.append(np.full(bags.n_instances, -1.0), np.ones(n_positive))
        costs = np.append(np.zeros(bags.n_instances), labelled[:n_positive])
        costs[examples.negative_rows] = labelled[n_positive:]
        super().__init__(gram, y, costs)

    def _take_signs(self, solved: Round) -> np.ndarray:
        """Give the unlabelled instances their costs and the signs of their scores; return the positive ones' mask."""
        rows = self.examples.rows
        positive = (solved.scores[rows] > 0) & (self.unlabelled_costs > 0)
        self.y[rows] = np.where(positive, 1.0, -1.0)
        self.costs[rows] = self.unlabelled_costs
        return positive


class _WithMeans(_Signing):
    def __init__(self, gram: MixedGram, examples: Examples, task: Task) -> None:
        super().__init__(gram, examples, task)
        self.margins = np.append(np.ones(examples.bags.n_instances), sparse_margins(examples.sizes))

    def revise(self, solved: Round) -> bool:
        return self.is_new(self._take_signs(solved))


class _WithWitnesses(_Signing):
    def revise(self, solved: Round) -> bool:
        examples = self.examples
        scores = solved.scores[examples.rows]
        # Support vectors tie on the margin, and the solver's noise must not choose among them.
        is_best = scores >= np.repeat(scores[examples.best(scores)], examples.sizes) - 2 * self.tol
        is_witness = np.zeros(len(scores), bool)
        is_witness[examples.best(is_best)] = True
        self.gram = _mixed(self.gram.base, examples, is_witness)
        in_training = self.costs[self.gram.owner[examples.bags.n_instances :]] > 0
        return self.is_new(np.append(self._take_signs(solved), is_witness & in_training))


@with_parameters
class TransductiveLearner(AlternatingLearner):
    """The base of `StMIL` and `MissSVM`. A bag scores as its best instance."""

    transduction: float = parameter(
        default=1.0,
        allowed=NOT_NEGATIVE,
        search=[0.01, 0.1, 1.0],
        help="The total cost of the positive bags' instances, as a multiple of that of the negative bags'.",
    )
    class_weight: dict[Any, float] | str | None = parameter(default="balanced")

    capabilities = AlternatingLearner.capabilities.extended(batched=["transduction"])
    _run: ClassVar[type[_Signing]]

    def _runs(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[list[Run]]:
        examples = Examples(bags, y)
        again = bags.x[torch.from_numpy(examples.rows).to(bags.device)]
        grams = self._grams(bags, tasks, torch.cat([bags.x, again]))
        means = {gram: _mixed(gram, examples, np.ones(len(examples.rows))) for gram in grams}
        return [[self._run(means[gram], examples, task)] for gram, task in zip(grams, tasks, strict=True)]


@with_parameters
class StMIL(TransductiveLearner):
    """Sparse transductive MIL: `SMIL`, in which a positive bag's instances must also leave the margin, on either side.

    It starts from sMIL's solution, and alternates the SVM with their signs until those repeat. The paper weighs the
    three kinds of example the same, which is `transduction=1`. But sMIL often scores every instance as negative, and
    at that weight the positive ones are then held there; so the default is a tenth of it.

    References
    ----------
    Bunescu and Mooney, "Multiple instance learning for sparse positive bags", ICML 2007.
    """

    transduction: float = parameter(default=0.1)

    _run = _WithMeans


@with_parameters
class MissSVM(TransductiveLearner):
    """A semi-supervised SVM, in which each positive bag's best instance must also be positive.

    An instance of a positive bag pays the lesser of its two hinge losses. The SVM alternates with their signs and the
    best instances until those repeat. The first round takes each positive bag as its mean. The paper's three costs
    are set by `C`, `class_weight` and `transduction`.

    References
    ----------
    Zhou and Xu, "On the relation between multi-instance learning and semi-supervised learning", ICML 2007.
    """

    _run = _WithWitnesses
