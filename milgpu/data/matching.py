"""New bags in the layout of a model's training bags."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from milgpu.core.arrays import column_names
from milgpu.core.bags import Bags, BagsLike, as_bags
from milgpu.core.schema import Schema, changes_since_training
from milgpu.data.options import Options
from milgpu.runtime.errors import DataWarning, InputError, listed

_BAG = "(bag)"  # a column that no user's frame has


def in_layout_of(bags: BagsLike, schema: Schema, device: torch.device | None = None) -> Bags:
    """Bags with the features of `schema`. Where both name their features, they are matched by name.

    If the training bags were read from a table, a list of data frames is read as that was, text columns included.
    With a `device`, the bags are staged there first.
    """
    bags = list(bags) if isinstance(bags, Iterator) else bags
    if schema.names and schema.options.get("bag") and isinstance(bags, list | tuple) and _are_uncoded(bags, schema):
        bags = _read_frames(bags, schema)
    bags = as_bags(bags, device)
    _warn_of_another_extraction(schema, bags.schema)
    if schema.names and bags.schema.names and schema.names != bags.schema.names:
        columns, factors = schema.places_in(bags.schema)
        x = bags.x[:, torch.tensor(columns).to(bags.device)] * torch.tensor(factors).to(bags.device)
        bags = bags.with_features(x, replace(bags.schema, names=schema.names, levels=schema.levels))
    return bags


def _warn_of_another_extraction(trained_on: Schema, new: Schema) -> None:
    before = trained_on.options.get("extraction")
    now = new.options.get("extraction")
    changes = changes_since_training(before, now) if before and now else ""
    if changes:
        message = f"the model's training data and these were extracted differently ({changes})"
        warnings.warn(f"{message}, so the scores may mean little; extract them alike", DataWarning, stacklevel=3)


def _are_uncoded(tables: list[Any] | tuple[Any, ...], schema: Schema) -> bool:
    """Whether all are data frames with rows, and have the columns of a table rather than one-hot features."""
    one_hot = {f"{column}={level}" for column, levels in schema.levels.items() for level in levels}
    all_names = [_names(table, schema) for table in tables]
    are_frames = bool(all_names) and all(names and one_hot.isdisjoint(names) for names in all_names)
    return are_frames and all(map(len, tables))


def _names(table: Any, schema: Schema) -> tuple[str, ...] | None:
    """A frame's `column_names`. Numbers count as names too, if the model's columns are among them."""
    as_texts = tuple(map(str, table.columns)) if hasattr(table, "iloc") and table.ndim == 2 else ()
    return as_texts if set(schema.features()) <= set(as_texts) else column_names(table)


def _read_frames(tables: list[Any] | tuple[Any, ...], schema: Schema) -> Bags:
    import pandas as pd

    from milgpu.data.tables.reader import read_table
    from milgpu.data.tables.source import as_pandas, users_source

    frames = list(map(as_pandas, tables))
    for number, frame in enumerate(frames):
        odd = set(frame.columns) ^ set(frames[0].columns)
        if odd:
            raise InputError(f"bags 0 and {number} must have the same columns, but one has {listed(odd)}")
    whole = pd.concat(frames).assign(**{_BAG: np.repeat(range(len(frames)), list(map(len, frames)))})
    roles = [schema.options.get(role) for role in ("bag", "label", "instance_label", "group", "instance_id")]
    whole = whole.drop(columns=[name for name in roles if name], errors="ignore")
    return read_table(users_source(whole), Options.of({"like": schema, "bag": _BAG})).bags
