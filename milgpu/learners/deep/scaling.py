"""Fitting a network's scaler, without a copy of the bags, which may lie on disk."""

import torch

from milgpu.core.bags import Bags
from milgpu.core.lazy import LazyBags
from milgpu.core.moments import Moments
from milgpu.learners.base.outliers import Ranges, sample_rows
from milgpu.learners.base.scaling import AUTO_KINDS, AutoScaler, Scaler
from milgpu.learners.deep.patches import by_channel

ROBUST_VALUES = 2**24  # the most that a robust scaler is fitted to


def streaming_scaler(bags: Bags, kind: str | None) -> Scaler:
    """The scaler of some training bags, for a learner whose `scale` is `kind`."""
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
        return _auto_on_disk(bags, kind) if isinstance(bags, LazyBags) else Scaler.fit(bags.x.detach(), kind)
    moments = bags.moments() if isinstance(bags, LazyBags) else Moments.of(bags.x.detach())
    return Scaler.of_moments(moments, kind)


def _auto_on_disk(bags: LazyBags, kind: str) -> AutoScaler:
    """Each bag's moments serve every fold. Only if there is something to tame are the bags read again."""
    taming = AutoScaler.taming(Ranges.of(bags), kind)
    if taming.is_plain:
        return taming.finished(bags.moments(), kind)
    tamed = taming.on(bags.device, torch.float64)
    moments = bags.for_each(lambda number: Moments.of(bags.cache[number], tamed), "scaling")
    return taming.finished(Moments.joined(moments), kind)
