"""The options of `read`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from milgpu.core.schema import Schema
from milgpu.runtime.errors import InputError

ROLES = ("bag", "label", "instance_label", "group")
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
    labels: str | os.PathLike[str] | None = None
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
            options.setdefault("dtype", like.options.get("dtype", "float32"))
        if options.get("dtype", "float32") not in ("float32", "float64"):
            raise InputError(f"dtype must be float32 or float64, got {options['dtype']!r}")
        if options.get("decimal", ".") not in (".", ","):
            raise InputError(f"decimal must be dot or comma, got {options['decimal']!r}")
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
        remembered.setdefault("weight", self.weight)
        options = {"dtype": self.dtype} | {name: value for name, value in remembered.items() if value}
        return Schema(None if names is None else tuple(names), levels or {}, self.impute, self.positive, options)


def _normalised(name: str, value: Any) -> Any:
    """An option's value in one form. A command line gives a number for a column such as `2024`."""
    if name in (*ROLES, "weight", "features", "sheet"):
        return str(value)
    if name in ("ignore", "keep", "categorical"):
        columns = [value] if isinstance(value, str | int) else value
        return tuple(map(str, columns))
    if name in ("decimal", "delimiter"):
        return MARKS.get(value, value)
    if name == "like" and not isinstance(value, Schema):
        return value.schema_
    return value
