"""More than two classes, and several labels, for a method of two classes: one binary job for each score column.

The binary jobs have one pool, so a batched solver fits them together, on one Gram matrix.
"""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, tee
from typing import Any

import numpy as np

from milgpu.core.bags import Bags
from milgpu.fitting.jobs import Fit, Job
from milgpu.runtime.errors import DataWarning, listed

CERTAIN = 10.0  # the score, with either sign, of a label on which all the training bags agree


def fit_against_rest(bags: Bags, jobs: Iterable[Job], fit: Callable[[Iterable[Job]], Iterator[Fit]]) -> Iterator[Fit]:
    """Fit jobs by `fit`, which takes those of two classes, and those whose target it knows. Others are split."""
    to_start, to_finish = tee(_Columns(bags, job) for job in jobs)
    fits = fit(chain.from_iterable(columns.jobs() for columns in to_start))
    for columns in to_finish:
        yield columns.fit(fits)


class _Columns:
    """A job, and for each column of its scores a binary job or a constant. It has none if it needs no splitting."""

    def __init__(self, bags: Bags, job: Job) -> None:
        self.bags = bags
        self.job = job
        self.columns: list[Job | float] = []
        learner: Any = job.learner
        if not learner._may_split(bags, job.labels):
            return
        self.model: Any = job.learner._copy_for(job)
        self.target = self.model.target_of(bags, job.labels)
        codes = self.target.encode(job.labels)
        problems = self.target.binary_problems(codes)
        learner = copy.copy(self.model)
        learner.positive = 1
        learner.target = "classes"
        weights = job.weights
        if codes.ndim == 1 and isinstance(getattr(learner, "class_weight", None), dict):
            # Its keys are the user's classes, which the binary jobs do not see.
            counts = np.ones(len(codes)) if weights is None else weights
            weights = counts * self.target.for_loss(codes, learner.class_weight, counts)[1]
            learner.class_weight = None
        whole = replace(job, learner=learner, weights=weights, pool=job.train if job.pool is None else job.pool)
        self.columns = [_column(whole, name, labels) for name, labels in problems.items()]
        constant = [name for name, column in zip(problems, self.columns, strict=True) if isinstance(column, float)]
        if constant and not learner._is_inner_fold:
            message = f"the training bags all agree on the label {listed(constant)}, so it gets one score throughout"
            warnings.warn(message, DataWarning, stacklevel=2)

    def jobs(self) -> list[Job]:
        return [column for column in self.columns if isinstance(column, Job)] if self.columns else [self.job]

    def fit(self, fits: Iterator[Fit]) -> Fit:
        """Take this job's fits from the front of `fits`."""
        if not self.columns:
            return next(fits)
        own = [next(fits) if isinstance(column, Job) else column for column in self.columns]
        return Fit(self.bags, partial(self._model, own), partial(_bag_scores, own))

    def _model(self, fits: list[Fit | float]) -> Any:
        model = self.model
        model._take_target(self.target)
        model.columns_ = [fit.model if isinstance(fit, Fit) else fit for fit in fits]
        model.n_features_in_ = self.bags.n_features
        model.schema_ = self.bags.schema
        return model


def _column(whole: Job, name: Any, labels: np.ndarray) -> Job | float:
    known = np.flatnonzero(labels >= 0)
    counted = labels[known] if whole.weights is None else labels[known][whole.weights[known] > 0]
    if counted.all() or not counted.any():
        return CERTAIN if counted.any() else -CERTAIN
    return whole.subset(known, labels=labels[known], name="/".join(filter(None, [whole.name, str(name)])))


def _bag_scores(fits: list[Fit | float], indices: np.ndarray) -> np.ndarray:
    return np.column_stack(
        [fit.bag_scores(indices) if isinstance(fit, Fit) else np.full(len(indices), fit) for fit in fits]
    )
