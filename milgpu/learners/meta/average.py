"""Several fitted models as one."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.metaestimators import available_if

from milgpu.core.bags import Bags, BagsLike
from milgpu.core.targets import Target
from milgpu.fitting.cuts import Scores
from milgpu.learners.base import Fit, Job
from milgpu.learners.base.classifier import BagClassifier, Part, check_classifier
from milgpu.learners.meta.wrapper import MetaLearner, scores_at
from milgpu.runtime.errors import DataWarning, InputError, listed
from milgpu.storage.modelfile import NotStorableError

FITTED_ALREADY = "Averaged holds models that are fitted already; to fit several together, use Auto"


class Averaged(MetaLearner):
    """The mean of some fitted models' scores, such as those of the folds of a cross-validation. It needs no `fit`.

    It has probabilities if all the models do: those of their mean log odds. To weigh learners of different kinds, use
    `Auto(portfolio=...)`.

    Parameters
    ----------
    models : sequence of BagClassifier
        With the same features, and the same classes or kind of target.

    Examples
    --------
    >>> import milgpu
    >>> data = milgpu.fetch("digits")
    >>> result = milgpu.cross_validate(milgpu.learners.MILR(), data[:120], 3, keep_models=True)
    >>> Averaged([fold.model for fold in result.folds]).predict_proba(data.bags[120:]).shape
    (58, 2)
    """

    def __init__(self, models: Sequence[BagClassifier]) -> None:
        self.models = [models] if isinstance(models, BagClassifier) else list(models)
        if not self.models:
            raise InputError("there is no model to average")
        for model in self.models:
            check_classifier(model)._check_fitted()
        first, *others = self.models
        for number, other in enumerate(others, 2):
            _check_alike(first, other, number)
        self.schema_ = first.schema_
        self.n_features_in_ = first.n_features_in_
        self._take_target(first.target_)
        kinds = sorted({_kind(model) for model in self.models})
        if len(kinds) > 1 and not self._share_a_scale():
            message = f"the scores of {listed(kinds)} differ in scale, so the widest will rule their mean"
            remedy = "; train them with calibration=sigmoid" if self.target_.has_probabilities else ""
            warnings.warn(message + remedy, DataWarning, stacklevel=2)

    def fit(self, *_: Any, **__: Any) -> Self:
        """Refuse, since the models are fitted already."""
        raise InputError(FITTED_ALREADY)

    @classmethod
    def _fit_jobs(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
        raise InputError(FITTED_ALREADY)

    def _working_device(self) -> torch.device | None:
        devices = {model._staging_device() for model in self.models}
        return devices.pop() if len(devices) == 1 else None

    def _stored_as(self) -> Self:
        raise NotStorableError("an Averaged is not saved as one file; save each model, and give predict their folder")

    def _uncut_scores(self, bags: Bags, levels: Sequence[str]) -> Scores:
        totals = scores_at(self.models[0], bags, levels)
        for model in self.models[1:]:
            own = scores_at(model, bags, levels)
            shared = [kind for kind in totals if kind in own and own[kind].shape == totals[kind].shape]
            totals = {kind: totals[kind] + own[kind] for kind in shared}
        return {kind: total / len(self.models) for kind, total in totals.items()}

    def _parts(self, column: int) -> list[Part]:
        return [Part(1 / len(self.models), model, column) for model in self.models]

    @available_if(lambda self: all(hasattr(model, "predict_proba") for model in self.models))
    def predict_proba(self, bags: BagsLike) -> np.ndarray:
        """Probabilities of shape (bags, classes), in the order of `classes_`; or one for each of several labels."""
        log_odds = self._log_odds(self.decision_function(bags))
        if log_odds is None:
            raise InputError("these models' scores are not all log odds, so their mean has no probabilities")
        return self.target_.probabilities(log_odds)

    def _log_odds(self, bag_scores: np.ndarray) -> np.ndarray | None:
        # Each model's log odds are its scores plus a constant.
        by_model = [model._log_odds(bag_scores) for model in self.models]
        known = [log_odds for log_odds in by_model if log_odds is not None]
        return np.mean(known, 0) if len(known) == len(by_model) else None

    def _share_a_scale(self) -> bool:
        """Whether all the scores are log odds, or in the labels' own units."""
        if self.target_.has_probabilities:
            return self._log_odds(np.zeros(1)) is not None
        return self.target_.pools_folds


def _kind(model: BagClassifier) -> str:
    """The name of the learner inside any wrappers."""
    inner = getattr(model, "_inner", None)
    return type(model).__name__ if inner is None else _kind(inner)


def _check_alike(first: BagClassifier, other: BagClassifier, number: int) -> None:
    ours = _predicted(first.target_)
    theirs = _predicted(other.target_)
    if ours != theirs:
        raise InputError(f"models 1 and {number} cannot be averaged: one predicts {ours}, and the other {theirs}")
    odd = set(first.schema_.names or ()) ^ set(other.schema_.names or ())
    if odd or first.n_features_in_ != other.n_features_in_:
        which = f", such as {listed(sorted(odd))}" if odd else ""
        raise InputError(f"models 1 and {number} cannot be averaged: they were trained on different features{which}")


def _predicted(target: Target) -> str:
    return str(target.output_names) if target.is_categorical else target.in_words()
