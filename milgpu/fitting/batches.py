"""Which jobs of a pool can be solved together: those that agree on their labels and on all unbatched parameters."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from milgpu.core.labels import differs
from milgpu.fitting.pool import Prepared


class Batch:
    """Jobs that one call of `_fit_batch` solves.

    Attributes
    ----------
    members : list of Prepared
    bags : Bags
        Their pool.
    y : ndarray of shape (bags,)
        The code of each bag that some member trains on, and 0 for the others. Where the members' labels may
        differ, each has its own in its `task`.
    """

    def __init__(self, first: Prepared) -> None:
        self.members: list[Prepared] = []
        self.bags = first.bags
        self.y = np.zeros((len(self.bags), *first.y.shape[1:]), first.y.dtype)
        self._labelled = np.zeros(len(self.bags), bool)
        self.add(first)

    def agrees_with(self, job: Prepared) -> bool:
        """Whether a job gives every bag the label that the members give it."""
        train = job.task.train
        return not (self._labelled[train] & differs(self.y[train], job.y)).any()

    def add(self, job: Prepared) -> None:
        """Take a job in."""
        self.members.append(job)
        self.y[job.task.train] = job.y
        self._labelled[job.task.train] = True


def make_batches(jobs: Sequence[Prepared], batched: frozenset[str], labels_vary: bool = False) -> list[Batch]:
    """Sort the jobs of one pool and one class of learner into batches.

    Parameters
    ----------
    jobs : sequence of Prepared
    batched : set of str
        The parameters in which the members of a batch may differ.
    labels_vary : bool
        Whether they may also differ in their labels.

    Returns
    -------
    list of Batch
    """
    shared = [name for name in jobs[0].task.learner.get_params(deep=False) if name not in batched]
    by_setting: dict[Hashable, list[Batch]] = {}
    for job in jobs:
        setting = tuple(_comparable(getattr(job.task.learner, name)) for name in shared)
        setting += (type(job.task.learner.target_).__name__,)
        batches = by_setting.setdefault(setting, [])
        for batch in batches:
            if labels_vary or batch.agrees_with(job):
                batch.add(job)
                break
        else:
            batches.append(Batch(job))
    return [batch for batches in by_setting.values() for batch in batches]


def _comparable(value: Any) -> Hashable:
    """Plain values compare by value. Any other object is equal only to itself, whatever it prints as."""
    if value is None or isinstance(value, str | int | float | np.generic | torch.device):
        return value
    if isinstance(value, list | tuple):
        return tuple(map(_comparable, value))
    if isinstance(value, dict):
        return _comparable(list(value.items()))
    return ("object", id(value))
