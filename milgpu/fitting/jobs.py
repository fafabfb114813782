"""A fit is a job, and `fit_jobs` takes many on the same bags.

Outer folds, inner folds, candidates and final fits are all jobs, and `fit` is a batch of one. A job's model never
depends on the jobs beside it, beyond rounding and the solver's `tol`.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, islice, zip_longest
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone

from milgpu.core.alignment import by_bag_id
from milgpu.core.annotations import ANNOTATION, annotations_of, check_target, is_annotated, without_annotations
from milgpu.core.arrays import as_array
from milgpu.core.bags import Bags, BagsLike, as_bags
from milgpu.core.labels import as_labels, as_weights
from milgpu.core.splits import Split, as_groups, in_whole_groups
from milgpu.core.ties import tied_groups
from milgpu.runtime import monitor
from milgpu.runtime.caller import isolated, isolated_steps
from milgpu.runtime.errors import InputError, listed

Result = TypeVar("Result")

_PER_BAG = ("labels", "weights", "groups", "validation", "folds")


@dataclass(frozen=True, eq=False)
class Job:
    """All that decides one fit. It holds the labels of its training bags only, so no other label can reach the fit.

    Parameters
    ----------
    learner : BagClassifier
        Holds the parameters. A copy of it is fitted.
    train : ndarray of shape (n,)
        The indices of the training bags, among those that are given to `fit_jobs`.
    labels : ndarray of shape (n,)
    weights : ndarray of shape (n,), optional
        As `sample_weight`.
    groups : ndarray of shape (n,), optional
        Inner folds and validation bags keep each group whole.
    validation : bool ndarray of shape (n,), optional
        The training bags that a network sets aside to stop early.
    seed : int, optional
        Takes the place of the learner's `random_state`.
    pool : ndarray of indices, optional
        The bags whose features the scaler and `gamma="scale"` are fitted to, which include the training bags. By
        default, the training bags alone. Consecutive jobs with one pool share their scaled features and kernel
        matrices, and are solved together where the learner can.
    name : str
        Follows the tags of this fit's curves in TensorBoard.
    ends_pool : bool
        Whether it is known to be the last job of its pool, so that its fit need not wait for the next job to be made.
    folds : int ndarray of shape (n,), optional
    n_folds : int
        For a learner that is the mean of its own folds' models: the fold that holds each bag out, or -1, and how many
        folds there are.
    """

    learner: Any
    train: np.ndarray
    labels: np.ndarray
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    validation: np.ndarray | None = None
    seed: int | None = None
    pool: np.ndarray | None = None
    name: str = ""
    ends_pool: bool = False
    folds: np.ndarray | None = None
    n_folds: int = 0

    def __post_init__(self) -> None:
        for name in ("train", "pool", *_PER_BAG):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, as_array(getattr(self, name)))
        for indices in (self.train, self.pool):
            if indices is not None and (indices.ndim != 1 or indices.dtype.kind not in "iu"):
                raise InputError("a job's train and pool must be lists of bag indices")
        for name in _PER_BAG:
            values = getattr(self, name)
            if values is not None and values.shape[:1] != self.train.shape:
                raise InputError(f"{name} must have an entry for each of the {len(self.train)} training bags")
        if self.weights is not None:
            object.__setattr__(self, "weights", as_weights(self.weights, self.train))

    @classmethod
    def on_all(
        cls,
        learner: Any,
        bags: Bags,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        validation: ArrayLike | None = None,
    ) -> "Job":
        """The job that trains on all of `bags`, from the arguments of a learner's `fit`, which are checked."""
        sample_weight = by_bag_id(sample_weight, bags, "weights")
        groups = by_bag_id(groups, bags, "groups")
        groups = tied_groups(bags, None if groups is None else as_groups(groups, len(bags)))
        validation = by_bag_id(validation, bags, "validation bags")
        if validation is not None and not bags.schema.options.get("allow_overlap"):
            validation = in_whole_groups(as_array(validation), groups)
        return cls(
            learner,
            train=np.arange(len(bags)),
            labels=as_labels(by_bag_id(y, bags), bags.ids),
            weights=None if sample_weight is None else as_weights(sample_weight, bags.ids),
            groups=groups,
            validation=None if validation is None else as_array(validation),
        )

    @cached_property
    def counts(self) -> np.ndarray:
        """ndarray of shape (n,): how much each training bag counts, which is 1 if there are no weights."""
        return np.ones(len(self.train)) if self.weights is None else self.weights

    def name_of(self, part: str) -> str:
        """The name of a job that is a part of this one."""
        return f"{self.name}/{part}" if self.name else part

    def new_model(self) -> Any:
        """An unfitted copy of the learner, with this job's seed, and with its parameters checked."""
        model = copy.copy(self.learner)
        model._forget()
        _apply_seed(model, self)
        model._check_params()
        return model

    def subset(self, chosen: np.ndarray, **changes: Any) -> "Job":
        """This job on some of its training bags, `train[chosen]`, with any other fields changed."""
        known = {name: getattr(self, name)[chosen] for name in ("train", *_PER_BAG) if getattr(self, name) is not None}
        return replace(self, ends_pool=False, **(known | changes))

    def with_splits(self, splits: Sequence[Split]) -> "Job":
        """This job with `folds`, from splits of its training bags whose test bags do not overlap."""
        folds = np.full(len(self.train), -1)
        for number, (_, test) in enumerate(splits):
            folds[test] = number
        return replace(self, folds=folds, n_folds=len(splits))

    @property
    def splits(self) -> list[Split]:
        """The `folds` as (train, test) indices into `train`, without the bags of weight 0."""
        counted = np.flatnonzero(self.counts)
        folds = counted if self.folds is None else self.folds[counted]
        return [(counted[folds != fold], counted[folds == fold]) for fold in range(self.n_folds)]

    def with_usable_weights(self, bags: Bags) -> "Job":
        """`without_weightless`, unless the learner takes no weights, which raises an `InputError`."""
        _check_takes_weights(self)
        return self.without_weightless(bags)

    def without_weightless(self, bags: Bags) -> "Job":
        """This job without its bags of weight 0. Raise `InputError` if they are all that a class has."""
        if self.weights is None or self.weights.all():
            return self
        target = self.learner.target_of(bags, self.labels)
        strata = target.strata(self.labels)
        emptied = np.setdiff1d(strata, strata[self.weights > 0])
        if len(emptied) and target.needs_every_stratum:
            raise InputError(f"all training bags of class {listed(emptied)} have the weight 0; give some of them more")
        return replace(self.subset(np.flatnonzero(self.weights)), ends_pool=self.ends_pool)

    def inner_jobs(
        self, learners: Sequence[Any], splits: Sequence[Split], name: str = "inner", titles: Sequence[str] = ()
    ) -> list["Job"]:
        """The jobs that cross-validate some learners within this job's training bags. They fit no cuts.

        Their pool is this job's training bags, less any of weight 0, so that the folds share their work.

        Parameters
        ----------
        learners : sequence of BagClassifier
        splits : sequence of (train, test)
            Indices into `self.train`.
        name : str
            For TensorBoard. Each job's number follows it.
        titles : sequence of str, optional
            One for each learner. It comes before that name, and the number is then the fold's.

        Returns
        -------
        list of Job
            All the folds of the first learner, then those of the next.
        """
        pool = self.train if self.weights is None else self.train[self.weights > 0]
        folds = [self.subset(train, validation=None, pool=pool) for train, _ in splits]
        jobs: list[Job] = []
        for learner, title in zip_longest(learners, titles):
            uncut = learner.without_cuts()
            for number, fold in enumerate(folds):
                own_name = f"{title}/{name}_{number}" if title else f"{name}_{len(jobs)}"
                jobs.append(replace(fold, learner=uncut, name=self.name_of(own_name)))
        return jobs


