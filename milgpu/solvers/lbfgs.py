"""L-BFGS on many problems at once, in torch, on any device.

Each problem has its own history, line search and stopping test. None waits for another's line search: every
evaluation of the batch gives each problem either its next trial or the first trial of its next iteration.
The inverse Hessian is in compact form (Byrd, Nocedal and Schnabel, Math. Programming 63, 1994), so a direction is
a few batched products rather than a loop over the history.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from milgpu.runtime import monitor

Objective = Callable[[Tensor, Tensor], Any]
SUFFICIENT_DECREASE, CURVATURE = 1e-4, 0.9  # the weak Wolfe conditions
MOST_TRIALS = 40


@dataclass(frozen=True)
class LBFGSResult:
    """One entry, or one row, for each problem."""

    x: Tensor
    value: Tensor
    gradient_norm: Tensor  # the largest absolute entry
    iterations: Tensor
    converged: Tensor


@dataclass
class _State:
    problem: Tensor
    x: Tensor
    value: Tensor
    gradient: Tensor
    s: Tensor  # (problems, history, size): past steps, the newest last, zero where there is none yet
    y: Tensor  # the changes of gradient over those steps
    direction: Tensor
    length: Tensor
    short: Tensor  # the line search's bracket
    long: Tensor
    trials: Tensor
    iterations: Tensor

    def __getitem__(self, index: Tensor) -> "_State":
        return _State(*(getattr(self, field.name)[index] for field in fields(self)))


def minimize(
    objective: Objective,
    start: Tensor,
    *,
    tol: float = 1e-6,
    max_iter: int = 1000,
    history: int = 20,
    with_gradient: bool = False,
) -> LBFGSResult:
    """Minimise from each row of the `(problems, size)` tensor `start`.

    `objective(x, problems)` gives a differentiable value for each row of x; `problems` says which rows of `start`
    those are, since finished problems drop out. A problem has converged once no entry of its gradient exceeds `tol`,
    or once the decrease still to be had is below rounding. With `with_gradient`, the objective gives the gradients too,
    which spares autograd.
    """

    def evaluate(x: Tensor, problems: Tensor) -> tuple[Tensor, Tensor]:
        if with_gradient:
            return objective(x, problems)
        with torch.enable_grad():
            value = objective(x := x.detach().requires_grad_(), problems)
            return value.detach(), torch.autograd.grad(value.sum(), x)[0]

    count, size = start.shape
    problems, x = torch.arange(count, device=start.device), start.detach().clone()
    value, gradient = evaluate(x, problems)
    past, zeros, none = x.new_zeros((count, history, size)), torch.zeros_like(value), torch.zeros_like(problems)
    direction = _direction(gradient, past, past)
    state = _State(problems, x, value, gradient, past, past, direction, zeros + 1, zeros, zeros + torch.inf, none, none)
    result = LBFGSResult(x.clone(), value.clone(), zeros.clone(), none.clone(), none.bool())
    with monitor.progress("L-BFGS", count) as advance:
        while True:
            norm, slope = state.gradient.abs().amax(1), (state.gradient * state.direction).sum(1)
            stuck = state.trials >= MOST_TRIALS
            rounding = torch.finfo(x.dtype).eps * state.value.abs()
            converged = (
                (norm <= tol) | (slope.abs() <= torch.where(stuck, 1e3, 1.0) * rounding)
            ) & state.value.isfinite()
            done = converged | stuck | (state.iterations >= max_iter)
            if finished := int(done.sum()):
                outcome = (state.x, state.value, norm, state.iterations, converged)
                for field, values in zip(fields(result), outcome, strict=True):
                    getattr(result, field.name)[state.problem[done]] = values[done]
                advance(finished)
                if finished == len(done):
                    return result
                state, slope = state[(~done).nonzero()[:, 0]], slope[~done]
            _try_step(state, slope, evaluate)


def _try_step(state: _State, slope: Tensor, evaluate: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
    """Evaluate each problem's trial point, and either move there or choose the next trial."""
    length, step = state.length, state.length[:, None] * state.direction
    value, gradient = evaluate(state.x + step, state.problem)
    new_slope = (gradient * state.direction).sum(1)
    decreased = (value <= state.value + SUFFICIENT_DECREASE * length * slope) & new_slope.isfinite() & value.isfinite()
    curved = new_slope >= CURVATURE * slope
    # A long search settles for any true decrease. Steps that rounding makes look free would go on without end.
    moved = decreased & (curved | ((state.trials >= MOST_TRIALS // 2) & (value < state.value)))

    short, long = torch.where(decreased, length, state.short), torch.where(decreased, state.long, length)
    parabola = (-slope * length / (2 * (value - state.value - slope * length))).nan_to_num(0.0).clamp(0.1, 0.5)
    retry = torch.where(long.isinf(), 3 * length, torch.where(short > 0, (short + long) / 2, parabola * length))

    remember, rows = (moved & curved)[:, None, None], moved[:, None]
    state.s = torch.where(remember, torch.cat([state.s[:, 1:], step[:, None]], 1), state.s)
    state.y = torch.where(remember, torch.cat([state.y[:, 1:], (gradient - state.gradient)[:, None]], 1), state.y)
    state.x, state.gradient = torch.where(rows, state.x + step, state.x), torch.where(rows, gradient, state.gradient)
    state.value = torch.where(moved, value, state.value)
    state.direction = _direction(state.gradient, state.s, state.y)  # unchanged for a problem that did not move
    state.length = retry.masked_fill(moved, 1.0)
    state.short, state.long = short.masked_fill(moved, 0.0), long.masked_fill(moved, torch.inf)
    state.trials, state.iterations = (state.trials + 1).masked_fill(moved, 0), state.iterations + moved


def _direction(gradient: Tensor, s: Tensor, y: Tensor) -> Tensor:
    """`-H gradient`; a step of unit length downhill where there is no history, or where rounding points uphill."""
    g, sy, yy = gradient[:, :, None], s @ y.mT, y @ y.mT
    d = sy.diagonal(dim1=1, dim2=2)
    unit = 1 / gradient.norm(dim=1).clamp_min(torch.finfo(gradient.dtype).tiny)
    scale = torch.where(d[:, -1] > 0, d[:, -1] / yy[:, -1, -1], unit)[:, None, None]
    r = sy.triu() + torch.diag_embed((d == 0).to(d.dtype))
    p = torch.linalg.solve_triangular(r, s @ g, upper=True)
    q = torch.linalg.solve_triangular(r.mT, d[:, :, None] * p + scale * (yy @ p - y @ g), upper=False)
    direction = -(scale * (g - y.mT @ p) + s.mT @ q)[:, :, 0]
    return torch.where((direction * gradient).sum(1, keepdim=True) < 0, direction, -unit[:, None] * gradient)
