"""A stack on an accelerator, where a step is one replay of a CUDA graph."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from milgpu.core.bags import Bags
from milgpu.nn.dropout import later_keys, relu_dropout, threshold_of
from milgpu.nn.dsmil import in_blocks
from milgpu.nn.scorers import MLPEncoder
from milgpu.runtime.compiling import LaunchError, can_launch, launching
from milgpu.runtime.device import memory_budget
from milgpu.training.graphs import Graphs
from milgpu.training.stack import (
    MOST_LOSS_PARTS,
    N_COEFFICIENTS,
    Batches,
    Layout,
    Slot,
    Stack,
    StackedAdam,
    StepTable,
    with_first_units,
)
from milgpu.training.trainer import Trainer

FEW_MODELS = 16  # up to this many, a step takes about as long as one model's
LEAST_ROWS = 4096  # of a step, over all its models. With fewer a card is idle anyway, so one width serves.
WIDTHS_PER_OCTAVE = 4
ALIGNMENT = 16  # rows

# `relu_dropout`, or a function that gives the same and may overwrite `z`.
ReluDropout: TypeAlias = Callable[[Tensor, Tensor, int, Tensor, Tensor], Tensor]


class _Places(NamedTuple):
    """What a step needs to know of each slot. Its table has these rows, in this order."""

    chosen: Any  # the slot's bag, among those of the stack
    sizes: Any
    is_real: Any
    first_rows: Any  # where the bag begins among the features on the device
    first_keys: Any  # of its dropout


class DeviceStack(Stack):
    """A `Stack` whose steps have fixed shapes and addresses.

    The host lays out a whole pass in tables, and sends them once. A step reads its row of each at a counter, which it
    advances itself. So it needs nothing from the host but its width, and there is one graph for each width.

    The stack holds the prepared features of all its bags. If a lone network's do not fit the memory budget, or it
    trains on samples, its feed brings those of each step instead.
    """

    def __init__(self, trainers: Sequence[Trainer]) -> None:
        trainer = trainers[0]
        dtype = torch.bfloat16 if trainer.recipe.mixed else trainer.weights.dtype
        self.layout = PaddedLayout([own.network for own in trainers], dtype)
        super().__init__(trainers, self.layout, StackedAdam)

        own_sizes = [own.feed.bags.sizes for own in trainers]
        batch_size = min(trainer.recipe.batch_size, max(map(len, own_sizes)))
        largest_batch = max(own.largest_batch() for own in trainers)
        budget = trainer.feed.max_instances
        self._n_slots = batch_size + 1  # the last is always spare: see `_fill_up`
        self._cuts_batches = largest_batch > budget
        self._training_sizes = np.concatenate([own.training_sizes() for own in trainers])

        fits = self.sizes.sum() * trainer.feed.width * dtype.itemsize <= memory_budget(trainer.device)
        self._is_fed = len(trainers) == 1 and not (fits and np.array_equal(self._training_sizes, self.sizes))
        if self._is_fed:
            most_rows = max(int(self.sizes.max()), min(largest_batch, budget))
            self._x = torch.empty((most_rows, trainer.feed.width), dtype=dtype, device=trainer.device)
        else:
            self._x = self._all_features(dtype)

        n_steps = max(_most_steps(sizes, batch_size, budget) for sizes in own_sizes)
        all_slots = len(trainers) * self._n_slots
        self._places = self.weights.new_zeros((n_steps, len(_Places._fields), all_slots), dtype=torch.int64)
        self._shares = self.weights.new_zeros((n_steps, all_slots))
        self._coefficients = self.weights.new_zeros((n_steps, N_COEFFICIENTS, len(trainers), 1))
        # What a pass gives, in one table, so that one copy fetches it: each slot's loss, then the parts of that or the
        # slot's logits, and last the norms of the gradients.
        self._results = self.weights.new_zeros((n_steps, 2 + max(MOST_LOSS_PARTS, self.n_logits), all_slots))
        self._counter = self._places.new_zeros(1)
        self._carried = torch.zeros_like(self.layout.weights)  # the gradient of a batch's earlier micro-batches

        written = [self.layout.weights, self.optimizer.means, self.optimizer.squares]
        self._graphs = Graphs(trainer.device, [*written, self._carried, self._results, self._counter])
        self._widths: dict[bool, set[int]] = {True: set(), False: set()}  # so far, in training and in validation

    @property
    def is_wasteful(self) -> bool:
        """A new stack would capture its graphs anew. That pays only for half of a large one."""
        n_going = sum(not trainer.finished for trainer in self.trainers)
        return n_going == 0 or (len(self.trainers) > FEW_MODELS and 2 * n_going <= len(self.trainers))

    def close(self) -> None:
        self._graphs.close()

    def _train(self, batches: Batches, check: Callable[[], None]) -> tuple[StepTable, np.ndarray, np.ndarray]:
        if not self._is_fed:
            self._augment(self._x)
        steps = self._steps(batches, self._training_sizes)
        self._shares[: len(steps.shares)].copy_(torch.from_numpy(steps.shares).flatten(1).to(self._shares.dtype))
        self._coefficients[: len(steps.shares)].copy_(self._schedule(steps))
        return steps, *self._pass(steps, check)

    def _validation_batches(self, trainer: Trainer) -> list[np.ndarray]:
        return trainer.in_batches(trainer.validation)

    def _validate(self, batches: Batches) -> tuple[StepTable, np.ndarray]:
        steps = self._steps(batches, self.sizes)
        return steps, self._pass(steps)[0]

    def _steps(self, batches: Batches, sizes: np.ndarray) -> StepTable:
        budget = self.trainers[0].feed.max_instances if self._cuts_batches else None
        return StepTable(batches, self.firsts, sizes, self._n_slots, budget)

    def _pass(self, steps: StepTable, check: Callable[[], None] = lambda: None) -> tuple[np.ndarray, np.ndarray]:
        """Run some steps in the network's present mode. Give the rows and the norms that `_train` describes."""
        training = self.network.training
        has_stopped_models = any(trainer.finished for trainer in self.trainers)  # which must not call for new graphs
        widths = _fill_up(steps, self._widths[training] if has_stopped_models else ())
        self._widths[training].update(widths)
        first_keys = self._first_keys()[steps.chosen]
        places = _Places(steps.chosen, steps.sizes, steps.is_real, self._first_rows(steps), first_keys)
        self._places[: len(widths)].copy_(torch.from_numpy(np.stack(places, 1)).flatten(2))
        self._counter.zero_()

        with self._graphs.running():
            for width in self._with_features(steps, widths) if self._is_fed else widths:
                check()
                self._graphs.run((training, width), partial(self._step, width))
        results = self._results[: len(widths)].cpu().numpy()
        by_slot = results[:, :-1].transpose(0, 2, 1)
        return by_slot[steps.is_real.reshape(len(widths), -1)], results[:, -1, : len(self.trainers)]

    def _first_rows(self, steps: StepTable) -> np.ndarray:
        """Where each slot's bag begins in `_x`."""
        if self._is_fed:
            return (steps.sizes.cumsum(2) - steps.sizes) * steps.is_real
        return self.starts[steps.chosen]

    def _with_features(self, steps: StepTable, widths: list[int]) -> Iterator[int]:
        """The widths of a lone network's steps. Each is given once its step's features are in `_x`."""
        schedule = [chosen[is_real] for chosen, is_real in zip(steps.chosen, steps.is_real, strict=True)]
        (trainer,) = self.trainers
        feed = trainer.training_bags if self.network.training else trainer.feed
        for (bags, _), width in zip(feed(schedule, with_attrs=False), widths, strict=True):
            self._x[: len(bags.x)].copy_(bags.x)
            yield width

    def _step(self, width: int) -> None:
        """What a graph holds. It would repeat any number from the host, so none that varies may enter here."""
        chosen, sizes, is_real, first_rows, first_keys = self._places.index_select(0, self._counter)[0]
        offsets = nn.functional.pad(sizes.cumsum(0), (1, 0))
        positions = torch.arange(len(self.trainers) * width, device=sizes.device)
        index = torch.searchsorted(offsets[1:], positions, right=True)
        within_bag = (positions - offsets[index]) * is_real[index]
        bags = self._padded_bags(self._x.index_select(0, first_rows[index] + within_bag), offsets, index)
        if self.network.training:
            self.layout.keys = later_keys(first_keys[index], within_bag)

        with self.trainers[0].precision():
            losses, parts = self._losses(bags, self.y[chosen])
            logits = self.network(bags) if self.n_logits and not self.network.training else None
        weights = self.weights[chosen]
        results = torch.zeros_like(self._results[0])
        torch.mul(losses.detach(), weights, out=results[0])
        if self.network.training:
            for row, part in enumerate(parts.values(), 1):
                torch.mul(part, weights, out=results[row])
            gradient = self.layout.gradient(losses, weights * self._shares.index_select(0, self._counter)[0])
            results[-1, : len(self.trainers)].copy_(self._descend(gradient))
        elif logits is not None:
            results[1 : 1 + self.n_logits].copy_(logits.reshape(len(weights), -1).T)
        self._results.index_copy_(0, self._counter, results[None])
        self._counter += 1

    def _padded_bags(self, x: Tensor, offsets: Tensor, index: Tensor) -> Bags:
        """The true sizes vary from replay to replay. Those on the host have only their count and their sum.

        They can therefore choose between ways to a result, as in `core.segments`, but must not enter it.
        """
        n_bags = len(offsets) - 1
        even_sizes = np.diff(np.arange(n_bags + 1) * len(x) // n_bags)
        return Bags.from_offsets(x, even_sizes, offsets, index)

    def _descend(self, gradient: Tensor) -> Tensor:
        """`StackedAdam.step` for the models whose batch ends here. The others carry their gradient on."""
        coefficients = self._coefficients.index_select(0, self._counter)[0]
        if self._cuts_batches:
            gradient += self._carried
            torch.mul(gradient, self.optimizer.is_idle(coefficients), out=self._carried)
        return self.optimizer.step(gradient, coefficients)


def _fill_up(steps: StepTable, preferred: Collection[int]) -> list[int]:
    """Give all the models of a step as many rows, by those of their last slots. Return that *width* for each step.

    It is the least of the `preferred` widths that suffices, or else the next of a few in each octave.
    """
    n_models = steps.sizes.shape[1]
    needed = np.maximum(steps.sizes.sum(2).max(1), LEAST_ROWS // n_models)
    rounded = 2 ** (np.ceil(np.log2(needed) * WIDTHS_PER_OCTAVE) / WIDTHS_PER_OCTAVE)
    widths = np.ceil(np.maximum(rounded, needed) / ALIGNMENT).astype(np.int64) * ALIGNMENT
    for width in sorted(preferred, reverse=True):
        widths[needed <= width] = width
    steps.sizes[:, :, -1] += widths[:, None] - steps.sizes.sum(2)
    return widths.tolist()


def _most_steps(sizes: np.ndarray, batch_size: int, budget: int) -> int:
    """A bound on the micro-batches of any pass over bags of these sizes: within a batch, two exceed the budget."""
    return min(len(sizes), math.ceil(len(sizes) / batch_size) + 2 * math.ceil(sizes.sum() / budget))


class PaddedLayout(Layout):
    """A stack's layers as batched torch operations, whose number does not depend on that of the models.

    All the models have the same number of rows. Nothing is read from the host but the shapes, so a CUDA graph can
    hold the operations.

    Parameters
    ----------
    networks : sequence of Module
    dtype : torch.dtype
        Of the activations.

    Attributes
    ----------
    keys : int64 tensor of shape (rows,)
        Those of the next forward pass in training. The caller sets them.
    """

    keys: Tensor

    def __init__(self, networks: Sequence[nn.Module], dtype: torch.dtype) -> None:
        super().__init__(networks)
        device = self.weights.device
        encoders = [module for module in networks[0].modules() if isinstance(module, MLPEncoder)]
        widths = tuple(layer.out_features for encoder in encoders for layer in encoder if isinstance(layer, nn.Linear))
        self._activation = _fastest_activation(device, dtype, widths) if self.drops else relu_dropout
        self._thresholds = torch.from_numpy(self.thresholds).to(device)[:, None]
        self._scales = torch.from_numpy(self.scales).to(device, self.weights.dtype)[:, None]
        self._leaves = {slot: self._views(slot) for slot in self.slots.values()}

    def _views(self, slot: Slot) -> tuple[Tensor, Tensor]:
        """A layer's weight, of shape (models, outputs, inputs), and its bias, as leaves of autograd's graph."""
        middle = slot.first + slot.outputs * slot.inputs
        weight = self.weights[:, slot.first : middle].unflatten(1, (slot.outputs, slot.inputs))
        bias = self.weights[:, middle : middle + slot.outputs]
        return weight.detach().requires_grad_(), bias.detach().requires_grad_()

    def linear(self, x: Tensor, slot: Slot) -> Tensor:
        weight, bias = in_blocks(*self._leaves[slot], x.shape[1])
        if len(weight) == 1:
            return _TallLinear.apply(x, weight.squeeze(0).to(x.dtype), bias.squeeze(0).to(x.dtype))
        by_model = x.unflatten(0, (len(weight), -1))
        return torch.baddbmm(bias[:, None], by_model, weight.mT).flatten(0, 1)

    def encode(self, x: Tensor, slots: Sequence[Slot], training: bool) -> Tensor:
        for slot, first_unit in with_first_units(slots):
            z = self.linear(x, slot)
            if training and self.drops:
                x = self._activation(z, self.keys, first_unit, self._thresholds, self._scales)
            else:
                x = z.relu()
        return x

    def gradient(self, losses: Tensor, factors: Tensor) -> Tensor:
        leaves = [leaf for pair in self._leaves.values() for leaf in pair]
        gradients = torch.autograd.grad(losses, leaves, factors, materialize_grads=True)
        return torch.cat([own.flatten(1) for own in gradients], 1)


class _TallLinear(torch.autograd.Function):
    """One model's layer. The gradient of its bias is a product, since a GPU sums a few tall columns slowly."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.addmm(bias, x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad_z: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad_x = grad_z @ weight if ctx.needs_input_grad[0] else None
        ones = grad_z.new_ones((8, len(x)))  # tensor cores take eight rows, and not one
        return grad_x, grad_z.T @ x, (ones @ grad_z)[0]


@cache
def _fastest_activation(device: torch.device, dtype: torch.dtype, widths: tuple[int, ...]) -> ReluDropout:
    """Triton's kernels, if they launch and agree with plain torch for layers of these widths."""
    if device.type != "cuda" or not can_launch(device):
        return relu_dropout
    try:
        with launching(device):
            from milgpu.training.triton_dropout import ReluDropout as Kernels

            check_activation(Kernels.apply, device, dtype, widths)
    except LaunchError:
        return relu_dropout
    return Kernels.apply


@torch.enable_grad()
def check_activation(activation: ReluDropout, device: torch.device, dtype: torch.dtype, widths: Sequence[int]) -> None:
    """Raise `RuntimeError` unless a function gives the results and the gradients of `relu_dropout`, for two models."""
    rates = (0.5, 0.75)  # whose scales are exact in every type
    thresholds = torch.tensor([[threshold_of(rate)] for rate in rates]).to(device)
    scales = torch.tensor([[1 / (1 - rate)] for rate in rates]).to(device, torch.promote_types(dtype, torch.float32))
    keys = later_keys(1, torch.arange(len(rates) * ALIGNMENT, device=device))
    for layer, width in enumerate(widths):
        z = torch.arange(len(keys) * width, device=device).sin().view(-1, width).to(dtype).requires_grad_()
        results = []
        for function in (activation, relu_dropout):
            h = function(z.clone(), keys, sum(widths[:layer]), thresholds, scales)
            results.append(torch.stack([h, *torch.autograd.grad(h, z, z.detach())]))
        if not torch.equal(*results):
            raise RuntimeError("its dropout differs from that of plain torch")
