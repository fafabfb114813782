"""What passes between a learner and the code that schedules its fits.

A learner gives a record of its `Capabilities`, and a function `fit_batch`. That function gets some `Task`s on the same
bags, and returns a `Solution` for each.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.targets import Binary, MultiClass, MultiLabel, Target
from milgpu.runtime.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a learner can do. It is the class attribute `capabilities`, which a subclass inherits.

    Data that a learner cannot take are refused by name, before any work is done.

    Parameters
    ----------
    targets : collection of classes from `milgpu.core.targets`
        The kinds of label that it takes. A method of two classes serves more classes, and several labels, as it is.
    weights : bool
        Whether it takes bag weights. `_fit` then gets any as the argument `sample_weight`.
    groups : bool
        Whether `_fit` gets the argument `groups`, which is None for bags that have none.
    covariates : bool
        Whether it takes covariates. They come as more features.
    coords : bool
        Whether it needs the instances' positions, so that bags without `coords` are refused.
    annotations : bool
        Whether it takes annotations. Each annotated instance comes as one more training bag, which holds only it.
    log_odds : bool
        Whether its scores are log odds, so that it has `predict_proba`.
    attention : bool
        Whether its network has attention weights, so that it has `attention`.
    cuts : bool
        Whether `threshold="auto"` fits cuts.
    batched : collection of str, or None
        The parameters in which the tasks of one `fit_batch` may differ, besides their training bags, labels and
        weights. With None, the learner fits one task at a time. So does a subclass that changes how its parent fits
        or scores, unless it defines `fit_batch` too.
    same_labels : bool
        Whether the tasks of a batch must agree on every bag's label. Without that, the models of all the classes are
        one batch too.
    concurrent : bool
        Whether `fit_batch` may run in several threads at once, for the outer folds of a cross-validation.
    cpu_only : bool
        Whether it needs all the features on the CPU, whatever the device.
    float32 : bool
        Whether it rounds the features to float32, so that even unscaled ones must lose a large offset.
    sparse : bool
        Whether it takes `SparseBags` as they are, through `bags.matrix`. Otherwise they are made dense, if they fit.
    gaps : bool
        Whether it takes a missing value as NaN. Otherwise the value is filled in.
    blocks : bool
        Whether it can go through large bags a block at a time. It then gets those as `core.deferred.DeferredBags`,
        which are scaled whenever they are read.
    streams : bool
        Whether it reads and scales its bags a few at a time. It then gets them as they are, and fits all the columns
        of its scores at once.
    through_fit : bool
        Whether every job calls `fit`, with the bags where the user had them. Such jobs share no work. It is set for
        a subclass that has its own `fit`, or its own public scoring methods.

    Examples
    --------
    >>> from milgpu.core.targets import Regression
    >>> Capabilities(weights=True).extended(targets=[Regression], batched=["C"]).batched
    frozenset({'C'})
    """

    targets: Collection[type[Target]] = (Binary, MultiClass, MultiLabel)
    weights: bool = False
    groups: bool = False
    covariates: bool = False
    coords: bool = False
    annotations: bool = True
    log_odds: bool = False
    attention: bool = False
    cuts: bool = True
    batched: Collection[str] | None = None
    same_labels: bool = True
    concurrent: bool = False
    cpu_only: bool = False
    float32: bool = False
    sparse: bool = False
    gaps: bool = False
    blocks: bool = False
    streams: bool = False
    through_fit: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.batched, str):
            raise InputError(f"batched must be a list of parameters' names, such as [{self.batched!r}]")
        if not all(isinstance(kind, type) for kind in self.targets):
            raise InputError("targets must be classes from milgpu.core.targets, such as Regression")

    def extended(
        self, targets: Iterable[type[Target]] = (), batched: Iterable[str] | None = None, **flags: bool
    ) -> "Capabilities":
        """This record with more `targets`, more `batched` parameters, and other values of some flags."""
        all_batched = self.batched if batched is None else frozenset((*(self.batched or ()), *batched))
        return replace(self, targets=(*self.targets, *targets), batched=all_batched, **flags)

    def takes(self, target: Target) -> bool:
        """Whether the learner takes labels of this kind."""
        return isinstance(target, tuple(self.targets))


