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
from milgpu.core.lazy import READERS, LazyBags
from milgpu.runtime.device import memory_budget
from milgpu.training.buffers import Buffers
from milgpu.training.resident import Resident
from milgpu.training.sampling import Sample

READ_AHEAD = READERS + 1  # micro-batches; a reader that has finished a small one need not wait for a large one

Parts = list[np.ndarray | None]  # for each bag, the rows to take, or None for all


class _Gathered(NamedTuple):
    """A micro-batch that is ready to be moved to the device."""

    indices: np.ndarray  # of its bags
    sizes: np.ndarray
    x: Tensor
    prepare: Callable[[Tensor], Tensor] | None  # what is still to be done to `x`, on the device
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
        The feeds of one cohort on disk then share that copy.
    prepare_in_place : callable, optional
        Does what `prepare` does, but may overwrite its argument. It gets the features that are the feed's own copy.
    covariates : tensor of shape (bags, covariates), optional
        On the device. Each bag's follow the prepared features of all its instances.
    """

    def __init__(
        self,
        bags: Bags,
        device: torch.device,
        prepare: Callable[[Tensor], Tensor],
        reused: bool = False,
        prepare_in_place: Callable[[Tensor], Tensor] | None = None,
        covariates: Tensor | None = None,
    ) -> None:
        self.device = device
        self.covariates = covariates
        self.prepare = prepare
        self.pinned = device.type == "cuda"
        self._prepare_in_place = prepare_in_place
        self._buffers = Buffers(self.pinned)
        # The tensor that holds the bags, unless they are read from disk, and each bag's first row in it.
        self._x: Tensor | None = None
        self._starts = bags.starts
        self.bags = bags
        if not isinstance(bags, LazyBags):
            x = bags.x.detach()
            on_accelerator = x.device.type != "cpu"
            if on_accelerator or (reused and x.nbytes <= memory_budget(device) // 2):
                x = x.to(device)
            self.bags = bags.with_features(x)
            self._x = x
        elif device.type != "cpu":
            self._use_resident(bags, Resident.of(bags, device, make=reused))
        self.ahead = self._x is None or self._x.device != device

    def __call__(self, plan: Iterable[np.ndarray], sample: Sample | None = None) -> Iterator[tuple[Bags, Tensor]]:
        """Give micro-batches, one after another.

        Parameters
        ----------
        plan : iterable of ndarray
            The indices of the bags of each micro-batch.
        sample : Sample, optional
            The instances to give. The default is all.

        Yields
        ------
        bags : Bags
            On the device, and prepared.
        indices : tensor of shape (bags,)
            Their indices, on the device.
        """
        gather = partial(self._gather, sample=sample)
        for gathered in self._read_ahead(gather, iter(plan)) if self.ahead else map(gather, plan):
            yield self._move(gathered)

    def whole(self) -> Tensor:
        """All the instances of bags in memory, on the device and prepared."""
        x = self.prepare(self.bags.x.to(self.device))
        if self.covariates is None:
            return x
        return torch.cat([x, self.covariates.index_select(0, self.bags.index.to(self.device))], 1)

    def _use_resident(self, bags: LazyBags, resident: Resident | None) -> None:
        """Send the bags that the device's copy lacks, and take all from there."""
        if resident is None:
            return
        starts = resident.starts[bags.numbers]
        missing = np.flatnonzero(~resident.filled[bags.numbers])
        for gathered in self._read_ahead(self._gather, iter(missing[:, None])):
            (bag,) = gathered.indices
            resident.x[starts[bag] : starts[bag] + len(gathered.x)].copy_(gathered.x, non_blocking=self.pinned)
            resident.filled[bags.numbers[bag]] = True
        self._x = resident.x
        self._starts = starts

    def _read_ahead(self, gather: Callable[[np.ndarray], _Gathered], plan: Iterator[np.ndarray]) -> Iterator[_Gathered]:
        # A thread that pins memory would otherwise open the first GPU, whichever is ours.
        initializer = partial(torch.cuda.set_device, self.device) if self.pinned else None
        with ThreadPoolExecutor(READERS, "milgpu-reader", initializer) as pool:
            pending = deque(pool.submit(gather, indices) for indices in islice(plan, READ_AHEAD))
            while pending:
                gathered = pending.popleft().result()
                indices = next(plan, None)
                if indices is not None:
                    pending.append(pool.submit(gather, indices))
                yield gathered

    def _gather(self, indices: np.ndarray, sample: Sample | None = None) -> _Gathered:
        sizes = self.bags.sizes[indices]
        parts: Parts | None = None
        if sample is not None and sizes.max() > sample.size:
            parts = [sample.rows(bag, size) for bag, size in zip(indices.tolist(), sizes.tolist(), strict=True)]
            sizes = sizes.clip(0, sample.size)
        if self._x is None:
            x = self._read(indices, sizes, parts or [None] * len(indices))
            is_copy = True
        else:
            x, is_copy = self._select(self._x, indices, sizes, parts)
        prepare: Callable[[Tensor], Tensor] | None = self.prepare
        if self._prepare_in_place and (is_copy or x.device != self.device):
            prepare = self._prepare_in_place
            if self.device.type == "cpu":  # here, a reader's thread does it
                x = prepare(x)
                prepare = None
        if self.pinned and x.device.type == "cpu":
            x = x.pin_memory()  # which copies nothing that is pinned already
        bag_of_row = np.repeat(np.arange(len(sizes)), sizes)
        integers = np.concatenate([indices, [0], np.cumsum(sizes), bag_of_row])
        return _Gathered(indices, sizes, x, prepare, torch.from_numpy(integers))

    def _read(self, indices: np.ndarray, sizes: np.ndarray, parts: Parts) -> Tensor:
        """The rows of some bags on disk, of shape (instances, features), as a copy on the host."""
        bags = self.bags
        assert isinstance(bags, LazyBags)
        cache = bags.cache
        numbers = bags.numbers[indices].tolist()
        if cache.dtype is None:
            pairs = zip(numbers, parts, strict=True)
            return torch.cat([cache[number] if rows is None else cache[number][rows] for number, rows in pairs])
        x = self._buffers.empty((int(sizes.sum()), bags.n_features), cache.dtype)
        for number, out, rows in zip(numbers, x.split(sizes.tolist()), parts, strict=True):
            cache.read_into(number, out, rows)
        return x

    def _select(self, x: Tensor, indices: np.ndarray, sizes: np.ndarray, parts: Parts | None) -> tuple[Tensor, bool]:
        """The rows of some bags in memory, on the device that holds them, and whether they are a copy."""
        starts = self._starts[indices]
        if parts is None and (np.diff(starts) == sizes[:-1]).all():  # adjacent bags need no copy
            return x[starts[0] : starts[0] + sizes.sum()], False
        if parts is None:
            within_bag = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        else:
            pairs = zip(sizes, parts, strict=True)
            within_bag = np.concatenate([np.arange(size) if rows is None else rows for size, rows in pairs])
        rows = torch.from_numpy(np.repeat(starts, sizes) + within_bag)
        return x.index_select(0, self._send(rows, x.device)), True

    def _move(self, gathered: _Gathered) -> tuple[Bags, Tensor]:
        indices, sizes, x, prepare, integers = gathered
        x = self._send(x, self.device)
        lengths = [len(indices), len(indices) + 1, len(x)]
        indices_on_device, offsets, bag_of_row = self._send(integers, self.device).split(lengths)
        x = prepare(x) if prepare else x
        if self.covariates is not None:
            x = torch.cat([x, self.covariates.index_select(0, indices_on_device).index_select(0, bag_of_row)], 1)
        micro_batch = self.bags._like(x, sizes, self.bags.ids[indices])
        # Fill the cached properties, which would otherwise make transfers of their own.
        vars(micro_batch).update(offsets=offsets, index=bag_of_row)
        return micro_batch, indices_on_device

    def _send(self, values: Tensor, device: torch.device) -> Tensor:
        if values.device == device:
            return values
        if self.pinned:
            return values.pin_memory().to(device, non_blocking=True)
        return values.to(device)
