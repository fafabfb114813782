"""Single-instance learning with extra trees."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import one_of
from milgpu.core.segments import bag_max, bag_mean
from milgpu.learners.base import Solution, Task, parameter, with_parameters
from milgpu.learners.trees.extra_trees import ForestLearner
from milgpu.learners.trees.forest import Forest
from milgpu.runtime import monitor

POOLINGS = {"mean": bag_mean, "max": bag_max}


@with_parameters
class SILForest(ForestLearner):
    """Extremely randomised trees on instances that take their bags' labels. A score is a probability less 0.5.

    It ranks instances well without tuning. As with any learner on inherited labels, a probability of one half suits
    neither level as a cut, so by default the fitted cuts are taken from the scores: see `threshold`.

    References
    ----------
    Doran and Ray, "Learning instance concepts from multiple-instance data with bags as distributions", AAAI 2014.
    Geurts, Ernst and Wehenkel, "Extremely randomized trees", Machine Learning 63, 2006.
    """

    pooling: str = parameter(
        default="mean",
        allowed=one_of(*POOLINGS),
        search=list(POOLINGS),
        help='A bag scores as the "mean" of its instances, or as their "max", which suits few witnesses in large bags.',
    )

    min_samples_leaf: int = parameter(default=3)

    _batched = frozenset({"pooling"})
    _labels_vary = True
    _stays_on_host = True

    def _score_instances(self, bags: Bags) -> Tensor:
        return self._forest_scores(self.forest_, bags.x)

    def _pooled(self, instance_scores: Tensor, bags: Bags) -> Tensor:
        return POOLINGS[self.pooling](instance_scores, bags)

    def _fit_batch(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[Solution]:
        return self._fit_values(bags, tasks)

    def _fit_values(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        """Tasks that differ only in `pooling` share a forest."""
        grown: dict[bytes, tuple[Forest, Tensor]] = {}
        solutions = []
        for task in monitor.counted("forests", tasks):
            codes = task.codes(bags)
            key = task.train.tobytes() + codes.tobytes() + task.counts(bags).tobytes()
            if key not in grown:
                training = bags.take(task.train)
                weights = None if task.weights is None else np.repeat(task.weights, training.sizes)
                forest = self._grown(training.x, np.repeat(codes[task.train], training.sizes), weights)
                grown[key] = forest, self._forest_scores(forest, bags.x)
            forest, instance_scores = grown[key]
            bag_scores = task.learner._pooled(instance_scores, bags).cpu().numpy()
            solutions.append(Solution(bag_scores, partial(task.learner._keep, forest, bag_scores)))
        return solutions

    def _keep(self, forest: Forest, bag_scores: np.ndarray) -> None:
        self.forest_ = forest
        self._warn_if_constant(bag_scores, 1e-9 * getattr(self.target_, "deviation", 1.0))
