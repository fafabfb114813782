"""The steps of any lone network: autograd and a torch optimizer, on micro-batches that processes may share."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from milgpu.core.bags import Bags
from milgpu.nn.aggregators import Aggregator
from milgpu.nn.attention import ABMILNetwork
from milgpu.nn.dropout import first_key, later_keys
from milgpu.nn.network import MILNetwork
from milgpu.runtime import processes
from milgpu.runtime.device import multiplies_bfloat16
from milgpu.runtime.limits import reuse_freed_memory
from milgpu.runtime.randomness import Stream
from milgpu.training.loop import Steps
from milgpu.training.pieces import in_pieces
from milgpu.training.structure import begins_with_layers, drawing_from, has_unknown_parts, keyed_encoders
from milgpu.training.trainer import GRADIENT_NORM, LOSS_PREFIX, TRAINING_LOSS, StepCallback, Trainer, Values

CLIP_FLOOR = 1e-6  # is added to a norm that divides, as in `torch.nn.utils.clip_grad_norm_`

Logged: TypeAlias = list[tuple[str, Tensor]]  # names, and values of shape (bags,)


class _MicroBatch(NamedTuple):
    indices: np.ndarray  # of its bags
    scale: float  # of its summed loss in the gradient
    ends_batch: bool


class _Losses(nn.Module):
    """A network's `losses` as a `forward`, which is the only method that DistributedDataParallel watches."""

    def __init__(self, network: MILNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, bags: Bags, y: Tensor) -> Tensor:
        return self.network.losses(bags, y)


