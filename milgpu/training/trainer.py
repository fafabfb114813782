"""The loop over epochs: Adam on batches of bags, early stopping, checkpoints, and sharing among processes."""

import logging
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from milgpu.core.bags import Bags, micro_batches
from milgpu.nn.aggregators import Aggregator
from milgpu.nn.dropout import first_key, later_keys
from milgpu.nn.network import MILNetwork
from milgpu.runtime import monitor, processes
from milgpu.runtime.device import is_out_of_memory
from milgpu.runtime.errors import InputError
from milgpu.runtime.randomness import Stream
from milgpu.storage import checkpoints
from milgpu.training.budget import Budget
from milgpu.training.feed import Feed
from milgpu.training.sampling import Sample
from milgpu.training.seeding import drawing_from, has_unknown_parts, keyed_encoders

log = logging.getLogger(__name__)

DIVERGED = "lower lr, or scale the features"


@dataclass(frozen=True)
class Plan:
    """The settings of one fit.

    Attributes
    ----------
    epochs : int
        The most passes over the training bags.
    batch_size : int
        The number of bags in one step of the optimizer.
    max_instances : int
        A batch is cut into micro-batches of at most this many instances, whose gradients are summed. No bag is cut.
    lr, weight_decay : float
        Of Adam, whose weight decay is an L2 penalty.
    patience : int
        Training stops after this many epochs without a lower validation loss.
    mixed : bool
        Whether to train under autocast to bfloat16.
    compile : bool or str
        Whether to use `torch.compile`, or the name of its back end.
    seed : int
        Of the bags' order, of dropout and of the samples.
    sample : int or None
        The most instances of a bag that an epoch trains on.
    """

    epochs: int
    batch_size: int
    max_instances: int
    lr: float
    weight_decay: float
    patience: int
    mixed: bool
    compile: bool | str
    seed: int
    sample: int | None = None


class Outcome(NamedTuple):
    """A trained network's state, its training and validation losses of shape (epochs run, 2), and its best epoch."""

    weights: dict[str, np.ndarray]
    history: np.ndarray
    best_epoch: int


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


