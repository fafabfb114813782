"""Fitting a network's scaler, without a copy of the bags, which may lie on disk."""

from functools import partial
from typing import cast

import numpy as np
import torch

from milgpu.core.bags import Bags
from milgpu.core.lazy import LazyBags
from milgpu.core.moments import Moments
from milgpu.learners.deep.patches import by_channel
from milgpu.preprocessing.outliers import Ranges, sample_rows
from milgpu.preprocessing.scaling import AUTO_KINDS, AutoScaler, Scaler
from milgpu.runtime.device import retry_with_less_memory
from milgpu.training.resident import moments_on_device

ROBUST_VALUES = 2**24  # the most that a robust scaler is fitted to


def streaming_scaler(bags: Bags, kind: str | None, device: torch.device) -> Scaler:
    """The scaler of some training bags, for a learner whose `scale` is `kind`, and which is to train on a device."""
    if isinstance(bags, LazyBags) and device.type != "cpu":
        retry_with_less_memory(partial(_take_moments, bags, device))
    if bags.schema.patch_shape and kind is not None:
        return by_channel(bags, AUTO_KINDS.get(kind, kind))  # pixels have neither tails nor sentinels
    if kind == "robust":
        rows = sample_rows(bags, ROBUST_VALUES // bags.n_features)
        return Scaler.fit(rows, kind, bags.schema.impute)
    if bags.schema.impute:
        return Scaler.fit(bags.x.detach(), kind, bags.schema.impute)
    if kind is None:
        return Scaler.identity(bags.n_features)
    if kind in AUTO_KINDS:
        return _auto_on_disk(bags, kind, device) if isinstance(bags, LazyBags) else Scaler.fit(bags.x.detach(), kind)
    moments = bags.moments() if isinstance(bags, LazyBags) else Moments.of(bags.x.detach())
    return Scaler.of_moments(moments, kind)


def _take_moments(bags: LazyBags, device: torch.device) -> None:
    """Have the device take each bag's moments, as the bag is sent there. They serve every fold, and the ranges too."""
    known = bags.cache.known_moments
    lacking = cast(LazyBags, bags[np.isin(bags.numbers, list(known), invert=True)])
    if len(lacking):
        known.update(zip(lacking.numbers.tolist(), moments_on_device(lacking, device), strict=True))


def _auto_on_disk(bags: LazyBags, kind: str, device: torch.device) -> AutoScaler:
    """Each bag's moments serve every fold. Only if there is something to tame are the bags gone through again."""
    taming = AutoScaler.taming(Ranges.of(bags), kind)
    if taming.is_plain:
        return taming.finished(bags.moments(), kind)
    tamed = taming.on(device, torch.float64)
    if device.type == "cpu":
        moments = Moments.joined(bags.for_each(lambda number: Moments.of(bags.cache[number], tamed), "scaling"))
    else:
        moments = retry_with_less_memory(lambda: Moments.joined(moments_on_device(bags, device, tamed)))
    return taming.finished(moments, kind)
