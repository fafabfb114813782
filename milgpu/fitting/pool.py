"""What jobs with one pool share: their bags, scaled once."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.labels import as_labels
from milgpu.core.targets import Target
from milgpu.fitting.jobs import Job
from milgpu.preprocessing.drift import TrainingBags
from milgpu.preprocessing.outliers import Ranges, warn_of_outliers
from milgpu.preprocessing.scaling import Scaler
from milgpu.runtime.device import retry_with_less_memory
from milgpu.runtime.errors import InputError

_OF_CODING = ("positive", "target", "survival_loss", "intervals")  # the parameters that a target depends on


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
    y : ndarray of shape (n, ...) or None
        The codes of their labels.
    """

    learner: Any
    train: np.ndarray
    weights: np.ndarray | None = None
    y: np.ndarray | None = None

    def codes(self, bags: Bags, shared: np.ndarray | None = None) -> np.ndarray:
        """This task's own code for each bag, of shape (bags,). A held-out bag has that in `shared`, or else 0."""
        if self.y is None:
            assert shared is not None
            return shared
        codes = np.zeros(len(bags), self.y.dtype) if shared is None else shared.copy()
        codes[self.train] = self.y
        return codes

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
        Its learner has its target and its scaler.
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
        self._record: TrainingBags | None = None
        self._scalings: dict[tuple[Any, str], tuple[Scaler, Bags]] = {}
        # In a search, a candidate's folds share one learner, and a fold's candidates one array of labels. Each is
        # worked on once, and known by its id, which stays its own because the jobs outlive the pool.
        self._models: dict[tuple[int, int | None], tuple[Any, Bags]] = {}
        self._codings: dict[tuple[int, str], tuple[Target, np.ndarray]] = {}

    def prepare(self, job: Job) -> Prepared:
        """Check a job's parameters, code its labels, and scale the pool for it."""
        train = self.position[job.train]
        if (train < 0).any():
            raise InputError("a job's pool must include its training bags")
        target, y = self._coding(job)
        shared, bags = self._scaled_model(job)
        model = copy.copy(shared)
        model._take_target(target)
        return Prepared(job, Task(model, train, job.weights, y), bags, y)

    def _coding(self, job: Job) -> tuple[Target, np.ndarray]:
        """The target, and the codes of the job's labels."""
        key = (id(job.labels), repr([getattr(job.learner, name, None) for name in _OF_CODING]))
        if key not in self._codings:
            labels = as_labels(job.labels, self.source.ids[job.train])
            target = job.learner.target_of(self.bags, labels)
            self._codings[key] = target, target.encode(labels)
        return self._codings[key]

    def _scaled_model(self, job: Job) -> tuple[Any, Bags]:
        """A copy of the job's learner that has its scaler, and the pool as it takes bags."""
        key = (id(job.learner), job.seed)
        if key not in self._models:
            model: Any = job.learner._copy_for(job)
            model.n_features_in_ = self.bags.n_features
            model.schema_ = self.bags.schema
            model._check_patches(self.bags)
            model._fit_covariate_scaler(self.bags)
            scaling = (model.scale, str(model.device))
            if scaling not in self._scalings:
                self._scalings[scaling] = retry_with_less_memory(partial(self._scaled, model))
            model.training_bags_ = self._record
            model.scaler_, bags = self._scalings[scaling]
            self._models[key] = model, bags
        return self._models[key]

    def _scaled(self, model: Any) -> tuple[Scaler, Bags]:
        """The model's scaler, with the features' ranges, and the pool as the model takes bags.

        Every pass over the features is made here, after one upload.
        """
        raw = self.bags.staged(model._staging_device())
        self._record = self._record or TrainingBags.of(raw)
        scaler, bags = model._fit_preprocessing(raw)
        if self.bags.schema.patch_shape:  # a single pixel's range says nothing
            return scaler, bags
        ranges = scaler.ranges or Ranges.of(raw)
        if model.scale != "robust":
            warn_of_outliers(raw, ranges, scaler.tames)
            if covariates := model._covariate_scaler():
                own = covariates.scaler
                warn_of_outliers(covariates.as_bags(self.bags), own.ranges, own.tames, "covariate")
        return replace(scaler, ranges=ranges), bags


def by_pool(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    """Runs of consecutive jobs with one pool. A job without a pool is a run by itself, and waits for no other."""
    waiting: list[Job] = []
    for job in jobs:
        if waiting and not _same_pool(job.pool, waiting[0].pool):
            yield waiting
            waiting = []
        waiting.append(job)
        if job.pool is None or job.ends_pool:
            yield waiting
            waiting = []
    if waiting:
        yield waiting


def _same_pool(a: Any, b: Any) -> bool:
    return a is b or np.array_equal(a, b)
