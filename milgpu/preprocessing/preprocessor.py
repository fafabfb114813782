"""All that is learned from the training bags' features and covariates, whether a learner holds or streams them."""

from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags, SparseBags
from milgpu.core.blocks import Moments
from milgpu.core.covariates import Covariates
from milgpu.core.deferred import DeferredBags
from milgpu.core.lazy import LazyBags
from milgpu.core.registry import storable
from milgpu.core.schema import Schema
from milgpu.core.uploads import moments_on_device
from milgpu.preprocessing.drift import TrainingBags
from milgpu.preprocessing.outliers import Ranges, sample_rows, stand_in, warn_of_outliers
from milgpu.preprocessing.scaling import AUTO_KINDS, AutoScaler, Scaler, SparseScaler
from milgpu.runtime.device import memory_budget, retry_with_less_memory
from milgpu.runtime.errors import InputError, listed
from milgpu.runtime.limits import check_fits

ROBUST_VALUES = 2**24  # the most that a streaming learner's robust scaler is fitted to
CHANNEL_VALUES = 2**22  # and a scaler of channels
DENSE_BYTES = 4 + 8 + 8  # for each value, which a learner holds as given, scaled, and once more as it works
MOST_HELD = 2**25  # values, beyond which a learner that can works in blocks
LARGE_OFFSET = 1e5  # spreads from zero, at which float32 has only about a hundred values within one


@storable("CovariateScaler")
@dataclass(frozen=True, eq=False)
class CovariateScaler:
    """Standardises covariates, with the training bags' mean in place of a missing one. Each bag counts once.

    Attributes
    ----------
    schema : Schema
        The covariates' names.
    scaler : Scaler
    """

    schema: Schema
    scaler: Scaler

    @classmethod
    def fit(cls, covariates: Covariates, scale: str | None = "standard") -> "CovariateScaler":
        """Fit to the covariates of the training bags, for a learner with this `scale`.

        Covariates come in any units, so they are scaled even where the features are not.
        """
        kind = {None: "auto", "auto_minmax": "auto", "minmax": "standard"}.get(scale, scale)
        impute = "median" if kind == "robust" else "mean"
        values = torch.tensor(covariates.values)
        scaler = Scaler.fit(values, kind, impute)
        return cls(covariates.schema, replace(scaler, ranges=scaler.ranges or Ranges.of_rows(values)))

    @property
    def width(self) -> int:
        """The number of covariates, with one for each level of a text column."""
        return len(self.scaler.shift)

    def __call__(self, bags: Bags) -> Tensor:
        """The bags' scaled covariates, in float64 on the host, of shape (bags, width)."""
        values = self.as_bags(bags).x
        return self.scaler.on(values.device, torch.float64)(values)

    def as_bags(self, bags: Bags) -> Bags:
        """Each bag's unscaled covariates, in the training bags' layout, as the features of a bag of one."""
        if bags.covariates is None:
            names = listed(self.schema.features() or range(self.width))
            raise InputError(f"the model needs the covariates {names}; read the data with like=model, or give them")
        values = torch.tensor(bags.covariates.in_layout_of(self.schema, self.width))
        return Bags(values, np.ones(len(bags), np.int64), ids=bags.ids, schema=replace(self.schema, impute="mean"))

    def appended(self, bags: Bags) -> Bags:
        """Scaled bags in memory, with each bag's scaled covariates after the features of all its instances."""
        by_instance = self(bags).to(bags.device).index_select(0, bags.index)
        if isinstance(bags, SparseBags):
            return bags.with_features(bags.matrix.beside(by_instance))
        return bags.with_features(torch.cat([bags.x, by_instance], 1))


