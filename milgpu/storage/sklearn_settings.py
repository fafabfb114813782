"""Unfitted estimators of scikit-learn in model files: the name of a class from a fixed list, and its parameters."""

import importlib
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from milgpu.runtime.errors import InputError, listed

_BY_MODULE = {
    "decomposition": "PCA TruncatedSVD",
    "discriminant_analysis": "LinearDiscriminantAnalysis",
    "ensemble": "AdaBoostClassifier ExtraTreesClassifier ExtraTreesRegressor GradientBoostingClassifier "
    "GradientBoostingRegressor HistGradientBoostingClassifier HistGradientBoostingRegressor RandomForestClassifier "
    "RandomForestRegressor",
    "feature_selection": "VarianceThreshold",
    "linear_model": "BayesianRidge ElasticNet ElasticNetCV HuberRegressor Lasso LassoCV LinearRegression "
    "LogisticRegression LogisticRegressionCV Perceptron Ridge RidgeClassifier RidgeClassifierCV RidgeCV SGDClassifier "
    "SGDRegressor",
    "naive_bayes": "GaussianNB",
    "neighbors": "KNeighborsClassifier KNeighborsRegressor",
    "neural_network": "MLPClassifier MLPRegressor",
    "pipeline": "Pipeline",
    "preprocessing": "MaxAbsScaler MinMaxScaler RobustScaler StandardScaler",
    "svm": "LinearSVC LinearSVR NuSVC NuSVR SVC SVR",
    "tree": "DecisionTreeClassifier DecisionTreeRegressor ExtraTreeClassifier ExtraTreeRegressor",
}
MODULE_OF = {name: f"sklearn.{module}" for module, names in _BY_MODULE.items() for name in names.split()}


def is_listed(estimator: Any) -> bool:
    """Whether an object is of one of the listed classes. One of a subclass is not."""
    name = type(estimator).__name__
    return name in MODULE_OF and type(estimator) is _class_named(name)


def is_fitted_sklearn(value: Any) -> bool:
    """Whether an object is one of scikit-learn's own estimators, and has learnt from data."""
    if not type(value).__module__.startswith("sklearn."):
        return False
    parts = [value, *value.get_params().values()] if hasattr(value, "get_params") else []
    return any("n_features_in_" in getattr(part, "__dict__", ()) for part in parts)


def changed_parameters(estimator: Any) -> dict[str, Any]:
    """Those that differ from the defaults. scikit-learn's releases add and remove others."""
    declared = inspect.signature(type(estimator)).parameters
    parameters = estimator.get_params(deep=False)
    return {name: value for name, value in parameters.items() if repr(value) != repr(declared[name].default)}


def built(name: str, parameters: Mapping[str, Any]) -> Any:
    """An unfitted estimator of a listed class."""
    if name not in MODULE_OF:
        raise InputError(f"it holds scikit-learn's {name!r}, which this release does not store; upgrade milgpu")
    kind = _class_named(name)
    unknown = [key for key in parameters if key not in inspect.signature(kind).parameters]
    if unknown:
        message = (
            f"this scikit-learn's {name} has no {listed(unknown)}; the model predicts as it did, but a refit will not"
        )
        warnings.warn(message, stacklevel=2)
    return kind(**{key: value for key, value in parameters.items() if key not in unknown})


def _class_named(name: str) -> type:
    return getattr(importlib.import_module(MODULE_OF[name]), name)
