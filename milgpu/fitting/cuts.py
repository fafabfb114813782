"""The cuts that `threshold="auto"` gives a model, and the held-out scores from which they are found.

A model that ranks well can still put its zero in the wrong place: SIL calls nearly every bag positive, and noisy-OR
calls hardly any instance so. Nor does one cut serve both levels. So a job becomes several: the model itself, and the
models of a few inner folds, from whose held-out scores `core.cuts` finds a cut for each level.

A fold's model has an offset and a spread of its own, so its scores are never used as they are. They are first carried
to the fitted model's scale, by the line on which the two models agree on bags that both were trained on.
"""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.cuts import Scored, find_cuts, with_background, witness_precision
from milgpu.core.deferred import thinned
from milgpu.core.labels import as_labels
from milgpu.core.parameters import default_values
from milgpu.core.splits import Split
from milgpu.core.targets import Target
from milgpu.fitting.jobs import Fit, Job, Plan

log = logging.getLogger(__name__)

COMPARED_BAGS = 30  # of each class, on which a fold's model is brought to the scale of the model itself
ENOUGH_FOR_ONE_PART = 200  # bags of each class, from which one held-out part takes the place of folds
MOST_SCORED = 2**21  # instances; of more, a sample gives the cuts
Scores: TypeAlias = dict[str, np.ndarray]  # under "bag" and "instance"
Scorer: TypeAlias = Callable[[np.ndarray], Scores]  # from the indices of some bags, among those given to `fit_jobs`

LEVELS = ("bag", "instance")
LEAST_TRAINED = 0.3  # the share of each class that a fold must train on, for its model to stand for the whole one


def plan_cuts(bags: Bags, job: Job) -> Plan[Fit]:
    """The jobs of a model and of its inner folds, on one pool and without cuts; or the job itself, if it wants none."""
    splits = _splits(bags, job)
    if splits is None:
        return Plan.of(job)
    uncut = copy.copy(job.learner)
    uncut.threshold = None
    if job.folds is not None:

        def finish(fits: Iterator[Fit]) -> Fit:
            fit = next(fits)
            return Fit(bags, partial(_model_with_cuts, bags, job, [fit, *own_fold_fits(bags, fit, job)], splits))

        return Plan([replace(job, learner=uncut)], finish)
    inner = copy.copy(uncut)
    inner._is_inner_fold = True
    whole = replace(job, learner=uncut, pool=job.train[job.counts > 0] if job.pool is None else job.pool)
    jobs = [whole]
    for number, (train, _) in enumerate(splits):
        learner = inner._for_inner_fold(bags, whole)
        jobs.append(whole.subset(train, learner=learner, validation=None, name=job.name_of(f"cuts_{number}")))
    jobs[-1] = replace(jobs[-1], ends_pool=job.pool is None)
    return Plan(jobs, lambda fits: Fit(bags, partial(_model_with_cuts, bags, job, list(fits), splits)))


def with_folds(bags: Bags, job: Job) -> Job:
    """The job of a learner that has folds of its own, with those drawn if it has none yet. They serve its cuts too."""
    n_folds = job.learner._own_folds()
    if not n_folds:
        return job
    if job.pool is None:  # only a batch gets the whole task
        job = replace(job, pool=job.train[job.counts > 0], ends_pool=True)
    if job.folds is not None:
        return job
    given = as_labels(job.labels, bags.ids[job.train])
    target = job.learner.target_of(bags, given)
    return job.with_splits(splits_of_codes(target, target.encode(given), job, n_folds))


def splits_of_codes(target: Target, codes: np.ndarray, job: Job, n_folds: int) -> list[Split]:
    """`inner_splits` for any target. Numbers and times count as two classes: their upper strata, and the rest."""
    if target.has_probabilities:
        return inner_splits(_by_column(target, codes), job, n_folds)
    strata = target.strata(codes)
    is_upper = (strata > np.median(strata)) | (strata == strata.max())
    return inner_splits(is_upper[:, None].astype(np.int64), job, n_folds)


