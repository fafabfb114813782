"""Single-instance learning around any scikit-learn classifier."""

from typing import Any

import numpy as np
import torch
from scipy.special import logit
from sklearn.utils.metaestimators import available_if
from torch import Tensor

from milgpu.core.bags import Bags, BagsLike
from milgpu.core.targets import Regression
from milgpu.data.matching import in_layout_of
from milgpu.learners.base import parameter, with_parameters
from milgpu.learners.reductions.reduction import Reduction, probabilities


@with_parameters
class SILWrapper(Reduction):
    """Fits `estimator`, by default a random forest, to instances that take their bags' labels, as 0 and 1.

    An instance's score is the estimator's decision function, or else its probability less 0.5, or else its label
    less 0.5. A bag scores as its best instance, and for regression as their mean.

    Attributes
    ----------
    estimator_ : the fitted scikit-learn classifier

    References
    ----------
    Doran and Ray, "Learning instance concepts from multiple-instance data with bags as distributions", AAAI 2014.
    """

    estimator: Any = parameter(default=None, kw_only=False, search={"min_samples_leaf": [1, 2, 5, 10]})
    scale: str | None = parameter(default="auto")

    _targets = (*Reduction._targets, Regression)

    def _default(self) -> Any:
        from sklearn.ensemble import RandomForestClassifier

        return RandomForestClassifier()

    def _fit(self, bags: Bags, y: np.ndarray, sample_weight: np.ndarray | None = None) -> None:
        weights = None if sample_weight is None else np.repeat(sample_weight, bags.sizes)
        self.estimator_ = self._fitted_to(bags.x, np.repeat(y, bags.sizes), weights)

    def _score_instances(self, bags: Bags) -> Tensor:
        if not self._has_classes():
            return self._values(bags.x)
        if not hasattr(self.estimator_, "decision_function"):
            return probabilities(self.estimator_, bags.x) - 0.5
        return torch.tensor(self.estimator_.decision_function(bags.x.cpu().numpy())).double().to(bags.device)

    @available_if(lambda self: self.estimator is None or hasattr(self.estimator, "predict_proba"))
    def predict_proba(self, bags: BagsLike) -> np.ndarray:
        """The probabilities of each bag's most positive instance, of shape (bags, classes or labels)."""
        if "columns_" in vars(self) or not self._has_classes():
            return self._probabilities_by_column(bags)
        bags = self._transform(bags)
        of_instances = self.estimator_.predict_proba(bags.x.cpu().numpy())[:, 1]
        positive = np.maximum.reduceat(of_instances, bags.starts)
        return np.column_stack([1 - positive, positive])

    def _probabilities_by_column(self, bags: BagsLike) -> np.ndarray:
        self._check_fitted()
        bags = in_layout_of(bags, self.schema_)  # once for all the columns
        log_odds = self.decision_function(bags)
        for index, column in enumerate(vars(self).get("columns_", ())):
            if not isinstance(column, float):
                log_odds[:, index] = logit(column.predict_proba(bags)[:, 1].clip(1e-12, 1 - 1e-12))
        return self.target_.probabilities(log_odds)
