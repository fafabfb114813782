"""Weighing learners by their held-out scores (Breiman, "Stacked regressions", Machine Learning 24, 1996)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.optimize import nnls

from milgpu.core.targets import Target
from milgpu.learners.meta.calibration import calibration_line

LEAST_SLOPE = 1e-3  # of a regression's line, in standard deviations of the labels


def stacking_weights(scores: np.ndarray, signal: np.ndarray, counts: np.ndarray, penalty: float) -> np.ndarray:
    """Weights from 0 that sum to 1, by ridge regression. The penalty spreads them over members that are alike.

    Parameters
    ----------
    scores : ndarray of shape (members, bags, ...)
        Held out, and standardised.
    signal : ndarray of shape (bags, ...)
        What they should rise with, standardised; NaN where it is unknown.
    counts : ndarray of shape (bags,)
    penalty : float
        On the squared weights, beside the sum of the squared errors.

    Returns
    -------
    ndarray of shape (members,)
        Even, if no member's scores rise with the signal.
    """
    n_members = len(scores)
    known = ~np.isnan(signal)
    roots = np.sqrt(np.broadcast_to(counts, signal.T.shape).T[known])
    design = np.vstack([scores[:, known].T * roots[:, None], penalty**0.5 * np.eye(n_members)])
    weights, _ = nnls(design, np.append(signal[known] * roots, np.zeros(n_members)))
    return weights / weights.sum() if weights.any() else np.full(n_members, 1 / n_members)


def moments(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean and deviation of `values`, of shape (rows, ...), less any NaN. A constant's deviation is 1."""
    known = ~np.isnan(values)
    total = np.maximum(counts @ known, 1e-300)
    mean = counts @ np.where(known, values, 0.0) / total
    deviation = np.sqrt(counts @ np.where(known, values - mean, 0.0) ** 2 / total)
    return mean, np.where(deviation > 1e-12 * np.abs(mean), deviation, 1.0)


def standardised(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`values`, of shape (rows, ...), less their mean and over their deviation."""
    mean, deviation = moments(values, counts)
    return (values - mean) / deviation


def centred_by_fold(by_fold: Sequence[np.ndarray], target: Target) -> np.ndarray:
    """The folds' scores in one array. Where two models' scores cannot be compared, each loses its mean."""
    return np.concatenate([scores if target.pools_folds else scores - scores.mean(0) for scores in by_fold])


def final_line(target: Target, codes: np.ndarray, scores: np.ndarray, counts: np.ndarray) -> tuple[Any, Any]:
    """The slope and the intercept from held-out scores to log odds, or to the labels' own units. A risk has neither."""
    if target.has_probabilities:
        return calibration_line(target, codes, scores, counts)
    if not target.pools_folds:
        return 1.0, 0.0
    score_mean, score_deviation = moments(scores, counts)
    mean, deviation = moments(codes, counts)
    correlation = np.average(standardised(scores, counts) * standardised(codes, counts), weights=counts)
    slope = max(correlation, LEAST_SLOPE) * deviation / score_deviation
    return slope, mean - slope * score_mean
