"""Columns that are no features: empty ones, and ids by their name or by their values."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from milgpu.data.assembly import FEWEST_TO_JUDGE
from milgpu.data.tables.columns import Texts

_ID_WORDS = r"id|uuid|index|idx|row|row number|name|instance|inst|conformer|conformation|unnamed: \d+"
_ID_NAME = re.compile(
    rf"{_ID_WORDS}|.+ (id|uuid)|(instance|inst|conformer|conf|row|patch)(id| no| number| index| name)"
)


def is_id_name(name: str) -> bool:
    """Whether a column's name, such as `conformer_id`, `MachineID` or `Unnamed: 0`, says that it holds ids."""
    words = re.split(r"[-_\s]+", re.sub(r"(?<=[a-z]{2})I[Dd]$", " id", name).casefold())
    return bool(_ID_NAME.fullmatch(" ".join(words)))


def why_not_a_feature(column: pa.ChunkedArray | Texts, order: np.ndarray, sizes: np.ndarray) -> str | None:
    """The reason to leave a column out, or None. In `order`, the rows form bags of these `sizes`."""
    n_rows = len(order)
    is_numeric = not isinstance(column, Texts)
    if not isinstance(column, Texts):
        head = column[:FEWEST_TO_JUDGE].to_numpy()
        if np.isnan(head).all() and pc.all(column.is_null(nan_is_null=True)).as_py():
            return "is empty"
        if (head != head.round()).any():  # ids are whole numbers
            return None
    elif len(column.values) > max(n_rows / 2, FEWEST_TO_JUDGE - 1):
        return "has a different text in most rows, like an id,"
    if n_rows < FEWEST_TO_JUDGE:
        return None

    values = (column.codes if isinstance(column, Texts) else column.to_numpy())[order]
    steps_within_bags = np.delete(np.diff(values), sizes.cumsum()[:-1] - 1)
    if is_numeric and (steps_within_bags == 1).all() and len(steps_within_bags) >= FEWEST_TO_JUDGE // 2:
        return "counts the rows, like an id,"
    one_for_each_bag = (steps_within_bags == 0).all() and len(np.unique(values)) == len(sizes) >= FEWEST_TO_JUDGE // 2
    if one_for_each_bag and (not is_numeric or np.ptp(values) == len(sizes) - 1):
        return "names the bags a second time"
    if is_numeric and np.ptp(values) == n_rows - 1 and len(np.unique(values)) == n_rows:
        return "counts the rows, like an id,"
    return None
