"""Training on a random part of each large bag."""

from typing import NamedTuple

import numpy as np


class Sample(NamedTuple):
    """One epoch's choice of instances. A bag's part depends neither on its batch nor on the process that reads it.

    Attributes
    ----------
    size : int
        The most instances of a bag.
    seed, epoch : int
    """

    size: int
    seed: int
    epoch: int

    def rows(self, bag: int, n_instances: int) -> np.ndarray | None:
        """Distinct rows of a bag in their own order, which TransMIL may rely on; or None, for all of them."""
        if n_instances <= self.size:
            return None
        rng = np.random.default_rng(np.random.SeedSequence([self.seed, self.epoch], spawn_key=[bag]))
        return np.sort(rng.choice(n_instances, self.size, replace=False, shuffle=False))