def own_fold_fits(bags: Bags, fit: Fit, job: Job) -> list[Fit]:
    """From the fit of a job that has `folds`, that of each of them."""

    def model_of(fold: int) -> Any:
        return fit.model._of_fold(fold)

    return [Fit(bags, partial(model_of, fold)) for fold in range(job.n_folds)]


def _splits(bags: Bags, job: Job) -> list[Split] | None:
    """The inner folds, as indices into the job's training bags. None if the model is to have no cuts."""
    if not job.learner._wants_cuts():
        return None
    given = as_labels(job.labels, bags.ids[job.train])
    target = job.learner.target_of(bags, given)
    if not target.has_probabilities:
        return None
    if job.folds is not None:
        return job.splits
    labels = binary_labels(target, given)
    n_folds, n_fitted = job.learner._cut_folds(bags.sizes[job.train])
    rarest = min((labels == 0).sum(0).min(), (labels == 1).sum(0).min())
    return inner_splits(labels, job, n_folds)[: 1 if rarest >= ENOUGH_FOR_ONE_PART else n_fitted]


def _model_with_cuts(bags: Bags, job: Job, fits: list[Fit], splits: Sequence[Split]) -> Any:
    model = fits[0].model
    try:
        model.cuts_ = fit_cuts(bags, job, fits, splits)
    except ValueError as error:  # as from an estimator that needs more bags than a fold has
        model.cuts_ = fit_cuts(bags, job, fits[:1], [])
        log.warning("warning: the cuts come from the training bags, since a fit to fewer bags failed: %s", error)
    model.threshold = "auto"
    return model


def fit_cuts(bags: Bags, job: Job, fits: Sequence[Fit], splits: Sequence[Split]) -> dict[str, Any]:
    """Find a model's `cuts_`.

    Parameters
    ----------
    bags : Bags
    job : Job
        The one that gave the model.
    fits : sequence of Fit
        That of the model, and then one for each split. None of their models has cuts.
    splits : sequence of (train, test)
        Indices into `job.train`. Without any, as for a class of one bag, the training bags' scores must serve.

    Returns
    -------
    dict
        Under "bag" and "instance": a number, or an array with one for each class or label.
    """
    model = fits[0].model
    target = model.target_
    if bags.sizes[job.train].sum() > MOST_SCORED:
        job, splits = _thinned(bags, job, target, splits)
    own_scorer, *scorers = (partial(_scores_of_fit, bags, fit) for fit in fits)
    training = ScoredBags.in_training(bags, job, target, own_scorer)
    class_weight = getattr(model, "class_weight", None)
    if class_weight and class_weight != default_values(type(model)).get("class_weight"):  # the user's wish
        training = training.with_class_weight(target, class_weight)
    held_out = training.held_out(job, scorers, splits, COMPARED_BAGS) if splits else training
    columns = range(training.labels.shape[1])
    cuts = np.transpose([find_cuts(held_out.column(column), training.column(column)) for column in columns])
    if target.outputs_compete:
        precisions = [witness_precision(held_out.column(column)) for column in columns]
        cuts[1] = with_background(cuts[1], precisions, training.scores["instance"])
    return {level: own if len(own) > 1 else own.item() for level, own in zip(LEVELS, cuts, strict=True)}


def _thinned(bags: Bags, job: Job, target: Target, splits: Sequence[Split]) -> tuple[Job, list[Split]]:
    """A job and its splits on a sample of its bags, each of which counts for those that it stands for."""
    is_of_class = _memberships(binary_labels(target, job.labels))
    strata = is_of_class[:, np.argsort(is_of_class.sum(0))].argmax(1)  # a bag's rarest class
    counted = np.flatnonzero(job.counts)
    among, factors = thinned(strata[counted], bags.sizes[job.train[counted]], MOST_SCORED, ENOUGH_FOR_ONE_PART)
    chosen = counted[among]
    within = [tuple(np.flatnonzero(np.isin(chosen, part)) for part in split) for split in splits]
    return job.subset(chosen, weights=job.counts[chosen] * factors), [(train, test) for train, test in within]


def _scores_of_fit(bags: Bags, fit: Fit, indices: np.ndarray) -> Scores:
    known = fit.known_scores(indices)
    if known is None:
        return fit.model._uncut_scores(bags.take(indices), LEVELS)
    return fit.model._uncut_scores(bags.take(indices), ["instance"]) | {"bag": known}


