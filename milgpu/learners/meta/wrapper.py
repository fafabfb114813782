"""The base of the classifiers that fit another one and answer with it."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from milgpu.core.bags import Bags, BagsLike
from milgpu.core.schema import Schema
from milgpu.core.targets import Target
from milgpu.fitting.jobs import Fit, Job
from milgpu.learners.base.classifier import BagClassifier, check_classifier

DEFAULT_FOLDS = 5
CV_HELP = "A number of stratified folds, a list of (train, test) bag indices, or a scikit-learn splitter."


class Wrapper(BagClassifier):
    """Holds an unfitted `estimator`.

    A subclass defines `_fit_jobs`, which turns its jobs into jobs of the estimator, and `_inner`, the fitted learner
    that answers for it.
    """

    estimator: BagClassifier

    @classmethod
    def _fit_jobs(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
        raise NotImplementedError

    @property
    def _inner(self) -> Any:
        raise NotImplementedError

    def fit(
        self, bags: BagsLike, y: ArrayLike, groups: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Cross-validate the estimator on these bags, and fit it to all of them.

        Parameters
        ----------
        bags : Bags, or a list of arrays of shape (size, features)
        y : array of shape (bags,)
        groups : array of shape (bags,), optional
            Bags of one group stay in one fold, and on one side of a network's validation split.
        sample_weight : array of shape (bags,), optional
            They weigh the bags in every fit, and in the choice that is made from the held-out scores.

        Returns
        -------
        self
        """
        return self._fit_in_place(bags, y, groups=groups, sample_weight=sample_weight)

    def _fitted(self) -> Any:
        self._check_fitted()
        return self._inner

    @property
    def n_features_in_(self) -> int:
        """That of the fitted learner."""
        return self._fitted().n_features_in_

    @property
    def schema_(self) -> Schema:  # type: ignore[override]
        """That of the fitted learner."""
        return self._fitted().schema_

    def _working_device(self) -> torch.device | None:
        inner = self._fitted() if self.__sklearn_is_fitted__() else self.estimator
        return check_classifier(inner)._staging_device()

    def _told_target(self) -> str | None:
        return check_classifier(self.estimator)._told_target()

    def target_of(self, bags: Bags, labels: np.ndarray) -> Target:
        return check_classifier(self.estimator).target_of(bags, labels)

    def classes_of(self, bags: Bags, labels: np.ndarray) -> np.ndarray:
        return check_classifier(self.estimator).classes_of(bags, labels)

    def search_space(self) -> dict[str, Any]:
        return {f"estimator__{name}": values for name, values in self.estimator.search_space().items()}

    @property
    def _moves_cut(self) -> bool:
        """Whether its predictions can differ from the fitted learner's."""
        return type(self)._adjusted is not Wrapper._adjusted

    def _adjusted(self, scores: np.ndarray) -> np.ndarray:
        """This wrapper's scores, from the fitted learner's at either level."""
        return scores

    def decision_function(self, bags: BagsLike) -> np.ndarray:
        return self._adjusted(self._fitted().decision_function(bags))

    def instance_scores(self, bags: BagsLike) -> np.ndarray:
        return self._adjusted(self._fitted().instance_scores(bags))

    def bag_and_instance_scores(self, bags: BagsLike) -> tuple[np.ndarray, np.ndarray]:
        bag_scores, instance_scores = self._fitted().bag_and_instance_scores(bags)
        return self._adjusted(bag_scores), self._adjusted(instance_scores)

    def all_scores(self, bags: BagsLike) -> dict[str, np.ndarray]:
        scores = self._fitted().all_scores(bags)
        return scores | {level: self._adjusted(scores[level]) for level in ("bag", "instance")}


def without_splitter(learner: Any) -> Any:
    """A learner for a model file, which holds no splitter, since prediction needs none, but its number of folds."""
    if isinstance(learner.cv, Integral | list | tuple):
        return learner
    stored = copy.copy(learner)
    stored.cv = int(getattr(learner.cv, "n_splits", DEFAULT_FOLDS))
    return stored


def final_job(job: Job, learner: BagClassifier) -> Job:
    """The job that fits a wrapper's learner to all of the wrapper's training bags."""
    return replace(job, learner=learner, pool=None, validation=None)
