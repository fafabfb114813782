"""One contiguous copy of a cohort on a device, which all folds share."""

import numpy as np
import torch

from milgpu.core.lazy import Cache, LazyBags
from milgpu.runtime.device import memory_budget


class Resident:
    """Room for all the bags of a cache, unscaled. A bag is sent there when a feed first needs it.

    Parameters
    ----------
    cache : Cache
        It has a `dtype`.
    device : torch.device

    Attributes
    ----------
    x : tensor of shape (instances, features)
    starts : ndarray of shape (bags,)
        Each bag's first row.
    filled : bool ndarray of shape (bags,)
        Whether its rows are there.
    """

    def __init__(self, cache: Cache, device: torch.device) -> None:
        sizes = np.array([bag.shape[0] for bag in cache.bags])
        self.x = torch.empty((int(sizes.sum()), cache.bags[0].shape[1]), dtype=cache.dtype, device=device)
        self.starts = np.cumsum(sizes) - sizes
        self.filled = np.zeros(len(sizes), bool)

    @classmethod
    def of(cls, bags: LazyBags, device: torch.device, make: bool) -> "Resident | None":
        """The copy on a device of the cohort that some bags are from. With `make`, it is made if it fits the budget."""
        cache = bags.cache
        is_missing = device not in cache.on_devices
        if is_missing and make and cache.dtype is not None and cache.n_bytes <= memory_budget(device):
            cache.on_devices[device] = cls(cache, device)
        return cache.on_devices.get(device)
