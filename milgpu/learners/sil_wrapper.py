"""Single-instance learning round any scikit-learn classifier."""

from typing import Any, ClassVar

import numpy as np
import torch
from sklearn.base import clone
from sklearn.utils.metaestimators import available_if
from torch import Tensor

from milgpu.bags import Bags, BagsLike
from milgpu.learners.base import Learner
from milgpu.learners.rules import SEED, Rule, one_of

CLASSIFIER = one_of(None) | Rule(
    "a scikit-learn classifier", lambda value: hasattr(value, "fit") and hasattr(value, "predict")
)


class SILWrapper(Learner):
    """Fits `estimator` to inherited labels of 0 and 1, on the host.

    An instance's score is the estimator's decision function, or else its probability less 0.5, or else its label
    less 0.5.

    Parameters
    ----------
    estimator : a scikit-learn classifier or pipeline; None for a random forest.
    random_state : given to every part of the estimator that takes a seed and has none.
    """

    estimator: Any
    random_state: int | None
    _rules: ClassVar[dict[str, Rule]] = Learner._rules | {"estimator": CLASSIFIER, "random_state": SEED}

    def __init__(
        self,
        estimator: Any = None,
        *,
        scale: str | None = "standard",
        positive: Any = None,
        random_state: int | None = 0,
        device: str | torch.device = "auto",
    ) -> None:
        self._store(locals())

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        from sklearn.ensemble import RandomForestClassifier

        estimator = RandomForestClassifier() if self.estimator is None else clone(self.estimator)
        unseeded = [k for k, v in estimator.get_params().items() if k.split("__")[-1] == "random_state" and v is None]
        estimator.set_params(**dict.fromkeys(unseeded, self.random_state))
        self.estimator_ = estimator.fit(bags.x.cpu().numpy(), np.repeat(y, bags.sizes))

    def _score_instances(self, bags: Bags) -> Tensor:
        x = bags.x.cpu().numpy()
        if hasattr(self.estimator_, "decision_function"):
            scores = self.estimator_.decision_function(x)
        elif hasattr(self.estimator_, "predict_proba"):
            scores = self.estimator_.predict_proba(x)[:, 1] - 0.5
        else:
            scores = self.estimator_.predict(x) - 0.5
        return torch.tensor(scores, dtype=torch.float64).to(bags.device)

    @available_if(lambda self: self.estimator is None or hasattr(self.estimator, "predict_proba"))
    def predict_proba(self, bags: BagsLike) -> np.ndarray:
        """`(bags, 2)`: the probabilities of each bag's most positive instance."""
        bags = self._transform(bags)
        positive = np.maximum.reduceat(self.estimator_.predict_proba(bags.x.cpu().numpy())[:, 1], bags.starts)
        return np.column_stack([1 - positive, positive])
