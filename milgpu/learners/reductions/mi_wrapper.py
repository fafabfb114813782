"""A classifier of instances, with the bags weighing the same and the probabilities pooled."""

import numpy as np
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import one_of
from milgpu.core.segments import bag_max, bag_mean
from milgpu.core.targets import Regression
from milgpu.learners.base import parameter, with_parameters
from milgpu.learners.reductions.reduction import Reduction, bag_weights, probabilities
from milgpu.learners.trees.tree import C45

POOLINGS = ["mean", "geometric", "max"]


@with_parameters
class MIWrapper(Reduction):
    """Fits `estimator`, by default C4.5, to inherited labels, weighted so that all bags count the same.

    A score is a probability less 0.5. For regression a bag has the "max" of its instances' values, or else their mean.

    Attributes
    ----------
    estimator_ : the fitted scikit-learn classifier

    References
    ----------
    Frank and Xu, "Applying propositional learning algorithms to multi-instance data", University of Waikato, 2003.
    """

    pooling: str = parameter(
        default="mean",
        allowed=one_of(*POOLINGS),
        search=POOLINGS,
        help='A bag\'s probability is the "mean" of its instances\', their "max", or their normalised "geometric" '
        "mean, for which they are first kept 0.001 from 0 and 1.",
    )

    _default = staticmethod(C45)
    _targets = (*Reduction._targets, Regression)

    def _fit(self, bags: Bags, y: np.ndarray, sample_weight: np.ndarray | None = None) -> None:
        self.estimator_ = self._fitted_to(bags.x, np.repeat(y, bags.sizes), bag_weights(bags, counts=sample_weight))

    def _score_bags(self, bags: Bags) -> Tensor:
        if not self._has_classes():
            return (bag_max if self.pooling == "max" else bag_mean)(self._values(bags.x), bags)
        q = probabilities(self.estimator_, bags.x)
        if self.pooling == "geometric":
            p = bag_mean(q.logit(0.001), bags).sigmoid()
        elif self.pooling == "mean":
            p = bag_mean(q, bags)
        else:
            p = bag_max(q, bags)
        return (p - 0.5).round(decimals=12)  # an even split is negative, in whatever order it was summed
