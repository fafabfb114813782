"""The processes of a `torchrun` job. Outside `joined`, milgpu acts as the only one, whatever else is going on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor, distributed

_device: ContextVar[torch.device | None] = ContextVar("device", default=None)


def launched() -> bool:
    """Whether `torchrun` started this process as one of several."""
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Deep learners fitted inside share each step among all processes, which must make the same calls."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not distributed.is_initialized():  # and it stays so: a second group in one process can hang
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    token = _device.set(device)
    try:
        yield
    finally:
        _device.reset(token)


def count() -> int:
    return 1 if _device.get() is None else distributed.get_world_size()


def rank() -> int:
    return 0 if _device.get() is None else distributed.get_rank()


def total(values: Tensor) -> Tensor:
    """The sum over the processes."""
    if count() > 1:
        distributed.all_reduce(values)
    return values


def from_first(content: bytes) -> bytes:
    """The first process's bytes, for all."""
    if count() == 1:
        return content
    distributed.broadcast(length := torch.tensor([len(content)], device=_device.get()), 0)
    if not length.item():
        return b""
    own = np.frombuffer(content, np.uint8) if rank() == 0 else np.empty(int(length), np.uint8)
    distributed.broadcast(buffer := torch.tensor(own, device=_device.get()), 0)
    return buffer.cpu().numpy().tobytes()
