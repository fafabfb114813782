"""How networks are trained: alone, or in stacks that share the threads and the memory."""

import logging
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import nn

from milgpu.core.lazy import LazyBags
from milgpu.runtime import processes
from milgpu.runtime.device import is_out_of_memory, memory_budget
from milgpu.runtime.limits import most_bytes
from milgpu.runtime.threads import Workers, single_threaded_blas, single_threaded_torch
from milgpu.storage.checkpoints import Store
from milgpu.training.device_stack import DeviceStack
from milgpu.training.eager import EagerSteps
from milgpu.training.loop import Epochs, Steps, run_epochs
from milgpu.training.one_pass import OnePass, can_share_pass, reading_bytes
from milgpu.training.pieces import fewest_rows
from milgpu.training.stack import has_plain_adam
from milgpu.training.structure import architecture, can_stack
from milgpu.training.trainer import StepCallback, Trainer

log = logging.getLogger(__name__)

HOST_STACK = 10  # the most models in a stack on the CPU; more would gain little, and outgrow the cache
DEVICE_STACK = 128  # the most networks that wait for one another, off the CPU
# The most instances in an average batch of a network that shares a stack. Larger ones keep the device busy alone.
HOST_ROWS = 1024
DEVICE_ROWS = 8192
PYTHON_WORK = 8e6  # a forward pass of this many products makes a step whose arithmetic takes as long as its Python
SHARED_WORK = 4 * PYTHON_WORK  # from here on, threads gain by sharing the operations of one network


def fit_alone(trainer: Trainer, store: Store | None = None) -> None:
    """Train any network by itself, with its checkpoint in `store`.

    Off the CPU it is a stack of one if it can be, since only a stack's steps are replayed as graphs.
    """
    if trainer.device.type != "cpu" and _is_stackable(trainer):
        _fit_on_device([trainer], store)
    else:
        _fit_eagerly([trainer], store)


def fit_together(trainers: Sequence[Trainer], store: Store | None = None) -> None:
    """Do what `fit_alone` would for each of some trainers, but in stacks, where their shapes allow.

    They must be on one device, and `should_stack` must hold for each; or else `can_share_pass`.
    """
    if can_share_pass(trainers[0]):
        run_epochs(trainers, lambda unfinished: [OnePass(unfinished)], store)
    elif trainers[0].device.type == "cpu":
        _fit_on_host(trainers, store)
    else:
        _fit_on_device(trainers, store)


def should_stack(trainer: Trainer, members: int = 1) -> bool:
    """Whether a network can be stacked, and is small enough to gain by it with so many `members` like it."""
    bags = trainer.feed.bags
    if not _is_stackable(trainer) or isinstance(bags, LazyBags):
        return False
    return bool(
        np.array_equal(trainer.training_sizes(), bags.sizes)
        and trainer.largest_batch() <= trainer.feed.max_instances
        and _mean_batch(trainer, len(bags)) <= (HOST_ROWS if trainer.device.type == "cpu" else DEVICE_ROWS)
        and members * _feature_bytes(trainer) <= memory_budget(trainer.device) // 2
    )


def shared_bytes(trainer: Trainer, members: int) -> int:
    """What so many networks like this one count for in `is_full`; 0 if they should not be given to `fit_together`."""
    if can_share_pass(trainer):  # they may fill half of the largest array, where stacks have half of the budget
        return math.ceil(members * reading_bytes(trainer) * memory_budget(trainer.device) / most_bytes())
    return members * stack_bytes(trainer) if should_stack(trainer, members) else 0


def stack_bytes(trainer: Trainer) -> int:
    """About a network's memory in a stack: its features, its weights' gradients and moments, and its activations."""
    units = sum(layer.out_features for layer in trainer.network.modules() if isinstance(layer, nn.Linear))
    values = 8 * (trainer.n_weights + trainer.largest_batch() * units)
    return _feature_bytes(trainer) + values * trainer.weights.itemsize


def is_full(device: torch.device, n_networks: int, n_bytes: int) -> bool:
    """Whether so many networks, with this sum of `shared_bytes`, are as many as `fit_together` should take."""
    most = HOST_STACK * torch.get_num_threads() if device.type == "cpu" else DEVICE_STACK
    return n_networks >= most or n_bytes >= memory_budget(device) // 2


def _is_stackable(trainer: Trainer) -> bool:
    """Whether a stack can compute a trainer's network, in the way that its recipe asks for."""
    recipe = trainer.recipe
    is_mixed_on_host = recipe.mixed and trainer.device.type == "cpu"
    runs_python = callable(recipe.augment) or any(isinstance(own, StepCallback) for own in trainer.callbacks)
    return (
        not (recipe.compile or is_mixed_on_host or runs_python)
        and processes.count() == 1
        and trainer.feed.bags.sizes.max() <= fewest_rows(trainer.network)
        and has_plain_adam(trainer)
        and can_stack(trainer.network)
    )


