"""A stack on an accelerator, where a step is one replay of a CUDA graph."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from milgpu.core.bags import Bags
from milgpu.nn.dropout import later_keys, threshold_of
from milgpu.nn.scorers import MLPEncoder
from milgpu.nn.stacked.padded import PaddedLayout, ReluDropout, relu_dropout
from milgpu.runtime.compiling import LaunchError, can_launch, launching
from milgpu.runtime.device import memory_budget
from milgpu.training.graphs import Graphs
from milgpu.training.sampling import Sample
from milgpu.training.stacked.adam import N_COEFFICIENTS, StackedAdam
from milgpu.training.stacked.padded_steps import ALIGNMENT, PaddedSteps, most_steps
from milgpu.training.stacked.stack import Batches, Stack
from milgpu.training.trainer import Run

FEW_MODELS = 16  # up to this many, a step takes about as long as one model's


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

    def __init__(self, runs: Sequence[Run]) -> None:
        trainer = runs[0].trainer
        dtype = torch.bfloat16 if trainer.plan.mixed else trainer.weights.dtype
        activation = _fastest_activation(trainer.device, dtype, _dropout_widths(runs))
        self.layout = PaddedLayout([run.trainer.network for run in runs], activation)
        super().__init__(runs, self.layout, StackedAdam)

        own_sizes = [run.trainer.feed.bags.sizes for run in runs]
        batch_size = min(trainer.plan.batch_size, max(map(len, own_sizes)))
        largest_batch = max(int(np.sort(sizes)[-batch_size:].sum()) for sizes in own_sizes)
        budget = trainer.budget.instances
        self._n_slots = batch_size + 1
        self._cuts_batches = largest_batch > budget
        self._training_sizes = np.concatenate([run.trainer.training_sizes() for run in runs])

        fits = self.sizes.sum() * trainer.feed.width * dtype.itemsize <= memory_budget(trainer.device)
        self._is_fed = len(runs) == 1 and not (fits and np.array_equal(self._training_sizes, self.sizes))
        if self._is_fed:
            most_rows = max(int(self.sizes.max()), min(largest_batch, budget))
            self._x = torch.empty((most_rows, trainer.feed.width), dtype=dtype, device=trainer.device)
        else:
            self._x = self._all_features(dtype)

        n_steps = max(most_steps(sizes, batch_size, budget) for sizes in own_sizes)
        all_slots = len(runs) * self._n_slots
        self._places = self.weights.new_zeros((n_steps, len(_Places._fields), all_slots), dtype=torch.int64)
        self._shares = self.weights.new_zeros((n_steps, all_slots))
        self._coefficients = self.weights.new_zeros((n_steps, N_COEFFICIENTS, len(runs), 1))
        self._losses = torch.zeros_like(self._shares)
        self._counter = self._places.new_zeros(1)
        self._carried = torch.zeros_like(self.layout.weights)  # the gradient of a batch's earlier micro-batches

        written = [self.layout.weights, self.optimizer.means, self.optimizer.squares]
        self._graphs = Graphs(trainer.device, [*written, self._carried, self._losses, self._counter])
        self._widths: dict[bool, set[int]] = {True: set(), False: set()}  # so far, in training and in validation

    @property
    def is_wasteful(self) -> bool:
        """A new stack would capture its graphs anew. That pays only for half of a large one."""
        n_going = sum(not run.trainer.finished for run in self.runs)
        return n_going == 0 or (len(self.runs) > FEW_MODELS and 2 * n_going <= len(self.runs))

    def close(self) -> None:
        self._graphs.close()

    def _train(self, batches: Batches, check: Callable[[], None]) -> np.ndarray:
        steps = self._steps(batches, self._training_sizes)
        self._shares[: len(steps.shares)].copy_(torch.from_numpy(steps.shares).flatten(1).to(self._shares.dtype))
        self._coefficients[: len(steps.shares)].copy_(self.optimizer.schedule(steps.ends_batch))
        trainer = self.runs[0].trainer
        return self._pass(steps, trainer.sample(len(trainer.history)), check)

    def _validation_batches(self, run: Run) -> list[np.ndarray]:
        batch_size = self._n_slots - 1
        return [run.validation[start : start + batch_size] for start in range(0, len(run.validation), batch_size)]

    def _validate(self, batches: Batches) -> np.ndarray:
        return self._pass(self._steps(batches, self.sizes))

    def _steps(self, batches: Batches, sizes: np.ndarray) -> PaddedSteps:
        budget = self.runs[0].trainer.budget.instances if self._cuts_batches else None
        return PaddedSteps(batches, self.firsts, sizes, self._n_slots, budget)

    def _pass(
        self, steps: PaddedSteps, sample: Sample | None = None, check: Callable[[], None] = lambda: None
    ) -> np.ndarray:
        """Run some steps, in the network's present mode, and give each model's mean loss."""
        training = self.network.training
        has_stopped_models = any(run.trainer.finished for run in self.runs)  # which must not call for new graphs
        widths = steps.fill_up(self._widths[training] if has_stopped_models else ())
        self._widths[training].update(widths)
        first_keys = self._first_keys()[steps.chosen]
        places = _Places(steps.chosen, steps.sizes, steps.is_real, self._first_rows(steps), first_keys)
        self._places[: len(widths)].copy_(torch.from_numpy(np.stack(places, 1)).flatten(2))
        self._counter.zero_()

        with self._graphs.running():
            for width in self._with_features(steps, sample, widths) if self._is_fed else widths:
                check()
                self._graphs.run((training, width), partial(self._step, width))
        losses = self._losses[: len(widths)].cpu().numpy().reshape(steps.is_real.shape)
        return self._mean_losses(losses[steps.is_real], steps.is_real.nonzero()[1])

    def _first_rows(self, steps: PaddedSteps) -> np.ndarray:
        """Where each slot's bag begins in `_x`."""
        if self._is_fed:
            return (steps.sizes.cumsum(2) - steps.sizes) * steps.is_real
        return (self.sizes.cumsum() - self.sizes)[steps.chosen]

    def _with_features(self, steps: PaddedSteps, sample: Sample | None, widths: list[int]) -> Iterator[int]:
        """The widths of a lone network's steps. Each is given once its step's features are in `_x`."""
        plan = [chosen[is_real] for chosen, is_real in zip(steps.chosen, steps.is_real, strict=True)]
        for (bags, _), width in zip(self.runs[0].trainer.feed(plan, sample), widths, strict=True):
            self._x[: len(bags.x)].copy_(bags.x)
            yield width

    def _step(self, width: int) -> None:
        """What a graph holds. It would repeat any number from the host, so none that varies may enter here."""
        chosen, sizes, is_real, first_rows, first_keys = self._places.index_select(0, self._counter)[0]
        offsets = nn.functional.pad(sizes.cumsum(0), (1, 0))
        positions = torch.arange(len(self.runs) * width, device=sizes.device)
        index = torch.searchsorted(offsets[1:], positions, right=True)
        within_bag = (positions - offsets[index]) * is_real[index]
        bags = self._padded_bags(self._x.index_select(0, first_rows[index] + within_bag), offsets, index)
        if self.network.training:
            self.layout.keys = later_keys(first_keys[index], within_bag)

        with self.runs[0].trainer.precision():
            losses = self.network.losses(bags, self.y[chosen])
        weights = self.weights[chosen]
        if self.network.training:
            self._descend(self.layout.gradient(losses, weights * self._shares.index_select(0, self._counter)[0]))
        self._losses.index_copy_(0, self._counter, (losses.detach() * weights)[None])
        self._counter += 1

    def _padded_bags(self, x: Tensor, offsets: Tensor, index: Tensor) -> Bags:
        """The true sizes vary from replay to replay. Those on the host have only their count and their sum.

        They can therefore choose between ways to a result, as in `core.segments`, but must not enter it.
        """
        n_bags = len(offsets) - 1
        even_sizes = np.diff(np.arange(n_bags + 1) * len(x) // n_bags)
        return self._as_bags(x, even_sizes, offsets, index)

    def _descend(self, gradient: Tensor) -> None:
        """A step of Adam for the models whose batch ends here. The others carry their gradient on."""
        coefficients = self._coefficients.index_select(0, self._counter)[0]
        if self._cuts_batches:
            gradient += self._carried
            torch.mul(gradient, self.optimizer.is_idle(coefficients), out=self._carried)
        self.optimizer.step(gradient, coefficients)


def _dropout_widths(runs: Sequence[Run]) -> tuple[int, ...]:
    """The widths of the layers that have dropout in any of the networks."""
    modules = (module for run in runs for module in run.trainer.network.modules())
    for encoder in (module for module in modules if isinstance(module, MLPEncoder)):
        if encoder._arguments["dropout"]:
            return tuple(encoder._arguments["hidden"])
    return ()


@cache
def _fastest_activation(device: torch.device, dtype: torch.dtype, widths: tuple[int, ...]) -> ReluDropout:
    """Triton's kernels, if they launch and agree with plain torch for layers of these widths."""
    if device.type != "cuda" or not widths or not can_launch(device):
        return relu_dropout
    try:
        with launching(device):
            from milgpu.nn.stacked.triton_dropout import ReluDropout as Kernels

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
