"""Several pools at once on the CPU's threads, so that no core waits for the last problem of an outer fold."""

from collections.abc import Callable, Iterable, Iterator

import torch

from milgpu.core.bags import Bags
from milgpu.learners.base.jobs import Fit, Job
from milgpu.runtime.device import memory_budget, resolve_device, sharing_memory
from milgpu.solvers.workers import team

BYTES_PER_PAIR = 32  # of instances: with this much memory, the kernel solver stores all that it would store alone
BYTES_PER_VALUE = 48  # of a feature: the float64 copies that scaling and the solver make


def overlapped(fit: Callable[[list[Job]], list[Fit]], bags: Bags, pools: Iterable[list[Job]]) -> Iterator[Fit]:
    """Call `fit` on the jobs of each pool, for as many pools at once as there are threads and as memory allows.

    The fits come in the jobs' order. Nothing runs while the caller looks at them.
    """

    def fit_together(waiting: list[list[Job]]) -> list[Fit]:
        if len(waiting) == 1:
            return fit(waiting[0])
        with sharing_memory(len(waiting)), team() as workers:
            return [one for fits in workers.map(fit, waiting) for one in fits]

    waiting: list[list[Job]] = []
    limit = 0
    for jobs in pools:
        own_limit = _most_at_once(bags, jobs)
        if waiting and own_limit <= len(waiting):
            yield from fit_together(waiting)
            waiting = []
        limit = min(limit, own_limit) if waiting else own_limit
        waiting.append(jobs)
        if len(waiting) >= limit:
            yield from fit_together(waiting)
            waiting = []
    if waiting:
        yield from fit_together(waiting)


def _most_at_once(bags: Bags, jobs: list[Job]) -> int:
    """How many pools like that of `jobs` may be fitted at once."""
    devices = {getattr(job.learner, "device", "cpu") for job in jobs}
    if any(resolve_device(device).type != "cpu" for device in devices):
        return 1
    first = jobs[0]
    n_instances = int(bags.sizes[first.train if first.pool is None else first.pool].sum())
    needed = n_instances * (BYTES_PER_PAIR * n_instances + BYTES_PER_VALUE * bags.n_features)
    return max(1, min(torch.get_num_threads(), memory_budget(torch.device("cpu")) // needed))