def _mean_batch(trainer: Trainer, n_bags: int) -> float:
    """The instances in an average batch, if it is taken from so many bags."""
    return trainer.feed.bags.sizes.mean() * min(trainer.recipe.batch_size, n_bags)


def _feature_bytes(trainer: Trainer) -> int:
    """The memory for one network's features: as they are, in up to twice its precision, and scaled in the stack."""
    bags = trainer.feed.bags
    return 3 * bags.n_instances * bags.n_features * trainer.weights.itemsize


def _fit_eagerly(trainers: Sequence[Trainer], store: Store | None) -> None:
    for trainer in trainers:
        run_epochs([trainer], lambda unfinished: map(EagerSteps, unfinished), store)


def _fit_on_device(trainers: Sequence[Trainer], store: Store | None) -> None:
    """Networks that run out of memory start again, half as many at a time, and at last without a stack."""
    by_shape = _sorter(trainers)

    def one_stack(unfinished: list[Trainer]) -> list[Steps]:  # for why only one, see `Graphs`
        stacks, alone = by_shape(unfinished)
        return [DeviceStack(stacks[0])] if stacks else list(map(_out_of_stack, alone))

    at_once = len(trainers)
    while trainers and at_once:
        try:
            run_epochs(trainers[:at_once], one_stack, store)
            trainers = trainers[at_once:]
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            log.warning("the GPU ran out of memory for a stack of %d; trying again with less", at_once)
            for trainer in trainers[:at_once]:  # the failed epoch has left them half way
                trainer.restart()
            at_once //= 2
    _fit_eagerly(trainers, store)


def _fit_on_host(trainers: Sequence[Trainer], store: Store | None) -> None:
    """A stack's operations are too small to share among threads, so each thread takes whole stacks.

    The caller's thread only waits: the others have floating-point settings of their own, which end with them.
    """
    work = np.mean([_mean_batch(trainer, len(trainer.train)) * trainer.n_weights for trainer in trainers])
    if len(trainers) < torch.get_num_threads() and work > len(trainers) * SHARED_WORK:
        _fit_eagerly(trainers, store)
        return
    from milgpu.training.host_stack import HostStack

    # Only one thread at a time can run Python. With more than this, they would wait for their turns.
    useful = math.ceil(math.sqrt(len(trainers) * work / PYTHON_WORK))
    threads = min(torch.get_num_threads(), len(trainers), useful)
    by_shape = _sorter(trainers)

    def as_many_for_each_thread(unfinished: list[Trainer]) -> list[Steps]:
        shapes, alone = by_shape(unfinished)
        stacks = list(map(_out_of_stack, alone))
        for alike in shapes:
            count = min(len(alike), threads * math.ceil(len(alike) / (threads * HOST_STACK)))
            stacks += [HostStack(alike[first::count]) for first in range(count)]
        return stacks

    def epoch(stack: Steps) -> Epochs:
        # The moments and weights of dead units decay into subnormal numbers, on which some CPUs are very slow.
        torch.set_flush_denormal(True)
        with single_threaded_torch():
            return stack.epoch(workers.check)

    with single_threaded_blas(), single_threaded_torch(), Workers(threads) as workers:
        run_epochs(trainers, as_many_for_each_thread, store, lambda stacks: workers.map_aside(epoch, stacks))


def _shape(trainer: Trainer) -> Hashable:
    """What the trainers of one stack have in common."""
    settings = trainer.recipe.batch_size, trainer.recipe.mixed, trainer.feed.max_instances, trainer.weights.dtype
    return architecture(trainer.network), settings


def _sorter(trainers: Sequence[Trainer]) -> Callable[[list[Trainer]], tuple[list[list[Trainer]], list[Trainer]]]:
    """A function that sorts some of these trainers by shape, and sets apart those that can no longer be stacked.

    Only a callback can change either, so the other trainers are looked at just once.
    """
    fixed = {trainer: _shape(trainer) for trainer in trainers if not trainer.callbacks}

    def by_shape(some: list[Trainer]) -> tuple[list[list[Trainer]], list[Trainer]]:
        groups: dict[Hashable, list[Trainer]] = {}
        alone = []
        for trainer in some:
            if trainer in fixed or _is_stackable(trainer):
                groups.setdefault(fixed.get(trainer) or _shape(trainer), []).append(trainer)
            else:
                alone.append(trainer)
        return list(groups.values()), alone

    return by_shape


def _out_of_stack(trainer: Trainer) -> Steps:
    """In a stack all of a network's parameters have shared one count of steps, on the host."""
    for group in trainer.optimizer.param_groups:
        for state in (trainer.optimizer.state.get(parameter, {}) for parameter in group["params"]):
            if isinstance(state.get("step"), torch.Tensor):
                state["step"] = state["step"].to(trainer.device if group.get("fused") else "cpu", copy=True)
    return EagerSteps(trainer)
