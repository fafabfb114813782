"""The weak learner of Auer and Ortner's boosting."""

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.learners.base import Capabilities, Learner, parameter, with_parameters
from milgpu.runtime import monitor
from milgpu.solvers.distances import TIE, at_most, nearest_in_sets


@with_parameters
class OptimalBall(Learner):
    """The ball around an instance of a positive bag that labels most training bags rightly.

    The radius lies midway between two bags' distances. A tie goes to the larger radius, and then to the earlier
    centre. An instance's score is `radius^2 - distance^2`.

    Attributes
    ----------
    centre_ : ndarray of shape (features,)
        In scaled features.
    radius_ : float

    References
    ----------
    Auer and Ortner, "A boosting approach to multiple instance learning", ECML 2004.
    """

    scale: str | None = parameter(default="auto_minmax", search=["auto_minmax", "auto"])

    capabilities = Capabilities(weights=True)

    def _fit(self, bags: Bags, y: np.ndarray, sample_weight: np.ndarray | None = None) -> None:
        weights = np.ones(len(bags)) if sample_weight is None else sample_weight
        bag_gains = torch.tensor((2.0 * y - 1) * weights).to(bags.device)  # of taking each bag into the ball
        centres = bags[y == 1].x
        rounding = 1e-12 * weights.sum()
        found = []
        with monitor.progress("centres", len(centres)) as advance:
            for _, squared_distances in nearest_in_sets(centres, bags.x, bags.index, len(bags)):
                found.append(_best_radii(squared_distances, bag_gains, rounding))
                advance(len(squared_distances))
        gains, radii = torch.cat(found, 1).cpu().numpy()
        radii = np.where(gains >= gains.max() - rounding, radii, -1)
        winner = int(np.argmax(radii >= radii.max() * (1 - 100 * TIE)))
        self.centre_ = centres[winner].cpu().numpy().copy()
        self.radius_ = float(radii[winner])

    def _score_instances(self, bags: Bags) -> Tensor:
        return self.radius_**2 - (bags.x - torch.tensor(self.centre_).to(bags.device)).square().sum(1)


def _best_radii(squared_distances: Tensor, bag_gains: Tensor, rounding: float) -> Tensor:
    """From shape (centres, bags) to (2, centres): each centre's best gain, and the largest radius that has it."""
    squares, order = squared_distances.sort(1)
    # Column j is the ball that ends between the j-th nearest bag and the next. It cannot end between two that tie.
    tied = at_most(squares[:, 1:], squares[:, :-1])
    last_tied = tied[:, -1].clone()
    tied[:, -1] = False  # so that every centre has a radius
    gains = bag_gains[order].cumsum(1)[:, :-1].masked_fill(tied, -torch.inf)
    gains[:, -1] += last_tied * bag_gains[order[:, -1]]
    best = gains.amax(1, keepdim=True)
    columns = torch.arange(gains.shape[1], device=gains.device)
    inner = ((gains >= best - rounding) * columns).amax(1, keepdim=True)
    radii = (squares.gather(1, inner).sqrt() + squares.gather(1, inner + 1).sqrt()) / 2
    return torch.cat([best, radii], 1).T