class Trainer:
    """Minimises the mean over bags of `weights * network.losses`.

    An epoch's order, samples and dropout depend on the seed and its number alone. So a checkpoint needs no random
    state, and the processes of a job agree on every batch without communicating.

    Parameters
    ----------
    network : MILNetwork
        It is moved to the feed's device, and trained in place.
    feed : Feed
        Of the training bags and the validation bags.
    y : ndarray of shape (bags, ...)
        The codes of their labels, as the loss takes them.
    weights : ndarray of shape (bags,)
        Of their losses.
    plan : Plan

    Attributes
    ----------
    history : list of (float, float)
        Each epoch's training loss, and its validation loss or NaN.
    best_epoch : int
        That of the lowest validation loss, counted from 0; without validation bags, the last.
    best : dict from str to tensor
        The network's state after the epoch of the lowest validation loss; empty without validation bags.
    """

    def __init__(self, network: MILNetwork, feed: Feed, y: np.ndarray, weights: np.ndarray, plan: Plan) -> None:
        self.feed = feed
        self.plan = plan
        self.budget = Budget(plan.max_instances, feed.release)
        self.device = feed.device
        self.network = network.to(self.device)
        trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
        if not trainable:
            raise InputError("the network has no parameter to learn")
        self.y = torch.tensor(y).to(self.device)
        self.weights = torch.tensor(weights).to(self.device, trainable[0].dtype)
        self._starts = torch.tensor(feed.bags.starts).to(self.device)
        fused = self.device.type in ("cpu", "cuda")
        self.optimizer = torch.optim.Adam(trainable, plan.lr, weight_decay=plan.weight_decay, fused=fused)
        if plan.compile:
            _compile_children(network, plan.compile if isinstance(plan.compile, str) else "inductor")
        self.losses: Any = _Losses(network)
        if processes.count() > 1:
            self.losses = DistributedDataParallel(self.losses)
        self.history: list[tuple[float, float]] = []
        self.best_epoch = -1
        self.best: dict[str, Tensor] = {}
        self._encoders = keyed_encoders(network)
        # Whether the backward pass draws random numbers; None until the first one has shown it.
        self._backward_draws: bool | None = None if has_unknown_parts(network) else False

    def fit(self, train: np.ndarray, validation: np.ndarray, name: str | None = None) -> None:
        """Train until the epochs or the patience run out.

        Parameters
        ----------
        train : ndarray of shape (training bags,)
            Indices into the feed's bags.
        validation : ndarray of shape (validation bags,)
            The same. Unless it is empty, the network ends as it was after its best epoch.
        name : str, optional
            Of the fit's checkpoint, which is resumed and written inside `checkpoints.keeping`.
        """
        store = checkpoints.current()
        self.resume(name)
        self.update_baseline(train, validation)
        with monitor.progress("epochs", self.plan.epochs) as advance:
            advance(len(self.history))
            while not self.finished:
                training_loss = self.epoch(train, len(self.history))
                self.update_baseline(train, validation)
                self.record(training_loss, self._validation_loss(validation), len(validation) > 0)
                if store and store.due():
                    self.save(name)
                advance(1)
        self.restore_best()

    @property
    def finished(self) -> bool:
        """Whether the epochs or the patience have run out."""
        epochs_run = len(self.history)
        return epochs_run >= self.plan.epochs or epochs_run - self.best_epoch > self.plan.patience

    def epoch(self, train: np.ndarray, number: int) -> float:
        """Make one pass over the training bags.

        Parameters
        ----------
        train : ndarray of shape (training bags,)
            Indices into the feed's bags.
        number : int
            Of the epoch. With the seed, it decides the bags' order and the dropout.

        Returns
        -------
        float
            The mean loss. Reading it is the only time that the host waits for the device.
        """
        total = self.weights.new_zeros(())
        self.network.train()
        # `torch.utils.checkpoint` draws a mask again in the backward pass, by winding back the global generators.
        # Only from those does it get the same mask.
        needs_global = bool(self._backward_draws)
        stream = Stream(self.plan.seed, number, processes.rank())
        with stream.lent(self.device) if needs_global else drawing_from(stream, self.network):
            for loss in self._gradients_within_memory(self.batches(train, number), number):
                if self._backward_draws and not needs_global:
                    break
                total += loss
                self.optimizer.step()
                self.optimizer.zero_grad()
            else:
                return float(processes.total(total)) / len(train)
        self.optimizer.zero_grad()  # the first batch has shown that need, and no step has been taken
        return self.epoch(train, number)

    @property
    def has_baseline(self) -> bool:
        """Whether the loss of a bag depends on the other bags' logits, as Cox's does."""
        target = getattr(self.network, "learner_target", None)
        return target is not None and target.has_baseline

    def update_baseline(self, *parts: np.ndarray) -> None:
        """Bring such a loss up to date with the network. Each of `parts` has indices of bags that are compared."""
        if not self.has_baseline:
            return
        target: Any = self.network.learner_target
        codes = self.y.cpu().numpy().copy()
        weights = self.weights.double().cpu().numpy()
        for part in filter(len, parts):
            logits = self.budget.retry(partial(self._logits, part), self.feed.bags.sizes[part])
            codes[part] = target.with_baseline(codes[part], logits, weights[part])
        self.y = torch.tensor(codes).to(self.device)

    @torch.no_grad()
    def _logits(self, indices: np.ndarray) -> np.ndarray:
        """Those of some bags, of shape (bags,). Every process scores its share, and gets them all."""
        self.network.eval()
        logits = self.weights.new_zeros(len(self.y))
        with drawing_from(Stream(self.plan.seed), self.network):
            for bags, own in self.feed(self._own_micro_batches(indices, self.feed.bags.sizes)):
                logits.index_copy_(0, own, self.network(bags).to(logits.dtype))
        return processes.total(logits).double().cpu().numpy()[indices]

    def batches(self, train: np.ndarray, epoch: int) -> list[np.ndarray]:
        """The bags of `train` in an epoch's order, cut into batches."""
        order = np.random.default_rng([self.plan.seed, epoch]).permutation(train)
        return [order[start : start + self.plan.batch_size] for start in range(0, len(order), self.plan.batch_size)]

    def sample(self, epoch: int) -> Sample | None:
        """The instances that an epoch trains on, unless it takes all."""
        return None if self.plan.sample is None else Sample(self.plan.sample, self.plan.seed, epoch)

    def training_sizes(self) -> np.ndarray:
        """How many instances of each bag an epoch trains on."""
        return self.feed.bags.sizes.clip(0, self.plan.sample)

    def precision(self) -> AbstractContextManager[Any]:
        """The context of a forward pass."""
        if not self.plan.mixed:
            return nullcontext()
        # Inside a caller's autocast, even one that is disabled, cached weights would outlive the optimizer's step.
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def record(self, training_loss: float, validation_loss: float, has_validation: bool) -> None:
        """Note the losses of the epoch that has just ended, and keep its weights if they are the best so far."""
        epoch = len(self.history)
        if not math.isfinite(training_loss):
            raise InputError(f"the loss was {training_loss} in epoch {epoch + 1}; {DIVERGED}")
        if has_validation and not math.isfinite(validation_loss):
            raise InputError(f"the validation loss was {validation_loss} in epoch {epoch + 1}; {DIVERGED}")
        self._add_to_history(training_loss, validation_loss)
        if has_validation and self.best_epoch == epoch:
            self.best = {key: value.clone() for key, value in self.network.state_dict().items()}
        monitor.scalar("loss/training", training_loss, epoch)
        monitor.scalar("loss/validation", validation_loss, epoch)

    def _add_to_history(self, training_loss: float, validation_loss: float) -> None:
        if not self.history or math.isnan(validation_loss) or validation_loss < self.history[self.best_epoch][1]:
            self.best_epoch = len(self.history)
        self.history.append((training_loss, validation_loss))

    def restore_best(self) -> None:
        """Put the network back as it was after its best epoch, if it has validation bags."""
        if self.best:
            self.network.load_state_dict(self.best)

    def outcome(self) -> Outcome:
        """What the fit has given, on the host. Raise `InputError` if it has overflowed."""
        # No loss follows the last step. And a weight whose squared gradient was infinite has not moved since.
        squares = [state["exp_avg_sq"] for state in self.optimizer.state.values()]
        finite = [values.isfinite().all() for values in (*self.optimizer.param_groups[0]["params"], *squares)]
        if not torch.stack(finite).all():
            raise InputError(f"the network's gradients overflowed; {DIVERGED}")
        weights = {key: value.cpu().numpy() for key, value in self.network.state_dict().items()}
        return Outcome(weights, np.array(self.history), self.best_epoch)

    def _gradients_within_memory(self, batches: list[np.ndarray], epoch: int) -> Iterator[Tensor]:
        """`_gradients`, but a batch that runs out of GPU memory starts again in smaller micro-batches."""
        done = 0
        while done < len(batches):
            try:
                for loss in self._gradients(batches[done:], epoch):
                    done += 1
                    yield loss
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self.budget.reduce(self.training_sizes()[batches[done]])):
                    raise
                self.optimizer.zero_grad()

    def _gradients(self, batches: list[np.ndarray], epoch: int) -> Iterator[Tensor]:
        """For each batch in turn, add its gradient to the network's, and give this process's sum of its losses."""
        schedule = self._schedule(batches)
        fed = self.feed([micro_batch.indices for micro_batch in schedule], self.sample(epoch))
        first_keys = [first_key(self.plan.seed, epoch, number) for number in range(len(self._encoders))]
        total: Tensor | None = None
        for (bags, indices), micro_batch in zip(fed, schedule, strict=True):
            # The processes exchange their gradients only at the end of a batch.
            defer_exchange = processes.count() > 1 and not micro_batch.ends_batch
            with self.losses.no_sync() if defer_exchange else nullcontext(), self._keyed(bags, indices, first_keys):
                loss = self._summed_loss(self.losses, bags, indices)
                self._backward(micro_batch.scale * loss)
            loss = loss.detach() if micro_batch.scale else torch.zeros_like(loss)
            total = loss if total is None else total + loss
            if micro_batch.ends_batch:
                yield total
                total = None

    def _backward(self, loss: Tensor) -> None:
        if self._backward_draws is not None:
            loss.backward()
            return
        watcher = Stream(self.plan.seed)
        with watcher.redirected():
            loss.backward()
        self._backward_draws = watcher.n_redirected > 0

    @contextmanager
    def _keyed(self, bags: Bags, indices: Tensor, first_keys: list[int]) -> Iterator[None]:
        """Inside, each encoder has the keys of a micro-batch's instances, counted from its own first key."""
        if self._encoders:
            jumps = self._starts.index_select(0, indices) - bags.offsets[:-1]
            places = jumps.index_select(0, bags.index) + torch.arange(len(bags.x), device=self.device)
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
        sizes = self.training_sizes()
        for batch in batches:
            own = self._own_micro_batches(batch, sizes)
            scale = processes.count() / len(batch)  # since the processes' gradients are averaged
            for indices in own:
                schedule.append(_MicroBatch(indices, scale, ends_batch=indices is own[-1]))
            if not own:  # a process without a bag still has to take part in that average
                schedule.append(_MicroBatch(batch[:1], scale=0.0, ends_batch=True))
        return schedule

    def _own_micro_batches(self, indices: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
        """This process's share of some bags. They are dealt out by size, so that each gets a like load."""
        if processes.count() > 1:
            largest_first = indices[np.argsort(-sizes[indices], kind="stable")]
            indices = largest_first[processes.rank() :: processes.count()]
        return micro_batches(indices, sizes, self.budget.instances)

    def _summed_loss(self, losses: Any, bags: Bags, indices: Tensor) -> Tensor:
        with self.precision():
            bag_losses = losses(bags, self.y.index_select(0, indices))
        return (bag_losses * self.weights.index_select(0, indices)).sum()

    def _validation_loss(self, validation: np.ndarray) -> float:
        if not len(validation):
            return math.nan
        return self.budget.retry(partial(self._mean_loss, validation), self.feed.bags.sizes[validation])

    @torch.no_grad()
    def _mean_loss(self, validation: np.ndarray) -> float:
        self.network.eval()
        total = self.weights.new_zeros(())
        with drawing_from(Stream(self.plan.seed), self.network):
            for bags, indices in self.feed(self._own_micro_batches(validation, self.feed.bags.sizes)):
                total += self._summed_loss(self.network.losses, bags, indices)
        return float(processes.total(total)) / len(validation)

    def save(self, name: str | None) -> None:
        """Write the checkpoint `name`, inside `checkpoints.keeping`."""
        store = checkpoints.current()
        if not (store and name):
            return
        groups = {"network": self.network.state_dict(), "best": self.best}
        for parameter_index, state in self.optimizer.state_dict()["state"].items():
            groups[f"optimizer.{parameter_index}"] = state
        arrays = {}
        for group, state in groups.items():
            for key, values in state.items():
                arrays[f"{group}/{key}"] = values.cpu().numpy()
        arrays["history"] = np.array(self.history)
        store.save(name, {"epochs": len(self.history)}, arrays)

    def resume(self, name: str | None) -> None:
        """Restore the state that `save` wrote, if there is a checkpoint of this name."""
        store = checkpoints.current()
        checkpoint = store.load(name) if store and name else None
        if checkpoint is None:
            return
        _, arrays = checkpoint
        self.history = []
        for training_loss, validation_loss in arrays.pop("history").tolist():
            self._add_to_history(training_loss, validation_loss)
        groups: dict[str, dict[str, Tensor]] = {}
        for path, values in arrays.items():
            group, _, key = path.partition("/")
            groups.setdefault(group, {})[key] = torch.tensor(values)
        self.network.load_state_dict(groups.pop("network"))
        self.best = groups.pop("best", {})
        optimizer_state = {int(group.removeprefix("optimizer.")): state for group, state in groups.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": optimizer_state})
        log.info("resuming a fit after epoch %d", len(self.history))


@dataclass(frozen=True, eq=False)
class Run:
    """A fit that is ready to start.

    Attributes
    ----------
    trainer : Trainer
    train, validation, name
        As in `Trainer.fit`.
    section : str
        Follows the tags of its curves.
    """

    trainer: Trainer
    train: np.ndarray
    validation: np.ndarray
    name: str | None
    section: str

    def fit(self) -> None:
        """Train the network by itself."""
        with monitor.section(self.section):
            self.trainer.fit(self.train, self.validation, self.name)


def _compile_children(network: MILNetwork, backend: str) -> None:
    """Compile all but the aggregators. The others take matrices, so only their number of rows varies."""
    for child in network.children():
        if not isinstance(child, Aggregator):
            child.compile(dynamic=True, backend=backend)
