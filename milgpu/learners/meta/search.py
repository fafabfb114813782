"""Choosing a learner's parameters by cross-validation on bag labels."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import field
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from scipy.stats import rankdata
from sklearn.utils.metaestimators import available_if

from milgpu.core.bags import Bags, BagsLike
from milgpu.core.cuts import break_even_cut
from milgpu.core.parameters import default_values, parameter, with_parameters
from milgpu.core.rules import SEED, at_least
from milgpu.core.spaces import random_candidates
from milgpu.core.splits import CV, splits_for
from milgpu.core.targets import bag_metric, metric_for
from milgpu.fitting.cuts import binary_labels
from milgpu.fitting.jobs import Plan, fit_plans
from milgpu.learners.base import BagClassifier, Fit, Job
from milgpu.learners.base.classifier import learners_in
from milgpu.learners.meta.wrapper import CV_HELP, Wrapper, final_job
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError

DEFAULT_CANDIDATES = 20
LONGEST_TITLE = 120
OF_PREDICTIONS = ("accuracy", "balanced_accuracy", "f1", "tpr", "tnr")


@with_parameters
class BagSearchCV(Wrapper):
    """Scores every candidate on every fold, in one batch where the learner can, and refits the best on all bags.

    It is a learner itself, so `cross_validate` of it is a nested search. So that the folds can share their kernel
    matrices, the scaler and `gamma="scale"` are fitted once, on all the bags that the search is given.

    Only the winner fits its cuts. For a metric that depends on a cut, such as accuracy, a candidate that would have one
    is measured at the cut that calls as many of each fold's bags positive as there are.

    Attributes
    ----------
    best_estimator_ : BagClassifier
        The best candidate, fitted to all the bags.
    best_params_ : dict
    best_score_ : float
        Its mean over the folds.
    best_index_ : int
    cv_results_ : dict of arrays of shape (candidates,)
        As in scikit-learn's `GridSearchCV`.

    Examples
    --------
    >>> import milgpu
    >>> data = milgpu.fetch("digits")[:60]
    >>> sorted(BagSearchCV(milgpu.learners.SIL()).fit(data.bags, data.labels).best_params_)
    ['C', 'gamma']
    """

    estimator: BagClassifier = parameter(kw_only=False, help="The learner whose parameters are searched.")
    candidates: Iterable[Mapping[str, Any]] | int | None = parameter(
        default=None,
        kw_only=False,
        help="Dicts of its parameters, such as scikit-learn's `ParameterGrid` or `ParameterSampler` give. Or a number "
        "of random draws from its `search_space()`, without the parameters that are not at their defaults; None is "
        f"{DEFAULT_CANDIDATES}, as in `search=random`.",
    )
    cv: CV = parameter(default=5, kw_only=False, help=CV_HELP)
    metric: str = parameter(
        default="bag_auc",
        kw_only=False,
        help="A bag metric. The best mean over the folds wins, and the earliest candidate on a tie. For a target that "
        'has no AUC, "bag_auc" stands for its own default, "bag_r2" or "bag_c_index".',
    )
    repeats: int = parameter(default=1, allowed=at_least(1), help="How often the folds are drawn.")
    random_state: int | None = parameter(default=0, allowed=SEED, help="Draws the folds, and random candidates.")
    best_estimator_: BagClassifier = field(init=False)

    def __post_init__(self) -> None:
        # A generator could be neither cloned nor used twice.
        if isinstance(self.candidates, Iterator):
            self.candidates = list(self.candidates)
        if isinstance(self.cv, Iterator):
            self.cv = list(self.cv)

    @classmethod
    def _fit_jobs(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
        """The inner jobs of all the searches reach the learner as one batch, and their refits as another.

        Both are taken as they are needed. So with a learner that fits one job at a time, a search ends before the
        next begins.
        """
        refits = fit_plans(bags, (job.new_model()._plan(bags, job) for job in jobs))
        return fit_plans(bags, refits)

    def _plan(self, bags: Bags, job: Job) -> Plan[Plan[Fit]]:
        """The inner jobs, whose result is the plan of the winner's refit."""
        search = _Search(self, bags, job)
        self._refuse_seen(bags, job.train)

        def refit(inner_fits: Iterator[Fit]) -> Plan[Fit]:
            self._choose(search, search.measure(inner_fits))
            winner = self.estimator.with_params(self.best_params_)
            return Plan([final_job(job, winner)], partial(self._take_refit, bags))

        return Plan(search.inner_jobs(), refit)

    def _choose(self, search: "_Search", table: np.ndarray) -> None:
        """Note the results and the winner, given the metric, of shape (candidates, folds)."""
        if np.isnan(table).all(1).any():
            raise InputError(
                f"{self.metric} is undefined on every fold, since each lacks a class or an event; use fewer folds"
            )
        means = np.nanmean(table, 1)
        unit = np.abs(means).min() if self.metric in ("bag_rmse", "bag_mae") else 1.0  # which may be tiny
        merits = search.metric.oriented(means / (unit or 1.0))
        ranks = rankdata(-merits.round(12), method="min").astype(np.int64)
        self.cv_results_ = {
            "params": search.candidates,
            **{f"split{fold}_test_score": column for fold, column in enumerate(table.T)},
            "mean_test_score": means,
            "std_test_score": np.nanstd(table, 1),
            "rank_test_score": ranks,
        }
        self.best_index_ = int(ranks.argmin())
        self.best_params_ = dict(search.candidates[self.best_index_])
        self.best_score_ = float(means[self.best_index_])

    def _take_refit(self, bags: Bags, fits: Iterator[Fit]) -> Fit:
        self.best_estimator_ = next(fits).model
        self._take_target(self.best_estimator_.target_)
        return Fit.of(bags, self)

    def _refuse_seen(self, bags: Bags, held_out: np.ndarray) -> None:
        candidates = self._listed_candidates()
        if not any("init_from" in key or any(learners_in(own[key])) for own in candidates for key in own):
            candidates = candidates[:1]  # which then speaks for all
        for candidate in candidates:
            self.estimator.with_params(candidate)._refuse_seen(bags, held_out)

    def _working_device(self) -> torch.device | None:
        """None if a candidate brings another learner, which may expect the bags where the user had them."""
        if not (self.__sklearn_is_fitted__() or self.candidates is None or isinstance(self.candidates, Integral)):
            keys = {key.rpartition("__")[2] for candidate in self._listed_candidates() for key in candidate}
            if keys & {"estimator", "portfolio"}:
                return None
        return super()._working_device()

    def _listed_candidates(self) -> list[dict[str, Any]]:
        given: Any = DEFAULT_CANDIDATES if self.candidates is None else self.candidates
        if isinstance(given, Integral):
            space = unset_space(self.estimator)
            is_all_set = not space and self.estimator.search_space()
            return [{}] if is_all_set else random_candidates(space, int(given), self.random_state)
        candidates = list(given) if isinstance(given, Iterable) else []
        if not candidates or not all(isinstance(candidate, Mapping) for candidate in candidates):
            raise InputError("candidates must be one or more dicts of parameters; for a grid, use ParameterGrid(grid)")
        return [dict(candidate) for candidate in candidates]

    @property
    def _inner(self) -> Any:
        return self.best_estimator_

    def _stored_as(self) -> BagClassifier:
        return self.best_estimator_ if self.__sklearn_is_fitted__() else self.estimator

    def _log_odds(self, bag_scores: np.ndarray) -> np.ndarray | None:
        return self.best_estimator_._log_odds(bag_scores)

    @available_if(lambda self: hasattr(self._stored_as(), "predict_proba"))
    def predict_proba(self, bags: BagsLike) -> np.ndarray:
        """The best learner's probabilities, of shape (bags, classes)."""
        return self._fitted().predict_proba(bags)


