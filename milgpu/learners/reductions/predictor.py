"""What a model file holds of a fitted scikit-learn estimator: the function that it computes, as plain arrays.

So the file needs no pickle, and outlives the version of scikit-learn. The fields are part of the model file format.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from sklearn.base import is_classifier
from sklearn.utils.metaestimators import available_if

from milgpu.core.registry import storable
from milgpu.learners.trees.extra_trees import forest_of_tree
from milgpu.learners.trees.forest import LEAF, Forest
from milgpu.solvers.kernels import KERNELS, Kernel, KernelExpansion
from milgpu.storage.modelfile import NotStorableError
from milgpu.storage.sklearn_settings import MODULE_OF, changed_parameters, is_listed

Step = Callable[[np.ndarray], np.ndarray]
ACTIVATIONS: dict[str, Step] = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "logistic": expit,
    "with_squares": lambda x: np.hstack([x, x**2]),
}
PROBES = 64  # random rows on which a predictor must agree with its estimator


@storable("Layer")
@dataclass(frozen=True, eq=False)
class Layer:
    """`activation(x @ weights + bias)`. Weights of shape (features,) multiply each feature by itself."""

    weights: np.ndarray
    bias: np.ndarray
    activation: str = "identity"

    def __call__(self, x: np.ndarray) -> np.ndarray:
        products = x * self.weights if self.weights.ndim == 1 else x @ self.weights
        return ACTIVATIONS[self.activation](products + self.bias)


@storable("Division")
@dataclass(frozen=True, eq=False)
class Division:
    """`x / divisors`. Multiplying by their inverses rounds otherwise, which breaks ties between neighbours."""

    divisors: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x / self.divisors


@storable("SupportVectors")
@dataclass(frozen=True, eq=False)
class SupportVectors:
    """A `KernelExpansion` of NumPy's rows."""

    expansion: KernelExpansion

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.expansion(torch.tensor(x)).numpy()


@storable("Neighbours")
@dataclass(frozen=True, eq=False)
class Neighbours:
    """The mean of `values` over the nearest of `rows`. The `settings` are those of `KNeighborsRegressor`."""

    rows: np.ndarray
    values: np.ndarray
    settings: dict[str, object]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        from sklearn.neighbors import KNeighborsRegressor

        return KNeighborsRegressor(**self.settings).fit(self.rows, self.values).predict(x)


@storable("Predictor")
@dataclass(frozen=True, eq=False)
class Predictor:
    """Answers as the estimator did, which was a regressor or a classifier of 0 and 1.

    Attributes
    ----------
    steps : list of callables
        Each takes the result of the one before, and the last gives a number for each row.
    output : {"value", "probability", "decision"}
        What that number is.
    slope : float or None
        For a "decision" that has a probability: the log odds over the decision.
    """

    steps: list[Step]
    output: str
    slope: float | None = None

    def _outputs(self, x: np.ndarray) -> np.ndarray:
        for step in self.steps:
            x = step(x)
        return x.ravel()

    @available_if(lambda self: self.output == "decision")
    def decision_function(self, x: np.ndarray) -> np.ndarray:
        """Of shape (rows,), for `x` of shape (rows, features)."""
        return self._outputs(x)

    @available_if(lambda self: self.output == "probability" or self.slope is not None)
    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        """Of shape (rows, 2)."""
        outputs = self._outputs(x)
        # An even vote stays even, in whatever order it was summed.
        positive = outputs.round(14) if self.slope is None else expit(self.slope * outputs)
        return np.column_stack([1 - positive, positive])

    def predict(self, x: np.ndarray) -> np.ndarray:
        """The value, or the class, of shape (rows,)."""
        if self.output == "value":
            return self._outputs(x)
        is_positive = self._outputs(x) > 0 if self.output == "decision" else self.predict_proba(x)[:, 1] > 0.5
        return is_positive.astype(np.int64)


