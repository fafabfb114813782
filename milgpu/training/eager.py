"""The steps of any lone network: autograd and torch's Adam, on micro-batches that processes may share."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from milgpu.core.bags import Bags
from milgpu.nn.aggregators import Aggregator
from milgpu.nn.dropout import first_key, later_keys
from milgpu.nn.network import MILNetwork
from milgpu.runtime import processes
from milgpu.runtime.randomness import Stream
from milgpu.training.loop import Steps
from milgpu.training.structure import drawing_from, has_unknown_parts, keyed_encoders
from milgpu.training.trainer import Trainer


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
        self._encoders = keyed_encoders(network)
        # Whether the backward pass draws random numbers; None until the first one has shown it.
        self._backward_draws: bool | None = None if has_unknown_parts(network) else False

    def train(self, check: Callable[[], None]) -> list[float]:
        trainer = self.trainer
        total = trainer.weights.new_zeros(())
        trainer.network.train()
        # `torch.utils.checkpoint` draws a mask again in the backward pass, by winding back the global generators.
        # Only from those does it get the same mask.
        needs_global = bool(self._backward_draws)
        stream = Stream(trainer.recipe.seed, len(trainer.history), processes.rank())
        with stream.lent(trainer.device) if needs_global else drawing_from(stream, trainer.network):
            for loss in self._gradients_within_memory(trainer.batches()):
                if self._backward_draws and not needs_global:
                    break
                total += loss
                trainer.optimizer.step()
                trainer.optimizer.zero_grad()
            else:
                return [float(processes.total(total)) / len(trainer.train)]
        trainer.optimizer.zero_grad()  # the first batch has shown that need, and no step has been taken
        return self.train(check)

    def validate(self) -> list[float]:
        trainer = self.trainer
        if not len(trainer.validation):
            return [math.nan]
        losses = trainer.evaluate(partial(self._weighted_losses, trainer.network.losses), trainer.validation)
        return [float(losses.mean())]

    def _gradients_within_memory(self, batches: list[np.ndarray]) -> Iterator[Tensor]:
        """`_gradients`, but a batch that runs out of GPU memory starts again in smaller micro-batches."""
        trainer = self.trainer
        done = 0
        while done < len(batches):
            try:
                for loss in self._gradients(batches[done:]):
                    done += 1
                    yield loss
            except RuntimeError as error:
                if not trainer.feed.make_room(error, trainer.training_sizes()[batches[done]]):
                    raise
                trainer.optimizer.zero_grad()

    def _gradients(self, batches: list[np.ndarray]) -> Iterator[Tensor]:
        """For each batch in turn, add its gradient to the network's, and give this process's sum of its losses."""
        trainer = self.trainer
        schedule = self._schedule(batches)
        fed = trainer.feed([micro_batch.indices for micro_batch in schedule], trainer.sample())
        first_keys = [first_key(trainer.recipe.seed, len(trainer.history), n) for n in range(len(self._encoders))]
        total: Tensor | None = None
        for (bags, indices), micro_batch in zip(fed, schedule, strict=True):
            # The processes exchange their gradients only at the end of a batch.
            defer_exchange = processes.count() > 1 and not micro_batch.ends_batch
            with self._losses.no_sync() if defer_exchange else nullcontext(), self._keyed(bags, indices, first_keys):
                loss = self._weighted_losses(self._losses, bags, indices).sum()
                self._backward(micro_batch.scale * loss)
            loss = loss.detach() if micro_batch.scale else torch.zeros_like(loss)
            total = loss if total is None else total + loss
            if micro_batch.ends_batch:
                yield total
                total = None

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
        """Inside, each encoder has the keys of a micro-batch's instances, counted from its own first key."""
        if self._encoders:
            jumps = self._starts.index_select(0, indices) - bags.offsets[:-1]
            places = jumps.index_select(0, bags.index) + torch.arange(len(bags.x), device=bags.device)
            for encoder, key in zip(self._encoders, first_keys, strict=True):
                encoder.keys = later_keys(key, places)
        try:
            yield
        finally:
            for encoder in self._encoders:
                encoder.keys = None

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


def _compile_children(network: MILNetwork, backend: str) -> None:
    """Compile all but the aggregators. The others take matrices, so only their number of rows varies."""
    for child in network.children():
        if not isinstance(child, Aggregator):
            child.compile(dynamic=True, backend=backend)
