"""`Learner`, the base of the learners that hold all their training bags in memory.

Vanwinckelen, Tragante do O, Fierens and Blockeel, "Instance-level accuracy versus bag-level accuracy in
multi-instance learning", turn either kind of classifier into the other:

    Eq. 1   a bag's score is the highest of its instances' scores
    Eq. 2   an instance's score is that of the bag that holds only it
"""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from milgpu.core.bags import Bags, BagsLike, micro_batches
from milgpu.core.labels import as_labels
from milgpu.core.parameters import with_parameters
from milgpu.core.segments import bag_max
from milgpu.core.targets import Binary, MultiClass, MultiLabel, Target, target_of_classes
from milgpu.fitting.against_rest import fit_against_rest
from milgpu.fitting.batches import Batch, make_batches
from milgpu.fitting.held_out import LEVELS, Scores
from milgpu.fitting.jobs import Fit, Job, is_in_force
from milgpu.fitting.overlap import overlapped
from milgpu.fitting.pool import Pool, Prepared, Task
from milgpu.learners.base.learner import BaseLearner
from milgpu.nn.aggregators import AGGREGATORS
from milgpu.preprocessing.scaling import Scaler
from milgpu.runtime import monitor
from milgpu.runtime.device import memory_budget, retry_with_less_memory
from milgpu.runtime.errors import ConstantScoresWarning

# `_fit_batch` stands in for these. A subclass that changes one of them, and not `_fit_batch`, is fitted job by job.
_REPLACED_BY_A_BATCH = ("_fit", "_score_instances", "_score_bags", "decision_function")
SCORED_ON_HOST = 2**21  # values at a time, so that their scaled copy needs no fresh memory
BYTES_PER_VALUE = 32  # of the bags that a GPU scores at a time


@dataclass(frozen=True)
class Solution:
    """What a batched solver found for one task.

    Attributes
    ----------
    bag_scores : ndarray of shape (bags,)
        Of every bag of the pool, the held-out ones included.
    finish : callable
        Sets the fitted attributes of the task's learner. It is called only if the model is wanted.
    """

    bag_scores: np.ndarray
    finish: Callable[[], None]


