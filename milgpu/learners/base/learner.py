"""What dense and streaming learners share: their first parameters, the loop over jobs, and matching new features."""

import inspect
from abc import ABCMeta
from collections.abc import Iterable, Iterator
from dataclasses import field
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from milgpu.core.bags import Bags, BagsLike
from milgpu.core.parameters import parameter, with_parameters
from milgpu.core.rules import one_of
from milgpu.core.targets import NAMES
from milgpu.data.matching import is_first_look
from milgpu.fitting.jobs import Fit, Job, refuse_weights
from milgpu.fitting.pool import Pool, Prepared, by_pool
from milgpu.learners.base.constancy import warn_if_constant
from milgpu.learners.base.cutting import CutClassifier
from milgpu.preprocessing.covariates import CovariateScaler
from milgpu.preprocessing.drift import TrainingBags, warn_if_strange
from milgpu.preprocessing.scaling import Scaler
from milgpu.runtime import monitor
from milgpu.runtime.device import resolve_device
from milgpu.runtime.errors import InputError


@with_parameters
class BaseLearner(CutClassifier, metaclass=ABCMeta):
    """The parent of `Learner`, which holds all its bags in memory, and of `DeepLearner`, which streams them.

    A learner takes bag weights if its `_fit` has an argument `sample_weight`, and groups if it has `groups`.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
        `[negative, positive]`; more than two classes are sorted.
    n_features_in_ : int
    scaler_ : Scaler
        Fills gaps, and scales the features.
    schema_ : Schema
        What was known of the training bags' features, such as their names.
    covariate_scaler_ : CovariateScaler
        Only if the training bags had covariates.
    training_bags_ : TrainingBags
        Their sizes, and a hash of each. New bags are compared with them.
    """

    scale: str | None = parameter(
        default="auto",
        allowed=one_of("auto", "auto_minmax", "standard", "minmax", "robust", None),
        help="How the features are scaled. The scaler is fitted to the training instances, and kept with the model. "
        '"auto" standardises them, but first tames heavy tails and stray values such as -9999, and leaves sparse '
        'weights alone. "auto_minmax" is "minmax" without the stray values. '
        '"robust" takes the median and the interquartile range, and clips extreme values.',
    )
    target: str | None = parameter(
        default=None,
        allowed=one_of(None, *NAMES),
        help='The kind of label: "classes", "multilabel", "regression" or "survival". None takes the kind that the '
        "bags were read with, and else classes.",
    )
    positive: Any = parameter(default=None, help="The label of the positive class, where the labels do not say.")
    device: str | torch.device = parameter(
        default="auto", help='"auto" (CUDA if there is one), "cpu", "cuda" or "cuda:N".'
    )
    n_features_in_: int = field(init=False)
    scaler_: Scaler = field(init=False)
    covariate_scaler_: CovariateScaler = field(init=False)
    training_bags_: TrainingBags = field(init=False)

    _takes_covariates: ClassVar[bool] = False

    def _working_device(self) -> torch.device:
        return resolve_device(self.device)

    def _idle_parameters(self) -> tuple[str, ...]:
        return self._at_default(target=None)

    def _fit_covariate_scaler(self, bags: Bags) -> None:
        """Set `covariate_scaler_`, if the bags have covariates."""
        if bags.covariates is None:
            return
        if not self._takes_covariates:
            raise InputError(
                f"{type(self).__name__} does not take covariates; leave them out, or use milr, summary_forest, auto "
                "or a deep learner such as abmil"
            )
        self.covariate_scaler_ = CovariateScaler.fit(bags.covariates, self.scale)

    def _check_patches(self, bags: Bags) -> None:
        """Refuse raw patches, unless the learner has an encoder for them."""
        if bags.schema.patch_shape and getattr(self, "encoder", None) is None:
            raise InputError(
                "bags of raw patches need a deep learner with an encoder=; for any other, make features with "
                "milgpu.data.from_images, or give each bag the shape (instances, features)"
            )

    def _covariate_scaler(self) -> CovariateScaler | None:
        return vars(self).get("covariate_scaler_")

    def _fit_preprocessing(self, bags: Bags) -> tuple[Scaler, Bags]:
        """A scaler fitted to these bags, and the bags as `_fit` takes them. Only `scale` and `device` matter."""
        raise NotImplementedError

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        """Learn from preprocessed bags and their labels' codes, of shape (bags,).

        Fitted state ends in `_` and lives on the host.
        """
        raise NotImplementedError

    @classmethod
    def _by_pool(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[list[Job]]:
        return by_pool(cls._with_usable_weights(bags, job) for job in jobs)

    @classmethod
    def _fit_in_turn(cls, bags: Bags, jobs: list[Job]) -> Iterator[Fit]:
        """Fit the jobs of one pool, one after another."""
        pool = Pool(bags, jobs[0])
        for job in jobs:
            if job.learner._is_inner_fold:  # it is fitted when it is asked for, so that its failure stops no other job
                yield Fit(bags, partial(_fitted_alone, pool, job))
            else:
                yield Fit.of(bags, _fitted_alone(pool, job), job.train)

    def _fit_prepared(self, prepared: Prepared) -> None:
        self._fit(prepared.bags.take(prepared.task.train), prepared.y, **self._fit_arguments(prepared.job))

    def _check_scores(self, bags: Bags, train: np.ndarray) -> None:
        """Warn if the fitted model gives all of `bags[train]` one score."""
        if type(self).__module__.startswith("milgpu."):  # a user's class may not be ready to score until `fit` returns
            warn_if_constant(self, bags, train)

    def _fit_arguments(self, job: Job) -> dict[str, np.ndarray | None]:
        """Whatever else the job knows of its bags that `_fit` asks for by name."""
        known = {"sample_weight": job.weights, "groups": job.groups, "validation": job.validation}
        return {name: values for name, values in known.items() if self._fit_takes(name)}

    @classmethod
    def _fit_takes(cls, argument: str) -> bool:
        return argument in inspect.signature(cls._fit).parameters

    @classmethod
    def _with_usable_weights(cls, bags: Bags, job: Job) -> Job:
        """A bag of weight 0 is left out of the training bags, so that it has no effect at all."""
        if job.weights is None:
            return job
        if not cls._fit_takes("sample_weight"):
            refuse_weights(job.learner)
        return job.without_weightless(bags)

    def _matched(self, bags: BagsLike) -> Bags:
        """New bags with the features of the training bags. Where both name their features, they are matched by name.

        It warns if they are far unlike the training bags.
        """
        bags = super()._matched(bags)
        shapes = (bags.schema.patch_shape, self.schema_.patch_shape)
        if all(shapes) and shapes[0] != shapes[1]:
            raise InputError(f"these patches have the shape {shapes[0]}, but the model's had {shapes[1]}")
        if bags.n_features != self.n_features_in_:
            raise InputError(f"these bags have {bags.n_features} features, but the model has {self.n_features_in_}")
        if is_first_look(bags):
            warn_if_strange(self, bags)
        return bags


def _fitted_alone(pool: Pool, job: Job) -> BaseLearner:
    # A fit may need gradients, whatever the caller has turned off.
    with torch.inference_mode(False), monitor.section(job.name):
        prepared = pool.prepare(job)
        prepared.task.learner._fit_prepared(prepared)
    return prepared.task.learner
