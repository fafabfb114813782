"""Choosing a learner's parameters by cross-validation on bag labels."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import rankdata
from sklearn.utils.metaestimators import available_if

from milgpu.core.bags import BagsLike, as_bags
from milgpu.core.labels import as_labels, encode
from milgpu.core.splits import CV, make_splits
from milgpu.core.targets import bag_metric
from milgpu.learners.base import BagClassifier
from milgpu.learners.wrapper import Wrapper, fit_copy
from milgpu.runtime.errors import InputError


class BagSearchCV(Wrapper):
    """Scores every candidate on every fold, in one batch where the learner can, and refits the best on all bags.

    Parameters
    ----------
    estimator : a learner.
    candidates : dicts of its parameters, such as scikit-learn's `ParameterGrid` or `ParameterSampler` give.
    cv : a number of stratified folds, a list of (train, test) bag indices, or a scikit-learn splitter.
    metric : a bag metric. The highest mean over the folds wins, and the earliest candidate on a tie.
    repeats, random_state : how often the folds are drawn, and their seed.

    Attributes
    ----------
    best_estimator_, best_params_, best_score_, best_index_, cv_results_ : as in scikit-learn's `GridSearchCV`.
    """

    def __init__(
        self,
        estimator: BagClassifier,
        candidates: Iterable[Mapping[str, Any]],
        cv: CV = 5,
        metric: str = "bag_auc",
        *,
        repeats: int = 1,
        random_state: int | None = 0,
    ) -> None:
        self.estimator, self.metric, self.repeats, self.random_state = estimator, metric, repeats, random_state
        # A generator could be neither cloned nor used twice.
        self.candidates = list(candidates) if isinstance(candidates, Iterator) else candidates
        self.cv = list(cv) if isinstance(cv, Iterator) else cv

    def fit(self, bags: BagsLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Bags of one group stay in one fold."""
        self._forget()
        metric, candidates, bags = bag_metric(self.metric), list(self.candidates), as_bags(bags)
        if not candidates or not all(isinstance(candidate, Mapping) for candidate in candidates):
            raise InputError("candidates must be one or more dicts of parameters; for a grid, use ParameterGrid(grid)")
        labels = as_labels(y, bags.ids)
        truth = encode(labels, self.classes_of(bags, labels))
        splits = make_splits(self.cv, labels, groups, self.repeats, self.random_state)
        held_out = self.estimator.held_out_scores(bags, labels, candidates, splits)
        table = np.array(
            [[metric(truth[test], s) for (_, test), s in zip(splits, row, strict=True)] for row in held_out]
        )
        if np.isnan(table).all(1).any():
            raise InputError(f"{self.metric} is undefined on every fold, since each lacks a class; use fewer folds")
        means = np.nanmean(table, 1)
        ranks = rankdata(-means.round(12), method="min").astype(np.int64)
        self.cv_results_ = {
            "params": [dict(candidate) for candidate in candidates],
            **{f"split{fold}_test_score": column for fold, column in enumerate(table.T)},
            "mean_test_score": means,
            "std_test_score": np.nanstd(table, 1),
            "rank_test_score": ranks,
        }
        self.best_index_ = int(ranks.argmin())
        self.best_params_, self.best_score_ = dict(candidates[self.best_index_]), float(means[self.best_index_])
        self.best_estimator_ = fit_copy(self.estimator.with_params(self.best_params_), bags, labels, groups=groups)
        self.classes_ = self.best_estimator_.classes_
        return self

    @property
    def _inner(self) -> Any:
        return self.best_estimator_

    @available_if(lambda self: hasattr(getattr(self, "best_estimator_", self.estimator), "predict_proba"))
    def predict_proba(self, bags: BagsLike) -> np.ndarray:
        return self._fitted().predict_proba(bags)
