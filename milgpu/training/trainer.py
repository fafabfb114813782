"""One network in training: its settings, its data and its state, and the callbacks that may watch it."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.nn.network import MILNetwork
from milgpu.runtime import processes
from milgpu.runtime.errors import InputError
from milgpu.runtime.randomness import Stream
from milgpu.training.feed import Feed, Sample
from milgpu.training.structure import drawing_from

TRAINING_LOSS = "loss/training"
VALIDATION_LOSS = "loss/validation"
DIVERGED = "lower lr, or scale the features"


@dataclass(frozen=True)
class Recipe:
    """The settings of one fit.

    Attributes
    ----------
    epochs : int
        The most passes over the training bags.
    batch_size : int
        The number of bags in one step of the optimizer. The gradients of its micro-batches are summed.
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


class Callback:
    """Watches or steers the training of a network. A subclass defines the hooks that it needs.

    Each hook gets the network's `Trainer`, whether that trains alone or in a stack. It may read the `history` and add
    values to its last entry, read or change the weights of the `network` and the learning rate of the `optimizer`,
    and call `stop`. The host waits for the device only if a hook reads a tensor.
    """

    def on_train_begin(self, trainer: "Trainer") -> None:
        """Called before the first epoch. If the fit resumes from a checkpoint, the history has its earlier epochs."""

    def on_epoch_begin(self, trainer: "Trainer") -> None:
        """Called before each epoch. Its number, counted from 0, is `len(trainer.history)`."""

    def on_epoch_end(self, trainer: "Trainer") -> None:
        """Called after each epoch, whose losses are in `trainer.history[-1]`."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """Called after the last epoch. By now the network has the weights of its best one."""


class Trainer:
    """A network that is to minimise the mean over bags of `weights * network.losses`, and how far it has come.

    `fit_alone` and `fit_together` run its epochs. An epoch's order, samples and dropout depend on the seed and its
    number alone. So a checkpoint needs no random state, and the processes of a job agree on every batch without
    communicating.

    Parameters
    ----------
    network : MILNetwork
        On the host. It is moved to the feed's device, and trained in place.
    feed : Feed
        Of the training bags and the validation bags.
    y : ndarray of shape (bags, ...)
        The codes of their labels, as the loss takes them.
    weights : ndarray of shape (bags,)
        Of their losses.
    recipe : Recipe
    is_validation : bool ndarray of shape (bags,)
        If there is any validation bag, the network ends as it was after its best epoch.
    checkpoint : str, optional
        The name of its checkpoint.
    section : str
        Follows the tags of its curves.
    callbacks : sequence of Callback

    Attributes
    ----------
    optimizer : torch.optim.Adam
    history : list of dict from str to float
        Each epoch's values: "loss/training", "loss/validation" (NaN without such bags), and any that callbacks add.
    best_epoch : int
        That of the lowest validation loss, counted from 0; without validation bags, the last.
    best_weights : dict from str to tensor
        The network's state after that epoch; empty without validation bags.
    """

    def __init__(
        self,
        network: MILNetwork,
        feed: Feed,
        y: np.ndarray,
        weights: np.ndarray,
        recipe: Recipe,
        is_validation: np.ndarray,
        checkpoint: str | None = None,
        section: str = "",
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.feed = feed
        self.recipe = recipe
        self.train = np.flatnonzero(~is_validation)
        self.validation = np.flatnonzero(is_validation)
        self.checkpoint = checkpoint
        self.section = section
        self.callbacks = callbacks
        self.device = feed.device
        self._first_weights = network.state_dict()  # they stay behind on the host
        self.network = network.to(self.device)
        trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
        if not trainable:
            raise InputError("the network has no parameter to learn")
        self.n_weights = sum(parameter.numel() for parameter in trainable)
        self.y = torch.tensor(y).to(self.device)
        self.weights = torch.tensor(weights).to(self.device, trainable[0].dtype)
        fused = self.device.type in ("cpu", "cuda")
        self.optimizer = torch.optim.Adam(trainable, recipe.lr, weight_decay=recipe.weight_decay, fused=fused)
        self.history: list[dict[str, float]] = []
        self.best_epoch = -1
        self.best_weights: dict[str, Tensor] = {}
        self.stopped = False

    def stop(self) -> None:
        """Begin no further epoch of this network. Any others in its stack go on."""
        self.stopped = True

    @property
    def finished(self) -> bool:
        """Whether it was stopped, or its epochs have run out."""
        return self.stopped or len(self.history) >= self.recipe.epochs

    def restart(self) -> None:
        """Undo all training of a network that is not on the host."""
        self.network.load_state_dict(self._first_weights)
        self.optimizer.state.clear()
        self.optimizer.param_groups[0].update(self.optimizer.defaults)
        self.history = []
        self.best_weights = {}
        self.stopped = False

    def batches(self) -> list[np.ndarray]:
        """The training bags in the next epoch's order, cut into batches."""
        order = np.random.default_rng([self.recipe.seed, len(self.history)]).permutation(self.train)
        return self.in_batches(order)

    def in_batches(self, indices: np.ndarray) -> list[np.ndarray]:
        """Some bags, cut into batches."""
        size = self.recipe.batch_size
        return [indices[start : start + size] for start in range(0, len(indices), size)]

    def own_micro_batches(self, indices: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
        """This process's share of some bags. They are shared out by size, so that each gets a like load."""
        if processes.count() > 1:
            largest_first = indices[np.argsort(-sizes[indices], kind="stable")]
            indices = largest_first[processes.rank() :: processes.count()]
        return self.feed.micro_batches(indices, sizes)

    def sample(self) -> Sample | None:
        """The instances that the next epoch trains on, unless it takes all."""
        return None if self.recipe.sample is None else Sample(self.recipe.sample, self.recipe.seed, len(self.history))

    def training_sizes(self) -> np.ndarray:
        """How many instances of each bag an epoch trains on."""
        return self.feed.bags.sizes.clip(0, self.recipe.sample)

    def largest_batch(self) -> int:
        """The most instances that a batch of whole bags can have."""
        return int(np.sort(self.feed.bags.sizes)[-self.recipe.batch_size :].sum())

    def precision(self) -> AbstractContextManager[Any]:
        """The context of a forward pass."""
        if not self.recipe.mixed:
            return nullcontext()
        # Inside a caller's autocast, even one that is disabled, cached weights would outlive the optimizer's step.
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    @torch.no_grad()
    def evaluate(self, function: Callable[[Bags, Tensor], Tensor], indices: np.ndarray) -> np.ndarray:
        """A number for each of some bags, with the network in evaluation mode.

        `function` gives those of a micro-batch, from its bags and their indices. Every process computes its share,
        and gets them all.
        """
        sizes = self.feed.bags.sizes
        self.network.eval()

        def attempt() -> np.ndarray:
            values = self.weights.new_zeros(len(sizes))
            with drawing_from(Stream(self.recipe.seed), self.network):
                for bags, own in self.feed(self.own_micro_batches(indices, sizes)):
                    values.index_copy_(0, own, function(bags, own).to(values.dtype))
            return processes.total(values).double().cpu().numpy()[indices]

        return self.feed.retry(attempt, sizes[indices])

    @property
    def has_baseline(self) -> bool:
        """Whether the loss of a bag depends on the other bags' logits, as Cox's does."""
        target = self.network.learner_target
        return target is not None and target.has_baseline

    def update_baseline(self) -> None:
        """Bring such a loss up to date with the network. Training and validation bags are not compared."""
        if not self.has_baseline:
            return
        target: Any = self.network.learner_target
        codes = self.y.cpu().numpy().copy()
        weights = self.weights.double().cpu().numpy()
        for part in filter(len, (self.train, self.validation)):
            logits = self.evaluate(lambda bags, _: self.network(bags), part)
            codes[part] = target.with_baseline(codes[part], logits, weights[part])
        self.y = torch.tensor(codes).to(self.device)

    def record(self, training_loss: float, validation_loss: float) -> None:
        """Add the epoch that has just ended to the history. Raise `InputError` if it has diverged."""
        epoch = len(self.history) + 1
        if not math.isfinite(training_loss):
            raise InputError(f"the loss was {training_loss} in epoch {epoch}; {DIVERGED}")
        if len(self.validation) and not math.isfinite(validation_loss):
            raise InputError(f"the validation loss was {validation_loss} in epoch {epoch}; {DIVERGED}")
        self.history.append({TRAINING_LOSS: training_loss, VALIDATION_LOSS: validation_loss})

    def loss_history(self) -> np.ndarray:
        """The training and the validation losses, of shape (epochs run, 2)."""
        return np.array([(values[TRAINING_LOSS], values[VALIDATION_LOSS]) for values in self.history]).reshape(-1, 2)

    def outcome(self) -> Outcome:
        """What the fit has given, on the host. Raise `InputError` if it has overflowed."""
        # No loss follows the last step. And a weight whose squared gradient was infinite has not moved since.
        squares = [state["exp_avg_sq"] for state in self.optimizer.state.values()]
        finite = [values.isfinite().all() for values in (*self.optimizer.param_groups[0]["params"], *squares)]
        if not torch.stack(finite).all():
            raise InputError(f"the network's gradients overflowed; {DIVERGED}")
        weights = {key: value.cpu().numpy() for key, value in self.network.state_dict().items()}
        return Outcome(weights, self.loss_history(), self.best_epoch)
