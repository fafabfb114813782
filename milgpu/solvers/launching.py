"""Whether Triton can run. It may be missing, lack the C compiler that its first launch needs, or not know the card."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from milgpu.runtime.device import is_out_of_memory

_failed: set[torch.device] = set()


class LaunchError(RuntimeError):
    """Triton could not launch. The user has been warned, and the caller is to go on without it."""


def can_launch(device: torch.device) -> bool:
    """Whether no launch has failed on a device so far."""
    return device not in _failed


def give_up(device: torch.device, reason: str) -> None:
    """Warn, and do without Triton on a device from now on."""
    _failed.add(device)
    warnings.warn(f"{reason}, so milgpu takes a slower path", stacklevel=1)


@contextmanager
def launching(device: torch.device) -> Iterator[None]:
    """Inside, Triton launches on `device`. Any failure but a lack of memory becomes a warning and a `LaunchError`."""
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            yield
    except Exception as error:  # each cause has its own type
        if is_out_of_memory(error):
            raise
        reason = f"Triton cannot run here ({error!r:.200})"
        give_up(device, reason)
        raise LaunchError(reason) from error
