"""Which jobs of a deep learner train in stacks, and how many wait for one another."""

import logging
from collections.abc import Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import nn

from milgpu.core.bags import Bags
from milgpu.core.lazy import LazyBags
from milgpu.core.parameters import module_arguments
from milgpu.fitting.pool import Pool, Prepared
from milgpu.learners.base import Fit, Job
from milgpu.runtime import monitor, processes
from milgpu.runtime.device import is_out_of_memory, memory_budget, resolve_device
from milgpu.storage import checkpoints
from milgpu.storage.fingerprint import fingerprint
from milgpu.training.stacked.together import HOST_STACK, fit_together
from milgpu.training.trainer import Run

if TYPE_CHECKING:
    from milgpu.learners.deep.learner import DeepLearner

log = logging.getLogger(__name__)

# The most instances in an average batch. Larger ones keep the device busy without other networks.
HOST_ROWS = 1024
DEVICE_ROWS = 8192
DEVICE_STACK = 128  # the most networks that wait for one another, off the CPU
# The parameters in which the models of a stack may differ.
OWN = (
    *("lr", "weight_decay", "dropout", "epochs", "patience", "random_state"),
    *("validation", "class_weight", "scale", "positive", "members", "threshold"),
)

_trainings: ContextVar[int] = ContextVar("trainings", default=0)  # how often `fit_in_stacks` has trained


class _Waiting(NamedTuple):
    """A job that is ready to train in a stack."""

    model: "DeepLearner"
    runs: list[Run]  # one for each member
    n_bytes: int
    prepared: Prepared


def fit_in_stacks(bags: Bags, pools: Iterable[list[Job]]) -> Iterator[Fit]:
    """Fit jobs of one of milgpu's own deep learners: consecutive ones together where they gain, and the rest alone.

    Whether a job can train in a stack depends on that job only. A lone one is a stack of one, and off the CPU so is a
    large one, since only a stack's steps are replayed as graphs.

    Parameters
    ----------
    bags : Bags
    pools : iterable of list of Job
        Consecutive jobs with one pool.

    Yields
    ------
    Fit
        One for each job, in the jobs' order.
    """
    waiting: list[_Waiting] = []
    for prepared, came_late in _prepared(bags, pools):
        model = prepared.task.learner
        can_stack = _can_stack(model)
        gains = can_stack and _is_small(prepared)
        if waiting and not (gains and _device(model) == _device(waiting[0].model)):
            yield from _fit_waiting(bags, waiting)
        if gains:
            waiting.append(_start(prepared))
            # The refit of a search comes only after all its inner fits. If it waited for the next search's refit, no
            # outer fold would be checkpointed until the last search had ended.
            if _is_full(waiting) or (came_late and checkpoints.current()):
                yield from _fit_waiting(bags, waiting)
        elif can_stack and _device(model).type != "cpu":
            yield from _fit_waiting(bags, [_start(prepared)], at_once=1)
        else:
            with torch.inference_mode(False), monitor.section(prepared.job.name):
                model._fit_prepared(prepared)
            _trainings.set(_trainings.get() + 1)
            yield Fit.of(bags, model, prepared.job.train)
    if waiting:
        yield from _fit_waiting(bags, waiting)


def _prepared(bags: Bags, pools: Iterable[list[Job]]) -> Iterator[tuple[Prepared, bool]]:
    """Each job, prepared, and whether it ends a pool for which other networks were trained while it was awaited."""
    trainings = _trainings.get()
    for jobs in pools:
        came_late = _trainings.get() != trainings
        pool = Pool(bags, jobs[0])
        for job in jobs:
            with torch.inference_mode(False):
                prepared = pool.prepare(job)
            yield prepared, came_late and job is jobs[-1]
        trainings = _trainings.get()


def _device(model: "DeepLearner") -> torch.device:
    return resolve_device(model.device)


def _can_stack(model: "DeepLearner") -> bool:
    """Whether a stack can compute a learner's networks."""
    is_mixed_on_host = model.precision == "mixed" and _device(model).type == "cpu"
    return model._has_own_parts() and not model.compile and not is_mixed_on_host and processes.count() == 1


