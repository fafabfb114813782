"""Boosted trees that score instances, and are trained on the loss of their bags."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from milgpu.core.annotations import stands_alone, true_bags
from milgpu.core.bags import Bags, SparseBags
from milgpu.core.deferred import by_blocks
from milgpu.core.departures import Departures
from milgpu.core.rules import CLASS_WEIGHT, FRACTION, NOT_NEGATIVE, POSITIVE, SEED, at_least, one_of
from milgpu.core.spaces import Range
from milgpu.core.targets import KINDS
from milgpu.fitting.cuts import splits_of_codes, with_folds
from milgpu.learners.base import Capabilities, Fit, Job, Learner, Solution, Task, parameter, with_parameters
from milgpu.learners.trees.forest import LEAF, Forest
from milgpu.nn import LogSumExpAggregator, MeanAggregator
from milgpu.runtime import monitor
from milgpu.runtime.randomness import seed_of
from milgpu.solvers.novelty import are_large, novelty, reference_rows

SHARP = 4.0  # for labels in standard units
UNWATCHED_TREES = 100  # the most, where too few bags leave none to hold out
OFFSET_STEPS = 8
OFFSET_PENALTY = 0.2  # which keeps the offset finite where all the annotations agree


@with_parameters
class BoostedTrees(Learner):
    """Gradient-boosted trees that give each instance a score s. A bag's logit is `log(mean(exp(s)))`.

    That is the likelihood ratio of one positive instance among the bag's, so a bag is not flagged for being large. The
    trees minimise the log loss of the bags, or their squared error, or Cox's partial likelihood.

    The training bags are cut into folds, and one sequence of trees is boosted without each. All stop when the loss of
    the held-out bags no longer falls, and the model is their mean. LightGBM grows the trees, on the CPU whatever the
    device, and learns which way a gap goes. In large bags, the first trees attend to the instances that lie farthest
    from those of the negative bags.

    Attributes
    ----------
    forests_ : list of Forest
        Each sequence's trees. The mean of their sums, plus `intercept_`, is s.
    intercept_ : float
    r_ : float
    n_trees_ : int
        In the longest sequence.
    gains_ : ndarray of shape (features + covariates,)
        By how much the splits on each feature lowered the loss, as LightGBM estimates it.

    References
    ----------
    Viola, Platt and Zhang, "Multiple instance boosting for object detection", NIPS 2005.
    Ke et al., "LightGBM: a highly efficient gradient boosting decision tree", NIPS 2017.

    Examples
    --------
    >>> import milgpu
    >>> data = milgpu.fetch("digits")
    >>> model = BoostedTrees().fit(data.bags[:120], data.labels[:120])
    >>> model.score(data.bags[120:], data.labels[120:]) > 0.85
    True
    """

    trees: int = parameter(default=1000, allowed=at_least(1), help="The most trees in a sequence.")
    learning_rate: float = parameter(
        default=0.15, allowed=POSITIVE, search=Range(0.05, 0.3, log=True), help="The share of each tree that is added."
    )
    leaves: int = parameter(default=16, allowed=at_least(2), search=[4, 16, 64], help="The most leaves of a tree.")
    min_samples_leaf: int = parameter(default=5, allowed=at_least(1), help="About the fewest instances in a leaf.")
    max_features: float = parameter(
        default=0.5, allowed=FRACTION, search=[0.25, 0.5, 1.0], help="The share of the features that a tree may use."
    )
    r: float | str = parameter(
        default="auto",
        allowed=NOT_NEGATIVE | one_of("auto"),
        help="A bag's logit is `log(mean(exp(r s))) / r`. With 0 that is the mean, and with a large r nearly the "
        'maximum. "auto" is 1 for classes and labels. For regression and survival it also tries the mean, and '
        "keeps the fit with the lower held-out loss.",
    )
    folds: int = parameter(
        default=5,
        allowed=at_least(1),
        help="The number of sequences. With 1, that one trains on all the bags, and gets all its `trees`.",
    )
    patience: int = parameter(
        default=40, allowed=at_least(1), help="Boosting stops after this many trees without a lower held-out loss."
    )
    class_weight: dict[Any, float] | str | None = parameter(
        default=None, allowed=CLASS_WEIGHT, help='The weight of each class in the loss. "balanced" evens them out.'
    )
    random_state: int | None = parameter(default=0, allowed=SEED, help="Draws the features and the thresholds.")
    forests_: list[Forest] = field(init=False)
    intercept_: float = field(init=False)
    r_: float = field(init=False)
    n_trees_: int = field(init=False)
    gains_: np.ndarray = field(init=False)

    capabilities = Capabilities(
        targets=KINDS,
        weights=True,
        groups=True,
        covariates=True,
        log_odds=True,
        batched=("trees", "learning_rate", "leaves", "max_features", "r", "patience", "class_weight"),
        same_labels=False,
        cpu_only=True,
        sparse=True,
        gaps=True,
        blocks=True,
    )

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's share of `gains_`, and then each covariate's. Over several classes or labels, the mean."""
        self._check_fitted()
        gains = [model.gains_ for model in getattr(self, "columns_", [self]) if not isinstance(model, float)]
        return np.mean([own / max(own.sum(), 1e-300) for own in gains], 0)

    @classmethod
    def _fit_jobs(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
        return super()._fit_jobs(bags, (with_folds(bags, job) for job in jobs))

    def _own_folds(self) -> int:
        self._rules["folds"].check("folds", self.folds)
        return self.folds if self.folds > 1 and self.capabilities.batched is not None else 0

    def _of_fold(self, fold: int) -> Self:
        if hasattr(self, "columns_"):
            return self._with(columns_=[own if isinstance(own, float) else own._of_fold(fold) for own in self.columns_])
        return self._with(forests_=[self.forests_[fold]])

    def fit_batch(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        """The tasks share the binned features."""
        from milgpu.solvers import boosting  # loads LightGBM

        data = boosting.binned(_rows(bags), self.min_samples_leaf, torch.get_num_threads())
        for task in tasks:
            with monitor.section(task.name):
                task.learner._boost(bags, task, data)
        return [Solution() for _ in tasks]

    def _boost(self, bags: Bags, task: Task, data: Any) -> None:
        """Set the fitted attributes, given the binned rows of `bags`."""
        from milgpu.solvers import boosting

        target = self.target_
        counts = task.counts(bags)[task.train]
        codes, factors = target.for_loss(task.y, self.class_weight, counts)
        weights = counts * factors / np.mean(counts * factors)
        place = np.full(len(bags), -1)
        place[task.train] = np.arange(len(task.train))

        is_annotated = stands_alone(bags)

        def loss(logits: np.ndarray, chosen: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
            own = place[chosen]
            if (alone := is_annotated[chosen]).any():
                logits = logits + alone * _own_intercept(logits[alone], codes[own[alone]], weights[own[alone]])
            return target.derivatives(logits, codes[own], weights[own])

        held_out = self._held_out(task)
        is_watched = bool(held_out)
        splits = [(np.setdiff1d(task.train, own), own) for own in held_out or [task.train[:0]]]
        rounds = self.trees if is_watched or self.folds == 1 else min(self.trees, UNWATCHED_TREES)
        is_small = bags.n_instances * bags.n_features < boosting.THREADED_VALUES
        threads = 1 if is_small else torch.get_num_threads()
        settings = self._settings(bags, task) | {"num_threads": max(1, threads // len(splits))}
        seed = np.random.default_rng().integers(2**31) if self.random_state is None else self.random_state
        guide = _guide(bags, task) if target.is_categorical else None

        self.intercept_ = target.constant_logit(codes, weights)
        outcomes = []
        for sharpness in self._sharpnesses(is_watched):
            problem = boosting.Problem(data, bags.sizes, loss, self.intercept_, sharpness, settings, guide)
            sequences = [
                boosting.TreeSequence(problem, *split, self._of_sequence(bags, int(seed), number))
                for number, split in enumerate(splits)
            ]
            with monitor.progress("trees", rounds) as advance:
                held_out_loss, n_trees = boosting.boost(
                    sequences, rounds, self.patience if is_watched else None, min(threads, len(splits)), advance
                )
            outcomes.append((held_out_loss, sharpness, list(zip(sequences, n_trees, strict=True))))
        _, self.r_, best = min(outcomes, key=lambda outcome: outcome[0])
        found = [_as_forest(sequence, n_trees, bags.n_features) for sequence, n_trees in best]
        self.forests_ = [forest for forest, _ in found]
        self.gains_ = np.mean([gains for _, gains in found], 0)
        self.n_trees_ = max(len(forest.roots) for forest in self.forests_)

    def _held_out(self, task: Task) -> list[np.ndarray]:
        """The bags of each fold. A subclass that is fitted one task at a time gets no folds, and draws them here."""
        if task.folds is not None:
            return [task.train[task.folds == fold] for fold in range(task.n_folds)]
        job = Job(self, task.train, task.y, task.weights, task.groups)
        splits = splits_of_codes(self.target_, task.y, job, self.folds) if self.folds > 1 else []
        return [task.train[test] for _, test in splits]

    def _sharpnesses(self, is_watched: bool) -> list[float]:
        if not isinstance(self.r, str):
            return [self.r]
        usual = SHARP if self.target_.has_amounts else 1.0
        return [usual, 0.0] if is_watched and not self.target_.is_categorical else [usual]

    def _settings(self, bags: Bags, task: Task) -> dict[str, Any]:
        """LightGBM's. A leaf's penalty is about one instance's share of its bag."""
        instance_share = float(np.mean(1 / bags.sizes[true_bags(bags, task.train)]))
        return {
            "learning_rate": self.learning_rate,
            "num_leaves": self.leaves,
            "min_data_in_leaf": self.min_samples_leaf,
            "feature_fraction": self.max_features,
            "lambda_l2": instance_share,
            "min_sum_hessian_in_leaf": 1e-4,
            "force_row_wise" if isinstance(bags, SparseBags) else "force_col_wise": True,
        }

    def _of_sequence(self, bags: Bags, seed: int, number: int) -> dict[str, Any]:
        """LightGBM's settings for one sequence.

        Some draw their thresholds at random, since a bag's class says too little to place them exactly. The others
        search, and so find what only one threshold shows, such as a gap.
        """
        is_drawn = number % 3 != 2 if self.target_.is_categorical else number % 3 == 2
        return {"seed": seed_of(seed, number) % 2**31, "extra_trees": is_drawn and not isinstance(bags, SparseBags)}

    def compute_scores(self, bags: Bags, levels: Sequence[str]) -> dict[str, Tensor]:
        rows = _rows(bags)
        logits = torch.from_numpy(self.intercept_ + sum(forest(rows) for forest in self.forests_) / len(self.forests_))
        pooling = LogSumExpAggregator(self.r_) if self.r_ else MeanAggregator()
        scores = {"instance": logits, "bag": pooling(logits, bags)}
        return {level: self.target_.scores(own) for level, own in scores.items()}

    def _has_exact_shares(self) -> bool:
        return True

    def _exact_shares(self, rows: Departures) -> np.ndarray:
        return np.mean([forest.shares(rows) for forest in self.forests_], 0) * self.target_.units[1]


def _rows(bags: Bags) -> Any:
    """The features as the trees read them, in float32 unless they are sparse."""
    return bags.matrix if isinstance(bags, SparseBags) else by_blocks(bags, lambda block: block.x.float()).numpy()


def _own_intercept(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """The offset that suits some annotated instances best.

    A bag of one would be positive from s = 0, but an instance among n others only from about s = log(n). And those that
    a user labels are no random sample. So they tell the trees how instances rank, and not how many are positive.
    """
    offset = -float(np.median(logits))
    for _ in range(OFFSET_STEPS):  # Newton's
        p = expit(logits + offset)
        step = (weights @ (p - labels) + OFFSET_PENALTY * offset) / (weights @ (p * (1 - p)) + OFFSET_PENALTY)
        offset -= float(np.clip(step, -2, 2))
    return offset


def _guide(bags: Bags, task: Task) -> np.ndarray | None:
    """For large bags, the logarithm of each instance's novelty, in standard units."""
    negative = task.train[task.y == 0]
    if isinstance(bags, SparseBags) or not are_large(bags.sizes[true_bags(bags, task.train)]) or not len(negative):
        return None
    distances = novelty(torch.from_numpy(_rows(bags)), reference_rows(bags, negative), Tensor.double).numpy()
    in_training = bags.rows_of(task.train)
    logarithms = np.log(distances + 1e-3 * distances[in_training].mean() + 1e-300)
    return logarithms / max(logarithms[in_training].std(), 1e-3)


def _as_forest(sequence: Any, n_trees: int, n_features: int) -> tuple[Forest, np.ndarray]:
    """The first trees of a `TreeSequence`, and each feature's gain in them."""
    gains = np.zeros(n_features)
    if not n_trees:
        return Forest.of_tree(*np.array([[0], [0], [LEAF], [0]])), gains
    texts = sequence.booster.model_to_string(n_trees).partition("end of trees")[0].split("\nTree=")[1:]
    entries = [dict(line.split("=") for line in text.split("\n") if "=" in line) for text in texts]
    trees = [_as_tree(own, sequence.features) for own in entries]
    gains[sequence.features] = sequence.booster.feature_importance("gain", n_trees)
    return Forest.joined(trees, sequence.stretches[:n_trees]), gains


def _as_tree(entries: dict[str, str], features: np.ndarray) -> Forest:
    """A tree from its lines in LightGBM's text, where a child of `~k` is leaf k. The leaves follow the inner nodes."""
    read = partial(_numbers, entries)
    leaves = read("leaf_value")
    thresholds = read("threshold")
    at_leaves = np.zeros(len(leaves))
    children = np.stack([read("left_child"), read("right_child")])
    left, right = np.hstack([np.where(children < 0, len(thresholds) - 1 - children, children), [at_leaves] * 2])
    feature = np.append(features[read("split_feature").astype(np.intp)], at_leaves + LEAF)
    # In a node's flags, 8 says that training had gaps there, and 2 that they go left. Otherwise a gap is a zero.
    flags = read("decision_type").astype(np.int64)
    gap_goes_left = np.append(np.where(flags & 8, flags & 2, thresholds >= 0), at_leaves).astype(bool)
    return replace(Forest.of_tree(left, right, feature, np.append(thresholds, leaves)), gap_goes_left=gap_goes_left)


def _numbers(entries: dict[str, str], name: str) -> np.ndarray:
    return np.array(entries[name].split(), np.float64)
