"""Training many small networks as one. Each learns what it would alone, and keeps its state in its own `Trainer`.

The networks, which have one shape, become one network whose weights have a leading model axis. Its input is the bags of
the first model, then those of the second, and so on. Pooling and losses treat each bag by itself anyway, so an
architecture's code runs as it is. Only the linear layers and dropout must know whose rows are whose, and a `Layout`
tells them.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor, nn

from milgpu.core.bags import Bags, micro_batches, row_ranges
from milgpu.nn.attention import AttentionScorer
from milgpu.nn.dropout import first_key, later_keys, threshold_of
from milgpu.nn.network import MILNetwork, widened
from milgpu.nn.scorers import LinearScorer, MLPEncoder
from milgpu.training.eager import CLIP_FLOOR
from milgpu.training.loop import Steps
from milgpu.training.structure import architecture, can_stack
from milgpu.training.trainer import GRADIENT_NORM, TRAINING_LOSS, Trainer, Values

# Torch's defaults, which a `Trainer` uses.
BETA_1 = 0.9
BETA_2 = 0.999
EPSILON = 1e-8

PLAIN_ADAM = {"betas": (BETA_1, BETA_2), "eps": EPSILON, "amsgrad": False, "maximize": False}

N_COEFFICIENTS = 7  # of each model, in a step
MOST_LOSS_PARTS = 2  # that a network which can be stacked logs

Batches: TypeAlias = list[list[np.ndarray]]  # for each model, the indices of each batch's bags among its own


class Slot(NamedTuple):
    """The columns of a linear layer in a stack's weights: from `first` on its matrix, row by row, and then its bias."""

    first: int
    outputs: int
    inputs: int


class Layout(ABC):
    """The weights of a stack, and the arithmetic of its layers. A forward pass must use each layer once.

    Parameters
    ----------
    networks : sequence of Module
        `can_stack` holds for each, and they have one `architecture`.

    Attributes
    ----------
    weights : tensor of shape (models, weights)
        A row is a copy of one network's parameters, in their order.
    thresholds, scales : ndarray of shape (models,)
        Of dropout, which is the same in all the layers of a network: see `nn.dropout`.
    drops : bool
        Whether any model has dropout.
    slots : dict from torch.nn.Linear to Slot
        For the layers of the first network.
    """

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        flat = [parameter.detach().flatten() for network in networks for parameter in network.parameters()]
        self.weights = torch.cat(flat).view(len(networks), -1)
        rates = [_dropout_rate(network) for network in networks]
        self.thresholds = np.array([threshold_of(rate) for rate in rates])
        self.scales = 1 / (1 - np.array(rates))
        self.drops = any(rates)
        self.slots: dict[nn.Module, Slot] = {}
        first = 0
        for layer in networks[0].modules():
            if isinstance(layer, nn.Linear):
                self.slots[layer] = Slot(first, layer.out_features, layer.in_features)
                first += layer.out_features * (layer.in_features + 1)

    @abstractmethod
    def linear(self, x: Tensor, slot: Slot) -> Tensor:
        """A linear layer, from (rows, inputs) to (rows, outputs); on a narrower `x`, as a `BlockLinear`."""

    @abstractmethod
    def encode(self, x: Tensor, slots: Sequence[Slot], training: bool) -> Tensor:
        """An `MLPEncoder` of one or more layers, from (rows, features) to (rows, width)."""

    def attend(self, h: Tensor, v: Slot, u: Slot, w: Slot) -> Tensor:
        """A gated `AttentionScorer`, from (rows, width) to (rows, outputs)."""
        return self.linear(self.linear(h, v).tanh() * self.linear(h, u).sigmoid(), w)

    @abstractmethod
    def gradient(self, losses: Tensor, factors: Tensor) -> Tensor:
        """The gradient of `sum(factors * losses)`, shaped like `weights`. For a model without rows it is any number."""


def _dropout_rate(network: nn.Module) -> float:
    return next((float(module.p) for module in network.modules() if isinstance(module, nn.Dropout)), 0.0)


