"""Linear SVMs with the squared hinge loss, each on rows of its own, as one batch in the primal.

The objective is piecewise quadratic, so Newton's method ends at the exact optimum (Keerthi and DeCoste, JMLR 2005).
"""

import warnings

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

MOST_STEPS = 100  # of Newton's method
MOST_HALVINGS = 40  # of one backtracking line search


def solve_squared_hinge(x: Tensor, y: Tensor, C: float = 1.0) -> tuple[Tensor, Tensor]:
    """Minimise `|w|^2 / 2 + C sum max(0, 1 - y (w.x + b))^2` for each problem. b is not penalised.

    Parameters
    ----------
    x : tensor of shape (problems, rows, features)
    y : tensor of shape (problems, rows)
        -1 or +1.
    C : float, default 1.0

    Returns
    -------
    w : tensor of shape (problems, features)
    b : tensor of shape (problems,)
    """
    # With `theta = [w, b]`, a row's margin is `signed @ theta`. The objective below is divided by C.
    signed = torch.cat([x, torch.ones_like(x[:, :, :1])], 2) * y[:, :, None]
    is_weight = torch.arange(signed.shape[2], device=x.device) < x.shape[2]
    penalty = is_weight.to(x.dtype) / (2 * C)
    ridge = torch.diag(penalty + 1e-12 * (penalty == 0))  # where no row is active, nothing else determines b
    solution = torch.zeros_like(signed[:, 0])
    unfinished = torch.arange(len(x), device=x.device)

    def objective(theta: Tensor, slack: Tensor) -> Tensor:
        return slack.clamp_min(0).square().sum(1) + theta.square() @ penalty

    for _ in range(MOST_STEPS):
        theta = solution[unfinished]
        slack = 1 - (theta[:, None] @ signed.mT)[:, 0]
        active = signed * (slack > 0)[:, :, None]
        downhill = (slack[:, None] @ active)[:, 0] - penalty * theta  # minus half the gradient
        step = torch.linalg.solve(active.mT @ active + ridge, downhill)
        predicted_decrease = (step * downhill).sum(1)
        before = objective(theta, slack)
        improving = predicted_decrease > 1e-13 * (1 + before)

        margin_change = (step[:, None] @ signed.mT)[:, 0]
        length = torch.ones_like(before)
        for _ in range(MOST_HALVINGS):
            after = objective(theta + length[:, None] * step, slack - length[:, None] * margin_change)
            too_long = improving & (after > before - 1e-4 * length * predicted_decrease)
            if not too_long.any():
                break
            length = torch.where(too_long, length / 2, length)
        solution[unfinished] = theta + length[:, None] * step

        if not improving.all():
            unfinished = unfinished[improving]
            signed = signed[improving]
        if not len(unfinished):
            break
    if len(unfinished):
        warnings.warn(
            f"{len(unfinished)} of {len(x)} linear SVMs did not converge; lower C", ConvergenceWarning, stacklevel=2
        )
    return solution[:, :-1], solution[:, -1]
