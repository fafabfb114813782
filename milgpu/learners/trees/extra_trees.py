"""The forest learners: extremely randomised trees, grown by scikit-learn and kept as plain arrays."""

import warnings
from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import FRACTION, SEED, at_least, one_of
from milgpu.core.segments import bag_max, bag_mean
from milgpu.core.sparse import SparseMatrix
from milgpu.core.targets import Regression
from milgpu.learners.base import Capabilities, Learner, Solution, Task, parameter, with_parameters
from milgpu.learners.summaries import SummaryLearner, bag_quantiles
from milgpu.learners.trees.forest import LEAF, Forest
from milgpu.runtime import monitor
from milgpu.runtime.caller import ProcessSetting

POOLINGS = {"mean": bag_mean, "max": bag_max}
REGRESSION_FEATURES = 0.1  # the share that "auto" takes, if that is more than the square root
REGRESSION_FEWEST = 5
LARGEST_STANDARD = 1e30  # of a standardised label, which must fit a float32
# Each of scikit-learn's threads empties the warning filters and puts back what it found, which may be the empty list.
KEEPING_FILTERS = ProcessSetting(warnings.catch_warnings)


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

    capabilities = Capabilities(weights=True).extended([Regression])

    def _grown(self, x: Tensor | SparseMatrix, y: np.ndarray, weights: np.ndarray | None) -> Forest:
        """A forest for rows of shape (rows, features), with codes and weights of shape (rows,)."""
        if self.target_.is_categorical:
            return Forest.joined(self._trees(x, y, weights), 1 / self.trees)
        # scikit-learn takes a variance below 2e-16 for none, and loses the variance of labels with a large offset.
        # Rounding decides between splits that tie, so the standard labels are cut to digits that all units share.
        standard = _standardised(y).astype(np.float32)
        levels, firsts = np.unique(standard, return_index=True)
        trees = []
        for tree in self._trees(x, standard, weights):
            means = np.interp(tree.value, levels, y[firsts])  # so that a pure leaf gives its label, with all its digits
            trees.append(replace(tree, value=np.where(tree.feature == LEAF, means, tree.value)))
        return Forest.joined(trees, 1 / self.trees)

    def _trees(self, x: Tensor | SparseMatrix, y: np.ndarray, weights: np.ndarray | None) -> list[Forest]:
        from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor

        draws_rows = self.max_rows is not None and len(x) > self.max_rows
        # Given None, scikit-learn would draw from NumPy's global generator.
        seed = np.random.default_rng().integers(2**32) if self.random_state is None else self.random_state
        kind = ExtraTreesClassifier if self.target_.is_categorical else ExtraTreesRegressor
        grower = kind(
            self.trees,
            min_samples_leaf=self.min_samples_leaf,
            max_features=self._features_per_split(x.shape[1]),
            bootstrap=draws_rows,
            max_samples=self.max_rows if draws_rows else None,
            n_jobs=torch.get_num_threads(),
            random_state=seed,
        )
        # A split reads one feature of many rows.
        columns = x.by_columns() if isinstance(x, SparseMatrix) else np.asfortranarray(x.float().cpu().numpy())
        with KEEPING_FILTERS:
            grower.fit(columns, y, weights)
        return [forest_of_tree(tree) for tree in grower.estimators_]

    def _features_per_split(self, n_features: int) -> int:
        if not isinstance(self.max_features, str):
            return max(1, int(self.max_features * n_features))
        if self.target_.is_categorical:
            return int(n_features**0.5)
        return int(max(n_features**0.5, REGRESSION_FEATURES * n_features, min(n_features, REGRESSION_FEWEST)))

    def _forest_scores(self, forest: Forest, x: Tensor | SparseMatrix) -> Tensor:
        """The probability less 0.5, or the predicted number, of each row."""
        values = forest(x if isinstance(x, SparseMatrix) else (x.float() if forest.single else x).cpu().numpy())
        if self.target_.is_categorical:
            values = (values - 0.5).round(12)  # an even vote is negative, however it was summed
        return torch.from_numpy(values).to(x.device)


