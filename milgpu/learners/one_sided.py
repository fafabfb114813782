"""Minimum one-sided disagreement (Simon, ISAIM 2012), the learner of Theorem 1 in Doran and Ray (AAAI 2014)."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import SEED, Rule, at_least
from milgpu.learners.base import Learner, with_parameters
from milgpu.solvers.half_spaces import best_half_space


@with_parameters
class OneSided(Learner):
    """The half-space that holds no instance of a negative bag, and as many instances of positive bags as it can.

    The first condition always holds on the training bags, so one wrong negative label can spoil the fit. The second
    is met exactly for one or two features, and approximately for more.

    Parameters
    ----------
    planes : for more than two features, the number of planes in which the half-space is turned to its best angle.

    Attributes
    ----------
    coef_, intercept_ : for the scaled features; a score is the distance from the boundary.
    """

    planes: int = 100
    random_state: int | None = 0
    _rules: ClassVar[dict[str, Rule]] = Learner._rules | {"planes": at_least(0), "random_state": SEED}

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        x, inherited = bags.x.cpu().numpy(), np.repeat(y == 1, bags.sizes)
        rng = np.random.default_rng(self.random_state)
        self.coef_, threshold = best_half_space(x[inherited], x[~inherited], self.planes, rng)
        self.intercept_ = -threshold

    def _score_instances(self, bags: Bags) -> Tensor:
        return bags.x @ torch.tensor(self.coef_).to(bags.device) + self.intercept_
