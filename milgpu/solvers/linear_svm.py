"""Linear SVMs: with the squared hinge loss by Newton's method, and with an L1 penalty as a linear program."""

import warnings

import numpy as np
import torch
from scipy.optimize import linprog
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from milgpu.runtime.errors import InputError

MOST_STEPS = 100  # of Newton's method
MOST_HALVINGS = 40  # of one backtracking line search

NEW_COLUMNS = 50  # the fewest that a round adds, if so many are wanted


def solve_squared_hinge(x: Tensor, y: Tensor, C: float = 1.0) -> tuple[Tensor, Tensor]:
    """Minimise `|w|^2 / 2 + C sum max(0, 1 - y (w.x + b))^2` for each problem. b is not penalised.

    The problems, each on rows of its own, are one batch. The objective is piecewise quadratic, so Newton's method ends
    at the exact optimum (Keerthi and DeCoste, JMLR 2005).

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


def solve_sparse_svm(
    x: np.ndarray, signs: np.ndarray, margins: np.ndarray, costs: np.ndarray, tol: float
) -> tuple[np.ndarray, float]:
    """Minimise `|w|_1 + sum_i costs_i max(0, margins_i - signs_i (w.x_i + b))`.

    The dual maximises `margins.a`, for `0 <= a <= costs`, `signs.a = 0` and `|x_k.(signs a)| <= 1` in each column k.
    Few of those last constraints bind, so each round adds the most violated ones. w and b are their multipliers.

    Parameters
    ----------
    x : ndarray of shape (rows, columns)
    signs, margins, costs : ndarray of shape (rows,)
    tol : float
        By how much a constraint may be violated.

    Returns
    -------
    w : ndarray of shape (columns,)
    b : float
    """
    columns = np.zeros(0, np.intp)
    directions = np.zeros(0)  # the sign that each chosen column's weight may take
    is_chosen = np.zeros((2, x.shape[1]), bool)
    while True:
        dual = linprog(
            -margins,
            A_ub=directions[:, None] * x[:, columns].T * signs,
            b_ub=np.ones(len(columns)),
            A_eq=signs[None],
            b_eq=[0.0],
            bounds=np.column_stack([np.zeros_like(costs), costs]),
            options={"presolve": False},
        )
        if not dual.success:
            raise InputError(f"the linear program failed ({dual.message}); lower C, or use penalty='l2'")
        correlations = (signs * dual.x) @ x
        violations = np.where(is_chosen, 0.0, np.stack([correlations, -correlations]) - 1).ravel()
        worst = np.argsort(-violations, kind="stable")[: max(NEW_COLUMNS, len(columns) // 2)]
        worst = worst[violations[worst] > tol]
        if not len(worst):
            break
        is_chosen.flat[worst] = True
        columns = np.append(columns, worst % x.shape[1])
        directions = np.append(directions, np.where(worst < x.shape[1], 1.0, -1.0))
    w = np.bincount(columns, -directions * dual.ineqlin.marginals, x.shape[1]).astype(np.float64)
    return w, -float(dual.eqlin.marginals[0])
