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
    """`docs/data.md` describes each. In MATLAB and NumPy files the roles name variables, not columns."""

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
        known = [field.name for field in fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise InputError(f"read has no option {unknown[0]!r}; it has {', '.join(known)}")
        options = {name: value for name, value in given.items() if value is not None}
        for name in {"ignore", "keep", "categorical"} & set(options):
            values = [options[name]] if isinstance(options[name], str | int) else options[name]
            options[name] = tuple(map(str, values))
        options |= {name: str(options[name]) for name in (*ROLES, "weight", "features", "sheet") if name in options}
        if (like := options.get("like")) is not None:
            options["like"] = like = like if isinstance(like, Schema) else like.schema_
            options = {
                "impute": like.impute,
                "positive": like.positive,
                "dtype": like.options.get("dtype", "float32"),
            } | options
        if options.get("dtype", "float32") not in ("float32", "float64"):
            raise InputError(f"dtype must be float32 or float64, got {options['dtype']!r}")
        options |= {name: MARKS.get(options[name], options[name]) for name in {"decimal", "delimiter"} & set(options)}
        if options.get("decimal", ".") not in (".", ","):
            raise InputError(f"decimal must be dot or comma, got {options['decimal']!r}")
        return cls(**options)

    def remembered(self, name: str, default: Any = None) -> Any:
        """An option's value when the training data were read."""
        return default if self.like is None else self.like.options.get(name, default)

    def weight_columns(self) -> tuple[str, ...]:
        """The names of the column of weights: as given now, and as it was in training."""
        return tuple(name for name in (self.weight, self.remembered("weight")) if name)

    def schema(self, names: Sequence[str] | None = None, levels: Any = None, **remembered: Any) -> Schema:
        remembered.setdefault("weight", self.weight)
        options = {"dtype": self.dtype} | {name: value for name, value in remembered.items() if value}
        return Schema(None if names is None else tuple(names), levels or {}, self.impute, self.positive, options)
