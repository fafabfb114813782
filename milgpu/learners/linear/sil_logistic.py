"""Single-instance learning with logistic regression."""

import numpy as np
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.segments import bag_max
from milgpu.learners.base import with_parameters
from milgpu.learners.linear.logistic import LogisticLearner
from milgpu.solvers.logistic.losses import InstanceLoss, Loss


@with_parameters
class SILLogistic(LogisticLearner):
    """Logistic regression in which every instance takes its bag's label. A bag scores as its best instance.

    For regression a bag scores as the mean of its instances, and for survival its hazard is the mean of theirs.

    References
    ----------
    Doran and Ray, "Learning instance concepts from multiple-instance data with bags as distributions", AAAI 2014.
    """

    _on_instances = True

    def _loss(self, bags: Bags, positive: np.ndarray) -> Loss:
        return InstanceLoss(bags, positive)

    def _bag_logits(self, logits: Tensor, bags: Bags) -> Tensor:
        return bag_max(logits, bags)
