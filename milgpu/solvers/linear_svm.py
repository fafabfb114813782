"""Linear SVMs with the squared hinge, each on rows of its own, as one batch in the primal.

The objective is piecewise quadratic, so Newton's method ends at the exact optimum (Keerthi and DeCoste, JMLR 2005).
"""

import warnings

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

MOST_STEPS, MOST_HALVINGS = 100, 40


def solve_squared_hinge(x: Tensor, y: Tensor, C: float = 1.0) -> tuple[Tensor, Tensor]:
    """Each w and b that minimises `|w|^2 / 2 + C sum max(0, 1 - y (w.x + b))^2`; b is not penalised.

    `x` is `(problems, rows, features)`, and `y` is `(problems, rows)` of -1 and 1.
    """
    signed = torch.cat([x, torch.ones_like(x[:, :, :1])], 2) * y[:, :, None]
    penalty = (torch.arange(signed.shape[2], device=x.device) < x.shape[2]).to(x.dtype) / (2 * C)
    ridge = torch.diag(penalty + 1e-12 * (penalty == 0))  # where no row is active, nothing else holds b
    theta, live = torch.zeros_like(signed[:, 0]), torch.arange(len(x), device=x.device)

    def value(theta: Tensor, slack: Tensor) -> Tensor:
        return slack.clamp_min(0).square().sum(1) + theta.square() @ penalty

    for _ in range(MOST_STEPS):
        own = theta[live]
        slack = 1 - (own[:, None] @ signed.mT)[:, 0]
        active = signed * (slack > 0)[:, :, None]
        downhill = (slack[:, None] @ active)[:, 0] - penalty * own
        step = torch.linalg.solve(active.mT @ active + ridge, downhill)
        gain, before = (step * downhill).sum(1), value(own, slack)
        going, change, length = gain > 1e-13 * (1 + before), (step[:, None] @ signed.mT)[:, 0], torch.ones_like(gain)
        for _ in range(MOST_HALVINGS):
            after = value(own + length[:, None] * step, slack - length[:, None] * change)
            if not (too_long := going & (after > before - 1e-4 * length * gain)).any():
                break
            length = torch.where(too_long, length / 2, length)
        theta[live] = own + length[:, None] * step
        if not going.all():
            live, signed = live[going], signed[going]
        if not len(live):
            break
    if len(live):
        warnings.warn(
            f"{len(live)} of {len(x)} linear SVMs did not converge; lower C", ConvergenceWarning, stacklevel=2
        )
    return theta[:, :-1], theta[:, -1]
