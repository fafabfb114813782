"""The processes of a `torchrun` job. Outside `joined`, milgpu acts as a single process, even inside such a job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

import numpy as np
import torch
from torch import Tensor, distributed

# The other processes wait while the first reads or writes a large run. NCCL would give up after 10 minutes.
PATIENCE = timedelta(hours=2)

_device: ContextVar[torch.device | None] = ContextVar("device", default=None)  # None outside `joined`


def launched() -> bool:
    """Whether `torchrun` started this process as one of several."""
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Train data-parallel: a deep learner fitted in this block shares each step among all the processes.

    Every process must enter the block, and make the same calls in it.

    Parameters
    ----------
    device : torch.device
        This process's device. GPUs communicate by NCCL, and CPUs by Gloo.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # The group is never destroyed, because a second group in one process can hang.
    if not distributed.is_initialized():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
    token = _device.set(device)
    try:
        yield
    finally:
        _device.reset(token)


def count() -> int:
    """The number of joined processes; 1 outside `joined`."""
    return 1 if _device.get() is None else distributed.get_world_size()


def rank() -> int:
    """This process's index among the joined ones; 0 outside `joined`."""
    return 0 if _device.get() is None else distributed.get_rank()


def total(values: Tensor) -> Tensor:
    """Sum a tensor over the joined processes, in place, and return it."""
    if count() > 1:
        distributed.all_reduce(values)
    return values


def take_first(module: torch.nn.Module) -> None:
    """Give every joined process the weights and the buffers that a module has in the first."""
    for values in module.state_dict().values() if count() > 1 else ():
        distributed.broadcast(values, 0)


def from_first(content: bytes) -> bytes:
    """Broadcast bytes: every joined process gets the `content` that rank 0 passed."""
    if count() == 1:
        return content
    device = _device.get()
    length = torch.tensor([len(content)], device=device)
    distributed.broadcast(length, 0)
    n_bytes = int(length)
    if n_bytes == 0:
        return b""
    local = np.frombuffer(content, np.uint8) if rank() == 0 else np.empty(n_bytes, np.uint8)
    buffer = torch.tensor(local, device=device)
    distributed.broadcast(buffer, 0)
    return buffer.cpu().numpy().tobytes()
