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
    """Read a Parquet file with one row to an instance."""
    return read_table(source(path, options), options)


def source(path: Path, options: Options) -> Source:
    """Open a Parquet file as a table."""
    try:
        with pq.ParquetFile(path) as file:
            names = file.schema_arrow.names
            n_rows = file.metadata.num_rows
    except pa.ArrowException as error:
        raise _unreadable(error) from error
    check_fits("the table", (n_rows, len(names)), 4)

    def chunks(text_columns: set[int], decimal: str) -> Iterator[pd.DataFrame]:
        rows_per_chunk = max(64, CELLS_PER_CHUNK // len(names))
        first_row = 1
        try:
            with pq.ParquetFile(path) as file:
                for batch in file.iter_batches(rows_per_chunk):
                    frame = _as_frame(batch, text_columns)
                    frame.index += first_row
                    first_row += len(frame)
                    yield frame
        except pa.ArrowException as error:
            raise _unreadable(error) from error

    # pandas stores an index that has no name as the column `__index_level_0__`.
    columns = ["" if name.startswith("__index_level_") else tidy(name) for name in names]
    return Source(columns, chunks)


def _as_frame(batch: pa.RecordBatch, text_columns: set[int]) -> pd.DataFrame:
    columns = {}
    for index, column in enumerate(batch.columns):
        if index in text_columns:
            column = column.cast(pa.string())
        columns[index] = column.to_pandas()
    return pd.DataFrame(columns)


def _unreadable(error: Exception) -> InputError:
    return InputError(f"it cannot be read as Parquet: {error}")
