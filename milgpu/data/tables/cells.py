"""The columns of a table that the options name as outcomes or as covariates."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from milgpu.data.numbers import as_text
from milgpu.data.options import Options
from milgpu.data.outcomes import Cells, tidy_cell
from milgpu.data.tables.columns import distinct
from milgpu.data.tables.source import Source


def find_columns(source: Source, names: Sequence[str], option: str, is_needed: bool) -> dict[str, int]:
    """The index of each of some columns. If the table lacks one, that is an error, or else none is taken."""
    if not is_needed and not all(map(source.if_present, names)):
        return {}
    return {name: source.require(name, option) for name in names}


def read_cells(source: Source, frame: pd.DataFrame, columns: dict[str, int], options: Options) -> Cells:
    """Some columns of the frame that a source gave, by their indices."""
    if not columns:
        return Cells({})
    decimal = options.decimal or source.find_decimal(list(columns.values()))
    texts = {}
    for name, index in columns.items():
        codes, values = distinct(frame[index], name)
        tidy = [tidy_cell(value, as_text(value), decimal, options) for value in values]
        texts[name] = np.array([*tidy, ""])[codes]
    return Cells(texts)
