"""What the forest learners share: extremely randomised trees, grown by scikit-learn and kept as plain arrays."""

from dataclasses import field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from milgpu.core.rules import FRACTION, SEED, at_least, one_of
from milgpu.core.targets import Regression
from milgpu.learners.base import Learner, parameter, with_parameters
from milgpu.learners.trees.forest import LEAF, Forest

REGRESSION_FEATURES = 0.1  # the share that "auto" takes, if that is more than the square root
REGRESSION_FEWEST = 5


@with_parameters
class ForestLearner(Learner):
    """The base of the forest learners. The trees are grown and walked on the CPU, whatever the device.

    Attributes
    ----------
    forest_ : Forest
        Gives the mean, over the trees, of a leaf's share of positives, or for regression of its mean label.
    """

    trees: int = parameter(default=300, allowed=at_least(1), help="The number of trees.")
    min_samples_leaf: int = parameter(
        default=1,
        allowed=at_least(1),
        search=[1, 2, 5, 10],
        help="The fewest training rows in a leaf. With 1, a leaf is pure, so bag weights only guide the splits.",
    )
    max_features: float | str = parameter(
        default="auto",
        allowed=FRACTION | one_of("auto"),
        search=["auto", 0.1, 0.3],
        help='The share of the features from which a split is chosen. "auto" takes the square root of their number, '
        "and for regression at least a tenth of them, or five.",
    )
    max_rows: int | None = parameter(
        default=20_000,
        allowed=at_least(1) | one_of(None),
        help="Where there are more training rows, each tree draws this many, which bounds its time and its size.",
    )
    random_state: int | None = parameter(default=0, allowed=SEED, help="Draws the splits, and any rows.")
    forest_: Forest = field(init=False)

    _targets = (*Learner._targets, Regression)

    def _grown(self, x: Tensor, y: np.ndarray, weights: np.ndarray | None) -> Forest:
        """A forest for rows of shape (rows, features), with codes and weights of shape (rows,)."""
        from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor

        draws_rows = self.max_rows is not None and len(x) > self.max_rows
        kind = ExtraTreesClassifier if self._has_classes() else ExtraTreesRegressor
        grower = kind(
            self.trees,
            min_samples_leaf=self.min_samples_leaf,
            max_features=self._features_per_split(x.shape[1]),
            bootstrap=draws_rows,
            max_samples=self.max_rows if draws_rows else None,
            n_jobs=torch.get_num_threads(),
            random_state=self.random_state,
        )
        # A split reads one feature of many rows.
        grower.fit(np.asfortranarray(x.cpu().numpy(), np.float32), y, weights)
        return Forest.joined([forest_of_tree(tree) for tree in grower.estimators_], 1 / self.trees)

    def _features_per_split(self, n_features: int) -> int:
        if not isinstance(self.max_features, str):
            return max(1, int(self.max_features * n_features))
        if self._has_classes():
            return int(n_features**0.5)
        return int(max(n_features**0.5, REGRESSION_FEATURES * n_features, min(n_features, REGRESSION_FEWEST)))

    def _forest_scores(self, forest: Forest, x: Tensor) -> Tensor:
        """The probability less 0.5, or the predicted number, of each row."""
        values = forest(x.cpu().numpy())
        if self._has_classes():
            values = (values - 0.5).round(12)  # an even vote is negative, however it was summed
        return torch.from_numpy(values).to(x.device)


def forest_of_tree(estimator: Any) -> Forest:
    """A fitted tree of scikit-learn. A leaf gives its mean label, or its share of the last class."""
    tree = estimator.tree_
    is_leaf = tree.children_left < 0
    feature = np.where(is_leaf, LEAF, tree.feature)
    value = np.where(is_leaf, tree.value[:, 0, -1], tree.threshold)
    return Forest.of_tree(tree.children_left, tree.children_right, feature, value)
