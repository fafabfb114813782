"""The loop over epochs: Adam on batches of bags, early stopping, checkpoints, and sharing among processes."""

import logging
import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from milgpu.core.bags import Bags, micro_batches
from milgpu.nn.aggregators import Aggregator
from milgpu.nn.network import MILNetwork
from milgpu.runtime import monitor, processes
from milgpu.runtime.errors import InputError
from milgpu.storage import checkpoints
from milgpu.training.feed import Feed
from milgpu.training.seeding import seeded

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """`DeepLearner` describes these."""

    epochs: int
    batch_size: int
    max_instances: int
    lr: float
    weight_decay: float
    patience: int
    mixed: bool
    compile: bool | str
    seed: int


class _Losses(nn.Module):
    """DistributedDataParallel watches `forward` alone."""

    def __init__(self, network: MILNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, bags: Bags, y: Tensor) -> Tensor:
        return self.network.losses(bags, y)


class Trainer:
    """Minimises the mean of `weights * network.losses` over the bags of `feed`, whose labels `y` count from 0.

    An epoch's order and dropout depend on the seed and the epoch's number alone. So a checkpoint needs no random
    state, and the processes of a job agree on every batch without a word.
    """

    def __init__(self, network: MILNetwork, feed: Feed, y: np.ndarray, weights: np.ndarray, plan: Plan) -> None:
        self.network, self.feed, self.plan, self.device = network.to(feed.device), feed, plan, feed.device
        learnt = [parameter for parameter in network.parameters() if parameter.requires_grad]
        if not learnt:
            raise InputError("the network has no parameter to learn")
        self.y, self.weights = torch.tensor(y).to(self.device), torch.tensor(weights).to(self.device, learnt[0].dtype)
        fused = self.device.type in ("cpu", "cuda")
        self.optimizer = torch.optim.Adam(learnt, plan.lr, weight_decay=plan.weight_decay, fused=fused)
        for part in network.children() if plan.compile else ():
            if not isinstance(part, Aggregator):  # these take matrices, so only their number of rows varies
                part.compile(dynamic=True, backend="inductor" if plan.compile is True else plan.compile)
        self.losses: Any = _Losses(network)
        if processes.count() > 1:
            self.losses = DistributedDataParallel(self.losses)
        self.history: list[tuple[float, float]] = []  # each epoch's training and validation loss
        self.best: dict[str, Tensor] = {}

    def fit(self, train: np.ndarray, validation: np.ndarray, name: str | None = None) -> None:
        """With validation bags, the network ends as it was after its best epoch. `name` is its checkpoint's."""
        store = checkpoints.current() if name else None
        if store and name and (found := store.load(name)):
            self._restore(found[1])
            log.info("resuming a fit after epoch %d", len(self.history))
        with monitor.progress("epochs", self.plan.epochs) as advance:
            advance(len(self.history))
            while (epoch := len(self.history)) < self.plan.epochs and epoch - self.best_epoch <= self.plan.patience:
                loss = self.epoch(train, epoch)
                if not math.isfinite(loss):
                    raise InputError(f"the loss was {loss} in epoch {epoch + 1}; lower lr, or scale the features")
                self.history.append((loss, self._loss_on(validation) if len(validation) else math.nan))
                if len(validation) and self.best_epoch == epoch:
                    self.best = {key: value.clone() for key, value in self.network.state_dict().items()}
                monitor.scalar("loss/training", loss, epoch)
                monitor.scalar("loss/validation", self.history[-1][1], epoch)
                if store and name and store.due():
                    store.save(name, *self._state())
                advance(1)
        if self.best:
            self.network.load_state_dict(self.best)

    @property
    def best_epoch(self) -> int:
        """From 0: that of the lowest validation loss, or without one the last."""
        known = [(loss, epoch) for epoch, (_, loss) in enumerate(self.history) if not math.isnan(loss)]
        return min(known)[1] if known else len(self.history) - 1

    def epoch(self, train: np.ndarray, number: int) -> float:
        """One pass, and its mean loss. Reading that is the only time the host waits for the device."""
        order = np.random.default_rng([self.plan.seed, number]).permutation(train)
        steps = []  # the bags of a piece, their factor in the gradient, and whether the piece ends its batch
        for start in range(0, len(order), self.plan.batch_size):
            batch = order[start : start + self.plan.batch_size]
            own = self._own_pieces(batch)
            factor = processes.count() / len(batch)  # since the processes' gradients are averaged
            # A process without a bag still has to take part in that.
            steps += [(piece, factor, piece is own[-1]) for piece in own] or [(batch[:1], 0.0, True)]
        total = self.weights.new_zeros(())
        self.network.train()
        with seeded(self.device, self.plan.seed, number, processes.rank()):
            for (bags, numbers), (_, factor, last) in zip(self.feed(step[0] for step in steps), steps, strict=True):
                with nullcontext() if last or processes.count() == 1 else self.losses.no_sync():
                    loss = self._summed(self.losses, bags, numbers)
                    (factor * loss).backward()
                if factor:
                    total += loss.detach()
                if last:
                    self.optimizer.step()
                    self.optimizer.zero_grad()
        return float(processes.total(total)) / len(train)

    def _own_pieces(self, chosen: np.ndarray) -> list[np.ndarray]:
        """Bags are dealt to the processes by size, so that each has a like number of instances."""
        sizes = self.feed.bags.sizes
        if processes.count() > 1:
            chosen = chosen[np.argsort(-sizes[chosen], kind="stable")][processes.rank() :: processes.count()]
        return micro_batches(chosen, sizes, self.plan.max_instances)

    def _summed(self, losses: Any, bags: Bags, numbers: Tensor) -> Tensor:
        precision: AbstractContextManager[Any] = nullcontext()
        if self.plan.mixed:
            precision = torch.autocast(self.device.type, torch.bfloat16)
        with precision:
            each = losses(bags, self.y.index_select(0, numbers))
        return (each * self.weights.index_select(0, numbers)).sum()

    @torch.no_grad()
    def _loss_on(self, chosen: np.ndarray) -> float:
        self.network.eval()
        total = self.weights.new_zeros(())
        for bags, numbers in self.feed(self._own_pieces(chosen)):
            total += self._summed(self.network.losses, bags, numbers)
        return float(processes.total(total)) / len(chosen)

    def _state(self) -> checkpoints.Checkpoint:
        groups = {"network": self.network.state_dict(), "best": self.best}
        groups |= {f"optimizer.{place}": state for place, state in self.optimizer.state_dict()["state"].items()}
        arrays = {f"{group}/{key}": v.cpu().numpy() for group, state in groups.items() for key, v in state.items()}
        return {"epochs": len(self.history)}, arrays | {"history": np.array(self.history)}

    def _restore(self, arrays: dict[str, np.ndarray]) -> None:
        self.history = [(first, second) for first, second in arrays.pop("history").tolist()]
        groups: dict[str, dict[str, Tensor]] = {}
        for name, values in arrays.items():
            group, _, key = name.partition("/")
            groups.setdefault(group, {})[key] = torch.tensor(values)
        self.network.load_state_dict(groups.pop("network"))
        self.best = groups.pop("best", {})
        state = {int(group.removeprefix("optimizer.")): values for group, values in groups.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
