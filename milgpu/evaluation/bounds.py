"""The sample sizes of Doran and Ray (AAAI 2014).

Both are orders of growth: their constants are unknown, so only the ratio of two values means anything.
"""

import math

from milgpu.core.rules import FRACTION, POSITIVE


def accuracy_sample_order(epsilon: float, delta: float, gamma: float, vc_dimension: float) -> float:
    """Theorem 1: the order of the sample size for accurate instance labels, by minimising one-sided disagreement.

    With the VC dimension d, it is `(d log(1 / (epsilon gamma)) + log(1 / delta)) / (epsilon gamma)`.

    Parameters
    ----------
    epsilon : float
        The instance error to reach.
    delta : float
        The probability of failing to reach it.
    gamma : float
        The least probability that a negative instance lies in a negative bag.
    vc_dimension : float
        That of the class of instance classifiers.

    Returns
    -------
    float
    """
    return _order(1, vc_dimension, delta, epsilon=epsilon, gamma=gamma)


def auc_sample_order(epsilon: float, delta: float, gamma: float, pseudo_dimension: float, p: float) -> float:
    """Theorem 2: the order of the sample size for a high instance AUC, by ordinary risk minimisation.

    With the pseudo-dimension d, it is `(d log(1 / (epsilon gamma p)) + log(1 / delta)) / (epsilon gamma p)^4`.

    Parameters
    ----------
    epsilon : float
        The instance AUC to reach is `1 - epsilon`.
    delta : float
        The probability of failing to reach it.
    gamma : float
        The least probability that a negative instance lies in a negative bag.
    pseudo_dimension : float
        That of the class of scoring functions.
    p : float
        The share of either class among the instances. The formula takes the smaller of the two shares.

    Returns
    -------
    float
    """
    return _order(4, pseudo_dimension, delta, epsilon=epsilon, gamma=gamma, p=min(p, 1 - p))


def _order(power: int, dimension: float, delta: float, **factors: float) -> float:
    POSITIVE.check("the dimension", dimension)
    for name, value in factors.items():
        FRACTION.check(name, value)
    FRACTION.check("delta", delta)
    product = math.prod(factors.values())
    return (dimension * math.log(1 / product) + math.log(1 / delta)) / product**power