class Fit:
    """What a job gave.

    A batched solver scores its whole pool as it goes, and a search needs no more than that. So the model is put
    together only when it is asked for.

    Parameters
    ----------
    bags : Bags
        Those that were given to `fit_jobs`.
    build : callable
        Gives the model.
    known_scores : callable, optional
        From bag indices to the scores that the solver has for them, or to None if it lacks some.
    check : callable, optional
        Looks at the model when that is first asked for, and may warn.
    """

    def __init__(
        self,
        bags: Bags,
        build: Callable[[], Any],
        known_scores: Callable[[np.ndarray], np.ndarray | None] | None = None,
        check: Callable[[Any], None] | None = None,
    ) -> None:
        self._bags = bags
        self._build = build
        self._known_scores = known_scores
        self._check = check

    @classmethod
    def of(cls, bags: Bags, model: Any, check: Callable[[Any], None] | None = None) -> "Fit":
        """The fit whose model is ready."""
        return cls(bags, lambda: model, check=check)

    @cached_property
    @isolated()
    def model(self) -> Any:
        """BagClassifier: the fitted learner."""
        if self._check is not None:
            self._check(self._unchecked_model)
        return self._unchecked_model

    @cached_property
    def _unchecked_model(self) -> Any:
        model = self._build()
        del self._build  # which may hold a solver's matrices
        return model

    def known_scores(self, indices: np.ndarray) -> np.ndarray | None:
        """`bag_scores`, if the solver has them already."""
        return self._known_scores(indices) if self._known_scores else None

    @isolated()
    def bag_scores(self, indices: np.ndarray) -> np.ndarray:
        """The model's `decision_function` on `bags[indices]`."""
        known = self.known_scores(indices)
        return self._unchecked_model.decision_function(self._bags.take(indices)) if known is None else known


@dataclass(frozen=True)
class Plan(Generic[Result]):
    """Some work as jobs, and a function from their fits, of which it must take all, to the work's result."""

    jobs: list[Job]
    finish: Callable[[Iterator[Fit]], Result]

    @staticmethod
    def of(job: Job) -> "Plan[Fit]":
        """The plan whose result is the fit of its one job."""
        return Plan([job], next)