@dataclass(frozen=True)
class Task:
    """One fit, as `fit_batch` sees it.

    Attributes
    ----------
    learner : Learner
        Holds the parameters, and becomes the model. It has its `target_` and its `scaler_` already.
    train : ndarray of shape (n,)
        The indices of the training bags, among the bags that `fit_batch` gets.
    weights : ndarray of shape (n,) or None
    y : ndarray of shape (n, ...)
        The codes of the training bags' labels: 0 or 1; for regression the numbers, in their own units; for survival a
        column of events and one of times.
    groups : ndarray of shape (n,) or None
        Bags of one group must stay on one side of any split that the learner makes.
    validation : bool ndarray of shape (n,) or None
        The training bags that the user has set aside to stop early.
    name : str
        Follows the tags of this fit's curves in TensorBoard.
    folds : int ndarray of shape (n,) or None
    n_folds : int
        As in `Job`.
    """

    learner: Any
    train: np.ndarray
    weights: np.ndarray | None
    y: np.ndarray
    groups: np.ndarray | None = None
    validation: np.ndarray | None = None
    name: str = ""
    folds: np.ndarray | None = None
    n_folds: int = 0

    def codes(self, bags: Bags, others: np.ndarray | None = None) -> np.ndarray:
        """This task's code for each bag, of shape (bags, ...). A held-out bag has that in `others`, or else 0."""
        codes = np.zeros((len(bags), *self.y.shape[1:]), self.y.dtype) if others is None else others.copy()
        codes[self.train] = self.y
        return codes

    def counts(self, bags: Bags) -> np.ndarray:
        """How much each bag counts, of shape (bags,): its weight, 1 if there are none, and 0 if it is held out."""
        return np.bincount(self.train, self.weights, minlength=len(bags)).astype(np.float64)


@dataclass(frozen=True)
class Solution:
    """What `fit_batch` found for one task.

    Attributes
    ----------
    bag_scores : ndarray of shape (bags,), optional
        Of all the bags, the held-out ones included. With these, a search needs no model of a candidate that loses.
    finish : callable, optional
        Sets the fitted attributes of the task's learner, if `fit_batch` has not. It is called only if the model is
        wanted.
    """

    bag_scores: np.ndarray | None = None
    finish: Callable[[], None] | None = None


def checked_solutions(solutions: Iterable[Any], bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
    """What `fit_batch` returned, unless it is of the wrong kind or shape, which raises an `InputError`."""
    solutions = list(solutions or ())
    method = f"{type(tasks[0].learner).__name__}.fit_batch"
    if len(solutions) != len(tasks) or not all(isinstance(own, Solution) for own in solutions):
        raise InputError(f"{method} must return a Solution for each of its {len(tasks)} tasks")
    for scores in (own.bag_scores for own in solutions if own.bag_scores is not None):
        if not isinstance(scores, np.ndarray) or scores.shape != (len(bags),):
            raise InputError(f"{method} must give each Solution a NumPy array of a score for each of {len(bags)} bags")
    return solutions


def shared_codes(bags: Bags, tasks: Sequence[Task]) -> np.ndarray:
    """The code of each bag that some task trains on, and 0 for the others. Where tasks disagree, the last one's."""
    codes = tasks[0].codes(bags)
    for task in tasks[1:]:
        codes[task.train] = task.y
    return codes


def solved_in_groups(
    tasks: Sequence[Task],
    keys: Iterable[Hashable],
    solve: Callable[[list[Task]], Iterable[Solution]],
    keys_at_once: int = 1,
) -> list[Solution]:
    """Give `solve` the tasks that have one key, or one of a few keys, and put its solutions in the tasks' order."""
    keys = list(keys)
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    groups: dict[int, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(numbers[key] // keys_at_once, []).append(index)
    solutions: dict[int, Solution] = {}
    for indices in groups.values():
        solutions.update(zip(indices, solve([tasks[index] for index in indices]), strict=True))
    return [solutions[index] for index in range(len(tasks))]
