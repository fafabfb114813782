"""MICA: a positive bag as a convex combination of its instances."""

from collections.abc import Sequence

import numpy as np

from milgpu.core.bags import Bags
from milgpu.learners.base import Task, with_parameters
from milgpu.learners.svm.alternation import AlternatingLandmarkLearner, Round, Run
from milgpu.learners.svm.examples import Examples
from milgpu.solvers.kernels import Gram
from milgpu.solvers.landmarks import LandmarkGram
from milgpu.solvers.mixtures import MixedGram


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
