"""Random changes to the training instances, anew in every epoch.

The changes that have names come from the counter hash of `nn.dropout`. So an instance's depend neither on its batch
nor on the device, and a stack can make them all before an epoch begins.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.nn.dropout import first_key, later_keys, random_numbers, threshold_of
from milgpu.runtime.errors import InputError
from milgpu.runtime.randomness import Stream

USUAL_STRENGTH = 0.1
AS_ENCODER = 2**16  # the number under which augmentation has its keys; no network has so many encoders
HOST_VALUES = 2**17  # at a time, so that their 64-bit random numbers stay in the cache
DEVICE_VALUES = 2**24
UNIFORM_BITS = 23  # which float32 holds exactly


def _add_noise(x: Tensor, numbers: Tensor, deviation: float) -> Tensor:
    uniform = ((numbers >> (64 - UNIFORM_BITS)).to(x.dtype) + 0.5) / 2 ** (UNIFORM_BITS - 1)  # between -1 and 1
    return x + deviation * math.sqrt(2) * uniform.erfinv()


def _mask(x: Tensor, numbers: Tensor, share: float) -> Tensor:
    return x * (numbers >= threshold_of(share))


CHANGES = {"noise": _add_noise, "mask": _mask}  # in the order in which they are made


def changed(x: Tensor, strengths: Mapping[str, float], places: Tensor, seed: int, epoch: int) -> Tensor:
    """Scaled features after some of the `CHANGES`.

    Parameters
    ----------
    x : tensor of shape (instances, features)
    strengths : dict from str to float
    places : int64 tensor of shape (instances,)
        Those of the instances among all the training bags' rows.
    seed, epoch : int

    Returns
    -------
    tensor of shape (instances, features)
    """
    n_features = x.shape[1]
    n_rows = max(1, (HOST_VALUES if x.device.type == "cpu" else DEVICE_VALUES) // n_features)
    keys = later_keys(first_key(seed, epoch, AS_ENCODER), places)
    blocks = []
    for block, own_keys in zip(x.split(n_rows), keys.split(n_rows), strict=True):
        for number, (name, change) in enumerate(CHANGES.items()):
            if strengths.get(name):
                block = change(block, random_numbers(own_keys, number * n_features, n_features), strengths[name])
        blocks.append(block)
    return torch.cat(blocks)


def changed_by(function: Callable[[Tensor], Tensor], bags: Bags, n_features: int, streams: list[Stream]) -> Bags:
    """Bags after a user's function of one bag's features, which draws from that bag's stream.

    Any columns after the first `n_features` are covariates, and stay as they are. If the function changes a bag's size,
    the attributes of the instances are dropped, since nothing says which instances are left.
    """
    patch_shape = bags.schema.patch_shape
    parts = []
    for x, stream in zip(bags, streams, strict=True):
        given = x[:, :n_features].clone()
        if patch_shape:
            given = given.unflatten(1, patch_shape).permute(0, 3, 1, 2)
        with stream.redirected():
            result = function(given)
        if not (isinstance(result, Tensor) and result.shape[1:] == given.shape[1:] and len(result)):
            found = tuple(result.shape) if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise InputError(
                f"augment got a bag of shape {tuple(given.shape)}, and must give a tensor of one or more such "
                f"instances; it gave {found}"
            )
        rows = (result.permute(0, 2, 3, 1).flatten(1) if patch_shape else result).to(x)
        parts.append(torch.cat([rows, x[:1, n_features:].expand(len(rows), -1)], 1))
    sizes = np.array([len(part) for part in parts])
    if np.array_equal(sizes, bags.sizes):
        return bags.with_features(torch.cat(parts), bags.schema)
    offsets = torch.from_numpy(np.cumsum([0, *sizes])).to(bags.device)
    index = torch.from_numpy(np.arange(len(sizes)).repeat(sizes)).to(bags.device)
    return Bags.from_offsets(torch.cat(parts), sizes, offsets, index, ids=bags.ids, schema=bags.schema)
