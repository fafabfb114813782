"""The sample sizes of Doran and Ray (AAAI 2014).

Both are orders of growth: their constants are unknown, so only the ratio of two values means anything.
"""

import math

from milgpu.core.rules import FRACTION, POSITIVE


def accuracy_sample_order(epsilon: float, delta: float, gamma: float, vc_dimension: float) -> float:
    """Theorem 1: examples for instance error `epsilon`, with probability `1 - delta`, by one-sided disagreement."""
    return _order(1, vc_dimension, delta, epsilon=epsilon, gamma=gamma)


def auc_sample_order(epsilon: float, delta: float, gamma: float, pseudo_dimension: float, p: float) -> float:
    """Theorem 2: examples for instance AUC `1 - epsilon` by ordinary risk minimisation.

    `p` is the share of either class among the instances; the smaller share counts.
    """
    return _order(4, pseudo_dimension, delta, epsilon=epsilon, gamma=gamma, p=min(p, 1 - p))


def _order(power: int, dimension: float, delta: float, **shares: float) -> float:
    POSITIVE.check("the dimension", dimension)
    for name, value in (shares | {"delta": delta}).items():
        FRACTION.check(name, value)
    product = math.prod(shares.values())
    return (dimension * math.log(1 / product) + math.log(1 / delta)) / product**power
