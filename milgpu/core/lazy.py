"""Bags that stay on disk until they are asked for."""

import math
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, Protocol, TypeVar, cast, runtime_checkable

import joblib
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.blocks import Moments
from milgpu.core.schema import Schema
from milgpu.runtime import monitor
from milgpu.runtime.device import has_taken_a_gpu
from milgpu.runtime.errors import InputError
from milgpu.runtime.limits import most_bytes

FEWEST_READERS = 2  # threads
MOST_READERS = 8  # which keep a fast card's bus busy
VAST_BYTES = 2**33  # of a cohort that may not stay in the system's cache from one fold to the next
Returned = TypeVar("Returned")


@cache
def count_readers() -> int:
    """How many threads read bags from disk: one for every two cores that this process may use, within limits."""
    return min(max(joblib.cpu_count() // 2, FEWEST_READERS), MOST_READERS)


class Stored(Protocol):
    """One bag on disk."""

    @property
    def shape(self) -> tuple[int, int]:
        """`(instances, features)`, known without reading the features."""

    @property
    def checksum(self) -> int:
        """A number from the bag's content, or from a part of it, that is known without reading the features."""

    def read(self) -> Tensor:
        """Read the features, as a tensor of shape (instances, features)."""


@runtime_checkable
class Streamed(Stored, Protocol):
    """A bag on disk that can be read into memory that the reader brings."""

    @property
    def dtype(self) -> torch.dtype:
        """That of its features."""

    def read_into(self, out: Tensor, rows: np.ndarray | None = None) -> None:
        """Fill a contiguous tensor of this `dtype` with all the rows, or with those that `rows` names."""


@runtime_checkable
class Piecewise(Streamed, Protocol):
    """A bag on disk that can pass through a small buffer, and leaves the check of its values to their destination."""

    def pieces(self, buffer: Tensor) -> Iterator[Tensor]:
        """Fill the first rows of a contiguous buffer with the bag's next rows and yield them, until all have passed."""

    def check_once(self, x: Tensor) -> None:
        """Raise `InputError` unless all the bag's rows, on any device, are sound. After one pass it does nothing."""

    def check_unchanged(self) -> None:
        """Raise `InputError` if the bag has changed on disk since it was found."""


@runtime_checkable
class Watched(Protocol):
    """A bag on disk that can tell when its copy in memory is out of date."""

    def warn_if_changed(self) -> None:
        """Warn if the bag has changed on disk since it was found."""


def in_pieces(x: Tensor, buffer: Tensor) -> Iterator[Tensor]:
    """The rows of a matrix, as `Piecewise.pieces` gives them."""
    return (buffer[: len(part)].copy_(part) for part in x.split(len(buffer)))


class Cache:
    """A least-recently-used cache of bags. `cache[index]` gives a bag's tensor, and reads it if need be.

    Threads may share it. A pickled copy starts empty.

    Parameters
    ----------
    bags : sequence of Stored
    capacity : int
        The most bytes to hold.

    Attributes
    ----------
    held : int
        The bytes held now.
    dtype : torch.dtype or None
        The narrowest that holds all the bags exactly, if they are `Streamed`.
    n_bytes : int
        Of all the bags, if there is a `dtype`.
    on_devices : dict from torch.device to core.uploads.Resident
        Where feeds keep the copy that they share on a device.
    known_moments : dict from int to Moments
        Each bag's, on the host, once they have been taken there or on a device.
    row_digests : dict from int to int
        Where the search for copies keeps a hash of each bag that it has read.
    """

    def __init__(self, bags: Sequence[Stored], capacity: int) -> None:
        self.bags = bags
        self.capacity = capacity
        self.held = 0
        dtypes = [bag.dtype for bag in bags if isinstance(bag, Streamed)]
        self.dtype = reduce(torch.promote_types, dtypes) if len(dtypes) == len(bags) > 0 else None
        self.n_bytes = sum(math.prod(bag.shape) for bag in bags) * (self.dtype.itemsize if self.dtype else 0)
        self.on_devices: dict[torch.device, Any] = {}
        self.row_digests: dict[int, int] = {}
        self.known_moments: dict[int, Moments] = {}
        self._checksums: dict[int, int] = {}
        self._is_watched = [isinstance(bag, Watched) for bag in bags]
        self._is_piecewise = [
            self.n_bytes > capacity and isinstance(bag, Piecewise) and bag.dtype == self.dtype for bag in bags
        ]
        self._tensors: OrderedDict[int, Tensor] = OrderedDict()  # the least recently used first
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.bags, self.capacity)

    def __getitem__(self, index: int) -> Tensor:
        with self._lock:
            x = self._tensors.get(index)
            if x is not None:
                self._tensors.move_to_end(index)
        if x is not None:
            self._warn_if_changed(index)
            return x
        x = self.bags[index].read()  # outside the lock, so that threads read in parallel
        with self._lock:
            if index not in self._tensors and x.nbytes <= self.capacity:
                self._store(index, x)
        return x

    def read_into(self, index: int, out: Tensor, rows: np.ndarray | None = None) -> None:
        """Fill a contiguous tensor with a bag's rows, or with some of them.

        Bags that do not all fit pass the cache by: in a shuffled epoch, a bag is gone before its next turn.
        """
        bag = self.bags[index]
        if self.n_bytes > self.capacity and isinstance(bag, Streamed) and bag.dtype == out.dtype:
            bag.read_into(out, rows)
        else:
            out.copy_(self[index] if rows is None else self[index][rows])

    def some_rows(self, index: int, rows: np.ndarray) -> Tensor:
        """A few of a bag's rows, on the host. They come from a device that holds the bag, if there is one."""
        for copy in self.on_devices.values():
            if copy.holds(index):
                return copy[index][torch.from_numpy(rows)].cpu()
        x = torch.empty((len(rows), self.bags[index].shape[1]), dtype=self.dtype or torch.float64)
        self.read_into(index, x, rows)
        return x

    def pieces(self, index: int, buffer: Tensor, rows: np.ndarray | None = None) -> Iterator[Tensor]:
        """A bag's rows, or some, as `Piecewise.pieces` gives them. A whole bag must then be given to `check`."""
        if self._is_piecewise[index] and rows is None:
            yield from cast(Piecewise, self.bags[index]).pieces(buffer)
            return
        size = self.bags[index].shape[0] if rows is None else len(rows)
        x = buffer[:size] if size <= len(buffer) else torch.empty((size, buffer.shape[1]), dtype=buffer.dtype)
        self.read_into(index, x, rows)
        yield from [x] if size <= len(buffer) else in_pieces(x, buffer)

    def check(self, index: int, x: Tensor) -> None:
        """Raise `InputError` unless the rows that `pieces` gave of a whole bag, on any device, are sound."""
        if self._is_piecewise[index]:
            cast(Piecewise, self.bags[index]).check_once(x)

    def notice_change(self, index: int) -> None:
        """For the holder of a copy of a bag: if the bag has changed on disk, raise or warn as reading it would."""
        if self._is_piecewise[index]:
            cast(Piecewise, self.bags[index]).check_unchanged()
        else:
            self._warn_if_changed(index)

    def _warn_if_changed(self, index: int) -> None:
        if self._is_watched[index]:
            cast(Watched, self.bags[index]).warn_if_changed()

    def moments(self, index: int) -> Moments:
        """A bag's moments. They are computed once, for all the folds that train on it."""
        if index not in self.known_moments:
            self.known_moments[index] = Moments.of(self._whole(index))
        return self.known_moments[index]

    def checksum(self, index: int) -> int:
        """The CRC-32 of all a bag's rows, computed once."""
        if index not in self._checksums:
            self.first_reading(index)
        return self._checksums[index]

    def first_reading(self, index: int) -> Tensor:
        """All a bag's rows. The same reading gives its checksum, and its moments unless a GPU is in use for that."""
        x = self._whole(index)
        self._checksums[index] = zlib.crc32(x.contiguous().view(torch.uint8).numpy().data)
        if index not in self.known_moments and not has_taken_a_gpu():
            self.known_moments[index] = Moments.of(x)
        return x

    def _whole(self, index: int) -> Tensor:
        if self.dtype is None:
            return self[index]
        bag = cast(Streamed, self.bags[index])
        x = torch.empty(bag.shape, dtype=bag.dtype)
        self.read_into(index, x)
        return x

    def _store(self, index: int, x: Tensor) -> None:
        self._tensors[index] = x
        self.held += x.nbytes
        while self.held > self.capacity:
            _, evicted = self._tensors.popitem(last=False)
            self.held -= evicted.nbytes


@dataclass(frozen=True, eq=False)
class _Part:
    """Some rows of one of a cache's bags, as a `Streamed` bag."""

    cache: Cache
    number: int
    rows: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.cache.bags[self.number].shape[1]

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.rows.tobytes(), self.cache.bags[self.number].checksum)

    @property
    def dtype(self) -> torch.dtype:
        return self.cache.dtype or torch.float64

    def read(self) -> Tensor:
        return self.cache.some_rows(self.number, self.rows).to(self.dtype)

    def read_into(self, out: Tensor, rows: np.ndarray | None = None) -> None:
        self.cache.read_into(self.number, out, self.rows if rows is None else self.rows[rows])


