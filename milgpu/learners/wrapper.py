"""The base of classifiers that fit another one and answer with it."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from milgpu.core.bags import Bags, BagsLike
from milgpu.core.schema import Schema
from milgpu.learners.base import BagClassifier
from milgpu.runtime.errors import InputError


class Wrapper(BagClassifier):
    """Holds an unfitted `estimator`. A subclass's `fit` sets `classes_`, and its `_inner` is the fitted one."""

    estimator: BagClassifier

    @property
    def _inner(self) -> Any:
        raise NotImplementedError

    def _fitted(self) -> Any:
        self._check_fitted()
        return self._inner

    @property
    def n_features_in_(self) -> int:
        return self._fitted().n_features_in_

    @property
    def schema_(self) -> Schema:  # type: ignore[override]
        return self._fitted().schema_

    def classes_of(self, bags: Bags, labels: np.ndarray) -> np.ndarray:
        return check_classifier(self.estimator).classes_of(bags, labels)

    def decision_function(self, bags: BagsLike) -> np.ndarray:
        return self._fitted().decision_function(bags)

    def instance_scores(self, bags: BagsLike) -> np.ndarray:
        return self._fitted().instance_scores(bags)

    def bag_and_instance_scores(self, bags: BagsLike) -> tuple[np.ndarray, np.ndarray]:
        return self._fitted().bag_and_instance_scores(bags)

    def all_scores(self, bags: BagsLike) -> dict[str, np.ndarray]:
        return self._fitted().all_scores(bags)


def check_classifier(learner: Any) -> BagClassifier:
    if not isinstance(learner, BagClassifier):
        raise InputError(
            f"expected a milgpu learner, got {type(learner).__name__}; a classifier of instances goes inside SILWrapper"
        )
    return learner


def fit_copy(learner: BagClassifier, bags: Bags, labels: np.ndarray, **known: ArrayLike | None) -> BagClassifier:
    """Fit a copy of `learner`. What else is `known` of the bags, such as their groups, reaches it if it takes that."""
    taken = {name: value for name, value in known.items() if value is not None and has_fit_parameter(learner, name)}
    return clone(learner).fit(bags, labels, **taken)