def with_first_units(slots: Sequence[Slot]) -> Iterator[tuple[Slot, int]]:
    """Each layer of an encoder, and the number of its first unit."""
    return zip(slots, accumulate((slot.outputs for slot in slots), initial=0), strict=False)


class _StandIn(nn.Module):
    """Computes for all the models what a linear layer, an `MLPEncoder` or a gated `AttentionScorer` does for one."""

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.kind = type(module)
        self.layout = layout
        self.slots = [layout.slots[layer] for layer in module.modules() if isinstance(layer, nn.Linear)]

    def forward(self, x: Tensor) -> Tensor:
        if self.kind is MLPEncoder:
            return self.layout.encode(x, self.slots, self.training) if self.slots else x
        if self.kind is AttentionScorer:
            return widened(self.layout.attend(x, *self.slots).squeeze(-1))
        z = self.layout.linear(x, *self.slots)
        return z.squeeze(-1) if self.kind is LinearScorer else z


def stacked(network: MILNetwork, layout: Layout) -> MILNetwork:
    """One network that computes what each of a layout's would on its own rows.

    Parameters
    ----------
    network : MILNetwork
        The first of the layout's networks.
    layout : Layout

    Returns
    -------
    MILNetwork
        Of the same class. It has no parameters: the layout has the weights, and gives their gradient.
    """
    stand_ins: dict[int, nn.Module] = {}
    for module in network.modules():
        is_gate = isinstance(module, AttentionScorer) and module.is_gated_as_built()
        if is_gate or isinstance(module, MLPEncoder | nn.Linear):
            stand_ins[id(module)] = _StandIn(module, layout)
    return copy.deepcopy(network, memo=stand_ins)  # which takes them for copies that it has already made