def _is_small(prepared: Prepared) -> bool:
    """Whether a job's steps and features are small enough for it to gain by sharing a stack."""
    model = prepared.task.learner
    device = _device(model)
    on_host = device.type == "cpu"
    if isinstance(prepared.bags, LazyBags):
        return False
    sizes = prepared.bags.sizes[prepared.task.train]
    if model.sample is not None and sizes.max() > model.sample:
        return False
    largest_batch = np.sort(sizes)[-model.batch_size :]
    return (
        largest_batch.sum() <= model._budget()
        and sizes.mean() * len(largest_batch) <= (HOST_ROWS if on_host else DEVICE_ROWS)
        and model.members * _feature_bytes(prepared) <= memory_budget(device) // 2
    )


def _feature_bytes(prepared: Prepared) -> int:
    """The memory for one network's features: as they are, in up to twice its precision, and scaled in the stack."""
    instances = int(prepared.bags.sizes[prepared.task.train].sum())
    return 3 * instances * prepared.bags.n_features * prepared.task.learner._dtype().itemsize


def _step_bytes(run: Run) -> int:
    """About the memory for one network's weights, their gradients and moments, and its largest batch's activations."""
    trainer = run.trainer
    weights = sum(parameter.numel() for parameter in trainer.network.parameters())
    units = sum(layer.out_features for layer in trainer.network.modules() if isinstance(layer, nn.Linear))
    rows = int(np.sort(trainer.feed.bags.sizes)[-trainer.plan.batch_size :].sum())
    return 8 * (weights + rows * units) * trainer.weights.itemsize


@torch.inference_mode(False)
def _start(prepared: Prepared) -> _Waiting:
    model = prepared.task.learner
    job = prepared.job
    runs = model._runs(prepared.bags.take(prepared.task.train), prepared.y, job.groups, job.validation, job.weights)
    named = [replace(run, section="/".join(filter(None, [job.name, run.section]))) for run in runs]
    return _Waiting(model, named, len(named) * (_feature_bytes(prepared) + _step_bytes(named[0])), prepared)


def _is_full(waiting: list[_Waiting]) -> bool:
    device = _device(waiting[0].model)
    most = HOST_STACK * torch.get_num_threads() if device.type == "cpu" else DEVICE_STACK
    networks = sum(len(job.runs) for job in waiting)
    return networks >= most or sum(job.n_bytes for job in waiting) >= memory_budget(device) // 2


def _shape(model: "DeepLearner") -> Hashable:
    """What the models of one stack have in common."""
    shared = {name: value for name, value in model.get_params(deep=False).items() if name not in OWN}
    for name, value in shared.items():
        if isinstance(value, nn.Module):
            shared[name] = [type(value), module_arguments(value)]
    return fingerprint(shared, type(model.target_), model.target_.n_outputs)


def _train_within_memory(waiting: list[_Waiting], at_once: int) -> None:
    """Train the networks in stacks. Out of GPU memory they start again, half as many at a time, at last in the loop."""
    shapes = [shape for job in waiting for shape in [_shape(job.model)] * len(job.runs)]
    while at_once:
        try:
            _train_in_groups([run for job in waiting for run in job.runs], shapes, at_once)
            return
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            log.warning("the GPU ran out of memory for a stack of %d; trying again with less", at_once)
        at_once //= 2
        for position, job in enumerate(waiting):  # the failed epoch has left the networks half way
            waiting[position] = _start(job.prepared)
    for job in waiting:
        for run in job.runs:
            run.fit()


def _train_in_groups(runs: list[Run], shapes: list[Hashable], size: int) -> None:
    for first in range(0, len(runs), size):
        fit_together(runs[first : first + size], shapes[first : first + size])


def _fit_waiting(bags: Bags, waiting: list[_Waiting], at_once: int | None = None) -> Iterator[Fit]:
    """Train the waiting jobs, by default all their networks at once, and give their fits. That empties the list."""
    with torch.inference_mode(False):
        _train_within_memory(waiting, at_once or sum(len(job.runs) for job in waiting))
        for job in waiting:
            job.model._keep([run.trainer.outcome() for run in job.runs])
    _trainings.set(_trainings.get() + 1)
    checkpoint_names = [{run.name for run in job.runs if run.name} for job in waiting]
    fits = [Fit.of(bags, job.model, job.prepared.job.train) for job in waiting]
    waiting.clear()

    # Whoever takes a fit may discard the checkpoints of the fits so far, but those of the later ones must stay.
    store = checkpoints.current()
    held = store.held if store else set()
    for names in checkpoint_names:
        held |= names
    for fit, names in zip(fits, checkpoint_names, strict=True):
        held -= names
        yield fit
