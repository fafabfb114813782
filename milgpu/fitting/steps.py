"""The eight steps of a fit, from a learner's jobs to its models.

Each step takes only as many jobs as it needs at a time. So an outer fold ends, and can be saved, as soon as its
learner allows.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from milgpu.core.bags import Bags
from milgpu.core.labels import as_labels
from milgpu.core.ties import first_equal
from milgpu.fitting.constancy import check_scores
from milgpu.fitting.cuts import plan_cuts
from milgpu.fitting.jobs import Fit, Job, Plans
from milgpu.fitting.one_vs_rest import plan_one_vs_rest
from milgpu.fitting.overlap import overlapped
from milgpu.fitting.pools import Pool, by_pool, make_batches
from milgpu.fitting.protocol import Capabilities, Solution, Task, checked_solutions
from milgpu.preprocessing.columns import fit_encoded
from milgpu.runtime import monitor
from milgpu.runtime.device import retry_with_less_memory

FitPools = Callable[[Bags, Iterable[list[Job]]], Iterator[Fit]]


def fit_in_steps(bags: Bags, jobs: Iterable[Job], fit_pools: FitPools) -> Iterator[Fit]:
    """Fit jobs whose learners are of one class.

    Parameters
    ----------
    bags : Bags
    jobs : iterable of Job
    fit_pools : callable
        Takes steps 5 to 7 for the jobs of one pool after another: `fit_in_batches`, or the networks' `fit_in_stacks`.

    Returns
    -------
    iterator of Fit
        One for each job, in the jobs' order.
    """
    if bags.schema.is_raw:
        return chain.from_iterable(_fit_encoded(bags, own, fit_pools) for own in by_pool(jobs))
    # 1. A job that is to have cuts gains the inner folds from which they are found.
    cuts = Plans(plan_cuts(bags, job) for job in jobs)
    # 2. A job of more than two classes, or of several labels, becomes a job of two classes for each.
    columns = Plans(plan_one_vs_rest(bags, job) for job in cuts.jobs())
    # 3. Bags of weight 0 are left out, so that they have no effect at all.
    weighed = (job.with_usable_weights(bags) for job in columns.jobs())
    # 4. Consecutive jobs with one pool go on together, through steps 5 to 7.
    fits = fit_pools(bags, by_pool(weighed))
    # 8. The columns are joined, and the cuts are found.
    return cuts.results(columns.results(fits))


def _fit_encoded(bags: Bags, jobs: list[Job], fit_pools: FitPools) -> list[Fit]:
    """Fit the jobs of one pool on a raw table. Its features are learned from labels, so each fold has its own."""
    by_fold: dict[Hashable, list[int]] = {}
    codings = []
    for number, job in enumerate(jobs):
        counted = job.without_weightless(bags)
        labels = as_labels(counted.labels, bags.ids[counted.train])
        target = job.learner.target_of(bags, labels)
        groups = counted.train if counted.groups is None else first_equal(counted.groups.astype(str))
        codings.append((counted.train, target.signal(target.encode(labels)), counted.counts, groups))
        by_fold.setdefault(tuple(part.tobytes() for part in codings[-1]), []).append(number)
    fits: dict[int, Fit] = {}
    for numbers in by_fold.values():
        own_bags = fit_encoded(bags, *codings[numbers[0]])
        fits.update(zip(numbers, fit_in_steps(own_bags, [jobs[own] for own in numbers], fit_pools), strict=True))
    return [fits[number] for number in range(len(jobs))]


def fit_in_batches(can: Capabilities, bags: Bags, pools: Iterable[list[Job]]) -> Iterator[Fit]:
    """Fit the jobs of one pool after another, or of several pools at once if the learner `can`."""

    def fit_pool(jobs: list[Job]) -> Iterable[Fit]:
        if can.batched is None or jobs[0].pool is None:
            return _fit_in_turn(Pool(bags, jobs[0]), jobs)
        return _fit_together(can, Pool(bags, jobs[0]), jobs)

    if can.concurrent and can.batched is not None:
        return overlapped(lambda jobs: list(fit_pool(jobs)), bags, pools)
    return chain.from_iterable(map(fit_pool, pools))


@torch.inference_mode(False)  # a fit may need gradients, whatever the caller has turned off
def _fit_together(can: Capabilities, pool: Pool, jobs: list[Job]) -> list[Fit]:
    # 5. The labels are coded, and the pool's bags are preprocessed, once for all the jobs that do so alike.
    #    Any annotated instances join them, as bags of one.
    tasks = [pool.task(job) for job in jobs]
    trained_on = {id(task): job.train for task, job in zip(tasks, jobs, strict=True)}
    fits = {}
    # 6. The tasks are sorted into as few batches as their parameters and their labels allow.
    for batch in make_batches(tasks, pool.n_bags, can):
        # 7. The learner solves each batch.
        learner = batch[0].learner
        bags = pool.preprocessed(learner)
        solutions = retry_with_less_memory(partial(learner.fit_batch, bags, batch))
        for task, solution in zip(batch, checked_solutions(solutions, bags, batch), strict=True):
            known_scores = partial(_known_scores, pool.position, solution)
            check = partial(check_scores, pool.source, trained_on[id(task)])
            fits[id(task)] = Fit(pool.source, partial(_finished, task, solution), known_scores, check)
    return [fits[id(task)] for task in tasks]


def _known_scores(position: np.ndarray, solution: Solution, indices: np.ndarray) -> np.ndarray | None:
    in_pool = position[indices]
    if solution.bag_scores is None or (in_pool < 0).any():
        return None
    scores = solution.bag_scores[in_pool]
    return scores if np.isfinite(scores).all() else None  # the model will give others, or say what is wrong


def _finished(task: Task, solution: Solution) -> Any:
    if solution.finish is not None:
        with torch.inference_mode(False), monitor.section(task.name):
            solution.finish()
    return task.learner


def _fit_in_turn(pool: Pool, jobs: list[Job]) -> Iterator[Fit]:
    """Steps 5 and 7 for one job at a time."""

    @torch.inference_mode(False)
    def fitted(job: Job) -> Any:
        task = pool.task(job)
        with monitor.section(job.name):
            task.learner._fit_task(pool.preprocessed(task.learner).take(task.train), task)
        return task.learner

    for job in jobs:
        if job.learner._is_inner_fold:  # it is fitted when it is asked for, so that its failure stops no other job
            yield Fit(pool.source, partial(fitted, job))
        else:
            yield Fit.of(pool.source, fitted(job), partial(check_scores, pool.source, job.train))
