"""The column that `weight=` names: a number for each bag."""

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.labels import as_weights
from milgpu.data.assembly import per_bag
from milgpu.data.numbers import parse_number, tidy
from milgpu.runtime.errors import InputError

# A large file passes through two parsers, which may round the same text differently in the last bits.
_PARSER_TOLERANCE = 1e-12


def parse_weight(cell: object, decimal: str) -> float | str:
    """A cell's number, NaN if it marks a missing value, or else its text, so that an error can quote it."""
    if isinstance(cell, int | float):
        return float(cell)
    text = tidy(cell)
    number = parse_number(text, decimal)
    return text if number is None else number


def bag_weights(cells: np.ndarray, bags: Bags) -> np.ndarray:
    """Check that the rows of each bag give it one valid weight. A row may leave it blank.

    Parameters
    ----------
    cells : object ndarray of shape (instances,)
        What `parse_weight` made of each row, in the order of the bags' rows.
    bags : Bags

    Returns
    -------
    float64 ndarray of shape (bags,)
    """
    for row, cell in enumerate(cells):
        if isinstance(cell, str):
            bag = bags.ids[int(bags.index[row])]
            raise InputError(f"bag {bag} has the weight {cell!r}, which is not a number; correct it")
    numbers = cells.astype(np.float64)
    weights = per_bag(numbers, bags, "weight", "give the bag one weight", rtol=_PARSER_TOLERANCE)
    return as_weights(weights, bags.ids)
