"""Several pools at once, so that nothing waits for the last problem of an outer fold.

On the CPU they share its threads. On a GPU their problems go to the solver as one batch.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

import torch

from milgpu.core.bags import Bags
from milgpu.fitting.jobs import Fit, Job, fit_jobs
from milgpu.runtime.device import memory_budget, on_this_stream, resolve_device, sharing_memory
from milgpu.runtime.threads import gathered, team

BYTES_PER_PAIR = 32  # of instances: with this much memory, the kernel solver stores all that it would store alone
BYTES_PER_VALUE = 48  # of a feature: the float64 copies that scaling and the solver make
BYTES_PER_DEVICE_PAIR = 6  # for each candidate: a float32, and room to spare
BYTES_PER_PROBLEM = 2**20  # on a GPU: its working set and its vectors
MOST_GATHERED = 32  # pools on a GPU, each of which has a thread
MOST_UNSAVED = 8  # outer folds that a GPU fits at once, where each is to be saved


def fit_in_stages(bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
    """`fit_jobs` for outer folds that are saved as they end, so that a stop loses few of them.

    A GPU would take all the folds of a kernel learner as one batch, and none would end before the last. So they go to
    it in stages of 1, 1, 2, 4 and then `MOST_UNSAVED`: a stage has no more folds than the stages before it. All the
    fits of a stage come before any work of the next, whatever searches and wrappers lie around the learner.
    """
    jobs = iter(jobs)
    n_done = 0
    for first in jobs:
        n_others = min(max(n_done, 1), MOST_UNSAVED) - 1 if _is_gathered(first) else None
        for fit in fit_jobs(bags, chain([first], islice(jobs, n_others))):
            n_done += 1
            yield fit


def _is_gathered(job: Job) -> bool:
    """Whether a job's learner, or one inside it, has the problems of many pools solved as one batch on a GPU."""
    parts = (job.learner, *job.learner.get_params().values())
    overlapping = [part for part in parts if hasattr(part, "capabilities") and part.capabilities.concurrent]
    return any(resolve_device(part.device).type != "cpu" for part in overlapping)


def overlapped(fit: Callable[[list[Job]], list[Fit]], bags: Bags, pools: Iterable[list[Job]]) -> Iterator[Fit]:
    """Call `fit` on the jobs of each pool, for as many pools at once as threads and memory allow.

    The fits come in the jobs' order. Nothing runs while the caller looks at them.
    """

    def fit_together(waiting: list[list[Job]]) -> list[Fit]:
        if len(waiting) == 1:
            return fit(waiting[0])
        device = _device(waiting[0])
        assert device is not None
        with sharing_memory(len(waiting)):
            if device.type == "cpu":
                with team() as workers:
                    fits = workers.map(fit, waiting)
            else:
                fits = gathered(on_this_stream(device, fit), waiting)
        return list(chain.from_iterable(fits))

    waiting: list[list[Job]] = []
    limit = 0
    for jobs in pools:
        own_limit = _most_at_once(bags, jobs)
        if waiting and (own_limit <= len(waiting) or _device(jobs) != _device(waiting[0])):
            yield from fit_together(waiting)
            waiting = []
        limit = min(limit, own_limit) if waiting else own_limit
        waiting.append(jobs)
        if len(waiting) >= limit:
            yield from fit_together(waiting)
            waiting = []
    if waiting:
        yield from fit_together(waiting)


def _device(jobs: list[Job]) -> torch.device | None:
    """The one device of some jobs, or None if they differ."""
    names = {getattr(job.learner, "device", "cpu") for job in jobs}
    devices = set(map(resolve_device, names))
    return devices.pop() if len(devices) == 1 else None


def _most_at_once(bags: Bags, jobs: list[Job]) -> int:
    """How many pools like that of `jobs` may be fitted at once."""
    device = _device(jobs)
    if device is None:
        return 1
    first = jobs[0]
    n_instances = int(bags.sizes[first.train if first.pool is None else first.pool].sum())
    pairs = n_instances**2
    copies = BYTES_PER_VALUE * n_instances * bags.n_features
    host_budget = memory_budget(torch.device("cpu"))
    if device.type == "cpu":
        return max(1, min(torch.get_num_threads(), host_budget // (BYTES_PER_PAIR * pairs + copies)))
    # Landmarks have no launch to share. Nor is torch's first use of linear algebra on CUDA safe in several threads.
    if any(getattr(job.learner, "landmarks", None) for job in jobs):
        return 1
    # A GPU stores a float32 matrix for each candidate, and the CPU one or two for the problems that it takes over.
    n_candidates = len({id(job.learner) for job in jobs})
    on_device = BYTES_PER_DEVICE_PAIR * n_candidates * pairs + BYTES_PER_PROBLEM * len(jobs) + copies
    return max(1, min(MOST_GATHERED, memory_budget(device) // on_device, host_budget // (2 * 4 * pairs)))
