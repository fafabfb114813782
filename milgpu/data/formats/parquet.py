"""Parquet tables."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from milgpu.core.dataset import Dataset
from milgpu.data.numbers import tidy
from milgpu.data.options import Options
from milgpu.data.tables.reader import read_table
from milgpu.data.tables.source import Source
from milgpu.runtime.errors import InputError
from milgpu.runtime.limits import check_fits

OPTIONS = ("decimal",)
CELLS_PER_CHUNK = 2**20


def read(path: Path, options: Options) -> Dataset:
    return read_table(source(path, options), options)


def source(path: Path, options: Options) -> Source:
    try:
        with pq.ParquetFile(path) as file:
            names, rows = file.schema_arrow.names, file.metadata.num_rows
    except pa.ArrowException as error:
        raise _unsound(error) from error
    check_fits("the table", (rows, len(names)), 4)

    def chunks(text: set[int], decimal: str) -> Iterator[pd.DataFrame]:
        first = 1
        try:
            with pq.ParquetFile(path) as file:
                for batch in file.iter_batches(max(64, CELLS_PER_CHUNK // len(names))):
                    frame = pd.DataFrame({p: _cells(column, p in text) for p, column in enumerate(batch.columns)})
                    frame.index += first
                    first += len(frame)
                    yield frame
        except pa.ArrowException as error:
            raise _unsound(error) from error

    return Source(["" if name.startswith("__index_level_") else tidy(name) for name in names], chunks)


def _cells(column: pa.Array, as_text: bool) -> pd.Series:
    return (column.cast(pa.string()) if as_text else column).to_pandas()


def _unsound(error: Exception) -> InputError:
    return InputError(f"it cannot be read as Parquet: {error}")
