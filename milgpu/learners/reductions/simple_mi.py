"""Each bag as one row."""

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import one_of
from milgpu.core.segments import bag_max, bag_mean
from milgpu.core.targets import Regression
from milgpu.learners.base import parameter, with_parameters
from milgpu.learners.reductions.reduction import Reduction, probabilities
from milgpu.learners.trees.tree import C45

SUMMARIES = ["mean", "midrange", "minmax"]


@with_parameters
class SimpleMI(Reduction):
    """Fits `estimator`, by default C4.5, to a summary of each bag. The score is its probability less 0.5.

    Covariates join the summary.

    Attributes
    ----------
    estimator_ : the fitted scikit-learn classifier

    References
    ----------
    Dong, "A comparison of multi-instance learning algorithms", MSc thesis, University of Waikato, 2006.
    """

    summary: str = parameter(
        default="mean",
        allowed=one_of(*SUMMARIES),
        search=SUMMARIES,
        help='Each feature\'s "mean", its "midrange", or with "minmax" its least and its greatest value.',
    )

    _default = staticmethod(C45)
    _targets = (*Reduction._targets, Regression)
    _takes_covariates = True

    def _rows(self, bags: Bags) -> Tensor:
        if self.summary == "mean":
            # A tree's thresholds are values that it has seen, so the order of a sum must not show.
            return bag_mean(bags.x, bags).float().double()
        low = -bag_max(-bags.x, bags)
        high = bag_max(bags.x, bags)
        return (low + high) / 2 if self.summary == "midrange" else torch.cat([low, high], 1)

    def _fit(self, bags: Bags, y: np.ndarray, sample_weight: np.ndarray | None = None) -> None:
        self.estimator_ = self._fitted_to(self._rows(bags), y, sample_weight)

    def _score_bags(self, bags: Bags) -> Tensor:
        if not self._has_classes():
            return self._values(self._rows(bags))
        return probabilities(self.estimator_, self._rows(bags)) - 0.5