def as_predictor(estimator: Any, rows: np.ndarray | None = None) -> Predictor:
    """Convert a fitted regressor, or a classifier of 0 and 1, or raise a `NotStorableError` that says why not.

    `rows`, of shape (rows, features), are some that it was fitted to. The result is checked among them too.
    """
    steps = _steps(estimator)
    if not is_classifier(estimator):
        predictor = Predictor(steps, "value")
    elif not hasattr(estimator, "decision_function"):
        predictor = Predictor(steps, "probability")
    elif hasattr(estimator, "predict_proba"):
        last = estimator[-1] if type(estimator).__name__ == "Pipeline" else estimator
        predictor = Predictor(steps, "decision", 2.0 if getattr(last, "loss", None) == "exponential" else 1.0)
    else:
        predictor = Predictor(steps, "decision")
    _check_agreement(estimator, predictor, _probes(estimator, rows))
    return predictor


def _probes(estimator: Any, rows: np.ndarray | None) -> np.ndarray:
    """Rows of many sizes around the origin, and rows between the training rows."""
    rng = np.random.default_rng(0)
    width = estimator.n_features_in_ if rows is None else rows.shape[1]
    around_origin = rng.normal(size=(PROBES, width)) * 10 ** rng.uniform(-1, 1, (PROBES, 1))
    if rows is None:
        return around_origin
    first, second = rng.choice(rows, (2, PROBES))
    return np.vstack([around_origin, first + rng.random((PROBES, 1)) * (second - first)])


def _check_agreement(estimator: Any, predictor: Predictor, rows: np.ndarray) -> None:
    """Some settings, such as a link function, change what an estimator computes."""
    methods = [name for name in ("decision_function", "predict_proba") if hasattr(predictor, name)]
    for method in methods or ["predict"]:
        if not np.allclose(getattr(predictor, method)(rows), getattr(estimator, method)(rows), rtol=1e-6, atol=1e-7):
            raise _refusal(estimator)


def _refusal(estimator: Any) -> NotStorableError:
    if is_listed(estimator):
        steps = [name for name, _ in getattr(estimator, "steps", ())]
        settings = f" with these settings ({', '.join(steps or changed_parameters(estimator))})"
        remedy = "change them"
    else:
        settings = ""
        remedy = "use one of scikit-learn's forests, boosters, SVMs or linear models"
    return NotStorableError(
        f"a {type(estimator).__name__}{settings} cannot be stored as plain arrays, and a model file holds no pickle; "
        f"{remedy}, or store this model with skops or joblib"
    )


def _steps(estimator: Any) -> list[Step]:
    if not is_listed(estimator):
        raise _refusal(estimator)
    name = type(estimator).__name__
    convert = _BY_PREFIX[next((prefix for prefix in _BY_PREFIX if name.startswith(prefix)), MODULE_OF[name])]
    return convert(estimator)


def _pipeline(pipeline: Any) -> list[Step]:
    parts = [part for _, part in pipeline.steps if part not in (None, "passthrough")]
    return [step for part in parts for step in _steps(part)]


def _scaler(scaler: Any) -> list[Step]:
    """By its own figures. A slope from two probes would lose its digits where the data lie far from zero."""
    if getattr(scaler, "clip", False):
        raise _refusal(scaler)
    ones = np.ones(scaler.n_features_in_)
    if hasattr(scaler, "min_"):
        return [Layer(scaler.scale_, scaler.min_)]
    centre = scaler.mean_ if getattr(scaler, "with_mean", False) else getattr(scaler, "center_", None)
    centring = [] if centre is None else [Layer(ones, -centre)]
    return [*centring, Division(ones if scaler.scale_ is None else scaler.scale_)]


def _principal_components(pca: Any) -> list[Step]:
    """In scikit-learn's own order of operations."""
    rotation = Layer(pca.components_.T, -(pca.mean_[None] @ pca.components_.T)[0])
    if not pca.whiten:
        return [rotation]
    deviations = np.sqrt(pca.explained_variance_).clip(np.finfo(float).eps)
    return [rotation, Division(deviations)]


def _projection(transformer: Any) -> list[Step]:
    """Of one that keeps the origin where it is."""
    images = np.asarray(transformer.transform(np.eye(transformer.n_features_in_)))
    return [Layer(images, np.zeros(images.shape[1]))]


def _linear(model: Any) -> list[Step]:
    return [Layer(np.reshape(model.coef_, (-1, 1)), np.ravel(model.intercept_))]


def _network(network: Any) -> list[Step]:
    activations = [network.activation] * (len(network.coefs_) - 1) + [network.out_activation_]
    if network.out_activation_ not in ("identity", "logistic"):
        raise _refusal(network)
    return [Layer(*parts) for parts in zip(network.coefs_, network.intercepts_, activations, strict=True)]


