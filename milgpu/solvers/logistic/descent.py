"""Quasi-Newton descent on a batch: each row has a dense inverse Hessian, which BFGS keeps up to date.

A step is one evaluation of the batch, and never waits for a GPU. A row whose trial point is no better stays where it
is and tries a shorter step next time, so no row waits for another's line search.

The update is self-scaling (Oren and Luenberger, Management Science 20, 1974), since the curvature of a log loss falls
as its margins grow. It has Powell's damping (Nocedal and Wright, "Numerical Optimization", section 18.3), which keeps
it positive definite where the loss is not convex.
"""

import torch
from torch import Tensor
from torch.linalg import vecdot

from milgpu.solvers.logistic.hessians import inverse_hessians
from milgpu.solvers.logistic.problems import Problems, penalised

EPS = torch.finfo(torch.float64).eps
SUFFICIENT_DECREASE = 1e-4  # c1 of Armijo's condition
BACKTRACK = 0.3  # what a failed trial multiplies the step length by
LONGEST_STEP = 0.2  # in the Hessian's norm, over the root of the objective, which cannot fall below zero
LEAST_CURVATURE = 0.5  # along a step, as a share of what was predicted
SCALING = (0.8, 1.3)  # the limits of one step's factor on the inverse Hessian


class Descent:
    """The state of some rows, each of which minimises its loss plus `sum(penalty theta^2) / 2`.

    Parameters
    ----------
    problems : Problems
        There are never more rows than problems.
    theta, penalty : tensors of shape (rows, size)
    weights : tensor of shape (rows, bags)
    inverse : tensor of shape (rows, size, size)
        The first inverse Hessians.

    Attributes
    ----------
    theta, penalty, weights
        As above.
    value : tensor of shape (rows,)
    gradient, direction : tensors of shape (rows, size)
        The objective's gradient, and a full step.
    decrement : tensor of shape (rows,)
        `-gradient . direction`, which is twice the decrease that a full step should give.
    """

    def __init__(self, problems: Problems, theta: Tensor, penalty: Tensor, weights: Tensor, inverse: Tensor) -> None:
        self.problems = problems
        self.theta = theta
        self.penalty = penalty
        self.weights = weights
        self.value, self.gradient = penalised(*problems.loss_and_gradient(theta, weights), theta, penalty)
        # Row r's inverse Hessian is `scale[r] * store[r]`. The store has room for all, so it is never copied whole.
        self._store = inverse.new_empty((len(problems), *inverse.shape[1:]))
        self._store[: len(inverse)] = inverse
        self._scale = torch.ones_like(self.value)
        self._length = torch.ones_like(self.value)  # the share of a full step to try next
        self._aim(self._solve(self.gradient))

    def rearrange(self, sources: list[int]) -> None:
        """Make each row r a copy of the row `sources[r]`. A row that keeps its index costs the least."""
        moved = [row for row, source in enumerate(sources) if row != source]
        indices = torch.tensor([*sources, *moved]).to(self.theta.device)
        rows, targets = indices.split([len(sources), len(moved)])
        self._store.index_copy_(0, targets, self._store.index_select(0, rows[targets]))
        for name in ("theta", "penalty", "weights", "value", "gradient", "direction", "decrement", "_scale", "_length"):
            setattr(self, name, getattr(self, name).index_select(0, rows))

    def set_penalty(self, penalty: Tensor) -> None:
        """Change the penalties, which needs no evaluation of the loss."""
        self.value, self.gradient = penalised(self.value, self.gradient, self.theta, penalty - self.penalty)
        self.penalty = penalty
        self._aim(self._solve(self.gradient))

    def restart(self, stale: list[int]) -> None:
        """Compute some rows' Hessians anew."""
        rows = torch.tensor(stale).to(self.theta.device)
        inverse = inverse_hessians(self.problems, self.theta[rows], self.weights[rows], self.penalty[rows])
        self._store.index_copy_(0, rows, inverse)
        self._scale.index_fill_(0, rows, 1.0)
        self._aim(self._solve(self.gradient))

    def step(self) -> None:
        """Try a step, learn the curvature along it, and take it if it goes downhill."""
        length = (self.value / self.decrement).sqrt_().mul_(LONGEST_STEP).clamp_max_(1).mul_(self._length)
        s = length[:, None] * self.direction
        theta = self.theta + s
        value, gradient = penalised(*self.problems.loss_and_gradient(theta, self.weights), theta, self.penalty)
        rounding = 16 * EPS * (1 + self.value)
        moved = value <= torch.addcmul(self.value + rounding, length, self.decrement, value=-SUFFICIENT_DECREASE)

        # H times each vector follows from H times the two gradients, so a step reads H once and updates it once.
        solved = self._solve(gradient)
        y = gradient - self.gradient
        predicted_y = -length[:, None] * self.gradient
        curvature = vecdot(s, y) / vecdot(s, predicted_y)
        trust = ((1 - LEAST_CURVATURE) / (1 - curvature.clamp_max_(LEAST_CURVATURE)))[:, None]
        factor, left, right = self._update(s, predicted_y.lerp_(y, trust), s.lerp(solved + self.direction, trust))

        self._length = (BACKTRACK * self._length).masked_fill_(moved, 1.0)
        self.value = torch.where(moved, value, self.value)
        moved = moved[:, None]
        self.theta = torch.where(moved, theta, self.theta)
        self.gradient = torch.where(moved, gradient, self.gradient)
        change = (self.gradient[:, None] @ left.mT @ right)[:, 0]
        self._aim(change.addcmul_(factor, torch.where(moved, solved, -self.direction)))

    def _update(self, s: Tensor, y: Tensor, solved_y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """BFGS for the step s, the change y of the gradient, and `H y`. The new H is `factor H + left' right`."""
        sy = vecdot(s, y)[:, None]
        ratio = vecdot(y, solved_y)[:, None] / sy
        factor = ratio.reciprocal().clamp_(*SCALING)
        u = torch.addcmul((1 + factor * ratio) / 2 * s, factor, solved_y, value=-1).div_(sy)
        left = torch.stack([s, u], 1)
        right = torch.stack([u, s], 1)
        self._scale.mul_(factor[:, 0])
        self._store[: len(s)].baddbmm_(left.mT, right / self._scale[:, None, None])
        return factor, left, right

    def _solve(self, vectors: Tensor) -> Tensor:
        """H, the inverse Hessian, times each row's vector."""
        return torch.bmm(vectors[:, None], self._store[: len(vectors)])[:, 0] * self._scale[:, None]

    def _aim(self, solved_gradient: Tensor) -> None:
        self.direction = -solved_gradient
        self.decrement = vecdot(self.gradient, solved_gradient)
