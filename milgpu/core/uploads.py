"""Sending bags from disk to a device while that computes, and the copy of a cohort that stays there."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from queue import Empty, SimpleQueue
from typing import TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from milgpu.core.blocks import Moments
from milgpu.core.lazy import Cache, LazyBags, count_readers
from milgpu.runtime import monitor
from milgpu.runtime.device import is_out_of_memory, memory_budget

PIECE_BYTES = 2**24  # of a reader's pinned buffer. Torch would round any other size up to a power of two.
LEAST_AHEAD = 2  # results, however large they are
HEADROOM = 2  # a new buffer over the largest request so far; the system gives no memory to the part never written

Result = TypeVar("Result")
# Given a buffer of shape (rows, features), it fills the first rows of that again and again, and yields them each time.
Pieces: TypeAlias = Callable[[Tensor], Iterator[Tensor]]


def read_ahead(tasks: Iterable[tuple[Callable[[], Result], int]], device: torch.device) -> Iterator[Result]:
    """Run tasks on the readers' threads, and give their results in order.

    Parameters
    ----------
    tasks : iterable of (callable, int)
        Each with the bytes that it takes on the device. Those that run ahead keep to half of its memory budget.
    device : torch.device
    """
    n_readers = count_readers()
    most_bytes = memory_budget(device) // 2
    # A new thread would otherwise open the first GPU, whichever is ours.
    initializer = partial(torch.cuda.set_device, device) if device.type == "cuda" else None
    with ThreadPoolExecutor(n_readers, "milgpu-reader", initializer) as pool:
        pending: deque[tuple[Future[Result], int]] = deque()

        def is_too_far_ahead() -> bool:
            if len(pending) > n_readers + 1:  # one more, so that a reader that is done need not wait for a slow one
                return True
            return len(pending) > LEAST_AHEAD and sum(n_bytes for _, n_bytes in pending) > most_bytes

        for task, n_bytes in tasks:
            pending.append((pool.submit(task), n_bytes))
            while is_too_far_ahead():
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()


def uploaded(transfers: Iterable[tuple[Tensor, Pieces]], device: torch.device) -> Iterator[Tensor]:
    """Fill matrices on a device, and give each when all its rows have arrived, so that any stream may use it.

    Parameters
    ----------
    transfers : iterable of (tensor, callable)
        A contiguous destination, and its rows. They are taken on this thread, and no sooner than they are needed.
    device : torch.device
    """

    def task(destination: Tensor, pieces: Pieces) -> Callable[[], Tensor]:
        if device.type != "cuda":
            return partial(_fill, destination, pieces, lambda: None)
        # Torch lends memory again while the kernels of its last user are still queued on this stream.
        is_free = torch.cuda.current_stream(device).record_event()
        return partial(_fill_on_stream, _copy_stream(device), destination, pieces, is_free.synchronize)

    return read_ahead(((task(destination, pieces), destination.nbytes) for destination, pieces in transfers), device)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Torch hands out its streams in a circle. One of a higher priority is never that on which a graph is captured."""
    return torch.cuda.Stream(device, priority=-1)


def _fill_on_stream(stream: torch.cuda.Stream, destination: Tensor, pieces: Pieces, wait: Callable[[], None]) -> Tensor:
    with torch.cuda.stream(stream):
        return _fill(destination, pieces, wait)


def _fill(destination: Tensor, pieces: Pieces, wait: Callable[[], None]) -> Tensor:
    """Each copy ends before the buffer is filled again. Meanwhile the other readers go on."""
    n_rows, width = destination.shape
    rows_at_once = min(n_rows, max(1, PIECE_BYTES // (width * destination.itemsize)))
    with torch.inference_mode(destination.is_inference()):  # a mode belongs to its thread
        buffer = torch.empty((rows_at_once, width), dtype=destination.dtype, pin_memory=destination.is_cuda)
        filled = 0
        for piece in pieces(buffer):
            wait()
            destination[filled : filled + len(piece)].copy_(piece)
            filled += len(piece)
    return destination


class Buffers:
    """Gives tensors whose memory comes back once nothing refers to them, so none is overwritten while it is in use.

    The first write to fresh memory costs more than reading a slide into it does. Threads may share it.
    """

    def __init__(self) -> None:
        self._free: SimpleQueue[np.ndarray] = SimpleQueue()
        self._largest = 0

    def empty(self, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        """A tensor on the host, with any content."""
        n_bytes = math.prod(shape) * dtype.itemsize
        memory = self._take(n_bytes)
        lent = memory[:n_bytes]  # the tensor's storage holds this view, for as long as it lives
        weakref.finalize(lent, self._free.put, memory)
        return torch.from_numpy(lent).view(dtype).view(shape)

    def _take(self, n_bytes: int) -> np.ndarray:
        """A buffer that is too small is replaced, so there are never more than were once in use together."""
        self._largest = max(self._largest, n_bytes)
        with suppress(Empty):
            memory = self._free.get_nowait()
            if len(memory) >= n_bytes:
                return memory
        return torch.empty(HEADROOM * self._largest, dtype=torch.uint8).numpy()  # aligned as any tensor is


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
