"""Bags on their way to a network: gathered into micro-batches, read ahead, moved to the device and scaled."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.lazy import LazyBags
from milgpu.runtime.device import memory_budget

READERS = 2  # threads
READ_AHEAD = 2  # micro-batches


class _Gathered(NamedTuple):
    """A micro-batch that is ready to be moved to the device."""

    indices: np.ndarray  # of its bags
    x: Tensor
    integers: Tensor  # the indices, the offsets and each row's bag, joined so that they take one transfer


class Feed:
    """A source of micro-batches on a device. Nothing here waits for the device.

    Bags that are on disk, or on the host while the device is an accelerator, are read ahead by threads, into pinned
    memory on CUDA.

    Parameters
    ----------
    bags : Bags
    device : torch.device
    prepare : callable
        Applied on the device to each micro-batch's features, of shape (instances, features); a scaler, for one.
    reused : bool
        Whether the bags will be read many times. If so, and they fit the memory budget, they move to the device once.
    """

    def __init__(
        self, bags: Bags, device: torch.device, prepare: Callable[[Tensor], Tensor], reused: bool = False
    ) -> None:
        self.device = device
        self.prepare = prepare
        self.pinned = device.type == "cuda"
        lazy = isinstance(bags, LazyBags)
        if not lazy:
            x = bags.x.detach()
            on_accelerator = x.device.type != "cpu"
            if on_accelerator or (reused and x.nbytes <= memory_budget(device) // 2):
                x = x.to(device)
            bags = bags.with_features(x)
        self.bags = bags
        self.ahead = lazy or bags.device != device

    def __call__(self, plan: Iterable[np.ndarray]) -> Iterator[tuple[Bags, Tensor]]:
        """Give micro-batches, one after another.

        Parameters
        ----------
        plan : iterable of ndarray
            The indices of the bags of each micro-batch.

        Yields
        ------
        bags : Bags
            On the device, and prepared.
        indices : tensor of shape (bags,)
            Their indices, on the device.
        """
        if self.ahead:
            yield from self._read_ahead(iter(plan))
        else:
            for indices in plan:
                yield self._move(self._gather(indices))

    def _read_ahead(self, plan: Iterator[np.ndarray]) -> Iterator[tuple[Bags, Tensor]]:
        # A thread that pins memory would otherwise open the first GPU, whichever is ours.
        initializer = partial(torch.cuda.set_device, self.device) if self.pinned else None
        with ThreadPoolExecutor(READERS, "milgpu-reader", initializer) as pool:
            pending = deque(pool.submit(self._gather, indices) for indices in islice(plan, READ_AHEAD))
            while pending:
                gathered = pending.popleft().result()
                indices = next(plan, None)
                if indices is not None:
                    pending.append(pool.submit(self._gather, indices))
                yield self._move(gathered)

    def _gather(self, indices: np.ndarray) -> _Gathered:
        x = self._features(indices)
        if self.pinned and x.device.type == "cpu":
            x = x.pin_memory()
        sizes = self.bags.sizes[indices]
        bag_of_row = np.repeat(np.arange(len(sizes)), sizes)
        integers = np.concatenate([indices, [0], np.cumsum(sizes), bag_of_row])
        return _Gathered(indices, x, torch.from_numpy(integers))

    def _features(self, indices: np.ndarray) -> Tensor:
        """The rows of some bags, of shape (instances, features), on the device that holds them."""
        bags = self.bags
        if isinstance(bags, LazyBags):
            matrices = [bags[int(index)] for index in indices]
            return matrices[0] if len(matrices) == 1 else torch.cat(matrices)
        if (np.diff(indices) == 1).all():  # adjacent bags need no copy
            start = bags.starts[indices[0]]
            return bags.x[start : start + bags.sizes[indices].sum()]
        rows = torch.from_numpy(bags.rows_of(indices))
        return bags.x.index_select(0, self._send(rows, bags.device))

    def _move(self, gathered: _Gathered) -> tuple[Bags, Tensor]:
        indices, x, integers = gathered
        prepared = self.prepare(self._send(x, self.device))
        micro_batch = self.bags._like(prepared, self.bags.sizes[indices], self.bags.ids[indices])
        lengths = [len(indices), len(indices) + 1, len(x)]
        indices_on_device, offsets, bag_of_row = self._send(integers, self.device).split(lengths)
        # Fill the cached properties, which would otherwise make transfers of their own.
        vars(micro_batch).update(offsets=offsets, index=bag_of_row)
        return micro_batch, indices_on_device

    def _send(self, values: Tensor, device: torch.device) -> Tensor:
        if values.device == device:
            return values
        if self.pinned:
            return values.pin_memory().to(device, non_blocking=True)
        return values.to(device)
