"""Quasi-Newton descent on a batch: each row has a dense inverse Hessian, which BFGS keeps up to date.

A step is one evaluation of the batch. A row whose trial point is no better stays where it is and tries a shorter step
next time, so no row waits for another's line search.

The update is self-scaling (Oren and Luenberger, Management Science 20, 1974), since the curvature of a log loss falls
as its margins grow. It has Powell's damping (Nocedal and Wright, "Numerical Optimization", section 18.3), which keeps
it positive definite where the loss is not convex.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot
from torch.nn.functional import embedding_bag

from milgpu.core.blocks import block_rows
from milgpu.solvers.logistic.problems import Problems, penalised

EPS = torch.finfo(torch.float64).eps
SUFFICIENT_DECREASE = 1e-4  # c1 of Armijo's condition
BACKTRACK = 0.3  # what a failed trial multiplies the step length by
LONGEST_STEP = 0.2  # in the Hessian's norm, over the root of the objective, which cannot fall below zero
LEAST_CURVATURE = 0.5  # along a step, as a share of what was predicted
SCALING = (0.8, 1.3)  # the limits of one step's factor on the inverse Hessian

LEAST_DAMPING = 1e-10  # relative to the diagonal; it keeps the Cholesky factor of collinear features finite
NEGLIGIBLE = 1e-3  # an instance with less than this share of the mean curvature is left out
STRIP = 48  # columns of the Hessian in one product


class Goal(NamedTuple):
    """Where a row stops, so that its caller can decide how it goes on."""

    tol: float  # of the gradient's largest entry
    decrement: float  # as a share of the objective
    most_steps: int


class BFGS:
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
    share : tensor of shape (rows,)
        Of a full step, to try next.
    scale, store : tensors of shape (rows,) and (problems, size, size)
        Row r's inverse Hessian is `scale[r] * store[r]`. The store has room for all, so it is never copied whole.
    """

    steps_per_wait = 1  # the most steps that a `Goal` may allow

    def __init__(self, problems: Problems, theta: Tensor, penalty: Tensor, weights: Tensor, inverse: Tensor) -> None:
        self.problems = problems
        self.theta = theta
        self.penalty = penalty
        self.weights = weights
        self.value, self.gradient = penalised(*problems.loss_and_gradient(theta, weights), theta, penalty)
        self.store = inverse.new_empty((len(problems), *inverse.shape[1:]))
        self.store[: len(inverse)] = inverse
        self.scale = torch.ones_like(self.value)
        self.share = torch.ones_like(self.value)
        self._steps = 0  # since the last `status`
        self._aim(self._solve(self.gradient))

    def rearrange(self, sources: list[int]) -> None:
        """Make each row r a copy of the row `sources[r]`. A row that keeps its index costs the least."""
        moved = [row for row, source in enumerate(sources) if row != source]
        indices = torch.tensor([*sources, *moved]).to(self.theta.device)
        rows, targets = indices.split([len(sources), len(moved)])
        self.store.index_copy_(0, targets, self.store.index_select(0, rows[targets]))
        for name in ("theta", "penalty", "weights", "value", "gradient", "direction", "decrement", "scale", "share"):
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
        self.store.index_copy_(0, rows, inverse)
        self.scale.index_fill_(0, rows, 1.0)
        self._aim(self._solve(self.gradient))

    def status(self) -> list[tuple[float, float, float, int]]:
        """Each row's objective, largest gradient entry, decrement, and steps since the last call."""
        columns = torch.stack([self.value, self.gradient.abs().amax(1), self.decrement], 1)
        steps = self._steps
        self._steps = 0
        return [(value, norm, decrement, steps) for value, norm, decrement in columns.tolist()]

    def advance(self, goals: Sequence[Goal]) -> None:
        """Take each row at least one step towards its goal."""
        self.step()
        self._steps += 1

    def step(self) -> None:
        """Try a step, learn the curvature along it, and take it if it goes downhill."""
        length = (self.value / self.decrement).sqrt_().mul_(LONGEST_STEP).clamp_max_(1).mul_(self.share)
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

        self.share = (BACKTRACK * self.share).masked_fill_(moved, 1.0)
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
        self.scale.mul_(factor[:, 0])
        self.store[: len(s)].baddbmm_(left.mT, right / self.scale[:, None, None])
        return factor, left, right

    def _solve(self, vectors: Tensor) -> Tensor:
        """H, the inverse Hessian, times each row's vector."""
        return torch.bmm(vectors[:, None], self.store[: len(vectors)])[:, 0] * self.scale[:, None]

    def _aim(self, solved_gradient: Tensor) -> None:
        self.direction = -solved_gradient
        self.decrement = vecdot(self.gradient, solved_gradient)


