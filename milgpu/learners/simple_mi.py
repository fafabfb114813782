"""Each bag as one row (Dong, "A comparison of multi-instance learning algorithms", MSc thesis, Waikato, 2006)."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import Rule, one_of
from milgpu.core.segments import bag_max, bag_mean
from milgpu.learners.base import with_parameters
from milgpu.learners.reduction import Reduction, probabilities
from milgpu.learners.trees import C45


@with_parameters
class SimpleMI(Reduction):
    """Fits `estimator`, by default C4.5, to a summary of each bag. The score is its probability less 0.5.

    Parameters
    ----------
    summary : each feature's "mean", its "midrange", or with "minmax" its least and its greatest value.
    """

    summary: str = "mean"
    _rules: ClassVar[dict[str, Rule]] = Reduction._rules | {"summary": one_of("mean", "midrange", "minmax")}
    _default = staticmethod(C45)

    def _rows(self, bags: Bags) -> Tensor:
        if self.summary == "mean":
            # A tree's thresholds are values that it has seen, so the order of a sum must not show.
            return bag_mean(bags.x, bags).float().double()
        low, high = -bag_max(-bags.x, bags), bag_max(bags.x, bags)
        return (low + high) / 2 if self.summary == "midrange" else torch.cat([low, high], 1)

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        self.estimator_ = self._fitted_to(self._rows(bags), y)

    def _score_bags(self, bags: Bags) -> Tensor:
        return probabilities(self.estimator_, self._rows(bags)) - 0.5