def binary_labels(target: Target, labels: np.ndarray) -> np.ndarray:
    """For each column of the scores, each bag's label as 1, 0, or -1 where unknown. The shape is (bags, columns)."""
    return _by_column(target, target.encode(labels))


def _by_column(target: Target, codes: np.ndarray) -> np.ndarray:
    return np.column_stack(list(target.binary_problems(codes).values()) or [codes])


def inner_splits(labels: np.ndarray, job: Job, n_folds: int) -> list[Split]:
    """Stratified folds of a job's bags, in whole groups, less any that would train on too little of a class.

    Every fit calls this, so unlike `make_splits` it refuses no data, and takes next to no time.

    Parameters
    ----------
    labels : ndarray of shape (bags, columns)
        From `binary_labels`.
    job : Job
    n_folds : int

    Returns
    -------
    list of (train, test)
        Indices into `job.train`, without those of weight 0.
    """
    counted = np.flatnonzero(job.counts)
    is_of_class = _memberships(labels[counted])
    rarity = np.argsort(np.argsort(is_of_class.sum(0), kind="stable"))
    stratum_of_bag = np.where(is_of_class, rarity, len(rarity)).min(1)

    groups = job.train[counted] if job.groups is None else job.groups[counted].astype(str)
    _, first_bags, group_of_bag = np.unique(groups, return_index=True, return_inverse=True)
    group_of_bag = np.argsort(np.argsort(first_bags))[group_of_bag]  # so that the groups' names do not matter
    stratum_of_group = np.full(len(first_bags), len(rarity))
    np.minimum.at(stratum_of_group, group_of_bag, stratum_of_bag)

    shuffled = np.random.default_rng(0).permutation(len(first_bags))
    dealt = shuffled[np.argsort(stratum_of_group[shuffled], kind="stable")]
    fold_of_bag = (np.argsort(dealt) % n_folds)[group_of_bag]
    tests = [fold_of_bag == fold for fold in range(min(n_folds, len(dealt)))]
    # Of several labels, a fold may lack one. It may not lack a class.
    needed = is_of_class if job.labels.ndim == 1 else np.ones((len(counted), 1), bool)
    usable = [is_test for is_test in tests if (needed[~is_test].sum(0) >= LEAST_TRAINED * needed.sum(0)).all()]
    return [(counted[~is_test], counted[is_test]) for is_test in usable if needed[is_test].any(0).all()]


