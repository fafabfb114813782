"""The options of `read`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.schema import Schema, find_name
from milgpu.core.targets import MultiLabel, Survival, target_kind
from milgpu.data.dates import ORDERS
from milgpu.data.numbers import AUTO
from milgpu.runtime.errors import InputError, listed

ROLES = ("bag", "label", "instance_label", "group")
DIALECT = ("delimiter", "decimal", "encoding", "sheet")  # the options that say how a table is written
_CHOICES = {"dtype": (AUTO, "float32", "float64"), "dates": ORDERS, "bounds": ("drop", "exact")}
_LISTS = ("ignore", "keep", "categorical", "coords", "split", "missing", "covariates")
_OF_ONE_COLUMN = ("weight", "instance_id", "annotation", "subgroup")
_OUTCOMES = ("time", "event", "censored", "label_columns")
_OF_TARGET = ("target", *_OUTCOMES, "instance_label_columns", "covariates", "merge_groups")  # which a model remembers
TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods", ".parquet"}  # by which a name is a file's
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
    dtype: str = AUTO
    like: Schema | None = None
    weight: str | None = None
    annotation: str | None = None
    subgroup: str | None = None
    instance_id: str | None = None
    coords: Sequence[str] = ()
    split: Sequence[str] = ()
    splits: Sequence[Any] = ()  # paths or data frames
    missing: Sequence[str] = ()
    skip_unlabelled: bool = False
    dates: str | None = None
    label_options: dict[str, Any] | None = None
    target: str | None = None
    time: str | tuple[str, str] | None = None
    event: str | None = None
    censored: str | None = None
    covariates: Sequence[str] = ()
    merge_groups: bool = False
    allow_overlap: bool = False
    bounds: str | None = None
    skip_empty: bool = False
    cache_mb: float = 256
    copy_to: str | os.PathLike[str] | None = None
    # `label` and `instance_label`, where they name several columns:
    label_columns: Sequence[str] = ()
    instance_label_columns: Sequence[str] = ()
    annotation_tables: Sequence[Any] = ()  # `annotation`, where it names files or is a data frame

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
        known = [field.name for field in fields(cls) if not field.name.endswith(("_columns", "_tables"))]
        for name in given:
            if name not in known:
                raise InputError(f"read has no option {name!r}; it has {', '.join(known)}")
        given = {name: value for name, value in given.items() if value is not None}
        for role in ("label", "instance_label"):
            if isinstance(given.get(role), list | tuple):
                columns = given.pop(role)
                if len({str(name).casefold() for name in columns}) < len(columns):
                    raise InputError(f"{role}= names a column twice, among {listed(columns)}")
                given |= {role: columns[0]} if len(columns) == 1 else {f"{role}_columns": columns}
        given |= _annotation_options(given.pop("annotation", ()))
        options = {name: _normalised(name, value) for name, value in given.items()}
        if "like" in options:
            like = options["like"]
            options.setdefault("impute", like.impute)
            options.setdefault("positive", like.positive)
            options.setdefault("missing", tuple(like.options.get("missing", ())))
            if options.get("dtype", AUTO) == AUTO:  # a few new rows cannot show which digits the model needs
                options["dtype"] = like.options.get("dtype", "float64")
            _take_outcomes_of(like, options)
        options["target"] = _target(options)
        for name in ("merge_groups", "allow_overlap", "skip_empty"):
            if not isinstance(options.get(name, False), bool | np.bool_):
                raise InputError(f"{name} must be true or false, got {options[name]!r}")
        for name, (*choices, last) in _CHOICES.items():
            if options.get(name, last) not in (*choices, last):
                raise InputError(f"{name} must be {', '.join(choices)} or {last}, got {options[name]!r}")
        if options.get("decimal", ".") not in (".", ","):
            raise InputError(f"decimal must be dot or comma, got {options['decimal']!r}")
        if isinstance(options.get("cache_mb"), str) or not options.get("cache_mb", 0) >= 0:
            raise InputError(f"cache_mb must be a number from 0, got {options['cache_mb']!r}")
        label_options = options.get("label_options", {})
        if not isinstance(label_options, dict) or set(label_options) - {"bag", *DIALECT}:
            raise InputError(f"label_options must be a dict of some of bag, {', '.join(DIALECT)}")
        if options.get("bounds") == "drop":
            options["skip_unlabelled"] = True
        return cls(**options)

    def remembered(self, name: str, default: Any = None) -> Any:
        """An option's value when the training data were read; `default` without `like`, or if it had none."""
        return default if self.like is None else self.like.options.get(name, default)

    def outcome_columns(self) -> tuple[str, ...]:
        """The columns of a label that takes several: the time and the event or censoring, or several labels."""
        times = [self.time] if isinstance(self.time, str) else self.time or ()
        return tuple(filter(None, (*times, self.event, self.censored, *self.label_columns)))

    def needs_outcomes(self) -> bool:
        """Whether a table must have the `outcome_columns`. New data may lack those that training had."""
        return any(value and value != self.remembered(name) for name, value in self._of(_OUTCOMES).items())

    def of_target(self) -> dict[str, Any]:
        """The options that say what the target and the covariates are, by name."""
        return self._of(_OF_TARGET)

    def _of(self, names: Sequence[str]) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in names}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}

    def with_declared(self, bag: str, label: str, nominal: Sequence[str]) -> "Options":
        """These options, completed with what a file declares: its columns of bags and labels, and those of text."""
        bag, label = self.bag or bag, self.label or label
        not_features = (bag, label, self.instance_label, self.group, *self.ignore)
        categorical = (*self.categorical, *(name for name in nominal if name not in not_features))
        return replace(self, bag=bag, label=label, categorical=categorical)

    def label_files(self) -> list[Path]:
        """Those tables of `labels` that are files."""
        return [Path(table).expanduser() for table in self.labels or () if isinstance(table, str | os.PathLike)]

    def weight_columns(self) -> tuple[str, ...]:
        """The names of the column of weights: as given now, and as it was in training."""
        return tuple(name for name in (self.weight, self.remembered("weight")) if name)

    def subgroup_column(self) -> str | None:
        """The name of the column of subgroups: as given now, or else as it was in training."""
        return self.subgroup or self.remembered("subgroup")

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
        own = {"dtype": self.dtype != AUTO and self.dtype, "weight": self.weight, "missing": list(self.missing)}
        own["subgroup"] = self.subgroup_column()
        remembered = own | {"allow_overlap": bool(self.allow_overlap)} | self.of_target() | remembered
        options = {name: value for name, value in remembered.items() if value}
        if classes := self.remembered("classes"):
            options["classes"] = classes
        return Schema(None if names is None else tuple(names), levels or {}, self.impute, self.positive, options)