class _Search:
    """One job of a `BagSearchCV`: its folds and its candidates, and how they are measured."""

    def __init__(self, model: BagSearchCV, bags: Bags, job: Job) -> None:
        self.job = job
        self.estimator = model.estimator
        target = model.target_of(bags, job.labels)
        self.metric = bag_metric(metric_for(target, model.metric), target.all_metrics)
        self.candidates = model._listed_candidates()
        self.truth = target.encode(job.labels)
        depends_on_cut = target.has_probabilities and model.metric.removeprefix("bag_") in OF_PREDICTIONS
        self.labels = binary_labels(target, job.labels) if depends_on_cut else None
        self.splits = splits_for(target, model.cv, job.labels, job.groups, model.repeats, model.random_state)

    def inner_jobs(self) -> list[Job]:
        uncut = self.estimator.without_cuts()
        variants = [uncut.with_params(candidate) for candidate in self.candidates]
        for variant in variants:
            variant._check_params()  # before any of them has been fitted
        return self.job.inner_jobs(variants, self.splits, titles=list(map(_title, self.candidates)))

    def measure(self, inner_fits: Iterator[Fit]) -> np.ndarray:
        """The metric, of shape (candidates, folds)."""
        table = np.empty((len(self.candidates), len(self.splits)))
        with monitor.progress("inner fits", table.size) as advance:
            for row, candidate in zip(table, self.candidates, strict=True):
                is_cut = self.labels is not None and _fits_cuts(self.estimator.with_params(candidate))
                for fold, (_, test) in enumerate(self.splits):
                    row[fold] = self._held_out_metric(next(inner_fits), test, is_cut)
                    advance(1)
        return table

    def _held_out_metric(self, fit: Fit, test: np.ndarray, is_cut: bool) -> float:
        weights = self.job.weights
        if weights is not None:
            test = test[weights[test] > 0]
            weights = weights[test]
        if not len(test):
            return np.nan
        scores = fit.bag_scores(self.job.train[test])
        if self.metric.of_probabilities:  # only then is the model put together
            scores = fit.model._for_metric(self.metric, scores)
        elif is_cut and self.labels is not None:
            columns = zip(scores.reshape(len(test), -1).T, self.labels[test].T, strict=True)
            scores = scores - [break_even_cut(own, labels, self.job.counts[test]) for own, labels in columns]
        return self.metric(self.truth[test], scores, weights)


def unset_space(learner: BagClassifier) -> dict[str, Any]:
    """A learner's `search_space()`, without the parameters that have been given other values than their defaults."""
    parameters = learner.get_params()
    space = {}
    for key, values in learner.search_space().items():
        owner, _, name = key.rpartition("__")
        defaults = default_values(type(parameters.get(owner) if owner else learner)) if key in parameters else {}
        if name not in defaults or np.array_equal(parameters[key], defaults[name]):
            space[key] = values
    return space


def _title(candidate: Mapping[str, Any]) -> str:
    """A candidate's settings, for the tags of its curves."""
    shown = (
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}" for name, value in candidate.items()
    )
    return "".join(",".join(shown).replace("/", "_").split())[:LONGEST_TITLE]


def _fits_cuts(learner: BagClassifier) -> bool:
    parts = (learner, *learner.get_params().values())
    return any(part._wants_cuts() for part in parts if isinstance(part, BagClassifier))
