"""What a model file holds of a fitted scikit-learn estimator: the function that it computes, as plain arrays.

So the file needs no pickle, and outlives the version of scikit-learn. The fields are part of the model file format.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit
from sklearn.utils.metaestimators import available_if

from milgpu.core.registry import storable
from milgpu.solvers.kernels import KernelExpansion

Step = Callable[[np.ndarray], np.ndarray]
ACTIVATIONS: dict[str, Step] = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "logistic": expit,
    "with_squares": lambda x: np.hstack([x, x**2]),
}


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
