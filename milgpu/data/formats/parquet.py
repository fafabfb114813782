"""Parquet tables."""

import json
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from milgpu.core.dataset import Dataset
from milgpu.data.opening import seekable
from milgpu.data.options import Options
from milgpu.data.tables.large import Digest
from milgpu.data.tables.reader import read_table
from milgpu.data.tables.source import Source, frame_source, from_arrow
from milgpu.runtime.device import memory_budget
from milgpu.runtime.errors import DataWarning, InputError
from milgpu.runtime.limits import check_fits

OPTIONS = ("decimal",)
BATCH_VALUES = 2**22  # of a large file, at a time
BUFFER_BYTES = 2**20  # of each of its columns, so that no row group is held whole
STATED = "PANDAS_ATTRS"  # the metadata in which `milgpu.extract` writes, and which pandas keeps through its edits


def read(path: Path, options: Options) -> Dataset:
    """Read a Parquet file with one row to an instance."""
    stated = stated_in(path)
    data = read_table(replace(source(path, options), stated_features=stated.get("features")), options)
    data.bags.schema = data.bags.schema.with_options(extraction=stated.get("extraction"))
    if "conformers" in stated:
        data.conformers = _own_sdf(path.with_name(Path(stated["conformers"]).name), stated["mark"])
    return data


def digest_if_large(path: Path, options: Options) -> Digest | None:
    """The digest of a file whose values would not fit the memory budget; None for any other."""
    if stated_in(path):
        return None
    with pq.ParquetFile(seekable(path)) as file:
        columns = file.schema_arrow.names
        n_rows = file.metadata.num_rows
    if 4 * n_rows * len(columns) <= memory_budget(torch.device("cpu")):
        return None

    def batches(indices: Sequence[int]) -> Iterator[pa.RecordBatch]:
        try:
            with pq.ParquetFile(seekable(path), buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
                yield from file.iter_batches(BATCH_VALUES // len(columns), columns=[columns[own] for own in indices])
        except pa.ArrowException as error:
            raise InputError(f"it cannot be read as Parquet: {error}") from error

    return Digest(_header(columns), n_rows, batches, options)


def _header(columns: Iterable[str]) -> list[str]:
    """pandas stores an index that has no name as the column `__index_level_0__`."""
    return ["" if name.startswith("__index_level_") else name for name in columns]


def _own_sdf(path: Path, mark: str) -> Path | None:
    """A table's SDF, unless another extraction's has taken its place."""
    if not path.is_file():
        return path
    with path.open(encoding="utf-8") as file:
        if any(mark in line for line in takewhile("$$$$\n".__ne__, file)):  # in its first record
            return path
    warnings.warn(f"{path.name} holds another table's conformers, so none is written out", DataWarning, 2)
    return None


def stated_in(path: Path) -> dict[str, Any]:
    """What a table that `milgpu.extract` wrote says of itself; nothing, for any other."""
    try:
        return json.loads((pq.read_schema(seekable(path)).metadata or {}).get(STATED.encode(), "{}")).get("milgpu", {})
    except pa.ArrowException as error:
        raise InputError(f"it cannot be read as Parquet: {error}") from error


def with_stated_options(path: Path, given: dict[str, Any]) -> dict[str, Any]:
    """The options of `read`, with those that the table states wherever the user has not chosen otherwise."""
    stated = stated_in(path).get("options", {})
    given = {name: value for name, value in given.items() if value is not None}
    if given.keys() & {"label", "labels", "time", "like"}:
        stated = {name: value for name, value in stated.items() if name not in ("label", "target")}
    ignored = np.atleast_1d(given.get("ignore", ())).tolist()
    return {name: value for name, value in stated.items() if value not in ignored} | given


def source(path: Path, options: Options) -> Source:
    """Open a Parquet file as a table."""
    try:
        with pq.ParquetFile(seekable(path)) as file:
            check_fits("the table", (file.metadata.num_rows, file.metadata.num_columns), 4)
            frame = from_arrow(file.read())
    except pa.ArrowException as error:
        raise InputError(f"it cannot be read as Parquet: {error}") from error
    return frame_source(frame.set_axis(range(1, len(frame) + 1)), _header(frame.columns))