class EagerSteps(Steps):
    """Runs a network as the torch module that it is."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__([trainer])
        self.trainer = trainer
        network = trainer.network
        if backend := trainer.recipe.compile:
            _compile_children(network, backend if isinstance(backend, str) else "inductor")
        self._losses: Any = _Losses(network)
        if processes.count() > 1:
            self._losses = DistributedDataParallel(self._losses)
        self._starts = torch.tensor(trainer.feed.bags.starts).to(trainer.device)
        self._step_callbacks = [callback for callback in trainer.callbacks if isinstance(callback, StepCallback)]
        self._encoders = keyed_encoders(network)
        self._is_rounded = False
        self._with_keys: list[Any] = []  # the modules that draw random numbers from the instances' keys
        # Whether the backward pass draws random numbers; None until the first one has shown it.
        self._backward_draws: bool | None = None if has_unknown_parts(network) else False

    def train(self, check: Callable[[], None]) -> list[Values]:
        *_, values = self.steps(check)
        assert values is not None
        return [values]

    def steps(self, check: Callable[[], None]) -> Generator[Values | None, None, None]:
        """`train`, a step at a time. It gives None after each, and at last the values."""
        trainer = self.trainer
        trainer.network.train()
        _keep_frozen_statistics(trainer.network)
        self._choose_shortcuts()
        logged: Logged = []
        # `torch.utils.checkpoint` draws a mask again in the backward pass, by winding back the global generators.
        # Only from those does it get the same mask.
        needs_global = bool(self._backward_draws)
        stream = Stream(trainer.recipe.seed, len(trainer.history), processes.rank())
        with (
            stream.lent(trainer.device) if needs_global else drawing_from(stream, trainer.network),
            in_pieces(trainer.network, None if needs_global else stream),
        ):
            batches = self._gradients_within_memory(trainer.batches())
            for of_batch, factor in zip(batches, trainer.rate_factors().tolist(), strict=True):
                if self._backward_draws and not needs_global:
                    break
                check()
                logged += [*of_batch, (GRADIENT_NORM, self._clip()[None])]
                self._step(factor)
                yield None
            else:
                yield _means(logged)
                return
        trainer.optimizer.zero_grad()  # the first batch has shown that need, and no step has been taken
        yield from self.steps(check)

    def _choose_shortcuts(self) -> None:
        """Those for large bags on the CPU are for our own networks, which a callback may change between epochs."""
        network = self.trainer.network
        is_quick = self.trainer.recipe.shortcuts and begins_with_layers(network)
        if is_quick:
            reuse_freed_memory()
        self._is_rounded = is_quick and multiplies_bfloat16(self.trainer.device)
        self._with_keys = [*self._encoders, *([network] if is_quick and type(network) is ABMILNetwork else [])]

    def _clip(self) -> Tensor:
        """Scale the gradient down if the recipe asks for that, and give the norm that it had."""
        trainer = self.trainer
        parameters = (parameter for group in trainer.optimizer.param_groups for parameter in group["params"])
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if trainer.recipe.clip is not None:
            torch._foreach_mul_(gradients, (trainer.recipe.clip / (norm + CLIP_FLOOR)).clamp_max(1))
        return norm

    def _step(self, factor: float) -> None:
        """A step at some factor on the learning rates. The optimizer keeps its own, which a callback may set."""
        optimizer = self.trainer.optimizer
        rates = [group["lr"] for group in optimizer.param_groups]
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * factor
        optimizer.step()
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        self.trainer.notify("on_step_end", self._step_callbacks)
        optimizer.zero_grad()

    def validate(self) -> list[Values]:
        trainer = self.trainer
        width = 1 + trainer.n_measured_logits

        def rows(bags: Bags, indices: Tensor) -> Tensor:
            losses = self._weighted_losses(trainer.network.losses, bags, indices)
            if not trainer.metrics:
                return losses
            with trainer.precision():
                return torch.column_stack([losses, trainer.network(bags)])

        found = trainer.evaluate(rows, trainer.validation, width) if len(trainer.validation) else np.empty((0, width))
        return [trainer.validation_values(found)]

    def _gradients_within_memory(self, batches: list[np.ndarray]) -> Iterator[Logged]:
        """`_gradients`, but a batch that runs out of GPU memory starts again in smaller micro-batches."""
        trainer = self.trainer
        done = 0
        while done < len(batches):
            try:
                for logged in self._gradients(batches[done:]):
                    done += 1
                    yield logged
            except RuntimeError as error:
                if not trainer.feed.make_room(error, trainer.training_sizes()[batches[done]]):
                    raise
                trainer.optimizer.zero_grad()

    def _gradients(self, batches: list[np.ndarray]) -> Iterator[Logged]:
        """For each batch in turn, add its gradient to the network's, and give the values of this process's bags."""
        trainer = self.trainer
        schedule = self._schedule(batches)
        fed = trainer.training_bags([micro_batch.indices for micro_batch in schedule], is_rounded=self._is_rounded)
        first_keys = [first_key(trainer.recipe.seed, len(trainer.history), n) for n in range(len(self._with_keys))]
        logged: Logged = []
        for (bags, indices), micro_batch in zip(fed, schedule, strict=True):
            # The processes exchange their gradients only at the end of a batch.
            defer_exchange = processes.count() > 1 and not micro_batch.ends_batch
            with self._losses.no_sync() if defer_exchange else nullcontext(), self._keyed(bags, indices, first_keys):
                with trainer.network.logging() as own:
                    losses = self._weighted_losses(self._losses, bags, indices)
                self._backward(micro_batch.scale * losses.sum())
            by_bag = {name: self._by_bag(name, values, indices) for name, values in own.items()}
            n_counted = len(bags) if micro_batch.scale else 0
            logged += [
                (name, values[:n_counted]) for name, values in (by_bag | {TRAINING_LOSS: losses.detach()}).items()
            ]
            if micro_batch.ends_batch:
                yield logged
                logged = []

    def _by_bag(self, name: str, values: Tensor | float, indices: Tensor) -> Tensor:
        """What a network has logged, as a number for each bag. A part of the loss is weighted as the loss is."""
        weights = self.trainer.weights.index_select(0, indices)
        values = values.to(weights) if isinstance(values, Tensor) else torch.full_like(weights, values)
        values = values if values.shape == weights.shape else values.mean().expand_as(weights)
        return values * weights if name.startswith(LOSS_PREFIX) else values

    def _weighted_losses(self, losses: Callable[[Bags, Tensor], Tensor], bags: Bags, indices: Tensor) -> Tensor:
        with self.trainer.precision():
            bag_losses = losses(bags, self.trainer.y.index_select(0, indices))
        return bag_losses * self.trainer.weights.index_select(0, indices)

    def _backward(self, loss: Tensor) -> None:
        if self._backward_draws is not None:
            loss.backward()
            return
        watcher = Stream(self.trainer.recipe.seed)
        with watcher.redirected():
            loss.backward()
        self._backward_draws = watcher.n_redirected > 0

    @contextmanager
    def _keyed(self, bags: Bags, indices: Tensor, first_keys: list[int]) -> Iterator[None]:
        """Inside, each module has the keys of a micro-batch's instances, counted from its own first key."""
        if self._with_keys:
            jumps = self._starts.index_select(0, indices) - bags.offsets[:-1]
            places = jumps.index_select(0, bags.index) + torch.arange(len(bags.x), device=bags.device)
            for module, key in zip(self._with_keys, first_keys, strict=True):
                module.keys = later_keys(key, places)
        try:
            yield
        finally:
            for module in self._with_keys:
                module.keys = None

    def _schedule(self, batches: list[np.ndarray]) -> list[_MicroBatch]:
        """This process's micro-batches."""
        schedule = []
        sizes = self.trainer.training_sizes()
        for batch in batches:
            own = self.trainer.own_micro_batches(batch, sizes)
            scale = processes.count() / len(batch)  # since the processes' gradients are averaged
            for indices in own:
                schedule.append(_MicroBatch(indices, scale, ends_batch=indices is own[-1]))
            if not own:  # a process without a bag still has to take part in that average
                schedule.append(_MicroBatch(batch[:1], scale=0.0, ends_batch=True))
        return schedule


def _means(logged: Logged) -> Values:
    """The mean under each name, over all the processes."""
    parts = defaultdict(list)
    for name, values in logged:
        parts[name].append(values)
    joined = {name: torch.cat(parts[name]) for name in sorted(parts)}
    sums = [torch.stack([values.sum(), torch.ones_like(values).sum()]) for values in joined.values()]
    totals, counts = processes.total(torch.stack(sums)).double().cpu().numpy().T
    return dict(zip(joined, (totals / counts.clip(1)).tolist(), strict=True))


def _keep_frozen_statistics(network: nn.Module) -> None:
    """A frozen layer of batch normalisation would still change, by its running mean and variance."""
    for module in network.modules():
        weights = list(module.parameters(recurse=False))
        is_frozen = weights and not any(weight.requires_grad for weight in weights)
        if is_frozen and getattr(module, "track_running_stats", False):
            module.eval()


def _compile_children(network: MILNetwork, backend: str) -> None:
    """Compile all but the aggregators. The others take matrices, so only their number of rows varies."""
    for child in network.children():
        if not isinstance(child, Aggregator):
            child.compile(dynamic=True, backend=backend)
