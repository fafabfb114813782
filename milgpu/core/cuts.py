"""Where to cut scores into positive and negative, at either level, from bag labels alone.

References
----------
Doran and Ray, "Learning instance concepts from multiple-instance data with bags as distributions", AAAI 2014.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

TIES = 1e-9  # scores that differ by less than this share of their size are one score
LEAST_FOUND = 0.1  # positive instances for each positive bag, which scores must account for to say where a cut belongs
HARDLY_ANY = 0.2  # a share of positives that is too small for some instances to be called positive
WITNESS_PRECISION = 0.5  # below which a class has no instances that are its own


class Scored(NamedTuple):
    """Some bags with their labels and scores.

    Attributes
    ----------
    bag_scores : ndarray of shape (bags,)
    instance_scores : ndarray of shape (instances,)
    is_positive : bool ndarray of shape (bags,)
    weights, sizes : ndarray of shape (bags,)
        The weights are above 0.
    """

    bag_scores: np.ndarray
    instance_scores: np.ndarray
    is_positive: np.ndarray
    weights: np.ndarray
    sizes: np.ndarray

    @property
    def share(self) -> float:
        """The share of the bags that are positive."""
        return float(self.weights @ self.is_positive / self.weights.sum())

    @property
    def has_both_classes(self) -> bool:
        """Whether some bags are positive and some are negative."""
        return bool(self.is_positive.any() and not self.is_positive.all())


def cut_at_share(scores: np.ndarray, weights: np.ndarray, share: float) -> float:
    """The cut that has about a given share of the rows above it. It lies midway between two scores, and parts no tie.

    Parameters
    ----------
    scores, weights : ndarray of shape (rows,)
    share : float

    Returns
    -------
    float
        0 if the scores are all one, since they then say nothing of where a cut belongs.
    """
    order = np.arange(len(scores))[::-1] if (scores[1:] > scores[:-1]).all() else np.argsort(-scores)
    descending = scores[order]
    before_gaps = np.flatnonzero(-np.diff(descending) > TIES * np.abs(descending[1:]))
    if not len(before_gaps):
        return 0.0
    shares_above = np.cumsum(weights[order])[before_gaps] / weights.sum()
    last_above = before_gaps[np.abs(shares_above - share).round(12).argmin()]
    return float(descending[last_above] + descending[last_above + 1]) / 2


def break_even_cut(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """The cut that calls as many rows positive as there are. A label is 1, 0, or -1 where it is unknown."""
    known = (labels >= 0) & (weights > 0)
    if not known.any():
        return 0.0
    return cut_at_share(scores[known], weights[known], np.average(labels[known], weights=weights[known]))


def find_cuts(held_out: Scored, training: Scored) -> tuple[float, float]:
    """A model's cut for bags, and its cut for instances.

    Parameters
    ----------
    held_out : Scored
        The scores that the model would give to bags that it has not seen. If they lack a class, `training` serves.
    training : Scored
        Those of its own training bags. They vary less, but are biased wherever the model has overfitted.

    Returns
    -------
    float, float
        Zeros, if even the training bags lack a class.
    """
    if not training.has_both_classes:
        return 0.0, 0.0
    if not held_out.has_both_classes:
        held_out = training
    return _bag_cut(held_out, training), _instance_cut(held_out, training)


def witness_precision(scored: Scored) -> float:
    """The estimated share of positives among the instances that the best cut calls positive; 0 if there are none."""
    return _best_expected_f1(scored).precision if scored.has_both_classes else 0.0


def with_background(cuts: np.ndarray, precisions: Sequence[float], instance_scores: np.ndarray) -> np.ndarray:
    """The instance cuts of several classes, mended for a background class, such as healthy tissue beside tumours.

    Its instances fill the other classes' bags too, so it has no witnesses and its own cut means nothing. The highest
    score predicts, so it gets the cut at which it wins as many instances as no other class calls its own.

    Parameters
    ----------
    cuts : ndarray of shape (classes,)
    precisions : sequence of float
        The `witness_precision` of each class. A class is the background if it alone has a low one.
    instance_scores : ndarray of shape (instances, classes)
        Those of the training bags, before the cuts.

    Returns
    -------
    ndarray of shape (classes,)
    """
    is_background = np.less(precisions, WITNESS_PRECISION)
    if is_background.sum() != 1:
        return cuts
    best_other = (instance_scores - cuts)[:, ~is_background].max(1)
    lead = instance_scores[:, is_background.argmax()] - best_other
    return np.where(is_background, cut_at_share(lead, np.ones(len(lead)), np.mean(best_other <= 0)), cuts)


def _bag_cut(held_out: Scored, training: Scored) -> float:
    """The cut that calls as large a share of the bags positive as there is.

    Unlike the most accurate cut, it is steady on few bags and does not give up a rare class. That of the held-out bags
    moves half way to that of the training bags, but no further than one standard error of the share allows.
    """
    share = held_out.share
    error = np.sqrt(share * (1 - share) / len(held_out.weights))
    lowest, middle, highest = (
        cut_at_share(held_out.bag_scores, held_out.weights, own) for own in (share + error, share, share - error)
    )
    in_training = cut_at_share(training.bag_scores, training.weights, training.share)
    return float(np.clip((middle + in_training) / 2, lowest, highest))


def _instance_cut(held_out: Scored, training: Scored) -> float:
    """The cut with the best expected F1, lowered if need be to leave a witness in as many bags as are positive.

    It is not lowered where that would surely cost F1, as when many positive bags have no witness.
    """
    by_f1 = _best_expected_f1(held_out)
    if by_f1.found < LEAST_FOUND:  # a fold has fewer bags, and can miss witnesses that the model itself has found
        held_out = training
        by_f1 = _best_expected_f1(training)
    by_witnesses = min(_witness_cut(held_out), _witness_cut(training))
    if by_witnesses >= by_f1.cut:
        return by_f1.cut
    # Calling more instances raises F1 only if their share of positives is over half of it.
    most = min(_most_positives_between(scored, by_witnesses, by_f1.cut) for scored in (held_out, training))
    return by_f1.cut if most < max(HARDLY_ANY, by_f1.f1 / 2) else by_witnesses


def _witness_cut(scored: Scored) -> float:
    best_scores = np.maximum.reduceat(scored.instance_scores, np.cumsum(scored.sizes) - scored.sizes)
    return cut_at_share(best_scores, scored.weights, scored.share)


def _most_positives_between(scored: Scored, low: float, high: float) -> float:
    """An upper bound, at two standard errors, on the share of positives among the instances between two scores.

    Those below the median of the negative bags' instances are taken as negative. They show how many negative instances
    lie in positive bags for each that lies in a negative bag.
    """
    scores = scored.instance_scores
    in_positive_bag = scored.is_positive.repeat(scored.sizes)
    is_low = scores <= np.median(scores[~in_positive_bag])
    negatives_for_each = np.count_nonzero(is_low & in_positive_bag) / np.count_nonzero(is_low & ~in_positive_bag)
    between = in_positive_bag[(scores > low) & (scores <= high)]
    if not len(between):
        return 1.0
    positives = between.sum() - negatives_for_each * (~between).sum()
    variance = between.sum() + negatives_for_each**2 * (~between).sum()
    return float((positives + 2 * np.sqrt(variance + 1)) / len(between))


class _Estimate(NamedTuple):
    cut: float
    found: float  # the positive instances that the scores account for, in an average positive bag
    precision: float
    f1: float


def _best_expected_f1(scored: Scored) -> _Estimate:
    scores, level = np.unique(scored.instance_scores, return_inverse=True)
    weights = (scored.weights / scored.weights.mean()).repeat(scored.sizes)
    counts = np.bincount(level, weights)
    in_positive_bags = np.bincount(level, weights * scored.is_positive.repeat(scored.sizes))
    positives = counts * _chance_of_being_positive(in_positive_bags, counts, level, scored.sizes)
    n_positive_bags = scored.share * len(scored.sizes)
    n_positives = max(positives.sum(), n_positive_bags)  # each of those bags has one, found or not

    called = np.cumsum(counts[::-1])
    true_positives = np.cumsum(positives[::-1])
    f1 = 2 * true_positives / (called + n_positives)
    best = f1.argmax()
    cut = cut_at_share(scores, counts, called[best] / called[-1])
    return _Estimate(cut, positives.sum() / n_positive_bags, true_positives[best] / called[best], f1[best])


def _chance_of_being_positive(
    in_positive_bags: np.ndarray, counts: np.ndarray, level: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """For each distinct score, in rising order, a cautious estimate of the chance that an instance with it is positive.

    Doran and Ray's c is the share of the instances at a score that lie in positive bags. It rises with the score, so
    it is fitted by isotonic regression. If there are P instances in positive bags and N in negative ones, then for each
    instance in a negative bag at most P / N negative ones with its score lie in positive bags. That leaves at least
    `c - (1 - c) P / N` for the positive ones. `level` has each instance's distinct score, bag after bag.
    """
    fit = isotonic_regression(in_positive_bags / counts, weights=counts)
    c = fit.x[fit.blocks[:-1]].clip(0, 1)
    p_over_n = in_positive_bags.sum() / (counts - in_positive_bags).sum()

    def at_least(n: np.ndarray) -> np.ndarray:
        """By Wilson's bound at one standard error, so that a few lucky instances at the top do not decide the cut."""
        low = (c + 1 / (2 * n) - np.sqrt(c * (1 - c) / n + 1 / (4 * n**2))) / (1 + 1 / n)
        low = np.maximum.accumulate(low)
        return np.maximum(low - (1 - low) * p_over_n, 0.0)

    # The instances of a bag rise and fall together. So a step of the fit has positives only if it still has some when
    # it counts as no more than its effective number of bags, which is Kish's.
    step = np.repeat(np.arange(len(c)), np.diff(fit.blocks))[level]
    pairs, in_bag = np.unique(step * len(sizes) + np.repeat(np.arange(len(sizes)), sizes), return_counts=True)
    n_bags = fit.weights * np.bincount(step) / np.bincount(pairs // len(sizes), in_bag**2)
    return (at_least(fit.weights) * (at_least(n_bags) > 0)).repeat(np.diff(fit.blocks))
