"""Platt's scaling: the log odds of a label as a rising straight line in a score."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit

LEAST_SLOPE = 1e-3  # in log odds for each standard deviation of the scores


def fit_sigmoid(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The slope and the intercept that give held-out scores the least log loss.

    The labels are drawn toward one half by Laplace's rule, so that scores which part the classes still give a finite
    slope. The slope is positive, so no ranking is turned round; scores that say nothing give nearly the base rate.

    Parameters
    ----------
    scores, is_positive, weights : ndarray of shape (rows,)
        Only the ratios of the weights matter: a heavy row is no more evidence than a light one.

    Returns
    -------
    slope, intercept : float

    References
    ----------
    Platt, "Probabilistic outputs for support vector machines", Advances in Large Margin Classifiers, 1999.
    """
    weights = weights / weights[weights > 0].mean()
    shares = weights / weights.sum()
    n_positive = weights @ is_positive
    n_negative = weights.sum() - n_positive
    targets = np.where(is_positive, (n_positive + 1) / (n_positive + 2), 1 / (n_negative + 2))
    mean = shares @ scores
    deviation = np.sqrt(shares @ (scores - mean) ** 2)
    if deviation <= 1e-12 * abs(mean):
        deviation = 1.0
    design = np.column_stack([(scores - mean) / deviation, np.ones(len(scores))])

    def loss_and_gradient(line: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds = design @ line
        loss = -shares @ (targets * log_expit(log_odds) + (1 - targets) * log_expit(-log_odds))
        return loss, (shares * (expit(log_odds) - targets)) @ design

    start = [LEAST_SLOPE, logit(shares @ targets)]
    bounds = [(LEAST_SLOPE, None), (None, None)]
    options = {"ftol": 0.0, "gtol": 1e-10}
    slope, intercept = minimize(loss_and_gradient, start, jac=True, bounds=bounds, options=options).x
    return float(slope / deviation), float(intercept - slope * mean / deviation)
