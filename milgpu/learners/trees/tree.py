"""Classifiers of single instances that the reductions use by default, and that a model file can hold."""

from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from milgpu.core.parameters import parameter, with_parameters
from milgpu.core.rules import NUMBER, POSITIVE, Rule, one_of
from milgpu.learners.trees.forest import LEAF, Forest
from milgpu.runtime.errors import InputError

CONFIDENCE = one_of(None) | Rule("a number above 0 and at most 0.5", lambda v: NUMBER.holds(v) and 0 < v <= 0.5)


@with_parameters
class Tree(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier that is a binary tree in plain arrays. A subclass defines `_grow`.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
    feature_, threshold_ : ndarray of shape (nodes,)
        Each node's split; the feature is -1 at a leaf.
    children_ : ndarray of shape (nodes, 2)
    counts_ : ndarray of shape (nodes, classes)
        The training weight of each class.
    """

    _rules: ClassVar[dict[str, Rule]] = {}

    def _grow(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """`feature_`, `threshold_`, `children_` and `counts_`."""
        raise NotImplementedError

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Grow the tree.

        Parameters
        ----------
        X : array of shape (rows, features)
        y : array of shape (rows,)
        sample_weight : array of shape (rows,), optional

        Returns
        -------
        self
        """
        for name, rule in self._rules.items():
            rule.check(name, getattr(self, name))
        x, labels = validate_data(self, X, y, dtype=np.float64, order="C")
        check_classification_targets(labels)
        weights = np.ones(len(x)) if sample_weight is None else np.asarray(sample_weight, dtype=np.float64)
        if weights.shape != labels.shape or not np.isfinite(weights).all() or (weights < 0).any() or not weights.any():
            raise InputError(f"sample_weight must be {len(x)} finite numbers from 0, not all of them zero")
        self.classes_, codes = np.unique(labels, return_inverse=True)
        used = weights > 0
        self.feature_, self.threshold_, self.children_, self.counts_ = self._grow(x[used], codes[used], weights[used])
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """The classes' shares of the weight in each row's leaf, of shape (rows, classes)."""
        check_is_fitted(self)
        x = validate_data(self, X, dtype=np.float64, reset=False)
        values = np.where(self.feature_ == LEAF, np.arange(len(self.feature_)), self.threshold_)
        leaf_of = Forest.of_tree(self.children_[:, 0], self.children_[:, 1], self.feature_, values, single=False)
        counts = self.counts_[leaf_of(x).astype(np.intp)]  # each leaf gives its own index
        return counts / counts.sum(1, keepdims=True)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The heaviest class in each row's leaf, of shape (rows,)."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


@with_parameters
class C45(Tree):
    """A C4.5 tree, as Weka's J48 grows it on numeric features: gain ratio, error-based pruning, subtree raising.

    References
    ----------
    Quinlan, "C4.5: programs for machine learning", Morgan Kaufmann, 1993.
    """

    confidence: float | None = parameter(
        default=0.25, kw_only=False, allowed=CONFIDENCE, help="Of the pruning. Lower prunes more, and None not at all."
    )
    min_weight: float = parameter(
        default=2.0, kw_only=False, allowed=POSITIVE, help="The least training weight on either side of a split."
    )

    def _grow(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        from milgpu.solvers.c45 import c45

        return c45(x, y, weights, len(self.classes_), self.min_weight, self.confidence)


@with_parameters
class Stump(Tree):
    """A decision stump: the one split that leaves the least entropy; the first such, on a tie."""

    def _grow(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        from milgpu.solvers.c45 import stump

        return stump(x, y, weights, len(self.classes_))