def inverse_hessians(problems: Problems, theta: Tensor, weights: Tensor, penalty: Tensor) -> Tensor:
    """The inverses of the Hessians without their negative terms, so positive definite. A convex loss has none.

    Parameters
    ----------
    problems : Problems
    theta : tensor of shape (rows, size)
    weights : tensor of shape (rows, bags)
    penalty : tensor of shape (rows, size)
        The penalty's second derivatives.

    Returns
    -------
    tensor of shape (rows, size, size)
    """
    x = problems.x
    diagonal, factor = problems.loss.expand(theta @ problems.transposed, weights).curvature()
    hessians = torch.diag_embed(penalty)
    curvatures = diagonal.clamp_min_(0)
    # The mean is over the instances with any curvature, so that held-out ones have no say.
    means = curvatures.sum(1, keepdim=True) / (curvatures > 0).sum(1, keepdim=True)
    curvatures.masked_fill_(curvatures <= NEGLIGIBLE * means, 0.0)
    if x.device.type == "cpu":
        for hessian, curvature in zip(hessians, curvatures, strict=True):
            _add_lower_gram(hessian, x, curvature)
    else:
        _add_grams(hessians, x, curvatures, problems.block_values)
    if factor is not None:
        instances = torch.arange(len(x), device=x.device)
        starts = problems.loss.offsets[:-1]
        for hessian, row in zip(hessians, factor, strict=True):
            bag_sums = embedding_bag(instances, x, starts, mode="sum", per_sample_weights=row)
            hessian.addmm_(bag_sums.T, bag_sums)
    hessians.diagonal(dim1=1, dim2=2).add_(LEAST_DAMPING**2).mul_(1 + LEAST_DAMPING)
    lower, _ = torch.linalg.cholesky_ex(hessians)  # it reads the lower triangle, and does not wait for a GPU
    identity = torch.diag(torch.ones_like(penalty[0]))
    root = torch.linalg.solve_triangular(lower, identity, upper=False)
    return root.mT @ root


def _add_lower_gram(hessian: Tensor, x: Tensor, curvature: Tensor) -> None:
    """Add `x' diag(curvature) x` to the lower triangle of `hessian`, and to some entries above it."""
    size = x.shape[1]
    kept = curvature.nonzero()[:, 0]
    for rows in kept.split(block_rows(x)):
        z = x.index_select(0, rows).mul_(curvature[rows, None].sqrt_())
        for start in range(0, size, STRIP):
            stop = start + STRIP
            hessian[start:, start:stop].addmm_(z[:, start:].T, z[:, start:stop])


def _add_grams(hessians: Tensor, x: Tensor, curvatures: Tensor, block_values: int) -> None:
    """The same for all rows and both triangles. A GPU has the arithmetic to spare, but not the launches and waits."""
    rows = max(1, block_values // x.shape[1] // len(hessians))
    for block, weights in zip(x.split(rows), curvatures.split(rows, 1), strict=True):
        hessians += (block.T * weights[:, None]) @ block


def feature_moments(problems: Problems) -> tuple[Tensor, Tensor]:
    """The mean and the variance of each column of x over each fold's instances, both of shape (folds, size)."""
    x = problems.x
    shares = problems.loss.per_instance(problems.weights)
    shares /= shares.sum(1, keepdim=True)
    mean = shares @ x
    square = torch.zeros_like(mean)
    rows = block_rows(x)
    for block, block_shares in zip(x.split(rows), shares.split(rows, 1), strict=True):
        square.addmm_(block_shares, block.square())
    return mean, (square - mean.square()).clamp_min_(0)


def uncorrelated_inverses(mean: Tensor, variance: Tensor, penalty: Tensor) -> Tensor:
    """What the inverse Hessians of plain logistic regression at zero would be, if the features were uncorrelated.

    Parameters
    ----------
    mean, variance, penalty : tensors of shape (rows, size)

    Returns
    -------
    tensor of shape (rows, size, size)
    """
    # For centred features the Hessian is diagonal. Centring moves `mean . w` into the bias.
    diagonal = variance / 4 + penalty + LEAST_DAMPING
    diagonal[:, -1] += 1 / 4
    root = torch.diag_embed(diagonal.rsqrt())
    root[:, :-1, -1] = -mean[:, :-1] * diagonal[:, :-1].rsqrt()
    return root.mT @ root
