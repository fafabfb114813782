"""A stack on the CPU, where each model has just its own rows. It loads numba."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from milgpu.core.bags import Bags, micro_batches
from milgpu.nn import kernels
from milgpu.nn.dropout import later_keys
from milgpu.nn.kernels import NO_MASK, kept_units
from milgpu.runtime.compiling import compiled
from milgpu.training.eager import CLIP_FLOOR
from milgpu.training.stack import EPSILON, Batches, Layout, Slot, Stack, StackedAdam, StepTable, with_first_units
from milgpu.training.trainer import Trainer

VALIDATION_INSTANCES = 512  # of one model, in a step
NO_RELU = np.empty(0)


class HostStack(Stack):
    """A `Stack` of bags in memory, whose batches are never cut into micro-batches.

    It is made anew whenever a model has finished, which costs little here, and evens out the threads' loads.
    """

    def __init__(self, trainers: Sequence[Trainer]) -> None:
        self.layout = RaggedLayout([trainer.network for trainer in trainers])
        super().__init__(trainers, self.layout, HostAdam)
        self._x = self._all_features(self.weights.dtype)

    def _train(self, batches: Batches, check: Callable[[], None]) -> tuple[StepTable, np.ndarray, np.ndarray]:
        self._augment(self._x)
        steps = self._steps(batches)
        weights = self.weights[steps.chosen[steps.is_real]]
        shares = torch.from_numpy(steps.shares[steps.is_real]).to(weights.dtype)
        factors = (weights * shares).split(steps.is_real.sum((1, 2)).tolist())
        by_step = []
        norms = []
        for (bags, y), own_factors, coefficients in zip(
            self._inputs(steps), factors, self._schedule(steps), strict=True
        ):
            check()
            losses, parts = self._losses(bags, y)
            norms.append(self.optimizer.step(self.layout.gradient(losses, own_factors), coefficients))
            by_step.append([losses.detach(), *parts.values()])
        rows = torch.column_stack([torch.cat(column) * weights for column in zip(*by_step, strict=True)])
        return steps, rows.numpy(), torch.stack(norms).numpy()

    def _validation_batches(self, trainer: Trainer) -> list[np.ndarray]:
        return micro_batches(trainer.validation, trainer.feed.bags.sizes, VALIDATION_INSTANCES)

    def _validate(self, batches: Batches) -> tuple[StepTable, np.ndarray]:
        steps = self._steps(batches)
        by_step = []
        for bags, y in self._inputs(steps):
            logits = [self.network(bags)] if self.n_logits else []
            by_step.append(torch.column_stack([self.network.losses(bags, y), *logits]))
        rows = torch.cat(by_step)
        rows[:, 0] *= self.weights[steps.chosen[steps.is_real]]
        return steps, rows.numpy()

    def _steps(self, batches: Batches) -> StepTable:
        return StepTable(batches, self.firsts, self.sizes, max(len(batch) for own in batches for batch in own))

    def _inputs(self, steps: StepTable) -> Iterator[tuple[Bags, Tensor]]:
        """Each step's bags and labels, without the spare slots. The layout is told of a step before it is given."""
        step, _, _ = steps.is_real.nonzero()
        chosen = steps.chosen[steps.is_real]
        sizes = self.sizes[chosen]
        starts = sizes.cumsum() - sizes
        n_bags = steps.is_real.sum((1, 2))
        first_bags = n_bags.cumsum() - n_bags
        bounds = np.pad((steps.sizes * steps.is_real).sum(2).cumsum(1), ((0, 0), (1, 0)))
        n_rows = bounds[:, -1].tolist()

        within_bag = np.arange(sizes.sum()) - np.repeat(starts, sizes)
        rows = np.repeat(self.starts[chosen], sizes) + within_bag
        keys = later_keys(np.repeat(self._first_keys()[chosen], sizes), within_bag)
        bag_of_row = np.repeat(np.arange(len(sizes)) - first_bags[step], sizes)
        offsets = np.insert(starts + sizes - starts[first_bags][step], first_bags, 0)
        by_step = zip(
            torch.from_numpy(rows).split(n_rows),
            np.split(sizes, first_bags[1:]),
            torch.from_numpy(offsets).split((n_bags + 1).tolist()),
            torch.from_numpy(bag_of_row).split(n_rows),
            self.y[chosen].split(n_bags.tolist()),
            bounds,
            np.split(keys, starts[first_bags[1:]]),
            strict=True,
        )
        for own_rows, own_sizes, own_offsets, index, y, own_bounds, own_keys in by_step:
            self.layout.place(own_bounds, own_keys)
            yield Bags.from_offsets(self._x.index_select(0, own_rows), own_sizes, own_offsets, index), y


