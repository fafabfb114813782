"""The learners that hand their work to a scikit-learn classifier of single rows, on the host."""

import copy
from dataclasses import field
from typing import Any, Self

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import expit, logit
from sklearn.base import clone, is_classifier
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import has_fit_parameter
from torch import Tensor

from milgpu.core.bags import Bags, BagsLike
from milgpu.core.rules import SEED, Rule, at_least, one_of
from milgpu.core.segments import bag_max, bag_mean
from milgpu.core.targets import Regression
from milgpu.learners.base import Capabilities, Learner, parameter, with_parameters
from milgpu.learners.reductions.predictor import PROBES, as_predictor
from milgpu.learners.trees.tree import C45, Stump
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError
from milgpu.storage.sklearn_settings import is_fitted_sklearn

CLASSIFIER = one_of(None) | Rule(
    "a scikit-learn classifier or regressor", lambda value: hasattr(value, "fit") and hasattr(value, "predict")
)
POOLINGS = ["mean", "geometric", "max"]
SUMMARIES = ["mean", "midrange", "minmax"]
LEAST_STEP = 1e-6
MOST_STEP = 500.0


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
        bags = self._matched(bags)
        if self.target_.is_categorical and not self.target_.needs_one_vs_rest:
            positive = self._positive_probability(bags)
            return np.column_stack([1 - positive, positive])
        log_odds = self._scores(bags, ["bag"], compare=False)["bag"]
        for index, column in enumerate(getattr(self, "columns_", ())):
            if not isinstance(column, float):
                log_odds[:, index] = logit(column._positive_probability(bags).clip(1e-12, 1 - 1e-12))
        return self.target_.probabilities(log_odds)

    def _positive_probability(self, bags: Bags) -> np.ndarray:
        of_instances = self.estimator_.predict_proba(self._preprocessed(bags).x.cpu().numpy())[:, 1]
        return np.maximum.reduceat(of_instances, bags.starts)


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
        pool = bag_max if self.pooling == "max" else bag_mean
        if not self.target_.is_categorical:
            return pool(self._values(bags.x), bags)
        q = probabilities(self.estimator_, bags.x)
        p = pool(q.logit(0.001), bags).sigmoid() if self.pooling == "geometric" else pool(q, bags)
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


@with_parameters
class MIBoost(Reduction):
    """AdaBoost on bags. A bag's score is `sum_t c_t mean_j h_t(x_j)`, where each h is `estimator`'s label as -1 or 1.

    A round fits h to inherited labels under the bags' weights W. With e the share of a bag's instances that h gets
    wrong, c minimises `sum W exp(c (2 e - 1))`, whose terms are the next weights. Boosting ends when that has no
    positive, finite minimum. The default estimator is a stump.

    Attributes
    ----------
    estimators_ : list of classifiers
        Each round's h.
    coef_ : ndarray of shape (rounds run,)
        Each round's c.

    References
    ----------
    Xu and Frank, "Logistic regression and boosting for labeled bags of instances", PAKDD 2004.
    """

    rounds: int = parameter(default=10, allowed=at_least(1), search=[10, 30, 100], help="The most rounds of boosting.")

    _default = staticmethod(Stump)

    def _fit(self, bags: Bags, y: np.ndarray, sample_weight: np.ndarray | None = None) -> None:
        x = bags.x.cpu()
        inherited = np.repeat(y, bags.sizes)
        weights = np.full(len(bags), 1 / len(bags))
        estimators: list[Any] = []
        coef: list[float] = []
        for _ in monitor.counted("rounds", range(self.rounds)):
            h = self._fitted_to(x, inherited, bag_weights(bags, weights, sample_weight))
            mistakes = np.add.reduceat(1.0 * (h.predict(x.numpy()) != inherited), bags.starts)
            exponents = 2 * mistakes / bags.sizes - 1
            c = _step(weights if sample_weight is None else weights * sample_weight, exponents)
            if c or not estimators:  # a first round counts even if it is the last
                estimators.append(h)
                coef.append(c or 1.0)
            if not c:
                break
            weights = weights * np.exp(c * exponents)
            weights /= weights.sum()
        self.estimators_ = estimators
        self.coef_ = np.array(coef)

    def _score_bags(self, bags: Bags) -> Tensor:
        x = bags.x.cpu().numpy()
        votes = np.column_stack([2.0 * h.predict(x) - 1 for h in self.estimators_])
        return bag_mean(torch.tensor(votes).to(bags.device), bags) @ torch.tensor(self.coef_).to(bags.device)


def _step(weights: np.ndarray, exponents: np.ndarray) -> float:
    """The c that minimises `weights . exp(c * exponents)`, or 0 if no positive and finite one does."""

    def slope(c: float) -> float:
        return weights * exponents @ np.exp(c * (exponents - exponents.max()))

    if exponents.max() > 0 and slope(LEAST_STEP) < 0 < slope(MOST_STEP):
        return float(brentq(slope, LEAST_STEP, MOST_STEP, xtol=1e-12))
    return 0.0
