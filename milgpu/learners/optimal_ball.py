"""The weak learner of Auer and Ortner, "A boosting approach to multiple instance learning" (ECML 2004)."""

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.learners.base import Learner, with_parameters
from milgpu.runtime import monitor
from milgpu.solvers.distances import TIE, at_most, nearest_in_sets


@with_parameters
class OptimalBall(Learner):
    """The ball round an instance of a positive bag that labels most training bags rightly.

    The radius lies midway between two bags' distances. A tie goes to the larger radius, and then to the earlier
    centre. An instance's score is `radius^2 - distance^2`.

    Attributes
    ----------
    centre_, radius_ : in scaled features.
    """

    scale: str | None = "minmax"

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        centres, signs = bags[y == 1].x, torch.tensor(2.0 * y - 1).to(bags.device)
        gains, radii = [], []
        with monitor.progress("centres", len(centres)) as advance:
            for _, block in nearest_in_sets(centres, bags.x, bags.index, len(bags)):
                squares, order = block.sort(1)
                tied = at_most(squares[:, 1:], squares[:, :-1])
                tied[:, -1] = False  # so that every centre has a radius
                gain = signs[order].cumsum(1)[:, :-1].masked_fill(tied, -torch.inf)
                gain[:, -1] += at_most(squares[:, -1], squares[:, -2]) * signs[order[:, -1]]
                best, from_end = gain.flip(1).max(1)
                inner = (len(bags) - 2 - from_end)[:, None]
                gains.append(best)
                radii.append((squares.gather(1, inner).sqrt() + squares.gather(1, inner + 1).sqrt())[:, 0] / 2)
                advance(len(block))
        most, radius = torch.cat(gains).cpu().numpy(), torch.cat(radii).cpu().numpy()
        radius = np.where(most == most.max(), radius, -1)
        winner = int(np.argmax(radius >= radius.max() * (1 - 100 * TIE)))
        self.centre_, self.radius_ = centres[winner].cpu().numpy().copy(), float(radius[winner])

    def _score_instances(self, bags: Bags) -> Tensor:
        return self.radius_**2 - (bags.x - torch.tensor(self.centre_).to(bags.device)).square().sum(1)
