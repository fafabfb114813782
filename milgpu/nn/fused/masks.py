"""The masks of `nn.dropout` on the CPU, in one compiled pass."""

import numpy as np

from milgpu.nn.dropout import MIXERS, SHIFT, STRIDE
from milgpu.runtime.compiling import compiled

NO_MASK = np.empty((0, 0), bool)  # stands for one that keeps every unit


def kept_units(keys: np.ndarray, thresholds: np.ndarray, first_unit: int, width: int) -> np.ndarray:
    """A layer's mask of shape (instances, width), from each instance's key and threshold."""
    mask = np.empty((len(keys), width), bool)
    _fill(keys, thresholds, STRIDE * np.arange(first_unit, first_unit + width), *MIXERS, SHIFT, mask)
    return mask


@compiled()
def _fill(
    keys: np.ndarray, thresholds: np.ndarray, units: np.ndarray, first: int, second: int, shift: int, mask: np.ndarray
) -> None:
    for row in range(len(keys)):
        key = keys[row]
        threshold = thresholds[row]
        is_kept = mask[row]
        for k in range(len(units)):
            number = key + units[k]
            number = (number ^ (number >> shift)) * first
            number = (number ^ (number >> shift)) * second
            is_kept[k] = number >= threshold
