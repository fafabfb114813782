"""What jobs with one pool share: their bags, scaled once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.labels import as_labels
from milgpu.learners.base.jobs import Job
from milgpu.learners.base.scaling import Scaler
from milgpu.runtime.errors import InputError


@dataclass(frozen=True)
class Task:
    """A job as a batched solver sees it.

    Attributes
    ----------
    learner : Learner
        Holds the parameters, and becomes the model.
    train : ndarray of shape (n,)
        The indices of the training bags, among the bags of the pool.
    weights : ndarray of shape (n,) or None
    """

    learner: Any
    train: np.ndarray
    weights: np.ndarray | None = None

    def counts(self, bags: Bags) -> np.ndarray:
        """How much each bag counts, of shape (bags,): its weight, 1 if there are none, and 0 if it is held out."""
        return np.bincount(self.train, self.weights, minlength=len(bags)).astype(np.float64)


@dataclass(frozen=True)
class Prepared:
    """A job that is ready to be fitted.

    Attributes
    ----------
    job : Job
    task : Task
        Its learner has its classes and its scaler.
    bags : Bags
        The whole pool, as the learner's `_fit` takes bags.
    y : ndarray of shape (n,)
        The codes of the training bags' labels.
    """

    job: Job
    task: Task
    bags: Bags
    y: np.ndarray


class Pool:
    """Prepares the jobs of one pool. Those that scale alike get the same scaled bags.

    Parameters
    ----------
    source : Bags
        Those that were given to `fit_jobs`.
    job : Job
        Any job of the pool.

    Attributes
    ----------
    source, bags : Bags
        All the bags, and those of the pool.
    position : ndarray of shape (source bags,)
        Each bag's index in the pool, or -1.
    """

    def __init__(self, source: Bags, job: Job) -> None:
        indices = job.train if job.pool is None else job.pool
        self.source = source
        self.bags = source.take(indices)
        self.position = np.full(len(source), -1)
        self.position[indices] = np.arange(len(indices))
        self._scalings: dict[tuple[Any, str], tuple[Scaler, Bags]] = {}
        # A fold's candidates share one array of labels. It is kept in the entry, so that its id stays its own.
        self._codings: dict[tuple[int, str], tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def prepare(self, job: Job) -> Prepared:
        """Check a job's parameters, code its labels, and scale the pool for it."""
        model: Any = job.learner._copy_for(job)
        train = self.position[job.train]
        if (train < 0).any():
            raise InputError("a job's pool must include its training bags")
        model.classes_, y = self._coding(model, job)
        model.n_features_in_ = self.bags.n_features
        model.schema_ = self.bags.schema
        key = (model.scale, str(model.device))
        if key not in self._scalings:
            self._scalings[key] = model._fit_preprocessing(self.bags)
        model.scaler_, bags = self._scalings[key]
        return Prepared(job, Task(model, train, job.weights), bags, y)

    def _coding(self, model: Any, job: Job) -> tuple[np.ndarray, np.ndarray]:
        key = (id(job.labels), repr(model.positive))
        if key not in self._codings:
            labels = as_labels(job.labels, self.source.ids[job.train])
            target = model.target_of(self.bags, labels)
            self._codings[key] = job.labels, target.classes, target.encode(labels)
        return self._codings[key][1:]


def by_pool(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    """Runs of consecutive jobs with one pool. A job without a pool is a run by itself, and waits for no other."""
    waiting: list[Job] = []
    for job in jobs:
        if waiting and not _same_pool(job.pool, waiting[0].pool):
            yield waiting
            waiting = []
        if job.pool is None:
            yield [job]
        else:
            waiting.append(job)
    if waiting:
        yield waiting


def _same_pool(a: Any, b: Any) -> bool:
    return a is b or np.array_equal(a, b)
