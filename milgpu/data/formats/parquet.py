"""Parquet tables."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from milgpu.core.dataset import Dataset
from milgpu.data.options import Options
from milgpu.data.tables.frames import frame_source, from_arrow
from milgpu.data.tables.reader import read_table
from milgpu.data.tables.source import Source
from milgpu.runtime.errors import InputError
from milgpu.runtime.limits import check_fits

OPTIONS = ("decimal",)


def read(path: Path, options: Options) -> Dataset:
    """Read a Parquet file with one row to an instance."""
    return read_table(source(path, options), options)


def source(path: Path, options: Options) -> Source:
    """Open a Parquet file as a table."""
    try:
        with pq.ParquetFile(path) as file:
            check_fits("the table", (file.metadata.num_rows, file.metadata.num_columns), 4)
            frame = from_arrow(file.read())
    except pa.ArrowException as error:
        raise InputError(f"it cannot be read as Parquet: {error}") from error
    # pandas stores an index that has no name as the column `__index_level_0__`.
    names = ["" if name.startswith("__index_level_") else name for name in frame.columns]
    return frame_source(frame.set_axis(range(1, len(frame) + 1)), names)
