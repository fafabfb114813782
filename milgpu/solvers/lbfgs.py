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
SUFFICIENT_DECREASE = 1e-4  # c1 of the weak Wolfe conditions
CURVATURE = 0.9  # c2
MOST_TRIALS = 40  # of one line search


@dataclass(frozen=True)
class LBFGSResult:
    """Where each problem stopped.

    Attributes
    ----------
    x : tensor of shape (problems, size)
    value : tensor of shape (problems,)
        The objective at `x`.
    gradient_norm : tensor of shape (problems,)
        The largest absolute entry of the gradient at `x`.
    iterations : int tensor of shape (problems,)
    converged : bool tensor of shape (problems,)
    """

    x: Tensor
    value: Tensor
    gradient_norm: Tensor
    iterations: Tensor
    converged: Tensor


@dataclass
class _State:
    """The unfinished problems. Fields are replaced and never changed in place, so they may share a tensor."""

    problem: Tensor  # the index of each in the whole batch
    x: Tensor
    value: Tensor
    gradient: Tensor
    s: Tensor  # (problems, history, size): past steps, the newest last, zero where there is none yet
    y: Tensor  # the changes of gradient over those steps
    direction: Tensor
    length: Tensor  # the step length to try next
    too_short: Tensor  # the line search's bracket
    too_long: Tensor
    trials: Tensor  # of the current line search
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
    """Minimise a batch of smooth functions by L-BFGS, with a weak Wolfe line search.

    Parameters
    ----------
    objective : callable
        `objective(x, problems)` returns a differentiable value for each row of `x`. Finished problems drop out, so the
        int tensor `problems` says which rows of `start` these are.
    start : tensor of shape (problems, size)
    tol : float, default 1e-6
        A problem has converged once no entry of its gradient exceeds this, or once the decrease still to be had is
        below rounding.
    max_iter : int, default 1000
        The limit on each problem's iterations.
    history : int, default 20
        The number of past steps that approximate the Hessian.
    with_gradient : bool, default False
        Whether `objective` returns `(values, gradients)`, which saves the cost of autograd.

    Returns
    -------
    LBFGSResult
    """

    def evaluate(x: Tensor, problems: Tensor) -> tuple[Tensor, Tensor]:
        if with_gradient:
            return objective(x, problems)
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            value = objective(x, problems)
            return value.detach(), torch.autograd.grad(value.sum(), x)[0]

    state = _initial_state(start, history, evaluate)
    result = LBFGSResult(
        x=state.x.clone(),
        value=state.value.clone(),
        gradient_norm=torch.zeros_like(state.value),
        iterations=torch.zeros_like(state.problem),
        converged=torch.zeros_like(state.problem, dtype=torch.bool),
    )
    eps = torch.finfo(start.dtype).eps
    with monitor.progress("L-BFGS", len(start)) as advance:
        while True:
            norm = state.gradient.abs().amax(1)
            slope = (state.gradient * state.direction).sum(1)
            search_failed = state.trials >= MOST_TRIALS
            rounding = eps * state.value.abs()
            flat = slope.abs() <= torch.where(search_failed, 1e3, 1.0) * rounding
            converged = ((norm <= tol) | flat) & state.value.isfinite()
            done = converged | search_failed | (state.iterations >= max_iter)
            n_done = int(done.sum())
            if n_done:
                finished = state.problem[done]
                result.x[finished] = state.x[done]
                result.value[finished] = state.value[done]
                result.gradient_norm[finished] = norm[done]
                result.iterations[finished] = state.iterations[done]
                result.converged[finished] = converged[done]
                advance(n_done)
                if n_done == len(done):
                    return result
                state = state[(~done).nonzero()[:, 0]]
                slope = slope[~done]
            _try_step(state, slope, evaluate)


