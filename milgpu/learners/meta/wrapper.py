"""The bases of the classifiers that fit other learners, and answer with them."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field, replace
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import torch
from sklearn.base import clone
from sklearn.utils.metaestimators import available_if

from milgpu.core.bags import Bags, BagsLike
from milgpu.core.rules import SEED
from milgpu.core.schema import Schema
from milgpu.core.splits import CV, Split
from milgpu.core.targets import Binary, Target
from milgpu.fitting.cuts import Scores
from milgpu.fitting.jobs import Plan, fit_plans
from milgpu.learners.base import BagClassifier, Capabilities, Fit, Job, fit_jobs, parameter, with_parameters
from milgpu.learners.base.classifier import Part, check_classifier

DEFAULT_FOLDS = 5
CV_HELP = "A number of stratified folds, a list of (train, test) bag indices, or a scikit-learn splitter."


class MetaLearner(BagClassifier):
    """A classifier that is made of other learners. A subclass defines `_plan` and `_uncut_scores`."""

    capabilities = Capabilities(targets=(Binary,), weights=True)

    @classmethod
    def _fit_jobs(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
        return fit_plans(bags, (job.new_model()._plan(bags, job) for job in jobs))

    def _plan(self, bags: Bags, job: Job) -> Plan[Any]:
        """The jobs of the learners inside, and the way from their fits to this model's."""
        raise NotImplementedError


class Wrapper(MetaLearner):
    """Holds an unfitted `estimator`. A subclass defines `_inner`, the fitted learner that answers for it."""

    estimator: BagClassifier

    @property
    def _inner(self) -> Any:
        raise NotImplementedError

    def _fitted(self) -> Any:
        self._check_fitted()
        return self._inner

    @property
    def n_features_in_(self) -> int:  # type: ignore[override]
        """That of the fitted learner."""
        return self._fitted().n_features_in_

    @property
    def schema_(self) -> Schema:  # type: ignore[override]
        """That of the fitted learner."""
        return self._fitted().schema_

    def _embeds(self) -> bool:
        """Whether one network answers for it."""
        return hasattr(self.estimator, "embed")

    @available_if(lambda self: self._embeds())
    def embed(self, bags: BagsLike) -> np.ndarray:
        """The fitted network's embeddings of some bags, of shape (bags, width)."""
        return self._fitted().embed(bags)

    @available_if(lambda self: self._embeds())
    def embed_instances(self, bags: BagsLike) -> np.ndarray:
        """Those of their instances, of shape (instances, width)."""
        return self._fitted().embed_instances(bags)

    def _working_device(self) -> torch.device | None:
        inner = self._fitted() if self.__sklearn_is_fitted__() else self.estimator
        return check_classifier(inner)._staging_device()

    def _requested_target(self) -> str | None:
        return check_classifier(self.estimator)._requested_target()

    def target_of(self, bags: Bags, labels: np.ndarray) -> Target:
        return check_classifier(self.estimator).target_of(bags, labels)

    def search_space(self) -> dict[str, Any]:
        return {f"estimator__{name}": values for name, values in self.estimator.search_space().items()}

    def _uncut_scores(self, bags: Bags, levels: Sequence[str]) -> Scores:
        return scores_at(self._inner, bags, levels)

    def _parts(self, column: int) -> list[Part] | None:
        return [Part(1.0, self._inner, column)]


@with_parameters
class Adjusted(Wrapper):
    """A learner whose scores go through a rising curve, which is fitted to its cross-validated scores.

    A subclass defines `_splits`, `_fit_curve` and `_curve`.

    Attributes
    ----------
    estimator_ : BagClassifier
        The learner, fitted to all the bags.
    """

    estimator: BagClassifier = parameter(
        kw_only=False, help="A learner, or a search. A search runs once, and its best learner is cross-validated."
    )
    cv: CV = parameter(default=DEFAULT_FOLDS, help=CV_HELP)
    random_state: int | None = parameter(default=0, allowed=SEED, help="Draws the folds.")
    estimator_: BagClassifier = field(init=False)

    _folds_name: ClassVar[str]  # in TensorBoard
    _moves_cut = True  # its predictions can differ from the fitted learner's
    _revision = 2

    def _splits(self, target: Target, job: Job) -> list[Split]:
        """The folds, as indices into the job's training bags. Labels that have no such curve are refused."""
        raise NotImplementedError

    def _fit_curve(self, bags: Bags, job: Job, folds: list[Fit], splits: list[Split]) -> None:
        """Set the fitted attributes of the curve, given the learner's fit to each fold."""
        raise NotImplementedError

    def _curve(self, scores: np.ndarray) -> np.ndarray:
        """This model's scores, from the fitted learner's at either level."""
        raise NotImplementedError

    def _plan(self, bags: Bags, job: Job) -> Plan[Fit]:
        splits = self._splits(self.target_of(bags, job.labels), job)

        def finish(fits: Iterator[Fit]) -> Fit:
            final = next(fits).model
            self.estimator_ = getattr(final, "best_estimator_", final)
            if hasattr(final, "best_params_"):
                self.best_params_ = final.best_params_
                self._cv_results = cv_results_of(final)
            self._take_target(final.target_)
            folds = fit_jobs(bags, job.inner_jobs([clone(self.estimator_)], splits, self._folds_name))
            self._fit_curve(bags, job, list(folds), splits)
            return Fit.of(bags, self)

        return Plan([final_job(job, self.estimator.without_cuts())], finish)

    @property
    def _inner(self) -> Any:
        return self.estimator_

    def _stored_as(self) -> BagClassifier:
        return without_splitter(self)

    def _uncut_scores(self, bags: Bags, levels: Sequence[str]) -> Scores:
        scores = super()._uncut_scores(bags, levels)
        return scores | {level: self._curve(scores[level]) for level in levels}


def cv_results_of(model: BagClassifier) -> dict[str, Any] | None:
    """The `cv_results_` of a search, even from inside a calibration or a threshold, whose file does not hold them."""
    return getattr(model, "cv_results_", None) or getattr(model, "_cv_results", None)


def scores_at(model: BagClassifier, bags: Bags, levels: Sequence[str]) -> Scores:
    """The scores of a learner inside another, at one level or both."""
    if not model.capabilities.through_fit:
        return model._scores(bags, levels, compare=False)
    if len(levels) > 1:
        return model.all_scores(bags)
    (level,) = levels
    return {level: model.decision_function(bags) if level == "bag" else model.instance_scores(bags)}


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
