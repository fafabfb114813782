"""Classifiers of single instances that the wrappers use by default, and that a model file can hold."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from milgpu.core.rules import NUMBER, POSITIVE, Rule, one_of
from milgpu.runtime.errors import InputError

CONFIDENCE = one_of(None) | Rule("a number above 0 and at most 0.5", lambda v: NUMBER.holds(v) and 0 < v <= 0.5)


class Tree(ClassifierMixin, BaseEstimator):
    """
    Attributes
    ----------
    feature_, threshold_, children_, counts_ : for each node, its cut (feature -1 at a leaf), the nodes below it, and
        the weight of each class.
    """

    def _grow(self, x: np.ndarray, y: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, ...]:
        raise NotImplementedError

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        x, labels = validate_data(self, X, y, dtype=np.float64, order="C")
        check_classification_targets(labels)
        w = np.ones(len(x)) if sample_weight is None else np.asarray(sample_weight, dtype=np.float64)
        if w.shape != labels.shape or not np.isfinite(w).all() or (w < 0).any() or not w.any():
            raise InputError(f"sample_weight must be {len(x)} finite numbers from 0, not all of them zero")
        self.classes_, codes = np.unique(labels, return_inverse=True)
        self.feature_, self.threshold_, self.children_, self.counts_ = self._grow(x[w > 0], codes[w > 0], w[w > 0])
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """The classes' shares of the weight in each row's leaf."""
        from milgpu.solvers.c45 import leaves

        check_is_fitted(self)
        x = validate_data(self, X, dtype=np.float64, reset=False)
        counts = self.counts_[leaves(x, self.feature_, self.threshold_, self.children_)]
        return counts / counts.sum(1, keepdims=True)

    def predict(self, X: ArrayLike) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


class C45(Tree):
    """A C4.5 tree, as Weka's J48 grows it on numeric features: gain ratio, error-based pruning, subtree raising.

    Parameters
    ----------
    confidence : of the pruning; lower prunes more, and None not at all.
    min_weight : on either side of a cut.
    """

    def __init__(self, confidence: float | None = 0.25, min_weight: float = 2.0) -> None:
        self.confidence, self.min_weight = confidence, min_weight

    def _grow(self, x: np.ndarray, y: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, ...]:
        from milgpu.solvers.c45 import c45

        CONFIDENCE.check("confidence", self.confidence)
        POSITIVE.check("min_weight", self.min_weight)
        return c45(x, y, w, len(self.classes_), self.min_weight, self.confidence)


class Stump(Tree):
    """The one cut that leaves the least entropy; the first such, on a tie."""

    def _grow(self, x: np.ndarray, y: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, ...]:
        from milgpu.solvers.c45 import stump

        return stump(x, y, w, len(self.classes_))
