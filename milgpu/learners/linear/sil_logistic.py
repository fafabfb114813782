"""Single-instance learning with logistic regression."""

import numpy as np
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.segments import bag_max
from milgpu.learners.base import with_parameters
from milgpu.learners.linear.logistic import LogisticLearner


@with_parameters
class SILLogistic(LogisticLearner):
    """Logistic regression in which every instance takes its bag's label. A bag scores as its best instance.

    References
    ----------
    Doran and Ray, "Learning instance concepts from multiple-instance data with bags as distributions", AAAI 2014.
    """

    def _per_example(self, values: np.ndarray, bags: Bags) -> np.ndarray:
        return np.repeat(values, bags.sizes)

    def _example_logits(self, logits: Tensor, bags: Bags) -> Tensor:
        return logits

    def _bag_logits(self, logits: Tensor, bags: Bags) -> Tensor:
        return bag_max(logits, bags)
