"""Where Diverse Density's search begins: at instances of positive bags, among which must be a positive one."""

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.solvers.distances import nearest_in_sets

WHOLE_BAGS = 4  # only a whole positive bag is sure to hold a positive instance; from several, one will be typical
REFERENCE_BAGS = 20  # of each class, against which candidates are screened


def starting_centres(bags: Bags, y: np.ndarray, most: int, seed: int | None) -> Tensor:
    """Instances of randomly drawn positive bags.

    If `WHOLE_BAGS` bags have more than `most` instances, the ones are taken that lie nearest to other positive bags,
    compared with negative ones.

    Parameters
    ----------
    bags : Bags
    y : ndarray of shape (bags,)
        0 or 1.
    most : int
    seed : int or None

    Returns
    -------
    tensor of shape (at most `most`, features)
    """
    rng = np.random.default_rng(seed)
    positives = rng.permutation(np.flatnonzero(y))
    candidates = bags.take(positives[:WHOLE_BAGS])
    if candidates.n_instances <= most:
        return bags.x[torch.from_numpy(bags.rows_of(positives)[:most]).to(bags.device)]
    negatives = rng.permutation(np.flatnonzero(y == 0))
    to_negatives = _distances(candidates, bags.take(negatives[:REFERENCE_BAGS])).mean(1)
    others = positives[:REFERENCE_BAGS]
    # The distance to a candidate's own bag is 0, and does not count.
    to_positives = _distances(candidates, bags.take(others)).sum(1) / max(1, len(others) - 1)
    best_first = (to_positives - to_negatives).argsort(stable=True)
    return candidates.x[best_first[:most]]


def _distances(candidates: Bags, bags: Bags) -> Tensor:
    """The squared distance from each candidate instance to each bag's nearest, of shape (instances, bags)."""
    return torch.cat([block for _, block in nearest_in_sets(candidates.x, bags.x, bags.index, len(bags))])
