"""Extra trees on a summary of each bag."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.learners.base import with_parameters
from milgpu.learners.base.summaries import SummaryLearner, bag_quantiles
from milgpu.learners.trees.extra_trees import ForestLearner
from milgpu.learners.trees.forest import LEAF


@with_parameters
class SummaryForest(ForestLearner, SummaryLearner):
    """Extremely randomised trees on some quantiles of each feature in a bag. A score is a probability less 0.5.

    It needs no tuning, and is often the best single learner of bags. An instance scores as a bag of one, which is
    unlike any training bag; to rank instances, use `SILForest`.

    References
    ----------
    Geurts, Ernst and Wehenkel, "Extremely randomized trees", Machine Learning 63, 2006.

    Examples
    --------
    >>> import milgpu
    >>> data = milgpu.fetch("digits")
    >>> SummaryForest(trees=20).fit(data.bags, data.labels).predict(data.bags[:3]).shape
    (3,)
    """

    def _fit(self, bags: Bags, y: np.ndarray, sample_weight: np.ndarray | None = None) -> None:
        self.forest_ = self._grown(bag_quantiles(bags, self.quantiles), y, sample_weight)

    def _score_bags(self, bags: Bags) -> Tensor:
        """Every quantile of a bag of one is its instance, so the trees read that, and no summary is made."""
        if bags.n_instances > len(bags):
            return super()._score_bags(bags)
        feature = self.forest_.feature
        on_instances = replace(self.forest_, feature=np.where(feature == LEAF, feature, feature % bags.n_features))
        return self._forest_scores(on_instances, bags.x)

    def _score_summaries(self, summaries: Tensor) -> Tensor:
        return self._forest_scores(self.forest_, summaries)