def _initial_state(start: Tensor, history: int, evaluate: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> _State:
    count, size = start.shape
    problems = torch.arange(count, device=start.device)
    x = start.detach().clone()
    value, gradient = evaluate(x, problems)
    no_history = x.new_zeros((count, history, size))
    return _State(
        problem=problems,
        x=x,
        value=value,
        gradient=gradient,
        s=no_history,
        y=no_history,
        direction=_direction(gradient, no_history, no_history),
        length=torch.ones_like(value),
        too_short=torch.zeros_like(value),
        too_long=torch.full_like(value, torch.inf),
        trials=torch.zeros_like(problems),
        iterations=torch.zeros_like(problems),
    )


def _try_step(state: _State, slope: Tensor, evaluate: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
    """Evaluate each problem's trial point, and either move there or choose the next trial."""
    length = state.length
    step = length[:, None] * state.direction
    value, gradient = evaluate(state.x + step, state.problem)
    new_slope = (gradient * state.direction).sum(1)
    finite = new_slope.isfinite() & value.isfinite()
    armijo = finite & (value <= state.value + SUFFICIENT_DECREASE * length * slope)
    curvature = new_slope >= CURVATURE * slope
    # A long search settles for any true decrease. Steps that rounding makes look free would go on without end.
    settles = (state.trials >= MOST_TRIALS // 2) & (value < state.value)
    moved = armijo & (curvature | settles)

    # The next trial: extrapolate until a step is too long, backtrack until one is too short, and then bisect.
    too_short = torch.where(armijo, length, state.too_short)
    too_long = torch.where(armijo, state.too_long, length)
    parabola_minimum = -slope * length / (2 * (value - state.value - slope * length))  # as a fraction of `length`
    backtracked = parabola_minimum.nan_to_num(0.0).clamp(0.1, 0.5) * length
    bracketed = torch.where(too_short > 0, (too_short + too_long) / 2, backtracked)
    next_length = torch.where(too_long.isinf(), 3 * length, bracketed)

    remember = (moved & curvature)[:, None, None]
    state.s = torch.where(remember, _appended(state.s, step), state.s)
    state.y = torch.where(remember, _appended(state.y, gradient - state.gradient), state.y)
    state.x = torch.where(moved[:, None], state.x + step, state.x)
    state.gradient = torch.where(moved[:, None], gradient, state.gradient)
    state.value = torch.where(moved, value, state.value)
    state.direction = _direction(state.gradient, state.s, state.y)  # unchanged for a problem that did not move
    state.length = next_length.masked_fill(moved, 1.0)
    state.too_short = too_short.masked_fill(moved, 0.0)
    state.too_long = too_long.masked_fill(moved, torch.inf)
    state.trials = (state.trials + 1).masked_fill(moved, 0)
    state.iterations = state.iterations + moved


def _appended(history: Tensor, newest: Tensor) -> Tensor:
    """A `(problems, history, size)` tensor without its oldest entry, and with `newest` at its end."""
    return torch.cat([history[:, 1:], newest[:, None]], 1)


def _direction(gradient: Tensor, s: Tensor, y: Tensor) -> Tensor:
    """`-H gradient`; a step of unit length downhill where there is no history, or where rounding points uphill."""
    g = gradient[:, :, None]
    sy = s @ y.mT
    yy = y @ y.mT
    d = sy.diagonal(dim1=1, dim2=2)
    inverse_norm = 1 / gradient.norm(dim=1).clamp_min(torch.finfo(gradient.dtype).tiny)
    scale = torch.where(d[:, -1] > 0, d[:, -1] / yy[:, -1, -1], inverse_norm)[:, None, None]  # H starts as `scale * I`
    r = sy.triu() + torch.diag_embed((d == 0).to(d.dtype))  # a 1 for each empty slot keeps it invertible
    p = torch.linalg.solve_triangular(r, s @ g, upper=True)
    q = torch.linalg.solve_triangular(r.mT, d[:, :, None] * p + scale * (yy @ p - y @ g), upper=False)
    direction = -(scale * (g - y.mT @ p) + s.mT @ q)[:, :, 0]
    downhill = (direction * gradient).sum(1, keepdim=True) < 0
    return torch.where(downhill, direction, -inverse_norm[:, None] * gradient)