@with_parameters
class SILForest(ForestLearner):
    """Extremely randomised trees on instances that take their bags' labels. A score is a probability less 0.5.

    It ranks instances well without tuning. As with any learner on inherited labels, a probability of one half suits
    neither level as a cut, so by default the fitted cuts are taken from the scores: see `threshold`.

    References
    ----------
    Doran and Ray, "Learning instance concepts from multiple-instance data with bags as distributions", AAAI 2014.
    Geurts, Ernst and Wehenkel, "Extremely randomized trees", Machine Learning 63, 2006.
    """

    pooling: str = parameter(
        default="mean",
        allowed=one_of(*POOLINGS),
        search=list(POOLINGS),
        help='A bag scores as the "mean" of its instances, or as their "max", which suits few witnesses in large bags.',
    )

    min_samples_leaf: int = parameter(default=3)

    capabilities = ForestLearner.capabilities.extended(
        batched=["pooling"], same_labels=False, cpu_only=True, sparse=True
    )

    def _score_instances(self, bags: Bags) -> Tensor:
        return self._forest_scores(self.forest_, bags.matrix)

    def _pooled(self, instance_scores: Tensor, bags: Bags) -> Tensor:
        return POOLINGS[self.pooling](instance_scores, bags)

    def fit_batch(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        """Tasks that differ only in `pooling` share a forest."""
        grown: dict[bytes, tuple[Forest, Tensor]] = {}
        solutions = []
        for task in monitor.counted("forests", tasks):
            codes = task.codes(bags)
            key = task.train.tobytes() + codes.tobytes() + task.counts(bags).tobytes()
            if key not in grown:
                training = bags.take(task.train)
                weights = None if task.weights is None else np.repeat(task.weights, training.sizes)
                forest = self._grown(training.matrix, np.repeat(codes[task.train], training.sizes), weights)
                grown[key] = forest, self._forest_scores(forest, bags.matrix)
            task.learner.forest_, instance_scores = grown[key]
            solutions.append(Solution(task.learner._pooled(instance_scores, bags).cpu().numpy()))
        return solutions


@with_parameters
class SummaryForest(ForestLearner, SummaryLearner):
    """Extremely randomised trees on some quantiles of each feature in a bag. A score is a probability less 0.5.

    It needs no tuning, and is often the best single learner of bags. An instance scores as a bag of one, which is
    unlike any training bag; to rank instances, use `SILForest`. Covariates join the summary.

    References
    ----------
    Geurts, Ernst and Wehenkel, "Extremely randomized trees", Machine Learning 63, 2006.

    Examples
    --------
    >>> import milgpu
    >>> data = milgpu.fetch("digits")
    >>> SummaryForest(trees=20).fit(data.bags, data.labels).predict(data.bags[:3]).shape
    (3,)
    """

    capabilities = ForestLearner.capabilities.extended(covariates=True)

    def _fit(self, bags: Bags, y: np.ndarray, sample_weight: np.ndarray | None = None) -> None:
        self.forest_ = self._grown(bag_quantiles(bags, self.quantiles), y, sample_weight)

    def _score_bags(self, bags: Bags) -> Tensor:
        """Every quantile of a bag of one is its instance, so the trees read that, and no summary is made."""
        if bags.n_instances > len(bags):
            return super()._score_bags(bags)
        feature = self.forest_.feature
        on_instances = replace(self.forest_, feature=np.where(feature == LEAF, feature, feature % bags.n_features))
        return self._forest_scores(on_instances, bags.x)

    def _score_summaries(self, summaries: Tensor) -> Tensor:
        return self._forest_scores(self.forest_, summaries)


def _standardised(y: np.ndarray) -> np.ndarray:
    """Labels less their median, over their usual distance from it. One wild label moves neither of those."""
    centred = y - np.median(y)
    distances = np.abs(centred[centred != 0])
    if not len(distances):
        return centred
    return centred / max(np.median(distances), distances.max() / LARGEST_STANDARD)


def forest_of_tree(estimator: Any) -> Forest:
    """A fitted tree of scikit-learn. A leaf gives its mean label, or its share of the last class."""
    tree = estimator.tree_
    is_leaf = tree.children_left < 0
    feature = np.where(is_leaf, LEAF, tree.feature)
    value = np.where(is_leaf, tree.value[:, 0, -1], tree.threshold)
    return Forest.of_tree(tree.children_left, tree.children_right, feature, value)
