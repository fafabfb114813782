"""What the learners share that hand their work to a scikit-learn classifier of single rows, on the host."""

from dataclasses import field
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.special import expit
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import SEED, Rule, one_of
from milgpu.learners.base import Learner, with_parameters

CLASSIFIER = one_of(None) | Rule(
    "a scikit-learn classifier", lambda value: hasattr(value, "fit") and hasattr(value, "predict")
)


@with_parameters
class Reduction(Learner):
    """
    Parameters
    ----------
    estimator : a scikit-learn classifier or pipeline; None for the learner's own default. One that takes no
        `sample_weight` is fitted to rows drawn by their weights.
    random_state : for that draw, and for every part of the estimator that takes a seed and has none.
    """

    estimator: Any = field(default=None, kw_only=False)
    scale: str | None = None
    random_state: int | None = 0
    _rules: ClassVar[dict[str, Rule]] = Learner._rules | {"estimator": CLASSIFIER, "random_state": SEED}

    def _default(self) -> Any:
        raise NotImplementedError

    def _fitted_to(self, x: Tensor, y: np.ndarray, weights: np.ndarray | None = None) -> Any:
        estimator, rows = self._default() if self.estimator is None else clone(self.estimator), x.cpu().numpy()
        unseeded = [k for k, v in estimator.get_params().items() if k.split("__")[-1] == "random_state" and v is None]
        estimator.set_params(**dict.fromkeys(unseeded, self.random_state))
        if weights is None or np.ptp(weights) < 1e-12:
            return estimator.fit(rows, y)
        if has_fit_parameter(estimator, "sample_weight"):
            return estimator.fit(rows, y, sample_weight=weights)
        # Evenly spaced draws: a row comes as often as its weight says, rounded up or down.
        marks = (np.arange(len(y)) + np.random.default_rng(self.random_state).random()) * weights.mean()
        drawn = np.searchsorted(np.cumsum(weights), marks).clip(max=len(y) - 1)
        return estimator.fit(rows[drawn], y[drawn])


def probabilities(estimator: Any, x: Tensor) -> Tensor:
    """Of the positive class; for want of those, the sigmoid of the decision function, or the label."""
    rows = x.cpu().numpy()
    if hasattr(estimator, "predict_proba"):
        values = estimator.predict_proba(rows)[:, 1]
    else:
        values = expit(estimator.decision_function(rows)) if hasattr(estimator, "decision_function") else None
    return torch.tensor(estimator.predict(rows) if values is None else values, dtype=torch.float64).to(x.device)


def bag_weights(bags: Bags, weights: np.ndarray | float = 1.0) -> np.ndarray:
    """Each bag's weight, shared among its instances, and scaled to a mean of 1."""
    each = np.repeat(weights / bags.sizes, bags.sizes)
    return each / each.mean()
