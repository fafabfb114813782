"""Quasi-Newton descent on a batch: each row has a dense inverse Hessian, which BFGS keeps up to date.

A step is one evaluation of the batch, and never waits for a GPU. A row whose trial point is no better stays where it
is and tries a shorter step next time, so no row waits for another's line search.

The update is self-scaling (Oren and Luenberger, Management Science 20, 1974), since the curvature of a log loss falls
as its margins grow. It has Powell's damping (Nocedal and Wright, "Numerical Optimization", section 18.3), which keeps
it positive definite where the loss is not convex.
"""

from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.linalg import vecdot

from milgpu.solvers.logistic.problems import Problems, penalised

EPS = torch.finfo(torch.float64).eps
SUFFICIENT_DECREASE = 1e-4  # c1 of Armijo's condition
BACKTRACK = 0.3  # what a failed trial multiplies the step length by
LONGEST_STEP = 0.5  # in the Hessian's norm, over the root of the objective, which cannot fall below zero
LEAST_CURVATURE = 0.2  # along a step, as a share of what was predicted
SCALING = (0.6, 3.0)  # the limits of one step's factor on the inverse Hessian


@dataclass
class Descent:
    """The state of some rows. The loss is kept apart from the penalty, so that a new penalty needs no evaluation.

    Attributes
    ----------
    theta : tensor of shape (rows, size)
    weights : tensor of shape (rows, bags)
    penalty : tensor of shape (rows, size)
        The objective is the loss plus `sum(penalty theta^2) / 2`.
    loss : tensor of shape (rows,)
    loss_gradient : tensor of shape (rows, size)
    inverse : tensor of shape (rows, size, size)
    scale : tensor of shape (rows,)
        The inverse Hessian is `scale inverse`.
    length : tensor of shape (rows,)
        The share of a full step to try next.
    """

    theta: Tensor
    weights: Tensor
    penalty: Tensor
    loss: Tensor
    loss_gradient: Tensor
    inverse: Tensor
    scale: Tensor
    length: Tensor

    @classmethod
    def at(cls, problems: Problems, theta: Tensor, weights: Tensor, penalty: Tensor, inverse: Tensor) -> "Descent":
        """The state before the first step."""
        loss, gradient = problems.loss_and_gradient(theta, weights)
        return cls(theta, weights, penalty, loss, gradient, inverse, torch.ones_like(loss), torch.ones_like(loss))

    def take(self, rows: Tensor) -> "Descent":
        """Copies of some rows, which may repeat."""
        return Descent(*(getattr(self, field.name).index_select(0, rows) for field in fields(self)))

    def restart(self, rows: Tensor, inverse: Tensor) -> None:
        """Give some rows new inverse Hessians."""
        self.inverse.index_copy_(0, rows, inverse)
        self.scale.index_fill_(0, rows, 1.0)

    def plan(self) -> "Plan":
        """The objective, its gradient and the full step."""
        value, gradient = penalised(self.loss, self.loss_gradient, self.theta, self.penalty)
        direction = -self._solve(gradient)
        return Plan(value, gradient, direction, -vecdot(gradient, direction))

    def step(self, problems: Problems, plan: "Plan") -> None:
        """Try a step, learn the curvature along it, and take it if it goes downhill."""
        length = self.length * (LONGEST_STEP * (plan.value / plan.decrement).sqrt()).clamp_max(1)
        s = length[:, None] * plan.direction
        theta = self.theta + s
        loss, loss_gradient = problems.loss_and_gradient(theta, self.weights)
        value, gradient = penalised(loss, loss_gradient, theta, self.penalty)
        self._update(s, gradient - plan.gradient, -length[:, None] * plan.gradient)

        rounding = 16 * EPS * (1 + plan.value)
        moved = value <= plan.value - SUFFICIENT_DECREASE * length * plan.decrement + rounding
        self.theta = torch.where(moved[:, None], theta, self.theta)
        self.loss = torch.where(moved, loss, self.loss)
        self.loss_gradient = torch.where(moved[:, None], loss_gradient, self.loss_gradient)
        self.length = (BACKTRACK * self.length).masked_fill_(moved, 1.0)

    def _solve(self, vectors: Tensor) -> Tensor:
        return torch.bmm(vectors[:, None], self.inverse)[:, 0] * self.scale[:, None]

    def _update(self, s: Tensor, y: Tensor, predicted: Tensor) -> None:
        """BFGS, for the step s, the change y of the gradient, and the change that the Hessian predicted."""
        ratio = vecdot(s, y) / vecdot(s, predicted)
        trust = (1 - LEAST_CURVATURE) / (1 - ratio.clamp_max(LEAST_CURVATURE))
        y = torch.lerp(predicted, y, trust[:, None])
        hy = self._solve(y)
        sy = vecdot(s, y)
        yhy = vecdot(y, hy)
        factor = (sy / yhy).clamp(*SCALING)
        self.scale = self.scale * factor
        u = ((1 + factor * yhy / sy) / 2)[:, None] * s - factor[:, None] * hy
        u /= (sy * self.scale)[:, None]
        self.inverse.baddbmm_(torch.stack([s, u], 2), torch.stack([u, s], 1))


@dataclass(frozen=True)
class Plan:
    """Where each row stands, and where it would go.

    Attributes
    ----------
    value : tensor of shape (rows,)
    gradient, direction : tensors of shape (rows, size)
    decrement : tensor of shape (rows,)
        `-gradient . direction`: twice the decrease that a full step should give.
    """

    value: Tensor
    gradient: Tensor
    direction: Tensor
    decrement: Tensor
