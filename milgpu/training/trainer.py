"""One network in training: its data and its state, and the callbacks that may watch it."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags, row_ranges
from milgpu.core.lazy import LazyBags, is_vast
from milgpu.core.metrics import Metric
from milgpu.core.targets import Target
from milgpu.nn.network import MILNetwork
from milgpu.runtime import processes
from milgpu.runtime.errors import InputError
from milgpu.runtime.randomness import Stream
from milgpu.training.augmentation import AS_ENCODER, changed, changed_by
from milgpu.training.feed import Feed, Sample
from milgpu.training.pieces import in_pieces
from milgpu.training.recipe import Recipe
from milgpu.training.structure import drawing_from

Values: TypeAlias = dict[str, float]  # of one epoch, by name

TRAINING_LOSS = "loss/training"
VALIDATION_LOSS = "loss/validation"
LEARNING_RATE = "learning_rate"
GRADIENT_NORM = "gradient_norm"
LOSS_PREFIX = "loss/"  # of the values whose mean over bags is weighted
DIVERGED = "lower lr, or scale the features"


class Callback:
    """Watches or steers the training of a network. A subclass defines the hooks that it needs.

    Each network of a fit gets a deep copy of the callback, so it may keep state in its attributes. A checkpoint holds
    those that are numbers, text, tensors, arrays or have a `state_dict`, and lists and dicts of these.

    Each hook gets the network's `Trainer`. It may read the `history` and add values to its last entry, read or change
    the `network` and the `optimizer`, and call `stop`.
    """

    def on_train_begin(self, trainer: "Trainer") -> None:
        """Called before the first epoch. A fit that resumes is restored from its checkpoint only afterwards."""

    def on_epoch_begin(self, trainer: "Trainer") -> None:
        """Called before each epoch. Its number, counted from 0, is `len(trainer.history)`."""

    def on_epoch_end(self, trainer: "Trainer") -> None:
        """Called after each epoch, whose values are in `trainer.history[-1]`, and before early stopping judges it."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """Called after the last epoch. The network has the weights of its best one; the model keeps any change."""


class StepCallback(Callback, ABC):
    """A callback that also follows every step. Its network trains alone, since a stack's steps run no Python."""

    @abstractmethod
    def on_step_end(self, trainer: "Trainer") -> None:
        """Called after each step of the optimizer. The parameters still have that step's gradients."""


class Outcome(NamedTuple):
    """A trained network's state, the values of its epochs, its best epoch, and its copies of the callbacks."""

    weights: dict[str, np.ndarray]
    history: list[Values]
    best_epoch: int
    callbacks: list[Callback]


