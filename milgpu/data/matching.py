"""New bags in the layout of a model's training bags."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from milgpu.core.arrays import column_names
from milgpu.core.bags import Bags, BagsLike, as_bags
from milgpu.core.schema import OF_HASHED, Schema, changes_since_training, find_name, level_hashes
from milgpu.data.options import ROLES, Options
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
        bags = _with_text_coded_as_in(schema, bags.loaded())
        columns, factors = schema.places_in(bags.schema)
        x = bags.x[:, torch.tensor(columns).to(bags.device)] * torch.tensor(factors).to(bags.device)
        bags = bags.with_features(x, bags.schema.in_layout_of(schema))
    return bags


def _with_text_coded_as_in(trained_on: Schema, bags: Bags) -> Bags:
    """A table that was read by itself may have had fewer levels than the training table, or more."""
    for column in (*bags.schema.levels, *bags.schema.hashed):
        schema = bags.schema
        was_hashed = find_name(column, trained_on.hashed) is not None
        known_levels = trained_on.levels.get(find_name(column, trained_on.levels) or "")
        own = list(schema.features()[column].values())
        if column in schema.levels and was_hashed:
            hashes = torch.from_numpy(level_hashes([*schema.levels[column], ""])).to(bags.x)
            one_hot = bags.x[:, own]
            values = torch.where(one_hot.isnan().any(1, keepdim=True), hashes[-1], one_hot @ hashes[:-1])
            names = [f"{column}.{part}" for part in OF_HASHED]
            levels = {name: levels for name, levels in schema.levels.items() if name != column}
            schema = replace(schema, levels=levels, hashed=(*schema.hashed, column))
        elif column in schema.hashed and known_levels:
            hashes = torch.from_numpy(level_hashes([*known_levels, ""])).to(bags.x)
            is_level = (bags.x[:, None, own] == hashes).all(2)
            values = torch.where(is_level[:, -1:], torch.nan, is_level[:, :-1].to(bags.x))
            names = [f"{column}={level}" for level in known_levels]
            hashed = tuple(name for name in schema.hashed if name != column)
            schema = replace(schema, levels=schema.levels | {column: known_levels}, hashed=hashed)
            schema = replace(schema, impute=schema.impute or "median")
        else:
            continue
        kept = np.setdiff1d(range(bags.n_features), own).tolist()
        schema = replace(schema, names=(*((schema.names or ())[index] for index in kept), *names))
        bags = bags.with_features(torch.cat([bags.x[:, kept], values], 1), schema)
    return bags


def _warn_of_another_extraction(trained_on: Schema, new: Schema) -> None:
    before = trained_on.options.get("extraction")
    now = new.options.get("extraction")
    changes = changes_since_training(before, now) if before and now else ""
    if changes:
        message = f"the model's training data and these were extracted differently ({changes})"
        warnings.warn(f"{message}, so the scores may mean little; extract them alike", DataWarning, stacklevel=3)


def _are_uncoded(tables: list[Any] | tuple[Any, ...], schema: Schema) -> bool:
    """Whether all are data frames with rows, and have the columns of a table rather than their features."""
    coded = set(schema.names or ()) - set(schema.features())
    all_names = [_names(table, schema) for table in tables]
    are_frames = bool(all_names) and all(names and coded.isdisjoint(names) for names in all_names)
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
    roles = [schema.options.get(role) for role in (*ROLES, "instance_id", "annotation")]
    whole = whole.drop(columns=[name for name in roles if name], errors="ignore")
    return read_table(users_source(whole), Options.of({"like": schema, "bag": _BAG})).bags
