"""Frank and Xu, "Applying propositional learning algorithms to multi-instance data" (Waikato, 2003)."""

from typing import ClassVar

import numpy as np
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import Rule, one_of
from milgpu.core.segments import bag_max, bag_mean
from milgpu.learners.base import with_parameters
from milgpu.learners.reduction import Reduction, bag_weights, probabilities
from milgpu.learners.trees import C45


@with_parameters
class MIWrapper(Reduction):
    """Fits `estimator`, by default C4.5, to inherited labels, weighted so that all bags count the same.

    A score is a probability less 0.5.

    Parameters
    ----------
    pooling : a bag's probability is the "mean" of its instances', their "max", or their normalised "geometric" mean,
        for which they are first kept 0.001 from 0 and 1.
    """

    pooling: str = "mean"
    _rules: ClassVar[dict[str, Rule]] = Reduction._rules | {"pooling": one_of("mean", "geometric", "max")}
    _default = staticmethod(C45)

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        self.estimator_ = self._fitted_to(bags.x, np.repeat(y, bags.sizes), bag_weights(bags))

    def _score_bags(self, bags: Bags) -> Tensor:
        q = probabilities(self.estimator_, bags.x)
        if self.pooling == "geometric":
            p = bag_mean(q.logit(0.001), bags).sigmoid()
        else:
            p = (bag_mean if self.pooling == "mean" else bag_max)(q, bags)
        return (p - 0.5).round(decimals=12)  # an even split is negative, in whatever order it was summed
