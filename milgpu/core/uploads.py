"""Reading ahead on threads, and sending what is read to a device while that computes."""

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

from milgpu.core.lazy import count_readers
from milgpu.runtime.device import memory_budget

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
