"""A table in memory: of pandas, of Polars or of Arrow."""

from typing import Any

from milgpu.core.dataset import Dataset
from milgpu.data.options import Options
from milgpu.data.tables.frames import users_source
from milgpu.data.tables.reader import read_table

OPTIONS = ("decimal",)


def read(table: Any, options: Options) -> Dataset:
    """Read a data frame with one row to an instance."""
    return read_table(users_source(table), options)