@with_parameters
class Learner(BaseLearner):
    """The base class for a new learner. It checks input, codes labels, scales features and moves them to the device.

    A subclass declares its parameters under `with_parameters`, defines `_fit`, and defines `_score_instances`,
    `_score_bags` or both. These see scaled float64 bags on the device, and labels of 0 and 1.

    To solve many folds and candidates at once, it defines `_fit_batch` in place of `_fit`, and names in `_batched` the
    parameters in which they may differ.

    Attributes
    ----------
    columns_ : list
        Only for more than two classes, or several labels: for each, the fitted learner that tells it from the rest.
        For a label on which all the training bags agreed, its one score.
    """

    columns_: list[Any] = field(init=False)

    _batched: ClassVar[frozenset[str]] = frozenset()
    _pools_overlap: ClassVar[bool] = False  # whether `_fit_batch` may run in several threads at once
    # Whether `_fit_batch` takes each task's labels from `task.codes`, so that they may differ. No class inherits this.
    _labels_vary: ClassVar[bool] = False
    _stays_on_host: ClassVar[bool] = False  # for a method that needs all the features on the CPU, whatever the device
    _targets: ClassVar[tuple[type[Target], ...]] = (Binary, MultiClass, MultiLabel)

    def _fit_as_batch(self, bags: Bags, y: np.ndarray, sample_weight: np.ndarray | None = None) -> None:
        task = Task(self, np.arange(len(bags)), sample_weight, y)
        (solution,) = retry_with_less_memory(partial(self._fit_tasks, bags, y, [task]))
        solution.finish()

    _fit: ClassVar[Callable[..., None]] = _fit_as_batch  # a subclass's own may take fewer arguments, or more

    def _score_bags(self, bags: Bags) -> Tensor:
        """Scores of shape (bags,). By default Eq. 1, or for a target other than classes its `_pooled`."""
        if not self._overrides("_score_instances"):
            raise NotImplementedError(f"{type(self).__name__} must define _score_instances or _score_bags")
        return self._pooled(self._score_instances(bags), bags)

    def _pooled(self, instance_scores: Tensor, bags: Bags) -> Tensor:
        """The bags' scores, from those of instances that were trained on inherited labels."""
        pooling = self.target_.pooling
        return bag_max(instance_scores, bags) if pooling == "max" else AGGREGATORS[pooling]()(instance_scores, bags)

    def _score_instances(self, bags: Bags) -> Tensor:
        """Scores of shape (instances,). By default Eq. 2."""
        return self._score_bags(bags.singletons())

    def _fit_batch(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[Solution]:
        """Solve many tasks on the bags of one pool. The tasks' learners differ from this one in `_batched` only.

        `y` has a code for every bag, but a task may use only those of its own training bags. `task.counts` says
        which they are, and what each weighs.
        """
        raise NotImplementedError(f"{type(self).__name__} must define _fit or _fit_batch")

    def _fit_values(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        """`_fit_batch` for regression and survival, where `_targets` has them. Each task has its own labels."""
        raise NotImplementedError(f"{type(self).__name__} must define _fit or _fit_values")

    def _fit_tasks(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[Solution]:
        return self._fit_batch(bags, y, tasks) if self._has_classes() else self._fit_values(bags, tasks)

    def _has_classes(self) -> bool:
        return "coding_" not in vars(self)

    def _score_tasks(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> np.ndarray:
        """`_fit_batch` for a solver that gives only scores, of shape (tasks, bags). Models then come from `_fit`.

        It is called only where a subclass overrides it. This body serves that subclass's `super()`.
        """
        if self._overrides("_fit_batch"):
            return np.stack([solution.bag_scores for solution in self._fit_batch(bags, y, tasks)])
        scores = []
        for task in tasks:
            model = copy.copy(task.learner)
            model._fit(bags[task.train], y[task.train])
            scores.append(_to_host(model._score_bags(bags)))
        return np.stack(scores)

    def fit(
        self, bags: BagsLike, y: ArrayLike, sample_weight: ArrayLike | None = None, *, groups: ArrayLike | None = None
    ) -> Self:
        """Learn from bags and one label for each.

        Parameters
        ----------
        bags : Bags, or a list of arrays of shape (size, features)
        y : array of shape (bags,)
        sample_weight : array of shape (bags,), optional
            A bag of weight 2 counts as two, and one of weight 0 is left out. The scaler counts every other bag once.
            A learner that has no meaning for weights refuses them.
        groups : array of shape (bags,), optional
            For a learner whose `_fit` asks for them. milgpu's own have no use for them here.

        Returns
        -------
        self
        """
        return self._fit_in_place(bags, y, sample_weight=sample_weight, groups=groups)

    def _uncut_scores(self, bags: Bags, levels: Sequence[str] = LEVELS) -> Scores:
        return retry_with_less_memory(partial(self._scores_in_parts, bags, levels))

    def _scores_in_parts(self, bags: Bags, levels: Sequence[str]) -> Scores:
        """Score as many whole bags at a time as the memory budget allows."""
        device = self._working_device()
        n_values = SCORED_ON_HOST if device.type == "cpu" else memory_budget(device) // BYTES_PER_VALUE
        most_rows = n_values // (bags.n_features + 2)  # a row has its index and its score too
        if bags.n_instances <= most_rows:
            return self._scores_at_once(bags, levels)
        parts = []
        with monitor.progress("scoring", len(bags)) as advance:
            for chosen in micro_batches(np.arange(len(bags)), bags.sizes, most_rows):
                parts.append(self._scores_at_once(bags.take(chosen), levels))
                advance(len(chosen))
        return {level: np.concatenate([part[level] for part in parts]) for level in parts[0]}

    def _scores_at_once(self, bags: Bags, levels: Sequence[str]) -> Scores:
        if "columns_" in vars(self):
            return self._by_column(bags, levels)
        return self._scores_of_scaled(self._scaled(bags), levels)

    def _scores_of_scaled(self, bags: Bags, levels: Sequence[str]) -> Scores:
        scores = {}
        if "instance" in levels:
            scores["instance"] = self._score_instances(bags)
        if "bag" in levels:
            has_done_the_work = "instance" in levels and not self._overrides("_score_bags")
            scores["bag"] = self._pooled(scores["instance"], bags) if has_done_the_work else self._score_bags(bags)
        return {level: _to_host(own) for level, own in scores.items()}

    def _by_column(self, bags: Bags, levels: Sequence[str]) -> Scores:
        """The scores of `columns_`, each of shape (rows, columns). The columns have one scaler."""
        models = [column for column in self.columns_ if not isinstance(column, float)]
        for model in models:
            model.device = self.device
        scaled = models[0]._scaled(bags) if models else bags
        n_rows = {"bag": len(bags), "instance": bags.n_instances}
        by_column = []
        for column in self.columns_:
            if isinstance(column, float):
                by_column.append({level: np.full(n_rows[level], column) for level in levels})
            else:
                by_column.append(column._scores_of_scaled(scaled, levels))
        return {level: np.column_stack([own[level] for own in by_column]) for level in levels}

    def _may_split(self, bags: Bags, labels: np.ndarray) -> bool:
        """Whether these labels are for one binary model for each class or label."""
        is_classes = (self._told_target() or bags.schema.target) in (None, Binary.name)
        if is_classes and labels.ndim == 1 and len(set(labels.tolist())) <= 2:  # a search asks this of every job
            return False
        return isinstance(self.target_of(bags, as_labels(labels, np.arange(len(labels)))), MultiClass | MultiLabel)

    @classmethod
    def _fit_jobs(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
        return fit_against_rest(bags, jobs, partial(cls._fit_single_scores, bags))

    @classmethod
    def _fit_single_scores(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
        """Fit jobs whose models give one score to a bag."""
        has_solver = cls._overrides("_fit_batch") and is_in_force(cls, "_fit_batch", unless=_REPLACED_BY_A_BATCH)
        can_batch = has_solver or cls._overrides("_score_tasks")

        def fit_pool(neighbours: list[Job]) -> Iterable[Fit]:
            if can_batch and neighbours[0].pool is not None:
                return cls._fit_together(bags, neighbours)
            return cls._fit_in_turn(bags, neighbours)

        pools = cls._by_pool(bags, jobs)
        if has_solver and cls._pools_overlap:
            yield from overlapped(lambda neighbours: list(fit_pool(neighbours)), bags, pools)
        else:
            for neighbours in pools:
                yield from fit_pool(neighbours)

    @classmethod
    @torch.inference_mode(False)
    def _fit_together(cls, bags: Bags, jobs: list[Job]) -> list[Fit]:
        """Fit the jobs of one pool in as few batches as their parameters and labels allow."""
        pool = Pool(bags, jobs[0])
        prepared = [pool.prepare(job) for job in jobs]
        fits = {}
        for batch in make_batches(prepared, cls._batched, vars(cls).get("_labels_vary", False)):
            solutions = retry_with_less_memory(partial(batch.members[0].task.learner._solutions, batch))
            for member, solution in zip(batch.members, solutions, strict=True):
                build = partial(_finished, member, solution)
                fits[id(member)] = Fit(bags, build, partial(_known_scores, pool.position, solution))
        return [fits[id(member)] for member in prepared]

    def _fit_prepared(self, prepared: Prepared) -> None:
        with monitor.progress(type(self).__name__, 1) as advance:  # a fit that counts no steps still shows its time
            fit = partial(super()._fit_prepared, prepared)
            if self._overrides("_fit"):  # `_fit_as_batch` tries again by itself
                retry_with_less_memory(fit)
            else:
                fit()
            advance(1)

    def _solutions(self, batch: Batch) -> list[Solution]:
        tasks = [member.task for member in batch.members]
        if not self._overrides("_score_tasks"):
            return self._fit_tasks(batch.bags, batch.y, tasks)
        scores = self._score_tasks(batch.bags, batch.y, tasks)
        return [
            Solution(row, partial(member.task.learner._fit_prepared, member))
            for member, row in zip(batch.members, scores, strict=True)
        ]

    @classmethod
    def _overrides(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Learner, method)

    def _fit_preprocessing(self, bags: Bags) -> tuple[Scaler, Bags]:
        bags = self._on_device(bags)
        scaler = Scaler.fit(bags.x, self.scale, bags.schema.impute)
        return scaler, self._with_covariates(scaler.for_training()(bags))

    def _transform(self, bags: BagsLike) -> Bags:
        """New bags as `_fit` saw the training bags."""
        return self._scaled(self._matched(bags))

    def _scaled(self, bags: Bags) -> Bags:
        return self._with_covariates(self.scaler_(self._on_device(bags)))

    def _with_covariates(self, bags: Bags) -> Bags:
        """Covariates are more features, which are the same throughout a bag."""
        scaler = self._covariate_scaler()
        return bags if scaler is None else scaler.appended(bags)

    def _working_device(self) -> torch.device:
        if not self._stays_on_host:
            return super()._working_device()
        if self.device != "auto":
            super()._working_device()  # which refuses one that does not exist
        return torch.device("cpu")

    def _on_device(self, bags: Bags) -> Bags:
        bags = bags.loaded()
        return bags.with_features(bags.x.detach().to(self._working_device()), bags.schema)

    def _class_weights(self, class_weight: Any, y: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return target_of_classes(self.classes_).class_weights(class_weight, y, counts)

    def _warn_if_constant(self, scores: np.ndarray, resolution: float) -> None:
        if np.ptp(scores) <= resolution and not self._is_inner_fold:
            warnings.warn(
                f"{type(self).__name__} gives all its training data the same score, so its ranking is noise; "
                "check the features, raise C, or try class_weight='balanced'",
                ConstantScoresWarning,
                stacklevel=2,
            )


def _finished(member: Prepared, solution: Solution) -> Learner:
    with torch.inference_mode(False), monitor.section(member.job.name):
        solution.finish()
    return member.task.learner


def _known_scores(position: np.ndarray, solution: Solution, indices: np.ndarray) -> np.ndarray | None:
    in_pool = position[indices]
    return solution.bag_scores[in_pool] if (in_pool >= 0).all() else None


def _to_host(scores: Tensor) -> np.ndarray:
    return scores.detach().double().cpu().numpy()
