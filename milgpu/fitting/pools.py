"""What jobs with one pool share: their bags, preprocessed once, and the batches in which they are solved."""

import copy
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from milgpu.core.annotations import annotations_of, without_annotations
from milgpu.core.bags import Bags
from milgpu.core.labels import as_labels, differs
from milgpu.core.targets import Target
from milgpu.fitting.annotated import Annotated
from milgpu.fitting.jobs import Job
from milgpu.fitting.protocol import Capabilities, Task
from milgpu.preprocessing.preprocessor import Preprocessor
from milgpu.runtime.device import retry_with_less_memory
from milgpu.runtime.errors import InputError, listed

TARGET_PARAMETERS = ("positive", "target", "survival_loss", "intervals")  # those that a target depends on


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


class Pool:
    """Turns the jobs of one pool into tasks. Those that scale alike get the same preprocessed bags.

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
    indices : ndarray of shape (bags,)
        Each bag's index in `source`.
    position : ndarray of shape (source bags,)
        Each bag's index in the pool, or -1.
    n_bags : int
        That a learner gets: those of the pool, and after them any that annotations add.
    """

    def __init__(self, source: Bags, job: Job) -> None:
        self.source = source
        self.indices = job.train if job.pool is None else job.pool
        self.bags = source.take(self.indices)
        self.position = np.full(len(source), -1)
        self.position[self.indices] = np.arange(len(self.indices))
        annotations = annotations_of(self.bags)
        self._annotated = None if annotations is None else Annotated(self.bags, annotations)
        self.n_bags = len(self._annotated or self.bags)
        self._preprocessings: dict[tuple[Any, str], tuple[Preprocessor, Bags]] = {}
        # In a search, a candidate's folds share one learner, and a fold's candidates one array of labels. Each is
        # worked on once, and known by its id, which stays its own because the jobs outlive the pool.
        self._models: dict[tuple[int, int | None], Any] = {}
        self._codings: dict[tuple[int, str], tuple[Target, np.ndarray]] = {}

    def task(self, job: Job) -> Task:
        """Check a job's parameters, code its labels, and preprocess the pool for it."""
        train = self.position[job.train]
        if (train < 0).any():
            raise InputError("a job's pool must include its training bags")
        target, y = self._coding(job)
        model = copy.copy(self._preprocessing_model(job))
        model._take_target(target)
        task = Task(model, train, job.weights, y, job.groups, job.validation, job.name, job.folds, job.n_folds)
        return task if self._annotated is None else self._annotated.task(task)

    def preprocessed(self, learner: Any) -> Bags:
        """The pool's bags as a task's learner takes them."""
        return self._preprocessing(learner)[1]

    def _coding(self, job: Job) -> tuple[Target, np.ndarray]:
        """The target, and the codes of the job's labels."""
        key = (id(job.labels), repr([getattr(job.learner, name, None) for name in TARGET_PARAMETERS]))
        if key not in self._codings:
            labels = as_labels(job.labels, self.source.ids[job.train])
            target = job.learner.target_of(self.bags, labels)
            self._codings[key] = target, target.encode(labels)
        return self._codings[key]

    def _preprocessing_model(self, job: Job) -> Any:
        """A copy of the job's learner that has its preprocessor."""
        key = (id(job.learner), job.seed)
        if key not in self._models:
            model = job.new_model()
            model._check_bags(self.bags)
            model._take_preprocessor(self._preprocessing(model)[0], self.bags)
            self._models[key] = model
        return self._models[key]

    def _preprocessing(self, learner: Any) -> tuple[Preprocessor, Bags]:
        key = (learner.scale, str(learner.device))
        if key not in self._preprocessings:
            preprocessor, bags = retry_with_less_memory(partial(learner._fit_preprocessor, self.bags))
            bags = without_annotations(bags) if self._annotated is None else self._annotated.extended(bags)
            self._preprocessings[key] = preprocessor, bags
        return self._preprocessings[key]


def make_batches(tasks: Sequence[Task], n_bags: int, can: Capabilities) -> list[list[Task]]:
    """Sort the tasks of one class of learner, on a pool of `n_bags`, into those that it `can` solve together."""
    learner = tasks[0].learner
    if unknown := [name for name in can.batched or () if not hasattr(learner, name)]:
        raise InputError(f"{type(learner).__name__} has no parameter {listed(unknown)}; correct capabilities.batched")
    shared = [name for name in learner.get_params(deep=False) if name not in (can.batched or ())]
    by_setting: dict[Hashable, list[Task]] = {}
    for task in tasks:
        setting = [task.learner.target_.loss_name, *(getattr(task.learner, name) for name in shared)]
        by_setting.setdefault(_comparable(setting), []).append(task)
    if not can.same_labels:
        return list(by_setting.values())
    return [batch for alike in by_setting.values() for batch in _agreeing_on_labels(alike, n_bags)]


def _agreeing_on_labels(tasks: list[Task], n_bags: int) -> list[list[Task]]:
    """Batches in which no two tasks give one bag different labels."""
    batches = []
    while tasks:
        y = np.zeros((n_bags, *tasks[0].y.shape[1:]), tasks[0].y.dtype)
        is_labelled = np.zeros(n_bags, bool)
        batch = []
        others = []
        for task in tasks:
            if (is_labelled[task.train] & differs(y[task.train], task.y)).any():
                others.append(task)
            else:
                batch.append(task)
                y[task.train] = task.y
                is_labelled[task.train] = True
        batches.append(batch)
        tasks = others
    return batches


def _comparable(value: Any) -> Hashable:
    """Plain values compare by value. Any other object is equal only to itself, whatever it prints as."""
    if value is None or isinstance(value, str | int | float | np.generic | torch.device):
        return value
    if isinstance(value, list | tuple):
        return tuple(map(_comparable, value))
    if isinstance(value, dict):
        return _comparable(list(value.items()))
    return ("object", id(value))
