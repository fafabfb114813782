"""More than two classes, and several labels, for a method of two classes: one binary job for each score column.

The binary jobs have one pool, so a batched solver fits them together, on one Gram matrix.
"""

import copy
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.labels import as_labels
from milgpu.core.targets import Target
from milgpu.fitting.jobs import Fit, Job, Plan
from milgpu.runtime.errors import DataWarning, listed

CERTAIN = 10.0  # the score, with either sign, of a label on which all the training bags agree


def plan_one_vs_rest(bags: Bags, job: Job) -> Plan[Fit]:
    """A binary job for each column of a job's scores, less the constant ones; or the job itself, if it has one."""
    if job.learner.capabilities.streams or _has_two_labels(job):
        return Plan.of(job)
    target = job.learner.target_of(bags, as_labels(job.labels, np.arange(len(job.labels))))
    if not target.needs_one_vs_rest:
        return Plan.of(job)
    codes = target.encode(job.labels)
    problems = target.binary_problems(codes)
    model = job.new_model()
    whole = _binary_job(job, model, target, codes)
    columns = [_column(whole, name, labels) for name, labels in problems.items()]
    constant = [name for name, column in zip(problems, columns, strict=True) if isinstance(column, float)]
    if constant and not model._is_inner_fold:
        message = f"the training bags all agree on the label {listed(constant)}, so it gets one score throughout"
        warnings.warn(message, DataWarning, stacklevel=2)

    def joined(fits: Iterator[Fit]) -> Fit:
        own = [next(fits) if isinstance(column, Job) else column for column in columns]
        return Fit(bags, partial(_model, model, bags, target, own), partial(_bag_scores, own))

    return Plan([column for column in columns if isinstance(column, Job)], joined)


def _has_two_labels(job: Job) -> bool:
    """A quick look, since a search asks this of every job."""
    return job.labels.ndim == 1 and len(set(job.labels.tolist())) <= 2


def _binary_job(job: Job, model: Any, target: Target, codes: np.ndarray) -> Job:
    """The job with a learner for labels of 0 and 1, and with a pool."""
    learner = copy.copy(model)
    learner.positive = 1
    learner.target = "classes"
    weights = job.weights
    if codes.ndim == 1 and isinstance(getattr(learner, "class_weight", None), dict):
        # Its keys are the user's classes, which the binary jobs do not see.
        weights = job.counts * target.for_loss(codes, learner.class_weight, job.counts)[1]
        learner.class_weight = None
    return replace(job, learner=learner, weights=weights, pool=job.train if job.pool is None else job.pool)


def _column(whole: Job, name: Any, labels: np.ndarray) -> Job | float:
    known = np.flatnonzero(labels >= 0)
    counted = labels[known][whole.counts[known] > 0]
    if counted.all() or not counted.any():
        return CERTAIN if counted.any() else -CERTAIN
    return whole.subset(known, labels=labels[known], name=whole.name_of(str(name)))


def _model(model: Any, bags: Bags, target: Target, fits: list[Fit | float]) -> Any:
    model._take_target(target)
    model._take_features(bags)
    model.columns_ = [fit.model if isinstance(fit, Fit) else fit for fit in fits]
    return model


def _bag_scores(fits: list[Fit | float], indices: np.ndarray) -> np.ndarray:
    return np.column_stack(
        [fit.bag_scores(indices) if isinstance(fit, Fit) else np.full(len(indices), fit) for fit in fits]
    )
