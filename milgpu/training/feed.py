"""Bags on their way to a network: gathered into micro-batches, read ahead, moved to the device and scaled."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags, micro_batches, row_ranges
from milgpu.core.blocks import in_blocks
from milgpu.core.lazy import LazyBags
from milgpu.core.uploads import PIECE_BYTES, Buffers, Pieces, Resident, read_ahead, uploaded
from milgpu.runtime import processes
from milgpu.runtime.device import is_out_of_memory, memory_budget, staged

log = logging.getLogger(__name__)
Result = TypeVar("Result")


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


class _Request(NamedTuple):
    """The rows of one micro-batch."""

    indices: np.ndarray  # of its bags
    sizes: np.ndarray  # how many rows of each
    parts: list[np.ndarray | None] | None  # which rows of each, or None for all; None if no bag is sampled


class Feed:
    """A source of micro-batches on a device.

    Bags that are on disk, or on the host while the device is an accelerator, are read ahead by threads. The caller's
    thread waits for the device only to check the values of a file that is read for the first time.

    Parameters
    ----------
    bags : Bags
    device : torch.device
    max_instances : int
        The most instances of a micro-batch, but no bag is cut. It halves whenever the GPU runs out of memory.
    prepare : callable
        Applied on the device to each micro-batch's features, of shape (instances, features); a scaler, for one.
    reused : bool
        Whether the bags will be read many times. If so, and they fit the memory budget, they move to the device once.
        The feeds of one cohort on disk then share that copy.
    prepare_in_place : callable, optional
        Does what `prepare` does, but may overwrite its argument. It gets the features that are the feed's own copy.
    covariates : tensor of shape (bags, covariates), optional
        On the device. Each bag's follow the prepared features of all its instances.

    Attributes
    ----------
    width : int
        The number of columns that it gives.
    """

    def __init__(
        self,
        bags: Bags,
        device: torch.device,
        max_instances: int,
        prepare: Callable[[Tensor], Tensor],
        reused: bool = False,
        prepare_in_place: Callable[[Tensor], Tensor] | None = None,
        covariates: Tensor | None = None,
    ) -> None:
        self.device = device
        self.max_instances = max_instances
        self.covariates = covariates
        self.width = bags.n_features + (0 if covariates is None else covariates.shape[1])
        self.bags = bags
        self._prepare = prepare
        self._prepare_copy = prepare_in_place or prepare
        self._buffers = Buffers()
        self._resident: Resident | None = None
        self._x: Tensor | None = None  # of bags in memory, on the device if they are to stay there
        if not isinstance(bags, LazyBags):
            x = bags.x.detach()
            if x.device.type != "cpu":
                x = x.to(device)
            self._x = staged(x, device) if reused or x.nbytes <= PIECE_BYTES else x
        elif device.type != "cpu":
            self._resident = Resident.of(bags, device, make=reused)

    def __call__(
        self, plan: Iterable[np.ndarray], sample: Sample | None = None, with_attrs: bool = True
    ) -> Iterator[tuple[Bags, Tensor]]:
        """Give micro-batches, one after another.

        Parameters
        ----------
        plan : iterable of ndarray
            The indices of the bags of each micro-batch.
        sample : Sample, optional
            The instances to give. The default is all.
        with_attrs : bool
            Whether to give the instances' attributes, such as `coords`. They go to the device only if they are read.

        Yields
        ------
        bags : Bags
            On the device, and prepared.
        indices : tensor of shape (bags,)
            Their indices, on the device.
        """
        requests = [self._request(indices, sample) for indices in plan]
        for request, x in zip(requests, self._features(requests), strict=True):
            yield self._as_bags(request, x, self._attrs(request) if with_attrs else {})

    def rounded(self) -> "Feed":
        """A feed on the CPU that gives the same features in bfloat16. Bags in memory are held so, if they fit."""
        feed = copy.copy(self)
        feed._prepare = lambda x: self._prepare(x).bfloat16()
        feed._prepare_copy = lambda x: self._prepare_copy(x).bfloat16()
        if self._x is not None and 2 * self._x.numel() <= memory_budget(self.device):
            feed._x = in_blocks(feed._prepare, self._x)
            feed._prepare = feed._prepare_copy = lambda x: x
        return feed

    def micro_batches(self, indices: np.ndarray, sizes: np.ndarray | None = None) -> list[np.ndarray]:
        """Some bags, cut into micro-batches. `sizes` are those of all the bags' samples, if samples are taken."""
        return micro_batches(indices, self.bags.sizes if sizes is None else sizes, self.max_instances)

    def make_room(self, error: RuntimeError, sizes: np.ndarray) -> bool:
        """If bags of these sizes ran out of GPU memory, take less of it from now on. Say whether to try them again.

        Micro-batches are halved until each bag goes alone. The last resort is to give up the device's copy of bags
        from disk. One of several processes cannot go back at all, since the others would not.
        """
        if not is_out_of_memory(error) or processes.count() > 1:
            return False
        largest = min(self.max_instances, int(sizes.sum()))
        if len(sizes) > 1 and largest >= np.sort(sizes)[:2].sum():
            self.max_instances = largest // 2
            log.warning("the GPU ran out of memory; going on with max_instances=%d", self.max_instances)
            return True
        if self._resident is None or self._resident.x is None:
            return False
        self._resident.x = None
        log.warning("the GPU ran out of memory; going on with the slides off it")
        return True

    def retry(self, function: Callable[[], Result], sizes: np.ndarray) -> Result:
        """Call `function`, which takes micro-batches of bags of these sizes, until the memory suffices."""
        while True:
            try:
                return function()
            except RuntimeError as error:
                if not self.make_room(error, sizes):
                    raise

    def _request(self, indices: np.ndarray, sample: Sample | None) -> _Request:
        sizes = self.bags.sizes[indices]
        if sample is None or sizes.max() <= sample.size:
            return _Request(indices, sizes, None)
        parts = [sample.rows(bag, size) for bag, size in zip(indices.tolist(), sizes.tolist(), strict=True)]
        return _Request(indices, sizes.clip(0, sample.size), parts)

    def _features(self, requests: list[_Request]) -> Iterator[Tensor]:
        """Those of each micro-batch, on the device and prepared."""
        bags = self.bags
        if not isinstance(bags, LazyBags):
            assert self._x is not None
            return self._from_memory(self._x, bags.starts, requests)
        if self._resident is not None and self._resident.x is not None:
            return self._from_memory(self._resident.x, self._resident.starts[bags.numbers], requests)
        if self.device.type != "cpu":
            return self._sent_from_disk(bags, requests)
        row_bytes = bags.n_features * (bags.cache.dtype or torch.float64).itemsize
        tasks = ((partial(self._read, bags, request), request.sizes.sum() * row_bytes) for request in requests)
        return read_ahead(tasks, self.device)

    def _from_memory(self, x: Tensor, starts: np.ndarray, requests: list[_Request]) -> Iterator[Tensor]:
        """For bags that begin at these rows of `x`."""
        if x.device != self.device:
            sources = (partial(_selected_pieces, x, starts, request) for request in requests)
            yield from map(self._prepare_copy, self._sent(requests, sources, x.dtype))
            return
        for request in requests:
            own = starts[request.indices]
            if request.parts is None and (np.diff(own) == request.sizes[:-1]).all():  # adjacent bags need no copy
                yield self._prepare(x[own[0] : own[0] + request.sizes.sum()])
            else:
                yield self._prepare_copy(x.index_select(0, self.send(_rows_of(request, starts))))

    def _sent_from_disk(self, bags: LazyBags, requests: list[_Request]) -> Iterator[Tensor]:
        sources = (partial(_read_pieces, bags, request) for request in requests)
        for request, x in zip(requests, self._sent(requests, sources, bags.cache.dtype or torch.float64), strict=True):
            for (number, rows), own in zip(_stored(bags, request), x.split(request.sizes.tolist()), strict=True):
                if rows is None:
                    bags.cache.check(number, own)
            yield self._prepare_copy(x)

    def _sent(self, requests: list[_Request], sources: Iterable[Pieces], dtype: torch.dtype) -> Iterator[Tensor]:
        shapes = ((request.sizes.sum(), self.bags.n_features) for request in requests)
        room = (torch.empty(shape, dtype=dtype, device=self.device) for shape in shapes)
        return uploaded(zip(room, sources, strict=True), self.device)

    def _read(self, bags: LazyBags, request: _Request) -> Tensor:
        """The prepared rows of some bags on disk, for the CPU."""
        cache = bags.cache
        stored = _stored(bags, request)
        if cache.dtype is None:
            x = torch.cat([cache[number] if rows is None else cache[number][rows] for number, rows in stored])
        else:
            x = self._buffers.empty((int(request.sizes.sum()), bags.n_features), cache.dtype)
            for (number, rows), out in zip(stored, x.split(request.sizes.tolist()), strict=True):
                cache.read_into(number, out, rows)
        return self._prepare_copy(x)

    def _attrs(self, request: _Request) -> dict[str, Tensor]:
        """The attributes of a micro-batch's instances, on the device where they are stored."""
        stored = self.bags.stored_instance_attrs
        if not stored:
            return {}
        rows = torch.from_numpy(_rows_of(request, self.bags.starts))
        return {name: values[rows] for name, values in stored.items()}

    def _as_bags(self, request: _Request, x: Tensor, attrs: dict[str, Tensor]) -> tuple[Bags, Tensor]:
        indices, sizes, _ = request
        integers = np.concatenate([indices, [0], np.cumsum(sizes), np.repeat(np.arange(len(sizes)), sizes)])
        indices_on_device, offsets, bag_of_row = self.send(integers).split([len(indices), len(indices) + 1, len(x)])
        if self.covariates is not None:
            covariates = self.covariates.index_select(0, indices_on_device).to(x.dtype)
            x = torch.cat([x, covariates.index_select(0, bag_of_row)], 1)
        micro_batch = Bags.from_offsets(
            x, sizes, offsets, bag_of_row, ids=self.bags.ids[indices], schema=self.bags.schema, instance_attrs=attrs
        )
        return micro_batch, indices_on_device

    def send(self, integers: np.ndarray) -> Tensor:
        """Some integers on the device. An upload from ordinary memory would wait for the GPU."""
        values = torch.from_numpy(integers)
        if self.device.type == "cuda":
            return values.pin_memory().to(self.device, non_blocking=True)
        return values.to(self.device)


