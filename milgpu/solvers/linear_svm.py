"""Linear SVMs with the squared hinge, each on rows of its own, as one batch in the primal."""

import warnings

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from milgpu.solvers.lbfgs import minimize


def solve_squared_hinge(x: Tensor, y: Tensor, C: float = 1.0) -> tuple[Tensor, Tensor]:
    """Each w and b that minimises `|w|^2 / 2 + C sum max(0, 1 - y (w.x + b))^2`; b is not penalised.

    `x` is `(problems, rows, features)`, and `y` is `(problems, rows)` of -1 and 1.
    """
    rows = x.shape[1]
    signed = torch.cat([x, torch.ones_like(x[:, :, :1])], 2) * y[:, :, None]
    penalised = (torch.arange(signed.shape[2], device=x.device) < x.shape[2]).to(x.dtype) / (C * rows)

    def objective(theta: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        own = signed if len(live) == len(signed) else signed[live]
        slack = (1 - theta[:, None] @ own.mT).clamp_min(0)
        value = slack.square().mean((1, 2)) + (penalised * theta.square()).sum(1) / 2
        return value, penalised * theta - 2 * (slack @ own)[:, 0] / rows

    result = minimize(objective, torch.zeros_like(signed[:, 0]), tol=1e-9, history=8, with_gradient=True)
    if failed := int((~result.converged).sum()):
        warnings.warn(f"{failed} of {len(x)} linear SVMs did not converge; lower C", ConvergenceWarning, stacklevel=2)
    return result.x[:, :-1], result.x[:, -1]
