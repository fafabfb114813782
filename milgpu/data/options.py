"""The options of `read`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.schema import Schema
from milgpu.data.dates import ORDERS
from milgpu.runtime.errors import InputError

ROLES = ("bag", "label", "instance_label", "group")
DIALECT = ("delimiter", "decimal", "encoding", "sheet")  # the options that say how a table is written
# Names for marks that are awkward on a command line.
MARKS = {"dot": ".", "comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " "}


@dataclass(frozen=True)
class Options:
    """The options of `milgpu.read`, which describes each, in the form that the readers use. Make them with `of`."""

    bag: str | None = None
    label: str | None = None
    instance_label: str | None = None
    group: str | None = None
    features: str | None = None
    labels: Sequence[Any] | None = None  # paths or data frames
    positive: Any = None
    ignore: Sequence[str] = ()
    keep: Sequence[str] = ()
    categorical: Sequence[str] = ()
    impute: str | None = None
    format: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    names: str | os.PathLike[str] | None = None
    dtype: str = "float32"
    like: Schema | None = None
    weight: str | None = None
    instance_id: str | None = None
    coords: Sequence[str] = ()
    split: Sequence[str] = ()
    splits: Sequence[Any] = ()  # paths or data frames
    missing: Sequence[str] = ()
    skip_unlabelled: bool = False
    dates: str | None = None
    label_options: dict[str, Any] | None = None

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Options":
        """Check and normalise a user's options.

        Parameters
        ----------
        given : dict
            The keyword arguments of `read`. None stands for the default.

        Returns
        -------
        Options
        """
        known = [field.name for field in fields(cls)]
        for name in given:
            if name not in known:
                raise InputError(f"read has no option {name!r}; it has {', '.join(known)}")
        options = {name: _normalised(name, value) for name, value in given.items() if value is not None}
        if "like" in options:
            like = options["like"]
            options.setdefault("impute", like.impute)
            options.setdefault("positive", like.positive)
            options.setdefault("missing", tuple(like.options.get("missing", ())))
            options.setdefault("dtype", like.options.get("dtype", "float32"))
        if options.get("dtype", "float32") not in ("float32", "float64"):
            raise InputError(f"dtype must be float32 or float64, got {options['dtype']!r}")
        if options.get("decimal", ".") not in (".", ","):
            raise InputError(f"decimal must be dot or comma, got {options['decimal']!r}")
        if options.get("dates", ORDERS[0]) not in ORDERS:
            raise InputError(f"dates must be {' or '.join(ORDERS)}, got {options['dates']!r}")
        if not isinstance(options.get("label_options", {}), dict) or set(options.get("label_options", {})) - {*DIALECT}:
            raise InputError(f"label_options must be a dict of some of {', '.join(DIALECT)}")
        return cls(**options)

    def remembered(self, name: str, default: Any = None) -> Any:
        """An option's value when the training data were read; `default` without `like`, or if it had none."""
        return default if self.like is None else self.like.options.get(name, default)

    def weight_columns(self) -> tuple[str, ...]:
        """The names of the column of weights: as given now, and as it was in training."""
        return tuple(name for name in (self.weight, self.remembered("weight")) if name)

    def schema(self, names: Sequence[str] | None = None, levels: Any = None, **remembered: Any) -> Schema:
        """The schema of data that were read with these options.

        Parameters
        ----------
        names : sequence of str of length features, optional
        levels : dict of str to tuple of str, optional
            The levels of each text column.
        **remembered
            What a later `read(like=...)` needs to know. Empty values are not stored.

        Returns
        -------
        Schema
        """
        remembered = {"weight": self.weight, "missing": list(self.missing)} | remembered
        options = {"dtype": self.dtype} | {name: value for name, value in remembered.items() if value}
        return Schema(None if names is None else tuple(names), levels or {}, self.impute, self.positive, options)


def _normalised(name: str, value: Any) -> Any:
    """An option's value in one form. A command line gives a number for a column such as `2024`."""
    if name in (*ROLES, "weight", "instance_id", "features", "sheet"):
        if np.ndim(value):
            raise InputError(f"{name}= takes one name, not a {type(value).__name__}")
        return str(value)
    if name in ("ignore", "keep", "categorical", "coords", "split", "missing"):
        columns = [value] if isinstance(value, str | int | float | os.PathLike) else value
        return tuple(map(str, columns))
    if name in ("labels", "splits"):
        return tuple(value) if isinstance(value, list | tuple) else (value,)
    if name in ("decimal", "delimiter"):
        return MARKS.get(value, value)
    if name == "like" and not isinstance(value, Schema):
        schema = value.bags.schema if isinstance(value, Dataset) else getattr(value, "schema_", None)
        if schema is None:
            raise InputError(f"like= takes a fitted learner, as milgpu.load gives, not a {type(value).__name__}")
        return schema
    return value
