"""Filling and scaling the bags' covariates, from the training bags alone."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.covariates import Covariates
from milgpu.core.registry import storable
from milgpu.core.schema import Schema
from milgpu.preprocessing.outliers import Ranges
from milgpu.preprocessing.scaling import Scaler
from milgpu.runtime.errors import InputError, listed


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
        return bags.with_features(torch.cat([bags.x, by_instance], 1))