class RaggedLayout(Layout):
    """A stack's layers as compiled loops over the models, each of which has any number of rows, or none.

    Autograd sees the activations only. The backward pass writes the weights' gradients straight into one matrix.
    """

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__(networks)
        self._gradient = torch.zeros_like(self.weights)
        self._weights_array = self.weights.numpy()
        self._gradient_array = self._gradient.numpy()
        self._anchor = torch.zeros((), requires_grad=True)  # makes autograd record a layer whose input is the data
        self._unscaled = np.ones(len(networks))

    def place(self, bounds: np.ndarray, keys: np.ndarray) -> None:
        """In the next forward pass, model m has the rows from `bounds[m]` to `bounds[m + 1]`. Each row has a key."""
        self._bounds = bounds
        self._keys = keys

    def linear(self, x: Tensor, slot: Slot) -> Tensor:
        return _Layers.apply(x, self._anchor, self, [slot], NO_RELU, [NO_MASK])

    def encode(self, x: Tensor, slots: Sequence[Slot], training: bool) -> Tensor:
        if training and self.drops:
            return _Layers.apply(x, self._anchor, self, slots, self.scales, self._masks(slots))
        return _Layers.apply(x, self._anchor, self, slots, self._unscaled, [NO_MASK] * len(slots))

    def attend(self, h: Tensor, v: Slot, u: Slot, w: Slot) -> Tensor:
        return _GatedAttention.apply(h, self._anchor, self, v, u, w)

    def gradient(self, losses: Tensor, factors: Tensor) -> Tensor:
        losses.backward(factors)
        return self._gradient

    def forward(
        self, slot: Slot, x: np.ndarray, scales: np.ndarray = NO_RELU, mask: np.ndarray = NO_MASK
    ) -> np.ndarray:
        """A linear layer. Given `scales`, its ReLU times each model's scale; given a `mask`, times that too."""
        h = np.empty((len(x), slot.outputs * slot.inputs // x.shape[1]), x.dtype)
        kernels.grouped_forward(self._weights_array, slot.first, slot.outputs, self._bounds, scales, mask, x, h)
        return h

    def backward(
        self, slot: Slot, x: np.ndarray, h: np.ndarray, grad_h: np.ndarray, needs_x: bool, scales: np.ndarray = NO_RELU
    ) -> np.ndarray:
        """Note the gradient of a layer's weights, and give that of `x`, or no rows. `h` matters only with `scales`."""
        grad_x = np.empty_like(x if needs_x else x[:0])
        arrays = self._weights_array, self._gradient_array
        kernels.grouped_backward(*arrays, slot.first, slot.outputs, self._bounds, scales, x, h, grad_h, grad_x)
        return grad_x

    def _masks(self, slots: Sequence[Slot]) -> list[np.ndarray]:
        """Each layer's mask of the units that are kept, of shape (rows, width)."""
        thresholds = self.thresholds.repeat(self._bounds[1:] - self._bounds[:-1])
        return [kept_units(self._keys, thresholds, first, slot.outputs) for slot, first in with_first_units(slots)]


class _Layers(torch.autograd.Function):
    """Layers in a row, as `RaggedLayout.forward` computes each."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        anchor: Tensor,
        layout: RaggedLayout,
        slots: Sequence[Slot],
        scales: np.ndarray,
        masks: Sequence[np.ndarray],
    ) -> Tensor:
        activations = [np.ascontiguousarray(x.numpy())]
        for slot, mask in zip(slots, masks, strict=True):
            activations.append(layout.forward(slot, activations[-1], scales, mask))
        ctx.kept = layout, slots, scales, activations
        return torch.from_numpy(activations[-1])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        layout, slots, scales, activations = ctx.kept
        needs_x = ctx.needs_input_grad[0]
        grad = np.ascontiguousarray(grad_output.numpy())
        for depth in reversed(range(len(slots))):
            x, h = activations[depth : depth + 2]
            grad = layout.backward(slots[depth], x, h, grad, needs_x or depth > 0, scales)
        return torch.from_numpy(grad) if needs_x else None, None, None, None, None, None


class _GatedAttention(torch.autograd.Function):
    """`Layout.attend`. One tanh serves both branches, as `sigmoid(u)` is `(1 + tanh(u / 2)) / 2`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, layout: RaggedLayout, v: Slot, u: Slot, w: Slot) -> Tensor:
        h = np.ascontiguousarray(x.numpy())
        t = layout.forward(v, h)
        g = layout.forward(u, h)
        g *= 0.5
        np.tanh(t, out=t)
        np.tanh(g, out=g)
        hidden = np.empty_like(t)
        _gate(t.ravel(), g.ravel(), hidden.ravel())
        ctx.kept = layout, v, u, w, h, t, g, hidden
        return torch.from_numpy(layout.forward(w, hidden))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        layout, v, u, w, h, t, g, hidden = ctx.kept
        needs_x = ctx.needs_input_grad[0]
        grad = np.ascontiguousarray(grad_output.numpy())
        grad_hidden = layout.backward(w, hidden, grad, grad, True)
        _gate_backward(t.ravel(), g.ravel(), grad_hidden.ravel())
        grad_h = layout.backward(v, h, t, t, needs_x)
        grad_h += layout.backward(u, h, g, g, needs_x)
        return torch.from_numpy(grad_h) if needs_x else None, None, None, None, None, None


@compiled(finite=False)
def _gate(t: np.ndarray, g: np.ndarray, hidden: np.ndarray) -> None:
    """Fill `hidden` with `tanh(v) * sigmoid(u)`, from `t = tanh(v)` and `g = tanh(u / 2)`. All are flat."""
    half = t.dtype.type(0.5)
    for k in range(len(t)):
        hidden[k] = t[k] * (half + half * g[k])


@compiled(finite=False)
def _gate_backward(t: np.ndarray, g: np.ndarray, grad_hidden: np.ndarray) -> None:
    """Overwrite `t` and `g` with the gradients of `v` and `u`."""
    one = t.dtype.type(1)
    half = t.dtype.type(0.5)
    for k in range(len(t)):
        tanh = t[k]
        sigmoid = half + half * g[k]
        shared = grad_hidden[k] * sigmoid
        t[k] = shared * (one - tanh * tanh)
        g[k] = shared * (one - sigmoid) * tanh


class HostAdam(StackedAdam):
    """`StackedAdam` for contiguous tensors on the CPU, in one compiled pass over the weights."""

    def step(self, gradient: Tensor, coefficients: Tensor) -> Tensor:
        tensors = (self.weights, gradient, self.means, self.squares, coefficients)
        return torch.from_numpy(_update(EPSILON, CLIP_FLOOR, *(tensor.numpy() for tensor in tensors)))


@compiled(finite=False)
def _update(
    epsilon: float,
    clip_floor: float,
    weights: np.ndarray,
    gradients: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    coefficients: np.ndarray,
) -> np.ndarray:
    number = weights.dtype.type
    floor = number(epsilon)
    norms = np.zeros(len(weights))
    for model in range(len(weights)):
        penalty, mean_share, square_share, step_size, correction, kept_share, clip = coefficients[:, model, 0]
        if mean_share == 0:
            continue
        w = weights[model]
        g = gradients[model]
        m = means[model]
        v = squares[model]
        total = number(0)
        for k in range(len(g)):
            total += g[k] * g[k]
        norms[model] = np.sqrt(total)
        clipping = number(min(1.0, clip / (norms[model] + clip_floor)) if clip else 1.0)
        for k in range(len(w)):
            gradient = clipping * g[k] + penalty * w[k]
            mean = m[k] + mean_share * (gradient - m[k])
            square = v[k] + square_share * (gradient * gradient - v[k])
            m[k] = mean
            v[k] = square
            w[k] = kept_share * w[k] - step_size * mean / (np.sqrt(square) * correction + floor)
    return norms
