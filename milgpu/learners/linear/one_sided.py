"""Minimum one-sided disagreement over half-spaces."""

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import SEED, at_least
from milgpu.learners.base import Capabilities, Learner, parameter, with_parameters
from milgpu.solvers.half_spaces import best_half_space


@with_parameters
class OneSided(Learner):
    """The half-space that holds no instance of a negative bag, and as many instances of positive bags as it can.

    The first condition always holds on the training bags, so one wrong negative label can spoil the fit, and bag
    weights have no meaning. The second is met exactly for one or two features, and approximately for more.

    Attributes
    ----------
    coef_ : ndarray of shape (features,)
        For the scaled features. It has unit length, so a score is the distance from the boundary.
    intercept_ : float

    References
    ----------
    Simon, "PAC-learning in the presence of one-sided classification noise", ISAIM 2012.
    Theorem 1 of Doran and Ray, "Learning instance concepts from multiple-instance data with bags as distributions",
    AAAI 2014.
    """

    planes: int = parameter(
        default=100,
        allowed=at_least(0),
        search=[0, 10, 100],
        help="For more than two features, the number of planes in which the half-space is turned to its best angle.",
    )
    random_state: int | None = parameter(default=0, allowed=SEED, help="Draws those planes.")

    capabilities = Capabilities(cpu_only=True)

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        x = bags.x.cpu().numpy()
        in_positive_bag = np.repeat(y == 1, bags.sizes)
        rng = np.random.default_rng(self.random_state)
        self.coef_, threshold = best_half_space(x[in_positive_bag], x[~in_positive_bag], self.planes, rng)
        self.intercept_ = -threshold

    def _score_instances(self, bags: Bags) -> Tensor:
        return bags.x @ torch.tensor(self.coef_).to(bags.device) + self.intercept_