def _annotation_options(given: Any) -> dict[str, Any]:
    """What `annotation=` names, as a column of the data and as other tables."""
    columns = []
    tables = []
    for one in given if isinstance(given, list | tuple) else [given]:
        is_file = isinstance(one, str) and not TABLE_SUFFIXES.isdisjoint(Path(one.lower()).suffixes)
        if isinstance(one, str | int) and not is_file:
            columns.append(one)
        elif is_file or isinstance(one, os.PathLike) or hasattr(one, "columns"):
            tables.append(one)
        else:
            raise InputError(
                "annotation= names a column, or tables such as review.csv; give values to data.annotations"
            )
    if len(columns) > 1:
        raise InputError(f"annotation= takes one column, and any number of files; got the columns {listed(columns)}")
    return {"annotation_tables": tuple(tables)} | ({"annotation": columns[0]} if columns else {})


def _take_outcomes_of(like: Schema, options: dict[str, Any]) -> None:
    """Add what training was told of the target, unless the options name other columns, or ignore these."""
    names_own = any(name in options for name in ("label", *_OUTCOMES))
    columns = [column for name in _OUTCOMES for column in np.atleast_1d(like.options.get(name, ())).tolist()]
    are_ignored = any(find_name(name, columns) for name in options.get("ignore", ()))
    for name in _OF_TARGET:
        if name in like.options and not ((names_own or are_ignored) and name in _OUTCOMES):
            options.setdefault(name, _normalised(name, like.options[name]))
    in_training = tuple(like.options.get("label_columns", ()))
    if in_training and set(options.get("label_columns", ())) == set(in_training):
        options["label_columns"] = in_training


def _target(options: dict[str, Any]) -> str | None:
    """The kind of target that the options name or imply."""
    target = options.get("target")
    kind = target_kind(target)
    flags = [name for name in ("event", "censored") if name in options]
    if kind.has_times or "time" in options or flags:
        is_new_data = "like" in options and "time" not in options and not flags
        if not is_new_data and ("time" not in options or len(flags) != 1):
            raise InputError(
                "survival needs time=, and one more column: event= if 1 means that the event was seen, "
                "or censored= if 1 means that it was not"
            )
        if "label" in options or "label_columns" in options or (target and not kind.has_times):
            raise InputError("time= with event= or censored= gives the labels of target=survival; leave out the rest")
        return Survival.name
    if "label_columns" in options and target and not kind.has_several_labels:
        raise InputError(f"target={target} takes one column of labels; only target=multilabel takes several")
    if kind.has_several_labels and "label_columns" not in options and "like" not in options:
        raise InputError("target=multilabel needs a column for each of two labels or more, as in label=[a,b]")
    if len(options.get("instance_label_columns", ())) not in (0, len(options.get("label_columns", ()))):
        raise InputError("instance_label= takes one column, or one for each of several labels, in their order")
    return MultiLabel.name if "label_columns" in options else target


def _normalised(name: str, value: Any) -> Any:
    """An option's value in one form. A command line gives a number for a column such as `2024`."""
    if name == "time" and isinstance(value, list | tuple):
        times = tuple(dict.fromkeys(map(str, value)))
        if len(times) not in (1, 2):
            raise InputError("time= takes one column, or two: the time of the event, and that of the last follow-up")
        return times if len(times) == 2 else times[0]
    if name in (*ROLES, *_OF_ONE_COLUMN, "features", "sheet", "time", "event", "censored"):
        if np.ndim(value):
            raise InputError(f"{name}= takes one name, not a {type(value).__name__}")
        return str(value)
    if name.endswith("_columns") or name in _LISTS:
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