@dataclass(frozen=True)
class ValidationMetrics:
    """What is measured on the validation bags after each epoch, besides the loss.

    Attributes
    ----------
    metrics : dict from str to Metric
        By their names in the history.
    monitored : str or None
        The one that decides the best epoch, in place of the loss.
    target : Target
    codes, weights : ndarray of shape (validation bags, ...)
        The labels as the metrics take them, and the bags' own weights or None.
    """

    metrics: Mapping[str, Metric]
    monitored: str | None
    target: Target
    codes: np.ndarray
    weights: np.ndarray | None

    def measure(self, logits: np.ndarray) -> Values:
        """Each metric, from the validation bags' logits."""
        scores = self.target.scores(torch.from_numpy(logits).double()).numpy()
        values = {}
        for name, metric in self.metrics.items():
            given = scores
            if metric.of_probabilities:
                probabilities = self.target.probabilities(scores)
                given = probabilities[:, 1] if scores.ndim == 1 else probabilities
            values[name] = float(metric(self.codes, given, self.weights))
        return values

    def merit(self, values: Values) -> float:
        """The monitored metric of an epoch, such that higher is better. An undefined one is the worst."""
        if self.monitored is None:
            return 0.0
        value = values[self.monitored]
        return -math.inf if math.isnan(value) else self.metrics[self.monitored].oriented(value)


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
        It takes deep copies of them.
    metrics : ValidationMetrics, optional
    feed_for : callable, optional
        From any bags to a `Feed` that prepares them as `feed` does its own, for whoever watches the fit.

    Attributes
    ----------
    network : MILNetwork
    optimizer : torch.optim.Optimizer
        The `lr` of its groups is that before the schedule and the warm-up, which multiply it.
    history : list of dict from str to float
        Each epoch's values: "loss/training", "loss/validation" (NaN without such bags), "learning_rate" in its first
        step, the mean "gradient_norm" before clipping, any `metrics`, and what the network and the callbacks add.
    best_epoch : int
        By the validation loss or the monitored metric, counted from 0; without validation bags, the last.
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
        metrics: ValidationMetrics | None = None,
        feed_for: Callable[[Bags], Feed] | None = None,
    ) -> None:
        self.feed = feed
        self.recipe = recipe
        self.train = np.flatnonzero(~is_validation)
        self.validation = np.flatnonzero(is_validation)
        self.checkpoint = checkpoint
        self.section = section
        self.metrics = metrics
        self.feed_for = feed_for
        self.device = feed.device
        self._first_weights = network.state_dict()  # they stay behind on the host
        self.network = network.to(self.device)
        self._trainable: list[Tensor] = [parameter for parameter in network.parameters() if parameter.requires_grad]
        if not self._trainable:
            raise InputError("the network has no parameter to learn")
        self.n_weights = sum(parameter.numel() for parameter in self._trainable)
        self.y = torch.tensor(y).to(self.device)
        self.weights = torch.tensor(weights).to(self.device, self._trainable[0].dtype)
        self._given_callbacks = list(callbacks)
        self._begin()

    def _begin(self) -> None:
        self.optimizer = self.recipe.new_optimizer(self._trainable)
        self.callbacks = copy.deepcopy(self._given_callbacks)
        self.history: list[Values] = []
        self.best_epoch = -1
        self.best_weights: dict[str, Tensor] = {}
        self.stopped = False

    def notify(self, hook: str, callbacks: Sequence[Callback] | None = None) -> None:
        """Call a hook of some callbacks, or by default of the user's."""
        for callback in self.callbacks if callbacks is None else callbacks:
            getattr(callback, hook)(self)
            if callbacks is None and self.history:
                _make_numbers(self.history[-1], callback)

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
        self._begin()

    def rate_factors(self) -> np.ndarray:
        """The factor on the learning rate in each step of the next epoch."""
        return self.recipe.rate_factors(len(self.history), math.ceil(len(self.train) / self.recipe.batch_size))

    def first_rate(self) -> float:
        """The learning rate of the next step."""
        return float(self.optimizer.param_groups[0]["lr"] * self.rate_factors()[0])

    def batches(self) -> list[np.ndarray]:
        """The training bags in the next epoch's order, cut into batches."""
        if is_vast(self.feed.bags):
            return self.in_batches(self.train[np.argsort(self.places()[self.train])])
        order = np.random.default_rng([self.recipe.seed, len(self.history)]).permutation(self.train)
        return self.in_batches(order)

    def places(self) -> np.ndarray:
        """For bags on disk, where each stands in the next epoch's order of its whole cohort, which all folds share."""
        bags = cast(LazyBags, self.feed.bags)
        rng = np.random.default_rng([self.recipe.seed, len(self.history)])
        return rng.permutation(len(bags.cache.bags))[bags.numbers]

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

    def training_bags(
        self, plan: Sequence[np.ndarray], with_attrs: bool = True, is_rounded: bool = False
    ) -> Iterator[tuple[Bags, Tensor]]:
        """What the `feed` gives for a plan, as the next epoch trains on it: sampled, augmented and rounded."""
        if not self.recipe.augment:
            return (self._rounded_feed if is_rounded else self.feed)(plan, self.sample(), with_attrs)
        fed = self.feed(plan, self.sample(), with_attrs)
        augmented = ((self._augmented(bags, indices), own) for indices, (bags, own) in zip(plan, fed, strict=True))
        if not is_rounded:
            return augmented
        return ((bags.with_features(bags.x.bfloat16(), bags.schema), own) for bags, own in augmented)

    @cached_property
    def _rounded_feed(self) -> Feed:
        return self.feed.rounded()

    def _augmented(self, bags: Bags, indices: np.ndarray) -> Bags:
        augment = self.recipe.augment
        seed, epoch = self.recipe.seed, len(self.history)
        n_features = self.feed.bags.n_features
        if callable(augment):
            streams = [Stream(seed, epoch, AS_ENCODER, bag) for bag in indices.tolist()]
            return changed_by(augment, bags, n_features, streams)
        places = self.feed.send(row_ranges(self.feed.bags.starts[indices], bags.sizes))
        x = changed(bags.x[:, :n_features], augment or {}, places, seed, epoch)
        has_covariates = self.feed.width > n_features
        return bags.with_features(torch.cat([x, bags.x[:, n_features:]], 1) if has_covariates else x, bags.schema)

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
    def evaluate(self, function: Callable[[Bags, Tensor], Tensor], indices: np.ndarray, width: int) -> np.ndarray:
        """A row of `width` numbers for each of some bags, with the network in evaluation mode.

        `function` gives those of a micro-batch, from its bags and their indices. Every process computes its share,
        and gets them all.
        """
        sizes = self.feed.bags.sizes
        self.network.eval()

        def attempt() -> np.ndarray:
            values = self.weights.new_zeros((len(sizes), width))
            with drawing_from(Stream(self.recipe.seed), self.network), in_pieces(self.network):
                for bags, own in self.feed(self.own_micro_batches(indices, sizes)):
                    values.index_copy_(0, own, function(bags, own).reshape(-1, width).to(values.dtype))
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
            logits = self.evaluate(lambda bags, _: self.network(bags), part, 1)[:, 0]
            codes[part] = target.with_baseline(codes[part], logits, weights[part])
        self.y = torch.tensor(codes).to(self.device)

    @property
    def n_measured_logits(self) -> int:
        """How many logits of each validation bag the `metrics` need."""
        return self.metrics.target.n_outputs if self.metrics else 0

    def validation_values(self, rows: np.ndarray) -> Values:
        """The validation loss and the metrics, from a row for each such bag: its weighted loss, and its logits."""
        values = {VALIDATION_LOSS: float(rows[:, 0].mean()) if len(rows) else math.nan}
        if self.metrics and math.isfinite(values[VALIDATION_LOSS]):
            values |= self.metrics.measure(rows[:, 1] if self.n_measured_logits == 1 else rows[:, 1:])
        return values

    def record(self, values: Values) -> None:
        """Add the epoch that has just ended to the history. Raise `InputError` if it has diverged."""
        epoch = len(self.history) + 1
        if not math.isfinite(values[TRAINING_LOSS]):
            raise InputError(f"the loss was {values[TRAINING_LOSS]} in epoch {epoch}; {DIVERGED}")
        if len(self.validation) and not math.isfinite(values[VALIDATION_LOSS]):
            raise InputError(f"the validation loss was {values[VALIDATION_LOSS]} in epoch {epoch}; {DIVERGED}")
        self.history.append(values)

    def loss_history(self) -> np.ndarray:
        """The training and the validation losses, of shape (epochs run, 2)."""
        return np.array([(values[TRAINING_LOSS], values[VALIDATION_LOSS]) for values in self.history]).reshape(-1, 2)

    def outcome(self) -> Outcome:
        """What the fit has given, on the host. Raise `InputError` if it has overflowed."""
        # No loss follows the last step. And a weight whose squared gradient was infinite has not moved since.
        squares = [state["exp_avg_sq"] for state in self.optimizer.state.values() if "exp_avg_sq" in state]
        finite = [values.isfinite().all() for values in (*self._trainable, *squares)]
        if not torch.stack(finite).all():
            raise InputError(f"the network's gradients overflowed; {DIVERGED}")
        weights = {key: value.cpu().numpy() for key, value in self.network.state_dict().items()}
        return Outcome(weights, self.history, self.best_epoch, self.callbacks)


def _make_numbers(values: Values, callback: Callback) -> None:
    """Turn what a callback has added to the history, which may be tensors, into floats."""
    for name, value in values.items():
        try:
            values[name] = float(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"the history holds single numbers, and {type(callback).__name__} gave {name} the value {value!r}"
            ) from error