class Stack(Steps):
    """Does the epochs of several trainers at once. After each, their networks and optimizers are up to date.

    Parameters
    ----------
    trainers : sequence of Trainer
        Their networks have one architecture, device and precision.
    layout : Layout
        Of those networks.
    adam : type

    Attributes
    ----------
    sizes, starts : ndarray of shape (bags,)
        Of the first model's bags, then of the second's, and so on.
    firsts : ndarray of shape (models,)
        Each model's first bag among those.
    y, weights : tensor of shape (bags, ...)
        Their labels' codes and their weights in the loss. They keep their addresses.
    n_logits : int
        How many of each validation bag's logits some model's metrics need.
    """

    def __init__(self, trainers: Sequence[Trainer], layout: Layout, adam: type["StackedAdam"]) -> None:
        super().__init__(trainers)
        self.sizes = np.concatenate([trainer.feed.bags.sizes for trainer in trainers])
        self.starts = self.sizes.cumsum() - self.sizes
        self.firsts = np.cumsum([0, *(len(trainer.feed.bags) for trainer in trainers[:-1])])
        self.y = torch.cat([trainer.y for trainer in trainers])
        self.weights = torch.cat([trainer.weights for trainer in trainers])

        self.n_logits = max(trainer.n_measured_logits for trainer in trainers)
        self._steered = {trainer: _make_up(trainer) for trainer in trainers if trainer.callbacks}
        self._loss_parts: list[str] = []

        self.network = stacked(trainers[0].network, layout)
        self.optimizer = adam(layout.weights, trainers)
        # The networks' own parameters, and the parts of the stack's weights that are copied to them.
        self._own = [parameter.detach() for trainer in trainers for parameter in trainer.network.parameters()]
        self._parts = shaped_like(self._own, layout.weights.flatten())

    @property
    def is_outdated(self) -> bool:
        return any(_make_up(trainer) != made for trainer, made in self._steered.items() if not trainer.finished)

    def train(self, check: Callable[[], None]) -> list[Values]:
        if self._steered:  # a callback may have changed the weights
            torch._foreach_copy_(self._parts, self._own)
        self.network.train()
        batches = [[] if trainer.finished else trainer.batches() for trainer in self.trainers]
        steps, rows, norms = self._train(batches, check)
        torch._foreach_copy_(self._own, self._parts)

        names = [TRAINING_LOSS, *self._loss_parts]
        values = []
        for own_rows, own_norms, ends in zip(steps.by_model(rows), norms.T, steps.ends_batch.T, strict=True):
            if len(own_rows):
                means = own_rows[:, : len(names)].mean(0, np.float64).tolist()
                values.append(dict(zip(names, means, strict=True)) | {GRADIENT_NORM: float(own_norms[ends].mean())})
            else:
                values.append({})
        return values

    @torch.no_grad()
    def validate(self) -> list[Values]:
        if self.trainers[0].has_baseline:
            self.y.copy_(torch.cat([trainer.y for trainer in self.trainers]))
        self.network.eval()
        batches = [[] if trainer.finished else self._validation_batches(trainer) for trainer in self.trainers]
        if not any(batches):
            return [trainer.validation_values(np.empty((0, 1))) for trainer in self.trainers]
        steps, rows = self._validate(batches)
        by_model = steps.by_model(rows[:, : 1 + self.n_logits].astype(np.float64))
        return [trainer.validation_values(own) for trainer, own in zip(self.trainers, by_model, strict=True)]

    @abstractmethod
    def _train(self, batches: Batches, check: Callable[[], None]) -> tuple["StepTable", np.ndarray, np.ndarray]:
        """Call `check` and take a step for each batch.

        Return the table of the steps; for each of its slots that is not spare, a row that begins with the weighted loss
        and its weighted parts; and the gradients' norms, of shape (steps, models).
        """

    @abstractmethod
    def _validation_batches(self, trainer: Trainer) -> list[np.ndarray]:
        """A model's validation bags, in their order, cut as suits this kind of stack."""

    @abstractmethod
    def _validate(self, batches: Batches) -> tuple["StepTable", np.ndarray]:
        """The table of a pass, and for each slot that is not spare a row of its weighted loss and `n_logits` logits."""

    def _losses(self, bags: Bags, y: Tensor) -> tuple[Tensor, Mapping[str, Tensor]]:
        """A step's losses, and their named parts."""
        with self.network.logging() as parts:
            losses = self.network.losses(bags, y)
        self._loss_parts = list(parts)
        return losses, cast(dict[str, Tensor], parts)

    def _schedule(self, steps: "StepTable") -> Tensor:
        """`StackedAdam.schedule` for a pass over the training bags."""
        factors = np.zeros(steps.ends_batch.shape)
        for model, trainer in enumerate(self.trainers):
            if not trainer.finished:
                factors[steps.ends_batch[:, model], model] = trainer.rate_factors()
        return self.optimizer.schedule(steps.ends_batch, factors)

    def _augment(self, x: Tensor) -> None:
        """Among the result of `_all_features`, replace the training bags that the next epoch augments."""
        for trainer, first in zip(self.trainers, self.firsts, strict=True):
            if trainer.recipe.augment and not trainer.finished:
                plan = trainer.feed.micro_batches(trainer.train)
                for indices, (bags, _) in zip(plan, trainer.training_bags(plan, with_attrs=False), strict=True):
                    rows = row_ranges(self.starts[first + indices], bags.sizes)
                    x.index_copy_(0, trainer.feed.send(rows), bags.x.to(x.dtype))

    def _first_keys(self) -> np.ndarray:
        """The dropout key of each bag's first instance in its model's next epoch, of shape (bags,)."""
        keys = []
        for trainer in self.trainers:
            keys.append(later_keys(first_key(trainer.recipe.seed, len(trainer.history)), trainer.feed.bags.starts))
        return np.concatenate(keys)

    def _all_features(self, dtype: torch.dtype) -> Tensor:
        """The instances of all the bags, each prepared as its own model's feed would, on the device."""
        feeds = [trainer.feed for trainer in self.trainers]
        x = torch.empty((self.sizes.sum(), feeds[0].width), dtype=dtype, device=feeds[0].device)
        filled = 0
        for feed in feeds:
            for bags, _ in feed(feed.micro_batches(np.arange(len(feed.bags))), with_attrs=False):
                x[filled : filled + len(bags.x)] = bags.x
                filled += len(bags.x)
        return x