@dataclass(frozen=True)
class Preprocessor:
    """Fills gaps, scales features and covariates, and remembers the training bags.

    Attributes
    ----------
    scaler : Scaler
        With the features' ranges, unless they are raw pixels.
    covariate_scaler : CovariateScaler or None
    training_bags : TrainingBags
    """

    scaler: Scaler
    covariate_scaler: CovariateScaler | None
    training_bags: TrainingBags

    @classmethod
    def fit(
        cls,
        bags: Bags,
        scale: str | None,
        device: torch.device,
        streams: bool = False,
        float32: bool = False,
        gaps: bool = False,
        blocks: bool = False,
    ) -> tuple["Preprocessor", Bags]:
        """Fit to some training bags, and warn of any outliers among them.

        Parameters
        ----------
        bags : Bags
            Sparse ones stay so, on the host.
        scale : str or None
            The learner's parameter.
        device : torch.device
            Where the learner works.
        streams, float32, gaps, blocks : bool
            As in the learner's `Capabilities`.

        Returns
        -------
        Preprocessor
        Bags
            As the learner takes them: `preprocessed`, or as they were if it streams them. For one that works in
            blocks, large bags are `DeferredBags`, and are preprocessed whenever they are read.
        """
        covariate_scaler = None if bags.covariates is None else CovariateScaler.fit(bags.covariates, scale)
        training_bags = TrainingBags.of(bags)
        is_sparse = isinstance(bags, SparseBags)
        defers = blocks and not is_sparse and _is_large(bags, device)
        if defers:
            held = judged = bags if isinstance(bags, LazyBags) else stand_in(bags)
        else:
            judged = bags = bags.loaded() if isinstance(bags, DeferredBags) else bags
            held = bags if streams or is_sparse else on_device(bags, device)
        scaler = _fit_scaler(held, scale, device, streams or defers)
        if not bags.schema.patch_shape and not is_sparse:  # a single pixel's range says nothing
            ranges = scaler.ranges or Ranges.of(judged)
            scaler = replace(scaler, ranges=ranges)
            if float32 and scale is None:
                is_swamped = (ranges.spread > 0) & (np.abs(ranges.median) > LARGE_OFFSET * ranges.spread)
                scaler = replace(scaler, shift=np.where(is_swamped, ranges.low, 0.0))
            if scale != "robust":
                warn_of_outliers(judged, ranges, scaler.tames)
        if covariate_scaler and scale != "robust":
            own = covariate_scaler.scaler
            warn_of_outliers(covariate_scaler.as_bags(bags), cast(Ranges, own.ranges), own.tames, "covariate")
        quickest = scaler if gaps else scaler.for_training()
        prepare = partial(preprocessed, scaler=quickest, covariate_scaler=covariate_scaler, gaps=gaps)
        if defers:
            taken: Bags = DeferredBags.mapped(bags, lambda some: prepare(on_device(some, device)))
        else:
            taken = bags if streams else prepare(held)
        return cls(scaler, covariate_scaler, training_bags), taken


def _is_large(bags: Bags, device: torch.device) -> bool:
    """Whether bags are better gone through in blocks. A GPU is much faster on bags that it holds."""
    n_values = bags.n_instances * bags.n_features
    if device.type == "cpu":
        return n_values > MOST_HELD
    return n_values > MOST_HELD and DENSE_BYTES * n_values > 2 * memory_budget(device)


def on_device(bags: Bags, device: torch.device) -> Bags:
    """The bags, whole, in a device's memory."""
    bags = bags.loaded()
    return bags.with_features(bags.x.detach().to(device), bags.schema)


def dense(bags: Bags, learner: str) -> Bags:
    """Any sparse bags made dense, for a learner that needs them so; unless they would not fit."""
    if not isinstance(bags, SparseBags):
        return bags
    fix = "use a learner that keeps them sparse: auto, milr, sil_logistic, blum_kalai, boosted_trees or sil_forest"
    check_fits(f"{learner} does not take sparse rows, and these", bags.matrix.shape, DENSE_BYTES, fix)
    return bags.loaded()


def preprocessed(bags: Bags, scaler: Scaler, covariate_scaler: CovariateScaler | None, gaps: bool = False) -> Bags:
    """Bags in memory, scaled, in float64. Covariates become more features, which are the same throughout a bag.

    With `gaps`, a missing value stays NaN, unless its feature had hardly any in training.
    """
    scaled = scaler(bags)
    if gaps and scaler.fill is not None and scaler.ranges is not None:
        is_gap = bags.x.isnan() & torch.from_numpy(scaler.ranges.gaps > 0).to(bags.device)
        scaled = scaled.with_features(scaled.x.masked_fill_(is_gap, torch.nan))
    return scaled if covariate_scaler is None else covariate_scaler.appended(scaled)


def _fit_scaler(bags: Bags, kind: str | None, device: torch.device, streams: bool) -> Scaler:
    """It makes no copy of the bags, which may lie on disk."""
    if isinstance(bags, SparseBags):
        return SparseScaler.of_matrix(bags.matrix, kind)
    if isinstance(bags, LazyBags) and device.type != "cpu":
        retry_with_less_memory(partial(_take_moments, bags, device))
    if bags.schema.patch_shape and kind is not None:
        return _by_channel(bags, AUTO_KINDS.get(kind, kind))  # pixels have neither tails nor sentinels
    if kind == "robust" and streams:
        return Scaler.fit(sample_rows(bags, ROBUST_VALUES // bags.n_features), kind, bags.schema.impute)
    if not isinstance(bags, LazyBags) or bags.schema.impute:
        return Scaler.fit(bags.x.detach(), kind, bags.schema.impute)
    if kind is None:
        return Scaler.identity(bags.n_features)
    return _auto_on_disk(bags, kind, device) if kind in AUTO_KINDS else Scaler.of_moments(bags.moments(), kind)


def _by_channel(bags: Bags, kind: str) -> Scaler:
    """A scaler that treats all the pixels of a channel alike, so that a pattern looks the same wherever it lies."""
    assert bags.schema.patch_shape is not None
    height, width, channels = bags.schema.patch_shape
    pixels = sample_rows(bags, max(1, CHANNEL_VALUES // bags.n_features)).reshape(-1, channels)
    scaler = Scaler.fit(pixels, kind)
    return replace(scaler, shift=np.tile(scaler.shift, height * width), scale=np.tile(scaler.scale, height * width))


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
