"""Values that belong to a bag and not to its instances, such as a patient's age."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from milgpu.core.arrays import as_array, column_names
from milgpu.core.labels import folded
from milgpu.core.schema import Schema, find_name
from milgpu.runtime.errors import InputError


@dataclass(frozen=True, eq=False)
class Covariates:
    """A row of numbers for each of some bags. Indexing gives the rows of some of them.

    Attributes
    ----------
    values : float64 ndarray of shape (bags, covariates)
        NaN where one is missing.
    schema : Schema
        Their names, and the levels of the text columns, which are coded one-hot.
    """

    values: np.ndarray
    schema: Schema = field(default_factory=Schema)

    @classmethod
    def of(cls, given: Any, n_bags: int) -> "Covariates":
        """From an array or a data frame of numbers, of shape (bags,) or (bags, covariates)."""
        if isinstance(given, Covariates):
            return given
        try:
            values = as_array(given, np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"covariates must be numbers ({error}); milgpu.read codes text columns") from error
        if values.ndim not in (1, 2) or len(values) != n_bags or not values.size:
            raise InputError(f"{n_bags} bags need a row of covariates each, got the shape {values.shape}")
        if np.isinf(values).any():
            raise InputError("a covariate is infinite; make it NaN if it is missing")
        return cls(values.reshape(n_bags, -1), Schema(column_names(given)))

    def __getitem__(self, key: Any) -> "Covariates":
        return Covariates(self.values[key], self.schema)

    def in_layout_of(self, schema: Schema, width: int) -> np.ndarray:
        """The values, of shape (bags, width), in the order of a model's. Where both have names, those are matched."""
        if schema.names and self.schema.names:
            respelt = self._spelt_like(schema)
            columns, factors = schema.places_in(respelt.schema)
            return respelt.values[:, columns] * factors
        if self.values.shape[1] != width:
            raise InputError(f"these bags have {self.values.shape[1]} covariates, but the model has {width}")
        return self.values

    def _spelt_like(self, schema: Schema) -> "Covariates":
        """These covariates, in which all the spellings of one of a model's levels have become that level."""
        if self.schema.levels == schema.levels:
            return self
        values: dict[str, np.ndarray] = {}
        levels: dict[str, dict[str, None]] = {}
        for column, features in self.schema.features().items():
            trained_on: dict[str, list[str]] = {}
            for known in schema.levels.get(find_name(column, schema.levels) or "", ()):
                trained_on.setdefault(folded(known), []).append(known)
            for level, index in features.items():
                name = column
                if level is not None:
                    alike = trained_on.get(folded(level), [])
                    level = alike[0] if len(alike) == 1 else level
                    levels.setdefault(column, {})[level] = None
                    name = f"{column}={level}"
                values[name] = values.get(name, 0) + self.values[:, index]
        respelt = Schema(tuple(values), {column: tuple(own) for column, own in levels.items()})
        return Covariates(np.column_stack(list(values.values())), respelt)