def _naive_bayes(model: Any) -> list[Step]:
    """The log odds are a linear function of the features and their squares, about the first class's mean."""
    means = model.theta_ - model.theta_[0]
    weights = np.hstack([means / model.var_, -0.5 / model.var_])
    bias = np.log(model.class_prior_) - (means**2 / model.var_ + np.log(model.var_)).sum(1) / 2
    centring = Layer(np.ones(model.n_features_in_), -model.theta_[0], "with_squares")
    return [centring, Layer(np.diff(weights, axis=0).T, np.diff(bias), "logistic")]


def _neighbours(model: Any) -> list[Step]:
    names = ("n_neighbors", "weights", "metric", "metric_params", "p", "algorithm")
    settings = {name: getattr(model, name) for name in names}
    return [Neighbours(model._fit_X, model._y.astype(np.float64), settings)]


def _svm(svm: Any) -> list[Step]:
    if svm.kernel not in KERNELS:
        raise _refusal(svm)
    kernel = Kernel(svm.kernel, float(svm._gamma), svm.degree, svm.coef0)
    coef = np.array(svm.dual_coef_[0])
    origin = svm.support_vectors_.mean(0) if svm.kernel == "rbf" and len(coef) else np.zeros(svm.n_features_in_)
    bias = float(svm.intercept_[0] + kernel.lowered * coef.sum())
    return [SupportVectors(KernelExpansion(kernel, origin, svm.support_vectors_ - origin, coef, bias))]


def _forest(forest: Any) -> list[Step]:
    return [Forest.joined([forest_of_tree(tree) for tree in forest.estimators_], 1 / len(forest.estimators_))]


def _ada_boost(booster: Any) -> list[Step]:
    votes = []
    for tree in booster.estimators_:
        if not hasattr(tree, "tree_"):
            raise _refusal(booster)
        own = forest_of_tree(tree)
        votes.append(replace(own, value=np.where(own.feature == LEAF, np.where(own.value > 0.5, 1.0, -1.0), own.value)))
    weights = booster.estimator_weights_
    return [Forest.joined(votes, 2 * weights[: len(votes)] / weights.sum())]


def _gradient_boosting(booster: Any) -> list[Step]:
    trees = [forest_of_tree(tree) for tree in booster.estimators_[:, 0]]
    return _with_baseline(booster, Forest.joined(trees, booster.learning_rate))


def _histogram_boosting(booster: Any) -> list[Step]:
    if booster.is_categorical_ is not None:
        raise _refusal(booster)
    trees = []
    for (tree,) in booster._predictors:
        nodes = tree.nodes
        feature = np.where(nodes["is_leaf"], LEAF, nodes["feature_idx"].astype(np.int64))
        value = np.where(nodes["is_leaf"], nodes["value"], nodes["num_threshold"])
        trees.append(Forest.of_tree(nodes["left"], nodes["right"], feature, value, single=False))
    return _with_baseline(booster, Forest.joined(trees, 1.0))


def _with_baseline(booster: Any, forest: Forest) -> list[Step]:
    """A booster starts from a constant."""
    origin = np.zeros((1, booster.n_features_in_))
    at_origin = booster.decision_function(origin) if is_classifier(booster) else booster.predict(origin)
    return [forest, Layer(np.ones(1), at_origin - forest(origin))]


# By the start of a class's name, and failing that by its module.
_BY_PREFIX: dict[str, Callable[[Any], list[Step]]] = {
    "AdaBoost": _ada_boost,
    "GradientBoosting": _gradient_boosting,
    "HistGradientBoosting": _histogram_boosting,
    "Linear": _linear,
    "PCA": _principal_components,
    "sklearn.decomposition": _projection,
    "sklearn.ensemble": _forest,
    "sklearn.feature_selection": _projection,
    "sklearn.linear_model": _linear,
    "sklearn.naive_bayes": _naive_bayes,
    "sklearn.neighbors": _neighbours,
    "sklearn.neural_network": _network,
    "sklearn.pipeline": _pipeline,
    "sklearn.preprocessing": _scaler,
    "sklearn.svm": _svm,
    "sklearn.tree": lambda tree: [forest_of_tree(tree)],
}