class LazyBags(Bags):
    """`Bags` whose sizes are known and whose features are not yet read. Its slices share one cache.

    The deep learners read a few bags at a time. Any other learner, and `x`, reads them all.

    Parameters
    ----------
    bags : sequence of Stored
    ids : array of shape (bags,)
        A name for each bag.
    cache_bytes : int
        The capacity of the cache.
    schema : Schema, optional

    Attributes
    ----------
    cache : Cache
    numbers : ndarray of shape (bags,)
        Each bag's index into `cache.bags`.
    """

    def __init__(self, bags: Sequence[Stored], ids: ArrayLike, cache_bytes: int, schema: Schema | None = None) -> None:
        self.cache = Cache(bags, cache_bytes)
        self.numbers = np.arange(len(bags))
        self.sizes = np.array([bag.shape[0] for bag in bags], dtype=np.int64)
        self.ids = np.asarray(ids)
        self.schema = schema or Schema()

    def __iter__(self) -> Iterator[Tensor]:
        return (self.cache[number] for number in self.numbers.tolist())

    def _select(self, key: Any) -> Tensor | Bags:
        numbers = self.numbers[key]
        if numbers.ndim == 0:
            return self.cache[int(numbers)]
        subset = self._rebuilt(LazyBags, key)
        subset.cache = self.cache
        subset.numbers = numbers
        return subset

    def _filled_parts(self, shell: Bags, rows: np.ndarray, owners: np.ndarray) -> Bags:
        stored: list[Stored] = []
        for owner, own in zip(owners.tolist(), np.split(rows, shell.starts[1:]), strict=True):
            number = int(self.numbers[owner])
            is_whole = len(own) == self.sizes[owner]
            stored.append(self.cache.bags[number] if is_whole else _Part(self.cache, number, own - self.starts[owner]))
        parts = shell._rebuilt(LazyBags)
        parts.cache = Cache(stored, self.cache.capacity)
        parts.numbers = np.arange(len(stored))
        return parts

    @property
    def x(self) -> Tensor:  # type: ignore[override]
        """Tensor of shape (instances, features). Every access reads all the bags."""
        return self.loaded().x

    @property
    def n_features(self) -> int:
        return self.cache.bags[0].shape[1]

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def staged(self, device: torch.device | None) -> Bags:
        return self

    def loaded(self) -> Bags:
        """Read all the bags into memory. Raise `InputError` if a learner could not hold them there."""
        bytes_per_value = 4 + 8 + 8  # a learner holds them as read, in float64, and scaled
        n_bytes = bytes_per_value * self.n_instances * self.n_features
        if n_bytes > most_bytes():
            raise InputError(
                f"these bags would take {n_bytes / 1e9:,.0f} GB in memory; use a deep learner, such as abmil"
            )
        return self.with_features(torch.cat(list(self)), self.schema)

    def moments(self) -> Moments:
        """The moments of all the instances, joined from each bag's."""
        return Moments.joined(self.for_each(self.cache.moments, "scaling"))

    def for_each(self, work: Callable[[int], Returned], name: str) -> Iterator[Returned]:
        """Call `work` with each of `numbers`, on the readers' threads. `name` is that of the progress bar."""
        with ThreadPoolExecutor(count_readers(), "milgpu-reader") as pool, monitor.progress(name, len(self)) as advance:
            for result in pool.map(work, self.numbers.tolist()):
                advance(1)
                yield result

    def with_features(self, x: Any, schema: Schema | None = None) -> Bags:
        featureless = self._rebuilt(Bags)
        featureless.x = torch.empty((self.n_instances, 0))  # so that nothing is read
        return featureless.with_features(x, schema)

    def digest(self) -> int:
        """A checksum of the features. The first call reads every bag."""
        checksums = np.fromiter(self.for_each(self.cache.checksum, "checksums"), np.int64)
        return zlib.crc32(checksums.tobytes())

    def coarse_digest(self) -> int:
        """A checksum of the stored bags' own checksums, for which nothing is read."""
        checksums = [self.cache.bags[number].checksum for number in self.numbers.tolist()]
        return zlib.crc32(np.array(checksums, np.int64).tobytes())


def is_vast(bags: Bags) -> bool:
    """Whether some bags are from a cohort on disk that is so large that all its folds should read it together."""
    return isinstance(bags, LazyBags) and bags.cache.n_bytes > VAST_BYTES
