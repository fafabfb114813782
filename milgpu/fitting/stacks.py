"""Steps 5 to 7 for the deep learners: which jobs wait for one another, so that their networks train in one stack."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from milgpu.core.bags import Bags
from milgpu.fitting.constancy import check_scores
from milgpu.fitting.jobs import Fit, Job
from milgpu.fitting.pools import Pool
from milgpu.storage import checkpoints
from milgpu.storage.checkpoints import Store
from milgpu.training.fit import fit_alone, fit_together, is_full, shared_bytes
from milgpu.training.trainer import Trainer


class _Started(NamedTuple):
    """A job whose networks are ready to train."""

    model: Any
    train: np.ndarray  # the indices of its training bags
    trainers: Iterable[Trainer]  # one for each member
    device: torch.device
    n_networks: int
    n_bytes: int  # in a stack; 0 if its networks should not share one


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
    store = checkpoints.current()
    waiting: list[_Started] = []
    for jobs, came_late in _with_lateness(pools, store):
        pool = Pool(bags, jobs[0])
        for job in jobs:
            started = _start(pool, job, store)
            if waiting and not (started.n_bytes and started.device == waiting[0].device):
                yield from _fit_waiting(bags, waiting, store)
            if not started.n_bytes:
                yield _fit_in_turn(bags, started, store)
                continue
            waiting.append(started)
            del started  # whose networks must not outlive their training
            if is_full(waiting[0].device, sum(own.n_networks for own in waiting), sum(own.n_bytes for own in waiting)):
                yield from _fit_waiting(bags, waiting, store)
        # The refit of a search comes only after all its inner fits. If it waited for the next search's refit, no outer
        # fold would be checkpointed until the last search had ended.
        if waiting and came_late:
            yield from _fit_waiting(bags, waiting, store)
    if waiting:
        yield from _fit_waiting(bags, waiting, store)


def _with_lateness(pools: Iterable[list[Job]], store: Store | None) -> Iterator[tuple[list[Job], bool]]:
    """The jobs of each pool, and whether other networks were trained under the store while they were awaited."""
    n_trained = store.n_trained if store else 0
    for jobs in pools:
        yield jobs, store is not None and store.n_trained != n_trained
        n_trained = store.n_trained if store else 0


@torch.inference_mode(False)
def _start(pool: Pool, job: Job, store: Store | None) -> _Started:
    task = pool.task(job)
    model = task.learner
    trainers = model._trainers(pool.preprocessed(model).take(task.train), task, store)
    first = next(trainers)
    if n_bytes := shared_bytes(first, model.members):
        return _Started(model, job.train, [first, *trainers], first.device, model.members, n_bytes)
    return _Started(model, job.train, chain([first], trainers), first.device, model.members, 0)


@torch.inference_mode(False)
def _fit_in_turn(bags: Bags, job: _Started, store: Store | None) -> Fit:
    """Each member's trainer is made only when the last has ended."""
    outcomes = []
    for trainer in job.trainers:
        fit_alone(trainer, store)
        outcomes.append(trainer.outcome())
    return _finished(bags, job, outcomes, store)


def _fit_waiting(bags: Bags, waiting: list[_Started], store: Store | None) -> Iterator[Fit]:
    """Train the waiting jobs, and give their fits. That empties the list."""
    with torch.inference_mode(False):
        fit_together([trainer for job in waiting for trainer in job.trainers], store)
        fits = [_finished(bags, job, [trainer.outcome() for trainer in job.trainers], store) for job in waiting]
    checkpoint_names = [{own.checkpoint for own in job.trainers if own.checkpoint} for job in waiting]
    waiting.clear()

    # Whoever takes a fit may discard the checkpoints of the fits so far, but those of the later ones must stay.
    held = store.held if store else set()
    for names in checkpoint_names:
        held |= names
    for fit, names in zip(fits, checkpoint_names, strict=True):
        held -= names
        yield fit


def _finished(bags: Bags, job: _Started, outcomes: list[Any], store: Store | None) -> Fit:
    job.model._keep(outcomes)
    if store:
        store.n_trained += job.n_networks
    return Fit.of(bags, job.model, partial(check_scores, bags, job.train))
