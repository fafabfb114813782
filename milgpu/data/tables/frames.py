"""Tables that are in memory, as sources: those of pandas, Polars and Arrow."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from milgpu.data.numbers import as_text
from milgpu.data.tables.header import as_name
from milgpu.data.tables.source import Source
from milgpu.runtime.errors import InputError

FIRST_ROWS = 1000  # from which the decimal mark is judged


def frame_source(frame: pd.DataFrame, names: Sequence[Any], index_levels: Sequence[int] | None = None) -> Source:
    """A data frame under a header of `names`. See `Source` for `index_levels`."""
    frame = frame.set_axis(range(len(names)), axis=1)
    head = frame.head(FIRST_ROWS if any(dtype.kind not in "biuf" for dtype in frame.dtypes) else 0)
    first_rows = list(zip(head.index, head.to_numpy(object), strict=True))
    return Source([as_name(as_text(name)) for name in names], lambda *_: frame, first_rows, "", index_levels)


def from_arrow(table: pa.Table) -> pd.DataFrame:
    """A table's columns, with the index that pandas may have stored among them. Numbers are not copied."""
    for index, column in enumerate(table.columns):
        if pa.types.is_dictionary(column.type):  # older versions of Arrow cannot hand Polars' kind to pandas
            table = table.set_column(index, table.column_names[index], column.cast(column.type.value_type))
    numeric = {kind: pd.ArrowDtype(kind) for kind in table.schema.types if pa.types.is_floating(kind)}
    return table.to_pandas(types_mapper=numeric.get, integer_object_nulls=True, ignore_metadata=True)


def as_pandas(table: Any) -> pd.DataFrame:
    """A pandas data frame as it is, and any table that Arrow can take as one."""
    if isinstance(table, pd.DataFrame):
        return table
    try:
        frame = from_arrow(table.to_arrow() if hasattr(table, "to_arrow") else pa.table(table))
    except (TypeError, ValueError) as error:
        raise InputError(f"expected a path, or a pandas, Polars or Arrow table; got {type(table).__name__}") from error
    stored_index = [name for name in frame.columns if name.startswith("__index_level_")]
    return frame.set_index(stored_index).rename_axis([None] * len(stored_index)) if stored_index else frame


def users_source(table: Any) -> Source:
    """A user's table, which is never changed."""
    table = as_pandas(table)
    kinds = {name: kind for name, kind in table.dtypes.items() if isinstance(kind, np.dtype)}
    swapped = {name: kind.newbyteorder() for name, kind in kinds.items() if not kind.isnative}
    table = table.astype(swapped) if swapped else table
    names = [" ".join(map(str, name)) if isinstance(name, tuple) else name for name in table.columns]
    levels = [name for name in table.index.names if name is not None and name not in names]
    if levels:
        table = pd.concat([table, table.index.to_frame()[levels]], axis=1)
    return frame_source(table, [*names, *levels], range(len(names), len(names) + len(levels)))
