"""Which jobs of a deep learner wait for one another, to train in stacks."""

from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import torch

from milgpu.core.bags import Bags
from milgpu.fitting.pool import Pool, Prepared
from milgpu.learners.base import Fit, Job
from milgpu.storage import checkpoints
from milgpu.training.fit import fit_together, is_full, should_stack, stack_bytes
from milgpu.training.trainer import Trainer

if TYPE_CHECKING:
    from milgpu.learners.deep.learner import DeepLearner

_trainings: ContextVar[int] = ContextVar("trainings", default=0)  # how often `fit_in_stacks` has trained


class _Waiting(NamedTuple):
    """A job that is ready to train in a stack."""

    model: "DeepLearner"
    trainers: list[Trainer]  # one for each member
    n_bytes: int
    prepared: Prepared


def fit_in_stacks(bags: Bags, pools: Iterable[list[Job]]) -> Iterator[Fit]:
    """Fit jobs of a deep learner: consecutive ones together where they gain, and the rest alone.

    Whether a job can train in a stack depends on that job only.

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
        trainers, device, n_bytes = _start(prepared)
        if waiting and not (n_bytes and device == waiting[0].trainers[0].device):
            yield from _fit_waiting(bags, waiting)
        if n_bytes:
            with torch.inference_mode(False):
                waiting.append(_Waiting(model, list(trainers), n_bytes, prepared))
            n_networks = sum(len(job.trainers) for job in waiting)
            # The refit of a search comes only after all its inner fits. If it waited for the next search's refit, no
            # outer fold would be checkpointed until the last search had ended.
            if is_full(device, n_networks, sum(job.n_bytes for job in waiting)) or (
                came_late and checkpoints.current()
            ):
                yield from _fit_waiting(bags, waiting)
        else:
            model._train_in_turn(trainers)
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


@torch.inference_mode(False)
def _start(prepared: Prepared) -> tuple[Iterator[Trainer], torch.device, int | None]:
    """A job's trainers, their device, and their bytes in a stack; None if they should not share one.

    All but the first are made only when they are taken.
    """
    model = prepared.task.learner
    job = prepared.job
    bags = prepared.bags.take(prepared.task.train)
    trainers = model._trainers(bags, prepared.y, job.groups, job.validation, job.weights, job.name)
    first = next(trainers)
    n_bytes = model.members * stack_bytes(first) if should_stack(first, model.members) else None
    return chain([first], trainers), first.device, n_bytes


def _fit_waiting(bags: Bags, waiting: list[_Waiting]) -> Iterator[Fit]:
    """Train the waiting jobs, and give their fits. That empties the list."""
    store = checkpoints.current()
    with torch.inference_mode(False):
        fit_together([trainer for job in waiting for trainer in job.trainers], store)
        for job in waiting:
            job.model._keep([trainer.outcome() for trainer in job.trainers])
    _trainings.set(_trainings.get() + 1)
    checkpoint_names = [{own.checkpoint for own in job.trainers if own.checkpoint} for job in waiting]
    fits = [Fit.of(bags, job.model, job.prepared.job.train) for job in waiting]
    waiting.clear()

    # Whoever takes a fit may discard the checkpoints of the fits so far, but those of the later ones must stay.
    held = store.held if store else set()
    for names in checkpoint_names:
        held |= names
    for fit, names in zip(fits, checkpoint_names, strict=True):
        held -= names
        yield fit