@dataclass(frozen=True)
class ScoredBags:
    """Bags with their labels, and their scores on the scale of a fitted model. Those of weight 0 may be among them.

    Attributes
    ----------
    scores : dict
        Under "bag" of shape (bags, columns), and under "instance" of shape (instances, columns). They are NaN for a
        label that a fold's model could not learn, since its training bags all agreed.
    labels : ndarray of shape (bags, columns)
        As `binary_labels` gives them.
    weights : ndarray of shape (bags, columns)
    sizes : ndarray of shape (bags,)
    """

    scores: Scores
    labels: np.ndarray
    weights: np.ndarray
    sizes: np.ndarray

    @classmethod
    def in_training(cls, bags: Bags, job: Job, target: Target, scorer: Scorer) -> "ScoredBags":
        """A job's training bags, with the scores that its fitted model gives them by `scorer`."""
        labels = binary_labels(target, job.labels)
        weights = np.broadcast_to(job.counts[:, None], labels.shape)
        return cls(_as_columns(scorer(job.train)), labels, weights, bags.sizes[job.train])

    def with_class_weight(self, target: Target, class_weight: Any) -> "ScoredBags":
        """The same bags, which count as much as a learner's `class_weight` has them count in its fit."""
        factors = target.binary_weights(class_weight, self.labels, self.weights[:, 0])
        return replace(self, weights=self.weights * factors)

    def held_out(
        self, job: Job, scorers: Sequence[Scorer], splits: Sequence[Split], compared: int | None = None
    ) -> "ScoredBags":
        """From the result of `in_training`, the test bags of one fold after another, each scored by its fold's model.

        Parameters
        ----------
        job : Job
        scorers : sequence of callable
            That of each fold's model.
        splits : sequence of (train, test)
            Indices into `job.train`.
        compared : int, optional
            On how many bags of each class a fold's model is compared with the fitted one. By default, on all its own.

        Returns
        -------
        ScoredBags
        """
        reference = _of_bags(self.scores, self.sizes)
        by_fold: dict[str, list[np.ndarray]] = {level: [] for level in LEVELS}
        for scorer, (train, test) in zip(scorers, splits, strict=True):
            train = train[job.counts[train] > 0]
            shared = train if compared is None else _sample(self.labels, train, compared)
            scored = np.append(shared, test)
            scores = _as_columns(scorer(job.train[scored]))
            own = _of_bags(scores, self.sizes[scored])
            first_held_out = {"bag": len(shared), "instance": self.sizes[shared].sum()}
            is_learnt = (self.labels[train] == 0).any(0) & (self.labels[train] == 1).any(0)
            weights = _balanced(self.labels[shared], self.weights[shared])
            for level in LEVELS:
                slope, intercept = _line(own[level][: len(shared)], reference[level][shared], weights)
                carried = slope * scores[level][first_held_out[level] :] + intercept
                by_fold[level].append(np.where(is_learnt, carried, np.nan))
        tests = np.concatenate([test for _, test in splits])
        joined = {level: np.concatenate(by_fold[level]) for level in LEVELS}
        return ScoredBags(joined, self.labels[tests], self.weights[tests], self.sizes[tests])

    def column(self, index: int) -> Scored:
        """The bags that count, and have both a label and a score in one column."""
        labels = self.labels[:, index]
        bag_scores = self.scores["bag"][:, index]
        kept = (self.weights[:, index] > 0) & (labels >= 0) & ~np.isnan(bag_scores)
        instance_scores = self.scores["instance"][kept.repeat(self.sizes), index]
        weights = self.weights[kept, index]
        return Scored(bag_scores[kept], instance_scores, labels[kept] == 1, weights, self.sizes[kept])


def _memberships(labels: np.ndarray) -> np.ndarray:
    """A mask of shape (bags, classes): each class or label that occurs, and then having none."""
    has_label = labels == 1
    is_of_class = np.column_stack([has_label, ~has_label.any(1)])
    return is_of_class[:, is_of_class.any(0)]


def _sample(labels: np.ndarray, among: np.ndarray, per_class: int) -> np.ndarray:
    """The indices of a sample of some bags, in which every class and label has its place however rare it is."""
    shuffled = np.random.default_rng(1).permutation(among)
    is_of_class = _memberships(labels[shuffled])
    return np.sort(shuffled[(is_of_class & (is_of_class.cumsum(0) <= per_class)).any(1)])


def _as_columns(scores: Scores) -> Scores:
    return {level: scores[level].reshape(len(scores[level]), -1) for level in LEVELS}


def _of_bags(scores: Scores, sizes: np.ndarray) -> Scores:
    """A row for each bag at both levels. That of its instances is their best score, since a cut lies among those."""
    return {"bag": scores["bag"], "instance": np.maximum.reduceat(scores["instance"], np.cumsum(sizes) - sizes)}


def _balanced(labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Weights in the labels' shape that sum to 1 in each column, where the two classes count alike."""
    weights = np.zeros(labels.shape)
    for label in (0, 1):
        own = counts * (labels == label)
        weights += own / np.where(own.any(0), own.sum(0), 1.0)
    return weights / np.maximum(weights.sum(0), 1.0)


def _line(scores: np.ndarray, reference: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column, the slope and the intercept that give `scores` the mean and the spread of `reference`.

    All the arguments have the shape (bags, columns). With `_balanced` weights, the line is truest between the classes.
    """
    both = np.stack([scores, reference])
    means = (weights * both).sum(1)
    spreads = np.sqrt((weights * (both - means[:, None]) ** 2).sum(1))
    have_spread = (spreads > 1e-9 * np.abs(means)).all(0)
    slope = np.divide(spreads[1], spreads[0], out=np.ones(len(have_spread)), where=have_spread)
    return slope, means[1] - slope * means[0]
