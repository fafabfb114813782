"""What the learners share that hand their work to a scikit-learn classifier of single rows, on the host."""

import copy
from dataclasses import field
from typing import Any, Self

import numpy as np
import torch
from scipy.special import expit
from sklearn.base import clone, is_classifier
from sklearn.utils.validation import has_fit_parameter
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import SEED, Rule, one_of
from milgpu.learners.base import Capabilities, Learner, parameter, with_parameters
from milgpu.learners.reductions.conversion import PROBES, as_predictor
from milgpu.runtime.errors import InputError
from milgpu.storage.sklearn_settings import is_fitted_sklearn

CLASSIFIER = one_of(None) | Rule(
    "a scikit-learn classifier or regressor", lambda value: hasattr(value, "fit") and hasattr(value, "predict")
)


@with_parameters
class Reduction(Learner):
    """The base of the learners that fit a scikit-learn classifier. A subclass defines `_default`, its default one."""

    estimator: Any = parameter(
        default=None,
        kw_only=False,
        allowed=CLASSIFIER,
        help="The classifier or pipeline; None for this learner's default one. For regression, a regressor, and by "
        "default a random forest. One that takes no `sample_weight` is fitted to rows drawn by their weights.",
    )
    scale: str | None = parameter(default=None)
    random_state: int | None = parameter(
        default=0,
        allowed=SEED,
        help="For that draw, and for every part of the estimator that takes a seed and has none.",
    )

    estimator_: Any = field(init=False)
    estimators_: list[Any] = field(init=False)

    capabilities = Capabilities(weights=True, cpu_only=True, float32=True)  # scikit-learn's trees work in float32
    _probe_rows: Any = field(default=None, init=False)

    def _default(self) -> Any:
        raise NotImplementedError

    def set_params(self, **params: Any) -> Self:
        """Set parameters, as in scikit-learn. `estimator__NAME` also reaches the default estimator."""
        if any(key.startswith("estimator__") for key in params) and params.get("estimator", self.estimator) is None:
            params["estimator"] = self._default()
        return super().set_params(**params)

    def _stored_as(self) -> Self:
        """A model file holds the settings of scikit-learn's estimator, and the function that it has learnt."""
        fitted = [getattr(self, "estimator_", None), *getattr(self, "estimators_", ())]
        if not any(map(is_fitted_sklearn, [self.estimator, *fitted])):
            return self
        stored = copy.copy(self)
        stored.estimator = None if self.estimator is None else clone(self.estimator)
        if hasattr(self, "estimator_"):
            stored.estimator_ = self._storable(self.estimator_)
        if hasattr(self, "estimators_"):
            stored.estimators_ = list(map(self._storable, self.estimators_))
        return stored

    def _storable(self, estimator: Any) -> Any:
        return as_predictor(estimator, self._probe_rows) if is_fitted_sklearn(estimator) else estimator

    def _regressor(self) -> Any:
        from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

        if self.estimator is None:
            return RandomForestRegressor(max_features=1 / 3)
        if type(self.estimator) is RandomForestClassifier:  # as a search of the default estimator makes
            changed = self.estimator.get_params().items() - RandomForestClassifier().get_params().items()
            return RandomForestRegressor(max_features=1 / 3).set_params(**dict(changed))
        if is_classifier(self.estimator):
            raise InputError(f"{type(self.estimator).__name__} is a classifier; target=regression needs a regressor")
        return clone(self.estimator)

    def _values(self, x: Tensor) -> Tensor:
        """The regressor's predictions for rows of shape (rows, features), in the labels' own units."""
        predictions = np.ravel(self.estimator_.predict(x.cpu().numpy()))
        return self.target_.scores(torch.tensor(predictions, dtype=torch.float64).to(x.device))

    def _fitted_to(self, x: Tensor, y: np.ndarray, weights: np.ndarray | None = None) -> Any:
        """A new estimator, fitted to rows of shape (rows, features) with labels and weights of shape (rows,)."""
        if self.target_.is_categorical:
            estimator = self._default() if self.estimator is None else clone(self.estimator)
        else:
            estimator = self._regressor()
            y = self.target_.standardised(y)
        for name, value in estimator.get_params().items():
            if name.split("__")[-1] == "random_state" and value is None:
                estimator.set_params(**{name: self.random_state})
        rows = x.cpu().numpy()
        self._probe_rows = rows[:: max(1, len(rows) // PROBES)].copy()  # which no model file holds
        if weights is None or np.abs(weights - 1).max() < 1e-12:
            return estimator.fit(rows, y)
        if has_fit_parameter(estimator, "sample_weight"):
            return estimator.fit(rows, y, sample_weight=weights)
        # Systematic resampling: a row comes as often as its share of the weight says, rounded up or down.
        marks = (np.arange(len(y)) + np.random.default_rng(self.random_state).random()) * weights.mean()
        drawn = np.searchsorted(np.cumsum(weights), marks).clip(max=len(y) - 1)
        return estimator.fit(rows[drawn], y[drawn])


def probabilities(estimator: Any, x: Tensor) -> Tensor:
    """The probability of the positive class; for want of that, the sigmoid of the decision function, or the label.

    Parameters
    ----------
    estimator : a fitted scikit-learn classifier of 0 and 1
    x : tensor of shape (rows, features)

    Returns
    -------
    tensor of shape (rows,)
        On the device of `x`.
    """
    rows = x.cpu().numpy()
    if hasattr(estimator, "predict_proba"):
        values = estimator.predict_proba(rows)[:, 1]
    elif hasattr(estimator, "decision_function"):
        values = expit(estimator.decision_function(rows))
    else:
        values = estimator.predict(rows)
    return torch.tensor(values, dtype=torch.float64).to(x.device)


def bag_weights(bags: Bags, weights: np.ndarray | float = 1.0, counts: np.ndarray | None = None) -> np.ndarray:
    """Share each bag's weight among its instances.

    Parameters
    ----------
    bags : Bags
    weights : ndarray of shape (bags,), or a number
    counts : ndarray of shape (bags,), optional
        How many times each bag counts; by default once.

    Returns
    -------
    ndarray of shape (instances,)
        They sum to the number of instances, each counted as often as its bag.
    """
    shares = np.repeat(weights / bags.sizes, bags.sizes)
    if counts is None:
        return shares / shares.mean()
    shares *= np.repeat(counts, bags.sizes)
    return shares * (counts @ bags.sizes / shares.sum())
