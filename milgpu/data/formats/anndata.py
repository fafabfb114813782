"""AnnData's `.h5ad`, as one file of many bags: `obs` is the table of the cells, and `X` has their features."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import torch

from milgpu.core.bags import Bags
from milgpu.core.dataset import Dataset
from milgpu.core.schema import find_name, plain
from milgpu.data.cohorts.patients import group_columns
from milgpu.data.numbers import dtype_for
from milgpu.data.opening import seekable
from milgpu.data.options import Options
from milgpu.data.slides.arrays import as_array, find_array, naming_faults
from milgpu.data.tables.reader import read_table
from milgpu.data.tables.roles import find_roles
from milgpu.data.tables.source import frame_source
from milgpu.runtime.errors import InputError, listed

CELL_NAMES = "obs_names"
_BAG_LIKE = {"bag", "bagid", "sample", "sampleid", "slide", "slideid", "libraryid", "origident"}


def holds_many_bags(path: Path, options: Options) -> bool:
    """Whether a file is a table of cells, and not one slide: the options name its bags, or it has several patients."""
    if options.bag is not None and options.labels is None:  # with labels, the name may be of their table's column
        return True
    bag = options.bag or options.remembered("bag")
    with naming_faults(path), h5py.File(path, "r") as file:
        names = _column_names(file.get("obs"))
        label = options.label if options.labels is None else None
        if any(find_name(name, names) for name in (bag, label) if name):
            return True
        by_index = {index: plain(name) for index, name in enumerate(names) if plain(name) != "group"}  # a cell's kind
        likely = [*group_columns(by_index, of_bags=True), *(k for k, name in by_index.items() if name in _BAG_LIKE)]
        return any(pd.Series(_column(file["obs"], names[index])).nunique() > 1 for index in likely)


def read(path: Path, options: Options) -> Dataset:
    """Read an AnnData file with a row for each cell. A column of `obs` is a feature only if `keep` names it."""
    features = options.features or options.remembered("features") or "X"
    with h5py.File(seekable(path), "r") as file:
        x, names = _matrix(file, features)
        obs = _table(file.get("obs"), len(x))
        spatial = find_array(file, ["obsm/spatial"])
        coords = None if spatial is None else as_array(spatial)[:, :2].astype(np.float32)

    # The rows' numbers stand for the matrix while `obs` is read as a table, so that no gene's name is taken for a role.
    placeholder = f"all {len(names):,} columns of {features}"
    obs[placeholder] = np.arange(len(x), dtype=np.float64)
    source = replace(frame_source(obs, list(obs)), stated_features=[placeholder])
    of_obs = replace(options, dtype="float64", instance_id=options.instance_id or source.if_present(CELL_NAMES))
    samples = [name for name in obs if plain(name) in _BAG_LIKE and name not in options.ignore]
    if len(samples) == 1 and "bag" not in find_roles(source, options, ("bag",)):
        of_obs = replace(of_obs, bag=samples[0])
    if options.like is not None and options.like.names:
        from_x = set(names)
        others = [name for name in options.like.names if name not in from_x]
        of_obs = replace(of_obs, like=replace(options.like, names=(placeholder, *others)))
    data = read_table(source, of_obs)

    rows = _replace_placeholder(data, placeholder, x, names, options.dtype)
    data.bags.schema = data.bags.schema.with_options(features=features)
    if data.coords is None and coords is not None:
        data.coords = coords[rows]
    return data


def _replace_placeholder(data: Dataset, placeholder: str, x: np.ndarray, names: list[str], dtype: str) -> np.ndarray:
    """Put the rows of `x` in place of the feature that has their numbers, and give those."""
    bags = data.bags
    place = list(bags.schema.names or ()).index(placeholder)
    of_obs = bags.x.numpy()
    rows = of_obs[:, place].astype(np.int64)
    kept = np.delete(of_obs, place, 1)
    dtype = max(dtype_for(x, dtype), dtype_for(kept, dtype))  # "float64" if either needs it
    features = x[rows].astype(dtype, copy=False)
    if kept.size:
        features = np.concatenate([features, kept], 1, dtype=dtype)
    all_names = (*names, *(name for name in bags.schema.names or () if name != placeholder))
    schema = replace(bags.schema, names=all_names).with_options(dtype=dtype)
    checked = Bags(torch.from_numpy(features), bags.sizes, ids=bags.ids, schema=schema)
    data.bags = bags.with_features(checked.x, schema)
    return rows


def _matrix(file: h5py.File, name: str) -> tuple[np.ndarray, list[str]]:
    """The features of this name, of shape (cells, features), and a name for each column."""
    choices = {"X": "X", "raw": "raw/X"}
    choices |= {own: f"{group}/{own}" for group in ("layers", "obsm") for own in file.get(group, ())}
    choices = {own: place for own, place in choices.items() if place in file}
    place = choices.get(name, name)
    found: Any = find_array(file, [place]) if place in choices.values() else None
    if getattr(getattr(found, "dtype", None), "kind", "O") not in "biuf" or found.ndim != 2:
        others = [own for own in choices if own != name]
        raise InputError(f"it has no matrix {name!r}; name one of {listed(others, 8)} with features=")
    x = np.asarray(found)
    genes = None if place.startswith("obsm/") else _index(file.get("raw/var" if place == "raw/X" else "var"))
    if genes is None:
        return x, [f"{place.rpartition('/')[2]}_{column + 1}" for column in range(x.shape[1])]
    names = pd.Series(genes, dtype=str)
    repeats = names.groupby(names).cumcount()  # symbols may repeat; they are told apart as AnnData does it
    return x, names.where(repeats == 0, names + "-" + repeats.astype(str)).tolist()


def _table(obs: Any, n_cells: int) -> pd.DataFrame:
    columns = {CELL_NAMES: _index(obs)}
    columns |= {name: _column(obs, name) for name in _column_names(obs)}
    known = {name: values for name, values in columns.items() if values is not None}
    if any(len(values) != n_cells for values in known.values()):
        raise InputError(f"its obs does not have a row for each of the matrix's {n_cells:,} cells")
    return pd.DataFrame(known, index=pd.RangeIndex(1, n_cells + 1))


def _column_names(table: Any) -> list[str]:
    if isinstance(table, h5py.Dataset):
        raise InputError("it is from an AnnData before 0.7; open it with a later one, and write it again")
    if table is None:
        return []
    stated = as_array(table.attrs.get("column-order", list(table))).tolist()
    return [name for name in stated if name in table and name not in ("_index", "__categories")]


def _index(table: Any) -> np.ndarray | None:
    name = getattr(table, "attrs", {}).get("_index", "_index")
    return _column(table, name) if isinstance(table, h5py.Group) and name in table else None


def _column(table: h5py.Group, name: str) -> np.ndarray:
    return as_array(find_array(table, [name]))