def _rows_of(request: _Request, starts: np.ndarray) -> np.ndarray:
    """A micro-batch's rows in a matrix where the bags have these `starts`."""
    indices, sizes, parts = request
    if parts is None:
        return row_ranges(starts[indices], sizes)
    within_bag = [np.arange(size) if rows is None else rows for size, rows in zip(sizes, parts, strict=True)]
    return np.repeat(starts[indices], sizes) + np.concatenate(within_bag)


def _stored(bags: LazyBags, request: _Request) -> list[tuple[int, np.ndarray | None]]:
    """For each bag of a micro-batch, its number in the cache, and its rows or None for all."""
    numbers = bags.numbers[request.indices].tolist()
    return list(zip(numbers, request.parts or [None] * len(numbers), strict=True))


def _selected_pieces(x: Tensor, starts: np.ndarray, request: _Request, buffer: Tensor) -> Iterator[Tensor]:
    for rows in torch.from_numpy(_rows_of(request, starts)).split(len(buffer)):
        yield torch.index_select(x, 0, rows, out=buffer[: len(rows)])


def _read_pieces(bags: LazyBags, request: _Request, buffer: Tensor) -> Iterator[Tensor]:
    for number, rows in _stored(bags, request):
        yield from bags.cache.pieces(number, buffer, rows)
