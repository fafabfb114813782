"""Bags that stay on disk until they are asked for."""

import threading
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.schema import Schema
from milgpu.runtime.errors import InputError
from milgpu.runtime.limits import most_bytes


class Stored(Protocol):
    """One bag on disk."""

    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def checksum(self) -> int: ...
    def read(self) -> Tensor: ...


class Cache:
    """Reads bags, and keeps the latest up to a number of bytes. Threads may share it."""

    def __init__(self, bags: Sequence[Stored], capacity: int) -> None:
        self.bags, self.capacity, self.held = bags, capacity, 0
        self._kept: OrderedDict[int, Tensor] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.bags, self.capacity)

    def __getitem__(self, number: int) -> Tensor:
        with self._lock:
            if number in self._kept:
                self._kept.move_to_end(number)
                return self._kept[number]
        x = self.bags[number].read()
        with self._lock:
            if number not in self._kept and x.nbytes <= self.capacity:
                self._kept[number], self.held = x, self.held + x.nbytes
                while self.held > self.capacity:
                    self.held -= self._kept.popitem(last=False)[1].nbytes
        return x


class LazyBags(Bags):
    """`Bags` whose sizes are known and whose features are not yet read. Its slices share one cache.

    The deep learners read a few bags at a time. Any other learner, and `x`, reads them all.
    """

    def __init__(self, bags: Sequence[Stored], ids: ArrayLike, cache_bytes: int, schema: Schema | None = None) -> None:
        self.cache, self.numbers = Cache(bags, cache_bytes), np.arange(len(bags))
        self.sizes, self.ids = np.array([bag.shape[0] for bag in bags], dtype=np.int64), np.asarray(ids)
        self.schema, self.source_rows = schema or Schema(), None

    def __iter__(self) -> Iterator[Tensor]:
        return (self.cache[number] for number in self.numbers.tolist())

    def _select(self, key: Any) -> Tensor | Bags:
        if self.numbers[key].ndim == 0:
            return self.cache[int(self.numbers[key])]
        part = object.__new__(LazyBags)
        part.cache, part.schema, part.source_rows = self.cache, self.schema, None
        part.numbers, part.sizes, part.ids = self.numbers[key], self.sizes[key], self.ids[key]
        return part

    @property
    def x(self) -> Tensor:  # type: ignore[override]
        return self.loaded().x

    @property
    def n_features(self) -> int:
        return self.cache.bags[0].shape[1]

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def loaded(self) -> Bags:
        # A learner holds them as read, in float64, and scaled.
        if (needed := 20 * self.n_instances * self.n_features) > most_bytes():
            raise InputError(
                f"these bags would take {needed / 1e9:,.0f} GB in memory; use a deep learner, such as abmil"
            )
        return self._like(torch.cat(list(self)), self.sizes, self.ids)

    def with_features(self, x: Tensor, schema: Schema | None = None) -> Bags:
        return self._like(torch.empty((self.n_instances, 0)), self.sizes, self.ids).with_features(x, schema)

    def digest(self) -> int:
        return zlib.crc32(
            np.array([self.cache.bags[number].checksum for number in self.numbers.tolist()], np.int64).tobytes()
        )
