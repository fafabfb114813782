"""Xu and Frank, "Logistic regression and boosting for labeled bags of instances" (PAKDD 2004)."""

from typing import Any, ClassVar

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import Rule, at_least
from milgpu.core.segments import bag_mean
from milgpu.learners.base import with_parameters
from milgpu.learners.reduction import Reduction, bag_weights
from milgpu.learners.trees import Stump


@with_parameters
class MIBoost(Reduction):
    """AdaBoost on bags. A bag's score is `sum_t c_t mean_j h_t(x_j)`, where each h is `estimator`'s label as -1 or 1.

    A round fits h to inherited labels under the bags' weights W. With e the share of a bag's instances that h gets
    wrong, c minimises `sum W exp(c (2 e - 1))`, whose terms are the next weights. Boosting ends when that has no
    positive, finite minimum. The default estimator is a stump.

    Attributes
    ----------
    estimators_, coef_ : each round's h and c.
    """

    rounds: int = 10
    _rules: ClassVar[dict[str, Rule]] = Reduction._rules | {"rounds": at_least(1)}
    _default = staticmethod(Stump)

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        inherited, weights, x = np.repeat(y, bags.sizes), np.full(len(bags), 1 / len(bags)), bags.x.cpu()
        self.estimators_, coef = list[Any](), list[float]()
        for _ in range(self.rounds):
            h = self._fitted_to(x, inherited, bag_weights(bags, weights))
            margins = 2 * np.add.reduceat(1.0 * (h.predict(x.numpy()) != inherited), bags.starts) / bags.sizes - 1
            c = _step(weights, margins)
            if c or not coef:  # a first round counts even if it is the last
                self.estimators_.append(h)
                coef.append(c or 1.0)
            if not c:
                break
            weights = weights * np.exp(c * margins)
            weights /= weights.sum()
        self.coef_ = np.array(coef)

    def _score_bags(self, bags: Bags) -> Tensor:
        x = bags.x.cpu().numpy()
        votes = np.column_stack([2.0 * h.predict(x) - 1 for h in self.estimators_])
        return bag_mean(torch.tensor(votes).to(bags.device), bags) @ torch.tensor(self.coef_).to(bags.device)


def _step(weights: np.ndarray, margins: np.ndarray) -> float:
    """c, or 0 if there is none."""

    def slope(c: float) -> float:
        return weights * margins @ np.exp(c * (margins - margins.max()))

    least, most = 1e-6, 500.0
    return (
        float(brentq(slope, least, most, xtol=1e-12)) if margins.max() > 0 > slope(least) and slope(most) > 0 else 0.0
    )
