"""The launches of the logistic solver's `triton_kernels.py`, by the CPU's torch code, for the pretend device."""

import copy
from types import SimpleNamespace

import torch

from milgpu.solvers.logistic.bfgs import BFGS, EPS, LONGEST_STEP
from tests import pretend

CHANGED = ("theta", "value", "gradient", "direction", "decrement", "share", "scale", "store")


def on_host(owner):
    """A copy of an object whose tensors are on the pretend device."""
    duplicate = copy.copy(owner)
    for name, value in vars(owner).items():
        if isinstance(value, pretend.Away):
            setattr(duplicate, name, value.real_values.clone())
    return duplicate


def try_step(state, goals):
    pretend.count("try_step")
    pretend.count()  # the result is allocated
    state = on_host(state)
    length = (LONGEST_STEP * (state.value / state.decrement).sqrt()).clamp_max(1) * state.share
    return pretend.Away(state.theta + torch.where(goals.real_values[:, 2] > 0, length, 0)[:, None] * state.direction)


def expand(loss, logits, weights):
    pretend.count("expand")
    pretend.count()
    expansion = on_host(loss).expand(logits.real_values.clone(), weights.real_values)
    logits.real_values.copy_(expansion.slope)
    return pretend.Away(expansion.value[:, None])


def take_step(state, goals, trial, loss, slope):
    pretend.count("take_step")
    pretend.count()
    after = on_host(state)
    after.problems = SimpleNamespace(loss_and_gradient=lambda *_: (loss.real_values, slope.real_values))
    BFGS.step(after)
    tol, decrement, left, taken = goals.real_values.T
    rows = left.nonzero()[:, 0]
    for name in CHANGED:
        values = getattr(state, name).real_values
        assert values.is_contiguous()
        values[rows] = getattr(after, name)[rows]
    taken[rows] += 1
    left[rows] -= 1
    left[
        (after.gradient.abs().amax(1) <= tol) | (after.decrement <= decrement * after.value) | (after.value <= EPS)
    ] = 0