class Plans(Generic[Result]):
    """Plans whose jobs are fitted as one stream, so that the jobs of several can be batched.

    A plan is made only when its jobs or its result are wanted, and is forgotten when it has given its result.
    """

    def __init__(self, plans: Iterable[Plan[Result]]) -> None:
        self._unmade = iter(plans)
        self._unstarted: deque[Job] = deque()
        self._unfinished: deque[Plan[Result]] = deque()

    def jobs(self) -> Iterator[Job]:
        """The jobs of one plan after another."""
        while self._unstarted or self._make_next():
            if self._unstarted:
                yield self._unstarted.popleft()

    def results(self, fits: Iterator[Fit]) -> Iterator[Result]:
        """The result of one plan after another, from the fits of `jobs()`."""
        while self._unfinished or self._make_next():
            plan = self._unfinished.popleft()
            yield plan.finish(islice(fits, len(plan.jobs)))

    def _make_next(self) -> bool:
        """Whether there was another plan."""
        plan = next(self._unmade, None)
        if plan is not None:
            self._unstarted.extend(plan.jobs)
            self._unfinished.append(plan)
        return plan is not None


def fit_jobs(bags: BagsLike, jobs: Iterable[Job]) -> Iterator[Fit]:
    """Fit many jobs on the same bags, together where their learner can.

    Consecutive jobs whose learners are of one class go to that class's `_fit_jobs`, which takes as many at a time
    as it can batch. So a fit comes as soon as its batch is done, and can be kept before the next batch starts.

    Parameters
    ----------
    bags : Bags, or a list of arrays of shape (size, features)
    jobs : iterable of Job

    Yields
    ------
    Fit
        One for each job, in the jobs' order.

    Examples
    --------
    >>> import milgpu
    >>> data = milgpu.fetch("digits")
    >>> train = np.arange(100)
    >>> jobs = [Job(milgpu.learners.SIL(C), train, data.labels[train], pool=train) for C in (0.5, 1.0, 2.0)]
    >>> [fit.model.C for fit in fit_jobs(data.bags, jobs)]
    [0.5, 1.0, 2.0]
    """
    bags = as_bags(bags)
    sound = (checked(job, bags) for job in jobs)
    for (kind, device), alike in groupby(sound, lambda job: (type(job.learner), job.learner._staging_device())):
        fit_alike = _fit_through_fit if kind.capabilities.through_fit else kind._fit_jobs
        yield from isolated_steps(fit_alike(bags.staged(device), alike))


def fit_plans(bags: Bags, plans: Iterable[Plan[Result]]) -> Iterator[Result]:
    """The results of some plans, whose jobs all go to one call of `fit_jobs`."""
    stream = Plans(plans)
    return stream.results(fit_jobs(bags, stream.jobs()))


def checked(job: Job, bags: Bags) -> Job:
    """The job, unless it does not suit these bags, which raises an `InputError`."""
    n_bags = len(bags)
    if not hasattr(job.learner, "_fit_jobs"):
        raise InputError(f"a job takes a milgpu learner, got {type(job.learner).__name__}")
    for indices in (job.train, job.pool):
        if indices is not None and not (len(indices) and 0 <= indices.min() <= indices.max() < n_bags):
            raise InputError(f"a job's train and pool must be non-empty lists of bag indices, from 0 to {n_bags - 1}")
    coding = None if bags.schema.coded_classes else bags.coding
    if coding is not None and coding.is_reversed and coding[job.train].are_codes(job.labels):
        raise InputError("under positive=0 a job takes data.labels, and not data.y, which would be coded twice")
    if bags.has_instance_attr(ANNOTATION):
        _check_takes_annotations(job, bags)
    return job


def _check_takes_annotations(job: Job, bags: Bags) -> None:
    if not np.logical_or.reduceat(is_annotated(bags), bags.starts)[job.train].any():
        return
    if not job.learner.capabilities.annotations:
        raise InputError(
            f"{type(job.learner).__name__} does not take annotations; leave them out (dataset.annotation), or use "
            "another learner, such as auto, boosted_trees, milr or abmil"
        )
    target = job.learner.target_of(bags, as_labels(job.labels, bags.ids[job.train]))
    check_target(target, "the annotations (dataset.annotation)")


def _fit_through_fit(bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
    """Call `fit` for each job, with whatever the job knows of its bags."""
    for job in jobs:
        _check_takes_weights(job)
        model = clone(job.learner)
        _apply_seed(model, job)
        training = bags.take(job.train)
        known = {"sample_weight": job.weights, "groups": job.groups, "validation": job.validation}
        known["annotations"] = annotations_of(training)
        given = {name: values for name, values in known.items() if values is not None}
        with monitor.section(job.name):
            model.fit(without_annotations(training), job.labels, **given)
        yield Fit.of(bags, model)


def _apply_seed(model: Any, job: Job) -> None:
    if job.seed is not None and hasattr(model, "random_state"):
        model.random_state = job.seed


def _check_takes_weights(job: Job) -> None:
    if job.weights is not None and not job.learner.capabilities.weights:
        raise InputError(
            f"{type(job.learner).__name__} has no meaning for bag weights; leave out sample_weight (dataset.weight), "
            "or use a learner that takes them, such as sil, milr or abmil"
        )
