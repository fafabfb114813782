"""Dropout whose masks are a hash of counters, so that every device and every loop drops the same units.

In an epoch each training instance has a *key*, from the seed, the epoch and the instance's place among the training
bags. A unit's random number is a hash of that key and of the unit's number in its encoder. So a mask does not depend
on the instance's batch, on the networks beside it or on the process that trains on it, and there is no state to keep.
"""

import math
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

# The odd constants of SplitMix64 (Steele, Lea and Flood, OOPSLA 2014), as signed integers. Products wrap around.
STRIDE = 0x9E3779B97F4A7C15 - 2**64
MIXERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
SHIFT = 31
UNIT_BITS = 24  # of a counter; the bits above them count the instances
INSTANCE_STRIDE = ((STRIDE << UNIT_BITS) + 2**63) % 2**64 - 2**63

Integers = TypeVar("Integers", np.ndarray, Tensor)


def first_key(seed: int, epoch: int, encoder: int = 0) -> int:
    """The key of the first training instance, in one epoch, for one of a network's encoders."""
    return int(np.random.SeedSequence([seed, epoch, encoder]).generate_state(1, np.uint64).view(np.int64)[0])


def later_keys(key: Any, distances: Integers) -> Integers:
    """The keys of the instances that lie `distances` after the one with `key`, which may be one for each distance."""
    return key + INSTANCE_STRIDE * distances


def threshold_of(rate: float) -> int:
    """A unit is dropped if its random number is lower than this. The rate is below 1."""
    return math.floor(rate * 2**64) - 2**63


def random_numbers(keys: Tensor, first_unit: int, width: int) -> Tensor:
    """Uniform 64-bit integers of shape (instances, width), for a layer whose units count from `first_unit`."""
    numbers = keys[:, None] + STRIDE * torch.arange(first_unit, first_unit + width, device=keys.device)
    for mixer in MIXERS:
        numbers ^= numbers >> SHIFT
        numbers *= mixer
    return numbers


def dropped(h: Tensor, keys: Tensor, first_unit: int, rate: float) -> Tensor:
    """A layer's output of shape (instances, width) after dropout, for `keys` of shape (instances,)."""
    if not rate:
        return h
    is_kept = random_numbers(keys, first_unit, h.shape[1]) >= threshold_of(rate)
    return h * is_kept * (1 / (1 - rate))


def relu_dropout(z: Tensor, keys: Tensor, first_unit: int, thresholds: Tensor, scales: Tensor) -> Tensor:
    """A layer's ReLU and dropout, for several models whose rates are on the device.

    Parameters
    ----------
    z : tensor of shape (rows, width)
        Each model has an equal share of the rows.
    keys : int64 tensor of shape (rows,)
    first_unit : int
    thresholds, scales : tensor of shape (models, 1)

    Returns
    -------
    tensor of the shape and the type of `z`
    """
    is_kept = random_numbers(keys, first_unit, z.shape[1]).view(len(scales), -1) >= thresholds
    return (z.relu() * (is_kept * scales).view_as(z)).to(z.dtype)
