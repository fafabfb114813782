"""The column that `weight=` names: a number for each bag."""

import numpy as np
import pandas as pd

from milgpu.core.bags import Bags
from milgpu.core.labels import as_weights
from milgpu.data.assembly import per_bag
from milgpu.data.numbers import as_float, as_text
from milgpu.data.tables.columns import distinct
from milgpu.runtime.errors import InputError


def bag_weights(cells: pd.Series, bags: Bags, decimal: str) -> np.ndarray:
    """The one valid weight of each bag, of shape (bags,), from a cell for each of their rows. A cell may be blank."""
    codes, values = distinct(cells, "weight")
    numbers = [as_float(value, decimal) for value in values]
    if None in numbers:
        first = numbers.index(None)
        bag = bags.ids[int(bags.index[(codes == first).argmax()])]
        raise InputError(f"bag {bag} has the weight {as_text(values[first])!r}, which is not a number; correct it")
    by_row = np.array([*numbers, np.nan])[codes]
    return as_weights(per_bag(by_row, bags, "weight", "give the bag one weight", rtol=1e-12), bags.ids)
