"""How annotations reach a learner that knows only bags.

Each annotated instance becomes a bag of one, with the annotation as its label. An instance that is known to be
negative is also taken out of its positive bag, so that it cannot serve as that bag's witness. A bag of one shares the
weight, the group and the folds of the bag that it comes from, so it is held out whenever that bag is.
"""

import warnings
from dataclasses import replace

import numpy as np

from milgpu.core.annotations import STANDS_ALONE, without_annotations
from milgpu.core.bags import Bags
from milgpu.fitting.protocol import Task
from milgpu.runtime.errors import DataWarning, InputError, listed

CONTRADICTED = (
    "the annotations contradict the label of bag {}, since a bag is positive just if one of its instances is. Only the "
    "annotated instances of such a bag are trained on; correct its label, or those annotations"
)


class Annotated:
    """The bags that annotations add to a pool. They come after the pool's own, which stay whole and in their places.

    Parameters
    ----------
    bags : Bags
        Those of the pool.
    annotations : ndarray of shape (instances,)

    Attributes
    ----------
    owners : ndarray of shape (annotated instances,)
        The bag of each annotated instance.
    shortened : ndarray
        The bags that have negative instances and others. Each is added once more without the negative ones.
    """

    def __init__(self, bags: Bags, annotations: np.ndarray) -> None:
        self.bags = bags
        self.rows = np.flatnonzero(~np.isnan(annotations))
        self.labels = annotations[self.rows].astype(np.int64)
        self.owners = np.searchsorted(bags.starts, self.rows, "right") - 1
        self.n_negative = np.bincount(self.owners[self.labels == 0], minlength=len(bags))
        self.shortened = np.flatnonzero((self.n_negative > 0) & (self.n_negative < bags.sizes))

    def __len__(self) -> int:
        """The number of bags, with those that are added."""
        return len(self.bags) + len(self.shortened) + len(self.rows)

    def extended(self, preprocessed: Bags) -> Bags:
        """The pool's bags as a learner takes them, then the shortened bags, and then the bags of one."""
        bags = self.bags
        kept_rows = np.setdiff1d(bags.rows_of(self.shortened), self.rows[self.labels == 0], assume_unique=True)
        rows = np.concatenate([np.arange(bags.n_instances), kept_rows, self.rows])
        sizes = np.concatenate([bags.sizes, (bags.sizes - self.n_negative)[self.shortened], np.ones_like(self.rows)])
        stands_alone = np.arange(len(rows)) >= len(rows) - len(self.rows)
        extended = without_annotations(preprocessed).parts(rows, sizes)
        return extended.with_instance_attrs(**{STANDS_ALONE: stands_alone})

    def task(self, task: Task) -> Task:
        """A task on the pool's own bags, as one on the `extended` bags."""
        place = np.full(len(self.bags), -1)  # of each bag in the task
        place[task.train] = np.arange(len(task.train))
        taken = np.flatnonzero(place[self.owners] >= 0)
        if not len(taken):
            return task
        owners = place[self.owners[taken]]
        is_positive = task.y == 1
        train = task.train.copy()
        is_shortened = is_positive & np.isin(train, self.shortened)
        train[is_shortened] = len(self.bags) + np.searchsorted(self.shortened, train[is_shortened])
        kept = self._uncontradicted(task)

        sources = np.concatenate([kept, owners])
        groups = task.train if task.groups is None else task.groups
        shared = {"weights": task.weights, "groups": groups, "validation": task.validation, "folds": task.folds}
        return replace(
            task,
            train=np.concatenate([train[kept], len(self.bags) + len(self.shortened) + taken]),
            y=np.concatenate([task.y[kept], self.labels[taken]]),
            **{name: values[sources] for name, values in shared.items() if values is not None},
        )

    def _uncontradicted(self, task: Task) -> np.ndarray:
        """The places in a task of the bags whose labels its annotations leave possible. Any others are warned of."""
        has_positive = np.isin(task.train, self.owners[self.labels == 1])
        is_all_negative = (self.n_negative == self.bags.sizes)[task.train]
        is_contradicted = np.where(task.y == 1, is_all_negative, has_positive)
        if len(np.unique(task.y[~is_contradicted])) < 2:
            raise InputError("the annotations contradict the labels of all the bags of a class; 1 must mean positive")
        if is_contradicted.any():
            warnings.warn(CONTRADICTED.format(listed(self.bags.ids[task.train[is_contradicted]])), DataWarning, 2)
        return np.flatnonzero(~is_contradicted)
