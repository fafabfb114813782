"""Seeding torch's global random numbers for a block of code, without disturbing the caller's."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_turn = threading.RLock()  # the generators are the whole process's


def seed_of(*keys: int) -> int:
    """A seed of 32 bits that depends on `keys` alone. Keys that are close give seeds that are not."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


@contextmanager
def seeded(device: torch.device, *keys: int) -> Iterator[None]:
    """A context in which torch's random numbers depend on `keys` alone. The caller's stream goes on afterwards.

    Threads take turns in it.

    Parameters
    ----------
    device : torch.device
        A CUDA device's generator is seeded as well as the host's.
    *keys : int
        Such as a seed and an epoch's number.
    """
    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[device.index])
    seed = seed_of(*keys)
    with _turn:
        states = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(seed)
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
