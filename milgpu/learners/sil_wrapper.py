"""Single-instance learning round any scikit-learn classifier."""

from typing import Any

import numpy as np
import torch
from sklearn.utils.metaestimators import available_if
from torch import Tensor

from milgpu.core.bags import Bags, BagsLike
from milgpu.learners.base import with_parameters
from milgpu.learners.reduction import Reduction, probabilities


@with_parameters
class SILWrapper(Reduction):
    """Fits `estimator`, by default a random forest, to inherited labels of 0 and 1.

    An instance's score is the estimator's decision function, or else its probability less 0.5, or else its label
    less 0.5.
    """

    scale: str | None = "standard"

    def _default(self) -> Any:
        from sklearn.ensemble import RandomForestClassifier

        return RandomForestClassifier()

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        self.estimator_ = self._fitted_to(bags.x, np.repeat(y, bags.sizes))

    def _score_instances(self, bags: Bags) -> Tensor:
        if not hasattr(self.estimator_, "decision_function"):
            return probabilities(self.estimator_, bags.x) - 0.5
        return torch.tensor(self.estimator_.decision_function(bags.x.cpu().numpy())).double().to(bags.device)

    @available_if(lambda self: self.estimator is None or hasattr(self.estimator, "predict_proba"))
    def predict_proba(self, bags: BagsLike) -> np.ndarray:
        """`(bags, 2)`: the probabilities of each bag's most positive instance."""
        bags = self._transform(bags)
        positive = np.maximum.reduceat(self.estimator_.predict_proba(bags.x.cpu().numpy())[:, 1], bags.starts)
        return np.column_stack([1 - positive, positive])
