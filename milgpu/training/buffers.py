"""Host memory that is used again. The first write to fresh memory costs more than reading a slide into it does."""

import math
import weakref
from contextlib import suppress
from queue import Empty, SimpleQueue

import numpy as np
import torch
from torch import Tensor

HEADROOM = 2  # a new buffer over the largest request so far; the system gives no memory to the part never written


class Buffers:
    """Gives tensors whose memory comes back once nothing refers to them, so none is overwritten while it is in use.

    Threads may share it.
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
