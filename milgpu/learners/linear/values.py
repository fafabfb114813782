"""The linear learners' fits for regression and survival: a penalised loss, minimised for all tasks at once."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.segments import bag_mean
from milgpu.core.targets import Target
from milgpu.learners.base import Task
from milgpu.solvers.lbfgs import LBFGSResult, minimize

# From the examples' values, of shape (examples,), and the intercepts, to the weighted sum of their losses.
Loss = Callable[[Tensor, Tensor], Tensor]
Pooling = Callable[[Tensor], Tensor]


def squared_loss(target: Target, codes: np.ndarray, weights: Tensor) -> tuple[Loss, np.ndarray]:
    """Half the squared error in standard units, and its first intercept."""
    y = torch.tensor(target.standardised(codes)).to(weights.device)
    return lambda values, intercepts: weights @ (values + intercepts - y).square() / 2, np.zeros(1)


def cox_loss(target: Target, codes: np.ndarray, weights: Tensor) -> tuple[Loss, np.ndarray]:
    """Cox's negative log partial likelihood, with Breslow's ties. It has no intercept."""
    latest_first = np.argsort(-codes[:, 1], kind="stable")
    times = -codes[latest_first, 1]
    last_at_risk = torch.tensor(np.searchsorted(times, times, "right") - 1).to(weights.device)
    order = torch.tensor(latest_first).to(weights.device)
    events = (weights * torch.tensor(codes[:, 0]).to(weights.device))[order]
    log_weights = weights[order].log()

    def loss(values: Tensor, intercepts: Tensor) -> Tensor:
        risks = values[order]
        return events @ ((risks + log_weights).logcumsumexp(0)[last_at_risk] - risks)

    return loss, np.zeros(0)


def hazard_loss(target: Target, codes: np.ndarray, weights: Tensor) -> tuple[Loss, np.ndarray]:
    """The log loss of each interval that a row reaches, with an intercept for each interval."""
    counts = weights.cpu().numpy()
    outcomes = torch.tensor(target.for_loss(codes, None, counts)[0]).to(weights.device)
    first = target.first_logits(codes, counts)
    return lambda values, intercepts: weights @ target.loss(values[:, None] + intercepts, outcomes), first


def fit_values(
    bags: Bags, tasks: Sequence[Task], pool: Pooling | None, tol: float, max_iter: int
) -> tuple[Tensor, Tensor, LBFGSResult]:
    """Minimise `loss + |w|^2 / (2 C)` for each task.

    Parameters
    ----------
    bags : Bags
    tasks : sequence of Task
    pool : callable or None
        From the instances' values, of shape (instances, tasks), to the bags'. With None, the examples are the
        instances, with their bags' labels.
    tol : float
    max_iter : int

    Returns
    -------
    w : tensor of shape (tasks, features)
    intercept : tensor of shape (tasks,)
        The first of each task's, or 0 if it has none.
    result : LBFGSResult
    """
    mean = bags.x.mean(0)
    # Along the principal axes, with each scaled by its curvature, L-BFGS needs few steps whatever C is.
    x, axes = _on_principal_axes(bags.x - mean)
    variances = (x if pool is None else bag_mean(x, bags)).square().mean(0)
    objectives = [_Objective(bags, task, pool is None) for task in tasks]
    penalties = x.new_tensor([objective.penalty for objective in objectives])
    steps = (variances + penalties[:, None]).rsqrt()
    width = x.shape[1]
    start = np.zeros((len(tasks), width + max(1, *(len(objective.first) for objective in objectives))))
    for row, objective in zip(start, objectives, strict=True):
        row[width : width + len(objective.first)] = objective.first

    def value(theta: Tensor, active: Tensor) -> Tensor:
        w = theta[:, :width] * steps[active]
        values = x @ w.T if pool is None else pool(x @ w.T)
        own = zip(active.tolist(), values.T.unbind(), theta[:, width:].unbind(), strict=True)
        losses = torch.stack([objectives[task](column, intercepts) for task, column, intercepts in own])
        return losses + penalties[active] * w.square().sum(1) / 2

    result = minimize(value, torch.tensor(start).to(bags.device), tol=tol, max_iter=max_iter)
    w = (result.x[:, :width] * steps) @ axes.T
    return w, result.x[:, width] - w @ mean, result


def _on_principal_axes(x: Tensor) -> tuple[Tensor, Tensor]:
    """Centred rows in the basis of their principal axes, and that basis, of shape (features, axes)."""
    is_tall = len(x) > x.shape[1]
    axes = torch.linalg.eigh((x.T @ x).cpu())[1] if is_tall else torch.linalg.svd(x.cpu(), False)[2].T
    axes = axes.to(x.device)
    return x @ axes, axes


class _Objective:
    """One task's loss, as a mean over its examples, and the penalty that goes with that."""

    def __init__(self, bags: Bags, task: Task, of_instances: bool) -> None:
        repeats = bags.sizes[task.train] if of_instances else 1
        weights = np.repeat(np.ones(len(task.train)) if task.weights is None else task.weights, repeats)
        examples = bags.rows_of(task.train) if of_instances else task.train
        target = task.learner.target_
        target.refuse_class_weight(task.learner.class_weight)
        codes = np.repeat(task.y, repeats, 0)
        self.examples = torch.tensor(examples).to(bags.device)
        self.total = float(weights.sum())
        self.penalty = 1 / (task.learner.C * self.total)
        of_times = cox_loss if target.has_baseline else hazard_loss
        loss = of_times if target.has_times else squared_loss
        self.loss, self.first = loss(target, codes, torch.tensor(weights).to(bags.device))

    def __call__(self, values: Tensor, intercepts: Tensor) -> Tensor:
        return self.loss(values[self.examples], intercepts[: len(self.first)]) / self.total
