"""Bags on their way to a network: cut into pieces by an instance budget, read ahead, moved and scaled."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.lazy import LazyBags
from milgpu.runtime.device import memory_budget

READERS, READ_AHEAD = 2, 2  # threads, and pieces


class Feed:
    """Gives pieces of `bags` on `device`, with `prepare` applied to their rows.

    With `reused`, bags that fit the memory budget move to an accelerator once. Otherwise threads read each piece
    ahead, into pinned memory on CUDA. Either way, nothing here waits for the device.
    """

    def __init__(
        self, bags: Bags, device: torch.device, prepare: Callable[[Tensor], Tensor], reused: bool = False
    ) -> None:
        self.device, self.prepare, self.pinned = device, prepare, device.type == "cuda"
        lazy = isinstance(bags, LazyBags)
        if not lazy:
            x = bags.x.detach()
            moves = x.device.type != "cpu" or (reused and x.nbytes <= memory_budget(device) // 2)
            bags = bags.with_features(x.to(device) if moves else x)
        self.bags, self.ahead = bags, lazy or bags.device != device

    def __call__(self, plan: Iterable[np.ndarray]) -> Iterator[tuple[Bags, Tensor]]:
        """For each list of bag indices, those bags, and the indices on the device."""
        plan = iter(plan)
        if not self.ahead:
            yield from (self._moved(*self._gathered(chosen)) for chosen in plan)
            return
        # A thread that pins memory would otherwise open the first GPU, whichever is ours.
        start = partial(torch.cuda.set_device, self.device) if self.pinned else None
        with ThreadPoolExecutor(READERS, "milgpu-reader", start) as pool:
            waiting = deque(pool.submit(self._gathered, chosen) for chosen in islice(plan, READ_AHEAD))
            while waiting:
                piece = waiting.popleft().result()
                waiting.extend(pool.submit(self._gathered, chosen) for chosen in islice(plan, 1))
                yield self._moved(*piece)

    def _gathered(self, chosen: np.ndarray) -> tuple[np.ndarray, Tensor, Tensor]:
        """The rows, and all the piece's integers as one array, so that they take one transfer."""
        bags, sizes = self.bags, self.bags.sizes[chosen]
        if isinstance(bags, LazyBags):
            parts = [bags[int(number)] for number in chosen]
            x = parts[0] if len(parts) == 1 else torch.cat(parts)
        elif (np.diff(chosen) == 1).all():
            x = bags.x[bags.starts[chosen[0]] : bags.starts[chosen[0]] + sizes.sum()]
        else:
            x = bags.x.index_select(0, self._sent(torch.from_numpy(bags.rows_of(chosen)), bags.device))
        integers = np.concatenate([chosen, [0], np.cumsum(sizes), np.repeat(np.arange(len(sizes)), sizes)])
        return chosen, x.pin_memory() if self.pinned and x.device.type == "cpu" else x, torch.from_numpy(integers)

    def _moved(self, chosen: np.ndarray, x: Tensor, integers: Tensor) -> tuple[Bags, Tensor]:
        piece = self.bags._like(
            self.prepare(self._sent(x, self.device)), self.bags.sizes[chosen], self.bags.ids[chosen]
        )
        numbers, offsets, index = self._sent(integers, self.device).split([len(chosen), len(chosen) + 1, len(x)])
        vars(piece).update(offsets=offsets, index=index)
        return piece, numbers

    def _sent(self, values: Tensor, device: torch.device) -> Tensor:
        if values.device == device:
            return values
        return values.pin_memory().to(device, non_blocking=True) if self.pinned else values.to(device)
