"""Finds copies of a bag, so that they can share a score.

A matrix product may round a row by its place in the matrix. Left so, copies would be ranked by where they stand, and
a model that has learnt nothing would not have an AUC of one half.
"""

import numpy as np

from milgpu.core.bags import Bags
from milgpu.storage.fingerprint import fingerprint

ROUNDING = 1e-5


def first_copies(bags: Bags, scores: np.ndarray) -> np.ndarray:
    """For each bag, the first with the same rows. Only bags whose sizes agree and whose scores nearly do are read."""
    order = np.lexsort((scores, bags.sizes))
    ranked, first, seen = scores[order], np.arange(len(bags)), dict[str, int]()
    near = (np.diff(bags.sizes[order]) == 0) & np.isclose(ranked[:-1], ranked[1:], ROUNDING, ROUNDING)
    for bag in np.union1d(order[:-1][near], order[1:][near]).tolist():
        first[bag] = seen.setdefault(fingerprint(bags[bag]), bag)
    return first
