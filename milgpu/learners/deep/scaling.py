"""Fitting a network's scaler, without a copy of the bags, which may lie on disk."""

from milgpu.core.bags import Bags
from milgpu.core.lazy import LazyBags
from milgpu.core.moments import Moments
from milgpu.learners.base.outliers import sample_rows
from milgpu.learners.base.scaling import Scaler
from milgpu.learners.deep.patches import by_channel

ROBUST_VALUES = 2**24  # the most that a robust scaler is fitted to


def streaming_scaler(bags: Bags, kind: str | None) -> Scaler:
    """The scaler of some training bags, for a learner whose `scale` is `kind`."""
    if bags.schema.patch_shape and kind is not None:
        return by_channel(bags, kind)
    if kind == "robust":
        rows = sample_rows(bags, ROBUST_VALUES // bags.n_features)
        return Scaler.fit(rows, kind, bags.schema.impute)
    if bags.schema.impute:
        return Scaler.fit(bags.x.detach(), kind, bags.schema.impute)
    if kind is None:
        return Scaler.identity(bags.n_features)
    moments = bags.moments() if isinstance(bags, LazyBags) else Moments.of(bags.x.detach())
    return Scaler.of_moments(moments, kind)
