"""A cohort from disk on a device: one contiguous copy that all folds share, and the moments that are taken there."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from milgpu.core.lazy import Cache, LazyBags
from milgpu.core.moments import Moments
from milgpu.core.uploads import uploaded
from milgpu.runtime import monitor
from milgpu.runtime.device import is_out_of_memory, memory_budget


class Resident:
    """Room for all the bags of a cache, unscaled. A bag is sent there when it is first needed.

    Parameters
    ----------
    cache : Cache
    device : torch.device

    Attributes
    ----------
    x : tensor of shape (instances, features), or None
        None if there is no room, or it has been given up. The bags are then read whenever they are needed.
    starts : ndarray of shape (bags,)
        Each bag's first row.
    """

    def __init__(self, cache: Cache, device: torch.device) -> None:
        self._sizes = np.array([bag.shape[0] for bag in cache.bags])
        self.starts = np.cumsum(self._sizes) - self._sizes
        self._is_filled = np.zeros(len(self._sizes), bool)
        self.x: Tensor | None = None
        try:
            self.x = torch.empty((self._sizes.sum(), cache.bags[0].shape[1]), dtype=cache.dtype, device=device)
        except RuntimeError as error:  # another process may have taken what the budget counted on
            if not is_out_of_memory(error):
                raise

    @classmethod
    def of(cls, bags: LazyBags, device: torch.device, make: bool) -> "Resident | None":
        """The copy on a device of the cohort that some bags are from, with those bags in it.

        With `make`, it is made if it fits the memory budget.
        """
        cache = bags.cache
        is_missing = device not in cache.on_devices
        if is_missing and make and cache.dtype is not None and cache.n_bytes <= memory_budget(device):
            cache.on_devices[device] = cls(cache, device)
        resident: Resident | None = cache.on_devices.get(device)
        if resident is None or resident.x is None:
            return None
        resident._fill(cache, np.unique(bags.numbers).tolist(), device)
        return resident

    def holds(self, number: int) -> bool:
        """Whether a bag's rows are here."""
        return self.x is not None and bool(self._is_filled[number])

    def __getitem__(self, number: int) -> Tensor:
        """A bag's rows."""
        assert self.x is not None
        return self.x[self.starts[number] : self.starts[number] + self._sizes[number]]

    def _fill(self, cache: Cache, numbers: list[int], device: torch.device) -> None:
        for number in numbers:
            if self._is_filled[number]:
                cache.notice_change(number)
        missing = [number for number in numbers if not self._is_filled[number]]
        if missing:
            for number, _ in zip(missing, _sent(cache, missing, map(self.__getitem__, missing), device), strict=True):
                self._is_filled[number] = True


def _sent(cache: Cache, numbers: list[int], destinations: Iterable[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Some bags, each once it has arrived at its destination, and has been checked there."""
    sources = (partial(cache.pieces, number) for number in numbers)
    with monitor.progress("reading", len(numbers)) as advance:
        for number, x in zip(numbers, uploaded(zip(destinations, sources, strict=True), device), strict=True):
            cache.check(number, x)
            advance(1)
            yield x


def moments_on_device(
    bags: LazyBags, device: torch.device, prepare: Callable[[Tensor], Tensor] = Tensor.double
) -> Iterator[Moments]:
    """Each bag's `Moments.of`, taken on a device and given on the host. The bags stay there if the cohort fits."""
    cache = bags.cache
    numbers = bags.numbers.tolist()
    resident = Resident.of(bags, device, make=True)
    if resident is None:
        shapes = (cache.bags[number].shape for number in numbers)
        room = (torch.empty(shape, dtype=cache.dtype or torch.float64, device=device) for shape in shapes)
        on_device = _sent(cache, numbers, room, device)
    else:
        on_device = map(resident.__getitem__, numbers)
    for x in on_device:
        moments = Moments.of(x, prepare)
        assert moments.some_rows is not None
        low, high, mean, variance = torch.stack([moments.low, moments.high, moments.mean, moments.variance]).cpu()
        yield Moments(moments.count, low, high, mean, variance, moments.some_rows.cpu())
