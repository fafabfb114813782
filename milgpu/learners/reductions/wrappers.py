"""Any scikit-learn classifier as a learner of bags: on inherited labels, or on a summary of each bag."""

from typing import Any

import numpy as np
import torch
from scipy.special import logit
from sklearn.utils.metaestimators import available_if
from torch import Tensor

from milgpu.core.bags import Bags, BagsLike
from milgpu.core.rules import one_of
from milgpu.core.segments import bag_max, bag_mean
from milgpu.core.targets import Regression
from milgpu.data.matching import in_layout_of
from milgpu.learners.base import parameter, with_parameters
from milgpu.learners.reductions.reduction import Reduction, bag_weights, probabilities
from milgpu.learners.trees.tree import C45

POOLINGS = ["mean", "geometric", "max"]
SUMMARIES = ["mean", "midrange", "minmax"]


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

    capabilities = Reduction.capabilities.extended([Regression])

    def _default(self) -> Any:
        from sklearn.ensemble import RandomForestClassifier

        return RandomForestClassifier()

    def _fit(self, bags: Bags, y: np.ndarray, sample_weight: np.ndarray | None = None) -> None:
        weights = None if sample_weight is None else np.repeat(sample_weight, bags.sizes)
        self.estimator_ = self._fitted_to(bags.x, np.repeat(y, bags.sizes), weights)

    def _score_instances(self, bags: Bags) -> Tensor:
        if not self.target_.is_categorical:
            return self._values(bags.x)
        if not hasattr(self.estimator_, "decision_function"):
            return probabilities(self.estimator_, bags.x) - 0.5
        return torch.tensor(self.estimator_.decision_function(bags.x.cpu().numpy())).double().to(bags.device)

    @available_if(lambda self: self.estimator is None or hasattr(self.estimator, "predict_proba"))
    def predict_proba(self, bags: BagsLike) -> np.ndarray:
        """The probabilities of each bag's most positive instance, of shape (bags, classes or labels)."""
        if hasattr(self, "columns_") or not self.target_.is_categorical:
            return self._probabilities_by_column(bags)
        bags = self._preprocessed(self._matched(bags))
        of_instances = self.estimator_.predict_proba(bags.x.cpu().numpy())[:, 1]
        positive = np.maximum.reduceat(of_instances, bags.starts)
        return np.column_stack([1 - positive, positive])

    def _probabilities_by_column(self, bags: BagsLike) -> np.ndarray:
        self._check_fitted()
        bags = in_layout_of(bags, self.schema_)  # once for all the columns
        log_odds = self.decision_function(bags)
        for index, column in enumerate(getattr(self, "columns_", ())):
            if not isinstance(column, float):
                log_odds[:, index] = logit(column.predict_proba(bags)[:, 1].clip(1e-12, 1 - 1e-12))
        return self.target_.probabilities(log_odds)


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
    capabilities = Reduction.capabilities.extended([Regression])

    def _fit(self, bags: Bags, y: np.ndarray, sample_weight: np.ndarray | None = None) -> None:
        self.estimator_ = self._fitted_to(bags.x, np.repeat(y, bags.sizes), bag_weights(bags, counts=sample_weight))

    def _score_bags(self, bags: Bags) -> Tensor:
        if not self.target_.is_categorical:
            return (bag_max if self.pooling == "max" else bag_mean)(self._values(bags.x), bags)
        q = probabilities(self.estimator_, bags.x)
        if self.pooling == "geometric":
            p = bag_mean(q.logit(0.001), bags).sigmoid()
        elif self.pooling == "mean":
            p = bag_mean(q, bags)
        else:
            p = bag_max(q, bags)
        return (p - 0.5).round(decimals=12)  # an even split is negative, in whatever order it was summed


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
    capabilities = Reduction.capabilities.extended([Regression], covariates=True)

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
        if not self.target_.is_categorical:
            return self._values(self._rows(bags))
        return probabilities(self.estimator_, self._rows(bags)) - 0.5