def has_plain_adam(trainer: Trainer) -> bool:
    """Whether `StackedAdam` can do the work of a trainer's optimizer."""
    optimizer = trainer.optimizer
    group, *others = optimizer.param_groups
    return (
        type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        and not (others or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and all(group[name] == value for name, value in PLAIN_ADAM.items())
        and list(map(id, group["params"])) == list(map(id, trainer.network.parameters()))
    )


def _make_up(trainer: Trainer) -> Hashable:
    """All that a stack takes from a trainer only once, and so must not change while it lasts."""
    network = trainer.network
    parts = [trainer.optimizer.param_groups[0], *network.parameters()]
    is_stackable = has_plain_adam(trainer) and can_stack(network)
    return is_stackable and (architecture(network), _dropout_rate(network), *map(id, parts))


class StepTable:
    """Step k holds micro-batch k of every model. Each model has a fixed number of *slots*, each for one bag.

    A slot without a bag of the micro-batch holds a spare one, which repeats one row and counts for nothing.

    Parameters
    ----------
    batches : list of list of ndarray
        For each model, the indices of each batch's bags among its own.
    firsts : ndarray of shape (models,)
        Each model's first bag among those of the stack.
    sizes : ndarray of shape (bags,)
        How many instances are taken of each bag of the stack.
    n_slots : int
        At least as many as a batch has bags.
    budget : int or None
        The most instances of a micro-batch; None if no batch has more.

    Attributes
    ----------
    chosen, sizes, is_real, shares : ndarray of shape (steps, models, slots)
        Each slot's bag among those of the stack, its rows, whether it is not spare, and its share in its batch's mean.
    ends_batch : bool ndarray of shape (steps, models)
        Whether a step completes the gradient of one of a model's batches.
    """

    def __init__(
        self, batches: Batches, firsts: np.ndarray, sizes: np.ndarray, n_slots: int, budget: int | None = None
    ) -> None:
        parts = batches
        if budget is not None:
            parts = [_cut(own, sizes[first:], budget) for own, first in zip(batches, firsts, strict=True)]
        shape = (max(map(len, parts)), len(parts), n_slots)
        self.chosen = np.broadcast_to(firsts[:, None], shape).copy()
        self.shares = np.zeros(shape)
        self.ends_batch = np.zeros(shape[:2], bool)
        for model, own in enumerate(parts):
            if own:
                self._place(model, batches[model], own)
        self.is_real = self.shares > 0
        self.sizes = np.where(self.is_real, sizes[self.chosen], 1)

    def _place(self, model: int, batches: list[np.ndarray], parts: list[np.ndarray]) -> None:
        batch_lengths = np.array([len(batch) for batch in batches])
        lengths = np.array([len(part) for part in parts])
        ends = lengths.cumsum()
        step = np.repeat(np.arange(len(parts)), lengths)
        slot = np.arange(ends[-1]) - (ends - lengths)[step]
        self.chosen[step, model, slot] += np.concatenate(parts)
        self.shares[step, model, slot] = np.repeat(1 / batch_lengths, batch_lengths)
        self.ends_batch[np.searchsorted(ends, batch_lengths.cumsum()), model] = True

    def by_model(self, rows: np.ndarray) -> list[np.ndarray]:
        """A row for each slot that is not spare, parted by model. Each model's are in the order of its batches."""
        _, models, _ = self.is_real.nonzero()
        return np.split(rows[np.argsort(models, kind="stable")], self.is_real.sum((0, 2)).cumsum()[:-1])


def _cut(batches: list[np.ndarray], sizes: np.ndarray, budget: int) -> list[np.ndarray]:
    return [part for batch in batches for part in micro_batches(batch, sizes, budget)]


class StackedAdam:
    """Continues the work of several Adams and AdamWs, in a number of operations that does not depend on theirs.

    Each model has its own learning rate, weight decay, limit on its gradient and count of steps (Kingma and Ba, ICLR
    2015; Loshchilov and Hutter, ICLR 2019). The optimizers' states become views of this one's, so they can be
    checkpointed after the scheduled steps.

    Parameters
    ----------
    weights : tensor of shape (models, weights)
        They are updated in place.
    trainers : sequence of Trainer
        One for each model, for which `has_plain_adam` holds.
    """

    def __init__(self, weights: Tensor, trainers: Sequence[Trainer]) -> None:
        self.weights = weights
        self.means = torch.zeros_like(weights)
        self.squares = torch.zeros_like(weights)
        self._groups = [trainer.optimizer.param_groups[0] for trainer in trainers]
        self._clips = np.array([trainer.recipe.clip or 0.0 for trainer in trainers])
        self._is_decoupled = np.array([_decouples_decay(trainer.optimizer) for trainer in trainers])
        self.taken = np.zeros(len(trainers), np.float32)  # steps; torch counts them in this type
        for model, trainer in enumerate(trainers):
            self._adopt(model, trainer.optimizer)

    def _adopt(self, model: int, optimizer: torch.optim.Optimizer) -> None:
        """Move an optimizer's state into this one's."""
        parameters = optimizer.param_groups[0]["params"]
        self.taken[model] = float(optimizer.state[parameters[0]].get("step", 0))
        counter = torch.from_numpy(self.taken)[model]
        for name, moments in (("exp_avg", self.means), ("exp_avg_sq", self.squares)):
            for parameter, moment in zip(parameters, shaped_like(parameters, moments[model]), strict=True):
                state = optimizer.state[parameter]
                if name in state:
                    moment.copy_(state[name])
                state.update({name: moment, "step": counter})

    def schedule(self, active: np.ndarray, factors: np.ndarray) -> Tensor:
        """Count some steps as taken, and give their coefficients.

        Parameters
        ----------
        active : bool ndarray of shape (steps, models)
            Whether a step ends one of a model's batches. If not, the step leaves it as it is.
        factors : ndarray of shape (steps, models)
            On the learning rates; 0 where a model is not active.

        Returns
        -------
        tensor of shape (steps, N_COEFFICIENTS, models, 1)
            On the host. Each row is for one call of `step`.
        """
        lr, weight_decay = np.array([(group["lr"], group["weight_decay"]) for group in self._groups], np.float64).T
        taken = self.taken + active.cumsum(0)
        self.taken[:] = taken[-1]
        taken = taken.clip(1)  # a model may be idle before its first step
        coefficients = np.broadcast_arrays(
            weight_decay * ~self._is_decoupled,
            active * (1 - BETA_1),
            active * (1 - BETA_2),
            factors * lr / (1 - BETA_1**taken),
            1 / np.sqrt(1 - BETA_2**taken),
            1 - factors * lr * weight_decay * self._is_decoupled,
            self._clips,
        )
        return torch.from_numpy(np.stack(coefficients, 1)[..., None]).to(self.means.dtype)

    @staticmethod
    def is_idle(coefficients: Tensor) -> Tensor:
        """Whether a step leaves each model as it is, of shape (models, 1)."""
        _, mean_share, *_ = coefficients
        return mean_share == 0

    def step(self, gradient: Tensor, coefficients: Tensor) -> Tensor:
        """Update the weights from their gradient, which may be overwritten, and the next row of `schedule`.

        Return each model's norm of the gradient, of shape (models,).
        """
        penalty, mean_share, square_share, step_size, correction, kept_share, clip = coefficients
        norms = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
        if self._clips.any():
            gradient.mul_(torch.where(clip > 0, (clip / (norms + CLIP_FLOOR)).clamp_max(1), 1))
        gradient.addcmul_(self.weights, penalty)
        if self._is_decoupled.any():
            self.weights.mul_(kept_share)
        self.means.lerp_(gradient, mean_share)
        self.squares.lerp_(gradient.square_(), square_share)
        spread = self.squares.sqrt().mul_(correction).add_(EPSILON)
        self.weights.addcdiv_(self.means * step_size, spread, value=-1)
        return norms[:, 0]


def _decouples_decay(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer) is torch.optim.AdamW or optimizer.param_groups[0].get("decoupled_weight_decay", False)


def shaped_like(parameters: Sequence[Tensor], flat: Tensor) -> list[Tensor]:
    """Views of consecutive parts of a vector, in the shapes of some parameters."""
    parts = flat.split([parameter.numel() for parameter in parameters])
    return [part.view_as(parameter) for part, parameter in zip(parts, parameters, strict=True)]
