"""AdaBoost on bags."""

from typing import Any

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import at_least
from milgpu.core.segments import bag_mean
from milgpu.learners.base import parameter, with_parameters
from milgpu.learners.reductions.reduction import Reduction, bag_weights
from milgpu.learners.trees.tree import Stump
from milgpu.runtime import monitor

LEAST_STEP = 1e-6
MOST_STEP = 500.0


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
